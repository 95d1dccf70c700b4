"""The default readouts against scikit-learn's, on features that are hard for a solver."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

import factorlens as fl
from factorlens.analysis.probing import logistic, readouts
from factorlens.analysis.probing.logistic import LOGISTIC_STRENGTHS
from factorlens.analysis.probing.principal_axes import MatrixView
from factorlens.analysis.probing.readouts import RIDGE_PENALTIES, LinearReadouts
from helpers import noise_like

N, D = 1500, 8
SOURCE = noise_like(torch.empty(N, D))
MIXED = SOURCE @ noise_like(torch.empty(D, D), seed=1)
FEATURES = {
    "scaled and shifted": MIXED * torch.logspace(-3, 3, D) + 1000 * torch.logspace(-3, 3, D),
    "collinear": torch.cat([MIXED, 2 * MIXED[:, :3], MIXED[:, :2] + 0.01 * SOURCE[:, :2] ** 2], 1),
    "constant": torch.cat([MIXED, torch.zeros(N, 1), torch.full((N, 1), 7.0)], 1),
    "normalised": F.layer_norm(MIXED, [D]),
    "low rank": MIXED @ noise_like(torch.empty(D, 40), seed=2),
    "wide": torch.cat([MIXED.repeat(1, 10), noise_like(torch.empty(N, 20), seed=3)], 1),
}
NOISY = SOURCE[:, :4] + 0.7 * noise_like(torch.empty(N, 4), seed=4)
LABELS = {
    "noisy": NOISY.argmax(-1),
    "binary": (NOISY[:, 0] > 0.5).long(),
    "separable": SOURCE[:, :3].argmax(-1),
    "rare and missing": (NOISY + torch.tensor([0, 0, -3, -100]))
    .argmax(-1)
    .where(torch.arange(N) < N - 30, 3),
}


def split(name):
    return slice(0, 60 if name == "wide" else 400), slice(400, N)


def standardised(features, fit):
    scaler = StandardScaler().fit(features[fit].double())
    unbiased = np.sqrt(1 - 1 / scaler.n_samples_seen_)  # as torch.std is
    return scaler.transform(features.double()) * unbiased


def ours(features, variable, labels, fit, check):
    fitter = LinearReadouts(MatrixView(features[fit]), MatrixView(features[check]))
    return fitter.fit(variable, labels[fit], labels[check])(features)


@pytest.mark.parametrize("name", FEATURES)
def test_ridge_is_scikit_learns_at_each_components_best_penalty(name):
    features, (fit, check) = FEATURES[name], split(name)
    values = torch.stack([SOURCE[:, 0] + 50, NOISY[:, 1], SOURCE[:, 2] * SOURCE[:, 3]], 1)
    x, n = standardised(features, fit), fit.stop
    predicted = ours(features, fl.Continuous(3), values, fit, check)
    for y, own in zip(values.T.double().numpy(), predicted.T, strict=True):
        fits = [Ridge(n * penalty, solver="svd").fit(x[fit], y[fit]) for penalty in RIDGE_PENALTIES]
        best = max(fits, key=lambda each: each.score(x[check], y[check]))
        np.testing.assert_allclose(own, best.predict(x), atol=1e-4)


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("name", FEATURES)
def test_logistic_regression_is_scikit_learns_at_every_penalty(name, kind, monkeypatch):
    features, labels, (fit, check) = FEATURES[name], LABELS[kind], split(name)
    x = standardised(features, fit)
    for strength in LOGISTIC_STRENGTHS:
        monkeypatch.setattr(logistic, "LOGISTIC_STRENGTHS", [strength])
        peer = LogisticRegression(C=strength, solver="newton-cg", tol=1e-9).fit(x[fit], labels[fit])
        logits = ours(features, fl.Categorical(4), labels, fit, check)[check]
        accuracy = float((logits.argmax(-1) == labels[check]).float().mean())
        assert accuracy == pytest.approx(peer.score(x[check], labels[check]), abs=0.005)
        gaps = logits.softmax(-1)[:, peer.classes_].numpy() - peer.predict_proba(x[check])
        assert np.abs(gaps).mean() < 0.005


def test_many_rows_in_chunks_give_what_scikit_learn_does(monkeypatch):
    features = noise_like(torch.empty(30_000, D)) @ noise_like(torch.empty(D, D), seed=1)
    values = features[:, :5] + 2 * noise_like(features[:, :5], seed=2)
    labels, (fit, check) = values.argmax(-1), (torch.arange(30_000)[n::3] for n in (0, 1))
    monkeypatch.setattr(logistic, "LOGISTIC_STRENGTHS", [10])
    monkeypatch.setattr(readouts, "RIDGE_PENALTIES", [0.1])
    fitter = LinearReadouts(MatrixView(features, fit), MatrixView(features, check))
    classifier = fitter.fit(fl.Categorical(5), labels[fit], labels[check])
    regressor = fitter.fit(fl.Continuous(5), values[fit], values[check])
    x = standardised(features, fit)
    expected = Ridge(0.1 * len(fit)).fit(x[fit], values[fit].double()).predict(x)
    np.testing.assert_allclose(regressor.read_rows(MatrixView(features)), expected, atol=1e-3)
    expected = LogisticRegression(C=10, tol=1e-8, max_iter=1000).fit(x[fit], labels[fit]).predict(x)
    assert (classifier.read_rows(MatrixView(features)).argmax(-1).numpy() == expected).mean() > 0.98


def test_a_faint_direction_is_found_although_middling_penalties_only_overfit():
    loud = noise_like(torch.empty(N, 40), seed=5)
    features = torch.cat([loud, loud[:, :1] + 3e-3 * SOURCE[:, :1]], 1)
    assert fl.probe_tensors(features, SOURCE[:, 0] > 0, controls=False).score > 0.8
    assert fl.probe_tensors(loud, SOURCE[:, 0] > 0, controls=False).score < 0.6


def test_the_penalty_is_strong_against_noise_and_weak_for_a_clean_boundary():
    noise = noise_like(torch.empty(N, 200), seed=5)
    overfitted = fl.probe_tensors(noise, LABELS["noisy"], controls=False).probe(noise)
    assert overfitted.softmax(-1).max() < 0.5
    assert fl.probe_tensors(MIXED, LABELS["separable"], controls=False).score > 0.98


@pytest.mark.parametrize("labels", [LABELS["binary"], NOISY])
def test_features_that_never_vary_give_the_constant_answer(labels):
    result = fl.probe_tensors(torch.full((N, 3), 0.1), labels)
    assert result.score == pytest.approx(result.controls["constant"], abs=1e-6)
    assert not result.probe.weight.any()


def test_a_component_with_one_class_is_answered_with_it():
    labels = torch.stack([LABELS["separable"], torch.ones(N).long()], 1)
    assert (fl.probe_tensors(MIXED, labels).probe(MIXED).argmax(-1)[:, 1] == 1).all()


def test_an_outer_autocast_or_half_precision_activations_change_nothing():
    halved = MIXED.bfloat16()
    expected = fl.probe_tensors(halved.float(), LABELS["noisy"]).probe.weight
    with torch.autocast("cpu"):
        assert fl.probe_tensors(halved, LABELS["noisy"]).probe.weight.equal(expected)
