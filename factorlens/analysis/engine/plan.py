"""Which episodes an analysis draws: three independent sets, of drawn latents or chosen ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Self, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor

from factorlens.analysis.engine.candidates import find_algorithm
from factorlens.core.algorithm_task import AlgorithmTask, with_answers
from factorlens.core.algorithms import Algorithm
from factorlens.core.batch import Answers
from factorlens.core.checks import check_count
from factorlens.core.definition import is_rendered
from factorlens.core.episodes import Episodes, length_range
from factorlens.core.randomness import Draw, derive_seed
from factorlens.core.task import (
    Counterfactuals,
    Task,
    begin,
    check_task,
    draw_episodes,
    draw_examples,
    draw_latents,
)
from factorlens.core.variables import LatentPart, Latents, Values, leaves_others, parts_to_swap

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
    def of(
        cls,
        task: Task,
        split: str,
        n_context: int | None,
        n_episodes: int,
        seed: int,
        algorithm: Algorithm | str | None = None,
    ) -> Self:
        """With an algorithm, the task has that one's variables as its latents."""
        middle = length_range(check_task(task).n_context).middle
        length = middle if n_context is None else check_count("n_context", n_context, at_least=0)
        if algorithm is not None:
            task = AlgorithmTask(task, find_algorithm(task, algorithm), length)
        return cls(task, split, length, n_episodes, seed)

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

    def answered(self) -> Episodes:
        """`sample`, but an algorithm's answers are the right ones if there is an algorithm."""
        task, episodes = self.task, self.sample()
        return task.answered(episodes) if isinstance(task, AlgorithmTask) else episodes

    def latents(self, purpose: str) -> Latents:
        if isinstance(self.task, AlgorithmTask):
            return self.apart(purpose).sample().latents
        return draw_latents(self.task, self.n_episodes, self._stream(None, purpose))

    def episodes_with(self, latents: Latents) -> Episodes:
        """One episode for each row of the latents."""
        sizes = (len(next(iter(latents.values()))), self.n_context, 1)
        return draw_episodes(self.task, sizes, latents, self._stream(self.n_context, "sources"))

    def redirected(self, change: Callable[[Latents], Latents]) -> tuple[Episodes, Episodes]:
        """Episodes, and the same queries under changed latents, as in `Task.counterfactuals`.

        An algorithm's variables need not have a context, so there only the answers change.
        """
        task = self.task
        if isinstance(task, AlgorithmTask):
            base = self.answered()
            return base, task.answered(replace(base, latents=change(base.latents)))
        latents, sizes = self.latents("base"), (self.n_episodes, self.n_context, 1)
        wanted, draw = change(latents), self._stream(self.n_context, "examples")
        for_base, for_target = (replace(draw, counterpart=each) for each in (wanted, latents))
        queries = task.sample_examples(*sizes, wanted, for_target.copy())[0][:, self.n_context :]
        # Both replay one stream, so that only the latents set them apart.
        return (
            task._with_exact_answers(sizes, latents, for_base.copy(), queries),
            task._with_exact_answers(sizes, wanted, for_target, queries),
        )

    def drawn_inputs(self, episodes: Episodes) -> Values:
        """Those of what `sample` gave, before `render` made them what a model sees."""
        if not is_rendered(self.task):
            return episodes.x
        sizes = (self.n_episodes, self.n_context, episodes.n_query)
        x, y, _, _ = draw_examples(self.task, *sizes, self.split, self.seed)
        if not torch.equal(y, episodes.y):
            raise ValueError(
                f"{type(self.task).__name__} gives other episodes than its sample_examples does, "
                "so its items cannot be told apart. Override sample_examples or render, and not "
                "sample."
            )
        return x

    def _stream(self, n_context: int | None, purpose: str) -> Draw:
        seed = self.apart(purpose).seed
        return begin(self.task, self.n_episodes, n_context, 1, self.split, seed)[0]


@dataclass(frozen=True)
class Pairing:
    """One way of drawing counterfactuals for one latent.

    Attributes:
        answer: Gives the base and the target other right answers than g's.
    """

    latent: str
    differ: str = "one"
    same_query: bool = False
    n_query: int = 1
    answer: Callable[[Episodes], Answers] | None = None

    def draw(self, plan: Plan) -> Counterfactuals:
        drawn = plan.task.counterfactuals(
            plan.n_episodes,
            self.latent,
            differ=self.differ,
            same_query=self.same_query,
            n_context=plan.n_context,
            n_query=self.n_query,
            split=plan.split,
            seed=plan.seed,
        )
        if self.answer is None:
            return drawn
        base, target = (
            with_answers(plan.task, e, self.answer(e)) for e in (drawn.base, drawn.target)
        )
        return Counterfactuals(base, drawn.source, target)

    def parts(self, task: Task) -> list[LatentPart]:
        """The latent, with those that have to move along with it."""
        return parts_to_swap(self.latent, task.latents, task.swap_together)

    def leaves_others(self, task: Task) -> bool:
        return leaves_others(self.parts(task), task.latents)

    def why_no_contexts(self, plan: Plan) -> str | None:
        """The reason, if the model cannot be run on true counterfactuals. It can on a latent's."""
        if not isinstance(plan.task, AlgorithmTask):
            return None
        return plan.task.why_no_contexts(self.latent, plan.n_context, self.n_query)

    def check_contexts(self, what: str, plan: Plan) -> None:
        if reason := self.why_no_contexts(plan):
            raise ValueError(
                f"{what} needs the model's answers after a true change, but {reason}. Use probe, "
                "or das with its default fit_to, which need none."
            )


def check_has_g(task: Task, analysis: str) -> None:
    if reason := task.why_no_g or task.why_no_latents:
        raise ValueError(
            f"{analysis} scores against g(x, latents), which {type(task).__name__} cannot give: "
            f"{reason}."
        )


def latent_ids(latents: Latents) -> Int[Tensor, " batch"]:
    """One number for each distinct setting of all the latents."""
    flat = [value.reshape(len(value), -1).double() for value in latents.values()]
    ids: Int[Tensor, " batch"] = torch.cat(flat, dim=1).unique(dim=0, return_inverse=True)[1]
    return ids
