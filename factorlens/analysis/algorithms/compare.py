"""Which algorithm does a model run?"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from factorlens.analysis.algorithms.candidates import Candidates, candidates_of
from factorlens.analysis.algorithms.distances import distance_name, distances
from factorlens.analysis.algorithms.judging import Contest, Finding, resampled
from factorlens.analysis.algorithms.result import Comparison, Entry
from factorlens.analysis.algorithms.tuning import tuned
from factorlens.analysis.engine.context_free import ContextFree
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.engine.plan import FEWEST_GROUPS, Plan
from factorlens.analysis.engine.result import Row, origin_of
from factorlens.analysis.engine.runner import predict
from factorlens.core.algorithms import (
    Algorithm,
    Variables,
    answers_of,
    check_algorithm,
    checked_answers,
    variables_of,
)
from factorlens.core.batch import Answers
from factorlens.core.checks import check_count
from factorlens.core.episodes import Episodes, curve_lengths
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.task import Task, TextTask
from factorlens.report.text import MODEL_ROW
from factorlens.training.run import Run


@usual_defaults()
def compare(
    model: Model | Run | Mapping[int, Model],
    task: Task,
    *,
    algorithms: Candidates = None,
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
    snapshots = _snapshots(model)
    if context_lengths is None and None not in snapshots:
        context_lengths = []
    lengths = curve_lengths(context_lengths, task.n_context if n_context is None else n_context)
    candidates, left_out = candidates_of(task, algorithms)
    trial = replace(plan, n_episodes=FEWEST_GROUPS).scoring().sample()
    for each in candidates:
        check_algorithm(each, trial, task.y)
    context_free = ContextFree(task, plan.n_context, seed)
    trials = [
        _Trial(replace(plan, n_context=length).apart("compare", length), candidates, context_free)
        for length in sorted(lengths | {plan.n_context})
    ]
    entries, findings, last_step = list[tuple[Row, Entry]](), list[Finding](), list(snapshots)[-1]
    for step, load in snapshots.items():
        with borrowed(learner := load(), task):
            held = [trial.hold(learner, tune) for trial in trials]
        for contest, fitted in held:
            findings.append(finding := contest.judge(step, [each for each, _ in held]))
            is_headline = step == last_step and finding.n_context == plan.n_context
            entries += _entries(contest, fitted, finding, is_headline)
    return Comparison(
        analysis="compare",
        target="the model's answers",
        split=split,
        metric=distance_name(task),
        origin=origin_of(learner, seed),
        left_out=left_out,
        _rows=tuple(row for row, _ in entries),
        _entries=tuple(entry for _, entry in entries),
        _findings=tuple(findings),
    )


def _snapshots(
    model: Model | Run | Mapping[int, Model],
) -> dict[int | None, Callable[[], Model]]:
    """Each is loaded only when its turn comes. A lone model has no step."""
    by_step = model.snapshots if isinstance(model, Run) else model
    if not isinstance(by_step, Mapping):
        return {None: lambda: by_step}
    if not by_step:
        raise ValueError("There are no snapshots. Train with keep=, or pass run.model.")
    steps = sorted(check_count("A snapshot's step", step, at_least=0) for step in by_step)
    return {step: partial(by_step.__getitem__, step) for step in steps}


class _Summaries:
    """Episodes with the candidates' variables, which every snapshot shares."""

    def __init__(self, plan: Plan, candidates: Iterable[Algorithm]) -> None:
        self.episodes: Episodes = plan.sample()
        self.variables: dict[str, Variables] = {
            each.name: variables_of(each, self.episodes) for each in candidates
        }


@dataclass(frozen=True, eq=False)
class _Trial:
    """All that is fixed at one context length."""

    plan: Plan
    candidates: Sequence[Algorithm]
    context_free: ContextFree

    def hold(self, model: Model, tune: bool) -> tuple[Contest, Sequence[Algorithm]]:
        """With the candidates as they were tuned."""
        task, (test, answers) = self.plan.task, self._test
        has_settings = any(each.settings for each in self.candidates)
        fitted = self._tuned(model) if tune and has_settings else self.candidates
        retuned = {
            new.name: checked_answers(new, test.variables[new.name], test.episodes, task.y)
            for old, new in zip(self.candidates, fitted, strict=True)
            if new is not old
        }
        own, context_free = predict(model, task, test.episodes), self.context_free(test.episodes)
        if not distances(task, test.episodes, own, own).isfinite().all():
            raise ValueError("The model predicts infinity. Check its weights and any hooks on it.")
        if isinstance(task, TextTask) and model.prepare(test.episodes[:2]).can_grade:
            _check_distribution(own)
        contest = Contest(task, test.episodes, own, answers | retuned, context_free, list(retuned))
        return contest, fitted

    @cached_property
    def _test(self) -> tuple[_Summaries, dict[str, Answers]]:
        """Only candidates with settings need their variables again."""
        test, answers = _Summaries(self.plan.scoring(), self._with_settings), {}
        for each in self.candidates:
            own = test.variables[each.name] if each.settings else variables_of(each, test.episodes)
            answers[each.name] = checked_answers(each, own, test.episodes, self.plan.task.y)
        return test, answers

    @cached_property
    def _validation(self) -> _Summaries:
        # Settings that were tuned off distribution would hide what changes there.
        plan = self.plan.parts().validation
        plan = replace(plan, split="train") if self.plan.split == "train" else plan
        return _Summaries(plan, self._with_settings)

    @property
    def _with_settings(self) -> list[Algorithm]:
        return [each for each in self.candidates if each.settings]

    def _tuned(self, model: Model) -> list[Algorithm]:
        task, episodes = self.plan.task, self._validation.episodes
        own = predict(model, task, episodes)

        def distance(algorithm: Algorithm) -> float:
            variables = self._validation.variables[algorithm.name]
            try:
                answers = answers_of(algorithm, variables, episodes.x_query, task.y)
            except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
                return torch.inf  # a penalty may be too small to solve with
            return float(distances(task, episodes, answers, own).mean())

        return [tuned(each, distance) for each in self.candidates]


def _entries(
    contest: Contest, fitted: Sequence[Algorithm], finding: Finding, is_headline: bool
) -> list[tuple[Row, Entry]]:
    row = partial(Row, n_context=finding.n_context)
    entries = [
        (
            row(
                MODEL_ROW,
                *Estimate.of(resampled([contest.of_candidates[each.name]])),
                label=each.name,
                selected=is_headline and each.name == finding.nearest,
            ),
            Entry(finding.step, dict(each.settings)),
        )
        for each in fitted
    ]
    return entries + [
        (row(name, *Estimate.of(resampled([own])), selected=is_headline), Entry(finding.step, {}))
        for name, own in contest.of_controls.items()
    ]


def _check_distribution(log_probs: Answers) -> None:
    """Answers with one first token each get its probability, in every episode."""
    labels = log_probs.flatten(0, 1)[:, :-1]
    if labels.unique(dim=1).shape[1] < labels.shape[1]:
        raise ValueError(
            "Some of this task's answers start with the same token, so the model gives no "
            "distribution over them to compare. Keep pairs whose answers start differently, or "
            "use evaluate."
        )
