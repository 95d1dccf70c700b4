"""Ctrl-C, rival processes, and folders that cannot be written."""

import errno
import math
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
import torch

import factorlens as fl
from factorlens.core import storage
from factorlens.training.loop import Muon
from helpers import Shift, tiny


def train(out, model=None, **options):
    model = model or tiny("gpt2", Shift(), n_layers=1)
    defaults = {"steps": 8, "batch_size": 2, "optimizer": "muon", "keep": [5], "device": "cpu"}
    defaults["callbacks"] = [lambda progress: {"half": half(progress.step)}]
    return fl.train(model, model.task, out=out, progress=False, **{**defaults, **options})


def half(step):
    return math.ldexp(step, -1)  # a place to press that is no part of the run's own code


@pytest.fixture(scope="module")
def unbroken():
    return train(None, keep=1)


@pytest.fixture(autouse=True)
def _pythons_own_handler():
    """A shell ignores the signal in the jobs that it starts in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press(patch, owner, name, call, times=1):
    """A real signal, just before that call of a function."""
    function, calls = getattr(owner, name), []

    def pressing(*arguments, **options):
        calls.append(None)
        for _ in range(times * (len(calls) == call)):
            signal.raise_signal(signal.SIGINT)
        return function(*arguments, **options)

    patch.setattr(owner, name, pressing)


MOMENTS = {  # where, at which call, how often, and the steps that are then saved and made
    "first checkpoint": (storage, "write_file", 1, 1, 0, 0),
    "forward pass": (fl.Continuous, "loss", 4, 1, 3, 3),
    "before the optimisers": (Muon, "step", 4, 1, 4, 4),
    "between the optimisers": (torch.optim.AdamW, "step", 4, 1, 4, 4),
    "twice between the optimisers": (torch.optim.AdamW, "step", 4, 2, 4, 4),
    "callback": (math, "ldexp", 5, 1, 4, 4),
    "twice in a callback": (math, "ldexp", 5, 2, 0, 4),
    "snapshot": (storage, "write_file", 8, 1, 5, 5),
    "last step": (math, "ldexp", 9, 1, 8, 8),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_leaves_whole_steps_and_the_run_resumes_exactly(moment, unbroken, tmp_path):
    *where, saved, made = MOMENTS[moment]
    model = tiny("gpt2", Shift(), n_layers=1)
    with pytest.MonkeyPatch.context() as patch:
        press(patch, *where)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, model)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert model.fingerprint() == unbroken.snapshots[made].fingerprint()
    assert fl.Run.load(tmp_path, task=Shift()).steps_done == saved
    resumed = train(tmp_path, model)
    assert resumed.model.fingerprint() == unbroken.model.fingerprint()
    assert resumed.snapshots[5].fingerprint() == unbroken.snapshots[5].fingerprint()
    pd.testing.assert_frame_equal(resumed.history, unbroken.history)


def test_a_programs_own_handler_is_left_alone(monkeypatch):
    caught = []
    signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    press(monkeypatch, fl.Continuous, "loss", 2)
    assert train(None).steps_done == 8
    assert caught == [signal.SIGINT]


def test_training_works_outside_the_main_thread(tmp_path):
    thread = threading.Thread(target=train, args=[tmp_path])
    thread.start()
    thread.join()
    assert fl.Run.load(tmp_path, task=Shift()).steps_done == 8


def test_a_folder_in_use_is_refused_even_with_overwrite(unbroken, tmp_path):
    def rival(progress):
        with pytest.raises(BlockingIOError, match="Another call of train"):
            train(tmp_path, overwrite=True, seed=1)

    assert train(tmp_path, callbacks=[rival]).model.fingerprint() == unbroken.model.fingerprint()


def test_a_finished_run_can_be_read_by_several_at_once(tmp_path):
    finished = train(tmp_path).model.fingerprint()
    with storage.lock(tmp_path / "run.lock"):
        assert train(tmp_path).model.fingerprint() == finished
        with pytest.raises(BlockingIOError, match="Another call of train"):
            train(tmp_path, overwrite=True)


def test_another_process_holds_the_folder_until_it_is_killed(tmp_path):
    code = "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "run.lock"], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(BlockingIOError, match=str(tmp_path)):
            train(tmp_path)
        holder.kill()
    assert train(tmp_path).steps_done == 8


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def make_read_only(patch):
    """Permissions would not stop the root user of a container."""

    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    patch.setattr(Path, "touch", refuse)


def fill(patch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    patch.setattr(shutil, "disk_usage", lambda path: usage)


def exceed_the_quota(patch):
    def refuse(descriptor):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    patch.setattr("os.fsync", refuse)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(make_read_only, "Read-only"), (fill, "needs about"), (exceed_the_quota, "quota exceeded")],
)
def test_an_unwritable_folder_is_refused_before_any_step_and_left_whole(spoil, message, tmp_path):
    train(tmp_path / "finished")
    with pytest.MonkeyPatch.context() as patch:
        press(patch, fl.Continuous, "loss", 7)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "unfinished")
    before = contents(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        spoil(patch)
        patch.setattr(fl.Continuous, "loss", lambda *given: pytest.fail("a step was begun"))
        for name, overwrite in (("new", False), ("unfinished", False), ("finished", True)):
            with pytest.raises(OSError, match=message):
                train(tmp_path / name, overwrite=overwrite)
        assert train(tmp_path / "finished").steps_done == 8
    assert before.items() <= contents(tmp_path).items()


def test_a_file_in_the_folders_place_is_named(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(OSError, match=r"Cannot write to .*notes"):
        train(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"
