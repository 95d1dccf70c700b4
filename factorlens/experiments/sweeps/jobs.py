"""One job of a sweep, and the folder that records how it ended."""

import inspect
import os
import shutil
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from factorlens.core import storage
from factorlens.experiments.sweeps.job_keys import JobKeys
from factorlens.experiments.sweeps.measures import as_measures
from factorlens.training.resuming.accepting import accepting, changed_parts
from factorlens.training.resuming.contents import is_code
from factorlens.training.resuming.files import Inputs
from factorlens.training.shortfall import without_shortfall_warnings

ERROR_COLUMN = "error"
RECORD = "finished"


@dataclass(frozen=True)
class Job:
    """The function's own files go in `folder`, and our record in a folder inside it.

    Attributes:
        contents: The digests of its code and data, or `None` if its result is not kept.
        files: Those that it names, or `None` if it knows its files by their digests itself.
    """

    function: Callable[..., Any]
    point: Mapping[str, Any]
    folder: Path
    contents: Mapping[str, str] | None
    files: set[Path] | None
    project: Path
    accept_old: bool
    planned_by: int = field(default_factory=os.getpid)

    @property
    def _record_folder(self) -> Path:
        return self.folder / RECORD

    @property
    def _error_file(self) -> Path:
        return self.folder / "error.txt"

    def record(self) -> dict[str, Any] | None:
        """Its `measures`, and the `contents` and `files` that made them, if it has finished."""
        if not (self._record_folder / storage.MANIFEST).is_file():
            return None
        record = storage.load(self._record_folder, "job").record
        with storage.interpreting(self._record_folder):
            return {"contents": None, "files": [], **record, "measures": dict(record["measures"])}

    def pickled(self) -> bytes:
        try:
            return bytes(cloudpickle.dumps(self))
        except Exception as error:
            raise TypeError(
                f"The function or its grid cannot be sent to another process ({error}). "
                "Build such objects inside the function, or run it here, with workers=0."
            ) from error

    def run(
        self, failures: tuple[type[BaseException], ...] = (Exception, SystemExit)
    ) -> str | None:
        """Finish it, or return what went wrong."""
        try:
            storage.check_writable(self.folder)
            # A worker may have outlived an earlier sweep that was killed.
            with storage.lock(self.folder / "job.lock"), without_shortfall_warnings():
                if self.record() is None:
                    self._finish()
        except failures as error:
            return self.fail(error_text(error), traceback.format_exc())
        return None

    def fail(self, message: str, details: str = "") -> str:
        with suppress(OSError):  # a full disk may be the failure itself
            storage.write_file(self._error_file, (details or message).encode(errors="replace"))
        return message

    def _finish(self) -> None:
        self._check_code()
        own = {"out": self.folder} if "out" in inspect.signature(self.function).parameters else {}
        inputs = Inputs(self.folder, self.files or (), self.project)
        watching = nullcontext() if self.files is None else inputs.watching()
        with accepting(self.accept_old) as old_runs, watching:
            n_before = len(old_runs)
            returned = self.function(**self.point, **own)
        measures = as_measures(returned)
        if taken := measures.keys() & {*self.point, ERROR_COLUMN}:
            raise ValueError(f"The function returned {min(taken)!r}, a column already. Rename it.")
        contents = self.contents if len(old_runs) == n_before else None
        record = {"contents": contents, "files": inputs.record(), "measures": measures}
        storage.save(self._record_folder, "job", record, {}, overwrite=True)
        self._error_file.unlink(missing_ok=True)

    def mark_unfinished(self) -> None:
        """The rest of its folder stays, because a process may hold its lock."""
        shutil.rmtree(self._record_folder, ignore_errors=True)

    def _check_code(self) -> None:
        """Another process imports the user's modules as they are on disk by then."""
        if self.contents is None or self.planned_by == os.getpid():
            return
        here, _ = JobKeys(self.function).contents(self.point)
        code = [name for name in here if name in self.contents and is_code(name)]
        if changes := changed_parts(
            *({n: each[n] for n in code} for each in (self.contents, here))
        ):
            raise RuntimeError(
                f"A module's file is not what the sweep's own process had imported ({changes[0]}). "
                "Restart that process or reload the module, and run the sweep again."
            )


def error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
