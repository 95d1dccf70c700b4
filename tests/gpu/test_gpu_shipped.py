"""Trained models and whole fits, where the other tests have tiny models and two steps."""

import pytest

import factorlens as fl


@pytest.mark.parametrize("name", fl.list_models().index)
def test_a_shipped_model_scores_as_on_the_cpu(real_device, name):
    model, options = fl.load(name), {"n_episodes": 256, "context_lengths": [], "controls": False}
    here, there = (fl.evaluate(model.to(on), model.task, **options) for on in ("cpu", real_device))
    assert there.score == pytest.approx(here.score, rel=0.01, abs=0.005)


@pytest.mark.parametrize("rank", [2, "boundless"])
def test_das_finds_the_subspace_of_the_cpu(real_device, rank):
    model = fl.load("linear-regression-explicit")
    options = {"sites": "hook_bottleneck", "rank": rank, "n_episodes": 512, "controls": False}
    here, there = (
        fl.das(model.to(on), model.task, "w[0]", **options) for on in ("cpu", real_device)
    )
    assert here.score > 0.8
    assert there.score == pytest.approx(here.score, abs=0.02)


@pytest.mark.parametrize("name", ["linear-regression-explicit", "linear-regression-implicit"])
def test_an_audit_names_the_mechanisms_of_the_cpu(real_device, name):
    if real_device.type == "cpu" and name.endswith("implicit"):
        pytest.skip("one audit is enough to check this test's own code")
    model = fl.load(name)
    here, there = (
        {
            latent: verdict.mechanism
            for latent, verdict in fl.audit(
                model.to(on), model.task, progress=False
            ).verdicts.items()
        }
        for on in ("cpu", real_device)
    )
    assert any(here.values())
    assert there == here
