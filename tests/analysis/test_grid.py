"""Every option of every analysis that takes sites, on every kind of model and task."""

from functools import cache

import letters
import numpy as np
import pandas as pd
import pytest
import torch

import factorlens as fl
from helpers import classification, regression, scrambled, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FIRST, SECOND = (f"blocks.{layer}.hook_resid_post" for layer in range(2))
Z = "blocks.0.attn.hook_z"


@cache
def subject(kind):
    """A model, its task, a latent and a value of it."""
    if kind == "language":
        task = letters.task_of("one", "long", "capital")
        return fl.wrap(letters.boot(), task, template=letters.TEMPLATE), task, "relation", "long"
    if kind == "wrapped":
        own, task = scrambled(tiny("gpt2", task := regression())), task
        roles = lambda each: {r: own.locate(fl.Site(FIRST, r), each).positions for r in ROLES}  # noqa: E731
        options = {"to_tokens": own.to_tokens, "to_predictions": lambda answers: answers}
        return fl.wrap(own, task, positions=roles, **options), task, "w[0]", 1.0
    if kind == "sequence":
        task = fl.make_task("mess3", n_context=12)
        return scrambled(tiny("next_token", task)), task, "belief", [0.2, 0.3, 0.5]
    task, *latent = (
        (regression(), "w[0]", 1.0) if kind == "native" else (classification(), "factor", 1)
    )
    return scrambled(tiny("gpt2", task)), task, *latent


ROLES = ("x", "y", "query")
KINDS = [
    "native",
    "classes",
    "wrapped",
    "sequence",
    pytest.param("language", marks=pytest.mark.slow),
]
FEW = {"n_episodes": 48}
ANALYSES = {
    "probe": lambda m, t, z, v, **o: fl.probe(m, t, z, n_episodes=128, **o),
    "das": lambda m, t, z, v, **o: fl.das(m, t, z, rank=2, steps=1, lr=1e-6, **FEW, **o),
    "trace": lambda m, t, z, v, **o: fl.trace(m, t, z, **FEW, **o),
    "write": lambda m, t, z, v, **o: fl.write(m, t, z, **FEW, **o),
    "patch": lambda m, t, z, v, **o: fl.patch(m, t, **FEW, **o),
    "ablate": lambda m, t, z, v, **o: fl.patch(m, t, "mean", **FEW, **o),
    "steer": lambda m, t, z, v, **o: fl.steer(m, t, z, with_partners(t, z, v), **FEW, **o),
    "erase": lambda m, t, z, v, **o: fl.erase(m, t, z, n_episodes=128, **o),
    "task_vector": lambda m, t, z, v, **o: fl.task_vector(m, t, v, latent=z, **FEW, **o),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def with_partners(task, latent, value):
    drawn = task.sample(1, seed=0).latents
    return {name: drawn[name][0] for name in task.swap_together[0]} if task.swap_together else value


def run(name, kind, **options):
    if name == "task_vector" and kind not in ("classes", "language"):
        pytest.skip("a vector stands for a class")
    return ANALYSES[name](*subject(kind), **options)


def scores(result):
    return result.to_frame()["score"].to_numpy()


@every_kind
@pytest.mark.parametrize("name", ANALYSES)
def test_a_sweep_over_a_layer_a_head_and_a_joint_gives_what_each_does_alone(name, kind, tmp_path):
    at = {"position": "query"}
    sites = [fl.Site(FIRST, **at), fl.Site(Z, head=1, **at)]
    sites.append(fl.Joint([sites[0], fl.Site(SECOND, **at)]))
    result = run(name, kind, sites=sites)
    table = result.to_frame().query("control == 'model'").set_index("site")
    for site in sites:
        alone = run(name, kind, sites=site, controls=False)
        assert table["score"][str(site)] == pytest.approx(alone.score, abs=1e-4, nan_ok=True)
    assert table["score"].nunique() > 1 or name in ("write", "task_vector", "steer")
    result.save(tmp_path)
    pd.testing.assert_frame_equal(fl.load(tmp_path).to_frame(), result.to_frame())


@every_kind
@pytest.mark.parametrize("name", ["probe", "trace", "write", "patch", "ablate", "task_vector"])
def test_a_joint_of_all_heads_is_their_layer(name, kind):
    n_heads = 4 if kind == "language" else 2
    heads = fl.Joint(fl.Site(Z, "query", head=head) for head in range(n_heads))
    apart, whole = (run(name, kind, sites=s, controls=False) for s in (heads, fl.Site(Z, "query")))
    np.testing.assert_allclose(scores(apart), scores(whole), atol=1e-4)


@pytest.mark.parametrize("kind", ["native", "wrapped", "classes"])
@pytest.mark.parametrize("name", [n for n in ANALYSES if n not in ("trace", "write")])
def test_a_function_scores_and_selects_as_the_named_metric_does(name, kind):
    def right(logits, labels):
        return (logits.argmax(-1) == labels).float()

    def minus_error(predictions, targets):
        return -(predictions - targets).abs()

    is_class = kind == "classes"
    named, function = (
        ("iia" if name == "das" else "accuracy", right) if is_class else ("mae", minus_error)
    )
    found, expected = (
        run(name, kind, sites=[FIRST, SECOND], metric=each, select_by=each)
        for each in (function, named)
    )
    assert found.site == expected.site
    np.testing.assert_allclose(scores(found) * (1 if is_class else -1), scores(expected), atol=1e-5)


@pytest.fixture(scope="module")
def keeper():
    """It keeps the mean of x times x on its start token, and that of x times y on a separator."""
    known = fl.hand_built("sufficient_statistics")
    ridge = next(each for each in known.task.algorithms() if each.name == "ridge")
    found = fl.compare(known.model, known.task, algorithms=[ridge], context_lengths=[])
    return known.model, known.task, {"algorithm": ridge.with_settings(**found.settings["ridge"])}


OF_XX, OF_XY = fl.Site(FIRST, 0), fl.Site(FIRST, -2)


def test_a_task_vector_of_an_algorithm_needs_all_of_its_variables(keeper):
    model, task, options = keeper
    both = fl.Joint([OF_XX, OF_XY])
    found = fl.patch(model, task, sites=[OF_XY, both], n_episodes=128, **options)
    only_one, together = scores(found)[:2]
    assert together == pytest.approx(found.controls["ceiling"], abs=1e-5)
    assert together < 1e-3 < 0.05 < only_one
    with pytest.raises(ValueError, match="n_sources"):
        fl.patch(model, task, n_sources=2, **options)


def test_steering_an_algorithms_variable_works_only_where_it_is_kept(keeper):
    model, task, options = keeper
    found = fl.steer(model, task, "xy", [[4.0], [-8.0]], sites=[OF_XX, OF_XY], **options)
    assert found.site == OF_XY
    assert found.score < 1e-3 < 1 < scores(found)[0]
    assert "ceiling" not in found.controls


def test_erasing_or_ablating_an_algorithms_variable_leads_away_from_its_answers(keeper):
    model, task, options = keeper
    erased = fl.erase(model, task, "xy", sites=[OF_XX, OF_XY], n_episodes=512, **options)
    ablated = fl.patch(model, task, "mean", sites=OF_XY, n_episodes=512, **options)
    assert erased.site == OF_XY
    assert erased.probe_after.score < 0.05
    for found in (erased, ablated):
        assert found.controls["no_intervention"] < 1e-3 < 1 < found.score


def test_a_subspace_of_an_algorithms_variable_is_scored_again(keeper):
    model, task, options = keeper
    found = fl.das(model, task, "xy", sites=OF_XY, steps=2, controls=False, **FEW, **options)
    again = found.subspace.score(model, task, n_episodes=24, **options)
    assert again.score == pytest.approx(found.score)
    assert again.score > 0.9


@pytest.mark.parametrize("hooks", [(FIRST, FIRST), (FIRST, SECOND)], ids=["one hook", "two hooks"])
@pytest.mark.parametrize("zero_shot", [False, True])
def test_steering_a_subspace_at_a_joint_sets_what_it_reads(hooks, zero_shot):
    model, task, _, _ = subject("native")
    heads = [
        fl.Site(hook.replace("hook_resid_post", "attn.hook_z"), "query", head=n)
        for n, hook in enumerate(hooks)
    ]
    subspace = fl.Subspace(basis=torch.linalg.qr(torch.ones(16, 1)).Q, site=fl.Joint(heads))
    found = fl.steer(model, task, "w[0]", 1.0, subspace=subspace, zero_shot=zero_shot, **FEW)
    base = task.sample(8, seed=0)
    seen = []
    hooks = [(at.hook, lambda z, hook, at=at: seen.append(z[:, -1, at.head])) for at in heads]
    for steering in ([], [found.hook(model, base=base)]):
        model.run_with_hooks(base, fwd_hooks=steering + hooks)
    before, after = (torch.cat(each, -1) @ subspace.basis for each in (seen[:2], seen[2:]))
    assert after.std() < 1e-5 < 1e-2 < before.std()
    assert found.score != found.controls["no_intervention"]


def test_a_chains_task_vector_is_scored_by_the_sources_own_counts():
    task = fl.make_task("markov_chain", n_context=6)
    found = fl.patch(tiny("next_token", task), task, algorithm="bigram", **FEW)
    # With another query, the source's context would have other counts.
    assert "ceiling" not in found.controls
    assert "bigram" in found.origin["Algorithm"] in repr(found)


def test_a_hook_over_several_hook_points_refuses_other_episodes():
    model, task, _, _ = subject("native")
    subspace = fl.Subspace(basis=torch.eye(32)[:, -2:], site=fl.Joint([FIRST, SECOND]))
    base, source, other = (task.sample(4, seed=seed) for seed in range(3))
    hook = subspace.hook(model, source, base=base)
    assert not torch.equal(model.run_with_hooks(base, fwd_hooks=[hook]), model(base))
    with pytest.raises(ValueError, match="made for other episodes"):
        model.run_with_hooks(other, fwd_hooks=[hook])
