"""The algorithms that a task offers by name, and how far apart two sets of answers are."""

from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.core.algorithms import Algorithm, Variables, answers_of, variables_of
from factorlens.core.batch import Answers
from factorlens.core.checks import check_memory, check_name
from factorlens.core.episodes import Episodes, length_range
from factorlens.core.pool import POOL_POSTERIOR, PoolPosterior
from factorlens.core.task import Task
from factorlens.core.variables import Categorical

Distances = Float[Tensor, " batch"]

ROUNDING = 1e-10  # of the answers' variation; single precision leaves about 1e-13

_LEAST_LOG = -50.0  # so that a class that one side rules out is at a finite distance
_TRIAL_EPISODES = 16


def find_algorithm(task: Task, wanted: Algorithm | str) -> Algorithm:
    if isinstance(wanted, Algorithm):
        return wanted
    if not isinstance(wanted, str):
        raise TypeError(f"Expected an fl.Algorithm or the name of the task's own, got {wanted!r}.")
    offered = own if wanted in (own := _own(task)) else offered_by(task)
    check_name("algorithm", wanted, offered)
    if isinstance(found := offered[wanted], str):
        raise ValueError(f"{task} has no {wanted}: {found}.")
    return found


def offered_by(task: Task) -> dict[str, Algorithm | str]:
    """Its own, its reference and its pool's posterior, or else why that cannot be computed."""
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


def distances(task: Task, episodes: Episodes, candidate: Answers, model: Answers) -> Distances:
    """For each episode, the mean squared difference, or KL(candidate ‖ model) in nats."""
    candidate, model = _comparable(task, candidate), _comparable(task, model)
    if isinstance(task.y, Categorical):
        terms = (candidate.exp() * (candidate - model)).sum(-1)
        return terms.clamp(min=0).flatten(1).mean(-1)
    squares = (candidate - model).square()
    if (scored := task.scored_outputs(episodes)) is None:
        return squares.mean((1, 2))
    scored = scored[:, episodes.n_context :]
    return squares.where(scored, 0).sum((1, 2)) / scored.sum((1, 2))


def nearest_constant(task: Task, model: Answers) -> Answers:
    """The one answer that is least far from all of these."""
    return _comparable(task, model).mean((0, 1)).flatten().expand(model.shape)


def _comparable(task: Task, answers: Answers) -> Float[Tensor, "batch n_query ..."]:
    answers = answers.to(torch.float64)
    if isinstance(task.y, Categorical):
        return task.y.unflatten(answers).log_softmax(-1).clamp(min=_LEAST_LOG)
    return answers


def _own(task: Task) -> dict[str, Algorithm | str]:
    own = list(task.algorithms())
    if not all(isinstance(each, Algorithm) for each in own):
        raise TypeError(f"{type(task).__name__}.algorithms must return a list of fl.Algorithm.")
    if len({each.name for each in own}) < len(own):
        raise ValueError(f"{type(task).__name__}.algorithms gives two the same name. Rename one.")
    return {each.name: each for each in own}


def _pool_algorithm(posterior: PoolPosterior) -> Algorithm | str:
    """Its variable `posterior` has a weight a latent."""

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
