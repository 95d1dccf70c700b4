"""Contexts on which an algorithm's variables take chosen values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.core.algorithms.algorithm import Algorithm, Variables
from factorlens.core.algorithms.calls import variables_of
from factorlens.core.episodes import Episodes

_MOST_STEPS, _HISTORY = 120, 8
_CLOSE_ENOUGH = 1e-8


def with_queries_of(context: Episodes, queries: Episodes, *, is_chain: bool) -> Episodes:
    """In a chain, the last example's output is the first query."""
    length = context.n_context
    y_context = context.y_context
    if is_chain and length:
        y_context = torch.cat([y_context[:, :-1], queries.x_query[:, :1]], dim=1)
    factors = {
        name: torch.cat([own[:, :length], queries.factors[name][:, length:]], dim=1)
        for name, own in context.factors.items()
    }
    asked = replace(context, x_query=queries.x_query, y_query=queries.y_query)
    return replace(asked, y_context=y_context, factors=factors)


def misses(
    found: Variables, wanted: Variables, scales: Mapping[str, float]
) -> Float[Tensor, " batch"]:
    """The sum of the variables' mean squared errors, each in units of its scale."""
    errors = ((found[name].double() - wanted[name].double()) / scales[name] for name in wanted)
    return torch.stack([each[..., None].flatten(1).square().mean(1) for each in errors]).sum(0)


@torch.inference_mode(False)
def solved(
    algorithm: Algorithm,
    base: Episodes,
    wanted: Variables,
    scales: Mapping[str, float],
    fields: Sequence[str],
) -> Episodes:
    """The base, with these fields moved towards the wanted variables as far as descent gets.

    Descent from the base changes its examples little more than it has to.
    """
    base = base[:]  # which takes it out of inference mode
    units = {name: getattr(base, name).std().nan_to_num().clamp(min=1e-30) for name in fields}
    changes = {name: torch.zeros_like(getattr(base, name), requires_grad=True) for name in fields}
    optimizer = torch.optim.LBFGS(
        changes.values(),
        max_iter=_MOST_STEPS,
        history_size=_HISTORY,
        tolerance_change=_CLOSE_ENOUGH * len(base),
        line_search_fn="strong_wolfe",
    )

    def moved() -> Episodes:
        return replace(base, **{n: getattr(base, n) + units[n] * changes[n] for n in fields})

    def loss() -> Float[Tensor, ""]:
        optimizer.zero_grad()
        total = misses(variables_of(algorithm, moved()), wanted, scales).sum()
        total.backward()
        return total

    try:
        optimizer.step(loss)
    except RuntimeError:  # no gradient passes through summarise
        return base
    with torch.no_grad():
        return moved()
