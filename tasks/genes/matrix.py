"""From a large matrix of counts to the log expression of its variable genes, block by block."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from .._support.held_data import MOST_SAVED_BYTES

_VALUES_A_BLOCK = 2**24
_COUNTS_A_CELL = 10_000
_LARGEST_LOG = 20.0  # log2 of a million


class Screen(NamedTuple):
    """A data set as it was read. The matrix, cells by genes, may be dense, sparse or on disk."""

    matrix: Any
    genes: Sequence[str]
    labels: Sequence[str]
    column: str
    totals: Float[np.ndarray, " cells"] | None = None


class Expression(NamedTuple):
    """Log expression in compressed rows. `mean` and `std` are over all training values."""

    genes: tuple[str, ...]
    row_starts: Int[np.ndarray, " cells_and_end"]
    columns: Int[np.ndarray, " stored"]
    values: Float[np.ndarray, " stored"]
    shuffled: Int[np.ndarray, " cells"]  # the rows, in a random order that their contents fix
    hashes: Int[np.ndarray, " cells"]  # of each row as it was read
    factors: Float[np.ndarray, " cells"] | None  # by which counts were scaled
    scale: str
    mean: float
    std: float


def extract_expression(
    screen: Screen, is_training: Bool[np.ndarray, " cells"], n_genes: int, scale: str | None
) -> Expression:
    """The genes whose log expression varies most over the training cells, sorted by name."""
    sums, scale = _survey(screen, scale)
    factors = _size_factors(screen, sums) if scale == "counts" else None
    mean, variance = _moments(screen, is_training, factors)
    by_name = sorted(range(len(screen.genes)), key=lambda gene: screen.genes[gene].casefold())
    # Rounding hides the order of summation, so that ties go by name.
    ranked = np.argsort(-variance[by_name].round(10), kind="stable")[:n_genes]
    kept = np.array(by_name)[np.sort(ranked)]
    kept = kept[variance[kept] > 1e-10]
    if len(kept) < 2:
        raise ValueError(
            "Fewer than two genes vary over the training cells, so none can be masked."
        )

    matrix = _take_genes(screen.matrix, kept)
    hashes = np.empty(matrix.shape[0], dtype=np.int64)
    for cell in range(matrix.shape[0]):
        stored = slice(matrix.indptr[cell], matrix.indptr[cell + 1])
        values, columns = matrix.data[stored], matrix.indices[stored].astype("<i4")
        hashes[cell] = zlib.crc32(values.astype("<f4").tobytes() + columns.tobytes())
        if factors is not None:
            values[:] = np.log1p(values.astype(np.float64) * factors[cell])
    return Expression(
        genes=tuple(screen.genes[gene] for gene in kept),
        row_starts=matrix.indptr.astype(np.int64),
        columns=matrix.indices.astype(np.int16 if len(kept) < 2**15 else np.int32),
        values=matrix.data,
        shuffled=np.lexsort((hashes,) if factors is None else (factors, hashes)),
        hashes=hashes,
        factors=factors,
        scale=scale,
        # Rounded, because a saved model must find the same units on any machine.
        mean=float(f"{mean[kept].mean():.3g}"),
        std=float(f"{np.sqrt(variance[kept].mean() + mean[kept].var()):.3g}"),
    )


def small_copy(matrix: Any) -> Any:
    """As a CSR matrix of its own, or `None` if it is too large to save with each model."""
    blocks = []
    for _, _, block in _blocks(matrix):
        blocks.append(block)
        if 8 * sum(each.nnz for each in blocks) > MOST_SAVED_BYTES:  # a value and its column
            return None
    return (sparse.hstack if _is_by_gene(matrix) else sparse.vstack)(blocks, format="csr")


def _is_by_gene(matrix: Any) -> bool:
    return getattr(matrix, "format", None) == "csc"


def _blocks(matrix: Any) -> Iterator[tuple[slice, slice, Any]]:
    """The cells, genes and sparse values of each block, cut along the axis that is stored."""
    axis = int(_is_by_gene(matrix))
    step = max(1, _VALUES_A_BLOCK // matrix.shape[1 - axis])
    for start in range(0, matrix.shape[axis], step):
        part = slice(start, min(start + step, matrix.shape[axis]))
        whole = slice(0, matrix.shape[1 - axis])
        values = matrix[:, part] if axis else matrix[part]
        values = values if sparse.issparse(values) else np.asarray(values, dtype=np.float32)
        block = sparse.csr_matrix(values, dtype=np.float32, copy=True)
        block.sum_duplicates()
        block.eliminate_zeros()
        yield (whole, part, block) if axis else (part, whole, block)


def _survey(screen: Screen, scale: str | None) -> tuple[Float[np.ndarray, " cells"], str]:
    """Each cell's sum, and whether the values are counts or logs."""
    n_cells, n_genes = screen.matrix.shape
    sums, lowest, highest = np.zeros(n_cells), 0.0, 0.0
    is_expressed, has_fractions = np.zeros((2, n_genes), dtype=bool)
    for cells, genes, block in _blocks(screen.matrix):
        for gene in block.indices[~np.isfinite(block.data)][:1]:
            raise ValueError(
                f"The gene {screen.genes[genes.start + gene]!r} has a missing or infinite value. "
                "Remove the gene or those cells."
            )
        sums[cells] += block @ np.ones(block.shape[1])
        lowest, highest = block.data.min(initial=lowest), block.data.max(initial=highest)
        is_expressed[genes][block.indices] = True
        has_fractions[genes][block.indices[block.data != block.data.round()]] = True

    choose = "Pass scale='counts' to normalise the values, or scale='log' to use them as they are."
    if scale != "log" and lowest < 0:
        raise ValueError(
            f"The data has negative values (down to {lowest:g}), so it is neither counts nor "
            "log(1 + counts). Pass scale='log' to use the values as they are."
        )
    if scale is not None or not has_fractions.any():
        return sums, scale or "counts"
    if has_fractions.sum() < is_expressed.sum() / 2:
        names = [screen.genes[gene] for gene in np.flatnonzero(has_fractions)[:8]]
        raise ValueError(
            f"Most genes hold whole counts, but {names} hold fractions. If those are columns of a "
            "table and no genes, list them in not_genes=. If its points set thousands apart, pass "
            f"decimal=','. {choose}"
        )
    if highest > _LARGEST_LOG:
        raise ValueError(
            f"The data has fractions, so it is not raw counts, but {highest:g} is too large for a "
            f"logarithm. {choose}"
        )
    return sums, "log"


def _size_factors(screen: Screen, sums: Float[np.ndarray, " cells"]) -> Float[np.ndarray, " cells"]:
    totals = sums if screen.totals is None else screen.totals
    for cell in np.flatnonzero(totals < sums * (1 - 1e-4))[:1]:
        raise ValueError(
            f"Cell {cell + 1} has a total count of {totals[cell]:g}, but its genes add up to "
            f"{sums[cell]:g}. If points set thousands apart, pass decimal=','. List in "
            "not_genes= the columns that are no genes, or the column of totals if it is wrong."
        )
    return _COUNTS_A_CELL / np.where(totals > 0, totals, 1.0)


def _moments(
    screen: Screen,
    is_training: Bool[np.ndarray, " cells"],
    factors: Float[np.ndarray, " cells"] | None,
) -> tuple[Float[np.ndarray, " genes"], Float[np.ndarray, " genes"]]:
    """The mean and variance of each gene's log expression over the training cells."""
    mean, square = np.zeros((2, screen.matrix.shape[1]))
    weights = is_training / is_training.sum()
    for cells, genes, block in _blocks(screen.matrix):
        logs = block.astype(np.float64)
        if factors is not None:
            logs.data = np.log1p(logs.data * np.repeat(factors[cells], np.diff(logs.indptr)))
        mean[genes] += logs.T @ weights[cells]
        square[genes] += logs.power(2).T @ weights[cells]
    return mean, square - mean**2


def _take_genes(matrix: Any, kept: Int[np.ndarray, " kept"]) -> Any:
    """Those columns, in that order, as a CSR matrix."""
    if not _is_by_gene(matrix):
        taken = sparse.vstack([block[:, kept] for _, _, block in _blocks(matrix)], format="csr")
    else:
        stored = np.sort(kept)
        taken = sparse.hstack(
            [
                block[:, stored[(genes.start <= stored) & (stored < genes.stop)] - genes.start]
                for _, genes, block in _blocks(matrix)
            ],
            format="csr",
        )
        taken.indices = np.argsort(kept).astype(taken.indices.dtype)[taken.indices]
        taken.has_sorted_indices = False
    taken.sort_indices()
    return taken
