"""Does the model use a latent, and in which subspace?"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

from factorlens.analysis.das.fitting import Pairs, Rank, Swap, fit_swap
from factorlens.analysis.das.given import FeatureSwap, counts_of, marked_as_given, swaps_of
from factorlens.analysis.das.subspace import DASResult, Subspace, swap_row
from factorlens.analysis.engine.contrast import Contrast, warn_if_nothing_changes
from factorlens.analysis.engine.hooks import borrowed, checked_sites, placed, untrained_copy
from factorlens.analysis.engine.metrics import Estimate, Metric, MetricOption, Outcome, effect
from factorlens.analysis.engine.plan import Pairing, Plan, ThreeWaySplit
from factorlens.analysis.engine.result import Controls, Row
from factorlens.analysis.engine.runner import check_room, collect
from factorlens.analysis.engine.scan import best_index, choose_controls, selected_rows
from factorlens.analysis.engine.scorers import ContextFree, Scorer, WholeAnswers, pair_scorer
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm
from factorlens.core.checks import check_name
from factorlens.core.definition import TrainingSettings
from factorlens.core.progress import tracked
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator, usual_defaults
from factorlens.core.site import AnySite, Sites
from factorlens.core.task import Counterfactuals, Task
from factorlens.core.variables import Variable
from factorlens.report.text import MODEL_ROW

_CONTROLS = ("ceiling", "isolation", "null", "untrained", "random_subspace", "context_free")
_CLEAR_GAP = 0.05
_LARGEST_DEFAULT_RANK = 10  # as in Mittal et al.


@usual_defaults()
def das(
    model: Model,
    task: Task,
    latent: str,
    *,
    algorithm: Algorithm | str | None = None,
    sites: Sites = None,
    rank: int | Iterable[int] | str | None = None,
    directions: Any = None,
    features: Any = None,
    fit_to: str = "task",
    differ: str = "one",
    same_query: bool = False,
    split: str = "test",
    n_context: int | None = None,
    n_query: int = 1,
    n_episodes: int = 2048,
    steps: int = 200,
    batch_size: int = 64,
    lr: float = 0.02,
    metric: MetricOption | None = None,
    select_by: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> DASResult:
    """Find a subspace whose interchange makes the model answer as if the latent had changed.

    The site and rank are picked on validation pairs. The score and the controls are on test pairs.
    Options that are not listed are `probe`'s.

    Args:
        task: Gives the pairs, by `Task.counterfactuals`.
        latent: What to swap, such as `"w"` or `"w[0]"`.
        algorithm: An `Algorithm`, or the name of one of the task's. `latent` then names one of its
            variables, and the right answers are the algorithm's. Where no context has
            the swapped variables, there is no ceiling. In place of `"isolation"` comes the control
            `"all_variables"`: what the algorithm scores with every variable from the source.
        rank: The subspace's dimension, or a list to sweep. By default one more than the latent's
            encoding needs, and at most 10. With `"boundless"`, Boundless DAS learns it.
            With `directions`, it takes the first so many of them, and by default all.
        directions: Your own, to score at `sites` in place of a fit: a vector, a matrix, a fitted
            scikit-learn PCA, a `Subspace`, an autoencoder with `encode` and `decode`, or those two
            functions. The controls then keep these directions too. They need not be orthonormal,
            and a matrix must not be square. Plain functions get float32 on the CPU. An autoencoder
            is not saved with the result.
        features: Which of the directions, or of the autoencoder's features: indices or a mask.
        fit_to: Fit to the `"task"`'s counterfactual answers, or to the `"model"`'s own on a true
            counterfactual context. Scores are against the task's either way.
        differ: Whether base and source differ in `"one"` latent or in `"all"`.
        same_query: Give base and source the same query, as Mittal et al. do.
        n_query: Queries an episode.
        n_episodes: Pairs to fit on; validation and test take half as many each.
        steps: Updates of each fit.
        batch_size: Pairs an update.
        lr: The peak learning rate.
        metric: `"error_removed"` (the default), `"mse"`, `"mae"` or `"r2"`; for classes,
            `"adjusted_iia"` (the default), `"iia"` or `"cross_entropy"`; or a function of
            `(predictions, targets)`. For a sequence, `"kl_removed"` (the default), `"kl"` or
            `"cross_entropy"`. A language model's free answers count whole. `"first_token"` gives
            the adjusted IIA of their first tokens, and a function gets those tokens' predictions.
        select_by: The metric by which the site and the rank are chosen, if not the default one. A
            function's higher values are better.
        controls: `False`, or some of `"ceiling"`, `"isolation"`, `"null"`, `"untrained"`,
            `"random_subspace"` and `"context_free"`.
    """
    check_name("value of fit_to", fit_to, ("task", "model"))
    if directions is None and features is not None:
        raise ValueError("features= chooses among directions=. Pass both, or neither.")
    if sites is None and isinstance(directions, Subspace):
        sites = directions.site
    if sites is None and directions is not None:
        raise ValueError("Directions belong to a site's activations. Name that site with sites=.")
    settings = TrainingSettings(steps=steps, batch_size=batch_size, lr=lr)
    plan = Plan.of(task, split, n_context, n_episodes, seed, algorithm)
    pairing = Pairing(latent, differ, same_query, n_query)
    wanted = choose_controls(controls, _CONTROLS)
    if fit_to == "model":
        pairing.check_contexts("fit_to='model'", plan)
    if pairing.why_no_contexts(plan):
        wanted = [name for name in wanted if name != "ceiling"]
    with borrowed(model, task):
        scorer = replace(pair_scorer(model, plan, metric), is_shown=callable(select_by))
        if isinstance(scorer, WholeAnswers) and callable(select_by):
            raise ValueError(
                "A function gets only the predictions of the answers' first tokens, and whole "
                "answers are being scored. Give select_by a metric's name, or pass "
                "metric='first_token'."
            )
        fit = partial(fit_swap, settings=settings, seed=seed)
        search = Search(fit, scorer.metric, Metric.of("das", task.y, select_by), seed)
        for_latent = LatentSearch(model, scorer, pairing, plan, plan.parts(), search, fit_to)

        # Run each side of the pairs once, for all sites.
        for_latent.check_room(checked_sites(model, sites))
        warn_if_nothing_changes(plan.task, for_latent.drawn.test, latent)
        swept = placed(model, sites, for_latent.drawn.test.base)
        contrasts = for_latent.contrasts(swept)
        by_site = {site: for_latent.pairs(contrasts, site) for site in swept}

        # Try every site and rank. The user's directions take the place of every fit.
        ranks: Sequence[Rank]
        if directions is None:
            d = min(pairs.test.base.shape[-1] for pairs in by_site.values())
            ranks = as_ranks(min(for_latent.default_rank, d) if rank is None else rank, d)
        else:
            swaps = swaps_of(directions, features, rank, [each.fit for each in by_site.values()])
            given = {each.rank: each for each in swaps}
            search = replace(search, fit=lambda pairs, rank: given[rank or 0])
            for_latent, ranks = replace(for_latent, search=search), list(given)
        fits = tracked(list(itertools.product(swept, ranks)), "Fitting")
        tried = [search.try_rank(by_site[site], each, site) for site, each in fits]
        best = search.best(tried)
        site, swap = best.row.site or swept[0], best.swap

        # Score the controls at the best. Those that need pairs of their own come last.
        found: dict[str, Outcome | None] = dict.fromkeys(wanted)
        if isinstance(swap, FeatureSwap):
            found["decoder_span"] = by_site[site].test.intervene(Swap(swap.basis))
        for name in ("ceiling", "null", "random_subspace"):
            if name in wanted:
                found[name] = search.control(name, by_site[site], swap)
        found["no_intervention"] = by_site[site].test.intervene(None)
        if "context_free" in wanted:
            found["context_free"] = contrasts.test.given(ContextFree(replace(plan, task=task)))
        isolates = "isolation" in wanted and pairing.leaves_others(plan.task)
        if isolates and isinstance(plan.task, AlgorithmTask):
            # Its sources differ in every variable already, so a refit would show nothing new.
            base, source, _ = for_latent.drawn.test
            answers = plan.task.answers_with(source, base)
            isolates = False
            found["all_variables"] = contrasts.test.given(lambda _: answers)
        del contrasts, by_site  # to make room
        for fresh in untrained_copy(model, seed) if "untrained" in wanted else ():
            found["untrained"] = for_latent.refitted(fresh, site, swap.rank)
            del fresh
        if isolates:
            found["isolation"] = for_latent.with_all_differing().refitted(model, site, swap.rank)
        result = for_latent.result(tried, best, found)
    return result if directions is None else marked_as_given(result, swap)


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
        validation = self.chooser.score(pairs.validation.intervene(swap))
        test = pairs.test.intervene(swap)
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
        n_pairs = sum(each.n_episodes for each in self.plans)
        check_room(n_pairs, vectors * 2 + [trial.x, trial.y] * 3)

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
        common = ("das", self.pairing.latent, name, self.model, self.plan, rows, self.scorer)
        return DASResult._of(*common, _subspaces=subspaces)


def as_ranks(rank: int | Iterable[int] | str, d: int) -> Sequence[Rank]:
    if isinstance(rank, str):
        check_name("rank", rank, ["boundless"])
        return [None]
    ranks = counts_of(rank)
    if ranks[-1] > d:
        raise ValueError(
            f"rank={ranks[-1]} is more than the site's {d} dimensions, which is the limit."
        )
    return ranks
