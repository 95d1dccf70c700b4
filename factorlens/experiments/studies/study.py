"""What a paper's study is made of, and whether our scores bear its claims out."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from factorlens.experiments.sweep import mean_and_interval
from factorlens.report.text import format_score

Options = Mapping[str, Any]

IN_DISTRIBUTION = "validation"
"""Fresh episodes of the training distribution, in every task. No study selects anything on it."""
OTHER_QUERIES = "das_other_queries"
"""DAS whose source has other queries than its base, so that a swap cannot carry the answer."""
FEWEST_SEEDS = 3
PAPERS_ADAM = {"lr": 1e-4, "batch_size": 128, "schedule": "constant", "warmup_steps": 0}
PAPERS_ADAM |= {"optimizer": "adamw", "betas": (0.9, 0.999), "weight_decay": 0, "clip_norm": None}

_CLAIM_COLUMNS = (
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


@dataclass(frozen=True)
class Setting:
    """One task as a preset trains and measures it.

    Attributes:
        task: Its registered name.
        by_model: Changes for single models, to `model_options` or `training`.
        analyses: Options for each analysis, by its name, with any changes to the task under
            `task_options`.
        snapshots: How many to keep after the first, evenly spaced, for scores over time.
        on_request: Whether it runs only if the user names it.
        data_digest: Of the user's own copy of the data, if there is one.
    """

    task: str
    task_options: Options
    model_options: Options
    training: Options
    by_model: Mapping[str, Options] = field(default_factory=dict)
    analyses: Mapping[str, Options] = field(default_factory=dict)
    snapshots: int = 0
    on_request: bool = False
    data_digest: str | None = None


class Variant(NamedTuple):
    """A model. `task_options` gives its changes to the task, for a run of so many steps."""

    kind: str
    options: Options
    task_options: Callable[[int], Options] | None = None
    trained: bool = True


class Lineup(NamedTuple):
    """Some models on one setting. A target is a split, a latent or a score, by the analysis."""

    setting: str
    models: Sequence[str]
    targets: Sequence[str]


class Rule(NamedTuple):
    """When a claim holds.

    Attributes:
        text: In words.
        effect: How far the models' scores, in the claim's order, lie on the claim's side of the
            line that the words draw. On the other side it is negative.
        smallest: The smallest effect of interest, in either direction.
        is_ratio: Whether both are the logarithms of ratios, and not differences of scores.
    """

    text: str
    effect: Callable[..., float]
    smallest: float
    is_ratio: bool = False


class Claim(NamedTuple):
    """One of a paper's statements.

    Attributes:
        statistic: The table's column that the rule is about.
        needs_learning: Whether it goes untested unless its models beat the context-free baseline.
    """

    text: str
    setting: str
    target: str
    models: Sequence[str]
    rule: Rule
    statistic: str
    needs_learning: bool


@dataclass(frozen=True)
class Figure:
    """With `along`, it has curves: over each `"step"`, `"layer"` or number of `"examples"`."""

    title: str
    analysis: str
    text: str
    along: str | None = None
    comparisons: list[Lineup] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)

    def compare(
        self, settings: Iterable[str], models: Sequence[str], targets: Sequence[str]
    ) -> None:
        self.comparisons.extend(Lineup(setting, models, targets) for setting in settings)

    def claim(
        self,
        text: str,
        rule: Rule,
        models: Sequence[str],
        settings: Iterable[str],
        targets: Sequence[str],
        statistic: str = "score",
        needs_learning: bool = True,
    ) -> None:
        for setting, target in product(settings, targets):
            self.claims.append(
                Claim(text, setting, target, models, rule, statistic, needs_learning)
            )


class Paper(NamedTuple):
    """A paper's experiments, or some of them.

    Attributes:
        caveat: How our models differ from the published ones.
        presets: The settings by name, for each preset.
        published: Each model's published score, by setting, analysis and target.
    """

    title: str
    caveat: str
    variants: Mapping[str, Variant]
    presets: Mapping[str, Mapping[str, Setting]]
    figures: Mapping[str, Figure]
    published: Mapping[tuple[str, str, str], Mapping[str, float]]


def judge_claims(paper: Paper, table: pd.DataFrame) -> pd.DataFrame:
    """A row for each claim about a task of the table."""
    rows = [
        _judge(paper, number, figure.analysis, claim, table)
        for number, figure in paper.figures.items()
        for claim in figure.claims
        if (table["task"] == claim.setting).any()
    ]
    return pd.DataFrame(rows, columns=list(_CLAIM_COLUMNS))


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
        outcome = "too close to call" if not is_clear else "held" if effect > 0 else "did not hold"
        spare = (
            f"a factor of {math.exp(rule.smallest):g}" if rule.is_ratio else f"{rule.smallest:g}"
        )
        reason = f"it holds if {rule.text}, with {spare} to spare"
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


def _why_untested(
    claim: Claim, by_seed: pd.DataFrame, rows: pd.DataFrame, table: pd.DataFrame
) -> str | None:
    if missing := list(by_seed.columns[by_seed.count() == 0]):
        return f"there is no result for {', '.join(missing)} on {claim.setting}"
    # A model has learned if every seed's interval, in distribution, is clear of the baseline.
    own = select(table, claim.setting, "evaluate", IN_DISTRIBUTION)
    is_error, baseline = own["metric"] == "mse", own["context_free"]
    beats = (
        (own["high"] < baseline).where(is_error, own["low"] > baseline).groupby(own["model"]).all()
    )
    unlearned = ", ".join(model for model in claim.models if not beats.get(model, False))
    if claim.needs_learning and unlearned:
        return f"the context-free baseline on {claim.setting} is not beaten by {unlearned}"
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


def _listed(texts: Iterable[str]) -> str:
    listed = list(texts)
    return " / ".join(text or "none" for text in listed) if any(listed) else "none"
