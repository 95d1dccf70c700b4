from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import factorlens as fl
from helpers import classification, regression


def votes_of(items, labels, query, n_labels):
    """The algorithm of Proposition 5.3, in plain Python."""
    votes, examples = [0] * n_labels, list(zip(items, labels, strict=True))
    for factor, asked in enumerate(query):
        pairs = {(item[factor], label) for item, label in examples}
        if len(pairs) == len({value for value, _ in pairs}) == len({label for _, label in pairs}):
            for item, label in examples:
                votes[label] += item[factor] == asked
    return votes


def expected_votes(episodes, n_labels):
    values = torch.stack(list(episodes.factors.values()), dim=-1).tolist()
    return [
        [
            votes_of(items[: min(n, len(labels))], labels[:n], query, n_labels)
            for n, query in enumerate(items)
        ]
        for items, labels in zip(values, episodes.y_context.tolist(), strict=True)
    ]


@given(
    sizes=st.lists(st.integers(2, 15), min_size=2, max_size=6).filter(
        lambda sizes: torch.tensor(sizes).prod() < 500_000
    ),
    n_context=st.integers(0, 100),
    spare=st.integers(0, 3),
    items=st.sampled_from(["one_hot", "code"]),
    seed=st.integers(0, 1000),
)
@example(sizes=[10, 10, 10, 8, 4, 15], n_context=100, spare=0, items="one_hot", seed=0)
@example(sizes=[2, 2], n_context=100, spare=0, items="code", seed=0)
def test_the_votes_equal_the_algorithms_exactly(sizes, n_context, spare, items, seed):
    task = classification(factor_sizes=sizes, items=items, n_context=n_context, held_out=0)
    model = fl.make_model("constructed", task, max_context=n_context + spare)
    episodes = task.sample(3, n_query=2, split="test", seed=seed)
    if n_context:  # one wrong label, at any place, must rule the true factor out
        labels = episodes.y_context.clone()
        labels[0, seed % n_context] = (labels[0, seed % n_context] + 1) % max(sizes)
        episodes = replace(episodes, y_context=labels)
    votes = model(episodes)
    assert votes.dtype == torch.float32
    assert votes.tolist() == expected_votes(episodes, max(sizes))


def test_it_is_nothing_but_its_weights():
    task = classification(items="one_hot", n_context=20)
    model, episodes = fl.make_model("constructed", task), task.sample(4, seed=0)
    resid = model.to_tokens(episodes).mT @ model.W_E + model.W_pos
    for layer in range(3):
        q, k, v = (
            torch.einsum("bpm,hmd->bhpd", resid, weight[layer]) + bias[layer][:, None]
            for weight, bias in [
                (model.W_Q, model.b_Q),
                (model.W_K, model.b_K),
                (model.W_V, model.b_V),
            ]
        )
        resid = resid + torch.einsum("bhpd,hdm->bpm", (q @ k.mT).tril() @ v, model.W_O[layer])
        resid = resid + (resid @ model.W_in[layer] + model.b_in[layer]).relu() @ model.W_out[layer]
    assert model.cfg.n_layers == 3
    assert (resid @ model.W_U)[:, ::2].tolist() == expected_votes(episodes, 4)


def test_the_slices_cover_the_residual_stream_and_hold_what_they_are_named_for():
    task = classification(n_context=30)
    model, episodes = fl.make_model("constructed", task), task.sample(8, seed=0)
    votes, cache = model.run_with_cache(episodes)
    covered = [index for part in model.slices.values() for index in range(part.start, part.stop)]
    assert covered == list(range(model.cfg.d_model))
    last = cache["resid_post", 2][:, -1]
    assert torch.equal(last[:, model.slices["votes"]], votes[:, -1])
    survives = last[:, model.slices["survives"]]
    assert torch.equal(survives, torch.eye(3)[episodes.latents["factor"]])
    torch.testing.assert_close(cache.decompose_resid().sum(0), cache["resid_post", 2])


def test_one_hot_items_are_read_from_x_and_other_items_need_their_factors():
    task = classification(items="one_hot")
    model, episodes = fl.make_model("constructed", task), task.sample(8, seed=0)
    assert torch.equal(model(replace(episodes, factors={})), model(episodes))
    assert not torch.equal(
        model(replace(episodes, x_query=episodes.x_query.roll(1, 0))), model(episodes)
    )
    coded = classification()
    with pytest.raises(ValueError, match="lack 'factor_0'"):
        fl.make_model("constructed", coded)(replace(coded.sample(2, seed=0), factors={}))


def test_it_is_saved_and_has_an_untrained_control(tmp_path):
    task = classification()
    model, episodes = fl.make_model("constructed", task), task.sample(8, seed=0)
    model.save(tmp_path)
    assert torch.equal(fl.load(tmp_path)(episodes), model(episodes))
    assert fl.load(tmp_path).slices == model.slices
    result = fl.icl_score(model, task, n_episodes=512)
    assert result.score > 0.3 > 0.1 > result.controls["untrained"]


def test_a_reader_replaces_the_true_factors(tmp_path):
    task = classification()
    episodes, other = task.sample(8, seed=0), task.sample(8, seed=1)
    model = fl.make_model(
        "constructed", task, reader=lambda _: torch.stack(list(other.factors.values()), dim=-1)
    )
    assert model(episodes).tolist() == expected_votes(replace(episodes, factors=other.factors), 4)
    with pytest.raises(TypeError, match="cannot hold"):
        model.save(tmp_path)
    with pytest.raises(ValueError, match="reader's result has shape"):
        model(episodes[:2])


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (regression(), {}, "categorical item factors"),
        (classification(), {"n_layers": 4}, "fixes n_layers"),
        (classification(), {"reader": 3}, "function of episodes"),
    ],
)
def test_bad_input_is_named(task, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.make_model("constructed", task, **options)


@pytest.mark.gpu
def test_it_is_exact_on_a_gpu():
    task = classification(factor_sizes=(10, 10, 10, 8, 4, 15), n_context=100)
    model, episodes = fl.make_model("constructed", task).cuda(), task.sample(4, seed=0)
    assert model(episodes).tolist() == expected_votes(episodes, 15)
    assert fl.check_construction(model, task, n_episodes=64).passed
