"""Replacing a site's whole activation: task vectors, and ablations."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.answers import Answers, ContextFree, outcome_of
from factorlens.analysis.interventions.edits import (
    ANY_TOKEN,
    Ablation,
    Edit,
    TaskVector,
)
from factorlens.analysis.interventions.given_latents import (
    check_has_g,
    draw_latents,
    episodes_with,
    latent_ids,
    redirect,
)
from factorlens.analysis.interventions.result import InterventionResult, control_rows, sweep_sites
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import (
    Hook,
    Vectors,
    as_sites,
    borrowed,
    check_room,
    collect,
    in_batches,
    overwrite,
    placed,
    predict,
    shapes_at,
    together,
)
from factorlens.analysis.plan import Parts, Plan
from factorlens.analysis.reruns import Reruns
from factorlens.analysis.result import Controls, Row, choose_controls
from factorlens.analysis.scoring import Metric, Outcome, choose_metric, metric_name
from factorlens.core.batch import NoSuchRoleError
from factorlens.core.checks import check_count, check_name
from factorlens.core.defaults import usual_defaults
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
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
        metric: `"mse"` (the default), `"mae"` or `"r2"`; for classes, `"accuracy"` (the default)
            or `"cross_entropy"`; or a function of `(predictions, targets)`. Sites are always
            chosen by the default.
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
    patcher = _Patcher(
        task,
        plan.parts(),
        choose_metric("evaluate", task.y, metric),
        choose_controls(controls, _VECTOR_CONTROLS if is_vector else _ABLATION_CONTROLS),
        seed,
    )
    with borrowed(model):
        if is_vector or sites is not None:
            listed = as_sites(model, sites)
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
        metric=metric_name(patcher.metric),
        origin=origin_of(model, seed),
        _rows=tuple(replace(row, n_context=plan.n_context) for row in rows),
        _edits=tuple(edits),
    )


@dataclass(frozen=True)
class _Transfer:
    """Episodes that task vectors go into, and those that they come from.

    Attributes:
        target: The base's queries, with a context under the sources' latents.
        sources: `n_sources` consecutive episodes for each vector.
        vector_of: The vector that each base episode gets.
    """

    task: Task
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
        for rows, batch in in_batches(self.sources, size):
            own = slice(rows.start // self.n_sources, rows.stop // self.n_sources)
            for site, vectors in collect(model, batch, sites).items():
                means[site][own] = vectors.unflatten(0, (-1, self.n_sources)).mean(1)
        return means

    def patched(self, base: Reruns, site: AnySite, vectors: Mapping[AnySite, Vectors]) -> Answers:
        def hook_for(rows: slice) -> Hook:
            own = self.vector_of[rows]
            return together([overwrite(base.model, at, vectors[at][own]) for at in members(site)])

        return base.under(site, hook_for)

    def outcome(self, answers: Answers) -> Outcome:
        # Episodes that share a vector share its luck, so they are resampled together.
        return replace(outcome_of(self.task, answers, self.target), groups=self.vector_of)


@dataclass(frozen=True)
class _Patcher:
    task: Task
    plans: Parts[Plan]
    metric: Metric
    controls: Sequence[str]
    seed: int

    @property
    def n_context(self) -> int:
        return self.plans.test.n_context

    def transfer(
        self, model: Model, sites: Sequence[AnySite], n_sources: int, zero_shot: bool
    ) -> tuple[list[Row], Sequence[Edit]]:
        check_has_g(self.task, "A task vector")
        draw = cache(partial(self._draw_transfer, n_sources=n_sources, zero_shot=zero_shot))
        test = draw(self.plans.test)
        try:
            predict(model, self.task, test.base[:2])
        except ValueError as error:
            if zero_shot:
                error.add_note("zero_shot=True empties the context. Leave it out to keep one.")
            raise
        swept = placed(model, sites, test.base)
        # Validation takes as many vectors again.
        check_room(
            2 * len(test.sources) // n_sources, collect(model, test.sources[0], swept).values()
        )
        vectors = cache(lambda plan: draw(plan).vectors(model, swept))
        base = cache(lambda plan: Reruns(model, self.task, draw(plan).base, swept))

        def patched(plan: Plan, site: AnySite) -> Outcome:
            drawn = draw(plan)
            return drawn.outcome(drawn.patched(base(plan), site, vectors(plan)))

        on_validation, on_test = (partial(patched, plan) for plan in self.plans[1:])
        rows, site = sweep_sites(swept, on_validation, on_test, self.metric)
        unchanged = base(self.plans.test).unchanged

        def control(name: str) -> Answers | None:
            if name == "ceiling":
                return predict(model, self.task, test.target)
            if name == "context_free":
                return ContextFree(self.task, self.n_context, self.seed)(test.target)
            if name == "null":
                # Episodes are drawn independently, so each one's neighbour is a stranger.
                strangers = replace(test, vector_of=test.vector_of.roll(1))
                return strangers.patched(base(self.plans.test), site, vectors(self.plans.test))
            if (fresh := model.untrained(derive_seed(self.seed, name))) is None:
                return None
            base.cache_clear()  # to make room for the untrained model's
            with borrowed(fresh):
                own = Reruns(fresh, self.task, test.base, [site])
                return test.patched(own, site, test.vectors(fresh, [site]))

        answers = {name: control(name) for name in self.controls}
        answers["no_intervention"] = unchanged
        outcomes = {name: test.outcome(each) for name, each in answers.items() if each is not None}
        edits = [TaskVector(site=each, n_context=self.n_context) for each in plain_sites(swept)]
        return rows + control_rows(outcomes, self.metric, site), edits

    def _draw_transfer(self, plan: Plan, n_sources: int, zero_shot: bool) -> _Transfer:
        latents = draw_latents(plan, "task vectors")
        base, target = redirect(plan, lambda _: latents)
        vector_of = _in_groups(latent_ids(latents), n_sources)
        a_member = torch.zeros(int(vector_of.max()) + 1, dtype=torch.long)
        a_member[vector_of] = torch.arange(len(vector_of))
        rows = a_member.repeat_interleave(n_sources)
        shared = {name: value[rows] for name, value in latents.items()}
        sources = episodes_with(plan, shared)
        base = target.without_context() if zero_shot else base
        return _Transfer(self.task, base, target, sources, n_sources, vector_of)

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

        reruns = {each: Reruns(model, self.task, each, sites) for each in (validation, test)}

        def ablated(episodes: Episodes, site: AnySite) -> Outcome:
            hook = together([edits[each].hook(model) for each in members(site)])
            answers = reruns[episodes].under(site, lambda _: hook)
            return outcome_of(self.task, answers, episodes)

        rows, site = sweep_sites(
            sites, partial(ablated, validation), partial(ablated, test), self.metric, worst=True
        )
        baseline = ContextFree(self.task, self.n_context, self.seed)
        answers = {name: baseline(test) for name in self.controls}
        answers["no_intervention"] = reruns[test].unchanged
        outcomes = {name: outcome_of(self.task, each, test) for name, each in answers.items()}
        return rows + control_rows(outcomes, self.metric, site), list(edits.values())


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
    sums: dict[AnySite, Float[Tensor, " d"]] = {}
    for batch in episodes.batches(_COLLECTED_AT_ONCE):
        for part, vectors in collect(model, batch, wanted).items():
            sums[part] = vectors.double().mean(1).sum(0) + sums.get(part, 0)
    means = {}
    for site, by_role in parts.items():
        own = {role: (sums[part] / len(episodes)).float() for role, part in by_role.items()}
        means[site] = {ANY_TOKEN: torch.stack(list(own.values())).mean(0), **own}
    return means
