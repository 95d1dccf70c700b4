"""Episodes whose latents are chosen, not drawn."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from factorlens.analysis.plan import Plan
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import Draw
from factorlens.core.task import Task, begin, draw_episodes, draw_latents
from factorlens.core.variables import Latents


class Redirection(NamedTuple):
    """Episodes to intervene on, and the same queries under the latents that are wanted."""

    base: Episodes
    target: Episodes


def check_has_g(task: Task, analysis: str) -> None:
    if reason := task.why_no_g or task.why_no_latents:
        raise ValueError(
            f"{analysis} scores against g(x, latents), which {type(task).__name__} cannot give: "
            f"{reason}."
        )


def latents_for(plan: Plan, purpose: str) -> Latents:
    return draw_latents(plan.task, plan.n_episodes, _stream(plan, None, purpose))


def episodes_with(plan: Plan, latents: Latents) -> Episodes:
    """One episode for each row of the latents."""
    draw, sizes = _stream(plan, plan.n_context, "sources"), (_count(latents), plan.n_context, 1)
    return draw_episodes(plan.task, sizes, latents, draw)


def redirect(plan: Plan, change: Callable[[Latents], Latents]) -> Redirection:
    """As in `Task.counterfactuals`, the queries are drawn under the changed latents."""
    task, latents = plan.task, latents_for(plan, "base")
    wanted, sizes = change(latents), (plan.n_episodes, plan.n_context, 1)
    draw = _stream(plan, plan.n_context, "examples")
    for_base, for_target = (replace(draw, counterpart=each) for each in (wanted, latents))

    queries = task.sample_examples(*sizes, wanted, for_target.copy())[0][:, plan.n_context :]
    # Both replay one stream, so that only the latents set them apart.
    return Redirection(
        task._with_exact_answers(sizes, latents, for_base.copy(), queries),
        task._with_exact_answers(sizes, wanted, for_target, queries),
    )


def latent_ids(latents: Latents) -> Int[Tensor, " batch"]:
    """One number for each distinct setting of all the latents."""
    flat = [value.reshape(len(value), -1).double() for value in latents.values()]
    ids: Int[Tensor, " batch"] = torch.cat(flat, dim=1).unique(dim=0, return_inverse=True)[1]
    return ids


def _count(latents: Latents) -> int:
    return len(next(iter(latents.values())))


def _stream(plan: Plan, n_context: int | None, purpose: str) -> Draw:
    seed = plan.apart(purpose).seed
    return begin(plan.task, plan.n_episodes, n_context, 1, plan.split, seed)[0]
