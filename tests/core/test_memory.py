import pytest
import torch

import factorlens as fl
from factorlens.analysis.engine.runner import collect
from factorlens.core import checks
from helpers import regression, tiny

TASK = regression()
HUGE = 10**11


@pytest.mark.parametrize(
    "request_",
    [
        lambda model: TASK.sample(HUGE),
        lambda model: TASK.counterfactuals(HUGE, "w"),
        lambda model: fl.evaluate(model, TASK, n_episodes=HUGE),
        lambda model: fl.probe(model, TASK, "w", n_episodes=HUGE),
        lambda model: fl.das(model, TASK, "w", n_episodes=HUGE),
        lambda model: fl.audit(model, TASK, n_episodes=HUGE),
        lambda model: fl.patch(model, TASK, n_episodes=HUGE),
        lambda model: fl.steer(model, TASK, "w[0]", 1.0, n_episodes=HUGE),
        lambda model: fl.erase(model, TASK, "w", n_episodes=HUGE),
        lambda model: fl.train(model, TASK, batch_size=HUGE, progress=False),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size(request_):
    with pytest.raises(MemoryError, match=r"would need [\d,.]+ GB, and [\d,.]+ [GM]B is free"):
        request_(tiny("implicit"))


def test_the_size_named_is_that_of_the_activations(monkeypatch):
    monkeypatch.setattr(checks, "free_memory", lambda device: 10**8)
    model, site = tiny("implicit", d_mlp=4000), fl.Site("blocks.0.mlp.hook_post", "x")
    with pytest.raises(MemoryError, match=f"{2000 * 6 * 4000 * 4 // 10**6} MB, and 100 MB is free"):
        collect(model, TASK.sample(2000, seed=0), [site])


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_control_groups_limit_counts(line, file, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"3:cpu:/elsewhere\n{line}\n")
    monkeypatch.setattr(checks, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(checks, "_CGROUP_ROOT", tmp_path)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("max\n")
    assert checks.free_memory(torch.device("cpu")) > 0
    (tmp_path / file).write_text("1000000\n")
    assert checks.free_memory(torch.device("cpu")) == 0


def test_task_vectors_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(checks, "free_memory", lambda device: 5 * 10**7)
    site = fl.Site("blocks.0.mlp.hook_post", "x")
    with pytest.raises(MemoryError, match="96 MB"):
        fl.patch(tiny("implicit", d_mlp=4000), TASK, sites=site, n_episodes=2000)
