"""Perturbations as numbered conditions, and which of them are held out."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from .targets import MISSING, Targets

LABEL_COLUMNS = ("guide_ids", "condition", "perturbation", "arm")


class Conditions(NamedTuple):
    """Each condition's targets (the control has none), and each cell's condition or -1."""

    targets: tuple[tuple[str, ...], ...]
    of_cell: Int[np.ndarray, " cells"]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple("+".join(targets) or "control" for targets in self.targets)


def find_label_column(names: Sequence[str], column: str | None, where: str) -> int:
    wanted = LABEL_COLUMNS if column is None else (column.casefold(),)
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


def number_conditions(
    labels: Sequence[str], targets: Mapping[str, Targets], column: str, needs_control: bool
) -> Conditions:
    """Neither the order of cells, nor that of a pair, nor letter case changes the numbering."""
    if all(label.strip().casefold() in MISSING for label in targets):
        raise ValueError(f"The column {column!r} holds no labels. Name another with column=.")
    parts = dict(targets)
    if column.casefold() == "guide_ids" and () not in parts.values():
        parts.update({label: () for label in parts if not label.strip()})  # CPA's control
    if needs_control and () not in parts.values():
        raise ValueError(
            f"No label in {column!r} is a known name of a control. Labels include "
            f"{sorted(parts)[:8]}. Name the control with control=, as it would otherwise count as "
            "a perturbed gene. If there is none, pass control=False."
        )
    every_name = {name for names in parts.values() for name in names or ()}
    spelling = {name.casefold(): name for name in sorted(every_name, reverse=True)}
    keys = {
        label: tuple(sorted({name.casefold() for name in names}))
        for label, names in parts.items()
        if names is not None
    }
    numbers = {key: number for number, key in enumerate(sorted(set(keys.values())))}
    of_cell = np.array([numbers[keys[label]] if label in keys else -1 for label in labels])
    if n_missing := int((of_cell < 0).sum()):
        warnings.warn(
            f"{n_missing} cells have no label in {column!r} and are left out. If an empty label "
            "also means the control, pass control=''.",
            stacklevel=2,
        )
    return Conditions(tuple(tuple(spelling[name] for name in key) for key in numbers), of_cell)


def choose_held_out(
    conditions: Conditions, share: float, seed: int
) -> Bool[np.ndarray, " conditions"]:
    """Pairs if there are enough, or else single perturbations. Never the control."""
    targets, names = conditions.targets, conditions.names
    perturbed = [index for index, each in enumerate(targets) if each]
    count = max(1, int(share * len(perturbed) + 0.5))
    if count > len(perturbed) or count == len(targets):
        raise ValueError(
            f"With held_out={share}, the conditions {list(names)} cannot fill both a training and "
            "a test split. Lower held_out, or check that column= names the perturbation."
        )
    pairs = [index for index in perturbed if len(targets[index]) > 1]
    singles = [index for index in perturbed if len(targets[index]) == 1]
    candidates = next(group for group in (pairs, singles, perturbed) if len(group) >= count)

    # Saved models depend on this rule. A hash, unlike a generator, is the same in every version.
    def rank(index: int) -> bytes:
        return hashlib.sha256(f"{seed}/{names[index].casefold()}".encode()).digest()

    return np.isin(np.arange(len(targets)), sorted(candidates, key=rank)[:count])
