"""Beliefs in any units, and of many states."""

import numpy as np
import pytest
import torch
from scipy.special import logsumexp, softmax

import factorlens as fl
from factorlens.core import sequences
from helpers import tiny


class Counts(fl.BeliefTask):
    """Pólya's urn, which keeps each colour's count in units of its own."""

    def __init__(self, units):
        super().__init__(n_tokens=2, prior=units, n_context=12)

    def update(self, belief, token):
        return belief + self.prior * torch.nn.functional.one_hot(token, 2)

    def next_token(self, belief):
        return torch.nn.functional.normalize(belief / self.prior, p=1, dim=-1)


@pytest.mark.parametrize("units", [(2**-40, 2**-40), (2**-30, 2**20), (2**30, 2**30)])
def test_counterfactuals_and_probes_do_not_depend_on_units(units):
    plain, scaled = Counts((1, 1)), Counts(units)
    usual, other = (each.counterfactuals(64, "belief", seed=0) for each in (plain, scaled))
    assert torch.equal(usual.source.x, other.source.x)
    assert (other.source.x_context != other.target.x_context).any(1).float().mean() > 0.7
    options = {"sites": "blocks.0.hook_resid_post", "n_episodes": 128, "controls": False}
    scores = [
        fl.probe(tiny("next_token", t), t, "belief", **options).score for t in (plain, scaled)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize(("n_tokens", "n_states"), [(2, 40), (40, 3)])
def test_the_filter_is_the_forward_algorithm_also_in_parts(n_tokens, n_states, monkeypatch):
    monkeypatch.setattr(sequences, "_NUMBERS_AT_ONCE", 50)
    table = np.random.default_rng(0).random((n_tokens, n_states, n_states)) ** 40
    table /= table.sum((0, 2))[None, :, None]
    task = fl.make_task(
        "hidden_markov", transitions=table, initial=np.eye(n_states)[0], n_context=4
    )
    tokens = task.sample(7, seed=0).x
    for row, found, predicted in zip(
        tokens, task.beliefs(tokens), task.predictive(tokens), strict=True
    ):
        logs = np.log(table[row[0], 0])
        for token in row[1:]:
            logs = logsumexp(logs[:, None] + np.log(table[token]), axis=0)
        assert found[-1].numpy() == pytest.approx(softmax(logs), abs=1e-6)
        assert predicted[-1].numpy() == pytest.approx(table.sum(2) @ softmax(logs), abs=1e-6)


def test_a_state_comes_back_from_odds_that_no_float_holds():
    coins = np.array([np.diag([0.9, 0.1]), np.diag([0.1, 0.9])])
    task = fl.make_task("hidden_markov", transitions=coins, initial=[0.5, 0.5])
    tokens = torch.tensor([[0] * 500 + [1] * 501, [0, 1] * 500 + [0]])
    assert task.beliefs(tokens)[:, -1, 1].tolist() == pytest.approx([0.9, 0.1], abs=1e-5)
