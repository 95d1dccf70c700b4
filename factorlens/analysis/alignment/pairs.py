"""From a task's counterfactuals to pairs of activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.alignment.search import Outputs, Pairs, Rows
from factorlens.analysis.plan import Plan
from factorlens.analysis.rerunning.contrast import Contrast
from factorlens.analysis.scorers import FIRST_TOKEN, FirstTokens, Scorer, WholeAnswers, scorer_for
from factorlens.analysis.scoring import Metric, choose_metric
from factorlens.core.episodes import sent
from factorlens.core.protocol import Model
from factorlens.core.site import (
    AnySite,
)
from factorlens.core.task import Counterfactuals

FIT_TARGETS = ("task", "model")


@dataclass(frozen=True)
class Pairing:
    """One way of drawing counterfactuals for one latent."""

    latent: str
    differ: str = "one"
    same_query: bool = False
    n_query: int = 1

    def draw(self, plan: Plan) -> Counterfactuals:
        return plan.task.counterfactuals(
            plan.n_episodes,
            self.latent,
            differ=self.differ,
            same_query=self.same_query,
            n_context=plan.n_context,
            n_query=self.n_query,
            split=plan.split,
            seed=plan.seed,
        )


def scorer_and_metric(
    model: Model, plan: Plan, metric: Metric | None, select_by: Metric | None = None
) -> tuple[Scorer, Metric]:
    """From the options of `das`."""
    choose_metric("das", plan.task.y, select_by)
    if metric == FIRST_TOKEN:
        return scorer_for(model, plan, FIRST_TOKEN), choose_metric("das", plan.task.y)
    scorer = scorer_for(model, plan)
    if isinstance(scorer, WholeAnswers) and callable(metric):
        scorer = FirstTokens(plan.task)
    elif isinstance(scorer, WholeAnswers) and callable(select_by):
        raise ValueError(
            "A function gets only the predictions of the answers' first tokens, and whole answers "
            "are being scored. Give select_by a metric's name, or pass metric='first_token'."
        )
    return scorer, choose_metric("das", plan.task.y, metric)


def pairs_by_site(
    model: Model, scorer: Scorer, drawn: Counterfactuals, sites: Sequence[AnySite]
) -> dict[AnySite, Pairs]:
    contrast = Contrast(model, scorer, drawn, sites)
    return {site: pairs_at(contrast, site) for site in sites}


def pairs_at(contrast: Contrast, site: AnySite, fit_to: str = "task") -> Pairs:
    scorer, target = contrast.scorer, contrast.drawn.target

    def loss(outputs: Outputs, rows: Rows) -> Float[Tensor, ""]:
        device = outputs.device
        episodes = target[rows]._map(lambda v: sent(v, device) if isinstance(v, Tensor) else v)
        if fit_to == "model":
            return scorer.divergence(outputs, sent(contrast.wanted()[rows], device), episodes)
        return scorer.loss(outputs, episodes)

    source = contrast.source(site)  # first, so that the base's shortcut sees what memory is left
    return Pairs(
        contrast.base.vectors(site),
        source,
        run=partial(contrast.base.patched, site, settle=False),
        run_to_score=partial(contrast.base.patched, site),
        loss=loss,
        outcome=contrast.outcome,
        counterfactual=contrast.wanted,
        device=contrast.model.device,
        resumed=contrast.model if contrast.base.resumes_from(site) else None,
    )
