"""One job of a sweep, and the folder that records how it ended."""

import inspect
import numbers
import shutil
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.result import Result
from factorlens.core import storage
from factorlens.experiments.job_keys import describe

Measures = dict[str, float | str | None]

ERROR_COLUMN = "error"
_RECORD = "finished"


@dataclass(frozen=True)
class Job:
    """The function's own files go in `folder`, and our record in a folder inside it."""

    function: Callable[..., Any]
    point: Mapping[str, Any]
    folder: Path
    code: str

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
            with storage.lock(self.folder / "job.lock"):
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
        measures = _as_measures(returned)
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


def _beside_score(result: Result) -> Measures:
    effect = {"effect": result.effect} if isinstance(result, DASResult) else {}
    return {**effect, **result.controls}


def _as_measures(returned: object) -> Measures:
    if isinstance(returned, Result):
        returned = {"score": returned.score, **_beside_score(returned)}
    elif not isinstance(returned, Mapping):
        returned = {} if returned is None else {"score": returned}
    measures: Measures = {}
    for name, value in returned.items():
        if isinstance(value, Result):
            measures |= {f"{name}_{other}": score for other, score in _beside_score(value).items()}
            value = value.score
        if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, numbers.Real | str | None):
            raise TypeError(
                f"The function returned a {type(value).__name__} as {name!r}. Return a number, a "
                "result, or a dict of numbers, texts and results. Save anything else under out."
            )
        measures[str(name)] = float(value) if isinstance(value, numbers.Real) else value
    return measures
