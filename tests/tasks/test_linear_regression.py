import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from helpers import regression


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("n_context", [1, 3, 20])
def test_the_reference_is_scikit_learns_ridge(bias, n_context):
    task = regression(dim=3, bias=bias, noise=0.3)
    episodes = task.sample(5, n_context=n_context, n_query=2, seed=0)
    x = torch.cat([episodes.x, torch.ones_like(episodes.y)], -1) if bias else episodes.x
    for index, answer in enumerate(task.reference(episodes)):
        ridge = Ridge(alpha=0.3**2, fit_intercept=False)
        ridge.fit(x[index, :n_context].double(), episodes.y_context[index, :, 0].double())
        np.testing.assert_allclose(answer[:, 0], ridge.predict(x[index, n_context:]), atol=1e-5)


def test_ridges_error_has_its_closed_form():
    task = regression(n_context=24)
    episodes = task.sample(4000, n_query=16, seed=0)
    expected = 0.1**2 * (1 + 2 / (24 - 2 - 1))
    assert task.score(task.reference(episodes), episodes).mean() == pytest.approx(
        expected, rel=0.03
    )


def test_without_noise_the_posterior_is_w():
    task = regression(noise=0, n_context=4)
    episodes = task.sample(8, seed=0)
    torch.testing.assert_close(
        task.posterior(episodes)["w"], episodes.latents["w"], atol=1e-4, rtol=0
    )
    assert not task.context_free(episodes).any()


def test_only_the_queries_leave_the_distribution():
    episodes = regression().sample(2000, n_query=6, split="ood", seed=0)
    assert episodes.x_context.std() == pytest.approx(1, abs=0.03)
    assert episodes.x_query.std() == pytest.approx(3, abs=0.09)
