"""From a task's counterfactuals to pairs of activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from factorlens.analysis.activations import Activation, Vectors, collect, hooked, predict, write
from factorlens.analysis.answers import outcome_of
from factorlens.analysis.interchange import Outputs, Pairs, Rows
from factorlens.analysis.splitting import Request
from factorlens.core.protocol import Model
from factorlens.core.site import Site
from factorlens.core.task import Counterfactuals, Task


@dataclass(frozen=True)
class Pairing:
    """One way of drawing counterfactuals for one latent."""

    task: Task
    latent: str
    differ: str
    same_query: bool
    n_context: int
    n_query: int

    def draw(self, request: Request) -> Counterfactuals:
        return self.task.counterfactuals(
            request.n_episodes,
            self.latent,
            differ=self.differ,
            same_query=self.same_query,
            n_context=self.n_context,
            n_query=self.n_query,
            split=request.split,
            seed=request.seed,
        )


def pairs_by_site(
    model: Model, task: Task, drawn: Counterfactuals, sites: Sequence[Site]
) -> dict[Site, Pairs]:
    """Base and source run once, whatever the number of sites and steps."""
    base, source = collect(model, drawn.base, sites), collect(model, drawn.source, sites)
    unchanged = predict(model, task, drawn.base)

    def run(site: Site, vectors: Vectors, rows: Rows) -> Outputs:
        def patch(activation: Activation, hook: object) -> Activation:
            return write(model, site, activation, vectors)

        with hooked(model, [(site.hook, patch)]):
            return model.predict(drawn.base[rows]).cpu().float()

    return {
        site: Pairs(
            base[site],
            source[site],
            run=partial(run, site),
            loss=lambda outputs, rows: task.loss(outputs, drawn.target[rows]),
            outcome=lambda outputs: outcome_of(task, outputs, drawn.target, unchanged),
        )
        for site in sites
    }
