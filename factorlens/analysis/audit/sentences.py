"""An audit's findings, in words."""

import math

from factorlens.analysis.audit.decide import (
    ISOLATED_EFFECT,
    KNOWS_OTHER_ANSWERS,
    LEAST_RESPONSE,
    SECOND_ROUTE,
    SHOWS_THE_ANSWER,
    USED_EFFECT,
    Evidence,
    Findings,
    Use,
    beats_baselines,
    clears,
    holds_something_else,
    is_kept,
    untrained_scores,
)
from factorlens.analysis.audit.measure import GUESSING
from factorlens.analysis.das.subspace import DASResult
from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.engine.scorers import FIRST_TOKEN
from factorlens.analysis.probing.probe import ProbeResult
from factorlens.analysis.write import BEYOND, HALFWAY
from factorlens.core.site import joined
from factorlens.core.task import Task, TextTask
from factorlens.report.text import format_score, metric_label

FEW_PREFIXES = "Its sequences have too few distinct prefixes to hold some out, so it is not probed."
_WIDEST = 20  # a share of a gain that may be none has no bounds, and its ends mean nothing


def describe(
    task: Task,
    name: str,
    evidence: Evidence,
    found: Findings,
    why_no_use: str | None,
    why_no_probe: str | None,
) -> tuple[str, str]:
    """The mechanism in one sentence, and all the findings in a paragraph."""
    opening, use = _of_the_task(evidence, found), evidence.use
    if use and found.does_task is False and not found.spurious:
        return opening, opening
    if use is None:
        text = [sentence := f"The use of {name} cannot be tested: {why_no_use}."]
    else:
        sentence = _of_the_mechanism(name, use, found)
        if found.spurious:
            sentence = (
                f"The model follows {name}, although g ignores it: it moves the answers by "
                f"{_figure(*use.movement)} of their spread. {sentence}"
            )
        if evidence.competence.evaluation.metric == FIRST_TOKEN and math.isnan(use.response.score):
            sentence += " Only an answer's first token counts here."
        text = [sentence]
        if found.mechanism is None and use.write is not None:
            text.append(_of_what_is_open(use, found, isinstance(task, TextTask)))
        text += _of_other_routes(use, found)
        group = next((each for each in task.swap_together if name.partition("[")[0] in each), ())
        if len(group) > 1:
            partners = " and ".join(each for each in group if each != name)
            text.append(f"It is only ever swapped together with {partners}.")
        if found.used and use.isolation:
            text.append(_of_isolation(use.isolation, found.isolated))
    text += _of_the_probe(evidence.probe, found) if evidence.probe else [str(why_no_probe)]
    if isinstance(task, TextTask) and task.giveaway:
        text.append(task.giveaway)
    return sentence, " ".join([opening, *text])


def _of_the_task(evidence: Evidence, found: Findings) -> str:
    evaluation, is_open = evidence.competence.evaluation, found.does_task is None
    if not found.does_task and not evidence.context_matters:
        opening, is_open = "The model gains little or nothing from the context", False
    elif is_open:
        opening = "It is unclear whether the model does the task"
    elif found.does_task:
        opening = "The model does the task"
    else:
        opening = "The model does not do the task, since it "
        if beats_baselines(evidence.competence)[0] is False:
            opening += "gains little or nothing from the context"
        else:
            opening += "does little or no better than guessing"
    score, baseline, low, high = (
        format_score(each, evaluation.metric)
        for each in (evaluation.score, evaluation.context_free, *evaluation.interval)
    )
    score += f" ({low} to {high})" if is_open else ""
    baseline += " without the context"
    if (guessed := evaluation.controls.get(GUESSING)) is not None:
        chance = format_score(guessed, evaluation.metric)
        baseline += f" and {chance} for guessing among the examples' answers"
    return f"{opening}: {_metric(evaluation.metric)} {score}, against {baseline}."


def _of_the_mechanism(name: str, use: Use, found: Findings) -> str:
    """It can stand alone."""
    response = _figure(*use.response)
    if math.isnan(use.response.score):
        return f"Changing {name} changes no right answer, so its use cannot be tested."
    if found.mechanism == "ignored" and use.is_spurious:
        return (
            f"The model ignores {name}, as g does: it moves the answers by {response} of "
            "their spread."
        )
    if use.trace is None or use.write is None or use.das is None:
        return (
            f"The model ignores {name}: when it changes, the answers make {response} of the right "
            "change."
        )
    swap = (
        f"swapping {use.das.rank} direction{'s' * (use.das.rank > 1)} from an episode with other "
        f"examples and another query has {_effect(use.das)}"
    )
    written = _figure(use.write.score, *use.write.interval)
    if found.mechanism == "summary":
        swap += "" if use.das.site == joined(found.sites) else f" at {use.das.site}"
        write = f"and writing another value has an effect of {written}"
        if use.write.score < USED_EFFECT:
            write = f"although writing another value has an effect of only {written}"
        return (
            f"The model infers {name}, keeps it at {joined(found.sites)} and answers from there: "
            f"{swap}, {write}."
        )
    written = f"has an effect of {written}"
    if (beyond := use.write._selected.get(BEYOND)) and not math.isnan(beyond.score):
        written = f"has an effect of {_figure(*beyond.estimate)}"
        if found.mechanism == "evidence" and not beyond.low >= USED_EFFECT:
            share = _figure(*use.write._selected[HALFWAY].estimate)
            written = f"moves a share of {share} of the answers at least half of the way"
        written += " beyond the embedding"
    if found.mechanism == "evidence":
        return (
            f"The model computes a share of {name} on each example, at {joined(found.sites)}, and "
            "its answer gathers the shares: writing another value there "
            f"{written}."
        )
    place = "the examples' tokens" if beyond else str(use.write.site)
    tests = f"writing another value to {place} {written}"
    where = "the swept sites" + ", which leave out part of the model," * _is_partial(use)
    if found.mechanism == "examples":
        return (
            f"The model's answers follow {name}, but by going back to the examples: "
            f"{_share(use.routes.direct)} of the response goes directly from each to the query, no "
            f"few tokens at {where} hold it apart from a finished answer, and {tests}."
        )
    if found.mechanism == "distributed":
        left = use.routes.same_latent if is_kept(use.routes.direct) else use.routes.apart
        return (
            f"The model's answers follow {name} by what the examples tell each other: without "
            f"that, {_share(left)} of the response is left. No few tokens at {where} were found to "
            f"hold it, and {tests}."
        )
    direct = f", of which {_share(use.routes.direct)} is direct" if use.routes.direct else ""
    moves = f"make {response} of the right change"
    if use.is_spurious:
        moves = f"move by {response} of their spread"
    return (
        f"It is open how the model treats {name}: its answers {moves}{direct}. At {use.das.site}, "
        f"{swap}, and {tests}."
    )


def _of_what_is_open(use: Use, found: Findings, is_text: bool) -> str:
    """Why no test was passed, and what would settle it."""
    assert use.write is not None
    routes, more = use.routes, "More episodes (n_episodes=)" + " and longer lists" * is_text
    if is_text and found.does_task is None:  # more episodes only repeat a list's pairs
        return "Longer lists, with more held-out inputs, would settle it."
    if clears(use.response.interval, LEAST_RESPONSE) is False and not use.is_spurious:
        return f"They move by {_figure(*use.movement)} of that change, but not the right way."
    if use.query_knows >= KNOWS_OTHER_ANSWERS:
        return (
            f"The query's own token tells what the model would answer to other queries (R² "
            f"{use.query_knows:.2f}), so it holds the latent in a form that no swap can move."
        )
    if use.candidate and holds_something_else(use):
        site, test = joined(use.candidate.sites), use.candidate.query_test
        if test and use.candidate.write is None and test.readable >= SHOWS_THE_ANSWER:
            return (
                f"But the answer itself can be read at {site} (R² {test.readable:.2f}), so that "
                "swap may only carry an answer. Hooks inside its block, as sites=, may settle it."
            )
        return (
            f"{site} passes on more than an answer, but did not pass for a summary. Hooks inside "
            "its block, as sites=, or more steps (steps=) may settle it."
        )
    if routes.why_not:
        return f"Its routes cannot be cut, since {routes.why_not}."
    if routes.may_be_recurrent:
        return (
            "A state may pass from token to token inside a layer, as in an LSTM, where no cut "
            "reaches it. Hooks at that state, as sites=, would settle it."
        )
    if math.isnan(use.write.controls.get("embedding", 0)) and not math.isnan(use.write.score):
        return "Naming the examples' tokens, with positions= in wrap, would settle it."
    if routes.apart and routes.same_latent and not is_kept(routes.direct):
        return (
            f"If the examples tell each other nothing, {_share(routes.apart)} is left, and the cut "
            f"leaves {_share(routes.same_latent)} even with the same latent. fl.routes shows more."
        )
    more += ", or sites= with the tokens that were not swept," * _is_partial(use)
    return f"{more} would settle it."


def _of_other_routes(use: Use, found: Findings) -> list[str]:
    """Those that the mechanism leaves out, and that carry a fifth of the response."""
    direct, is_apart = use.routes.direct, use.candidate and not use.candidate.is_of_query
    shares = {"goes through the tokens without a role": use.of_no_role}
    if found.mechanism == "summary":
        shares = {}
    if direct and (
        (found.mechanism == "summary" and is_apart)
        or (found.mechanism == "distributed" and not is_kept(use.routes.direct))
    ):
        shares["goes directly from the examples to the query"] = direct.score
    elif direct and found.mechanism != "distributed" and use.of_no_role < SECOND_ROUTE:
        shares["needs what the examples tell each other"] = 1 - direct.score
    return [
        f"There is a second route: {share:.2f} of the response {how}."
        for how, share in shares.items()
        if found.mechanism and share >= SECOND_ROUTE
    ]


def _share(found: Estimate | None) -> str:
    return "an unknown share" if found is None else _figure(*found)


def _is_partial(use: Use) -> bool:
    """Whether the latent's change may pass by the swept sites."""
    return use.is_bypassed or not use.sweeps_all


def _of_the_probe(probe: ProbeResult, found: Findings) -> list[str]:
    def shown(score: float) -> str:
        return format_score(score, probe.metric)

    figures, decodable = f"{_metric(probe.metric)} {shown(probe.score)}", found.decodable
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
    }[found.learned]
    scores = f"{shown(min(untrained))} to {shown(max(untrained))}"
    return [sentence, f"{finding}: untrained copies score {scores}."]


def _of_isolation(result: DASResult, isolated: bool | None) -> str:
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


def _figure(score: float, low: float, high: float) -> str:
    interval = "no interval" if math.isnan(low) else f"{low:z.2f} to {high:z.2f}"
    if high - low > _WIDEST:
        interval = "too uncertain for an interval"
    return "unknown size" if math.isnan(score) else f"{score:z.2f} ({interval})"


def _effect(result: DASResult) -> str:
    if result.effect is None or result.effect_interval is None:
        return f"a score of {result.score:z.2f}, where a true change has {result.ceiling:z.2f}"
    return f"an effect of {_figure(result.effect, *result.effect_interval)}"
