"""The bootstrap: random weights for the groups of a sample, and for one group that it may lack.

A plain bootstrap cannot draw what the sample does not hold, such as a rare mistake. So each
resample takes in one more group, which pulls it further the way that it already leans. With
exponential weights, this gives an accuracy the interval of Clopper and Pearson.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.randomness import seeded_generator

_RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 2**18
_MOST_GROUPS_KEPT = 1024

Weights = Float[Tensor, "resample group"]
Extra = Float[Tensor, " resample"]
Scores = Float[Tensor, " 1+resamples"]
Combine = Callable[[Float[Tensor, "... terms"]], Float[Tensor, "..."]]


class Formula(NamedTuple):
    """A metric as a function of the means of some terms, so that resampling is one product.

    Attributes:
        unseen: The terms of extreme rows that could occur, whether or not any did.
    """

    terms: Float[Tensor, "n terms"]
    combine: Combine
    unseen: Sequence[Sequence[float]] = ()


class Statistic(Protocol):
    """A score as a function of how much each group counts."""

    @property
    def n_groups(self) -> int: ...

    @property
    def score(self) -> float: ...

    def reweighted(self, weights: Weights, extra: Extra) -> Float[Tensor, "2 resample"]:
        """With the group that lowers it most added at weight `extra`, then with the opposite."""


@dataclass(frozen=True)
class Tally:
    """A formula's terms, summed within groups. The last column counts the rows."""

    sums: Float[Tensor, "groups terms+1"]
    extremes: Float[Tensor, "2 terms+1"]
    combine: Combine
    score: float

    @classmethod
    def of(cls, formula: Formula, groups: Int[Tensor, " n"]) -> Self:
        terms, combine, unseen = formula
        sizes = groups.bincount().double()[:, None]
        sums = terms.new_zeros(len(sizes), terms.shape[1]).index_add_(0, groups, terms)
        sums = torch.cat([sums, sizes], dim=1)
        imagined = sums.new_tensor([[*row, 1] for row in unseen]).reshape(-1, sums.shape[1])
        candidates = torch.cat([sums, imagined * sizes.mean()])
        pulled = combine(_means(candidates + sums.sum(0)))
        return cls(sums, candidates[extremes_of(pulled)], combine, float(combine(terms.mean(0))))

    @property
    def n_groups(self) -> int:
        return len(self.sums)

    def reweighted(self, weights: Weights, extra: Extra) -> Float[Tensor, "2 resample"]:
        return self.combine(_means(weights @ self.sums + extra[:, None] * self.extremes[:, None]))


def extremes_of(scores: Float[Tensor, " n"]) -> Int[Tensor, " 2"]:
    """Where the lowest and the highest finite scores are."""
    finite = scores.isfinite()
    lowest = scores.where(finite, torch.inf).argmin()
    return torch.stack([lowest, scores.where(finite, -torch.inf).argmax()])


def resample(statistics: Sequence[Statistic], stream: int = 0) -> list[Scores]:
    """For statistics with equally many groups. Weights cost more to draw than to use."""
    n_groups = statistics[0].n_groups
    blocks = [
        torch.stack([each.reweighted(weights, extra) for each in statistics])
        for weights, extra in draw_weights(n_groups, stream)
    ]
    resampled = []
    for statistic, (lowered, raised) in zip(statistics, torch.cat(blocks, dim=-1), strict=True):
        leaning, score = lowered + raised, lowered.new_tensor([statistic.score])
        # Where no group differs from another, no resample leans, and they take turns.
        middle, is_even = leaning.nanmedian(), torch.arange(len(leaning)) % 2 == 0
        is_level = (leaning == middle).sum() > 1
        is_low = (leaning < middle) | ((leaning == middle) & (is_even | ~is_level))
        scores = lowered.where(is_low, raised)
        if n_groups == 1 or not score.isfinite():
            scores.fill_(torch.nan)
        resampled.append(torch.cat([score, scores]))
    return resampled


def draw_weights(n_groups: int, stream: int = 0) -> Iterator[tuple[Weights, Extra]]:
    """Exponential, and so above 0: no resample loses a rare class, or all of a rare target."""
    order = torch.randperm(_RESAMPLES, generator=seeded_generator(stream, "bootstrap", "extra"))
    # Evenly spread, since alone they set the interval of a perfect score.
    extras = -((order.double() + 0.5) / _RESAMPLES).log()
    draw = _kept_weights if n_groups <= _MOST_GROUPS_KEPT else _weights
    blocks = draw(len(extras), n_groups)
    yield from zip(blocks, extras.split(_block_size(n_groups)), strict=True)


def _weights(n_resamples: int, n_groups: int) -> Iterator[Weights]:
    generator = seeded_generator(0, "bootstrap")
    for block in torch.arange(n_resamples).split(_block_size(n_groups)):
        uniform = torch.rand(len(block), n_groups, generator=generator, dtype=torch.float32)
        yield uniform.clamp_(min=2**-25).log_().neg_().double()


@lru_cache(maxsize=3)
def _kept_weights(n_resamples: int, n_groups: int) -> list[Weights]:
    """An audit scores dozens of outcomes of the same few sizes."""
    return list(_weights(n_resamples, n_groups))


def _block_size(n_groups: int) -> int:
    return max(1, _WEIGHTS_AT_ONCE // n_groups)


def _means(totals: Float[Tensor, "... terms+1"]) -> Float[Tensor, "... terms"]:
    return totals[..., :-1] / totals[..., -1:]
