"""Running jobs on a Slurm cluster, as arrays that outlive the process that submits them.

Each array has a folder of logs, whose name it has in Slurm too, since job numbers are reused. A job
is known here by its *place*, which is that folder joined with its number.
"""

import math
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from factorlens.core import storage
from factorlens.core.checks import check_count, check_positive
from factorlens.experiments.jobs import KEEP_MEMORY, THREAD_VARIABLES, Ended, Job

Slurm = bool | Mapping[str, Any] | None

# Each default gives way to any option that asks for the same thing, since sbatch refuses both.
_DEFAULTS = {
    "gpus_per_node": (1, ("gres", "gpus", "gpus_per_task")),
    "cpus_per_task": (4, ("cpus_per_gpu",)),
    "mem_gb": (16, ("mem", "mem_per_cpu", "mem_per_gpu")),
    "timeout_min": (12 * 60, ()),
    "requeue": (True, ("no_requeue",)),
}
_REFUSED = {
    "time": "Give timeout_min, in minutes.",
    "array": "The grid makes the array, and workers limits it.",
    "array_parallelism": "Pass workers to the sweep.",
    "additional_parameters": "Put sbatch's options directly in slurm.",
    "clusters": "Set SLURM_CLUSTERS, so that squeue asks the same cluster.",
    "signal": "Jobs need theirs to be requeued in time.",
    **dict.fromkeys(("output", "error"), "The logs go in the folder slurm, inside out."),
}
_SHORTEST_MINUTES = 4  # a job is told to requeue itself up to 150 seconds before its limit
_LONGEST_ARRAY = 1000  # Slurm's default limit
_MOST_TIMEOUTS = 10
_POLL_SECONDS = (1.0, 30.0)
_LAG_SECONDS = 70.0  # NFS can hide a new file for a minute
_OUTAGE_SECONDS = 600.0
_WILL_NOT_START = re.compile(r"Partition(Time|Node|Config)|PerJob|Invalid|Never|NotAllowed|[Hh]eld")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}  # a job that is requeued is PENDING instead
_LINE = re.compile(r"(\d+(?:_\d+)?)\|(\w+)\|([^|]*)\|(.*)")
_JOB_LIST = "jobs.txt"  # the folder name of each of an array's jobs, in order


def slurm_parameters(
    slurm: Slurm, out: storage.PathLike | None, workers: int | None
) -> dict[str, Any]:
    """Those of submitit's executor, once it is clear that the jobs can be submitted."""
    if not isinstance(slurm, bool | Mapping):
        raise TypeError(f"slurm must be True or a dict like {{'partition': 'gpu'}}, got {slurm!r}.")
    given = {} if isinstance(slurm, bool) else slurm
    options = {str(name).replace("-", "_"): value for name, value in given.items()}
    if refused := options.keys() & _REFUSED:
        raise ValueError(f"slurm does not take {min(refused)!r}. {_REFUSED[min(refused)]}")
    for name, (default, rivals) in _DEFAULTS.items():
        if not options.keys() & rivals:
            options.setdefault(name, default)
    minutes = check_count("timeout_min", options.pop("timeout_min"), at_least=_SHORTEST_MINUTES)
    if (gigabytes := options.pop("mem_gb", None)) is not None:
        options["mem"] = f"{math.ceil(1024 * check_positive('mem_gb', gigabytes))}M"
    if str(options.get("gpus_per_node")) == "0":  # a cluster with no GPUs refuses even that
        del options["gpus_per_node"]
    if out is None:
        raise ValueError("slurm needs out=, a folder that the cluster's nodes share with this one.")
    if "%" in str(folder := Path(out).expanduser().absolute()):
        raise ValueError(
            f"Slurm would take the % in {folder} for a pattern. Choose another folder."
        )
    if workers == 0:
        raise ValueError("workers=0 runs the jobs in this process. Leave out either it or slurm.")
    try:
        import submitit  # noqa: F401
    except ImportError as error:
        raise ImportError("slurm needs submitit: pip install 'factorlens-icl[slurm]'.") from error
    if missing := [each for each in ("sbatch", "squeue", "srun") if not shutil.which(each)]:
        fix = "Run this on a cluster's login node, or leave slurm out."
        raise FileNotFoundError(f"There is no {missing[0]} on PATH. {fix}")
    setup = options.pop("setup", None) or []
    # srun does not inherit the job's CPUs, and the login node's threads are not the job's.
    threads = (*THREAD_VARIABLES, "SRUN_CPUS_PER_TASK")
    variables = {**dict.fromkeys(threads, "${SLURM_CPUS_PER_TASK:-1}"), **KEEP_MEMORY}
    exports = [f"export {name}={value}" for name, value in variables.items()]
    return {
        "time": minutes,
        "job_name": options.pop("job_name", None) or "factorlens",
        "dependency": options.pop("dependency", None),
        "wckey": options.pop("wckey", None),
        "setup": [*exports, *([setup] if isinstance(setup, str) else setup)],
        "stderr_to_stdout": True,
        "additional_parameters": {
            n: v for n, v in options.items() if v is not None and v is not False
        },
    }


def run_on_slurm(jobs: Sequence[Job], workers: int | None, parameters: Mapping[str, Any]) -> Ended:
    """Those that are in the queue already are only waited for."""
    (logs := jobs[0].folder.parent / "slurm").mkdir(exist_ok=True)
    submitted: dict[Path, Job] = {}
    try:
        with storage.lock(logs / "submit.lock"):
            submitted |= _still_queued(jobs, logs)
            queued = {job.folder for job in submitted.values()}
            new = [job for job in jobs if job.folder not in queued]
            for start in range(0, len(new), _LONGEST_ARRAY):
                array = new[start : start + _LONGEST_ARRAY]
                # Slurm limits each array by itself, so with a limit they take turns.
                after = [f"afterany:{each}" for each in _array_ids(submitted) if workers]
                dependency = ",".join(filter(None, [parameters["dependency"], *after])) or None
                own = {"array_parallelism": workers or len(array), "dependency": dependency}
                submitted |= _submit(array, logs, {**parameters, **own})
        yield from _wait_for(submitted)
    except (KeyboardInterrupt, OSError) as error:
        if submitted:
            error.add_note(
                f"Slurm keeps the {len(submitted)} unfinished jobs, and the same call waits for "
                f"them again. To stop them: scancel {' '.join(_array_ids(submitted))}"
            )
        raise


def _array_ids(places: Iterable[Path]) -> list[str]:
    return sorted({place.name.partition("_")[0] for place in places})


def _read_queue(arrays: Collection[Path]) -> dict[Path, tuple[str, str]]:
    """The state and reason of each job that Slurm still knows. Many clusters lack sacct."""
    if not (by_name := {array.name: array for array in arrays}):
        return {}
    command = ["squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%j|%r"]
    command.append(f"--name={','.join(by_name)}")
    # A user's own filters would make running jobs look gone.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        listing = subprocess.check_output(command, stderr=subprocess.PIPE, env=env, timeout=120)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        cause = os.fsdecode(error.stderr or "no answer").strip()
        raise OSError(
            f"squeue failed ({cause}). Run the sweep again when Slurm answers."
        ) from error
    lines = (_LINE.fullmatch(line.strip()) for line in os.fsdecode(listing).splitlines())
    return {by_name[m[3]] / m[1]: (m[2], m[4]) for m in lines if m and m[3] in by_name}


def _still_queued(jobs: Sequence[Job], logs: Path) -> dict[Path, Job]:
    by_name = {job.folder.name: job for job in jobs}
    lists = {file.parent: file.read_text("utf-8").split() for file in logs.glob(f"*/{_JOB_LIST}")}

    def read() -> dict[Path, tuple[Job, str]]:
        queue = _read_queue([array for array, names in lists.items() if by_name.keys() & names])
        names = {p: lists[p.parent][int(p.name.partition("_")[2] or 0)] for p in queue}
        return {p: (by_name[name], queue[p][0]) for p, name in names.items() if name in by_name}

    # A job that is being stopped may have been cancelled, or may be on its way back to the queue.
    stopping, deadline = set(found := read()), time.monotonic() + _LAG_SECONDS
    while stopping := {p for p in stopping if p in found and found[p][1] == "COMPLETING"}:
        if time.monotonic() > deadline:
            break
        time.sleep(2 * _POLL_SECONDS[0])
        found = read()
    return {place: job for place, (job, state) in found.items() if state not in _ENDED}


def _submit(jobs: Sequence[Job], logs: Path, parameters: dict[str, Any]) -> dict[Path, Job]:
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError

    import_path = [str(Path(folder).absolute()) for folder in sys.path]
    tasks = [_OnNode(job.pickled(), import_path) for job in jobs]
    array = logs / re.sub(r"[^\w.]+", "-", f"{parameters['job_name']}-{secrets.token_hex(4)}")
    executor = SlurmExecutor(array, max_num_timeout=_MOST_TIMEOUTS)
    executor.update_parameters(**parameters | {"job_name": array.name})
    # Before sbatch, so that the array is found again wherever this process dies.
    storage.write_file(array / _JOB_LIST, "\n".join(job.folder.name for job in jobs).encode())
    # A sweep may itself run in a job, whose memory and CPUs the new ones must not inherit.
    # submitit's `clean_env` would also hide which cluster is meant, and the user's SBATCH_ACCOUNT.
    own = [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_JOB_NAME"))]
    hidden = {name: os.environ.pop(name) for name in own if name not in _CLUSTER_VARIABLES}
    try:
        accepted = executor.submit_array(tasks)
    except FailedJobError as error:
        shutil.rmtree(array)
        raise OSError(
            f"sbatch refused the jobs: {' '.join(str(error).split())} Change what they ask for in "
            "slurm, such as partition, account, timeout_min or, with no GPUs, gpus_per_node=0."
        ) from None
    finally:
        os.environ.update(hidden)
    return {array / each.job_id: job for job, each in zip(jobs, accepted, strict=True)}


def _wait_for(submitted: dict[Path, Job]) -> Ended:
    """It takes each job out of `submitted` as it ends."""
    started = answered = time.monotonic()
    (shortest, longest), reasons, ended_at = _POLL_SECONDS, set[str](), dict[Path, float]()
    while submitted:
        time.sleep(min(max(shortest, (time.monotonic() - started) / 20), longest))
        try:
            queue = _read_queue({place.parent for place in submitted})
        except OSError:
            if time.monotonic() - answered > _OUTAGE_SECONDS:
                raise
            continue
        answered = time.monotonic()
        for place, job in list(submitted.items()):
            state, reason = queue.get(place, (None, ""))
            if state is None or state in _ENDED:
                waited = answered - ended_at.setdefault(place, answered)
                if job.record() is not None:
                    yield submitted.pop(place), None
                elif error := _error(place, job, state, waited):
                    yield submitted.pop(place), error
            elif _WILL_NOT_START.search(reason) and reason not in reasons:
                reasons.add(reason)
                warnings.warn(
                    f"Slurm will not start job {place.name} as it is: {reason}. Cancel the jobs "
                    f"(scancel {' '.join(_array_ids(submitted))}), and change what they ask for in "
                    "slurm, such as timeout_min or partition.",
                    stacklevel=5,
                )


def _error(place: Path, job: Job, state: str | None, waited: float) -> str | None:
    """Why a job that has ended left no record, or None while its files may still appear."""
    from submitit import SlurmJob

    outcome: SlurmJob[str | None] = SlurmJob(place.parent, place.name)
    has_result = outcome.paths.result_pickle.is_file()
    if has_result and outcome.exception() is None and (reported := outcome.result()):
        return reported
    if state in (None, "COMPLETED") and waited < _LAG_SECONDS:
        return None
    how = f"ended as {state}" if state else "left the queue"
    advice = "Raise mem_gb. " * (state == "OUT_OF_MEMORY") + f"Its log is {outcome.paths.stdout}."
    if not outcome.paths.stdout.is_file():
        advice = "It has no log: it never started, or the node cannot write to out."
    again = "Run the sweep again to resume it."
    return job.fail(f"Slurm job {place.name} {how} with no result. {advice} {again}")


@dataclass(frozen=True)
class _OnNode:
    """The job stays pickled until `import_path` is set, as it may need a script's neighbours."""

    pickled_job: bytes
    import_path: list[str]

    def __call__(self) -> str | None:
        sys.path[:0] = [folder for folder in self.import_path if folder not in sys.path]
        try:
            job: Job = cloudpickle.loads(self.pickled_job)
        except Exception as error:
            return f"The node cannot load the job ({error!r}). Put its code where it can."
        # After requeueing a job, submitit raises SystemExit in it. That is no failure.
        return job.run(exit_is_failure=False)

    def checkpoint(self) -> Any:
        """What submitit requeues. The same again, since `train` keeps its own checkpoints."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)
