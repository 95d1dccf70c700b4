"""Public data sets, fetched once into the user's cache."""

import os
import shutil
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import factorlens as fl

_RETRIES = 2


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
    import pooch

    return Path(pooch.os_cache("factorlens"))


def fetch(download: Download, *, option: str = "data") -> Path:
    """The cached file. `option` is the argument through which a user can give a copy instead."""
    from filelock import FileLock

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
            f"and pass its path as {option}= or save it as {target}. The cause: {error}"
        ) from error
    return target


def _retrieve(download: Download, target: Path) -> None:
    """Only a whole, checked file ever gets the target's name."""
    import pooch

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
