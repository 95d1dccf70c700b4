"""Our models against Hugging Face's GPT-2, and inside stock TransformerLens and pyvene."""

from dataclasses import replace

import pytest
import torch
from einops import rearrange
from transformer_lens import patching
from transformer_lens.ActivationCache import ActivationCache

import factorlens as fl
from helpers import KINDS, classification, noise_like, regression, scrambled, tiny

CLEAN, CORRUPTED = (regression().sample(2, n_context=3, seed=seed) for seed in (0, 1))


def close(first, second):
    torch.testing.assert_close(first, second, atol=1e-5, rtol=0)


@pytest.fixture(params=KINDS)
def model(request):
    return scrambled(tiny(request.param))


@pytest.mark.parametrize("size", ["small", "paper"])
def test_gpt2_matches_hugging_face(size):
    from transformers import GPT2Config, GPT2Model

    task = classification(n_context=40)
    ours = scrambled(fl.make_model("gpt2", task, size=size))
    cfg = ours.cfg
    config = GPT2Config(
        vocab_size=1,
        bos_token_id=0,
        eos_token_id=0,
        n_positions=cfg.n_ctx,
        n_embd=cfg.d_model,
        n_layer=cfg.n_layers,
        n_head=cfg.n_heads,
        n_inner=cfg.d_mlp,
    )
    theirs = GPT2Model(config).eval()
    weights = {"wte.weight": theirs.wte.weight, "wpe.weight": ours.W_pos}
    layers = {"ln_f": (ours.ln_final.w, ours.ln_final.b)}
    for index, block in enumerate(ours.blocks):
        attn, mlp = block.attn, block.mlp
        qkv = rearrange([attn.W_Q, attn.W_K, attn.W_V], "qkv head m d -> m (qkv head d)")
        layers |= {
            f"h.{index}.ln_1": (block.ln1.w, block.ln1.b),
            f"h.{index}.ln_2": (block.ln2.w, block.ln2.b),
            f"h.{index}.attn.c_attn": (qkv, torch.cat([attn.b_Q, attn.b_K, attn.b_V]).flatten()),
            f"h.{index}.attn.c_proj": (attn.W_O.flatten(0, 1), attn.b_O),
            f"h.{index}.mlp.c_fc": (mlp.W_in, mlp.b_in),
            f"h.{index}.mlp.c_proj": (mlp.W_out, mlp.b_out),
        }
    for name, (weight, bias) in layers.items():
        weights |= {f"{name}.weight": weight, f"{name}.bias": bias}
    theirs.load_state_dict(weights)

    episodes, final = task.sample(4, seed=0), []
    hidden = theirs(inputs_embeds=ours.to_tokens(episodes).mT @ ours.W_E).last_hidden_state
    with ours.ln_final.register_forward_hook(lambda module, inputs, output: final.append(output)):
        predictions = ours(episodes)
    close(final[0], hidden)
    close(predictions, hidden[:, ::2] @ ours.W_U + ours.b_U)


def test_cache_shorthand_and_options(model):
    _, cache = model.run_with_cache(CLEAN)
    n = model.to_tokens(CLEAN).shape[-1]
    assert isinstance(cache, ActivationCache)
    assert cache["pattern", 0].shape == (2, 2, n, n)
    assert cache["q", 1].shape == cache["z1"].shape == (2, n, 2, 8)
    assert cache["post", 0].shape == (2, n, 32)
    assert cache["scale", 0, "ln1"].shape == (2, n, 1)
    assert cache["resid_post", -1] is cache["blocks.1.hook_resid_post"]
    _, last = model.run_with_cache(CLEAN, pos_slice=[-1])
    assert all(len(value) == 2 for value in last.values())
    close(last["resid_post", 1], cache["resid_post", 1][:, -1:])
    _, single = model.run_with_cache(CLEAN[0], remove_batch_dim=True)
    close(single.accumulated_resid(), cache.accumulated_resid()[:, 0])


def test_the_residual_stream_decomposes(model):
    _, cache = model.run_with_cache(CLEAN)
    final = cache["resid_post", -1]
    close(cache.decompose_resid().sum(0), final)
    close(cache.decompose_resid(apply_ln=True).sum(0), cache["ln_final.hook_normalized"])
    close(cache.accumulated_resid(incl_mid=True)[3], cache["resid_mid", 1])
    close(cache.get_full_resid_decomposition().sum(0), final)
    heads, labels = cache.stack_head_results(return_labels=True)
    assert labels == model.all_head_labels()
    before_mlp = cache["resid_pre", 0] + heads.sum(0) + cache["mlp_out", 0] - model.b_out[0]
    close(before_mlp + model.accumulated_bias(1, mlp_input=True), cache["resid_mid", 1])


def test_an_attention_only_model_decomposes():
    model = scrambled(tiny("implicit", attn_only=True))
    _, cache = model.run_with_cache(CLEAN)
    parts = cache["embed"] + cache.stack_head_results().sum(0) + model.accumulated_bias(2)
    close(parts, cache["resid_post", 1])
    close(cache.decompose_resid().sum(0), parts)


def test_head_results_join_the_cache_when_asked(model):
    assert "blocks.0.attn.hook_result" not in model.run_with_cache(CLEAN)[1]
    model.set_use_attn_result(True)
    _, cache = model.run_with_cache(CLEAN)
    close(cache["result", 1].sum(2) + model.b_O[1], cache["attn_out", 1])


def test_stacked_weights_give_the_activations(model):
    assert model.W_Q.shape == model.W_O.mT.shape == (2, 2, 16, 8)
    with torch.no_grad():
        for bias in ("b_Q", "b_K", "b_V"):
            getattr(model.blocks[1].attn, bias).zero_()
    model.set_use_attn_result(True)
    _, cache = model.run_with_cache(CLEAN)
    x = model.blocks[1].ln1(cache["resid_pre", 1])[:, None]
    scores = cache["attn_scores", 1]
    visible = scores.isfinite()
    close((x @ model.QK.AB[1] @ x.mT / 8**0.5)[visible], scores[visible])
    close(cache["pattern", 1] @ x @ model.OV.AB[1], cache["result", 1].transpose(1, 2))


PATCHERS = [
    name for name in dir(patching) if name.startswith("get_act_patch_") and "direct" not in name
]


@pytest.mark.parametrize("patcher", PATCHERS)
def test_every_patching_helper_has_the_right_axes(model, patcher):
    _, cache = model.run_with_cache(CLEAN)
    tokens = model.to_tokens(CORRUPTED)
    n = tokens.shape[-1]
    assert n not in tokens.shape[:-1]
    effects = getattr(patching, patcher)(model, tokens, cache, lambda out: out[:, -1].sum())
    shape = (2, n)
    if "dest_src" in patcher:
        shape = (2, 2, n, n)
    elif "all_pos" in patcher:
        shape = (2, 2)
    elif "head" in patcher:
        shape = (2, 2, n) if "pattern" in patcher else (2, n, 2)
    assert effects.shape[patcher.endswith("every") :] == shape
    assert effects.std() > 0


def test_patching_finds_the_one_token_that_differs(model):
    y_context = CLEAN.y_context.clone()
    y_context[:, 1] += 3
    clean, cache = model.run_with_cache(CLEAN)
    tokens = model.to_tokens(replace(CLEAN, y_context=y_context))
    errors = patching.get_act_patch_resid_pre(
        model, tokens, cache, lambda out: (out - clean).abs().max()
    )
    assert (errors[0] < 1e-5).nonzero().tolist() == [[3 if model.causal else 1]]


@pytest.mark.parametrize("name", ["blocks.0.hook_resid_post", "blocks.1.ln1.hook_normalized"])
def test_pyvenes_intervenable_model(model, name):
    import pyvene

    base, source = model.to_tokens(CORRUPTED), model.to_tokens(CLEAN)
    last = base.shape[-1] - 1
    _, cache = model.run_with_cache(source)

    def swap(value, hook):
        return torch.cat([value[:, :-1], cache[name][:, -1:]], dim=1)

    expected = model.run_with_hooks(base, fwd_hooks=[(name, swap)])
    config = {"component": f"{name}.output", "intervention": pyvene.VanillaIntervention()}
    _, patched = pyvene.IntervenableModel(config, model=model)(
        {"input": base}, [{"input": source}], unit_locations={"sources->base": last}
    )
    close(patched, expected)
    assert not torch.allclose(patched, model(base), atol=1e-4)


def test_our_interchange_equals_transformer_lenses(model):
    lens = pytest.importorskip("transformer_lens.tools.analysis.interchange")
    name, basis = "blocks.0.hook_resid_post", torch.linalg.qr(noise_like(torch.empty(16, 3))).Q
    base, source, last = model.to_tokens(CORRUPTED), model.to_tokens(CLEAN), torch.tensor([-1, -1])

    def answer(tokens):
        return model(tokens)[:, -1]

    vectors = lens.collect_activations(model, name, source, answer, positions=last)
    theirs = lens.run_with_intervention(
        model, name, lens.SubspaceInterchange(basis), base, vectors, answer, positions=last
    )
    hook = fl.Subspace(basis=basis, site=fl.Site(name)).hook(model, CLEAN)
    close(model.run_with_hooks(CORRUPTED, fwd_hooks=[hook])[:, -1], theirs)
    assert not torch.allclose(theirs, answer(base), atol=1e-4)


STREAM, Z = "blocks.0.hook_resid_post", "blocks.0.attn.hook_z"


@pytest.mark.parametrize("is_oblique", [False, True])
@pytest.mark.parametrize(
    ("site", "width"),
    [
        (fl.Site(STREAM, 6), 16),
        (fl.Site(STREAM, (3, 6)), 16),
        (fl.Joint([fl.Site(STREAM, 6), fl.Site(STREAM, 3)]), 32),
        (fl.Site(Z, 6), 16),
        (fl.Site(Z, (3, 6), head=1), 8),
        (fl.Joint([fl.Site(Z, 6, head=1), fl.Site(Z, 6, head=0)]), 16),
    ],
    ids=str,
)
def test_a_subspace_gives_our_outputs_inside_pyvene(site, width, is_oblique):
    import pyvene

    model, noise = scrambled(tiny("gpt2")), noise_like(torch.empty(width, 4))
    basis, beside = torch.linalg.qr(noise).Q.split(2, dim=1)
    subspace = fl.Subspace(basis=basis, reader=basis + beside if is_oblique else None, site=site)
    ours = model.run_with_hooks(CORRUPTED, fwd_hooks=[subspace.hook(model, CLEAN)])

    intervention = subspace.to_pyvene()
    assert isinstance(intervention, pyvene.LowRankRotatedSpaceIntervention)
    sites = getattr(site, "sites", [site])
    places = [*dict.fromkeys(torch.tensor([e.position for e in sites]).flatten().tolist())]
    config = {"component": f"{site.hook}.output", "intervention": intervention}
    _, theirs = pyvene.IntervenableModel(config, model=model)(
        {"input": model.to_tokens(CORRUPTED)},
        [{"input": model.to_tokens(CLEAN)}],
        unit_locations={"sources->base": ([[places] * 2], [[places] * 2])},
    )
    close(theirs, ours)
    assert not torch.allclose(theirs, model(CORRUPTED), atol=1e-4)


def test_pyvene_makes_the_swaps_of_das(monkeypatch):
    import pyvene

    known = fl.hand_built("ridge_at_separator")
    options = {"sites": known.sites[0], "n_episodes": 64, "steps": 2, "controls": False}
    assert fl.das(known.model, known.task, "w[0]", **options).score > 0.9
    monkeypatch.setattr(
        pyvene.LowRankRotatedSpaceIntervention,
        "forward",
        lambda _, base, source, *rest: base + 0 * _.rotate_layer(source).sum(),
    )
    assert fl.das(known.model, known.task, "w[0]", **options).score == pytest.approx(0, abs=1e-5)


def test_a_subspace_of_several_hook_points_has_no_pyvene_intervention():
    subspace = fl.Subspace(basis=torch.eye(32, 1), site=fl.Joint([STREAM, Z]))
    with pytest.raises(ValueError, match="one hook point at a time"):
        subspace.to_pyvene()
