from dataclasses import replace

import pytest
import torch

import factorlens as fl
from helpers import (
    EXPLICIT_KINDS,
    KINDS,
    SET_KINDS,
    classification,
    noise_like,
    regression,
    scrambled,
    tiny,
)


def close(first, second):
    torch.testing.assert_close(first, second, atol=1e-5, rtol=0)


@pytest.fixture
def episodes():
    return regression().sample(3, n_query=3, seed=0)


@pytest.mark.parametrize("size", ["small", "paper"])
@pytest.mark.parametrize("kind", KINDS)
def test_output_shapes(kind, size):
    task = classification()
    model, episodes = fl.make_model(kind, task, size=size), task.sample(2, n_query=3, seed=0)
    assert not model.training
    assert model(episodes).shape == (2, 8 if kind == "gpt2" else 3, 4)
    assert torch.equal(model(episodes), model(model.to_tokens(episodes)))
    assert torch.equal(model(episodes)[:, -3:], model.predict(episodes))


@pytest.mark.parametrize(
    ("kind", "published"),
    [("implicit", (8, 256, 4)), ("explicit_mlp", (4, 256, 4)), ("gpt2", (12, 128, 4))],
)
def test_paper_sizes(kind, published):
    cfg = fl.make_model(kind, regression(), size="paper").cfg
    assert (cfg.n_layers, cfg.d_model, cfg.n_heads, cfg.d_mlp) == (*published, 512)


@pytest.mark.parametrize("kind", KINDS)
def test_the_seed_alone_fixes_the_weights(kind):
    before = torch.get_rng_state()
    assert tiny(kind).fingerprint() == tiny(kind).fingerprint() != tiny(kind, seed=1).fingerprint()
    assert tiny(kind).untrained(1).fingerprint() == tiny(kind, seed=1).fingerprint()
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("kind", KINDS)
def test_no_prediction_depends_on_a_querys_label(kind, episodes):
    model, blind = scrambled(tiny(kind)), replace(episodes, y_query=episodes.y_query * torch.nan)
    assert torch.equal(model.to_tokens(episodes), model.to_tokens(blind))
    assert torch.equal(model(episodes), model(blind))


@pytest.mark.parametrize("kind", KINDS)
def test_each_query_is_answered_as_if_it_were_alone(kind, episodes):
    model = scrambled(tiny(kind))
    together = model(episodes)
    for index in range(3):
        alone = replace(
            episodes, x_query=episodes.x_query[:, [index]], y_query=episodes.y_query[:, [index]]
        )
        close(model(alone)[:, -1], together[:, index - 3])
    assert (together[:, -1] - together[:, -2]).abs().max() > 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_episodes_do_not_affect_each_other(kind, episodes):
    model = scrambled(tiny(kind))
    close(model(episodes), torch.cat([model(one) for one in episodes]))


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_causal_model_minds_the_order_of_the_context(kind, episodes):
    model, order = scrambled(tiny(kind)), [3, 5, 0, 1, 4, 2]
    shuffled = replace(
        episodes, x_context=episodes.x_context[:, order], y_context=episodes.y_context[:, order]
    )
    same = torch.allclose(model.predict(episodes), model.predict(shuffled), atol=1e-5)
    assert same == (kind in SET_KINDS)
    mismatched = replace(shuffled, y_context=episodes.y_context)
    assert not torch.allclose(model.predict(episodes), model.predict(mismatched), atol=1e-5)


@pytest.mark.parametrize("n_seen", [0, 1, 5])
def test_the_causal_model_predicts_an_example_as_it_would_a_query(episodes, n_seen):
    model, x, y = scrambled(tiny("gpt2")), episodes.x, episodes.y
    cut = fl.Episodes(x[:, :n_seen], y[:, :n_seen], x[:, [n_seen]], y[:, [n_seen]])
    close(model(episodes)[:, n_seen], model(cut)[:, -1])


@pytest.mark.parametrize("kind", EXPLICIT_KINDS)
def test_the_bottleneck_ignores_the_query_and_is_all_that_it_sees(kind, episodes):
    model, other = scrambled(tiny(kind)), regression().sample(3, n_query=3, seed=1)
    mixed = replace(episodes, x_query=other.x_query)
    bottleneck = model.run_with_cache(episodes)[1]["hook_bottleneck"]
    answers, cache = model.run_with_cache(mixed)
    assert bottleneck.shape == (3, 1, 16)
    assert torch.equal(bottleneck, cache["hook_bottleneck"])
    close(
        answers,
        model.run_with_hooks(other, fwd_hooks=[("hook_bottleneck", lambda x, hook: bottleneck)]),
    )


@pytest.mark.parametrize("mode", ["zero", "identity"])
@pytest.mark.parametrize("kind", KINDS)
def test_with_attention_ablated_no_activation_depends_on_other_tokens(kind, mode):
    model, episodes = scrambled(tiny(kind)), regression().sample(3, seed=0)
    tokens, intact = model.to_tokens(episodes), model(episodes)

    def unaffected(position):
        """For each hook, whether a position stays the same when all the other tokens change."""
        others = tokens.clone()
        others[:, 2:] += noise_like(others[:, 2:])
        others[:, :, position] = tokens[:, :, position]
        first, second = (model.run_with_cache(each)[1] for each in (tokens, others))
        # Past the encoder, an explicit model has only the query's position.
        names = [n for n in first if position == -1 or first[n].shape[1] == tokens.shape[-1]]
        return [torch.equal(first[n][:, position], second[n][:, position]) for n in names]

    for position in (1, 4, -1):
        assert not all(unaffected(position))
        with model.ablate_attention(mode):
            assert all(unaffected(position))
            assert len(unaffected(position)) > 20
    assert torch.equal(model(episodes), intact)


def test_the_two_ablation_modes(episodes):
    model = scrambled(tiny("gpt2"))
    with model.ablate_attention():
        assert not model.run_with_cache(episodes)[1]["attn_out", 1].any()
    with model.ablate_attention("identity"):
        cache = model.run_with_cache(episodes)[1]
    close(cache["attn_out", 1], model.blocks[1].ln1(cache["resid_pre", 1]))


@pytest.mark.parametrize(
    ("kind", "site", "positions", "items"),
    [
        ("gpt2", fl.Site("hook_embed"), [4, 5], [2, 3]),
        ("gpt2", fl.Site("hook_embed", "x"), [0, 2], [0, 1]),
        ("gpt2", fl.Site("hook_embed", "y"), [1, 3], [0, 1]),
        ("implicit", fl.Site("hook_embed", "y"), [0, 1], [0, 1]),
        ("implicit", fl.Site("hook_embed", -1), [3], [3]),
        ("explicit_mlp", fl.Site("hook_embed"), [2], [-1]),
        ("explicit_mlp", fl.Site("hook_bottleneck"), [0], [-1]),
        ("explicit_mlp", fl.Site("predictor.layers.0.hook_post"), [0, 1], [2, 3]),
        ("explicit_transformer", fl.Site("predictor.hook_embed"), [1, 2], [2, 3]),
    ],
)
def test_roles(kind, site, positions, items):
    location = tiny(kind).locate(site, regression().sample(1, n_context=2, n_query=2))
    assert (location.positions.tolist(), location.items.tolist()) == ([positions], items)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_left_on_the_cpu_when_the_model_moves(kind, episodes):
    model = tiny(kind).to("meta")
    assert model.cfg.device == "meta"
    assert model(episodes.to("meta"), check_values=False).is_meta


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: fl.make_model("explicit-mlp", regression()), "Did you mean 'explicit_mlp'"),
        (lambda e: tiny("gpt2", size="papr"), "Did you mean 'paper'"),
        (lambda e: tiny("gpt2", nlayers=1), "Did you mean 'n_layers'"),
        (lambda e: tiny("gpt2", n_heads=3), "not a multiple"),
        (lambda e: tiny("gpt2", max_context=5)(e), "too long: 6 examples"),
        (lambda e: tiny("implicit", max_context=5)(e), "too long: 6 examples"),
        (lambda e: tiny("implicit")(e.without_context()), "context is empty"),
        (lambda e: tiny("explicit_mlp")(e.without_context()), "context is empty"),
        (lambda e: tiny("gpt2", regression(dim=3))(e), r"x_context has shape \[3, 6, 2\]"),
        (lambda e: tiny("gpt2")(replace(e, x_query=e.x_query.log())), "x_query holds .* NaN"),
        (lambda e: tiny("gpt2")(tiny("gpt2").to_tokens(e).log()), "tensor holds .* NaN"),
        (lambda e: tiny("gpt2")(tiny("gpt2").to_tokens(e).mT), "positions last"),
        (lambda e: tiny("gpt2")(tiny("implicit").to_tokens(e)), "role flags"),
        (lambda e: tiny("gpt2").locate(fl.Site("hook_embed", 15), e), "out of range"),
        (lambda e: tiny("explicit_mlp").locate(fl.Site("hook_embed", "query"), e), "'readout'"),
        (lambda e: fl.Site("hook_embed", "querry"), "Did you mean 'query'"),
    ],
)
def test_bad_input_is_named(call, message, episodes):
    with pytest.raises(ValueError, match=message):
        call(episodes)


def test_labels_out_of_range_are_named():
    episodes = classification().sample(2, seed=0)
    with pytest.raises(ValueError, match="labels run from 0 to 3"):
        tiny("gpt2", classification())(replace(episodes, y_context=episodes.y_context + 4))
