import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import factorlens as fl
from helpers import classification, tiny

sizes = st.lists(st.integers(2, 4), min_size=2, max_size=3)


def small_hidden_factor(folder):
    return {"items": "code", "factor_sizes": (3, 4, 5)}


def factor_values(episodes):
    return torch.stack(list(episodes.factors.values()), dim=-1)


def items_of(task, split):
    values = factor_values(task.sample(400, split=split, seed=0))
    return set(map(tuple, values.flatten(0, 1).tolist()))


def share_fixed(episodes):
    mapping = episodes.latents["mapping"]
    return float((mapping == torch.arange(mapping.shape[1])).all(-1).float().mean())


@pytest.mark.filterwarnings("ignore:On the .* held-out items")
@given(sizes, st.integers(0, 100))
def test_labels_permute_the_hidden_factors_own_values(factor_sizes, seed):
    episodes = classification(factor_sizes=factor_sizes).sample(8, seed=seed)
    for one in episodes:
        factor, mapping = int(one.latents["factor"]), one.latents["mapping"][0]
        size = factor_sizes[factor]
        assert sorted(mapping[:size].tolist()) == list(range(size))
        assert torch.equal(one.y, mapping[one.factors[f"factor_{factor}"]])


@pytest.mark.filterwarnings("ignore:On the .* held-out items")
@given(sizes, st.integers(0, 5), st.sampled_from([0, 0.3, 1]), st.integers(0, 100))
def test_the_posterior_equals_a_sum_over_every_hypothesis(factor_sizes, n_context, fixed, seed):
    task = classification(factor_sizes=factor_sizes, fixed_fraction=fixed, n_context=n_context)
    episodes, n_labels = task.sample(1, seed=seed), max(factor_sizes)
    values, labels = factor_values(episodes)[0].tolist(), episodes.y_context[0].tolist()
    factors, answers = torch.zeros(len(factor_sizes)), torch.zeros(n_labels)
    mappings = torch.zeros(n_labels, n_labels)
    for factor, size in enumerate(factor_sizes):
        for order in itertools.permutations(range(size)):
            prior = (1 - fixed) / math.factorial(size) + fixed * (order == tuple(range(size)))
            if [order[item[factor]] for item in values[:-1]] == labels:
                factors[factor] += prior
                answers[order[values[-1][factor]]] += prior
                mappings[range(n_labels), [*order, *range(size, n_labels)]] += prior
    total, posterior = factors.sum(), task.posterior(episodes)
    torch.testing.assert_close(posterior["factor"][0], factors / total)
    torch.testing.assert_close(posterior["mapping"][0], mappings / total)
    torch.testing.assert_close(task.reference(episodes)[0, 0].exp(), answers / total)


def test_an_impossible_context_is_refused():
    task = classification(n_context=30)
    episodes = task.sample(2, seed=0)
    with pytest.raises(ValueError, match="No factor and mapping"):
        task.reference(replace(episodes, y_context=episodes.y_context * 0))


def test_the_fixed_share_applies_to_training_alone():
    task = classification(factor_sizes=(12, 12), fixed_fraction=0.25)
    assert share_fixed(task.sample(4000, seed=0)) == pytest.approx(0.25, abs=0.03)
    for split in ("validation", "test"):
        assert share_fixed(task.sample(200, split=split, seed=0)) == 0
        assert share_fixed(task.replace(test_fixed_fraction=1).sample(200, split=split)) == 1


def test_the_fixed_share_can_follow_the_step():
    task = classification(factor_sizes=(8, 8), fixed_fraction=lambda step: step < 10)
    assert [share_fixed(task.sample(50, step=step, seed=0)) for step in (9, 10)] == [1, 0]
    with pytest.raises(ValueError, match="step="):
        task.sample(4)


def test_a_switch_is_an_option_that_a_saved_model_keeps(tmp_path):
    task = classification(factor_sizes=(8, 8), fixed_fraction=1, fixed_until=10)
    tiny("gpt2", task).save(tmp_path)
    task = fl.load(tmp_path).task
    assert [share_fixed(task.sample(50, step=step, seed=0)) for step in (9, 10)] == [1, 0]
    with pytest.raises(ValueError, match="step="):
        task.sample(4)


def test_test_items_are_new_and_balanced():
    task = classification(factor_sizes=(5, 5, 5))
    train, test = items_of(task, "train"), items_of(task, "test")
    assert (len(train), len(test), train & test) == (100, 25, set())
    assert items_of(task, "validation") == train
    for column in torch.tensor(list(test)).T:
        assert column.bincount().tolist() == [5] * 5
    assert len(items_of(task.replace(held_out=0), "test")) == 125


def test_a_test_split_that_cannot_tell_two_factors_apart_is_refused():
    task = classification(factor_sizes=(5, 5), item_seed=7)
    assert len(task.sample(3, split="validation")) == 3
    with pytest.raises(ValueError, match="group the items alike"):
        task.sample(1, split="test")


def test_the_reference_holds_no_square_of_the_labels():
    task = classification(factor_sizes=(4000, 3), n_context=4)  # that would be 33 GB
    answers = task.reference(task.sample(256, seed=0)).exp()
    torch.testing.assert_close(answers.sum(-1), torch.ones(256, 1))


@pytest.mark.parametrize(
    "options", [{"code_dim": 8192}, {"items": "tangled", "factor_sizes": (8000, 2000)}]
)
def test_items_too_wide_to_hold_are_refused(options):
    with pytest.raises(ValueError, match="the limit"):
        fl.make_task("hidden_factor", **options)


def test_the_default_has_the_factors_of_3d_shapes_with_disjoint_items():
    task = fl.make_task("hidden_factor", items="code")
    assert [factor.n_classes for factor in task.factors.values()] == [10, 10, 10, 8, 4, 15]
    assert not items_of(task, "train") & items_of(task, "test")


def test_one_hot_items_spell_their_factors():
    episodes = classification(items="one_hot").sample(4, seed=0)
    decoded = [part.argmax(-1) for part in episodes.x.split([3, 4, 3], dim=-1)]
    assert torch.equal(torch.stack(decoded, -1), factor_values(episodes))
    assert (episodes.x.sum(-1) == 3).all()


def test_the_code_is_one_to_one_and_not_linear_in_the_one_hots():
    values = torch.cartesian_prod(*map(torch.arange, (3, 4, 3)))[None]
    codes = classification().render(values, None)[0]
    one_hots = classification(items="one_hot").render(values, None)[0]
    assert torch.pdist(codes).min() > 1
    assert (one_hots @ torch.linalg.pinv(one_hots) @ codes - codes).std() > 0.2 * codes.std()


def test_the_code_and_the_split_never_change():
    """Saved models rebuild their task from its options, and must find the same items."""
    task = classification()
    code = task.render(torch.tensor([[[2, 1, 0]]]), None)[0, 0, :3]
    assert code.tolist() == pytest.approx([-0.6497, -1.5224, -0.5507], abs=1e-4)
    held_out = sorted("".join(map(str, item)) for item in items_of(task, "test"))
    assert held_out == ["011", "021", "032", "102", "130", "200", "212", "220"]


@pytest.mark.parametrize(
    "options",
    [
        {"factor_sizes": (5,)},
        {"factor_sizes": (5, 20), "items": "rendered"},
        {"items": "image"},
        {"data": "3dshapes.h5"},
        {"factor_table": {}},
        {"fixed_fraction": 2},
        {"fixed_until": -1},
        {"held_out": 1},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        classification(**options)
