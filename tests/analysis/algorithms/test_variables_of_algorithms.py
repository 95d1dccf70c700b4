import pytest
import torch

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from factorlens.models.hand_built.learner import Design, Learner
from helpers import regression, tiny

SEPARATOR = fl.Site("blocks.0.hook_resid_post", -2)
START = fl.Site("blocks.0.hook_resid_post", 0)
QUICK = {"n_episodes": 128, "steps": 10, "controls": ["ceiling", "null"]}

RIDGE = fl.Algorithm(
    "ridge",
    summarise=lambda e: {
        "xx": e.x_context.mT @ e.x_context,
        "xy": (e.x_context * e.y_context).sum(1),
    },
    answer=lambda v, x: x @ torch.linalg.solve(v["xx"] + 0.01 * torch.eye(2), v["xy"][..., None]),
)


def moments(episodes):
    x, y = episodes.x_context.double(), episodes.y_context[..., 0].double()
    return torch.einsum("bni,bnj->bij", x, x), torch.einsum("bni,bn->bi", x, y)


def built(design):
    learner = Learner(design, torch.Generator().manual_seed(0)).eval()
    adapters = {"to_tokens": design.to_tokens, "positions": design.positions}
    return fl.wrap(learner, design.task, to_predictions=lambda answers: answers, **adapters)


def counter(*, keeps_counts):
    """Bigram counts go to a separator. The query reads them, or counts again by itself."""
    task = fl.make_task("markov_chain", n_context=16)

    def counts(s):
        x, y = s.examples()
        return (x.mT @ y).flatten(1)[:, None]

    def keep(s):
        s["separator", "counts"] = counts(s)

    def answer(s):
        table = (s["separator", "counts"] if keeps_counts else counts(s))[:, 0].unflatten(
            -1, (3, 3)
        )
        s["query", "answer"] = (s["query", "x"] @ table + 1).clamp(min=1e-3).log()

    return built(Design(task, "transitions", [keep, answer], {"counts": 9}, separators=1)), task


@pytest.mark.parametrize("name", ["xy", "xx", "xy[1]"])
def test_a_targets_context_has_the_sources_variable_and_the_bases_others(name):
    base, source, target = Plan.of(
        regression(n_context=12), "test", None, 1, 0, RIDGE
    ).task.counterfactuals(40, name, seed=0)
    (xx, xy), (source_xx, source_xy) = moments(base), moments(source)
    if name == "xx":
        xx = source_xx
    else:
        xy = torch.stack([(xy if name == "xy[1]" else source_xy)[:, 0], source_xy[:, 1]], dim=1)
        assert torch.equal(target.x_context, base.x_context)
    for found, wanted in zip(moments(target), (xx, xy), strict=True):
        assert torch.allclose(found, wanted, atol=0.05)
    weights = torch.linalg.solve(xx + 0.01 * torch.eye(2), xy)
    assert torch.equal(target.x_query, base.x_query)
    assert torch.allclose(
        target.y_query.flatten().double(), (weights * base.x_query[:, 0]).sum(-1), atol=1e-4
    )


def test_a_chains_target_is_a_chain_on_which_the_exact_answer_is_the_wanted_one():
    task = fl.make_task("markov_chain", n_context=12)
    base, source, target = Plan.of(task, "test", None, 1, 0, "bigram").task.counterfactuals(
        100, "counts", seed=0
    )
    assert torch.equal(target.x[:, 1:], target.y_context)
    assert torch.equal(target.x_query, base.x_query)
    assert (source.x_query != base.x_query).float().mean() > 0.4
    wanted = target.extras[task.ANSWERS]
    assert torch.allclose(task.reference(target).exp(), wanted, atol=0.01)
    assert not torch.allclose(task.reference(base).exp(), wanted, atol=0.1)


@pytest.mark.parametrize(("name", "site"), [("xy", SEPARATOR), ("xx", START)])
def test_a_model_that_keeps_the_moments_is_found_to(name, site):
    keeper = fl.hand_built("sufficient_statistics")
    given = (keeper.model, keeper.task, name)
    options = {"algorithm": RIDGE, "sites": [START, SEPARATOR]}
    swapped = fl.das(*given, **options, **QUICK)
    assert (swapped.site, swapped.target) == (site, name)
    assert swapped.effect > 0.95
    for analysis in (fl.probe, fl.write, fl.trace):
        found = analysis(*given, **options, n_episodes=64, controls=False)
        assert found.site == site
        assert found.score > 0.95


def test_a_probe_of_a_variable_is_scored_again_with_its_algorithm():
    learner = fl.hand_built("sufficient_statistics")
    given, options = (learner.model, learner.task), {"algorithm": "ridge"}
    found = fl.probe(*given, "xy", sites=SEPARATOR, controls=False, n_episodes=512, **options)
    again = found.probe.score(*given, n_episodes=256, **options)
    assert (again.target, again.score) == ("xy", pytest.approx(found.score))
    with pytest.raises(ValueError, match="the algorithm as algorithm="):
        found.probe.score(*given)


def test_the_weights_do_not_pass_for_xy_which_they_follow_closely():
    solver = fl.hand_built("ridge_at_separator")
    given, options = (solver.model, solver.task, "xy"), {"algorithm": "ridge", "sites": SEPARATOR}
    assert fl.probe(*given, **options, n_episodes=256, controls=False).score > 0.7
    swapped = fl.das(*given, **options, **QUICK)
    assert swapped.ceiling > 0.99
    assert abs(swapped.effect) < 0.1
    assert abs(fl.write(*given, **options, n_episodes=128).effect) < 0.1


@pytest.mark.parametrize("keeps_counts", [True, False])
def test_counts_are_swapped_and_written_only_where_they_are_read(keeps_counts):
    given, options = (*counter(keeps_counts=keeps_counts), "counts"), {"algorithm": "bigram"}
    swapped = fl.das(*given, **options, sites=SEPARATOR, **QUICK)
    written = fl.write(*given, **options, sites=SEPARATOR, n_episodes=128)
    assert [swapped.effect, written.effect] == pytest.approx([float(keeps_counts)] * 2, abs=0.05)


@pytest.mark.parametrize(
    ("design", "algorithm", "mechanism"),
    [
        ("sufficient_statistics", RIDGE, "summary"),
        ("ridge_at_separator", RIDGE, None),
        ("product_shares", "gradient descent, 1 step", "evidence"),
    ],
)
def test_the_audit_tells_how_a_model_treats_xy(design, algorithm, mechanism):
    learner = fl.hand_built(design)
    options = {"n_episodes": 256, "steps": 10, "maps": False, "progress": False}
    audit = fl.audit(learner.model, learner.task, "xy", algorithm=algorithm, **options)
    assert audit.verdicts["xy"].mechanism == mechanism
    assert "algorithm=" in audit.origin["Call"]


def test_with_no_true_context_there_is_no_trace_write_or_verdict():
    given, options = (*counter(keeps_counts=True), "counts[0]"), {"algorithm": "bigram"}
    for analysis, more in ((fl.trace, {}), (fl.write, {}), (fl.das, {"fit_to": "model"})):
        with pytest.raises(ValueError, match=r"no context of 16 examples.*discrete"):
            analysis(*given, **options, **more)
    audit = fl.audit(*given, **options, n_episodes=256, maps=False, progress=False)
    verdict = audit.verdicts["counts[0]"]
    assert (verdict.mechanism, verdict.used, verdict.decodable) == (None, None, True)
    assert "cannot be tested" in verdict.text


def test_no_context_is_made_up_where_the_other_variables_settle_this_one():
    def summarise(episodes):
        xy = (episodes.x_context * episodes.y_context).mean(1)
        return {"xy": xy, "twice": 2 * xy}

    task = regression()
    tied = fl.Algorithm("tied", summarise=summarise, answer=lambda v, x: x @ v["xy"][..., None])
    with pytest.raises(ValueError, match="descent through summarise finds none"):
        fl.trace(tiny("implicit", task), task, "xy", algorithm=tied)


def test_with_no_true_context_a_swap_has_a_score_but_no_ceiling():
    def through_numpy(episodes):
        return {n: torch.from_numpy(v.numpy()) for n, v in RIDGE.summarise(episodes).items()}

    algorithm = fl.Algorithm("no gradient", summarise=through_numpy, answer=RIDGE.answer)
    keeper = fl.hand_built("sufficient_statistics")
    swapped = fl.das(keeper.model, keeper.task, "xy", algorithm=algorithm, sites=SEPARATOR, **QUICK)
    assert swapped.score > 0.95
    assert (swapped.ceiling, swapped.effect) == (None, None)


def test_a_control_shows_what_carrying_every_variable_would_score():
    def summarise(episodes):
        weights = RIDGE.answer(RIDGE.summarise(episodes), torch.eye(2))
        return {"most": 0.9 * weights, "rest": 0.1 * weights}

    split = fl.Algorithm("split", summarise=summarise, answer=lambda v, x: x @ sum(v.values()))
    solver = fl.hand_built("ridge_at_separator")
    options = {**QUICK, "sites": SEPARATOR, "controls": "isolation"}
    swapped = fl.das(solver.model, solver.task, "most", algorithm=split, **options)
    assert swapped.controls["all_variables"] == pytest.approx(1 - (0.1 / 0.9) ** 2, abs=1e-3)
    swapped = fl.das(solver.model, solver.task, "xy", algorithm=RIDGE, **options)
    assert abs(swapped.controls["all_variables"]) < 0.1


def test_variables_that_cannot_be_swapped_are_refused():
    def summarise(episodes):
        x, y = episodes.x_context, episodes.y_context
        return {"shares": x * y, "signs": (y > 0).sum(1), "unread": x.sum(1)}

    def answer(variables, x_query):
        return x_query @ variables["shares"].mean(1)[..., None]

    task, algorithm = regression(), fl.Algorithm("mine", summarise=summarise, answer=answer)
    for name, message in [
        ("shares", "grows with the context"),
        ("signs", "counts or classes"),
        ("unread", "changes no answer"),
        ("w", "Unknown variable of mine 'w'"),
    ]:
        for analysis in (fl.das, fl.audit):
            with pytest.raises(ValueError, match=message):
                analysis(tiny("implicit", task), task, name, algorithm=algorithm)

    learner = fl.hand_built("product_shares")
    options = {"sites": fl.Site("blocks.0.hook_resid_post", "y"), "per_position": True}
    found = fl.probe(
        learner.model, learner.task, "shares", algorithm=algorithm, n_episodes=32, **options
    )
    assert found.score > 0.99
