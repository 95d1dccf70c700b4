"""Analyses draw their episodes on the CPU, so a model's device should change only the rounding."""

import lookup
import pandas as pd
import pytest
import torch
from outsiders import language_model, relation

import factorlens as fl
from helpers import classification, regression, scrambled, tiny

FEW = {"n_episodes": 128}


def attribute(model, task, latent):
    site = model.default_sites()[-1]
    found = fl.das(model, task, latent, sites=site, rank=2, steps=2, controls=False, **FEW)
    return fl.attribute(model, task, found.subspace, **FEW)


def steer(model, task, latent):
    values = {name: each[0] for name, each in task.sample(1, seed=0).latents.items()}
    return fl.steer(model, task, latent, values if task.swap_together else values[latent], **FEW)


ANALYSES = {
    "evaluate": lambda model, task, latent: fl.evaluate(model, task, **FEW),
    "probe": lambda *given: fl.probe(*given, **FEW),
    "das": lambda *given: fl.das(*given, rank=2, steps=2, **FEW),
    "boundless_das": lambda *given: fl.das(
        *given, rank="boundless", steps=2, controls=False, **FEW
    ),
    "audit": lambda *given: fl.audit(*given, steps=2, progress=False, **FEW),
    "patch": lambda model, task, latent: fl.patch(model, task, n_sources=2, **FEW),
    "patch_mean": lambda model, task, latent: fl.patch(model, task, "mean", **FEW),
    "steer": steer,
    "erase": lambda *given: fl.erase(*given, **FEW),
    "attribute": attribute,
}
SCORES = {
    "icl_score": fl.icl_score,
    "in_context_score": fl.in_context_score,
    "in_weights_score": fl.in_weights_score,
}
MODELS = {
    "explicit_mlp": lambda: (tiny("explicit_mlp", regression(), n_layers=1), "w"),
    "gpt2": lambda: (tiny("gpt2", classification(), n_layers=1), "factor"),
}


def assert_same_on_both(analyse, model, device):
    here = analyse().to_frame()
    model.to(device)
    there = analyse().to_frame()
    assert next(model.parameters()).device.type == device.type
    # Rounding can tip one of a few dozen test episodes into another class.
    pd.testing.assert_frame_equal(there, here, atol=0.05, rtol=0.01)


def test_routes_and_a_circuit_are_those_of_the_cpu(gpu):
    def analyse(model):
        found = fl.circuit(model, model.task, "table", n_episodes=128)
        routes = fl.routes(model, model.task, "table", **FEW)
        return found.to_frame(), found.heads, found.edges, routes.to_frame()

    both = analyse(lookup.trained()), analyse(lookup.trained().to(gpu.device))
    assert len(both[0][2])
    for here, there in zip(*both, strict=True):
        pd.testing.assert_frame_equal(there, here, atol=0.05, rtol=0.01)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysis_gives_the_table_of_the_cpu(gpu, name, kind):
    model, latent = MODELS[kind]()
    scrambled(model)
    assert_same_on_both(lambda: ANALYSES[name](model, model.task, latent), model, gpu.device)


@pytest.mark.parametrize("name", SCORES)
def test_a_score_is_that_of_the_cpu(gpu, name):
    model = scrambled(tiny("gpt2", classification(), n_layers=1))
    assert_same_on_both(lambda: SCORES[name](model, model.task, **FEW), model, gpu.device)


def test_das_gives_the_table_of_the_cpu_for_a_recurrent_model(gpu):
    model = scrambled(tiny("lstm"))
    assert_same_on_both(lambda: ANALYSES["das"](model, model.task, "w"), model, gpu.device)


def test_what_was_fitted_on_the_device_is_on_the_cpu_and_hooks_into_the_model(gpu):
    model = scrambled(tiny("explicit_mlp")).to(gpu.device)
    options = {"sites": "hook_bottleneck", "rank": 16, "steps": 1, "controls": False}
    subspace = fl.das(model, model.task, "w", **options, **FEW).subspace
    assert subspace.basis.device.type == "cpu"
    base, source, _ = model.task.counterfactuals(4, "w", same_query=True, seed=0)
    swapped = model.run_with_hooks(base, fwd_hooks=[subspace.hook(model, source)])
    torch.testing.assert_close(swapped, model(source), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["probe", "das", "patch"])
def test_a_wrapped_language_model_gives_the_table_of_the_cpu(gpu, name, tmp_path):
    bridge, task = language_model("gpt2", tmp_path), relation()

    def analyse():
        model = fl.wrap(bridge, task, template=" {x}: {y}\n", sites="blocks.0.hook_resid_post")
        if name == "patch":
            return fl.patch(model, task, controls=False, n_episodes=32)
        options = {"rank": 2, "steps": 2} if name == "das" else {}
        return getattr(fl, name)(model, task, "relation", controls=False, n_episodes=64, **options)

    assert_same_on_both(analyse, bridge, gpu.device)
