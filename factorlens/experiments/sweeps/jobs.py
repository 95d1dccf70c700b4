"""One job of a sweep, and the folder that records how it ended."""

import inspect
import shutil
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from factorlens.core import storage
from factorlens.experiments.sweeps.job_keys import describe
from factorlens.experiments.sweeps.measures import as_measures
from factorlens.training.shortfall import without_shortfall_warnings

ERROR_COLUMN = "error"
_RECORD = "finished"


@dataclass(frozen=True)
class Job:
    """The function's own files go in `folder`, and our record in a folder inside it."""

    function: Callable[..., Any]
    point: Mapping[str, Any]
    folder: Path
    code: str
    same_codes: Sequence[str] = ()  # others that count as unchanged

    @property
    def _record_folder(self) -> Path:
        return self.folder / _RECORD

    @property
    def _error_file(self) -> Path:
        return self.folder / "error.txt"

    def record(self) -> dict[str, Any] | None:
        """Its `measures`, and the `code` that made them, if it has finished."""
        if not (self._record_folder / storage.MANIFEST).is_file():
            return None
        record = storage.load(self._record_folder, "job").record
        with storage.interpreting(self._record_folder):
            return {"measures": dict(record["measures"]), "code": record["code"]}

    def has_other_code(self) -> bool:
        """Whether it has finished, and under other code than the present."""
        record = self.record()
        return record is not None and record["code"] not in (self.code, *self.same_codes)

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
        wants_folder = "out" in inspect.signature(self.function).parameters
        returned = self.function(**self.point, **({"out": self.folder} if wants_folder else {}))
        measures = as_measures(returned)
        if taken := measures.keys() & {*self.point, ERROR_COLUMN}:
            raise ValueError(f"The function returned {min(taken)!r}, a column already. Rename it.")
        record = {"point": describe(self.point), "code": self.code, "measures": measures}
        storage.save(self._record_folder, "job", record, {}, overwrite=True)
        self._error_file.unlink(missing_ok=True)


def mark_unfinished(folder: Path) -> None:
    """The rest of the job's folder stays, because a process may hold its lock."""
    shutil.rmtree(folder / _RECORD, ignore_errors=True)


def error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
