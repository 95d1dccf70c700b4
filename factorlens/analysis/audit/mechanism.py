"""How a model gets from a latent to its answers: the search, and the rules that end it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from factorlens.analysis.alignment.driver import Aligner
from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.alignment.search import Candidate
from factorlens.analysis.audit.budget import MORE_IF_OPEN, Budget
from factorlens.analysis.audit.swaps import NO_LEAK, Leaks, SiteSwaps
from factorlens.analysis.interventions.carriers import MOST, Carrier, Tracer, carriers, grows
from factorlens.analysis.interventions.effect_map import Cell, EffectMap
from factorlens.analysis.interventions.trace import choose_traced, trace_map
from factorlens.analysis.interventions.write import BEYOND, HALFWAY, LatentWriter
from factorlens.analysis.plan import Plan, ThreeWaySplit
from factorlens.analysis.rerunning.contrast import Contrast
from factorlens.analysis.scoring import Estimate, bootstrap, summarise
from factorlens.analysis.token_groups import TokenGroups, token_name
from factorlens.core.site import AnySite, Site, joined, members
from factorlens.core.task import Counterfactuals

Mechanism = Literal["summary", "evidence", "examples", "ignored"]

LEAST_RESPONSE, USED_EFFECT = 0.1, 0.5
MOST_PAIRS, MOST_LEAK = 0.7, 1 / 3
SHOWS_THE_ANSWER = 0.99  # the R² of a linear readout

_MOST_CARRIERS = 4


class Finding(NamedTuple):
    """All that the interventions found of one latent. With no response, there are none.

    Attributes:
        is_partial: Whether the latent's change may pass by the swept sites.
    """

    response: Estimate
    mechanism: Mechanism | None
    sites: tuple[Site, ...] = ()
    trace: EffectMap | None = None
    write: EffectMap | None = None
    das: DASResult | None = None
    isolation: DASResult | None = None
    is_partial: bool = False


class _Trial(NamedTuple):
    """Whether some few tokens are a summary."""

    holds: bool | None
    carrier: Carrier
    swaps: SiteSwaps
    das: DASResult
    write: EffectMap | None = None


def clears(interval: tuple[float, float] | None, threshold: float) -> bool | None:
    """True if the interval lies above the threshold, False if below, and otherwise `None`."""
    if interval is None or not (interval[0] >= threshold or interval[1] < threshold):
        return None
    return interval[0] >= threshold


def _gathers(write: EffectMap) -> bool | None:
    """Whether writing to the examples' tokens does what writing to the embedding does not."""
    if BEYOND not in write._selected:
        return False
    beyond, halfway = write._selected[BEYOND], write._selected[HALFWAY]
    if math.isnan(beyond.score):  # with no embedding to compare with, only a failure says anything
        return clears(write.interval, USED_EFFECT) is not False and None
    signs = [
        clears((beyond.low, beyond.high), USED_EFFECT),
        clears((halfway.low, halfway.high), MOST_PAIRS),
    ]
    return True if any(signs) else None if None in signs else False


@dataclass(frozen=True)
class Inquiry:
    """The trace points to a few tokens, and swaps and writes test them. Then come the examples'."""

    aligner: Aligner
    budget: Budget
    groups: TokenGroups

    @property
    def plan(self) -> Plan:
        return self.budget.plan

    def run(self) -> Finding:
        usual = [layer.usual for layer in self.groups.layers]
        self.aligner.check_room(usual)
        test = Contrast(self.aligner.model, self.aligner.scorer, self.aligner.drawn.test, usual)
        response = self._response(test)
        if clears(response[1:], LEAST_RESPONSE) is None:
            more = self.plan.apart("response").sized(MORE_IF_OPEN * self.plan.n_episodes)
            response = self._response(
                Contrast(test.model, test.scorer, self.aligner.pairing.draw(more))
            )
        if math.isnan(response.score):
            return Finding(response, None)
        if clears(response[1:], LEAST_RESPONSE) is False:
            return Finding(response, "ignored")
        trial, sketches = self._find_summary(usual, test)
        if trial and trial.holds:
            mechanism: Mechanism | None = "summary"
            sites, traced = tuple(trial.carrier.sites), trial.carrier.site
            swaps, das, write = trial.swaps, trial.das, trial.write
        else:
            write = self._write_to_examples(trial)
            gathers = _gathers(write)
            is_open = gathers is None or (trial is not None and trial.holds is None)
            mechanism = "evidence" if gathers else None if is_open else "examples"
            assert write.site is not None
            sites = members(write.site) if gathers else ()
            traced = write.site if gathers else choose_traced(self._tracer, self.groups)
            if trial and not gathers:
                swaps, das = trial.swaps, trial.das
            else:
                swaps = SiteSwaps(self.aligner, self.aligner.contrasts([traced]), traced)
                das = swaps.result(sketches)
        if not response.low > 0:
            mechanism, sites = None, ()
        isolation = swaps.isolation() if self.aligner.has_others else None
        del swaps, trial, test  # and their activations, before the map's are kept
        trace = trace_map(
            self._trace(self.aligner.drawn.test, []), self.groups, self.plan, self._latent, traced
        )
        is_bypassed = not trace.to_map().max(axis=1).min() >= MOST
        if (
            mechanism == "examples"
            and is_bypassed
            and any(e.misses_tokens for e in self.groups.layers)
        ):
            mechanism = None
        is_partial = is_bypassed or not self.groups.is_default
        return Finding(response, mechanism, sites, trace, write, das, isolation, is_partial)

    @property
    def _latent(self) -> str:
        return self.aligner.pairing.latent

    @cached_property
    def _tracer(self) -> Tracer:
        sites = [site for layer in self.groups.layers for site in layer.sites]
        return self._trace(self.aligner.drawn.validation, sites)

    def _trace(self, drawn: Counterfactuals, sites: Sequence[AnySite]) -> Tracer:
        most = self.budget.n_traced
        return Tracer.of(self.aligner.model, self.aligner.scorer, drawn, sites, most)

    def _response(self, test: Contrast) -> Estimate:
        """What a true change of the latent gains the model, as a share of what it gains g."""
        found, exact = test.scorer.response(test.drawn, test.base.unchanged, test.wanted())
        gain = bootstrap("accuracy_gain", found)
        return summarise(gain / bootstrap("accuracy_gain", exact, stream=1))

    def _find_summary(
        self, usual: Sequence[AnySite], test: Contrast
    ) -> tuple[_Trial | None, list[Candidate]]:
        """The first carrier that holds the latent or the nearest miss, and each layer's sketch."""
        found = self._with_their_keys(carriers(self._tracer, self.groups))
        first = next(found, None)
        contrasts = self.aligner.contrasts()._replace(test=test)
        contrasts = contrasts.map(lambda each: each.at([*usual, *([first[1]] if first else [])]))
        sketches = [SiteSwaps(self.aligner, contrasts, site).sketch() for site in usual]
        if first is None:
            return None, sketches
        trials = [self._try(first[0], SiteSwaps(self.aligner, contrasts, first[1]), sketches)]
        rest = [] if trials[0].holds else list(found)
        if rest:
            contrasts = contrasts.map(lambda each: each.at([site for _, site in rest]))
        for carrier, site in rest:
            swaps = SiteSwaps(self.aligner, contrasts, site)
            if len(trials) < _MOST_CARRIERS and not trials[-1].holds and swaps.is_promising:
                trials.append(self._try(carrier, swaps, sketches))
        return max(trials, key=lambda each: (each.holds is True, each.holds is None)), sketches

    def _with_their_keys(self, found: Iterator[Carrier]) -> Iterator[tuple[Carrier, AnySite]]:
        """Each with what to swap."""
        for carrier in found:
            yield carrier, carrier.site
            layer = carrier.layer
            for keys in dict.fromkeys(
                tuple(carrier.keys(self._tracer, e)) for e in (layer.apart, layer.fixed)
            ):
                if keys:
                    yield carrier, joined([*carrier.sites, *keys])

    def _try(self, carrier: Carrier, swaps: SiteSwaps, sketches: Sequence[Candidate]) -> _Trial:
        das, leaks = swaps.result(sketches), swaps.leaks()
        if leaks and self._is_an_answer(carrier.site, leaks):
            return _Trial(False, carrier, swaps, das)
        cells = self._cells([layer.usual for layer in self.groups.layers if layer.fixed], carrier)
        write = self._writer(cells, swaps.contrasts.test).map(carrier.site)
        by_swap, by_write = (clears(e, USED_EFFECT) for e in (das.effect_interval, write.interval))
        ceiling = das.controls["ceiling"]
        share = das.effect if das.effect is not None else das.score / ceiling if ceiling > 0 else 0
        signs = [share >= USED_EFFECT, by_write is True, leaks is None]
        is_open = by_swap is None or (signs[2] and by_write is None)
        holds = True if by_swap or sum(signs) >= 2 else None if is_open else False
        return _Trial(holds, carrier, swaps, das, write)

    def _is_an_answer(self, site: AnySite, leaks: Leaks) -> bool:
        """Whether a swap there works, if it does, by carrying the answer to the source's query."""
        if leaks.readable >= SHOWS_THE_ANSWER:
            # Only a sum of the context's part and the query's is an answer and a summary at once.
            return leaks.interaction > NO_LEAK or self.groups.is_last(site)
        return leaks.subspace > MOST_LEAK * min(1, leaks.query)

    def _write_to_examples(self, trial: _Trial | None) -> EffectMap:
        """The selected site is the best of the examples' tokens, if any were swept."""
        cells = [
            (name, site)
            for layer in self.groups.layers
            for name, site in (*layer.groups.items(), *layer.unions().items())
            if grows(site, layer) and not set(members(site)) & set(layer.fixed)
        ]
        few = [layer.usual for layer in self.groups.layers if layer.fixed]
        others = self._cells(few, trial and trial.carrier)
        writer = self._writer([*cells, *others])
        return writer.map(writer.choose([site for _, site in cells or others]))

    def _writer(self, cells: Sequence[Cell], test: Contrast | None = None) -> LatentWriter:
        """On fewer pairs than DAS gets, since it only estimates means."""
        half = self.budget.fitting.n_episodes // 2
        sizes = zip(self.aligner.drawn, (half, half // 2, half), strict=True)
        drawn = ThreeWaySplit(
            *(Counterfactuals(*(each[:n] for each in pairs)) for pairs, n in sizes)
        )
        test = test or Contrast(self.aligner.model, self.aligner.scorer, drawn.test)
        return LatentWriter(test, self.plan, self._latent, drawn, self.groups, cells)

    def _cells(self, sites: Sequence[AnySite], carrier: Carrier | None) -> list[Cell]:
        names = {s: name for layer in self.groups.layers for name, s in layer.groups.items()}
        chosen = dict.fromkeys([*sites, *([carrier.site] if carrier else [])])
        return [(names.get(site) or token_name(site), site) for site in chosen]
