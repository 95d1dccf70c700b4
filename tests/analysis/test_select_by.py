"""A metric that prefers the worst site must choose another one than the default does."""

import pytest

import factorlens as fl

SITES = [fl.Site("blocks.0.hook_resid_pre", "readout"), fl.Site("hook_bottleneck", "readout")]
OPTIONS = {"sites": SITES, "n_episodes": 128, "controls": False}
ANALYSES = {
    "probe": lambda model, **more: fl.probe(model, model.task, "w", **OPTIONS, **more),
    "das": lambda model, **more: fl.das(model, model.task, "w", steps=30, **OPTIONS, **more),
    "patch": lambda model, **more: fl.patch(model, model.task, **OPTIONS, **more),
}


def error(predictions, targets):
    return (predictions - targets).square().mean()


@pytest.mark.parametrize("name", ANALYSES)
def test_select_by_chooses_the_site_and_leaves_the_metric(name):
    model, run = fl.load("linear-regression-explicit"), ANALYSES[name]
    usual, worst = run(model), run(model, select_by=error)
    assert (usual.site, worst.site) == (SITES[1], SITES[0])
    assert usual.metric == worst.metric
    assert run(model, select_by="mae").site == usual.site
    with pytest.raises(ValueError, match="metric"):
        run(model, select_by="best")
