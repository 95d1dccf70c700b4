"""The result of `compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes

from factorlens.analysis.algorithms.judging import LEAST_EXPLAINED, Finding
from factorlens.analysis.engine.result import Result, Row
from factorlens.analysis.engine.saving import Savable
from factorlens.report.plots import plot_distances
from factorlens.report.text import (
    MODEL_ROW,
    format_interval,
    format_score,
    metric_label,
    table_html,
    text_table,
)

_SUMMARY = ("step", "n_context", "nearest", "tied", "is_near", "match", "explained")


@dataclass(frozen=True)
class Entry(Savable):
    """What a comparison knows of a row besides."""

    step: int | None
    settings: Mapping[str, float]


class Comparison(Result):
    """The result of `compare`. Its score is the distance of the nearest candidate.

    The properties are for `n_context` and the last snapshot. `to_summary` has the others.

    Attributes:
        left_out: Usual candidates that could not be computed, each with the reason.
    """

    left_out: Mapping[str, str]
    _entries: tuple[Entry, ...]
    _findings: tuple[Finding, ...]

    @property
    def nearest(self) -> str:
        """The least far candidate, even if it is far or tied. `match` minds both."""
        return self._finding.nearest

    @property
    def tied(self) -> tuple[str, ...]:
        """The candidates that cannot be told apart from the nearest."""
        return self._finding.tied

    @property
    def explained(self) -> float:
        """The share of the variation in the model's answers that the nearest accounts for."""
        return self._finding.explained

    @property
    def is_near(self) -> bool:
        """Whether that share is surely 0.7 or more, and no context-free answer is nearer."""
        return self._finding.is_near

    @property
    def match(self) -> str | None:
        """The nearest candidate if it is near and tied with none, and otherwise `None`."""
        return self._finding.match

    @property
    def distances(self) -> dict[str, float]:
        """Each candidate's distance, from the least."""
        return {str(row.label): row.score for row, _ in self._shown if row.control == MODEL_ROW}

    @property
    def settings(self) -> dict[str, dict[str, float]]:
        """Each candidate's settings, as they were tuned."""
        return {str(r.label): dict(e.settings) for r, e in self._shown if r.control == MODEL_ROW}

    def to_frame(self) -> pd.DataFrame:
        """A row for each candidate, length and step, with `algorithm`, `step` and `settings`."""
        table = super().to_frame()
        return table.assign(
            algorithm=table["label"],
            step=pd.array([each.step for each in self._entries], dtype="Int64"),
            settings=pd.Series([dict(each.settings) for each in self._entries]),
        )

    def to_summary(self) -> pd.DataFrame:
        """The finding at each step and context length."""
        records = [[getattr(each, name) for name in _SUMMARY] for each in self._findings]
        return pd.DataFrame(records, columns=_SUMMARY).astype({"step": "Int64"})

    def plot(self, ax: Axes | None = None) -> Axes:
        """The distances over the snapshots if there are some, and otherwise by context length."""
        table = self.to_frame()
        if table["step"].nunique() > 1:
            return plot_distances(table[table["n_context"] == self._finding.n_context], "step", ax)
        return plot_distances(table, "n_context", ax)

    @property
    def _finding(self) -> Finding:
        length = self._selected[MODEL_ROW].n_context
        return [each for each in self._findings if each.n_context == length][-1]

    @property
    def _shown(self) -> list[tuple[Row, Entry]]:
        place = (self._finding.step, self._finding.n_context)
        pairs = zip(self._rows, self._entries, strict=True)
        own = [(row, entry) for row, entry in pairs if (entry.step, row.n_context) == place]
        return sorted(own, key=lambda pair: (pair[0].control != MODEL_ROW, pair[0].score))

    def _headline(self) -> str:
        found = self._finding
        step = "" if found.step is None else f" at step {found.step}"
        opening = f"compare{step}, on {self.split} data with {found.n_context} examples:"
        omitted = [f"The {name} is left out: {why}." for name, why in self.left_out.items()]
        return "\n".join([f"{opening} {_of_nearness(found)}", *self._of_ties(), *omitted])

    def _of_ties(self) -> list[str]:
        found, sentences = self._finding, []
        if not found.is_near:
            return []
        if found.coinciding:
            names = _listed(found.coinciding)
            sentences.append(f"It cannot be told apart from {names}: their answers coincide here.")
        if others := [name for name in found.tied if name not in found.coinciding]:
            sentences.append(f"It cannot be told apart from {_listed(others)} on these episodes.")
        lengths = [
            str(each.n_context)
            for each in self._findings
            if found.tied and (each.step, each.match) == (found.step, found.nearest)
        ]
        if lengths:
            sentences.append(f"It is the only match at context length {_listed(lengths)}.")
        return sentences

    def _readable(self) -> pd.DataFrame:
        columns = ["", metric_label(self.metric), "95% interval", "Settings"]
        lines = [
            (
                row.label or f"({row.control.replace('_', ' ')})",
                format_score(row.score, self.metric),
                format_interval(row.low, row.high, self.metric),
                ", ".join(f"{name}={value:.3g}" for name, value in entry.settings.items()),
            )
            for row, entry in self._shown
        ]
        table = pd.DataFrame(lines, columns=columns)
        return table if table["Settings"].any() else table.drop(columns="Settings")

    def __repr__(self) -> str:
        lines = text_table(self._readable()).splitlines()
        return "\n".join([self._headline(), *map(str.rstrip, lines)])

    def _repr_html_(self) -> str:
        return table_html(self._headline(), self._readable())


def _of_nearness(found: Finding) -> str:
    if pd.isna(found.explained):
        return "no candidate is near, because the model always gives the same answer."
    amount = f"{found.explained:.1%}" if found.explained > 0 else "none"
    share = f"accounts for {amount} of the variation in the model's answers"
    if found.is_near:
        return f"the nearest is {found.nearest!r}, which {share}."
    if found.explained_low >= LEAST_EXPLAINED:
        return "no candidate is as near as an answer that ignores the context."
    doubt = "surely " if found.explained_high >= LEAST_EXPLAINED else ""
    return f"no candidate is {doubt}near. The least far, {found.nearest!r}, {share}."


def _listed(names: Sequence[str]) -> str:
    shown = [name if name.isdecimal() else repr(name) for name in names]
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} or {shown[-1]}"
