import shlex
import shutil
from pathlib import Path
from runpy import run_path

import pytest

import factorlens as fl
from factorlens.models import catalog
from helpers import ROOT, tiny

RECIPES = run_path(ROOT / "scripts" / "train_shipped.py")["RECIPES"]
NAME = "linear-regression-explicit"


@pytest.mark.parametrize("name", RECIPES)
def test_a_model_scores_what_it_records(name):
    record, model = fl.list_models().loc[name], fl.load(name)
    options = record[["split", "n_episodes", "seed"]].to_dict()
    result = fl.evaluate(model, model.task, context_lengths=[], **options)
    assert result.metric == record["metric"]
    # On another CPU, rounding may change a few answers that are nearly ties.
    tolerance = {"abs": 0.003} if result.metric == "accuracy" else {"rel": 0.003}
    measured = {"score": result.score, **result.controls}
    assert measured == pytest.approx(record[list(measured)].to_dict(), **tolerance)


@pytest.mark.parametrize("name", RECIPES)
def test_a_model_is_what_its_command_trains(name):
    record, recipe, model = fl.list_models().loc[name], RECIPES[name], fl.load(name)
    _, script, argument = shlex.split(record["command"])
    assert (ROOT / script).is_file()
    assert argument == name
    task = fl.make_task(recipe.task, **recipe.task_options)
    assert record["task"] == repr(model.task) == repr(task)
    assert record["kind"] == model.kind == recipe.kind
    assert model.cfg == fl.make_model(recipe.kind, task, **recipe.model_options).cfg


def test_they_are_all_listed_and_take_under_10_mb():
    folders = {each.name for each in catalog.FOLDER.iterdir() if each.is_dir()}
    assert set(fl.list_models().index) == folders == set(RECIPES)
    assert sum(file.stat().st_size for file in catalog.FOLDER.rglob("*")) < 10_000_000


def test_loading_writes_nothing(tmp_path, monkeypatch):
    installed = shutil.copytree(catalog.FOLDER, tmp_path / "trained")
    monkeypatch.setattr(catalog, "FOLDER", installed)
    monkeypatch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    for name in RECIPES:
        fl.load(name).task.sample(2, seed=0)
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")} == before


def test_a_folder_of_the_same_name_is_never_mixed_up_with_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    theirs, mine = fl.load(NAME), tiny("gpt2")
    mine.save(NAME)
    with pytest.raises(ValueError, match="both a shipped model and a folder") as refusal:
        fl.load(NAME)
    assert fl.load(refusal.value.args[0].split("'")[-2]).fingerprint() == theirs.fingerprint()
    for path in (f"./{NAME}", f"{NAME}/", Path(NAME)):
        assert fl.load(path).fingerprint() == mine.fingerprint()


@pytest.mark.parametrize("path", [f"./{NAME}", f"runs/{NAME}", Path(NAME)])
def test_a_missing_folder_does_not_fall_back_on_the_name(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        fl.load(path)


def test_a_typo_gets_the_near_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="Did you mean 'alchemy-explicit'"):
        fl.load("alchemy_explicit")
