from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from torch import nn

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from helpers import regression, tiny

SITE = "hook_bottleneck"
TASK = fl.make_task("linear_regression", dim=3, n_context=12)
MODEL = fl.make_model("planted", TASK, roles=["used", "used", "unused"], seed=0)
FIRST, SECOND, UNUSED = (MODEL.directions(f"w[{index}]")[:, 0] for index in range(3))
BOTH = torch.stack([FIRST, SECOND], dim=1)
AXES = torch.linalg.svd(torch.stack([FIRST, SECOND, UNUSED])).Vh
AXES[:3] = torch.stack([FIRST, SECOND, UNUSED])


def score(directions, latent="w[0]", model=MODEL, **options):
    options = {"sites": SITE, "n_episodes": 256, "controls": False} | options
    return fl.das(model, model.task, latent, directions=directions, **options)


class Sparse(nn.Module):
    """Features `i` and `i + len(axes)` are the two signs of an axis. The last one is dead.

    With `rescales`, it keeps the input's scale between encode and decode, for one use.
    """

    def __init__(self, axes, rescales=False):
        super().__init__()
        self.W_dec = nn.Parameter(torch.cat([axes, -axes, axes[:1]]))
        self.dropout, self.rescales = nn.Dropout(0.5), rescales

    def encode(self, x):
        self.scale = x.norm(dim=-1, keepdim=True) if self.rescales else 1
        codes = self.dropout((x - 0.25) / self.scale @ self.W_dec.T).relu()
        return torch.cat([codes[..., :-1], 0 * codes[..., -1:]], dim=-1)

    def decode(self, codes):
        return codes @ self.W_dec * vars(self).pop("scale") + 0.25


def by_plain_hooks(model, hook, position, swap):
    plan = Plan.of(model.task, "test", None, 256, 0).parts().test
    base, source, target = model.task.counterfactuals(
        128, "w[0]", n_context=plan.n_context, split="test", seed=plan.seed
    )
    taken = model.run_with_cache(source)[1][hook][:, position]

    def patch(activation, hook):
        activation[:, position] = swap(activation[:, position].clone(), taken)

    with torch.no_grad():
        answers = model.run_with_hooks(base, fwd_hooks=[(hook, patch)])
    return float((answers - target.y_query).square().mean())


def test_true_directions_reach_the_ceiling_and_wrong_ones_the_null():
    true, wrong = (score(each, controls=True, n_episodes=1024) for each in (FIRST, UNUSED))
    assert true.effect == pytest.approx(1, abs=0.03)
    assert true.isolation == pytest.approx(true.ceiling, abs=0.05)
    assert max(true.null, true.controls["untrained"], true.controls["random_subspace"]) < 0.3
    assert (wrong.score, wrong.null, wrong.effect) == pytest.approx((0, 0, 0), abs=1e-4)


def test_the_controls_are_those_of_a_fit_and_isolation_can_fail():
    given = score(BOTH, controls=True)
    fitted = fl.das(MODEL, TASK, "w[0]", sites=SITE, rank=2, n_episodes=256, steps=1)
    assert list(given.controls) == list(fitted.controls)
    for name in ("ceiling", "random_subspace", "context_free"):
        assert given.controls[name] == fitted.controls[name]
    assert given.score - given.isolation > 0.3  # w[1] comes along


def test_a_skewed_basis_matches_plain_hooks():
    model, hook = tiny("implicit", regression()), "blocks.0.hook_resid_post"
    columns = torch.randn(model.cfg.d_model, 3, generator=torch.Generator().manual_seed(0))
    projection = columns @ torch.linalg.pinv(columns)
    result = score(columns, model=model, sites=hook)
    expected = by_plain_hooks(model, hook, -1, lambda own, other: own + (other - own) @ projection)
    assert result.raw == pytest.approx(expected, rel=1e-5)
    assert result.raw != pytest.approx(result.raw_no_intervention, rel=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("directions", "options"),
    [
        (BOTH.T, {}),
        (BOTH @ torch.tensor([[1e-6, 3e5], [0, 1e5]]), {}),
        (BOTH.double().numpy()[:, ::-1], {}),
        (BOTH.bfloat16(), {}),
        (BOTH.numpy().astype(np.float16), {}),
        ([nn.Parameter(FIRST), SECOND], {}),
        (fl.Subspace(basis=BOTH, site=SITE), {"sites": None}),
        (AXES[:5], {"features": np.array([1, 0, 1])}),
        (AXES[:5], {"features": torch.arange(5) < 2}),
        (torch.cat([AXES.flip(0), AXES]), {"features": [15, 14, 3], "rank": 2}),
        (SimpleNamespace(components_=AXES.numpy()), {"rank": 2}),
        ((lambda x: x @ AXES.T, lambda codes: codes @ AXES), {"features": range(2)}),
    ],
)
def test_every_form_of_the_same_span_scores_alike(directions, options):
    result = score(directions, **options)
    assert result.rank == 2
    assert result.subspace.angles(BOTH).max() < 0.5
    assert result.score == pytest.approx(score(BOTH).score, abs=0.005)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dependent_directions_add_no_made_up_one(dtype):
    columns = torch.stack([SECOND, UNUSED, 0.3 * SECOND - UNUSED, 0 * FIRST], dim=1).to(dtype)
    with pytest.warns(UserWarning, match="4 directions span only 2"):
        assert score(columns).rank == 2


def test_a_sweep_takes_the_leading_principal_components():
    samples = torch.randn(500, 16, generator=torch.Generator().manual_seed(0))
    spreads = torch.tensor([10, 30, 100, *[1] * 13])  # w[0] comes third
    result = score(PCA().fit(samples * spreads @ AXES), rank=[1, 2, 3])
    scores = result.to_frame().query("control == 'model'")["score"].tolist()
    assert result.rank == 3
    assert scores == pytest.approx([0, 0, score(FIRST).score], abs=0.05)


def test_an_oblique_subspace_keeps_its_reader():
    oblique = fl.Subspace(basis=FIRST[:, None], reader=(FIRST + UNUSED)[:, None], site=SITE)
    expected = by_plain_hooks(MODEL, SITE, 0, oblique.interchange)
    assert score(oblique).raw == pytest.approx(expected, rel=1e-4)
    assert score(oblique, differ="all").score < score(FIRST, differ="all").score - 0.2


def test_the_subspace_steers_hooks_and_is_saved(tmp_path):
    score(3 * FIRST).save(tmp_path / "result")
    result = fl.load(tmp_path / "result")
    assert result.origin["Directions"] == "given, not fitted"
    torch.testing.assert_close(result.subspace.basis[:, 0], FIRST)
    base, source, target = TASK.counterfactuals(64, "w[0]", seed=0)
    answers = MODEL.run_with_hooks(base, fwd_hooks=[result.subspace.hook(MODEL, source)])
    assert (answers - MODEL(target)).square().mean() < 0.05
    steered = fl.steer(MODEL, TASK, "w[0]", 1.5, subspace=result.subspace, n_episodes=256)
    assert steered.score < 0.4 * steered.controls["no_intervention"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_an_autoencoders_true_features_work_and_its_error_is_kept(dtype, tmp_path):
    sae = Sparse(AXES[[0, 2, 5, 6]]).to(dtype)  # w[1], which the answer needs, is in the error
    score(sae, features=[0, 4], controls=True, n_episodes=512).save(tmp_path / "result")
    true = fl.load(tmp_path / "result")
    assert true.effect == pytest.approx(1, abs=0.03)
    assert true.controls["decoder_span"] == pytest.approx(true.score, abs=0.01)
    assert abs(true.controls["random_subspace"]) < 0.01
    assert (true.rank, true.subspace.rank) == (2, 1)
    assert true.subspace.angles(FIRST[:, None]) < 1
    assert abs(score(sae, features=[1, 5]).score) < 0.01
    assert sae.training


@pytest.mark.parametrize("rescales", [False, True])
def test_an_autoencoder_matches_plain_hooks(rescales):
    sae = Sparse(AXES[:6], rescales).eval()

    def swap(own, other):
        taken = sae.encode(other)[:, 0]
        error = own - sae.decode(sae.encode(own))
        codes = sae.encode(own)
        codes[:, 0] = taken
        return sae.decode(codes) + error

    result = score(sae, features=[0])
    assert result.raw == pytest.approx(by_plain_hooks(MODEL, SITE, 0, swap), rel=1e-4)
    assert 0.3 < result.score < result.controls["decoder_span"] - 0.1  # one sign is half of it


def test_the_random_features_are_others_that_are_active():
    result = score(Sparse(AXES[[2, 0]]), features=[0, 2], controls=["random_subspace"])
    assert result.score == pytest.approx(0, abs=0.01)
    assert result.controls["random_subspace"] == pytest.approx(score(FIRST).score, abs=0.01)


def test_an_unsuited_autoencoder_is_pointed_out():
    with pytest.warns(UserWarning, match="None of the chosen features ever differs"):
        assert score(Sparse(AXES), features=[32]).score == 0
    with pytest.warns(UserWarning, match="worse than their mean"):
        score(Sparse(3 * AXES), features=[0])


@pytest.mark.parametrize(
    ("directions", "options", "message"),
    [
        (AXES, {"rank": 1}, "rows or its columns"),
        (AXES, {"features": [0]}, "rows or its columns"),
        (AXES * (torch.arange(16) < 2), {}, "rows or its columns"),
        (torch.ones(15, 2), {}, r"16 dimensions.*got \[15, 2\]"),
        (0 * FIRST, {}, "all zero"),
        (FIRST / 0, {}, "NaN or infinite"),
        ("pca", {}, "must be a vector"),
        (PCA(), {}, "fitted PCA"),
        (FIRST, {"sites": None}, "sites="),
        (None, {"features": [0]}, "Pass both"),
        (BOTH, {"rank": 3}, "limit is 2"),
        (BOTH, {"rank": "boundless"}, "needs a fit"),
        *[(BOTH, {"features": f}, "from 0 to 1") for f in (1, [], [2], [-1], [0.5], [True])],
        (Sparse(torch.eye(8)), {}, "site that it was trained at"),
        ((lambda x: (x, x), lambda codes: codes), {}, "one tensor"),
    ],
)
def test_bad_directions_are_named(directions, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        score(directions, n_episodes=16, **options)
