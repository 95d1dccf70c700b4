"""Scores, with intervals from resampling whole episodes."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from factorlens.core.checks import check_name
from factorlens.core.randomness import seeded_generator
from factorlens.core.variables import Categorical, Variable

Metric = str | Callable[[Tensor, Tensor], Any]
"""A name, or a function of `(predictions, targets)` that gives one number or one for each row."""

_RESAMPLES = 1000
_COUNTS_AT_ONCE = 2**18


class Estimate(NamedTuple):
    score: float
    low: float
    high: float


@dataclass(frozen=True)
class Outcome:
    """Predictions beside their targets.

    Attributes:
        scores: Each prediction's squared error or correctness.
        groups: Rows with the same number depend on each other, and are resampled together.
        unchanged: For an intervention or a context, the scores without it.
        scored: If only some components of each prediction count, which ones.
    """

    variable: Variable
    predictions: Float[Tensor, "n width"]
    targets: Shaped[Tensor, "n ..."]
    scores: Float[Tensor, " n"]
    groups: Int[Tensor, " n"]
    unchanged: Float[Tensor, " n"] | None = None
    scored: Bool[Tensor, "n width"] | None = None


# A named metric is a function of the means of some terms, so that resampling is one product.
Terms = Float[Tensor, "n terms"]
Formula = tuple[Terms, Callable[[Float[Tensor, "... terms"]], Float[Tensor, "..."]]]


def _mean_of(values: Float[Tensor, "n ..."]) -> Formula:
    return values.reshape(len(values), -1).double(), lambda means: means.mean(-1)


def _r2(outcome: Outcome) -> Formula:
    """The mean over components, as in scikit-learn, leaving out those that never vary."""
    targets = outcome.variable.encode(outcome.targets).double()
    if outcome.scored is not None:
        return _pooled_r2(outcome, targets, outcome.scored)
    varies = (targets != targets[0]).any(0)
    errors = (outcome.predictions.double() - targets)[:, varies]
    centred = (targets - targets.mean(0))[:, varies]
    return torch.cat([errors.square(), centred, centred.square()], dim=-1), _r2_of_moments


def _pooled_r2(
    outcome: Outcome, targets: Float[Tensor, "n width"], scored: Bool[Tensor, "n width"]
) -> Formula:
    """All scored values as one sample, which is how Mittal et al. score masked genes."""
    centred = targets - targets[scored].mean()
    moments = [(outcome.predictions - targets).square(), centred, centred.square()]
    return torch.stack([_scored_mean(each, scored) for each in moments], dim=-1), _r2_of_moments


def _r2_of_moments(means: Float[Tensor, "... terms"]) -> Float[Tensor, "..."]:
    squared_error, first, second = means.tensor_split(3, dim=-1)
    return (1 - squared_error / (second - first.square())).mean(-1)


def _scored_mean(
    values: Float[Tensor, "n width"], scored: Bool[Tensor, "n width"] | None
) -> Float[Tensor, " n"]:
    return values.mean(-1) if scored is None else values.where(scored, 0).sum(-1) / scored.sum(-1)


def _mae(outcome: Outcome) -> Formula:
    errors = (outcome.predictions - outcome.variable.encode(outcome.targets)).abs()
    return _mean_of(_scored_mean(errors, outcome.scored))


def _gain_towards(best: float) -> Callable[[Outcome], Formula]:
    """The share of the way from no intervention to a perfect score."""

    def formula(outcome: Outcome) -> Formula:
        assert outcome.unchanged is not None
        terms = torch.stack([outcome.scores, outcome.unchanged], dim=-1).double()
        return terms, lambda means: (means[..., 0] - means[..., 1]) / (best - means[..., 1])

    return formula


def _gain(outcome: Outcome) -> Float[Tensor, " n"]:
    assert outcome.unchanged is not None
    return outcome.scores - outcome.unchanged


FORMULAS: dict[str, Callable[[Outcome], Formula]] = {
    "mse": lambda outcome: _mean_of(outcome.scores),
    "accuracy": lambda outcome: _mean_of(outcome.scores),
    "iia": lambda outcome: _mean_of(outcome.scores),
    "mae": _mae,
    "cross_entropy": lambda o: _mean_of(o.variable.loss(o.predictions, o.targets)),
    "r2": _r2,
    "adjusted_iia": _gain_towards(1.0),
    "error_removed": _gain_towards(0.0),
    "accuracy_gain": lambda outcome: _mean_of(_gain(outcome)),
    "mse_drop": lambda outcome: _mean_of(-_gain(outcome)),
}

# For continuous and for categorical targets. The first of each is the default.
_OFFERED: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    "evaluate": (("mse", "mae", "r2"), ("accuracy", "cross_entropy")),
    "probe": (("r2", "mse", "mae"), ("accuracy",)),
    "das": (("error_removed", "mse", "mae", "r2"), ("adjusted_iia", "iia", "cross_entropy")),
}


def choose_metric(analysis: str, variable: Variable, metric: Metric | None = None) -> Metric:
    offered = _OFFERED[analysis][isinstance(variable, Categorical)]
    if metric is None:
        return offered[0]
    if not callable(metric):
        check_name(f"{analysis} metric for a {type(variable).__name__} target", metric, offered)
    return metric


def metric_name(metric: Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", "custom")


def point_score(metric: str, outcome: Outcome) -> float:
    terms, combine = FORMULAS[metric](outcome)
    return float(_finite_or_nan(combine(terms.mean(0))))


def measure(metric: Metric, outcome: Outcome) -> Estimate:
    """The score and its 95% percentile-bootstrap interval. An undefined score is NaN."""
    return summarise(bootstrap(metric, outcome))


def bootstrap(metric: Metric, outcome: Outcome) -> Float[Tensor, " 1+resamples"]:
    """The score on all the data, then on each resample. Outcomes with equal groups are paired."""
    formula = FORMULAS[metric](outcome) if isinstance(metric, str) else _ask(metric, outcome)
    groups = outcome.groups.unique(return_inverse=True)[1]
    n_groups = int(groups.max()) + 1
    if callable(formula):
        rows = (
            torch.repeat_interleave(c[groups].long()) for b in resample_counts(n_groups) for c in b
        )
        scores = torch.stack([formula(chosen) for chosen in rows])
    else:
        terms, combine = formula
        sums = terms.new_zeros(n_groups, terms.shape[1]).index_add_(0, groups, terms)
        sizes = groups.bincount().double()[:, None]
        scores = torch.cat([combine(b @ sums / (b @ sizes)) for b in resample_counts(n_groups)])
    if n_groups == 1:
        scores[1:] = torch.nan
    return scores


def summarise(scores: Float[Tensor, " 1+resamples"]) -> Estimate:
    scores = _finite_or_nan(scores)
    ends = scores[1:].nanquantile(torch.tensor([0.025, 0.975], dtype=torch.float64))
    return Estimate(float(scores[0]), *ends.tolist())


def _ask(
    function: Callable[[Tensor, Tensor], Any], outcome: Outcome
) -> Formula | Callable[[Int[Tensor, " n"]], Float[Tensor, ""]]:
    """A user's metric: as a mean if it scores each row, and otherwise as a function of rows."""
    predictions = outcome.variable.unflatten(outcome.predictions)
    if outcome.scored is not None:
        raise ValueError(
            "This task scores only some of its outputs, and a metric function would count them "
            "all. Use a named metric, or score model.predict(episodes) with task.scored_outputs."
        )
    arguments = (predictions, outcome.targets)
    names = _parameter_names(function)
    if names[:1] == ["y_true"]:  # scikit-learn's order, which would silently change an R²
        wants_labels = isinstance(outcome.variable, Categorical) and names[1:2] == ["y_pred"]
        arguments = (outcome.targets, predictions.argmax(-1) if wants_labels else predictions)

    def on(rows: Int[Tensor, " n"]) -> Float[Tensor, "..."]:
        value = function(arguments[0][rows], arguments[1][rows])
        return torch.as_tensor(value, dtype=torch.float64)

    values = on(torch.arange(len(predictions)))
    if values.ndim == 0:
        return on
    if len(values) != len(predictions):
        raise ValueError(
            f"The metric returned shape {list(values.shape)} for {len(predictions)} predictions. "
            "Return one number, or one for each."
        )
    return _mean_of(values)


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # built into torch
        return []


def resample_counts(n_groups: int) -> Iterator[Float[Tensor, "resample group"]]:
    """How often each group counts: first once each, then as in each resample."""
    yield torch.ones(1, n_groups, dtype=torch.float64)
    generator = seeded_generator(0, "bootstrap")
    for block in torch.arange(_RESAMPLES).split(max(1, _COUNTS_AT_ONCE // n_groups)):
        picks = torch.randint(n_groups, (len(block), n_groups), generator=generator)
        ones = torch.ones(picks.shape, dtype=torch.float64)
        yield torch.zeros_like(ones).scatter_add_(1, picks, ones)


def _finite_or_nan(values: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    return values.where(values.isfinite(), torch.nan)
