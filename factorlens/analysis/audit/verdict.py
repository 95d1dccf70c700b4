"""The audit's four findings about one latent, and the rules that decide them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import NamedTuple

from scipy import stats

from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.alignment.subspace import Subspace
from factorlens.analysis.probing.result import ProbeResult
from factorlens.analysis.scoring import Estimate
from factorlens.core.site import (
    Site,
)
from factorlens.report.labels import format_score, metric_label

DECODABLE_MARGIN = 0.1  # of the way from the shuffled labels' score to 1
LEARNED_CONFIDENCE = 0.99
LEARNED_LEAST_MARGIN = 0.1  # of the way from the untrained copies' score to 1
LEAST_RESPONSE, USED_EFFECT, ISOLATED_EFFECT = 0.1, 0.5, 0.8
N_UNTRAINED = 5
COPY_CONTROL = "copying_every_latent"

FINDINGS = ("decodable", "learned", "used", "isolated")

_LEAST_ERROR = 1e-3
_LEAST_HARM_OF_COPYING = 0.05  # of the ceiling


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Verdict:
    """What an audit found of one latent. `None` means inconclusive, or that it does not apply.

    Attributes:
        name: The latent, or its component.
        decodable: A linear probe reads it clearly better than it reads shuffled labels.
        learned: The probe also beats five untrained copies of the model.
        used: Swapping a subspace changes the answer as a true change of the latent does.
        isolated: It does so even when the source differs in every latent.
        text: The findings in plain sentences.
        response: How much of the right change of the answer the model makes when the latent truly
            changes, with the ends of its interval.
        probe: The probe's result, with the Bayes ceiling among its controls where there is one.
            The untrained copies are the controls `untrained_1` to `untrained_5`.
        das: The search on pairs that differ in this latent, if the model responds to it. Its
            isolation control is the next attribute.
        isolation: The search on pairs that differ in all latents, if there are others.
    """

    name: str
    decodable: bool | None
    learned: bool | None
    used: bool | None
    isolated: bool | None
    text: str
    response: tuple[float, float, float] | None
    probe: ProbeResult | None
    das: DASResult | None
    isolation: DASResult | None

    @property
    def subspace(self) -> Subspace | None:
        """Where a used latent is kept. An isolated one has the more exact fit of `isolation`."""
        found = (self.isolation if self.isolated else self.das) if self.used else None
        return None if found is None else found.subspace

    @property
    def site(self) -> Site | None:
        """The subspace's site or, for a latent that is only decodable, the probe's."""
        if self.subspace:
            return self.subspace.site
        return self.probe.site if self.probe and self.decodable else None

    @property
    def rank(self) -> int | None:
        """The smallest sufficient rank, among the powers of two."""
        return self.subspace.rank if self.subspace else None

    def _words(self) -> list[str]:
        """Each finding for a table, which tells an open one from one that does not apply."""
        applies = (
            self.probe,
            self.probe and untrained_scores(self.probe),
            self.das,
            self.isolation,
        )
        words = {True: "yes", False: "no"}
        return [
            words.get(getattr(self, name), "open" if evidence else "n/a")
            for name, evidence in zip(FINDINGS, applies, strict=True)
        ]

    def __repr__(self) -> str:
        findings = ", ".join(f"{name}={getattr(self, name)}" for name in FINDINGS)
        return f"Verdict({self.name!r}, {findings})\n{self.text}"


def clears(interval: tuple[float, float] | None, threshold: float) -> bool | None:
    """True if the interval lies above the threshold, False if below, and otherwise `None`."""
    if interval is None or not (interval[0] >= threshold or interval[1] < threshold):
        return None
    return interval[0] >= threshold


def is_decodable(probe: ProbeResult) -> bool | None:
    chance = max(probe.controls["shuffled_labels"], probe.controls["constant"], 0.0)
    return clears(probe.interval, chance + DECODABLE_MARGIN * (1 - chance))


def learned_threshold(untrained: Sequence[float]) -> float:
    """What one more untrained seed would rarely reach: the end of a prediction interval.

    It is of the logarithm of what the scores lack of 1, because they bunch up as they near it.
    """
    n, errors = len(untrained), [math.log(max(1 - score, _LEAST_ERROR)) for score in untrained]
    margin = stats.t.ppf(LEARNED_CONFIDENCE, n - 1) * stdev(errors) * math.sqrt(1 + 1 / n)
    threshold = 1 - math.exp(mean(errors) - max(margin, -math.log(1 - LEARNED_LEAST_MARGIN)))
    return max(threshold, max(untrained) + _LEAST_ERROR)


def untrained_scores(probe: ProbeResult) -> list[float]:
    return [score for name, score in probe.controls.items() if name.startswith("untrained")]


def responds(response: Estimate) -> bool | None:
    return clears(response[1:], LEAST_RESPONSE)


def judge_probe(probe: ProbeResult) -> tuple[bool | None, bool | None, list[str]]:
    """Whether it is decodable and learned, and the sentences that say so."""
    decodable, untrained = is_decodable(probe), untrained_scores(probe)

    def shown(score: float) -> str:
        return format_score(score, probe.metric)

    figures = f"{metric_label(probe.metric).replace('Accuracy', 'accuracy')} {shown(probe.score)}"
    if "bayes" in probe.controls:
        figures += f", where the context allows {shown(probe.controls['bayes'])}"
    if decodable is False:
        return False, False, [f"It cannot be read linearly at any site ({figures})."]
    reading = "It can be read" if decodable else "It may or may not be readable"
    sentences = [f"{reading} at {probe.site} ({figures})."]
    if not untrained:
        return decodable, None, [*sentences, "There is no untrained copy to compare that with."]
    learned = clears(probe.interval, learned_threshold(untrained)) and decodable
    finding = {
        True: "That was learned",
        False: "That need not have been learned",
        None: "It is unclear whether that was learned",
    }[learned]
    scores = f"{shown(min(untrained))} to {shown(max(untrained))}"
    return decodable, learned, [*sentences, f"{finding}: untrained copies score {scores}."]


class Swaps(NamedTuple):
    response: Estimate
    has_others: bool
    das: DASResult | None = None
    isolation: DASResult | None = None
    is_bypassed: bool = False  # true changes do not pass through the best site
    needs_more_room: bool = False  # the score was still rising at the highest rank


def judge_swaps(swaps: Swaps) -> tuple[bool | None, bool | None, list[str]]:
    """Whether it is used and isolated, and the sentences that say so."""
    das, not_isolated = swaps.das, False if swaps.has_others else None
    if math.isnan(swaps.response.score):
        return None, None, ["Changing it changes no right answer, so its use cannot be tested."]
    if das is None:
        return False, not_isolated, ["The model does not use it: its answers ignore a change."]
    if swaps.is_bypassed:
        sentence = (
            "The answers follow it, but not through any of these sites, whatever a swap does."
        )
        return False, not_isolated, [sentence]
    used = clears(das.effect_interval, USED_EFFECT)
    swap = f"swapping {das.rank} direction{'s' * (das.rank > 1)} at {das.site} has {_effect(das)}"
    if used is False and swaps.needs_more_room:
        used, swap = None, f"{swap}, and more directions might do better"
    finding = {
        True: "The model uses it",
        False: "The answers follow it, but no subspace was found that carries it",
        None: "It is unclear whether the model uses it",
    }[used]
    if swaps.isolation is None:
        return used, None, [f"{finding}: {swap}."]
    isolated, sentence = _judge_isolation(swaps.isolation)
    return used, isolated, [f"{finding}: {swap}.", sentence]


def _judge_isolation(result: DASResult) -> tuple[bool | None, str]:
    isolated, swap = clears(result.effect_interval, ISOLATED_EFFECT), _effect(result)
    copying, ceiling = result.controls[COPY_CONTROL], result.controls["ceiling"]
    can_tell = ceiling - copying >= _LEAST_HARM_OF_COPYING * ceiling
    if isolated and not (can_tell and result.score >= (copying + ceiling) / 2):
        isolated, swap = None, f"{swap}, but taking the others along would do nearly as well"
    finding = {
        True: "It can be swapped apart from the other latents",
        False: "No subspace there swaps it apart from the other latents",
        None: "It is unclear whether it can be swapped apart from the other latents",
    }[isolated]
    return isolated, f"{finding}: when all differ, the swap has {swap}."


def _effect(result: DASResult) -> str:
    if result.effect is None or result.effect_interval is None:
        return "no measurable effect, because even a true change gains too little"
    low, high = result.effect_interval
    return f"an effect of {result.effect:z.2f} ({low:z.2f} to {high:z.2f})"
