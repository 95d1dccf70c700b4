"""Boundless DAS at the widths of language models."""

import pytest
import torch

import factorlens as fl
from factorlens.analysis.das.interventions import BoundlessRotation
from helpers import noise_like


@pytest.mark.parametrize(("boundary", "rank"), [(-1.0, 1), (5 / 64, 5)])
def test_the_rank_is_that_of_the_mask_above_a_thousand_dimensions(boundary, rank):
    start = torch.linalg.qr(noise_like(torch.empty(4096, 64))).Q
    rotation = BoundlessRotation(start, seed=0)
    rotation.intervention.intervention_boundaries.data.fill_(boundary)
    swapped = (rotation(start.T, [torch.eye(4096)] * 2, 1.0)[0] * start.T).sum(1)
    torch.testing.assert_close(swapped, (torch.arange(64) < rank).float(), atol=0.02, rtol=0)
    assert rotation.directions()[0].shape == (4096, rank)


@pytest.mark.parametrize("rank", [1, 5])
def test_it_learns_the_planted_rank_in_more_dimensions_than_it_rotates(rank):
    planted = torch.linalg.qr(noise_like(torch.empty(128, rank))).Q
    base, source = noise_like(torch.empty(2, 4000, 128), seed=1)

    def readout(activations):
        return (activations @ planted).tanh()

    found = fl.das_tensors(readout, base, source, readout(source), rank="boundless", controls=False)
    assert rank <= found.rank <= rank + 1
    assert found.subspace.angles(planted).max() < 5
