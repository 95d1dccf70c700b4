"""Making the model answer as if a latent had a chosen value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from factorlens.analysis.das.subspace import Subspace
from factorlens.analysis.engine.edits import Edit, Edits
from factorlens.analysis.engine.hooks import borrowed, placed
from factorlens.analysis.engine.metrics import MetricOption
from factorlens.analysis.engine.plan import Pairing, Plan, check_has_g
from factorlens.analysis.engine.result import Controls
from factorlens.analysis.engine.runner import collect, mean_vectors
from factorlens.analysis.engine.saving import Savable
from factorlens.analysis.engine.scan import Control, InterventionResult, Scan, Trial, chosen_of
from factorlens.analysis.erase import Code, Encoded, fit_leace, random_basis
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm
from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator, usual_defaults
from factorlens.core.site import AnySite, Sites, members
from factorlens.core.task import Task
from factorlens.core.variables import Continuous, Latents, Opaque, Variable

_MOST_VALUES_NAMED = 6


@usual_defaults()
def steer(
    model: Model,
    task: Task,
    latent: str,
    value: Any,
    *,
    algorithm: Algorithm | str | None = None,
    sites: Sites = None,
    subspace: Subspace | None = None,
    zero_shot: bool = False,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 2048,
    metric: MetricOption | None = None,
    select_by: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
    allow_other_model: bool = False,
) -> InterventionResult:
    """Set a latent to one value in the activations, and score the answers against g at that value.

    The activation's part in a subspace is replaced with its mean at the value: a class mean, or
    for a continuous latent a linear fit. The site is picked on validation data. Options that are
    not listed are `probe`'s.

    Args:
        latent: What to set, such as `"w"` or `"w[0]"`.
        value: A number, list or tensor of the latent's shape, or a class's name if the task has
            `class_names`. For latents that only swap together, a dict with a value for each.
        algorithm: An `Algorithm`, or the name of one of the task's. `latent` then names one of its
            variables, the right answers are the algorithm's, and there is no ceiling.
        subspace: A subspace from `das`, which also gives the site. By default, at each site, the
            directions that `erase` would remove.
        zero_shot: Steer a query that has no context. What the examples add to the activation on
            average is added too. `n_context=0` means this, with the task's usual length to fit on.
        n_context: The context length. By default the subspace's, or the middle of the task's range.
        n_episodes: Episodes to fit on; validation and test take half as many each.
        metric: As in `evaluate`.
        controls: `False`, or some of `"ceiling"`, `"null"`, `"random_subspace"` and
            `"context_free"`. `"no_intervention"` is always reported.
        allow_other_model: Accept a subspace that was fitted on other weights.
    """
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
        n_context = subspace.n_context if n_context is None else n_context
    plan = Plan.of(task, split, n_context, n_episodes, seed, algorithm)
    check_has_g(view := plan.task, "Steering")
    parts = [view.part(latent)] if isinstance(view, AlgorithmTask) else Pairing(latent).parts(view)
    values = LatentValues.of(plan.task, {latent if p.index else p.name: p.variable for p in parts})
    wanted, fit = values.checked(value), plan.parts().fit.sample()

    def encode(latents: Latents) -> Encoded:
        return values.encode([part.select(latents[part.name]) for part in parts])

    def set_value(latents: Latents) -> Latents:
        changed = {name: each.clone() for name, each in latents.items()}
        for part, own in zip(parts, wanted, strict=True):
            part.select(changed[part.name]).copy_(own)
        return changed

    def trial_on(part: Plan) -> Trial:
        base, target = part.redirected(set_value)
        return Trial(target.without_context() if zero_shot else base, target, edits)

    def to_other_values(trial: Trial, site: AnySite) -> Edits:
        return _towards(edits[site], encode(plan.parts().test.latents("null")))

    def in_random_subspace(trial: Trial, site: AnySite) -> Edits:
        generator = seeded_generator(seed, "random_subspace")
        return [_turned_at_random(each, generator) for each in edits[site]]

    code, encoded = Code.fit(labels := encode(fit.latents)), values.encode(wanted)[None]
    _check_seen(code, encoded)
    with borrowed(model, task):
        scan = Scan(model, plan, metric, select_by)
        offered: dict[str, Control] = {
            "ceiling": scan.ceiling if algorithm is None else lambda trial, site: None,
            "null": to_other_values,
            "random_subspace": in_random_subspace,
            "context_free": scan.context_free,
        }
        chosen = chosen_of(offered, controls)
        sites = sites if subspace is None else subspace._site_in(model, allow_other_model)
        # A subspace mixes a joint's sites. Without one, each is steered by itself.
        units = {s: [s] if subspace else members(s) for s in placed(model, sites, fit[:2])}
        fitted = _fit(model, fit, list(chain(*units.values())), code, labels, subspace, zero_shot)
        edits = {
            site: _towards([edit for each in own for edit in fitted[each]], encoded)
            for site, own in units.items()
        }
        target = values.describe(wanted) + " with no context" * zero_shot
        found = scan.run("steer", target, list(edits), trial_on, chosen)
    return SteeringResult(
        **vars(found), _edits=edits, _fingerprint=model.fingerprint(), _values=values, _code=code
    )


@dataclass(frozen=True, eq=False)
class LatentValues(Savable):
    """The values that users may give to some latents."""

    variables: Mapping[str, Variable]
    class_names: Mapping[str, Sequence[str]]

    @classmethod
    def of(cls, task: Task, declared: Mapping[str, Variable | Opaque]) -> Self:
        variables = {name: each for name, each in declared.items() if isinstance(each, Variable)}
        if opaque := [name for name in declared if name not in variables]:
            raise ValueError(
                f"{opaque[0]!r} is opaque, so it has no values to choose among. Use patch or das, "
                "which take it from another episode."
            )
        names = getattr(task, "class_names", {})
        return cls(variables, {name: list(names[name]) for name in variables if name in names})

    def checked(self, value: Any) -> list[Shaped[Tensor, "..."]]:
        variables, class_names = self.variables, self.class_names
        given = value if isinstance(value, Mapping) else {next(iter(variables)): value}
        if given.keys() != variables.keys():
            reason = ", because they only change together" if len(variables) > 1 else ""
            raise ValueError(f"The value must be a dict with the keys {list(variables)}{reason}.")
        values = []
        for name, variable in variables.items():
            own = given[name]
            if isinstance(own, str) and name in class_names:
                check_name(name, own, class_names[name])
                own = class_names[name].index(own)
            try:
                own = torch.as_tensor(own).detach().cpu()
            except (TypeError, ValueError, RuntimeError) as error:
                raise TypeError(
                    f"The value of {name} must be a number, a list or a tensor, with classes as "
                    f"integers. Got {given[name]!r}."
                ) from error
            own = own.float() if isinstance(variable, Continuous) else own
            own = own.reshape(variable.shape) if own.numel() == variable.size == 1 else own
            variable.check_shape(f"The value of {name}", own, ())
            variable.check_values(f"The value of {name}", own)
            values.append(own)
        return values

    def encode(self, values: Sequence[Shaped[Tensor, "..."]]) -> Float[Tensor, "*lead width"]:
        pairs = zip(self.variables.values(), values, strict=True)
        return torch.cat([variable.encode(own).double() for variable, own in pairs], dim=-1)

    def describe(self, values: Sequence[Shaped[Tensor, "..."]]) -> str:
        def text(name: str, value: Shaped[Tensor, "..."]) -> str:
            if name in self.class_names and not value.ndim:
                return self.class_names[name][int(value)]
            if value.numel() > _MOST_VALUES_NAMED:
                return "the given value"
            numbers = ", ".join(f"{each:g}" for each in value.flatten().tolist())
            return f"[{numbers}]" if value.ndim else numbers

        return ", ".join(f"{n} = {text(n, v)}" for n, v in zip(self.variables, values, strict=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class Steering(Edit):
    """Its value is linear in the encoding of the latent."""

    intercept: Float[Tensor, " rank"]
    slopes: Float[Tensor, "width rank"]


class SteeringResult(InterventionResult):
    _values: LatentValues
    _code: Code

    def _edits_at(self, model: Model, site: AnySite, to: Any) -> Edits:
        if to is None:
            return self._edits[site]
        _check_seen(self._code, encoded := self._values.encode(self._values.checked(to))[None])
        return _towards(self._edits[site], encoded)


def _fit(
    model: Model,
    episodes: Episodes,
    sites: Sequence[AnySite],
    code: Code,
    labels: Encoded,
    subspace: Subspace | None,
    zero_shot: bool,
) -> dict[AnySite, list[Edit]]:
    """A site's positions are separate samples, and share one map."""
    bare = mean_vectors(model, episodes.without_context(), sites) if zero_shot else {}
    fitted: dict[AnySite, list[Edit]] = {}
    for site, vectors in collect(model, episodes, sites).items():
        features = vectors.flatten(0, 1).double()
        white = code(labels).repeat_interleave(vectors.shape[1], dim=0)
        if subspace is None:
            mean, reader, writer = fit_leace(vectors.flatten(0, 1), white)
        else:
            subspace._check_width(features)
            mean = features.mean(0)
            reader, writer = subspace._swap.reading.double(), subspace.basis.double()
        slopes = code.to_white @ torch.linalg.lstsq(white, features - mean).solution @ reader
        intercept = mean @ reader - code.mean @ slopes
        value = intercept[None, None]
        fitted[site] = [Steering(site, value, reader, writer, intercept=intercept, slopes=slopes)]
        if zero_shot:  # first comes what the examples add on average
            added = features.mean(0) - bare[site].mean(0)
            fitted[site].insert(0, Edit(site, added[None, None], adds=True))
    return fitted


def _towards(edits: Edits, encoded: Float[Tensor, "#batch width"]) -> Edits:
    return [
        replace(each, value=(each.intercept + encoded @ each.slopes)[:, None])
        if isinstance(each, Steering)
        else each
        for each in edits
    ]


def _turned_at_random(edit: Edit, generator: torch.Generator) -> Edit:
    """Each episode's change has the same length, but lies in a random subspace."""
    if edit.writer is None:
        return edit
    own = torch.linalg.qr(edit.writer).Q
    turned = random_basis(len(own), own.shape[1], generator) @ own.T @ edit.writer
    return replace(edit, writer=turned)


def _check_seen(code: Code, encoded: Encoded) -> None:
    """A linear fit extends along what varied, and says nothing about any other direction."""
    rebuilt = code.mean + code(encoded) @ code.from_white
    size = encoded.abs() + code.mean.abs() + code.from_white.norm(dim=0)
    if ((rebuilt - encoded).abs() > 1e-4 * size).any():
        raise ValueError(
            "No episode of the fit shows what this value looks like: it has a class that never "
            "came up, or changes something that never varied. Choose a value that the task draws, "
            "or raise n_episodes."
        )
