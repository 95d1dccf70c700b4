"""Results as text: names of rows and metrics, tables, and self-contained, escaped HTML pages."""

import base64
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from factorlens.core.storage import write_file

MODEL_ROW = "model"
"""The `control` of a row that is no control."""

SCORE_NAMES = {
    "in_weights": "In-weights score",
    "in_context": "In-context component score",
    "icl": "In-context learning score",
}

_AT_MOST_ONE = {
    "r2": "R²",
    "accuracy": "Accuracy",
    "candidate_accuracy": "Accuracy among the candidates",
    "first_token": "Accuracy of the first token",
    "among_labels": "Accuracy among the labels",
    "iia": "IIA",
    "adjusted_iia": "Adjusted IIA",
    "error_removed": "Share of error removed",
    "kl_removed": "Share of KL removed",
    "effect": "effect",
    "accuracy_gain": "Accuracy gained from the context",
    "variance_share": "Share of variance",
    "response_share": "Share of the response",
}
_METRICS = _AT_MOST_ONE | {
    "mse": "MSE",
    "mae": "MAE",
    "squared_distance": "Squared distance",
    "log_prob": "Log probability",
    "cross_entropy": "Cross-entropy",
    "kl": "KL",
    "kl_drop": "KL removed by the context",
    "mse_drop": "MSE removed by the context",
}


def metric_label(metric: str) -> str:
    return _METRICS.get(metric, metric)


def row_label(row: "pd.Series[Any]") -> str:
    if row["control"] != MODEL_ROW or pd.isna(row["site"]):
        return str(row["label"] if pd.notna(row["label"]) else row["control"]).replace("_", " ")
    return str(row["site"]) + ("" if pd.isna(row["rank"]) else f", rank {row['rank']}")


def format_score(score: float | None, metric: str) -> str:
    """Three decimals for scores that end at 1, and three digits for errors of any size."""
    if score is None or pd.isna(score):
        return "undefined"
    return f"{score:z.3f}" if metric in _AT_MOST_ONE or abs(score) >= 1 else f"{score:z#.3g}"


def format_interval(low: float, high: float, metric: str) -> str:
    return f"{format_score(low, metric)} to {format_score(high, metric)}"


def literal(text: str) -> str:
    """Matplotlib would typeset whatever stands between dollar signs."""
    return text.replace("$", r"\$")


_RAW_METRICS = {
    "adjusted_iia": "iia",
    "error_removed": "mse",
    "accuracy_gain": "accuracy",
    "mse_drop": "mse",
    "kl_removed": "kl",
    "kl_drop": "kl",
}


def readable_table(table: pd.DataFrame) -> pd.DataFrame:
    """The swept sites and the controls of one result, formatted."""
    is_site = (table["control"] == MODEL_ROW) & table["validation"].notna()
    table = table[table["selected"] | is_site]
    is_marked = table["selected"] & is_site[table.index] & (is_site.sum() > 1)
    rows = zip(table.iterrows(), is_marked, strict=True)
    ends = zip(table["low"], table["high"], strict=True)
    metric = table["metric"].iloc[0]
    columns = {
        "": [row_label(row) + (" (selected)" if marked else "") for (_, row), marked in rows],
        metric_label(metric): [format_score(score, metric) for score in table["score"]],
        "95% interval": [format_interval(low, high, metric) for low, high in ends],
    }
    if unadjusted := _RAW_METRICS.get(metric):
        raw_scores = [format_score(raw, unadjusted) for raw in table["raw"]]
        columns[f"Raw {metric_label(unadjusted)}"] = raw_scores
    return pd.DataFrame(columns)


def text_table(table: pd.DataFrame) -> str:
    """Names flush left, and the other columns flush right."""
    lines = [list(map(str, table.columns)), *table.astype(str).to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
        for first, *others in lines
    )


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["picture"] = lambda panel: base64.b64encode(panel_png(panel)).decode()


@dataclass(frozen=True)
class Panel:
    """A plot, with its numbers underneath if there is a table."""

    title: str
    draw: Callable[[Axes], object]
    table: pd.DataFrame | None = None
    height: float = 3.6


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    panels: Sequence[Panel] = ()
    table: pd.DataFrame | None = None
    entries: Sequence[tuple[str, str]] = ()  # names with their texts, before the table


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta name="generator" content="factorlens">' in file.read(1024)


def write_report(path: Path, title: str, sections: Sequence[Section], footer: str) -> None:
    page = _TEMPLATES.get_template("report.html")
    write_file(path, page.render(title=title, sections=sections, footer=footer).encode())


def table_html(caption: str, table: pd.DataFrame) -> str:
    return _TEMPLATES.get_template("table.html").render(caption=caption, table=table)


class ShownAsTable(ABC):
    """It prints as a headline over a table, in a console and in a notebook."""

    @abstractmethod
    def _headline(self) -> str: ...

    @abstractmethod
    def _readable(self) -> pd.DataFrame: ...

    def __repr__(self) -> str:
        return f"{self._headline()}\n{text_table(self._readable())}"

    def _repr_html_(self) -> str:
        return table_html(self._headline(), self._readable())


def panel_png(panel: Panel, *, titled: bool = False) -> bytes:
    figure = Figure(figsize=(5.6, panel.height), layout="constrained")
    if titled:
        figure.suptitle(literal(panel.title))
    panel.draw(figure.subplots())
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=160, metadata={"Software": None})
    return png.getvalue()
