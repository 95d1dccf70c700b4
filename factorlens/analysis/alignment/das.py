"""Does the model use a latent, and in which subspace?"""

from collections.abc import Iterable
from dataclasses import replace

from factorlens.analysis.alignment.pairs import (
    FIT_TARGETS,
    Pairing,
    check_room_for_pairs,
    pairs_by_site,
)
from factorlens.analysis.alignment.result import DASResult, das_result
from factorlens.analysis.alignment.search import Search, as_ranks
from factorlens.analysis.alignment.subspace import Subspace
from factorlens.analysis.answers import ContextFree
from factorlens.analysis.passes import Sites, as_sites, borrowed, placed, usual_length
from factorlens.analysis.result import Controls, best_index, choose_controls
from factorlens.analysis.scoring import Metric, Outcome, choose_metric
from factorlens.analysis.splitting import Parts, requests
from factorlens.core.checks import check_name
from factorlens.core.latents import Part, leaves_others, parts_to_swap
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
from factorlens.core.settings import TrainingSettings
from factorlens.core.task import Counterfactuals, Task, check_task
from factorlens.core.variables import Variable

_CONTROLS = ("ceiling", "isolation", "null", "untrained", "random_subspace", "context_free")
_LARGEST_DEFAULT_RANK = 10  # as in Mittal et al.


def das(
    model: Model,
    task: Task,
    latent: str,
    *,
    sites: Sites = None,
    rank: int | Iterable[int] | str | None = None,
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
    controls: Controls = True,
    seed: int = 0,
) -> DASResult:
    """Find a subspace whose interchange makes the model answer as if the latent had changed.

    The site and rank are picked on validation pairs. The score and the controls are on test pairs.

    Args:
        model: The model.
        task: Gives the pairs, by `Task.counterfactuals`.
        latent: What to swap, such as `"w"` or `"w[0]"`.
        sites: One site or hook name, or a list to sweep. By default, the residual stream at every
            layer and the bottleneck.
        rank: The subspace's dimension, or a list to sweep. By default one more than the latent's
            encoding needs, and at most 10. With `"boundless"`, Boundless DAS learns it.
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
            `(predictions, targets)`. Sites and ranks are always chosen by the default.
        controls: `False`, or some of `"ceiling"`, `"isolation"`, `"null"`, `"untrained"`,
            `"random_subspace"` and `"context_free"`.
        seed: Fixes the pairs, the fits and the controls.
    """
    check_name("value of fit_to", fit_to, FIT_TARGETS)
    settings = TrainingSettings(steps=steps, batch_size=batch_size, lr=lr)
    search = Search(settings, choose_metric("das", check_task(task).y, metric), seed)
    chosen, length = choose_controls(controls, _CONTROLS), usual_length(task, n_context)
    pairing = Pairing(task, latent, differ, same_query, length, n_query)
    wanted = requests(task, n_episodes, split, seed)
    with borrowed(model):
        listed = as_sites(model, sites)
        check_room_for_pairs(model, pairing, wanted, listed)
        drawn = wanted.map(pairing.draw)
        parts = parts_to_swap(latent, task.latents, task.swap_together)
        swept = placed(model, listed, drawn.test.base)
        by_site = drawn.map(lambda each: pairs_by_site(model, task, each, swept, fit_to))
        narrowest = min(pairs.base.shape[-1] for pairs in by_site.test.values())
        ranks = as_ranks(min(default_rank(parts), narrowest) if rank is None else rank, narrowest)

        candidates, subspaces, fingerprint = [], [], model.fingerprint()
        for site in swept:
            tried = [
                search.try_rank(Parts(*(each[site] for each in by_site)), r, site) for r in ranks
            ]
            candidates += tried
            at_best_rank = tried[best_index([each.row for each in tried])]
            subspaces.append(Subspace._fitted_on(pairing, at_best_rank, fingerprint))
        best = best_index([each.row for each in candidates])
        site, best_rank = swept[best // len(ranks)], candidates[best].basis.shape[1]
        pairs = Parts(*(each[site] for each in by_site))

        chosen, found = [*chosen, "no_intervention"], {}
        for name in chosen:
            if name == "context_free":
                found[name] = pairs.test.outcome(ContextFree(task, length, seed)(drawn.test.target))
            elif name not in ("untrained", "isolation"):
                found[name] = search.control(name, pairs, best_rank)
        del by_site, pairs  # the other controls cache pairs of their own

        def refit(other: Model, fit: Counterfactuals, test: Counterfactuals) -> Outcome:
            basis = search.fit(pairs_by_site(other, task, fit, [site], fit_to)[site], best_rank)
            return pairs_by_site(other, task, test, [site], fit_to)[site].intervene(basis)

        if (
            "untrained" in chosen
            and (fresh := model.untrained(derive_seed(seed, "untrained"))) is not None
        ):
            with borrowed(fresh):
                found["untrained"] = refit(fresh, drawn.fit, drawn.test)
        if "isolation" in chosen and leaves_others(parts, task.latents):
            all_differ = replace(pairing, differ="all").draw
            found["isolation"] = refit(model, all_differ(wanted.fit), all_differ(wanted.test))
    outcomes = {name: found[name] for name in chosen if name in found}
    return das_result(latent, split, search.metric, candidates, outcomes, subspaces)


def default_rank(parts: Iterable[Part]) -> int:
    widths = (
        part.variable.width if isinstance(part.variable, Variable) else _LARGEST_DEFAULT_RANK
        for part in parts
    )
    return min(sum(widths) + 1, _LARGEST_DEFAULT_RANK)
