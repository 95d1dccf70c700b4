"""Which heads attend as induction heads do, and which to the previous token?"""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from factorlens.analysis.circuit.edges import hook_beside
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.runner import BATCH_SIZE, whole_activations
from factorlens.analysis.token_groups import TokenGroups, rearranged
from factorlens.analysis.token_table import TokenTable
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import Site, members

_SCORES = ("induction", "previous_token")
_LEAST_ATTENTION = 0.3


def attention_scores(
    model: Model, groups: TokenGroups, plan: Plan, heads: Sequence[Site]
) -> dict[str, list[float]]:
    """From 0 for uniform attention to 1. Each is the higher of two, as models tokenise differently.

    An induction head attends from the token that answers to the outputs of the query's input, or
    from every token of a repeated example to the one after its first occurrence. A previous-token
    head attends from an example's output to its input, or from every token to the one before it.
    """
    hooks = [hook_beside(each, "hook_pattern") for each in dict.fromkeys(e.hook for e in heads)]
    if not all(name in model.hook_dict for name in hooks):
        return {name: [math.nan] * len(heads) for name in _SCORES}
    n, is_chain = plan.n_context, plan.task.queries_follow_context
    period = n if is_chain else -(-n // 2)
    episodes = plan.sample() if is_chain else _repeating(plan.sample(), period)
    is_same = (episodes.x_context == episodes.x_query).reshape(len(episodes), n, -1).all(-1)
    batch, sums, counts = model.prepare(episodes), torch.zeros(4, len(heads)), torch.zeros(4, 1)
    asking = batch.locate(members(groups.layer_at(heads[0].hook).usual)[0]).positions
    for rows in batch.passes(BATCH_SIZE // 8):
        found = whole_activations(model, batch, rows, hooks)
        patterns = torch.cat(list(found.values()), 1).float().cpu()
        width = patterns.shape[-1]
        tokens = TokenTable.of(groups, heads[0].hook, width, batch, batch, rows)
        items = (tokens.items - int(is_chain)).expand(len(rows), -1)  # in a chain, the next token
        is_output = (items >= 0) & (items < n) & (tokens.is_y | is_chain | ~tokens.is_y.any())
        is_wanted = is_output & is_same[rows].gather(1, items.clamp(0, n - 1))
        reader, source = torch.arange(width)[:, None], torch.arange(width)
        last = asking.expand(len(episodes), -1)[rows, -1, None, None] % width
        is_repeat = ((items >= period) & (items < n))[..., None]
        shift = (_last(items == period) - _last(items == 0))[:, None, None]
        wanted = (
            (reader == last) & is_wanted[:, None],
            is_repeat & (source == reader - shift + 1) & (shift > 1),
            (source == reader - 1) & is_output[..., None] & (tokens.is_x | is_chain)[:, None],
            (source == reader - 1)
            & ((items > 0) & (items < n))[..., None],  # the first may be padded
        )
        is_visible = patterns.ne(0).any(1)
        uniform = is_visible / is_visible.sum(-1, keepdim=True).clamp(min=1)
        for number, where in enumerate(wanted):
            chance = (uniform * where).sum()
            sums[number] += torch.einsum("bhrs,brs->h", patterns, where.float()) - chance
            counts[number] += where.any(-1).sum() - chance
    means = (sums / counts.clamp(min=1)).unflatten(0, (2, 2)).amax(1)
    return dict(zip(_SCORES, means.tolist(), strict=True))


def label_of(head: "pd.Series[Any]") -> str:
    best = max(_SCORES, key=lambda name: head[name])
    return best.replace("_", " ") if head[best] >= _LEAST_ATTENTION else ""


def _repeating(episodes: Episodes, period: int) -> Episodes:
    """The examples come again after so many, and each query is one of their inputs."""
    items = (torch.arange(episodes.n_context + 1) % period).repeat(len(episodes), 1)
    items[:, -1] = torch.arange(len(episodes)) % period
    return rearranged(episodes, items)


def _last(where: Bool[Tensor, "batch pos"]) -> Int[Tensor, " batch"]:
    return (where * torch.arange(where.shape[1])).amax(1)
