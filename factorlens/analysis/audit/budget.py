"""How many episodes and steps each part of an audit gets."""

from typing import NamedTuple, Self

from factorlens.analysis.plan import FEWEST_GROUPS, Plan, ThreeWaySplit
from factorlens.core.definition import TrainingSettings
from factorlens.core.protocol import Model

MAP_SHARE = 4
FEWEST_EPISODES = FEWEST_GROUPS * MAP_SHARE
MORE_IF_OPEN = 4
N_UNTRAINED = 5

_LARGE_MODEL = 20_000_000  # parameters
_N_UNTRAINED_IF_LARGE = 2


class _Divisors(NamedTuple):
    score: int
    fit: int
    trace: int
    steps: int


_USUAL, _LARGE = _Divisors(1, 1, 4, 1), _Divisors(4, 8, 40, 6)


class Budget(NamedTuple):
    """A large model gets a share of what was asked for, so that the defaults suit it too.

    Attributes:
        plan: For the evaluation and the response.
        fitting: For probes. Validation and test take half as many each.
        n_traced: Pairs to trace on.
    """

    plan: Plan
    fitting: Plan
    n_traced: int
    settings: TrainingSettings
    is_large: bool

    @classmethod
    def of(cls, model: Model, plan: Plan, steps: int) -> Self:
        weights = {each for part in model.modules() for each in part.parameters(recurse=False)}
        is_large = sum(each.numel() for each in weights) > _LARGE_MODEL
        by, n = _LARGE if is_large else _USUAL, plan.n_episodes
        score, fit = (plan.sized(max(n // each, FEWEST_EPISODES)) for each in (by.score, by.fit))
        settings = TrainingSettings(steps=-(-steps // by.steps), batch_size=32, lr=0.03)
        return cls(score, fit, max(n // by.trace, FEWEST_GROUPS), settings, is_large)

    @property
    def pairs(self) -> ThreeWaySplit[Plan]:
        return self.fitting.parts()._replace(test=self.plan.scoring())

    @property
    def n_untrained(self) -> int:
        return _N_UNTRAINED_IF_LARGE if self.is_large else N_UNTRAINED

    def __str__(self) -> str:
        return (
            f"{self.plan.n_episodes} episodes to score on, {self.fitting.n_episodes} to fit on, "
            f"{self.n_traced} to trace on, {self.settings.steps} steps, "
            f"and {self.n_untrained} untrained copies"
        )
