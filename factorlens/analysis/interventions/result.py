"""The result of an intervention that is judged by the model's answers."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
from matplotlib.axes import Axes

from factorlens.analysis.fitted import BySite, find_site, pack_all, unpack_all
from factorlens.analysis.interventions.edits import Ablation, Edit, TaskVector
from factorlens.analysis.interventions.leace import Erasure
from factorlens.analysis.interventions.value_setting import Steering
from factorlens.analysis.judge import Judge
from factorlens.analysis.passes import Hook, borrowed, together
from factorlens.analysis.plan import Plan
from factorlens.analysis.rerunning.changes import Name
from factorlens.analysis.result import Result, Row
from factorlens.analysis.scoring import (
    Metric,
    Outcome,
    is_better_low,
)
from factorlens.core import storage
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import (
    AnySite,
    Site,
    members,
)
from factorlens.report.plots import fits_on_map, plot_ablation_map, plot_bars
from factorlens.report.text import (
    MODEL_ROW,
    literal,
    metric_label,
    readable_table,
    table_html,
    text_table,
)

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
            return together([edit.hook(model, to) for edit in edits], model)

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


@dataclass(frozen=True)
class SiteSweep:
    """One judge picks the site on validation data, and another scores every site on test data.

    Attributes:
        worst: Pick the site that does most harm.
    """

    judge: Judge
    chooser: Judge
    worst: bool = False

    @classmethod
    def of(
        cls,
        model: Model,
        plan: Plan,
        metric: Metric | None,
        select_by: Metric | None,
        *,
        worst: bool = False,
    ) -> Self:
        judge = Judge.of(model, plan, metric)
        return cls(judge, judge.for_choosing(model, plan, select_by), worst)

    def choose(
        self, sites: Sequence[Name], on_validation: Callable[[Judge], Mapping[Any, Outcome]]
    ) -> tuple[Name, dict[Name, float]]:
        """With each site's validation score."""
        if len(sites) == 1:  # there is nothing to choose, and a pass may be expensive
            return sites[0], {}
        outcomes = on_validation(self.chooser)
        scores = {site: self.chooser.score(outcomes[site]) for site in sites}
        sign = -1 if is_better_low(self.chooser.metric) != self.worst else 1
        merits = sign * pd.Series(list(scores.values()), dtype="float64")
        return sites[int(merits.fillna(float("inf" if self.worst else "-inf")).argmax())], scores

    def rows(
        self,
        outcomes: Mapping[Any, Outcome],
        site: AnySite,
        validation: Mapping[AnySite, float],
        controls: Sequence[str],
    ) -> list[Row]:
        """From outcomes by site and by control."""
        estimate, labels = self.judge.estimate, self.judge.labels
        return [
            Row(
                MODEL_ROW,
                *estimate(own),
                site=at,
                validation=validation.get(at),
                selected=at == site,
            )
            for at, own in outcomes.items()
            if not isinstance(at, str)
        ] + [
            Row(name, *estimate(outcomes[name]), site=site, label=labels.get(name))
            for name in dict.fromkeys([*controls, "no_intervention"])
            if name in outcomes
        ]
