"""The posterior over a task's pool of latents, as an algorithm."""

import math
from collections.abc import Callable, Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.answers import Answers
from factorlens.analysis.plan import Plan, usual_length
from factorlens.analysis.probing.drawn_inputs import draw_examples
from factorlens.analysis.probing.pool_posterior import is_exact, misfit_of
from factorlens.core.algorithms.algorithm import Algorithm, Variables
from factorlens.core.episodes import Episodes
from factorlens.core.memory import check_memory
from factorlens.core.task.base import Task
from factorlens.core.task.latents import Latents
from factorlens.core.task.sampling import Values
from factorlens.core.variables import Categorical

POOL_POSTERIOR = "pool posterior"

Means = Callable[[Values, Latents], Float[Tensor, "batch n d_out"]]
"""The mean of y's encoding: for classes, their probabilities."""

_LARGEST_POOL = 2**16
_VALUES_AT_ONCE = 2**20
_TRIAL_VALUES = 2**17
_LEAST_PROBABILITY = 1e-30


def pool_algorithm(task: Task) -> Algorithm | str:
    """Or the reason why it cannot be computed. Its variable `posterior` has a weight a latent."""
    pool, y = task._pool, task.y
    assert pool is not None
    if pool.size > _LARGEST_POOL:
        return f"the pool has {pool.size:,} latents, and the limit is {_LARGEST_POOL:,}"
    if type(task).render is not Task.render:
        return "the model does not see the inputs that g takes"
    if isinstance(noise := _noise_of(task), str):
        return noise
    means, precision = noise

    def over_pool(x: Values) -> Iterator[tuple[slice, Float[Tensor, "member batch n d_out"]]]:
        items = x.flatten(0, 1)
        step = max(1, _VALUES_AT_ONCE // (len(items) * max(task.x.size, y.width)))
        for start in range(0, pool.size, step):
            members = slice(start, min(start + step, pool.size))
            latents = {name: each[members] for name, each in pool.latents.items()}
            repeated = items.expand(members.stop - start, *items.shape).contiguous()
            yield members, means(repeated, latents).unflatten(1, x.shape[:2])

    def summarise(episodes: Episodes) -> Variables:
        what = f"Weighing {pool.size:,} latents in {len(episodes):,} episodes"
        check_memory(what, 24 * len(episodes) * pool.size, "Lower n_episodes.")
        seen = y.encode(episodes.y_context)
        fit = torch.zeros(len(episodes), pool.size, dtype=torch.float64)
        for members, mean in over_pool(episodes.x_context) if episodes.n_context else ():
            if precision is None:
                fit[:, members] = (seen * mean.clamp(min=_LEAST_PROBABILITY).log()).sum((2, 3)).T
            else:
                fit[:, members] = -((mean - seen).square_().sum(2).double() @ precision).T / 2
        return {"posterior": fit.nan_to_num(nan=-torch.inf).softmax(-1)}

    def answer(variables: Variables, x_query: Values) -> Answers:
        mixed = torch.zeros(*x_query.shape[:2], y.width, dtype=torch.float64)
        for members, mean in over_pool(x_query):
            weights = variables["posterior"][:, members].double()
            mixed += torch.einsum("bm,mbnd->bnd", weights, mean.double())
        return mixed.log() if isinstance(y, Categorical) else mixed

    return Algorithm(POOL_POSTERIOR, summarise=summarise, answer=answer)


def _noise_of(task: Task) -> tuple[Means, Float[Tensor, " d_out"] | None] | str:
    """A task states no likelihood, so one is taken only where its episodes bear it out."""
    n_context = max(1, usual_length(task, None))
    n_episodes = max(256, _TRIAL_VALUES // (n_context * task.y.width))
    plan = Plan(task, "train", n_context, n_episodes, 0)
    episodes, is_classes = plan.sample(), isinstance(task.y, Categorical)
    x, y = episodes.x_context, episodes.y_context
    exact = task._encoded_answers

    def drawn(x: Values, latents: Latents) -> Answers:
        return task.y.unflatten(task.decode(x, latents)).softmax(-1).flatten(2)

    if not _has_neutral_inputs(plan):
        return "the inputs depend on the latent, in a way that the task does not state"
    if not is_classes:
        noise = misfit_of(task, x, y, episodes.latents)
        precision = 1 / noise.square().mean((0, 1)).clamp(min=1e-100)
        return (exact, precision) if is_exact(plan, x, y, noise) else "the noise is not normal"
    if _could_give(exact(x, episodes.latents), task.y.encode(y)):
        return exact, None
    has_plain_latents = not any(isinstance(each, Categorical) for each in task.latents.values())
    can_decode = type(task).decode is not Task.decode and has_plain_latents
    if can_decode and _could_give(drawn(x, episodes.latents), task.y.encode(y)):
        return drawn, None
    return "the labels are noisy, and the task's decode does not give their probabilities"


def _has_neutral_inputs(plan: Plan) -> bool:
    def shifted(latents: Latents) -> Latents:
        return {name: each.roll(1, 0) for name, each in latents.items()}

    # In a chain, every input after the first is an output, whose likelihood is counted.
    own = slice(1 if plan.task.queries_follow_context else None)
    return torch.equal(draw_examples(plan)[0][:, own], draw_examples(plan, shifted)[0][:, own])


def _could_give(probabilities: Answers, seen: Answers) -> bool:
    """Whether the labels are as surprising as these probabilities expect them to be."""
    if (seen * (probabilities == 0)).any():
        return False
    logs = probabilities.clamp(min=_LEAST_PROBABILITY).log().double()
    excess = ((seen - probabilities) * logs).sum((1, 2))
    return bool(excess.mean().abs() <= 5 * excess.std() / math.sqrt(len(excess)) + 1e-4)
