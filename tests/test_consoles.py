"""Output on Windows, where a redirected console is in cp1252."""

import io
import sys
from pathlib import Path

import pandas as pd

import factorlens as fl
from factorlens import cli
from factorlens.experiments.studies import reproduce

COLUMNS = ["claim", "figure", "task", "target", "published", "ours", "outcome"]


def study(report):
    claims = pd.DataFrame([["D_fix∧rnd beats D_fix→rnd", *"abcdef"]], columns=COLUMNS)
    table = pd.DataFrame(columns=["task", "model", "error"])
    return fl.StudyResult(table, table, claims, Path(report))


def test_a_study_prints():
    assert b"D_fix&rnd beats D_fix->rnd" in str(study("report.html")).encode("cp1252")


def test_the_command_escapes_what_the_console_lacks(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    monkeypatch.setattr(reproduce, "reproduce", lambda **options: study("Łódź"))
    assert cli.main(["reproduce", "fu"]) == 0
    assert rb"Report: \u0141" in console.buffer.getvalue()
