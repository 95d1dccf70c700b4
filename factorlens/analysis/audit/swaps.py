"""The audit's swaps: the smallest subspace that works, and what else it takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from factorlens.analysis.alignment.driver import Aligner
from factorlens.analysis.alignment.pairs import pairs_at
from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.alignment.search import Candidate, Pairs
from factorlens.analysis.alignment.swap import Frame, Swap
from factorlens.analysis.passes import collect
from factorlens.analysis.plan import Plan, ThreeWaySplit
from factorlens.analysis.rerunning.contrast import Contrast
from factorlens.analysis.scoring import Outcome, point_score
from factorlens.core.batch import Answers
from factorlens.core.episodes import Episodes
from factorlens.core.site import AnySite
from factorlens.core.task import Counterfactuals
from factorlens.core.variables import Categorical

COPY_CONTROL = "copying_every_latent"
NO_LEAK = 0.003

_SLACK = 0.05  # of the ceiling: a rank that gains less than this is not needed
_GOOD = 0.75  # of the ceiling: enough for an effect of 0.5, even over a high null
_CONTROLS = ("ceiling", "null", "random_subspace", "no_intervention")
_PAIRS_FOR_A_LEAK = 256


class Leaks(NamedTuple):
    """How far swaps move the answer when only the source's query differs.

    They are shares of how far a true change of the latent moves it.

    Attributes:
        query: For the query itself, swapped in the input.
        subspace: For the subspace that was found.
        interaction: What a swap of all that is free of the query misses of the source's context.
        readable: The R² of the model's answers from a linear readout of the site.
    """

    query: float
    subspace: float
    interaction: float
    readable: float


@dataclass(frozen=True)
class SiteSwaps:
    """Swaps at one site, from sources with other examples and another query.

    Subspaces are fitted to the model's own answers on true counterfactual contexts.
    """

    aligner: Aligner
    contrasts: ThreeWaySplit[Contrast]
    site: AnySite

    @cached_property
    def pairs(self) -> ThreeWaySplit[Pairs]:
        return self.aligner.pairs(self.contrasts, self.site)

    @cached_property
    def ceiling(self) -> float:
        return point_score(str(self.aligner.search.metric), self.pairs.validation.ceiling())

    def sketch(self) -> Candidate:
        """The directions whose swap helps fastest, with no descent from there."""
        fit = self.pairs.fit
        if not fit.frame.width:
            return self._scored(Swap(torch.eye(fit.base.shape[-1], 1)))
        directions = fit.changed_by_the_latent if fit.steepest is None else fit.steepest
        start = directions[:, : self.aligner.default_rank]
        return self._scored(fit.frame.swap(start, start))

    @cached_property
    def without_the_query(self) -> Candidate | None:
        """All that the site holds of the context and not of the query, however it is coded."""
        asked = collect(self.aligner.model, self._asked(self.aligner.plans.fit), [self.site])
        fit = self.pairs.fit
        swap = fit.frame.ignoring(fit.source - asked[self.site], fit.source - fit.base)
        return swap and self._scored(swap)

    @property
    def is_promising(self) -> bool:
        return _validation(self.without_the_query) >= self.ceiling / 2 > 0

    @cached_property
    def ladder(self) -> tuple[list[Candidate], Candidate]:
        """All that were tried, and the best: double the rank while that helps, then halve it."""
        ranks = [2**power for power in range(self.pairs.fit.base.shape[-1].bit_length())]
        tried: dict[int, Candidate] = {}

        def score(place: int) -> float:
            if place not in tried:
                tried[place] = self.aligner.search.try_rank(self.pairs, ranks[place], self.site)
            return _validation(tried[place])

        place = sum(each < self.aligner.default_rank for each in ranks) - 1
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

    def result(self, others: Sequence[Candidate] = ()) -> DASResult:
        tried, chosen = self.ladder
        others = [each for each in others if each.row.site != self.site]
        return self._result([*tried, *others], chosen, {})

    def isolation(self) -> DASResult:
        """At the same site and rank, on pairs that differ in all latents."""
        aligner = self.aligner.with_all_differing()
        # The same seeds give the same bases and targets, whatever the sources differ in.
        sides = zip(self.contrasts, aligner.drawn, strict=True)
        contrasts = ThreeWaySplit(*(old.with_source(new.source, [self.site]) for old, new in sides))
        own = SiteSwaps(aligner, contrasts, self.site)
        chosen = aligner.search.try_rank(own.pairs, self.ladder[1].swap.rank, self.site)
        # The source with the base's query answers as if all its latents had been taken.
        copied = contrasts.test.answers_to(own._asked(aligner.plans.test))
        return own._result([chosen], chosen, {COPY_CONTROL: own.pairs.test.outcome(copied)})

    def leaks(self) -> Leaks | None:
        """There are none where the site holds nothing of the query that the answer reads."""
        aligner, check, chosen = self.aligner, self.contrasts.validation, self.ladder[1]
        asked = self._asked(aligner.plans.validation)[:_PAIRS_FOR_A_LEAK]
        base, source, _ = (each[:_PAIRS_FOR_A_LEAK] for each in check.drawn)
        # With the base's answers as the rivals, whole answers compare with the validation pairs'.
        drawn = Counterfactuals(replace(asked, y_query=base.y_query), source, asked)
        same = Contrast(aligner.model, aligner.scorer, drawn, [self.site])
        pairs = pairs_at(same, self.site)

        def leak(answers: Answers) -> float:
            moved = float(same.distances(answers, same.base.unchanged).mean())
            return moved / check.response() if check.response() else math.nan

        whole = leak(same.base.with_vectors(self.site, pairs.source, settle=False))
        if whole <= NO_LEAK:
            return None
        free = self.without_the_query
        with_context = self.pairs.validation.answers(free and free.swap)[:_PAIRS_FOR_A_LEAK]
        return Leaks(
            query=leak(same.answers_to(source)),
            subspace=leak(pairs.answers(chosen.swap)),
            interaction=leak(with_context),
            readable=self._readable(),
        )

    def _readable(self) -> float:
        y, sides = self.aligner.task.y, []
        for contrast in self.contrasts[:2]:
            answers = contrast.predictions().double().nan_to_num(neginf=-1e4)
            if isinstance(y, Categorical):
                answers = y.unflatten(answers) - y.unflatten(answers).mean(-1, keepdim=True)
            sides.append((contrast.base.vectors(self.site).flatten(1).double(), answers.flatten(1)))
        (vectors, answers), (new_vectors, new_answers) = sides
        to_white = Frame.between(vectors.mean(0).expand_as(vectors), vectors).to_white
        white, new_white = ((each - vectors.mean(0)) @ to_white for each in (vectors, new_vectors))
        weights = torch.linalg.pinv(white) @ (answers - answers.mean(0))
        wanted = new_answers - answers.mean(0)
        return float(1 - (new_white @ weights - wanted).square().sum() / wanted.square().sum())

    def _asked(self, plan: Plan) -> Episodes:
        """The draw's sources again, but asked their bases' queries."""
        return replace(self.aligner.pairing, same_query=True).draw(plan).source

    def _scored(self, swap: Swap) -> Candidate:
        return self.aligner.search.score(self.pairs, swap, self.site)

    def _result(
        self, tried: Sequence[Candidate], chosen: Candidate, further: Mapping[str, Outcome]
    ) -> DASResult:
        search, rank = self.aligner.search, chosen.swap.rank
        controls = {name: search.control(name, self.pairs, rank) for name in _CONTROLS}
        return self.aligner.result(tried, chosen, {**controls, **further})


def _validation(candidate: Candidate | None) -> float:
    score = candidate and candidate.row.validation
    return -math.inf if score is None or math.isnan(score) else score
