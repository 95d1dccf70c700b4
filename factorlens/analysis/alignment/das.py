"""Does the model use a latent, and in which subspace?"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from factorlens.analysis.algorithms.variables import check_contexts, seen_by, why_no_contexts
from factorlens.analysis.alignment.driver import Aligner
from factorlens.analysis.alignment.given import DECODER_SPAN, Given, sites_of, swaps_of
from factorlens.analysis.alignment.pairs import (
    FIT_TARGETS,
    Pairing,
    scorer_and_metric,
)
from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.alignment.search import Rank, Search, as_ranks
from factorlens.analysis.answers import ContextFree, warn_if_nothing_changes
from factorlens.analysis.passes import borrowed, checked_sites, placed
from factorlens.analysis.plan import Plan
from factorlens.analysis.result import Controls, best_index, choose_controls
from factorlens.analysis.scoring import Metric
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm
from factorlens.core.checks import check_name
from factorlens.core.definition import TrainingSettings
from factorlens.core.progress import tracked
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed, usual_defaults
from factorlens.core.site import (
    Sites,
)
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
    metric: Metric | None = None,
    select_by: Metric | None = None,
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
    check_name("value of fit_to", fit_to, FIT_TARGETS)
    task = seen_by(algorithm, task, n_context)
    if directions is not None:
        sites = sites_of(directions, sites)
    elif features is not None:
        raise ValueError("features= chooses among directions=. Pass both, or neither.")
    settings = TrainingSettings(steps=steps, batch_size=batch_size, lr=lr)
    wanted, plan = (
        choose_controls(controls, _CONTROLS),
        Plan.of(task, split, n_context, n_episodes, seed),
    )
    if fit_to == "model":
        check_contexts("fit_to='model'", plan, latent, n_query)
    if why_no_contexts(plan, latent, n_query):
        wanted = [name for name in wanted if name != "ceiling"]
    pairing = Pairing(latent, differ, same_query, n_query)
    with borrowed(model, task):
        scorer, metric = scorer_and_metric(model, plan, metric, select_by)
        search = Search(settings, metric, seed, select_by=select_by)
        aligner = Aligner(model, scorer, pairing, plan.parts(), search, fit_to)
        listed = checked_sites(model, sites)
        aligner.check_room(listed)
        warn_if_nothing_changes(task, aligner.drawn.test, latent)
        swept = placed(model, listed, aligner.drawn.test.base)
        contrasts = aligner.contrasts(swept)
        by_site = {site: aligner.pairs(contrasts, site) for site in swept}
        ranks: Sequence[Rank]
        if directions is None:
            d = min(pairs.test.base.shape[-1] for pairs in by_site.values())
            ranks = as_ranks(min(aligner.default_rank, d) if rank is None else rank, d)
        else:
            swaps = swaps_of(directions, features, rank, [each.fit for each in by_site.values()])
            search = Given.like(search, swaps)
            aligner, ranks = replace(aligner, search=search), list(search.swaps)
            wanted += [DECODER_SPAN] * search.is_autoencoder
        fits = list(itertools.product(by_site, ranks))
        tried = [search.try_rank(by_site[at], each, at) for at, each in tracked(fits, "Fitting")]
        best = tried[best_index([each.row for each in tried], select_by)]
        site, best_rank = best.row.site, best.swap.rank
        assert site is not None

        wanted, pairs, found = [*wanted, "no_intervention"], by_site[site], {}
        for name in wanted:
            if name == "context_free":
                baseline = ContextFree(task, plan.n_context, seed)
                found[name] = contrasts.test.given(baseline(aligner.drawn.test.target))
            elif name not in ("untrained", "isolation"):
                found[name] = search.control(name, pairs, best_rank)
        if isinstance(task, AlgorithmTask) and "isolation" in wanted and aligner.has_others:
            # Its sources differ in every variable already, so a refit would show nothing new.
            wanted[wanted.index("isolation")] = "all_variables"
            base, source, _ = aligner.drawn.test
            found["all_variables"] = contrasts.test.given(task.answers_with(source, base))
        del contrasts, by_site, pairs  # the other controls cache pairs of their own
        fresh = model.untrained(derive_seed(seed, "untrained")) if "untrained" in wanted else None
        if fresh is not None:
            found["untrained"] = aligner.refitted(fresh, site, best_rank)
        if "isolation" in wanted and aligner.has_others:
            found["isolation"] = aligner.with_all_differing().refitted(model, site, best_rank)
        result = aligner.result(tried, best, {n: found[n] for n in wanted if n in found})
    return search.marked(result) if isinstance(search, Given) else result
