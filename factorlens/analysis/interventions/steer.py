"""Making the model answer as if a latent had a chosen value."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from factorlens.analysis.alignment.subspace import Subspace
from factorlens.analysis.answers import ContextFree
from factorlens.analysis.interventions.given_latents import (
    Redirection,
    check_has_g,
    latents_for,
    redirect,
)
from factorlens.analysis.interventions.leace import Code, Projection, fit_leace
from factorlens.analysis.interventions.result import InterventionResult, SiteSweep
from factorlens.analysis.interventions.value_setting import (
    ClassNames,
    Steering,
    check_seen,
    checked_values,
    encode_values,
)
from factorlens.analysis.judge import Judge
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import (
    Hook,
    Vectors,
    borrowed,
    checked_sites,
    collect,
    mean_vectors,
    placed,
    together,
)
from factorlens.analysis.plan import Plan
from factorlens.analysis.rerunning.changes import Change
from factorlens.analysis.result import Controls, choose_controls
from factorlens.analysis.scoring import Metric, Outcome
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator, usual_defaults
from factorlens.core.site import (
    AnySite,
    Joint,
    Sites,
    members,
    plain_sites,
)
from factorlens.core.task import Task, check_task
from factorlens.core.variables import LatentPart, Latents, Variable, parts_to_swap, variable_to_json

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
    zero_shot: bool = False,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 2048,
    metric: Metric | None = None,
    select_by: Metric | None = None,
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
        value: A number, list or tensor of the latent's shape, or a class's name if the task has
            `class_names`. For latents that only swap together, a dict with a value for each.
        sites: One site or hook name, or a list to sweep. By default, the residual stream at every
            layer and the bottleneck.
        subspace: A subspace from `das`, which also gives the site. By default, at each site, the
            directions that `erase` would remove.
        zero_shot: Steer a query that has no context. What the examples add to the activation on
            average is added too. `n_context=0` means this, with the task's usual length to fit on.
        split: The episodes to score on.
        n_context: The context length. By default the subspace's, or the middle of the task's range.
        n_episodes: Episodes to fit on; validation and test take half as many each.
        metric: As in `evaluate`.
        select_by: The metric by which the site is chosen. A function's higher values are better.
        controls: `False`, or some of `"ceiling"`, `"null"`, `"random_subspace"` and
            `"context_free"`. `"no_intervention"` is always reported.
        seed: Fixes the episodes and the controls.
        allow_other_model: Accept a subspace that was fitted on other weights.
    """
    check_has_g(check_task(task), "Steering")
    parts = parts_to_swap(latent, task.latents, task.swap_together)
    variables = _variables_of(parts, latent)
    names = dict(getattr(task, "class_names", {}))
    values = checked_values(variables, value, names)
    if not isinstance(zero_shot, bool):
        raise TypeError(f"zero_shot must be True or False, got {zero_shot!r}.")
    if n_context == 0:  # with no examples, the activations hold nothing to fit
        zero_shot, n_context = True, None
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
    chosen = choose_controls(controls, _CONTROLS)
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

    def draw(plan: Plan) -> Redirection:
        base, target = redirect(plan, set_value)
        return Redirection(target.without_context() if zero_shot else base, target)

    fit = plans.fit.sample()
    code, encoded = Code.fit(encode(fit.latents)), encode_values(variables, values)
    check_seen(code, encoded)
    with borrowed(model, task):
        sweep = SiteSweep.of(model, plans.test, metric, select_by)
        if subspace is not None:
            sites = subspace._site_in(model, allow_other_model)
        swept, fingerprint = (
            placed(model, checked_sites(model, sites), fit[:2]),
            model.fingerprint(),
        )
        plain = plain_sites(swept)
        bare = mean_vectors(model, fit.without_context(), plain) if zero_shot else {}
        collected = collect(model, fit, plain)
        edits = {
            site: Steering(
                site=site,
                target=latent,
                n_context=length,
                model_fingerprint=fingerprint,
                tensors={
                    **_fit(collected[site], code, encode(fit.latents), subspace, bare.get(site)),
                    "value": encoded,
                },
                notes={
                    "variables": {n: variable_to_json(v) for n, v in variables.items()},
                    "class_names": {n: list(names[n]) for n in variables if n in names},
                },
            )
            for site in plain
        }
        del collected

        def at(site: AnySite, hook_of: Callable[[Steering], Hook]) -> Hook:
            return together([hook_of(edits[each]) for each in members(site)])

        changes: dict[AnySite | str, Change | None] = {
            site: Change.always(site, at(site, lambda edit: edit.hook(model))) for site in swept
        }

        def on_validation(judge: Judge) -> dict[AnySite | str, Outcome]:
            drawn = draw(plans.validation)
            return judge.under(model, drawn.base, changes, drawn.target)

        site, scores = sweep.choose(swept, on_validation)
        if "null" in chosen:
            others = encode(latents_for(plans.test, "null"))
            changes["null"] = Change(
                site, lambda n: at(site, lambda e: e.towards(model, others[n]))
            )
        if "random_subspace" in chosen:
            generator = seeded_generator(seed, "random_subspace")
            turned = at(site, lambda edit: edit.turned_at_random(generator).hook(model))
            changes["random_subspace"] = Change.always(site, turned)
        judge, (base, target) = sweep.judge, draw(plans.test)
        outcomes = judge.under(model, base, {**changes, "no_intervention": None}, target)
        if "ceiling" in chosen:
            outcomes["ceiling"] = judge.unchanged(model, target)
        if "context_free" in chosen:
            baseline = ContextFree(task, length, seed)
            outcomes["context_free"] = judge.context_free(model, target, baseline)
    ranks = {s: sum(len(edits[each].tensors["writer"]) for each in members(s)) for s in swept}
    return InterventionResult(
        analysis="steer",
        target=", ".join(_describe(*each, names) for each in zip(variables, values, strict=True))
        + " with no context" * zero_shot,
        split=split,
        metric=judge.name,
        origin=origin_of(model, seed),
        _rows=tuple(
            replace(row, n_context=length, rank=ranks[row.site or site])
            for row in sweep.rows(outcomes, site, scores, chosen)
        ),
        _edits=tuple(edits.values()),
    )


def _fit(
    vectors: Vectors,
    code: Code,
    encoded: Float[Tensor, "batch width"],
    subspace: Subspace | None,
    without_context: Float[Tensor, "k d"] | None,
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
    offset = (
        {} if without_context is None else {"offset": features.mean(0) - without_context.mean(0)}
    )
    return {
        **offset,
        **projection._asdict(),
        **{f"code_{name}": each for name, each in code._asdict().items()},
        "slopes": slopes @ projection.reader @ projection.writer,
    }


def _variables_of(parts: Sequence[LatentPart], latent: str) -> dict[str, Variable]:
    variables = {}
    for part in parts:
        if not isinstance(part.variable, Variable):
            raise ValueError(
                f"{part.name!r} is opaque, so it has no values to choose among. Use patch or das, "
                "which take it from another episode."
            )
        variables[latent if part.index else part.name] = part.variable
    return variables


def _describe(name: str, value: Shaped[Tensor, "..."], class_names: ClassNames) -> str:
    if name in class_names and not value.ndim:
        return f"{name} = {class_names[name][int(value)]}"
    if value.numel() > _MOST_VALUES_NAMED:
        return f"{name} = the given value"
    text = ", ".join(f"{each:g}" for each in value.flatten().tolist())
    return f"{name} = [{text}]" if value.ndim else f"{name} = {text}"
