"""Which episodes an analysis draws, and its three independent draws."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Self, TypeVar

from factorlens.core.checks import check_count
from factorlens.core.episodes import Episodes, length_range
from factorlens.core.randomness import derive_seed
from factorlens.core.task import Task, check_task

T = TypeVar("T")
U = TypeVar("U")

FEWEST_GROUPS = 10


class ThreeWaySplit(NamedTuple, Generic[T]):
    fit: T
    validation: T
    test: T

    def map(self, function: Callable[[T], U]) -> "ThreeWaySplit[U]":
        return ThreeWaySplit(*map(function, self))


@dataclass(frozen=True)
class Plan:
    """One draw of a task's episodes. A user's keywords make one, and its parts are others."""

    task: Task
    split: str
    n_context: int
    n_episodes: int
    seed: int

    @classmethod
    def of(cls, task: Task, split: str, n_context: int | None, n_episodes: int, seed: int) -> Self:
        return cls(check_task(task), split, usual_length(task, n_context), n_episodes, seed)

    def parts(self) -> "ThreeWaySplit[Plan]":
        """`n_episodes` to fit on, and half as many each to choose on and to score on."""
        half = check_count("n_episodes", self.n_episodes, at_least=FEWEST_GROUPS) // 2
        return ThreeWaySplit(
            replace(self, split=self.task.fit_split).apart("fit"),
            replace(self, split="validation", n_episodes=half).apart("validation"),
            self.sized(half).scoring(),
        )

    def scoring(self) -> Self:
        return self.apart("score")

    def apart(self, *purpose: str | int) -> Self:
        """A draw of the same kind that shares no episode with this one."""
        return replace(self, seed=derive_seed(self.seed, *purpose))

    def sized(self, n_episodes: int) -> Self:
        return replace(self, n_episodes=n_episodes)

    def trial(self) -> Episodes:
        """Two episodes, which show the shapes of everything."""
        return replace(self, split="validation", n_episodes=2).sample()

    def sample(self, n_query: int = 1) -> Episodes:
        return self.task.sample(
            self.n_episodes,
            n_context=self.n_context,
            n_query=n_query,
            split=self.split,
            seed=self.seed,
        )


def usual_length(task: Task, n_context: int | None) -> int:
    """The one context length at which an analysis reports."""
    if n_context is None:
        return length_range(check_task(task).n_context).middle
    return check_count("n_context", n_context, at_least=0)
