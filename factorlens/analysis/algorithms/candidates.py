"""The algorithms that a call names, or that its task brings."""

from collections.abc import Iterable
from typing import cast

from factorlens.analysis.algorithms.distances import ROUNDING, distances, nearest_constant
from factorlens.core.algorithms import Algorithm, Variables, answers_of, variables_of
from factorlens.core.batch import Answers
from factorlens.core.checks import check_memory, check_name, listed
from factorlens.core.episodes import Episodes, length_range
from factorlens.core.pool import POOL_POSTERIOR, PoolPosterior
from factorlens.core.task import Task

Candidates = Algorithm | str | Iterable[Algorithm | str] | None

_TRIAL_EPISODES = 16
_MOST_CANDIDATES = 1024


def candidates_of(task: Task, wanted: Candidates) -> tuple[list[Algorithm], dict[str, str]]:
    """With the reason for each usual one that is left out."""
    if wanted is None:
        offered = _offered(task)
        found = [each for each in offered.values() if isinstance(each, Algorithm)]
        left_out = {name: each for name, each in offered.items() if isinstance(each, str)}
    else:
        given = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else wanted
        found, left_out = (
            [
                find_algorithm(task, each)
                for each in listed("algorithms", given, at_most=_MOST_CANDIDATES)
            ],
            {},
        )
    if not found:
        raise ValueError(
            "There is no algorithm to compare with. Pass algorithms=[fl.Algorithm(...)], or give "
            f"{type(task).__name__} a method algorithms() that returns some."
        )
    names = [each.name for each in found]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two algorithms are named {repeated[0]!r}. Give each its own name.")
    return found, left_out


def find_algorithm(task: Task, wanted: Algorithm | str) -> Algorithm:
    if isinstance(wanted, Algorithm):
        return wanted
    if not isinstance(wanted, str):
        raise TypeError(f"Expected an fl.Algorithm or the name of the task's own, got {wanted!r}.")
    offered = _own(task)
    check_name("algorithm", wanted, known := offered if wanted in offered else _offered(task))
    if isinstance(found := known[wanted], str):
        raise ValueError(f"{task} has no {wanted}: {found}.")
    return found


def _own(task: Task) -> dict[str, Algorithm | str]:
    own = list(task.algorithms())
    if not all(isinstance(each, Algorithm) for each in own):
        raise TypeError(f"{type(task).__name__}.algorithms must return a list of fl.Algorithm.")
    if len({each.name for each in own}) < len(own):
        raise ValueError(f"{type(task).__name__}.algorithms gives two the same name. Rename one.")
    return {each.name: each for each in own}


def _offered(task: Task) -> dict[str, Algorithm | str]:
    offered = _own(task)
    if task.reference_name not in offered and _has_other_reference(task):
        offered[task.reference_name] = Algorithm(
            task.reference_name,
            summarise=lambda episodes: {"answer": cast(Answers, task.reference(episodes))},
            answer=lambda variables, x_query: variables["answer"],
        )
    if task._pool is not None and POOL_POSTERIOR not in offered:
        offered[POOL_POSTERIOR] = _pool_algorithm(PoolPosterior.of(task))
    return offered


def _pool_algorithm(posterior: PoolPosterior) -> Algorithm | str:
    """Or the reason why it cannot be computed. Its variable `posterior` has a weight a latent."""

    def summarise(episodes: Episodes) -> Variables:
        what = f"Weighing {posterior.pool.size:,} latents in {len(episodes):,} episodes"
        check_memory(what, 24 * len(episodes) * posterior.pool.size, "Lower n_episodes.")
        fit = posterior.log_likelihoods(episodes.x_context, episodes.y_context)
        return {"posterior": fit.softmax(-1)}

    return posterior.why_no_algorithm or Algorithm(
        POOL_POSTERIOR,
        summarise=summarise,
        answer=lambda variables, x_query: posterior.mix(variables["posterior"], x_query),
    )


def _has_other_reference(task: Task) -> bool:
    """One of the task's algorithms under another name would always tie with it."""
    episodes = task.sample(_TRIAL_EPISODES, n_context=length_range(task.n_context).middle, seed=0)
    if (reference := task.reference(episodes)) is None:
        return False
    spread = distances(task, episodes, nearest_constant(task, reference), reference).mean()
    for each in task.algorithms():
        answers = answers_of(each, variables_of(each, episodes), episodes.x_query, task.y)
        if distances(task, episodes, answers, reference).mean() <= ROUNDING * spread:
            return False
    return True
