"""Probes, erasure and steering find the same whatever the activations' units and axes."""

import numpy as np
import pytest
import torch

import factorlens as fl
from factorlens.analysis.erase import Code, fit_leace
from helpers import Planted, Shift

N, D, NOISE = 600, 12, 0.2
BEST = {"values": 1 / (1 + NOISE**2), "classes": 1 - np.arctan(NOISE) / np.pi}
SEEDS = range(3)


def sample(seed, n=N):
    """Features, and a noisy copy of the first."""
    random = np.random.default_rng(seed)
    features = random.normal(size=(n, D))
    return random, features, features[:, 0] + NOISE * random.normal(size=n)


def score(features, values, kind="values"):
    labels = values > 0 if kind == "classes" else values
    return fl.probe_tensors(features, labels, controls=False).score


def rotation(random):
    return np.linalg.qr(random.normal(size=(D, D)))[0]


def loud_and_rotated(random, loudness):
    return np.diag([1] * (D - 1) + [loudness]) @ rotation(random)


def rarely_active(random, n, width, rate=1 / 200):
    return (random.random((n, width)) < rate) * random.lognormal(0, 3, (n, width))


def jumping(random, n):
    column = 1 + 1e-6 * random.normal(size=(n, 1))
    column[random.integers(n)] = 2
    return column


@pytest.mark.parametrize("kind", BEST)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_probe_ignores_each_features_units(seed, kind):
    random, features, values = sample(seed)
    features = np.hstack([features, rarely_active(random, N, 8 * seed)])
    scales = 10 ** random.uniform(-25, 25, features.shape[1])
    shifted = (features + 10 ** random.uniform(0, 10, features.shape[1])) * scales
    expected = pytest.approx(score(features, values, kind), abs=1e-4)
    assert score(shifted, values, kind) == expected
    assert score((features * scales).astype(np.float32), values, kind) == expected


@pytest.mark.parametrize("kind", BEST)
@pytest.mark.parametrize(("seed", "loudness"), [(0, 1), (1, 1e2), (2, 1e4), (3, 1e5)])
def test_a_probe_sees_past_a_loud_direction(seed, loudness, kind):
    random, features, values = sample(seed, 2000)
    turned = (features @ loud_and_rotated(random, loudness)).astype(np.float32)
    assert score(turned, values, kind) == pytest.approx(BEST[kind], abs=0.03)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1e12), (np.float32, 1e6)])
def test_features_and_labels_may_lie_far_from_zero(dtype, offset):
    _, features, values = sample(0)
    expected = pytest.approx(score(features, values), abs=0.003)
    assert score((features + offset).astype(dtype), values) == expected
    assert score(features.astype(np.float32), (values + offset).astype(dtype)) == expected


@pytest.mark.parametrize("kind", BEST)
@pytest.mark.parametrize("seed", SEEDS)
def test_rarely_active_features_cost_a_probe_nothing(seed, kind):
    random, features, values = sample(seed, 2000)
    rare = rarely_active(random, 2000, 150) + seed * 1e-5 * random.normal(size=(2000, 150))
    assert score(np.hstack([features, rare]), values, kind) > score(features, values, kind) - 0.02


def test_a_nearly_constant_feature_may_jump_in_any_row():
    for seed in range(12):
        random, features, values = sample(seed, 200)
        assert score(np.hstack([features, jumping(random, 200)]), values) > 0.9


def test_rarely_active_features_count_where_they_hold_the_target():
    random, features, _ = sample(0, 2000)
    rare = rarely_active(random, 2000, 100)
    assert score(np.hstack([features, rare]), rare[:, 7] + rare[:, 9]) > 0.99
    tokens = random.integers(200, size=2000)  # each one-hot holds a little of the target
    assert score(np.eye(200, dtype=bool)[tokens], random.normal(size=200)[tokens]) > 0.95


def eraser(features, values):
    labels = torch.from_numpy(values)[:, None]
    projection = fit_leace(torch.from_numpy(features), Code.fit(labels)(labels))
    return lambda new: projection.at(None)(torch.from_numpy(new)[:, None])[:, 0].numpy()


@pytest.mark.parametrize("seed", SEEDS)
def test_erasure_commutes_with_a_change_of_coordinates(seed):
    random, features, values = sample(seed)
    new, change = random.normal(size=(50, D)), loud_and_rotated(random, 1e4) * 10.0 ** (-9 * seed)
    offset = 1e7 * np.abs(change).max(0)
    changed = eraser(features @ change + offset, 1e9 + values)(new @ change + offset)
    restored = (changed - offset) @ np.linalg.inv(change)
    np.testing.assert_allclose(restored, eraser(features, values)(new), atol=1e-3)


def test_an_eraser_does_not_read_a_rarely_active_feature():
    random, features, values = sample(0, 2 * N)
    features = np.hstack([features, rarely_active(random, 2 * N, 100)])
    erase = eraser(features[:N], values[:N])
    left = (erase(features[:N]) / (features[:N].std(0) + 1e-9)).T @ (values[:N] - values[:N].mean())
    assert np.abs(left).max() < 1e-6
    assert np.square(erase(features[N:]) - features[N:])[:, :D].sum(1).mean() < 1.3  # one feature


class Recoded(Planted):
    """The same function, with its bottleneck in other coordinates."""

    def __init__(self, change, offset):
        super().__init__(Shift(), ["a", "b"])
        change, point = torch.from_numpy(change), self.hook_bottleneck
        point.register_forward_pre_hook(
            lambda _, args: (args[0].double() @ change + offset).float()
        )
        self.restore = lambda _, args, value: ((value.double() - offset) @ change.inverse()).float()

    def forward(self, input):
        with self.hook_bottleneck.register_forward_hook(self.restore):
            return super().forward(input)


@pytest.mark.parametrize(("seed", "unit"), [(0, 1e-12), (1, 1e6)])
def test_erase_and_steer_do_not_depend_on_the_coordinates(seed, unit):
    def scores(model):
        options = {"n_episodes": 256, "controls": False}
        erased = fl.erase(model, model.task, "a", **options)
        steered = fl.steer(model, model.task, "a", 2.0, **options)
        return erased.score, erased.probe_after.controls["no_intervention"], steered.score

    recoded = Recoded(unit * loud_and_rotated(np.random.default_rng(seed), 1000), 500 * unit)
    expected = scores(Planted(Shift(), ["a", "b"]))
    assert scores(recoded) == pytest.approx(expected, abs=0.002)
    assert expected == pytest.approx((1, 1, 0), abs=0.2)
