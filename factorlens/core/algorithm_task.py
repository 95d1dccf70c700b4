"""A task as an algorithm sees it, so that analyses of latents serve for the algorithm's variables.

When a variable is swapped, the right answer comes from the algorithm, with that variable taken from
the source. A context with those very variables is built where one can be, because ceilings and
traces need it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from factorlens.core.algorithms import (
    Algorithm,
    Answers,
    Variables,
    answers_of,
    as_means,
    check_algorithm,
    checked_answers,
    variables_of,
)
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import Draw, defaults_for, seeded_generator
from factorlens.core.sequences import SequenceTask
from factorlens.core.task import Counterfactuals, Sizes, Task, draw_episodes
from factorlens.core.variables import Categorical, Continuous, LatentPart, Opaque, find_part, swap

_TRIAL_EPISODES, _TRIAL_PAIRS = 16, 256
_LEAST_BUILT = 0.6  # the share of the pairs for which a context must be found
_MOST_ROUNDS = 30
_TOLERANCE = 1e-3  # of a squared change
_ROUNDING = 1e-5
_CLEARER = 0.25  # in the share of the error that swapping every variable removes
_MOST_STEPS, _HISTORY, _CLOSE_ENOUGH = 120, 8, 1e-8  # of the descent to a context

_SHARED = (
    *("x", "y", "n_context", "has_ood_split", "fit_split", "metric", "reference_name"),
    *("loss", "score", "scored_outputs", "reference", "context_free"),
    *("_right_answers", "_are_of_pool", "_reference", "_context_free"),
)


class AlgorithmTask(Task):
    """It has another task's episodes and scores, and an algorithm's variables as its latents.

    A variable that is not real numbers, or that grows with the context, is opaque.
    """

    def __init__(self, task: Task, algorithm: Algorithm, length: int) -> None:
        self._task, self._algorithm = task, algorithm
        self._swappings: dict[tuple[object, ...], _Swapping] = {}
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
        declared = {n: Continuous(v.shape[1:]) for n, v in self._trial.items() if v.numel()}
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

    def answered(self, episodes: Episodes) -> Episodes:
        """With the algorithm's answers, from the episodes' variables, as the right ones."""
        variables = {name: episodes.latents[name] for name in self.latents}
        return _answered(self._task, self._algorithm, episodes, variables)

    def asked(self, source: Episodes, base: Episodes) -> Episodes:
        """The algorithm's answers to the base's queries from the source's context.

        They come with that context if it `takes_any_query`, and otherwise with the base's.
        """
        asked = _asked(self._task, source, base) if self.takes_any_query(base) else base
        return self.answered(replace(asked, latents=source.latents))

    def takes_any_query(self, episodes: Episodes) -> bool:
        """Whether a context stays the same, and whole, when it is given another episode's query."""
        return not (self._task.queries_follow_context or episodes.extras)

    def sample_latents(self, batch: int, draw: Draw) -> NoReturn:
        raise NotImplementedError("An algorithm's variables follow from the episodes.")

    def __repr__(self) -> str:
        return f"{self._task!r}, with the variables of {self._algorithm!r}"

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

    def _swapping(self, parts: Sequence[LatentPart], n_context: int, n_query: int) -> "_Swapping":
        if (key := (*parts, n_context, n_query)) not in self._swappings:
            with defaults_for(type(self._task)):
                sizes = (_TRIAL_PAIRS, n_context, n_query)
                self._swappings[key] = _Swapping(self._task, self._algorithm, parts, sizes)
        return self._swappings[key]

    def _check_declaration(self) -> None:
        """The other task's was checked."""


class _Pairs(NamedTuple):
    base: Episodes
    source: Episodes
    of_base: Variables
    of_source: Variables
    wanted: Variables


class _Swapping:
    """How to draw pairs for some parts at one length, as a trial settles it.

    Attributes:
        same_latents: Whether a source has its base's latents, and differs only by its examples.
        scales: The usual difference between a base's and a source's variables.
        usual_change: The usual squared change of the answers.
        matters: Whether the swap changed any answer in the trial.
        moved: The fields of the base that change to give the target's context. With none, that
            context is the source's.
        why_no_contexts: If targets cannot have contexts, the reason. They then keep the base's.
    """

    def __init__(
        self, task: Task, algorithm: Algorithm, parts: Sequence[LatentPart], trial: Sizes
    ) -> None:
        self.task, self.algorithm, self.parts = task, algorithm, parts
        self._drawn: dict[object, tuple[Episodes, ...]] = {}
        draw = Draw(seeded_generator(0, "swapping"), task.fit_split)
        pairs, self.same_latents = self._pairs(trial, draw, same_latents=False), False
        # Xᵀy follows w so closely that carrying w would pass for it, unless the source has that w.
        if (rival := self._gain_of_swapping_all(pairs)) > _CLEARER:
            shared = self._pairs(trial, draw, same_latents=True)
            if self._gain_of_swapping_all(shared) < rival - _CLEARER:
                pairs, self.same_latents = shared, True
        self.scales = {n: _scale(pairs.of_base[n], pairs.of_source[n]) for n in pairs.of_base}
        before, after = (self._means(each, pairs.base) for each in (pairs.of_base, pairs.wanted))
        rounding = _ROUNDING**2 / _TOLERANCE * float(before.square().mean())
        self.usual_change = max(float(_apart(before, after).median()), rounding)
        self.matters = bool(_apart(before, after).max() > _TOLERANCE * rounding)
        self.moved: Sequence[str] = ()
        self.why_no_contexts = self._find_way(pairs) if self.matters else "no answer would change"

    def draw(self, sizes: Sizes, draw: Draw, same_query: bool) -> Counterfactuals:
        """An audit asks for the same pairs several times, and building contexts is slow."""
        key = (sizes, draw.split, draw.generator.get_state().numpy().tobytes())
        if key not in self._drawn:
            self._drawn[key] = self._draw(sizes, draw)
        base, source, target = self._drawn[key]
        if same_query:
            variables = {name: source.latents[name] for name in self.scales}
            asked = _asked(self.task, source, base)
            source = _answered(self.task, self.algorithm, asked, variables)
        return Counterfactuals(base, source, target)

    def _draw(self, sizes: Sizes, draw: Draw) -> tuple[Episodes, ...]:
        """Pairs for which no context is found are drawn again."""
        rounds, n_missing = list[list[Episodes]](), sizes[0]
        for _ in range(_MOST_ROUNDS):
            count = 2 * n_missing + 8 if rounds else n_missing
            pairs = self._pairs((count, *sizes[1:]), draw, self.same_latents)
            every = torch.ones(count, dtype=torch.bool)
            target, is_true = (pairs.base, every) if self.why_no_contexts else self._target(pairs)
            sides = zip((pairs.base, pairs.source, target), pairs[2:], strict=True)
            rows = is_true.nonzero()[:n_missing, 0]
            rounds.append([_answered(self.task, self.algorithm, *side)[rows] for side in sides])
            if not (n_missing := n_missing - len(rows)):
                return tuple(map(_joined, zip(*rounds, strict=True)))
        raise ValueError(
            f"In the {draw.split} split, too few contexts have another {self.parts[0].name!r} and "
            f"the same other variables of {self.algorithm.name!r}. Choose another split."
        )

    def _pairs(self, sizes: Sizes, draw: Draw, same_latents: bool) -> _Pairs:
        base = self.task._draw_episodes(sizes, draw)
        if same_latents:
            source = draw_episodes(self.task, sizes, base.latents, draw)
        else:
            source = self.task._draw_episodes(sizes, draw)
        of_base, of_source = (variables_of(self.algorithm, each) for each in (base, source))
        return _Pairs(base, source, of_base, of_source, swap(self.parts, of_base, of_source))

    def _gain_of_swapping_all(self, pairs: _Pairs) -> float:
        before, whole, after = (self._means(each, pairs.base) for each in pairs[2:])
        return float(1 - _apart(whole, after).mean() / _apart(before, after).mean())

    def _find_way(self, pairs: _Pairs) -> str | None:
        """Set `moved` to the first way of building contexts that works, or say why none does."""
        base, is_chain = pairs.base, self.task.queries_follow_context
        if base.extras:
            return "the task's extras could not be made to fit one"
        if is_chain and not torch.equal(base.y[:, :-1], base.x[:, 1:]):
            return "the task's queries follow from its contexts"
        ways: list[Sequence[str]] = []
        if all(torch.equal(pairs.wanted[name], each) for name, each in pairs.of_source.items()):
            ways.append(())
        if not is_chain:
            real = [n for n in ("y_context", "x_context") if getattr(base, n).is_floating_point()]
            ways += [real[: count + 1] for count in range(len(real))]
        for way in ways:
            self.moved = way
            if self._target(pairs)[1].double().mean() >= _LEAST_BUILT:
                return None
        return "descent through summarise finds none" if any(ways) else "the examples are discrete"

    def _target(self, pairs: _Pairs) -> tuple[Episodes, Bool[Tensor, " batch"]]:
        """And whether the algorithm, run on each of its contexts, gives the wanted answers."""
        target = self._solved(pairs) if self.moved else _asked(self.task, pairs.source, pairs.base)
        found = variables_of(self.algorithm, target)
        before, after, got = (self._means(v, target) for v in (pairs.of_base, pairs.wanted, found))
        is_true = _apart(got, after) <= _TOLERANCE * (_apart(before, after) + self.usual_change)
        if self.moved:
            is_true &= self._misses(found, pairs.wanted) <= _TOLERANCE
        return target, is_true

    @torch.inference_mode(False)
    def _solved(self, pairs: _Pairs) -> Episodes:
        """The base, moved towards the wanted variables by descent, which changes it little."""
        base = pairs.base[:]  # which takes it out of inference mode
        starts = {name: getattr(base, name) for name in self.moved}
        units = {name: each.std().nan_to_num().clamp(min=1e-30) for name, each in starts.items()}
        changes = {n: torch.zeros_like(each, requires_grad=True) for n, each in starts.items()}
        optimizer = torch.optim.LBFGS(
            changes.values(),
            max_iter=_MOST_STEPS,
            history_size=_HISTORY,
            tolerance_change=_CLOSE_ENOUGH * len(base),
            line_search_fn="strong_wolfe",
        )

        def moved() -> Episodes:
            return replace(base, **{n: starts[n] + units[n] * changes[n] for n in starts})

        def loss() -> Float[Tensor, ""]:
            optimizer.zero_grad()
            total = self._misses(variables_of(self.algorithm, moved()), pairs.wanted).sum()
            total.backward()
            return total

        try:
            optimizer.step(loss)
        except RuntimeError:  # no gradient passes through summarise
            return base
        with torch.no_grad():
            return moved()

    def _misses(self, found: Variables, wanted: Variables) -> Float[Tensor, " batch"]:
        """The sum of the variables' mean squared errors, each in units of its scale."""
        errors = ((found[n].double() - wanted[n].double()) / self.scales[n] for n in wanted)
        return torch.stack([each[..., None].flatten(1).square().mean(1) for each in errors]).sum(0)

    def _means(self, variables: Variables, episodes: Episodes) -> Answers:
        answers = answers_of(self.algorithm, variables, episodes.x_query, self.task.y)
        return as_means(answers.double(), self.task.y)


def _asked(task: Task, source: Episodes, base: Episodes) -> Episodes:
    """The source's context with the base's queries."""
    if base.extras.keys() - {SequenceTask.ANSWERS}:
        raise ValueError(
            f"{type(task).__name__} has extras, so with algorithm= a source cannot be "
            "given its base's query. Leave same_query out."
        )
    length, y_context = source.n_context, source.y_context
    if task.queries_follow_context and length:  # the last output is the first query
        y_context = torch.cat([y_context[:, :-1], base.x_query[:, :1]], dim=1)
    factors = {
        name: torch.cat([own[:, :length], base.factors[name][:, length:]], dim=1)
        for name, own in source.factors.items()
    }
    asked = replace(source, x_query=base.x_query, y_query=base.y_query)
    return replace(asked, y_context=y_context, factors=factors)


def _answered(
    task: Task, algorithm: Algorithm, episodes: Episodes, variables: Variables
) -> Episodes:
    """With these variables, and the algorithm's answers as the right ones."""
    answered = with_answers(task, episodes, checked_answers(algorithm, variables, episodes, task.y))
    return replace(answered, latents={**episodes.latents, **variables})


def with_answers(task: Task, episodes: Episodes, predictions: Answers) -> Episodes:
    """With these predictions as the right answers."""
    answers, extras = task.y.unflatten(predictions), dict(episodes.extras)
    if task.queries_follow_context:
        extras[SequenceTask.ANSWERS] = answers.softmax(-1).float()
    right = answers.argmax(-1) if isinstance(task.y, Categorical) else answers
    return replace(episodes, y_query=right.to(episodes.y_query), extras=extras)


def _apart(first: Answers, second: Answers) -> Float[Tensor, " batch"]:
    return (first - second).square().flatten(1).mean(1)


def _scale(first: Tensor, second: Tensor) -> float:
    """A variable that never changes is measured against its size."""
    change = float((first.double() - second.double()).square().mean().sqrt())
    size = float(first.double().square().mean().sqrt())
    return change if change > _ROUNDING * size else size or 1.0


def _joined(batches: Sequence[Episodes]) -> Episodes:
    def join(values: Sequence[Any]) -> Any:
        if isinstance(values[0], Mapping):
            return {name: join([each[name] for each in values]) for name in values[0]}
        return torch.cat(list(values)) if isinstance(values[0], Tensor) else [*chain(*values)]

    return Episodes(**join([vars(each) for each in batches]))
