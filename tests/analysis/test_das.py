from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles

import factorlens as fl
from helpers import (
    KINDS,
    Planted,
    PlantedRotate,
    Shift,
    classification,
    noise_like,
    regression,
    scrambled,
    tiny,
)

QUICK = {"n_episodes": 32, "steps": 3}
BASE, SOURCE = noise_like(torch.empty(2, 1000, 8))


def degrees_between(first, second):
    return np.degrees(subspace_angles(first.numpy(), second.numpy()).max())


@pytest.fixture(scope="module")
def planted():
    model = Planted(regression(), ["w"])
    return model, fl.das(model, model.task, "w[0]", rank=1)


def test_a_planted_direction_is_recovered(planted):
    model, result = planted
    assert result.metric == "error_removed"
    assert min(result.score, result.ceiling, result.isolation, result.effect) > 0.99
    assert degrees_between(result.subspace.basis, model.directions("w")[:, :1]) < 3
    assert result.raw_no_intervention == pytest.approx(2, rel=0.2)  # E[(w - w')² x²]
    assert result.controls["no_intervention"] == 0
    assert result.controls["random_subspace"] < 0.6
    assert result.controls["untrained"] < 0.1


def test_the_null_earns_what_erasing_can(planted):
    # A direction at cos² c to w[0] keeps 1 - c of the base, takes c of a stranger, and lets in
    # noise. The error is 1 + (1 - c)² + c² + c(1 - c), at least 1.75, against 2 with no patch.
    # A tilt lets in less noise. With none, the error is at least 1.5.
    model, _ = planted
    options = {"rank": 1, "n_episodes": 8192, "n_query": 8, "controls": ["null"]}
    assert 1 - 1.75 / 2 < fl.das(model, model.task, "w[0]", **options).null < 1 - 1.5 / 2


def test_a_latent_that_is_stored_but_unused_is_decodable_with_no_effect():
    model = Planted(Shift(), ["a", "b"], used=["a"])
    assert fl.probe(model, model.task, "b", controls=False).score > 0.999
    result = fl.das(model, model.task, "b", rank=1, controls=["null", "ceiling"])
    assert result.ceiling == pytest.approx(0, abs=1e-5)
    assert result.effect is None
    assert "ceiling is not clearly above" in repr(result)


def test_the_effect_discounts_what_the_model_never_gets_right():
    model = Planted(Shift(), ["a", "b"], used=["a"])
    result = fl.das(model, model.task, "a", rank=1, controls=["null", "ceiling"])
    assert result.score == pytest.approx(2 / 3, abs=0.05)  # error 1 is left of 3
    assert result.effect == pytest.approx(1, abs=0.03)
    assert result.effect == pytest.approx(
        (result.score - result.null) / (result.ceiling - result.null)
    )
    assert 0.9 < result.effect_interval[0] < result.effect < result.effect_interval[1] < 1.1


def test_no_fit_works_through_a_dormant_direction():
    task = regression(dim=3, n_context=24)
    model = fl.make_model("planted", task, roles=["used", "unused", "dormant"])
    options = {"rank": 1, "n_query": 8, "controls": ["null", "ceiling"]}
    # A swap that copied w[2] into the direction that nothing writes would score 0.25.
    fooled = fl.das(model, task, "w[2]", **options)
    assert abs(fooled.score) < 0.02
    assert fooled.effect is None
    assert abs(fl.das(model, task, "w[2]", fit_to="model", **options).score) < 0.02


def test_a_fit_to_the_models_own_answers_is_the_more_exact():
    task = regression(dim=6, n_context=24)
    model = fl.make_model("planted", task)
    found = (
        fl.das(model, task, "w[0]", rank=1, differ="all", fit_to=each, controls=False).subspace
        for each in ("model", "task")
    )
    to_model, to_task = (each.angles(model.directions("w[0]")).item() for each in found)
    assert to_model < min(1, to_task / 3)


def test_a_fit_to_the_models_own_classes():
    model = PlantedRotate()
    result = fl.das(model, model.task, "k", rank=2, fit_to="model", controls=False)
    assert result.score == 1


def test_boundless_das_finds_a_few_directions_that_hold_the_planted_one():
    task, before = regression(dim=6, n_context=24), torch.get_rng_state()
    model = fl.make_model("planted", task, d_model=32)
    result = fl.das(
        model, task, "w[0]", rank="boundless", fit_to="model", controls=["null", "ceiling"]
    )
    assert result.rank <= 8  # it starts at 16
    assert result.effect > 0.9
    assert result.subspace.angles(model.directions("w[0]")) < 10
    assert result.subspace.score(model, task).score == result.score  # the mask is hard
    assert torch.equal(before, torch.get_rng_state())


def test_boundless_das_takes_several_positions():
    result = fl.das(
        tiny("gpt2"), regression(), "w", sites=fl.Site("hook_embed", "y"), rank="boundless", **QUICK
    )
    assert result.subspace.basis.shape == (16, result.rank)


def test_principal_angles():
    plane = fl.Subspace(basis=torch.eye(3)[:, :2])
    tilted = torch.tensor([[2.0, 0, 0], [0, 1, 3**0.5]]).T
    assert plane.angles(tilted).tolist() == pytest.approx([0, 60], abs=1e-3)
    assert plane.angles(plane).max() < 1e-3


def test_beating_a_harmful_null_is_no_effect():
    noise = noise_like(torch.empty(1000), seed=1)
    targets = BASE[:, 0] + noise
    result = fl.das_tensors(
        lambda x: x[:, 0], BASE, BASE, targets, rank=8, ceiling=targets, steps=1
    )
    assert result.null < -1
    assert result.score == result.effect == 0


def test_entangled_latents_score_well_but_are_not_isolated():
    class Summed(Planted):
        def forward(self, input):
            total = input.latents["a"] + input.latents["b"]
            return super().forward(replace(input, latents={"a": total, "b": 0 * total}))

    model = Summed(Shift(), ["a"])
    result = fl.das(model, model.task, "a", rank=1, controls=["isolation"])
    assert result.score > 0.99
    assert result.isolation < 0.7


def test_classification_and_the_choice_of_rank():
    model = PlantedRotate()
    result = fl.das(model, model.task, "k", rank=[1, 2, 3], controls=["null", "ceiling"])
    assert (result.metric, result.rank) == ("adjusted_iia", 2)
    assert result.score == result.raw == result.effect == 1
    # A query reads k three times in four, and the source's k is another two times in three.
    assert result.raw_no_intervention == pytest.approx(1 - 3 / 4 * 2 / 3, abs=0.05)
    assert list(result.to_frame()["selected"][:3]) == [False, True, False]


@pytest.mark.parametrize("kind", ["implicit", "gpt2"])
def test_only_a_shared_query_lets_a_late_patch_carry_the_answer(kind):
    model = tiny(kind, Shift())
    fl.train(model, model.task, steps=300, lr=5e-3, progress=False, device="cpu")
    options = {"sites": "blocks.1.hook_resid_post", "rank": 16, "steps": 1, "controls": ["ceiling"]}
    shared = fl.das(model, model.task, "a", same_query=True, **options)
    assert shared.score > 0.8 * shared.ceiling > 0.7
    assert fl.das(model, model.task, "a", **options).score < 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("task", "latent"), [(regression(), "w"), (classification(), "factor")])
def test_the_default_sweep_runs_on_every_model(kind, task, latent):
    model = tiny(kind, task)
    result = fl.das(model, task, latent, n_query=2, **QUICK)
    assert [site.hook for site in result.subspaces] == [s.hook for s in model.default_sites()]
    assert result.isolation is None  # there is no other latent to keep in place
    basis = result.subspaces["blocks.0.hook_resid_post"].basis
    torch.testing.assert_close(basis.T @ basis, torch.eye(result.rank), atol=1e-5, rtol=0)


def test_the_hook_gives_the_counterfactual_answer_whatever_the_sources_length(planted):
    model, result = planted
    base, source, target = model.task.counterfactuals(64, "w[0]", differ="all", seed=2)
    patched = model.run_with_hooks(base, fwd_hooks=[result.subspace.hook(model, source)])
    assert (patched - target.y_query).square().mean() < 0.01

    model, name = scrambled(tiny("gpt2")), "blocks.1.hook_resid_post"
    source = regression().sample(1, n_context=2, seed=0)
    everything = fl.Subspace(basis=torch.eye(16), site=fl.Site(name))
    patched = model.run_with_hooks(base, fwd_hooks=[everything.hook(model, source)])
    torch.testing.assert_close(patched[:, -1], model(source)[:, -1].expand(64, 1))
    torch.testing.assert_close(patched[:, :-1], model(base)[:, :-1])


def test_an_intervention_patches_every_position_of_its_role():
    model, name = scrambled(tiny("gpt2")), "hook_embed"
    base, source = (regression().sample(3, seed=seed) for seed in (0, 1))
    hook = fl.Subspace(basis=torch.eye(16), site=fl.Site(name, "y")).hook(model, source)
    expected = model(replace(base, y_context=source.y_context))
    torch.testing.assert_close(model.run_with_hooks(base, fwd_hooks=[hook]), expected)
    with pytest.raises(ValueError, match="source has 3 episodes, and the base has 2"):
        model.run_with_hooks(base[:2], fwd_hooks=[hook])


def test_a_subspace_scores_without_refitting_and_refuses_another_model(planted):
    model, result = planted
    assert result.subspace.score(model, model.task).score == result.score
    assert result.subspace.score(model, model.task, latent="w[1]").score < 0.05
    other, source = tiny("explicit_mlp", d_model=Planted.D), model.task.sample(2, seed=0)
    for use in (result.subspace.hook, result.subspace.score):
        with pytest.raises(ValueError, match="allow_other_model=True"):
            use(other, source if use == result.subspace.hook else model.task)
    assert result.subspace.hook(other, source, allow_other_model=True)[0] == "hook_bottleneck"
    assert result.subspace.score(other, model.task, allow_other_model=True).score < 0.1


@pytest.mark.parametrize("categorical", [False, True])
def test_plain_tensors(categorical):
    directions = torch.linalg.qr(noise_like(torch.empty(8, 2), seed=1)).Q
    offsets = noise_like(torch.empty(1000), seed=2)

    def readout(activations, offset):
        value = (activations @ directions).sum(-1) + offset
        return torch.stack([-value, value], -1) * 4 if categorical else value

    counterfactual = BASE + (SOURCE - BASE) @ directions[:, :1] @ directions[:, :1].T
    ceiling = readout(counterfactual, offsets)
    targets = ceiling.argmax(-1) if categorical else ceiling
    result = fl.das_tensors(readout, BASE, SOURCE, targets, rank=1, inputs=offsets, ceiling=ceiling)
    assert result.effect > 0.8
    assert result.null < 0.45
    assert degrees_between(result.subspace.basis, directions[:, :1]) < 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 9}, "more than the site's 8"),
        ({"source": SOURCE[:, :7]}, "one shape"),
        ({"source": SOURCE.log()}, "source holds .* NaN"),
        ({"targets": BASE[:, :1]}, "same shape"),
        ({"targets": BASE[:9, 0]}, "a row for each"),
        ({"readout": lambda activations: activations.detach()[:, 0]}, "No gradient"),
    ],
)
def test_bad_tensors_are_named(change, message):
    good = {"readout": lambda x: x[:, 0], "base": BASE, "source": SOURCE, "targets": BASE[:, 0]}
    with pytest.raises(ValueError, match=message):
        fl.das_tensors(**{**good, "rank": 1, **change})


def test_a_basis_must_be_orthonormal():
    with pytest.raises(ValueError, match="orthonormal"):
        fl.Subspace(basis=torch.ones(8, 2))


@pytest.mark.parametrize("seed", range(4))
def test_units_origin_and_basis_change_no_score(seed):
    generator = torch.Generator().manual_seed(seed)
    base, source = torch.randn(2, 600, 8, generator=generator)
    rotations = torch.linalg.qr(torch.randn(2, 8, 8, generator=generator)).Q
    scales = 10 ** (2 * torch.rand(8, generator=generator)) * 1e-4 ** (seed % 2)
    mixing = (rotations[0] * scales) @ rotations[1]
    origin = 10 * scales.max() * torch.randn(8, generator=generator)

    def readout(activations):
        return ((activations - origin) @ mixing.inverse())[:, :2].sum(-1)

    def score(wanted):
        sides = (each @ mixing + origin for each in (base, source))
        return fl.das_tensors(readout, *sides, wanted, rank=1, steps=30, controls=False).score

    assert score(source[:, 0] + base[:, 1]) > 0.97
    assert score(source.roll(1, 0)[:, 0] + base[:, 1]) < 0.4  # no subspace has a stranger's value


def test_an_oblique_swap_is_saved_and_a_new_basis_needs_a_reader_of_its_own(tmp_path):
    oblique = fl.Subspace(basis=torch.tensor([[1.0], [0.0]]), reader=torch.tensor([[1.0], [2.0]]))
    oblique.save(tmp_path / "subspace")
    swapped = fl.load(tmp_path / "subspace").interchange(torch.zeros(2), torch.tensor([3.0, 5.0]))
    assert swapped.tolist() == [13, 0]
    with pytest.raises(ValueError, match="reader=None"):
        replace(oblique, basis=torch.tensor([[0.0], [1.0]]))
    turned = replace(oblique, basis=torch.tensor([[0.0], [1.0]]), reader=None)
    assert turned.interchange(torch.zeros(2), torch.tensor([3.0, 5.0])).tolist() == [0, 5]


def test_tensors_keep_their_types_and_a_readout_loses_its_dropout():
    base, source = noise_like(torch.empty(2, 500, 4))
    with torch.inference_mode():
        layers = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 1, bias=False))
        layers[1].weight.copy_(torch.tensor([1.0, 1, 0, 0]))
    is_negated = torch.arange(500) % 2 == 0

    def readout(activations, mask):
        values = layers(activations.float())[:, 0]
        return values.where(~mask, -values)

    wanted = (source[:, 0] + base[:, 1]) * (1 - 2 * is_negated.float())
    options = {"inputs": is_negated, "rank": 1, "steps": 30, "controls": False}
    assert fl.das_tensors(readout, base.half(), source.half(), wanted, **options).score > 0.97
    assert layers.training
