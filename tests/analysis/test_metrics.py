import pytest
import torch
from sklearn import metrics as sklearn_metrics

import factorlens as fl
from factorlens.analysis.engine.metrics import Metric, Outcome
from helpers import noise_like


def outcome(predictions, targets, groups=None, variable=None):
    variable = variable or fl.Continuous(targets.shape[1:])
    groups = torch.arange(len(targets)) if groups is None else groups
    return Outcome(variable, predictions, targets, variable.score(predictions, targets), groups)


TARGETS = noise_like(torch.empty(400, 3)) * torch.tensor([1, 5, 0.1]) + 100
PREDICTIONS = TARGETS + 0.05 * noise_like(TARGETS, seed=1)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("r2", sklearn_metrics.r2_score),
        ("mse", sklearn_metrics.mean_squared_error),
        ("mae", sklearn_metrics.mean_absolute_error),
    ],
)
def test_named_metrics_and_their_intervals_equal_scikit_learns(name, theirs):
    ours = Metric(name).estimate(outcome(PREDICTIONS, TARGETS))
    assert ours.score == pytest.approx(theirs(TARGETS, PREDICTIONS), rel=1e-4)
    by_function = Metric(theirs).estimate(outcome(PREDICTIONS, TARGETS))
    assert ours == pytest.approx(by_function, rel=1e-4)


def test_scikit_learns_classification_metrics_get_labels():
    scored = outcome(PREDICTIONS - TARGETS, TARGETS.argmax(-1), variable=fl.Categorical(3))
    assert Metric(sklearn_metrics.accuracy_score).estimate(scored) == pytest.approx(
        Metric("accuracy").estimate(scored)
    )


def test_a_function_may_score_each_row():
    scored = outcome(PREDICTIONS, TARGETS)
    assert Metric(lambda p, y: (p - y).abs()).estimate(scored) == pytest.approx(
        Metric("mae").estimate(scored)
    )


def test_the_interval_has_the_width_of_the_normal_approximation():
    scored = outcome(PREDICTIONS, TARGETS)
    _, low, high = Metric("mse").estimate(scored)
    assert high - low == pytest.approx(2 * 1.96 * scored.scores.std().item() / 400**0.5, rel=0.1)


def test_copies_within_an_episode_do_not_narrow_the_interval():
    rows = torch.arange(400).repeat_interleave(8)
    copied = Metric("mse").estimate(outcome(PREDICTIONS[rows], TARGETS[rows], groups=rows))
    assert copied == pytest.approx(Metric("mse").estimate(outcome(PREDICTIONS, TARGETS)))


def test_adjusted_iia_follows_the_papers_formula():
    scores, unchanged = (torch.arange(100) < 90).float(), (torch.arange(100) < 60).float()
    scored = Outcome(fl.Categorical(2), None, None, scores, torch.arange(100), unchanged)
    assert Metric("adjusted_iia").estimate(scored).score == pytest.approx((0.9 - 0.6) / (1 - 0.6))


def test_a_score_with_nothing_to_gain_is_undefined():
    right = torch.ones(100)
    scored = Outcome(fl.Categorical(2), None, None, 0 * right, torch.arange(100), right)
    assert torch.tensor(Metric("adjusted_iia").estimate(scored)).isnan().all()
