"""DAS on a model and a task: the one route from a latent to pairs, and from fits to a result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from factorlens.analysis.alignment.pairs import Pairing, pairs_at
from factorlens.analysis.alignment.result import DASResult, das_result
from factorlens.analysis.alignment.search import Candidate, Pairs, Search
from factorlens.analysis.alignment.subspace import Subspace
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import borrowed, check_room, checked_sites, collect
from factorlens.analysis.plan import Plan, ThreeWaySplit
from factorlens.analysis.rerunning.contrast import Contrast
from factorlens.analysis.result import best_index
from factorlens.analysis.scorers import Scorer
from factorlens.analysis.scoring import Outcome
from factorlens.core.protocol import Model
from factorlens.core.site import (
    AnySite,
)
from factorlens.core.task import Counterfactuals, Task
from factorlens.core.variables import LatentPart, Variable, leaves_others, parts_to_swap

_LARGEST_DEFAULT_RANK = 10  # as in Mittal et al.


@dataclass(frozen=True)
class Aligner:
    """Searches one borrowed model for one latent."""

    model: Model
    scorer: Scorer
    pairing: Pairing
    plans: ThreeWaySplit[Plan]
    search: Search
    fit_to: str

    @property
    def task(self) -> Task:
        return self.plans.test.task

    @cached_property
    def drawn(self) -> ThreeWaySplit[Counterfactuals]:
        return self.plans.map(self.pairing.draw)

    @property
    def has_others(self) -> bool:
        """Whether some latents stay put when this one is swapped."""
        return leaves_others(self._swapped, self.task.latents)

    @property
    def default_rank(self) -> int:
        widths = (
            part.variable.width if isinstance(part.variable, Variable) else _LARGEST_DEFAULT_RANK
            for part in self._swapped
        )
        return min(sum(widths) + 1, _LARGEST_DEFAULT_RANK)

    def check_room(self, sites: Sequence[AnySite] | None) -> None:
        """Before anything large is drawn. A shortcut is left out, because it is optional."""
        trial = self.pairing.draw(replace(self.plans.test, n_episodes=1, split="validation")).base
        vectors = collect(self.model, trial, checked_sites(self.model, sites)).values()
        n_pairs = sum(plan.n_episodes for plan in self.plans)
        check_room(n_pairs, [*vectors] * 2 + [trial.x, trial.y] * 3)

    def contrasts(self, sites: Sequence[AnySite] = ()) -> ThreeWaySplit[Contrast]:
        return self.drawn.map(lambda each: Contrast(self.model, self.scorer, each, sites))

    def pairs(self, contrasts: ThreeWaySplit[Contrast], site: AnySite) -> ThreeWaySplit[Pairs]:
        return ThreeWaySplit(
            self._to_fit(contrasts.fit, site), *(pairs_at(each, site) for each in contrasts[1:])
        )

    def with_all_differing(self) -> Self:
        return replace(self, pairing=replace(self.pairing, differ="all"))

    def refitted(self, model: Model, site: AnySite, rank: int) -> Outcome:
        """A control's own fit at the chosen site and rank, so it needs no validation pairs."""
        with borrowed(model):
            fit, _, test = self.drawn.map(lambda each: Contrast(model, self.scorer, each, [site]))
            found = self.search.fit(self._to_fit(fit, site), rank)
            return pairs_at(test, site).intervene(found)

    def result(
        self, tried: Sequence[Candidate], chosen: Candidate, controls: Mapping[str, Outcome]
    ) -> DASResult:
        """It has each site's best subspace, and the chosen one at its site."""
        fingerprint, subspaces = self.model.fingerprint(), []
        for site in dict.fromkeys(each.row.site for each in tried):
            own = [each for each in tried if each.row.site == site]
            best = best_index([each.row for each in own], self.search.select_by)
            found = chosen if site == chosen.row.site else own[best]
            n_context = self.plans.test.n_context
            subspaces.append(Subspace._fitted_on(self.pairing, n_context, found, fingerprint))
        index = next(index for index, each in enumerate(tried) if each is chosen)
        latent, split = self.pairing.latent, self.plans.test.split
        return das_result(
            latent,
            split,
            self.search.metric,
            tried,
            controls,
            subspaces,
            origin_of(self.model, self.search.seed) | self.scorer.origin,
            index,
        )

    @property
    def _swapped(self) -> list[LatentPart]:
        return parts_to_swap(self.pairing.latent, self.task.latents, self.task.swap_together)

    def _to_fit(self, contrast: Contrast, site: AnySite) -> Pairs:
        # A fit to the model's own answers runs the true counterfactuals anyway.
        target = contrast.target(site) if self.fit_to == "model" else None
        return replace(pairs_at(contrast, site, self.fit_to), target=target)
