"""What each speed trick of CPU training gains. One that gains nothing should go."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

from bench_training import N_CONTEXT, time_a_step, train_ours

import factorlens as fl
from harness import print_ratios

SWITCHES = {
    "factorlens": nullcontext,
    "without the heap anchor": partial(
        patch, "factorlens.training.training_pass.HeapAnchor", lambda: None
    ),
    "with torch's GELU": partial(patch, "factorlens.models.nn.kernels._suits", lambda x: False),
    "with torch's matrix product": partial(
        patch, "factorlens.models.nn.kernels.is_amd_with_avx512", lambda: False
    ),
}


def run(setup):
    if setup.device.type != "cpu":
        return
    seconds = {name: [] for name in SWITCHES}
    for _ in range(setup.pick(3, 1)):
        for name, found in seconds.items():
            if setup.trial:
                found.append(a_step(name, setup.size, 2))
                continue
            # A process that has once had the anchor keeps its memory differently.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found.append(pool.submit(a_step, name, setup.size, 15).result())
    per_step = {name: statistics.median(found) for name, found in seconds.items()}
    print_ratios("A training step in fp32, without each trick", per_step)


def a_step(name, size, steps):
    task = fl.make_task("hidden_factor", items="code", n_context=N_CONTEXT)
    model = fl.make_model("gpt2", task, size="paper", **size)
    with SWITCHES[name]():
        return time_a_step(partial(train_ours, model, False, steps, "fp32"), steps)
