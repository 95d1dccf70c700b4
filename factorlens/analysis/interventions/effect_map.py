"""The result of `trace` and `write`: an effect for each layer and group of tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pandas as pd
from matplotlib.axes import Axes

from factorlens.analysis.origin import origin_of
from factorlens.analysis.plan import Plan
from factorlens.analysis.rerunning.contrast import Contrast
from factorlens.analysis.result import Result, Row
from factorlens.analysis.scoring import Estimate
from factorlens.core.site import AnySite, members
from factorlens.report.plots import plot_site_map
from factorlens.report.text import MODEL_ROW, format_score, table_html, text_table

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


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EffectMap(Result):
    """The result of `trace` or `write`. Its scores are effects: 0 is none, and 1 the whole."""

    @property
    def effect(self) -> float:
        """The score, under the name that it has in `das`."""
        return self.score

    def to_map(self) -> pd.DataFrame:
        """The effects, with a row for each layer and a column for each group of tokens."""
        rows: dict[str, dict[str, float]] = {}
        for row in self._rows:
            if row.control == MODEL_ROW:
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

    @classmethod
    def _of(
        cls,
        analysis: str,
        contrast: Contrast,
        plan: Plan,
        latent: str,
        cells: Sequence[tuple[Cell, Estimate]],
        chosen: AnySite,
        controls: Mapping[str, Estimate],
    ) -> Self:
        rows = [
            Row(MODEL_ROW, *found, site=site, label=name, selected=site == chosen)
            for (name, site), found in cells
        ]
        rows = [replace(r, effect=r.score, effect_low=r.low, effect_high=r.high) for r in rows]
        rows += [Row(name, *found, site=chosen) for name, found in controls.items()]
        return cls(
            analysis=analysis,
            target=latent,
            split=plan.split,
            metric="effect",
            origin=origin_of(contrast.model, plan.seed) | contrast.scorer.origin,
            _rows=tuple(replace(row, n_context=plan.n_context) for row in rows),
        )

    def _readable(self) -> pd.DataFrame:
        shown = self.to_map().map(lambda each: "" if pd.isna(each) else f"{each:z.2f}")
        return shown.reset_index(names="")

    def _headline(self) -> str:
        controls = (
            f"; {name.replace('_', ' ')} {format_score(score, self.metric)}"
            for name, score in self.controls.items()
        )
        return super()._headline() + "".join(controls)

    def __repr__(self) -> str:
        return f"{self._headline()}\n{text_table(self._readable())}"

    def _repr_html_(self) -> str:
        return table_html(self._headline(), self._readable())


def _layer_name(row: Row) -> str:
    assert row.site is not None
    return " + ".join(dict.fromkeys(str(replace(s, position=None)) for s in members(row.site)))
