"""Algorithms as users write them: with autograd, and with whole numbers as settings."""

import algorithm_models as known
import numpy as np
import pytest
import torch

import factorlens as fl
from helpers import regression

TASK = regression(dim=2, n_context=12)
QUICK = {"n_episodes": 64, "context_lengths": []}


def test_an_algorithm_may_use_autograd():
    def summarise(episodes):
        w = torch.zeros(len(episodes), 2, 1, requires_grad=True)
        (episodes.x_context @ w - episodes.y_context).square().mean(1).sum().backward()
        return {"w": w - w.grad / 2}

    def model(x, y, query):
        return (query * (x * y[..., None]).mean(1)).sum(-1)

    descent = fl.Algorithm("descent", summarise=summarise, answer=lambda own, x: x @ own["w"])
    with torch.inference_mode():
        found = fl.compare(known.running(model, TASK), TASK, algorithms=[descent], **QUICK)
    assert found.explained > 0.9999


@pytest.mark.parametrize("truth", [1, 6, 11])
def test_a_whole_number_is_tuned_among_whole_numbers(truth):
    kinds = set()

    def answer(variables, x_query, k):
        kinds.add(type(k))
        nearest = torch.cdist(x_query, variables["x"]).topk(k, largest=False).indices
        return variables["y"].mT.take_along_dim(nearest, 2).mean(-1)

    def model(x, y, query):
        order = np.linalg.norm(x - query[:, None], axis=-1).argsort(1)
        return np.take_along_axis(y, order[:, :truth], 1).mean(1)

    neighbours = fl.Algorithm("neighbours", answer=answer, settings={"k": 3})
    found = fl.compare(known.running(model, TASK), TASK, algorithms=[neighbours], **QUICK)
    assert found.settings["neighbours"] == {"k": truth}
    assert kinds == {int}


def test_a_real_number_that_is_written_as_one_can_still_fall_below_it():
    def answer(variables, x_query, penalty):
        x, y = variables["x"], variables["y"]
        return x_query @ torch.linalg.solve(x.mT @ x + penalty * torch.eye(2), x.mT @ y)

    ridge = fl.Algorithm("mine", answer=answer, settings={"penalty": 1})
    found = fl.compare(known.running(known.ridge(0.2), TASK), TASK, algorithms=[ridge], **QUICK)
    assert found.settings["mine"]["penalty"] == pytest.approx(0.2, rel=0.01)
    real = ridge.with_settings(penalty=0.5).with_settings(penalty=3)
    assert type(real.settings["penalty"]) is float
