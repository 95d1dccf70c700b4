"""The job folders of an earlier release are found, and taken only when the user says so."""

import json
import shutil
from functools import wraps

import pytest
import write_jobs
from write_release import FIXTURES

import factorlens as fl
from factorlens.experiments.jobs import key_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.setattr("factorlens.experiments.jobs.Job.run", lambda job: pytest.fail("it ran"))
    return shutil.copytree(FIXTURES / "jobs-0.1.0", tmp_path / "jobs")


def test_diagnose_takes_them(released):
    saved = json.loads(next(released.glob("seed0-model-*/finished/*.json")).read_text())
    with pytest.raises(FileExistsError, match=r"earlier release.*accept_old=True"):
        write_jobs.diagnose(write_jobs.own_task(2), released)
    found = write_jobs.diagnose(write_jobs.own_task(2), released, accept_old=True)
    assert found.table["model"][0] == saved["job"]["measures"]["score"]


def test_a_sweep_over_functions_takes_them(released):
    with pytest.raises(FileExistsError, match="earlier release"):
        write_jobs.sweep(released)
    scores = write_jobs.sweep(released, accept_old=True).table["score"]
    assert scores.tolist() == ["probeSubspace", "das_tensorsSubspace"]


def test_another_functions_results_are_not_taken(released):
    with pytest.raises(pytest.fail.Exception, match="it ran"):
        fl.sweep(lambda analyse: 0, {"analyse": fl.probe}, out=released, workers=0, accept_old=True)


def test_our_functions_differ_from_each_other_and_from_a_users_wrapper():
    wrappers = [wraps(fl.probe)(lambda n=n: n) for n in (1, 2)]
    callbacks = [fl.track_scores(every=n) for n in (1, 2)]
    functions = [fl.probe, fl.das, fl.load, fl.wrap, *wrappers, *callbacks]
    assert len(set(map(key_of, functions))) == len(functions)
