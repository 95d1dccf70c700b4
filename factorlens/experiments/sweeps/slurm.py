"""Running jobs on a Slurm cluster, as arrays that outlive the process that submits them."""

import os
import re
import secrets
import shutil
import sys
import time
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from factorlens.core import storage
from factorlens.experiments.sweeps.jobs import Job
from factorlens.experiments.sweeps.slurm_queue import (
    JOB_LIST,
    Entry,
    Place,
    listed_jobs,
    read_queue,
)
from factorlens.experiments.sweeps.slurm_task import SlurmTask

_LONGEST_ARRAY = 1000  # Slurm's default limit
_MOST_TIMEOUTS = 10
_POLL_SECONDS = (1.0, 30.0)
_LAG_SECONDS = 70.0  # NFS can hide a new file for a minute
_OUTAGE_SECONDS = 600.0
_WILL_NOT_START = re.compile(r"Partition(Time|Node|Config)|PerJob|Invalid|Never|NotAllowed|[Hh]eld")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass
class _Submitted:
    job: Job
    job_id: str
    ended_at: float | None = None


def check_cluster() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError as error:
        raise ImportError("slurm needs submitit: pip install 'factorlens-icl[slurm]'.") from error
    for program in ("sbatch", "squeue", "srun"):
        if shutil.which(program) is None:
            raise FileNotFoundError(
                f"There is no {program} on PATH. Run this on a cluster's login node, or leave "
                "slurm out."
            )


def run_on_slurm(
    jobs: Sequence[Job], out: Path, workers: int | None, parameters: Mapping[str, Any]
) -> Generator[tuple[Job, str | None], None, None]:
    """Each job as it ends, with its error. Those in the queue already are only waited for."""
    if not jobs:
        return
    logs = out / "slurm"
    logs.mkdir(exist_ok=True)
    submitted: dict[Place, _Submitted] = {}
    try:
        with storage.lock(logs / "submit.lock"):
            submitted |= _still_queued(jobs, logs)
            queued = {each.job.folder for each in submitted.values()}
            new = [job for job in jobs if job.folder not in queued]
            for start in range(0, len(new), _LONGEST_ARRAY):
                # Slurm limits each array by itself, so with a limit they take turns.
                after = _array_ids(submitted.values()) if workers else []
                array = new[start : start + _LONGEST_ARRAY]
                submitted |= _submit(array, logs, workers, after, parameters)
        yield from _wait_for(submitted)
    except (KeyboardInterrupt, OSError) as error:
        if submitted:
            error.add_note(
                f"Slurm keeps the {len(submitted)} unfinished jobs, and the same call waits for "
                f"them again. To stop them: scancel {' '.join(_array_ids(submitted.values()))}"
            )
        raise


def _array_ids(submitted: Iterable[_Submitted]) -> list[str]:
    return sorted({each.job_id.partition("_")[0] for each in submitted})


def _still_queued(jobs: Sequence[Job], logs: Path) -> dict[Place, _Submitted]:
    by_name = {job.folder.name: job for job in jobs}
    earlier = {place: by_name[name] for place, name in listed_jobs(logs).items() if name in by_name}
    queue = read_queue(earlier)
    # A job that is being stopped may have been cancelled, or may be on its way back to the queue.
    stopping, deadline = set(queue), time.monotonic() + _LAG_SECONDS
    while stopping := {p for p in stopping if p in queue and queue[p].state == "COMPLETING"}:
        if time.monotonic() > deadline:
            break
        time.sleep(2 * _POLL_SECONDS[0])
        queue = read_queue(earlier)
    return {
        place: _Submitted(earlier[place], entry.job_id)
        for place, entry in queue.items()
        if not entry.has_ended
    }


def _submit(
    jobs: Sequence[Job],
    logs: Path,
    workers: int | None,
    after: Sequence[str],
    parameters: Mapping[str, Any],
) -> dict[Place, _Submitted]:
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError

    import_path = [str(Path(folder).absolute()) for folder in sys.path]
    tasks = [SlurmTask(job.pickled(), import_path) for job in jobs]
    name = re.sub(r"[^\w.]+", "-", f"{parameters['job_name']}-{secrets.token_hex(4)}")
    dependencies = [parameters["dependency"], *(f"afterany:{each}" for each in after)]
    own = {
        "job_name": name,
        "array_parallelism": workers or len(jobs),
        "dependency": ",".join(filter(None, dependencies)) or None,
    }
    executor = SlurmExecutor(logs / name, max_num_timeout=_MOST_TIMEOUTS)
    executor.update_parameters(**{**parameters, **own})
    # Before sbatch, so that the array is found again wherever this process dies.
    storage.write_file(logs / name / JOB_LIST, "\n".join(j.folder.name for j in jobs).encode())
    try:
        with _outside_any_allocation():
            accepted = executor.submit_array(tasks)
    except FailedJobError as error:
        shutil.rmtree(logs / name)
        raise OSError(
            f"sbatch refused the jobs: {' '.join(str(error).split())} Change what they ask for in "
            "slurm, such as partition, account, timeout_min or, with no GPUs, gpus_per_node=0."
        ) from None
    return {
        Place(logs / name, number): _Submitted(job, each.job_id)
        for number, (job, each) in enumerate(zip(jobs, accepted, strict=True))
    }


@contextmanager
def _outside_any_allocation() -> Iterator[None]:
    """A sweep may itself run in a job, whose memory and CPUs the new ones must not inherit.

    submitit's `clean_env` would also hide which cluster is meant, and the user's SBATCH_ACCOUNT.
    """
    hidden = {
        name: os.environ.pop(name)
        for name in list(os.environ)
        if name.startswith(("SLURM_", "SBATCH_JOB_NAME")) and name not in _CLUSTER_VARIABLES
    }
    try:
        yield
    finally:
        os.environ.update(hidden)


def _wait_for(submitted: dict[Place, _Submitted]) -> Iterator[tuple[Job, str | None]]:
    """It takes each job out of `submitted` as it ends."""
    started = answered = time.monotonic()
    reasons: set[str] = set()
    while submitted:
        shortest, longest = _POLL_SECONDS
        time.sleep(min(max(shortest, (time.monotonic() - started) / 20), longest))
        try:
            queue = read_queue(submitted)
        except OSError:
            if time.monotonic() - answered > _OUTAGE_SECONDS:
                raise
            continue
        answered = time.monotonic()
        for place, each in list(submitted.items()):
            entry = queue.get(place)
            if entry is None or entry.has_ended:
                each.ended_at = each.ended_at or answered
                if each.job.record() is not None:
                    yield submitted.pop(place).job, None
                elif error := _error(place, each, entry, answered - each.ended_at):
                    yield submitted.pop(place).job, error
            elif _WILL_NOT_START.search(entry.reason) and entry.reason not in reasons:
                reasons.add(entry.reason)
                warnings.warn(
                    f"Slurm will not start job {entry.job_id} as it is: {entry.reason}. Cancel the "
                    f"jobs (scancel {' '.join(_array_ids(submitted.values()))}), and change what "
                    "they ask for in slurm, such as timeout_min or partition.",
                    stacklevel=5,
                )


def _error(place: Place, each: _Submitted, entry: Entry | None, waited: float) -> str | None:
    """Why a job that has ended left no record, or None while its files may still appear."""
    from submitit import SlurmJob

    outcome: SlurmJob[str | None] = SlurmJob(place.submission, each.job_id)
    has_result = outcome.paths.result_pickle.is_file()
    if has_result and outcome.exception() is None and (reported := outcome.result()):
        return reported
    if (entry is None or entry.state == "COMPLETED") and waited < _LAG_SECONDS:
        return None
    how = "left the queue" if entry is None else f"ended as {entry.state}"
    log = outcome.paths.stdout
    advice = f"Its log is {log}."
    if not log.is_file():
        advice = "It has no log: it never started, or the node cannot write to out."
    elif entry is not None and entry.state == "OUT_OF_MEMORY":
        advice = f"Raise mem_gb. {advice}"
    return each.job.fail(
        f"Slurm job {each.job_id} {how} with no result. {advice} Run the sweep again to resume it."
    )
