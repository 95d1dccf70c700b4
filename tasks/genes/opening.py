"""Opening Perturb-seq data, wherever it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._support.downloads import Download, fetch
from .._support.first_rules import Rules
from .._support.held_data import located
from .conditions import find_label_column
from .matrix import Screen
from .table import TableOptions, read_table

# Copies of the screen of Norman et al. (2019), each with the column that holds its labels.
SOURCES = {
    "cpa": (
        Download(
            "https://dl.fbaipublicfiles.com/dlp/cpa_binaries.tar",
            "Norman2019_raw.h5ad",
            member="Norman2019_raw.h5ad",
        ),
        "guide_ids",
    ),
    "gears": (
        Download(
            "https://dataverse.harvard.edu/api/access/datafile/6154020",
            "norman_gears.h5ad",
            checksum="sha256:c1938353f6f41829c9137f073ecb843ce4d4114528b001b48312b019f739d877",
            member="perturb_processed.h5ad",
        ),
        "condition",
    ),
    "scperturb": (
        Download(
            "https://zenodo.org/records/13350497/files/NormanWeissman2019_filtered.h5ad",
            "NormanWeissman2019_filtered.h5ad",
            checksum="sha256:efde6f5301fe256725dce1d980f37bd96a13481a9a16135515897368e631affc",
        ),
        "perturbation",
    ),
    "causalhg": (
        Download(
            "https://raw.githubusercontent.com/logannye/CausalHG/"
            "fcaf750e0a1413e4f90ea0e3975609f1f51b1168/demo/data/norman_cells.tsv.gz",
            "norman_cells.tsv.gz",
            checksum="sha256:4bcad1982ecaa103db7d1efac15d9d82f4a808f5c7ffeb2bdc9fa5bd9a8723f7",
        ),
        "arm",
    ),
}


def locate(data: Any) -> Any:
    return data if isinstance(data, str) and data in SOURCES else located(data)


@contextmanager
def open_screen(
    data: Any, column: str | None, options: TableOptions, rules: Rules
) -> Iterator[Screen]:
    """What `locate` gave. An .h5ad file's matrix stays on disk, and is open inside the block."""
    if not isinstance(data, str):
        yield _from_anndata(data, column, options)
        return
    path = Path(data)
    if data in SOURCES:
        download, usual_column = SOURCES[data]
        if download.name.endswith(".h5ad"):
            _import_anndata()  # before a long download, not after it
        path, column = fetch(download), column or usual_column
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path}. data= takes an .h5ad file, a table, an AnnData object or "
            f"one of the downloads {', '.join(SOURCES)}."
        )
    if path.suffix.lower() != ".h5ad":
        yield read_table(path, column, options, rules)
        return
    backed = _open_h5ad(path)
    try:
        yield _from_anndata(backed, column, options)
    finally:
        backed.file.close()


def _import_anndata() -> Any:
    try:
        import anndata
    except ImportError as error:
        raise ImportError(
            "Reading .h5ad files needs anndata: pip install 'factorlens-icl[anndata]'."
        ) from error
    return anndata


def _open_h5ad(path: Path) -> Any:
    try:
        return _import_anndata().read_h5ad(path, backed="r")
    except (OSError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, cut short or no AnnData file: {error}") from error


def _from_anndata(data: Any, column: str | None, options: TableOptions) -> Screen:
    if not all(hasattr(data, name) for name in ("obs", "var_names")):
        raise TypeError(
            f"data must be a path, an AnnData object or one of {', '.join(SOURCES)}; got "
            f"{type(data).__name__}."
        )
    if given := [name for name, value in options._asdict().items() if value]:
        raise ValueError(f"{given[0]} is for tables. Change the AnnData object itself instead.")
    matrix = getattr(data, "X", None)
    if matrix is None or 0 in matrix.shape:
        raise ValueError("The AnnData's X is missing or empty. Put the counts or their logs there.")
    names = [str(name) for name in data.obs.columns]
    index = find_label_column(names, column, "The AnnData's obs")
    labels = data.obs.iloc[:, index].astype("string").fillna("")
    return Screen(matrix, [str(gene) for gene in data.var_names], list(labels), names[index])
