"""Interrupts, full and read-only folders, and files that belong to something else."""

import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

import factorlens as fl
from factorlens import cli
from factorlens.experiments import demo
from factorlens.experiments.studies import reproduce as studies
from helpers import Shift, regression, tiny


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@contextmanager
def failing_writes(code, *, after=0):
    """Every file that we write is synced, which is where a file system may first object."""
    calls = iter(range(after))

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(code, os.strerror(code))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        yield


def train(seed, out=None):
    model = tiny("implicit", seed=seed)
    fl.train(model, regression(), steps=8, seed=seed, out=out, checkpoint_every=4, progress=False)
    return {"weights": model.fingerprint()}


INTERRUPTED = """
import os, sys, time, factorlens as fl
def job(seed, out):
    steps = []
    def wait(progress):
        steps.append(progress.step)
        if seed == 1 and progress.step == 6 and steps[0] == 0:
            (out / "pid").write_text(str(os.getpid()))
            (out / "waiting").touch()
            time.sleep(600)
    task = fl.make_task("linear_regression", dim=2, n_context=6)
    model = fl.make_model("implicit", task, seed=seed, n_layers=2, d_model=16, n_heads=2)
    fl.train(model, task, steps=8, seed=seed, out=out, checkpoint_every=4, callbacks=[wait])
    return {"weights": model.fingerprint(), "first_step": steps[0]}
"""


@pytest.mark.slow
def test_ctrl_c_ends_the_workers_and_the_sweep_resumes_to_an_unbroken_runs_weights(tmp_path):
    call = "fl.sweep(job, {'seed': range(3)}, out=sys.argv[1], workers=1)"
    driver = subprocess.Popen(
        [sys.executable, "-c", INTERRUPTED + call, tmp_path],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not list(tmp_path.glob("*/waiting")):
        assert driver.poll() is None
        time.sleep(0.1)
    os.killpg(driver.pid, signal.SIGINT)
    assert b"KeyboardInterrupt" in driver.communicate(timeout=120)[1]
    with pytest.raises(ProcessLookupError):
        os.kill(int(next(tmp_path.glob("*/pid")).read_text()), 0)
    assert len(list(tmp_path.iterdir())) == 2
    assert not list(tmp_path.glob("*/error.txt"))

    exec(INTERRUPTED, script := {"__name__": "__main__"})
    table = fl.sweep(script["job"], {"seed": range(3)}, out=tmp_path, workers=0).table
    assert table["first_step"].tolist() == [0, 5, 0]
    assert table["weights"].tolist() == [train(seed)["weights"] for seed in range(3)]


@pytest.mark.parametrize(("code", "fix"), [(errno.ENOSPC, "Free some"), (errno.EROFS, "Choose")])
def test_a_sweep_in_an_unwritable_folder_is_read_but_starts_nothing(tmp_path, code, fix):
    def job(seed, out):
        (out / "started").touch()

    fl.sweep(job, {"seed": 0}, out=tmp_path, workers=0)
    before = contents(tmp_path)
    with failing_writes(code):
        assert fl.sweep(job, {"seed": 0}, out=tmp_path, workers=0).failures.empty
        with pytest.raises(OSError, match=f"Cannot write .*{os.strerror(code)}.*{fix}"):
            fl.sweep(job, {"seed": [0, 1]}, out=tmp_path, workers=0)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("writes", [3, 6, 7, 10])
def test_a_sweep_that_fills_its_folder_resumes(tmp_path, writes):
    with failing_writes(errno.ENOSPC, after=writes), pytest.warns(UserWarning, match="No space"):
        fl.sweep(train, {"seed": 0}, out=tmp_path, workers=0)
    assert not list(tmp_path.rglob("*.partial"))
    table = fl.sweep(train, {"seed": 0}, out=tmp_path, workers=0).table
    assert table["weights"][0] == train(0)["weights"]


def test_a_killed_jobs_lock_does_not_block_a_file_system_without_locks(tmp_path, monkeypatch):
    def flock(file, operation):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def job(seed, out):
        if not (out / "tried").exists():
            (out / "tried").touch()
            raise KeyboardInterrupt
        return seed

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with pytest.raises(KeyboardInterrupt):
        fl.sweep(job, {"seed": 3}, out=tmp_path, workers=0)
    (next(tmp_path.iterdir()) / "job.lock").write_text("1234\nanother-node\n")
    assert fl.sweep(job, {"seed": 3}, out=tmp_path, workers=0).table["score"][0] == 3


def test_a_full_folder_leaves_each_of_a_studys_files_whole(tmp_path, monkeypatch, capsys):
    def measure_job(*, options, out, real=studies.measure_job, **others):
        return real(options={**options, "n_episodes": 32}, out=out, **others)

    monkeypatch.setattr(studies, "measure_job", measure_job)
    command = ["reproduce", "mittal-2a", "--task", "linear_regression", "--steps", "2"]
    command += ["--seeds", "1", "--workers", "0", "--out", str(tmp_path)]
    assert cli.main(command) == 0
    before = contents(tmp_path)
    for writes, name in [(0, "table.csv"), (3, ".png"), (5, "report.html")]:
        with failing_writes(errno.ENOSPC, after=writes):
            assert cli.main(command) == 1
        assert f"{name}: No space left on device" in capsys.readouterr().err.splitlines()[-1]
        assert contents(tmp_path) == before


def test_a_report_replaces_only_its_own(tmp_path):
    def audit(seed=0, **options):
        model = tiny("explicit_mlp", Shift(), seed=seed)
        quick = {"n_episodes": 64, "steps": 2, "maps": False, "progress": False}
        return fl.audit(model, model.task, "a", sites="hook_bottleneck", **quick | options)

    file, other_model = tmp_path / "report.html", audit(seed=1)
    audit().save(file)
    audit().save(file)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"another model.*overwrite=True"):
        other_model.save(file)
    with pytest.raises(FileExistsError, match="another call"):
        audit(steps=3).save(file)
    with failing_writes(errno.ENOSPC), pytest.raises(OSError, match=r"Cannot write .*report\.html"):
        other_model.save(file, overwrite=True)
    assert contents(tmp_path) == before
    other_model.save(file, overwrite=True)
    assert contents(tmp_path) != before


@pytest.mark.parametrize("name", ["report.html", "comparison.html"])
def test_the_demo_refuses_at_once_to_replace_a_page_of_something_else(tmp_path, name, capsys):
    (tmp_path / name).write_text('<meta name="generator" content="factorlens">')
    before = contents(tmp_path)
    assert cli.main(["demo", "--out", str(tmp_path)]) == 1
    assert "is not from this demo" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("error", "options", "status", "line"),
    [
        (MemoryError("It would need 9 GB."), [], 1, "factorlens: It would need 9 GB."),
        (MemoryError(), [], 1, "factorlens: There is not enough memory."),
        (KeyboardInterrupt(), [], 130, "Interrupted. Run the same command to resume."),
        (
            KeyboardInterrupt(),
            ["--overwrite"],
            130,
            "Interrupted. Run the same command to start again.",
        ),
    ],
)
def test_the_command_ends_with_one_line(monkeypatch, capsys, error, options, status, line):
    def run_demo(out, **options):
        raise error

    monkeypatch.setattr(demo, "run_demo", run_demo)
    assert cli.main(["demo", *options]) == status
    assert capsys.readouterr().err.strip() == line
