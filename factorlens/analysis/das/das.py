"""Does the model use a latent, and in which subspace?"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from factorlens.analysis.das.autoencoder import FeatureSwap
from factorlens.analysis.das.fitting import Rank, fit_swap
from factorlens.analysis.das.given import marked_as_given, sites_of, swaps_of
from factorlens.analysis.das.search import LatentSearch, Search, as_ranks
from factorlens.analysis.das.subspace import DASResult
from factorlens.analysis.das.swap import Swap
from factorlens.analysis.engine.context_free import ContextFree
from factorlens.analysis.engine.contrast import warn_if_nothing_changes
from factorlens.analysis.engine.hooks import borrowed, checked_sites, placed, untrained_copy
from factorlens.analysis.engine.metrics import Metric, MetricOption, Outcome
from factorlens.analysis.engine.plan import Pairing, Plan
from factorlens.analysis.engine.result import Controls
from factorlens.analysis.engine.scan import choose_controls
from factorlens.analysis.engine.scorers import WholeAnswers, pair_scorer
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm
from factorlens.core.checks import check_name
from factorlens.core.definition import TrainingSettings
from factorlens.core.progress import tracked
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import Sites
from factorlens.core.task import Task

_CONTROLS = ("ceiling", "isolation", "null", "untrained", "random_subspace", "context_free")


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

    Args:
        model: The model.
        task: Gives the pairs, by `Task.counterfactuals`.
        latent: What to swap, such as `"w"` or `"w[0]"`.
        algorithm: An `Algorithm`, or the name of one of the task's. `latent` then names one of its
            variables, and the right answers are the algorithm's. Where no context has
            the swapped variables, there is no ceiling. In place of `"isolation"` comes the control
            `"all_variables"`: what the algorithm scores with every variable from the source.
        sites: One site or hook name, or a list to sweep. By default, the residual stream at every
            layer and the bottleneck.
        rank: The subspace's dimension, or a list to sweep. By default one more than the latent's
            encoding needs, and at most 10. With `"boundless"`, Boundless DAS learns it.
            With `directions`, it takes the first so many of them, and by default all.
        directions: Your own, to score at `sites` in place of a fit: a vector, a matrix, a fitted
            scikit-learn PCA, a `Subspace`, an autoencoder with `encode` and `decode`, or those two
            functions. The controls then keep these directions too.
        features: Which of the directions, or of the autoencoder's features: indices or a mask.
        fit_to: Fit to the `"task"`'s counterfactual answers, or to the `"model"`'s own on a true
            counterfactual context. Scores are against the task's either way.
        differ: Whether base and source differ in `"one"` latent or in `"all"`.
        same_query: Give base and source the same query, as Mittal et al. do.
        split: The pairs to score on.
        n_context: The context length. By default the middle of the task's range.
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
        seed: Fixes the pairs, the fits and the controls.
    """
    check_name("value of fit_to", fit_to, ("task", "model"))
    if directions is not None:
        sites = sites_of(directions, sites)
    elif features is not None:
        raise ValueError("features= chooses among directions=. Pass both, or neither.")
    settings = TrainingSettings(steps=steps, batch_size=batch_size, lr=lr)
    plan = Plan.of(task, split, n_context, n_episodes, seed, algorithm)
    pairing, wanted = (
        Pairing(latent, differ, same_query, n_query),
        choose_controls(controls, _CONTROLS),
    )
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
            given = swaps_of(directions, features, rank, [each.fit for each in by_site.values()])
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
            found["context_free"] = contrasts.test.given(ContextFree(task, plan.n_context, seed))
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
