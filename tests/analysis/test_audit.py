import html
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import calibration
import factorlens as fl
from factorlens.analysis.audit.decide import learned_threshold
from helpers import Planted, PlantedRotate, Shift, classification, regression, tiny

QUICK = {"n_episodes": 64, "steps": 3, "progress": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_seeds", "n_right"), [(2, 2), pytest.param(20, 19, marks=pytest.mark.long)]
)
def test_planted_latents_get_the_right_verdicts_and_subspaces(n_seeds, n_right):
    right, angles = calibration.planted(range(n_seeds))
    assert len(right) == 6
    assert min(right.values()) >= n_right
    assert len(angles) == 3
    assert max(map(max, angles.values())) < 5


@pytest.mark.slow
def test_untrained_models_have_learned_and_use_nothing():
    verdicts = calibration.untrained(range(10))
    assert len(verdicts) == 20
    assert sum(bool(each.learned or each.used) for each in verdicts) <= 1
    assert any(each.decodable for each in verdicts)


@pytest.mark.slow
def test_a_model_that_was_trained_to_ignore_a_latent_can_read_it_and_does_not_use_it():
    used, ignored = calibration.trained_to_ignore(0).values()
    assert (used.used, ignored.decodable, ignored.used) == (True, True, False)


@pytest.mark.slow
def test_the_constructions_votes_are_recovered():
    assert calibration.constructed(0)[0] < 15  # a random subspace is near 90


@pytest.fixture(scope="module")
def audited():
    task = regression(dim=3, n_context=12)
    model = fl.make_model("planted", task, roles=["used", "dormant", "used"])
    return model, fl.audit(model, task, ["w[0]", "w[1]"], n_episodes=256, progress=False)


def test_a_verdict_has_its_site_rank_intervals_and_ceiling(audited):
    model, audit = audited
    used, dormant = audit.verdicts.values()
    assert (used.site, used.rank) == (fl.Site("hook_bottleneck", "readout"), 1)
    assert 0.4 < used.response[1] < 1 < used.response[2] < 1.5
    assert used.das.effect == pytest.approx(1, abs=0.05)
    assert 0.9 < used.das.effect_interval[0] < 1 < used.das.effect_interval[1] < 1.1
    assert used.probe.score == pytest.approx(used.probe.controls["bayes"], abs=1e-3)
    assert (dormant.used, dormant.rank, dormant.subspace, dormant.das) == (False, None, None, None)
    base, source, target = model.task.counterfactuals(32, "w[0]", differ="all", seed=0)
    patched = model.run_with_hooks(base, fwd_hooks=[used.subspace.hook(model, source)])
    assert (patched - model(target)).square().mean() < 0.01


def test_the_maps_show_more_with_more_context(audited):
    maps = audited[1].maps.set_index(["latent", "analysis", "n_context"])["score"].sort_index()
    assert maps["w[0]", "probe"].index.tolist() == [3, 6, 12]
    assert maps["w[0]", "probe", 3] < 0.97 < 0.99 < maps["w[0]", "probe", 12]
    assert maps["w[0]", "das", 3] < maps["w[0]", "das", 12]


def test_it_is_saved_tabulated_and_plotted(audited, tmp_path):
    audit = audited[1]
    audit.save(tmp_path / "audit")
    loaded = fl.load(tmp_path / "audit")
    assert repr(loaded) == repr(audit)
    assert loaded.to_frame().equals(audit.to_frame())
    assert loaded.maps.equals(audit.maps)
    assert torch.equal(*(each.verdicts["w[0]"].subspace.basis for each in (loaded, audit)))
    assert list(audit.to_frame()) == list(audit.evaluation.to_frame())
    assert [text.get_text() for text in audit.plot().texts] == ["yes"] * 6 + ["no"] * 2


def test_the_report_opens_with_the_verdicts_and_replaces_only_a_report(audited, tmp_path):
    audit, file = audited[1], tmp_path / "report.html"
    file.write_text("mine")
    with pytest.raises(FileExistsError, match="not a report"):
        audit.save(file)
    audit.save(file, overwrite=True)
    audit.save(file)
    page = html.unescape(file.read_text(encoding="utf-8"))
    parts = [audit.verdicts["w[1]"].text, "Layers and context", "Controls", audit.origin["Call"]]
    assert sorted(parts, key=page.index) == parts


def test_a_report_under_other_hooks_says_so_and_replaces_no_other(tmp_path):
    model, file = Planted(Shift(), ["a"]), tmp_path / "report.html"
    audit = partial(fl.audit, model, model.task, "a", n_episodes=64, steps=3, maps=False)
    audit(progress=False).save(file)
    with model.hooks([("hook_bottleneck", lambda value, hook: value * 0.5)]):
        hooked = audit(progress=False)
    assert hooked.origin["Under hooks at"] == "hook_bottleneck"
    with pytest.raises(FileExistsError, match="other findings"):
        hooked.save(file)


def test_the_recorded_call_gives_the_same_audit():
    model = Planted(Shift(), ["a"])
    audit = fl.audit(model, model.task, "a", sites="hook_bottleneck", seed=3, **QUICK)
    names = {"fl": fl, "model": model, "task": model.task}
    assert eval(audit.origin["Call"], names).to_frame().equals(audit.to_frame())


def test_the_recorded_call_runs_with_an_algorithm_object_and_a_numpy_seed():
    known, options = fl.hand_built("sufficient_statistics"), {"n_episodes": 40, "steps": 1}
    algorithm = next(each for each in known.task.algorithms() if each.name == "ridge")
    options |= {"algorithm": algorithm, "seed": np.int64(3), "maps": False, "progress": False}
    audit = fl.audit(known.model, known.task, "xy", **options)
    names = {"fl": fl, "model": known.model, "task": known.task, "algorithm": algorithm}
    assert eval(audit.origin["Call"], names).to_frame().equals(audit.to_frame())


def test_a_latents_name_stays_text(tmp_path):
    name = "<script>alert($1$)</script>"

    class Odd(Shift):
        latents = {name: fl.Continuous(), "b": fl.Continuous()}  # noqa: RUF012

        def sample_latents(self, batch, draw):
            return {name: draw.normal(batch), "b": draw.normal(batch)}

        def g(self, x, latents):
            return x + latents[name][:, None, None]

    model = Planted(Odd(), [name])
    audit = fl.audit(model, model.task, **QUICK)
    audit.save(tmp_path / "report.html")
    for page in ((tmp_path / "report.html").read_text(encoding="utf-8"), audit._repr_html_()):
        assert "<script" not in page
        assert html.escape(name) in page
    assert (audit.verdicts["b"].mechanism, audit.verdicts["b"].spurious) == ("ignored", False)


def test_loud_unrelated_features_and_a_bypass_do_not_fool_it():
    right, angles = calibration.planted([0], **calibration.HARDER)
    assert list(right.values()) == [1] * 4
    assert max(map(max, angles.values())) < 5


def test_a_latent_that_outweighs_the_one_it_is_mixed_with_is_not_called_isolated():
    class Uneven(Shift):
        def g(self, x, latents):
            return 2 * x + (latents["a"] + 0.3 * latents["b"])[:, None, None]

    class Summed(Planted):
        def forward(self, input):
            total = input.latents["a"] + 0.3 * input.latents["b"]
            return super().forward(replace(input, latents={"a": total, "b": 0 * total}))

    model = Summed(Uneven(), ["a"])
    verdict = fl.audit(model, model.task, "a", maps=False, progress=False).verdicts["a"]
    assert verdict.isolation.effect > 0.8
    assert verdict.isolation.controls["copying_every_latent"] == pytest.approx(0.91, abs=0.03)
    assert (verdict.used, verdict.isolated) == (True, None)


def test_a_long_latent_gets_a_high_rank():
    task = regression(dim=20, n_context=40)
    model = fl.make_model("planted", task, roles=["used"] * 20, d_model=64)
    verdict = fl.audit(model, task, maps=False, progress=False, n_episodes=512).verdicts["w"]
    assert (verdict.used, verdict.rank) == (True, 32)


def test_a_site_that_exists_at_one_length_only_has_a_map_of_that_length():
    task = regression()
    site = fl.Site("blocks.0.hook_resid_post", 12)
    assert set(fl.audit(tiny("gpt2"), task, "w[0]", sites=site, **QUICK).maps["n_context"]) == {6}


def test_a_constant_latent_has_no_findings():
    class Constant(Shift):
        def sample_latents(self, batch, draw):
            return {"a": draw.normal(batch), "b": torch.zeros(batch)}

    model = Planted(Constant(), ["a"])
    assert calibration.findings(fl.audit(model, model.task, **QUICK).verdicts["b"]) == (None,) * 4


def test_the_construction_does_not_go_back_to_the_examples_and_every_layer_keeps_a_subspace():
    task = classification(n_context=8)
    found = fl.audit(fl.make_model("constructed", task), task, "factor", maps=False, **QUICK)
    verdict = found.verdicts["factor"]
    assert (verdict.used, verdict.subspace) == (None, None)
    assert verdict.direct.score < 0.5
    assert sorted(site.layer for site in verdict.das.subspaces) == [0, 1, 2]


def test_classes_get_the_smallest_sufficient_rank():
    model = PlantedRotate()
    verdict = fl.audit(model, model.task, "k", maps=False, progress=False).verdicts["k"]
    assert (verdict.decodable, verdict.used, verdict.isolated, verdict.rank) == (True,) * 3 + (2,)


def test_what_does_not_apply_is_none():
    task = classification(n_context=8)
    grouped = fl.audit(fl.make_model("constructed", task), task, maps=False, **QUICK).verdicts
    assert list(grouped) == ["factor", "mapping"]
    assert grouped["factor"].das is grouped["mapping"].das is not None
    assert grouped["factor"].isolated is None

    task = fl.make_task("mlp_regression", n_context=4)
    (opaque,) = fl.audit(tiny("implicit", task), task, **QUICK).verdicts.values()
    assert (opaque.decodable, opaque.learned, opaque.probe) == (None, None, None)

    model = Planted(Shift(), ["a"])
    model.untrained = lambda seed: None
    verdict = fl.audit(model, model.task, "a", **QUICK).verdicts["a"]
    assert (verdict.decodable, verdict.learned) == (True, None)


def test_one_more_untrained_seed_seldom_clears_the_margin():
    errors = torch.randn(4000, 6, generator=torch.Generator().manual_seed(0)) * 0.3 - 2
    scores = (1 - errors.exp()).tolist()
    cleared = sum(last >= learned_threshold(first) for *first, last in scores) / len(scores)
    assert 0.004 < cleared < 0.016
    assert learned_threshold([1.0] * 5) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latents": "v"}, "Unknown latent"),
        ({"latents": []}, "no latent"),
        ({"sites": "x"}, "hook"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fl.audit(tiny("implicit"), regression(), **options)
