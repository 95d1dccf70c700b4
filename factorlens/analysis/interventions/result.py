"""The result of an intervention that is judged by the model's answers."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from factorlens.analysis.fitted import BySite, find_site, pack_all, unpack_all
from factorlens.analysis.interventions.edits import Ablation, Edit, TaskVector
from factorlens.analysis.interventions.leace import Erasure
from factorlens.analysis.interventions.steering import Steering
from factorlens.analysis.passes import Hook, borrowed, together
from factorlens.analysis.result import Result, Row, mark_selected
from factorlens.analysis.scoring import Metric, Outcome, choose_metric, measure, point_score
from factorlens.core import storage
from factorlens.core.defaults import usual_defaults
from factorlens.core.protocol import Model
from factorlens.core.site import (
    AnySite,
    Site,
    members,
)
from factorlens.core.variables import Categorical
from factorlens.report.html import table_html
from factorlens.report.labels import MODEL_ROW, literal, metric_label
from factorlens.report.maps import fits_on_map, plot_ablation_map
from factorlens.report.plots import plot_bars
from factorlens.report.tables import readable_table, text_table

_MOST_SITES_SHOWN = 8
_LABEL_WIDTH = 44
_EDITS: dict[str, type[Edit]] = {
    kind.__name__: kind for kind in (TaskVector, Ablation, Steering, Erasure)
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class InterventionResult(Result):
    """The result of `patch` or `steer`. `.score` is the model's, under the intervention."""

    _edits: tuple[Edit, ...]

    @usual_defaults()
    def hook(
        self,
        model: Model,
        to: Any = None,
        *,
        site: AnySite | str | None = None,
        allow_other_model: bool = False,
    ) -> Hook:
        """The intervention as a TransformerLens hook, `(name, function)`.

        Args:
            model: The model that it is for.
            to: For a task vector, the episodes to average it over, which share their latents.
                They run once, now. For steering, another value than the one that was scored.
            site: Any swept site. By default the selected one.
            allow_other_model: Accept other weights than those that it was fitted on.
        """
        chosen = self.site if site is None else site
        assert chosen is not None
        swept = [row.site for row in self._rows if row.control == MODEL_ROW and row.site]
        edits = [BySite(self._edits)[each] for each in members(find_site(chosen, swept))]
        with borrowed(model):
            edits[0]._site_in(model, allow_other_model)
            return together([edit.hook(model, to) for edit in edits])

    def plot(self, ax: Axes | None = None) -> Axes:
        """Every site's score and the controls, or for ablations a map of layer against head."""
        swept = [row.site for row in self._rows if row.control == MODEL_ROW]
        heads = [site.head if isinstance(site, Site) else None for site in swept]
        if isinstance(self._edits[0], Ablation) and fits_on_map(self.to_frame(), heads):
            return plot_ablation_map(self.to_frame(), heads, ax)
        ax = plot_bars(self.to_frame(), ax)
        what = textwrap.fill(f"{self.analysis} of {self.target}", _LABEL_WIDTH)
        ax.set_xlabel(literal(f"{metric_label(self.metric)} of the answers\n{what}"))
        return ax

    def _shown(self) -> pd.DataFrame:
        table = self.to_frame()
        return readable_table(leading(table) if isinstance(self._edits[0], Ablation) else table)

    def _headline(self) -> str:
        n_sites = sum(row.control == MODEL_ROW for row in self._rows)
        many = isinstance(self._edits[0], Ablation) and n_sites > 1
        note = f", the most harmful of {n_sites} on validation data" if many else ""
        return super()._headline() + note

    def __repr__(self) -> str:
        return f"{self._headline()}\n{text_table(self._shown())}"

    def _repr_html_(self) -> str:
        return table_html(self._headline(), self._shown())

    def _pack(self) -> tuple[dict[str, Any], storage.Tensors]:
        return pack_all(self._edits)

    @classmethod
    def _unpack(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> dict[str, Any]:
        return {"_edits": unpack_all(_EDITS[record["fitted"][0]["edit"]], record, tensors)}


def leading(table: pd.DataFrame) -> pd.DataFrame:
    """The selected site, the runners-up and the controls, because a map has too many to print."""
    sites = table[table["control"] == MODEL_ROW]
    distance = (sites["validation"] - sites["validation"][sites["selected"]].iloc[0]).abs()
    nearest = distance.sort_values(kind="stable").index[:_MOST_SITES_SHOWN]
    return pd.concat([sites.loc[nearest], table.drop(sites.index)])


def sweep_sites(
    sites: Sequence[AnySite],
    on_validation: Callable[[AnySite], Outcome],
    on_test: Callable[[AnySite], Outcome],
    metric: Metric,
    *,
    worst: bool = False,
) -> tuple[list[Row], AnySite]:
    """A row for each site, and the one with the best or the worst answers on validation data."""
    rows, merits = [], []
    for site in sites:
        test = on_test(site)
        rows.append(Row(MODEL_ROW, *measure(metric, test), site=site))
        if len(sites) == 1:  # there is nothing to choose, and a pass may be expensive
            return rows, site
        score = point_score(str(choose_metric("evaluate", test.variable)), on_validation(site))
        rows[-1] = replace(rows[-1], validation=score)
        merits.append(score if isinstance(test.variable, Categorical) != worst else -score)
    best = int(pd.Series(merits).fillna(float("inf" if worst else "-inf")).argmax())
    return mark_selected(rows, best), sites[best]


def control_rows(
    outcomes: Mapping[str, Outcome | None], metric: Metric, site: AnySite
) -> list[Row]:
    return [
        Row(name, *measure(metric, outcome), site=site)
        for name, outcome in outcomes.items()
        if outcome is not None
    ]
