"""Trying subspaces: fit on some pairs, choose on others, and score beside the controls."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from factorlens.analysis.das.fitting import Pairs, Rank
from factorlens.analysis.das.subspace import DASResult, Subspace, swap_row
from factorlens.analysis.das.swap import Swap
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.metrics import Estimate, Metric, Outcome, effect
from factorlens.analysis.engine.plan import Pairing, Plan, ThreeWaySplit
from factorlens.analysis.engine.result import Row
from factorlens.analysis.engine.runner import check_room, collect
from factorlens.analysis.engine.scan import best_index, selected_rows
from factorlens.analysis.engine.scorers import Scorer
from factorlens.core.checks import check_count, check_name, listed
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator
from factorlens.core.site import AnySite
from factorlens.core.task import Counterfactuals
from factorlens.core.variables import Variable
from factorlens.report.text import MODEL_ROW

BOUNDLESS = "boundless"

_CLEAR_GAP = 0.05
_LARGEST_DEFAULT_RANK = 10  # as in Mittal et al.


class Tried(NamedTuple):
    """One swap at one site. Its row has its validation and test scores."""

    row: Row
    swap: Swap
    on_test: Outcome


@dataclass(frozen=True)
class Search:
    """Fits and scores swaps in one way, on plain tensors.

    Attributes:
        chooser: The metric on validation pairs.
    """

    fit: Callable[[Pairs, Rank], Swap]
    metric: Metric
    chooser: Metric
    seed: int

    def try_rank(
        self, pairs: ThreeWaySplit[Pairs], rank: Rank, site: AnySite | None = None
    ) -> Tried:
        return self.try_swap(pairs, self.fit(pairs.fit, rank), site)

    def try_swap(self, pairs: ThreeWaySplit[Pairs], swap: Swap, site: AnySite | None) -> Tried:
        validation, test = (
            self.chooser.score(pairs.validation.intervene(swap)),
            pairs.test.intervene(swap),
        )
        row = swap_row(MODEL_ROW, test, self.metric)
        return Tried(replace(row, site=site, rank=swap.rank, validation=validation), swap, test)

    def best(self, tried: Sequence[Tried]) -> Tried:
        return tried[best_index((each.row.validation for each in tried), self.chooser)]

    def control(self, name: str, pairs: ThreeWaySplit[Pairs], swap: Swap) -> Outcome:
        """One of those that need nothing but the pairs."""
        fit, _, test = pairs
        if name == "ceiling":
            return test.ceiling()
        if name == "null":
            generator = seeded_generator(self.seed, name)
            fit, _, test = pairs.map(lambda part: part.with_shuffled_sources(generator))
            return test.intervene(self.fit(fit, swap.rank))
        if name == "random_subspace":
            return test.intervene(swap.at_random(fit.base, fit.source, fit.frame, self.seed))
        assert name == "no_intervention"
        return test.intervene(None)

    def rows(
        self, tried: Sequence[Tried], chosen: Tried, controls: Mapping[str, Outcome | None]
    ) -> list[Row]:
        found = {name: each for name, each in controls.items() if each}
        index, swept = [each is chosen for each in tried].index(True), [each.row for each in tried]
        if "null" in found and "ceiling" in found:
            metric = Metric.of("das", chosen.on_test.variable)
            score, null, ceiling = (
                metric.resampled(each, stream=stream)
                for stream, each in enumerate((chosen.on_test, found["null"], found["ceiling"]))
            )
            if Estimate.of(ceiling - null.clamp(min=0)).low >= _CLEAR_GAP:
                estimate = Estimate.of(effect(score, null=null, ceiling=ceiling))
                swept[index] = chosen.row.with_effect(estimate)
        return selected_rows(swept, index, (swap_row(n, e, self.metric) for n, e in found.items()))


@dataclass(frozen=True)
class LatentSearch:
    """A `Search` for one latent in one borrowed model, on the task's counterfactuals.

    Attributes:
        plan: The user's, of which `plans` are the three draws.
    """

    model: Model
    scorer: Scorer
    pairing: Pairing
    plan: Plan
    plans: ThreeWaySplit[Plan]
    search: Search
    fit_to: str

    @cached_property
    def drawn(self) -> ThreeWaySplit[Counterfactuals]:
        return self.plans.map(self.pairing.draw)

    @property
    def default_rank(self) -> int:
        widths = (
            part.variable.width if isinstance(part.variable, Variable) else _LARGEST_DEFAULT_RANK
            for part in self.pairing.parts(self.plan.task)
        )
        return min(sum(widths) + 1, _LARGEST_DEFAULT_RANK)

    def check_room(self, sites: Sequence[AnySite]) -> None:
        """Before anything large is drawn. A shortcut is left out, because it is optional."""
        trial = self.pairing.draw(replace(self.plans.test, n_episodes=1, split="validation")).base
        vectors = [*collect(self.model, trial, sites).values()]
        check_room(
            sum(each.n_episodes for each in self.plans), vectors * 2 + [trial.x, trial.y] * 3
        )

    def contrasts(self, sites: Sequence[AnySite] = ()) -> ThreeWaySplit[Contrast]:
        return self.drawn.map(lambda each: Contrast(self.model, self.scorer, each, sites))

    def pairs(self, contrasts: ThreeWaySplit[Contrast], site: AnySite) -> ThreeWaySplit[Pairs]:
        fit = Pairs.at(site, contrasts.fit, self.fit_to)
        return ThreeWaySplit(fit, *(Pairs.at(site, each) for each in contrasts[1:]))

    def with_all_differing(self) -> Self:
        return replace(self, pairing=replace(self.pairing, differ="all"))

    def refitted(self, model: Model, site: AnySite, rank: int) -> Outcome:
        """A control's own fit at the chosen site and rank, so it needs no validation pairs."""
        fit, _, test = self.drawn.map(lambda each: Contrast(model, self.scorer, each, [site]))
        swap = self.search.fit(Pairs.at(site, fit, self.fit_to), rank)
        return Pairs.at(site, test).intervene(swap)

    def result(
        self, tried: Sequence[Tried], chosen: Tried, controls: Mapping[str, Outcome | None]
    ) -> DASResult:
        """It has each site's best subspace, and the chosen one at its site."""
        best = {
            site: self.search.best([each for each in tried if each.row.site == site])
            for site in dict.fromkeys(each.row.site for each in tried)
        }
        kept = ("differ", "same_query", "n_query")
        about: dict[str, Any] = {name: getattr(self.pairing, name) for name in kept}
        about |= {"target": self.pairing.latent, "n_context": self.plan.n_context}
        about["model_fingerprint"] = self.model.fingerprint()
        subspaces = tuple(
            Subspace(basis=each.swap.basis, reader=each.swap.reader, site=site, **about)
            for site, each in (best | {chosen.row.site: chosen}).items()
        )
        rows, name = self.search.rows(tried, chosen, controls), self.search.metric.name
        return DASResult._of(
            "das",
            about["target"],
            name,
            self.model,
            self.plan,
            rows,
            self.scorer,
            _subspaces=subspaces,
        )


def as_ranks(rank: int | Iterable[int] | str, d: int) -> Sequence[Rank]:
    if isinstance(rank, str):
        check_name("rank", rank, [BOUNDLESS])
        return [None]
    ranks = counts_of(rank)
    if ranks[-1] > d:
        raise ValueError(
            f"rank={ranks[-1]} is more than the site's {d} dimensions, which is the limit."
        )
    return ranks


def counts_of(rank: int | Iterable[int], at_most: int | None = None) -> list[int]:
    given = listed("rank", rank) if isinstance(rank, Iterable) else [rank]
    if not given:
        raise ValueError("rank is empty. Give at least one.")
    return sorted({check_count("rank", each, at_most=at_most) for each in given})
