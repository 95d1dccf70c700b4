"""Most tests here run twice: on a simulated GPU, and, marked `gpu`, on a real one.

FACTORLENS_TEST_DEVICE names the real one. With `cpu`, it checks the tests' own code.
"""

import os
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import pytest
import torch
from gpu.simulated_gpu import DEVICE
from gpu.simulated_graphs import Graphs, simulated_graphs
from small_tasks import small_task

import factorlens as fl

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
    made = {n: small_task(n, tmp_path_factory.mktemp(n), (4, 6)) for n in fl.list_tasks()}
    for task in made.values():
        task.sample(1, seed=0)  # tables are slow to build under the simulated GPU
    return made
