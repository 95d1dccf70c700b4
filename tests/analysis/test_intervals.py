"""Intervals against exact binomial ones, and how often they cover the truth."""

from functools import partial

import pytest
import torch
from coverage_of_intervals import ACCURACIES, SIZES, VALUES, coverage, outcome
from scipy import stats
from sklearn import metrics

import factorlens as fl
from factorlens.analysis.engine import intervals
from factorlens.analysis.engine.metrics import Estimate, Metric, Outcome, estimates
from helpers import noise_like


def answered(n_right, n):
    targets = torch.arange(n) % 2
    said = targets.where(torch.arange(n) < n_right, 1 - targets)
    return outcome(fl.Categorical(2), 3 * torch.eye(2)[said], targets, torch.zeros(n))


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 60)


@pytest.mark.parametrize(("n_right", "n"), [(40, 40), (0, 40), (198, 200), (100, 200), (990, 1000)])
@pytest.mark.parametrize("metric", ["accuracy", "iia", lambda p, y: p.argmax(-1) == y])
def test_an_accuracy_has_the_interval_of_clopper_and_pearson(metric, n_right, n):
    exact = stats.binomtest(n_right, n).proportion_ci()
    _, *found = Metric(metric).estimate(answered(n_right, n))
    assert found == pytest.approx(list(exact), abs=0.06 * (exact.high - exact.low))


@pytest.mark.parametrize("n", SIZES)
def test_an_accuracy_is_covered_over_the_whole_range(n):
    counts = torch.arange(int(0.4 * n), n + 1)
    asked = {count: Metric("accuracy").statistic(answered(count, n)) for count in counts.tolist()}
    _, low, high = torch.tensor(list(estimates(asked).values())).T
    for truth in (*ACCURACIES, *(1 - torch.logspace(-4, -0.31, 200)).tolist()):
        covering = counts[(low <= truth) & (truth <= high)]
        assert stats.binom.pmf(covering, n, truth).sum() >= 0.93, truth


@pytest.mark.parametrize("name", list(VALUES)[3:])
def test_a_regression_is_covered_where_a_few_rows_decide(name):
    draw, truths = VALUES[name]
    found = coverage(draw, {metric: truths[metric] for metric in ("mse", "r2")}, 200, 200)
    assert min(found.values()) > 0.9


@pytest.mark.parametrize("metric", ["adjusted_iia", "accuracy_gain", "cross_entropy"])
def test_a_perfect_score_leaves_room_for_a_mistake_in_a_hundred(metric):
    _, low, high = Metric(metric).estimate(answered(200, 200))
    assert low < Metric(metric).estimate(answered(198, 200)).score < high


def test_two_perfect_scores_may_still_differ():
    first, second = (
        Metric("iia").resampled(answered(200, 200), stream=stream) for stream in (0, 1)
    )
    _, low, high = Estimate.of(first - second)
    assert -0.03 < low < -0.01 < 0.01 < high < 0.03


def test_resamples_are_paired():
    first, second = (Metric("iia").resampled(answered(n, 1000), stream=n) for n in (500, 520))
    _, low, high = Estimate.of(second - first)
    assert 0.005 < low < 0.02 < high < 0.035  # each alone is 0.06 wide


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize(
    "metric",
    [metrics.f1_score, metrics.roc_auc_score, lambda p, y: (p.argmax(-1) == y).float().mean()],
)
def test_a_function_at_its_best_has_an_interval_too(metric):
    score, low, high = Metric(metric).estimate(answered(40, 40))
    assert 0.7 < low < 0.97
    assert score == high == pytest.approx(1)


@pytest.mark.usefixtures("few_resamples")
@pytest.mark.parametrize(
    ("metric", "n_classes", "form"),
    [
        (metrics.cohen_kappa_score, 3, "labels"),
        (partial(metrics.f1_score, average="macro"), 3, "labels"),
        (metrics.log_loss, 3, "probabilities"),
        (partial(metrics.roc_auc_score, multi_class="ovr"), 3, "probabilities"),
        (metrics.brier_score_loss, 2, "positive"),
        (metrics.average_precision_score, 2, "positive"),
    ],
)
def test_scikit_learns_metrics_get_what_they_expect(metric, n_classes, form):
    logits = noise_like(torch.empty(100, n_classes)).double()
    targets, shares = (logits + noise_like(logits, seed=1)).argmax(-1), logits.softmax(-1)
    given = {"labels": logits.argmax(-1), "probabilities": shares, "positive": shares[:, 1]}[form]
    score, low, high = Metric(metric).estimate(outcome(fl.Categorical(n_classes), logits, targets))
    assert low < score == pytest.approx(metric(targets.numpy(), given.numpy()))
    assert score < high


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (metrics.get_scorer("f1"), "Pass the metric itself"),
        (metrics.silhouette_score, "does not compare labels with predictions"),
        (lambda y_true, y_pred: 0.0, "first argument y_true. Swap them"),
        (lambda targets, predictions: 0.0, "first argument targets. Swap them"),
    ],
)
def test_a_function_whose_arguments_are_unclear_is_refused_with_the_fix(metric, message):
    with pytest.raises(TypeError, match=message):
        Metric(metric).estimate(answered(30, 40))


def test_a_gain_of_none_in_every_group_may_lie_on_either_side():
    nothing, groups = torch.zeros(40), torch.arange(4).repeat(10)
    outcome = Outcome(
        fl.Categorical(2), torch.zeros(40, 2), nothing.long(), nothing, groups, nothing
    )
    score, low, high = Metric("accuracy_gain").estimate(outcome)
    bound = 1 - 0.05 ** (1 / 4)  # the largest share of which four draws may well hold none
    assert (score, low, high) == pytest.approx((0, -bound, bound), abs=0.08)
