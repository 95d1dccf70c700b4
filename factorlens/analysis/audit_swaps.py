"""The audit's interchange interventions: whether a latent is used, where, and at what rank."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from factorlens.analysis.activations import BATCH_SIZE, placed, predict
from factorlens.analysis.answers import outcome_of
from factorlens.analysis.das import default_rank
from factorlens.analysis.das_pairs import Pairing, pairs_by_site
from factorlens.analysis.das_result import DASResult, das_result
from factorlens.analysis.interchange import Basis, Candidate, Pairs, Search, interchange
from factorlens.analysis.metrics import Estimate, bootstrap, point_score, summarise
from factorlens.analysis.result import best_index
from factorlens.analysis.splitting import Parts, Request
from factorlens.analysis.subspace import Subspace
from factorlens.analysis.verdict import USED_EFFECT, responds
from factorlens.core.latents import leaves_others, parts_to_swap
from factorlens.core.protocol import Model, NoSuchRoleError
from factorlens.core.site import Site
from factorlens.core.task import Counterfactuals

_RANKS = (1, 2, 4, 8, 16)
_SLACK = 0.05  # of the ceiling: a rank that gains less than this is not needed
_CONSTANT = 0.01  # of the mean variance
_HARMLESS = 0.002  # of the loss without an intervention
_SCOUTING_SHARE = 3  # choosing a site takes a third of the steps of a fit


class Swaps(NamedTuple):
    response: Estimate
    has_others: bool
    das: DASResult | None = None
    isolation: DASResult | None = None


@dataclass(frozen=True)
class SwapAudit:
    """Subspaces are fitted to the model's own answers, so no dormant direction can help them.

    Attributes:
        sites: The user's, or `None` for the model's own, and then its label tokens if need be.
    """

    model: Model
    pairing: Pairing
    wanted: Parts[Request]
    search: Search
    sites: Sequence[Site] | None

    def run(self) -> Swaps:
        task = self.pairing.task
        parts = parts_to_swap(self.pairing.latent, task.latents, task.swap_together)
        has_others, test = leaves_others(parts, task.latents), self.pairing.draw(self.wanted.test)
        response = self._response(test)
        if responds(response) is False or math.isnan(response.score):
            return Swaps(response, has_others)
        drawn = Parts(
            self.pairing.draw(self.wanted.fit), self.pairing.draw(self.wanted.validation), test
        )
        found = self._find(drawn, default_rank(parts))
        return Swaps(response, has_others, found, self._isolate(found) if has_others else None)

    def _response(self, drawn: Counterfactuals) -> Estimate:
        """What a true change of the latent gains the model, as a share of what it gains g."""
        task, sides = self.pairing.task, (drawn.target, drawn.base)
        model, exact = (
            bootstrap("accuracy_gain", outcome_of(task, after, drawn.target, before))
            for after, before in (
                [predict(self.model, task, each) for each in sides],
                [task.y.encode(each.y_query) for each in sides],
            )
        )
        return summarise(model / exact)

    def _find(self, drawn: Parts[Counterfactuals], rank: int) -> DASResult:
        search, steps = self.search, self.search.settings.steps
        brief = replace(search.settings, steps=max(1, steps // _SCOUTING_SHARE))
        pairs: dict[Site, Parts[Pairs]] = {}
        scouted: list[Candidate] = []
        for sites in self._stages(drawn.test):
            pairs |= self._pairs(drawn, sites)
            scouted += [
                replace(search, settings=brief).try_rank(
                    pairs[site], min(rank, _cap(pairs[site])), site
                )
                for site in sites
            ]
            ceiling = point_score(str(search.metric), pairs[sites[0]].validation.ceiling())
            if max(map(_validation, scouted)) >= USED_EFFECT * ceiling:
                break
        site = list(pairs)[best_index([each.row for each in scouted])]
        ladder, chosen = self._climb(pairs[site], site, rank, ceiling)
        others = [each for each in scouted if each.row.site != site]
        return self._result(self.pairing, pairs[site], chosen, ladder + others, others)

    def _isolate(self, found: DASResult) -> DASResult:
        assert found.site is not None
        pairing = replace(self.pairing, differ="all")
        pairs = self._pairs(self.wanted.map(pairing.draw), [found.site])[found.site]
        chosen = self._fit(pairs, found.rank, found.site)
        return self._result(pairing, pairs, chosen, [chosen], [])

    def _climb(
        self, pairs: Parts[Pairs], site: Site, start: int, ceiling: float
    ) -> tuple[list[Candidate], Candidate]:
        """Double the rank while that helps, then halve it while that is enough."""
        ranks = [each for each in _RANKS if each <= _cap(pairs)]
        tried: dict[int, Candidate] = {}

        def score(place: int) -> float:
            if place not in tried:
                tried[place] = self._fit(pairs, ranks[place], site)
            return _validation(tried[place])

        place, slack = sum(each <= start for each in ranks) - 1, _SLACK * abs(ceiling)
        while score(place) < ceiling - slack and place + 1 < len(ranks):
            if score(place + 1) <= score(place) + slack:
                break
            place += 1
        enough = min(ceiling, score(place)) - slack
        while place and score(place - 1) >= enough:
            place -= 1
        return [tried[each] for each in sorted(tried)], tried[place]

    def _fit(self, pairs: Parts[Pairs], rank: int, site: Site) -> Candidate:
        basis = self.search.fit(pairs.fit, rank)
        trimmed, check = _without_constant_directions(basis, pairs.fit), pairs.validation
        rows = torch.arange(min(len(check.base), BATCH_SIZE))
        base, source = check.base[rows], check.source[rows]
        patches = [interchange(base, source, basis), interchange(base, source, trimmed), base]
        before, after, unchanged = (check.loss(check.run(each, rows), rows) for each in patches)
        is_harmless = after - before <= _HARMLESS * unchanged
        return self.search.score(pairs, trimmed if is_harmless else basis, site)

    def _stages(self, drawn: Counterfactuals) -> list[list[Site]]:
        if self.sites is not None:
            return [placed(self.model, self.sites, drawn.base)]
        usual, at_labels = placed(self.model, self.model.default_sites(), drawn.base), []
        in_blocks = [site for site in usual if site.layer is not None]
        for site in in_blocks[:-1]:  # no query reads the last block's other tokens
            with suppress(NoSuchRoleError):
                at_labels += placed(self.model, [replace(site, position="y")], drawn.base)
        return [usual, at_labels] if at_labels else [usual]

    def _pairs(
        self, drawn: Parts[Counterfactuals], sites: Sequence[Site]
    ) -> dict[Site, Parts[Pairs]]:
        task = self.pairing.task
        by_part = drawn.map(lambda each: pairs_by_site(self.model, task, each, sites, "model"))
        return {site: Parts(*(each[site] for each in by_part)) for site in sites}

    def _result(
        self,
        pairing: Pairing,
        pairs: Parts[Pairs],
        chosen: Candidate,
        tried: Sequence[Candidate],
        elsewhere: Sequence[Candidate],
    ) -> DASResult:
        names, rank = (
            ("ceiling", "null", "random_subspace", "no_intervention"),
            chosen.basis.shape[1],
        )
        controls = {name: self.search.control(name, pairs, rank) for name in names}
        fingerprint = self.model.fingerprint()
        subspaces = [
            Subspace._fitted_on(pairing, each, fingerprint) for each in (chosen, *elsewhere)
        ]
        best = next(index for index, each in enumerate(tried) if each is chosen)
        metric = self.search.metric
        return das_result(
            pairing.latent, self.wanted.test.split, metric, tried, controls, subspaces, best
        )


def _without_constant_directions(basis: Basis, pairs: Pairs) -> Basis:
    """A fit drifts into directions in which no pair differs, because that costs next to nothing."""
    differences = (pairs.source - pairs.base).flatten(0, -2).double()
    variances, axes = torch.linalg.eigh(differences.T @ differences)
    kept = variances / (variances + _CONSTANT * variances.mean() + 1e-30)
    trimmed: Basis = torch.linalg.qr((axes * kept) @ axes.T @ basis.double()).Q
    return trimmed.float()


def _validation(candidate: Candidate) -> float:
    score = candidate.row.validation
    return float("-inf") if score is None or math.isnan(score) else score


def _cap(pairs: Parts[Pairs]) -> int:
    """Swapping most of a site would only copy it."""
    return max(1, pairs.test.base.shape[-1] // 2)
