"""What every analysis returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
from matplotlib.axes import Axes

from factorlens.analysis.scoring import Metric, is_better_low
from factorlens.core import storage
from factorlens.core.checks import check_name, listed
from factorlens.core.site import (
    AnySite,
    site_from_json,
)
from factorlens.report.plots import plot_bars
from factorlens.report.text import (
    MODEL_ROW,
    format_score,
    metric_label,
    readable_table,
    table_html,
    text_table,
)

Controls = bool | str | Iterable[str]

_COLUMN_TYPES = {
    "analysis": "string",
    "target": "string",
    "split": "string",
    "metric": "string",
    "control": "string",
    "label": "string",
    "site": "string",
    "hook": "string",
    "layer": "Int64",
    "rank": "Int64",
    "n_context": "Int64",
    "score": "float64",
    "low": "float64",
    "high": "float64",
    "validation": "float64",
    "raw": "float64",
    "effect": "float64",
    "effect_low": "float64",
    "effect_high": "float64",
    "selected": "bool",
}


@dataclass(frozen=True)
class Row:
    """One measurement. `docs/analyses.md` describes the fields, as columns of `to_frame`."""

    control: str
    score: float
    low: float
    high: float
    site: AnySite | None = None
    rank: int | None = None
    n_context: int | None = None
    validation: float | None = None
    raw: float | None = None
    effect: float | None = None
    effect_low: float | None = None
    effect_high: float | None = None
    label: str | None = None
    selected: bool = True


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """A score with its interval and controls.

    Attributes:
        analysis: The function that it is from, such as `"probe"`.
        target: What was predicted, decoded or swapped.
        split: The data that the scores are on.
        metric: The name of what the scores measure.
        origin: The `"Versions"`, `"Device"`, `"Dtype"` and `"Seed"` that made it, as texts. Release
            0.1.0 recorded none.
    """

    analysis: str
    target: str
    split: str
    metric: str
    origin: Mapping[str, str]
    _rows: tuple[Row, ...]

    @property
    def score(self) -> float:
        """The score at the selected site, on data that had no part in fitting or selecting."""
        return self._selected[MODEL_ROW].score

    @property
    def interval(self) -> tuple[float, float]:
        """The score's 95% bootstrap interval. It covers the sampling of test data, not of seeds."""
        return self._selected[MODEL_ROW].low, self._selected[MODEL_ROW].high

    @property
    def site(self) -> AnySite | None:
        """The site that did best on validation data."""
        return self._selected[MODEL_ROW].site

    @property
    def controls(self) -> dict[str, float]:
        """Each control's score, in the same metric."""
        return {name: row.score for name, row in self._selected.items() if name != MODEL_ROW}

    @property
    def _selected(self) -> dict[str, Row]:
        return {row.control: row for row in self._rows if row.selected}

    def to_frame(self) -> pd.DataFrame:
        """A row for every site and control, with the same columns in every analysis."""
        shared = {name: getattr(self, name) for name in ("analysis", "target", "split", "metric")}
        records = [
            {
                **shared,
                **vars(row),
                "site": row.site and str(row.site),
                "hook": row.site and row.site.hook,
                "layer": row.site and row.site.layer,
            }
            for row in self._rows
        ]
        return pd.DataFrame(records, columns=list(_COLUMN_TYPES)).astype(_COLUMN_TYPES)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Every site's score, and the controls."""
        return plot_bars(self.to_frame(), ax)

    def save(self, path: storage.PathLike, *, overwrite: bool = False) -> None:
        """Write a folder that `fl.load` opens."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            raise ValueError(
                f"{path} names a page, and only an audit is saved as one. Give a folder's name, "
                "or use .plot() or .to_frame().to_html()."
            )
        storage.save(path, "result", *self._to_saved(), overwrite=overwrite)

    def _to_saved(self) -> tuple[dict[str, Any], storage.Tensors]:
        extra, tensors = self._pack()
        record = {
            "class": type(self).__name__,
            "fields": {n: getattr(self, n) for n in ("analysis", "target", "split", "metric")},
            "origin": dict(self.origin),
            "rows": [asdict(row) for row in self._rows],
            **extra,
        }
        return record, tensors

    @classmethod
    def _restore(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> Self:
        rows = (Row(**{**row, "site": site_from_json(row["site"])}) for row in record["rows"])
        fields = {**record["fields"], "origin": record.get("origin", {})}
        return cls(**fields, _rows=tuple(rows), **cls._unpack(record, tensors))

    def _pack(self) -> tuple[dict[str, Any], storage.Tensors]:
        """A subclass's own fields, as JSON and tensors."""
        return {}, {}

    @classmethod
    def _unpack(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> dict[str, Any]:
        return {}

    def _headline(self) -> str:
        low, high = (format_score(end, self.metric) for end in self.interval)
        return (
            f"{self.analysis} of {self.target}: {metric_label(self.metric)} "
            f"{format_score(self.score, self.metric)} [{low}, {high}] on {self.split} data"
            + (f", with answers {self.origin['Answers']}" if "Answers" in self.origin else "")
            + ("" if self.site is None else f", at {self.site}")
        )

    def __repr__(self) -> str:
        return f"{self._headline()}\n{text_table(readable_table(self.to_frame()))}"

    def _repr_html_(self) -> str:
        return table_html(self._headline(), readable_table(self.to_frame()))


def choose_controls(controls: Controls, offered: Sequence[str]) -> list[str]:
    if isinstance(controls, bool):
        return list(offered) if controls else []
    if not isinstance(controls, Iterable):
        raise TypeError(f"controls must be True, False or some of {offered}, got {controls!r}.")
    wanted = [controls] if isinstance(controls, str) else listed("controls", controls)
    for name in wanted:
        check_name("control", name, offered)
    return [name for name in offered if name in wanted]


def best_index(rows: Sequence[Row], select_by: Metric | None = None) -> int:
    """The row with the best validation score; among equals, the first."""
    scores = pd.Series([row.validation for row in rows], dtype="float64")
    scores = -scores if select_by is not None and is_better_low(select_by) else scores
    return int(scores.fillna(float("-inf")).argmax())


def mark_selected(rows: Sequence[Row], selected: int) -> list[Row]:
    return [replace(row, selected=index == selected) for index, row in enumerate(rows)]
