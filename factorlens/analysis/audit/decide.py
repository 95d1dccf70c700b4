"""What an audit measures, the thresholds, and the one function that turns both into findings.

Nothing here runs a model. `True` and `False` need a 95% interval on one side of a threshold, and
`None` is open. The search asks some of these rules as it goes, to know when it can stop.
"""

import math
from collections.abc import Sequence
from statistics import mean, stdev
from typing import Literal, NamedTuple

from factorlens.analysis.das.subspace import DASResult
from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.evaluate import EvaluationResult
from factorlens.analysis.probing.probe import ProbeResult
from factorlens.analysis.trace import MOST, EffectMap
from factorlens.analysis.write import BEYOND, HALFWAY
from factorlens.core.site import Site, members

Mechanism = Literal["summary", "evidence", "examples", "distributed", "ignored"]

LEAST_GAIN = 0.1  # of the way from a baseline to a perfect score
LEAST_RESPONSE = 0.1  # of the right change of the answers
LEAST_MOVEMENT = 0.01  # where g ignores the latent: of how far two episodes' answers are apart
MOST_KEPT = 0.65  # of the response; a regression that a cut reduces to its mean answer keeps half
HALF = 0.5  # the interval of what a cut keeps must lie above it, or below
SECOND_ROUTE = 0.2  # of the response, from which the text mentions it
KNOWS_OTHER_ANSWERS = 0.95  # the R² at which the query's own token holds the latent
USED_EFFECT = 0.5  # of a swap or a write
MOST_PAIRS = 0.7  # whose answers a write moves at least half of the way
NO_MOVEMENT = 0.003  # of the response: less is rounding
MOST_OF_THE_QUERY = 1 / 3  # of the response, that a swap of a summary may carry of a query
SHOWS_THE_ANSWER = 0.99  # the R² of a linear readout
ISOLATED_EFFECT = 0.8
LEAST_HARM_OF_COPYING = 0.05  # of the ceiling
DECODABLE_MARGIN = 0.1  # of the way from the shuffled labels' score to 1
# Of what the untrained copies gain on chance, in the logarithm of the error. Wrong classes die out
# faster than a squared error shrinks, so the copies' accuracies lie further apart on that scale.
LEARNED_MARGINS = {"r2": 1 / 3, "accuracy": 1.0}
LEARNED_LEAST_MARGIN = 0.1  # of the error that is then left
N_UNTRAINED = 5

COPY_CONTROL = "copying_every_latent"

_IS_USED = {"summary": True, "evidence": True, "examples": False, "ignored": False}
_ROUNDING = 1e-4  # a model that is the baseline may round better than it in every episode
_LEAST_ERROR = 1e-3


class Competence(NamedTuple):
    """How far the model gets towards a perfect score, from baselines that infer nothing.

    Attributes:
        over_guessing: On texts, from picking one of the examples' answers unasked.
        is_last_try: Whether there will be no larger sample.
    """

    evaluation: EvaluationResult
    over_no_context: Estimate
    over_guessing: Estimate | None
    is_text: bool
    is_last_try: bool


class QueryTest(NamedTuple):
    """How far swaps at a site move the answer when only the source's query differs.

    A site that holds just the latent is not moved by that. These are shares of the response.

    Attributes:
        in_the_input: For the query itself, swapped in the input.
        in_the_subspace: For the subspace that was found.
        interaction: What a swap of all that is free of the query misses of the source's context.
        readable: The R² of the model's answers from a linear readout of the site.
        is_last_layer: Whether no layer comes after the site.
    """

    in_the_input: float
    in_the_subspace: float
    interaction: float
    readable: float
    is_last_layer: bool


class Candidate(NamedTuple):
    """A few tokens that may be a summary, and what the tests there gave.

    Attributes:
        query_test: `None` if they hold nothing of the query that the answer reads.
        write: `None` if they were found to hold a finished answer.
        is_of_query: Whether they are all the query's own.
    """

    sites: tuple[Site, ...]
    das: DASResult
    query_test: QueryTest | None
    write: EffectMap | None
    is_of_query: bool


class RouteTests(NamedTuple):
    """What is left of the response when the latent cannot take some routes.

    Attributes:
        why_not: The reason, if no route can be cut. All the rest is then `None`.
        direct: When it may pass only from each example to the query.
        apart: When it may take any route but that from one example to another.
        same_latent: After the first cut, made from an episode with the same latent.
        may_be_recurrent: Whether a state may pass from token to token where no cut reaches it.
    """

    why_not: str | None = None
    direct: Estimate | None = None
    apart: Estimate | None = None
    same_latent: Estimate | None = None
    may_be_recurrent: bool = False


class Use(NamedTuple):
    """What the interventions found of one latent. With no response, there are none.

    Attributes:
        response: How much of the right change of the answers the model makes.
        movement: How far its answers move, rightly or not, as a share of that change.
        is_spurious: Whether g ignores the latent. The model's own answers then stand for the right
            ones, and both figures are shares of how far two episodes' answers are apart.
        routes: What cuts between tokens left.
        of_no_role: The trace's effect at all the tokens without a role, in all layers.
        query_knows: If the query's token passes the change on before it has the answer: how well it
            tells what the model would answer to other queries, beyond what its own answer does.
        candidate: The first summary that held, or the nearest miss.
        write: At the summary or, without one, at the examples' tokens.
        das: Where the latent was found or, failing that, where the trace points.
        isolation: The same on pairs that differ in all latents, if there are others.
        sweeps_all: Whether the sites are the default ones.
    """

    response: Estimate
    movement: Estimate
    is_spurious: bool
    routes: RouteTests = RouteTests()
    of_no_role: float = 0.0
    query_knows: float = 0.0
    candidate: Candidate | None = None
    write: EffectMap | None = None
    das: DASResult | None = None
    isolation: DASResult | None = None
    trace: EffectMap | None = None
    sweeps_all: bool = True

    @property
    def is_bypassed(self) -> bool:
        """Whether the latent's change gets past the swept tokens of some layer."""
        return self.trace is not None and not self.trace.to_map().max(axis=1).min() >= MOST


class Evidence(NamedTuple):
    """All that was measured of one latent.

    Attributes:
        context_matters: Whether any audited latent changes a right answer. If none does, even a
            perfect model may gain nothing from the context.
        use: `None` if the task has no counterfactuals for the latent.
        has_others: Whether other latents stay put when this one is swapped.
    """

    competence: Competence
    context_matters: bool
    use: Use | None
    has_others: bool
    probe: ProbeResult | None


class Findings(NamedTuple):
    """`Verdict` describes these."""

    does_task: bool | None
    mechanism: Mechanism | None
    sites: tuple[Site, ...]
    used: bool | None
    spurious: bool | None
    isolated: bool | None
    decodable: bool | None
    learned: bool | None


def decide(evidence: Evidence) -> Findings:
    """From the task, to the mechanism, to how the latent is represented."""
    use, probe, beats = evidence.use, evidence.probe, beats_baselines(evidence.competence)
    does_task = False if False in beats else None if None in beats else True
    if not does_task and not evidence.context_matters:
        does_task = None

    mechanism = mechanism_of(use) if use else None
    # A model that follows a spurious latent may fail the task for that very reason.
    if use and not (does_task or use.is_spurious or mechanism == "ignored"):
        mechanism = None
    used = _IS_USED.get(mechanism or "")
    spurious = use and use.is_spurious and responds(use)

    isolated = None
    if use and used is False and evidence.has_others:
        isolated = False
    elif use and use.isolation and used:
        isolated = is_isolated(use.isolation)
    sites = sites_of_use(use) if use and used else ()
    decodable, learned = (is_decodable(probe), is_learned(probe)) if probe else (None, None)
    return Findings(does_task, mechanism, sites, used, spurious, isolated, decodable, learned)


def beats_baselines(found: Competence) -> list[bool | None]:
    """First the answer without a context, and then guessing, where that is a baseline."""

    def beats(gain: Estimate, must_be_large: bool) -> bool | None:
        # A list's answers can all be known, so a few lucky ones are not doing the task.
        if gain.high < LEAST_GAIN and (must_be_large or not gain.low > _ROUNDING):
            return False
        return True if gain.low > _ROUNDING else None

    gains = [found.over_no_context, *filter(None, [found.over_guessing])]
    clear = [beats(gains[0], must_be_large=found.is_text)]
    clear += [beats(each, must_be_large=True) for each in gains[1:]]
    if found.is_last_try and False not in clear:
        return [own if e.score > _ROUNDING else False for own, e in zip(clear, gains, strict=True)]
    return clear


def responds(use: Use) -> bool | None:
    """Whether the answers follow the latent. They do not if they do not even move with it."""
    if use.is_spurious:
        return clears(use.movement.interval, LEAST_MOVEMENT)
    follows = clears(use.response.interval, LEAST_RESPONSE)
    if follows is False:
        return None if clears(use.movement.interval, LEAST_RESPONSE) is not False else False
    return use.response.low > 0 or None


def mechanism_of(use: Use) -> Mechanism | None:
    """The first whose test is passed. None is named merely because the others failed."""
    if (follows := responds(use)) is False:
        return "ignored"
    if not follows or use.write is None:
        return None
    summary = is_summary(use.candidate) if use.candidate else False
    if summary:
        return "summary"
    gathers, routes = is_gathered(use.write), use.routes
    is_nowhere = summary is False and not holds_something_else(use)
    if is_nowhere and is_conferred(routes, gathers):
        return "distributed"
    if gathers:
        return "evidence"
    survives = (
        is_kept(routes.direct) and is_kept(routes.same_latent) and not routes.may_be_recurrent
    )
    return "examples" if is_nowhere and gathers is False and survives else None


def holds_something_else(use: Use) -> bool:
    """Whether a few tokens hold more than an answer, although they did not pass for a summary."""
    if (found := use.candidate) is None:
        return False
    if found.write is not None and not found.is_of_query:
        return True
    # An answer that is the sum of the query's part and the latent itself can be swapped like one.
    test = found.query_test
    is_movable = test is not None and test.in_the_subspace <= NO_MOVEMENT * 10
    is_movable = is_movable and clears(found.das.effect_interval, USED_EFFECT) is True
    return is_movable or use.query_knows >= KNOWS_OTHER_ANSWERS


def is_kept(left: Estimate | None) -> bool:
    """Whether a cut leaves most of the response."""
    return left is not None and left.score >= MOST_KEPT and left.low >= HALF


def is_conferred(routes: RouteTests, is_written: bool | None) -> bool:
    """Whether the answers need what the examples tell each other, of their outputs or inputs.

    A cut also mixes two episodes, which may do harm by itself. So it counts only beside another
    cut that leaves more, or a write to the examples' tokens that works.
    """
    _, direct, apart, same_latent, _ = routes
    if direct is None or apart is None or same_latent is None:
        return False
    if is_kept(direct):
        return same_latent.score < MOST_KEPT and same_latent.high < direct.low
    return apart.high < HALF and (same_latent.low > direct.high or is_written is True)


def sites_of_use(use: Use) -> tuple[Site, ...]:
    """Where the interventions found the latent, whether or not the model does the task."""
    mechanism = mechanism_of(use)
    if mechanism == "summary" and use.candidate:
        return use.candidate.sites
    written = use.write.site if use.write else None
    return members(written) if mechanism == "evidence" and written else ()


def is_summary(found: Candidate) -> bool | None:
    """A swap shows it by itself. Otherwise it takes two of three weaker signs."""
    if found.write is None:
        return False
    das, has_no_query = found.das, found.query_test is None
    by_swap = clears(das.effect_interval, USED_EFFECT)
    by_write = clears(found.write.interval, USED_EFFECT)
    ceiling = das.controls["ceiling"]
    share = das.effect if das.effect is not None else das.score / ceiling if ceiling > 0 else 0
    if by_swap or sum([share >= USED_EFFECT, by_write is True, has_no_query]) >= 2:
        return True
    return None if by_swap is None or (has_no_query and by_write is None) else False


def is_an_answer(test: QueryTest) -> bool:
    """Whether a swap there works, if it does, by carrying the answer to the source's query."""
    if test.readable >= SHOWS_THE_ANSWER:
        # Only a sum of the context's part and the query's is an answer and a summary at once.
        return test.interaction > NO_MOVEMENT or test.is_last_layer
    return test.in_the_subspace > MOST_OF_THE_QUERY * min(1, test.in_the_input)


def is_gathered(write: EffectMap) -> bool | None:
    """Whether writing to the examples' tokens does what writing to the embedding does not."""
    if BEYOND not in write._selected:
        return False
    beyond, halfway = (write._selected[name].estimate for name in (BEYOND, HALFWAY))
    if math.isnan(beyond.score):  # with no embedding to compare with, only a failure says anything
        return False if clears(write.interval, USED_EFFECT) is False else None
    signs = [clears(beyond.interval, USED_EFFECT), clears(halfway.interval, MOST_PAIRS)]
    return True if any(signs) else None if None in signs else False


def is_isolated(result: DASResult) -> bool | None:
    """It is open where taking the other latents along would do nearly as well."""
    isolated = clears(result.effect_interval, ISOLATED_EFFECT)
    copying, ceiling = result.controls[COPY_CONTROL], result.controls["ceiling"]
    can_tell = ceiling - copying >= LEAST_HARM_OF_COPYING * ceiling
    beats_copying = can_tell and result.score >= (copying + ceiling) / 2
    return None if isolated and not beats_copying else isolated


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


def clears(interval: tuple[float, float] | None, threshold: float) -> bool | None:
    """True if the interval lies above the threshold, False if below, and otherwise `None`."""
    if interval is None or not (interval[0] >= threshold or interval[1] < threshold):
        return None
    return interval[0] >= threshold


def _chance(probe: ProbeResult) -> float:
    return max(probe.controls["shuffled_labels"], probe.controls["constant"], 0.0)


def _level(score: float) -> float:
    """On a scale where scores do not bunch up as they near 1."""
    return -math.log(max(1 - score, _LEAST_ERROR))
