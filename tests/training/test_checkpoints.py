import signal

import pandas as pd
import pytest

import factorlens as fl
from helpers import ROOT, Shift, classification, regression, run_python, scrambled, tiny

OPTIONS = {
    "steps": 12,
    "batch_size": 4,
    "checkpoint_every": 4,
    "keep": 5,
    "progress": False,
    "device": "cpu",
}


def train(out, model=None, stop_at=None, **options):
    def note(progress):
        if progress.step == stop_at:
            raise KeyboardInterrupt
        return {"half": progress.step / 2}

    model = model or tiny("gpt2")
    return fl.train(model, model.task, out=out, callbacks=[note], **{**OPTIONS, **options})


def assert_same_run(first, second):
    assert first.model.fingerprint() == second.model.fingerprint()
    pd.testing.assert_frame_equal(first.history, second.history)
    snapshots = [{s: m.fingerprint() for s, m in run.snapshots.items()} for run in (first, second)]
    assert snapshots[0] == snapshots[1]


@pytest.mark.parametrize("stop_at", [0, 3, 7, 12])
@pytest.mark.parametrize("same_object", [False, True])
@pytest.mark.parametrize("episodes", [None, 10])
def test_an_interrupted_run_resumes_exactly(stop_at, same_object, episodes, tmp_path):
    model = tiny("gpt2")
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, model, stop_at, episodes=episodes)
    with pytest.raises(ValueError, match="unfinished"):
        fl.load(tmp_path)
    resumed = train(tmp_path, model if same_object else None, episodes=episodes)
    assert_same_run(resumed, train(None, episodes=episodes))


KILLED_RUN = f"""
import os, signal, sys
import factorlens as fl
from helpers import tiny

folder, moment = sys.argv[1:]
step, fsync, replace = 0, os.fsync, os.replace

def die_if(now):
    if moment == now:
        os.kill(os.getpid(), signal.SIGKILL)

def note(progress):
    global step
    step = progress.step
    die_if(f"{{step}} between steps")
    return {{"half": step / 2}}

def half_written(descriptor):
    if moment == f"{{step}} writing":
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
    die_if(f"{{step}} writing")
    fsync(descriptor)

def renaming(source, target):
    die_if(f"{{step}} before {{os.path.splitext(target)[1]}}")
    replace(source, target)
    die_if(f"{{step}} after {{os.path.splitext(target)[1]}}")

os.fsync, os.replace = half_written, renaming
model = tiny("gpt2")
fl.train(model, model.task, out=folder, callbacks=[note], **{OPTIONS})
"""


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(tmp_path):
    moments_and_checkpoints = [
        ("4 writing", 0),
        ("5 before .json", 4),  # a snapshot
        ("7 between steps", 4),
        ("8 before .json", 4),
        ("8 after .json", 8),
    ]
    for moment, checkpoint in moments_and_checkpoints:
        killed = run_python(KILLED_RUN, tmp_path, moment, cwd=ROOT / "tests")
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        assert fl.Run.load(tmp_path).steps_done == checkpoint
    finished = run_python(KILLED_RUN, tmp_path, "never", cwd=ROOT / "tests")
    assert finished.returncode == 0, finished.stderr
    assert_same_run(fl.Run.load(tmp_path), train(None))
    assert not list(tmp_path.rglob("*.partial"))


def test_a_finished_run_is_not_trained_again(tmp_path):
    first = train(tmp_path)
    assert_same_run(train(tmp_path, stop_at=12), first)
    assert_same_run(train(tmp_path, fl.load(tmp_path), stop_at=12), first)
    assert fl.load(tmp_path / "snapshots" / "step-12").fingerprint() == first.model.fingerprint()


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"precision": "bf16"}, "precision was fp32"),
        ({"lr": 0.1}, "lr was 0.002"),
        ({"steps": 10}, "steps was 12"),
        ({"model": tiny("gpt2", n_layers=1)}, "n_layers was 2"),
        ({"model": tiny("gpt2", regression(noise=1))}, "noise was 0.1"),
        ({"model": scrambled(tiny("gpt2"))}, "other weights"),
    ],
)
def test_a_different_run_is_refused_until_told(change, difference, tmp_path):
    train(tmp_path, keep=3)
    kept = fl.load(tmp_path).fingerprint()
    with pytest.raises(FileExistsError, match=difference):
        train(tmp_path, **change)
    assert fl.load(tmp_path).fingerprint() == kept
    run = train(tmp_path, overwrite=True, **change)
    assert fl.load(tmp_path).fingerprint() == run.model.fingerprint() != kept
    assert 3 not in run.snapshots


def test_weights_trained_further_are_not_rolled_back(tmp_path):
    model = train(None, train(tmp_path).model, seed=1).model
    with pytest.raises(FileExistsError, match="other weights"):
        train(tmp_path, model)


def test_an_ablated_run_is_another_run(tmp_path):
    train(tmp_path)
    model = tiny("gpt2")
    with model.ablate_attention(), pytest.raises(FileExistsError, match="ablation was None"):
        train(tmp_path, model)


def test_snapshots_that_were_not_kept_get_a_warning(tmp_path):
    train(tmp_path)
    with pytest.warns(UserWarning, match=r"past steps \[7\]"):
        train(tmp_path, keep=[5, 7])


def test_schedules_that_are_code_are_told_apart(tmp_path):
    def model(switch):
        return tiny("gpt2", classification(fixed_fraction=lambda step: step < switch))

    train(tmp_path, model(4))
    assert train(tmp_path, model(4), stop_at=12).steps_done == 12
    with pytest.raises(FileExistsError, match="draws other episodes"):
        train(tmp_path, model(6))


def test_a_saved_model_is_not_taken_for_a_run(tmp_path):
    tiny("gpt2").save(tmp_path)
    with pytest.raises(FileExistsError, match="a saved model"):
        train(tmp_path)


def test_a_run_is_accepted_after_its_task_gains_an_option(tmp_path):
    def train(task, **options):
        return fl.train(tiny("implicit", task), task, steps=2, out=tmp_path, **options)

    def with_option(self, *, added=False):
        pass

    first = train(type("Mine", (Shift,), {"__init__": lambda self: None})())
    second = train(type("Mine", (Shift,), {"__init__": with_option})(), accept_old=True)
    assert first.model.fingerprint() == second.model.fingerprint()
