import pytest
import torch

import calibration
import factorlens as fl
from factorlens.analysis.audit.decide import is_learned, learned_threshold
from factorlens.analysis.engine.result import Row
from factorlens.analysis.probing.probe import ProbeResult

TASK = fl.make_task("linear_regression", dim=2, n_context=12)


def probed(score, interval, untrained, metric="r2", chance=0.0):
    controls = {"shuffled_labels": chance, "constant": chance}
    controls |= {f"untrained_{number}": each for number, each in enumerate(untrained, 1)}
    rows = [Row("model", score, *interval), *(Row(n, s, s, s) for n, s in controls.items())]
    about = {"analysis": "probe", "target": "w", "split": "test", "metric": metric, "origin": {}}
    return ProbeResult(**about, _rows=tuple(rows), _probes=())


@pytest.mark.parametrize(
    ("untrained", "chance", "metric", "threshold"),
    [(0, 0, "r2", 0.1), (0.5, 0, "r2", 0.64), (0.9, 0, "r2", 0.96), (0.75, 0.5, "accuracy", 0.89)],
)
def test_the_thresholds_of_the_manual(untrained, chance, metric, threshold):
    found = learned_threshold([untrained] * 5, chance, metric)
    assert found == pytest.approx(threshold, abs=0.005)


@pytest.mark.parametrize(
    ("probe", "learned"),
    [
        (probed(0.66, (0.60, 0.70), [0.5] * 5), True),
        (probed(0.62, (0.56, 0.66), [0.5] * 5), False),
        (probed(0.66, (0.45, 0.80), [0.5] * 5), None),
        (probed(0.50, (0.30, 0.70), [0.5] * 5), None),
        (probed(0.66, (0.60, 0.70), [0.2, 0.3, 0.5, 0.6, 0.64]), False),
        (probed(0.66, (0.60, 0.70), [0.5]), False),
        (probed(0.74, (0.66, 0.80), [0.5] * 2), None),
        (probed(0.78, (0.72, 0.82), [0.5] * 2), True),
        (probed(0.12, (0.06, 0.18), [0.0] * 5), None),  # it may not even be decodable
        (probed(1.0, (0.993, 1.0), [0.97] * 5, "accuracy", 0.04), None),
        (probed(1.0, (0.993, 1.0), [0.60] * 5, "accuracy", 0.04), True),
    ],
)
def test_the_rule(probe, learned):
    assert is_learned(probe) is learned


def test_the_luck_of_the_copies_seldom_decides():
    # The gains of `linear-regression-implicit` and of its copies, and how the copies scatter.
    gains = 1.5 + 0.14 * torch.randn(1000, 6, generator=torch.Generator().manual_seed(0))
    scores = (1 - (-gains).exp()).tolist()
    thresholds = torch.tensor([learned_threshold(each[1:]) for each in scores])
    assert (thresholds < 0.912).float().mean() > 0.95
    assert (thresholds < torch.tensor(scores)[:, 0]).float().mean() < 0.005


def test_every_seed_gets_the_same_copies_and_as_many_as_it_asks_for(monkeypatch):
    model, seeds = fl.make_model("planted", TASK, roles=["used"] * 2), []
    fresh = model.untrained
    monkeypatch.setattr(model, "untrained", lambda seed: seeds.append(seed) or fresh(seed))
    for seed in (0, 1):
        found = calibration.probes(model, ["w[0]", "w[1]"], seed, 256, n_untrained=2)
        assert [is_learned(each) for each in found.values()] == [True, True]
    assert seeds[:2] == seeds[2:]
    assert len(set(seeds)) == 2
