import algorithm_models as known
import numpy as np
import pytest
import torch
from naming_algorithms import MODELS, ONE_STEP, tally

import factorlens as fl
from helpers import regression, tiny

TASK = regression(dim=3, n_context=8)
QUICK = {"n_episodes": 128, "context_lengths": []}
REQUIRED = ("ridge, penalty 3", "one step of size 0.3", "nearest neighbour")


def linear(name, weights):
    """An algorithm that answers x·weights(x, y)."""
    return fl.Algorithm(name, answer=lambda v, x: x @ weights(v["x"], v["y"]))


def one_step(name, size):
    return linear(name, lambda x, y: size * x.mT @ y / x.shape[1])


@pytest.mark.parametrize("label", REQUIRED)
def test_it_names_a_model_whose_settings_are_not_the_candidates(label):
    table = tally(TASK, range(2), {label: MODELS[label]}, **QUICK)
    assert (table["match"] == 2).all()


@pytest.mark.long
def test_it_names_hand_built_models_in_20_of_20_seeds():
    table = tally(regression(dim=4, n_context=16))
    assert (table["nearest"] == 20).all()
    assert not table["wrong match"].any()


def test_tuning_finds_the_settings_and_can_be_turned_off():
    model = known.running(known.descent(0.2, steps=2), TASK)
    found = fl.compare(model, TASK, **QUICK)
    assert found.match == "gradient descent, 2 steps"
    assert found.settings[found.match]["step_size"] == pytest.approx(0.2, rel=1e-3)
    fixed = fl.compare(model, TASK, tune=False, **QUICK)
    assert fixed.settings[found.match] == {"step_size": 0.5}
    assert fixed.nearest == ONE_STEP


def test_two_settings_are_tuned_together_and_classes_are_compared_by_kl():
    built = fl.hand_built("boundary_on_start_token")
    found = fl.compare(built.model, built.task, **QUICK)
    assert (found.match, found.metric) == ("ridge", "kl")
    assert found.settings["ridge"] == pytest.approx({"confidence": 4, "penalty": 0.01}, rel=0.05)


def test_the_kl_is_from_the_candidate_to_the_model():
    task = fl.make_task("linear_classification", n_context=4)
    model = known.running(lambda x, y, query: np.log([[0.5, 0.5]] * len(x)), task)
    sure = fl.Algorithm(
        "sure", answer=lambda v, x: torch.tensor([0, -torch.inf]).expand(len(x), 1, 2)
    )
    found = fl.compare(model, task, algorithms=[sure], **QUICK)
    assert found.score == pytest.approx(np.log(2))
    assert not found.is_near
    assert "always gives the same answer" in repr(found)


def test_distances_have_their_closed_form_on_and_off_distribution():
    # E|Xᵀy / n|² = d + d (d + 1 + noise²) / n, and the queries are tripled off distribution.
    exact = 0.5**2 * (3 + 3 * (3 + 1 + 0.01) / 8)
    model, half = known.running(known.descent(1.0), TASK), one_step("half", 0.5)
    for split, scale in (("test", 1), ("ood", 9)):
        found = fl.compare(
            model, TASK, algorithms=half, split=split, n_episodes=4096, context_lengths=[]
        )
        assert found.interval[0] < scale * exact < found.interval[1] < 1.3 * scale * exact


def test_off_distribution_tells_apart_what_agrees_on_it():
    def clipped(v, x):
        return x.clamp(-5, 5) @ v["x"].mT @ v["y"] / 8

    model = known.running(known.descent(1.0), TASK)
    rivals = [fl.Algorithm("clipped", answer=clipped), one_step("plain", 1.0)]
    usual, far = (
        fl.compare(model, TASK, algorithms=rivals, split=split, **QUICK)
        for split in ("test", "ood")
    )
    assert usual.match is None
    assert "cannot be told apart" in repr(usual)
    assert "coincide" in repr(usual)
    assert far.match == "plain"


def test_candidates_that_are_equally_far_are_tied_though_their_answers_differ():
    model = known.running(known.descent(1.0), TASK)

    def skewed(name, axis):
        scales = 1 + 0.3 * torch.eye(3)[axis, :, None]
        return linear(name, lambda x, y: scales * (x.mT @ y) / 8)

    rivals = [skewed("first", 0), skewed("second", 1), one_step("far", 1.5)]
    found = [fl.compare(model, TASK, algorithms=rivals, seed=s, **QUICK) for s in range(10)]
    assert all({each.nearest, *each.tied} == {"first", "second"} for each in found)
    assert found[0].is_near
    assert "cannot be told apart" in repr(found[0])
    assert "coincide" not in repr(found[0])


@pytest.mark.parametrize("name", ["ridge", "least squares"])
def test_short_contexts_break_a_tie_between_ridge_and_least_squares(name):
    rule = known.ridge(0.01) if name == "ridge" else known.least_squares
    options = {"n_context": 32, "context_lengths": [3], "n_episodes": 128}
    model, both = known.running(rule, TASK, noise=0.05), ["least squares", "ridge"]
    for order in (both, both[::-1]):
        found = fl.compare(model, TASK, algorithms=order, **options)
        assert (found.nearest, found.match) == (name, None)
        assert {found.nearest, *found.tied} == set(both)


def test_no_candidate_is_near_an_untrained_model():
    found = fl.compare(tiny("implicit", TASK), TASK, **QUICK)
    assert (found.is_near, found.match) == (False, None)
    assert "no candidate is near" in repr(found)


def test_a_candidate_is_not_near_for_what_the_query_alone_gives():
    class Shifted(type(TASK)):
        def context_free(self, episodes):
            return 5 * episodes.x_query[..., :1]

    task = Shifted(dim=3, n_context=8)
    model = known.running(lambda x, y, query: 5 * query[:, 0], task)
    rival = linear("rival", lambda x, y: x.mT @ y / 8 + torch.tensor([[5.0], [0], [0]]))
    found = fl.compare(model, task, algorithms=[rival], n_episodes=1024, context_lengths=[])
    assert found.explained > 0.75
    assert not found.is_near
    assert "ignores the context" in repr(found)


def test_it_follows_snapshots_and_saves_what_it_found(tmp_path):
    rules = {20: known.ridge(0.01), 0: lambda x, y, query: query[:, 0], 10: known.descent(1.0)}
    models = {step: known.running(rule, TASK) for step, rule in rules.items()}
    found = fl.compare(models, TASK, algorithms=["ridge", ONE_STEP], n_episodes=128)
    summary = found.to_summary()
    assert summary["step"].tolist() == [0, 10, 20]
    assert summary["match"].fillna("").tolist() == ["", ONE_STEP, "ridge"]
    assert (found.nearest, found.score) == ("ridge", found.distances["ridge"])
    assert found.plot().get_xlabel() == "Step"

    found.save(tmp_path / "saved")
    loaded = fl.load(tmp_path / "saved")
    assert repr(loaded) == repr(found)
    assert loaded.to_frame().equals(found.to_frame())
    assert loaded.to_summary().equals(summary)


def test_a_runs_last_snapshot_is_scored_as_its_model_is():
    run = fl.train(tiny("implicit", TASK), TASK, steps=2, keep=1, progress=False)
    options = {"algorithms": ["ridge"], **QUICK}
    found = fl.compare(run, TASK, **options)
    assert found.to_summary()["step"].tolist() == [0, 1, 2]
    assert found.distances == fl.compare(run.model, TASK, **options).distances
    bare = fl.train(run.model, TASK, steps=1, progress=False)
    with pytest.raises(ValueError, match="keep="):
        fl.compare(bare, TASK)


def test_names_stay_text_in_plots_and_pages():
    name = "_<b>$x$"
    found = fl.compare(tiny("implicit", TASK), TASK, algorithms=one_step(name, 1), n_episodes=16)
    assert found.to_summary()["n_context"].tolist() == [1, 2, 4, 8]
    assert found.plot().get_legend().get_texts()[0].get_text() == r"_<b>\$x\$"
    assert "<b>" not in found._repr_html_()


def test_an_algorithm_that_works_in_place_spoils_nothing():
    def summarise(episodes):
        return {"xy": episodes.x_context.mul_(2).mT @ episodes.y_context}

    rough = fl.Algorithm("rough", summarise=summarise, answer=lambda v, x: x.div_(16) @ v["xy"])
    model = known.running(known.descent(1.0), TASK)
    assert fl.compare(model, TASK, algorithms=rough, **QUICK).score < 1e-10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"summarise": lambda e: {"y": e.y[:, -1:]}, "answer": lambda v, x: v["y"]},
            "right answers",
        ),
        ({"summarise": lambda e: e.x_context}, "dict of tensors"),
        ({"summarise": lambda e: {"n": e.n_context}}, "a row for each"),
        ({"answer": lambda v, x: x}, r"shape \[10, 1, 1\]"),
        ({"answer": lambda v, x: x[..., :1] / 0}, "NaN or infinity"),
        ({"settings": {"penalty": 0}}, "above zero"),
        ({"answer": None}, "must be a function"),
    ],
)
def test_a_faulty_algorithm_is_refused(options, message):
    model, options = tiny("implicit", TASK), {"answer": lambda v, x: x[..., :1], **options}
    with pytest.raises((TypeError, ValueError), match=message):
        fl.compare(model, TASK, algorithms=[fl.Algorithm("faulty", **options)], **QUICK)


def test_bad_lists_of_candidates_are_refused():
    model = tiny("implicit", TASK)
    for algorithms, message in [
        (["rige"], "Did you mean 'ridge'"),
        (["ridge", one_step("ridge", 1)], "own name"),
        ([], "no algorithm"),
        ([len], "Expected an fl.Algorithm"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fl.compare(model, TASK, algorithms=algorithms)
    task = fl.make_task("linear_classification", n_context=4)
    shares = fl.Algorithm("shares", answer=lambda v, x: x.softmax(-1))
    with pytest.raises(ValueError, match="look like probabilities"):
        fl.compare(tiny("implicit", task), task, algorithms=[shares])
