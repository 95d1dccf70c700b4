"""Does the model still work once a variable can no longer be read linearly?"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from factorlens.analysis.answers import ContextFree
from factorlens.analysis.interventions.leace import (
    SAMPLES_PER_DIMENSION,
    Code,
    Erasure,
    Projection,
    changing,
    fit_leace,
    random_basis,
)
from factorlens.analysis.interventions.result import InterventionResult, SiteSweep
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import Hook, Vectors, borrowed, hooked, shapes_at, together
from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.data import ProbeData, Target, check_per_position, find_target
from factorlens.analysis.probing.probe import probe, sites_to_sweep
from factorlens.analysis.probing.result import target_name
from factorlens.analysis.probing.sequences import holds_out_prefixes
from factorlens.analysis.readouts.readout import check_estimator
from factorlens.analysis.rerunning.changes import Change
from factorlens.analysis.result import Controls, Result, choose_controls
from factorlens.analysis.samples.class_ids import variable_of
from factorlens.analysis.scoring import Metric
from factorlens.core import storage
from factorlens.core.checks import check_count
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed, seeded_generator, usual_defaults
from factorlens.core.site import (
    AnySite,
    Joint,
    Site,
    Sites,
    members,
)
from factorlens.core.task import Task
from factorlens.core.variables import Variable
from factorlens.report.text import MODEL_ROW

_CONTROLS = ("shuffled_labels", "random_subspace", "context_free")
_USUAL_EPISODES = 2048


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ErasureResult(InterventionResult):
    """The result of `erase`. `.score` is the model's, after the erasure.

    Attributes:
        probe_after: A new probe's score on the erased site. Its controls are the same probe with
            the random erasures and with none, and the constant answer.
    """

    probe_after: Result

    @property
    def rank(self) -> int:
        """The number of directions that are removed at the selected site."""
        return self._selected[MODEL_ROW].rank or 0

    def _headline(self) -> str:
        return f"{super()._headline()}, rank {self.rank}"

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self.probe_after!r}"

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.probe_after._repr_html_()

    def _pack(self) -> tuple[dict[str, Any], storage.Tensors]:
        record, tensors = super()._pack()
        return {**record, "probe_after": self.probe_after._to_saved()[0]}, tensors

    @classmethod
    def _unpack(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> dict[str, Any]:
        probe_after = Result._restore(record["probe_after"], {})
        return {**super()._unpack(record, tensors), "probe_after": probe_after}


@usual_defaults()
def erase(
    model: Model,
    task: Task,
    target: Target,
    *,
    sites: Sites = None,
    per_position: bool | None = None,
    estimator: Any = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int | None = None,
    metric: Metric | None = None,
    select_by: Metric | None = None,
    controls: Controls = True,
    seed: int = 0,
    hold_out_prefixes: bool | None = None,
) -> ErasureResult:
    """Erase a variable with LEACE at each site in turn, and score the model's answers.

    The site where that does most harm is picked on validation data. A new probe is then fitted
    there, on other episodes than the eraser's.

    Args:
        model: The model.
        task: The task.
        target: As in `probe`: a latent, a component, an item factor or a function of episodes.
        sites: One site or hook name, or a list to sweep. By default, the residual stream at every
            layer and the bottleneck. For an item factor, a bare hook name means the x tokens.
        per_position: As in `probe`: whether a function gives each position its own label.
        estimator: The probe's, as in `probe`. A nonlinear one may still find the target.
        split: The episodes to score on.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: Episodes to fit the eraser on, and likewise the probe; validation and test take
            half as many each. By default 2,048, or more if it takes more to have four samples for
            each of a site's dimensions.
        metric: For the model's answers, as in `evaluate`.
        select_by: The metric by which the site is chosen. A function's higher values are better.
        controls: `False`, or some of `"shuffled_labels"`, `"random_subspace"` and
            `"context_free"`. `"no_intervention"` is always reported.
        seed: Fixes the episodes and the controls.
        hold_out_prefixes: The probe's, as in `probe`.
    """
    plan, part = Plan.of(task, split, n_context, _USUAL_EPISODES, seed), find_target(task, target)
    chosen = choose_controls(controls, _CONTROLS)
    check_per_position(per_position, [part])
    hold_out_prefixes = holds_out_prefixes(task, hold_out_prefixes)
    with borrowed(model, task):
        trial = ProbeData.of(task, target, plan.trial(), per_position)
        swept = sites_to_sweep(model, sites, trial)
        plan = plan.sized(n_episodes := _enough_episodes(model, trial, swept, n_episodes))
    plans, length = plan.parts(), plan.n_context
    fit = ProbeData.draw(plans.fit, target, per_position)
    validation, test = map(Plan.sample, plans[1:])
    variable = part.variable if part else variable_of("The target", fit.values)
    assert isinstance(variable, Variable)
    check_estimator(estimator, variable)
    with borrowed(model, task):
        sweep = SiteSweep.of(model, plan, metric, select_by, worst=True)
        earlier = _erased_before(model, swept, fit.episodes)
        vectors: dict[AnySite, Vectors] = {}
        projections: dict[Site, Projection] = {}

        def eraser(data: ProbeData, site: AnySite) -> Projection:
            # Classes count as one-hots, not as numbers.
            labels = variable.encode(data.sample_labels(data.items_at(model, site)))
            return fit_leace(vectors[site].flatten(0, 1), Code.fit(labels)(labels))

        for before in sorted(dict.fromkeys(earlier.values()), key=len):
            own = [site for site in earlier if earlier[site] == before]
            with hooked(model, [changing(model, each, projections[each].apply) for each in before]):
                vectors |= fit.activations(model, own, None)
            projections |= {site: eraser(fit, site) for site in own}

        def applied(site: AnySite, projection_at: Callable[[Site], Projection]) -> list[Hook]:
            return [changing(model, each, projection_at(each).apply) for each in members(site)]

        changes: dict[AnySite | str, Change | None] = {
            site: Change.always(site, together(applied(site, projections.__getitem__)))
            for site in swept
        }
        site, scores = sweep.choose(swept, lambda by: by.under(model, validation, changes))
        variants = {MODEL_ROW: applied(site, projections.__getitem__)}
        if "shuffled_labels" in chosen:
            # Random directions can miss what the model uses, but this takes them from the data.
            others = torch.randperm(n_episodes, generator=seeded_generator(seed, "shuffled_labels"))
            shuffled = replace(fit, labels=fit.labels[others])
            variants["shuffled_labels"] = applied(site, partial(eraser, shuffled))
        if "random_subspace" in chosen:
            generator = seeded_generator(seed, "random_subspace")

            def at_random(site: Site) -> Projection:
                found = projections[site]
                basis = random_basis(len(found.mean), found.rank, generator)
                return Projection.orthogonal(found.mean, basis)

            variants["random_subspace"] = applied(site, at_random)
        variants["no_intervention"] = []
        for name, hooks in list(variants.items())[1:]:
            changes[name] = Change.always(site, together(hooks)) if hooks else None
        outcomes = sweep.judge.under(model, test, changes)
        if "context_free" in chosen:
            baseline = ContextFree(task, length, seed)
            outcomes["context_free"] = sweep.judge.context_free(model, test, baseline)
        order = [name for name in outcomes if isinstance(name, str)]
        rows = sweep.rows(outcomes, site, scores, order)

        probe_rows = []
        for name, hooks in variants.items():
            with hooked(model, hooks):
                probed = probe(
                    model,
                    task,
                    target,
                    sites=site,
                    per_position=per_position,
                    hold_out_prefixes=hold_out_prefixes,
                    estimator=estimator,
                    split=split,
                    n_context=length,
                    n_episodes=n_episodes,
                    controls=[] if hooks else ["constant"],
                    # On the eraser's own episodes, a linear probe would fail by construction.
                    seed=derive_seed(seed, "probe"),
                )
            probe_rows += [replace(probed._rows[0], control=name), *probed._rows[1:]]
        fingerprint = model.fingerprint()
    ranks = {s: sum(projections[each].rank for each in members(s)) for s in swept}
    return ErasureResult(
        analysis="erase",
        target=target_name(target),
        split=split,
        metric=sweep.judge.name,
        origin=origin_of(model, seed),
        _rows=tuple(replace(row, n_context=length, rank=ranks[row.site or site]) for row in rows),
        _edits=tuple(
            Erasure(
                site=each,
                target=target_name(target),
                n_context=length,
                model_fingerprint=fingerprint,
                tensors=projection._asdict(),
            )
            for each, projection in projections.items()
        ),
        probe_after=Result(
            analysis="probe",
            target=f"{target_name(target)} after its erasure",
            split=split,
            metric=probed.metric,
            origin=origin_of(model, seed),
            _rows=tuple(probe_rows),
        ),
    )


def _erased_before(
    model: Model, swept: Sequence[AnySite], episodes: Episodes
) -> dict[Site, tuple[Site, ...]]:
    """A joint's later sites are fitted on what is left once its earlier ones are erased."""
    hooks = {site.hook for each in swept if isinstance(each, Joint) for site in each.sites}
    order = list(shapes_at(model, episodes, hooks)) if hooks else []
    found: dict[Site, tuple[Site, ...]] = {}
    for each in swept:
        for site in members(each):
            ran = order[: order.index(site.hook)] if site.hook in order else []
            before = tuple(other for other in members(each) if other.hook in ran)
            if found.setdefault(site, before) != before:
                raise ValueError(
                    f"{site} would need two erasers, since a Joint erases other sites before it. "
                    "Give that Joint a call of its own."
                )
    return found


def _enough_episodes(
    model: Model, trial: ProbeData, swept: Sequence[AnySite], asked: int | None
) -> int:
    """With fewer, the target survives in new episodes, and the model seems not to need it."""
    vectors = trial.activations(model, list({s: 0 for each in swept for s in members(each)}), None)
    site = max(vectors, key=lambda each: vectors[each].shape[2] / vectors[each].shape[1])
    n_positions, width = vectors[site].shape[1:]
    needed = -(-SAMPLES_PER_DIMENSION * width // n_positions)
    if asked is None:
        return max(_USUAL_EPISODES, needed)
    if check_count("n_episodes", asked) < needed:
        warnings.warn(
            f"The eraser has {asked * n_positions} samples for the {width} dimensions of {site}, "
            "so the target may survive in new episodes. Leave n_episodes out, or look at "
            ".probe_after.",
            stacklevel=4,
        )
    return asked
