"""What a callback or the code around `train` may do to the model and to torch's settings."""

import pytest
import torch
from torch import nn

import factorlens as fl
from helpers import regression, run_python, tiny

EPISODES = regression().sample(4, seed=0)
OPTIONS = {"episodes": EPISODES, "batch_size": 4, "steps": 6, "device": "cpu", "progress": False}
ADAM = {"optimizer": "adamw", "lr": 0.01, "schedule": "constant", "clip_norm": None}


def freeze(model, step):
    model.unembed.W_U.requires_grad_(step not in (2, 3))


def unfreeze(model, step):
    model.unembed.W_U.requires_grad_(step >= 3)


def thaw_twice(model, step):
    model.unembed.W_U.requires_grad_(step in (1, 4))


def replace(model, step):
    if step == 3:
        model.unembed.W_U = nn.Parameter(2 * model.unembed.W_U.detach())


@pytest.mark.parametrize("change", [freeze, unfreeze, replace])
def test_the_parameters_that_a_callback_leaves_are_trained_as_in_a_plain_loop(change):
    model, plain, optimizers = tiny("implicit"), tiny("implicit"), {}
    change(model, 0)
    callbacks = [lambda progress: change(model, progress.step)]
    settings = fl.train(model, model.task, callbacks=callbacks, **OPTIONS, **ADAM).settings
    for step in range(6):
        change(plain, step)
        plain.zero_grad()
        plain.task.loss(plain(EPISODES), EPISODES).backward()
        for weight in plain.parameters():
            new = torch.optim.AdamW([weight], 0.01, settings.betas, weight_decay=0)
            optimizers.setdefault(weight, new).step()
    torch.testing.assert_close(model(EPISODES), plain(EPISODES), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stop_at", [2, 3, 4])
@pytest.mark.parametrize("change", [freeze, unfreeze, replace, thaw_twice])
def test_a_resumed_run_trains_the_parameters_that_a_callback_left(change, stop_at, tmp_path):
    def trained(stop_at=None, **options):
        def stop(progress):
            if progress.step == stop_at:
                raise RuntimeError("killed")

        change(model := tiny("implicit"), 0)
        callbacks = [lambda progress: change(progress.model, progress.step), stop]
        return fl.train(model, model.task, callbacks=callbacks, **OPTIONS, **options).model

    with pytest.raises(RuntimeError, match="killed"):
        trained(stop_at + 1, out=tmp_path, checkpoint_every=1)
    assert trained(out=tmp_path).fingerprint() == trained().fingerprint()


def test_a_users_autocast_around_the_run_does_not_keep_the_first_steps_weights():
    def trained(is_inside):
        model = tiny("implicit")
        with torch.autocast("cpu", torch.bfloat16, enabled=False) if is_inside else torch.no_grad():
            return fl.train(model, model.task, precision="bf16", **OPTIONS).model.fingerprint()

    assert trained(is_inside=True) == trained(is_inside=False)


SETTINGS = """
import torch
from factorlens.training.training_pass import tf32_as_in
matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
is_new = hasattr(cudnn, "rnn") and hasattr(cudnn.rnn, "fp32_precision")

def read():
    found = []
    for text in ("matmul.allow_tf32", "torch.get_float32_matmul_precision()", "cudnn.allow_tf32",
                 "matmul.fp32_precision", "cudnn.rnn.fp32_precision", "cudnn.conv.fp32_precision"):
        try:
            found.append(eval(text))
        except (RuntimeError, AttributeError):
            found.append(None)
    return found

changes = ["", "matmul.allow_tf32 = True", "torch.set_float32_matmul_precision('medium')",
           "torch.set_float32_matmul_precision('highest'); cudnn.allow_tf32 = False"]
for change in changes + is_new * ["matmul.fp32_precision = cudnn.rnn.fp32_precision = 'tf32'"]:
    exec(change)
    for precision in ("tf32", "fp32"):
        before = read()
        with tf32_as_in(precision, torch.device("cuda")):
            inside = read()
        flags = [each == "tf32" for each in inside[3:5]] if is_new else inside[0:3:2]
        assert flags == [precision == "tf32"] * 2, (change, precision, inside)
        assert read() == before, (change, precision, before, read())
print("restored")
"""


@pytest.mark.slow
def test_torchs_tf32_settings_come_back_however_the_user_made_them():
    done = run_python(SETTINGS)
    assert "restored" in done.stdout, done.stderr
