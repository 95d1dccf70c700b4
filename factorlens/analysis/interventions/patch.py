"""Replacing a site's whole activation: task vectors, and ablations."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.answers import ContextFree
from factorlens.analysis.interventions.edits import (
    ANY_TOKEN,
    Ablation,
    Edit,
    TaskVector,
)
from factorlens.analysis.interventions.given_latents import (
    check_has_g,
    episodes_with,
    latent_ids,
    latents_for,
    redirect,
)
from factorlens.analysis.interventions.result import InterventionResult, SiteSweep
from factorlens.analysis.judge import Judge
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import (
    Hook,
    Vectors,
    borrowed,
    check_room,
    checked_sites,
    collect,
    in_batches,
    mean_vectors,
    overwrite,
    placed,
    predict,
    shapes_at,
    together,
)
from factorlens.analysis.plan import Plan, ThreeWaySplit
from factorlens.analysis.rerunning.changes import Change
from factorlens.analysis.result import Controls, Row, choose_controls
from factorlens.analysis.scoring import Metric, Outcome
from factorlens.core.batch import NoSuchRoleError, Rows
from factorlens.core.checks import check_count, check_name
from factorlens.core.episodes import Episodes
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed, usual_defaults
from factorlens.core.site import (
    ROLES,
    AnySite,
    Site,
    Sites,
    at_position,
    members,
    plain_sites,
)
from factorlens.core.task import Task

_VECTOR_CONTROLS = ("ceiling", "null", "untrained", "context_free")
_ABLATION_CONTROLS = ("context_free",)
_HEADS_AND_MLPS = re.compile(r"blocks\.\d+\.(attn\.hook_z|hook_mlp_out)")
_MOST_SOURCES = 65_536
_COLLECTED_AT_ONCE = 128  # so that only means are kept of a large model's activations


@usual_defaults()
def patch(
    model: Model,
    task: Task,
    replacement: str = "task_vector",
    *,
    sites: Sites = None,
    position: int | str | None = None,
    zero_shot: bool = False,
    n_sources: int = 1,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 1024,
    metric: Metric | None = None,
    select_by: Metric | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> InterventionResult:
    """Replace each site's activation in turn, with a task vector or a constant.

    A task vector comes from episodes with their own latents and queries, and the answers are
    scored against g under those latents. The site is picked on validation data: the best for a
    task vector, and the most harmful for an ablation.

    Args:
        model: The model.
        task: The task. To score only some values of a latent, pass a task that draws only those.
        replacement: `"task_vector"`, or an ablation: `"mean"` or `"zero"`.
        sites: One site or hook name, or a list to sweep. By default, for a task vector, the
            residual stream at every layer and the bottleneck; for an ablation, every head and MLP.
        position: A role or token index for the sites that have none. By default a task vector
            takes the natural one, and an ablation takes every token.
        zero_shot: Patch the task vector into a query with no context. Otherwise the context is
            drawn under unrelated latents.
        n_sources: How many episodes with the same latents a task vector is averaged over.
        split: The episodes to score on.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: Episodes for a mean ablation's means; validation and test take half as many
            each.
        metric: As in `evaluate`.
        select_by: The metric by which the site is chosen. A function's higher values are better.
        controls: `False`, or some of `"ceiling"`, `"null"`, `"untrained"` and `"context_free"`.
            An ablation has only the last. `"no_intervention"` is always reported.
        seed: Fixes the episodes and the controls.
    """
    check_name("replacement", replacement, ("task_vector", "mean", "zero"))
    is_vector = replacement == "task_vector"
    if not isinstance(zero_shot, bool):
        raise TypeError(f"zero_shot must be True or False, got {zero_shot!r}.")
    check_count("n_sources", n_sources, at_most=_MOST_SOURCES)
    if not is_vector and (zero_shot or n_sources != 1):
        raise ValueError("zero_shot and n_sources are for task vectors. Leave them out to ablate.")
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    chosen = choose_controls(controls, _VECTOR_CONTROLS if is_vector else _ABLATION_CONTROLS)
    plans = plan.parts()
    with borrowed(model, task):
        sweep = SiteSweep.of(model, plan, metric, select_by, worst=not is_vector)
        patcher = _Patcher(task, plans, sweep, chosen, seed)
        if is_vector or sites is not None:
            listed = checked_sites(model, sites)
        else:
            listed = [*_heads_and_mlps(model, patcher.plans.test.sized(2).sample())]
        listed = [at_position(s, position) for s in listed]
        if is_vector:
            rows, edits = patcher.transfer(model, listed, n_sources, zero_shot)
            target = "a task vector" if n_sources == 1 else f"the mean of {n_sources} task vectors"
            target += " with no context" if zero_shot else " in another context"
        else:
            rows, edits = patcher.ablate(model, list(dict.fromkeys(listed)), replacement)
            target = f"{replacement} ablation"
    return InterventionResult(
        analysis="patch",
        target=target,
        split=split,
        metric=sweep.judge.name,
        origin=origin_of(model, seed),
        _rows=tuple(replace(row, n_context=plan.n_context) for row in rows),
        _edits=tuple(edits),
    )


@dataclass(frozen=True)
class Transfer:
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

    def vectors(self, model: Model, swept: Sequence[AnySite]) -> dict[AnySite, Vectors]:
        sites = plain_sites(swept)
        size = max(1, _COLLECTED_AT_ONCE // self.n_sources) * self.n_sources
        n_vectors, trial = (
            len(self.sources) // self.n_sources,
            collect(model, self.sources[0], sites),
        )
        means = {site: one.new_empty(n_vectors, *one.shape[1:]) for site, one in trial.items()}
        with progress_bar("Collecting", len(self.sources), "episode") as advance:
            for rows, batch in in_batches(self.sources, size):
                own = slice(rows.start // self.n_sources, rows.stop // self.n_sources)
                for site, vectors in collect(model, batch, sites).items():
                    means[site][own] = vectors.unflatten(0, (-1, self.n_sources)).mean(1)
                advance(len(batch))
        return means

    def change(self, model: Model, site: AnySite, vectors: Mapping[AnySite, Vectors]) -> Change:
        def hook_for(rows: Rows) -> Hook:
            own = self.vector_of[rows]
            return together([overwrite(model, at, vectors[at][own]) for at in members(site)])

        return Change(site, hook_for)

    def grouped(self, outcome: Outcome) -> Outcome:
        """Episodes that share a vector share its luck, unless fewer queries are shared still."""
        is_coarser = self.vector_of.max() <= outcome.groups.max()
        return replace(outcome, groups=self.vector_of) if is_coarser else outcome


@dataclass(frozen=True)
class _Patcher:
    task: Task
    plans: ThreeWaySplit[Plan]
    sweep: SiteSweep
    controls: Sequence[str]
    seed: int

    @property
    def n_context(self) -> int:
        return self.plans.test.n_context

    def transfer(
        self, model: Model, sites: Sequence[AnySite], n_sources: int, zero_shot: bool
    ) -> tuple[list[Row], Sequence[Edit]]:
        check_has_g(self.task, "A task vector")
        draw = partial(draw_transfer, n_sources=n_sources, zero_shot=zero_shot)
        test = draw(self.plans.test)
        try:
            predict(model, self.task, test.base[:2])
        except ValueError as error:
            if zero_shot:
                error.add_note("zero_shot=True empties the context. Leave it out to keep one.")
            raise
        swept = placed(model, sites, test.base)
        check_room(len(test.sources) // n_sources, collect(model, test.sources[0], swept).values())

        def on_validation(judge: Judge) -> dict[AnySite, Outcome]:
            drawn = draw(self.plans.validation)
            own = drawn.vectors(model, swept)
            changes = {site: drawn.change(model, site, own) for site in swept}
            return judge.under(model, drawn.base, changes, drawn.target)

        site, validation = self.sweep.choose(swept, on_validation)
        judge, vectors = self.sweep.judge, test.vectors(model, swept)
        changes: dict[AnySite | str, Change | None] = {
            s: test.change(model, s, vectors) for s in swept
        }
        if "null" in self.controls:
            # Episodes are drawn independently, so each one's neighbour is a stranger.
            strangers = replace(test, vector_of=test.vector_of.roll(1))
            changes["null"] = strangers.change(model, site, vectors)
        outcomes = judge.under(model, test.base, {**changes, "no_intervention": None}, test.target)
        if "ceiling" in self.controls:
            outcomes["ceiling"] = judge.unchanged(model, test.target)
        if "context_free" in self.controls:
            outcomes["context_free"] = self._context_free(model, test.target)
        seed = derive_seed(self.seed, "untrained")
        if "untrained" in self.controls and (fresh := model.untrained(seed)) is not None:
            with borrowed(fresh):
                change = test.change(fresh, site, test.vectors(fresh, [site]))
                outcomes |= judge.under(fresh, test.base, {"untrained": change}, test.target)
        outcomes = {name: test.grouped(each) for name, each in outcomes.items()}
        edits = [TaskVector(site=each, n_context=self.n_context) for each in plain_sites(swept)]
        return self.sweep.rows(outcomes, site, validation, self.controls), edits

    def _context_free(self, model: Model, episodes: Episodes) -> Outcome:
        baseline = ContextFree(self.task, self.n_context, self.seed)
        return self.sweep.judge.context_free(model, episodes, baseline)

    def ablate(
        self, model: Model, sites: Sequence[AnySite], replacement: str
    ) -> tuple[list[Row], Sequence[Edit]]:
        fit, validation, test = self.plans.map(Plan.sample)
        is_mean = replacement == "mean"
        # Zeros need only the widths, and the proof that each hook runs.
        means = _means_by_role(model, fit if is_mean else fit[:2], plain_sites(sites))
        fingerprint = model.fingerprint()
        edits = {
            site: Ablation(
                site=site,
                n_context=self.n_context,
                model_fingerprint=fingerprint,
                tensors=means[site] if is_mean else {ANY_TOKEN: means[site][ANY_TOKEN].zero_()},
            )
            for site in plain_sites(sites)
        }

        changes: dict[AnySite | str, Change | None] = {
            site: Change.always(site, together([edits[each].hook(model) for each in members(site)]))
            for site in sites
        }
        site, scores = self.sweep.choose(sites, lambda by: by.under(model, validation, changes))
        outcomes = self.sweep.judge.under(model, test, {**changes, "no_intervention": None})
        outcomes |= {name: self._context_free(model, test) for name in self.controls}
        return self.sweep.rows(outcomes, site, scores, self.controls), list(edits.values())


def draw_transfer(plan: Plan, n_sources: int, zero_shot: bool) -> Transfer:
    latents = latents_for(plan, "task vectors")
    base, target = redirect(plan, lambda _: latents)
    vector_of = _in_groups(latent_ids(latents), n_sources)
    a_member = torch.zeros(int(vector_of.max()) + 1, dtype=torch.long)
    a_member[vector_of] = torch.arange(len(vector_of))
    rows = a_member.repeat_interleave(n_sources)
    shared = {name: value[rows] for name, value in latents.items()}
    sources = episodes_with(plan, shared)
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


def _heads_and_mlps(model: Model, episodes: Episodes) -> list[Site]:
    shapes = shapes_at(model, episodes, filter(_HEADS_AND_MLPS.fullmatch, model.hook_dict))
    if not shapes:
        raise ValueError(
            "No blocks.*.attn.hook_z or blocks.*.hook_mlp_out runs in this model, so it has no "
            "heads or MLPs to map. Name what to ablate with sites=."
        )
    return [
        Site(hook, head=head)
        for hook, shape in shapes.items()
        for head in (range(shape[2]) if hook.endswith("hook_z") else [None])
    ]


def _means_by_role(
    model: Model, episodes: Episodes, sites: Sequence[Site]
) -> dict[Site, dict[str, Float[Tensor, " d"]]]:
    """Each site's mean at each role. Reading only tokens with a role keeps padding out."""

    def parts_of(site: Site) -> dict[str, Site]:
        found = {}
        for role in ROLES if site.position is None else ():
            with suppress(NoSuchRoleError):
                found[role] = model.locate(replace(site, position=role), episodes[:2]).site
        return found or {ANY_TOKEN: model.locate(site, episodes[:2]).site}

    parts = {site: parts_of(site) for site in sites}
    wanted = [part for by_role in parts.values() for part in by_role.values()]
    means_of = mean_vectors(model, episodes, wanted)
    means = {}
    for site, by_role in parts.items():
        own = {role: means_of[part].mean(0).float() for role, part in by_role.items()}
        means[site] = {ANY_TOKEN: torch.stack(list(own.values())).mean(0), **own}
    return means
