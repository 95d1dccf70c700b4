"""From a task's counterfactuals to pairs of activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.alignment.search import Outputs, Pairs, Rows
from factorlens.analysis.plan import Plan
from factorlens.analysis.rerunning.contrast import Contrast
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import (
    AnySite,
)
from factorlens.core.task.base import Counterfactuals, Task
from factorlens.core.transfer import sent
from factorlens.core.variables import Categorical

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


def pairs_by_site(
    model: Model, task: Task, drawn: Counterfactuals, sites: Sequence[AnySite], fit_to: str = "task"
) -> dict[AnySite, Pairs]:
    contrast = Contrast(model, task, drawn, sites)
    return {site: pairs_at(contrast, site, fit_to) for site in sites}


def pairs_at(contrast: Contrast, site: AnySite, fit_to: str = "task") -> Pairs:
    task, target = contrast.task, contrast.drawn.target

    def loss(outputs: Outputs, rows: Rows) -> Float[Tensor, ""]:
        device = outputs.device
        episodes = target[rows]._map(lambda v: sent(v, device) if isinstance(v, Tensor) else v)
        if fit_to == "model":
            return _divergence(task, outputs, sent(contrast.wanted()[rows], device), episodes)
        return task.loss(outputs, episodes)

    source = contrast.source(site)  # first, so that the base's shortcut sees what memory is left
    return Pairs(
        contrast.base.vectors(site),
        source,
        run=partial(contrast.base.patched, site),
        loss=loss,
        outcome=contrast.outcome,
        counterfactual=contrast.wanted,
        device=contrast.model.device,
    )


def _divergence(
    task: Task, outputs: Outputs, wanted: Outputs, episodes: Episodes
) -> Float[Tensor, ""]:
    y = task.y
    if not isinstance(y, Categorical):
        errors = (y.to_standard(outputs) - y.to_standard(wanted)).square()
        if (scored := task.scored_outputs(episodes)) is None:
            return errors.mean()
        scored = scored[:, episodes.n_context :]  # as an index, it would make the host wait
        return errors.where(scored, 0).sum() / scored.sum()
    # A class that the model rules out altogether must not give infinity less infinity.
    got, want = (y.unflatten(each).log_softmax(-1).clamp(min=-1e4) for each in (outputs, wanted))
    return (want.exp() * (want - got)).sum(-1).mean()
