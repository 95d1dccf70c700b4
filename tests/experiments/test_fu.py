from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import factorlens as fl
from factorlens.core.migrations import old_key
from factorlens.experiments.studies import measuring, report
from factorlens.experiments.studies import reproduce as studies
from factorlens.experiments.studies.fu import FU
from helpers import classification, write_treebank


@pytest.fixture
def quick(monkeypatch):
    """Few examples and few episodes."""
    for name in ("tangled", "tangled_long", "many_labels"):
        setting = FU.presets["cpu"][name]
        setting = replace(setting, task_options={**setting.task_options, "n_context": 4})
        monkeypatch.setitem(FU.presets["cpu"], name, setting)
    monkeypatch.setattr(measuring, "_ERASED_EPISODES", 128)
    for name, (score, own, controls) in measuring._SCORES.items():
        monkeypatch.setitem(measuring._SCORES, name, (score, own | {"n_episodes": 64}, controls))


@pytest.mark.slow
def test_every_study_runs_on_shared_runs(quick, tmp_path):
    trees = write_treebank(tmp_path)
    result = fl.reproduce("fu", steps=2, seeds=1, workers=0, out=tmp_path / "out", data=trees)
    assert result.failures.empty
    assert set(result.claims["figure"]) == set(FU.figures)
    assert set(result.claims["task"]) == {"tangled", "tangled_long", "many_labels", "sst"}
    assert set(result.claims["outcome"]) == {"not tested"}
    assert result.report.read_text(encoding="utf-8").count("<img") == 20

    table = result.table.set_index(["task", "model", "target"])
    assert table["formula_examples_3"]["tangled", "constructed", "accuracy"] > 0.25
    runs = map(fl.Run.load, (tmp_path / "out" / "runs").glob("*lstm*"))
    (run,) = (run for run in runs if run.model.task.fixed_fraction == 1)
    fixed = run.model.task.replace(test_fixed_fraction=1)
    direct = [fl.icl_score(each, fixed, n_episodes=64).score for each in run.snapshots.values()]
    row = table.loc["tangled", "lstm, D_fix", "icl_on_D_fix"]
    assert row[["step_0", "step_1", "step_2"]].tolist() == direct
    assert (row["mean"], row["change"]) == pytest.approx((np.mean(direct), direct[2] - direct[0]))


@pytest.mark.slow
def test_erasing_the_factors_does_harm_only_where_they_are_still_needed(monkeypatch):
    monkeypatch.setattr(measuring, "_ERASED_EPISODES", 128)
    model = fl.load("hidden-factor-fix-and-rnd")
    _, columns = measuring.measure_scores(model, model.task, "erased", None, 0, probed_layer=0)
    assert columns["harm"] > 0.2
    assert columns["layer_3"] > columns["layer_0"] + 0.5


@pytest.mark.parametrize(
    ("supplied", "expected"),
    [(1.0, {"raw input": 0.4, "raw input of supplied": 1.0}), (0.4, {"raw input": 0.4})],
)
def test_a_model_with_other_items_gets_a_baseline_of_its_own(supplied, expected):
    def seeds(*raw):
        return pd.DataFrame({"score": 0.9, "step_0": 0.5, "step_9": 0.9, "raw_input": raw})

    by_model = {"a": seeds(0.3, 0.5), "b": seeds(0.3, 0.5), "supplied": seeds(supplied, supplied)}
    ax = Figure().subplots()
    report._curves_panel(by_model, "step", "tangled", "in_weights", "accuracy").draw(ax)
    drawn = {line.get_label(): line.get_ydata()[0] for line in ax.lines}
    assert {k: v for k, v in drawn.items() if k.startswith("raw")} == pytest.approx(expected)


def test_readable_items_run_on_request_in_the_folders_of_earlier_releases():
    cpu, paper = FU.presets["cpu"], FU.presets["paper"]
    assert studies._choose_tasks(FU.figures, paper, None) == ["images", "code", "sst"]
    assert studies._choose_tasks(FU.figures, cpu, "images") == ["images"]
    recipes = [
        studies._recipe(FU, preset[task], "D_fix∧rnd", None)
        for preset in (cpu, paper)
        for task in ("images", "code", "sst")
    ]
    assert [old_key(recipe)[:6] for recipe in recipes] == [
        *("b5b2bf", "c4f7b8", "6bde71", "e53234", "e0819b", "21d45c")
    ]


def test_the_schedules_are_the_papers():
    def shares(model):
        recipe = studies._recipe(FU, FU.presets["cpu"]["code"], model, 1000)
        task = fl.make_task(recipe.task, **recipe.task_options)
        return [task.sample(1, step=step).extras["fixed_fraction"].item() for step in (0, 299, 300)]

    assert shares("D_rnd") == [0, 0, 0]
    assert shares("D_fix") == [1, 1, 1]
    assert shares("D_fix∧rnd") == [0.5, 0.5, 0.5]
    assert shares("D_fix→rnd at 30%") == [1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "layers"), [("D_fix∧rnd", 12), ("lstm, D_fix", 6)])
def test_the_paper_preset_has_the_papers_sizes_and_trains(model, layers):
    recipe = studies._recipe(FU, FU.presets["paper"]["images"], model, None)
    task = fl.make_task(recipe.task, **recipe.task_options)
    assert (task.options["items"], task.factor_sizes) == ("shapes3d", (10, 10, 10, 8, 4, 15))
    assert (task.x.width, task.n_context) == (768, 40)
    training = recipe.training
    assert (training["lr"], training["batch_size"], training["episodes"]) == (1e-4, 128, 10**5)
    assert training["steps"] == 60 * 782
    task = task.replace(items="code")
    built = fl.make_model(recipe.kind, task, **recipe.model_options)
    assert built.cfg.n_layers == layers
    run = fl.train(built, task, progress=False, **training | {"steps": 2, "batch_size": 2})
    assert np.isfinite(run.history["loss"]).all()


def test_a_data_path_for_no_data_set_or_for_two_is_refused(tmp_path):
    with pytest.raises(ValueError, match="reads no data"):
        fl.reproduce("fu-6", data=tmp_path, out=tmp_path)
    with pytest.raises(ValueError, match="one at a time"):
        fl.reproduce("fu", preset="paper", data=tmp_path, out=tmp_path)


@pytest.mark.long
@pytest.mark.slow
def test_mixing_in_the_fixed_mapping_teaches_random_mappings():
    accuracies = []
    for share in (0.5, 0):
        task = classification(factor_sizes=(5, 5, 5), n_context=20, fixed_fraction=share)
        model = fl.make_model("gpt2", task)
        fl.train(model, task, steps=2000, progress=False)
        accuracies.append(fl.evaluate(model, task, context_lengths=[]).score)
    assert accuracies[0] >= max(0.9, accuracies[1] + 0.5)
