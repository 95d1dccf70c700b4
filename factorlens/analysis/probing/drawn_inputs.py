"""Episodes' inputs as they were drawn, before `render` made them what a model sees."""

from collections.abc import Callable

import torch

from factorlens.analysis.plan import Plan
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import Draw
from factorlens.core.task import sampling
from factorlens.core.task.base import Task
from factorlens.core.task.latents import Latents
from factorlens.core.task.sampling import Values


def draw_examples(
    plan: Plan, change: Callable[[Latents], Latents] | None = None
) -> tuple[Values, Values, Draw]:
    """The inputs and outputs of `plan.sample()`, or what its stream gives for other latents."""
    task = plan.task
    draw, sizes = sampling.begin(task, plan.n_episodes, plan.n_context, 1, plan.split, plan.seed)
    latents = sampling.draw_latents(task, plan.n_episodes, draw)
    return *task.sample_examples(*sizes, change(latents) if change else latents, draw), draw


def redraw(plan: Plan, episodes: Episodes) -> Values:
    """The drawn inputs of the episodes that `plan.sample()` gave."""
    if type(plan.task).render is Task.render:
        return episodes.x
    x, y, _ = draw_examples(plan)
    if not torch.equal(y, episodes.y):
        raise ValueError(
            f"{type(plan.task).__name__} gives other episodes than its sample_examples does, so "
            "its items cannot be told apart. Override sample_examples or render, and not sample."
        )
    return x


def has_noisy_rendering(plan: Plan) -> bool:
    """Whether `render` takes random numbers, so that one item can have many looks."""
    if type(plan.task).render is Task.render:
        return False
    x, _, draw = draw_examples(plan.sized(2))
    before = draw.generator.get_state()
    plan.task.render(x, draw)
    return not torch.equal(before, draw.generator.get_state())
