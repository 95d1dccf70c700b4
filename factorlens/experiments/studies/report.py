"""A study's figures and page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from factorlens.core.storage import write_file
from factorlens.experiments.studies.measuring import ON_FIXED, RANDOM_ERASURES
from factorlens.experiments.studies.study import (
    IN_DISTRIBUTION,
    OTHER_QUERIES,
    Figure,
    Paper,
    select,
)
from factorlens.experiments.sweep import mean_and_interval
from factorlens.report.plots import plot_comparison, plot_lines
from factorlens.report.text import (
    SCORE_NAMES,
    Panel,
    Section,
    format_interval,
    format_score,
    picture,
    write_report,
)

_TARGETS = {IN_DISTRIBUTION: "in distribution", "ood": "out of distribution"}
_SHARED_BASELINES = ("reference", "context_free", "bayes")
_OWN_CONTROLS = ("untrained", "null", "ceiling", "isolation")
_CURVE_CONTROLS = {"reference": "Bayes", "bayes": "Bayes", "raw_input": "raw input"}
_SAME_BASELINE = 0.02  # about the error of sampling episodes
_AXES = {"step": "Step", "layer": "Layer", "examples": "Examples seen"}
_SCORES = {**SCORE_NAMES, ON_FIXED: "In-context learning score on D_fix", "accuracy": "Accuracy"}
_SCORES["erased"] = "Accuracy with the factors erased"


def write_study(
    folder: Path,
    paper: Paper,
    table: pd.DataFrame,
    claims: pd.DataFrame,
    settings: pd.DataFrame,
    footer: str,
) -> None:
    counts = claims["outcome"].value_counts()
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    opening = f"Of {len(claims)} claims, {tally}. " if len(claims) else ""
    sections = [Section("Summary", opening + paper.caveat)]
    failed = table[table["error"].notna()]
    if len(failed):
        text = "These have no result. Run the same command again to retry them."
        errors = failed[["task", "model", "seed", "error"]].drop_duplicates()
        sections.append(Section("Failed jobs", text, table=errors))
    for number, figure in paper.figures.items():
        panels = []
        for setting, models, targets in figure.comparisons:
            for target in targets:
                rows = select(table, setting, figure.analysis, target)
                if present := [model for model in models if (rows["model"] == model).any()]:
                    rows = rows.dropna(axis=1, how="all")
                    found = {model: rows[rows["model"] == model] for model in present}
                    panels.append(panel := _panel(paper, figure, found, setting, target))
                    file = folder / "figures" / f"{number}-{setting}-{target}.png"
                    write_file(file, picture(panel, titled=True))
        own_claims = claims[claims["figure"] == number]
        reasons = own_claims.drop_duplicates(["claim", "reason"])
        rules = "".join(f" {row.claim}: {row.reason}." for row in reasons.itertuples())
        if len(own_claims) or panels:
            title = f"Figure {number}: {figure.title}" if number[0].isdigit() else figure.title
            shown = _readable_claims(own_claims)
            sections.append(Section(title, figure.text + rules, panels, shown))
    text = "Options that are not listed have their defaults."
    sections.append(Section("Settings", text, table=settings))
    write_report(folder / "report.html", paper.title, sections, footer)


def _readable_claims(claims: pd.DataFrame) -> pd.DataFrame:
    table = claims[["claim", "outcome", "models", "published", "ours", "seeds"]]
    table = table.rename(columns=str.capitalize)
    table.insert(1, "On", claims["task"] + ", " + claims["target"])
    ends = zip(claims["effect_low"], claims["effect_high"], strict=True)
    effects = ["" if pd.isna(low) else f"{low:.3f} to {high:.3f}" for low, high in ends]
    return table.assign(**{"Effect, 95% over seeds": effects})


def _panel(
    paper: Paper, figure: Figure, by_model: Mapping[str, pd.DataFrame], setting: str, target: str
) -> Panel:
    analysis, rows = figure.analysis, pd.concat(by_model.values())
    metric = rows["metric"].iloc[0]
    if figure.along:
        return _curves_panel(by_model, figure.along, setting, target, metric)
    scores = {model: each["score"].tolist() for model, each in by_model.items()}
    marks = {"published": paper.published.get((setting, analysis, target), {})}
    for control in rows.filter(_OWN_CONTROLS):
        marks[str(control)] = {model: each[control].mean() for model, each in by_model.items()}
    is_das = analysis in ("das", OTHER_QUERIES)  # whose context-free score depends on the model
    lines = {str(name): rows[name].mean() for name in rows.filter(_SHARED_BASELINES) if not is_das}
    layers = [name for name in rows.columns if name.startswith("layer_")]
    columns = [*rows.filter([*_SHARED_BASELINES, *_OWN_CONTROLS, "effect"]), *layers]
    return Panel(
        f"{setting}, {_TARGETS.get(target, target)}",
        lambda ax: plot_comparison(scores, metric, lines=lines, marks=marks, ax=ax),
        _numbers(by_model, metric, list(map(str, columns))),
    )


def _curves_panel(
    by_model: Mapping[str, pd.DataFrame], along: str, setting: str, target: str, metric: str
) -> Panel:
    def curves(rows: pd.DataFrame, prefix: str) -> list["pd.Series[float]"]:
        points = rows.filter(regex=rf"^{prefix}_\d+$").dropna(axis=1, how="all").astype(float)
        points = points.rename(columns=lambda name: int(name.rpartition("_")[2])).sort_index(axis=1)
        return [points.iloc[row] for row in range(len(points))]

    everything = pd.concat(by_model.values())
    lines = {model: curves(rows, along) for model, rows in by_model.items()}
    guides = {
        name.replace("_", " "): pd.concat(found, axis=1).mean(axis=1)
        for name in ("Bayes", "formula", *RANDOM_ERASURES)
        if len((found := curves(everything, f"{name}_{along}"))[0])
    }
    controls = list(map(str, everything.filter(list(_CURVE_CONTROLS))))
    extent = next(iter(lines.values()))[0].index
    for control in controls if along != "examples" else ():
        guides |= {k: pd.Series(v, extent) for k, v in _baselines(by_model, control).items()}
    switches = {m: r["switch"].mean() for m, r in by_model.items() if "switch" in r}
    events = {m: step for m, step in switches.items() if pd.notna(step) and along == "step"}
    name = _SCORES.get(target, target)
    return Panel(
        f"{setting}: {name}",
        lambda ax: plot_lines(lines, _AXES[along], name, guides=guides, events=events, ax=ax),
        _numbers(by_model, metric, controls),
    )


def _baselines(by_model: Mapping[str, pd.DataFrame], control: str) -> dict[str, float]:
    """A model that sees other items has another baseline, which a mean over all would blur."""
    name = _CURVE_CONTROLS[control]
    levels = pd.Series({model: rows[control].mean() for model, rows in by_model.items()}).dropna()
    if levels.empty:
        return {}
    is_shared = (levels - levels.iloc[0]).abs() < _SAME_BASELINE
    own = {f"{name} of {model}": level for model, level in levels[~is_shared].items()}
    return {name: levels[is_shared].mean(), **own}


def _numbers(
    by_model: Mapping[str, pd.DataFrame], metric: str, others: Sequence[str]
) -> pd.DataFrame:
    records = []
    for model, rows in by_model.items():
        mean, low, high, n_seeds = mean_and_interval(rows["score"])
        record = {"": model, "mean": format_score(mean, metric), "seeds": n_seeds}
        record["95% over seeds"] = format_interval(low, high, metric) if n_seeds > 1 else ""
        if "mechanism" in rows:
            record["mechanism"] = ", ".join(rows["mechanism"])
        for name in others:
            value = rows[name].mean()
            record[name.replace("_", " ")] = "" if pd.isna(value) else format_score(value, metric)
        records.append(record)
    return pd.DataFrame(records)
