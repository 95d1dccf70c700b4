"""Sweeps on a pretended Slurm, through the real submitit. tests/slurm/ has a real one."""

import os
import re
import signal
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from submitit.core.submission import process_job

import factorlens as fl
from factorlens import cli
from factorlens.experiments import slurm
from factorlens.experiments.studies import reproduce as studies
from helpers import regression

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the pretended programs are shell")

PROGRAMS = {
    "sbatch": """
[ -e refusal ] && { /bin/cat refusal >&2; exit 1; }
set -- "$1" script-*; [ -e "$2" ] && number=$# || number=1
/bin/cp "$1" script-$number; export -p > environment; echo "Submitted batch job $number"
""",
    "squeue": '[ -e outage ] && { echo "no controller" >&2; exit 1; }; /bin/cat queue',
    "scontrol": 'echo "$@" >> scontrol-calls',
    "srun": "exit 1",
}


class Cluster:
    """Whenever the sweep sleeps, its clock moves on and `tick` plays the scheduler."""

    def __init__(self, folder):
        self.folder, self.now, self.tick = folder, 0.0, self.run_all
        self.states, self.submissions, self.reason = {}, {}, "None"

    def scripts(self):
        return [file.read_text() for file in sorted(self.folder.glob("script-*"))]

    def flags(self):
        return [dict(re.findall(r"#SBATCH --([\w-]+)=?(.*)", each)) for each in self.scripts()]

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 3600, "the sweep would wait for ever"
        for number, flags in enumerate(self.flags(), 1):
            size = int(re.split("[-%]", flags["array"])[1]) + 1 if "array" in flags else 0
            for job in [f"{number}_{index}" for index in range(size)] or [str(number)]:
                self.states.setdefault(job, "PENDING")
                self.submissions[job] = Path(flags["output"]).parent
        try:
            self.tick()
        finally:
            self.publish()

    def publish(self):
        lines = [
            f"{job}|{state}|{self.submissions[job].name}|{self.reason}\n"
            for job, state in self.states.items()
            if state is not None
        ]
        (self.folder / "queue").write_text("".join(lines))

    def run_all(self):
        for job in [job for job, state in self.states.items() if state == "PENDING"]:
            self.run(job)

    def run(self, job):
        signals = (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2)
        handlers = {each: signal.getsignal(each) for each in signals}
        with pytest.MonkeyPatch.context() as node:
            node.setenv("SUBMITIT_EXECUTOR", "slurm")
            node.setenv("SUBMITIT_FOLDER", "")
            node.setenv("SLURM_JOB_ID", job)
            node.setattr(sys, "path", sys.path[:])
            try:
                process_job(self.submissions[job])
                self.states[job] = "COMPLETED"
            except SystemExit:
                requeued = (self.folder / "scontrol-calls").read_text().split()
                self.states[job] = "PENDING" if job in requeued else "FAILED"
            finally:
                for each, handler in handlers.items():
                    signal.signal(each, handler)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    folder = tmp_path / "cluster"
    folder.mkdir()
    for name, text in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\ncd '{folder}'\n{text}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))  # and nothing else, so never a real sbatch
    pretended = Cluster(folder)
    clock = SimpleNamespace(sleep=pretended.sleep, monotonic=lambda: pretended.now)
    monkeypatch.setattr(slurm, "time", clock)
    pretended.publish()
    return pretended


@pytest.fixture
def sweep(cluster, tmp_path):
    # The lambda is pickled by value, as a notebook's function is.
    return partial(fl.sweep, lambda seed: seed**2, out=tmp_path / "out", slurm=True, progress=False)


def interrupt():
    raise KeyboardInterrupt


def test_one_argument_gives_the_local_table_from_an_array_with_one_gpu_a_job(sweep, cluster):
    result = sweep({"seed": range(3)}, workers=2)
    assert result.table.equals(sweep({"seed": range(3)}, slurm=False, workers=0, out=None).table)
    assert sweep({"seed": range(3)}).table.equals(result.table)
    (flags,) = cluster.flags()
    wanted = {"array": "0-2%2", "gpus-per-node": "1", "time": "720", "mem": "16384M", "requeue": ""}
    assert flags.items() >= wanted.items()


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ({}, {"gpus-per-node": "1"}, {"wckey", "dependency"}),
        ({"gpus_per_node": 0, "mem_gb": 0.5}, {"mem": "512M"}, {"gpus-per-node"}),
        (
            {"gres": "gpu:a100:1", "mem_per_cpu": "2G"},
            {"gres": "gpu:a100:1"},
            {"gpus-per-node", "mem"},
        ),
        ({"timeout_min": 30, "reservation": "lab"}, {"time": "30", "reservation": "lab"}, set()),
        ({"exclusive": True, "requeue": False}, {"exclusive": ""}, {"requeue"}),
    ],
)
def test_options_reach_sbatch_and_displace_rival_defaults(sweep, cluster, options, present, absent):
    sweep({"seed": 0}, slurm=options)
    (flags,) = cluster.flags()
    assert flags.items() >= present.items()
    assert not flags.keys() & absent


def test_a_sweep_inside_a_job_passes_on_its_cluster_but_not_its_allocation(
    sweep, cluster, monkeypatch
):
    for name in ("SLURM_MEM_PER_CPU", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "1")
    sweep({"seed": 0}, slurm={"setup": "module load cuda", "job_name": "my, sweep"})
    passed = set(
        re.findall(r"\b(?:SLURM|SBATCH)_\w+", (cluster.folder / "environment").read_text())
    )
    assert passed >= {"SLURM_CONF", "SBATCH_ACCOUNT"}
    assert "SLURM_MEM_PER_CPU" in os.environ.keys() - passed
    assert "\nmodule load cuda\n" in cluster.scripts()[0]
    assert cluster.flags()[0]["job-name"].startswith("my-sweep-")


def test_a_large_grid_is_split_into_arrays_that_keep_the_limit(sweep, cluster, monkeypatch):
    monkeypatch.setattr(slurm, "_LONGEST_ARRAY", 2)
    assert sweep({"seed": range(5)}, workers=1).table["score"].tolist() == [0, 1, 4, 9, 16]
    assert [flags.get("dependency") for flags in cluster.flags()] == [
        *(None, "afterany:1", "afterany:1,afterany:2")
    ]


def test_jobs_outlive_an_interrupt_and_are_not_submitted_twice(sweep, cluster):
    cluster.tick = interrupt
    with pytest.raises(KeyboardInterrupt, match=r"scancel 1$"):
        sweep({"seed": range(3)})
    cluster.states["1_1"] = "CANCELLED"
    cluster.publish()
    cluster.tick = cluster.run_all
    assert sweep({"seed": range(4)}).table["score"].tolist() == [0, 1, 4, 9]
    assert [flags["array"] for flags in cluster.flags()] == ["0-2%3", "0-1%2"]  # seeds 1 and 3


def test_a_job_that_was_just_cancelled_is_submitted_anew(sweep, cluster):
    cluster.tick = interrupt
    with pytest.raises(KeyboardInterrupt):
        sweep({"seed": 3})
    cluster.states["1"] = "COMPLETING"
    cluster.publish()
    cluster.states["1"], cluster.tick = "CANCELLED", cluster.run_all
    assert sweep({"seed": 3}).table["score"][0] == 9


def test_queued_jobs_of_older_code_are_refused(cluster, tmp_path):
    sweep = partial(fl.sweep, grid={"seed": 0}, out=tmp_path / "out", slurm=True, progress=False)
    cluster.tick = interrupt
    with pytest.raises(KeyboardInterrupt):
        sweep(lambda seed: 1)
    cluster.tick = cluster.run_all
    with pytest.raises(FileExistsError, match="has changed"):
        sweep(lambda seed: 2)
    assert sweep(lambda seed: 2, accept_old=True).table["score"][0] == 1


def test_a_study_keeps_the_folder_of_a_job_that_has_no_checkpoint_yet(cluster, tmp_path):
    options = {"tasks": "sinusoid", "seeds": 1, "out": tmp_path / "out", "progress": False}
    cluster.tick = interrupt
    command = ["reproduce", "mittal-3c", "--task", "sinusoid", "--seeds", "1"]
    slurm_options = ["--slurm", "partition=gpu", "timeout-min=60", "exclusive=true"]
    assert cli.main([*command, "--out", str(options["out"]), *slurm_options]) == 130
    name = next(tmp_path.glob("out/jobs/slurm/*/jobs.txt")).read_text().split()[0]
    (lock := tmp_path / "out" / "jobs" / name / "job.lock").parent.mkdir()
    lock.touch()
    with pytest.raises(KeyboardInterrupt):
        studies.reproduce("mittal-3c", slurm=True, **options)
    assert lock.exists()
    (flags,) = cluster.flags()
    assert (flags["partition"], flags["time"], flags["exclusive"]) == ("gpu", "60", "")


def test_diagnose_submits_its_variants(cluster, tmp_path):
    cluster.tick = interrupt
    with pytest.raises(KeyboardInterrupt):
        fl.diagnose(regression(), seeds=2, out=tmp_path / "out", slurm=True, progress=False)
    assert cluster.flags()[0]["array"] == "0-7%8"


def test_a_signalled_job_requeues_itself_and_is_no_failure(cluster, tmp_path):
    def job(seed, out):
        if not (out / "started").exists():
            (out / "started").touch()
            signal.raise_signal(signal.SIGUSR2)
        return {"left": " ".join(file.name for file in out.glob("*.txt"))}

    result = fl.sweep(job, {"seed": 0}, out=tmp_path / "out", slurm=True, progress=False)
    assert result.failures.empty
    assert result.table["left"][0] == ""
    assert (cluster.folder / "scontrol-calls").read_text() == "requeue 1\n"


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("CANCELLED", "ended as CANCELLED with no result. Its log is .*1_1"),
        ("OUT_OF_MEMORY", "Raise mem_gb"),
        (None, "left the queue"),
    ],
)
def test_a_killed_job_fails_and_runs_with_the_next_call(sweep, cluster, state, message):
    def kill():
        cluster.states["1_1"] = state
        (cluster.submissions["1_1"] / "1_1_0_log.out").touch()
        cluster.run_all()

    cluster.tick = kill
    with pytest.warns(UserWarning, match=f"1 of 2 jobs failed.*{message}"):
        assert sweep({"seed": [2, 3]}).failures["seed"].tolist() == [3]
    assert sweep({"seed": [2, 3]}).table["score"].tolist() == [4, 9]


def test_a_jobs_own_error_is_reported(cluster, tmp_path):
    with pytest.warns(UserWarning, match="ZeroDivisionError.*error.txt"):
        fl.sweep(lambda seed: 1 / seed, {"seed": [0, 1]}, out=tmp_path / "out", slurm=True)


def test_a_result_that_the_file_system_shows_late_is_no_failure(sweep, cluster):
    def tick():
        cluster.states["1"] = "COMPLETED"
        if cluster.now > 30:
            cluster.run("1")

    cluster.tick = tick
    assert sweep({"seed": 3}).table["score"][0] == 9


def test_a_short_outage_is_waited_out_and_a_long_one_is_an_error(sweep, cluster):
    def outage(until):
        (cluster.folder / "outage").touch()
        if cluster.now > until:
            (cluster.folder / "outage").unlink()
            cluster.run_all()

    cluster.tick = partial(outage, 100)
    assert sweep({"seed": 3}).failures.empty
    cluster.tick = partial(outage, 3600)
    with pytest.raises(OSError, match=r"squeue failed \(no controller\)"):
        sweep({"seed": 4})
    with pytest.raises(OSError, match="squeue failed"):
        sweep({"seed": 4})
    assert len(cluster.scripts()) == 2


def test_a_job_that_can_never_start_gives_one_warning(sweep, cluster):
    cluster.reason = "PartitionTimeLimit"
    cluster.tick = lambda: cluster.now > 5 and cluster.run_all()
    with pytest.warns(UserWarning, match="PartitionTimeLimit.*timeout_min") as warned:
        sweep({"seed": range(2)})
    assert [warning.filename for warning in warned] == [__file__]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"out": None}, ValueError, "needs out=.*share"),
        ({"out": "100%done"}, ValueError, "for a pattern"),
        ({"workers": 0}, ValueError, "workers=0"),
        ({"slurm": "gpu"}, TypeError, "True or a dict"),
        ({"slurm": {"time": "1:00:00"}}, ValueError, "Give timeout_min"),
        ({"slurm": {"timeout_min": 1}}, ValueError, "at least 4"),
        ({"slurm": {"mem_gb": "16G"}}, TypeError, "mem_gb must be a number"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_submitted(
    sweep, cluster, options, error, message
):
    with pytest.raises(error, match=message):
        sweep({"seed": 0}, **options)
    assert not cluster.scripts()


def test_what_is_missing_or_refused_is_named(sweep, cluster, monkeypatch):
    (cluster.folder / "refusal").write_text("sbatch: error: invalid partition specified")
    with pytest.raises(OSError, match=r"sbatch refused.*invalid partition"):
        sweep({"seed": 0})
    (cluster.folder / "sbatch").unlink()
    with pytest.raises(FileNotFoundError, match="no sbatch on PATH"):
        sweep({"seed": 0})
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(ImportError, match=r"factorlens-icl\[slurm\]"):
        sweep({"seed": 0})
