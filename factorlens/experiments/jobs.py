"""The jobs of a sweep: telling one from another, recording how each ended, and local workers.

A job's folder is named after its arguments, so that other arguments are another job. Its record
has the contents of all that it reaches, which show whether its result still stands.
"""

import copy
import inspect
import numbers
import os
import re
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, is_dataclass
from functools import cache, partial, singledispatch
from pathlib import Path, PurePath
from typing import Any

import cloudpickle
import loky
import numpy as np
import pandas as pd
import psutil
import torch

from factorlens.analysis.audit.result import FINDINGS, Audit, Verdict
from factorlens.analysis.das.subspace import DASResult
from factorlens.analysis.engine.result import Result
from factorlens.core import storage
from factorlens.core.migrations import with_later_fields
from factorlens.core.task import Task
from factorlens.experiments.construction_check import ConstructionCheck
from factorlens.training.digests import CODE, Contents
from factorlens.training.run import Run
from factorlens.training.shortfall import wants_shortfall_warning
from factorlens.training.sources import (
    Inputs,
    accepting,
    before_use,
    is_accepting,
    note_use,
    project_folder,
)

Point = Mapping[str, Any]
Ended = Generator[tuple["Job", str | None], None, None]
"""Each job as it ends, with its error."""

RECORD = "finished"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# glibc would otherwise hand every large activation back to the system, which costs 15% of a step.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
# loky would take the memory that a larger job needs for a leak, and restart the worker.
_NO_RESTARTS = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(2**62)}
_MOST_DEFAULT_WORKERS = 8  # their copies of torch fit a laptop
_LONGEST_LABEL, _KEY_LENGTH = 80, 12


class JobKeys:
    """For one function. A value that many points share is read once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.project, self._function = project_folder(), function
        self._names = Contents(self.project, deep=False)
        self._read: dict[tuple[str, int], tuple[object, Contents]] = {}

    def key(self, point: Point) -> str:
        return self._names.digest(sorted(point.items()))[:_KEY_LENGTH]

    def folder_name(self, point: Point) -> str:
        """Readable at its start, and unique by its end."""
        words = (f"seed{v}" if name == "seed" else _short(v) for name, v in sorted(point.items()))
        label = re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join(words))[:_LONGEST_LABEL].strip("-.")
        named = {"function": _name_and_arguments(self._function), "point": self.key(point)}
        return f"{label or 'job'}-{self.key(named)}"

    def contents(self, point: Point) -> tuple[dict[str, str], set[Path]]:
        """The digests of its code and data, and the files that those name."""
        parts, files = dict[str, str](), set[Path]()
        arguments = ((f"the argument {name}", value) for name, value in sorted(point.items()))
        for name, value in (*arguments, ("the function", self._function)):
            if (name, id(value)) not in self._read:
                self._read[name, id(value)] = value, (new := self._contents_of(name, value))
                new.parts = before_use(new.parts)
            _, contents = self._read[name, id(value)]
            parts |= contents.parts
            files |= contents.files
        return parts, files

    def note_use(self) -> None:
        """Call it once jobs have run in this process, where they may have filled a cache."""
        for (name, _), (value, before) in self._read.items():
            note_use(before.parts, self._contents_of(name, value).parts)

    def _contents_of(self, name: str, value: object) -> Contents:
        contents = Contents(self.project)
        contents.add(name, value)
        contents.add("torch's default dtype", str(torch.get_default_dtype()))
        return contents


def key_of(value: object) -> str:
    return Contents(project_folder(), deep=False).digest(value)[:_KEY_LENGTH]


def _short(value: object) -> str:
    if isinstance(value, str | PurePath) and PurePath(value).is_absolute():
        return PurePath(value).name  # the project may be moved
    if isinstance(value, Task):
        return type(value).__name__
    has_name = is_dataclass(value) and type(value).__str__ is not object.__str__
    return str(value) if has_name or isinstance(value, str | PurePath | numbers.Real) else ""


def _name_and_arguments(function: Any) -> object:
    """Without its code, so that the old results are still found after an edit."""
    if isinstance(function, partial):
        return _name_and_arguments(function.func), function.args, sorted(function.keywords.items())
    if inspect.ismethod(function):
        return function.__qualname__, function.__self__
    return getattr(function, "__qualname__", function)


@dataclass(frozen=True)
class Job:
    """The function's own files go in `folder`, and our record in a folder inside it.

    Attributes:
        contents: The digests of its code and data, or `None` if its result is not kept.
        files: Those that it names, or `None` if it knows its files by their digests itself.
    """

    function: Callable[..., Any]
    point: Point
    folder: Path
    contents: Mapping[str, str] | None
    files: set[Path] | None
    project: Path
    accept_old: bool = field(default_factory=is_accepting)
    planned_by: int = field(default_factory=os.getpid)

    def record(self) -> dict[str, Any] | None:
        """Its `measures`, and the `contents` and `files` that made them, if it has finished."""
        if not (self.folder / RECORD / storage.MANIFEST).is_file():
            return None
        record = with_later_fields(storage.load(self.folder / RECORD, "job").record)
        with storage.interpreting(self.folder / RECORD):
            return record | {"measures": dict(record["measures"])}

    def pickled(self) -> bytes:
        try:
            return bytes(cloudpickle.dumps(self))
        except Exception as error:
            raise TypeError(
                f"The function or its grid cannot be sent to another process ({error}). "
                "Build such objects inside the function, or run it here, with workers=0."
            ) from error

    def run(self, *, exit_is_failure: bool = True) -> str | None:
        """Finish it, or return what went wrong."""
        try:
            self.finish()
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and not exit_is_failure:
                raise
            return self.fail(f"{type(error).__name__}: {error}", traceback.format_exc())
        return None

    def finish(self) -> None:
        storage.check_writable(self.folder)
        with storage.lock(self.folder / "job.lock"):  # a killed sweep's worker may live on
            if self.record() is None:
                copy_context().run(self._finish)

    def fail(self, message: str, details: str = "") -> str:
        text = (details or message).encode(errors="replace")
        with suppress(OSError):  # a full disk may be the failure itself
            storage.write_file(self.folder / "error.txt", text)
        return message

    def _finish(self) -> None:
        if self.contents is not None and self.planned_by != os.getpid():
            # Another process imports the user's modules as they are on disk by then.
            for name, digest in JobKeys(self.function).contents(self.point)[0].items():
                if name.startswith(CODE) and self.contents.get(name, digest) != digest:
                    raise RuntimeError(
                        f"A module's file is not what the sweep's own process had imported ({name} "
                        "has changed). Restart that process or reload the module, and sweep again."
                    )
        wants_shortfall_warning.set(False)
        own = {"out": self.folder} if "out" in inspect.signature(self.function).parameters else {}
        inputs = Inputs(self.folder, self.files or (), self.project)
        watching = nullcontext() if self.files is None else inputs.watching()
        with accepting(self.accept_old) as old_runs, watching:
            n_before = len(old_runs)
            returned = self.function(**self.point, **own)
        measures: dict[str, object] = {}
        for name, value in () if returned is None else as_columns("", returned):
            if name in (*measures, *self.point, "error"):
                raise ValueError(f"The function returned {name!r}, a column already. Rename it.")
            measures[name] = value
        contents = self.contents if len(old_runs) == n_before else None
        record = {"contents": contents, "files": inputs.record(), "measures": measures}
        storage.save(self.folder / RECORD, "job", record, {}, overwrite=True)
        (self.folder / "error.txt").unlink(missing_ok=True)


def as_columns(name: str, value: object) -> Iterator[tuple[str, float | str | None]]:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Real | str | None):
        yield name or "score", float(value) if isinstance(value, numbers.Real) else value
    elif (parts := parts_of(value)) is None:
        raise TypeError(
            f"The function returned a {type(value).__name__} as {name or 'score'!r}. Return a "
            "number, a result, an audit, or a dict of those. Save anything else under out."
        )
    else:
        for part, each in parts.items():
            yield from as_columns("_".join(filter(None, (name, str(part)))), each)


@singledispatch
def parts_of(value: object) -> Mapping[str, object] | None:
    """The named values that stand for an object. One with no name takes that of the whole."""
    if isinstance(value, Result):
        effect = {"effect": value.effect} if isinstance(value, DASResult) else {}
        return {"": value.score, **effect, **value.controls}
    if isinstance(value, Audit):
        return {"evaluation": value.evaluation, **value.verdicts}
    if isinstance(value, Verdict):
        evidence = ("probe", "trace", "write", "das", "isolation")
        found = (name for name in evidence if getattr(value, name) is not None)
        return {name: getattr(value, name) for name in ("mechanism", *FINDINGS, *found)}
    if isinstance(value, Run):
        return {"steps_done": value.steps_done, "last_loss": value.history["loss"].iloc[-1]}
    if isinstance(value, ConstructionCheck):
        return {"passed": value.passed, "factors_read": value.factors_read}
    return dict(value) if isinstance(value, Mapping | pd.Series) else None


def default_workers() -> int:
    return min(int(loky.cpu_count()), 2 * len(_visible_gpus()) or _MOST_DEFAULT_WORKERS)


def run_locally(jobs: Sequence[Job], workers: int) -> Ended:
    """With no workers, they run in this process."""
    if workers == 0:
        # As in a worker, a job gets its own arguments, or it would train the last one's model.
        yield from ((job, copy.deepcopy(job).run()) for job in jobs)
        return
    # From the size of the pool and not the jobs left, so that a resumed job keeps its threads.
    threads = str(max(1, min(torch.get_num_threads(), loky.cpu_count() // workers)))
    shared = {**dict.fromkeys(THREAD_VARIABLES, threads), **KEEP_MEMORY, **_NO_RESTARTS}
    waiting, idle, gpus = deque(jobs), deque(range(workers)), _visible_gpus()
    # An executor for each worker, because one process that dies breaks all of its executor's jobs.
    executors: dict[int, loky.ProcessPoolExecutor] = {}
    running: dict[Future[str | None], tuple[Job, int]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                job, worker = waiting.popleft(), idle.popleft()
                if worker not in executors:
                    gpu = {"CUDA_VISIBLE_DEVICES": gpus[worker % len(gpus)]} if gpus else {}
                    executors[worker] = loky.ProcessPoolExecutor(1, env=shared | gpu)
                future = executors[worker].submit(_run_in_worker, job.pickled(), os.getpid())
                running[future] = job, worker
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, worker = running.pop(future)
                if isinstance(crash := future.exception(), KeyboardInterrupt):
                    raise crash
                cause = f"{type(crash).__name__}: {crash}"
                if isinstance(crash, loky.BrokenProcessPool):
                    cause = "The job's process died. If it ran out of memory, use fewer workers."
                if crash is not None:
                    executors.pop(worker).shutdown(kill_workers=True)
                idle.append(worker)
                yield job, future.result() if crash is None else job.fail(cause)
    finally:
        for worker, executor in executors.items():
            executor.shutdown(kill_workers=worker not in idle)  # killing leaks semaphores


def _visible_gpus() -> list[str]:
    """As a new process must name them, which under a scheduler is not from 0."""
    count, chosen = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [str(name).strip() for name in (chosen.split(",") if chosen else range(count))][:count]


def _run_in_worker(pickled: bytes, sweep: int) -> str | None:
    _end_with(sweep)
    job: Job = cloudpickle.loads(pickled)
    return job.run()


@cache
def _end_with(sweep: int) -> None:
    """A sweep that is killed cannot end its workers, and they would wait for good."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(sweep)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
