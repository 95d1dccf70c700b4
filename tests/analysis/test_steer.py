"""Steering, on models whose latents lie in known directions."""

from dataclasses import replace

import pytest
import torch

import factorlens as fl
from helpers import Planted, PlantedRotate, Shift, regression, tiny

TASK = Shift()
PRECISE = {"n_episodes": 16384, "controls": False}  # a and b correlate by chance
NO_FIT = ["ceiling", "null", "random_subspace"]


def true_subspace(model, name):
    return fl.Subspace(basis=model.directions(name), site=fl.Site("hook_bottleneck"))


def test_the_scores_have_their_closed_forms():
    result = fl.steer(Planted(TASK, ["a", "b"]), TASK, "a", 2, n_episodes=4096)
    assert result.score < 0.02
    assert result.controls["ceiling"] < 1e-9
    # (a - 2)² has mean 5, for the episode's own a as for a stranger's. Without a context, b adds 1.
    assert result.controls["no_intervention"] == pytest.approx(5, rel=0.1)
    assert result.controls["null"] == pytest.approx(5, rel=0.1)
    assert result.controls["context_free"] == pytest.approx(5, rel=0.1)
    assert result.controls["random_subspace"] > 1
    assert result.target == "a = 2"


def test_through_the_true_subspace_it_is_exact_and_through_another_it_fails():
    model = Planted(TASK, ["a", "b"])
    right, wrong = (
        fl.steer(model, TASK, "a", 2, subspace=true_subspace(model, name), **PRECISE)
        for name in "ab"
    )
    assert right.score < 1e-9
    assert wrong.score == pytest.approx(6, rel=0.1)  # a stays, and b is lost


def test_a_latent_that_is_stored_but_unused_cannot_be_steered():
    result = fl.steer(Planted(TASK, ["a", "b"], used=["b"]), TASK, "a", 2, **PRECISE)
    assert result.score == pytest.approx(result.controls["no_intervention"], rel=0.05)


def test_the_hook_takes_other_values_and_leaves_other_components():
    task = regression()
    model, episodes = Planted(task, ["w"]), task.sample(16, seed=5)
    subspace = replace(true_subspace(model, "w"), basis=model.directions("w")[:, 1:])
    result = fl.steer(model, task, "w[1]", 0.5, subspace=subspace, controls=False)
    for given, value in ((None, 0.5), (-3, -3.0)):
        w = torch.stack([episodes.latents["w"][:, 0], torch.full((16,), value)], dim=1)
        steered = model.run_with_hooks(episodes, fwd_hooks=[result.hook(model, given)])
        torch.testing.assert_close(steered, task.g(episodes.x_query, {"w": w}), atol=1e-4, rtol=0)


def test_classes():
    model = PlantedRotate()
    result = fl.steer(model, model.task, "k", 2, controls=NO_FIT)
    assert result.score == result.controls["ceiling"] == 1
    # One query in four does not depend on k, and otherwise k is already 2 in one episode of three.
    assert result.controls["no_intervention"] == pytest.approx(0.5, abs=0.05)
    assert result.controls["null"] == pytest.approx(0.5, abs=0.05)


def test_latents_that_swap_together_are_set_together():
    task = fl.make_task("hidden_factor", factor_sizes=(4, 4, 4), items="one_hot", n_context=20)
    model, options = fl.make_model("constructed", task), {"n_episodes": 128, "controls": "ceiling"}
    result = fl.steer(model, task, "factor", {"factor": 1, "mapping": [1, 0, 3, 2]}, **options)
    assert result.controls["ceiling"] > 0.95
    with pytest.raises(ValueError, match="only change together"):
        fl.steer(model, task, "factor", 1, **options)
    with pytest.raises(ValueError, match="No episode of the fit shows"):
        fl.steer(model, task, "factor", {"factor": 1, "mapping": [0, 0, 0, 0]}, **options)


def test_a_class_that_never_came_up_is_refused():
    class NeverTwo(type(PlantedRotate().task)):
        def sample_latents(self, batch, draw):
            return {"k": draw.integers(2, batch), "j": draw.integers(3, batch)}

    model = PlantedRotate()
    with pytest.raises(ValueError, match="a class that never came up"):
        fl.steer(model, NeverTwo(), "k", 2, n_episodes=64)
    result = fl.steer(model, NeverTwo(), "k", 1, n_episodes=64, controls=False)
    with pytest.raises(ValueError, match="a class that never came up"):
        result.hook(model, 2)


def test_bad_input_is_refused():
    model, task = tiny("explicit_mlp"), regression()
    subspace = fl.Subspace(basis=torch.eye(16)[:, :2], site=fl.Site("hook_bottleneck"))
    with pytest.raises(ValueError, match=r"has shape \[\], but .* needs \[2\]"):
        fl.steer(model, task, "w", 1.0)
    with pytest.raises(ValueError, match="NaN"):
        fl.steer(model, task, "w[0]", float("nan"))
    with pytest.raises(TypeError, match="a number, a list or a tensor"):
        fl.steer(model, task, "w[0]", "high")
    with pytest.raises(ValueError, match="not both"):
        fl.steer(model, task, "w[0]", 1, sites="hook_bottleneck", subspace=subspace)
    with pytest.raises(ValueError, match="other weights"):
        fl.steer(model, task, "w[0]", 1, subspace=replace(subspace, model_fingerprint="other"))
    with pytest.raises(ValueError, match="opaque"):
        fl.steer(model, fl.make_task("mlp_regression"), "weights", 0)
    with pytest.raises(TypeError, match="integer class labels"):
        fl.steer(PlantedRotate(), PlantedRotate().task, "k", 0.5)
