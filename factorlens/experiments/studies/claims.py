"""Whether a study's scores bear a paper's claims out."""

import math
from collections.abc import Iterable, Mapping

import pandas as pd

from factorlens.experiments.studies.study import IN_DISTRIBUTION, Claim, Figure, Paper, Rule
from factorlens.experiments.sweeps.sweep import mean_and_interval
from factorlens.report.text import format_score

FEWEST_SEEDS = 3
TOO_CLOSE = "too close to call"
"""The effect is within the seeds' spread, or below the smallest of interest."""

CLAIM_COLUMNS = (
    *("figure", "claim", "task", "target", "models", "metric"),
    *("published", "ours", "seeds", "outcome", "reason"),
    *("effect", "effect_low", "effect_high", "smallest_effect"),
)

_STATISTICS = {
    "change": "change over training",
    "mean": "mean over training",
    "accuracy": "accuracy with the context",
    "trend": "last layer less first",
    "harm": "accuracy lost beyond the random erasures",
}


def judge_claims(paper: Paper, figures: Mapping[str, Figure], table: pd.DataFrame) -> pd.DataFrame:
    """A row for each claim about a task of the table."""
    rows = [
        _judge(paper, number, figure.analysis, claim, table)
        for number, figure in figures.items()
        for claim in figure.claims
        if (table["task"] == claim.setting).any()
    ]
    return pd.DataFrame(rows, columns=list(CLAIM_COLUMNS))


def select(table: pd.DataFrame, task: str, analysis: str, target: str) -> pd.DataFrame:
    """The rows of the jobs that finished."""
    wanted = table[["task", "analysis", "target"]] == (task, analysis, target)
    return table[wanted.all(axis=1) & table["score"].notna()]


def _judge(
    paper: Paper, number: str, analysis: str, claim: Claim, table: pd.DataFrame
) -> tuple[object, ...]:
    rule, rows = claim.rule, select(table, claim.setting, analysis, claim.target)
    rows = rows[rows["model"].isin(claim.models)]
    by_seed = (
        rows.reindex(columns=["seed", "model", claim.statistic])
        .pivot_table(claim.statistic, "seed", "model")
        .reindex(columns=list(claim.models))
        .astype(float)
    )
    # Models with one seed have the same episodes, so each seed gives one effect.
    effects = [rule.effect(*scores) for scores in by_seed.dropna().to_numpy()]
    effect, low, high, _ = mean_and_interval(effects)
    if reason := _why_untested(claim, by_seed, rows, table):
        outcome = "not tested"
    else:
        is_clear = abs(effect) >= rule.smallest and (low > 0 or high < 0)
        outcome = TOO_CLOSE if not is_clear else "held" if effect > 0 else "did not hold"
        reason = f"it holds if {rule.text}, with {_smallest_text(rule)} to spare"
    published = paper.published.get((claim.setting, analysis, claim.target), {})
    target, metric = claim.target, str(rows["metric"].iloc[0]) if len(rows) else ""
    if claim.statistic != "score":
        published, target = {}, f"{target}, {_STATISTICS[claim.statistic]}"
    return (
        *(number, claim.text, claim.setting, target, " / ".join(claim.models), metric),
        _listed(f"{published[model]:g}" if model in published else "" for model in claim.models),
        _listed(format_score(mean, metric) if pd.notna(mean) else "" for mean in by_seed.mean()),
        " / ".join(map(str, by_seed.count())),
        *(outcome, reason, effect, low, high, rule.smallest),
    )


def _smallest_text(rule: Rule) -> str:
    return f"a factor of {math.exp(rule.smallest):g}" if rule.is_ratio else f"{rule.smallest:g}"


def _why_untested(
    claim: Claim, by_seed: pd.DataFrame, rows: pd.DataFrame, table: pd.DataFrame
) -> str | None:
    if missing := list(by_seed.columns[by_seed.count() == 0]):
        return f"there is no result for {', '.join(missing)} on {claim.setting}"
    if claim.needs_learning and (unlearned := _not_learned(claim, table)):
        return (
            f"the context-free baseline on {claim.setting} is not beaten by {', '.join(unlearned)}"
        )
    if (n_seeds := len(by_seed.dropna())) < FEWEST_SEEDS:
        return f"it needs {FEWEST_SEEDS} seeds of every model, and has {n_seeds}"
    # An error has no ceiling, and `needs_learning` guards its floor.
    return None if claim.rule.is_ratio else _why_no_room(claim, rows)


def _why_no_room(claim: Claim, rows: pd.DataFrame) -> str | None:
    """Whether the score is stuck at a bound, where it could not have shown an effect."""
    room = claim.rule.smallest
    means = rows.groupby("model").mean(numeric_only=True).dropna(axis=1, how="all")

    def highest(columns: str) -> float:
        return float(means.filter(regex=f"^({columns})$").max().max())

    if rows["metric"].iloc[0] == "accuracy_gain":
        floor, ceiling = 0.0, means["reference"].mean() if "reference" in means else 1.0
    else:
        floor, ceiling = highest("constant|context_free"), 1.0
    if (untrained := highest("untrained|step_0")) > ceiling - room:
        return f"an untrained model scores {untrained:.3f}, which is at the ceiling"
    if highest(r"score|no_intervention|step_\d+") < floor + room:
        return f"the score never leaves its floor of {floor:.3f}"
    needs_a_gap = len(means) > 1 and claim.rule.effect(*[ceiling] * len(means)) <= 0
    if needs_a_gap and claim.statistic == "score" and means["score"].min() > ceiling - room:
        return f"every model is at the ceiling of {ceiling:.3f}"
    return None


def _not_learned(claim: Claim, table: pd.DataFrame) -> list[str]:
    """The models that have a seed whose interval, in distribution, is not clear of the baseline."""
    rows = select(table, claim.setting, "evaluate", IN_DISTRIBUTION)
    beats = (rows["high"] < rows["context_free"]).where(
        rows["metric"] == "mse", rows["low"] > rows["context_free"]
    )
    by_model = beats.groupby(rows["model"]).all()
    return [model for model in claim.models if not by_model.get(model, False)]


def _listed(texts: Iterable[str]) -> str:
    listed = list(texts)
    return " / ".join(text or "none" for text in listed) if any(listed) else "none"
