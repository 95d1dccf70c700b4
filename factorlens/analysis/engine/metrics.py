"""Metrics: from predictions beside their targets to a score, its interval, and an effect."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.engine.intervals import Formula, Scores, Statistic, Tally, resample
from factorlens.analysis.engine.user_metrics import Call, WholeSample, function_name
from factorlens.core.checks import check_name
from factorlens.core.variables import LEAST_KL, Categorical, Distribution, Flat, NextToken, Variable

MetricOption = str | Callable[[Tensor, Tensor], Any]
"""A name, or a function of `(predictions, targets)` that gives one number or one for each row."""

Key = TypeVar("Key")

_ENOUGH_VALUES = 10


class Estimate(NamedTuple):
    score: float
    low: float
    high: float

    @classmethod
    def of(cls, scores: Scores) -> Self:
        """With the 95% interval of the resamples. An undefined score is NaN."""
        scores = _finite_or_nan(scores)
        ends = scores[1:].nanquantile(torch.tensor([0.025, 0.975], dtype=torch.float64))
        return cls(float(scores[0]), *ends.tolist())

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high

    def rest(self) -> "Estimate":
        """What it leaves of 1."""
        return Estimate(1 - self.score, 1 - self.high, 1 - self.low)


@dataclass(frozen=True)
class Outcome:
    """Predictions beside their targets.

    Attributes:
        scores: Each prediction's squared error, correctness or KL divergence.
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


@dataclass(frozen=True)
class Metric:
    """One of `FORMULAS` by its name, or a user's function."""

    given: MetricOption

    @classmethod
    def of(cls, analysis: str, variable: Variable, given: MetricOption | None = None) -> Self:
        """What a user asked for, or the analysis's default for this kind of target."""
        offered = _OFFERED[analysis][isinstance(variable, Categorical)]
        if isinstance(variable, NextToken | Distribution):
            offered = _OF_DISTRIBUTIONS[analysis]
        if given is not None and not callable(given):
            check_name(f"{analysis} metric for a {type(variable).__name__} target", given, offered)
        return cls(offered[0] if given is None else given)

    @property
    def name(self) -> str:
        return self.given if isinstance(self.given, str) else function_name(self.given)

    @property
    def is_better_low(self) -> bool:
        """A function of the user's is taken to be better when it is higher."""
        return self.given in ("mse", "mae", "cross_entropy", "kl")

    def score(self, outcome: Outcome) -> float:
        if callable(self.given):
            call = Call(self.given, outcome.variable, outcome.predictions, outcome.targets)
            return float(_finite_or_nan(call(torch.arange(len(outcome.groups))).mean()))
        terms, combine, _ = FORMULAS[self.given](outcome)
        return float(_finite_or_nan(combine(terms.mean(0))))

    def estimate(self, outcome: Outcome) -> Estimate:
        return Estimate.of(self.resampled(outcome))

    def resampled(self, outcome: Outcome, *, stream: int = 0) -> Scores:
        """The score on all the data, then on each resample. Outcomes with equal groups are paired.

        Give each outcome in a difference or a ratio its own `stream`. Otherwise the mistakes that
        their samples may lack are paired too, and two perfect scores leave no doubt.
        """
        stream *= isinstance(outcome.variable, Categorical)  # real values are never all right
        return resample([self.statistic(outcome)], stream)[0]

    def statistic(self, outcome: Outcome) -> Statistic:
        groups = outcome.groups.unique(return_inverse=True)[1]
        if isinstance(self.given, str):
            return Tally.of(FORMULAS[self.given](outcome), groups)
        if outcome.scored is not None:
            raise ValueError(
                "This task scores only some of its outputs, and a metric function would count them "
                "all. Use a named metric, or score model.predict(episodes) with "
                "task.scored_outputs."
            )
        call = Call(self.given, outcome.variable, outcome.predictions, outcome.targets)
        if (values := call(torch.arange(len(groups)))).ndim == 0:
            return WholeSample(call, groups, float(values))
        if len(values) != len(groups):
            raise ValueError(
                f"The metric returned shape {list(values.shape)} for {len(groups)} predictions. "
                "Return one number, or one for each."
            )
        return Tally.of(_mean_score(values, outcome.variable), groups)


ERROR_REMOVED = Metric("error_removed")


def effect(
    score: Float[Tensor, "..."],
    *,
    null: Float[Tensor, "..."] | float = 0.0,
    ceiling: Float[Tensor, "..."] | float = 1.0,
    least_room: float = -math.inf,
) -> Float[Tensor, "..."]:
    """How far a score gets from the null to the ceiling, resample by resample.

    A null below 0 counts as 0, because doing less harm than it does is no effect. The way from
    the null to the ceiling counts as at least `least_room`, so that noise is not magnified.
    """
    floor = torch.as_tensor(null).clamp(min=0)
    return (score - floor) / (ceiling - floor).clamp(min=least_room)


def _mean_of(values: Float[Tensor, "n ..."], unseen: Sequence[float] = ()) -> Formula:
    terms = values.reshape(len(values), -1).double().mean(-1, keepdim=True)
    return Formula(terms, lambda means: means[..., 0], [[each] for each in unseen])


def _mean_score(values: Float[Tensor, "n ..."], variable: Variable) -> Formula:
    """Where the values say what is right and wrong, a row can be either, even if none was."""
    if isinstance(variable, Categorical):
        is_share = ((values >= 0) & (values <= 1)).all()
    else:
        is_share = values.any() and ((values == 0) | (values == 1)).all()
    return _mean_of(values, (0, 1) if is_share else ())


def _accuracy(outcome: Outcome) -> Formula:
    if isinstance(outcome.variable, Distribution):  # the chance that the first choice is drawn
        return _mean_of(outcome.targets.gather(-1, outcome.predictions.argmax(-1, keepdim=True)))
    return _mean_score(outcome.scores, outcome.variable)


def _cross_entropy(outcome: Outcome) -> Formula:
    """Were its second choice right, a typical answer would lose what no row may have lost."""
    if isinstance(outcome.variable, Distribution):  # an expectation, so no draw is missing
        return _mean_of(outcome.variable.loss(outcome.predictions, outcome.targets))
    logits = outcome.variable.unflatten(outcome.predictions)
    mistaken = float(-logits.log_softmax(-1).topk(2).values[..., 1].median())
    return _mean_of(outcome.variable.loss(outcome.predictions, outcome.targets), [mistaken])


def _r2(outcome: Outcome) -> Formula:
    """The mean over components, as in scikit-learn, leaving out those that never vary."""
    targets = outcome.variable.encode(outcome.targets).double()
    if outcome.scored is not None:
        return _pooled_r2(outcome, targets, outcome.scored)
    varies = (targets != targets[0]).any(0)
    errors = (outcome.predictions.double() - targets)[:, varies]
    centred = (targets - targets.mean(0))[:, varies]
    terms = torch.cat([errors.square(), centred, centred.square()], dim=-1)
    if (rare := _rare(targets[:, varies])) is None:
        return Formula(terms, _r2_of_moments)
    usual_error, usual = errors.square().mean(0), centred.square().mean(0)
    hit, missed = (size.where(rare.is_rare, 0) for size in (rare.larger, rare.typical))
    unseen = [
        [usual_error, hit, usual + hit.square()],
        [usual_error + missed.square(), missed, usual + missed.square()],
    ]
    return Formula(terms, _r2_of_moments, [torch.cat(row).tolist() for row in unseen])


class _Rare(NamedTuple):
    """For each component, the size of its rare values, and of one that the sample may lack."""

    is_rare: Bool[Tensor, " width"]
    typical: Float[Tensor, " width"]
    larger: Float[Tensor, " width"]


def _rare(values: Float[Tensor, "n width"]) -> _Rare | None:
    """`None` unless some component keeps close to one value in three rows of four."""
    squares = (values - values.median(0).values).square()
    n_values = (squares > squares.mean(0) / 100).sum(0)
    is_rare = (n_values > 0) & (n_values < len(values) / 4)
    if not is_rare.any():
        return None
    # A few values say little of how large the next may be. The factor was set by simulation.
    larger = squares.amax(0).sqrt() * (_ENOUGH_VALUES / n_values).clamp(min=1)
    return _Rare(is_rare, (squares.sum(0) / n_values).sqrt(), larger)


def _pooled_r2(outcome: Outcome, targets: Flat, scored: Bool[Tensor, "n width"]) -> Formula:
    """All scored values as one sample, which is how Mittal et al. score masked genes."""
    centred = targets - targets[scored].mean()
    moments = [(outcome.predictions - targets).square(), centred, centred.square()]
    terms = torch.stack([_scored_mean(each, scored) for each in moments], dim=-1)
    return Formula(terms, _r2_of_moments)


def _r2_of_moments(means: Float[Tensor, "... terms"]) -> Float[Tensor, "..."]:
    squared_error, first, second = means.tensor_split(3, dim=-1)
    return (1 - squared_error / (second - first.square())).mean(-1)


def _scored_mean(values: Flat, scored: Bool[Tensor, "n width"] | None) -> Float[Tensor, " n"]:
    return values.mean(-1) if scored is None else values.where(scored, 0).sum(-1) / scored.sum(-1)


def _mse(outcome: Outcome) -> Formula:
    formula = _mean_score(outcome.scores, outcome.variable)
    return formula if formula.unseen else formula._replace(unseen=_rare_miss(outcome, 2))


def _mae(outcome: Outcome) -> Formula:
    errors = (outcome.predictions - outcome.variable.encode(outcome.targets)).abs()
    return _mean_of(_scored_mean(errors, outcome.scored))._replace(unseen=_rare_miss(outcome, 1))


def _rare_miss(outcome: Outcome, power: int) -> list[list[float]]:
    """The error of a row that misses one component's rare value, if there are such values."""
    rare = _rare(outcome.variable.encode(outcome.targets).double())
    if rare is None:
        return []
    return [[float(rare.typical[rare.is_rare].max()) ** power / outcome.variable.width]]


def _gain_towards(best: float) -> Callable[[Outcome], Formula]:
    """The share of the way from no intervention to a perfect score."""

    def formula(outcome: Outcome) -> Formula:
        assert outcome.unchanged is not None
        terms = torch.stack([outcome.scores, outcome.unchanged], dim=-1).double()
        unseen: Sequence[Sequence[float]] = ()
        if isinstance(outcome.variable, Categorical):
            unseen = [(0, 0), (0, 1), (1, 0)]
        elif (rare := _rare(terms[:, 1:].abs().sqrt())) is not None:
            usual, missed = float(terms[:, 0].mean()), float(rare.typical) ** 2
            unseen = [(usual, float(rare.larger) ** 2), (usual + missed, missed)]
        return Formula(
            terms, lambda means: (means[..., 0] - means[..., 1]) / (best - means[..., 1]), unseen
        )

    return formula


def _kl_removed(outcome: Outcome) -> Formula:
    """No answer counts for more than a uniform guess can.

    A confident mistake has a KL without bound, and merely blurring it would remove nearly all.
    """
    assert outcome.unchanged is not None
    most = math.log(outcome.variable.width)
    after, before = (each.clamp(max=most) for each in (outcome.scores, outcome.unchanged))
    after = after.where((after - before).abs() > LEAST_KL, before)
    return _gain_towards(0.0)(replace(outcome, scores=after, unchanged=before))


def _gain(outcome: Outcome, sign: int = 1) -> Formula:
    assert outcome.unchanged is not None
    gains = sign * (outcome.scores - outcome.unchanged)
    if isinstance(outcome.variable, Categorical):
        return _mean_of(gains, (-1, 1))
    rare = _rare(outcome.unchanged[:, None].abs().sqrt())
    return _mean_of(gains, () if rare is None else [-sign * float(rare.larger) ** 2])


FORMULAS: dict[str, Callable[[Outcome], Formula]] = {
    "mse": _mse,
    **dict.fromkeys(("kl", "mean"), lambda outcome: _mean_of(outcome.scores)),
    **dict.fromkeys(("accuracy", "first_token", "among_labels"), _accuracy),
    "log_prob": lambda outcome: _mean_of(outcome.predictions[:, 0]),  # of `WholeAnswers`
    "iia": lambda outcome: _mean_score(outcome.scores, outcome.variable),
    "mae": _mae,
    "cross_entropy": _cross_entropy,
    "r2": _r2,
    "adjusted_iia": _gain_towards(1.0),
    "error_removed": _gain_towards(0.0),
    "kl_removed": _kl_removed,
    "accuracy_gain": _gain,
    "mse_drop": lambda outcome: _gain(outcome, -1),
    "kl_drop": lambda outcome: _gain(outcome, -1),
}

# For continuous and for categorical targets. The first of each is the default.
_OFFERED: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    "evaluate": (("mse", "mae", "r2"), ("accuracy", "cross_entropy")),
    "probe": (("r2", "mse", "mae"), ("accuracy",)),
    "das": (("error_removed", "mse", "mae", "r2"), ("adjusted_iia", "iia", "cross_entropy")),
}
_OF_DISTRIBUTIONS: dict[str, Sequence[str]] = {
    "evaluate": ("kl", "cross_entropy", "accuracy"),
    "das": ("kl_removed", "kl", "cross_entropy"),
}


def estimates(statistics: Mapping[Key, Statistic]) -> dict[Key, Estimate]:
    """Many at once, because weights cost more to draw than to use."""
    found: dict[Key, Estimate] = {}
    for n_groups in {each.n_groups for each in statistics.values()}:
        alike = {key: each for key, each in statistics.items() if each.n_groups == n_groups}
        found |= zip(alike, map(Estimate.of, resample(list(alike.values()))), strict=True)
    return {key: found[key] for key in statistics}


def _finite_or_nan(values: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    return values.where(values.isfinite(), torch.nan)
