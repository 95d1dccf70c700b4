from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from time import sleep

import pytest
import torch

from factorlens_tasks._support import cache
from factorlens_tasks._support.cache import read_cached, read_or_compute


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "name.safetensors"


def compute():
    return {"values": torch.arange(100.0)}


def test_jobs_that_start_together_compute_once():
    calls, start = [], Barrier(4)

    def slowly():
        calls.append(sleep(0.1))
        return compute()

    def job(_):
        start.wait()
        return read_or_compute("name", slowly)

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(job, range(4))), [compute()] * 4)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-10],
        lambda content: content[:-10] + bytes(10),
        lambda content: content.replace(b"F32", b"I32"),
        lambda content: content.replace(b'"format":"1"', b'"format":"0"'),
    ],
)
def test_a_damaged_or_outdated_file_is_replaced(file, damage):
    read_or_compute("name", compute)
    file.write_bytes(damage(file.read_bytes()))
    assert read_cached("name") is None
    read_or_compute("name", compute)
    torch.testing.assert_close(read_cached("name"), compute())


def test_what_was_read_and_the_file_do_not_change_each_other(file):
    read_or_compute("name", compute)
    read_cached("name")["values"].zero_()
    held = read_cached("name")
    file.write_bytes(bytes(file.stat().st_size))
    torch.testing.assert_close(held, compute())


def test_an_unwritable_cache_only_warns(file):
    file.parent.write_text("a file, where the folder should be")
    with pytest.warns(UserWarning, match="FACTORLENS_CACHE_DIR"):
        torch.testing.assert_close(read_or_compute("name", compute), compute())


def test_a_write_that_fails_halfway_leaves_nothing(file, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(cache, "save_file", fill_the_disk)
    with pytest.warns(UserWarning, match="No space"):
        read_or_compute("name", compute)
    assert [each for each in file.parent.iterdir() if each.suffix != ".lock"] == []
