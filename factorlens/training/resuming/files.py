"""The files that a result depends on, by their contents."""

import glob
import hashlib
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from factorlens.training.resuming.code import (
    INSTALL_FOLDERS,
    OURS,
    STANDARD_LIBRARY,
    folders_of,
    is_users,
)

# Among the named files, it says that code imports modules by names that it works out. A name
# with a `*` stands for those that the code may work out, in the working folder or a named one.
IMPORTED_MODULES = Path("<imported modules>")
# Compiled libraries open these, which Python does not see.
READ_UNSEEN = (".safetensors", ".h5", ".h5ad", ".hdf5", ".parquet", ".arrow", ".feather", ".db")
_WRITTEN_UNSEEN = (*READ_UNSEEN, ".pt", ".pth", ".ckpt")
_SYSTEM = ("/proc", "/sys", "/etc", "/usr/lib", "/usr/share/fonts")
_OF_THE_USER = ("~/.cache", "~/.config", "~/.triton")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "MPLCONFIGDIR", "FACTORLENS_CACHE_DIR")
_SCRATCH = re.compile(
    r"\.git|wandb|torchinductor_.*|.*\.(egg|dist)-info|" + "|".join(INSTALL_FOLDERS)
)
_EMPTY = hashlib.sha256().hexdigest()[:16]
_WORTH_REMEMBERING = 2**26  # bytes. A smaller file could be rewritten within one tick of the clock.
_READERS_OF_CODE = ("importlib", "_frozen_importlib", "tokenize", "linecache", "zipimport")

_exists = os.path.exists  # unlike Path's, it takes any text
_watching: list["Inputs"] = []
_inside = threading.local()


def project_folder() -> Path:
    """The repository that the running script or notebook is in, or else its own folder."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or sys.prefix).resolve()
    is_own = script.suffix == ".py" and not script.is_relative_to(STANDARD_LIBRARY)
    is_own = is_own and not {*script.parts} & {*INSTALL_FOLDERS}
    start = script.parent if is_own else Path.cwd()
    marked = (each for each in (start, *start.parents) if any(map(_exists, _marks(each))))
    return next(marked, start)


def _marks(folder: Path) -> list[Path]:
    return [folder / ".git", folder / "pyproject.toml"]


def named_path(value: object) -> Path | None:
    """The file or folder that a value names, if there is one."""
    with suppress(RuntimeError):  # a text that only starts like a home folder
        if isinstance(value, str | Path):
            path = Path(value).expanduser() if str(value).startswith("~") else value
            return Path(path) if _exists(path) else None
    return None


def file_digest(path: Path, suffixes: tuple[str, ...] = ()) -> str | None:
    """Of a file's bytes, or of the names in a folder that end so. `None` if it cannot be read."""
    _inside.is_hashing = True
    try:
        if path.is_dir():
            names = sorted(each.name for each in path.iterdir() if each.name.endswith(suffixes))
            return hashlib.sha256(ascii(names).encode()).hexdigest()[:16]
        if not path.is_file():  # a pipe would never end
            return None
        found = path.stat()
        read = _remembered if found.st_size > _WORTH_REMEMBERING else _read
        return read(path.resolve(), found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    except OSError:
        return None
    finally:
        _inside.is_hashing = False


def _read(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


_remembered = cache(_read)


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if _exists(path) else None


class Inputs:
    """The files that some work names or reads and does not write, outside its own folder."""

    def __init__(self, folder: Path, named: Collection[Path], project: Path) -> None:
        self._folder, self._project = folder.resolve(), project
        elsewhere = (*_SYSTEM, *_OF_THE_USER, *filter(None, map(os.environ.get, _CACHE_VARIABLES)))
        libraries = (STANDARD_LIBRARY, *(Path(each).expanduser().resolve() for each in elsewhere))
        self._ignored = [each for each in libraries if not project.is_relative_to(each)]
        self._ignored += [each for package in OURS for each in folders_of(package)]
        self._read: dict[Path, str | None] = {}
        self.notes_reads = True
        self._written: set[Path] = set()
        self._as_named: dict[Path, Path] = {}
        self._imports = IMPORTED_MODULES in named
        folders = {path for path in named if path.is_dir()}
        for path in sorted({*named} - folders):
            if "*" in str(path):
                for root in {Path(), *folders}:
                    for name in glob.glob(str(path), root_dir=root):  # noqa: PTH207
                        self._add(root / name)
            elif path.suffix != ".py":  # such as `__file__`; code is known by what it does
                self._add(path)
        for path in folders:
            self._add_unseen(path)
        self._stamps = {each: _stamp(each) for each in self._read if each.suffix in _WRITTEN_UNSEEN}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the files that Python opens meanwhile, and the folders that it lists."""
        _listen()
        _watching.append(self)
        try:
            yield
        finally:
            _watching.remove(self)

    def record(self) -> list[dict[str, Any]]:
        """A listed folder counts by the kinds of file that were read from it."""
        for name, module in [*sys.modules.items()] if self._imports else ():
            if "main__" not in name and is_users(name) and (file := getattr(module, "__file__", 0)):
                self._add(Path(str(file)))
        for path in [*self._read]:
            if path.name == "config.json":  # `from_pretrained` reads the weights beside it
                self._add_unseen(self._as_named[path].parent)
        self._written |= {path for path, stamp in self._stamps.items() if _stamp(path) != stamp}
        read = {path: each for path, each in [*self._read.items()] if path not in self._written}
        entries = []
        for path, digest in read.items():
            entry: dict[str, Any] = self._places(path)
            if path.is_dir():
                suffixes = {each.suffix for each in read if each.parent == path}
                if suffixes or not self._folder.is_relative_to(path):
                    entry["suffixes"] = sorted(suffixes) or [""]
                    entries.append(entry | {"digest": file_digest(path, (*entry["suffixes"],))})
            elif digest and path.exists():
                entries.append(entry | {"digest": digest})
        return entries

    def _places(self, path: Path) -> dict[str, Any]:
        """How to find it again once the project or the folder has moved."""
        named = self._as_named[path]
        in_project = named.is_relative_to(self._project)
        return {
            "path": str(named.relative_to(self._project) if in_project else named),
            "in_project": in_project,
            "from_folder": os.path.relpath(
                path, self._folder if path.drive == self._folder.drive else path
            ),
        }

    def _add_unseen(self, folder: Path) -> None:
        with suppress(OSError):
            for file in folder.iterdir() if folder.resolve() != Path.cwd() else ():
                if file.suffix in READ_UNSEEN:
                    self._add(file)

    def _add(self, named: Path, *, writes: bool = False) -> None:
        path = named.resolve()
        if writes:
            self._written |= {path, path.parent}
        elif self.notes_reads and not (
            path in self._read
            or path in self._written
            or any(map(path.is_relative_to, (self._folder, *self._ignored)))
            or any(map(_SCRATCH.fullmatch, {*path.parts} - {*self._folder.parts}))
        ):
            self._as_named[path], self._read[path] = named, file_digest(path)


def changed_files(
    saved: Iterable[Mapping[str, Any]], folder: Path, digest: Callable[..., Any] = file_digest
) -> list[str]:
    """In words, from a record of `Inputs`."""
    changes, project = [], project_folder()
    for each in saved:
        named = (project if each["in_project"] else Path()) / each["path"]
        places = [named, folder.resolve() / each["from_folder"]]
        found = next((place.resolve() for place in places if place.exists()), None)
        if not found and each["digest"] == _EMPTY:
            continue  # a marker, such as one that tells a job to stop
        if not found or digest(found, tuple(each.get("suffixes", ()))) != each["digest"]:
            changes.append(f"{found} has changed" if found else f"{each['path']} is gone")
    return changes


@cache
def _listen() -> None:
    sys.addaudithook(_note)  # it cannot be removed


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watching or event not in ("open", "os.listdir", "os.scandir", "os.rename"):
        return
    path = arguments[event == "os.rename"]
    if getattr(_inside, "is_hashing", False) or not isinstance(path, str | bytes | os.PathLike):
        return
    if sys._getframe(1).f_globals.get("__name__", "").startswith(_READERS_OF_CODE):
        return
    writes = event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    with suppress(OSError, ValueError, RuntimeError):  # the call itself will say what is wrong
        for inputs in _watching:
            inputs._add(Path(os.fsdecode(path)), writes=bool(writes))
