"""Where does the answer's dependence on a latent flow?"""

import math
import warnings

from factorlens.analysis.algorithms.variables import check_contexts, seen_by
from factorlens.analysis.alignment.pairs import Pairing
from factorlens.analysis.answers import warn_if_nothing_changes
from factorlens.analysis.interventions.carriers import ENOUGH, Tracer, carriers
from factorlens.analysis.interventions.effect_map import Cell, EffectMap
from factorlens.analysis.passes import borrowed
from factorlens.analysis.plan import Plan
from factorlens.analysis.result import Controls, choose_controls
from factorlens.analysis.scoring import measure
from factorlens.analysis.token_groups import TokenGroups, token_name
from factorlens.core.algorithms.algorithm import Algorithm
from factorlens.core.checks import check_count
from factorlens.core.defaults import usual_defaults
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite, Sites
from factorlens.core.task.base import Task
from factorlens.report.labels import MODEL_ROW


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
        groups = TokenGroups(model, plan, sites)
        swept = [site for layer in groups.layers for site in layer.sites]
        chosen = choose_traced(Tracer.of(model, task, validation, swept, n_episodes), groups)
        tracer = Tracer.of(model, task, test, [], n_episodes)
        result = trace_map(tracer, groups, plan, latent, chosen, has_null=has_null)
    _warn_of_missed_tokens(result, groups)
    return result


def _warn_of_missed_tokens(result: EffectMap, groups: TokenGroups) -> None:
    """Patching every token at the embedding is the counterfactual itself, with an effect of 1."""
    if groups.has_fixed_layout or groups.embedding not in groups.mapped():
        return
    rows = [row for row in result._rows if row.control == MODEL_ROW]
    best = max(row.score for row in rows if row.site and groups.is_embedding(row.site))
    if best < ENOUGH:
        warnings.warn(
            f"All the swept tokens together have an effect of only {best:z.2f} at the embedding, "
            "so others carry part of the change, and the examples' effects are too low. In prompts "
            "of unequal length only the last token of each input and answer can be patched. For a "
            "whole map, keep the pairs whose answers are one token.",
            stacklevel=4,
        )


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
        strangers = contrast.base.with_vectors(chosen, contrast.target(chosen).roll(1, 0))
        controls["null"] = measure("error_removed", tracer.outcome(strangers))
    return EffectMap._of("trace", contrast.model, plan, latent, scored, chosen, controls)
