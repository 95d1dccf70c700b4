"""Where does the answer's dependence on a latent flow?"""

import math

from factorlens.analysis.algorithms.variables import check_contexts, seen_by
from factorlens.analysis.alignment.pairs import Pairing
from factorlens.analysis.answers import warn_if_nothing_changes
from factorlens.analysis.interventions.carriers import ENOUGH, Tracer, carriers
from factorlens.analysis.interventions.effect_map import Cell, EffectMap
from factorlens.analysis.passes import borrowed
from factorlens.analysis.plan import Plan
from factorlens.analysis.result import Controls, choose_controls
from factorlens.analysis.scorers import scorer_for
from factorlens.analysis.scoring import measure
from factorlens.analysis.token_groups import TokenGroups, token_name
from factorlens.core.algorithms import Algorithm
from factorlens.core.checks import check_count
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import AnySite, Sites
from factorlens.core.task import Task


@usual_defaults()
def trace(
    model: Model,
    task: Task,
    latent: str,
    *,
    algorithm: Algorithm | str | None = None,
    sites: Sites = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 256,
    metric: str | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> EffectMap:
    """Give each layer and group of tokens its value from the episode with the latent changed.

    The effect is the share of the squared distance to the model's own counterfactual answer that
    this removes. The selected site is the earliest few tokens with an effect of 0.85, or else the
    best group. That may be a site with the finished answer, which `audit` tells apart.

    Args:
        model: The model.
        task: Gives the pairs, by `Task.counterfactuals`.
        latent: What to change, such as `"w"` or `"w[0]"`.
        algorithm: An `Algorithm`, or the name of one of the task's. `latent` then names one of its
            variables.
        sites: Sites or hook names. One with no position stands for every group of its tokens. By
            default, the embedding, the residual stream at every layer and the bottleneck.
        split: The pairs to score on.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: Pairs to score on, less those whose right answers do not differ. Half as many
            choose the site.
        metric: A language model's free answers count whole, unless this is `"first_token"`.
        controls: `False`, or `"null"`, which takes the value from another pair's counterfactual.
        seed: Fixes the pairs.
    """
    task = seen_by(algorithm, task, n_context)
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    check_count("n_context", plan.n_context)
    check_contexts("trace", plan, latent)
    has_null, pairing = bool(choose_controls(controls, ["null"])), Pairing(latent)
    validation, test = pairing.draw(plan.parts().validation), pairing.draw(plan.scoring())
    warn_if_nothing_changes(task, test, latent)
    with borrowed(model, task):
        groups, scorer = TokenGroups(model, plan, sites), scorer_for(model, plan, metric)
        swept = [site for layer in groups.layers for site in layer.sites]
        chosen = choose_traced(Tracer.of(model, scorer, validation, swept, n_episodes), groups)
        tracer = Tracer.of(model, scorer, test, [], n_episodes)
        return trace_map(tracer, groups, plan, latent, chosen, has_null=has_null)


def choose_traced(tracer: Tracer, groups: TokenGroups) -> AnySite:
    if found := next(carriers(tracer, groups), None):
        return found.site
    effects = {s: tracer.effect(s) for layer in groups.layers for s in layer.groups.values()}
    return max(effects, key=lambda site: -math.inf if math.isnan(effects[site]) else effects[site])


def trace_map(
    tracer: Tracer,
    groups: TokenGroups,
    plan: Plan,
    latent: str,
    chosen: AnySite,
    *,
    has_null: bool = True,
) -> EffectMap:
    layers = groups.mapped()
    tracer = tracer.at([chosen, *(site for layer in layers for site in layer.sites)])
    cells: list[Cell] = []
    for layer in layers:
        own = list(layer.groups.items())
        for union in layer.unions().items():
            if not any(tracer.effect(site) >= ENOUGH for _, site in own):
                own.append(union)
        cells += own
    if all(site != chosen for _, site in cells):
        cells.append((token_name(chosen), chosen))
    scored = [
        (cell, measure("error_removed", tracer.outcome(tracer.answers(cell[1])))) for cell in cells
    ]
    controls, contrast = {}, tracer.contrast
    if has_null:
        strangers = tracer.answers_from_strangers(chosen)
        controls["null"] = measure("error_removed", tracer.outcome(strangers))
    return EffectMap._of("trace", contrast, plan, latent, scored, chosen, controls)
