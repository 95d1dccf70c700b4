"""How well a model predicts, by context length, and how much of that it owes to the context."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from matplotlib.axes import Axes

from factorlens.analysis.engine.hooks import borrowed, untrained_copy
from factorlens.analysis.engine.metrics import Metric, MetricOption, Outcome
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.result import Controls, Result, Row
from factorlens.analysis.engine.scan import choose_controls
from factorlens.analysis.engine.scorers import (
    ContextFree,
    Marks,
    Scorer,
    answer_scorer,
    effect_scorer,
    has_own_metric,
)
from factorlens.core.checks import check_positive
from factorlens.core.definition import is_rendered
from factorlens.core.episodes import Episodes, curve_lengths
from factorlens.core.pool import DRAWN_INPUTS
from factorlens.core.protocol import Model
from factorlens.core.randomness import Draw, derive_seed, seeded_generator, usual_defaults
from factorlens.core.task import Task, TextTask
from factorlens.core.variables import Categorical, NextToken
from factorlens.report.plots import plot_curves
from factorlens.report.text import MODEL_ROW

_CONTROLS = ("reference", "context_free")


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
    metric: MetricOption | None = None,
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
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    lengths = curve_lengths(context_lengths, task.n_context if n_context is None else n_context)
    offered = ["context_free"] if _check_flipping(task, flip_labels) else _CONTROLS
    chosen, baseline = choose_controls(controls, offered), ContextFree(plan)
    by_task, rows = has_own_metric(task) and metric in (None, task.metric), []
    with borrowed(model, task):
        scorer = answer_scorer(model, plan, None if by_task else metric)
        if by_task:  # the default metric is the mean of the scores
            scorer = Marks(task, scorer.metric, scorer.is_text, mark=task.score)
        for length in sorted(lengths | {plan.n_context}):
            episodes = episodes_to_evaluate(replace(plan, n_context=length), n_query)
            episodes = _flipped(task, episodes, flip_labels, seed) if flip_labels else episodes
            outcomes = outcomes_on(model, scorer, episodes, baseline, chosen)
            own = rows_of(scorer, episodes, outcomes)
            rows += [replace(row, selected=length == plan.n_context) for row in own]
    target = f"y with {100 * flip_labels:g}% of the labels flipped" if flip_labels else "y"
    name = str(task.metric) if by_task else scorer.metric.name
    return EvaluationResult._of("evaluate", target, name, model, plan, rows, scorer)


@usual_defaults()
def icl_score(
    model: Model,
    task: Task,
    *,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 2048,
    metric: str | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> Result:
    """The in-context learning score: accuracy with a context, less accuracy with none.

    Both are on the same queries. In a regression, it is how far the squared error drops, and
    for a sequence the KL. The model must accept an empty context, as causal ones do. Options that
    are not listed are `evaluate`'s.

    Args:
        metric: A language model's free answers count whole, unless this is `"first_token"`.
        controls: `False`, or some of `"reference"` and `"untrained"`.
        seed: Fixes the episodes, which are those of `evaluate`.
    """
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    chosen = choose_controls(controls, ("reference", "untrained"))
    episodes = episodes_to_evaluate(plan)
    gain = Metric("accuracy_gain" if task.y.metric == "accuracy" else f"{task.y.metric}_drop")

    def row(name: str, outcome: Outcome, without: Outcome, label: str | None = None) -> Row:
        estimate = gain.estimate(replace(outcome, unchanged=without.scores))
        return Row(name, *estimate, raw=float(outcome.scores.mean()), label=label)

    def row_of(name: str, own: Model) -> Row:
        without = scorer.under(own, None, {None: ()}, episodes)[None]
        return row(name, scorer.unchanged(own, episodes), without)

    with borrowed(model, task):
        reported, scorer = effect_scorer(model, plan, metric), answer_scorer(model, plan, metric)
        rows = [row_of(MODEL_ROW, model)]
        if "reference" in chosen:
            best = scorer.given(task._reference, episodes)
            bare = scorer.given(task._reference, episodes.without_context())
            if best and bare:
                rows.append(row("reference", best, bare, task._reference_name(episodes)))
        if "untrained" in chosen:
            rows += [row_of("untrained", fresh) for fresh in untrained_copy(model, seed)]
    return Result._of("icl_score", "y", gain.name, model, plan, rows, reported)


def episodes_to_evaluate(plan: Plan, n_query: int = 1) -> Episodes:
    drawn = replace(plan, seed=episodes_seed(plan.seed, plan.n_context))
    episodes = drawn.sample(n_query)
    if not (is_rendered(plan.task) and plan.task._are_of_pool(episodes)):
        return episodes
    # A pool's posterior needs the inputs as they were drawn.
    return replace(episodes, extras={**episodes.extras, DRAWN_INPUTS: drawn.drawn_inputs(episodes)})


def episodes_seed(seed: int, n_context: int) -> int:
    return derive_seed(seed, "evaluate", n_context)


def outcomes_on(
    model: Model,
    scorer: Scorer,
    episodes: Episodes,
    baseline: ContextFree,
    controls: Sequence[str] = _CONTROLS,
) -> dict[str, Outcome]:
    """The model's and the controls'."""
    found: dict[str, Outcome | None] = {MODEL_ROW: scorer.unchanged(model, episodes)}
    if "reference" in controls:
        found["reference"] = scorer.given(scorer.task._reference, episodes)
    if "context_free" in controls:
        found["context_free"] = scorer.context_free(model, episodes, baseline)
    return {name: each for name, each in found.items() if each}


def rows_of(scorer: Scorer, episodes: Episodes, outcomes: Mapping[str, Outcome]) -> list[Row]:
    def label(name: str) -> str | None:
        return scorer.task._reference_name(episodes) if name == "reference" else scorer.label(name)

    return [
        Row(name, *scorer.metric.estimate(each), n_context=episodes.n_context, label=label(name))
        for name, each in outcomes.items()
    ]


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
