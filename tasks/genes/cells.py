"""From a screen to the log expression of its variable genes, and to what a task keeps of it.

The matrix may be far larger than memory, so it is gone through block by block.
"""

import hashlib
import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy import sparse
from torch import Tensor

from factorlens.core.migrations import Rules

from .._support.held_data import MOST_SAVED_BYTES, Held, located
from .._support.lookup import Lookup
from .labels import choose_held_out, number_conditions, read_targets
from .screens import SOURCES, Layout, Screen, open_screen

Relabel = Mapping[str, str] | Callable[[str], str] | None
PerCell = Float[np.ndarray, " cells"]
PerGene = Float[np.ndarray, " genes"]

_VALUES_A_BLOCK = 2**24
_COUNTS_A_CELL = 10_000
_LARGEST_LOG = 20.0  # log2 of a million


class Choices(NamedTuple):
    """The options of `GeneExpression` that decide its cells, once the screen is read."""

    n_genes: int
    held_out: float
    split_seed: int
    scale: str | None
    control: str | Literal[False] | None
    relabel: Relabel


class Cells(Lookup):
    """The genes whose log expression varies most over the training cells, in compressed rows.

    Attributes:
        of_cell: Each cell's condition, or -1 if it has no label.
        order: The cells by condition, and within one in a random order that their contents fix.
        targeted: `[condition, target]`, 1 where a condition perturbs a gene.
        mean: Of all training values, and so is `std`.
        fingerprint: As earlier releases saved it. It misses which cell has which label.
        digest: Of the values before their logarithm, which may differ between machines.
        held: What the task keeps of its `data`.
    """

    held: Held

    def __init__(self, screen: Screen, choices: Choices, rules: Rules) -> None:
        labels, control = sorted(set(screen.labels)), choices.control
        self.relabel, self.rules = _as_dict(choices.relabel, labels), rules
        named = None if control is False else control
        by_label = read_targets(labels, named, self.relabel, screen.genes, rules)
        needs_control = rules is Rules.NEW and control is not False
        groups, of_cell = number_conditions(screen.labels, by_label, screen.column, needs_control)
        self.conditions = tuple("+".join(each) or "control" for each in groups)
        self.targets = tuple(sorted({name for each in groups for name in each}, key=str.casefold))
        held_out = choose_held_out(groups, self.conditions, choices.held_out, choices.split_seed)
        self.of_cell, self.is_held_out = of_cell, held_out

        sums, scale = _survey(screen, choices.scale)
        factors = _size_factors(screen, sums) if scale == "counts" else None
        mean, variance = _moments(screen, np.isin(of_cell, np.flatnonzero(~held_out)), factors)
        kept = _most_variable(screen.genes, variance, choices.n_genes)
        self.genes = tuple(screen.genes[gene] for gene in kept)
        # Rounded, because a saved model must find the same units on any machine.
        self.mean = float(f"{mean[kept].mean():.3g}")
        self.std = float(f"{np.sqrt(variance[kept].mean() + mean[kept].var()):.3g}")

        matrix, hashes = _log_expression(screen.matrix, kept, factors)
        contents = [hashes] if factors is None else [hashes, factors]
        columns = matrix.indices.astype(np.int16 if len(kept) < 2**15 else np.int32)
        self.widest_row = int(np.diff(matrix.indptr).max())
        with torch.inference_mode(False):
            self.order = torch.from_numpy(np.lexsort([*contents[::-1], of_cell]))
            self.row_starts = torch.from_numpy(matrix.indptr).long()
            self.columns, self.values = torch.from_numpy(columns), torch.from_numpy(matrix.data)
            marks = [[int(name in each) for name in self.targets] for each in groups]
            self.targeted = torch.tensor(marks)

        splits = [np.array(self.conditions)[each].tolist() for each in (~held_out, held_out)]
        sizes, total = np.bincount(of_cell[of_cell >= 0]).tolist(), int(hashes[of_cell >= 0].sum())
        text = json.dumps([(self.genes, *splits), sizes, total, scale], ensure_ascii=False)
        self.fingerprint = hashlib.sha256(text.casefold().encode()).hexdigest()[:16]
        keys = np.stack([of_cell, *contents])[:, of_cell >= 0]
        record = [self.fingerprint, self.genes, self.conditions]
        self.digest = Held(None, record, {"cells": keys[:, np.lexsort(keys)].astype(float)}).digest

    def read(self, places: Int[Tensor, "*lead"]) -> Float[Tensor, "*lead genes"]:
        """The cells at these places of `order`. A fixed width keeps the host from waiting."""
        cells = self.order[places, None]
        stored = self.row_starts[cells] + torch.arange(self.widest_row, device=places.device)
        is_beyond = stored >= self.row_starts[cells + 1]
        values = self.values[stored.masked_fill_(is_beyond, 0)].masked_fill_(is_beyond, 0.0)
        rows = values.new_zeros(*places.shape, len(self.genes))
        return rows.scatter_add_(-1, self.columns[stored].long(), values)


@dataclass(eq=False, repr=False)
class _LargeScreen(Held):
    """Too large to keep whole, so it serves only for the choices that gave these cells."""

    cells: Cells | None = None


def read_cells(data: Any, layout: Layout, choices: Choices, rules: Rules) -> Cells:
    if isinstance(data, _LargeScreen) and data.cells:
        return data.cells
    if isinstance(data, Held):
        record, arrays = data.record, data.arrays
        labels = [record["labels"][number] for number in arrays["labels"].tolist()]
        stored = arrays["values"], arrays["columns"], arrays["starts"]
        matrix = sparse.csr_matrix(stored, shape=(len(labels), len(record["genes"])))
        screen = Screen(matrix, record["genes"], labels, record["column"], arrays.get("totals"))
        cells = Cells(screen, choices, Rules(record["rules"]))
        cells.held = data
        return cells
    source = data if isinstance(data, str) and data in SOURCES else located(data)
    with open_screen(source, layout, rules) as screen:
        cells = Cells(screen, choices, rules)
        cells.held = _hold(source, screen, cells)
    return cells


def _hold(source: Any, screen: Screen, cells: Cells) -> Held:
    blocks = []
    for _, _, block in _blocks(screen.matrix):
        blocks.append(block)
        if 8 * sum(each.nnz for each in blocks) > MOST_SAVED_BYTES:  # a value and its column
            return _LargeScreen(source, None, is_saved=False, cells=cells)
    matrix = _joined(screen.matrix, blocks)
    names, numbers = np.unique(np.array(screen.labels, dtype=object), return_inverse=True)
    record = {"genes": list(screen.genes), "labels": names.tolist(), "column": screen.column}
    arrays = {"values": matrix.data, "columns": matrix.indices, "starts": matrix.indptr}
    arrays |= {"labels": numbers} | ({} if screen.totals is None else {"totals": screen.totals})
    return Held(source, {"rules": cells.rules.value, **record}, arrays)


def _as_dict(relabel: Relabel, labels: Sequence[str]) -> dict[str, str]:
    """A file can hold a dict, and no function."""
    if not (relabel is None or isinstance(relabel, Mapping) or callable(relabel)):
        raise TypeError(f"relabel must be a dict or a function of the label, got {relabel!r}.")
    given = {each: relabel(each) for each in labels} if callable(relabel) else dict(relabel or {})
    for label, new in given.items():
        if not (isinstance(label, str) and isinstance(new, str)):
            raise TypeError(f"relabel must map texts to texts, but it maps {label!r} to {new!r}.")
    return given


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


def _joined(matrix: Any, blocks: list[Any]) -> Any:
    return (sparse.hstack if _is_by_gene(matrix) else sparse.vstack)(blocks, format="csr")


def _survey(screen: Screen, scale: str | None) -> tuple[PerCell, str]:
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


def _size_factors(screen: Screen, sums: PerCell) -> PerCell:
    totals = sums if screen.totals is None else screen.totals
    for cell in np.flatnonzero(totals < sums * (1 - 1e-4))[:1]:
        raise ValueError(
            f"Cell {cell + 1} has a total count of {totals[cell]:g}, but its genes add up to "
            f"{sums[cell]:g}. If points set thousands apart, pass decimal=','. List in "
            "not_genes= the columns that are no genes, or the column of totals if it is wrong."
        )
    return _COUNTS_A_CELL / np.where(totals > 0, totals, 1.0)


def _moments(
    screen: Screen, is_training: Bool[np.ndarray, " cells"], factors: PerCell | None
) -> tuple[PerGene, PerGene]:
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


def _most_variable(genes: Sequence[str], variance: PerGene, count: int) -> Int[np.ndarray, " kept"]:
    """In the order of their names."""
    by_name = np.array(sorted(range(len(genes)), key=lambda gene: genes[gene].casefold()))
    # Rounding hides the order of summation, so that ties go by name.
    ranked = np.argsort(-variance[by_name].round(10), kind="stable")
    most = by_name[np.sort(ranked[:count])]
    kept: Int[np.ndarray, " kept"] = most[variance[most] > 1e-10]
    if len(kept) < 2:
        raise ValueError("Fewer than two genes vary in the training cells, so none can be masked.")
    return kept


def _log_expression(
    matrix: Any, kept: Int[np.ndarray, " kept"], factors: PerCell | None
) -> tuple[Any, Int[np.ndarray, " cells"]]:
    """Those columns in that order as a CSR matrix, and a hash of each row as it was read."""
    is_kept = np.isin(np.arange(matrix.shape[1]), kept)
    taken = _joined(matrix, [block[:, is_kept[genes]] for _, genes, block in _blocks(matrix)])
    taken.indices = np.argsort(kept).astype(taken.indices.dtype)[taken.indices]
    taken.has_sorted_indices = False
    taken.sort_indices()
    hashes = np.empty(taken.shape[0], dtype=np.int64)
    for cell, (start, end) in enumerate(itertools.pairwise(taken.indptr)):
        values, columns = taken.data[start:end], taken.indices[start:end].astype("<i4")
        hashes[cell] = zlib.crc32(values.astype("<f4").tobytes() + columns.tobytes())
        if factors is not None:
            values[:] = np.log1p(values.astype(np.float64) * factors[cell])
    return taken, hashes
