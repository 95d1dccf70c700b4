"""Most tests here run twice: on a simulated GPU, and, marked `gpu`, on a real one.

FACTORLENS_TEST_DEVICE names the real one. With `cpu`, it checks the tests' own code.
"""

import os
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from gpu.simulated_gpu import DEVICE
from gpu.simulated_graphs import Graphs, simulated_graphs

import factorlens as fl
from helpers import GOLDEN_MEAN, write_treebank

REAL = torch.device(os.environ.get("FACTORLENS_TEST_DEVICE", "cuda"))
ON_REAL = pytest.param("real", marks=[pytest.mark.gpu] if REAL.type == "cuda" else [])


class GPU(NamedTuple):
    device: torch.device
    never_waiting: Callable
    is_real: bool
    graphs: Graphs


@contextmanager
def _never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=["simulated", ON_REAL])
def gpu(request):
    if request.param == "real":
        with Graphs().counting(torch.cuda.CUDAGraph) as graphs:
            yield GPU(REAL, _never_waiting if REAL.type == "cuda" else nullcontext, True, graphs)
    else:
        with simulated_graphs() as (simulated, graphs):
            yield GPU(DEVICE, simulated.never_waiting, False, graphs)


@pytest.fixture(params=[ON_REAL])
def real_device():
    return REAL


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    """Every registered task by name, with small made-up data where it needs some."""
    cells = tmp_path_factory.mktemp("genes") / "cells.csv"
    counts = np.random.default_rng(0).poisson(4.0, (330, 6))
    table = pd.DataFrame(counts, columns=[f"GENE{number}" for number in range(6)])
    table["perturbation"] = ["control", *(f"KO{number}" for number in range(10))] * 30
    table.to_csv(cells, index=False)
    options = {
        "gene_expression": {"data": cells},
        "hidden_factor": {"items": "code", "factor_sizes": (3, 4, 5)},
        "hidden_markov": {"transitions": GOLDEN_MEAN},
        "sst": {"data": write_treebank(tmp_path_factory.mktemp("trees"))},
        "text_relations": {
            "relations": {n: [(f"w{x}", f"{n}{x}") for x in range(40)] for n in "ab"}
        },
    }
    made = {n: fl.make_task(n, n_context=(4, 6), **options.get(n, {})) for n in fl.list_tasks()}
    for task in made.values():
        task.sample(1, seed=0)  # tables are slow to build under the simulated GPU
    return made
