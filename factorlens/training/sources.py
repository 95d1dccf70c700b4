"""The packages and files that a result came from, and whether one from others is accepted."""

import glob
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

OURS = ("factorlens", "factorlens_tasks")
# Among the named files, it says that code imports modules by names that it works out. A name
# with a `*` stands for those that the code may work out, in the working folder or a named one.
IMPORTED_MODULES = Path("<imported modules>")
# Compiled libraries open these, which Python does not see.
READ_UNSEEN = (".safetensors", ".h5", ".h5ad", ".hdf5", ".parquet", ".arrow", ".feather", ".db")
_WRITTEN_UNSEEN = (*READ_UNSEEN, ".pt", ".pth", ".ckpt")
# Researchers run these from a clone too, and their objects are too large to follow.
_LIBRARIES = (*OURS, "torch", "transformers", "transformer_lens", "pyvene")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_SYSTEM = ("/proc", "/sys", "/etc", "/usr/lib", "/usr/share/fonts")
_OF_THE_USER = ("~/.cache", "~/.config", "~/.triton")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "MPLCONFIGDIR", "FACTORLENS_CACHE_DIR")
_SCRATCH = re.compile(r"\.git|wandb|torchinductor_.*|.*\.(egg|dist)-info|(site|dist)-packages")
_WORTH_REMEMBERING = 2**26  # bytes. A smaller file could be rewritten within one tick of the clock.
# They read code, which is known by what it does, or else they take digests.
_UNWATCHED = ("importlib", "_frozen_importlib", "tokenize", "linecache", "zipimport", __name__)
_MOST_NAMED = 4

_watching: list["Inputs"] = []
# A sweep's `accept_old` reaches the calls of `train` in its jobs, which add the folders they took.
_accepted: ContextVar[list[Path] | None] = ContextVar("accepted", default=None)
_before_use: dict[tuple[Path | None, frozenset[tuple[str, str]]], dict[str, str]] = {}
_distributions = cache(metadata.packages_distributions)  # it takes half a second


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_users(module: object) -> bool:
    """Whether the module of this name is a script, a notebook or a file that is not installed."""
    if (package := package_of(module)) in _LIBRARIES or package == "__main__":
        return package == "__main__"
    spec = getattr(sys.modules.get(package), "__spec__", None)
    if package not in sys.modules and package.isidentifier():
        spec = find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return not any(_is_installed(package, place) for place in places if place)


@cache
def _is_installed(package: str, place: str) -> bool:
    path, python = Path(place).resolve(), Path(sys.base_prefix).resolve()
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        return place in ("built-in", "frozen") or path.is_relative_to(python)
    return bool({*path.parts} & _INSTALL_FOLDERS) or any(path.parent.glob("*.dist-info"))


def _folders_of(package: str) -> list[Path]:
    spec = find_spec(package)
    return [Path(each).resolve() for each in (spec and spec.submodule_search_locations) or ()]


@cache
def package_digest(package: str) -> str:
    """Of its source files. A version's number stays the same through many edits."""
    checksums = []  # the installer's, which spare reading the files
    if package not in (*OURS, *sys.stdlib_module_names):
        found = [*metadata.distributions(name=package)][:1]
        for each in found or map(metadata.distribution, _distributions().get(package, ())):
            lines = (each.read_text("RECORD") or "").splitlines()
            checksums += [line for line in lines if line.startswith(package) and ".py," in line]
    if not checksums and package in _LIBRARIES:
        files = sorted(file for each in _folders_of(package) for file in each.rglob("*.py"))
        return text_digest("".join(map(_read, files)))
    return text_digest("".join(sorted({*checksums})))


def project_folder() -> Path:
    """The repository that the running script or notebook is in, or else its own folder."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or sys.prefix).resolve()
    is_installed = script.is_relative_to(_STANDARD_LIBRARY) or {*script.parts} & _INSTALL_FOLDERS
    start = script.parent if script.suffix == ".py" and not is_installed else Path.cwd()
    marks = (each / name for each in (start, *start.parents) for name in (".git", "pyproject.toml"))
    return next((mark.parent for mark in marks if named_path(mark)), start)


def named_path(value: object) -> Path | None:
    """The file or folder that a value names, if there is one. Unlike `Path`, it takes any text."""
    with suppress(ValueError):
        if isinstance(value, str | Path) and os.path.exists(path := os.path.expanduser(value)):  # noqa: PTH110, PTH111
            return Path(path)
    return None


def file_digest(path: Path, suffixes: tuple[str, ...] = ()) -> str | None:
    """Of a file's bytes, or of the names in a folder that end so. `None` if it cannot be read."""
    with suppress(OSError):
        if path.is_dir():
            names = os.listdir(path)  # noqa: PTH208 (as in `_read`)
            return text_digest(ascii(sorted(name for name in names if name.endswith(suffixes))))
        if path.is_file():  # a pipe would never end
            found = path.stat()
            read = _remembered if found.st_size > _WORTH_REMEMBERING else _read
            return read(path.resolve(), found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return None


def _read(path: Path, *version: int) -> str:
    with open(path, "rb") as file:  # noqa: PTH123 (`_note` must see this module as the caller)
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


_remembered = cache(_read)


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if named_path(path) else None


class Inputs:
    """The files that some work names or reads and does not write, outside its own folder."""

    def __init__(self, folder: Path, named: Collection[Path], project: Path) -> None:
        self._folder, self._project, self.notes_reads = folder.resolve(), project, True
        elsewhere = (*_SYSTEM, *_OF_THE_USER, *filter(None, map(os.environ.get, _CACHE_VARIABLES)))
        libraries = (_STANDARD_LIBRARY, *(Path(each).expanduser().resolve() for each in elsewhere))
        self._ignored = [each for each in libraries if not project.is_relative_to(each)]
        self._ignored += [self._folder, *(each for name in OURS for each in _folders_of(name))]
        self._read: dict[Path, tuple[Path, str | None]] = {}  # as it was named, and its digest
        self._written, self._imports = set[Path](), IMPORTED_MODULES in named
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
        """Each has two places, to be found again once the project or the folder has moved."""
        for name, module in [*sys.modules.items()] if self._imports else ():
            if "main__" not in name and is_users(name) and (file := getattr(module, "__file__", 0)):
                self._add(Path(str(file)))
        for path, (named, _) in [*self._read.items()]:
            if path.name == "config.json":  # `from_pretrained` reads the weights beside it
                self._add_unseen(named.parent)
        self._written |= {path for path, stamp in self._stamps.items() if _stamp(path) != stamp}
        read = {path: each for path, each in [*self._read.items()] if path not in self._written}
        entries = []
        for path, (named, digest) in read.items():
            in_project = named.is_relative_to(self._project)
            start = self._folder if path.drive == self._folder.drive else path
            entry: dict[str, Any] = {
                "path": str(named.relative_to(self._project) if in_project else named),
                "in_project": in_project,
                "from_folder": os.path.relpath(path, start),
            }
            if path.is_dir():  # it counts by the kinds of file that were read from it
                suffixes = {each.suffix for each in read if each.parent == path}
                if suffixes or not self._folder.is_relative_to(path):
                    entry["suffixes"] = sorted(suffixes) or [""]
                    entries.append(entry | {"digest": file_digest(path, (*entry["suffixes"],))})
            elif digest and path.exists():
                entries.append(entry | {"digest": digest})
        return entries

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
            or any(map(path.is_relative_to, self._ignored))
            or any(map(_SCRATCH.fullmatch, {*path.parts} - {*self._folder.parts}))
        ):
            self._read[path] = named, file_digest(path)


@cache
def _listen() -> None:
    sys.addaudithook(_note)  # it cannot be removed


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watching or event not in ("open", "os.listdir", "os.scandir", "os.rename"):
        return
    path, caller = arguments[event == "os.rename"], sys._getframe(1).f_globals.get("__name__", "")
    writes = event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if isinstance(path, str | bytes | os.PathLike) and not caller.startswith(_UNWATCHED):
        with suppress(OSError, ValueError, RuntimeError):  # the call itself will say what is wrong
            for inputs in _watching:
                inputs._add(Path(os.fsdecode(path)), writes=bool(writes))


def changed_files(
    saved: Iterable[Mapping[str, Any]], folder: Path, digest: Callable[..., Any] = file_digest
) -> list[str]:
    """In words, from a record of `Inputs`."""
    changes, project = [], project_folder()
    for each in saved:
        named = (project if each["in_project"] else Path()) / each["path"]
        places = [named, folder.resolve() / each["from_folder"]]
        found = next((place.resolve() for place in places if place.exists()), None)
        if found and digest(found, tuple(each.get("suffixes", ()))) != each["digest"]:
            changes.append(f"{found} has changed")
        elif not found and each["digest"] != text_digest(""):  # an empty file is only a marker
            changes.append(f"{each['path']} is gone")
    return changes


def changed_parts(saved: Mapping[str, str] | None, now: Mapping[str, str]) -> list[str]:
    """In words, from two of `Contents.parts`."""
    if saved is None:
        return ["it is from an earlier release, or was resumed with accept_old"]
    names = [name for name in {**now, **saved} if saved.get(name) != now.get(name)]
    edited = [f"{name} has changed" for name in names if name in saved and name in now]
    return edited or [f"{name} is {'new' if name in now else 'gone'}" for name in names]


def note_use(before: dict[str, str], after: dict[str, str], run: Path | None = None) -> None:
    """A call may change what it reads, such as a cache or a counter."""
    if after != before:
        _before_use[run and run.resolve(), frozenset(after.items())] = before


def before_use(parts: dict[str, str], run: Path | None = None) -> dict[str, str]:
    """The parts as they were, if only earlier jobs, or calls for this run, have changed them."""
    return _before_use.get((run and run.resolve(), frozenset(parts.items())), parts)


@contextmanager
def accepting(accept_old: bool) -> Iterator[list[Path]]:
    """It gives the folders whose old results were taken meanwhile."""
    if not isinstance(accept_old, bool):
        raise TypeError(f"accept_old must be True or False, got {accept_old!r}.")
    outer = _accepted.get()
    taken = [] if outer is None else outer
    token = _accepted.set(taken if accept_old else outer)
    try:
        yield taken
    finally:
        _accepted.reset(token)


def is_accepting() -> bool:
    return _accepted.get() is not None


def accept_or_refuse(folder: Path, what: str, changes: list[str], otherwise: str) -> None:
    if (taken := _accepted.get()) is None:
        named = "; ".join(changes[:_MOST_NAMED] + ["and more"] * (len(changes) > _MOST_NAMED))
        raise FileExistsError(
            f"{folder} holds {what} that other code or data may have made ({named}). {otherwise}, "
            "or pass accept_old=True to take the old results as they are."
        )
    taken.append(folder)
