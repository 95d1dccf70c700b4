"""Opening a Perturb-seq screen: a download, an .h5ad file, an AnnData object or a table."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from factorlens.core.migrations import FIRST_ANNOTATIONS, Rules

from .._support.cache import Download, fetch, import_extra
from .._support.spelling import decimal_mark, plain, read_number
from .._support.tables import SEPARATORS, Row, Table, column_name, read_text
from .labels import MISSING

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

_LABEL_COLUMNS = ("guide_ids", "condition", "perturbation", "arm")
_MOST_BYTES = 4 * 10**9
_VALUES_A_BLOCK = 500_000
_MOST_ODD_NAMES = 30  # more are a species' way to name genes, as in flies
# Names are compared in lower case and without punctuation.
_TOTALS = ("totalumi", "totalumis", "totalcounts", "ncounts", "ncountrna", "numi", "librarysize")
_ANNOTATIONS = re.compile(
    r"|x|unnamed\d+|index|id|row|cell|.*(barcode|cellid)|origident|"
    r"(gemgroup|batch|lane|sample|replicate|donor|patient|plate|well|channel)(id|number)?|"
    r"timepoint|dose|moi|age|sex|phase|(cell)?(type|cycle)|.*pseudotime|latenttime|sizefactors?|"
    r"(n|num)(genes?|features?|counts?|umis?|reads|guides|perts).*|.*(umi|read|guide)counts?|"
    r"total.*|log(1p|2|10).*|coverage|sum|detected|complexity|"
    r"leiden.*|louvain.*|kmeans.*|.*cluster(s|id|label)?\d*|.*snnres.*|res\d+|"
    r"x?(umap|tsne|pca?|dc|diffmap|phate|harmony|lsi|scvi)(\d+|x|y)|"
    r".*(score|doublet|scrublet|percent|fraction|mitoratio).*|"
    r"pct(counts.*|mt|mito|ribo|hb)|(mt|mito|ribo)(pct|frac|ratio)"  # PCTP is a gene
)
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")


class Screen(NamedTuple):
    """A data set as it was read. The matrix, cells by genes, may be dense, sparse or on disk."""

    matrix: Any
    genes: Sequence[str]
    labels: Sequence[str]
    column: str
    totals: Float[np.ndarray, " cells"] | None = None


class Layout(NamedTuple):
    """The options of `GeneExpression` that say how to read a file. The last three are a table's."""

    column: str | None
    not_genes: Sequence[str]
    also_genes: Sequence[str]
    decimal: str | None


@contextmanager
def open_screen(data: Any, layout: Layout, rules: Rules) -> Iterator[Screen]:
    """An .h5ad file's matrix stays on disk, and is open inside the block."""
    if not isinstance(data, str):
        yield _from_anndata(data, layout)
        return
    download, usual_column = SOURCES.get(data, (None, None))
    layout = layout._replace(column=layout.column or usual_column)
    if not (download or Path(data).is_file()):
        raise FileNotFoundError(
            f"There is no file {data}. data= takes an .h5ad file, a table, an AnnData object or "
            f"one of the downloads {', '.join(SOURCES)}."
        )
    is_table = not (download.name if download else data).lower().endswith(".h5ad")
    # Before a long download, not after it.
    anndata: Any = None if is_table else import_extra("anndata", "anndata", ".h5ad files")
    path = fetch(download) if download else Path(data)
    if is_table:
        yield _from_table(path, layout, rules)
        return
    try:
        backed = anndata.read_h5ad(path, backed="r")
    except (OSError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, cut short or no AnnData file: {error}") from error
    with closing(backed.file):
        yield _from_anndata(backed, layout)


def _from_anndata(data: Any, layout: Layout) -> Screen:
    if not all(hasattr(data, name) for name in ("obs", "var_names")):
        raise TypeError(
            f"data must be a path, an AnnData object or one of {', '.join(SOURCES)}; got "
            f"{type(data).__name__}."
        )
    if given := [name for name in layout._fields[1:] if getattr(layout, name)]:
        raise ValueError(f"{given[0]} is for tables. Change the AnnData object itself instead.")
    matrix = getattr(data, "X", None)
    if matrix is None or 0 in matrix.shape:
        raise ValueError("The AnnData's X is missing or empty. Put the counts or their logs there.")
    names = [str(name) for name in data.obs.columns]
    index = _find_label_column(names, layout.column, "The AnnData's obs")
    labels = data.obs.iloc[:, index].astype("string").fillna("")
    return Screen(matrix, [str(gene) for gene in data.var_names], list(labels), names[index])


def _find_label_column(names: Sequence[str], column: str | None, where: str) -> int:
    wanted = _LABEL_COLUMNS if column is None else (column.casefold(),)
    found = [index for index, name in enumerate(names) if name.casefold() in wanted]
    if len(found) > 1 and column in names:
        return names.index(column)
    if len(found) > 1:
        raise ValueError(
            f"{where} has several columns that may name the perturbation: "
            f"{[names[index] for index in found]}. Choose one with column=."
        )
    if not found:
        raise ValueError(
            f"{where} has no column called {' or '.join(wanted)}. Its first columns are "
            f"{list(names[:12])}. Name the one that holds the perturbation with column=."
        )
    return found[0]


def _from_table(path: Path, layout: Layout, rules: Rules) -> Screen:
    names = _LABEL_COLUMNS if layout.column is None else [column_name(layout.column)]
    table = Table(read_text(path, _MOST_BYTES), path, SEPARATORS + " ", [names])
    header = [name if rules is Rules.FIRST else plain(name) for name in table.columns]
    where = f"The header of {path} (line {table.header.line})"
    label = _find_label_column(header, layout.column, where)
    size = max(16, _VALUES_A_BLOCK // len(header))
    blocks = iter(lambda: list(itertools.islice(table.rows, size)), [])
    if (first := next(blocks, None)) is None:
        raise ValueError(f"{path} has a header but no cells.")
    genes, totals = _sort_columns(header, first, label, layout, path, rules)
    decimal = layout.decimal or _find_decimal(table, first, genes + totals)

    labels, pieces, depths = [], [], []
    for block in itertools.chain([first], blocks):
        for line, cells, _ in block:
            if (cells[label] or cells[0]).strip(" :").casefold() in _SUMMARIES:
                raise table.error(line, "is a summary and no cell. Remove it.")
            labels.append(cells[label])
        pieces.append(sparse.csr_matrix(_numbers(table, block, genes, decimal)))
        depths.append(_numbers(table, block, totals, decimal))
    matrix, depth = sparse.vstack(pieces, format="csr"), np.concatenate(depths).ravel()
    return Screen(
        matrix, [header[i] for i in genes], labels, header[label], depth if totals else None
    )


def _sort_columns(
    header: list[str], block: list[Row], label: int, layout: Layout, path: Path, rules: Rules
) -> tuple[list[int], list[int]]:
    """The columns that are genes, and the one with each cell's total count, if there is one."""
    folded = [name.casefold() for name in header]
    if repeated := [name for name, count in Counter(folded).items() if name and count > 1]:
        raise ValueError(f"{path} has several columns called {repeated[0]!r}. Rename or drop one.")
    places = {plain(name): index for index, name in enumerate(folded)}

    def listed_in(option: str, names: Sequence[str]) -> set[int]:
        if unknown := [name for name in names if plain(name).casefold() not in places]:
            raise ValueError(f"{option} names {unknown}, but {path} has no such column.")
        return {places[plain(name).casefold()] for name in names}

    left_out = listed_in("not_genes", layout.not_genes) | {label}
    kept = listed_in("also_genes", layout.also_genes)
    if both := kept & left_out:
        raise ValueError(f"also_genes names {header[min(both)]!r}, the labels or one of not_genes.")
    others = sorted({*range(len(header))} - left_out - kept)
    bare = {index: re.sub(r"[\W_]", "", folded[index]) for index in others}
    totals = [index for index, name in bare.items() if name in _TOTALS]
    if len(totals) > 1:
        raise ValueError(
            f"{path} has several columns of total counts: {[header[index] for index in totals]}. "
            "List all but one in not_genes=."
        )
    annotations = FIRST_ANNOTATIONS if rules is Rules.FIRST else _ANNOTATIONS
    genes = {
        index: header[index]
        for index, name in bare.items()
        if name not in _TOTALS
        and not annotations.fullmatch(name)
        and not _is_text([row.cells[index] for row in block])
    }
    if not genes and not kept:
        raise ValueError(f"{path} has no column of numbers that could be a gene.")
    odd = [] if rules is Rules.FIRST else _named_unlike_the_rest(genes)
    if rules is Rules.NEW and (odd := odd + _named_like_components(header, bare)):
        raise ValueError(
            f"The columns {[header[index] for index in odd]} of {path} are named unlike its genes, "
            "or like components, and may or may not be genes. List each in not_genes= or in "
            "also_genes=."
        )
    return sorted((genes.keys() - odd) | kept), totals


def _named_unlike_the_rest(names: dict[int, str]) -> list[int]:
    signs = (
        r"[_\s%#()]",  # guide_count
        r"^[^A-Z]*[a-z][^A-Z]*$",  # day
        r"^(?!C\w+orf\d).*[a-z]{2}",  # Day, but not C1orf112
    )
    odd: set[int] = set()
    for sign in signs:
        found = {index for index, name in names.items() if re.search(sign, name)}
        if len(found) <= _MOST_ODD_NAMES and 2 * len(found | odd) < len(names):
            odd |= found
    return sorted(odd)


def _named_like_components(header: list[str], bare: dict[int, str]) -> list[int]:
    """The genes PCA3 and DCX are, but a component comes with the first, or with its other axis."""
    names, partners = set(bare.values()), {"x": "y", "y": "x"}
    found = {at: re.fullmatch(r"(?i)(pca?|dc|lsi)(\d+|x|y)", header[at]) for at in bare}
    return [
        index
        for index, match in found.items()
        if match and match[1].lower() + partners.get(match[2].lower(), "1") not in names
    ]


def _is_text(values: list[str]) -> bool:
    """Whether a column holds only words. Badly written numbers must get an error instead."""
    present = [value for value in values if value.casefold() not in MISSING]
    return bool(present) and all(re.search(r"[^\W\d_eE]|^\D*$", value) for value in present)


def _find_decimal(table: Table, block: list[Row], columns: list[int]) -> str:
    if mark := decimal_mark(row.cells[index] for row in block for index in columns):
        return mark
    cells = ((line, row[at]) for line, row, _ in block for at in columns)
    line, text = next((line, text) for line, text in cells if "," in text or "." in text)
    name, first, second = ("comma", ",", ".") if "," in text else ("point", ".", ",")
    raise table.error(
        line,
        f"has {text!r}, whose {name} may be a decimal mark or set thousands apart. Pass "
        f"decimal={first!r} for the first, or decimal={second!r} for the second.",
    )


def _numbers(
    table: Table, block: list[Row], columns: list[int], decimal: str
) -> Float[np.ndarray, "rows columns"]:
    texts = [[row.cells[index] for index in columns] for row in block]
    read = {text: read_number(text, decimal) for text in set().union(*texts)}
    values = np.array([[read[text] for text in row] for row in texts], dtype=float)
    for row, index in np.argwhere(~np.isfinite(values))[:1]:
        raise table.error(
            block[row].line,
            f"has {texts[row][index]!r} in column {table.columns[columns[index]]!r}, which is no "
            f"finite number with the decimal mark {decimal!r}. Correct it, or pass the other mark "
            "as decimal=. If that column is no gene, list it in not_genes=.",
        )
    return values
