"""Drawing the base, source and target of an interchange intervention."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.randomness import Draw
from factorlens.core.task.definition import TaskDefinition
from factorlens.core.task.latents import LatentPart, Latents, redraw_until, swap
from factorlens.core.task.sampling import Sizes, Values, assemble, belongs, draw_latents

_MOST_REDRAWS = 1000
_MOST_SPLICED = 0.05


class Counterfactuals(NamedTuple):
    """Pairs for an interchange intervention, with what should come of it.

    Attributes:
        base: The episodes to intervene on.
        source: The episodes that the new value comes from.
        target: The base as it would be with the source's value of the latent. It has the base's
            queries, and `target.y_query` is the noise-free counterfactual answer.
    """

    base: Episodes
    source: Episodes
    target: Episodes


def draw_counterfactuals(
    task: TaskDefinition,
    parts: Sequence[LatentPart],
    sizes: Sizes,
    draw: Draw,
    differ: str,
    same_query: bool,
) -> Counterfactuals:
    n_pairs, length, _ = sizes
    base_latents, other_latents = _draw_pairs(task, parts, n_pairs, draw)
    target_latents = swap(parts, base_latents, other_latents)

    # Base and target replay one stream, so that only the latent sets them apart.
    for_base, for_target = (replace(draw, counterpart=z) for z in (target_latents, base_latents))
    queries = task.sample_examples(*sizes, target_latents, for_target.copy())[0][:, length:]
    target = with_exact_answers(task, sizes, target_latents, for_target.copy(), queries)
    base = with_exact_answers(task, sizes, base_latents, for_base, queries)
    source_latents = target_latents if differ == "one" else other_latents
    source = with_exact_answers(
        task, sizes, source_latents, for_target, queries if same_query else None
    )
    return Counterfactuals(base, source, target)


def _draw_pairs(
    task: TaskDefinition, parts: Sequence[LatentPart], n_pairs: int, draw: Draw
) -> tuple[Latents, Latents]:
    """The base's latents, and those that the parts are taken from."""
    if reason := getattr(task, "why_no_counterfactuals", None):
        raise ValueError(f"{type(task).__name__} has no counterfactuals: {reason}.")
    can_swap = getattr(task, "can_swap", lambda base, target: None)
    sample = partial(draw_latents, task, n_pairs, draw)
    base = redraw_until(sample, lambda own: can_swap(own, own), f"No latents of {task} can swap.")

    def is_usable(other: Latents) -> Bool[Tensor, " batch"] | None:
        target = swap(parts, base, other)
        found = [belongs(task, target, draw.split), can_swap(base, target)]
        conditions = [each for each in found if each is not None]
        return torch.stack(conditions).all(0) if conditions else None

    return base, redraw_until(
        sample,
        is_usable,
        f"Swapping {parts[0].name!r} keeps leaving the {draw.split} split of {task}. Use "
        "split='train'.",
    )


def with_exact_answers(
    task: TaskDefinition, sizes: Sizes, latents: Latents, draw: Draw, queries: Values | None
) -> Episodes:
    """Episodes with these queries, or with their own, and with `g` as the answers."""
    x, y = task.sample_examples(*sizes, latents, draw)
    length = sizes[1]
    if queries is not None:
        if task.queries_follow_context:
            x, y = _leading_to(queries, task, sizes, latents, draw, x, y)
        x = torch.cat([x[:, :length], queries], dim=1)
    y = torch.cat([y[:, :length], task.g(x[:, length:], latents)], dim=1)
    return assemble(task, sizes, latents, x, y, draw)


def _leading_to(
    queries: Values,
    task: TaskDefinition,
    sizes: Sizes,
    latents: Latents,
    draw: Draw,
    x: Values,
    y: Values,
) -> tuple[Values, Values]:
    """Redraw each sequence until its own first query is the wanted one."""
    n_pairs, length, n_query = sizes
    x, y = x.clone(), y.clone()
    for _ in range(_MOST_REDRAWS):
        rows = (x[:, length] != queries[:, 0]).reshape(n_pairs, -1).any(-1).nonzero()[:, 0]
        if not len(rows):
            break
        own = {name: values[rows] for name, values in latents.items()}
        x[rows], y[rows] = task.sample_examples(len(rows), length, n_query, own, draw)
    if len(rows) > _MOST_SPLICED * n_pairs:
        raise ValueError(
            f"{len(rows)} of {n_pairs} sequences of {type(task).__name__} never led to their "
            "query. queries_follow_context needs a few discrete states that every latent can reach."
        )
    return x, y
