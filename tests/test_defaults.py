"""Another default device or dtype of torch changes nothing that a seed gives."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from gpu.variants import VARIANTS
from small_tasks import small_options

import factorlens as fl
from factorlens.core.randomness import usual_defaults
from helpers import Shift, classification, regression, tiny

DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)


@contextmanager
def other_defaults(dtype):
    """A tensor that strays to the meta device has no values, so it cannot go unnoticed."""
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            yield
            assert (torch.empty(0).is_meta, torch.get_default_dtype()) == (True, dtype)
    finally:
        torch.set_default_dtype(torch.float32)


def all_it_gives(task):
    episodes = task.sample(2, n_query=2, split="test", seed=0)
    given = [episodes[1:].x, episodes.y, episodes.latents, task.posterior(episodes)]
    if not (task.why_no_g or task.why_no_latents):
        pooled = task if isinstance(task, fl.BeliefTask) else task.with_latent_pool(1)
        pairs = pooled.counterfactuals(2, next(iter(task.latents)), seed=0)
        given.append(pairs.target.y)
    return [*given, task.reference(episodes)]


@pytest.mark.parametrize("name", fl.list_tasks())
def test_a_built_in_task_gives_the_same_tensors(name, tmp_path):
    options = {"n_context": 4, **small_options(name, tmp_path)}
    usual = all_it_gives(fl.make_task(name, **options))
    for dtype in (torch.bfloat16, torch.float64):
        with other_defaults(dtype):
            found = all_it_gives(fl.make_task(name, **options))
        torch.testing.assert_close(found, usual, rtol=0, atol=0)


@DTYPES
@pytest.mark.parametrize("name", VARIANTS)
def test_a_model_starts_and_trains_alike(name, dtype):
    def losses(model):
        return fl.train(model, model.task, steps=2, batch_size=2, **options).history["loss"]

    options = {"progress": False, "device": "cpu", "precision": "fp32", "optimizer": "muon"}
    with other_defaults(dtype):
        model = VARIANTS[name]()
        assert model.embed.W_E.dtype == torch.promote_types(dtype, torch.float32)
        fresh, found = model.untrained(1), losses(model)
    usual = VARIANTS[name]()
    assert fresh.float().fingerprint() == usual.untrained(1).fingerprint()
    np.testing.assert_allclose(found, losses(usual), rtol=2e-2 if dtype == torch.float64 else 0)


@DTYPES
def test_a_run_resumes_and_loads_with_its_own_weights(dtype, tmp_path):
    def stop(progress):
        if progress.step == 2:
            raise KeyboardInterrupt

    def train(model, **options):
        fixed = {"episodes": 6, "batch_size": 2, "n_context": lambda step: 3, "device": "cpu"}
        return fl.train(model, model.task, steps=3, progress=False, **fixed, **options).model

    with pytest.raises(KeyboardInterrupt):
        train(tiny("gpt2"), out=tmp_path, callbacks=[stop], checkpoint_every=1)
    with other_defaults(dtype):
        train(tiny("gpt2").float(), out=tmp_path)
        loaded = fl.load(tmp_path)
    assert loaded.fingerprint() == train(tiny("gpt2")).fingerprint()


class Mixed(Shift):
    def __init__(self):
        self.mixing = torch.eye(1)

    def sample_inputs(self, shape, latents, draw):
        return draw.normal(*shape, 1) @ self.mixing @ torch.eye(1)


def test_a_users_task_follows_float64_with_the_same_numbers():
    with other_defaults(torch.float64):
        task = Mixed()
        with usual_defaults():  # as in an analysis
            x = task.sample(2, seed=0).x
        fl.make_model("known_decoder", task, n_layers=1)
    assert x.dtype == torch.float64
    assert torch.equal(x, Shift().sample(2, seed=0).x.double())


def test_the_construction_passes_its_check():
    with other_defaults(torch.bfloat16):
        task = classification(items="one_hot")
        assert fl.check_construction(fl.make_model("constructed", task), task, n_episodes=4)


def test_the_defaults_come_back_after_an_error():
    with other_defaults(torch.float64), pytest.raises(ValueError, match="dim"):
        regression(dim=0)


def scores_of_every_analysis(model):
    task, few, site = model.task, {"n_episodes": 64}, "blocks.0.hook_resid_post"
    swapped = fl.das(model, task, "w[0]", sites=site, rank=1, steps=2, **few)
    probed = fl.probe(model, task, "w", **few)
    verdict = fl.audit(model, task, "w[0]", steps=2, progress=False, **few).verdicts["w[0]"]
    results = [
        *(swapped, swapped.subspace.score(model, task, **few)),
        *(probed, probed.probe.score(model, task, **few), verdict.probe),
        *(each(model, task, **few) for each in (fl.evaluate, fl.patch)),
        *(each(model, task, "w", **few) for each in (fl.trace, fl.erase)),
        fl.steer(model, task, "w[0]", 1.0, subspace=swapped.subspace, **few),
        fl.attribute(model, task, swapped.subspace, **few),
    ]
    return [each.score for each in results]


@pytest.mark.filterwarnings("ignore:The eraser has")
def test_analyses_give_the_same_under_other_defaults_and_on_weights_from_inference_mode():
    usual = scores_of_every_analysis(tiny("implicit", n_layers=1))
    with torch.inference_mode():
        model = tiny("implicit", n_layers=1)
    with other_defaults(torch.bfloat16):
        assert scores_of_every_analysis(model) == usual
    assert all(each.is_inference() for each in model.parameters())
    with other_defaults(torch.float64):
        found = scores_of_every_analysis(tiny("implicit", n_layers=1))
    # An untrained model has no one best subspace, so what writes to the fitted one is left out.
    np.testing.assert_allclose(found[:-1], usual[:-1], rtol=0.02, atol=0.02)


def test_a_wrapped_model_in_float64_keeps_its_precision_and_its_users_defaults():
    known, seen = fl.hand_built("ridge_at_separator"), set()
    inner = known.model.model.double()
    inner.origin += 1e9
    inner.hook_embed.add_hook(lambda value, hook: seen.add(torch.get_default_dtype()))
    torch.set_default_dtype(torch.float64)
    try:
        options = {"n_episodes": 128, "steps": 2, "maps": False, "progress": False}
        verdict = fl.audit(known.model, known.task, "w", **options).verdicts["w"]
    finally:
        torch.set_default_dtype(torch.float32)
    assert (verdict.mechanism, verdict.decodable, seen) == ("summary", True, {torch.float64})
