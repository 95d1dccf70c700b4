import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import factorlens as fl


def test_labels_follow_the_papers_sigmoid():
    task = fl.make_task("linear_classification", temperature=2.0)
    episodes = task.sample(3000, n_context=30, seed=0)
    logit = (episodes.x @ episodes.latents["w"][..., None])[..., 0] + episodes.latents["b"][:, None]
    for low in (-3, -1, 0, 2):
        band = (low < logit) & (logit < low + 1)
        expected = (logit[band] / 2).sigmoid().mean().item()
        assert episodes.y[band].float().mean() == pytest.approx(expected, abs=0.02)
    assert torch.equal(task.g(episodes.x, episodes.latents), (logit > 0).long())


def test_a_networks_labels_follow_its_softmax():
    task = fl.make_task("mlp_classification", dim=2, n_classes=10, temperature=8.0)
    episodes = task.sample(1000, n_context=30, seed=0)
    confidence, likeliest = task.decode(episodes.x, episodes.latents).softmax(-1).max(-1)
    assert (episodes.y == likeliest).float().mean() == pytest.approx(
        confidence.mean().item(), abs=0.01
    )


@pytest.mark.parametrize(("n_classes", "temperature"), [(2, 1.0), (2, 0.07), (3, 0.5)])
def test_logistic_regression_is_scikit_learns(n_classes, temperature):
    task = fl.make_task("linear_classification", n_classes=n_classes, temperature=temperature)
    episodes = task.sample(12, n_context=40, n_query=10, seed=0)
    ours, x = (
        task.reference(episodes).softmax(-1),
        torch.nn.functional.pad(episodes.x, (0, 1), value=1),
    )
    complete = [row for row in range(12) if len(episodes.y_context[row].unique()) == n_classes]
    assert len(complete) >= 3
    for row in complete:
        inputs = x[row].double().numpy() / temperature
        theirs = LogisticRegression(fit_intercept=False, tol=1e-10, max_iter=5000)
        theirs.fit(inputs[:40], episodes.y_context[row].numpy())
        np.testing.assert_allclose(ours[row], theirs.predict_proba(inputs[40:]), atol=1e-3)


def test_nearest_neighbours_are_scikit_learns():
    task = fl.make_task("mlp_classification", dim=2, n_classes=10, temperature=0.1)
    episodes = task.sample(8, n_context=36, n_query=50, seed=0)
    for episode, ours in zip(episodes.batches(1), task.reference(episodes).argmax(-1), strict=True):
        theirs = KNeighborsClassifier(6, weights=lambda distances: distances**-2)
        theirs.fit(episode.x_context[0].numpy(), episode.y_context[0].numpy())
        assert theirs.predict(episode.x_query[0].numpy()).tolist() == ours.tolist()
