"""A fixed set stays the same when its run moves to another device."""

from contextlib import nullcontext, suppress

import pandas as pd
import pytest
from gpu.simulated_gpu import DEVICE, SimulatedGPU

import factorlens as fl
from factorlens.core import task as sampling
from helpers import tiny


@pytest.fixture(autouse=True)
def _gpu_with_a_stream_of_its_own(monkeypatch):
    seeded = sampling.seeded_generator

    def generator(seed, *purpose, device="cpu"):
        return seeded(seed + (str(device) != "cpu"), *purpose, device=device)

    monkeypatch.setattr(sampling, "seeded_generator", generator)


def train(device, out=None, stop_at=None):
    def stop(progress):
        if progress.step == stop_at:
            raise KeyboardInterrupt

    model = tiny("implicit", n_layers=1)
    options = {"steps": 4, "episodes": 4, "batch_size": 2, "checkpoint_every": 1, "progress": False}
    hardware = SimulatedGPU().installed() if device == DEVICE else nullcontext()
    with hardware, suppress(KeyboardInterrupt):
        return fl.train(model, model.task, device=device, out=out, callbacks=[stop], **options)


def test_a_set_that_began_on_the_cpu_is_still_drawn_there(tmp_path):
    train("cpu", tmp_path, stop_at=2)
    train(DEVICE, tmp_path, stop_at=3)
    resumed = train(DEVICE, tmp_path).history
    pd.testing.assert_frame_equal(resumed, train("cpu").history, rtol=1e-4)


def test_a_set_that_began_on_a_gpu_is_refused_where_it_would_differ(tmp_path):
    train(DEVICE, tmp_path, stop_at=2)
    with pytest.raises(FileExistsError, match="on a cuda device, and this cpu device"):
        train("cpu", tmp_path)
    finished = train(DEVICE, tmp_path).history
    assert train("cpu", tmp_path).history.equals(finished)
