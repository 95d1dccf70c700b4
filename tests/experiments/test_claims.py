from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from factorlens.experiments.studies.fu import FU
from factorlens.experiments.studies.mittal import MITTAL
from factorlens.experiments.studies.study import judge_claims

HELD, FAILED, CLOSE, UNTESTED = "held", "did not hold", "too close to call", "not tested"


def judged(paper, text, models, **shared):
    """The first claim with this text. A column has one value for all seeds, or one for each."""
    number, figure, claim = next(
        (number, figure, claim)
        for number, figure in paper.figures.items()
        for claim in figure.claims
        if claim.text == text
    )
    frames = []
    for model, columns in zip(claim.models, models, strict=True):
        own = {"seed": range(3), "metric": "accuracy", "score": 0.7} | shared | columns
        rows = pd.DataFrame(own).assign(task=claim.setting, model=model)
        learned = {
            "low": 0.8,
            "high": 0.9,
            "context_free": 0.3,
            "metric": "accuracy",
            "score": 0.85,
        }
        frames.append(rows.assign(analysis=figure.analysis, target=claim.target))
        frames.append(rows.assign(analysis="evaluate", target="validation", **learned))
    table = pd.concat(frames, ignore_index=True)
    return judge_claims(
        paper._replace(figures={number: replace(figure, claims=[claim])}), table
    ).iloc[0]


@pytest.mark.parametrize(
    ("columns", "outcome"),
    [
        ({"change": [-0.2, -0.21, -0.19]}, HELD),
        ({"change": [0.2, 0.21, 0.19]}, FAILED),
        ({"change": -0.001}, CLOSE),
        ({"change": [0.03, 0.031, 0.029]}, CLOSE),
        ({"change": [-0.01, -0.2, -0.4]}, CLOSE),
        ({"change": -0.2, "seed": range(2)}, UNTESTED),
        ({"change": [-0.2, -0.2, np.nan]}, UNTESTED),
        ({"change": -0.001, "step_0": 1.0, "score": 0.999}, UNTESTED),
        ({"change": -0.01, "step_0": 0.35, "score": 0.34}, UNTESTED),
        ({"change": -0.26, "step_0": 0.6, "score": 0.34}, HELD),
        ({}, UNTESTED),
    ],
)
def test_an_effect_must_be_beyond_the_spread_and_the_smallest_of_interest(columns, outcome):
    claim = judged(FU, "D_rnd lowers the in-weights score", [columns], step_0=0.6, constant=0.33)
    assert claim.outcome == outcome


def test_the_interval_is_that_of_a_paired_t_test():
    first, second = [0.5, 0.6, 0.4], [0.3, 0.42, 0.19]
    claim = judged(FU, "Even a short start on D_fix helps", [{"score": first}, {"score": second}])
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert (claim.effect_low, claim.effect_high) == pytest.approx(expected)
    assert (claim.outcome, claim.seeds) == (HELD, "3 / 3")


@pytest.mark.parametrize(
    ("text", "statistic", "first", "second", "outcome"),
    [
        ("Even a short start on D_fix helps", "score", 0.0, 0.0, UNTESTED),
        ("Even a short start on D_fix helps", "score", 0.66, 0.65, UNTESTED),
        ("Even a short start on D_fix helps", "score", 0.3, 0.3, CLOSE),
        ("Even a short start on D_fix helps", "score", 0.0, 0.66, FAILED),
        ("The LSTM can end up as good", "score", 0.0, 0.0, UNTESTED),
        ("The LSTM can end up as good", "score", 0.66, 0.66, HELD),
        ("The LSTM can end up as good", "score", 0.2, 0.66, FAILED),
        ("The in-weights score has one trend across layers", "trend", 0.0, 0.0, CLOSE),
        ("The in-weights score has one trend across layers", "trend", -0.2, -0.1, HELD),
        ("The in-weights score has one trend across layers", "trend", -0.2, 0.1, FAILED),
        ("D_fix does not raise in-context learning", "change", 0.0, 0.0, CLOSE),
        ("D_fix does not raise in-context learning", "change", 0.0, 0.6, HELD),
        ("D_fix does not raise in-context learning", "change", 0.3, 0.6, FAILED),
    ],
)
def test_scores_that_could_not_differ_show_nothing(text, statistic, first, second, outcome):
    models = [{statistic: first}, {statistic: second}]
    claim = judged(FU, text, models, metric="accuracy_gain", reference=0.67, step_0=0.0, score=0.4)
    assert claim.outcome == outcome


@pytest.mark.parametrize(
    ("score", "untrained", "outcome"),
    [(0.99, 0.7, HELD), (0.99, 0.97, UNTESTED), (0.82, 0.5, CLOSE), (0.5, 0.4, FAILED)],
)
def test_a_probe_is_not_counted_where_an_untrained_model_is_at_the_ceiling(
    score, untrained, outcome
):
    models = [{"score": score, "untrained": untrained}] * 2
    assert judged(MITTAL, "The latent can be read from the bottleneck", models).outcome == outcome


@pytest.mark.parametrize("unit", [1e-4, 1e3])
def test_errors_are_compared_as_ratios(unit):
    def outcome(first):
        models = [{"score": first * unit}, {"score": unit}]
        return judged(
            MITTAL, "A known decoder generalises far better", models, metric="mse"
        ).outcome

    assert [outcome(each) for each in (0, 0.08, 0.095, 0.12)] == [HELD, HELD, CLOSE, FAILED]


@pytest.mark.parametrize("paper", [FU, MITTAL], ids=["fu", "mittal"])
def test_every_claim_can_be_counted_and_none_holds_on_scores_of_zero(paper):
    rules = {c.rule: c for figure in paper.figures.values() for c in figure.claims}
    for rule, claim in rules.items():
        assert rule.smallest >= 0.01
        if not rule.is_ratio:
            zeros = [{"score": 0.0, claim.statistic: 0.0}] * len(claim.models)
            assert judged(paper, claim.text, zeros, constant=0.0).outcome == UNTESTED, claim
