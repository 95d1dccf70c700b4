import pytest

import factorlens as fl
from helpers import Planted, Rotate, Shift, classification, regression, tiny


def test_scores_have_their_closed_forms():
    task = regression(n_context=24)
    result = fl.evaluate(Planted(task, ["w"]), task, n_query=8)
    assert result.metric == "mse"
    assert result.interval[0] < 0.1**2 < result.interval[1]
    assert result.reference == pytest.approx(0.1**2 * (1 + 2 / 21), rel=0.03)
    assert result.context_free == pytest.approx(2.01, rel=0.08)
    ood = fl.evaluate(Planted(task, ["w"]), task, n_query=8, split="ood")
    assert ood.context_free == pytest.approx(18.01, rel=0.08)


def test_the_curve_covers_the_tasks_range_and_the_score_is_at_its_middle():
    task = regression(n_context=(4, 20))
    result = fl.evaluate(tiny("implicit", task), task, n_episodes=256)
    table = result.to_frame().set_index(["control", "n_context"])["score"]
    assert list(table["model"].index) == [1, 2, 4, 8, 12, 16, 20]
    assert result.score == table["model", 12]
    assert table["reference", 1] > table["reference", 4] > table["reference", 20]


def test_a_causal_model_is_scored_on_its_queries_and_with_no_context():
    task = classification(factor_sizes=(4, 4, 4), n_context=20)
    table = fl.evaluate(tiny("gpt2", task), task, context_lengths=[0]).to_frame()
    scores = table.set_index(["control", "n_context"])["score"]
    assert scores["reference", 20] > 0.98
    for key in [("reference", 0), ("model", 20), ("context_free", 20)]:
        assert scores[key] == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize(("task", "best"), [(Shift(), 2), (Rotate(), 1 / 3)], ids=repr)
def test_a_context_free_answer_is_fitted_where_the_task_has_none(task, best):
    result = fl.evaluate(tiny("implicit", task), task, context_lengths=[], n_episodes=8192)
    assert result.context_free == pytest.approx(best, rel=0.08)
    assert result.reference is None


def test_a_tasks_own_score_is_reported_under_its_name_and_changes_no_other():
    class Hits(Shift):
        metric = "hits"

        def score(self, predictions, episodes):
            return ((predictions - episodes.y_query).abs() < 0.1).float()[..., 0]

    model = Planted(Hits(), ["a", "b"])
    result = fl.evaluate(model, Hits(), context_lengths=[])
    assert (result.metric, result.score) == ("hits", 1)
    assert fl.evaluate(model, Hits(), metric="mse", context_lengths=[]).score < 1e-9
    assert 0.99 < fl.das(model, Hits(), "a", rank=1, controls=False).score <= 1


def test_a_metric_function_gets_matching_shapes():
    def largest_error(predictions, targets):
        assert predictions.shape == targets.shape
        return (predictions - targets).abs().max()

    task = regression(noise=0)
    result = fl.evaluate(
        Planted(task, ["w"]), task, metric=largest_error, controls=False, context_lengths=[]
    )
    assert (result.metric, result.controls) == ("largest_error", {})
    assert result.score < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "accuracy"}, "metric for a Continuous target"),
        ({"controls": ["referense"]}, "Did you mean 'reference'"),
        ({"n_context": 7}, "too long"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fl.evaluate(tiny("gpt2"), regression(), **options)
