"""From a screen to what a task draws from, and to what it keeps of the screen."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy import sparse

from .._support import first_rules
from .._support.first_rules import Rules
from .._support.held_data import Held
from .conditions import Conditions, choose_held_out, number_conditions
from .matrix import Expression, Screen, extract_expression, small_copy
from .opening import locate, open_screen
from .table import TableOptions
from .targets import read_targets

Relabel = Mapping[str, str] | Callable[[str], str] | None


class Choices(NamedTuple):
    """Options of `GeneExpression`."""

    n_genes: int
    held_out: float
    split_seed: int
    scale: str | None
    control: str | Literal[False] | None
    relabel: Relabel


class Cells(NamedTuple):
    conditions: Conditions
    is_held_out: Bool[np.ndarray, " conditions"]
    expression: Expression
    relabel: dict[str, str]

    def fingerprint(self) -> str:
        """As earlier releases saved it. It misses which cell has which label."""
        of_cell, every = self.conditions.of_cell, np.array(self.conditions.names)
        splits = (every[~self.is_held_out].tolist(), every[self.is_held_out].tolist())
        sizes = np.bincount(of_cell[of_cell >= 0]).tolist()
        contents = int(self.expression.hashes[of_cell >= 0].sum())
        record = [(self.expression.genes, *splits), sizes, contents, self.expression.scale]
        text = json.dumps(record, ensure_ascii=False).casefold()
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def digest(self) -> str:
        """Of the values before their logarithm, which may differ between machines."""
        of_cell = self.conditions.of_cell
        hashes, factors = self.expression.hashes, self.expression.factors
        keys = np.stack([of_cell, hashes] + ([] if factors is None else [factors]))[:, of_cell >= 0]
        record = [self.fingerprint(), self.expression.genes, self.conditions.names]
        return Held(None, record, {"cells": keys[:, np.lexsort(keys)].astype(float)}).digest


@dataclass(eq=False, repr=False)
class LargeScreen(Held):
    """Too large to keep whole, so it serves only for the choices that gave these cells."""

    cells: Cells | None = None


def read_cells(
    data: Any, column: str | None, table: TableOptions, choices: Choices, fingerprint: str | None
) -> tuple[Held, Cells]:
    def read(rules: Rules) -> tuple[tuple[Held, Cells], str]:
        held: Held
        if isinstance(data, LargeScreen) and data.cells is not None:
            held, cells = data, data.cells
        elif isinstance(data, Held):
            held, cells = data, _cells(_screen_of(data), choices, Rules(data.record["rules"]))
        else:
            with open_screen(source := locate(data), column, table, rules) as screen:
                cells = _cells(screen, choices, rules)
                held = _hold(source, screen, cells, rules)
        return (held, cells), cells.fingerprint()

    held, cells = first_rules.read_as_saved(
        read,
        fingerprint,
        "The data gives other genes, conditions or cells than when the task was saved. "
        "Restore the file, or leave out fingerprint= to make a new task of it.",
    )
    if Rules(held.record["rules"]) is Rules.FIRST:
        first_rules.warn_of_misreading()
    return held, cells


def _cells(screen: Screen, choices: Choices, rules: Rules) -> Cells:
    labels = sorted(set(screen.labels))
    relabel = _as_dict(choices.relabel, labels)
    control = None if choices.control is False else choices.control
    if rules is Rules.FIRST:
        targets = first_rules.targets(labels, control)
    else:
        targets = read_targets(labels, control, relabel, screen.genes)
    needs_control = rules is Rules.NEW and choices.control is not False
    conditions = number_conditions(screen.labels, targets, screen.column, needs_control)
    is_held_out = choose_held_out(conditions, choices.held_out, choices.split_seed)
    is_training = np.isin(conditions.of_cell, np.flatnonzero(~is_held_out))
    expression = extract_expression(screen, is_training, choices.n_genes, choices.scale)
    return Cells(conditions, is_held_out, expression, relabel)


def _hold(source: Any, screen: Screen, cells: Cells, rules: Rules) -> Held:
    record: dict[str, Any] = {"rules": rules.value}
    if (matrix := small_copy(screen.matrix)) is None:
        return LargeScreen(source, record, is_saved=False, cells=cells)
    names, labels = np.unique(np.array(screen.labels, dtype=object), return_inverse=True)
    record |= {"genes": list(screen.genes), "labels": names.tolist(), "column": screen.column}
    arrays = {"values": matrix.data, "columns": matrix.indices, "starts": matrix.indptr}
    totals = {} if screen.totals is None else {"totals": screen.totals}
    return Held(source, record, {**arrays, "labels": labels, **totals})


def _screen_of(held: Held) -> Screen:
    record, arrays = held.record, held.arrays
    labels = [record["labels"][number] for number in arrays["labels"].tolist()]
    stored = arrays["values"], arrays["columns"], arrays["starts"]
    matrix = sparse.csr_matrix(stored, shape=(len(labels), len(record["genes"])))
    return Screen(matrix, record["genes"], labels, record["column"], arrays.get("totals"))


def _as_dict(relabel: Relabel, labels: Sequence[str]) -> dict[str, str]:
    """A file can hold a dict, and no function."""
    given = (
        {label: relabel(label) for label in labels} if callable(relabel) else dict(relabel or {})
    )
    for label, new in given.items():
        if not (isinstance(label, str) and isinstance(new, str)):
            raise TypeError(f"relabel must map texts to texts, but it maps {label!r} to {new!r}.")
    return given
