"""Does a site hold a latent? Write another value there, with no source episode, and see."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from factorlens.analysis.engine.contrast import Contrast, warn_if_nothing_changes
from factorlens.analysis.engine.hooks import borrowed, join
from factorlens.analysis.engine.intervals import Scores
from factorlens.analysis.engine.metrics import ERROR_REMOVED, Estimate, Outcome, effect
from factorlens.analysis.engine.plan import Pairing, Plan, ThreeWaySplit
from factorlens.analysis.engine.positions import Vectors
from factorlens.analysis.engine.result import Controls
from factorlens.analysis.engine.runner import BATCH_SIZE, collect
from factorlens.analysis.engine.scan import choose_controls
from factorlens.analysis.engine.scorers import effect_scorer
from factorlens.analysis.token_groups import TokenGroups
from factorlens.analysis.trace import ENOUGH, Cell, EffectMap, effect_rows
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm
from factorlens.core.batch import NO_ITEM, Answers
from factorlens.core.checks import check_count
from factorlens.core.protocol import Model
from factorlens.core.randomness import Draw, seeded_generator, usual_defaults
from factorlens.core.site import AnySite, Site, Sites, members, plain_sites
from factorlens.core.task import Counterfactuals, Task
from factorlens.core.variables import Latents, Variable, swap

CONTROLS = ("null", "embedding")
BEYOND, HALFWAY = "beyond_embedding", "halfway"

_MOST_FEATURES, _PAIRS_A_FEATURE = 64, 4
_MOST_INPUTS, _MOST_OUTPUTS = 64, 2048
_ROUNDING = 1e-4
_LEAST_ROOM = 0.5  # between the embedding's effect and 1


@usual_defaults()
def write(
    model: Model,
    task: Task,
    latent: str,
    *,
    algorithm: Algorithm | str | None = None,
    sites: Sites = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 512,
    metric: str | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> EffectMap:
    """Add to each site the mean change that another value of the latent makes there.

    The means come from other episodes, so neither examples nor an answer come along. The effect is
    what this gains towards the new value's answers, as a share of what a true change gains. The
    selected site is the earliest with 85% of the best effect. For that choice, the examples' tokens
    count only what they do beyond the embedding, which `controls["beyond_embedding"]` then gives.
    Options that are not listed are `trace`'s.

    Args:
        latent: What to write, such as `"w"` or `"w[0]"`.
        algorithm: An `Algorithm`, or the name of one of the task's. `latent` then names one of its
            variables, and the right answers are the algorithm's.
        n_episodes: Pairs to estimate the means on; validation and test take half as many each.
        controls: `False`, or some of `"null"`, which writes an unrelated value, and
            `"embedding"`, which writes to the examples' tokens before any block.
    """
    plan, pairing = Plan.of(task, split, n_context, n_episodes, seed, algorithm), Pairing(latent)
    wanted = choose_controls(controls, CONTROLS)
    check_count("n_context", plan.n_context)
    pairing.check_contexts("write", plan)
    drawn = plan.parts().map(pairing.draw)
    warn_if_nothing_changes(plan.task, drawn.test, latent)
    with borrowed(model, task):
        groups = TokenGroups(model, plan, sites)
        cells = [cell for layer in groups.mapped() for cell in layer.groups.items()]
        test = Contrast(model, effect_scorer(model, plan, metric), drawn.test)
        writer = LatentWriter(test, plan, latent, drawn, groups, cells)
        bottlenecks = [layer.usual for layer in groups.layers if layer.is_bottleneck]
        return writer.map(writer.choose([*bottlenecks, *(site for _, site in cells)]), wanted)


class LatentWriter:
    """Writes one latent at some sites."""

    def __init__(
        self,
        test: Contrast,
        plan: Plan,
        latent: str,
        drawn: ThreeWaySplit[Counterfactuals],
        groups: TokenGroups,
        cells: Sequence[Cell],
    ) -> None:
        self._model, self._plan, self._latent, self._groups = test.model, plan, latent, groups
        self._drawn, self._cells, self._metric = drawn, cells, test.scorer.metric
        self._growing = {s for _, s in cells if any(each.grows(s) for each in groups.mapped())}
        self._embedding = groups.embedded_examples if self._growing else None
        self._sites = [site for _, site in cells] + ([self._embedding] if self._embedding else [])
        self._test = test.at(self._sites)
        self._code = _Code(plan, drawn.fit)

    def choose(self, sites: Sequence[AnySite]) -> AnySite:
        """The first that does nearly as well as the best, on validation pairs."""
        contrast = Contrast(self._model, self._test.scorer, self._drawn.validation, self._sites)
        ceiling = self._metric.score(contrast.outcome(contrast.wanted()))

        def both(answers: Answers | None) -> Float[Tensor, " 2"]:
            if answers is None or not ceiling > 0:
                return torch.zeros(2)
            share = self._metric.score(contrast.outcome(answers)) / ceiling
            return torch.tensor([share, ERROR_REMOVED.score(_halfway(contrast, answers))])

        effects, raw = {}, {}
        tried = [each for each in sites if not self._groups.is_embedding(each)] or sites
        for site, answers in self._written_at_each(contrast, tried):
            found = both(answers)
            if site in self._growing and (key := self._embedding or site) not in raw:
                raw[key] = both(self._written_raw(contrast, site))
            is_own = site not in self._growing
            effects[site] = float(found[0] if is_own else _beyond(found, raw[key]).max())
        best = max((each for each in effects.values() if each > 0), default=math.nan)
        return next((s for s, each in effects.items() if each >= ENOUGH * best), sites[0])

    def map(self, chosen: AnySite, controls: Sequence[str] = CONTROLS) -> EffectMap:
        test, metric = self._test, self._metric
        true_change = test.outcome(test.wanted())
        ceiling = metric.resampled(true_change, stream=1)
        # A share of a gain that may be none means nothing. Few inputs only widen the interval.
        by_episode = replace(true_change, groups=torch.arange(len(true_change.groups)))
        is_defined = Estimate.of(metric.resampled(by_episode, stream=1)).low > 0

        def effect_of(answers: Answers | None) -> Scores:
            if answers is None or not is_defined:
                return ceiling * torch.nan
            found = metric.resampled(test.outcome(answers))
            return effect(found, ceiling=ceiling, least_room=_ROUNDING)

        def halfway(answers: Answers | None) -> Scores:
            if answers is None or not is_defined:
                return ceiling * torch.nan
            return ERROR_REMOVED.resampled(_halfway(test, answers))

        written = dict(self._written_at_each(test, [site for _, site in self._cells]))
        effects = {site: effect_of(answers) for site, answers in written.items()}
        found = {}
        if "null" in controls:
            parts = Pairing(self._latent).parts(self._plan.task)
            others = {name: each.roll(1, 0) for name, each in test.drawn.target.latents.items()}
            unrelated = swap(parts, test.drawn.base.latents, others)
            found["null"] = effect_of(self._written(test, chosen, latents=unrelated))
        if "embedding" in controls and (chosen in self._growing or self._embedding):
            found["embedding"] = effect_of(raw := self._written_raw(test, chosen))
            if chosen in self._growing:
                found[BEYOND] = _beyond(effects[chosen], found["embedding"])
                found[HALFWAY] = _beyond(halfway(written[chosen]), halfway(raw))
        scored = [(cell, Estimate.of(effects[cell[1]])) for cell in self._cells]
        rows = effect_rows(scored, chosen, {name: Estimate.of(e) for name, e in found.items()})
        model, plan = self._model, self._plan
        return EffectMap._of("write", self._latent, "effect", model, plan, rows, test.scorer)

    def _written_at_each(
        self, contrast: Contrast, sites: Sequence[AnySite]
    ) -> Iterator[tuple[AnySite, Answers]]:
        """In their order. Sites of few tokens share passes, and the others would fill memory."""
        few = [site for site in sites if site not in self._growing]
        found = contrast.base.each_patched({site: self._shifted(contrast, site) for site in few})
        for site in sites:
            yield site, found[site] if site in found else self._written(contrast, site)

    def _written(self, contrast: Contrast, site: AnySite, **how: Any) -> Answers:
        return contrast.base.patched(site, self._shifted(contrast, site, **how))

    def _shifted(
        self, contrast: Contrast, site: AnySite, latents: Latents | None = None, raw: bool = False
    ) -> Vectors:
        base, _, target = contrast.drawn
        change = self._code.change(base.latents, latents or target.latents)
        shifts = [
            torch.einsum("nf,fkd->nkd", change, self._slopes[each, raw]).float()
            for each in members(site)
        ]
        return contrast.base.vectors(site) + join(shifts)

    def _written_raw(self, contrast: Contrast, site: AnySite) -> Answers | None:
        """With no hook at the embedding, the part of the site that is linear in its own example."""
        if self._embedding:
            return self._written(contrast, self._embedding)
        if all(i == NO_ITEM for each in members(site) for i in self._groups.examples_at(each)):
            return None
        return self._written(contrast, site, raw=True)

    @cached_property
    def _slopes(self) -> dict[tuple[Site, bool], Float[Tensor, "feature k d"]]:
        """The regression of a site's change on the code's. Paired episodes share their noise."""
        base, target, solver = self._code.base, self._code.target, self._code.solver
        sites = plain_sites(self._sites)
        solvers = {(site, False): solver[None] for site in sites}
        if not self._embedding:
            task = self._plan.task
            changes = [task.x.encode(e.x_context) for e in (base, target)]
            changes += [task.y.encode(e.y_context) for e in (base, target)]
            raw = torch.cat([changes[1] - changes[0], changes[3] - changes[2]], -1)
            raw = raw.double().transpose(0, 1)
            through_raw = solver @ raw @ torch.linalg.pinv(raw, rtol=_ROUNDING)
            for site in plain_sites(self._growing):
                items = torch.tensor(self._groups.examples_at(site))
                solvers[site, True] = through_raw[items] * (items != NO_ITEM)[:, None, None]
        slopes: dict[tuple[Site, bool], Tensor] = {}
        for rows in self._model.prepare(base).passes(BATCH_SIZE):
            before, after = (collect(self._model, each[rows], sites) for each in (base, target))
            for (site, is_raw), each in solvers.items():
                change = (after[site] - before[site]).double().transpose(0, 1)
                part = (each[..., rows] @ change).transpose(0, 1)
                slopes[site, is_raw] = slopes.get((site, is_raw), 0) + part
        return slopes


class _Code:
    """Features of the latents, in which a site's mean is taken to be linear.

    They are the latents' own coordinates and g's answers to fixed inputs. The answers give an
    opaque latent coordinates, and show how latents act together.

    Attributes:
        base: The pairs to fit on, less those in which nothing changes. So is `target`.
        solver: Takes their changes at a site to the least-squares slopes.
    """

    def __init__(self, plan: Plan, fit: Counterfactuals) -> None:
        self._task = task = plan.task
        # Whatever an algorithm computes from a variable must not pass for it. So its answers are
        # no features, and the slopes come from episodes in which all its variables differ.
        is_algorithm = isinstance(task, AlgorithmTask)
        self._inputs = None if is_algorithm else _fixed_inputs(plan, fit)
        fit = fit._replace(target=fit.source) if is_algorithm else fit
        blocks = self._blocks(fit.base.latents, fit.target.latents)
        self._scales = [float(each.norm()) or 1.0 for each in blocks]
        changes = torch.cat([b / s for b, s in zip(blocks, self._scales, strict=True)], -1)
        rows = changes.any(-1).nonzero()[:, 0] if changes.any() else torch.arange(1)
        self.base, self.target = fit.base[rows], fit.target[rows]
        left, spread, axes = torch.linalg.svd(changes[rows], full_matrices=False)
        most = min(_MOST_FEATURES, max(1, len(rows) // _PAIRS_A_FEATURE))
        kept = min(most, int((spread > _ROUNDING * spread[0]).sum()))
        self._to_features, self.solver = axes[:kept].T / spread[:kept], left[:, :kept].T

    def change(self, before: Latents, after: Latents) -> Float[Tensor, "n feature"]:
        scaled = [b / s for b, s in zip(self._blocks(before, after), self._scales, strict=True)]
        return torch.cat(scaled, -1).matmul(self._to_features)

    def _blocks(self, before: Latents, after: Latents) -> list[Float[Tensor, "n width"]]:
        def blocks(latents: Latents) -> list[Tensor]:
            task, n = self._task, len(next(iter(latents.values())))
            own = [v.encode(latents[k]) for k, v in task.latents.items() if isinstance(v, Variable)]
            if self._inputs is not None:
                x = self._inputs.expand(n, *self._inputs.shape).contiguous()
                own.append(task._encoded_answers(x, latents))
            return [each.flatten(1).double() for each in own]

        return [new - old for old, new in zip(blocks(before), blocks(after), strict=True)]


def _fixed_inputs(plan: Plan, fit: Counterfactuals) -> Shaped[Tensor, "n ..."]:
    task = plan.task
    n_inputs = min(len(fit.base), _MOST_INPUTS, max(4, _MOST_OUTPUTS // task.y.width))
    draw = Draw(seeded_generator(plan.seed, "fixed inputs"), task.fit_split)
    latents = fit.base[:n_inputs].latents
    return task.sample_examples(n_inputs, plan.n_context, 1, latents, draw)[0][:, -1]


def _halfway(contrast: Contrast, answers: Answers) -> Outcome:
    """For `"error_removed"`, which then weighs the pairs whose answers go at least half of the way.

    A model that divides by a sum over its examples overshoots wildly in a few pairs, which would
    decide a squared error.
    """
    is_short = contrast.moved(answers) <= contrast.missed(answers)
    return contrast.left(contrast.response * is_short)


def _beyond(found: Float[Tensor, "..."], at_embedding: Float[Tensor, "..."]) -> Tensor:
    return effect(found, null=at_embedding, least_room=_LEAST_ROOM)
