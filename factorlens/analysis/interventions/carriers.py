"""Through which tokens a true change of a latent reaches the answer, narrowed down to a few."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import torch

from factorlens.analysis.answers import answers_differ
from factorlens.analysis.passes import Vectors
from factorlens.analysis.rerunning.contrast import Contrast
from factorlens.analysis.scorers import Scorer
from factorlens.analysis.scoring import Outcome
from factorlens.analysis.token_groups import Layer, TokenGroups, most_few, spliced
from factorlens.core.batch import NO_ITEM, Answers, Splice
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite, Site, joined, members
from factorlens.core.task import Counterfactuals
from factorlens.core.variables import Continuous

ENOUGH = 0.85
MOST = 0.75  # the effect of going half of the way

_NEGLIGIBLE, _ROUNDING = 0.02, 1e-4
_N_CHUNKS, _MOST_CHUNKS = 8, 3
_PAIRS_TO_SCAN = 32


class Tracer:
    """Gives sites their whole values from the true counterfactual episodes."""

    def __init__(self, contrast: Contrast) -> None:
        self.contrast, self._answers = contrast, dict[AnySite, Answers]()
        self._splice = contrast.splice(contrast.drawn.target)

    @classmethod
    def of(
        cls,
        model: Model,
        scorer: Scorer,
        drawn: Counterfactuals,
        sites: Sequence[AnySite],
        most: int,
    ) -> Self:
        """On at most so many of the pairs whose right answers differ, since only those tell."""
        differs = answers_differ(scorer.task, drawn.base, drawn.target)
        rows = differs.nonzero()[:most, 0] if differs.any() else torch.arange(len(differs))[:most]
        return cls(Contrast(model, scorer, drawn, sites).of_rows(rows))

    def at(self, sites: Sequence[AnySite]) -> Self:
        """The same pairs, for other sites."""
        other = copy.copy(self)
        other.contrast = self.contrast.at(sites)
        return other

    def answers(self, site: AnySite) -> Answers:
        if site not in self._answers:
            self._answers[site] = self._patched(site, self._splice, self.contrast.target(site))
        return self._answers[site]

    def answers_from_strangers(self, site: AnySite) -> Answers:
        """With the value from another pair's counterfactual."""
        contrast = self.contrast
        others = torch.arange(len(contrast.drawn.target)).roll(1)
        splice = contrast.splice(contrast.drawn.target[others])
        return self._patched(site, splice, contrast.target(site)[others])

    def _patched(self, site: AnySite, splice: Splice | None, vectors: Vectors) -> Answers:
        if splice and (answers := splice(members(site))) is not None:
            return answers
        return self.contrast.base.with_vectors(site, vectors, settle=False)

    def outcome(self, answers: Answers) -> Outcome:
        """Distances from the model's own counterfactual answers, for `"error_removed"`."""
        contrast = self.contrast
        return replace(
            contrast.outcome(answers),
            variable=Continuous(),  # also for classes, since these are no right and wrong answers
            scores=contrast.distances(answers, contrast.wanted()),
            unchanged=contrast.distances(contrast.base.unchanged, contrast.wanted()),
        )

    def effect(self, site: AnySite) -> float:
        return self.effect_of(self.answers(site))

    def effect_of(self, answers: Answers) -> float:
        return 1 - self._share(answers, self.contrast.wanted())

    def movement(self, site: AnySite) -> float:
        """How far the answers move, rightly or not. A token that needs a partner moves them too."""
        return self._share(self.answers(site), self.contrast.base.unchanged)

    def _share(self, first: Answers, second: Answers) -> float:
        whole = self.contrast.response()
        return float(self.contrast.distances(first, second).mean()) / whole if whole else math.nan


class Carrier(NamedTuple):
    """A few tokens that carry the latent's change, the one that matters most first."""

    sites: Sequence[Site]
    layer: Layer

    def keys(self, tracer: Tracer, among: Sequence[Site]) -> list[Site]:
        """Those that the latent leaves alone. Reading it may need them, as XᵀX."""
        base, target = tracer.contrast.base.vectors, tracer.contrast.target

        def is_key(site: Site) -> bool:
            change, spread = target(site) - base(site), base(site) - base(site)[:1]
            return bool(change.norm() < _ROUNDING * spread.norm())

        return list(filter(is_key, among))

    @property
    def site(self) -> AnySite:
        return joined(self.sites)


def carriers(tracer: Tracer, groups: TokenGroups) -> Iterator[Carrier]:
    """The earliest first, but a bottleneck before all. Last come those that carry most of it."""
    layers = [each for each in groups.layers if not groups.is_embedding(each.usual)]
    partial = []
    for layer in sorted(layers, key=lambda layer: not layer.is_bottleneck):
        effect = _effect_beyond_inputs(tracer, groups, layer.fixed)
        if effect >= ENOUGH:
            yield Carrier(_pruned(tracer, layer.fixed), layer)
        elif pieces := _moving_pieces(tracer, layer, groups.n_context):
            own = tracer.at(pool := [*layer.fixed, *pieces])
            if _effect_beyond_inputs(own, groups, pool) >= ENOUGH:
                yield Carrier(_pruned(own, pool), layer)
        if MOST <= effect < ENOUGH:
            partial.append(layer)
    yield from (Carrier(_pruned(tracer, layer.fixed), layer) for layer in partial)
    # Parts of the latent may be made and used up in different layers.
    apart = [site for layer in layers for site in layer.apart]
    if len({site.hook for site in apart}) > 1 and tracer.effect(joined(apart)) >= ENOUGH:
        found = _pruned(tracer, apart)
        if len({site.hook for site in found}) > 1:
            yield Carrier(found, next(each for each in layers if found[0] in each.apart))


def _effect_beyond_inputs(tracer: Tracer, groups: TokenGroups, sites: Sequence[Site]) -> float:
    """An example's token counts only for what swapping that example in the input does not do."""
    if not sites:
        return 0.0
    effect, contrast = tracer.effect(joined(sites)), tracer.contrast
    examples = {item for site in sites for item in groups.examples_at(site)} - {NO_ITEM}
    if not examples or not effect >= MOST:
        return effect
    episodes = spliced(contrast.drawn.base, contrast.drawn.target, sorted(examples))
    raw = max(0.0, tracer.effect_of(contrast.answers_to(episodes)))
    return (effect - raw) / max(1 - raw, 1 - MOST)


def _moving_pieces(tracer: Tracer, layer: Layer, n_context: int) -> list[Site]:
    """The examples' tokens that move the answer, if they are few."""
    if len(layer.pieces) < 2:
        return list(layer.pieces)
    brief = Tracer(tracer.contrast.of_rows(torch.arange(_PAIRS_TO_SCAN)))
    parts = torch.arange(len(layer.pieces)).tensor_split(min(_N_CHUNKS, len(layer.pieces)))
    chunks = [[layer.pieces[index] for index in part.tolist()] for part in parts]
    as_one = [replace(c[0], position=[each.position for each in c]) for c in chunks]
    chunks = [chunks[as_one.index(each)] for each in _moving(brief, as_one)]
    if len(chunks) > _MOST_CHUNKS:
        return []
    found = _moving(brief, [site for chunk in chunks for site in chunk])
    return found if len(found) <= most_few(n_context) else []


def _moving(tracer: Tracer, sites: Sequence[Site]) -> list[Site]:
    own = tracer.at(sites)
    return [site for site in sites if own.movement(site) > _NEGLIGIBLE]


def _pruned(tracer: Tracer, sites: Sequence[Site]) -> list[Site]:
    """The fewest that do what all do. Equal shares all stay, however many they are."""
    ranked = sorted(sites, key=tracer.movement, reverse=True)
    enough = tracer.effect(joined(sites)) - 2 * _NEGLIGIBLE
    count = sum(tracer.movement(site) >= tracer.movement(ranked[0]) / 2 for site in ranked)
    while count < len(ranked) and tracer.effect(joined(ranked[:count])) < enough:
        count += 1
    return ranked[:count]


def grows(site: AnySite, layer: Layer) -> bool:
    """Whether the site has more tokens in a longer context."""
    growing = {each for group in layer.growing for each in members(group)}
    return any(each in growing for each in members(site))
