"""Episodes' inputs as they were drawn, before `render` made them what a model sees."""

from dataclasses import replace

import torch

from factorlens.analysis.plan import Plan
from factorlens.core.definition import Items, is_rendered
from factorlens.core.episodes import Episodes
from factorlens.core.pool import DRAWN_INPUTS
from factorlens.core.task import draw_examples


def redraw(plan: Plan, episodes: Episodes) -> Items:
    """The drawn inputs of the episodes that `plan.sample()` gave."""
    if not is_rendered(plan.task):
        return episodes.x
    sizes = (plan.n_episodes, plan.n_context, episodes.n_query)
    x, y, _, _ = draw_examples(plan.task, *sizes, plan.split, plan.seed)
    if not torch.equal(y, episodes.y):
        raise ValueError(
            f"{type(plan.task).__name__} gives other episodes than its sample_examples does, so "
            "its items cannot be told apart. Override sample_examples or render, and not sample."
        )
    return x


def with_drawn_inputs(plan: Plan, episodes: Episodes) -> Episodes:
    """The episodes that `plan.sample()` gave, with what a pool's posterior needs of them."""
    if not (is_rendered(plan.task) and plan.task._are_of_pool(episodes)):
        return episodes
    return replace(episodes, extras={**episodes.extras, DRAWN_INPUTS: redraw(plan, episodes)})


def has_noisy_rendering(plan: Plan) -> bool:
    """Whether `render` takes random numbers, so that one item can have many looks."""
    if not is_rendered(plan.task):
        return False
    x, _, _, draw = draw_examples(plan.task, 2, plan.n_context, 1, plan.split, plan.seed)
    before = draw.generator.get_state()
    plan.task.render(x, draw)
    return not torch.equal(before, draw.generator.get_state())
