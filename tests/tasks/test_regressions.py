"""The sinusoid, the random network and the Gaussian process."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

import factorlens as fl

POINTS = torch.tensor([-9.0, -1.0, -0.95, 0.0, 0.07, 0.3, 2.0, 11.0])[:, None]


def covariance_of_g(task, x, n=20_000):
    latents = task.sample(n, n_context=0, seed=0).latents
    values = torch.cat(
        [
            task.g(x.expand(2000, -1, -1), {k: v[start : start + 2000] for k, v in latents.items()})
            for start in range(0, n, 2000)
        ]
    )
    return values[..., 0].T @ values[..., 0] / n


def test_the_sinusoid_follows_the_paper_by_default_and_the_code_on_request():
    episodes = fl.make_task("sinusoid").sample(4, seed=0)
    alpha, frequency = (episodes.latents[name][:, None] for name in ("amplitudes", "frequencies"))
    expected = (alpha * torch.sin(2 * math.pi * frequency * episodes.x)).sum(-1, keepdim=True)
    torch.testing.assert_close(episodes.y, expected, atol=1e-4, rtol=0)
    fixed = fl.make_task("sinusoid", frequencies=(3.0, 0.5), angular=True).sample(4, seed=0)
    first, second = fixed.latents["amplitudes"].T[:, :, None, None]
    torch.testing.assert_close(fixed.y, first * (3 * fixed.x).sin() + second * (fixed.x / 2).sin())


def test_least_squares_recovers_a_fixed_frequency_sinusoid():
    task = fl.make_task("sinusoid", frequencies=(3.7882, 1.3966, 2.0153), angular=True)
    episodes = task.sample(64, n_context=32, n_query=8, split="ood", seed=0)
    torch.testing.assert_close(task.reference(episodes), episodes.y_query, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["sinusoid", "mlp_regression"])
def test_kernel_ridge_is_the_best_linear_predictor_under_the_sampled_covariance(name):
    task, x = fl.make_task(name, noise=0.5), POINTS[1:7]
    covariance = covariance_of_g(task, x, 100_000)
    weights = torch.linalg.solve(covariance[1:, 1:] + 0.25 * torch.eye(5), covariance[1:, 0])
    one_at_a_time = fl.Episodes(
        x[1:].expand(5, -1, -1),
        torch.eye(5)[..., None],
        x[:1].expand(5, -1, -1),
        torch.zeros(5, 1, 1),
    )
    torch.testing.assert_close(task.reference(one_at_a_time).flatten(), weights, atol=0.02, rtol=0)


def test_the_networks_outputs_have_the_declared_spread():
    task = fl.make_task("mlp_regression", dim=2)
    assert task.sample(4000, n_context=8, seed=0).y.std() == pytest.approx(task.y.std, rel=0.05)


@pytest.mark.parametrize("length_scale", [0.1, 0.6, 3.0])
def test_the_gaussian_process_has_the_rbf_covariance(length_scale):
    task = fl.make_task("gaussian_process", length_scale=length_scale, scale=0.5)
    expected = torch.from_numpy(0.25 * RBF(length_scale)(POINTS.double().numpy())).float()
    torch.testing.assert_close(covariance_of_g(task, POINTS), expected, atol=0.01, rtol=0)


def test_with_a_fixed_kernel_the_reference_is_scikit_learns():
    task = fl.make_task("gaussian_process", length_scale=0.3, scale=0.7)
    episode = task.sample(1, n_context=30, n_query=20, split="ood", seed=0)
    theirs = GaussianProcessRegressor(
        ConstantKernel(0.49) * RBF(0.3), alpha=0.02**2, optimizer=None
    )
    theirs.fit(episode.x_context[0].double().numpy(), episode.y_context[0].double().numpy())
    expected = theirs.predict(episode.x_query[0].double().numpy())
    np.testing.assert_allclose(task.reference(episode).flatten(), expected, atol=1e-4)


@pytest.mark.parametrize("n_context", [4, 40])
def test_the_reference_integrates_over_the_kernels_parameters(n_context):
    task = fl.make_task("gaussian_process")
    episode = task.sample(1, n_context=n_context, n_query=10, seed=3)
    x, y = episode.x[0].double().numpy(), episode.y_context[0, :, 0].double().numpy()
    log_weights, rows = [], []
    for length in 0.1 + 0.5 * (np.arange(80) + 0.5) / 80:
        for scale in 0.1 + 0.9 * (np.arange(30) + 0.5) / 30:
            kernel = scale**2 * RBF(length)(x, x[:n_context])
            noisy = kernel[:n_context] + 0.02**2 * np.eye(n_context)
            log_weights.append(multivariate_normal(cov=noisy).logpdf(y))
            rows.append([length, scale, *kernel[n_context:] @ np.linalg.solve(noisy, y)])
    expected = torch.tensor(log_weights).softmax(0).numpy() @ np.array(rows)
    ours = torch.cat([*task.posterior(episode).values(), task.reference(episode).flatten()])
    np.testing.assert_allclose(ours, expected, atol=3e-3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gaussian_process", {"length_scale": (0.6, 0.1)}, "lowest, highest"),
        ("gaussian_process", {"scale": 0}, "above 0"),
        ("sinusoid", {"frequencies": ()}, "number of frequencies"),
        ("mlp_regression", {"noise": -1}, "noise must be 0 or more"),
        ("hodgkin_huxley", {"protocol": "ramp"}, "constant, pulse"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        fl.make_task(name, **options)
