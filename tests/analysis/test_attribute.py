"""Attribution, against TransformerLens's own decomposition and the construction's plan."""

import pytest
import torch

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from helpers import noise_like, regression, scrambled, tiny

TASK = regression()
N = 300  # more than one batch
REQUEST = Plan.of(TASK, "test", None, N, 0).parts().test
EPISODES = TASK.sample(REQUEST.n_episodes, split="test", seed=REQUEST.seed)
BASIS = torch.linalg.qr(noise_like(torch.empty(16, 3))).Q
LAST = "blocks.1.hook_resid_post"


def attribute(model, hook, position=None):
    subspace = fl.Subspace(basis=BASIS, site=fl.Site(hook, position))
    return fl.attribute(model, TASK, subspace, n_episodes=N)


def close(first, second):
    torch.testing.assert_close(first, second, atol=2e-5, rtol=0)


@pytest.mark.parametrize("normalised", [False, True])
def test_the_parts_are_those_of_the_cache(normalised):
    model = scrambled(tiny("gpt2"))
    result = attribute(model, "ln_final.hook_normalized" if normalised else LAST)
    cache = model.run_with_cache(EPISODES)[1]
    options = {"pos_slice": -1, "apply_ln": normalised}
    heads = cache.stack_head_results(**options) @ BASIS
    embed, position, _, mlp_0, _, mlp_1 = cache.decompose_resid(**options) @ BASIS
    theirs = [embed + position, *heads[:2], mlp_0, *heads[2:], mlp_1]
    close(torch.stack(list(result.parts.values()))[:-1, :, 0], torch.stack(theirs))
    assert list(result.parts)[:3] == [
        "blocks.0.hook_resid_pre",
        "blocks.0.attn.hook_z head 0",
        "blocks.0.attn.hook_z head 1",
    ]
    if not normalised:
        close(result.parts["biases"][0, 0], sum(b.attn.b_O for b in model.blocks) @ BASIS)
    assert result.latents["w"].equal(EPISODES.latents["w"])


@pytest.mark.parametrize(
    ("kind", "options", "hook", "position", "n_parts"),
    [
        ("gpt2", {}, "blocks.0.hook_resid_pre", None, 2),
        ("gpt2", {}, "blocks.1.hook_resid_mid", "y", 7),
        ("implicit", {"attn_only": True}, LAST, None, 6),
        ("explicit_mlp", {}, "hook_bottleneck", None, 8),
        ("explicit_transformer", {}, "predictor.blocks.0.hook_resid_post", None, 5),
    ],
)
def test_the_parts_sum_to_the_whole(kind, options, hook, position, n_parts):
    model = scrambled(tiny(kind, **options))
    result = attribute(model, hook, position)
    positions = model.locate(fl.Site(hook, position), EPISODES).positions[0]
    close(result.total, model.run_with_cache(EPISODES)[1][hook][:, positions] @ BASIS)
    close(sum(result.parts.values()), result.total)
    assert len(result.parts) == n_parts
    assert sum(result.shares.values()) == pytest.approx(1, abs=1e-5)
    for name, part in result.parts.items():
        covariance = (part + result.total).var(0) - part.var(0) - result.total.var(0)
        share = covariance.sum() / 2 / result.total.var(0).sum()
        assert result.shares[name] == pytest.approx(share.item(), abs=1e-4)
    result.plot()


def test_heads_are_found_without_hook_result():
    model = scrambled(tiny("explicit_mlp"))
    usual = attribute(model, "hook_bottleneck")
    for layer in range(2):
        del model.hook_dict[f"blocks.{layer}.attn.hook_result"]
    for name, part in attribute(model, "hook_bottleneck").parts.items():
        close(part, usual.parts[name])


@pytest.mark.parametrize(
    ("name", "writers"),
    [
        ("survives", ["blocks.2.hook_mlp_out"]),
        ("factors", ["blocks.0.hook_resid_pre"]),
        ("factor_votes", [f"blocks.2.attn.hook_z head {head}" for head in range(3)]),
    ],
)
def test_the_construction_writes_each_slice_where_it_says(name, writers):
    task = fl.make_task("hidden_factor", factor_sizes=(4, 4, 4), items="one_hot", n_context=6)
    model = fl.make_model("constructed", task)
    basis = torch.eye(model.cfg.d_model)[:, model.slices[name]]
    subspace = fl.Subspace(basis=basis, site=fl.Site("blocks.2.hook_resid_post"))
    result = fl.attribute(model, task, subspace, n_episodes=128)
    assert [part for part, share in result.shares.items() if abs(share) > 1e-6] == writers
    assert str(result.site) in writers


@pytest.mark.parametrize("hook", ["blocks.0.hook_resid_mid", "blocks.0.hook_attn_out"])
def test_a_hook_that_breaks_the_sum_is_noticed(hook):
    model = scrambled(tiny("explicit_mlp"))
    model.add_hook(hook, lambda value, hook: 1.1 * value)
    for site in (LAST, "hook_bottleneck"):
        with pytest.raises(ValueError, match="do not add up"):
            attribute(model, site)


@pytest.mark.parametrize(
    ("kind", "hook", "message"),
    [
        ("lstm", "blocks.0.hook_hidden", "not a sum of what heads and MLPs wrote"),
        ("lstm", "ln_final.hook_normalized", "not a sum of what heads and MLPs wrote"),
        ("gpt2", "blocks.1.ln1.hook_normalized", "not a sum of what heads and MLPs wrote"),
        ("explicit_mlp", "blocks.0.hook_resid_pre", "the same in every episode"),
    ],
)
def test_other_sites_are_refused(kind, hook, message):
    with pytest.raises(ValueError, match=message):
        attribute(tiny(kind), hook)


def test_it_needs_a_subspace_of_the_right_width():
    with pytest.raises(TypeError, match="Expected a Subspace"):
        fl.attribute(tiny("gpt2"), TASK, "w")
    with pytest.raises(ValueError, match="lies in 16 dimensions"):
        attribute(tiny("gpt2", d_model=8), LAST)
