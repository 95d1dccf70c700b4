"""The audit's interventions for one latent: is there a response, and what holds the latent?"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from statistics import median

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.audit.decide import (
    COPY_CONTROL,
    LEAST_RESPONSE,
    NO_MOVEMENT,
    Candidate,
    QueryTest,
    RouteTests,
    Use,
    is_an_answer,
    is_gathered,
    is_kept,
    is_summary,
    mechanism_of,
    responds,
)
from factorlens.analysis.audit.measure import Budget, measure_response
from factorlens.analysis.das.das import LatentSearch, Tried
from factorlens.analysis.das.fitting import Frame, Pairs, Swap
from factorlens.analysis.das.subspace import DASResult
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.metrics import Outcome, effect
from factorlens.analysis.engine.plan import Plan, ThreeWaySplit
from factorlens.analysis.engine.runner import collect, predict
from factorlens.analysis.engine.scorers import WholeAnswers
from factorlens.analysis.routes import AttentionCuts, TokenExchange
from factorlens.analysis.token_groups import TokenGroups, spliced, token_name
from factorlens.analysis.trace import Cell, EffectMap, FewTokens, Tracer
from factorlens.analysis.write import LatentWriter
from factorlens.core.batch import Answers
from factorlens.core.episodes import Episodes
from factorlens.core.site import AnySite, joined, members
from factorlens.core.task import Counterfactuals, Task
from factorlens.core.variables import Categorical

_MOST_CANDIDATES = 4
_SLACK = 0.05  # of the ceiling: a rank that gains less than this is not needed
_GOOD = 0.75  # of the ceiling: enough for an effect of 0.5, even over a high null
_CONTROLS = ("ceiling", "null", "random_subspace", "no_intervention")
_PAIRS_FOR_THE_QUERY = 256
_N_QUERIES = 5


@dataclass(frozen=True)
class Interventions:
    """The trace points to a few tokens, and swaps and writes test them. Then come the examples'."""

    latent: LatentSearch
    budget: Budget
    groups: TokenGroups

    def measure(self, fails_the_task: bool) -> Use:
        latent, usual = self.latent, [layer.usual for layer in self.groups.layers]
        latent.check_room(usual)
        test = latent.contrasts(usual).test
        use = measure_response(test, latent.pairing, self.budget.plan)
        is_moot = fails_the_task and not use.is_spurious
        if responds(use) is False or math.isnan(use.response.score) or is_moot:
            return use
        if use.is_spurious:
            own = replace(latent.pairing, answer=partial(predict, latent.model, latent.plan.task))
            self = replace(self, latent=(latent := replace(latent, pairing=own)))
            test = latent.contrasts(usual).test

        few = test.of_rows(slice(self.budget.n_cut))
        cuts: AttentionCuts | TokenExchange = AttentionCuts(few, self.groups)
        if cuts.why_not:
            cuts = TokenExchange(few, self.budget.plan, self.groups)
        routes = RouteTests(cuts.why_not, None if cuts.why_not else cuts.direct())
        found, swaps, guesses = self._find_summary(usual, test, is_kept(routes.direct))
        if found and swaps and is_summary(found):
            write, das, traced = found.write, found.das, joined(found.sites)
        else:
            write = self._write_to_examples(found)
            gathers = is_gathered(write)
            traced = write.site if gathers and write.site else self._tracer.best_site()
            if is_kept(routes.direct) and isinstance(cuts, TokenExchange):
                routes = routes._replace(may_be_recurrent=cuts.may_be_recurrent())
            if not cuts.why_not:
                apart = routes.direct if is_kept(routes.direct) else cuts.apart()
                routes = routes._replace(apart=apart, same_latent=cuts.direct(same_latent=True))
            if found and swaps and not gathers:
                das = found.das
            else:
                swaps = SiteSwaps(latent, latent.contrasts([traced]), traced)
                das = swaps.result(guesses)
        isolation = swaps.isolation() if latent.pairing.leaves_others(latent.plan.task) else None
        del swaps, test, few, cuts  # and their activations, before the map's are kept
        tracer = Tracer.of(latent.contrasts().test, self.groups, self.budget.n_traced)
        trace = tracer.map(latent.plan, latent.pairing.latent, traced)
        use = use._replace(candidate=found, write=write, das=das, isolation=isolation, trace=trace)
        use = use._replace(routes=routes, sweeps_all=self.groups.is_default)
        if no_role := [site for layer in self.groups.layers for site in layer.apart]:
            use = use._replace(of_no_role=tracer.effect(joined(no_role)))
        if mechanism_of(use) == "examples" and found and found.is_of_query:
            use = use._replace(query_knows=self._query_knows(found))
        return use

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer.of(self.latent.contrasts().validation, self.groups, self.budget.n_traced)

    def _query_knows(self, found: Candidate) -> float:
        """Every context is asked the same few queries, so however a query encodes it is undone."""
        latent, site = self.latent, joined(found.sites)
        episodes, n = latent.drawn.fit.base[: _PAIRS_FOR_THE_QUERY * 2], latent.plan.n_context
        queries = (episodes[[row] * len(episodes)] for row in range(_N_QUERIES))
        asked = [spliced(episodes, each, [n]) for each in queries]
        task, halves = latent.plan.task, torch.arange(len(episodes)).chunk(2)
        answers = [_centred(task, predict(latent.model, task, each)) for each in asked]

        def knows(number: int) -> float:
            own, wanted = answers[number], torch.cat(answers[:number] + answers[number + 1 :], 1)
            vectors = collect(latent.model, asked[number], [site])[site].flatten(1)
            if isinstance(task.y, Categorical):
                own = torch.cat([own, task.y.unflatten(own).softmax(-1).flatten(1)], 1)
            by_site, by_answer = (
                _r2(*((e[rows], wanted[rows]) for rows in halves)) for e in (vectors, own)
            )
            return float(effect(torch.tensor(by_site), null=by_answer, least_room=LEAST_RESPONSE))

        return median(map(knows, range(_N_QUERIES)))

    def _find_summary(
        self, usual: Sequence[AnySite], test: Contrast, is_direct: bool
    ) -> tuple[Candidate | None, "SiteSwaps | None", list[Tried]]:
        """The first few tokens that hold the latent or the nearest miss, and their swaps.

        Last come first guesses at the usual sites, for comparison.
        """
        places = self._places(is_direct)
        first = next(places, None)
        contrasts = self.latent.contrasts()._replace(test=test)
        contrasts = contrasts.map(lambda each: each.at([*usual, *([first[1]] if first else [])]))
        guesses = [SiteSwaps(self.latent, contrasts, site).first_guess() for site in usual]
        if first is None:
            return None, None, guesses
        swaps = SiteSwaps(self.latent, contrasts, first[1])
        tested = [(self._test(first[0], swaps, guesses), swaps)]
        if rest := [] if is_summary(tested[0][0]) else list(places):
            contrasts = contrasts.map(lambda each: each.at([site for _, site in rest]))
        for tokens, site in rest:
            swaps = SiteSwaps(self.latent, contrasts, site)
            goes_on = len(tested) < _MOST_CANDIDATES and not is_summary(tested[-1][0])
            if goes_on and swaps.is_promising:
                tested.append((self._test(tokens, swaps, guesses), swaps))
        found, swaps = min(tested, key=lambda each: [True, None, False].index(is_summary(each[0])))
        return found, swaps, guesses

    def _places(self, is_direct: bool) -> Iterator[tuple[FewTokens, AnySite]]:
        """Each with what to swap: first its own tokens, and then also those needed to read them."""
        found = self._tracer.few_tokens()
        first = [*islice(found, 1)]
        # Only what the examples tell each other can put the latent on one of them.
        if not is_direct and all(each.is_of_query for each in first):
            first[:0] = filter(None, [self._tracer.moving_token()])
        for tokens in chain(first, found):
            yield tokens, tokens.site
            pools = (tokens.layer.apart, tokens.layer.fixed)
            unmoved = dict.fromkeys(tuple(filter(self._tracer.is_unmoved, each)) for each in pools)
            yield from ((tokens, joined([*tokens.sites, *keys])) for keys in unmoved if keys)

    def _test(self, tokens: FewTokens, swaps: "SiteSwaps", guesses: Sequence[Tried]) -> Candidate:
        das, query_test = swaps.result(guesses), swaps.query_test(self.groups.is_last(tokens.site))
        found = Candidate(tuple(tokens.sites), das, query_test, None, tokens.is_of_query)
        if query_test and is_an_answer(query_test):
            return found
        writer = self._writer(self._few_cells(found), swaps.contrasts.test)
        return found._replace(write=writer.map(tokens.site))

    def _write_to_examples(self, found: Candidate | None) -> EffectMap:
        """The selected site is the best of the examples' tokens, if any were swept."""
        cells = [
            (name, site)
            for layer in self.groups.layers
            for name, site in (*layer.groups.items(), *layer.unions().items())
            if layer.grows(site) and not set(members(site)) & set(layer.fixed)
        ]
        others = self._few_cells(found)
        writer = self._writer([*cells, *others])
        return writer.map(writer.choose([site for _, site in cells or others]))

    def _writer(self, cells: Sequence[Cell], test: Contrast | None = None) -> LatentWriter:
        """On fewer pairs than DAS gets, since it only estimates means."""
        latent, half = self.latent, self.budget.fitting.n_episodes // 2
        sizes = zip(latent.drawn, (half, half // 2, half), strict=True)
        drawn = ThreeWaySplit(*(Counterfactuals(*(e[:n] for e in pairs)) for pairs, n in sizes))
        test = test or Contrast(latent.model, latent.scorer, drawn.test)
        return LatentWriter(test, latent.plan, latent.pairing.latent, drawn, self.groups, cells)

    def _few_cells(self, found: Candidate | None) -> list[Cell]:
        """Each layer's usual site, and the candidate's."""
        names = {s: name for layer in self.groups.layers for name, s in layer.groups.items()}
        sites = [layer.usual for layer in self.groups.layers if layer.fixed]
        chosen = dict.fromkeys([*sites, *([joined(found.sites)] if found else [])])
        return [(names.get(site) or token_name(site), site) for site in chosen]


@dataclass(frozen=True)
class SiteSwaps:
    """Swaps at one site, from sources with other examples and another query.

    Subspaces are fitted to the model's own answers on true counterfactual contexts.
    """

    latent: LatentSearch
    contrasts: ThreeWaySplit[Contrast]
    site: AnySite

    @cached_property
    def pairs(self) -> ThreeWaySplit[Pairs]:
        return self.latent.pairs(self.contrasts, self.site)

    @cached_property
    def ceiling(self) -> float:
        return self.latent.search.metric.score(self.pairs.validation.ceiling())

    def first_guess(self) -> Tried:
        """The directions whose swap helps fastest, with no descent from there."""
        fit = self.pairs.fit
        if not fit.frame.width:
            return self._scored(Swap(torch.eye(fit.base.shape[-1], 1)))
        directions = fit.changed_by_the_latent if fit.steepest is None else fit.steepest
        start = directions[:, : self.latent.default_rank]
        return self._scored(fit.frame.swap(start, start))

    @cached_property
    def without_the_query(self) -> Tried | None:
        """All that the site holds of the context and not of the query, however it is coded."""
        asked = collect(self.latent.model, self._asked(self.latent.plans.fit), [self.site])
        fit = self.pairs.fit
        swap = fit.frame.ignoring(fit.source - asked[self.site], fit.source - fit.base)
        return None if swap is None else self._scored(swap)

    @property
    def is_promising(self) -> bool:
        return _validation(self.without_the_query) >= self.ceiling / 2 > 0

    @cached_property
    def ranks_tried(self) -> tuple[list[Tried], Tried]:
        """All that were tried, and the best: double the rank while that helps, then halve it."""
        ranks = [2**power for power in range(self.pairs.fit.base.shape[-1].bit_length())]
        tried: dict[int, Tried] = {}

        def score(place: int) -> float:
            if place not in tried:
                tried[place] = self.latent.search.try_rank(self.pairs, ranks[place], self.site)
            return _validation(tried[place])

        place = sum(each < self.latent.default_rank for each in ranks) - 1
        slack = _SLACK * abs(self.ceiling)
        while score(place) < self.ceiling - slack and place + 1 < len(ranks):
            if score(place + 1) <= score(place) + slack:
                break
            place += 1
        enough = min(self.ceiling, score(place)) - slack
        while place and score(place - 1) >= enough:
            place -= 1
        found = [tried[each] for each in sorted(tried)]
        if score(place) < _GOOD * self.ceiling:
            whole = self.without_the_query
            if whole and _validation(whole) > score(place) + slack:
                return [*found, whole], whole
        return found, tried[place]

    def result(self, others: Sequence[Tried] = ()) -> DASResult:
        tried, chosen = self.ranks_tried
        others = [each for each in others if each.row.site != self.site]
        return self._result([*tried, *others], chosen, {})

    def isolation(self) -> DASResult:
        """At the same site and rank, on pairs that differ in all latents."""
        latent = self.latent.with_all_differing()
        # The same seeds give the same bases and targets, whatever the sources differ in.
        sides = zip(self.contrasts, latent.drawn, strict=True)
        contrasts = ThreeWaySplit(*(old.with_source(new.source, [self.site]) for old, new in sides))
        own = SiteSwaps(latent, contrasts, self.site)
        chosen = latent.search.try_rank(own.pairs, self.ranks_tried[1].swap.rank, self.site)
        # The source with the base's query answers as if all its latents had been taken.
        copied = contrasts.test.runner(own._asked(latent.plans.test)).unchanged
        return own._result([chosen], chosen, {COPY_CONTROL: own.pairs.test.outcome(copied)})

    def query_test(self, is_last_layer: bool) -> QueryTest | None:
        """There is none where the site holds nothing of the query that the answer reads."""
        latent, check, chosen = self.latent, self.contrasts.validation, self.ranks_tried[1]
        asked = self._asked(latent.plans.validation)[:_PAIRS_FOR_THE_QUERY]
        base, source, _ = (each[:_PAIRS_FOR_THE_QUERY] for each in check.drawn)
        # With the base's answers as the rivals, whole answers compare with the validation pairs'.
        drawn = Counterfactuals(replace(asked, y_query=base.y_query), source, asked)
        same = Contrast(latent.model, latent.scorer, drawn, [self.site])
        pairs = Pairs.at(self.site, same)

        def moves(answers: Answers) -> float:
            return check.share(same.moved(answers))

        if moves(same.base.patched(self.site, pairs.source, settle=False)) <= NO_MOVEMENT:
            return None
        free = self.without_the_query
        with_context = self.pairs.validation.answers(free and free.swap)[:_PAIRS_FOR_THE_QUERY]
        return QueryTest(
            in_the_input=moves(same.runner(source).unchanged),
            in_the_subspace=moves(pairs.answers(chosen.swap)),
            interaction=moves(with_context),
            readable=self._readable(),
            is_last_layer=is_last_layer,
        )

    def _readable(self) -> float:
        task, sides = self.latent.plan.task, []
        for contrast in self.contrasts[:2]:
            answers = contrast.base.unchanged
            if isinstance(contrast.scorer, WholeAnswers):  # which are grades
                answers = predict(contrast.model, task, contrast.drawn.base)
            sides.append((contrast.base.vectors(self.site).flatten(1), _centred(task, answers)))
        return _r2(*sides)

    def _asked(self, plan: Plan) -> Episodes:
        """The draw's sources again, but asked their bases' queries."""
        return replace(self.latent.pairing, same_query=True).draw(plan).source

    def _scored(self, swap: Swap) -> Tried:
        return self.latent.search.try_swap(self.pairs, swap, self.site)

    def _result(
        self, tried: Sequence[Tried], chosen: Tried, further: Mapping[str, Outcome]
    ) -> DASResult:
        search = self.latent.search
        controls = {name: search.control(name, self.pairs, chosen.swap) for name in _CONTROLS}
        return self.latent.result(tried, chosen, {**controls, **further})


def _centred(task: Task, answers: Answers) -> Float[Tensor, "batch width"]:
    """Logits less their mean, which tells nothing."""
    answers = task.y.unflatten(answers.double().nan_to_num(neginf=-1e4))
    is_logit = isinstance(task.y, Categorical)
    return (answers - answers.mean(-1, keepdim=True) if is_logit else answers).flatten(1)


def _r2(fit: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor]) -> float:
    """Of least squares from the first of each pair to the second."""
    vectors, answers, new_vectors, new_answers = (each.double() for each in (*fit, *test))
    to_white = Frame.between(vectors.mean(0).expand_as(vectors), vectors).to_white
    white, new_white = ((each - vectors.mean(0)) @ to_white for each in (vectors, new_vectors))
    weights = torch.linalg.pinv(white) @ (answers - answers.mean(0))
    wanted = new_answers - answers.mean(0)
    return float(1 - (new_white @ weights - wanted).square().sum() / wanted.square().sum())


def _validation(candidate: Tried | None) -> float:
    score = candidate and candidate.row.validation
    return -math.inf if score is None or math.isnan(score) else score
