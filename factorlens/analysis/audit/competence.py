"""Does the model do the task at all?"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.answers import underlying
from factorlens.analysis.audit.budget import MORE_IF_OPEN
from factorlens.analysis.evaluate import EvaluationResult, episodes_seed, evaluate_with_outcomes
from factorlens.analysis.plan import Plan
from factorlens.analysis.result import Row
from factorlens.analysis.scorers import FIRST_TOKEN
from factorlens.analysis.scoring import Estimate, choose_metric, measure
from factorlens.core.protocol import Model
from factorlens.core.task import TextTask
from factorlens.core.variables import Categorical
from factorlens.report.text import MODEL_ROW

LEAST_GAIN = 0.1  # of the way from a baseline to a perfect score
GUESSING = "guessing"

_CLEARLY = 2  # standard errors
_ROUNDING = 1e-4  # a model that is the baseline may round better than it in every episode


class Competence(NamedTuple):
    """How the model does against baselines that infer nothing.

    Attributes:
        ignores_context: Whether it is shown to do no better than with no context. A model that
            only guesses among the examples' answers fails the task, but its answers follow them.
    """

    evaluation: EvaluationResult
    does_task: bool | None
    ignores_context: bool


def check_competence(model: Model, plan: Plan, metric: str | None) -> Competence:
    is_text = isinstance(underlying(plan.task), TextTask)
    for each in (plan, plan.sized(MORE_IF_OPEN * plan.n_episodes)):
        evaluation, gains = _gains(model, each, metric)
        beats = list(map(_is_clear, gains, (is_text, True)))
        if False in beats or None not in beats:
            break
    else:
        beats = [b if g.score > _ROUNDING else False for b, g in zip(beats, gains, strict=True)]
    return Competence(evaluation, False not in beats and (all(beats) or None), beats[0] is False)


def _is_clear(gain: Estimate, must_be_large: bool) -> bool | None:
    # A list's answers can all be known, so a few lucky ones are not doing the task.
    if must_be_large and gain.high < LEAST_GAIN:
        return False
    return True if gain.low > _ROUNDING else False if gain.high < LEAST_GAIN else None


def _gains(model: Model, plan: Plan, metric: str | None) -> tuple[EvaluationResult, list[Estimate]]:
    """The share of the way to a perfect score: from no context, and on text from guessing."""
    evaluation, outcomes = evaluate_with_outcomes(model, plan, metric)
    own, baselines = outcomes[MODEL_ROW], [outcomes["context_free"].scores]
    y = plan.task.y
    if hasattr(underlying(plan.task), "texts") and isinstance(y, Categorical) and not y.shape:
        episodes = replace(plan, seed=episodes_seed(plan.seed, plan.n_context)).sample()
        labels = episodes.y.long()
        if metric == FIRST_TOKEN:
            batch: Any = model.prepare(episodes[:1])  # a language model's, by this metric
            labels = batch.first_tokens[labels]
        best = outcomes["reference"].scores if "reference" in outcomes else 1
        # A guess that nothing does better than is a way to do the task, and no baseline.
        guesses = [e for e in _guesses(labels[:, :-1], labels[:, -1:]) if _is_positive(best - e)]
        if any(each.any() for each in guesses):
            guessed = max(guesses, key=lambda each: float(each.mean()))
            baselines.append(guessed)
            estimate = measure("accuracy", replace(own, scores=guessed))
            row = Row(GUESSING, *estimate, n_context=plan.n_context)
            evaluation = replace(evaluation, _rows=(*evaluation._rows, row))
    gain = choose_metric("das", y)
    return evaluation, [measure(gain, replace(own, unchanged=each)) for each in baselines]


def _is_positive(values: Float[Tensor, " batch"]) -> bool:
    return bool(values.mean() > _CLEARLY * values.std() / len(values) ** 0.5)


def _guesses(
    shown: Int[Tensor, "batch n"], right: Int[Tensor, "batch 1"]
) -> list[Float[Tensor, " batch"]]:
    """The chance of being right, for some ways to pick an example's answer unasked."""
    in_context = (shown[:, :, None] == shown[:, None]).sum(-1)
    overall = shown.flatten().bincount()[shown]
    ways = [
        torch.ones(shown.shape),
        1 / in_context,
        *((counts == counts.amax(1, keepdim=True)).float() for counts in (in_context, overall)),
    ]
    return [(odds * (shown == right)).sum(1) / odds.sum(1) for odds in ways]
