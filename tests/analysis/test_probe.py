import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVR, LinearSVC

import factorlens as fl
from helpers import Planted, PlantedRotate, Shift, classification, noise_like, regression, tiny

FEATURES = noise_like(torch.empty(1000, 6)) * torch.tensor([1, 10, 0.1, 1, 1, 1]) + 5
WEIGHT = noise_like(torch.empty(6, 2), seed=1)


def test_a_planted_latent_is_found_in_raw_coordinates():
    task = regression(bias=True)
    model = Planted(task, ["w"])
    result = fl.probe(model, task, "w")
    assert result.metric == "r2"
    assert result.score > 0.9999
    torch.testing.assert_close(result.probe.weight, model.directions("w"), atol=1e-3, rtol=0)
    assert result.controls["bayes"] > 0.98 > result.controls["untrained"]
    for control in ("shuffled_labels", "constant", "raw_input"):
        assert abs(result.controls[control]) < 0.01
    assert fl.probe(model, task, "w[1]", controls=False).score > 0.9999
    assert abs(fl.probe(model, task, "b", controls=False).score) < 0.01


def test_a_categorical_latent_is_found():
    model = PlantedRotate()
    result = fl.probe(model, model.task, "k")
    assert (result.metric, result.score) == ("accuracy", 1)
    assert result.controls["shuffled_labels"] == pytest.approx(1 / 3, abs=0.04)
    assert "bayes" not in result.controls


def test_the_raw_input_control_sees_what_is_linear_in_the_examples():
    result = fl.probe(tiny("implicit", Shift()), Shift(), "a", controls=["raw_input"])
    assert result.controls["raw_input"] == pytest.approx(0.5, abs=0.04)  # the context gives a + b


def test_a_target_may_be_a_function():
    def sign(episodes):
        return episodes.latents["w"][:, 0] > 0

    task = regression()
    model = Planted(task, ["w"])
    result = fl.probe(model, task, sign, controls=False)
    assert (result.target, result.metric) == ("sign", "accuracy")
    assert result.score > 0.99
    assert result.probe.score(model, task, target=sign).score == result.score
    with pytest.raises(ValueError, match="target="):
        result.probe.score(model, task)


def test_a_latent_with_many_categorical_components():
    task = classification(factor_sizes=(3, 3, 3), n_context=12)
    result = fl.probe(tiny("gpt2", task), task, "mapping", n_episodes=256, controls=["bayes"])
    assert result.probe(torch.zeros(5, 16)).shape == (5, 3, 3)
    assert result.controls["bayes"] > 0.7 > result.score


def test_the_site_is_chosen_on_validation_data():
    task = regression()
    model, disagreements = tiny("implicit", task, n_layers=4), 0
    for seed in range(6):
        result = fl.probe(model, task, "w", n_episodes=40, controls=False, seed=seed)
        table = result.to_frame()
        assert list(table["layer"]) == [0, 1, 2, 3]
        assert result.site.layer == table["validation"].idxmax()
        assert result.score == table["score"][result.site.layer]
        disagreements += table["score"].idxmax() != result.site.layer
    assert disagreements > 0


def test_features_that_only_identify_the_episode_probe_at_chance():
    identities = noise_like(torch.empty(600, 1, 32)).expand(-1, 8, -1)
    labels = noise_like(torch.empty(600, 2), seed=1).argmax(-1)
    flat, flat_labels = identities.flatten(0, 1), labels.repeat_interleave(8)
    options = {"estimator": KNeighborsClassifier(1), "controls": False}
    assert fl.probe_tensors(flat, flat_labels, **options).score > 0.98  # the leak is there to find
    by_position = fl.probe_tensors(identities, labels, **options)
    by_group = fl.probe_tensors(flat, flat_labels, groups=np.arange(600).repeat(8), **options)
    assert by_position.score == by_group.score == pytest.approx(0.5, abs=0.1)


def test_activations_that_only_identify_the_episode_probe_at_chance():
    def identity_of_episode(value, hook):
        return torch.sin(1000 * value[:, :1]).expand_as(value)

    model = tiny("gpt2")
    model.add_hook("hook_embed", identity_of_episode)
    options = {"estimator": KNeighborsRegressor(1), "controls": False}
    assert fl.probe(model, model.task, "w", sites=fl.Site("hook_embed", "x"), **options).score < 0


@pytest.mark.parametrize("held_out", [0, 0.2])
def test_activations_that_only_identify_the_item_probe_at_chance(held_out):
    task = classification(factor_sizes=(2, 20, 20), held_out=held_out, n_context=16)
    model = tiny("gpt2", task)
    options = {"sites": "hook_embed", "estimator": KNeighborsClassifier(1), "controls": False}
    assert fl.probe(model, task, "factor_0", **options).score > 0.8
    model.add_hook("hook_embed", lambda value, hook: torch.sin(1000 * value))
    result = fl.probe(model, task, "factor_0", **options)
    assert result.score == pytest.approx(0.5, abs=0.12)
    assert result.probe.score(model, task, seed=1).score == pytest.approx(0.5, abs=0.12)


def test_holding_out_items_does_not_favour_the_rare_ones():
    class Tails(Shift):
        factors = {"far": fl.Categorical(2)}  # noqa: RUF012

        def item_factors(self, x):
            return {"far": (x[..., 0].abs() > 2).long()}

    model, options = tiny("implicit", Tails()), {"sites": "hook_embed", "controls": ["constant"]}
    results = [fl.probe(model, Tails(), "far", seed=seed, **options) for seed in range(4)]
    rescored = [result.probe.score(model, Tails(), seed=9) for result in results]
    for each in (results, rescored):
        near = np.mean([result.controls["constant"] for result in each])
        assert near == pytest.approx(0.9545, abs=0.015)


def test_the_untrained_control_shares_an_outer_ablation():
    model = tiny("explicit_mlp")
    with model.ablate_attention():
        result = fl.probe(model, model.task, "w", n_episodes=256, controls=["untrained"])
    assert result.controls["untrained"] < 0.01


def test_labels_that_may_be_per_position_must_be_declared():
    activations = noise_like(torch.empty(100, 4, 3))
    with pytest.raises(ValueError, match="per_position"):
        fl.probe_tensors(activations, activations[..., 0])
    assert fl.probe_tensors(activations, activations[..., 0], per_position=True).score > 0.999
    assert fl.probe_tensors(activations, activations[..., 0], per_position=False).score < 0.2


@pytest.mark.parametrize("kind", ["gpt2", "implicit", "explicit_mlp"])
def test_ablated_attention_leaves_the_item_and_removes_the_episode(kind):
    task = classification(items="one_hot")
    item = fl.probe(
        tiny(kind, task, d_model=32), task, "factor_1", ablate_attention=True, n_episodes=128
    )
    assert (item.site.position, item.score) == ("x", 1)
    assert len(item.probes) == 2
    model, options = tiny(kind, Shift()), {"controls": False, "n_episodes": 512}
    assert fl.probe(model, Shift(), "a", **options).score > 0.2
    for mode in (True, "identity"):
        assert fl.probe(model, Shift(), "a", ablate_attention=mode, **options).score < 0.02


@pytest.mark.parametrize("estimator", [None, LinearRegression(), make_pipeline(PCA(), Ridge(1e-6))])
def test_linear_regressors_recover_the_true_map(estimator):
    probe = fl.probe_tensors(FEATURES, FEATURES @ WEIGHT + 3, estimator=estimator).probe
    torch.testing.assert_close(probe.weight, WEIGHT, atol=1e-3, rtol=0)
    torch.testing.assert_close(probe.bias, torch.full((2,), 3.0), atol=1e-2, rtol=0)


@pytest.mark.parametrize("estimator", [None, LogisticRegression(C=100), LinearSVC(C=100)])
@pytest.mark.parametrize("classes", [[0, 1], [1, 4], [0, 2, 3]])
def test_linear_classifiers_keep_their_class_numbers(estimator, classes):
    labels = torch.tensor(classes)[FEATURES[:, 3 : 3 + len(classes)].argmax(-1)]
    result = fl.probe_tensors(FEATURES, labels, estimator=estimator, controls=False)
    by_weights = (FEATURES @ result.probe.weight + result.probe.bias).argmax(-1)
    assert result.score > 0.97
    assert (by_weights == labels).float().mean() > 0.97


@pytest.mark.parametrize("estimator", [SVR(C=10), RandomForestClassifier(30)])
def test_a_nonlinear_estimator_finds_more_but_is_never_pickled(estimator, tmp_path):
    square = (FEATURES[:, 0] - 5) ** 2
    labels = square if isinstance(estimator, SVR) else square > 0.45
    state = np.random.get_state()[1].copy()
    result = fl.probe_tensors(FEATURES, labels, estimator=estimator, controls=False)
    assert result.score > 0.8 > 0.65 > fl.probe_tensors(FEATURES, labels).score
    assert (state == np.random.get_state()[1]).all()
    assert not hasattr(estimator, "n_features_in_")
    assert result.probe.weight is None
    with pytest.raises(TypeError, match="pickling"):
        result.probe.save(tmp_path)
    with pytest.warns(UserWarning, match="without the probes"):
        result.save(tmp_path)
    assert fl.load(tmp_path).score == result.score


def test_a_probe_is_a_hook_and_scores_without_refitting():
    task = regression()
    model, readings = Planted(task, ["w"]), []
    result, episodes = fl.probe(model, task, "w", controls=False), task.sample(5, seed=0)
    answers = model.run_with_hooks(episodes, fwd_hooks=[result.probe.hook(model, readings)])
    assert torch.equal(answers, model(episodes))
    torch.testing.assert_close(readings[0][:, 0], episodes.latents["w"], atol=1e-3, rtol=0)
    assert result.probe.score(model, task).score == result.score
    other = tiny("explicit_mlp", d_model=Planted.D, seed=1)
    with pytest.raises(ValueError, match="allow_other_model=True"):
        result.probe.score(other, task)
    assert result.probe.score(other, task, allow_other_model=True).score < 0.5


def test_a_site_can_name_one_head():
    model, name, episodes = tiny("gpt2"), "blocks.1.attn.hook_z", regression().sample(3, seed=0)
    sites = [fl.Site(name, "y", head=1), fl.Site(name, "y")]
    result = fl.probe(model, model.task, "w", sites=sites, n_episodes=64, controls=False)
    z = model.run_with_cache(episodes)[1][name][:, 1::2]
    for site, vectors in zip(sites, (z[:, :, 1], z.flatten(2)), strict=True):
        probe, readings = result.probes[site], []
        model.run_with_hooks(episodes, fwd_hooks=[probe.hook(model, readings)])
        torch.testing.assert_close(readings[0], probe(vectors))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("facter", {}, "Did you mean 'factor"),
        ("factor", {"estimator": Ridge()}, "needs a classifier"),
        ("factor", {"sites": "blocks.0.attn.hook_pattern"}, "pairs of tokens"),
        ("factor", {"sites": fl.Site("hook_embed", head=0)}, "no head axis"),
        ("factor", {"sites": fl.Site("blocks.0.attn.hook_z", head=2)}, "has 2 heads"),
        ("factor", {"sites": "blocks.0.attn.hook_z", "ablate_attention": True}, "did not run"),
        ("factor", {"ablate_attention": "zeros"}, "Did you mean 'zero'"),
        ("factor_0", {"sites": "hook_bottleneck"}, "has no 'x' token"),
        ("factor_0", {"sites": fl.Site("hook_embed", "readout")}, "belongs to no item"),
        (lambda episodes: torch.ones(len(episodes)), {}, "never varies"),
        (lambda episodes: episodes.x_query.log(), {}, "NaN"),
        (lambda episodes: torch.ones(3), {}, "one row an episode"),
    ],
)
def test_bad_requests_are_named(target, options, message):
    task = classification()
    with pytest.raises(ValueError, match=message):
        fl.probe(tiny("explicit_mlp", task), task, target, n_episodes=32, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latents": {"a": fl.Opaque(), "b": fl.Continuous()}}, "opaque"),
        ({"why_no_latents": "it is a whole function"}, "it is a whole function"),
    ],
)
def test_a_latent_that_cannot_be_probed_is_refused_with_the_reason(change, message):
    task = type("Odd", (Shift,), change)()
    with pytest.raises(ValueError, match=message):
        fl.probe(tiny("implicit", task), task, "a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FEATURES, FEATURES[:10]), "n rows of labels"),
        (((FEATURES - 5).log(), FEATURES), "activations holds .* NaN"),
        ((FEATURES, (FEATURES - 5).log()), "labels holds .* NaN"),
        ((FEATURES, -torch.ones(1000).long()), "label -1"),
        ((FEATURES[:5], FEATURES[:5]), "10 are needed"),
    ],
)
def test_bad_tensors_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fl.probe_tensors(*arguments)
