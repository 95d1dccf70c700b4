"""A job's key does not depend on factorlens's own code, nor on where that code lies."""

import json
import shutil
import sys
from functools import partial, wraps

import pytest
import write_jobs
from write_release import FIXTURES

import factorlens as fl
from factorlens.experiments import diagnose
from factorlens.experiments.sweeps.job_keys import code_fingerprints, digest
from helpers import regression

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A folder of 0.1.0, in a package that has been rewritten since."""
    if sys.version_info[:2] != (3, 11):
        pytest.skip("a user's code has other bytecode here")
    monkeypatch.setattr(
        "factorlens.experiments.sweeps.jobs.Job.run", lambda job: pytest.fail("it ran")
    )
    for function in (diagnose._train_and_score, diagnose._metric):
        code = function.__code__
        monkeypatch.setattr(function, "__code__", code.replace(co_consts=(*code.co_consts, "new")))
    monkeypatch.setattr(fl.probe, "__defaults__", ("new",))
    monkeypatch.setattr(fl.Subspace, "__module__", "factorlens.elsewhere")
    return shutil.copytree(FIXTURES / "jobs-0.1.0", tmp_path / "jobs")


def test_diagnose_resumes_unless_the_users_task_has_changed(released):
    saved = json.loads(next(released.glob("seed0-model-*/finished/*.json")).read_text())
    found = write_jobs.diagnose(write_jobs.own_task(2), released)
    assert found.table["model"][0] == saved["job"]["measures"]["score"]
    with pytest.raises(FileExistsError, match="code changed"):
        write_jobs.diagnose(write_jobs.own_task(3), released)


def test_a_sweep_over_our_functions_resumes(released):
    scores = write_jobs.sweep(released).table["score"]
    assert scores.tolist() == ["probeSubspace", "das_tensorsSubspace"]


def test_jobs_with_no_code_of_the_user_outlive_a_change_of_python(monkeypatch):
    job = partial(diagnose._train_and_score, task=regression())
    recorded = code_fingerprints(job, {})[0]
    monkeypatch.setattr(sys, "version_info", (3, 99))
    assert recorded in code_fingerprints(job, {})


def test_our_functions_still_differ_from_each_other_and_from_a_users_wrapper():
    wrappers = [wraps(fl.probe)(lambda n=n: n) for n in (1, 2)]
    callbacks = [fl.track_scores(every=n) for n in (1, 2)]
    functions = [fl.probe, fl.das, fl.load, fl.wrap, *wrappers, *callbacks]
    assert len(set(map(digest, functions))) == len(functions)
