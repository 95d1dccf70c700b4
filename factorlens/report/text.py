"""Results as text: names of rows and metrics, tables, self-contained HTML pages, and files."""

import base64
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.axes import Axes

from factorlens.core import __version__
from factorlens.core.episode_plot import PlotFigure
from factorlens.core.storage import PathLike, write_file

MODEL_ROW = "model"
"""The `control` of a row that is no control."""

FILE_TYPES = (".pdf", ".png", ".tex", ".csv", ".html", ".htm", ".svg", ".eps", ".jpg", ".jpeg")
"""None is a folder's name. The last four are refused."""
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
    "induction": "Induction score",
    "previous_token": "Previous-token score",
    "finding": "Finding, where 1 is yes",
}
_ERRORS = {
    "mse": "MSE",
    "mae": "MAE",
    "squared_distance": "Squared distance",
    "cross_entropy": "Cross-entropy",
    "kl": "KL",
}
_METRICS = {
    **_AT_MOST_ONE,
    **_ERRORS,
    "log_prob": "Log probability",
    "kl_drop": "KL removed by the context",
    "mse_drop": "MSE removed by the context",
}


def metric_label(metric: str) -> str:
    return _METRICS.get(metric, metric)


def ends_at_one(metric: str) -> bool:
    return metric in _AT_MOST_ONE


def better_sign(metric: str) -> int:
    """1 if more is better, -1 if less is, and 0 for a metric that is not ours."""
    return -1 if metric in _ERRORS else int(metric in _METRICS)


def row_label(row: "pd.Series[Any]") -> str:
    if row["control"] != MODEL_ROW or pd.isna(row["site"]):
        return str(row["label"] if pd.notna(row["label"]) else row["control"].replace("_", " "))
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
        "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip()
        for first, *others in lines
    )


_SIGNS = {"\\": "backslash", "^": "asciicircum", "~": "asciitilde", "<": "less", ">": "greater"}
_LATEX = {sign: rf"\text{name}{{}}" for sign, name in (_SIGNS | {"|": "bar"}).items()}
_LATEX |= {sign: "\\" + sign for sign in "&%$#_{}"}


def latex_row(cells: Iterable[str]) -> str:
    row = " & ".join(" ".join(cell.split()).translate(str.maketrans(_LATEX)) for cell in cells)
    row = re.sub(r"(?<![^ \[])-(?=\d)", "$-$", row)
    # Two hyphens would become a dash, and a first [ or * an argument of the row above.
    return re.sub(r"(?<=-)(?=-)|^(?=[\[*])", "{}", row) + r" \\"


def csv_bytes(table: pd.DataFrame) -> bytes:
    """A spreadsheet would run a text that starts like a formula, so that gets an apostrophe."""
    rows = [tuple(table.columns), *table.itertuples(index=False)]
    inert = [[_FORMULA.sub("'", c) if isinstance(c, str) else c for c in row] for row in rows]
    return pd.DataFrame(inert).to_csv(index=False, header=False, lineterminator="\r\n").encode()


_FORMULA = re.compile(r"^(?=\s*[-=+@])")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["picture"] = lambda panel: base64.b64encode(picture(panel)).decode()


@dataclass(frozen=True)
class Panel:
    """A plot, with its numbers underneath if there is a table."""

    title: str
    draw: Callable[[Axes], object]
    table: pd.DataFrame | None = None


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


def write_report(
    path: PathLike, title: str, sections: Sequence[Section], footer: str, *, overwrite: bool = True
) -> None:
    page = _TEMPLATES.get_template("report.html")
    _write(path, page.render(title=title, sections=sections, footer=footer).encode(), overwrite)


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

    def _sections(self) -> list[Section]:
        panels = [Panel("", self.plot)] if hasattr(self, "plot") else []
        return [Section("", self._headline(), panels, self._readable())]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a plot (`.pdf`, `.png`), a table (`.csv`, a sweep's `.tex`) or a page (`.html`)."""
        export(self, path, overwrite)


def picture(panel: Panel, kind: str = "png", *, width: float = 5.6, titled: bool = False) -> bytes:
    """The same plot gives the same bytes, so the file holds no date."""
    figure, file = PlotFigure(figsize=(width, 3.6), layout="constrained"), io.BytesIO()
    figure.takes_height = True
    if titled:
        figure.suptitle(literal(panel.title))
    panel.draw(figure.subplots())
    changing = "Software" if kind == "png" else "CreationDate"
    figure.savefig(file, format=kind, dpi=160, metadata={changing: None})
    return file.getvalue()


def export(result: Any, path: PathLike, overwrite: bool) -> None:
    """Write the kind of file that the path's ending names."""
    match Path(path).suffix.lower()[1:]:
        case "html" | "htm":
            save_report([result], path, overwrite=overwrite)
        case "pdf" | "png" as kind if hasattr(result, "plot"):
            _write(path, picture(Panel("", result.plot), kind, width=6.4), overwrite)
        case "tex" if hasattr(result, "to_latex"):
            _write(path, result.to_latex().encode(), overwrite)
        case "csv" if hasattr(result, "to_frame") or hasattr(result, "table"):
            table = result.to_frame() if hasattr(result, "to_frame") else result.table
            _write(path, csv_bytes(table), overwrite)
        case _:
            raise ValueError(
                f"A {type(result).__name__} cannot be saved as {path}. What has .plot() goes to "
                ".pdf or .png, a table to .csv, .to_latex() to .tex, and any result to .html. "
                "For other pictures, use .plot().figure.savefig."
            )


def save_report(
    results: Iterable[Any], path: PathLike, *, title: str = "Results", overwrite: bool = False
) -> None:
    """Put a list of results, audits, sweeps and runs, or a dict of them by heading, on one page.

    The page needs no other file. It replaces a file with other contents only with `overwrite`.
    """
    if not isinstance(results, Iterable) or Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError("save_report takes a list of results, and a name that ends in .html.")
    if not isinstance(results, Mapping):
        results = {f"{n}. {type(each).__name__}": each for n, each in enumerate(results, 1)}
    sections = []
    for name, result in results.items():
        if not hasattr(result, "_sections"):
            raise TypeError(f"A report shows results, but {name!r} is a {type(result).__name__}.")
        for each in result._sections():
            sections.append(replace(each, title=f"{name}: {each.title}" if each.title else name))
    footer = f"factorlens {__version__}. One model's intervals cover its episodes, and not seeds."
    write_report(path, title, sections, footer, overwrite=overwrite)


def _write(path: PathLike, data: bytes, overwrite: bool) -> None:
    file = Path(path).expanduser()
    if file.exists() and not overwrite and not (file.is_file() and file.read_bytes() == data):
        raise FileExistsError(f"{file} holds something else. Rename it, or pass overwrite=True.")
    write_file(file, data)
