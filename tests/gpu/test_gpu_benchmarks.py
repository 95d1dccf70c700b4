import re
from importlib import import_module

import pytest
import run
from gpu.simulated_gpu import DEVICE, SimulatedGPU

from harness import Setup
from helpers import ROOT


@pytest.mark.long
@pytest.mark.parametrize("name", ["training", "das", "probes"])
def test_a_benchmark_does_not_mix_devices(name, capsys):
    benchmark = import_module(f"bench_{name}")
    with SimulatedGPU().installed():
        benchmark.run(Setup(DEVICE, trial=True))
    assert "times ours" in capsys.readouterr().out


def test_every_gpu_test_is_run_and_only_their_files_are_collected(monkeypatch):
    others = set((ROOT / "tests").rglob("test_*.py")) - set((ROOT / "tests" / "gpu").iterdir())
    marked = {file for file in others if re.search(r"mark\.gpu", file.read_text(encoding="utf-8"))}
    monkeypatch.setattr(run, "find_spec", lambda name: True)
    assert set(run.gpu_test_files()) == {ROOT / "tests" / "gpu", *marked}
    monkeypatch.setattr(run, "find_spec", lambda name: None)
    left_out = marked - set(run.gpu_test_files())
    assert [file.name for file in left_out] == ["test_gene_expression.py"]
