"""Sweeps on a real Slurm. Run them with: tests/slurm/with-cluster pytest tests/slurm"""

import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pandas as pd
import pytest

import factorlens as fl
from factorlens import cli

pytestmark = pytest.mark.slow

# A script with a module beside it, in another folder than the one it is run from.
NEIGHBOUR = """
import os, time, factorlens as fl

def train(seed, callbacks=(), out=None):
    task = fl.make_task("linear_regression", dim=2, n_context=6)
    model = fl.make_model("implicit", task, seed=seed, n_layers=1, d_model=16, n_heads=2)
    options = {"checkpoint_every": 10, "callbacks": callbacks, "out": out, "progress": False}
    return fl.train(model, task, steps=40, seed=seed, device="cpu", **options).model.fingerprint()

def job(seed, out):
    with (out / "starts").open("a") as file:
        print(os.environ["SLURM_JOB_ID"], file=file)
    steps = []

    def wait_to_be_stopped(progress):
        steps.append(progress.step)
        if progress.step == 25 and steps[0] == 0:
            (out / "pid").write_text(str(os.getpid()))
            (out / "waiting").touch()
            time.sleep(600)

    weights = train(seed, [wait_to_be_stopped], out)
    return {"weights": weights, "first_step": steps[0], "gpu": os.environ["CUDA_VISIBLE_DEVICES"]}
"""
SCRIPT = """
import sys, factorlens as fl, neighbour
slurm = {"cpus_per_task": 1}
result = fl.sweep(neighbour.job, {"seed": range(4)}, out="out", workers=1, slurm=slurm)
result.table.to_csv("table.csv")
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(autouse=True)
def _only_the_test_cluster(monkeypatch):
    if not (file := os.environ.get("FACTORLENS_TEST_SLURM_CONF")):
        pytest.skip("FACTORLENS_TEST_SLURM_CONF does not name a test cluster")
    assert "ClusterName=factorlens-test\n" in Path(file).read_text()
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", file)


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not (found := condition()):
        assert time.monotonic() < deadline, slurm("squeue", "--states=all")
        time.sleep(0.5)
    return found


def test_jobs_that_are_preempted_killed_or_out_of_time_end_with_an_unbroken_runs_weights(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").write_text(NEIGHBOUR)
    (tmp_path / "code" / "script.py").write_text(SCRIPT)

    def start_sweep():
        return subprocess.Popen(
            [sys.executable, "code/script.py"],
            cwd=tmp_path,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def table_of(driver):
        errors = driver.communicate(timeout=900)[1]
        assert driver.returncode == 0, errors
        return pd.read_csv(tmp_path / "table.csv")

    def starts(seed):
        return next(tmp_path.glob(f"out/seed{seed}-*/starts")).read_text().split()

    def waiting_job(seed):
        wait_until(lambda: list(tmp_path.glob(f"out/seed{seed}-*/waiting")))
        running = slurm("squeue", "--noheader", "--states=RUNNING", "--format=%i").split()
        assert len(running) == 1  # the node has room for two
        return running[0]

    driver = start_sweep()
    preempted = waiting_job(0)
    os.killpg(driver.pid, signal.SIGINT)
    assert f"scancel {preempted.partition('_')[0]}" in driver.communicate(timeout=120)[1]

    driver = start_sweep()
    slurm("srun", "--partition=urgent", "--cpus-per-task=2", "--mem=1G", "true")
    slurm("scancel", waiting_job(1))
    waiting_job(2)
    os.kill(int(next(tmp_path.glob("out/seed2-*/pid")).read_text()), signal.SIGKILL)
    slurm("scancel", "--signal=USR2", waiting_job(3))  # as Slurm does before the time limit
    table = table_of(driver)
    assert table["error"].notna().tolist() == [False, True, True, False]
    assert "CANCELLED" in table["error"][1]
    assert "FAILED" in table["error"][2]
    assert len(list(tmp_path.glob("out/slurm/*/jobs.txt"))) == 1
    assert "Restarts=1" in slurm("scontrol", "show", "job", preempted)

    table = table_of(start_sweep())
    assert table["error"].isna().all()
    assert [len(starts(seed)) for seed in range(4)] == [2] * 4
    assert [len(set(starts(seed))) for seed in range(4)] == [1, 2, 2, 1]  # requeued, or new
    assert table["first_step"].tolist() == [21] * 4
    assert table["gpu"].isin([0, 1]).all()
    unbroken = "import neighbour; print(*map(neighbour.train, range(4)))"
    alone = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    weights = subprocess.check_output(
        [sys.executable, "-c", unbroken], cwd=tmp_path / "code", env=alone, text=True
    )
    assert table["weights"].tolist() == weights.split()
    assert not list(tmp_path.glob("out/*/error.txt"))


def test_a_refusal_and_a_job_that_cannot_start_are_explained(tmp_path):
    def sweep(**options):
        options["cpus_per_task"] = 1
        fl.sweep(lambda seed: seed, {"seed": 0}, out=tmp_path, slurm=options, progress=False)

    with pytest.raises(OSError, match=r"sbatch refused.*invalid partition"):
        sweep(partition="absent")
    with pytest.raises(OSError, match=r"sbatch refused.*--partiton"):
        sweep(partiton="main")
    with (
        pytest.raises(UserWarning, match="PartitionTimeLimit"),
        warnings.catch_warnings(action="error"),
    ):
        sweep(partition="short")
    slurm("scancel", "--partition=short")


def test_the_command_runs_a_study(tmp_path):
    command = ["reproduce", "mittal-3c", "--task", "sinusoid", "--steps", "2", "--seeds", "1"]
    options = ["--slurm", "cpus_per_task=1", "gpus_per_node=0", "mem_gb=4", "timeout_min=30"]
    assert cli.main([*command, "--workers", "1", "--out", str(tmp_path), *options]) == 0
    assert pd.read_csv(next(tmp_path.rglob("table.csv")))["score"].notna().all()
    assert len(list(tmp_path.glob("jobs/slurm/*/jobs.txt"))) == 2
