import pytest

import factorlens as fl
from factorlens.cli import main
from factorlens.experiments.demo import run_demo
from factorlens.report.text import format_score
from helpers import tiny


@pytest.mark.long
@pytest.mark.slow
def test_the_demo_finds_w_at_the_bottleneck(tmp_path, capsys):
    findings = run_demo(tmp_path, steps=1500, seed=0, overwrite=False)
    printed = capsys.readouterr().out
    page = (tmp_path / "comparison.html").read_text(encoding="utf-8")
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    for sentence in ("That was learned", "It can be swapped apart"):
        assert printed.count(sentence) == report.count(sentence) == 2
    assert printed.count("and answers from there") == 2
    assert report.count("and answers from there") == 4  # in the verdicts, and in all findings
    for found in findings.values():
        assert found.evaluation.score <= 1.25 * found.evaluation.reference
        assert format_score(found.evaluation.score, "mse") in printed
        assert format_score(found.swapping.effect, "effect") in page

    run, _, probing, _ = findings["explicit_mlp"]
    assert probing.probes["hook_bottleneck"].score(run.model, run.model.task).score >= 0.98
    options = {"sites": "hook_bottleneck", "rank": 2, "controls": ["null"]}
    swapping = fl.das(run.model, run.model.task, "w[0]", **options)
    assert swapping.score >= 0.95
    assert swapping.score - swapping.null >= 0.5


def test_the_command_reports_errors_in_one_line(tmp_path, capsys):
    tiny("implicit").save(tmp_path / "implicit")
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main(["demo", "--out", str(tmp_path), "--steps", "0"]) == 1
    assert capsys.readouterr().err == "factorlens: steps must be at least 1, got 0.\n"
