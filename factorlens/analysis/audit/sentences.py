"""An audit's findings, in words."""

import math

from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.audit.competence import GUESSING, Competence
from factorlens.analysis.audit.mechanism import USED_EFFECT, Finding, clears
from factorlens.analysis.audit.reading import is_decodable, is_learned, untrained_scores
from factorlens.analysis.audit.verdict import ISOLATED_EFFECT
from factorlens.analysis.evaluate import EvaluationResult
from factorlens.analysis.interventions.write import BEYOND, HALFWAY
from factorlens.analysis.probing.result import ProbeResult
from factorlens.core.site import joined
from factorlens.report.text import format_score, metric_label

FEW_PREFIXES = "Its sequences have too few distinct prefixes to hold some out, so it is not probed."


def of_the_task(competence: Competence) -> str:
    evaluation, does_task, ignores_context = competence
    why_not = "it does little or no better than guessing"
    if ignores_context:
        why_not = "it gains little or nothing from the context"
    opening = {
        True: "The model does the task",
        False: f"The model does not do the task, since {why_not}",
        None: "It is unclear whether the model does the task",
    }[does_task]
    return f"{opening}: {_against_no_context(evaluation, with_interval=does_task is None)}"


def of_an_idle_context(evaluation: EvaluationResult) -> str:
    return f"The model gains little or nothing from the context: {_against_no_context(evaluation)}"


def _against_no_context(evaluation: EvaluationResult, with_interval: bool = False) -> str:
    score, baseline, low, high = (
        format_score(each, evaluation.metric)
        for each in (evaluation.score, evaluation.context_free, *evaluation.interval)
    )
    score += f" ({low} to {high})" if with_interval else ""
    baseline += " without the context"
    if (guessed := evaluation.controls.get(GUESSING)) is not None:
        chance = format_score(guessed, evaluation.metric)
        baseline += f" and {chance} for guessing among the examples' answers"
    return f"{_metric(evaluation.metric)} {score}, against {baseline}."


def of_the_mechanism(name: str, found: Finding, of_algorithm: bool = False) -> str:
    """It can stand alone."""
    response = _figure(*found.response)
    if math.isnan(found.response.score):
        return f"Changing {name} changes no right answer, so its use cannot be tested."
    if found.trace is None or found.write is None or found.das is None:
        return (
            f"The model ignores {name}: when it changes, the answers make {response} of the right "
            "change."
        )
    swap = (
        f"swapping {_directions(found.das)} from an episode with other examples and another "
        f"query has {_effect(found.das)}"
    )
    written = _figure(found.write.score, *found.write.interval)
    if found.mechanism == "summary":
        swap += "" if found.das.site == joined(found.sites) else f" at {found.das.site}"
        write = f"and writing another value has an effect of {written}"
        if found.write.score < USED_EFFECT:
            write = f"although writing another value has an effect of only {written}"
        return (
            f"The model infers {name}, keeps it at {joined(found.sites)} and answers from there: "
            f"{swap}, {write}."
        )
    written = f"has an effect of {written}"
    if (beyond := found.write._selected.get(BEYOND)) and not math.isnan(beyond.score):
        written = f"has an effect of {_figure(beyond.score, beyond.low, beyond.high)}"
        if found.mechanism == "evidence" and not beyond.low >= USED_EFFECT:
            row = found.write._selected[HALFWAY]
            share = _figure(row.score, row.low, row.high)
            written = f"moves a share of {share} of the answers at least half of the way"
        written += " beyond the embedding"
    if found.mechanism == "evidence":
        return (
            f"The model computes a share of {name} on each example, at {joined(found.sites)}, and "
            "its answer gathers the shares: writing another value there "
            f"{written}."
        )
    place = "the examples' tokens" if beyond else str(found.write.site)
    tests = f"writing another value to {place} {written}"
    if found.mechanism == "examples" and found.is_partial:
        return (
            f"The model's answers follow {name}, but are not made from a copy of it at any one of "
            f"the swept sites, which leave out part of the model: {tests}."
        )
    if found.mechanism == "examples" and of_algorithm:
        return (
            f"The model's answers follow {name}, but it keeps something else or goes back to the "
            f"examples: no few tokens at the swept sites hold {name} apart from a finished answer, "
            f"and {tests}."
        )
    if found.mechanism == "examples":
        return (
            f"The model's answers follow {name}, but by going back to the examples: no few tokens "
            f"at the swept sites hold it apart from a finished answer, and {tests}."
        )
    return (
        f"It is open how the model treats {name}: its answers make {response} of the right "
        f"change. At {found.das.site}, {swap}, and {tests}."
    )


def of_what_is_open(found: Finding, lacks_pairs: bool) -> list[str]:
    if found.mechanism is not None or found.write is None:
        return []
    if lacks_pairs:
        return ["Longer lists, with more held-out inputs, would settle it."]
    has_no_owners = math.isnan(found.write.controls.get("embedding", 0))
    if has_no_owners and not math.isnan(found.write.score):
        return ["Naming the examples' tokens, with positions= in wrap, would settle it."]
    more = ", or sites= with the tokens that were not swept," * found.is_partial
    return [f"More episodes (n_episodes=){more} would settle it."]


def of_the_probe(probe: ProbeResult) -> list[str]:
    def shown(score: float) -> str:
        return format_score(score, probe.metric)

    figures, decodable = f"{_metric(probe.metric)} {shown(probe.score)}", is_decodable(probe)
    if "bayes" in probe.controls:
        figures += f", where the context allows {shown(probe.controls['bayes'])}"
    if decodable is False:
        return [f"It cannot be read linearly at any site ({figures})."]
    reading = "It can be read" if decodable else "It may or may not be readable"
    sentence = f"{reading} at {probe.site} ({figures})."
    if not (untrained := untrained_scores(probe)):
        return [sentence, "There is no untrained copy to compare that with."]
    finding = {
        True: "That was learned",
        False: "That need not have been learned",
        None: "It is unclear whether that was learned",
    }[is_learned(probe)]
    scores = f"{shown(min(untrained))} to {shown(max(untrained))}"
    return [sentence, f"{finding}: untrained copies score {scores}."]


def of_isolation(result: DASResult, isolated: bool | None) -> str:
    finding = {
        True: "It can be swapped apart from the other latents",
        False: "No subspace there swaps it apart from the other latents",
        None: "It is unclear whether it can be swapped apart from the other latents",
    }[isolated]
    is_moot = isolated is None and clears(result.effect_interval, ISOLATED_EFFECT)
    caveat = ", but taking the others along would do nearly as well" if is_moot else ""
    return f"{finding}: when all differ, the swap has {_effect(result)}{caveat}."


def _metric(metric: str) -> str:
    return metric_label(metric).replace("Accuracy", "accuracy")


def _directions(result: DASResult) -> str:
    return f"{result.rank} direction{'s' * (result.rank > 1)}"


def _figure(score: float, low: float, high: float) -> str:
    interval = "no interval" if math.isnan(low) else f"{low:z.2f} to {high:z.2f}"
    return "unknown size" if math.isnan(score) else f"{score:z.2f} ({interval})"


def _effect(result: DASResult) -> str:
    if result.effect is None or result.effect_interval is None:
        return f"a score of {result.score:z.2f}, where a true change has {result.ceiling:z.2f}"
    return f"an effect of {_figure(result.effect, *result.effect_interval)}"
