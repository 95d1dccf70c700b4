"""Trying every site: choose on validation data, score on test data, and add the controls."""

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
from jaxtyping import Int
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.analysis.engine.edits import Edits
from factorlens.analysis.engine.hooks import Hook, borrowed
from factorlens.analysis.engine.metrics import Metric, MetricOption, Outcome
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.result import BySite, Controls, Result, Row, check_weights
from factorlens.analysis.engine.runner import Name, users_hook
from factorlens.analysis.engine.scorers import ContextFree, answer_scorer
from factorlens.core.checks import check_name, listed
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import AnySite
from factorlens.report.text import MODEL_ROW, literal, metric_label

_LABEL_WIDTH = 44


class Trial(NamedTuple):
    """One draw of episodes, with what is to be done to them at each site.

    Attributes:
        base: What the model runs on, or `None` for the target's queries alone.
        target: What has the right answers.
        groups: If some episodes share their luck, a number for each group of those.
    """

    base: Episodes | None
    target: Episodes
    edits: Mapping[AnySite, Edits]
    groups: Int[Tensor, " batch"] | None = None

    @classmethod
    def answering(cls, edits: Mapping[AnySite, Edits], plan: Plan) -> "Trial":
        """In which the model is to go on giving its episodes' own answers."""
        return cls(episodes := plan.answered(), episodes, edits)


Control = Callable[[Trial, AnySite], Edits | Outcome | None]
"""From the test episodes and the chosen site: other edits to score there, or an outcome."""


class Scan:
    """Judges edits by the model's answers. The model must be borrowed.

    `metric` and `select_by` are those of `evaluate`. With `worst`, it picks what does most harm.
    """

    def __init__(
        self,
        model: Model,
        plan: Plan,
        metric: MetricOption | None = None,
        select_by: MetricOption | None = None,
        *,
        worst: bool = False,
    ) -> None:
        self.model, self.plan, self._worst = model, plan, worst
        self.scorer = self._chooser = answer_scorer(model, plan, metric)
        # Free answers go by the reported metric, if it has a name.
        if select_by is not None or not self.scorer.is_text or callable(metric):
            self._chooser = answer_scorer(model, plan, select_by)

    def choose(
        self, base: Episodes | None, target: Episodes, edits: Mapping[Name, Edits]
    ) -> tuple[Name, dict[Name, float]]:
        """On validation episodes: the winner, and every candidate's score."""
        metric = self._chooser.metric
        outcomes = self._chooser.under(self.model, base, edits, target)
        scores = {name: metric.score(each) for name, each in outcomes.items()}
        return list(scores)[best_index(scores.values(), metric, worst=self._worst)], scores

    def run(
        self,
        analysis: str,
        target: str,
        sites: Sequence[AnySite],
        trial_on: Callable[[Plan], Trial],
        controls: Mapping[str, Control],
        chosen: tuple[AnySite, Mapping[AnySite, float]] | None = None,
    ) -> Result:
        """`trial_on` is given the validation plan and then the test plan.

        `chosen` is what `choose` gave, if the caller had more to choose than the site.
        """
        _, validation, test = self.plan.parts()
        if chosen is None:  # with one site there is nothing to choose, and a pass may be expensive
            chosen = self.choose(*trial_on(validation)[:3]) if len(sites) > 1 else (sites[0], {})
        (site, scores), trial = chosen, trial_on(test)
        found = {name: control(trial, site) for name, control in controls.items()}
        found["no_intervention"] = ()
        edits: dict[Any, Edits] = {n: e for n, e in found.items() if isinstance(e, Sequence)}
        outcomes = self.scorer.under(self.model, trial.base, {**trial.edits, **edits}, trial.target)
        outcomes |= {name: each for name, each in found.items() if isinstance(each, Outcome)}

        def row(control: str, key: Any, **more: Any) -> Row:
            outcome, groups = outcomes[key], trial.groups
            if groups is not None and groups.max() <= outcome.groups.max():  # the coarser of two
                outcome = replace(outcome, groups=groups)
            return Row(control, *self.scorer.metric.estimate(outcome), **more)

        swept = [
            row(MODEL_ROW, at, site=at, rank=rank_of(trial.edits[at]), validation=scores.get(at))
            for at in sites
        ]
        others = [row(n, n, label=self.scorer.label(n)) for n in found if n in outcomes]
        rows = selected_rows(swept, sites.index(site), others)
        name = self.scorer.metric.name
        return Result._of(analysis, target, name, self.model, self.plan, rows, self.scorer)

    def ceiling(self, trial: Trial, site: AnySite) -> Outcome:
        """The control with a true context."""
        return self.scorer.unchanged(self.model, trial.target)

    def context_free(self, trial: Trial, site: AnySite) -> Outcome | None:
        """The control that ignores the context."""
        return self.scorer.context_free(self.model, trial.target, ContextFree(self.plan))


def choose_controls(controls: Controls, offered: Iterable[str]) -> list[str]:
    names = list(offered)
    if isinstance(controls, bool):
        return names if controls else []
    if not isinstance(controls, Iterable):
        raise TypeError(f"controls must be True, False or some of {names}, got {controls!r}.")
    wanted = [controls] if isinstance(controls, str) else listed("controls", controls)
    for name in wanted:
        check_name("control", name, names)
    return [name for name in names if name in wanted]


def chosen_of(offered: Mapping[str, Control], controls: Controls) -> dict[str, Control]:
    return {name: offered[name] for name in choose_controls(controls, offered)}


def best_index(
    scores: Iterable[float | None], metric: Metric | None = None, *, worst: bool = False
) -> int:
    """Among equals, the first. A score that is undefined counts as the worst."""
    merits = pd.Series(list(scores), dtype="float64")
    merits = (-merits if metric and metric.is_better_low else merits).fillna(-math.inf)
    return int(merits.argmin() if worst else merits.argmax())


def selected_rows(swept: Sequence[Row], chosen: int, controls: Iterable[Row]) -> list[Row]:
    """With the chosen row marked, and the controls at its site and rank."""
    rows = [replace(row, selected=index == chosen) for index, row in enumerate(swept)]
    return rows + [replace(r, site=swept[chosen].site, rank=swept[chosen].rank) for r in controls]


def rank_of(edits: Edits) -> int | None:
    ranks = [each.rank for each in edits if each.rank is not None]
    return sum(ranks) if ranks else None


class InterventionResult(Result):
    """The result of `patch` or `steer`. `.score` is the model's, under the intervention."""

    _edits: Mapping[AnySite, Edits]
    _fingerprint: str | None

    @usual_defaults()
    def hook(
        self,
        model: Model,
        to: Any = None,
        *,
        site: AnySite | str | None = None,
        allow_other_model: bool = False,
        base: Episodes | None = None,
    ) -> Hook:
        """The intervention as a TransformerLens hook, `(name, function)`.

        Args:
            model: The model that it is for.
            to: For a task vector, the episodes to average it over, which share their latents.
                They run once, now. For steering, another value than the one that was scored.
            site: Any swept site. By default the selected one.
            allow_other_model: Accept other weights than those that it was fitted on.
            base: The episodes that the hook is for, if it steers a subspace of several hook points.
        """
        chosen = BySite((each, each) for each in self._edits)[site or self.site or ""]
        with borrowed(model):
            check_weights("intervention", model, None if allow_other_model else self._fingerprint)
            return users_hook(model, self._edits_at(model, chosen, to), base)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Every site's score and the controls, or for ablations a map of layer against head."""
        ax = super().plot(ax)
        what = textwrap.fill(f"{self.analysis} of {self.target}", _LABEL_WIDTH)
        ax.set_xlabel(literal(f"{metric_label(self.metric)} of the answers\n{what}"))
        return ax

    def _edits_at(self, model: Model, site: AnySite, to: Any) -> Edits:
        if to is not None:
            raise TypeError("Only task vectors and steering take `to`. Call hook(model).")
        return self._edits[site]
