"""Many outcomes' intervals from one set of resamples, which costs more to draw than to use."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.scoring import (
    FORMULAS,
    Estimate,
    Metric,
    Outcome,
    measure,
    resample_counts,
    summarise,
)


@dataclass
class _Tally:
    sums: Float[Tensor, "groups terms"]
    combine: Callable[[Float[Tensor, "... terms"]], Float[Tensor, "..."]]
    estimate: Estimate | None = None


class Intervals:
    """Gives what `measure` would. Ask for the estimates only once all outcomes are in."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[int, ...], list[_Tally]] = defaultdict(list)

    def measure_later(self, metric: Metric, outcome: Outcome) -> Callable[[], Estimate]:
        _, groups, sizes = outcome.groups.unique(return_inverse=True, return_counts=True)
        if not isinstance(metric, str) or len(sizes) == 1:
            measured = measure(metric, outcome)
            return lambda: measured
        terms, combine = FORMULAS[metric](outcome)
        sums = terms.new_zeros(len(sizes), terms.shape[1]).index_add_(0, groups, terms)
        tally = _Tally(sums, combine)
        self._waiting[tuple(sizes.tolist())].append(tally)

        def estimate() -> Estimate:
            self._resample()
            assert tally.estimate is not None
            return tally.estimate

        return estimate

    def _resample(self) -> None:
        while self._waiting:
            key, tallies = self._waiting.popitem()
            sizes, blocks = torch.tensor(key, dtype=torch.float64)[:, None], []
            for counts in resample_counts(len(sizes)):
                n_rows = counts @ sizes
                blocks.append(torch.stack([t.combine(counts @ t.sums / n_rows) for t in tallies]))
            for tally, scores in zip(tallies, torch.cat(blocks, dim=1), strict=True):
                tally.estimate = summarise(scores)
