"""From a task's counterfactuals to pairs of activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.alignment.search import Outputs, Pairs, Rows
from factorlens.analysis.answers import outcome_of
from factorlens.analysis.passes import (
    collect,
    predict,
)
from factorlens.analysis.plan import Plan
from factorlens.analysis.reruns import Reruns
from factorlens.core.protocol import Model
from factorlens.core.site import (
    AnySite,
)
from factorlens.core.task import Counterfactuals, Task
from factorlens.core.variables import Categorical, Variable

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
    """Base and source run once, whatever the number of sites and steps."""
    source = collect(model, drawn.source, sites)
    base = Reruns(model, task, drawn.base, sites, read=True)
    counterfactual = cache(partial(predict, model, task, drawn.target))
    if fit_to == "model":
        counterfactual()  # now, because a fit runs with gradients on

    def loss(outputs: Outputs, rows: Rows) -> Float[Tensor, ""]:
        if fit_to == "model":
            return _divergence(task.y, outputs, counterfactual()[rows])
        return task.loss(outputs, drawn.target[rows])

    return {
        site: Pairs(
            base.vectors(site),
            source[site],
            run=partial(base.patched, site),
            loss=loss,
            outcome=lambda outputs: outcome_of(task, outputs, drawn.target, base.unchanged),
            counterfactual=counterfactual,
        )
        for site in sites
    }


def _divergence(y: Variable, outputs: Outputs, wanted: Outputs) -> Float[Tensor, ""]:
    if not isinstance(y, Categorical):
        return (y.to_standard(outputs) - y.to_standard(wanted)).square().mean()
    # A class that the model rules out altogether must not give infinity less infinity.
    got, want = (y.unflatten(each).log_softmax(-1).clamp(min=-1e4) for each in (outputs, wanted))
    return (want.exp() * (want - got)).sum(-1).mean()
