"""A run's folder: one process at a time, and room for what it will write."""

import errno
import os
import shutil
import tempfile
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Self

from filelock import Timeout

from factorlens.core import storage

_LOCK_FILE = "run.lock"
_LARGEST_TRIAL = 2**26  # bytes


class RunFolder:
    """Holds the folder while entered. The system frees the lock of a process that is killed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._held = ExitStack()
        self._unwritable: OSError | None = None

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _LOCK_FILE).touch()  # some versions of filelock take a refusal for a rival
            self._held.enter_context(storage.lock(self.path / _LOCK_FILE, timeout=0))
        except OSError as error:  # filelock's Timeout is one
            self._unwritable = error
            if not (self.path / storage.MANIFEST).is_file():  # a finished run can still be read
                self._check_writable()
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def hold(self, context: AbstractContextManager[object]) -> None:
        """Keep it entered for as long as the folder is held."""
        self._held.enter_context(context)

    def check_room(self, n_bytes: int) -> None:
        self._check_writable()
        disk = shutil.disk_usage(self.path)
        if disk.total and disk.free < n_bytes:  # some network file systems report no size
            raise OSError(
                errno.ENOSPC,
                f"The run needs about {n_bytes / 1e6:,.1f} MB in {self.path}, where "
                f"{disk.free / 1e6:,.1f} MB is free. Free some space, keep fewer snapshots, or "
                "choose another folder.",
            )
        try:  # only writing meets a quota
            with tempfile.TemporaryFile(dir=self.path) as trial:
                trial.write(bytes(min(n_bytes, _LARGEST_TRIAL)))
                trial.flush()
                os.fsync(trial.fileno())
        except OSError as error:
            self._unwritable = error
        self._check_writable()

    def _check_writable(self) -> None:
        if isinstance(self._unwritable, Timeout):
            raise BlockingIOError(
                f"Another call of train is using {self.path}. Wait for it, stop it, or choose "
                "another folder."
            ) from None
        if error := self._unwritable:
            raise OSError(
                error.errno,
                f"Cannot write to {self.path}: {error.strerror}. Nothing was trained. Free some "
                "space, make the folder writable, or choose another.",
            ) from error
