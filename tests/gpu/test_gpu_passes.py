"""Passes are sized for the device, and DAS replays those of our own models."""

import pytest
import torch
from gpu.variants import VARIANTS
from outsiders import TEMPLATE, language_model, relation

import factorlens as fl
from factorlens.analysis.engine.runner import BATCH_SIZE, Runner, collect
from factorlens.models import passes
from factorlens.training import graphs
from factorlens.training.loop import Loop
from helpers import Shift, regression, scrambled, tiny

pytestmark = pytest.mark.filterwarnings("error:A step could not be recorded")

STEPS = 6
QUICK = {"rank": 2, "steps": STEPS, "batch_size": 8, "n_episodes": 20, "controls": False}


@pytest.fixture(autouse=True)
def _on_cuda(gpu):
    if gpu.device.type != "cuda":
        pytest.skip("this is about CUDA")


def replayed_steps(gpu, monkeypatch, make, **options):
    """How many steps were replayed, in a fit whose every loss must be that of the plain fit."""
    descend, losses = Loop.descend, []

    def keeping(loop, loss_of):
        losses.append(descend(loop, loss_of))
        return losses[-1]

    def fit():
        model = scrambled(make()).to(gpu.device)
        chosen = {"sites": model.default_sites()[0], **QUICK, **options}
        return fl.das(model, model.task, next(iter(model.task.latents)), **chosen).score

    monkeypatch.setattr(Loop, "descend", keeping)
    score = fit()
    assert not gpu.graphs.alive
    monkeypatch.setattr(graphs, "can_record", lambda device: False)
    assert score == pytest.approx(fit(), rel=1e-3, abs=1e-4)
    replayed, plain = torch.stack(losses).cpu().split(STEPS)
    torch.testing.assert_close(replayed, plain, rtol=1e-3 if gpu.is_real else 1e-5, atol=1e-6)
    return gpu.graphs.n_replayed // 2


@pytest.mark.parametrize("name", VARIANTS)
def test_das_is_replayed_wherever_there_is_a_short_path(gpu, monkeypatch, name):
    has_none = name in ("lstm", "known_latent", "planted")
    # Each of the two shapes, the batch and an epoch's rest, first runs plainly.
    assert replayed_steps(gpu, monkeypatch, VARIANTS[name]) == (0 if has_none else STEPS - 2)


OPTIONS = {
    "boundless": {"rank": "boundless"},
    "to the model": {"fit_to": "model"},
    "examples": {"sites": fl.Site("blocks.0.hook_resid_post", "y")},
    "uneven places": {"sites": fl.Site("blocks.0.hook_resid_post", (5, 1, 2))},
    "falling places": {"sites": fl.Site("blocks.0.hook_resid_post", (5, 3, 1))},
    "head": {"sites": fl.Site("blocks.1.attn.hook_z", head=1)},
    "joint": {"sites": fl.Joint(["blocks.0.hook_resid_post", "blocks.1.hook_mlp_out"])},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_every_kind_of_fit_is_replayed(gpu, monkeypatch, name):
    assert replayed_steps(gpu, monkeypatch, lambda: tiny("gpt2"), **OPTIONS[name]) == STEPS - 2


@pytest.mark.parametrize("places", [(5, 1, 2), (5, 3, 1), (1, 3, 4), (-3, -2), (2,)])
def test_positions_that_are_made_on_the_device_are_those_of_the_cpu(gpu, places):
    model, site = scrambled(tiny("gpt2")), fl.Site("blocks.0.hook_resid_post", places)
    episodes = model.task.sample(2, seed=0)
    whole = model.run_with_cache(episodes)[1][site.hook]
    found = collect(model.to(gpu.device), episodes, [site])[site]
    torch.testing.assert_close(found, whole[:, list(places)], atol=1e-4, rtol=1e-4)


class Counting(Shift):
    calls = 0

    def loss(self, predictions, episodes):
        self.calls += 1
        return super().loss(predictions, episodes) * self.calls


def test_the_loss_of_a_replayed_fit_runs_at_every_step(gpu, monkeypatch):
    assert replayed_steps(gpu, monkeypatch, lambda: tiny("gpt2", Counting())) == STEPS - 2


def test_a_fit_under_a_users_hook_is_not_replayed(gpu, monkeypatch):
    def hooked():
        model, calls = tiny("gpt2"), []

        def grow(value, hook):
            calls.append(1)
            return value * (1 + len(calls) / 100)

        model.add_hook("blocks.1.hook_mlp_out", grow)
        return model

    assert replayed_steps(gpu, monkeypatch, hooked) == 0


def test_if_a_recording_fails_the_fit_goes_on(gpu, monkeypatch):
    patched = Runner.patched

    def reading(self, site, vectors, rows=None, **options):
        vectors.sum().item()
        return patched(self, site, vectors, rows, **options)

    monkeypatch.setattr(Runner, "patched", reading)
    with pytest.warns(UserWarning, match="could not be recorded"):
        assert replayed_steps(gpu, monkeypatch, lambda: tiny("gpt2")) == 0


def tokens_of_the_largest_pass(network, analyse):
    sizes = []

    def see(module, inputs):
        sizes.append(inputs[0].shape[0] * inputs[0].shape[-1])

    with pytest.MonkeyPatch.context() as patch:  # a hook would change the passes
        forward = type(network.embed).forward
        patch.setattr(
            type(network.embed), "forward", lambda *given: see(None, given[1:]) or forward(*given)
        )
        score = analyse().score
    return max(sizes), score


@pytest.mark.parametrize("kind", ["ours", pytest.param("language", marks=pytest.mark.slow)])
def test_a_pass_has_16384_tokens_if_they_fit(gpu, kind, tmp_path, monkeypatch):
    if kind == "ours":
        network = model = scrambled(tiny("implicit", regression(n_context=19)))
    else:
        network = language_model("llama", tmp_path)
        model = fl.wrap(network, relation(), template=TEMPLATE)

    def evaluate():
        options = {"n_episodes": 1000 if kind == "ours" else 800, "context_lengths": []}
        return fl.evaluate(model, model.task, controls=False, **options)

    on_cpu, expected = tokens_of_the_largest_pass(network, evaluate)
    torch.nn.Module.to(network, gpu.device)
    roomy, score = tokens_of_the_largest_pass(network, evaluate)
    monkeypatch.setattr(passes, "free_memory", lambda device: 2**21)
    crowded, same = tokens_of_the_largest_pass(network, evaluate)
    assert crowded <= 1024 < on_cpu <= 6144
    assert 16_000 < roomy < 20_000
    assert (score, same) == pytest.approx((expected, expected), rel=1e-3, abs=2e-3)


def test_a_hook_sees_no_fewer_episodes_at_once_on_a_gpu(gpu, monkeypatch):
    model = tiny("implicit", regression(n_context=200)).to(gpu.device)
    monkeypatch.setattr(passes, "free_memory", lambda device: 2**21)
    batch = model.prepare(model.task.sample(2, seed=0))
    assert batch.episodes_per_pass(BATCH_SIZE) < BATCH_SIZE
    model.add_hook("hook_embed", lambda value, hook: None)
    assert batch.episodes_per_pass(BATCH_SIZE) == BATCH_SIZE
