"""The Bayes ceiling's answers: the task's own posterior, or that over a pool of latents."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.passes import BATCH_SIZE
from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.pool_posterior import is_unbeatable, pool_posterior
from factorlens.core.episodes import Episodes
from factorlens.core.task.base import Task
from factorlens.core.task.latents import LatentPart, Latents
from factorlens.core.variables import Categorical, Variable

Output = Float[Tensor, "batch width"]


def posteriors(plan: Plan, episodes: Episodes, parts: Sequence[LatentPart]) -> list[Output | None]:
    """For `plan.sample()`'s episodes, in the form of a probe's output, where they are known."""
    means = _of_task(plan.task, episodes, parts)
    if plan.task._pool is not None and plan.split == "train":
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
    if (means := pool_posterior(plan, episodes, encode)) is not None:
        return means
    return of_task if is_unbeatable(of_task, encode(episodes.latents)) else None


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
