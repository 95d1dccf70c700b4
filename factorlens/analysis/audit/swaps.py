"""The audit's interchange interventions: whether a latent is used, where, and at what rank."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from factorlens.analysis.alignment.driver import Aligner
from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.alignment.search import Basis, Candidate, Pairs, Search, interchange
from factorlens.analysis.answers import outcome_of
from factorlens.analysis.audit.verdict import COPY_CONTROL, Swaps, responds
from factorlens.analysis.passes import BATCH_SIZE, Vectors, collect, placed, predict
from factorlens.analysis.plan import Parts
from factorlens.analysis.scoring import Estimate, Outcome, bootstrap, point_score, summarise
from factorlens.core.batch import NoSuchRoleError
from factorlens.core.protocol import Model
from factorlens.core.site import (
    Site,
)
from factorlens.core.task import Counterfactuals

_SLACK = 0.05  # of the ceiling: a rank that gains less than this is not needed
_CONSTANT = 0.01  # of the mean variance
_HARMLESS = 0.002  # of the loss without an intervention
_GOOD_SITE = 0.75  # of the ceiling: enough for an effect of 0.5, even over a high null
_LEAST_MEDIATION = 0.4
_SCOUTING_SHARE = 3  # choosing a site takes a third of the steps of a fit


@dataclass(frozen=True)
class SwapAudit:
    """Subspaces are fitted to the model's own answers on true counterfactual contexts.

    Attributes:
        sites: The user's, or `None` for the model's own, and then its label tokens if need be.
    """

    aligner: Aligner
    sites: Sequence[Site] | None

    @property
    def model(self) -> Model:
        return self.aligner.model

    @property
    def search(self) -> Search:
        return self.aligner.search

    def run(self) -> Swaps:
        self.aligner.check_room(self.sites)
        has_others, response = self.aligner.has_others, self._response(self.aligner.drawn.test)
        if responds(response) is False or math.isnan(response.score):
            return Swaps(response, has_others)
        found, *limits = self._find(self.aligner.drawn, self.aligner.default_rank)
        isolation = self._isolate(found) if has_others else None
        return Swaps(response, has_others, found, isolation, *limits)

    def _response(self, drawn: Counterfactuals) -> Estimate:
        """What a true change of the latent gains the model, as a share of what it gains g."""
        task, sides = self.aligner.task, (drawn.target, drawn.base)
        model, exact = (
            bootstrap("accuracy_gain", outcome_of(task, after, drawn.target, before))
            for after, before in (
                [predict(self.model, task, each) for each in sides],
                [task.y.encode(each.y_query) for each in sides],
            )
        )
        return summarise(model / exact)

    def _find(self, drawn: Parts[Counterfactuals], rank: int) -> tuple[DASResult, bool, bool]:
        """The best subspace, and the last two fields of `Swaps`."""
        steps = max(1, self.search.settings.steps // _SCOUTING_SHARE)
        brief = replace(self.search, settings=replace(self.search.settings, steps=steps))
        pairs: dict[Site, Parts[Pairs]] = {}
        scouted: dict[Site, Candidate] = {}
        mediates: dict[Site, bool] = {}
        for sites in self._stages(drawn.test):
            for site, (own, true_change) in self._pairs(self.aligner, sites).items():
                pairs[site], mediates[site] = own, _mediates(own.fit, true_change)
                scouted[site] = brief.try_rank(own, min(rank, _cap(own)), site)
            best = max(scouted, key=lambda site: (mediates[site], _validation(scouted[site])))
            ceiling = point_score(str(brief.metric), pairs[best].validation.ceiling())
            if mediates[best] and _validation(scouted[best]) >= _GOOD_SITE * ceiling:
                break
        ladder, chosen, needs_more_room = self._climb(pairs[best], best, rank, ceiling)
        others = [each for site, each in scouted.items() if site != best]
        result = self._result(self.aligner, pairs[best], chosen, ladder + others, {})
        return result, not mediates[best], needs_more_room

    def _isolate(self, found: DASResult) -> DASResult:
        assert found.site is not None
        aligner = self.aligner.with_all_differing()
        pairs = self._pairs(aligner, [found.site])[found.site][0]
        chosen = self._fit(pairs, found.rank, found.site)
        # The same draw, with the source asked the base's query: as if all its latents were taken.
        source = replace(aligner.pairing, same_query=True).draw(aligner.plans.test).source
        copied = pairs.test.outcome(predict(self.model, aligner.task, source))
        return self._result(aligner, pairs, chosen, [chosen], {COPY_CONTROL: copied})

    def _climb(
        self, pairs: Parts[Pairs], site: Site, start: int, ceiling: float
    ) -> tuple[list[Candidate], Candidate, bool]:
        """Double the rank while that helps, then halve it while that is enough."""
        ranks = [2**power for power in range(_cap(pairs).bit_length())]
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
        needs_more_room = 0 < place == len(ranks) - 1 and score(place) < ceiling - slack
        return [tried[each] for each in sorted(tried)], tried[place], needs_more_room

    def _fit(self, pairs: Parts[Pairs], rank: int, site: Site) -> Candidate:
        fitted, check = self.search.fit(pairs.fit, rank), pairs.validation
        rows = torch.arange(min(len(check.base), BATCH_SIZE))
        base, source = check.base[rows], check.source[rows]
        # The first is preferred. The start can be best, where the fit has settled on doing nothing.
        bases = [_without_constant_directions(fitted, pairs.fit), fitted]
        if pairs.fit.start is not None:
            bases.append(pairs.fit.start[:, :rank])
        patches = [*(interchange(base, source, each) for each in bases), base]
        *losses, unchanged = (float(check.loss(check.run(each, rows), rows)) for each in patches)
        losses[0] -= _HARMLESS * unchanged
        return self.search.score(pairs, bases[losses.index(min(losses))].clone(), site)

    def _stages(self, drawn: Counterfactuals) -> list[list[Site]]:
        if self.sites is not None:
            return [placed(self.model, self.sites, drawn.base)]
        usual, at_labels = placed(self.model, self.model.default_sites(), drawn.base), []
        in_blocks = [site for site in usual if site.layer is not None]
        for site in in_blocks[:-1]:  # no query reads the last block's other tokens
            with suppress(NoSuchRoleError):
                at_labels += placed(self.model, [replace(site, position="y")], drawn.base)
        at_labels = [site for site in dict.fromkeys(at_labels) if site not in usual]
        return [usual, at_labels] if at_labels else [usual]

    def _pairs(
        self, aligner: Aligner, sites: Sequence[Site]
    ) -> dict[Site, tuple[Parts[Pairs], Vectors]]:
        """Each site's pairs, and how a true change of the latent changes the first few."""
        by_site, drawn = aligner.pairs(sites), aligner.drawn
        found = {}
        for site, target in collect(self.model, drawn.fit.target[:BATCH_SIZE], sites).items():
            fit, validation, test = by_site[site]
            change = target - fit.base[: len(target)]
            # Base and target share their inputs, so what is loud but unrelated cancels here. From a
            # random start, a fit among such features often settles on swapping nothing. But a swap
            # of the examples' tokens has to bring their inputs along, so it starts at random.
            if change.shape[1] == 1:
                flat = change[:, 0].double()
                fit = replace(
                    fit, start=torch.linalg.eigh(flat.T @ flat).eigenvectors.flip(-1).float()
                )
            found[site] = Parts(fit, validation, test), change
        return found

    def _result(
        self,
        aligner: Aligner,
        pairs: Parts[Pairs],
        chosen: Candidate,
        tried: Sequence[Candidate],
        further: dict[str, Outcome],
    ) -> DASResult:
        names, rank = (
            ("ceiling", "null", "random_subspace", "no_intervention"),
            chosen.basis.shape[1],
        )
        controls = {name: self.search.control(name, pairs, rank) for name in names} | further
        return aligner.result(tried, chosen, controls)


def _mediates(pairs: Pairs, true_change: Vectors) -> bool:
    """Whether the site's own change, made whole, moves the answer as the latent's change does.

    If not, a subspace that works there does so through directions that the model leaves dormant.
    """
    rows = torch.arange(len(true_change))
    changed, unchanged = (
        float(pairs.loss(pairs.run(pairs.base[rows] + each, rows), rows))
        for each in (true_change, 0)
    )
    return changed <= (1 - _LEAST_MEDIATION) * unchanged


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
