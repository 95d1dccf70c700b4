import copy
from dataclasses import replace

import pytest
import torch

import factorlens as fl
from factorlens.training.train import pick_device
from helpers import KINDS, Rotate, Shift, classification, regression, tiny


def train(model, task=None, **options):
    defaults = {"steps": 6, "batch_size": 4, "progress": False, "device": "cpu"}
    return fl.train(model, task or model.task, **{**defaults, **options})


class Recording(Shift):
    """Keeps every batch that it is asked for a loss on."""

    def __init__(self):
        self.batches = []

    def loss(self, predictions, episodes):
        self.batches.append(episodes)
        return super().loss(predictions, episodes)

    def seen(self, start=0, stop=None):
        return torch.cat([batch.latents["a"] for batch in self.batches[start:stop]]).tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task", [Shift(), Rotate()], ids=repr)
def test_every_model_learns_an_unregistered_task(kind, task):
    model = tiny(kind, task, d_model=32)
    train(model, steps=400, batch_size=32, lr=5e-3)
    result = fl.evaluate(model, task, context_lengths=[])
    if isinstance(task, Shift):
        assert result.score < 0.1 * result.context_free
    else:
        assert result.score > result.context_free + 0.15
    assert not model.training


def test_the_loop_equals_a_plain_torch_loop():
    task = Recording()
    model = tiny("gpt2", task)
    twin = copy.deepcopy(model)
    run = train(model, schedule="constant", lr=1e-3, weight_decay=0.1, clip_norm=0.5)
    optimizer = torch.optim.AdamW(twin.parameters(), 1e-3, betas=(0.9, 0.98), weight_decay=0.1)
    for batch, logged in zip(task.batches, run.history["loss"], strict=True):
        loss = torch.nn.functional.mse_loss(twin(batch), batch.y)
        assert loss.item() == pytest.approx(logged, rel=1e-4)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        optimizer.step()
    torch.testing.assert_close(model.W_Q, twin.W_Q)


def test_the_rate_warms_up_and_decays():
    rates = train(tiny("implicit"), steps=40, lr=0.01).history.set_index("step")["lr"]
    assert rates[[1, 4, 5, 23]].tolist() == pytest.approx([0.0025, 0.01, 0.01, 0.005])
    assert 0 < rates[40] < 1e-4


def test_the_seed_alone_fixes_the_run_whatever_callbacks_do():
    def meddle(progress):
        torch.manual_seed(progress.step)
        progress.model(progress.task.sample(2)).sum().backward()

    before = torch.get_rng_state()
    plain, other = (train(tiny("gpt2"), seed=seed).model.fingerprint() for seed in (0, 1))
    assert torch.equal(before, torch.get_rng_state())
    assert train(tiny("gpt2"), callbacks=[meddle]).model.fingerprint() == plain != other


def test_callbacks_add_to_the_history():
    def every_third(progress):
        return {"square": progress.step**2} if progress.step % 3 == 0 else None

    history = train(tiny("implicit"), callbacks=[every_third]).history.set_index("step")
    assert history["square"].dropna().to_dict() == {0: 0, 3: 9, 6: 36}
    assert history["loss"].count() == 6


def test_fresh_episodes_never_repeat_and_cover_the_lengths():
    task = Recording()
    train(tiny("implicit", task), steps=30, n_context=(2, 4))
    assert len(set(task.seen())) == 120
    assert {(batch.n_context, batch.n_query) for batch in task.batches} == {(2, 2), (3, 3), (4, 4)}


@pytest.mark.parametrize("fixed", [22, Shift().sample(22, seed=0)], ids=["size", "given"])
def test_each_epoch_has_the_same_episodes_in_a_new_order(fixed):
    task = Recording()
    run = train(tiny("implicit", task), steps=None, episodes=fixed, epochs=2)
    first, second = task.seen(0, 6), task.seen(6)
    assert len(run.history) == 12
    assert len(set(first)) == len(first) == 22
    assert sorted(first) == sorted(second)
    assert first != second


@pytest.mark.parametrize("on_disk", [False, True])
def test_snapshots_are_the_models_of_their_steps(on_disk, tmp_path):
    seen = {}
    run = train(
        tiny("gpt2", Shift()),
        keep=4,
        out=tmp_path if on_disk else None,
        callbacks=[lambda progress: seen.update({progress.step: progress.model.fingerprint()})],
    )
    kept = {step: model.fingerprint() for step, model in run.snapshots.items()}
    assert kept == {step: seen[step] for step in (0, 4, 6)}
    assert kept[0] == tiny("gpt2", Shift()).fingerprint()
    with pytest.raises(KeyError, match=r"\[0, 4, 6\]"):
        run.snapshots[5]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda loss: loss * torch.inf, "loss"), (lambda loss: (loss * 0).sqrt(), "gradient")],
)
def test_a_non_finite_step_stops_training_and_is_not_taken(spoil, cause):
    class Diverging(Recording):
        def loss(self, predictions, episodes):
            loss = super().loss(predictions, episodes)
            return spoil(loss) if len(self.batches) == 4 else loss

    model = tiny("implicit", Diverging())
    with pytest.raises(FloatingPointError, match=f"step 4: non-finite {cause}"):
        train(model)
    assert (
        model.fingerprint() == train(tiny("implicit", Shift()), keep=[3]).snapshots[3].fingerprint()
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_with_gradients_switched_off(mode):
    model = tiny("implicit")
    with mode():
        train(model)
        assert not torch.is_grad_enabled()
    assert model.fingerprint() == train(tiny("implicit")).model.fingerprint()


def test_frozen_parameters_stay_put():
    model = tiny("implicit")
    model.embed.requires_grad_(False)
    train(model)
    assert torch.equal(model.W_E, tiny("implicit").W_E)
    with pytest.raises(ValueError, match="frozen"):
        train(model.requires_grad_(False))


@pytest.mark.parametrize(
    ("native", "task", "expected"),
    [
        (True, classification(), "bf16"),
        (True, regression(), "fp32"),
        (False, classification(), "fp32"),
    ],
)
def test_bf16_needs_both_the_hardware_and_the_task(native, task, expected, monkeypatch):
    monkeypatch.setattr("factorlens.training.train.has_native_bf16", lambda device: native)
    model, dtypes = tiny("gpt2", task), set()
    model.add_hook("blocks.0.mlp.hook_pre", lambda value, hook: dtypes.add(value.dtype))
    run = train(model)
    assert run.precision == expected
    assert dtypes == {torch.bfloat16 if expected == "bf16" else torch.float32}
    assert model.W_E.dtype == torch.float32
    exact = train(tiny("gpt2", task), precision="fp32")
    assert run.history["loss"].tolist() == pytest.approx(exact.history["loss"].tolist(), rel=0.03)


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_the_order_of_devices(cuda, mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert pick_device(None).type == expected


def test_the_progress_bar(capsys):
    train(tiny("implicit"), progress=True)
    assert "6/6" in capsys.readouterr().err


EPISODES = regression().sample(8, seed=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"lr": float("nan")}, "lr must be finite"),
        ({"epochs": 2, "steps": None}, "needs a fixed set"),
        ({"keep": [7]}, "step 7"),
        ({"n_context": (2, 7)}, "too long"),
        ({"task": regression(dim=3)}, "Make the model for this task"),
        ({"episodes": replace(EPISODES, y_query=EPISODES.y_query.log())}, "NaN"),
        ({"callbacks": [lambda progress: {"loss": 1}]}, "Rename"),
    ],
)
def test_bad_options_are_named_before_any_update(options, message):
    model = tiny("gpt2")
    with pytest.raises(ValueError, match=message):
        train(model, **options)
    assert model.fingerprint() == tiny("gpt2").fingerprint()


def test_a_curriculum_sets_each_steps_context_length(tmp_path):
    model, lengths = tiny("implicit"), []
    model.add_hook("hook_embed", lambda value, hook: lengths.append(value.shape[1] - 1))
    options = {"steps": 30, "n_query": 1, "batch_size": 2, "out": tmp_path, "progress": False}
    fl.train(
        model, regression(), n_context=lambda step: step + 1 if step < 4 else (7, 9), **options
    )
    assert lengths[:4] == [1, 2, 3, 4]
    assert set(lengths[4:]) == {7, 8, 9}
    with pytest.raises(FileExistsError, match="n_context was curriculum"):
        fl.train(tiny("implicit"), regression(), n_context=lambda step: step + 1, **options)


def test_a_curriculum_that_outgrows_the_model_fails_before_training():
    model = tiny("gpt2")
    before = model.fingerprint()
    with pytest.raises(ValueError, match="too long: 7"):
        fl.train(model, regression(), steps=8, n_context=lambda step: step)
    assert model.fingerprint() == before
