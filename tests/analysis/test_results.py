"""What holds for every analysis."""

import json
from dataclasses import FrozenInstanceError

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

import factorlens as fl
from helpers import classification, regression, run_python, scrambled, tiny

ANALYSES = {
    "evaluate": lambda model, **more: fl.evaluate(model, model.task, n_episodes=32, **more),
    "probe": lambda model, **more: fl.probe(model, model.task, "w", n_episodes=32, **more),
    "ablated": lambda model, **more: ANALYSES["probe"](model, ablate_attention=True, **more),
    "das": lambda model, **more: fl.das(model, model.task, "w[0]", n_episodes=32, steps=2, **more),
}
every_analysis = pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES)


def state_of(model):
    return (
        model.fingerprint(),
        [(p.requires_grad, p.grad is None) for p in model.parameters()],
        [module.training for module in model.modules()],
        [list(module._forward_hooks) for module in model.modules()],
        [block.attn.ablation for block in model.blocks],
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        torch.is_grad_enabled(),
    )


COMPOSITES = {
    "audit": lambda model: fl.audit(
        model, model.task, "w[0]", n_episodes=40, steps=2, progress=False
    ),
    "boundless": lambda model: ANALYSES["das"](model, rank="boundless", fit_to="model"),
}


@pytest.mark.parametrize("name", ANALYSES | COMPOSITES)
@pytest.mark.parametrize("fails_at", [None, 3])
def test_the_model_is_handed_back_as_it_was(name, fails_at):
    analyse, model, calls = (ANALYSES | COMPOSITES)[name], tiny("explicit_mlp").train(), []
    model.embed.requires_grad_(False)
    model.ln_final.eval()

    def users_hook(value, hook):
        calls.append(hook.name)
        if len(calls) == fails_at:
            raise ZeroDivisionError

    model.add_hook("hook_bottleneck", users_hook)
    model.run_with_hooks(
        model.task.sample(1),
        fwd_hooks=[("hook_embed", lambda value, hook: None)],
        reset_hooks_end=False,
    )
    before = state_of(model)
    if fails_at:
        with pytest.raises(ZeroDivisionError):
            analyse(model)
    else:
        analyse(model)
    assert len(calls) >= 3
    assert state_of(model) == before


@pytest.mark.parametrize("score", [fl.in_weights_score, fl.in_context_score, fl.icl_score])
def test_the_scores_hand_the_model_back_too(score):
    model = tiny("gpt2", classification()).train()
    model.add_hook("hook_embed", lambda value, hook: value)
    before = state_of(model)
    score(model, model.task, n_episodes=32)
    assert state_of(model) == before


@pytest.mark.parametrize("name", ["evaluate", "probe", "das"])
def test_a_users_hook_stays_in_force(name):
    hooked, edited = scrambled(tiny("implicit")), scrambled(tiny("implicit"))
    hooked.add_hook("hook_embed", lambda value, hook: 2 * value)
    edited.embed.W_E.data *= 2
    edited.add_hook("hook_embed", lambda value, hook: value)  # so that both round alike
    scores = [ANALYSES[name](m, controls=False).score for m in (hooked, edited)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    assert scores[0] != ANALYSES[name](scrambled(tiny("implicit")), controls=False).score


@every_analysis
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_seed_alone_fixes_the_result(analyse, mode):
    model = tiny("gpt2")
    with mode():
        first = analyse(model)
    pd.testing.assert_frame_equal(first.to_frame(), analyse(model).to_frame())
    assert first.score != analyse(model, seed=1).score


@every_analysis
def test_a_result_is_frozen_tabulated_plotted_and_saved(analyse, tmp_path):
    result = analyse(tiny("explicit_mlp"))
    table = result.to_frame()
    assert table.dtypes.equals(ANALYSES["evaluate"](tiny("gpt2")).to_frame().dtypes)
    assert set(table["control"]) == {"model", *result.controls}
    assert result.interval[0] <= result.score <= result.interval[1]
    with pytest.raises(FrozenInstanceError):
        result.metric = "other"
    ax = plt.subplots()[1]
    assert result.plot(ax) is ax is not result.plot()

    result.save(tmp_path)
    loaded = fl.load(tmp_path)
    assert (type(loaded), repr(loaded), loaded.site) == (type(result), repr(result), result.site)
    pd.testing.assert_frame_equal(loaded.to_frame(), table)


def test_results_with_classes_plot_and_save(tmp_path):
    task = classification()
    result = fl.probe(
        tiny("gpt2", task), task, "factor_0", ablate_attention="identity", n_episodes=32
    )
    result.save(tmp_path)
    loaded = fl.load(tmp_path).probe
    assert loaded.score(tiny("gpt2", task), task, n_episodes=16).score == result.score


RELOAD = """
import json, sys
import factorlens as fl

names = ("model", "probe", "subspace")
model, probe, subspace = (fl.load(f"{sys.argv[1]}/{name}") for name in names)
base, source, _ = model.task.counterfactuals(4, "w[0]", seed=2)
readings = []
hooks = [probe.hook(model, readings), subspace.hook(model, source)]
numbers = [
    model(base).tolist(),
    model.run_with_hooks(base, fwd_hooks=hooks).tolist(),
    readings[0].tolist(),
    subspace.score(model, model.task, n_episodes=16).score,
]
print(json.dumps(numbers))
"""


@pytest.mark.slow
def test_a_new_process_gives_the_same_numbers(tmp_path):
    model = scrambled(tiny("explicit_transformer", regression(bias=True)))
    probe, found = ANALYSES["probe"](model).probe, ANALYSES["das"](model)
    for name, thing in {"model": model, "probe": probe, "subspace": found.subspace}.items():
        thing.save(tmp_path / name)
    base, source, _ = model.task.counterfactuals(4, "w[0]", seed=2)
    readings = []
    hooks = [probe.hook(model, readings), found.subspace.hook(model, source)]
    patched = model.run_with_hooks(base, fwd_hooks=hooks)
    child = run_python(RELOAD, tmp_path)
    assert child.returncode == 0, child.stderr
    score = found.subspace.score(model, model.task, n_episodes=16).score
    # The sweep hooked the last block too, which then computed every position and rounded otherwise.
    assert score == pytest.approx(found.score, abs=1e-7)
    expected = [model(base).tolist(), patched.tolist(), readings[0].tolist(), score]
    assert json.loads(child.stdout) == expected


def test_a_users_own_subspace_takes_a_hooks_name_and_asks_for_its_latent():
    model = tiny("explicit_mlp")
    own = fl.Subspace(basis=torch.eye(model.cfg.d_model)[:, :1], site="hook_bottleneck")
    assert own.score(model, model.task, latent="w", n_episodes=32).site.hook == "hook_bottleneck"
    with pytest.raises(ValueError, match="latent="):
        own.score(model, model.task)
