"""The rules of symbolic Raven matrices (Guo et al. 2023). A row of one attribute is (a, b, c)."""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

LOWEST, HIGHEST = 1, 39
N_ATTRIBUTES = 4
RULES = ("constant", "a+b", "(-1,-2)", "a-b", "+2", "min", "max")
"""Those that puzzles use. Rules of one family can have the same first two cells."""
FAMILIES = ((0, 1), (2, 3), (4, 5, 6))
N_HELD_OUT = 300

# The rules that step from a to b and from b to c, by their place among all 13.
_STEPS = {0: (0, 0), 2: (-1, -2), 4: (2, 2)} | dict(
    enumerate([(1, 1), (-1, -1), (-2, -2), (1, 2), (2, 1), (-2, -1)], start=len(RULES))
)
_N_ALL_RULES = 13


class Rules(NamedTuple):
    """Tables over the cells' values, with an unused index 0.

    Attributes:
        third: The last cell under each of the 13 rules, whether or not the rule applies.
        applies: Whether the first two cells suit the rule, and the third is in range.
        starts: The first two cells of every row that two of the seven rules allow, and in which
            no other rule holds. It is padded, and a rule with itself gives all of its own rows.
        n_starts: How many there are.
        decoys: The other rules of the same family; the only one twice.
    """

    third: Int[Tensor, "13 a b"]
    applies: Bool[Tensor, "13 a b"]
    starts: Int[Tensor, "rule other start 2"]
    n_starts: Int[Tensor, "rule other"]
    decoys: Int[Tensor, "rule 2"]
    training: Int[Tensor, "n_training attribute"]
    held_out: Int[Tensor, "n_held_out attribute"]
    is_held_out: Bool[Tensor, "rule rule rule rule"]


def third_cells(
    a: Shaped[Tensor, "*shape"], b: Shaped[Tensor, "*shape"]
) -> Shaped[Tensor, "13 ..."]:
    cells = {rule: b + steps[1] for rule, steps in _STEPS.items()}
    cells |= {1: a + b, 3: a - b, 5: torch.minimum(a, b), 6: torch.maximum(a, b)}
    return torch.stack([cells[rule] for rule in range(_N_ALL_RULES)])


def derive_rules() -> Rules:
    values = torch.arange(HIGHEST + 1)
    a, b = torch.meshgrid(values, values, indexing="ij")
    third = third_cells(a, b)
    applies = (third >= LOWEST) & (third <= HIGHEST) & (a >= LOWEST) & (b >= LOWEST)
    for rule, steps in _STEPS.items():
        applies[rule] &= b - a == steps[0]
    applies[5:7] &= a != b  # or every constant row would also be a minimum and a maximum
    n_fitting = ((third[:, None] == third) & applies).sum(1)
    unambiguous = (applies & (n_fitting == 1))[: len(RULES)]
    both = (unambiguous[:, None] & unambiguous).flatten(2)
    flat = both.long().argsort(dim=-1, descending=True, stable=True)
    starts = torch.stack([flat // len(values), flat % len(values)], dim=-1)
    decoys = [
        ([other for other in family if other != rule] * 2)[:2]
        for family in FAMILIES
        for rule in family
    ]
    is_held_out = _hold_out()
    return Rules(
        third,
        applies,
        starts,
        both.sum(-1),
        torch.tensor(decoys),
        (~is_held_out).nonzero(),
        is_held_out.nonzero(),
        is_held_out,
    )


def _hold_out() -> Bool[Tensor, "rule rule rule rule"]:
    """Whole combinations of families, so that a decoy is held out exactly when the truth is.

    With single combinations, knowing which are held out would give most of their answers away.
    """
    blocks = list(product(FAMILIES, repeat=N_ATTRIBUTES))
    state = np.random.RandomState(0)  # NumPy freezes its streams
    while True:
        chosen = torch.zeros((len(RULES),) * N_ATTRIBUTES, dtype=torch.bool)
        for index in state.permutation(len(blocks)):
            if chosen.sum() < N_HELD_OUT:
                chosen[tuple(torch.tensor(list(product(*blocks[index]))).T)] = True
        has_every_rule = all(len(rules.unique()) == len(RULES) for rules in chosen.nonzero().T)
        if chosen.sum() == N_HELD_OUT and has_every_rule:
            return chosen
