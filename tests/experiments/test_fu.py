from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import factorlens as fl
from factorlens.experiments import reproduce as studies
from factorlens.experiments import score_curves
from factorlens.experiments.claims import judge_claims
from factorlens.experiments.fu import FU
from helpers import classification, write_treebank


@pytest.fixture
def quick(monkeypatch):
    """Code items, few examples and few episodes."""
    options = {"factor_sizes": (4, 4, 4), "items": "code", "n_context": 4}
    for name in ("images", "code"):
        setting = replace(FU.presets["cpu"][name], task_options=options)
        monkeypatch.setitem(FU.presets["cpu"], name, setting)
    for name, (score, own) in score_curves._SCORES.items():
        monkeypatch.setitem(score_curves._SCORES, name, (score, own | {"n_episodes": 64}))


@pytest.mark.slow
def test_every_study_runs_on_shared_runs(quick, tmp_path):
    trees = write_treebank(tmp_path)
    result = fl.reproduce("fu", steps=2, seeds=1, workers=0, out=tmp_path / "out", data=trees)
    assert result.failures.empty
    assert len(result.claims) == sum(len(figure.claims) for figure in FU.figures.values())
    assert result.report.read_text(encoding="utf-8").count("<img") == 13

    table = result.table.set_index(["task", "model", "target"])
    assert table["formula_examples_3"]["images", "constructed", "accuracy"] > 0.25
    for folder in (tmp_path / "out" / "runs").glob("*lstm*"):
        run = fl.Run.load(folder)
        fixed = run.model.task.replace(test_fixed_fraction=1)
        direct = [fl.icl_score(each, fixed, n_episodes=64).score for each in run.snapshots.values()]
    row = table.loc["images", "lstm, D_fix", "icl_on_D_fix"]
    assert row[["step_0", "step_1", "step_2"]].tolist() == direct
    assert (row["mean"], row["change"]) == pytest.approx((np.mean(direct), direct[2] - direct[0]))


def test_a_claim_about_a_change_is_judged_on_that_change():
    def outcomes(change, start=0.5):
        row = {"task": "images", "model": "D_fix", "analysis": "scores", "target": "in_weights"}
        row |= {"metric": "accuracy", "step_0": start, "score": 0.9, "low": 0.89, "high": 0.91}
        row |= {"change": change, "change_low": change - 0.01, "change_high": change + 0.01}
        claims = judge_claims(FU, {"4": FU.figures["4"]}, pd.DataFrame([row]))
        return claims["outcome"][claims["outcome"] != "not tested"].tolist()

    found = [outcomes(change) for change in (0.2, 0.05, 0.0)]
    assert found == [["held"], ["too close to call"], ["did not hold"]]
    assert outcomes(0.0, start=0.99) == []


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
