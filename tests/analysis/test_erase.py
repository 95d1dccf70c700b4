"""LEACE's guarantees, and erasure in models whose latents lie in known directions."""

import pytest
import torch
from concept_erasure import LeaceEraser
from sklearn.neighbors import KNeighborsRegressor

import factorlens as fl
from factorlens.analysis.erase import Code, fit_leace
from helpers import Planted, PlantedRotate, Shift, classification, noise_like, tiny

TASK = Shift()
RANDOM = ["shuffled_labels", "random_subspace"]


def noise(*shape, seed):
    return noise_like(torch.empty(shape), seed).double()


def r2(features, labels):
    """Of least squares on the same samples, for each column."""
    features, labels = features - features.mean(0), labels - labels.mean(0)
    weights = torch.linalg.lstsq(features, labels, rcond=1e-10, driver="gelsd").solution
    return (features @ weights).square().sum(0) / labels.square().sum(0)


def erased(features, labels):
    return fit_leace(features, Code.fit(labels)(labels)).at(None)(features[:, None])[:, 0]


def test_it_erases_what_the_package_leaves_in_by_default():
    z = noise(2000, 2, seed=0)
    features = z @ noise(2, 8, seed=1) + 0.1 * noise(2000, 8, seed=2)
    small_units, nearly_equal = 1e-3 * z, z @ torch.tensor([[1, 1], [0, 1e-3]]).double()
    for labels in (small_units, nearly_equal):
        assert r2(LeaceEraser.fit(features, labels)(features), z).max() > 0.9
        assert r2(erased(features, labels), z).max() < 1e-9


@pytest.mark.parametrize(("n", "d"), [(500, 1), (500, 2), (500, 12), (20, 40)])
def test_no_covariance_is_left_whatever_the_scales(n, d):
    z, scales = noise(n, 1, seed=0), torch.logspace(-4, 4, d).double()
    features = (noise(n, d, seed=1) + z) * scales
    after = erased(features, z)
    assert ((after / scales).T @ (z - z.mean()) / n).abs().max() < 1e-8
    torch.testing.assert_close(after.mean(0), features.mean(0))


def test_it_is_the_least_squares_erasure():
    z = noise(20000, 2, seed=0)
    features = z @ noise(2, 6, seed=1) + noise(20000, 6, seed=2) @ noise(6, 6, seed=3)
    theirs = LeaceEraser.fit(features, z, shrinkage=False)(features)
    assert (erased(features, z) - theirs).norm() < 0.01 * (features - theirs).norm()


def test_a_used_latent_costs_its_variance():
    result = fl.erase(Planted(TASK, ["a", "b"]), TASK, "a", controls=RANDOM)
    assert result.rank == 1
    assert result.score == pytest.approx(1, rel=0.1)
    assert result.controls["no_intervention"] < 1e-9
    assert result.probe_after.score < 0.02
    assert result.probe_after.controls["no_intervention"] > 0.999
    for name in RANDOM:
        assert result.controls[name] < result.interval[0]
        assert result.probe_after.controls[name] > 0.2


def test_an_unused_latent_is_erased_at_no_cost():
    model = Planted(TASK, ["a", "b"], used=["b"])
    result = fl.erase(model, TASK, "a", n_episodes=16384, controls=False)
    assert result.score == pytest.approx(result.controls["no_intervention"], rel=0.03)
    assert result.probe_after.score < 0.02 < 0.99 < result.probe_after.controls["no_intervention"]


def test_classes_are_erased_as_one_hots():
    model = PlantedRotate()
    result = fl.erase(model, model.task, "k", controls=False)
    assert result.rank == 2
    assert result.score == pytest.approx(0.5, abs=0.05)
    episodes = model.task.sample(512, seed=9)
    with model.hooks([result.hook(model)]):
        vectors = model.run_with_cache(episodes)[1]["hook_bottleneck"][:, 0]
    assert (vectors @ model.directions("k")).std(0).max() < 0.05
    assert (vectors @ model.directions("j")).argmax(-1).equal(episodes.latents["j"])


def test_a_nonlinear_probe_may_still_find_the_target():
    def add_the_cube(value, hook):
        a = value @ model.directions("a")
        return torch.cat([a, a**3, torch.zeros_like(value[..., 2:])], dim=-1)

    model = Planted(TASK, ["a", "b"])
    model.hook_bottleneck.add_hook(add_the_cube)
    linear, nonlinear = (
        fl.erase(model, TASK, "a", estimator=estimator, controls=False).probe_after.score
        for estimator in (None, KNeighborsRegressor(20))
    )
    assert linear < 0.05 < 0.2 < nonlinear


def test_shuffled_labels_show_the_harm_of_erasing_what_is_not_there():
    task = fl.make_task("hidden_factor", factor_sizes=(4, 4, 4), items="one_hot", n_context=12)
    model = fl.make_model("constructed", task)
    site = "blocks.0.hook_resid_post"  # the query has not yet seen the context
    result = fl.erase(model, task, "factor", sites=site, n_episodes=512, controls=RANDOM)
    intact = result.controls["no_intervention"]
    assert result.score < intact - 0.05
    assert result.controls["shuffled_labels"] < intact - 0.05
    assert result.probe_after.controls["no_intervention"] < 0.42


def test_an_item_factor_is_erased_at_the_x_tokens():
    task = classification(factor_sizes=(3, 6, 6, 6), items="one_hot")
    model = tiny("gpt2", task, d_model=32)
    site = "blocks.0.hook_resid_pre"
    result = fl.erase(model, task, "factor_0", sites=site, n_episodes=512, controls=False)
    assert result.site.position == "x"
    assert result.probe_after.score < 0.55 < 0.95 < result.probe_after.controls["no_intervention"]


def test_a_site_that_never_varies_has_nothing_to_erase():
    model = tiny("explicit_mlp")
    result = fl.erase(model, model.task, "w", sites="hook_embed", n_episodes=32, controls=RANDOM)
    assert result.rank == 0
    assert set(result.controls.values()) == {result.score}
    with pytest.raises(ValueError, match="never varies"):
        fl.erase(model, model.task, lambda episodes: torch.ones(len(episodes)), n_episodes=32)


def test_too_few_episodes_for_the_width_get_a_warning():
    model = tiny("explicit_mlp")
    with pytest.warns(UserWarning, match="40 samples for the 16 dimensions"):
        fl.erase(model, model.task, "w", n_episodes=40, controls=False)


def test_by_default_a_wide_site_gets_as_many_episodes_as_it_needs(monkeypatch):
    monkeypatch.setattr("factorlens.analysis.erase._USUAL_EPISODES", 20)
    model, options = tiny("explicit_mlp"), {"sites": "hook_bottleneck", "controls": False}
    by_default = fl.erase(model, model.task, "w", **options)
    assert by_default.score == fl.erase(model, model.task, "w", n_episodes=4 * 16, **options).score


def test_a_joint_over_layers_leaves_nothing_at_any_of_them():
    model = fl.load("linear-regression-explicit")
    hooks = [f"blocks.{layer}.hook_resid_post" for layer in range(2)]
    found = fl.erase(model, model.task, "w", sites=fl.Joint(hooks), n_episodes=1024, controls=False)
    assert found.probe_after.controls["no_intervention"] > 0.95
    assert found.probe_after.score < 0.3
    # Alone, the later layer needs another eraser than it does after the earlier one's.
    swept = fl.erase(
        model, model.task, "w", sites=[fl.Joint(hooks), hooks[1]], n_episodes=1024, controls=False
    )
    alone = fl.erase(model, model.task, "w", sites=hooks[1], n_episodes=1024, controls=False)
    assert swept.to_frame()["score"][:2].tolist() == pytest.approx(
        [found.score, alone.score], rel=1e-4
    )
