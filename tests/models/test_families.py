"""The analyses on each family of language model, against a separate Hugging Face copy of it."""

import functools
import warnings
from contextlib import ExitStack

import pandas as pd
import pytest
import torch
from outsiders import (
    KINDS,
    TEMPLATE,
    Twin,
    bridge_to,
    hugging_face_model,
    inner_parts,
    language_model,
    relation,
)

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.residual_parts import head_outputs
from helpers import noise_like, regression, scrambled, tiny

TASK, N = relation(), 16
LAST, NORMALISED = "blocks.1.hook_resid_post", "ln_final.hook_normalized"
PAIRS = [(0, 1), (1, 0), (1, 1)]  # layer and head
BASIS = torch.linalg.qr(noise_like(torch.empty(16, 3))).Q
FAMILIES = ["gpt2", "gpt_neox", "llama", "qwen3", "gemma2"]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


EVERY_KIND = [kind if kind in FAMILIES else long(kind) for kind in KINDS]


def head(layer, index):
    return fl.Site(f"blocks.{layer}.attn.hook_z", head=index)


HEADS = fl.Joint([head(*pair) for pair in PAIRS])


def scored_episodes(task, n_episodes):
    request = Plan.of(task, "test", None, n_episodes, 0).parts().test
    return task.sample(request.n_episodes, split="test", seed=request.seed)


EPISODES = scored_episodes(TASK, N)


@pytest.fixture(scope="module")
def bridged(tmp_path_factory):
    @functools.cache
    def wrapped(kind, dtype=torch.float32, **options):
        bridge = language_model(kind, tmp_path_factory.mktemp("model"), dtype, **options)
        return fl.wrap(bridge, TASK, template=TEMPLATE)

    return wrapped


def close(first, second, atol=2e-5):
    torch.testing.assert_close(first, second, atol=atol, rtol=1e-4)


@torch.no_grad()
def run_plain(model, plain, before=(), after=()):
    """Each prompt alone, with torch's hooks. It gives the labels' log probabilities."""
    tokenizer, answers = model.model.tokenizer, []
    labels = [tokenizer.encode(" " + each, add_special_tokens=False)[0] for each in TASK.labels]
    ends = model.locate(fl.Site(LAST), EPISODES).positions[:, 0]
    with ExitStack() as stack:
        for module, hook in before:
            stack.enter_context(module.register_forward_pre_hook(hook))
        for module, hook in after:
            stack.enter_context(module.register_forward_hook(hook))
        for tokens, end in zip(model.to_tokens(EPISODES), ends, strict=True):
            answers.append(plain(tokens[None, : end + 1]).logits[0, -1].log_softmax(-1)[labels])
    return torch.stack(answers)


def last_tokens(model, plain, inputs=(), outputs=()):
    """What goes into the first modules, and comes out of the others."""
    found = [[] for _ in (*inputs, *outputs)]
    before = [lambda _, x, kept=kept: kept.append(x[0][0, -1]) for kept in found[: len(inputs)]]
    after = [lambda _, x, y, kept=kept: kept.append(y[0, -1]) for kept in found[len(inputs) :]]
    run_plain(model, plain, zip(inputs, before, strict=True), zip(outputs, after, strict=True))
    return [torch.stack(each) for each in found]


def weights_by_head(plain, layer):
    weight = inner_parts(plain, layer)[1].weight.detach()
    weight = weight if plain.config.model_type == "gpt2" else weight.T
    return weight.unflatten(0, (plain.config.num_attention_heads, -1))


def gain_and_scale(plain, layer, unnormalised):
    _, output_weights, norm, _ = inner_parts(plain, layer)
    if norm is output_weights:
        return 1, torch.ones(len(unnormalised), 1)
    return 1 + norm.weight.detach(), (unnormalised.square().mean(-1, True) + norm.eps).sqrt()


def predictions_of(analysis, *arguments, **options):
    """Every batch of them that an analysis scores."""
    seen = []

    def metric(predictions, targets):
        seen.append(predictions)
        return predictions[:, 0]

    analysis(*arguments, metric=metric, controls=False, **options)
    return seen


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_plain_and_patched_passes_are_hugging_faces(kind, bridged):
    model, plain = bridged(kind), hugging_face_model(kind)
    untouched = run_plain(model, plain)
    close(model.predict(EPISODES)[:, 0], untouched)

    def silence(index, module, inputs):
        z = inputs[0].unflatten(2, (plain.config.num_attention_heads, -1)).clone()
        z[:, -1, index] = 0
        return z.flatten(2)

    hooks = [(inner_parts(plain, n)[1], functools.partial(silence, index)) for n, index in PAIRS]
    patched = run_plain(model, plain, hooks)
    assert (patched - untouched).abs().max() > 1e-3
    options = {"sites": HEADS, "position": "readout", "n_episodes": N}
    seen = predictions_of(fl.patch, model, TASK, "zero", **options)
    assert any(torch.allclose(each, patched, atol=2e-5) for each in seen)

    zeroed = [(inner_parts(plain, n)[2], lambda _, x, y: 0 * y) for n in range(2)]
    with model.ablate_attention():
        close(model.predict(EPISODES)[:, 0], run_plain(model, plain, after=zeroed))

    normalised, passed_on = [], []
    for block, _, output, _ in (inner_parts(plain, n) for n in range(2)):
        norm = block.ln_1 if kind == "gpt2" else block.input_layernorm
        passed_on.append((norm, lambda _, x, y: normalised.append(y)))
        passed_on.append((output, lambda _, x, y: normalised.pop()))
    with model.ablate_attention("identity"):
        close(model.predict(EPISODES)[:, 0], run_plain(model, plain, after=passed_on))


def attribute(model, site=LAST, basis=BASIS, task=TASK, n_episodes=N):
    subspace = fl.Subspace(basis=basis, site=fl.Site(site) if isinstance(site, str) else site)
    return fl.attribute(model, task, subspace, n_episodes=n_episodes)


def expected_parts(model, plain):
    """By the weights, and with the stream that they add up to last."""
    (first, *zero), (second, *one) = inner_parts(plain, 0), inner_parts(plain, 1)
    inputs, outputs = [first, zero[0], one[0]], [zero[0], one[0], zero[2], one[2], second]
    embedding, *found, whole = last_tokens(model, plain, inputs, outputs)
    parts = [embedding]
    for layer in range(2):
        z, unnormalised, mlp = found[layer::2]
        weights = weights_by_head(plain, layer)
        gain, scale = gain_and_scale(plain, layer, unnormalised)
        heads = torch.einsum("bhd,hdm->hbm", z.unflatten(1, weights.shape[:2]), weights)
        parts += [*(heads * gain / scale), mlp]
    return torch.stack([*parts, whole - sum(parts), whole])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_the_parts_are_those_that_the_weights_give(kind, bridged):
    # Under a norm after attention, even a bias differs between episodes.
    options = {"attention_bias": True} if kind == "gemma3_text" else {}
    model, plain = bridged(kind, **options), hugging_face_model(kind, **options)
    terms = expected_parts(model, plain)
    centred = terms - terms.mean(-1, True) if kind.startswith("gpt") else terms
    eps = getattr(plain.config, "rms_norm_eps", 1e-5)
    normalised = centred / (centred[-1].square().mean(-1, True) + eps).sqrt()
    for site, expected in ((LAST, terms), (NORMALISED, normalised)):
        result = attribute(model, site)
        close(torch.stack([*result.parts.values(), result.total])[:, :, 0], expected @ BASIS)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_head_outputs_are_those_that_the_weights_give(kind, bridged):
    model, plain = bridged(kind), hugging_face_model(kind)
    sums = last_tokens(model, plain, outputs=[inner_parts(plain, n)[1] for n in range(2)])
    z, expected = {}, {}
    for seed, (layer, index) in enumerate(reversed(PAIRS)):
        weights = weights_by_head(plain, layer)[index]
        gain, scale = gain_and_scale(plain, layer, sums[layer])
        z[head(layer, index)] = vector = noise_like(weights[:, 0], seed)
        expected[head(layer, index)] = vector @ weights * gain / scale.mean()
    close(head_outputs(model, EPISODES, z), expected)


def test_head_outputs_of_our_own_models_and_what_they_refuse():
    model, episodes = scrambled(tiny("gpt2")), regression().sample(3, seed=0)
    vector = noise_like(torch.empty(8))
    found = head_outputs(model, episodes, {head(1, 0): vector, head(0, 1): 0 * vector})
    close(found[head(1, 0)], vector @ model.blocks[1].attn.W_O[0].detach())
    assert not found[head(0, 1)].any()
    model.add_hook("blocks.1.hook_attn_out", lambda value, hook: value.tanh())
    with pytest.raises(ValueError, match="not a sum of what the heads"):
        head_outputs(model, episodes, {head(1, 0): vector})


def test_attribute_holds_no_more_episodes_than_a_pass_takes(bridged):
    model, sizes = bridged("llama"), []
    most = model.prepare(TASK.sample(256, seed=0)).episodes_per_pass(256)
    with model.model.hooks([(LAST, lambda value, hook: sizes.append(len(value)))]):
        attribute(model, NORMALISED, n_episodes=256)
    assert max(sizes) <= 1.1 * most < 128
    assert sum(sizes) < 300  # each episode runs once, however many heads there are


@pytest.mark.parametrize("own", [False, True])
def test_a_joint_of_heads_is_split_among_them(own, bridged):
    model, task = (scrambled(tiny("gpt2")), regression()) if own else (bridged("llama"), TASK)
    episodes, basis = scored_episodes(task, N), torch.linalg.qr(noise_like(torch.empty(24, 2))).Q
    result = attribute(model, HEADS, basis, task)
    cache = model.run_with_cache(episodes)[1]
    at = range(len(episodes)), model.locate(head(0, 0), episodes).positions[:, 0]
    expected = [
        cache[f"blocks.{layer}.attn.hook_z"][at][:, index] @ rows
        for (layer, index), rows in zip(PAIRS, basis.split(8), strict=True)
    ]
    close([part[:, 0] for part in result.parts.values()], expected)
    assert sum(result.shares.values()) == pytest.approx(1)
    result.plot()
    with pytest.raises(ValueError, match="itself a sum"):
        attribute(model, fl.Joint([LAST, head(0, 0)]), basis, task)


def first_output(predictions, targets):
    """Unlike an accuracy, it shows any change."""
    return predictions[:, 0]


SOME = {"n_episodes": 32, "controls": False}
SCORED = {**SOME, "metric": first_output}
ANALYSES = {
    "evaluate": lambda m, sites: fl.evaluate(m, TASK, **SCORED),
    "probe": lambda m, sites: fl.probe(m, TASK, "relation", sites=sites, **SCORED),
    "das": lambda m, sites: fl.das(m, TASK, "relation", sites=sites, rank=1, steps=3, **SCORED),
    "trace": lambda m, sites: fl.trace(m, TASK, "relation", sites=sites, **SOME),
    "write": lambda m, sites: fl.write(m, TASK, "relation", sites=sites, n_episodes=128),
    "patch": lambda m, sites: fl.patch(m, TASK, sites=sites, **SCORED),
    "mean": lambda m, sites: fl.patch(m, TASK, "mean", sites=sites, **SCORED),
    "steer": lambda m, sites: fl.steer(m, TASK, "relation", 1, sites=sites, **SCORED),
    "erase": lambda m, sites: fl.erase(m, TASK, "relation", sites=sites, **SCORED),
    "in_context": lambda m, sites: fl.in_context_score(m, TASK, sites=sites, **SCORED),
    "icl": lambda m, sites: fl.icl_score(m, TASK, **SOME),
    "audit": lambda m, sites: fl.audit(
        m, TASK, sites=sites, n_episodes=40, steps=2, progress=False
    ),
}
QUICK = {"gpt_neox": "steer", "llama": "das", "qwen3": "trace", "gemma2": "erase", "gpt2": "probe"}


def assert_same_findings(name, bridge, twin):
    sites = ["blocks.0.hook_resid_post", HEADS]
    ours, theirs = (
        ANALYSES[name](fl.wrap(each, TASK, template=TEMPLATE, untrained=False), sites).to_frame()
        for each in (bridge, twin)
    )
    assert name == "audit" or ours["score"].notna().any()
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("kind", "name"), QUICK.items())
def test_an_analysis_finds_the_same_through_plain_hooks(kind, name, bridged):
    bridge = bridged(kind).model
    assert_same_findings(name, bridge, Twin(hugging_face_model(kind), bridge))


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_every_analysis_does_on_a_model_that_has_learned_the_task(kind, bridged, tmp_path):
    """`write` and the audit say nothing of a model that has not."""
    twin = Twin(hugging_face_model(kind), bridged(kind).model)
    model, optimiser = (
        fl.wrap(twin, TASK, template=TEMPLATE),
        torch.optim.Adam(twin.parameters(), 0.01),
    )
    for episodes in TASK.sample(32 * 250, seed=0).batches(32):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(episodes)[:, 0], episodes.y_query[:, 0]).backward()
        optimiser.step()
    bridge = bridge_to(twin.plain, tmp_path)
    for name in ANALYSES:
        assert_same_findings(name, bridge, twin)


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_the_in_weights_score_does_too(kind, bridged):
    task = fl.make_task("word_relation", n_context=3)  # it needs more verbs than the tokenizer has
    functions = {
        "to_tokens": lambda episodes: episodes.x.sum(-1) % 256,
        "to_predictions": lambda logits: logits[:, -1:, :1].expand(-1, -1, task.y.width),
        "positions": {"x": range(3), "query": -1},
    }
    bridge = bridged(kind).model
    ours, theirs = (
        fl.in_weights_score(fl.wrap(each, task, **functions), task, **SCORED).to_frame()
        for each in (bridge, Twin(hugging_face_model(kind), bridge))
    )
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("own", [True, long(False)])
@pytest.mark.parametrize("name", ["probe", "das", "trace", "patch", "mean"])
def test_a_joint_of_all_heads_is_a_joint_of_their_layers(name, own, bridged):
    model = scrambled(tiny("gpt2")) if own else bridged("llama")
    task, latent = (regression(), "w") if own else (TASK, "relation")
    heads = [head(layer, index) for layer in range(2) for index in range(2)]
    analysis = {
        "probe": functools.partial(fl.probe, model, task, latent),
        "das": functools.partial(fl.das, model, task, latent, rank=1, steps=3),
        "trace": functools.partial(fl.trace, model, task, latent),
        "patch": functools.partial(fl.patch, model, task),
        "mean": functools.partial(fl.patch, model, task, "mean"),
    }[name]
    options = SOME if own or name == "trace" else SCORED
    by_head, by_layer, fewer = (
        analysis(sites=fl.Joint(sites), **options).to_frame()["score"].to_numpy()
        for sites in (heads, [each.hook for each in heads], heads[:3])
    )
    assert by_head == pytest.approx(by_layer, abs=1e-4)
    assert by_head != pytest.approx(fewer, abs=1e-4)


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize("name", ["steer", "erase"])
def test_an_edit_at_a_joint_is_each_heads_own_map(name, own, bridged):
    model = scrambled(tiny("gpt2")) if own else bridged("llama")
    task, latent = (regression(), "w[0]") if own else (TASK, "relation")
    arguments = (model, task, latent, 1) if name == "steer" else (model, task, latent)
    seen = []

    def metric(predictions, targets):
        seen.append(predictions)
        return predictions[:, 0]

    result = getattr(fl, name)(*arguments, sites=HEADS, **SOME, metric=metric)
    episodes = scored_episodes(task, 32)
    at = range(len(episodes)), model.locate(head(0, 0), episodes).positions[:, 0]

    def edit(index, made, z, hook):
        z, own = z.clone(), z[at][:, index].double()
        own = own + (made.value[0] - own @ made.reader) @ made.writer.T
        z[*at, index] = own.float()
        return z

    hooked = model.run_with_hooks(episodes, fwd_hooks=[result.hook(model)])[:, -1]
    assert not torch.allclose(hooked, model.predict(episodes)[:, -1], atol=1e-3)
    if name == "erase":  # steering is scored on episodes of its own
        assert any(torch.allclose(each, hooked, atol=2e-5) for each in seen)
    hooks = [
        (each.site.hook, functools.partial(edit, each.site.head, each))
        for each in result._edits[result.site]
    ]
    close(model.run_with_hooks(episodes, fwd_hooks=hooks)[:, -1], hooked)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("gemma2", torch.bfloat16),
        *(long(kind, torch.bfloat16) for kind in KINDS if kind != "gemma2"),
        *(long(kind, torch.float16) for kind in KINDS),
    ],
)
@pytest.mark.parametrize("site", [LAST, NORMALISED])
def test_in_half_precision_the_shares_are_right_or_it_warns(kind, dtype, site, bridged):
    model, exact = bridged(kind, dtype), attribute(bridged(kind), site)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = attribute(model, site)
    gap = (sum(result.parts.values()) - result.total).norm()
    warned = any("rounding makes the parts miss" in str(each.message) for each in caught)
    assert warned or gap <= 0.01 * (result.total - result.total.mean(0)).norm()
    assert result.shares == pytest.approx(exact.shares, abs=0.03)
    z = {head(1, 1): noise_like(torch.empty(8))}
    rounded, precise = (head_outputs(m, EPISODES, z)[head(1, 1)] for m in (model, bridged(kind)))
    assert (rounded - precise).norm() < 0.02 * precise.norm()
    edit = [("blocks.0.hook_resid_post", lambda value, hook: 1.2 * value)]
    with model.model.hooks(edit), pytest.raises(ValueError, match="do not add up"):
        attribute(model, site)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (
            "hooked_transformer",
            {"use_normalization_before_and_after": True, "normalization_type": "RMS"},
        ),
        ("hooked_transformer", {"parallel_attn_mlp": True, "n_key_value_heads": 1}),
        ("compatible_gemma2", {}),
        *(long(f"compatible_{kind}", {}) for kind in ("gpt2", "gpt_neox", "llama")),
    ],
)
def test_the_parts_do_not_depend_on_the_models_switches(kind, options, tmp_path):
    theirs = language_model(kind.removeprefix("compatible_"), tmp_path, **options)
    if kind.startswith("compatible_"):
        theirs.enable_compatibility_mode(disable_warnings=True)
    model, z = fl.wrap(theirs, TASK, template=TEMPLATE), {head(1, 1): noise_like(torch.empty(8))}

    def found():
        return dict(attribute(model, NORMALISED).parts), head_outputs(model, EPISODES, z)

    usual = found()
    theirs.set_use_attn_result(True)
    close(found(), usual)
