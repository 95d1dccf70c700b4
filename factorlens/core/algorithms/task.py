"""A task as an algorithm sees it, so that analyses of latents serve for its variables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from jaxtyping import Bool, Float
from torch import Tensor

from factorlens.core.algorithms.algorithm import Algorithm
from factorlens.core.algorithms.calls import Answers, check_algorithm, checked_answers, variables_of
from factorlens.core.algorithms.swapping import Swapping
from factorlens.core.defaults import defaults_for
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import Draw
from factorlens.core.task.base import Task
from factorlens.core.task.counterfactuals import Counterfactuals
from factorlens.core.task.definition import Outputs
from factorlens.core.task.latents import LatentPart, find_part
from factorlens.core.task.sampling import Sizes
from factorlens.core.variables import Continuous, Opaque, Variable

_TRIAL_EPISODES = 16
_SHARED = ("x", "y", "n_context", "has_ood_split", "fit_split", "metric", "reference_name")


class AlgorithmTask(Task):
    """It has another task's episodes and scores, and an algorithm's variables as its latents.

    A variable that is not real numbers, or that grows with the context, is opaque.
    """

    def __init__(self, task: Task, algorithm: Algorithm, length: int) -> None:
        self._task, self._algorithm = task, algorithm
        self._swappings: dict[tuple[object, ...], Swapping] = {}
        vars(self).update({name: getattr(task, name) for name in _SHARED})
        trial, other = (
            task.sample(_TRIAL_EPISODES, n_context=each, split=task.fit_split, seed=0)
            for each in (length, length - 1 if length > 1 else length + 1)
        )
        self._footprint = task._footprint
        check_algorithm(algorithm, trial, task.y)
        self._trial = variables_of(algorithm, trial)
        try:
            elsewhere = variables_of(algorithm, other)
        except RuntimeError:  # as when there are too few examples to solve with
            elsewhere = self._trial
        self.latents = {
            name: Continuous(values.shape[1:])
            if values.is_floating_point() and values.shape == elsewhere[name].shape
            else Opaque()
            for name, values in self._trial.items()
        }

    def part(self, text: str, *, may_grow: bool = False) -> LatentPart:
        """The variable or component that a user names."""
        declared = {
            n: Continuous(each.shape[1:]) for n, each in self._trial.items() if each.numel()
        }
        part = find_part(f"variable of {self._algorithm.name}", text, declared)
        if not self._trial[part.name].is_floating_point():
            raise ValueError(
                f"The variable {part.name!r} holds integers, which could be counts or classes. "
                "Have summarise return counts as floats, and classes as one-hot floats."
            )
        if isinstance(self.latents[part.name], Opaque) and not may_grow:
            raise ValueError(
                f"The variable {part.name!r} grows with the context, so it can only be probed. To "
                "test a share that each example adds, make the shares' sum a variable."
            )
        return part

    def matters(self, text: str, n_context: int, n_query: int = 1) -> bool:
        """Whether swapping it ever changes the algorithm's answer."""
        return self._swapping([self.part(text)], n_context, n_query).matters

    def why_no_contexts(self, text: str, n_context: int, n_query: int = 1) -> str | None:
        """If targets have the right answers but no context that leads to them, the reason."""
        if not self.matters(text, n_context, n_query):
            raise ValueError(
                f"Swapping {text} changes no answer of {self._algorithm.name!r}, so its use cannot "
                "be tested. Probe it, or name another variable."
            )
        reason = self._swapping([self.part(text)], n_context, n_query).why_no_contexts
        return reason and (
            f"there is no context of {n_context} examples in which {text} alone, of all that "
            f"{self._algorithm.name!r} keeps, has another value ({reason})"
        )

    def answers_with(self, source: Episodes, base: Episodes) -> Answers:
        """The algorithm's answers to the base's queries, from all of the source's variables."""
        variables = {name: source.latents[name] for name in self.latents}
        return checked_answers(self._algorithm, variables, base, self.y).float()

    def sample_latents(self, batch: int, draw: Draw) -> NoReturn:
        raise NotImplementedError("An algorithm's variables follow from the episodes.")

    def scored_outputs(self, episodes: Episodes) -> Bool[Tensor, "batch n_items d_out"] | None:
        return self._task.scored_outputs(episodes)

    def reference(self, episodes: Episodes) -> Answers | None:
        return self._task.reference(episodes)

    def context_free(self, episodes: Episodes) -> Answers | None:
        return self._task.context_free(episodes)

    def loss(self, predictions: Answers, episodes: Episodes) -> Float[Tensor, ""]:
        return self._task.loss(predictions, episodes)

    def score(self, predictions: Answers, episodes: Episodes) -> Float[Tensor, "batch n_query"]:
        return self._task.score(predictions, episodes)

    def __repr__(self) -> str:
        return f"{self._task!r}, with the variables of {self._algorithm!r}"

    def _are_of_pool(self, episodes: Episodes) -> bool:
        return self._task._are_of_pool(episodes)

    def _reference(self, episodes: Episodes) -> Answers | None:
        return self._task._reference(episodes)

    def _context_free(self, episodes: Episodes) -> Answers | None:
        return self._task._context_free(episodes)

    def _right_answers(self, episodes: Episodes) -> tuple[Variable, Outputs]:
        return self._task._right_answers(episodes)

    def _draw_episodes(self, sizes: Sizes, draw: Draw) -> Episodes:
        with defaults_for(type(self._task)):
            episodes = self._task._draw_episodes(sizes, draw)
            variables = variables_of(self._algorithm, episodes)
        return replace(episodes, latents={**episodes.latents, **variables})

    def _draw_counterfactuals(
        self, parts: Sequence[LatentPart], sizes: Sizes, draw: Draw, differ: str, same_query: bool
    ) -> Counterfactuals:
        """A source is another episode, so it differs in every variable, whatever `differ` is."""
        with defaults_for(type(self._task)):
            return self._swapping(parts, *sizes[1:]).draw(sizes, draw, same_query)

    def _swapping(self, parts: Sequence[LatentPart], n_context: int, n_query: int) -> Swapping:
        if (key := (*parts, n_context, n_query)) not in self._swappings:
            with defaults_for(type(self._task)):
                settled = Swapping.settle(self._task, self._algorithm, parts, n_context, n_query)
            self._swappings[key] = settled
        return self._swappings[key]

    def _check_declaration(self) -> None:
        """The other task's was checked."""
