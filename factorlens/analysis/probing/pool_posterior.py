"""The posterior over a pool of latents, from how well each explains the context through `g`.

A task states no likelihood. This one takes the inputs to say nothing of the latent, and any noise
to be normal. It is used only where the episodes bear that out, or where its answers are so good
that nothing could do better.
"""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.drawn_inputs import draw_examples, redraw
from factorlens.core.episodes import Episodes
from factorlens.core.task.base import Task
from factorlens.core.task.latents import Latents
from factorlens.core.task.sampling import Values
from factorlens.core.variables import Categorical

Encoded = Float[Tensor, "batch width"]
Misfit = Float[Tensor, "batch n_context size"]

_MOST_OUTPUTS = 2**28  # of g, over all pairs of an episode and a latent
_INPUTS_AT_ONCE = 2**20
_NEARLY_PERFECT = 0.005  # the share of the variance that may be left
_ROUNDING = 1e-5  # of the outputs' size


def pool_posterior(
    plan: Plan, episodes: Episodes, encode: Callable[[Latents], Encoded]
) -> Encoded | None:
    """The posterior mean of `encode`, or `None` if it would be no ceiling or take too long."""
    task, pool = plan.task, plan.task._pool
    assert pool is not None
    values, truth = encode(pool.latents).double(), encode(episodes.latents)
    if not plan.n_context:
        return values.mean(0).to(truth).expand_as(truth)
    if pool.size * episodes.y_context.numel() > _MOST_OUTPUTS:
        return None
    x, y = redraw(plan, episodes)[:, : plan.n_context], episodes.y_context
    noise = misfit_of(task, x, y, episodes.latents)
    precision = 1 / noise.square().mean((0, 1)).clamp(min=1e-100)
    means = []
    for rows in torch.arange(len(x)).split(max(1, _INPUTS_AT_ONCE // pool.size // x[0].numel())):
        own, members = torch.cartesian_prod(rows, torch.arange(pool.size)).T
        latents = {name: each[members] for name, each in pool.latents.items()}
        surprise = misfit_of(task, x[own], y[own], latents).square_().sum(1) @ precision / 2
        weights = (-surprise.nan_to_num(nan=torch.inf)).reshape(len(rows), -1).softmax(1)
        means.append(weights @ values)
    mean = torch.cat(means).to(truth)
    return mean if is_unbeatable(mean, truth) or is_exact(plan, x, y, noise) else None


def is_unbeatable(means: Encoded, truth: Encoded) -> bool:
    errors, rounding = (means - truth).square().mean(0), _ROUNDING**2 * truth.square().mean(0)
    return bool((errors <= _NEARLY_PERFECT * truth.var(0) + rounding + _ROUNDING**4).all())


def misfit_of(task: Task, x: Values, y: Values, latents: Latents) -> Misfit:
    exact = task.g(x, latents)
    misfit = y != exact if isinstance(task.y, Categorical) else y - exact
    return misfit.reshape(*y.shape[:2], -1).double()


def is_exact(plan: Plan, x: Values, y: Values, noise: Misfit) -> bool:
    """Whether other latents would have had the same inputs and noise, and the noise is normal."""
    rounding = 0 if isinstance(plan.task.y, Categorical) else _ROUNDING * float(y.abs().mean())
    others: dict[str, Tensor] = {}

    def shifted(latents: Latents) -> Latents:
        others.update({name: each.roll(1, 0) for name, each in latents.items()})
        return others

    other_x, other_y = (each[:, : plan.n_context] for each in draw_examples(plan, shifted)[:2])
    if not torch.equal(x, other_x):
        return False
    if (misfit_of(plan.task, x, other_y, others) - noise).abs().mean() > rounding:
        return False
    noise = noise[..., noise.abs().mean((0, 1)) > rounding]
    if not noise.numel():
        return True
    standard = noise / noise.square().mean((0, 1)).sqrt()
    # Independent normal values have a fourth moment of 3, and their sums a known variance.
    peakedness = standard.pow(4).mean() / 3
    dependence = standard.flatten(1).sum(1).square().mean() / standard[0].numel()
    slack = 0.1 + 4 * math.sqrt(2 / len(noise))
    return bool(abs(peakedness - 1) < slack and abs(dependence - 1) < slack)
