"""The audit's probes, and the rules for whether a latent is decodable and that was learned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import mean, stdev

from scipy import stats

from factorlens.analysis.audit.mechanism import clears
from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.probe import probe_each
from factorlens.analysis.probing.result import ProbeResult
from factorlens.analysis.result import Controls
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
from factorlens.core.site import AnySite
from factorlens.report.labels import MODEL_ROW

DECODABLE_MARGIN = 0.1  # of the way from the shuffled labels' score to 1
LEARNED_CONFIDENCE = 0.99
LEARNED_LEAST_MARGIN = 0.1  # of the way from the untrained copies' score to 1
N_UNTRAINED = 5

_CONTROLS = ("bayes", "raw_input", "next_token", "shuffled_labels", "constant")
_LEAST_ERROR = 1e-3

SitesByLatent = Mapping[str, Sequence[AnySite]]


def probe_all(
    model: Model, plan: Plan, sites: SitesByLatent, controls: Controls = False
) -> dict[str, ProbeResult]:
    return probe_each(model, plan, {n: (n, own) for n, own in sites.items()}, controls=controls)


def probe_with_controls(model: Model, plan: Plan, sites: SitesByLatent) -> dict[str, ProbeResult]:
    """Every latent, from one pass of the model and of each untrained copy."""
    results = probe_all(model, plan, sites, _CONTROLS)
    left = {name: own for name, own in sites.items() if is_decodable(results[name]) is not False}
    for number in range(N_UNTRAINED) if left else ():
        fresh = model.untrained(derive_seed(plan.seed, "untrained", number))
        if fresh is None:
            break
        for name, found in probe_all(fresh, plan, left).items():
            best = replace(found._selected[MODEL_ROW], control=f"untrained_{number + 1}")
            results[name] = replace(results[name], _rows=(*results[name]._rows, best))
            # The first finds the site that suits untrained copies, maybe not the model's.
            left[name] = [best.site] if best.site else left[name]
    return results


def is_decodable(probe: ProbeResult) -> bool | None:
    chance = max(probe.controls["shuffled_labels"], probe.controls["constant"], 0.0)
    return clears(probe.interval, chance + DECODABLE_MARGIN * (1 - chance))


def is_learned(probe: ProbeResult) -> bool | None:
    if (decodable := is_decodable(probe)) is False:
        return False
    untrained = untrained_scores(probe)
    return clears(probe.interval, learned_threshold(untrained)) and decodable if untrained else None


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
