"""Which of a folder's jobs Slurm has. It asks squeue, because many clusters lack sacct."""

import os
import re
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

JOB_LIST = "jobs.txt"
"""In a submission's folder: the folder name of each of its jobs, in the array's order."""

_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}  # a job that is requeued is PENDING instead
_LINE = re.compile(r"(\d+(?:_(\d+))?)\|(\w+)\|([^|]*)\|(.*)")
_SQUEUE_SECONDS = 120


class Place(NamedTuple):
    """A job's place in an array. The submission's folder has the array's name in Slurm."""

    submission: Path
    number: int


class Entry(NamedTuple):
    job_id: str
    state: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def listed_jobs(logs: Path) -> dict[Place, str]:
    """The folder name of every job that was ever submitted."""
    return {
        Place(file.parent, number): name
        for file in logs.glob(f"*/{JOB_LIST}")
        for number, name in enumerate(file.read_text(encoding="utf-8").splitlines())
    }


def read_queue(places: Collection[Place]) -> dict[Place, Entry]:
    """Those that Slurm still knows. It finds them by name, since job numbers are reused."""
    submissions = {place.submission.name: place.submission for place in places}
    if not submissions:
        return {}
    command = ["squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%j|%r"]
    # A user's own filters would make running jobs look gone.
    environment = {name: v for name, v in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        listing = subprocess.run(
            [*command, f"--name={','.join(submissions)}"],
            capture_output=True,
            text=True,
            env=environment,
            timeout=_SQUEUE_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError as error:
        cause = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else None
        raise OSError(
            f"squeue failed ({cause or 'no answer'}). Run the sweep again when Slurm answers."
        ) from error
    entries = {}
    for line in listing.stdout.splitlines():
        if (match := _LINE.fullmatch(line.strip())) and match[4] in submissions:
            job_id, number, state, name, reason = match.groups()
            entries[Place(submissions[name], int(number or 0))] = Entry(job_id, state, reason)
    return {place: entry for place, entry in entries.items() if place in places}
