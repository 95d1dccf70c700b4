"""Several targets in one call, and what a call costs."""

import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.utils._python_dispatch import TorchDispatchMode

import factorlens as fl
from factorlens.analysis.audit.decide import N_UNTRAINED
from factorlens.analysis.engine.metrics import Metric, Outcome, estimates
from helpers import Planted, Shift, classification, noise_like, regression, tiny

TRIAL = 2  # the episodes that a request is sized on


def first_input(episodes):
    return episodes.x_query[:, 0, :2]


def assert_same(together, alone):
    pd.testing.assert_frame_equal(together.to_frame(), alone.to_frame(), check_exact=True)
    for site in alone.probes:
        assert together.probes[site].weight.equal(alone.probes[site].weight)


def count_episodes(model, monkeypatch):
    """How many episodes this model, and all others of its class together, have run on."""
    counts, forward = {"own": 0, "others": 0}, type(model).forward

    def counted(self, episodes, **options):
        counts["own" if self is model else "others"] += len(episodes)
        return forward(self, episodes, **options)

    monkeypatch.setattr(type(model), "forward", counted)
    return counts


@pytest.mark.parametrize("sites", [None, fl.Site("blocks.1.hook_resid_post", "x")])
def test_each_result_is_what_it_would_be_alone(sites):
    task = classification(factor_sizes=(5, 6, 4))
    model, options = tiny("gpt2", task), {"n_episodes": 96, "sites": sites, "seed": 3}
    targets = ["factor_1", "factor", first_input, "mapping[0]", "factor_0"]
    results = fl.probe(model, task, targets, **options)
    assert list(results) == ["factor_1", "factor", "first_input", "mapping[0]", "factor_0"]
    for target, result in zip(targets, results.values(), strict=True):
        assert_same(result, fl.probe(model, task, target, **options))


@pytest.mark.parametrize("estimator", [None, Ridge()])
def test_each_target_has_its_own_site_and_controls(estimator):
    model, sites = tiny("gpt2", Shift()), [fl.Site("hook_embed", token) for token in (0, 1)]
    options = {"n_episodes": 64, "estimator": estimator, "sites": sites}

    def first_x(episodes):
        return episodes.x_context[:, 0]

    results = fl.probe(model, Shift(), ("a", first_x, "a"), **options)
    assert [results["first_x"].site, results["a"].site] == sites
    assert_same(results["a"], fl.probe(model, Shift(), "a", **options))
    assert_same(results["first_x"], fl.probe(model, Shift(), first_x, **options))


def test_targets_keep_their_own_default_number_of_episodes():
    task = classification(n_context=3, factor_sizes=(5, 6, 4))
    model, options = tiny("gpt2", task, n_layers=1), {"controls": False}
    for name, result in fl.probe(model, task, ["factor", "factor_0"], **options).items():
        assert_same(result, fl.probe(model, task, name, **options))


def test_the_model_and_its_untrained_copy_see_each_episode_once(monkeypatch):
    task = classification(factor_sizes=(5, 6, 4))
    model = tiny("gpt2", task)
    counts = count_episodes(model, monkeypatch)
    fl.probe(model, task, ["factor", "factor_0", "factor_1", first_input], n_episodes=64)
    assert counts == {"own": TRIAL + 128, "others": 128}


def test_an_audit_shares_its_passes_among_the_latents(monkeypatch):
    task = type("WithoutG", (Shift,), {"why_no_g": "only the probes are wanted"})()
    model, options = tiny("implicit", task), {"n_episodes": 512, "progress": False}
    counts = count_episodes(model, monkeypatch)
    both = fl.audit(model, task, ["a", "b"], **options)
    for_both = dict(counts)
    alone = fl.audit(model, task, "b", **options)
    assert counts == {name: 2 * count for name, count in for_both.items()}
    assert f"untrained_{N_UNTRAINED}" in alone.verdicts["b"].probe.controls
    assert_same(both.verdicts["b"].probe, alone.verdicts["b"].probe)


def test_a_list_of_one_gives_a_dict_and_bad_lists_are_named():
    model, options = Planted(regression(), ["w"]), {"n_episodes": 32, "controls": False}
    assert fl.probe(model, model.task, ["w"], **options)["w"].score > 0.99
    for targets, message in [
        ([], "empty"),
        (["w", "ww"], "Did you mean 'w'"),
        ([lambda e: e.x_query, lambda e: e.y_query], "both called '<lambda>'"),
        (["w", lambda e: torch.ones(len(e))], "'<lambda>' never varies"),
    ]:
        with pytest.raises(ValueError, match=message):
            fl.probe(model, model.task, targets, **options)


def test_a_request_that_cannot_fit_is_refused_before_it_is_drawn():
    class Watched(Shift):
        def sample_latents(self, batch, draw):
            assert batch < 100
            return super().sample_latents(batch, draw)

    model = tiny("gpt2", Watched(), d_model=128)
    sites = [fl.Site(site.hook, "x") for site in model.default_sites()]
    with pytest.raises(MemoryError, match=r"would need .* GB.* Lower n_episodes") as refusal:
        fl.probe(model, Watched(), ["a", "b"], sites=sites, n_episodes=10**10)
    stated = float(str(refusal.value).split("need ")[1].split()[0].replace(",", "")) * 1e9
    activations = 2 * 10**10 * len(sites) * 4 * 128 * 4
    assert activations < stated < 1.2 * activations


@pytest.mark.parametrize("classes", [False, True])
def test_no_copy_of_the_activations_is_made_in_one_piece(classes):
    class Largest(TorchDispatchMode):
        n_bytes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            made = function(*args, **kwargs or {})
            if isinstance(made, torch.Tensor) and made.untyped_storage().data_ptr() != given:
                self.n_bytes = max(self.n_bytes, made.nbytes)
            return made

    features = noise_like(torch.empty(1000, 60, 32))
    labels, given = features[..., 0] > 0 if classes else features[..., 0], features.data_ptr()
    with Largest() as largest:
        result = fl.probe_tensors(features, labels, per_position=True, controls=False)
    assert result.score > 0.99
    assert largest.n_bytes < features.nbytes / 3


def test_shared_resamples_give_each_outcomes_own_interval():
    variable, asked, expected = fl.Continuous(2), {}, {}
    for seed, size in enumerate([1, 3, 3, 60]):
        targets = noise_like(torch.empty(60, 2), seed=seed)
        guesses = targets + noise_like(targets, seed=9)
        scores, groups = variable.score(guesses, targets), torch.arange(60) // size
        outcome = Outcome(variable, guesses, targets, scores, groups)
        for metric in ("r2", "mae", lambda a, b: (a - b)[:, 0]):
            asked[seed, metric] = Metric(metric).statistic(outcome)
            expected[seed, metric] = Metric(metric).estimate(outcome)
    found = estimates(asked)
    for key, alone in expected.items():
        assert found[key] == pytest.approx(alone, rel=1e-12, nan_ok=True)
