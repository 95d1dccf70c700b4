"""The untrained control that `wrap` builds from a model's own configuration."""

import copy
import gc
import random
import socket
import warnings
import weakref

import numpy as np
import pytest
import torch
from outsiders import (
    KINDS,
    TEMPLATE,
    hugging_face_model,
    language_model,
    make_tokenizer,
    needs_bridge,
    relation,
    state_of,
)
from torch import nn

import factorlens as fl
from factorlens.core import checks
from factorlens.models.wrapped import untrained
from factorlens.models.wrapped.foreign import weights_of
from helpers import scrambled

TASK = relation()
EPISODES = TASK.sample(4, split="test", seed=0)


def wrapped(model, **options):
    return fl.wrap(model, TASK, template=TEMPLATE, **options)


def saved_tokenizer(folder):
    """TransformerLens 3 loads a tokenizer again from where it came."""
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    return type(tokenizer).from_pretrained(folder)


def booted(source, folder):
    if source == "native":
        sizes = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_head": 8, "n_ctx": 256}
        tokenizer = saved_tokenizer(folder)
        config = {**sizes, "d_vocab": len(tokenizer), "d_mlp": 32, "act_fn": "gelu", "seed": 3}
        return scrambled(needs_bridge().boot_native(config, tokenizer=tokenizer)).eval()
    if source == "hf_model":
        boot = needs_bridge().boot_transformers
        inner = hugging_face_model("llama", architectures=["LlamaForCausalLM"])
        return boot("nowhere", hf_model=inner, tokenizer=saved_tokenizer(folder), device="cpu")
    if source == "hooked_transformer":
        model = language_model(source, folder)
        # As `from_pretrained` leaves it, and with a seed.
        model.cfg.tokenizer_name, model.cfg.init_weights, model.cfg.seed = "nowhere", False, 3
        return model
    if source == "bfloat16":
        return language_model("gpt2", folder, torch.bfloat16)
    model = language_model(source.removeprefix("compatible_"), folder)
    if source.startswith("compatible_"):
        model.enable_compatibility_mode(disable_warnings=True)
    return model


def random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def configs(model):
    inner = getattr(getattr(model, "original_model", None), "config", None)
    return repr(vars(model.cfg)), repr(inner), repr(model.tokenizer)


@pytest.mark.parametrize(
    "source",
    [
        *("hooked_transformer", "native", "hf_model", "compatible_gpt2", "bfloat16", "gemma2"),
        *(pytest.param(kind, marks=pytest.mark.long) for kind in KINDS if kind != "gemma2"),
        *(pytest.param(f"compatible_{k}", marks=pytest.mark.long) for k in KINDS if k != "gpt2"),
    ],
)
def test_a_copy_has_the_models_shape_and_nothing_else_of_it(source, tmp_path, capfd, monkeypatch):
    theirs, seen = booted(source, tmp_path), []
    if source != "native":
        theirs.set_use_attn_result(True)
    model = wrapped(theirs)
    expected = model.run_with_cache(EPISODES)[1]
    theirs.add_hook("blocks.0.hook_resid_post", lambda value, hook: seen.append(hook))
    before = state_of(theirs), configs(theirs), random_states(), model.fingerprint()
    capfd.readouterr()
    with monkeypatch.context() as patched, warnings.catch_warnings(action="error"):
        patched.setattr(socket, "socket", lambda *_, **__: pytest.fail("It used the network."))
        first, second = model.untrained(1), model.untrained(2)
    assert tuple(capfd.readouterr()) == ("", "")
    assert before == (state_of(theirs), configs(theirs), random_states(), model.fingerprint())

    def layout(cache):
        return {name: (value.shape, value.dtype) for name, value in cache.items()}

    # With processed weights, a bridge leaves out some hooks inside a gated MLP.
    assert layout(first.run_with_cache(EPISODES)[1]).items() >= layout(expected).items()
    assert first.predict(EPISODES).isfinite().all()
    assert not seen
    assert first.model.tokenizer is theirs.tokenizer
    assert not any(module.training for module in first.modules())
    assert first.fingerprint() != second.fingerprint()

    # Whatever becomes of the trained weights, a seed gives the same copy.
    with torch.no_grad():
        for module in model.modules():
            for weight in (*module._parameters.values(), *module._buffers.values()):
                if weight is not None and weight.is_floating_point():
                    weight.fill_(torch.nan)
    again = wrapped(theirs).untrained(1)
    assert again.fingerprint() == first.fingerprint()
    assert again.predict(EPISODES).equal(first.predict(EPISODES))


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("gemma2", marks=pytest.mark.long)])
def test_a_copy_is_what_hugging_face_initialises(kind, tmp_path):
    import transformers

    fresh = wrapped(language_model(kind, tmp_path)).untrained(5)
    config = copy.deepcopy(hugging_face_model(kind).config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(untrained.derive_seed(5, "untrained copy"))
        plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = fresh.to_tokens(EPISODES)
    torch.testing.assert_close(fresh.model(tokens), plain(tokens).logits)
    inner = fresh.model.original_model
    assert inner.config._attn_implementation == "eager"
    assert inner.get_input_embeddings().weight is inner.get_output_embeddings().weight


@pytest.mark.parametrize("source", ["hooked_transformer", "compatible_llama"])
def test_a_large_copy_is_freed_when_it_is_dropped(source, tmp_path, monkeypatch):
    monkeypatch.setattr(untrained, "_WORTH_COLLECTING", 0)
    model = wrapped(booted(source, tmp_path))
    gc.disable()
    try:
        fresh = model.untrained(0)
        fl.patch(fresh, TASK, n_episodes=10, controls=False)
        weights = [weakref.ref(each) for each in weights_of(fresh.modules())]
        del fresh
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def without_room(model, monkeypatch):
    monkeypatch.setattr(checks, "_TOO_SMALL_TO_ASK", 0)
    monkeypatch.setattr(checks, "free_memory", lambda device: 1000)


def with_an_adapter(model, monkeypatch):
    model.blocks[0].add_module("adapter", nn.Bilinear(2, 2, 2))


@pytest.mark.parametrize("kind", ["hooked_transformer", "gpt2"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without_room, "A second copy of the model would need"),
        (with_an_adapter, "differs from what its configuration describes"),
    ],
)
def test_where_there_can_be_no_copy_it_warns_once(kind, change, cause, tmp_path, monkeypatch):
    model = wrapped(language_model(kind, tmp_path))
    change(model.model, monkeypatch)
    with pytest.warns(UserWarning, match=f"no untrained control.*{cause}") as caught:
        assert [model.untrained(0), model.untrained(1)] == [None, None]
    assert len(caught) == 1


@pytest.mark.parametrize("kind", ["hooked_transformer", "gpt2"])
def test_analyses_have_the_control_unless_it_is_turned_off(kind, tmp_path):
    theirs = language_model(kind, tmp_path)
    for options, expected in (({}, True), ({"untrained": False}, False)):
        result = fl.probe(wrapped(theirs, **options), TASK, "relation", n_episodes=32)
        assert ("untrained" in result.controls) == expected
