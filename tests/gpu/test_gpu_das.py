"""A step of DAS keeps the device busy, as one of training does."""

from contextlib import nullcontext

import pytest
import torch
from gpu.variants import VARIANTS
from outsiders import seeded
from torch import nn

import factorlens as fl
from factorlens.analysis.engine.metrics import Metric
from factorlens.analysis.engine.scorers import Scorer
from factorlens.training.loop import Loop
from helpers import Shift, noise_like, scrambled, tiny

QUICK = {"rank": 2, "steps": 3, "batch_size": 8, "controls": False}


@pytest.fixture
def watched(gpu, monkeypatch):
    """The devices of the steps that were watched. The first moves tables, and the last reads."""
    update, devices = Loop.update, []

    def watching(loop):
        is_watched = 0 < loop.step < loop.settings.steps - 1
        with gpu.never_waiting() if is_watched else nullcontext():
            update(loop)
        if is_watched:
            devices.append(next(loop.module.parameters()).device.type)

    monkeypatch.setattr(Loop, "update", watching)
    return devices


def assert_fits_without_waiting(gpu, watched, model, **options):
    latent, task = next(iter(model.task.latents)), model.task
    options = {"sites": model.default_sites()[0], "n_episodes": 16, **QUICK, **options}
    fl.das(scrambled(model).to(gpu.device), task, latent, **options)
    assert watched == [gpu.device.type]


@pytest.mark.parametrize("name", VARIANTS)
def test_no_model_makes_a_step_wait(gpu, watched, name):
    assert_fits_without_waiting(gpu, watched, VARIANTS[name]())


@pytest.mark.parametrize("name", fl.list_tasks())
def test_no_task_makes_a_step_wait(gpu, watched, tasks, name):
    if tasks[name].why_no_g or tasks[name].why_no_latents:
        pytest.skip("it has no counterfactuals")
    assert_fits_without_waiting(gpu, watched, tiny("implicit", tasks[name], n_layers=1))


OPTIONS = {
    "boundless": {"rank": "boundless"},
    "to the model": {"fit_to": "model"},
    "examples": {"sites": fl.Site("blocks.0.hook_resid_post", "y")},
    "embedding": {"sites": fl.Site("hook_embed", "x"), "rank": 1},
    "head": {"sites": fl.Site("blocks.1.attn.hook_z", head=1)},
    "joint": {"sites": fl.Joint(["blocks.0.hook_resid_post", "blocks.1.hook_mlp_out"])},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_no_option_makes_a_step_wait(gpu, watched, name):
    assert_fits_without_waiting(gpu, watched, tiny("gpt2"), **OPTIONS[name])


class PartlyScored(Shift):
    def scored_outputs(self, episodes):
        return episodes.y > 0


def test_outputs_that_are_not_scored_do_not_make_a_step_wait(gpu, watched):
    model = tiny("gpt2", PartlyScored())
    assert_fits_without_waiting(gpu, watched, model, fit_to="model", n_query=4)


def test_outputs_that_are_not_scored_do_not_count_in_a_fit_to_the_model():
    task = PartlyScored()
    episodes = task.sample(16, seed=0)
    errors = torch.where(episodes.y_query > 0, 3.0, 100.0) * task.y.std
    assert Scorer(task, Metric("mse")).divergence(
        errors, 0 * errors, episodes
    ).item() == pytest.approx(9)


def test_a_loss_that_reads_a_value_is_caught(gpu, watched):
    class Reading(Shift):
        def loss(self, predictions, episodes):
            return super().loss(predictions, episodes) / episodes.y.abs().max().item()

    if gpu.device.type == "cpu":
        pytest.skip("the CPU never waits")
    with pytest.raises(RuntimeError, match="synchronizing"):
        assert_fits_without_waiting(gpu, watched, tiny("gpt2", Reading()))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4, batch_first=True)

    def forward(self, activations, scale):
        return self.lstm(activations)[0][:, -1] * scale


def test_a_users_recurrent_readout_is_fitted_without_waiting_and_as_on_the_cpu(gpu, watched):
    readout, scale = seeded(Recurrent), torch.linspace(1, 2, 80)[:, None]
    base, source = (noise_like(torch.empty(80, 3, 6), seed) for seed in (0, 1))
    targets = readout(source, scale).detach()
    here, there = (
        fl.das_tensors(
            readout.to(device), base.to(device), source, targets, inputs=scale.to(device), **QUICK
        )
        for device in ("cpu", gpu.device)
    )
    assert watched == ["cpu", gpu.device.type]
    assert there.score == pytest.approx(here.score, abs=0.01)
    assert torch.backends.cudnn.enabled
