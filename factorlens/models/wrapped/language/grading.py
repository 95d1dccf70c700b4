"""Whether greedy generation gives the right answer, in a few passes.

The right answer's tokens are shown after the prompt. As far as the model's own choices agree with
them, they are what it would have generated. If it spells the answer in another way, it goes on from
its own tokens.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.batch import Rows
from factorlens.models.wrapped.language.spelling import Spelling

Drafts = Sequence[Sequence[int]]
Chosen = Int[Tensor, "row 1+draft"]
"""The model's choice after the prompt and after each drafted token."""

READ_AT_ONCE = 256  # positions, each with a logit for the whole vocabulary
_TOKENS_WORTH_A_PASS = 32


def grade(
    spelling: Spelling, labels: Sequence[int], run: Callable[[Rows, Drafts], Chosen], most: int
) -> Float[Tensor, " row"]:
    """`run` continues at most `most` rows at a time."""
    grades = torch.zeros(len(labels))
    drafts, is_first = dict(enumerate(map(spelling.draft, labels))), True
    while drafts:
        unsettled = {}
        for rows in of_like_length({row: len(each) for row, each in drafts.items()}, most):
            choices = run(torch.tensor(rows), [drafts[row] for row in rows]).tolist()
            for row, chosen in zip(rows, choices, strict=True):
                own = drafts[row]
                # Later drafts are the model's own tokens, which rounding must not undo.
                said = generated(own, chosen) if is_first else [*own, chosen[len(own)]]
                if (is_right := spelling.is_right(labels[row], said)) is None:
                    unsettled[row] = said
                grades[row] = bool(is_right)
        drafts, is_first = unsettled, False
    return grades


def generated(draft: Sequence[int], chosen: Sequence[int]) -> list[int]:
    """As much of the greedy answer as a pass over this draft shows."""
    n_agreeing = n_shared(draft, chosen)
    return [*draft[:n_agreeing], chosen[n_agreeing]]


def n_shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both start with."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def of_like_length(n_drafted: Mapping[int, int], most: int) -> list[list[int]]:
    """The rows of each pass. A pass ends early where the padding would cost more than another."""
    passes: list[list[int]] = []
    room = longest = 0
    counts = Counter(n_drafted.values())
    for row in sorted(n_drafted, key=lambda row: -n_drafted[row]):
        own = n_drafted[row]
        if room <= 0 or (longest - own) * counts[own] > _TOKENS_WORTH_A_PASS:
            passes.append([])
            room, longest = min(most, READ_AT_ONCE // (1 + own)), own
        passes[-1].append(row)
        room -= 1
    return passes
