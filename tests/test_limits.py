"""Absurd sizes are refused before anything of that size is made."""

from itertools import repeat

import pytest

import factorlens as fl
from factorlens.core import checks
from factorlens.models.catalog import _count_weights
from helpers import regression, tiny

TASK = regression(dim=2, n_context=8)


def train(**options):
    return fl.train(tiny("implicit", TASK), TASK, **{"steps": 1, "progress": False, **options})


BEYOND = {
    "n_context is 100,000, .* 32,768": lambda: fl.evaluate(
        tiny("lstm", TASK), TASK, n_context=10**5
    ),
    "n_context is 40,000": lambda: train(n_context=lambda step: (1, 40_000)),
    "n_query .* 32,768": lambda: TASK.sample(1, n_query=10**6),
    "d_model .* 16,384": lambda: fl.make_model("lstm", TASK, d_model=10**6),
    "n_layers .* 1,024": lambda: fl.make_model("implicit", TASK, n_layers=10**8),
    "predictor_layers .* 1,024": lambda: fl.make_model(
        "explicit_mlp", TASK, predictor_layers=10**8
    ),
    "max_context .* 32,768": lambda: fl.make_model("gpt2", TASK, max_context=10**12),
    "batch_size .* 65,536": lambda: train(batch_size=10**5, n_context=1),
    "steps .* 100,000,000": lambda: train(steps=10**12, n_context=lambda step: 4),
    "curriculum.* 10,000,000": lambda: train(steps=10**8, n_context=lambda step: 4),
    "parameters.* 16,777,216": lambda: fl.make_task("mlp_regression", dim=8192, hidden=8192),
    "waves.* 65,536": lambda: fl.make_task("gaussian_process", length_scale=1e-9),
    "factors .* 8,192": lambda: fl.make_task("hidden_factor", factor_sizes=[2] * 10**6),
    "episodes .* 1,000,000,000": lambda: train(episodes=10**15),
    "keep .* 100,000": lambda: train(keep=range(10**12)),
    "pool's size .* 33,554,432": lambda: TASK.with_latent_pool(10**11),
    "concentration .* limit": lambda: fl.make_task("markov_chain", concentration=1e300),
    "current_noise .* limit": lambda: fl.make_task("hodgkin_huxley", current_noise=1e300),
    "dim .* 8,192": lambda: fl.make_task("linear_regression", dim=10**9),
    "hidden .* 8,192": lambda: fl.make_task("mlp_regression", hidden=10**9),
    "code_dim .* 8,192": lambda: fl.make_task("hidden_factor", items="code", code_dim=10**7),
    "width of Wide's x": lambda: Wide(),
    "jobs .* 100,000": lambda: fl.sweep(lambda a, b: 0, {"a": range(10**6), "b": range(10**9)}),
    "workers .* 1,024": lambda: fl.sweep(lambda a: 0, {"a": 1}, workers=10**10),
    "n_sources .* 65,536": lambda: fl.patch(tiny("gpt2", TASK), TASK, n_sources=10**9),
    "16 dimensions.* limit": lambda: fl.das(tiny("gpt2", TASK), TASK, "w", rank=range(1, 100)),
    "rank .* 65,536": lambda: fl.das(tiny("gpt2", TASK), TASK, "w", rank=range(1, 10**30)),
    "features has more": lambda: fl.das(
        tiny("gpt2", TASK),
        TASK,
        "w",
        sites="hook_embed",
        directions=[1.0] * 16,
        features=range(10**30),
    ),
    "position .* 1,048,576": lambda: fl.Site("hook_embed", range(10**30)),
    "sites .* 65,536": lambda: fl.trace(tiny("gpt2", TASK), TASK, "w", sites=repeat("hook_embed")),
    "seeds .* 1,000": lambda: fl.reproduce("mittal", seeds=10**9),
}


class Wide(fl.Task):
    latents, x, y = {}, fl.Continuous((10**5, 10**5)), fl.Continuous()

    def sample_latents(self, batch, draw):
        return {}


@pytest.mark.parametrize("message", BEYOND)
def test_the_message_states_the_limit(message):
    with pytest.raises(ValueError, match=message):
        BEYOND[message]()


TOO_LARGE = {
    "gpt2 model, with about": lambda: fl.make_model("gpt2", TASK, d_model=2048),
    "A step on 30,000 episodes": lambda: train(batch_size=30_000, n_context=64),
    "Keeping 50,001 snapshots": lambda: train(steps=50_000, keep=1),
    "A pool of 30,000,000": lambda: TASK.with_latent_pool(3 * 10**7),
    "Checking LinearRegression": lambda: regression(dim=4000).sample(1, n_context=1000),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_sizes_within_the_limits_must_fit_the_memory(message, monkeypatch):
    monkeypatch.setattr(checks, "free_memory", lambda device: 10**8)
    with pytest.raises(MemoryError, match=message):
        TOO_LARGE[message]()


@pytest.mark.parametrize(
    "kind", ["implicit", "explicit_mlp", "explicit_transformer", "gpt2", "lstm"]
)
def test_weights_are_counted_nearly_right(kind):
    model = fl.make_model(kind, TASK)
    n_weights = sum(each.numel() for each in model.parameters())
    assert 0.95 * n_weights < _count_weights(kind, model.cfg, TASK) <= n_weights


def test_a_batch_is_no_larger_than_its_fixed_set():
    whole = train(episodes=8, batch_size=10**6).history["loss"]
    assert whole.equals(train(episodes=8, batch_size=8).history["loss"])
