"""Where does the answer's dependence on a latent flow, and through which few tokens?"""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, Self, cast

import pandas as pd
import torch
from jaxtyping import Int
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.metrics import ERROR_REMOVED, Estimate, effect
from factorlens.analysis.engine.plan import Pairing, Plan
from factorlens.analysis.engine.positions import Marker, MovingSite
from factorlens.analysis.engine.result import Controls, Result, Row
from factorlens.analysis.engine.scan import best_index, choose_controls
from factorlens.analysis.engine.scorers import effect_scorer
from factorlens.analysis.token_groups import Layer, TokenGroups, most_few, spliced, token_name
from factorlens.core.algorithms import Algorithm
from factorlens.core.batch import NO_ITEM, Answers, Splice
from factorlens.core.checks import check_count
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import AnySite, Site, Sites, joined, members
from factorlens.core.task import Task
from factorlens.report.plots import plot_site_map
from factorlens.report.text import MODEL_ROW, format_score

Cell = tuple[str, AnySite]
"""A group's name, and its site in one layer."""

ENOUGH = 0.85
MOST = 0.75  # the effect of going half of the way

_NEGLIGIBLE, _ROUNDING = 0.02, 1e-4
_N_CHUNKS, _MOST_CHUNKS = 8, 3
_PAIRS_TO_SCAN = 32
_MOSTLY = 0.8  # of the pairs, since in some the latent hardly matters
_NO_EFFECT = 0.1
_PLACES = [f"token {place} of each" for place in range(1, 5)]
_GROUP_ORDER = ("x", "y", "examples", *_PLACES, "last example", "no role", "query", "readout")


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
) -> "EffectMap":
    """Give each layer and group of tokens its value from the episode with the latent changed.

    The effect is the share of the squared distance to the model's own counterfactual answer that
    this removes. The selected site is the earliest few tokens with an effect of 0.85, or else the
    best group. That may be a site with the finished answer, which `audit` tells apart. Outside the
    residual stream, a prompt's answers of different lengths are matched from their ends.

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
    plan, pairing = Plan.of(task, split, n_context, n_episodes, seed, algorithm), Pairing(latent)
    check_count("n_context", plan.n_context)
    pairing.check_contexts("trace", plan)
    has_null = bool(choose_controls(controls, ["null"]))
    validation, test = pairing.draw(plan.parts().validation), pairing.draw(plan.scoring())
    with borrowed(model, task):
        groups, scorer = TokenGroups(model, plan, sites), effect_scorer(model, plan, metric)
        chosen = Tracer.of(Contrast(model, scorer, validation), groups, n_episodes).best_site()
        tracer = Tracer.of(Contrast(model, scorer, test), groups, n_episodes)
        return tracer.map(plan, latent, chosen, has_null=has_null)


class EffectMap(Result):
    """The result of `trace` or `write`. Its scores are effects: 0 is none, and 1 the whole."""

    @property
    def effect(self) -> float:
        """The score, under the name that it has in `das`."""
        return self.score

    def to_map(self) -> pd.DataFrame:
        """The effects, with a row for each layer and a column for each group of tokens."""
        rows: dict[str, dict[str, float]] = {}
        for row in self._swept:
            rows.setdefault(_layer_name(row), {})[str(row.label)] = row.score
        table = pd.DataFrame(list(rows.values()), index=list(rows))
        known = [name for name in _GROUP_ORDER if name in table]
        return table[known + [name for name in table if name not in known]]

    def plot(self, ax: Axes | None = None) -> Axes:
        """The map, with a frame around the selected site unless it has no effect."""
        chosen = self._selected[MODEL_ROW]
        title = f"{self.analysis.capitalize()} of {self.target}: effect"
        marked = (_layer_name(chosen), str(chosen.label)) if chosen.score > _NO_EFFECT else None
        return plot_site_map(self.to_map(), title, ax, columns="Tokens", marked=marked)

    def _readable(self) -> pd.DataFrame:
        shown = self.to_map().map(lambda each: "" if pd.isna(each) else f"{each:z.2f}")
        return shown.reset_index(names="")

    def _headline(self) -> str:
        controls = (
            f"; {name.replace('_', ' ')} {format_score(score, self.metric)}"
            for name, score in self.controls.items()
        )
        return super()._headline() + "".join(controls)


def effect_rows(
    cells: Iterable[tuple[Cell, Estimate]], chosen: AnySite, controls: Mapping[str, Estimate]
) -> list[Row]:
    rows = [
        Row(MODEL_ROW, *found, site=site, label=name, selected=site == chosen).with_effect(found)
        for (name, site), found in cells
    ]
    return rows + [Row(name, *found, site=chosen) for name, found in controls.items()]


def _layer_name(row: Row) -> str:
    assert row.site is not None
    return " + ".join(dict.fromkeys(str(replace(s, position=None)) for s in members(row.site)))


class FewTokens(NamedTuple):
    """Tokens that pass on the latent's change, the one that matters most first."""

    sites: Sequence[Site]
    layer: Layer

    @property
    def site(self) -> AnySite:
        return joined(self.sites)

    @property
    def is_of_query(self) -> bool:
        return not self.layer.is_bottleneck and set(self.sites) <= set(self.layer.asking)


class Tracer:
    """Gives sites their whole values from the true counterfactual episodes."""

    def __init__(self, contrast: Contrast, groups: TokenGroups) -> None:
        self.contrast, self._groups, self._answers = contrast, groups, dict[AnySite, Answers]()
        self._splice = self._splice_from(contrast.drawn.target)

    @classmethod
    def of(cls, contrast: Contrast, groups: TokenGroups, most: int) -> Self:
        """On at most so many of the pairs whose right answers differ, since only those tell."""
        sites = [site for layer in groups.layers for site in layer.sites]
        return cls(contrast.of_telling_pairs(most).at(sites), groups)

    def map(self, plan: Plan, latent: str, chosen: AnySite, *, has_null: bool = True) -> EffectMap:
        layers, cells = self._groups.mapped(), list[Cell]()
        own = self._at([chosen, *(site for layer in layers for site in layer.sites)])
        contrast = own.contrast
        own._run_together([site for layer in layers for site in layer.groups.values()])
        for layer in layers:
            row = list(layer.groups.items())
            for union in layer.unions().items():
                if not any(own.effect(site) >= ENOUGH for _, site in row):
                    row.append(union)
            cells += row
        chosen = next((s for _, s in cells if set(members(s)) == set(members(chosen))), chosen)
        if all(site != chosen for _, site in cells):
            cells.append((token_name(chosen), chosen))

        def estimate(answers: Answers) -> Estimate:
            return ERROR_REMOVED.estimate(contrast.left(contrast.missed(answers)))

        scored, controls = [(cell, estimate(own.answers(cell[1]))) for cell in cells], {}
        if has_null:
            others = torch.arange(len(contrast.drawn.target)).roll(1)
            splice = own._splice_from(contrast.drawn.target[others])
            vectors = contrast.target.vectors(chosen)[others]
            if (answers := _spliced(chosen, splice)) is None:
                answers = contrast.base.patched(chosen, vectors, settle=False)
            controls["null"] = estimate(answers)
        rows = effect_rows(scored, chosen, controls)
        return EffectMap._of("trace", latent, "effect", contrast.model, plan, rows, contrast.scorer)

    def best_site(self) -> AnySite:
        """The earliest few tokens that pass the change on, or else the best group."""
        if found := next(self.few_tokens(), None):
            return found.site
        sites = [site for layer in self._groups.layers for site in layer.groups.values()]
        return sites[best_index(map(self.effect, sites))]

    def few_tokens(self) -> Iterator[FewTokens]:
        """The earliest first, but a bottleneck before all. Last come those that pass most of it."""
        layers = [each for each in self._groups.layers if not self._groups.is_embedding(each.usual)]
        nearly, spread = [], self._over_layers(layers)
        for layer in sorted(layers, key=lambda layer: not layer.is_bottleneck):
            yield from () if layer.is_bottleneck else spread
            found = self._effect_beyond_inputs(layer.fixed)
            if found >= ENOUGH:
                yield FewTokens(self._pruned(layer.fixed), layer)
            elif pieces := self._moving_pieces(layer):
                own = self._at(pool := [*layer.fixed, *pieces])
                if own._effect_beyond_inputs(pool) >= ENOUGH:
                    yield FewTokens(own._pruned(pool), layer)
            if MOST <= found < ENOUGH:
                nearly.append(layer)
        yield from (FewTokens(self._pruned(layer.fixed), layer) for layer in nearly)

    def moving_token(self) -> FewTokens | None:
        """One token of the context that passes the change on, though not the same in every pair."""
        pools = self._groups.context_tokens()
        if not pools:
            return None
        own = self._at(list(pools))
        marked, sites = own._most_moving(list(pools)), {}
        for pool, layer in pools.items():
            if marked.eq(marked[0]).float().mean() >= _MOSTLY:
                indices = cast(tuple[int, ...], pool.position)
                site = replace(pool, position=indices[marked.mode()[0]])
            else:
                marker = Marker.fit(vectors := own.contrast.base.vectors(pool), marked)
                if marker.pick(vectors).eq(marked).float().mean() < _MOSTLY:
                    continue
                site = MovingSite(pool.hook, pool.position, marker=marker)
            sites[site] = layer
        if not sites or not (own := self._at(list(sites))).effect(joined(list(sites))) >= ENOUGH:
            return None
        found = own._pruned(list(sites))
        return FewTokens(found, sites[found[0]])

    def is_unmoved(self, site: Site) -> bool:
        """Whether it varies, but not with the latent. Reading the latent may need it, as XᵀX."""
        base, target = self.contrast.base.vectors(site), self.contrast.target.vectors(site)
        return bool((target - base).norm() < _ROUNDING * (base - base[:1]).norm())

    def answers(self, site: AnySite) -> Answers:
        self._run_together([site])
        return self._answers[site]

    def effect(self, site: AnySite) -> float:
        return self._effect_of(self.answers(site))

    def movement(self, site: AnySite) -> float:
        """How far the answers move, rightly or not. A token that needs a partner moves them too."""
        return self.contrast.share(self.contrast.moved(self.answers(site)))

    def _over_layers(self, layers: Sequence[Layer]) -> Iterator[FewTokens]:
        """Tokens that are read in several layers, so that no one layer has all they pass on."""
        apart = {site: layer for layer in layers for site in layer.apart}
        with_last = (each for each in layers if "last example" in each.groups)
        last = {site: each for each in with_last for site in members(each.groups["last example"])}
        for pool in (apart, last):
            n_hooks = len({site.hook for site in pool})
            if n_hooks < 2 or not self._effect_beyond_inputs(list(pool)) >= ENOUGH:
                continue
            by_hook = (joined(list(own)) for _, own in groupby(pool, lambda site: site.hook))
            if max(map(self.effect, by_hook)) < self.effect(joined(list(pool))) - _NEGLIGIBLE:
                sites = self._pruned(list(pool), _NEGLIGIBLE / 2)
                yield FewTokens(sites, pool[sites[0]])

    def _most_moving(self, pools: Sequence[Site]) -> Int[Tensor, " batch"]:
        """For each pair, the token that moves its answer most. It is found a bit at a time."""
        contrast, site = self.contrast, joined(pools)
        base, target = contrast.base.vectors(site), contrast.target.vectors(site)
        places, found = torch.arange(base.shape[1]), torch.zeros(len(base), dtype=torch.long)
        for bit in (2**power for power in range((len(places) - 1).bit_length())):
            halves = (target.where((places & bit == own)[:, None], base) for own in (0, bit))
            answers = (contrast.base.patched(site, each, settle=False) for each in halves)
            without, with_it = map(contrast.moved, answers)
            found += bit * (with_it > without)
        return found.clamp(max=len(places) - 1)

    def _at(self, sites: Sequence[AnySite]) -> Self:
        """The same pairs, for other sites."""
        other = copy.copy(self)
        other.contrast = self.contrast.at(sites)
        return other

    def _splice_from(self, other: Episodes) -> Splice | None:
        return self.contrast.prepare(self.contrast.drawn.base).splice(self.contrast.prepare(other))

    def _run_together(self, sites: Sequence[AnySite]) -> None:
        """So that `answers` has them. Those that need no splice share passes."""
        vectors = {}
        for site in [each for each in sites if each not in self._answers]:
            if (answers := _spliced(site, self._splice)) is None:
                vectors[site] = self.contrast.target.vectors(site)
            else:
                self._answers[site] = answers
        self._answers |= self.contrast.base.each_patched(vectors, settle=False) if vectors else {}

    def _effect_of(self, answers: Answers) -> float:
        return 1 - self.contrast.share(self.contrast.missed(answers))

    def _effect_beyond_inputs(self, sites: Sequence[Site]) -> float:
        """An example's token counts only for what swapping that example in the input does not."""
        if not sites:
            return 0.0
        found, (base, _, target) = self.effect(joined(sites)), self.contrast.drawn
        examples = {item for site in sites for item in self._groups.examples_at(site)} - {NO_ITEM}
        if not examples or not found >= MOST:
            return found
        raw = self.contrast.runner(spliced(base, target, sorted(examples))).unchanged
        return float(effect(torch.tensor(found), null=self._effect_of(raw), least_room=1 - MOST))

    def _moving_pieces(self, layer: Layer) -> list[Site]:
        """The examples' tokens that move the answer, if they are few."""
        if len(layer.pieces) < 2:
            return list(layer.pieces)
        first = self.contrast.of_rows(slice(_PAIRS_TO_SCAN)).at(self.contrast.sites)
        brief = Tracer(first, self._groups)
        parts = torch.arange(len(layer.pieces)).tensor_split(min(_N_CHUNKS, len(layer.pieces)))
        chunks = [[layer.pieces[index] for index in part.tolist()] for part in parts]
        as_one = [replace(c[0], position=[each.position for each in c]) for c in chunks]
        chunks = [chunks[as_one.index(each)] for each in brief._moving(as_one)]
        if len(chunks) > _MOST_CHUNKS:
            return []
        found = brief._moving([site for chunk in chunks for site in chunk])
        return found if len(found) <= most_few(self._groups.n_context) else []

    def _moving(self, sites: Sequence[Site]) -> list[Site]:
        own = self._at(sites)
        own._run_together(sites)
        return [site for site in sites if own.movement(site) > _NEGLIGIBLE]

    def _pruned(self, sites: Sequence[Site], slack: float = 2 * _NEGLIGIBLE) -> list[Site]:
        """The fewest that do what all do. Equal shares all stay, however many they are."""
        ranked = sorted(sites, key=self.movement, reverse=True)
        enough = self.effect(joined(sites)) - slack
        count = sum(self.movement(site) >= self.movement(ranked[0]) / 2 for site in ranked)
        while count < len(ranked) and self.effect(joined(ranked[:count])) < enough:
            count += 1
        return ranked[:count]


def _spliced(site: AnySite, splice: Splice | None) -> Answers | None:
    is_moving = any(isinstance(each, MovingSite) for each in members(site))
    return splice(members(site)) if splice and not is_moving else None
