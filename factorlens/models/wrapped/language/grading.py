"""Whether greedy generation gives the right answer, mostly from a single pass.

The right answer's tokens are shown after the prompt. As far as the model's own choices agree with
them, they are what it would have generated. If it spells the answer in another way, it goes on from
its own tokens.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.batch import Grades, Rows
from factorlens.models.wrapped.language.spelling import Spelling

Drafts = Sequence[Sequence[int]]

_READ_AT_ONCE = 256  # positions, each with a logit for the whole vocabulary


class Continued(NamedTuple):
    """The model's choice after the prompt and after each drafted token, and those tokens' odds."""

    chosen: Int[Tensor, "row 1+draft"]
    log_probs: Float[Tensor, "row draft"]


def grade(
    spelling: Spelling, labels: Sequence[int], run: Callable[[Rows, Drafts], Continued], most: int
) -> Grades:
    """`run` continues at most `most` rows at a time."""
    grades = Grades(torch.zeros(len(labels)), torch.zeros(len(labels)))
    drafts, is_first = dict(enumerate(map(spelling.draft, labels))), True
    while drafts:
        unsettled = {}
        for rows in _of_like_length(drafts, most):
            continued = run(torch.tensor(rows), [drafts[row] for row in rows])
            for row, chosen, log_probs in zip(rows, *(x.tolist() for x in continued), strict=True):
                if is_first:
                    grades.log_prob[row] = sum(log_probs[: len(spelling.tokens[labels[row]])])
                # Later drafts are the model's own tokens, which rounding must not undo.
                n_kept = _n_agreeing(drafts[row], chosen) if is_first else len(drafts[row])
                said = [*drafts[row][:n_kept], chosen[n_kept]]
                if (is_right := spelling.is_right(labels[row], said)) is None:
                    unsettled[row] = said
                grades.is_right[row] = bool(is_right)
        drafts, is_first = unsettled, False
    return grades


def _n_agreeing(draft: Sequence[int], chosen: Sequence[int]) -> int:
    return next((n for n, token in enumerate(draft) if token != chosen[n]), len(draft))


def _of_like_length(drafts: dict[int, list[int]], most: int) -> list[list[int]]:
    passes: list[list[int]] = []
    room = 0
    for row in sorted(drafts, key=lambda row: -len(drafts[row])):
        if room <= 0:
            passes.append([])
            room = min(most, _READ_AT_ONCE // (1 + len(drafts[row])))
        passes[-1].append(row)
        room -= 1
    return passes
