"""The user's cache: public data sets, and tensors that take minutes to compute."""

import importlib
import os
import shutil
import sys
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import IO, NamedTuple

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
    served, unpacked = (target.with_name(f"{target.name}.{end}") for end in ("served", "unpacked"))
    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(),
        chunk_size=2**20,
        headers={"User-Agent": f"factorlens/{fl.__version__}"},  # some hosts refuse the default
    )
    source = pooch.Pooch(
        served.parent,
        base_url="",
        registry={served.name: download.checksum},
        urls={served.name: download.url},
        retry_if_failed=_RETRIES,
    )
    try:
        source.fetch(served.name, downloader=downloader)
        if download.member is None:
            served.replace(target)
            return
        with _open_member(served, download.member) as member, unpacked.open("wb") as copy:
            shutil.copyfileobj(member, copy)
        unpacked.replace(target)
    finally:
        served.unlink(missing_ok=True)
        unpacked.unlink(missing_ok=True)


@contextmanager
def _open_member(archive: Path, member: str) -> Iterator[IO[bytes]]:
    # Tar comes first, because a tar that ends with a zip inside it passes for a zip.
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for entry in tar:
                if PurePosixPath(entry.name).name == member and (file := tar.extractfile(entry)):
                    yield file
                    return
    else:
        with zipfile.ZipFile(archive) as zipped:
            for name in zipped.namelist():
                if PurePosixPath(name).name == member:
                    with zipped.open(name) as file:
                        yield file
                    return
    raise ValueError(f"the archive holds no {member}")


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
