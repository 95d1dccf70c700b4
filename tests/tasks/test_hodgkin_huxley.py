import json

import pytest
import torch

import factorlens as fl
from factorlens_tasks import neuron

TASK = fl.make_task("hodgkin_huxley")


@pytest.mark.parametrize("protocol", ["constant", "pulse"])
def test_traces_are_within_1_mv_of_the_converged_solution(reference_dir, protocol):
    traces = json.loads((reference_dir / "hodgkin_huxley.json").read_text())["traces"]
    g_na, g_k = (torch.tensor([each[name] for each in traces]) for name in ("gNa", "gK"))
    converged = torch.tensor([each[protocol]["converged"] for each in traces])
    ours = TASK.replace(protocol=protocol).simulate(g_na, g_k)
    assert (ours - converged).square().mean(-1).sqrt().max() < 1


def test_episodes_are_samples_of_the_simulation():
    episodes = TASK.sample(6, n_query=5, split="ood", seed=0)
    traces = TASK.simulate(episodes.latents["g_na"], episodes.latents["g_k"])
    assert traces.shape == (6, 1000)
    expected = traces.gather(1, episodes.x[..., 0].long())
    torch.testing.assert_close(episodes.y[..., 0], expected, atol=0.05, rtol=0)


def test_a_query_is_not_in_its_context():
    episodes = TASK.sample(32, n_context=128, n_query=128, seed=0)
    assert not (episodes.x_query == episodes.x_context.mT).any()
    assert (episodes.x.min(), episodes.x.max()) == (0, 249)


def test_the_posterior_is_the_mean_of_the_neurons_that_fit():
    axis = 40 / 79 * torch.arange(80)
    grid = dict(zip(("g_na", "g_k"), torch.cartesian_prod(axis, axis).T, strict=True))
    at_rest = torch.zeros(1, 1, 1)  # every neuron starts at -70 mV
    query = at_rest + 100
    blind = fl.Episodes(at_rest, at_rest - 70, query, query)
    assert TASK.posterior(blind)["g_k"] == pytest.approx(20, abs=1e-3)
    expected = TASK.g(query.expand(6400, 1, 1), grid).mean().item()
    assert TASK.reference(blind).item() == pytest.approx(expected, abs=1e-3)
    assert TASK.context_free(blind).item() == pytest.approx(expected, abs=1e-3)
    episodes = TASK.sample(64, n_context=8, split="ood", seed=0)
    torch.testing.assert_close(TASK.posterior(episodes), dict(episodes.latents))
    torch.testing.assert_close(TASK.reference(episodes), episodes.y_query)


def test_g_is_not_silently_wrong_off_the_grid():
    latents = {"g_na": torch.tensor([0.25, 50.0]), "g_k": torch.zeros(2)}
    assert TASK.g(torch.ones(2, 1, 1), latents).isnan().all()


def test_the_grid_is_simulated_once_and_again_only_if_its_file_is_damaged(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(neuron, "simulate", lambda *given: calls.append(1) or torch.rand(6400, 9))
    first, second = (neuron._Grid("constant", 0.0).traces for _ in range(2))
    assert torch.equal(first, second)
    assert len(calls) == 1
    (file,) = tmp_path.glob("*.safetensors")
    damaged = bytearray(file.read_bytes())
    damaged[5000] ^= 1
    file.write_bytes(damaged)
    neuron._Grid("constant", 0.0)
    neuron._Grid("pulse", 0.0)
    assert len(calls) == 3


def test_current_noise_has_the_variance_of_a_leaky_membrane():
    # Without channels, V is an Ornstein-Uhlenbeck process of variance noise² / (2 · conductance).
    zeros = torch.zeros(300)
    voltages = neuron.simulate(zeros, zeros, "pulse", noise=0.1)[:, 83]
    assert voltages.var() == pytest.approx(0.01 / 0.2 * (1 - torch.e**-2), rel=0.25)
