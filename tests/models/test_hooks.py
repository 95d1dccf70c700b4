import pytest
import torch

import factorlens as fl
from helpers import KINDS, noise_like, regression, scrambled, tiny

every_model = pytest.mark.parametrize(
    "model",
    [scrambled(tiny(kind, attn_only=attn_only)) for kind in KINDS for attn_only in (False, True)],
    ids=lambda model: f"{model.kind}-{'attn' if model.cfg.attn_only else 'full'}",
)
EPISODES = regression().sample(3, n_query=2, seed=0)
EVERYWHERE = [(lambda name: True, lambda value, hook: value)]


@pytest.mark.parametrize("size", ["small", "paper"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_fast_and_the_hooked_path_agree(kind, size):
    model = fl.make_model(kind, regression(), size=size)
    model = scrambled(model) if size == "small" else model
    fast, hooked = model(EPISODES), model.run_with_hooks(EPISODES, fwd_hooks=EVERYWHERE)
    torch.testing.assert_close(fast, hooked, atol=1e-5, rtol=0)
    gradients = [
        torch.autograd.grad(out.mean(), list(model.parameters())) for out in (fast, hooked)
    ]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_the_fast_path_is_taken_only_when_nothing_looks(monkeypatch):
    model, fused, calls = tiny("gpt2"), torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *args, **kwargs: calls.append(1) or fused(*args, **kwargs),
    )
    model.run_with_cache(EPISODES, names_filter="blocks.0.hook_resid_post")
    assert len(calls) == 2
    model.run_with_cache(EPISODES, names_filter="blocks.0.attn.hook_pattern")
    assert len(calls) == 3


@every_model
def test_every_hook_runs_once_and_its_edit_counts(model):
    clean = model(EPISODES)
    for name in model.hook_dict:
        calls = []
        identity = [(name, lambda value, hook, calls=calls: calls.append(1) or value.clone())]
        same = model.run_with_hooks(EPISODES, fwd_hooks=identity)
        assert len(calls) == 1, name
        assert (same - clean).abs().max() < 1e-5, name
        perturbation = [(name, lambda value, hook: value + noise_like(value))]
        assert (
            model.run_with_hooks(EPISODES, fwd_hooks=perturbation) - clean
        ).abs().max() > 1e-3, name


@every_model
def test_a_hook_may_write_into_its_value(model):
    weights = model.fingerprint()
    for name in model.hook_dict:

        def in_place(value, hook):
            value[0] += noise_like(value[0])

        def on_a_copy(value, hook):
            value = value.clone()
            in_place(value, hook)
            return value

        written = model.run_with_hooks(EPISODES, fwd_hooks=[(name, in_place)])
        expected = model.run_with_hooks(EPISODES, fwd_hooks=[(name, on_a_copy)])
        assert torch.allclose(written, expected, atol=1e-5), name
        torch.autograd.grad(written.sum(), model.embed.W_E)
    assert model.fingerprint() == weights


@pytest.mark.parametrize("name", ["attn.hook_pattern", "attn.hook_result", "ln1.hook_scale"])
@pytest.mark.parametrize("way", ["forward", "pre", "backward", "instance", "global"])
def test_other_libraries_observers_leave_the_fast_path(name, way):
    model, seen = tiny("gpt2"), []
    point = model.hook_dict[f"blocks.0.{name}"]

    def note(module, *_):
        seen.append(module)

    if way == "instance":
        point.forward = lambda value: note(point) or value
    register = {
        "forward": point.register_forward_hook,
        "pre": point.register_forward_pre_hook,
        "backward": point.register_full_backward_hook,
        "instance": model.register_forward_hook,
        "global": torch.nn.modules.module.register_module_forward_hook,
    }[way]
    with register(note):
        model(EPISODES).sum().backward()
    assert point in seen


@pytest.mark.parametrize(
    "call",
    [
        lambda model, name: model.run_with_hooks(EPISODES, fwd_hooks=[(name, print)]),
        lambda model, name: model.run_with_cache(EPISODES, names_filter=name),
        lambda model, name: model.run_with_cache(EPISODES, names_filter=[name]),
        lambda model, name: model.add_hook(name, print),
        lambda model, name: fl.probe(model, model.task, "w", sites=name),
        lambda model, name: fl.das(model, model.task, "w", sites=name),
    ],
)
def test_a_mistyped_hook_lists_the_near_matches(call):
    with pytest.raises(KeyError, match=r"Did you mean 'blocks\.1\.hook_resid_post'"):
        call(tiny("gpt2"), "blocks.1.resid_post")
