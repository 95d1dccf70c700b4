"""How well a model predicts, by context length."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from matplotlib.axes import Axes

from factorlens.analysis.answers import ContextFree, has_own_metric
from factorlens.analysis.judge import Judge
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import borrowed
from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.drawn_inputs import with_drawn_inputs
from factorlens.analysis.result import Controls, Result, Row, choose_controls
from factorlens.analysis.scoring import Estimate, Metric, Outcome
from factorlens.core.checks import check_positive
from factorlens.core.episodes import Episodes, curve_lengths
from factorlens.core.protocol import Model
from factorlens.core.randomness import Draw, derive_seed, seeded_generator, usual_defaults
from factorlens.core.task import Task, TextTask, check_task
from factorlens.core.variables import Categorical, NextToken
from factorlens.report.plots import plot_curves
from factorlens.report.text import MODEL_ROW

_CONTROLS = ("reference", "context_free")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EvaluationResult(Result):
    """The result of `evaluate`. `to_frame` and `plot` show every context length."""

    @property
    def reference(self) -> float | None:
        """The score of the task's reference predictor on the same episodes, if it has one.

        On the latents of a pool, it is that of the posterior over the pool.
        """
        return self.controls.get("reference")

    @property
    def context_free(self) -> float | None:
        """The score of the best answer that ignores the context, or of a language model's own."""
        return self.controls.get("context_free")

    def plot(self, ax: Axes | None = None) -> Axes:
        """The score against context length."""
        return plot_curves(self.to_frame(), ax)

    def _headline(self) -> str:
        return f"{super()._headline()}, with {self._selected[MODEL_ROW].n_context} examples"


@usual_defaults()
def evaluate(
    model: Model,
    task: Task,
    *,
    split: str = "test",
    n_context: int | None = None,
    context_lengths: Iterable[int] | None = None,
    n_episodes: int = 2048,
    n_query: int = 1,
    flip_labels: float = 0.0,
    metric: Metric | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> EvaluationResult:
    """Score a model's answers, beside the task's reference predictor.

    Args:
        model: The model.
        task: The task.
        split: The episodes to score on.
        n_context: The length that `.score` is for. By default the middle of the task's range.
        context_lengths: Further lengths for the curve. By default, powers of two up to
            `n_context` if that is given, and otherwise up to the task's longest context.
        n_episodes: Episodes at each length.
        n_query: Queries an episode.
        flip_labels: The share of each context's class labels to replace with another class, at
            random. The right answers stay, so a model that ignores the context loses nothing. The
            reference is left out, because it takes every label to be true.
        metric: `"mse"` (the default), `"mae"` or `"r2"`; for classes, `"accuracy"` (the default)
            or `"cross_entropy"`; or a function of `(predictions, targets)`. For a language model
            on a `TextTask`, `"accuracy"` is of the whole greedy answer, and the others are
            `"first_token"`, `"log_prob"` and `"among_labels"`. For a sequence, the default is
            `"kl"`, from the exact next-token distribution.
        controls: `False`, or some of `"reference"` and `"context_free"`.
        seed: Fixes the episodes.
    """
    options = (split, n_context, context_lengths, n_episodes, n_query, flip_labels)
    return _evaluate(model, task, *options, metric, controls, seed)[0]


def evaluate_with_outcomes(
    model: Model, plan: Plan, metric: str | None
) -> tuple[EvaluationResult, dict[str, Outcome]]:
    """At one length, with the outcome behind each row."""
    options = (plan.split, plan.n_context, (), plan.n_episodes, 1, 0.0)
    return _evaluate(model, plan.task, *options, metric, True, plan.seed)


def _evaluate(
    model: Model,
    task: Task,
    split: str,
    n_context: int | None,
    context_lengths: Iterable[int] | None,
    n_episodes: int,
    n_query: int,
    flip_labels: float,
    metric: Metric | None,
    controls: Controls,
    seed: int,
) -> tuple[EvaluationResult, dict[str, Outcome]]:
    """With the outcomes at the longest length, whose scores are the standard ones."""
    by_task = has_own_metric(check_task(task)) and metric in (None, task.metric)
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    headline = plan.n_context
    lengths = curve_lengths(context_lengths, task.n_context if n_context is None else n_context)
    offered = ["context_free"] if _check_flipping(task, flip_labels) else _CONTROLS
    chosen, baseline = choose_controls(controls, offered), ContextFree(task, headline, seed)

    def estimate(outcome: Outcome, episodes: Episodes) -> Estimate:
        if by_task:  # the default metric is the mean of the scores
            answers = outcome.predictions.unflatten(0, (len(episodes), -1))
            outcome = replace(outcome, scores=task.score(answers, episodes).flatten())
        return judge.estimate(outcome)

    rows = []
    with borrowed(model, task):
        judge = replace(Judge.of(model, plan, None if by_task else metric), keeps_answers=by_task)
        for length in sorted(lengths | {headline}):
            drawn = replace(plan, n_context=length, seed=episodes_seed(seed, length))
            episodes = with_drawn_inputs(drawn, drawn.sample(n_query))
            labels = {"reference": task._reference_name(episodes), **judge.labels}
            if flip_labels:
                episodes = _flipped(task, episodes, flip_labels, seed)
            outcomes = {MODEL_ROW: judge.unchanged(model, episodes)}
            if "reference" in chosen and (best := judge.given(task._reference, episodes)):
                outcomes["reference"] = best
            if "context_free" in chosen:
                outcomes["context_free"] = judge.context_free(model, episodes, baseline)
            rows += [
                Row(
                    name,
                    *estimate(outcome, episodes),
                    n_context=length,
                    label=labels.get(name),
                    selected=length == headline,
                )
                for name, outcome in outcomes.items()
            ]
    result = EvaluationResult(
        analysis="evaluate",
        target=f"y with {100 * flip_labels:g}% of the labels flipped" if flip_labels else "y",
        split=split,
        metric=str(task.metric) if by_task else judge.name,
        origin=origin_of(model, seed),
        _rows=tuple(rows),
    )
    return result, outcomes


def _check_flipping(task: Task, share: float) -> bool:
    if check_positive("flip_labels", share, or_zero=True) > 1:
        raise ValueError(f"flip_labels is a share, from 0 to 1. Got {share}.")
    if share and isinstance(task.y, NextToken):
        raise ValueError(
            "A token sequence has no labels apart from its tokens. Leave flip_labels out."
        )
    if share and not isinstance(task.y, Categorical):
        raise ValueError(f"flip_labels needs class labels, but this task's y is {task.y}.")
    return share > 0


def _flipped(task: Task, episodes: Episodes, share: float, seed: int) -> Episodes:
    assert isinstance(task.y, Categorical)
    labels, n_classes = episodes.y_context, task.y.n_classes - isinstance(task, TextTask)
    draw = Draw(seeded_generator(seed, "flip", episodes.n_context), "test")
    # Rounded up or down at random, so that the share holds on average in short contexts too.
    counts = (share * episodes.n_context + draw.uniform(len(labels), 1).double()).floor()
    chosen = draw.uniform(labels.shape[:2]).argsort(dim=1) < counts
    others = (labels + 1 + draw.integers(n_classes - 1, labels.shape)) % n_classes
    chosen = chosen.reshape(*chosen.shape, *[1] * len(task.y.shape))
    return replace(episodes, y_context=torch.where(chosen, others, labels))


def episodes_seed(seed: int, n_context: int) -> int:
    return derive_seed(seed, "evaluate", n_context)
