import errno
import json
import os
import pickle
import sys

import pytest
import safetensors.torch
import torch

import factorlens as fl
from factorlens.core import storage
from helpers import KINDS, Shift, classification, regression, scrambled, tiny


@pytest.fixture
def saved(tmp_path):
    tiny("implicit").save(tmp_path / "model")
    return tmp_path / "model"


def edit_manifest(folder, change):
    manifest = json.loads((folder / "factorlens.json").read_text())
    change(manifest)
    (folder / "factorlens.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "task", [regression(bias=True, n_context=range(4, 7)), classification(item_seed=3)], ids=repr
)
def test_a_model_reloads_with_its_task(kind, task, tmp_path, monkeypatch):
    model = scrambled(tiny(kind, task, attn_only=True))
    model.save(tmp_path)
    load = fl.load  # its imports need pickle
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    loaded = load(tmp_path)
    assert not loaded.training
    assert loaded.cfg == model.cfg
    assert torch.equal(loaded(loaded.task.sample(3, seed=0)), model(task.sample(3, seed=0)))
    (file,) = tmp_path.glob("*.safetensors")
    assert safetensors.torch.load_file(file).keys() == model.state_dict().keys()


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        (Shift(), "is not registered"),
        (type("LinearRegression", (type(regression()),), {})(), "is not registered"),
        (classification(fixed_fraction=lambda step: 0.5), "cannot hold .fixed_fraction"),
    ],
)
def test_a_task_that_cannot_be_rebuilt_is_asked_for(task, reason, tmp_path):
    tiny("implicit", task).save(tmp_path)
    with pytest.raises(ValueError, match=f"{reason}.*task="):
        fl.load(tmp_path)
    assert fl.load(tmp_path, task=task).task is task


def test_a_task_of_other_shapes_is_refused(saved):
    with pytest.raises(ValueError, match="maps Continuous"):
        fl.load(saved, task=regression(dim=3))


def test_a_task_with_other_options_is_refused(tmp_path):
    tiny("gpt2", classification(held_out=0.05)).save(tmp_path)
    with pytest.raises(ValueError, match=r"held_out was 0\.05, and is now 0\.2"):
        fl.load(tmp_path, task=classification())


def test_code_that_a_file_names_is_not_imported(saved, tmp_path, monkeypatch):
    (tmp_path / "named_by_file.py").write_text("class Task: pass")
    monkeypatch.syspath_prepend(tmp_path)
    name = "named_by_file:Task"
    edit_manifest(saved, lambda m: m["model"]["task"].update({"name": name, "class_name": name}))
    with pytest.raises(ValueError, match="not installed"):
        fl.load(saved)
    assert "named_by_file" not in sys.modules


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_truncated_file_is_named(saved, pattern, share):
    (file,) = saved.glob(pattern)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(ValueError, match=f"{file.name} is truncated"):
        fl.load(saved)


def test_a_changed_weight_is_noticed(saved):
    (file,) = saved.glob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)
    with pytest.raises(ValueError, match="checksum is wrong"):
        fl.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=99), "newer format.*Upgrade"),
        (lambda m: m.update(format="factorlens.hologram"), "newer format.*Upgrade"),
        (lambda m: m["model"].update(kind="mamba"), "lacks. Upgrade"),
        (lambda m: m.pop("version"), "damaged.*version"),
        (lambda m: m["model"]["config"].pop("d_model"), "damaged.*d_model"),
        (lambda m: m["model"]["config"].update(n_layers=3), "damaged"),
        (lambda m: m["model"]["task"].pop("options"), "damaged.*options"),
        (lambda m: m["model"]["task"]["options"].update(noise=None), "rejects its saved options"),
        (lambda m: m["tensors"].update(sha256="../other"), "damaged.*checksum"),
    ],
)
def test_a_newer_or_damaged_manifest_is_named(saved, change, message):
    edit_manifest(saved, change)
    with pytest.raises(ValueError, match=message):
        fl.load(saved)


def test_missing_files_are_named(saved):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        fl.load(saved / "absent")
    next(saved.glob("*.safetensors")).unlink()
    with pytest.raises(ValueError, match="is missing"):
        fl.load(saved)


def test_another_model_is_overwritten_only_when_told(saved):
    other = tiny("implicit", seed=1)
    (saved / "notes.txt").write_text("mine")
    tiny("implicit").save(saved)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        other.save(saved)
    other.save(saved, overwrite=True)
    assert fl.load(saved).fingerprint() == other.fingerprint()
    assert sorted(file.suffix for file in saved.iterdir()) == [".json", ".safetensors", ".txt"]


@pytest.mark.parametrize("failing_write", [0, 1])
def test_a_full_disk_leaves_the_earlier_model_whole(saved, monkeypatch, failing_write):
    writes = iter(range(2))

    def fsync(descriptor):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    before = set(saved.iterdir())
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"Cannot write .* No space left"):
        tiny("implicit", seed=1).save(saved, overwrite=True)
    assert fl.load(saved).fingerprint() == tiny("implicit").fingerprint()
    assert set(saved.iterdir()) == before


def test_the_release_is_recorded_and_does_not_make_the_contents_others(tmp_path, monkeypatch):
    def save_and_read():
        storage.save(tmp_path, "job", {"a": (1, float("nan"))}, {}, overwrite=False)
        return json.loads((tmp_path / storage.MANIFEST).read_text())["written_by"]

    assert save_and_read() == fl.__version__
    monkeypatch.setattr(storage, "__version__", "9.0")
    assert save_and_read() == "9.0"


def test_an_old_model_whose_pairs_were_only_in_a_file_says_so(tmp_path):
    (file := tmp_path / "a.csv").write_text(
        "input,output\n" + "".join(f"w{n},v{n}\n" for n in range(20))
    )
    model = tiny("implicit", fl.make_task("text_relations", relations=file))
    record = model._describe()
    del record["task"]["data"]
    storage.save(tmp_path / "old", "model", record, model.state_dict(), overwrite=False)
    with pytest.warns(UserWarning, match="without its task's data"):
        fl.load(tmp_path / "old").save(tmp_path / "new")
    file.unlink()
    assert fl.load(tmp_path / "new").task.inputs == model.task.inputs
