"""The processes against enumeration of hidden paths, and against closed forms."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sequence_models import Urn

import factorlens as fl
from helpers import GOLDEN_MEAN, tiny

CYCLE = [[[0, 0.9, 0], [0, 0, 0.5], [0, 0, 0]], [[0, 0.1, 0], [0, 0, 0.5], [1, 0, 0]]]
TWO_COINS = [[[0.9, 0], [0, 0.1]], [[0.1, 0], [0, 0.9]]]


def small_hidden_markov(folder):
    return {"transitions": GOLDEN_MEAN}


def by_enumeration(table, initial, tokens):
    """The joint probability of these tokens and each last state, summed over all paths."""
    joint = np.zeros(len(initial))
    for path in itertools.product(range(len(initial)), repeat=len(tokens) + 1):
        steps = (table[token][a][b] for token, a, b in zip(tokens, path, path[1:], strict=False))
        joint[path[-1]] += initial[path[0]] * np.prod(list(steps))
    return joint


def assert_exact(task, table, initial, length=3):
    tokens = task.sample(3, n_context=length - 1, seed=0).x
    beliefs, predictive = task.beliefs(tokens), task.predictive(tokens)
    for row, end in itertools.product(range(3), range(length)):
        joint = by_enumeration(table, initial, tokens[row, : end + 1].tolist())
        following = np.einsum("f,kft->k", joint, np.array(table))
        assert beliefs[row, end].tolist() == pytest.approx(joint / joint.sum(), abs=1e-6)
        assert predictive[row, end].tolist() == pytest.approx(following / joint.sum(), abs=1e-6)


def test_mess3_is_the_published_process():
    table = np.zeros((3, 3, 3))
    for token, a, b in np.ndindex(3, 3, 3):
        table[token, a, b] = (0.9 if a == b else 0.05) * (0.85 if token == b else 0.075)
    assert_exact(fl.make_task("mess3"), table, [1 / 3] * 3, length=4)


def test_rrxor_is_the_published_process():
    table = np.zeros((2, 5, 5))
    table[[0, 1, 0, 1, 0, 1], [0, 0, 1, 1, 2, 2], [1, 2, 4, 3, 3, 4]] = 0.5
    table[[1, 0], [3, 4], 0] = 1
    task = fl.make_task("rrxor")
    assert_exact(task, table, [1 / 3, *[1 / 6] * 4])
    x = task.sample(50, n_context=29, seed=0).x
    is_xor = x[:, :-2] ^ x[:, 1:-1] == x[:, 2:]
    assert torch.stack([is_xor[:, phase::3].all(1) for phase in range(3)]).any(0).all()


@given(st.integers(0, 2**31), st.integers(2, 3), st.integers(1, 3))
def test_any_process_has_the_posterior_of_enumeration(seed, n_tokens, n_states):
    random = np.random.default_rng(seed)
    table = random.random((n_tokens, n_states, n_states)) * (random.random(n_states) < 0.8)
    table *= random.random(table.shape) < 0.6
    table[0, range(n_states), random.integers(n_states, size=n_states)] += 0.1
    table /= table.sum((0, 2))[:, None]
    initial = random.dirichlet(np.ones(n_states))
    assert_exact(fl.make_task("hidden_markov", transitions=table, initial=initial), table, initial)


@pytest.mark.parametrize(
    ("table", "initial"), [(CYCLE, [1 / 3] * 3), (GOLDEN_MEAN, [2 / 3, 1 / 3])]
)
def test_sequences_have_the_law_of_the_hidden_chain(table, initial):
    task, n = fl.make_task("hidden_markov", transitions=table), 20_000
    assert task.prior.tolist() == pytest.approx(initial)
    episodes = task.sample(n, n_context=2, seed=0)
    counts = Counter(map(tuple, torch.cat([episodes.x, episodes.y_query], 1).tolist()))
    chances = {s: by_enumeration(table, initial, s).sum() for s in np.ndindex(2, 2, 2, 2)}
    possible = [each for each in chances if chances[each]]
    assert set(counts) == set(possible) != set(chances)
    found = stats.chisquare([counts[s] for s in possible], [n * chances[s] for s in possible])
    assert found.pvalue > 0.001
    torch.testing.assert_close(episodes.latents["belief"], task.beliefs(episodes.x)[:, 1])


def test_a_state_comes_back_from_thousands_of_tokens_against_it():
    with pytest.warns(UserWarning, match="several stationary"):
        task = fl.make_task("hidden_markov", transitions=TWO_COINS)
    beliefs = task.beliefs(torch.tensor([[0] * 1000 + [1] * 1001]))[0]
    assert beliefs[999].tolist() == [1, 0]
    assert beliefs[-1].tolist() == pytest.approx([0.1, 0.9])
    long = task.sample(4, n_context=1000, seed=0)
    torch.testing.assert_close(long.latents["belief"], task.posterior(long)["belief"])


def test_a_process_is_saved_with_its_model(tmp_path):
    for given_as in (torch.tensor, np.array, list):
        task = fl.make_task("hidden_markov", transitions=given_as(CYCLE), initial=np.eye(3)[1])
        tiny("next_token", task).save(tmp_path, overwrite=True)
        loaded = fl.load(tmp_path).task
        assert torch.equal(loaded.transitions, task.transitions)
        assert loaded.prior.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transitions": [[0.5, 0.5], [0.5, 0.5]]}, r"needs \[token, from, to\]"),
        ({"transitions": np.array(GOLDEN_MEAN).transpose(0, 2, 1)}, "seem to be swapped"),
        ({"transitions": np.ones((2, 2, 2)) / 2}, "adds up to 2"),
        ({"transitions": [[[1.5]], [[-0.5]]]}, "no probability"),
        ({"transitions": [[[np.nan]], [[1]]]}, "no probability"),
        ({"transitions": [[[1], [0, 1]]]}, "equal lengths"),
        ({"transitions": GOLDEN_MEAN, "initial": [1, 1]}, "add up to 1"),
    ],
)
def test_a_wrong_table_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fl.make_task("hidden_markov", **options)


def test_an_impossible_sequence_has_no_belief():
    with pytest.raises(ValueError, match="token 2 of sequence 1"):
        fl.make_task("hidden_markov", transitions=GOLDEN_MEAN).beliefs(
            torch.tensor([[0, 1, 0], [1, 0, 0]])
        )


@pytest.mark.parametrize("name", ["mess3", "rrxor"])
def test_a_counterfactual_is_another_prefix_with_the_same_continuation(name):
    task = fl.make_task(name)
    base, source, target = task.counterfactuals(200, "belief", n_query=3, seed=0)
    assert torch.equal(base.x_query, target.x_query)
    assert not torch.equal(source.x_query, target.x_query)
    assert (base.x_context != target.x_context).any(1).float().mean() > 0.9
    for each in (base, source, target):  # `predictive` raises if the sequence is impossible
        torch.testing.assert_close(each.extras[task.ANSWERS], task.predictive(each.x)[:, -3:])
        assert torch.equal(each.x[:, 1:], each.y[:, :-1])
    torch.testing.assert_close(task.posterior(source), task.posterior(target))
    # Only in RRXOR do several prefixes give one belief.
    has_other_tokens = (source.x_context != target.x_context).any(1).float().mean()
    assert has_other_tokens > 0.8 if name == "rrxor" else has_other_tokens < 0.05
    with pytest.raises(ValueError, match="cannot be swapped alone"):
        task.counterfactuals(2, "belief[0]")


def test_a_users_filter_gives_laplaces_rule():
    tokens = Urn().sample(5500, seed=0).x
    laplace = (tokens.cumsum(1) + 1) / torch.arange(3, 13)
    torch.testing.assert_close(Urn().predictive(tokens)[..., 1], laplace)
    assert stats.chisquare(tokens.sum(1).bincount()).pvalue > 0.01  # every total is as likely


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"next_token": lambda self, belief: belief}, "add up to 1"),
        ({"update": lambda self, belief, token: belief[:, 0]}, "update has shape"),
        ({"update": lambda self, belief, token: belief.add_(1)}, "in place"),
    ],
)
def test_a_users_mistakes_are_named(methods, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        type("Mine", (Urn,), methods)()


@pytest.mark.parametrize("concentration", [0.3, 1.0])
def test_a_markov_chains_posterior_is_the_weighted_mean_of_its_prior(concentration):
    task = fl.make_task("markov_chain", concentration=concentration)
    prior = task.sample(200_000, n_context=0, seed=0).latents["transitions"].double()
    assert stats.kstest(prior[:5000, 0, 0], "beta", (concentration, 2 * concentration))[1] > 0.01
    episodes = task.sample(3, n_context=4, seed=1)
    for row, x in enumerate(episodes.x):
        weights = prior[:, x[:-1], x[1:]].prod(1)
        mean = torch.einsum("n,nft->ft", weights / weights.sum(), prior).float()
        for found in (task.posterior(episodes)["transitions"], task.beliefs(episodes.x)[:, -1]):
            torch.testing.assert_close(found[row], mean, atol=0.015, rtol=0)
        torch.testing.assert_close(
            task.reference(episodes)[row, 0].exp(), mean[x[-1]], atol=0.015, rtol=0
        )


def test_a_markov_chain_follows_its_transitions():
    task = fl.make_task("markov_chain", concentration=5, n_context=4000)
    episodes = task.sample(4, seed=0)
    torch.testing.assert_close(task.posterior(episodes), episodes.latents, atol=0.06, rtol=0)
    sparse = fl.make_task("markov_chain", concentration=1e-3).sample(100, seed=0)
    torch.testing.assert_close(sparse.latents["transitions"].sum(-1), torch.ones(100, 3))


def test_a_markov_counterfactual_is_scored_against_the_new_chain():
    task = fl.make_task("markov_chain", n_context=8)
    _, source, target = task.counterfactuals(16, "transitions[1]", seed=0)
    rows = source.latents["transitions"][range(16), target.x_query[:, 0]]
    assert task.score(rows.log()[:, None], target).max() == 0
    assert task.score(task.reference(target), target).min() > 0
    with pytest.raises(ValueError, match="whole distribution"):
        task.counterfactuals(16, "transitions[1, 1]", seed=0)
