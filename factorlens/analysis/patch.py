"""Replacing a site's whole activation: task vectors, and ablations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.analysis.engine.edits import Edit, Edits
from factorlens.analysis.engine.hooks import (
    borrowed,
    checked_sites,
    heads_of,
    placed,
    untrained_copy,
)
from factorlens.analysis.engine.metrics import MetricOption, Outcome
from factorlens.analysis.engine.plan import Plan, check_has_g, latent_ids
from factorlens.analysis.engine.positions import Activation, Vectors
from factorlens.analysis.engine.result import Controls, leading
from factorlens.analysis.engine.runner import check_room, collect, mean_vectors, predict
from factorlens.analysis.engine.scan import Control, InterventionResult, Scan, Trial, chosen_of
from factorlens.analysis.engine.scorers import one_of_each
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm
from factorlens.core.batch import NoSuchRoleError
from factorlens.core.checks import check_count, check_name
from factorlens.core.episodes import Episodes
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import ROLES, AnySite, Site, Sites, at_position, members, plain_sites
from factorlens.core.task import Task
from factorlens.report.plots import fits_on_map, plot_ablation_map

_MOST_SOURCES = 65_536
_COLLECTED_AT_ONCE = 128  # so that only means are kept of a large model's activations


@usual_defaults()
def patch(
    model: Model,
    task: Task,
    replacement: str = "task_vector",
    *,
    algorithm: Algorithm | str | None = None,
    sites: Sites = None,
    position: int | str | None = None,
    zero_shot: bool = False,
    n_sources: int = 1,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 1024,
    metric: MetricOption | None = None,
    select_by: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> InterventionResult:
    """Replace each site's activation in turn, with a task vector or a constant.

    A task vector comes from episodes with their own latents and queries, and the answers are
    scored against g under those latents. The site is picked on validation data: the best for a
    task vector, and the most harmful for an ablation. Options that are not listed are `probe`'s.

    Args:
        task: The task. To score only some values of a latent, pass a task that draws only those.
        replacement: `"task_vector"`, or an ablation: `"mean"` or `"zero"`.
        algorithm: An `Algorithm`, or the name of one of the task's. The right answers are then
            the algorithm's: for a task vector, those from the source's context.
        sites: One site or hook name, or a list to sweep. By default, for a task vector, the
            residual stream at every layer and the bottleneck; for an ablation, every head and MLP.
        position: A role or token index for the sites that have none. By default a task vector
            takes the natural one, and an ablation takes every token.
        zero_shot: Patch the task vector into a query with no context. Otherwise the context is
            drawn under unrelated latents.
        n_sources: How many episodes with the same latents a task vector is averaged over.
        n_episodes: Episodes for a mean ablation's means; validation and test take half as many
            each.
        metric: As in `evaluate`.
        controls: `False`, or some of `"ceiling"`, `"null"`, `"untrained"` and `"context_free"`.
            An ablation has only the last. `"no_intervention"` is always reported.
    """
    check_name("replacement", replacement, ("task_vector", "mean", "zero"))
    is_vector = replacement == "task_vector"
    if not isinstance(zero_shot, bool):
        raise TypeError(f"zero_shot must be True or False, got {zero_shot!r}.")
    check_count("n_sources", n_sources, at_most=_MOST_SOURCES)
    if not is_vector and (zero_shot or n_sources != 1):
        raise ValueError("zero_shot and n_sources are for task vectors. Leave them out to ablate.")
    if algorithm is not None and n_sources != 1:
        raise ValueError(
            "No two contexts give an algorithm the same variables. Leave n_sources out."
        )
    plan = Plan.of(task, split, n_context, n_episodes, seed, algorithm)
    with borrowed(model, task):
        scan = Scan(model, plan, metric, select_by, worst=not is_vector)
        if is_vector or sites is not None:
            given = checked_sites(model, sites)
        elif not (given := [*heads_of(model, plan.trial(), with_mlps=True)]):
            raise ValueError(
                "No blocks.*.attn.hook_z or blocks.*.hook_mlp_out runs in this model, so it has no "
                "heads or MLPs to map. Name what to ablate with sites=."
            )
        swept = list(dict.fromkeys(at_position(each, position) for each in given))
        if is_vector:
            return _transfer(scan, swept, controls, n_sources, zero_shot)
        return _ablate(scan, swept, controls, replacement)


class TransferResult(InterventionResult):
    """A task vector comes from whatever episodes its hook is asked for."""

    def _edits_at(self, model: Model, site: AnySite, to: Any) -> Edits:
        if not isinstance(to, Episodes):
            raise TypeError(
                "A task vector needs the episodes that it comes from: hook(model, episodes)."
            )
        if to.latents and latent_ids(to.latents).any():
            raise ValueError(
                "These episodes are averaged into one task vector, but their latents differ. Pass "
                "one episode, or select those that share their latents."
            )
        found = collect(model, to, members(site))
        return [Edit(each, vectors.mean(0, keepdim=True)) for each, vectors in found.items()]


def _transfer(
    scan: Scan, sites: Sequence[AnySite], controls: Controls, n_sources: int, zero_shot: bool
) -> TransferResult:
    """Give each episode another's activations, and score it against that one's latents."""
    model, plan = scan.model, scan.plan
    draw = cache(partial(draw_transfer, n_sources=n_sources, zero_shot=zero_shot))
    test = draw(plan.parts().test)
    try:
        predict(model, plan.task, test.base[:2])
    except ValueError as error:
        if zero_shot:
            error.add_note("zero_shot=True empties the context. Leave it out to keep one.")
        raise
    swept = placed(model, sites, test.base)
    check_room(len(test.base), collect(model, test.sources[0], swept).values())

    def trial_on(part: Plan) -> Trial:
        drawn = draw(part)
        return Trial(drawn.base, drawn.target, drawn.edits(model, swept), drawn.vector_of)

    def from_strangers(trial: Trial, site: AnySite) -> Edits:
        """Episodes are drawn independently, so each one's neighbour is a stranger."""
        return [replace(each, value=each.value.roll(1, 0)) for each in trial.edits[site]]

    def untrained(trial: Trial, site: AnySite) -> Outcome | None:
        for fresh in untrained_copy(model, plan.seed):
            return scan.scorer.under(fresh, test.base, test.edits(fresh, [site]), test.target)[site]
        return None

    has_context = not isinstance(plan.task, AlgorithmTask) or plan.task.takes_any_query(test.base)
    offered: dict[str, Control] = {
        "ceiling": scan.ceiling if has_context else lambda trial, site: None,
        "null": from_strangers,
        "untrained": untrained,
        "context_free": scan.context_free,
    }
    caption = "a task vector" if n_sources == 1 else f"the mean of {n_sources} task vectors"
    caption += " with no context" if zero_shot else " in another context"
    found = scan.run("patch", caption, swept, trial_on, chosen_of(offered, controls))
    no_edits = dict.fromkeys(swept, ())  # they come with the episodes that a hook is made for
    return TransferResult(**vars(found), _edits=no_edits, _fingerprint=None)


class Transfer(NamedTuple):
    """Episodes that task vectors go into, and those that they come from.

    Attributes:
        target: The base's queries, with a context under the sources' latents.
        sources: `n_sources` consecutive episodes for each vector.
        vector_of: The vector that each base episode gets.
    """

    base: Episodes
    target: Episodes
    sources: Episodes
    n_sources: int
    vector_of: Int[Tensor, " batch"]

    def edits(self, model: Model, swept: Sequence[AnySite]) -> dict[AnySite, Edits]:
        sites, size = plain_sites(swept), max(1, _COLLECTED_AT_ONCE // self.n_sources)
        means: dict[AnySite, list[Vectors]] = {site: [] for site in sites}
        with progress_bar("Collecting", len(self.sources), "episode") as advance:
            for batch in self.sources.batches(size * self.n_sources):
                for site, vectors in collect(model, batch, sites).items():
                    means[site].append(vectors.unflatten(0, (-1, self.n_sources)).mean(1))
                advance(len(batch))
        edits = {site: Edit(site, torch.cat(means.pop(site))[self.vector_of]) for site in sites}
        return {site: [edits[each] for each in members(site)] for site in swept}


def draw_transfer(plan: Plan, n_sources: int, zero_shot: bool) -> Transfer:
    if isinstance(task := plan.task, AlgorithmTask):
        base, sources = plan.sample(), plan.apart("sources").sample()
        target, vector_of = task.asked(sources, base), torch.arange(len(base))
    else:
        check_has_g(task, "A task vector")
        latents = plan.latents("task vectors")
        base, target = plan.redirected(lambda _: latents)
        vector_of = _in_groups(latent_ids(latents), n_sources)
        rows = one_of_each(vector_of).repeat_interleave(n_sources)
        sources = plan.episodes_with({name: value[rows] for name, value in latents.items()})
    base = target.without_context() if zero_shot else base
    return Transfer(base, target, sources, n_sources, vector_of)


def _in_groups(ids: Int[Tensor, " n"], size: int) -> Int[Tensor, " n"]:
    """Groups of at most `size` rows with equal ids.

    Each group shares one vector. With few latent values, averaging then costs about one source
    for each episode, whatever `n_sources` is.
    """
    order = ids.argsort(stable=True)
    place = torch.empty_like(ids)
    place[order] = torch.arange(len(ids)) - torch.searchsorted(ids[order], ids[order])
    groups: Int[Tensor, " n"] = (ids * len(ids) + place // size).unique(return_inverse=True)[1]
    return groups


@dataclass(frozen=True, eq=False, kw_only=True)
class Ablation(Edit):
    """For a site with no position: every token gets the value, or that for its role."""

    by_role: Mapping[str, Float[Tensor, " d"]]

    def make(self, model: Model | None, activation: Activation, part: slice) -> None:
        site = self.site
        assert isinstance(site, Site)
        own = activation[part] if site.head is None else activation[part, :, site.head]
        own[:] = self.value.to(own).reshape(own.shape[2:])
        for role in filter(self.by_role.__contains__, ROLES):  # roles may share tokens
            edit = Edit(replace(site, position=role), self.by_role[role][None, None])
            with suppress(NoSuchRoleError):  # an empty context has no x or y
                edit.make(model, activation, part)


class AblationResult(InterventionResult):
    def plot(self, ax: Axes | None = None) -> Axes:
        heads = [row.site.head if isinstance(row.site, Site) else None for row in self._swept]
        if fits_on_map(self.to_frame(), heads):
            return plot_ablation_map(self.to_frame(), heads, ax)
        return super().plot(ax)

    def _readable(self) -> pd.DataFrame:
        return leading(self.to_frame())

    def _headline(self) -> str:
        note = f", the most harmful of {len(self._swept)} on validation data"
        return super()._headline() + note * (len(self._swept) > 1)


def _ablate(
    scan: Scan, sites: Sequence[AnySite], controls: Controls, replacement: str
) -> AblationResult:
    """Give each site its mean or zeros, and find where that does most harm."""
    model, chosen = scan.model, chosen_of({"context_free": scan.context_free}, controls)
    # Zeros need only the widths, and the proof that each hook runs.
    fit = scan.plan.parts().fit.sample() if replacement == "mean" else scan.plan.trial()
    ablations: dict[Site, Edit] = {}
    for site, means in _means_by_role(model, fit, plain_sites(sites)).items():
        value = torch.stack(list(means.values())).mean(0)[None, None]
        if replacement == "zero":
            value, means = torch.zeros_like(value), {}
        by_role = {role: mean for role, mean in means.items() if role is not None}
        kind = partial(Ablation, by_role=by_role) if site.position is None else Edit
        ablations[site] = kind(site, value)
    edits = {site: [ablations[each] for each in members(site)] for site in sites}
    trial_on = partial(Trial.answering, edits)
    found = scan.run("patch", f"{replacement} ablation", sites, trial_on, chosen)
    return AblationResult(**vars(found), _edits=edits, _fingerprint=model.fingerprint())


def _means_by_role(
    model: Model, episodes: Episodes, sites: Sequence[Site]
) -> dict[Site, dict[str | None, Float[Tensor, " d"]]]:
    """Each site's mean at each role, or under `None`. Reading only those keeps padding out."""
    batch = model.prepare(episodes[:2])

    def parts_of(site: Site) -> dict[str | None, Site]:
        found: dict[str | None, Site] = {}
        for role in ROLES if site.position is None else ():
            with suppress(NoSuchRoleError):
                found[role] = batch.locate(replace(site, position=role)).site
        return found or {None: batch.locate(site).site}

    parts = {site: parts_of(site) for site in sites}
    means = mean_vectors(model, episodes, [each for own in parts.values() for each in own.values()])
    return {
        site: {role: means[each].mean(0).float() for role, each in own.items()}
        for site, own in parts.items()
    }
