"""Making the model answer as if a latent had a chosen value."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from factorlens.analysis.alignment.subspace import Subspace
from factorlens.analysis.answers import Answers, ContextFree, outcome_of
from factorlens.analysis.interventions.given_latents import (
    Redirection,
    check_has_g,
    draw_latents,
    redirect,
)
from factorlens.analysis.interventions.leace import Code, Projection, fit_leace
from factorlens.analysis.interventions.result import InterventionResult, control_rows, sweep_sites
from factorlens.analysis.interventions.steering import (
    Steering,
    check_seen,
    checked_values,
    encode_values,
)
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import (
    Hook,
    Vectors,
    as_sites,
    borrowed,
    collect,
    placed,
    predict,
    together,
)
from factorlens.analysis.plan import Plan
from factorlens.analysis.reruns import Reruns
from factorlens.analysis.result import Controls, choose_controls
from factorlens.analysis.scoring import Metric, Outcome, choose_metric, metric_name
from factorlens.core.defaults import usual_defaults
from factorlens.core.latents import Latents, Part, parts_to_swap
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator
from factorlens.core.site import (
    AnySite,
    Joint,
    Sites,
    members,
    plain_sites,
)
from factorlens.core.task import Task, check_task
from factorlens.core.variables import Variable, variable_to_json

_CONTROLS = ("ceiling", "null", "random_subspace", "context_free")
_MOST_VALUES_NAMED = 6


@usual_defaults()
def steer(
    model: Model,
    task: Task,
    latent: str,
    value: Any,
    *,
    sites: Sites = None,
    subspace: Subspace | None = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 2048,
    metric: Metric | None = None,
    controls: Controls = True,
    seed: int = 0,
    allow_other_model: bool = False,
) -> InterventionResult:
    """Set a latent to one value in the activations, and score the answers against g at that value.

    The activation's part in a subspace is replaced with its mean at the value: a class mean, or
    for a continuous latent a linear fit. The site is picked on validation data.

    Args:
        model: The model.
        task: The task.
        latent: What to set, such as `"w"` or `"w[0]"`.
        value: A number, list or tensor of the latent's shape. For latents that only swap together,
            a dict with a value for each.
        sites: One site or hook name, or a list to sweep. By default, the residual stream at every
            layer and the bottleneck.
        subspace: A subspace from `das`, which also gives the site. By default, at each site, the
            directions that `erase` would remove.
        split: The episodes to score on.
        n_context: The context length. By default the subspace's, or the middle of the task's range.
        n_episodes: Episodes to fit on; validation and test take half as many each.
        metric: `"mse"` (the default), `"mae"` or `"r2"`; for classes, `"accuracy"` (the default)
            or `"cross_entropy"`; or a function of `(predictions, targets)`. Sites are always
            chosen by the default.
        controls: `False`, or some of `"ceiling"`, `"null"`, `"random_subspace"` and
            `"context_free"`. `"no_intervention"` is always reported.
        seed: Fixes the episodes and the controls.
        allow_other_model: Accept a subspace that was fitted on other weights.
    """
    check_has_g(check_task(task), "Steering")
    parts = parts_to_swap(latent, task.latents, task.swap_together)
    variables = _variables_of(parts, latent)
    values = checked_values(variables, value)
    if subspace is not None:
        if not isinstance(subspace, Subspace):
            raise TypeError(
                f"subspace must be a Subspace, such as das(...).subspace: {subspace!r}."
            )
        if sites is not None:
            raise ValueError("A subspace has its own site. Pass sites= or subspace=, not both.")
        if isinstance(subspace.site, Joint):
            raise ValueError(
                "Steering changes each site of a Joint by itself, and this subspace mixes them. "
                "Pass sites=subspace.site instead."
            )
        n_context = subspace.n_context if n_context is None else n_context
    reported, chosen = (
        choose_metric("evaluate", task.y, metric),
        choose_controls(controls, _CONTROLS),
    )
    plans = Plan.of(task, split, n_context, n_episodes, seed).parts()
    length = plans.test.n_context

    def encode(latents: Latents) -> Float[Tensor, "batch width"]:
        own = [part.select(latents[part.name]) for part in parts]
        return encode_values(variables, own)

    def set_value(latents: Latents) -> Latents:
        changed = {name: each.clone() for name, each in latents.items()}
        for part, own in zip(parts, values, strict=True):
            part.select(changed[part.name]).copy_(own)
        return changed

    @cache
    def draw(plan: Plan) -> Redirection:
        return redirect(plan, set_value)

    fit = plans.fit.sample()
    code, encoded = Code.fit(encode(fit.latents)), encode_values(variables, values)
    check_seen(code, encoded)
    with borrowed(model):
        if subspace is not None:
            sites = subspace._site_in(model, allow_other_model)
        swept, fingerprint = placed(model, as_sites(model, sites), fit[:2]), model.fingerprint()
        plain = plain_sites(swept)
        collected = collect(model, fit, plain)
        edits = {
            site: Steering(
                site=site,
                target=latent,
                n_context=length,
                model_fingerprint=fingerprint,
                tensors={
                    **_fit(collected[site], code, encode(fit.latents), subspace),
                    "value": encoded,
                },
                notes={"variables": {n: variable_to_json(v) for n, v in variables.items()}},
            )
            for site in plain
        }
        del collected

        def at(site: AnySite, hook_of: Callable[[Steering], Hook]) -> Hook:
            return together([hook_of(edits[each]) for each in members(site)])

        reruns = cache(lambda plan: Reruns(model, task, draw(plan).base, swept))

        def steered(plan: Plan, site: AnySite) -> Outcome:
            answers = reruns(plan).under(site, lambda _: at(site, lambda edit: edit.hook(model)))
            return outcome_of(task, answers, draw(plan).target)

        on_validation, on_test = (partial(steered, plan) for plan in plans[1:])
        rows, site = sweep_sites(swept, on_validation, on_test, reported)
        base, target = reruns(plans.test), draw(plans.test).target

        def control(name: str) -> Answers:
            if name == "null":
                others = encode(draw_latents(plans.test, name))
                return base.under(site, lambda n: at(site, lambda e: e.towards(model, others[n])))
            if name == "random_subspace":
                generator = seeded_generator(seed, name)
                turned = at(site, lambda edit: edit.turned_at_random(generator).hook(model))
                return base.under(site, lambda _: turned)
            if name == "context_free":
                return ContextFree(task, length, seed)(target)
            return predict(model, task, target) if name == "ceiling" else base.unchanged

        outcomes = {n: outcome_of(task, control(n), target) for n in (*chosen, "no_intervention")}
    ranks = {s: sum(len(edits[each].tensors["writer"]) for each in members(s)) for s in swept}
    return InterventionResult(
        analysis="steer",
        target=", ".join(map(_describe, variables, values)),
        split=split,
        metric=metric_name(reported),
        origin=origin_of(model, seed),
        _rows=tuple(
            replace(row, n_context=length, rank=ranks[row.site or site])
            for row in rows + control_rows(outcomes, reported, site)
        ),
        _edits=tuple(edits.values()),
    )


def _fit(
    vectors: Vectors, code: Code, encoded: Float[Tensor, "batch width"], subspace: Subspace | None
) -> dict[str, Tensor]:
    """A site's positions are separate samples, and share one map."""
    features = vectors.flatten(0, 1).double()
    white = code(encoded).repeat_interleave(vectors.shape[1], dim=0)
    slopes = code.to_white @ torch.linalg.lstsq(white, features - features.mean(0)).solution
    if subspace is None:
        projection = fit_leace(vectors.flatten(0, 1), white)
    else:
        subspace._check_width(features)
        projection = Projection.orthogonal(features.mean(0), subspace.basis)
        if subspace.reader is not None:
            projection = projection._replace(reader=subspace.reader.double())
    return {
        **projection._asdict(),
        **{f"code_{name}": each for name, each in code._asdict().items()},
        "slopes": slopes @ projection.reader @ projection.writer,
    }


def _variables_of(parts: Sequence[Part], latent: str) -> dict[str, Variable]:
    variables = {}
    for part in parts:
        if not isinstance(part.variable, Variable):
            raise ValueError(
                f"{part.name!r} is opaque, so it has no values to choose among. Use patch or das, "
                "which take it from another episode."
            )
        variables[latent if part.index else part.name] = part.variable
    return variables


def _describe(name: str, value: Shaped[Tensor, "..."]) -> str:
    if value.numel() > _MOST_VALUES_NAMED:
        return f"{name} = the given value"
    text = ", ".join(f"{each:g}" for each in value.flatten().tolist())
    return f"{name} = [{text}]" if value.ndim else f"{name} = {text}"
