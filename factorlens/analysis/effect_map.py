"""The result of `trace` and `write`: an effect for each layer and group of tokens."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import pandas as pd
from matplotlib.axes import Axes

from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.engine.result import Result, Row
from factorlens.core.site import AnySite, members
from factorlens.report.plots import plot_site_map
from factorlens.report.text import MODEL_ROW, format_score

Cell = tuple[str, AnySite]
"""A group's name, and its site in one layer."""

_NO_EFFECT = 0.1
_GROUP_ORDER = (
    "x",
    "y",
    "examples",
    *(f"token {place} of each" for place in range(1, 5)),
    "last example",
    "no role",
    "query",
    "readout",
)


class EffectMap(Result):
    """The result of `trace` or `write`. Its scores are effects: 0 is none, and 1 the whole."""

    @property
    def effect(self) -> float:
        """The score, under the name that it has in `das`."""
        return self.score

    def to_map(self) -> pd.DataFrame:
        """The effects, with a row for each layer and a column for each group of tokens."""
        rows: dict[str, dict[str, float]] = {}
        for row in self._swept:
            rows.setdefault(_layer_name(row), {})[str(row.label)] = row.score
        table = pd.DataFrame(list(rows.values()), index=list(rows))
        known = [name for name in _GROUP_ORDER if name in table]
        return table[known + [name for name in table if name not in known]]

    def plot(self, ax: Axes | None = None) -> Axes:
        """The map, with a frame around the selected site unless it has no effect."""
        chosen = self._selected[MODEL_ROW]
        title = f"{self.analysis.capitalize()} of {self.target}: effect"
        marked = (_layer_name(chosen), str(chosen.label)) if chosen.score > _NO_EFFECT else None
        return plot_site_map(self.to_map(), title, ax, columns="Tokens", marked=marked)

    def _readable(self) -> pd.DataFrame:
        shown = self.to_map().map(lambda each: "" if pd.isna(each) else f"{each:z.2f}")
        return shown.reset_index(names="")

    def _headline(self) -> str:
        controls = (
            f"; {name.replace('_', ' ')} {format_score(score, self.metric)}"
            for name, score in self.controls.items()
        )
        return super()._headline() + "".join(controls)


def effect_rows(
    cells: Iterable[tuple[Cell, Estimate]], chosen: AnySite, controls: Mapping[str, Estimate]
) -> list[Row]:
    rows = [
        Row(MODEL_ROW, *found, site=site, label=name, selected=site == chosen).with_effect(found)
        for (name, site), found in cells
    ]
    return rows + [Row(name, *found, site=chosen) for name, found in controls.items()]


def _layer_name(row: Row) -> str:
    assert row.site is not None
    return " + ".join(dict.fromkeys(str(replace(s, position=None)) for s in members(row.site)))
