"""Which algorithm does a model run?"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from scipy.optimize import minimize

from factorlens.analysis.engine.candidates import (
    ROUNDING,
    Distances,
    distances,
    find_algorithm,
    nearest_constant,
    offered_by,
)
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.intervals import Combine, Formula, Scores, Tally, resample
from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.engine.plan import FEWEST_GROUPS, Plan
from factorlens.analysis.engine.result import Result, Row
from factorlens.analysis.engine.runner import predict
from factorlens.analysis.engine.saving import Savable
from factorlens.analysis.engine.scorers import ContextFree
from factorlens.core.algorithms import (
    Algorithm,
    Variables,
    answers_of,
    check_algorithm,
    checked_answers,
    variables_of,
)
from factorlens.core.batch import Answers
from factorlens.core.checks import check_count, listed
from factorlens.core.episodes import curve_lengths
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.task import Task, TextTask
from factorlens.core.variables import Categorical
from factorlens.experiments.over_training import over_training
from factorlens.report.plots import plot_distances
from factorlens.report.text import MODEL_ROW, format_interval, format_score, metric_label
from factorlens.training.run import Run

Settings = tuple[float, ...]

_LEAST_EXPLAINED = 0.7
_NEGLIGIBLE = 0.05  # a difference between two distances, as a share of the smaller
_RISK = 0.005  # at each end of a paired difference
_MOST_CANDIDATES = 1024
_SUMMARY = ("step", "n_context", "nearest", "tied", "is_near", "match", "explained")

_DECADES = 6  # to either side of a setting's own value
_WHOLE_DECADES = 2  # above a whole number, which may be a number of steps to take
_NEIGHBOURS = 4
_EXACT = 1e-6  # of the next whole number's distance
_UNUSABLE = (ArithmeticError, LookupError, RuntimeError, ValueError)
_COARSE_STEP, _FINE_STEP = 1 / 2, 1 / 8  # in decades
_FARTHEST = 1e100  # in place of what a diverging algorithm gives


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
        return self.explained_low >= _LEAST_EXPLAINED and not self.ignores_context

    @property
    def match(self) -> str | None:
        return self.nearest if self.is_near and not self.tied else None

    def _sentence(self) -> str:
        if math.isnan(self.explained):
            return "no candidate is near, because the model always gives the same answer."
        amount = f"{self.explained:.1%}" if self.explained > 0 else "none"
        share = f"accounts for {amount} of the variation in the model's answers"
        if self.is_near:
            return f"the nearest is {self.nearest!r}, which {share}."
        if self.explained_low >= _LEAST_EXPLAINED:
            return "no candidate is as near as an answer that ignores the context."
        doubt = "surely " if self.explained_high >= _LEAST_EXPLAINED else ""
        return f"no candidate is {doubt}near. The least far, {self.nearest!r}, {share}."


@dataclass(frozen=True)
class Entry(Savable):
    """What a comparison knows of a row besides."""

    step: int | None
    settings: Mapping[str, float]


class Comparison(Result):
    """The result of `compare`. Its score is the distance of the nearest candidate.

    The properties are for `n_context` and the last snapshot. `to_summary` has the others.

    Attributes:
        left_out: Usual candidates that could not be computed, each with the reason.
    """

    left_out: Mapping[str, str]
    _entries: tuple[Entry, ...]
    _findings: tuple[Finding, ...]

    @property
    def nearest(self) -> str:
        """The least far candidate, even if it is far or tied. `match` minds both."""
        return self._finding.nearest

    @property
    def tied(self) -> tuple[str, ...]:
        """The candidates that cannot be told apart from the nearest."""
        return self._finding.tied

    @property
    def explained(self) -> float:
        """The share of the variation in the model's answers that the nearest accounts for."""
        return self._finding.explained

    @property
    def is_near(self) -> bool:
        """Whether that share is surely 0.7 or more, and no context-free answer is nearer."""
        return self._finding.is_near

    @property
    def match(self) -> str | None:
        """The nearest candidate if it is near and tied with none, and otherwise `None`."""
        return self._finding.match

    @property
    def distances(self) -> dict[str, float]:
        """Each candidate's distance, from the least."""
        return {row.label: row.score for row, _ in self._shown if row.label}

    @property
    def settings(self) -> dict[str, dict[str, float]]:
        """Each candidate's settings, as they were tuned."""
        return {row.label: dict(entry.settings) for row, entry in self._shown if row.label}

    def to_frame(self) -> pd.DataFrame:
        """A row for each candidate, length and step, with `algorithm`, `step` and `settings`."""
        table = super().to_frame()
        return table.assign(
            algorithm=table["label"],
            step=pd.array([each.step for each in self._entries], dtype="Int64"),
            settings=pd.Series([dict(each.settings) for each in self._entries]),
        )

    def to_summary(self) -> pd.DataFrame:
        """The finding at each step and context length."""
        records = [[getattr(each, name) for name in _SUMMARY] for each in self._findings]
        return pd.DataFrame(records, columns=_SUMMARY).astype({"step": "Int64"})

    def plot(self, ax: Axes | None = None) -> Axes:
        """The distances over the snapshots if there are some, and otherwise by context length."""
        table = self.to_frame()
        if table["step"].nunique() > 1:
            return plot_distances(table[table["n_context"] == self._finding.n_context], "step", ax)
        return plot_distances(table, "n_context", ax)

    @property
    def _finding(self) -> Finding:
        length = self._selected[MODEL_ROW].n_context
        return [each for each in self._findings if each.n_context == length][-1]

    @property
    def _shown(self) -> list[tuple[Row, Entry]]:
        place = (self._finding.step, self._finding.n_context)
        pairs = zip(self._rows, self._entries, strict=True)
        own = [(row, entry) for row, entry in pairs if (entry.step, row.n_context) == place]
        return sorted(own, key=lambda pair: (pair[0].control != MODEL_ROW, pair[0].score))

    def _headline(self) -> str:
        found = self._finding
        step = "" if found.step is None else f" at step {found.step}"
        where = f"compare{step}, on {self.split} data with {found.n_context} examples"
        lines = [f"{where}: {found._sentence()}"]
        if found.is_near and found.tied:
            others = [name for name in found.tied if name not in found.coinciding]
            ties = {": their answers coincide here": found.coinciding, " on these episodes": others}
            lines += [
                f"It cannot be told apart from {_either(n)}{w}." for w, n in ties.items() if n
            ]
            matched = (
                f for f in self._findings if (f.step, f.match) == (found.step, found.nearest)
            )
            if lengths := [each.n_context for each in matched]:
                lines.append(f"It is the only match at context length {_either(lengths)}.")
        lines += [f"The {name} is left out: {why}." for name, why in self.left_out.items()]
        return "\n".join(lines)

    def _readable(self) -> pd.DataFrame:
        columns = ["", metric_label(self.metric), "95% interval", "Settings"]
        lines = [
            (
                row.label or f"({row.control.replace('_', ' ')})",
                format_score(row.score, self.metric),
                format_interval(row.low, row.high, self.metric),
                ", ".join(f"{name}={value:.3g}" for name, value in entry.settings.items()),
            )
            for row, entry in self._shown
        ]
        table = pd.DataFrame(lines, columns=columns)
        return table if table["Settings"].any() else table.drop(columns="Settings")


@usual_defaults()
def compare(
    model: Model | Run | Mapping[int, Model],
    task: Task,
    *,
    algorithms: Algorithm | str | Iterable[Algorithm | str] | None = None,
    split: str = "test",
    n_context: int | None = None,
    context_lengths: Iterable[int] | None = None,
    n_episodes: int = 1024,
    tune: bool = True,
    seed: int = 0,
) -> Comparison:
    """Measure how far a model's answers are from those of some candidate algorithms.

    The distance is the mean squared difference for values, and KL(candidate ‖ model) for classes.

    Args:
        model: The model. For a curve over training, a `Run` with snapshots, or models by step.
        task: The task.
        algorithms: `Algorithm`s, or names of the task's own. By default all of those: what
            `task.algorithms()` gives, its reference, and the posterior over its latent pool.
        split: The episodes to score on.
        n_context: The length that `.nearest` is for. By default the middle of the task's range.
        context_lengths: Further lengths. By default none for snapshots, and otherwise powers of
            two, as in `evaluate`.
        n_episodes: Episodes to score on at each length. Half as many others tune the settings.
        tune: Fit each algorithm's settings to the model, at each length and step.
        seed: Fixes the episodes, which are the same for every candidate and snapshot.
    """
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    check_count("n_episodes", n_episodes, at_least=FEWEST_GROUPS)
    if context_lengths is None and isinstance(model, Run | Mapping):
        context_lengths = []
    lengths = curve_lengths(context_lengths, task.n_context if n_context is None else n_context)
    candidates, left_out = candidates_of(task, algorithms)
    trial = plan.sized(FEWEST_GROUPS).scoring().sample()
    for each in candidates:
        check_algorithm(each, trial, task.y)
    context_free = ContextFree(plan)
    lineups = [
        _Lineup(replace(plan, n_context=n).apart("compare", n), candidates, context_free, tune)
        for n in sorted(lengths | {plan.n_context})
    ]
    metric = "kl" if isinstance(task.y, Categorical) else "squared_distance"

    def compare_one(learner: Model, task: Task) -> Comparison:
        with borrowed(learner, task):
            contests = [_Contest(lineup, learner) for lineup in lineups]
        rows, entries, findings = [], [], []
        for contest in contests:
            findings.append(finding := contest.judge(contests))
            is_headline = finding.n_context == plan.n_context
            row = partial(Row, n_context=finding.n_context, selected=is_headline)
            for each in contest.tuned:
                own = Estimate.of(_resampled([contest.of_candidates[each.name]]))
                is_selected = is_headline and each.name == finding.nearest
                rows.append(row(MODEL_ROW, *own, label=each.name, selected=is_selected))
                entries.append(Entry(None, dict(each.settings)))
            for name, of_control in contest.of_controls.items():
                rows.append(row(name, *Estimate.of(_resampled([of_control]))))
                entries.append(Entry(None, {}))
        found = partial(Comparison._of, "compare", "the model's answers", metric, learner, plan)
        return found(rows, left_out=left_out, _entries=tuple(entries), _findings=tuple(findings))

    if not isinstance(model, Run | Mapping):
        return compare_one(model, task)
    curve = over_training(model, compare_one, task=task, progress=False)
    return _joined({step: each for (_, step), each in curve.results.items()})


def candidates_of(
    task: Task, wanted: Algorithm | str | Iterable[Algorithm | str] | None
) -> tuple[list[Algorithm], dict[str, str]]:
    """With the reason for each usual one that is left out."""
    offered = offered_by(task) if wanted is None else {}
    found = [each for each in offered.values() if isinstance(each, Algorithm)]
    if wanted is not None:
        given = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else wanted
        given = listed("algorithms", given, at_most=_MOST_CANDIDATES)
        found = [find_algorithm(task, each) for each in given]
    if not found:
        raise ValueError(
            "There is no algorithm to compare with. Pass algorithms=[fl.Algorithm(...)], or give "
            f"{type(task).__name__} a method algorithms() that returns some."
        )
    names = [each.name for each in found]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two algorithms are named {repeated[0]!r}. Give each its own name.")
    return found, {name: each for name, each in offered.items() if isinstance(each, str)}


def _joined(by_step: Mapping[int, Comparison]) -> Comparison:
    """Its selected rows, and so its attributes, are those of the last step."""
    last, steps = by_step[max(by_step)], by_step.items()
    rows = (replace(r, selected=r.selected and c is last) for _, c in steps for r in c._rows)
    entries = (replace(each, step=step) for step, own in steps for each in own._entries)
    findings = (replace(each, step=step) for step, own in steps for each in own._findings)
    return replace(last, _rows=tuple(rows), _entries=tuple(entries), _findings=tuple(findings))


class _Lineup:
    """The episodes and the candidates' answers at one context length, which snapshots share."""

    def __init__(
        self, plan: Plan, candidates: Sequence[Algorithm], context_free: ContextFree, tune: bool
    ) -> None:
        self.task, self.test = plan.task, plan.scoring().sample()
        self.context_free = context_free(self.test)
        tunable = [each for each in candidates if tune and each.settings]
        if tunable:  # settings that were tuned off distribution would hide what changes there
            split = "train" if plan.split == "train" else "validation"
            self._validation = replace(plan.parts().validation, split=split).sample()
        self._to_tune_on = {each: variables_of(each, self._validation) for each in tunable}
        self._variables = {each: variables_of(each, self.test) for each in tunable}
        self._answers = {each: self._answers_of(each, each) for each in candidates}

    def fitted_to(self, model: Model) -> tuple[dict[Algorithm, Answers], list[str]]:
        """Each candidate as it was tuned, with its answers, and the names of those that changed."""
        wanted = predict(model, self.task, self._validation) if self._to_tune_on else None

        def distance(variables: Variables, algorithm: Algorithm) -> float:
            assert wanted is not None
            try:
                answers = answers_of(algorithm, variables, self._validation.x_query, self.task.y)
            except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
                return torch.inf  # a penalty may be too small to solve with
            return float(distances(self.task, self._validation, answers, wanted).mean())

        fitted = {}
        for old, answers in self._answers.items():
            own = self._to_tune_on.get(old)
            new = old if own is None else _tuned(old, partial(distance, own))
            fitted[new] = answers if new is old else self._answers_of(old, new)
        return fitted, [each.name for each in fitted if each not in self._answers]

    def _answers_of(self, candidate: Algorithm, tuned: Algorithm) -> Answers:
        variables = self._variables.get(candidate) or variables_of(candidate, self.test)
        return checked_answers(tuned, variables, self.test, self.task.y)


class _Contest:
    """How far one model is from each candidate and control, in each episode of one length."""

    def __init__(self, lineup: _Lineup, model: Model) -> None:
        task, episodes = lineup.task, lineup.test
        self._between, self._n_context = partial(distances, task, episodes), episodes.n_context
        self.tuned, self._retuned = lineup.fitted_to(model)
        self._answers = {each.name: answers for each, answers in self.tuned.items()}
        own = predict(model, task, episodes)
        if not self._between(own, own).isfinite().all():
            raise ValueError("The model predicts infinity. Check its weights and any hooks on it.")
        if isinstance(task, TextTask) and model.prepare(episodes[:2]).can_grade:
            _check_distribution(own)
        controls = {"context_free": lineup.context_free, "constant": nearest_constant(task, own)}
        self.of_candidates = {name: self._between(a, own) for name, a in self._answers.items()}
        self.of_controls = {name: self._between(a, own) for name, a in controls.items()}
        self._rounding = ROUNDING * float(self.of_controls["constant"].mean())

    def judge(self, at_all_lengths: Sequence["_Contest"]) -> Finding:
        """Between candidates that are equally far here, the other lengths decide the nearest."""
        own = self.of_candidates
        least = min(own, key=lambda name: float(own[name].mean()))
        level = [name for name in own if not self._is_farther(own[name], own[least])]
        equal = [name for name in level if not self._exceeds(own[name], own[least])]
        nearest = min(equal, key=lambda name: sum(each._cost(name) for each in at_all_lengths))
        tied = tuple(name for name in level if name != nearest)
        apart = {n: self._between(self._answers[n], self._answers[nearest]) for n in tied}
        both = [own[nearest], self.of_controls["constant"]]
        return Finding(
            None,
            self._n_context,
            nearest,
            tied,
            tuple(name for name in tied if apart[name].mean() <= self._rounding),
            *Estimate.of(_resampled(both, lambda means: 1 - means[..., 0] / means[..., 1])),
            ignores_context=self._is_farther(own[nearest], self.of_controls["context_free"]),
        )

    def _cost(self, name: str) -> float:
        """The log of the distance. Of two that fit alike, the one that needed no tuning wins."""
        distance = max(float(self.of_candidates[name].mean()), self._rounding, 1e-300)
        return math.log(distance) + math.log1p(_NEGLIGIBLE) * (name in self._retuned)

    def _is_farther(self, first: Distances, second: Distances) -> bool:
        """By a paired test, and by enough to matter."""
        if not self._exceeds(first, second):
            return False
        return bool(_resampled([first - second])[1:].quantile(_RISK) > 0)

    def _exceeds(self, first: Distances, second: Distances) -> bool:
        margin = max(_NEGLIGIBLE * float(second.mean()), self._rounding)
        return float((first - second).mean()) > margin


def _resampled(
    terms: Sequence[Distances], combine: Combine = lambda means: means[..., 0]
) -> Scores:
    formula = Formula(torch.stack(list(terms), dim=-1), combine)
    return resample([Tally.of(formula, torch.arange(len(terms[0])))])[0]


def _check_distribution(log_probs: Answers) -> None:
    """Answers with one first token each get its probability, in every episode."""
    labels = log_probs.flatten(0, 1)[:, :-1]
    if labels.unique(dim=1).shape[1] < labels.shape[1]:
        raise ValueError(
            "Some of this task's answers start with the same token, so the model gives no "
            "distribution over them to compare. Keep pairs whose answers start differently, or "
            "use evaluate."
        )


def _either(names: Sequence[str | int]) -> str:
    *others, last = map(repr, names)
    return f"{', '.join(others)} or {last}" if others else last


def _tuned(algorithm: Algorithm, distance: Callable[[Algorithm], float]) -> Algorithm:
    """With the settings that bring it nearest. Unless the gain matters, nothing changes."""
    untuned = distance(algorithm)
    is_whole = any(isinstance(each, int) for each in algorithm.settings.values())

    def changed(values: Settings) -> Algorithm:
        return algorithm.with_settings(**dict(zip(algorithm.settings, values, strict=True)))

    @cache
    def attempt(values: Settings) -> float:
        try:
            found = distance(changed(values))
        except _UNUSABLE:
            if not is_whole:
                raise
            return _FARTHEST  # as with more neighbours than examples
        return found if found < _FARTHEST else _FARTHEST

    best = _best_whole(_searched(tuple(algorithm.settings.values()), attempt), attempt)
    found = changed(best)
    at_floor = [name for name, n in found.settings.items() if isinstance(n, int) and n == 1]
    above = tuple(2 if name in at_floor else each for name, each in found.settings.items())
    if at_floor and attempt(best) > _EXACT * attempt(above):
        # No whole number fits, so this may be a real one, written as in {"penalty": 1}.
        real = found.with_settings(**dict.fromkeys(at_floor, 1.0))
        with suppress(AssertionError, TypeError, *_UNUSABLE):
            if (better := _tuned(real, distance)) is not real:
                return better
    return found if (1 + _NEGLIGIBLE) * attempt(best) < min(untuned, _FARTHEST) else algorithm


def _searched(own: Settings, attempt: Callable[[Settings], float]) -> Settings:
    """Grids along each setting, then a local search."""
    tried: dict[Settings, float] = {}

    def at(decades: Iterable[float]) -> float:
        values = tuple(map(_scaled, own, decades))
        return tried.setdefault(values, attempt(values))

    axes, best = np.eye(len(own)), np.zeros(len(own))
    for reach, step in ((_DECADES, _COARSE_STEP), (_COARSE_STEP, _FINE_STEP)):
        offsets = sorted(np.linspace(-reach, reach, round(2 * reach / step) + 1), key=abs)
        for axis in axes:
            best = min((best + offset * axis for offset in offsets), key=at)
    simplex = np.vstack([best, best + _FINE_STEP * axes])
    options = {"initial_simplex": simplex, "xatol": 1e-5, "fatol": np.inf, "maxfev": 60 * len(axes)}
    minimize(at, best, method="Nelder-Mead", options=options)
    return min(tried, key=tried.__getitem__)


def _scaled(own: float, decades: float) -> float:
    if isinstance(own, int):
        return max(1, round(own * 10 ** min(float(decades), _WHOLE_DECADES)))
    return own * 10 ** float(np.clip(decades, -_DECADES, _DECADES))


def _best_whole(values: Settings, attempt: Callable[[Settings], float]) -> Settings:
    """A search by factors can step over the best whole number, so its neighbours are tried."""
    for place, value in enumerate(values):
        if isinstance(value, int):
            steps = sorted(range(-_NEIGHBOURS, _NEIGHBOURS + 1), key=abs)
            near = [value + step for step in steps if value + step > 0]
            values = min(((*values[:place], n, *values[place + 1 :]) for n in near), key=attempt)
    return values
