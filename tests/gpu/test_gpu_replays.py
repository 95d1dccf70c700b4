"""Replayed steps against plain ones. The simulated graphs run no Python, as real ones do not."""

import gc
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from gpu.variants import VARIANTS
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import factorlens as fl
from factorlens.models.nn.blocks import MLP
from factorlens.training import graphs
from factorlens.training.training_pass import TrainingPass
from helpers import Shift, classification, regression, tiny

pytestmark = pytest.mark.filterwarnings("error:A step could not be recorded")

STEPS = 12
Regression = type(regression())


def train(gpu, model, **options):
    defaults = {"steps": STEPS, "batch_size": 8, "progress": False, "precision": "fp32"}
    return fl.train(model, model.task, device=gpu.device, **{**defaults, **options})


def replayed_steps(gpu, make, **options):
    """How many steps were replayed, in a run that must equal the plain one."""
    if gpu.device.type != "cuda":
        pytest.skip("only CUDA has graphs")
    plain = train(gpu, make(), compile=False, **options)
    assert gpu.graphs.n_recorded == 0
    assert_same_run(gpu, train(gpu, make(), **options), plain)
    return gpu.graphs.n_replayed // 2


def assert_same_run(gpu, run, plain):
    # Real kernels for attention's backward pass need not repeat.
    tolerance = (1e-2 if run.precision == "bf16" else 1e-4) if gpu.is_real else 1e-6
    np.testing.assert_allclose(run.history["loss"], plain.history["loss"], rtol=tolerance)
    if not gpu.is_real:
        torch.testing.assert_close(*(list(r.model.parameters()) for r in (run, plain)))


def small(task=None):
    return tiny("implicit", task or regression(), n_layers=1)


def at(step, change):
    def callback(progress):
        if progress.step == step:
            change(progress.model)

    return callback


@pytest.mark.parametrize("name", fl.list_tasks())
def test_every_task_is_replayed(gpu, tasks, name):
    assert replayed_steps(gpu, lambda: small(tasks[name]), steps=8) >= 3


@pytest.mark.parametrize(
    "options",
    [{"optimizer": "adamw"}, {"optimizer": "muon", "precision": "bf16", "weight_decay": 0.1}],
    ids=["adamw", "muon"],
)
@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "planted"])
def test_every_model_is_replayed(gpu, name, options):
    assert replayed_steps(gpu, VARIANTS[name], steps=6, n_context=5, **options) >= 4


@pytest.mark.parametrize("name", ["linear_classification", "raven", "sinusoid"])
def test_every_known_decoder_is_replayed(gpu, tasks, name):
    assert replayed_steps(gpu, lambda: tiny("known_decoder", tasks[name]), n_context=4) >= STEPS - 2


def evaluate(progress):
    if progress.step % 4 == 0:
        found = fl.evaluate(progress.model, progress.task, n_episodes=8, context_lengths=[])
        return {"score": found.score}


@torch.no_grad()
def halve(model):
    model.W_E.mul_(0.5)


STILL_REPLAYED = {
    "no options": (small, {"precision": "auto"}),
    "a switch at a step": (
        lambda: tiny("gpt2", classification(fixed_fraction=1, fixed_until=6), n_layers=1),
        {},
    ),
    "a fixed set": (small, {"episodes": 20}),
    "a curriculum": (small, {"n_context": lambda step: 2 + step // 6}),
    "shapes in turn": (small, {"n_context": lambda step: 2 + step % 3}),
    "evaluating": (small, {"callbacks": [evaluate]}),
    "edited weights": (small, {"callbacks": [at(5, halve)]}),
}


@pytest.mark.parametrize("name", STILL_REPLAYED)
def test_what_leaves_the_model_as_it_is_built_is_replayed(gpu, name):
    make, options = STILL_REPLAYED[name]
    assert replayed_steps(gpu, make, **{"n_context": 5, **options}) >= STEPS - 3
    assert gpu.graphs.n_recorded <= 6


class Stateful(Regression):
    """Its loss is `scheme`, which also gets the model and the number of calls so far."""

    def __init__(self, scheme):
        super().__init__(dim=2, n_context=5)
        self.scheme, self.calls, self.kept = scheme, 0, []

    def loss(self, predictions, episodes):
        self.calls += 1
        return self.scheme(self, predictions, lambda given: Regression.loss(self, given, episodes))


def with_loss(scheme):
    def make():
        model = small(Stateful(scheme))
        model.task.model = model
        return model

    return make


def pulled_to_the_last(task, predictions, loss):
    task.kept.append(predictions.detach())
    return loss(predictions) + (predictions - task.kept[-2:][0]).square().mean()


def scaled_by_its_gradient(task, predictions, loss):
    (gradient,) = torch.autograd.grad(loss(predictions), task.model.embed.W_E, retain_graph=True)
    return loss(predictions) / (1 + gradient.norm())


def decay(task):
    return task.model.embed.W_E.square().mean()


LOSSES = {
    "reads a value": (lambda t, p, loss: loss(p) * (2 if loss(p).item() > 1 else 1), STEPS - 1),
    "counts its calls": (lambda t, p, loss: loss(p) * min(1, t.calls / 8), STEPS - 1),
    "keeps predictions": (pulled_to_the_last, STEPS - 1),
    "writes into predictions": (lambda t, p, loss: loss(p.mul_(2)), 0),
    "writes into them later": (lambda t, p, loss: loss(p.mul_(2) if t.calls > 5 else p), STEPS - 1),
    "uses the weights": (lambda t, p, loss: loss(p) + decay(t), 0),
    "writes the weights in": (lambda t, p, loss: loss(p.mul_(decay(t))), 0),
    "uses them later": (lambda t, p, loss: t.calls * loss(p) + (t.calls > 5 and decay(t)), 4),
    "uses only them later": (lambda t, p, loss: decay(t) if t.calls == 6 else loss(p), 4),
    "uses their gradient": (scaled_by_its_gradient, 0),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_users_loss_gives_the_plain_run(gpu, name):
    scheme, expected = LOSSES[name]
    assert replayed_steps(gpu, with_loss(scheme)) == expected


class Growing:
    """Python's state: a factor that is larger at each call."""

    def __init__(self):
        self.calls = 0

    def __call__(self, value):
        self.calls += 1
        return value * (1 + self.calls / 10)


class Spliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow = Growing()

    def forward(self, value):
        return self.grow(value)


def add_hook(model):
    grow = Growing()
    model.add_hook("blocks.0.hook_attn_out", lambda value, hook: grow(value))


def subclass(model):
    grow = Growing()

    class Own(type(model)):
        def forward(self, episodes, **options):
            return grow(super().forward(episodes, **options))

    model.__class__ = Own


def replace_weight(model):
    model.unembed.W_U = nn.Parameter(model.unembed.W_U.detach() * 2)


def replace_data(model):
    model.unembed.W_U.data = model.unembed.W_U.data * 2


USERS_CODE = {
    "a hook": add_hook,
    "a subclass": subclass,
    "a spliced module": lambda model: setattr(model, "ln_final", Spliced()),
    "an activation": lambda model: setattr(model.blocks[0].mlp, "act_fn", Growing()),
    "a hook on a gradient": lambda model: model.unembed.W_U.register_hook(Growing()),
}
OTHER_CHANGES = {
    "a frozen weight": lambda model: model.unembed.W_U.requires_grad_(False),
    "a replaced weight": replace_weight,
    "replaced data": replace_data,
    "an ablation": lambda model: model._set_ablation("zero"),
    "an attribute": lambda model: setattr(model.ln_final, "eps", 1.0),
}


@pytest.mark.parametrize("step", [0, 5])
@pytest.mark.parametrize("name", USERS_CODE)
def test_from_the_step_at_which_the_users_code_enters_a_pass_none_is_replayed(gpu, name, step):
    callbacks = [at(step, USERS_CODE[name])]
    assert replayed_steps(gpu, small, n_context=5, callbacks=callbacks) == max(0, step - 1)


@pytest.mark.parametrize("name", OTHER_CHANGES)
def test_after_a_change_to_the_model_a_step_runs_plainly_and_is_recorded_anew(gpu, name):
    callbacks = [at(5, OTHER_CHANGES[name])]
    assert replayed_steps(gpu, small, n_context=5, callbacks=callbacks) == STEPS - 2
    assert gpu.graphs.n_recorded == 4


def test_replays_go_on_when_a_hook_is_removed(gpu):
    callbacks = [at(4, add_hook), at(7, lambda model: model.reset_hooks())]
    assert replayed_steps(gpu, small, n_context=5, callbacks=callbacks) == STEPS - 5


@pytest.mark.parametrize(("steps", "n_replayed"), [(range(STEPS), 0), (range(4, 7), STEPS - 5)])
def test_no_step_with_a_hook_of_trains_is_replayed(gpu, steps, n_replayed):
    def supply(value, hook):
        return value + hook.episodes.latents["w"].flatten(1).sum(1)[:, None, None]

    hooks = [("blocks.0.hook_attn_out", supply, steps)]
    assert replayed_steps(gpu, small, n_context=5, hooks=hooks) == n_replayed


def test_a_hook_on_every_optimiser_runs_at_every_step(gpu):
    calls = []
    with ExitStack() as stack:

        def add(model):
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: calls.append(1)))

        train(gpu, small(), n_context=5, optimizer="adamw", callbacks=[at(5, add)])
    assert len(calls) == STEPS - 5


def test_a_method_that_is_replaced_on_our_class_runs_at_every_step(gpu, monkeypatch):
    forward = MLP.forward

    def make():
        grow = Growing()
        monkeypatch.setattr(MLP, "forward", lambda mlp, x: grow(forward(mlp, x)))
        return small()

    assert replayed_steps(gpu, make, n_context=5) == 0


class Decoding(Regression):
    def decode(self, x, latents):
        return self.grow(super().decode(x, latents))


def with_own_decoder():
    task = Decoding(dim=2, n_context=5)
    task.grow = Growing()
    return tiny("known_decoder", task, n_layers=1)


def with_reader():
    calls = []

    def reader(episodes):
        calls.append(1)
        return torch.stack(list(episodes.factors.values()), -1) * (len(calls) % 2)

    return fl.make_model("constructed", classification(), reader=reader).untrained(0)


@pytest.mark.parametrize("make", [with_own_decoder, with_reader])
def test_a_users_function_inside_one_of_our_models_is_not_recorded(gpu, make):
    assert replayed_steps(gpu, make, n_context=5, steps=5) == 0


def test_the_model_may_read_extras_in_a_subclass(gpu):
    def make():
        model = small()

        class Own(type(model)):
            def _encode(self, episodes, **options):
                scaled = episodes.x_query * episodes.extras["scale"]
                return super()._encode(replace(episodes, x_query=scaled), **options)

        model.__class__ = Own
        return model

    episodes = regression().sample(16, seed=0)
    episodes = replace(episodes, extras={"scale": torch.arange(16.0).view(-1, 1, 1)})
    assert replayed_steps(gpu, make, episodes=episodes) == 0


def test_a_resumed_run_is_replayed(gpu, tmp_path):
    def stop(model):
        raise KeyboardInterrupt

    options = {"optimizer": "muon", "n_context": 5}
    with pytest.raises(KeyboardInterrupt):
        train(gpu, small(), out=tmp_path, checkpoint_every=2, callbacks=[at(5, stop)], **options)
    assert not gpu.graphs.alive
    resumed = train(gpu, small(), out=tmp_path, **options)
    assert_same_run(gpu, resumed, train(gpu, small(), compile=False, **options))
    assert gpu.graphs.n_replayed == (2 * (STEPS - 1) if gpu.device.type == "cuda" else 0)


def test_graphs_are_freed_without_the_collector_and_it_is_left_as_it_was(gpu):
    kept = []
    gc.disable()
    try:
        replayed_steps(gpu, small, n_context=5, callbacks=[kept.append])
        assert not gc.isenabled()
        assert gpu.graphs.n_recorded == 2
        assert not gpu.graphs.alive
    finally:
        gc.enable()
    train(gpu, small())
    assert gc.isenabled()


def test_further_shapes_than_the_limit_run_plainly(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_SHAPES", 1)
    assert replayed_steps(gpu, small, n_context=lambda step: 2 + step % 2) == STEPS // 2 - 1


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_if_a_recording_fails_training_warns_and_gives_the_plain_run(gpu, where, monkeypatch):
    predict = TrainingPass._predict

    def read(value):
        value.sum().item()

    def reading(self, batch):
        predictions, auxiliary = predict(self, batch)
        read(predictions) if where == "forward" else predictions.register_hook(read)
        return predictions, auxiliary

    if gpu.device.type != "cuda":
        pytest.skip("only CUDA has graphs")
    with monkeypatch.context() as patch:
        patch.setattr(TrainingPass, "_predict", reading)
        with pytest.warns(UserWarning, match="could not be recorded") as caught:
            assert replayed_steps(gpu, small, n_context=5) == 0
    assert sum("recorded" in str(each.message) for each in caught) == 1
    assert torch.randn(2, device=gpu.device).isfinite().all()
    train(gpu, small(), n_context=5)
    assert gpu.graphs.n_replayed == 2 * (STEPS - 1)


def test_graphs_make_room_for_a_plain_step_that_lacks_memory(gpu, monkeypatch):
    predict = TrainingPass._predict

    def crowded(self, batch):
        if batch.n_context == 3 and gpu.graphs.alive:
            raise torch.cuda.OutOfMemoryError
        return predict(self, batch)

    monkeypatch.setattr(TrainingPass, "_predict", crowded)
    assert replayed_steps(gpu, small, n_context=lambda step: 2 + step // 6) == 5


class Watching(Shift):
    def __init__(self):
        self.seen = {"drawing": set(), "loss": set(), "callback": set()}

    def look(self, place):
        self.seen[place].add(torch.backends.cuda.matmul.allow_tf32)

    def g(self, x, latents):
        self.look("drawing")
        return super().g(x, latents)

    def loss(self, predictions, episodes):
        self.look("loss")
        return super().loss(predictions, episodes)


@pytest.mark.parametrize("users", [False, True])
@pytest.mark.parametrize(("asked", "used"), [("auto", "tf32"), ("fp32", "fp32")])
def test_tf32_holds_only_inside_a_step(gpu, asked, used, users):
    if gpu.device.type != "cuda":
        pytest.skip("only CUDA has TF32")
    with ExitStack() as stack:
        stack.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", False)
        torch.backends.cuda.matmul.allow_tf32 = users
        task = Watching()
        run = train(gpu, small(task), precision=asked, callbacks=[lambda _: task.look("callback")])
        assert torch.backends.cuda.matmul.allow_tf32 == users
    assert run.precision == used
    assert task.seen == {"drawing": {users}, "loss": {used == "tf32"}, "callback": {users}}


@pytest.mark.parametrize("starts_on_cpu", [False, True])
def test_a_run_in_float32_moves_between_devices(gpu, starts_on_cpu, tmp_path):
    devices = ("cpu", gpu.device)[:: 1 if starts_on_cpu else -1]
    options = {"steps": 2, "batch_size": 4, "progress": False, "out": tmp_path}
    first, again = (fl.train(small(), regression(), device=each, **options) for each in devices)
    assert again.precision == first.precision
    assert again.history.equals(first.history)
