"""The user's cache: public data sets, and tensors that take minutes to compute."""

import importlib
import os
import shutil
import sys
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, NamedTuple

import pooch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

import factorlens as fl

_RETRIES = 2
_FORMAT = "1"


class Download(NamedTuple):
    """A file on the web.

    Attributes:
        url: Where it is.
        name: Its name in the cache.
        checksum: Of what the URL serves, as `"sha256:..."` or `"md5:..."`, if one is known.
        member: If the URL serves a tar or zip archive, the wanted file's name, without folders.
    """

    url: str
    name: str
    checksum: str | None = None
    member: str | None = None


def cache_dir() -> Path:
    """The user's cache folder, or `FACTORLENS_CACHE_DIR`. It may not exist yet."""
    if chosen := os.environ.get("FACTORLENS_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(pooch.os_cache("factorlens"))


def fetch(download: Download) -> Path:
    """The cached file."""
    target = cache_dir() / download.name
    if target.is_file():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):  # the jobs of a sweep start together
            if not target.is_file():
                _retrieve(download, target)
    except (OSError, ValueError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        unpack = f" take {download.member} out of the archive," if download.member else ""
        raise OSError(
            f"Could not download {download.name}. Get it from {download.url} yourself,{unpack} "
            f"and pass its path as data= or save it as {target}. The cause: {error}"
        ) from error
    return target


def _retrieve(download: Download, target: Path) -> None:
    """Only a whole, checked file ever gets the target's name."""
    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(),
        chunk_size=2**20,
        headers={"User-Agent": f"factorlens/{fl.__version__}"},  # some hosts refuse the default
    )
    with TemporaryDirectory(dir=target.parent) as folder:
        source = pooch.Pooch(folder, base_url="", retry_if_failed=_RETRIES)
        source.registry["served"], source.urls["served"] = download.checksum, download.url
        served = Path(source.fetch("served", downloader=downloader))
        (_unpacked(served, download.member) if download.member else served).replace(target)


def _unpacked(path: Path, member: str) -> Path:
    is_tar = tarfile.is_tarfile(path)  # a tar that ends with a zip inside it passes for a zip too
    archive: Any = tarfile.TarFile.open(path) if is_tar else zipfile.ZipFile(path)
    with archive, path.with_name(member).open("wb") as copy:
        names = archive.getnames() if is_tar else archive.namelist()
        if not (found := [name for name in names if PurePosixPath(name).name == member]):
            raise ValueError(f"the archive holds no {member}")
        shutil.copyfileobj((archive.extractfile if is_tar else archive.open)(found[0]), copy)
    return path.with_name(member)


def read_cached(name: str) -> dict[str, Tensor] | None:
    """The tensors, or `None` if the file is missing, damaged or in another format."""
    path = cache_dir() / f"{name}.safetensors"
    with suppress(OSError, SafetensorError, TypeError), safe_open(path, "pt") as file:
        # Without the copy, they would map the file and follow any change to it.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if file.metadata() == _metadata(tensors):
            return tensors
    return None


def read_or_compute(name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Of the jobs that ask together, as a sweep's do, one computes and the others wait."""
    if (tensors := read_cached(name)) is not None:
        return tensors
    path = cache_dir() / f"{name}.safetensors"
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # without a lock, work is only repeated
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{path}.lock"))
        if (tensors := read_cached(name)) is None:
            tensors = compute()
            _write(tensors, path)
    return tensors


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        with TemporaryDirectory(dir=path.parent) as folder:
            save_file(tensors, partial := Path(folder, path.name), _metadata(tensors))
            partial.replace(path)
    except (OSError, SafetensorError) as error:
        warnings.warn(
            f"Could not write {path}, so it will be computed again next time. Set "
            f"FACTORLENS_CACHE_DIR to a writable folder. The cause: {error}",
            stacklevel=2,
        )


def _metadata(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """safetensors itself notices a file that is cut short, but not one whose values changed."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.numpy().data, checksum)
    return {"format": _FORMAT, "crc32": str(checksum)}


def import_extra(module: str, extra: str, what: str) -> ModuleType:
    """A package that only some data sets need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        install = f"pip install 'factorlens-icl[{extra}]'"
        raise ImportError(f"Reading {what} needs {module}: {install}.") from error
