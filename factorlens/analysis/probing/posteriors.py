"""The Bayes ceiling's answers: the task's own posterior, or that over a pool of latents."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.runner import BATCH_SIZE
from factorlens.core.episodes import Episodes
from factorlens.core.pool import PoolPosterior
from factorlens.core.task import Task
from factorlens.core.variables import Categorical, LatentPart, Latents, Variable

Output = Float[Tensor, "batch width"]

_NEARLY_PERFECT = 0.005  # the share of the variance that may be left
_ROUNDING = 1e-5  # of the values' size


def posteriors(plan: Plan, episodes: Episodes, parts: Sequence[LatentPart]) -> list[Output | None]:
    """For `plan.sample()`'s episodes, in the form of a probe's output, where they are known."""
    means = _of_task(plan.task, episodes, parts)
    if plan.task._are_of_pool(episodes):
        # The task's posterior takes every latent to be possible, so a probe can beat it here.
        means = [_of_pool(plan, episodes, *each) for each in zip(parts, means, strict=True)]
    return [
        each.log() if each is not None and isinstance(part.variable, Categorical) else each
        for part, each in zip(parts, means, strict=True)
    ]


def _of_pool(
    plan: Plan, episodes: Episodes, part: LatentPart, of_task: Output | None
) -> Output | None:
    def encode(latents: Latents) -> Output:
        assert isinstance(part.variable, Variable)
        return part.variable.encode(part.select(latents[part.name]))

    if of_task is None:
        return None
    posterior, truth = PoolPosterior.of(plan.task), encode(episodes.latents)
    if posterior.is_affordable(episodes):
        x = plan.drawn_inputs(episodes)[:, : plan.n_context]
        means = posterior.mean_of(encode(posterior.pool.latents), x, episodes.y_context)
        if not posterior.doubt or _is_unbeatable(means, truth):
            return means
    return of_task if _is_unbeatable(of_task, truth) else None


def _is_unbeatable(means: Output, truth: Output) -> bool:
    """Then they are a ceiling, whatever the likelihood."""
    errors, rounding = (means - truth).square().mean(0), _ROUNDING**2 * truth.square().mean(0)
    return bool((errors <= _NEARLY_PERFECT * truth.var(0) + rounding + _ROUNDING**4).all())


def _of_task(task: Task, episodes: Episodes, parts: Sequence[LatentPart]) -> list[Output | None]:
    pieces: list[list[Output]] = [[] for _ in parts]
    for batch in episodes.batches(BATCH_SIZE):
        offered = task.posterior(batch)
        for own, part in zip(pieces, parts, strict=True):
            if (posterior := offered.get(part.name)) is None:
                continue
            whole = task.latents[part.name]
            classes = (whole.n_classes,) if isinstance(whole, Categorical) else ()
            if posterior.shape != (shape := (*batch.latents[part.name].shape, *classes)):
                raise ValueError(
                    f"The task's posterior for {part.name!r} has shape {list(posterior.shape)}, "
                    f"but needs {list(shape)}."
                )
            own.append(part.select(posterior).reshape(len(batch), -1))
    return [torch.cat(own) if own else None for own in pieces]
