from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
from gpu.variants import VARIANTS

import factorlens as fl
from factorlens.models.catalog import KINDS
from helpers import Shift, classification, regression, tiny


def train(model, device, **options):
    defaults = {"steps": 6, "batch_size": 4, "progress": False, "precision": "fp32"}
    return fl.train(model, model.task, device=device, **{**defaults, **options})


def assert_trains_without_waiting(gpu, model, steps=4, **options):
    """The first step moves the task's tables, and the last reads the losses."""
    before = model.fingerprint()
    with ExitStack() as watch:

        def watch_the_middle(progress):
            if progress.step == 1:
                watch.enter_context(gpu.never_waiting())
            elif progress.step == steps - 1:
                watch.close()

        run = train(model, gpu.device, steps=steps, callbacks=[watch_the_middle], **options)
    assert model.device.type == gpu.device.type
    assert run.steps_done == steps
    assert model.fingerprint() != before


@pytest.mark.parametrize("name", fl.list_tasks())
def test_no_task_makes_a_step_wait(gpu, tasks, name):
    assert_trains_without_waiting(gpu, tiny("implicit", tasks[name], n_layers=1))


@pytest.mark.parametrize("name", ["linear_classification", "raven", "sinusoid"])
def test_no_decoder_makes_a_step_wait(gpu, tasks, name):
    assert_trains_without_waiting(gpu, tiny("known_decoder", tasks[name], n_layers=1))


OWN_ITEMS = {
    "items": np.random.default_rng(0).normal(size=(60, 4)),
    "factor_table": {"a": np.arange(60) % 3, "b": np.arange(60) % 4},
}
OTHER_PATHS = {
    "pool": lambda: regression().with_latent_pool(5),
    "one_hot": lambda: classification(items="one_hot", fixed_until=2),
    "own_items": lambda: fl.make_task("hidden_factor", n_context=4, **OWN_ITEMS),
    "authors_raven": lambda: fl.make_task("raven", distractors="authors"),
    "seen_queries": lambda: fl.make_task("alchemy", seen_queries=True, n_context=4),
    "fixed_sines": lambda: fl.make_task("sinusoid", frequencies=(1.0, 2.0), n_context=4),
}


@pytest.mark.parametrize("name", OTHER_PATHS)
def test_no_option_makes_a_step_wait(gpu, name):
    assert_trains_without_waiting(gpu, tiny("implicit", OTHER_PATHS[name](), n_layers=1))


@pytest.mark.parametrize(("optimizer", "precision"), [("adamw", "fp32"), ("muon", "bf16")])
@pytest.mark.parametrize("name", VARIANTS)
def test_no_model_makes_a_step_wait(gpu, name, optimizer, precision):
    model = VARIANTS[name]()
    assert_trains_without_waiting(gpu, model, steps=3, optimizer=optimizer, precision=precision)


def test_every_kind_is_among_the_variants():
    assert set(KINDS) <= set(VARIANTS)


@pytest.mark.parametrize("episodes", [6, regression().sample(6, seed=0)], ids=["size", "given"])
def test_new_epochs_do_not_wait(gpu, episodes):
    assert_trains_without_waiting(gpu, tiny("implicit"), steps=6, episodes=episodes)


def test_a_task_that_reads_a_value_is_caught(gpu):
    class Reading(Shift):
        def g(self, x, latents):
            return super().g(x, latents) / x.abs().max().item()

    if gpu.device.type == "cpu":
        pytest.skip("the CPU never waits")
    with pytest.raises(RuntimeError, match="synchronizing"):
        assert_trains_without_waiting(gpu, tiny("implicit", Reading()))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_same_batches_give_the_run_of_the_cpu(gpu, optimizer):
    options = {"episodes": regression().sample(4, seed=0), "weight_decay": 0.5}
    here, there = (
        train(tiny("gpt2"), device, optimizer=optimizer, **options)
        for device in ("cpu", gpu.device)
    )
    pd.testing.assert_frame_equal(there.history, here.history, rtol=1e-3)
    torch.testing.assert_close(there.model.W_in.cpu(), here.model.W_in, atol=2e-4, rtol=0)


def test_a_callback_gets_its_own_steps_loss_whenever_it_asks(gpu):
    kept, early = [], []
    callbacks = [kept.append, lambda now: early.append(now.loss) if now.step == 3 else None]
    losses = train(tiny("implicit"), gpu.device, callbacks=callbacks).history["loss"].tolist()
    assert [progress.loss for progress in kept] == [None, *losses]
    assert early == [losses[2]]


class FailingOnce(Shift):
    """Only the fourth step is bad, so the later ones would move the weights again."""

    def __init__(self, spoil):
        self.spoil, self.calls = spoil, 0

    def loss(self, predictions, episodes):
        self.calls += 1
        loss = super().loss(predictions, episodes)
        return self.spoil(loss) if self.calls == 4 else loss


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda loss: loss + torch.inf, "loss"), (lambda loss: (loss * 0).sqrt(), "gradient")],
)
def test_a_non_finite_step_is_named_and_no_later_one_is_made(gpu, spoil, cause, optimizer):
    options = {"steps": 8, "optimizer": optimizer, "weight_decay": 0.5}
    model = tiny("implicit", FailingOnce(spoil))
    with pytest.raises(FloatingPointError, match=f"step 4: non-finite {cause}"):
        train(model, gpu.device, **options)
    expected = train(tiny("implicit", Shift()), gpu.device, keep=[3], **options).snapshots[3]
    torch.testing.assert_close(model.cpu().W_in, expected.W_in, atol=1e-5, rtol=0)
    torch.testing.assert_close(model.W_E, expected.W_E, atol=1e-5, rtol=0)


@pytest.mark.parametrize("first_to_ask", ["checkpoint", "snapshot", "callback", "nobody"])
def test_nothing_is_recorded_of_steps_that_were_not_made(gpu, first_to_ask, tmp_path):
    logged = {}
    options = {
        "checkpoint": {"checkpoint_every": 3},
        "snapshot": {"keep": [5]},
        "callback": {
            "callbacks": [lambda now: {"at": now.step}, lambda now: logged.update(now.metrics)]
        },
        "nobody": {},
    }[first_to_ask]
    task = FailingOnce(lambda loss: loss * torch.nan)
    with pytest.raises(FloatingPointError, match="step 4"):
        train(tiny("implicit", task, n_layers=1), gpu.device, steps=999, out=tmp_path, **options)
    run = fl.Run.load(tmp_path, task=task)
    assert run.steps_done == (3 if first_to_ask == "checkpoint" else 0)
    assert set(run.snapshots) <= {0}
    assert logged.get("at", 3) == 3
    assert task.calls <= 50


def test_a_run_resumes_on_the_device(gpu, tmp_path):
    def interrupt(progress):
        if progress.step == 5:
            raise KeyboardInterrupt

    options = {"optimizer": "muon", "checkpoint_every": 2}
    with pytest.raises(KeyboardInterrupt):
        train(tiny("gpt2"), gpu.device, out=tmp_path, callbacks=[interrupt], **options)
    resumed, whole = (train(tiny("gpt2"), gpu.device, out=o, **options) for o in (tmp_path, None))
    pd.testing.assert_frame_equal(resumed.history, whole.history, rtol=1e-4)
