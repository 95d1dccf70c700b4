"""Tensors that take minutes to compute, kept in the user's cache."""

import os
import warnings
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .downloads import cache_dir

_FORMAT = "1"


def read_cached(name: str) -> dict[str, Tensor] | None:
    """The tensors, or `None` if the file is missing, damaged or in another format."""
    with suppress(OSError, SafetensorError, TypeError), safe_open(_path(name), "pt") as file:
        # Without the copy, they would map the file and follow any change to it.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if file.metadata() == _metadata(tensors):
            return tensors
    return None


def read_or_compute(name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Of the jobs that ask together, as a sweep's do, one computes and the others wait."""
    from filelock import FileLock

    if (tensors := read_cached(name)) is not None:
        return tensors
    path = _path(name)
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # without a lock, work is only repeated
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{path}.lock"))
        if (tensors := read_cached(name)) is None:
            tensors = compute()
            _write(tensors, path)
    return tensors


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        save_file(tensors, partial, _metadata(tensors))
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        warnings.warn(
            f"Could not write {path}, so it will be computed again next time. Set "
            f"FACTORLENS_CACHE_DIR to a writable folder. The cause: {error}",
            stacklevel=2,
        )
    finally:
        with suppress(OSError):
            partial.unlink()


def _path(name: str) -> Path:
    return cache_dir() / f"{name}.safetensors"


def _metadata(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """safetensors itself notices a file that is cut short, but not one whose values changed."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.numpy().data, checksum)
    return {"format": _FORMAT, "crc32": str(checksum)}
