"""The audit's probes, and the rules for whether a latent is decodable and that was learned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import mean, stdev

from factorlens.analysis.audit.budget import N_UNTRAINED
from factorlens.analysis.audit.mechanism import clears
from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.probe import probe_each
from factorlens.analysis.probing.result import ProbeResult
from factorlens.analysis.result import Controls
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
from factorlens.core.site import AnySite
from factorlens.report.text import MODEL_ROW

DECODABLE_MARGIN = 0.1  # of the way from the shuffled labels' score to 1
# Of what the untrained copies gain on chance, in the logarithm of the error. Wrong classes die out
# faster than a squared error shrinks, so the copies' accuracies lie further apart on that scale.
LEARNED_MARGINS = {"r2": 1 / 3, "accuracy": 1.0}
LEARNED_LEAST_MARGIN = 0.1  # of the error that is then left

_CONTROLS = ("bayes", "raw_input", "next_token", "shuffled_labels", "constant")
_LEAST_ERROR = 1e-3

SitesByLatent = Mapping[str, Sequence[AnySite]]


def probe_all(
    model: Model, plan: Plan, sites: SitesByLatent, controls: Controls = False
) -> dict[str, ProbeResult]:
    targets = {name: (name, own) for name, own in sites.items()}
    return probe_each(model, plan, targets, controls=controls, hold_out_prefixes=None)


def probe_with_controls(
    model: Model, plan: Plan, sites: SitesByLatent, n_untrained: int
) -> dict[str, ProbeResult]:
    """Every latent, from one pass of the model and of each untrained copy."""
    results = probe_all(model, plan, sites, _CONTROLS)
    left = {name: own for name, own in sites.items() if is_decodable(results[name]) is not False}
    for number in range(n_untrained) if left else ():
        # Every audit gets the same copies, so that its seed does not move the yardstick.
        fresh = model.untrained(derive_seed(0, "untrained", number))
        if fresh is None:
            break
        for name, found in probe_all(fresh, plan, left).items():
            best = replace(found._selected[MODEL_ROW], control=f"untrained_{number + 1}")
            results[name] = replace(results[name], _rows=(*results[name]._rows, best))
            # The first finds the site that suits untrained copies, maybe not the model's.
            left[name] = [best.site] if best.site else left[name]
        del fresh  # to make room for the next
    return results


def is_decodable(probe: ProbeResult) -> bool | None:
    chance = _chance(probe)
    return clears(probe.interval, chance + DECODABLE_MARGIN * (1 - chance))


def is_learned(probe: ProbeResult) -> bool | None:
    """Open where the interval cannot tell an untrained model's score from a learned one's.

    Otherwise the score decides. The copies are scored on the same episodes, so much of what widens
    its interval moves the threshold along with it. Fewer copies than usual are too loose a
    yardstick for that, and then the whole interval has to lie on one side.
    """
    if (decodable := is_decodable(probe)) is False:
        return False
    if not (untrained := untrained_scores(probe)):
        return None
    threshold = learned_threshold(untrained, _chance(probe), probe.metric)
    if (found := clears(probe.interval, threshold)) is not None:
        return found and decodable
    # With no wrong answer at all, only the interval says how rare they are.
    if len(untrained) < N_UNTRAINED or probe.score >= 1 or not probe.interval[0] > mean(untrained):
        return None
    return probe.score >= threshold and decodable


def learned_threshold(untrained: Sequence[float], chance: float = 0.0, metric: str = "r2") -> float:
    """What one more untrained copy would rarely reach.

    Copies scatter in proportion to what they gain on chance, so the margin is taken from that gain.
    The scatter of a few copies is mostly noise, and counts only where it is unusually wide.
    """
    n, levels = len(untrained), [_level(score) for score in untrained]
    widening = math.sqrt(N_UNTRAINED / n)  # a mean of fewer is less sure
    usual = LEARNED_MARGINS[metric] * widening * (mean(levels) - _level(chance))
    margin = max(usual, 2 * stdev(levels) if n > 1 else 0)
    error = (1 - LEARNED_LEAST_MARGIN) ** widening * math.exp(-mean(levels) - margin)
    return max(1 - error, max(untrained) + _LEAST_ERROR)


def untrained_scores(probe: ProbeResult) -> list[float]:
    return [score for name, score in probe.controls.items() if name.startswith("untrained")]


def _chance(probe: ProbeResult) -> float:
    return max(probe.controls["shuffled_labels"], probe.controls["constant"], 0.0)


def _level(score: float) -> float:
    """On a scale where scores do not bunch up as they near 1."""
    return -math.log(max(1 - score, _LEAST_ERROR))
