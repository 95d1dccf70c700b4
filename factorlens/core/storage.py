"""The one file format: a folder with versioned JSON and a safetensors file.

The tensor file is named after its checksum and the JSON is replaced last, in one rename, so a
write that is cut off at any point leaves the earlier contents whole.
"""

import errno
import hashlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from filelock import FileLock
from jaxtyping import Shaped
from torch import Tensor

from factorlens.core import __version__
from factorlens.core.checks import check_count

PathLike = str | os.PathLike[str]
Tensors = Mapping[str, Shaped[Tensor, "..."]]

MANIFEST = "factorlens.json"
VERSIONS = {"model": 2, "run": 2, "probe": 3, "subspace": 3, "result": 3, "job": 2, "audit": 3}

_OUR_FILES = re.compile(r"tensors-[0-9a-f]{16}\.safetensors(\.partial)?|factorlens\.json\.partial")


class FormatError(ValueError):
    """A saved folder is damaged, of another kind, or from a newer release."""


class Saved(NamedTuple):
    record: dict[str, Any]
    tensors: dict[str, Shaped[Tensor, "..."]]


def checksum(tensors: Tensors) -> str:
    """Of the names, shapes and bytes, wherever the tensors are."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}{tensor.dtype}".encode())
        digest.update(_packed(tensor).reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def under(tensors: Tensors, prefix: str) -> Tensors:
    """The tensors whose names have this prefix, without it."""
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def to_json(record: Mapping[str, Any]) -> str:
    return json.dumps(record, indent=1, default=_plain_number)


def write_file(path: Path, data: bytes) -> None:
    """Replace a file in one step, or leave it as it was."""
    partial = path.with_name(path.name + ".partial")
    with _writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise


def check_writable(folder: Path) -> None:
    """Make the folder, and fail now and not after hours of work if it is full or read-only."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")
            os.fsync(file.fileno())


def lock(file: Path, *, timeout: float = -1) -> AbstractContextManager[object]:
    """A lock that ends with its process, or none where the file system has no such locks.

    There filelock would use a marker file, which a job killed on another node leaves for good.
    """
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=file.parent) as trial:
            try:
                fcntl.flock(trial, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return nullcontext()
    return FileLock(file, timeout=timeout)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "Free some space or choose another folder." if is_full else "Choose another folder."
        message = f"Cannot write {path}: {error.strerror}. Earlier files are whole. {fix}"
        raise OSError(error.errno, message) from error


def save(
    path: PathLike, kind: str, record: Mapping[str, Any], tensors: Tensors, *, overwrite: bool
) -> None:
    folder = Path(path).expanduser()
    data = safetensors.torch.save({name: _packed(tensor) for name, tensor in tensors.items()})
    digest = hashlib.sha256(data).hexdigest()
    manifest = {
        "format": f"factorlens.{kind}",
        "version": VERSIONS[kind],
        "tensors": {"sha256": digest, "bytes": len(data)},
        kind: record,
    }
    text = to_json({"written_by": __version__, **manifest}).encode()
    if not overwrite and (folder / MANIFEST).is_file() and not _holds(folder, manifest):
        raise FileExistsError(
            f"{folder} already holds something else saved by factorlens. Choose another folder, "
            "or pass overwrite=True."
        )
    tensor_file = folder / _tensor_file(digest)
    is_new = not tensor_file.exists()
    write_file(tensor_file, data)
    try:
        write_file(folder / MANIFEST, text)
    except OSError:
        if is_new:  # it would keep a full disk full
            tensor_file.unlink()
        raise
    for old in folder.iterdir():
        if _OUR_FILES.fullmatch(old.name) and old != tensor_file:
            old.unlink()


def _holds(folder: Path, manifest: Mapping[str, Any]) -> bool:
    """Whether saving this would change no more than the release that is recorded."""
    try:
        found = _read_manifest(folder)[1]
    except FormatError:
        return False
    found.pop("written_by", None)
    return to_json(found) == to_json(manifest)


def saved_kind(path: PathLike) -> str:
    return _read_manifest(Path(path).expanduser())[0]


def tensors_checksum(path: PathLike) -> str:
    """What a saved folder records, without reading its tensors."""
    manifest = _read_manifest(Path(path).expanduser())[1]
    with interpreting(path):
        return str(manifest["tensors"]["sha256"])


def load(path: PathLike, kind: str) -> Saved:
    folder = Path(path).expanduser()
    found, manifest = _read_manifest(folder)
    if found != kind:
        raise FormatError(f"{folder} holds a {found}, not a {kind}. fl.load opens either.")
    with interpreting(folder):
        digest, size = manifest["tensors"]["sha256"], manifest["tensors"]["bytes"]
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise ValueError("the checksum is malformed")
        record = dict(manifest[kind])
    file = folder / _tensor_file(digest)
    if not file.is_file():
        raise FormatError(f"{file} is missing. Copy the whole folder, not only {MANIFEST}.")
    data = file.read_bytes()
    if hashlib.sha256(data).hexdigest() != digest:
        cause = "damaged: its checksum is wrong"
        if len(data) != size:
            cause = f"truncated or damaged: it has {len(data)} bytes instead of {size}"
        raise FormatError(f"{file} is {cause}. Copy or save it again.")
    return Saved(record, safetensors.torch.load(data))


@contextmanager
def interpreting(path: PathLike) -> Iterator[None]:
    """Report a record with missing or wrong fields as a damaged file."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"damaged ({type(error).__name__}: {error})"
        raise FormatError(f"{Path(path) / MANIFEST} is {cause}. Copy or save it again.") from error


def _read_manifest(folder: Path) -> tuple[str, dict[str, Any]]:
    file = folder / MANIFEST
    if not file.is_file():
        cause = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise FileNotFoundError(
            f"{folder} {cause}. Pass the folder that was given to save() or to train(out=)."
        )
    try:
        manifest = json.loads(file.read_bytes())
    except ValueError as error:
        cause = f"truncated or is not JSON ({error})"
        raise FormatError(f"{file} is {cause}. Copy or save it again.") from error
    with interpreting(folder):
        kind = manifest["format"].removeprefix("factorlens.")
        version = check_count("version", manifest["version"])
    if version > VERSIONS.get(kind, 0):
        readable = f"up to version {VERSIONS[kind]}" if kind in VERSIONS else "no such format"
        raise FormatError(
            f"{folder} is in a newer format ({kind!r}, version {version}), and this release "
            f"reads {readable}. Upgrade factorlens."
        )
    return kind, manifest


def _tensor_file(digest: str) -> str:
    return f"tensors-{digest[:16]}.safetensors"


def _packed(tensor: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
    # safetensors refuses views and tensors that share memory.
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


def _plain_number(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"A {type(value).__name__} cannot be saved as JSON.")
