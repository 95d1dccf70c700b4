import hashlib
import itertools
import shutil
import sys

import h5py
import numpy as np
import pytest
import torch

import factorlens as fl
from factorlens_tasks.hidden_factor import images as shapes3d_file
from factorlens_tasks.hidden_factor import vae

HUES = np.arange(10) / 10
VALUES = (HUES, HUES, HUES, np.linspace(0.75, 1.25, 8), range(4), np.linspace(-30, 30, 15))
WRITTEN = [0, 7, 14_999, 15_000, 15_001, 479_999]


@pytest.fixture(autouse=True)
def _no_download(monkeypatch):
    monkeypatch.setattr(shapes3d_file, "fetch", lambda _: pytest.fail("a download began"))


def real(path):
    return fl.make_task("hidden_factor", items="shapes3d", data=path)._embedder


def read(path, *rows):
    return real(path).images(torch.tensor(rows))


@pytest.fixture(scope="module")
def labels():
    return np.array(list(itertools.product(*VALUES)))


def write(path, labels, *, shape=(480_000, 64, 64, 3), dtype="uint8", rows=()):
    with h5py.File(path, "w") as file:
        images = file.create_dataset(
            "images", shape, dtype, chunks=(15_000, 4, 4, 1), compression="gzip"
        )
        for row in rows:
            images[row, 4:8, 8:16] = expected(row)[4:8, 8:16]
        if labels is not None:
            file["labels"] = labels
    return path


def expected(row):
    """Black but for one patch, so that most chunks need not be written."""
    image = np.zeros((64, 64, 3), np.uint8)
    if row in WRITTEN:
        image[4:8, 8:16] = np.random.default_rng(row).integers(256, size=(4, 8, 3))
    return image


@pytest.fixture(scope="module")
def good(tmp_path_factory, labels):
    return write(tmp_path_factory.mktemp("shapes") / "3dshapes.h5", labels, rows=WRITTEN)


@pytest.fixture
def reads(monkeypatch):
    spans, get = [], h5py.Dataset.__getitem__

    def spy(self, rows):
        if self.name == "/images":
            spans.append((rows.start // 15_000, (rows.stop - 1) // 15_000))
        return get(self, rows)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", spy)
    return spans


def test_rows_come_in_the_order_asked_and_each_block_is_read_once(good, reads):
    rows = [479_999, 15_000, 7, 14_999, 7, 200_000, 0, 15_001]
    images = read(good, *rows)
    np.testing.assert_array_equal(images, np.stack([expected(row) for row in rows]))
    assert reads == [(0, 0), (1, 1), (13, 13), (31, 31)]


def test_the_file_goes_through_the_encoder(good):
    encoder = vae.load_encoder(vae.train_encoder(read(good, 0, 7, 8), dim=4, steps=2, seed=0))
    marked, black, also_black = encoder.embed(read(good, 15_000, 9, 300_000))
    torch.testing.assert_close(black, also_black)
    assert not torch.allclose(marked, black)


def test_without_a_path_the_checksummed_download_is_read_but_only_for_pixels(good, monkeypatch):
    source, asked = real(None), []
    assert source.identity().startswith("sha256:0a0f6ed98baff276")
    monkeypatch.setattr(shapes3d_file, "fetch", lambda download: asked.append(download) or good)
    np.testing.assert_array_equal(read(None, 7)[0], expected(7))
    assert [download.checksum for download in asked] == [source.identity()]


def test_a_task_refuses_a_file_that_changed_after_it_was_first_used(good, tmp_path):
    path = shutil.copy(good, tmp_path / "copy.h5")
    task = fl.make_task("hidden_factor", items="shapes3d", data=path)
    digest = task._data_digest()
    with path.open("ab") as file:
        file.write(b"0")
    assert task.replace(n_context=3)._data_digest() == digest
    with pytest.raises(ValueError, match="has changed since this task first read it"):
        task.replace(n_context=3).sample(1)


def test_a_copy_has_the_same_identity_until_it_is_edited(good, tmp_path):
    copy = shutil.copy(good, tmp_path)
    checksum = f"sha256:{hashlib.sha256(good.read_bytes()).hexdigest()}"
    assert real(copy).identity() == real(good).identity() == checksum
    with h5py.File(copy, "r+") as file:
        file["images"][100_000, 0, 0, 0] = 1
    assert real(copy).identity() != checksum


def swap_rows(labels):
    labels[[300_000, 300_001]] = labels[[300_001, 300_000]]
    return labels


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (swap_rows, "C order.*orientation is -25.7143 in row 300000"),
        (lambda labels: labels[::-1], "C order.*floor_hue is 0.9 in row 0"),
        (lambda labels: labels[:, [1, 0, 2, 3, 4, 5]], "C order.*floor_hue is 0.1 in row 4800"),
        (lambda labels: labels[:, [0, 1, 2, 4, 3, 5]], "C order.*scale is"),
        (lambda labels: np.where(labels == 30, np.nan, labels), "orientation is nan"),
        (lambda labels: labels[:1000], r"not 3D Shapes.*shape \(1000, 6\)"),
        (lambda labels: np.zeros(labels.shape, "S1"), "numeric 'labels'"),
        (lambda labels: None, "not 3D Shapes.* and None"),
    ],
)
def test_labels_that_do_not_follow_the_row_number_are_refused(tmp_path, labels, spoil, message):
    with pytest.raises(ValueError, match=message):
        read(write(tmp_path / "bad.h5", spoil(labels.copy())), 0)


@pytest.mark.parametrize(
    ("layout", "message"),
    [({"shape": (480_000, 32, 32, 3)}, "32, 32"), ({"dtype": "f4"}, "has uint8.*f4")],
)
def test_images_of_another_layout_are_refused(tmp_path, labels, layout, message):
    with pytest.raises(ValueError, match=message):
        read(write(tmp_path / "bad.h5", labels, **layout), 0)


@pytest.mark.parametrize("damage", ["empty", "web page", "cut short", "bad chunk"])
def test_a_damaged_file_is_named(good, tmp_path, damage):
    content = good.read_bytes()
    with h5py.File(good) as file:
        start = file["images"].id.get_chunk_info(0).byte_offset
    (path := tmp_path / "damaged.h5").write_bytes(
        {
            "empty": b"",
            "web page": b"<html>Not found</html>",
            "cut short": content[: len(content) // 2],
            "bad chunk": content[:start] + bytes(20) + content[start + 20 :],
        }[damage]
    )
    with pytest.raises(OSError, match=r"Could not read .*damaged\.h5"):
        read(path, 0)


@pytest.mark.parametrize("name", ["missing.h5", "."])
def test_a_wrong_path_is_reported_on_first_use(tmp_path, name):
    source = real(tmp_path / name)
    for use in (source.identity, lambda: source.images(torch.tensor([0]))):
        with pytest.raises(FileNotFoundError, match="data="):
            use()


def test_without_h5py_the_extra_is_named_before_any_download(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"factorlens-icl\[shapes3d\]"):
        read(None, 0)
