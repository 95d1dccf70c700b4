"""Whether a study's scores bear a paper's claims out."""

from collections.abc import Iterable, Mapping
from itertools import product

import pandas as pd

from factorlens.experiments.study import IN_DISTRIBUTION, Claim, Figure, Paper
from factorlens.report.labels import format_score

TOO_CLOSE = "too close to call"
"""The outcome depends on where in the seeds' intervals the scores lie."""

CLAIM_COLUMNS = (
    *("figure", "claim", "task", "target", "models", "metric"),
    *("published", "ours", "seeds", "outcome", "reason"),
)

_ESTIMATE = ("score", "low", "high")
_STATISTICS = {
    "change": "change over training",
    "mean": "mean over training",
    "accuracy": "accuracy with the context",
    "trend": "last layer less first",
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
    rows = select(table, claim.setting, analysis, claim.target)
    if claim.statistic != "score":
        own = [claim.statistic, f"{claim.statistic}_low", f"{claim.statistic}_high"]
        rows = rows.assign(**dict(zip(_ESTIMATE, map(rows.get, own), strict=True)))
    scores = rows.astype({"score": float}).groupby("model")["score"]
    means, seeds = (each.reindex(list(claim.models)) for each in (scores.mean(), scores.count()))
    metric = str(rows["metric"].iloc[0]) if len(rows) else ""
    if missing := list(means.index[means.isna()]):
        outcome, reason = (
            "not tested",
            f"there is no result for {', '.join(missing)} on {claim.setting}",
        )
    elif claim.needs_learning and (unlearned := _not_learned(claim, table)):
        outcome = "not tested"
        reason = (
            f"the context-free baseline on {claim.setting} is not beaten by {', '.join(unlearned)}"
        )
    elif claim.rule.rise and (start := _start(rows, claim)) > 1 - claim.rule.rise:
        outcome, reason = "not tested", f"the score starts at {start:.3f}, with no room to rise"
    else:
        ends = rows.groupby("model").agg({"low": "min", "high": "max"}).loc[list(claim.models)]
        found = {claim.rule.holds(*scores) for scores in (means, *product(*ends.to_numpy()))}
        outcome = TOO_CLOSE if len(found) > 1 else "held" if found.pop() else "did not hold"
        reason = f"it holds if {claim.rule.text}"
    published = paper.published.get((claim.setting, analysis, claim.target), {})
    target = claim.target
    if claim.statistic != "score":
        published, target = {}, f"{target}, {_STATISTICS[claim.statistic]}"
    return (
        *(number, claim.text, claim.setting, target, " / ".join(claim.models), metric),
        _listed(f"{published[model]:g}" if model in published else "" for model in claim.models),
        _listed(format_score(mean, metric) if pd.notna(mean) else "" for mean in means),
        " / ".join(str(count) for count in seeds.fillna(0).astype(int)),
        outcome,
        reason,
    )


def _start(rows: pd.DataFrame, claim: Claim) -> float:
    return float(rows["step_0"][rows["model"].isin(claim.models)].mean())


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
