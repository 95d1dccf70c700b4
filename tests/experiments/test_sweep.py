import os
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
import torch
from scipy import stats

import factorlens as fl
from factorlens.experiments import jobs
from factorlens.experiments.diagnose import judge
from helpers import ROOT, Shift, regression, run_python, tiny

sweep = partial(fl.sweep, workers=0, progress=False)


def count_call(out):
    with (out / "calls").open("a") as file:
        file.write("x")


def calls(folder):
    return sorted(len(file.read_text()) for file in folder.glob("*/calls"))


def square(a, seed, out):
    count_call(out)
    return {"square": a * a + seed**2, "name": f"a is {a}"}


def test_the_table_has_a_row_for_each_seed_and_the_summary_their_t_interval():
    result = sweep(square, {"a": [1, 2], "seed": range(4)})
    assert result.table[["a", "seed", "square"]].to_numpy().tolist() == [
        [a, seed, a * a + seed**2] for a in (1, 2) for seed in range(4)
    ]
    assert result.failures.empty
    row = result.summary.set_index("a").loc[2]
    expected = stats.ttest_1samp([4, 5, 8, 13], 0).confidence_interval()
    assert (row["measure"], row["mean"], row["n_seeds"]) == ("square", 7.5, 4)
    assert (row["low"], row["high"]) == pytest.approx(tuple(expected))


def test_one_seed_has_no_interval():
    assert sweep(square, {"a": 1, "seed": 0}).summary[["low", "high"]].isna().all(axis=None)


@pytest.mark.filterwarnings("error::UserWarning")
def test_finished_jobs_are_never_redone_even_in_a_moved_folder_or_a_larger_grid(tmp_path):
    first = sweep(square, {"a": [1, 2], "seed": 0}, out=tmp_path / "here")
    (tmp_path / "here").rename(tmp_path / "there")
    second = sweep(square, {"seed": [0, 1], "a": [1, 2]}, out=tmp_path / "there")
    assert calls(tmp_path / "there") == [1, 1, 1, 1]
    pd.testing.assert_frame_equal(first.table, second.table[:2], check_like=True)


def test_a_failed_job_is_reported_and_retried_and_stops_no_other(tmp_path):
    def fragile(seed, out):
        count_call(out)
        if seed == 1 and not (tmp_path / "mended").exists():
            raise RuntimeError("no <b>luck</b>")
        return seed

    with pytest.warns(UserWarning, match="1 of 3 jobs failed.*no <b>luck"):
        result = sweep(fragile, {"seed": range(3)}, out=tmp_path)
    assert result.failures["seed"].tolist() == [1]
    assert result.summary[["mean", "n_seeds"]].to_numpy().tolist() == [[1, 2]]
    assert "in fragile" in next(tmp_path.glob("*/error.txt")).read_text()
    (tmp_path / "mended").touch()
    assert sweep(fragile, {"seed": range(3)}, out=tmp_path).failures.empty
    assert calls(tmp_path) == [1, 1, 2]
    assert not list(tmp_path.glob("*/error.txt"))


def test_values_that_differ_are_different_jobs(tmp_path):
    def schedule(switch):
        return lambda step: float(step < switch)

    values = [
        *(regression(), regression(noise=0.2), regression().with_latent_pool(4)),
        *(
            fl.make_task("hidden_factor", items="code", fixed_fraction=schedule(n))
            for n in (10, 20)
        ),
        *(tiny("implicit", seed=seed) for seed in (0, 1)),
        *(torch.zeros(2), torch.ones(2), (1, 2), {"a": 1}, {"a": 2}, "1", 1, True, None),
    ]
    result = sweep(lambda value: 0, {"value": values}, out=tmp_path)
    assert len(list(tmp_path.iterdir())) == len(result.summary) == len(values)


def test_bound_arguments_tell_jobs_apart_and_changed_code_is_refused(tmp_path):
    scores = [
        sweep(partial(square, a=a), {"seed": 0}, out=tmp_path).table["square"][0] for a in (2, 3)
    ]
    assert scores == [4, 9]
    sweep(lambda seed: 1, {"seed": 0}, out=tmp_path)
    with pytest.raises(FileExistsError, match=r"results for 1 of these jobs.*accept_old=True"):
        sweep(lambda seed: 2, {"seed": 0}, out=tmp_path)
    accepted = sweep(lambda seed: 2, {"seed": [0, 1]}, out=tmp_path, accept_old=True)
    assert accepted.table["score"].tolist() == [1, 2]


def test_results_become_columns_and_texts_stay_text():
    def evaluation(label):
        return fl.evaluate(tiny("implicit"), regression(), n_episodes=16)

    result = sweep(evaluation, {"label": "<i>x</i>"})
    assert result.table["reference"][0] == evaluation("").reference
    assert "&lt;i&gt;x" in result._repr_html_()
    assert "context_free" in repr(result)


@pytest.mark.parametrize(
    ("grid", "error", "message"),
    [
        ({"a": [1, 1], "seed": 0}, ValueError, "twice"),
        ({"a": [], "seed": 0}, ValueError, "no value for 'a'"),
        ({"a": 1, "seed": range(10**30)}, ValueError, "limit"),
        ({"a": range(1000), "seed": range(1000)}, ValueError, "number of jobs"),
        ({"a": 1, "seed": (0, 1)}, TypeError, r"Pass 'seed': \[0, 1\]"),
        ({"a": 1, "sed": 0}, TypeError, "does not take"),
        ({"a": object(), "seed": 0}, TypeError, "cannot tell one object from another"),
        ({"a": 1, "seed": 0, "out": "x"}, ValueError, "uses the name 'out'"),
    ],
)
def test_a_bad_grid_is_refused_before_any_job(grid, error, message, tmp_path):
    with pytest.raises(error, match=message):
        sweep(square, grid, out=tmp_path)
    assert not list(tmp_path.iterdir())


SCRIPT = """
import os, sys, time, factorlens as fl

class Offset(fl.Task):
    latents, x, y = {"c": fl.Continuous(1)}, fl.Continuous(1), fl.Continuous(1)
    def sample_latents(self, batch, draw): return {"c": draw.normal(batch, 1)}
    def sample_inputs(self, shape, latents, draw): return draw.normal(*shape, 1)
    def g(self, x, latents): return x + latents["c"][:, None]

def job(task, seed, out):
    start = time.time()
    if seed == 0:
        os._exit(1)
    model = fl.make_model("implicit", task, seed=seed, n_layers=1)
    loss = fl.train(model, task, steps=2, seed=seed, out=out, progress=False).history["loss"].sum()
    return {"loss": loss, "pid": os.getpid(), "start": start, "end": time.time()}

result = fl.sweep(job, {"task": Offset(), "seed": range(5)}, out=sys.argv[1], workers=2)
result.table.assign(parent=os.getpid()).to_csv(sys.argv[2])
"""


@pytest.mark.slow
def test_a_script_sweeps_its_own_task_on_a_bounded_pool_that_survives_a_crash(tmp_path):
    tables = []
    for _ in range(2):
        finished = run_python(SCRIPT, tmp_path / "jobs", tmp_path / "table.csv")
        assert finished.returncode == 0, finished.stderr
        assert "has changed" not in finished.stderr
        tables.append(pd.read_csv(tmp_path / "table.csv"))
    assert "process died" in tables[0]["error"][0]
    done = tables[0][1:]
    assert done["loss"].nunique() == 4
    assert (done["pid"] != done["parent"]).all()
    assert max(((done["start"] <= t) & (t < done["end"])).sum() for t in done["start"]) <= 2
    assert tables[1]["start"].equals(tables[0]["start"])


@pytest.mark.slow
def test_an_interrupt_ends_the_workers(tmp_path):
    script = """
import os, sys, time, factorlens as fl
def job(seed, out):
    (out / "partial").write_text(str(os.getpid()))
    (out / "partial").rename(out / "pid")
    time.sleep(600)
fl.sweep(job, {"seed": range(3)}, out=sys.argv[1], workers=1)
"""
    parent = subprocess.Popen(
        [sys.executable, "-c", script, tmp_path],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (started := list(tmp_path.glob("*/pid"))):
        assert parent.poll() is None
        time.sleep(0.1)
    parent.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in parent.communicate(timeout=120)[1]
    with pytest.raises(ProcessLookupError):
        os.kill(int(started[0].read_text()), 0)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.slow
def test_workers_end_when_the_sweep_is_killed(tmp_path):
    script = """
import sys, time, factorlens as fl
def job(seed, out):
    (out / "started").touch()
    time.sleep(600)
fl.sweep(job, {"seed": range(3)}, out=sys.argv[1], workers=1)
"""
    parent = psutil.Popen([sys.executable, "-c", script, tmp_path], stderr=subprocess.DEVNULL)
    while not list(tmp_path.glob("*/started")):
        assert parent.poll() is None
        time.sleep(0.1)
    children = parent.children(recursive=True)
    parent.kill()
    _, left = psutil.wait_procs([parent, *children], timeout=10)
    left = [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
    for each in left:
        each.kill()
    assert children
    assert not left


@pytest.mark.parametrize(
    ("visible", "count", "given"),
    [(None, 3, ["0", "1", "2", "0"]), ("5, GPU-ab", 2, ["5", "GPU-ab"] * 2), ("", 0, [None] * 4)],
)
def test_workers_are_spread_over_the_visible_gpus(monkeypatch, visible, count, given):
    started = []

    def executor(size, env):
        assert float(env["LOKY_MAX_MEMORY_LEAK_SIZE"]) > 1e15
        started.append(env.get("CUDA_VISIBLE_DEVICES"))
        threads = ThreadPoolExecutor(size)
        return SimpleNamespace(submit=threads.submit, shutdown=lambda **_: threads.shutdown())

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(jobs.loky, "ProcessPoolExecutor", executor)
    monkeypatch.setattr(jobs.loky, "cpu_count", lambda: 64)
    assert sweep(lambda seed: seed, {"seed": range(9)}, workers=4).failures.empty
    assert started == given
    assert jobs.default_workers() == (2 * count or 8)


def test_objects_that_differ_are_different_jobs(tmp_path):
    class Experiment:
        def __init__(self, lr):
            self.lr = lr

        def __call__(self, value):
            return self.lr

    for function in (Experiment(1), Experiment(2), Experiment(3).__call__, Experiment(4).__call__):
        assert sweep(function, {"value": 0}, out=tmp_path).table["score"][0] == function(0)
    models = [tiny("implicit", act_fn=name) for name in ("relu", "gelu")]
    sizes = ({"a": 3, "b": 5}, {"b": 5, "a": 3})
    tasks = [fl.make_task("hidden_factor", items="code", factor_sizes=each) for each in sizes]
    assert len(sweep(Experiment(1), {"value": [*models, *tasks]}).summary) == 4


CONFIG = {"lr": 1}


def test_a_changed_global_or_task_class_is_refused(tmp_path, monkeypatch):
    def make_task(version):
        class Base(Shift):
            __init__ = [lambda self: None, lambda self: vars(self).update(k=10)][version]

        return type("Mine", (Base,), {})()

    def job(task):
        return CONFIG["lr"]

    sweep(job, {"task": make_task(0)}, out=tmp_path)
    with warnings.catch_warnings(action="error"):
        sweep(job, {"task": make_task(0)}, out=tmp_path)
    with pytest.raises(FileExistsError, match="has changed"):
        sweep(job, {"task": make_task(1)}, out=tmp_path)
    monkeypatch.setitem(CONFIG, "lr", 2)
    with pytest.raises(FileExistsError, match="CONFIG has changed"):
        sweep(job, {"task": make_task(0)}, out=tmp_path)


NOTEBOOK = """
import types
import torch
import factorlens as fl
from helpers import Shift
from outsiders import Regressor

class Mine(Shift):
    def g(self, x, latents):
        return x

class Config:
    steps = 10

config, names = Config(), types.SimpleNamespace(lr=1)
mixed = {"steps": 10, "loss": torch.nn.MSELoss(), "other": object()}
net, task = Regressor(), Mine()
wrapped = fl.wrap(Regressor(), Shift(), to_tokens=lambda e: (e.x, e.y), to_predictions=abs)

def job(task):
    return len([Mine().sample(2), task.sample(2), config, names, mixed, net, wrapped])
"""


@pytest.mark.parametrize(
    "edit",
    [
        "class Mine(Shift): n_context = 5",
        "Config.steps = 11",
        "config.steps = 11",
        "names.lr = 2",
        "mixed['steps'] = 11",
        "net = Regressor()",
        "next(wrapped.model.parameters()).data += 1",
        "task.n_context = 5",
    ],
)
def test_an_edit_in_a_notebook_is_refused(edit, tmp_path):
    cells = {"__name__": "notebook"}
    exec(NOTEBOOK, cells)
    again = partial(sweep, cells["job"], {"task": cells["task"]}, out=tmp_path)
    with warnings.catch_warnings(action="error"):
        assert again().table.equals(again().table)
    exec(edit, cells)
    with pytest.raises(FileExistsError, match="accept_old"):
        again()


def test_jobs_in_this_process_do_not_share_their_arguments():
    def grow(model, seed):
        return model.unembed.b_U.data.add_(1).item()

    grid = {"model": tiny("implicit"), "seed": range(3)}
    assert sweep(grow, grid).table["score"].tolist() == [1, 1, 1]


def test_das_gives_its_effect():
    model = fl.make_model("planted", regression(), roles=("used", "unused"))
    result = fl.das(model, model.task, "w[0]", rank=1, n_episodes=128, steps=5)
    assert result.effect is not None
    assert sweep(lambda seed: result, {"seed": 0}).table["effect"][0] == result.effect
    assert sweep(lambda seed: {"w": result}, {"seed": 0}).table["w_effect"][0] == result.effect


def test_an_audit_gives_its_findings_and_the_scores_behind_them():
    audit = fl.load(ROOT / "tests/fixtures/release-0.1.0/audit")
    name, verdict = next(iter(audit.verdicts.items()))
    row = sweep(lambda seed: audit, {"seed": 0}).table.iloc[0]
    assert row[f"{name}_decodable"] == verdict.decodable
    assert row[f"{name}_probe"] == verdict.probe.score
    assert row["evaluation_context_free"] == audit.evaluation.controls["context_free"]
    row = sweep(lambda seed: {"a": {"b": verdict}}, {"seed": 0}).table.iloc[0]
    assert row["a_b_probe"] == verdict.probe.score


def test_a_diagnosis_and_a_run_become_columns():
    errors = {"model": [0.4, 0.6], "known_latent": 0.3, "true_latent": 0.0, "context_free": 1.0}
    found = judge(pd.DataFrame({"seed": [0, 1], **errors}), "mse", "test", 0.25, {})
    run = fl.Run.load(ROOT / "tests/fixtures/release-0.1.0/run")
    row = sweep(lambda seed: {"d": found, "r": run}, {"seed": 0}).table.iloc[0]
    assert (row["d_fails"], row["d_model"]) == (1, 0.5)
    assert row["r_last_loss"] == run.history["loss"].tolist()[-1]
