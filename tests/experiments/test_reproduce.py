import re
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import factorlens as fl
from factorlens import cli
from factorlens.experiments.studies import reproduce as studies
from factorlens.experiments.studies.measuring import measure_job
from factorlens.experiments.studies.mittal import MITTAL
from factorlens.experiments.studies.study import judge_claims
from helpers import ROOT

FIGURES = ["2a", "2b", "2c", "3a", "3b", "3c", "3d"]
PAPER_RUNS = {
    (comparison.setting, model)
    for figure in MITTAL.figures.values()
    for comparison in figure.comparisons
    for model in comparison.models
}


@pytest.fixture
def cells(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).poisson(4.0, (660, 6)), columns=list("ABCDEF"))
    table["perturbation"] = ["control", *(f"KO{number}" for number in range(10))] * 60
    table.to_csv(tmp_path / "cells.csv", index=False)
    return tmp_path / "cells.csv"


@pytest.fixture(autouse=True)
def _few_episodes(monkeypatch):
    measure = studies.measure_job

    def measure_job(*, options, out, **others):
        return measure(options={**options, "n_episodes": 32}, out=out, **others)

    monkeypatch.setattr(studies, "measure_job", measure_job)


def run(name, out, **options):
    return fl.reproduce(name, **{"steps": 2, "seeds": 1, "workers": 0, "out": out} | options)


def test_with_no_name_the_studies_are_listed(capsys):
    mittal = ["mittal", *(f"mittal-{number}" for number in FIGURES)]
    mittal += ["mittal-queries", "mittal-mechanisms"]
    fu = ["fu", *(f"fu-{number}" for number in ("1", "4", "5a", "5b", "6", "7", "10b", "10c"))]
    assert list(fl.reproduce()) == [*mittal, *fu, "fu-erase", "fu-supply"]
    assert cli.main(["reproduce"]) == 0
    listed = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert dict(listed) == fl.reproduce()


def test_the_published_figures_pass_every_rule_that_we_judge_ours_by():
    judged = 0
    for figure in MITTAL.figures.values():
        for claim in figure.claims:
            published = MITTAL.published.get((claim.setting, figure.analysis, claim.target), {})
            if published.keys() >= set(claim.models):
                assert claim.rule.effect(*(published[model] for model in claim.models)) > 0, claim
                judged += 1
    assert judged >= 20


@pytest.mark.parametrize(
    ("decoder_error", "mlp_upper_end", "outcome"),
    [
        (0.05, 0.1, "held"),
        (0.2, 0.1, "did not hold"),
        (0.05, 2.1, "not tested"),
        (None, 0.1, "not tested"),
        (0.1, 0.1, "too close to call"),
    ],
)
def test_a_claim_is_judged_only_if_its_models_beat_the_context_free_baseline(
    decoder_error, mlp_upper_end, outcome
):
    rows = [
        ("known_decoder", "validation", 0.01, 0.02),
        ("explicit_mlp", "validation", 0.05, mlp_upper_end),
        ("known_decoder", "ood", decoder_error, decoder_error and decoder_error + 0.01),
        ("explicit_mlp", "ood", 1.0, 1.01),
    ]
    table = pd.DataFrame(rows, columns=["model", "target", "score", "high"]).assign(
        task="linear_regression",
        analysis="evaluate",
        metric="mse",
        low=lambda t: t["score"] - 0.01,
        context_free=2.0,
    )
    table = table.merge(pd.DataFrame({"seed": range(3)}), how="cross")
    (claim,) = judge_claims(
        MITTAL._replace(figures={"3a": MITTAL.figures["3a"]}), table
    ).itertuples()
    assert (claim.outcome, claim.published) == (outcome, "0.013 / 0.186")


@pytest.mark.slow
def test_studies_share_their_runs_and_write_tables_figures_and_a_report(tmp_path):
    first = run("mittal-2a", tmp_path, tasks="linear_regression")
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("runs/*/factorlens.json")}
    second = run("mittal-3a", tmp_path, tasks="linear_regression")
    assert (len(written), len(list(tmp_path.glob("runs/*")))) == (3, 4)
    assert all(file.stat().st_mtime_ns == time for file, time in written.items())
    assert first.table["score"].tolist() == second.table["score"][:6].tolist()

    model = fl.load(next(tmp_path.glob("runs/*known_decoder*")))
    direct = fl.evaluate(model.to("cpu"), model.task, split="ood", n_episodes=32, n_query=8)
    assert second.table["score"].iloc[-1] == pytest.approx(direct.score, rel=1e-4)
    shutil.rmtree(next(tmp_path.glob("runs/*known_decoder*")))
    assert run("mittal-3a", tmp_path, tasks="linear_regression").table.equals(second.table)
    assert len(list(tmp_path.glob("runs/*"))) == 4
    assert set(second.claims["outcome"]) == {"not tested"}
    folder = second.report.parent
    assert pd.read_csv(folder / "table.csv")["score"].tolist() == pytest.approx(
        second.table["score"]
    )
    assert len(list(folder.glob("figures/*.png"))) == second.report.read_text().count("<img") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task"),
    [("mittal-3b", "sinusoid"), ("mittal-3c", "raven_authors"), ("mittal-3d", "alchemy")],
)
def test_each_kind_of_study_runs(name, task, tmp_path):
    result = run(name, tmp_path, tasks=task)
    assert result.failures.empty
    if name == "mittal-3d":
        implicit = result.table.query("model == 'implicit' and analysis == 'das'")
        assert {"null", "ceiling", "isolation", "layer_0", "layer_3"} <= set(implicit)


@pytest.mark.slow
def test_only_a_shared_query_lets_a_swap_carry_the_implicit_models_answer(tmp_path):
    recipe = studies._recipe(MITTAL, MITTAL.presets["cpu"]["alchemy"], "implicit", None)
    fl.load("alchemy-implicit").save(recipe.folder(tmp_path / "jobs", 0))

    def measured(analysis, **fewer):
        options = {**MITTAL.presets["cpu"]["alchemy"].analyses[analysis], **fewer}
        job = {"recipe": recipe, "seed": 0, "weights": "", "out": tmp_path / "jobs" / "one"}
        return measure_job(analysis=analysis, target="potion_map", options=options, **job)

    fewer = {"n_episodes": 128, "steps": 30}
    assert measured("das", controls=False, **fewer)["score"] > 0.5
    assert measured("das_other_queries", controls=False, **fewer)["score"] < 0.1
    assert measured("audit", **fewer)["mechanism"] in ("distributed", "None")


@pytest.mark.slow
def test_the_command_uses_local_data_and_reports_data_that_it_cannot_read(cells, tmp_path, capsys):
    command = ["reproduce", "mittal-2c", "--task", "gene_expression", "--steps", "2"]
    command += ["--seeds", "1", "--workers", "0", "--out", str(tmp_path), "--data"]
    assert cli.main([*command, str(cells)]) == 0
    cells.write_text(cells.read_text().replace("4,", "5,"))
    assert cli.main([*command, str(cells)]) == 0
    assert cli.main([*command, str(cells.rename(tmp_path / "moved.csv"))]) == 0
    assert len(list(tmp_path.glob("runs/*"))) == 6
    assert len(list(tmp_path.rglob("report.html"))) == 2
    (tmp_path / "<b>.csv").write_text("a,b\n1,2\n")
    assert cli.main([*command, str(tmp_path / "<b>.csv")]) == 1
    assert "column" in capsys.readouterr().err
    assert cli.main([*command, str(tmp_path / "absent.csv")]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("setting", list(MITTAL.presets["paper"]))
def test_the_paper_preset_has_the_papers_sizes_and_trains(setting, cells, tmp_path):
    adjusted = studies._adjust(MITTAL.presets["paper"][setting], cells, None)
    for model in sorted(model for task, model in PAPER_RUNS if task == setting):
        recipe = studies._recipe(MITTAL, adjusted, model, None)
        task = fl.make_task(recipe.task, **recipe.task_options)
        built = fl.make_model(recipe.kind, task, **recipe.model_options)
        layers = 8 if model == "implicit" else 0 if "known_latent" in model else 4
        assert (built.cfg.n_layers, built.cfg.d_model, built.cfg.d_mlp) == (layers, 256, 512)
        assert (recipe.training["lr"], recipe.training["batch_size"]) == (1e-4, 128)
        run = fl.train(
            built, task, progress=False, **{**recipe.training, "steps": 2, "batch_size": 2}
        )
        assert run.settings.optimizer == "adamw"
        assert run.settings.weight_decay == 0
        assert np.isfinite(run.history["loss"]).all()


def test_a_failed_run_is_reported_and_the_rest_is_still_written(tmp_path, monkeypatch, capsys):
    def train_job(*, recipe, seed, out, real=studies.train_job):
        if recipe.kind == "implicit":
            raise RuntimeError("no <b>luck</b>")
        return real(recipe=recipe, seed=seed, out=out)

    monkeypatch.setattr(studies, "train_job", train_job)
    command = ["reproduce", "mittal-2a", "--task", "mlp_regression", "--steps", "2"]
    assert cli.main([*command, "--workers", "0", "--out", str(tmp_path)]) == 1
    assert "no result for implicit" in capsys.readouterr().err
    page = next(tmp_path.rglob("report.html")).read_text(encoding="utf-8")
    assert "no &lt;b&gt;luck" in page
    assert page.count("<img") == 2


@pytest.mark.parametrize("name", studies._PAPERS)
def test_the_docs_list_and_count_every_claim(name):
    page = (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")
    outcomes = [
        line
        for line in page.splitlines()
        if line.endswith(("held |", "hold** |", "tested |", "call |"))
    ]
    paper = studies._PAPERS[name]
    usual = studies._choose_tasks(paper.figures, paper.presets["cpu"], None)
    claims = [claim for figure in paper.figures.values() for claim in figure.claims]
    assert len(outcomes) == sum(claim.setting in usual for claim in claims)

    n = Counter(line.split("|")[-2].strip(" *") for line in outcomes)
    counted = f"{len(outcomes)} claims"
    tally = f"with three seeds, {n['held']} held, {n['did not hold']} did not"
    rest = f"{n['too close to call']} were too close to call, and {n['not tested']} were not tested"
    assert f"{counted} that were run {tally}, {rest}" in page
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    figures = (counted.split()[0], n["held"], n["did not hold"])  # in any words
    assert re.search(r"\b{}\D+{}\D+{}\b".format(*figures), readme)


@pytest.mark.slow
def test_results_of_another_version_are_taken_only_when_asked_for(tmp_path, monkeypatch, capsys):
    command = ["reproduce", "mittal-2a", "--task", "linear_regression", "--steps", "1"]
    command += ["--seeds", "1", "--workers", "0", "--out", str(tmp_path)]

    def written(pattern):
        return {file: file.stat().st_mtime_ns for file in tmp_path.glob(pattern)}

    monkeypatch.setattr(studies, "write_study", lambda *given, **named: None)
    assert cli.main(command) == 0
    runs, jobs = written("runs/*/*.json"), written("jobs/*/finished/*")
    monkeypatch.setattr("factorlens.training.digests.package_digest", lambda name: "edited")
    assert cli.main(command) == 1
    assert re.search("code of factorlens has changed.*--accept-old", capsys.readouterr().err)
    assert cli.main([*command, "--accept-old"]) == 0
    assert written("jobs/*/finished/*") == jobs
    shutil.rmtree(tmp_path / "jobs")
    assert cli.main(command) == 1
    assert cli.main([*command, "--accept-old"]) == 0
    assert written("runs/*/*.json") == runs
