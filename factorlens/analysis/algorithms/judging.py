"""From distances to a finding: which candidate is nearest, whether clearly, and whether near."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from factorlens.analysis.algorithms.distances import (
    ROUNDING,
    Distances,
    distances,
    nearest_constant,
)
from factorlens.analysis.algorithms.tuning import NEGLIGIBLE
from factorlens.analysis.engine.intervals import Combine, Formula, Scores, Tally, resample
from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.engine.saving import Savable
from factorlens.core.batch import Answers
from factorlens.core.episodes import Episodes
from factorlens.core.task import Task

LEAST_EXPLAINED = 0.7
CONTROLS = ("context_free", "constant")

_RISK = 0.005  # at each end of a paired difference


@dataclass(frozen=True)
class Finding(Savable):
    """What holds of one model at one context length.

    Attributes:
        tied: The other candidates that are not clearly farther than the least far.
        coinciding: Those of them whose answers are the nearest one's, but for rounding.
        explained: 1 less the nearest one's distance over that of the best constant answer.
        ignores_context: Whether the task's context-free answer is clearly nearer still.
    """

    step: int | None
    n_context: int
    nearest: str
    tied: tuple[str, ...]
    coinciding: tuple[str, ...]
    explained: float
    explained_low: float
    explained_high: float
    ignores_context: bool

    @property
    def is_near(self) -> bool:
        return self.explained_low >= LEAST_EXPLAINED and not self.ignores_context

    @property
    def match(self) -> str | None:
        return self.nearest if self.is_near and not self.tied else None


@dataclass(frozen=True, eq=False)
class Contest:
    """A model's and the candidates' answers on the same episodes.

    Attributes:
        retuned: The candidates whose settings were changed to fit the model.
    """

    task: Task
    episodes: Episodes
    model: Answers
    candidates: Mapping[str, Answers]
    context_free: Answers
    retuned: Sequence[str]

    @cached_property
    def of_candidates(self) -> dict[str, Distances]:
        return {name: self._between(each, self.model) for name, each in self.candidates.items()}

    @cached_property
    def of_controls(self) -> dict[str, Distances]:
        answers = (self.context_free, nearest_constant(self.task, self.model))
        return {n: self._between(a, self.model) for n, a in zip(CONTROLS, answers, strict=True)}

    def cost(self, name: str) -> float:
        """The log of the distance. Of two that fit alike, the one that needed no tuning wins."""
        distance = max(float(self.of_candidates[name].mean()), self._rounding, 1e-300)
        return math.log(distance) + math.log1p(NEGLIGIBLE) * (name in self.retuned)

    def judge(self, step: int | None, at_all_lengths: Sequence["Contest"]) -> Finding:
        """Between candidates that are equally far here, the other lengths decide the nearest."""
        own = self.of_candidates
        least = min(own, key=lambda name: float(own[name].mean()))
        level = [name for name in own if not self._is_farther(own[name], own[least])]
        equal = [name for name in level if not self._exceeds(own[name], own[least])]
        nearest = min(equal, key=lambda name: sum(each.cost(name) for each in at_all_lengths))
        tied = tuple(name for name in level if name != nearest)
        apart = {n: self._between(self.candidates[n], self.candidates[nearest]) for n in tied}
        both = [own[nearest], self.of_controls["constant"]]
        return Finding(
            step,
            self.episodes.n_context,
            nearest,
            tied,
            tuple(name for name in tied if apart[name].mean() <= self._rounding),
            *Estimate.of(resampled(both, lambda means: 1 - means[..., 0] / means[..., 1])),
            ignores_context=self._is_farther(own[nearest], self.of_controls["context_free"]),
        )

    @property
    def _rounding(self) -> float:
        return ROUNDING * float(self.of_controls["constant"].mean())

    def _between(self, first: Answers, second: Answers) -> Distances:
        return distances(self.task, self.episodes, first, second)

    def _is_farther(self, first: Distances, second: Distances) -> bool:
        """By a paired test, and by enough to matter."""
        if not self._exceeds(first, second):
            return False
        return bool(resampled([first - second])[1:].quantile(_RISK) > 0)

    def _exceeds(self, first: Distances, second: Distances) -> bool:
        margin = max(NEGLIGIBLE * float(second.mean()), self._rounding)
        return float((first - second).mean()) > margin


def resampled(terms: Sequence[Distances], combine: Combine = lambda means: means[..., 0]) -> Scores:
    formula = Formula(torch.stack(list(terms), dim=-1), combine)
    return resample([Tally.of(formula, torch.arange(len(terms[0])))])[0]
