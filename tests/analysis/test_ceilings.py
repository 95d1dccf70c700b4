"""The Bayes ceiling under a pool of latents, and holding out items that are rendered with noise."""

import pytest
import torch
from scipy import stats
from sklearn.metrics import r2_score

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from helpers import Shift, classification, noise_like, regression, tiny

N_EPISODES = 400


def controls(task, target, split="train"):
    options = {"sites": "hook_bottleneck", "controls": ["bayes"], "n_episodes": N_EPISODES}
    return fl.probe(tiny("explicit_mlp", task), task, target, split=split, **options).controls


def scored_episodes(task):
    return Plan.of(task, "train", None, N_EPISODES, 0).parts().test.sample()


@pytest.mark.parametrize(("size", "noise"), [(2, 0.1), (16, 1.0)])
def test_the_ceiling_knows_the_pool(size, noise):
    task = regression(dim=4, n_context=2, noise=noise).with_latent_pool(size)
    episodes, pool = scored_episodes(task), task.sample(500, seed=0).latents["w"].unique(dim=0)
    misfit = episodes.y_context - episodes.x_context @ pool.T
    means = (
        torch.from_numpy(stats.norm.logpdf(misfit, scale=noise)).sum(1).softmax(1) @ pool.double()
    )
    exact, ridge = (
        r2_score(episodes.latents["w"], w) for w in (means, task.posterior(episodes)["w"])
    )
    assert controls(task, "w")["bayes"] == pytest.approx(exact, abs=0.005)
    assert exact > ridge + 0.1


def test_a_class_is_settled_by_the_members_that_fit_the_context():
    task = classification(n_context=1).with_latent_pool(5)
    drawn = task.sample(4000, seed=0)
    # With one example, counting which factor most often goes with it is the best there is.
    context = torch.stack([*(each[:, 0] for each in drawn.factors.values()), drawn.y_context[:, 0]])
    kinds = context.unique(dim=1, return_inverse=True)[1]
    counts = torch.zeros(4000, 3).index_add_(0, kinds, torch.eye(3)[drawn.latents["factor"]])
    assert controls(task, "factor")["bayes"] == pytest.approx(
        int(counts.amax(1).sum()) / 4000, abs=0.06
    )


def test_unseen_latents_keep_the_tasks_own_posterior():
    task = regression()
    assert controls(task.with_latent_pool(4), "w", "test") == controls(task, "w", "test")


class Guessed(Shift):
    n_context = 1

    def posterior(self, episodes):
        return {"a": torch.zeros(len(episodes))}


class SkewedNoise(Guessed):
    def sample_outputs(self, x, latents, draw):
        return self.g(x, latents) + 4 * draw.uniform(x.shape) ** 6


class TellingInputs(Guessed):
    def sample_inputs(self, shape, latents, draw):
        return draw.normal(*shape, 1) + latents["a"][:, None, None]

    def sample_outputs(self, x, latents, draw):
        return self.g(x, latents) + draw.normal(x.shape)


@pytest.mark.parametrize("kind", [SkewedNoise, TellingInputs])
def test_no_ceiling_is_claimed_where_the_likelihood_is_unknown(kind):
    assert "bayes" in controls(kind(), "a")
    assert "bayes" not in controls(kind().with_latent_pool(16), "a")


class Photos(fl.Task):
    """Each of 40 things has an arbitrary look, which says nothing of its parity."""

    latents = {"flip": fl.Categorical(2)}  # noqa: RUF012
    factors = {"parity": fl.Categorical(2)}  # noqa: RUF012
    x, y, n_context = fl.Continuous(48), fl.Categorical(2), 8
    looks = noise_like(torch.empty(40, 48))

    def sample_latents(self, batch, draw):
        return {"flip": draw.integers(2, batch)}

    def sample_inputs(self, shape, latents, draw):
        return 10**6 + draw.integers(40, *shape)  # ids that rounding would merge

    def render(self, x, draw):
        return self.looks[x - 10**6] + 0.05 * draw.normal(*x.shape, 48)

    def item_factors(self, x):
        return {"parity": x % 2}

    def g(self, x, latents):
        return x % 2 ^ latents["flip"][:, None]


def test_items_are_held_out_however_they_are_rendered():
    task = Photos()
    model = tiny("gpt2", task, d_model=48)
    result = fl.probe(
        model, task, "parity", sites="hook_embed", n_episodes=64, controls=["raw_input"]
    )
    assert max(result.score, result.controls["raw_input"]) < 0.85
    assert result.interval[1] - result.interval[0] > 0.4  # from about eight items
    assert result.probe.score(model, task, n_episodes=64).score < 0.85
