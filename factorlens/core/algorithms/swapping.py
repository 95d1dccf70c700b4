"""Pairs for swapping one of an algorithm's variables.

The right answer comes from the algorithm, with that variable taken from the source. A context with
those very variables is built where one can be, because ceilings and traces need it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from factorlens.core.algorithms.algorithm import Algorithm, Variables
from factorlens.core.algorithms.calls import answers_of, checked_answers, variables_of
from factorlens.core.algorithms.contexts import misses, solved, with_queries_of
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import Draw, seeded_generator
from factorlens.core.sequences.task import SequenceTask
from factorlens.core.task import sampling
from factorlens.core.task.base import Task
from factorlens.core.task.counterfactuals import Counterfactuals
from factorlens.core.task.latents import LatentPart, swap
from factorlens.core.variables import Categorical

Means = Float[Tensor, "batch n_query d_out"]
"""Answers as values, or as the classes' probabilities."""

_TRIAL_PAIRS = 256
_LEAST_BUILT = 0.6  # the share of the pairs for which a context must be found
_MOST_ROUNDS = 30
_TOLERANCE = 1e-3  # of a squared change
_ROUNDING = 1e-5
_CLEARER = 0.25  # in the share of the error that swapping every variable removes


class _Pairs(NamedTuple):
    base: Episodes
    source: Episodes
    of_base: Variables
    of_source: Variables
    wanted: Variables


@dataclass(frozen=True, eq=False)
class Swapping:
    """How to draw pairs for some parts at one length, as a trial has settled it.

    Attributes:
        same_latents: Whether a source has its base's latents, and differs only by its examples.
        moved: The fields of the base that change to give the target's context. With none, that
            context is the source's.
        why_no_contexts: If targets cannot have contexts, the reason. They then keep the base's.
        scales: The usual difference between a base's and a source's variables.
        matters: Whether the swap changed any answer in the trial.
        usual_change: The usual squared change of the answers.
    """

    task: Task
    algorithm: Algorithm
    parts: Sequence[LatentPart]
    scales: Mapping[str, float]
    same_latents: bool = False
    moved: Sequence[str] = ()
    why_no_contexts: str | None = None
    matters: bool = True
    usual_change: float = 0.0
    _drawn: dict[object, tuple[Episodes, ...]] = field(default_factory=dict, init=False)

    @classmethod
    def settle(
        cls,
        task: Task,
        algorithm: Algorithm,
        parts: Sequence[LatentPart],
        n_context: int,
        n_query: int,
    ) -> Self:
        draw = Draw(seeded_generator(0, "swapping"), task.fit_split)
        sizes = (_TRIAL_PAIRS, n_context, n_query)
        swapping = cls(task, algorithm, parts, {})
        pairs = swapping._pairs(sizes, draw)
        # Xᵀy follows w so closely that carrying w would pass for it, unless the source has that w.
        if (rival := swapping._gain_of_swapping_all(pairs)) > _CLEARER:
            sharing = replace(swapping, same_latents=True)
            shared = sharing._pairs(sizes, draw)
            if sharing._gain_of_swapping_all(shared) < rival - _CLEARER:
                swapping, pairs = sharing, shared
        before, after = (swapping._means(v, pairs.base) for v in (pairs.of_base, pairs.wanted))
        rounding = _ROUNDING**2 / _TOLERANCE * float(before.square().mean())
        scales = {n: _scale(pairs.of_base[n], pairs.of_source[n]) for n in pairs.of_base}
        if not _apart(before, after).max() > _TOLERANCE * rounding:
            return replace(
                swapping, scales=scales, matters=False, why_no_contexts="no answer would change"
            )
        change = max(float(_apart(before, after).median()), rounding)
        return replace(swapping, scales=scales, usual_change=change)._with_contexts(pairs)

    def draw(self, sizes: sampling.Sizes, draw: Draw, same_query: bool) -> Counterfactuals:
        """An audit asks for the same pairs several times, and building contexts is slow."""
        key = (sizes, draw.split, draw.generator.get_state().numpy().tobytes())
        if key not in self._drawn:
            self._drawn[key] = self._draw(sizes, draw)
        base, source, target = self._drawn[key]
        if same_query:
            source = self._answered(
                self._asked(source, base), {n: source.latents[n] for n in self.scales}
            )
        return Counterfactuals(base, source, target)

    def _draw(self, sizes: sampling.Sizes, draw: Draw) -> tuple[Episodes, ...]:
        """Pairs for which no context is found are drawn again."""
        rounds, n_missing = list[list[Episodes]](), sizes[0]
        for _ in range(_MOST_ROUNDS):
            pairs = self._pairs((2 * n_missing + 8 if rounds else n_missing, *sizes[1:]), draw)
            target, is_true = self._target(pairs)
            sides = zip((pairs.base, pairs.source, target), pairs[2:], strict=True)
            rows = is_true.nonzero()[:n_missing, 0]
            rounds.append([self._answered(*side)[rows] for side in sides])
            if not (n_missing := n_missing - len(rows)):
                return tuple(map(_joined, zip(*rounds, strict=True)))
        raise ValueError(
            f"In the {draw.split} split, too few contexts have another {self.parts[0].name!r} and "
            f"the same other variables of {self.algorithm.name!r}. Choose another split."
        )

    def _pairs(self, sizes: sampling.Sizes, draw: Draw) -> _Pairs:
        base = self.task._draw_episodes(sizes, draw)
        if self.same_latents:
            source = sampling.draw_episodes(self.task, sizes, base.latents, draw)
        else:
            source = self.task._draw_episodes(sizes, draw)
        of_base, of_source = (variables_of(self.algorithm, each) for each in (base, source))
        return _Pairs(base, source, of_base, of_source, swap(self.parts, of_base, of_source))

    def _gain_of_swapping_all(self, pairs: _Pairs) -> float:
        before, whole, after = (self._means(each, pairs.base) for each in pairs[2:])
        return float(1 - _apart(whole, after).mean() / _apart(before, after).mean())

    def _with_contexts(self, pairs: _Pairs) -> Self:
        """With the first way to build them that works."""
        base = pairs.base
        if base.extras:
            reason = "the task's extras could not be made to fit one"
            return replace(self, why_no_contexts=reason)
        if self.task.queries_follow_context and not torch.equal(base.y[:, :-1], base.x[:, 1:]):
            return replace(self, why_no_contexts="the task's queries follow from its contexts")
        ways: list[Sequence[str]] = []
        if all(torch.equal(pairs.wanted[name], each) for name, each in pairs.of_source.items()):
            ways.append(())
        if not self.task.queries_follow_context:
            real = [n for n in ("y_context", "x_context") if getattr(base, n).is_floating_point()]
            ways += [real[: count + 1] for count in range(len(real))]
        for moved in ways:
            if (tried := replace(self, moved=moved))._target(pairs)[
                1
            ].double().mean() >= _LEAST_BUILT:
                return tried
        how = "descent through summarise finds none" if any(ways) else "the examples are discrete"
        return replace(self, why_no_contexts=how)

    def _target(self, pairs: _Pairs) -> tuple[Episodes, Bool[Tensor, " batch"]]:
        """And whether the algorithm, run on each of its contexts, gives the wanted answers."""
        if self.why_no_contexts:
            return pairs.base, torch.ones(len(pairs.base), dtype=torch.bool)
        if self.moved:
            target = solved(self.algorithm, pairs.base, pairs.wanted, self.scales, self.moved)
        else:
            target = self._asked(pairs.source, pairs.base)
        found = variables_of(self.algorithm, target)
        before, after, got = (self._means(v, target) for v in (pairs.of_base, pairs.wanted, found))
        is_true = _apart(got, after) <= _TOLERANCE * (_apart(before, after) + self.usual_change)
        if self.moved:
            is_true &= misses(found, pairs.wanted, self.scales) <= _TOLERANCE
        return target, is_true

    def _asked(self, source: Episodes, base: Episodes) -> Episodes:
        if base.extras.keys() - {SequenceTask.ANSWERS}:
            raise ValueError(
                f"{type(self.task).__name__} has extras, so with algorithm= a source cannot be "
                "given its base's query. Leave same_query out."
            )
        return with_queries_of(source, base, is_chain=self.task.queries_follow_context)

    def _means(self, variables: Variables, episodes: Episodes) -> Means:
        y = self.task.y
        answers = answers_of(self.algorithm, variables, episodes.x_query, y).double()
        return (
            y.unflatten(answers).softmax(-1).flatten(2) if isinstance(y, Categorical) else answers
        )

    def _answered(self, episodes: Episodes, variables: Variables) -> Episodes:
        """With these variables, and the algorithm's answers as the right ones."""
        y, extras = self.task.y, dict(episodes.extras)
        answers = y.unflatten(checked_answers(self.algorithm, variables, episodes, y))
        if isinstance(self.task, SequenceTask):
            extras[SequenceTask.ANSWERS] = answers.softmax(-1).float()
        right = (answers.argmax(-1) if isinstance(y, Categorical) else answers).to(episodes.y_query)
        latents = {**episodes.latents, **variables}
        return replace(episodes, y_query=right, latents=latents, extras=extras)


def _apart(first: Means, second: Means) -> Float[Tensor, " batch"]:
    return (first - second).square().flatten(1).mean(1)


def _scale(first: Tensor, second: Tensor) -> float:
    """A variable that never changes is measured against its size."""
    change, size = (
        float(each.square().mean().sqrt())
        for each in (first.double() - second.double(), first.double())
    )
    return change if change > _ROUNDING * size else size or 1.0


def _joined(batches: Sequence[Episodes]) -> Episodes:
    def join(values: Sequence[Any]) -> Any:
        if isinstance(values[0], Mapping):
            return {name: join([each[name] for each in values]) for name in values[0]}
        return torch.cat(list(values)) if isinstance(values[0], Tensor) else [*chain(*values)]

    return Episodes(**join([vars(each) for each in batches]))
