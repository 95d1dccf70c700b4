"""The script's own logic. `check_gpu.py --rehearse` tries the whole, and takes minutes."""

import json
import re
import sys
import tomllib
from runpy import run_path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

import factorlens as fl
from helpers import ROOT

script = SimpleNamespace(**run_path(ROOT / "scripts" / "check_gpu.py"))
# What docs/gpu.md asks of the machine, of all that pyproject.toml does.
USUAL = """accelerate cloudpickle einops filelock huggingface-hub jaxtyping jinja2 matplotlib numpy
pandas psutil safetensors scikit-learn scipy torch tqdm transformers"""
ENDLESS = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid, flush=True)
time.sleep(99)
"""


def run_part(part, programs, out, monkeypatch, minutes=1):
    commands = [[sys.executable, "-S", "-c", each] for each in programs]
    monkeypatch.setitem(script.run_part.__globals__, "commands_of", lambda *given: commands)
    passed = script.run_part(part, SimpleNamespace(out=out, minutes=minutes), None, {})
    return passed, (out / f"{part}.log").read_text().splitlines()


def outcomes(out):
    return {n: e["outcome"] for n, e in json.loads((out / "summary.json").read_text()).items()}


def test_every_dependency_is_carried_or_usual():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    there = {each.partition("==")[0] for each in script.CARRIED} | set(USUAL.split())
    assert {re.match(r"[\w-]+", each)[0] for each in needed} <= there


def test_missing_wheels_are_named_with_the_command_that_fetches_them(tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)no wheel of chardet.*--fetch"):
        script.install(tmp_path, tmp_path)


def test_a_failure_is_recorded_beside_earlier_parts_and_stops_nothing(tmp_path, monkeypatch):
    assert run_part("tests", ["pass"], tmp_path, monkeypatch)[0]
    passed, log = run_part("compiled", ["1 / 0", "print(6 * 7)"], tmp_path, monkeypatch)
    assert (passed, log[-1]) == (False, "42")
    assert outcomes(tmp_path) == {"tests": "passed", "compiled": "failed"}


@pytest.mark.slow
@pytest.mark.parametrize(("part", "is_fine"), [("tests", False), ("paper", True)])
def test_a_part_that_runs_out_of_time_leaves_no_process(part, is_fine, tmp_path, monkeypatch):
    monkeypatch.setitem(script.run_part.__globals__, "SECONDS_TO_STOP", 1)
    passed, log = run_part(part, [ENDLESS, "print(6 * 7)"], tmp_path, monkeypatch, minutes=0.04)
    assert (passed, outcomes(tmp_path)) == (is_fine, {part: "out of time"})
    assert "42" not in log
    child = next(int(line) for line in log if line.isdigit())
    left = [each for each in psutil.process_iter() if each.pid == child]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(left, 1)[1])


@pytest.mark.parametrize(
    ("named", "parts"),
    [
        ([], ["tests", "agreement", "training", "analyses", "large", "compiled", "paper"]),
        (["figure-1", "training", "tests"], ["tests", "training", "figure-1"]),
    ],
)
def test_the_figure_runs_only_when_named_and_then_last(named, parts, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", *named])
    assert script.parse().parts == parts


@pytest.mark.slow
def test_the_figures_scores_are_written_after_each_run(tmp_path, monkeypatch):
    figure, table = run_path(ROOT / "tests" / "gpu" / "fu_figure_1.py"), tmp_path / "scores.csv"
    train, started = fl.train, []

    def train_once(*arguments, **options):
        started.append(options["out"])
        if len(started) == 2:
            raise KeyboardInterrupt
        return train(*arguments, **options)

    monkeypatch.setattr(fl, "train", train_once)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), str(table), "--items=tangled", "--trial"])
    with pytest.raises(KeyboardInterrupt):
        figure["main"]()
    assert pd.read_csv(table)[["model", "step"]].values.tolist() == [["D_rnd", n] for n in range(3)]
    figure["main"]()
    assert list(pd.read_csv(table)["model"]) == 3 * ["D_rnd"] + 3 * ["D_fix∧rnd"]
