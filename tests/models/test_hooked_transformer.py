"""Our blocks inside a real HookedTransformer, which TransformerLens had before version 4."""

import pytest
import torch
import transformer_lens
from outsiders import needs_hooked_transformer, seeded, transformer_lens_version

import factorlens as fl
from helpers import regression, scrambled, tiny

TASK = regression()
EPISODES = TASK.sample(4, seed=0)


def twin_of(ours):
    needs_hooked_transformer()
    names = ("n_layers", "d_model", "n_heads", "d_head", "d_mlp", "act_fn", "attn_only", "eps")
    cfg = {name: getattr(ours.cfg, name) for name in names}
    cfg |= {"n_ctx": 16, "d_vocab": 1, "use_attn_result": True, "device": "cpu"}
    cfg["attention_dir"] = "causal" if ours.causal else "bidirectional"
    theirs = seeded(transformer_lens.HookedTransformer, cfg)
    for part in ("blocks", "ln_final", *(["unembed"] if ours.causal else [])):
        missing, unexpected = getattr(theirs, part).load_state_dict(
            getattr(ours, part).state_dict(), strict=False
        )
        assert not unexpected
        assert all(name.endswith((".mask", ".IGNORE")) for name in missing)
    return theirs


@pytest.mark.parametrize("attn_only", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "explicit_mlp"])
def test_our_blocks_give_the_same_activations(kind, attn_only):
    ours = scrambled(tiny(kind, TASK, attn_only=attn_only))
    theirs = twin_of(ours)
    ours.set_use_attn_result(True)
    cache = ours.run_with_cache(EPISODES)[1]
    expected = theirs.run_with_cache(cache["resid_pre", 0], start_at_layer=0)[1]
    names = [name for name in cache if name.startswith(("blocks.", "ln_final."))]
    assert set(names) >= {name for name in expected if name.startswith("blocks.")}
    for name in names:
        value = cache[name]
        if name.endswith("hook_normalized") and transformer_lens_version() < 3:
            norm = ours.get_submodule(name.removesuffix(".hook_normalized"))
            value = value * norm.w + norm.b  # there it fires after the scale and bias
        torch.testing.assert_close(value, expected[name], atol=1e-5, rtol=0, msg=name)


def test_the_wrapped_twin_gets_our_models_results():
    ours = scrambled(tiny("gpt2", TASK))

    def to_tokens(episodes):
        tokens = ours.to_tokens(episodes)
        embedded = tokens.mT @ ours.W_E + ours.W_pos[: tokens.shape[-1]]
        return {"input": embedded.detach(), "start_at_layer": 0}

    def positions(episodes):
        n = 2 * episodes.n_context
        return {"x": range(0, n, 2), "y": range(1, n, 2), "query": -1}

    options = {"to_predictions": lambda output: output[:, ::2], "positions": positions}
    theirs = fl.wrap(twin_of(ours), TASK, to_tokens=to_tokens, **options)
    few = {"n_episodes": 64, "controls": False}
    site = fl.Site("blocks.0.hook_resid_post", "query")
    subspace = fl.das(theirs, TASK, "w", sites=site, steps=3, **few).subspace
    for analyse in (
        lambda model: fl.evaluate(model, TASK, **few),
        lambda model: fl.probe(model, TASK, "w", **few),
        lambda model: fl.probe(model, TASK, "w", ablate_attention="identity", **few),
        lambda model: fl.patch(model, TASK, "mean", **few),
        lambda model: subspace.score(model, TASK, n_episodes=64, allow_other_model=True),
    ):
        found, expected = (analyse(model).to_frame()["score"] for model in (theirs, ours))
        assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-3)

    def gradient(model):
        shift = torch.zeros(16, requires_grad=True)
        hook = ("blocks.0.hook_resid_post", lambda value, hook: value + shift)
        output = model.run_with_hooks(EPISODES, fwd_hooks=[hook])
        return torch.autograd.grad(output.square().sum(), shift)

    torch.testing.assert_close(gradient(theirs), gradient(ours), atol=1e-4, rtol=1e-4)
