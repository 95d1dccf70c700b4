"""What patch, steer, erase and attribute all promise, on our models and on wrapped ones."""

import pandas as pd
import pytest
import torch
from outsiders import TEMPLATE, language_model, relation, state_of

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from helpers import regression, scrambled, tiny

LAST = "blocks.1.hook_resid_post"
SUBSPACE = fl.Subspace(basis=torch.eye(16)[:, :2], site=fl.Site(LAST))
NAMES = ["task_vector", "mean", "steer", "erase", "attribute"]


def analyse(name, model, task, latent="w[0]", **options):
    options = {"n_episodes": 32, "controls": False, **options}
    if name == "steer":
        return fl.steer(model, task, latent, 1, **options)
    if name == "erase":
        return fl.erase(model, task, latent, **options)
    if name == "attribute":
        return fl.attribute(model, task, SUBSPACE, **options)
    return fl.patch(model, task, name, **options)


def hooked_answers(result, model, task):
    source = [task.sample(1, seed=1)] if "task vector" in result.target else []
    return model.run_with_hooks(task.sample(4, seed=2), fwd_hooks=[result.hook(model, *source)])


@pytest.mark.parametrize("name", NAMES)
def test_results_repeat_show_and_survive_saving(name, tmp_path):
    model, task = scrambled(tiny("gpt2")), regression()
    random_state = torch.get_rng_state()
    result = analyse(name, model, task)
    assert torch.get_rng_state().equal(random_state)
    result.save(tmp_path / "result")
    loaded = fl.load(tmp_path / "result")
    for other in (loaded, analyse(name, model, task)):
        pd.testing.assert_frame_equal(other.to_frame(), result.to_frame())
        assert (type(other), repr(other)) == (type(result), repr(result))
    shared = fl.evaluate(model, task, n_episodes=4, controls=False).to_frame()
    assert result.to_frame().dtypes.equals(shared.dtypes)
    assert result.interval[0] < result.score < result.interval[1]
    assert "<table" in loaded._repr_html_()
    loaded.plot()
    if name == "attribute":
        assert loaded.shares == result.shares
        assert all(loaded.parts[part].equal(each) for part, each in result.parts.items())
        return
    assert hooked_answers(loaded, model, task).equal(hooked_answers(result, model, task))
    if name != "task_vector":  # which is taken from the model that it goes into
        with pytest.raises(ValueError, match="other weights"):
            result.hook(tiny("gpt2"))


@pytest.mark.parametrize("name", NAMES)
def test_the_model_is_left_as_it_was_whichever_pass_raises(name):
    model, task, passes = scrambled(tiny("gpt2")).train(), regression(), []
    model.embed.W_E.requires_grad_(False)
    limit = None

    def count(value, hook):
        passes.append(model.training)
        if len(passes) == limit:
            raise KeyboardInterrupt

    model.add_hook("hook_embed", count)
    before = state_of(model)
    analyse(name, model, task)
    assert passes
    assert not any(passes)
    for limit in range(1, len(passes) + 1, 2):  # noqa: B007 (the hook reads it)
        passes.clear()
        with pytest.raises(KeyboardInterrupt):
            analyse(name, model, task)
        assert state_of(model) == before


@pytest.fixture(scope="module", params=["hooked_transformer", "gpt2"])
def own(request, tmp_path_factory):
    return language_model(request.param, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("name", NAMES)
def test_they_work_on_prompts_of_unequal_length(own, name):
    task, before = relation(), state_of(own)
    model = fl.wrap(own, task, template=TEMPLATE)
    options = {"zero_shot": True, "n_sources": 2} if name == "task_vector" else {}
    result = analyse(name, model, task, "relation", controls=True, **options)
    assert ("untrained" in result.controls) == (name == "task_vector")
    assert state_of(own) == before
    if name == "attribute":
        assert len(result.parts) == 8
        return
    source = [task.sample(1, seed=1)] if name == "task_vector" else []
    episodes, hooks = task.sample(4, seed=2), [result.hook(model, *source)]
    together = model.run_with_hooks(episodes, fwd_hooks=hooks)
    alone = torch.cat([model.run_with_hooks(one, fwd_hooks=hooks) for one in episodes.batches(1)])
    torch.testing.assert_close(together, alone, atol=2e-5, rtol=0)
    assert not torch.allclose(together, model(episodes), atol=1e-4)


def test_a_wrapped_model_has_the_heads_that_its_weights_give(own):
    task = relation()
    model = fl.wrap(own, task, template=TEMPLATE)
    result = analyse("attribute", model, task)
    request = Plan.of(task, "test", None, 32, 0).parts().test
    episodes, name = task.sample(16, split="test", seed=request.seed), "blocks.1.attn.hook_z"
    positions = model.locate(fl.Site(name), episodes).positions[:, 0]
    z = model.run_with_cache(episodes, names_filter=name)[1][name][range(16), positions]
    by_weights = z[:, 1] @ own.blocks[1].attn.W_O[1] @ SUBSPACE.basis
    torch.testing.assert_close(result.parts[f"{name} head 1"][:, 0], by_weights, atol=1e-5, rtol=0)
