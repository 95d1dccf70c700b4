"""Prompts that start alike have the same activations there, so an MLP computes those once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.core.batch import Rows, findings
from factorlens.models.nn.kernels import override
from factorlens.models.nn.lens import is_observed
from factorlens.models.passes import agree

Tokens = Int[Tensor, "row pos"]
Stream = Float[Tensor, "row pos d_model"]

_LEAST_SHARE, _LEAST_WIDTH = 0.06, 256  # below these, copying costs what it saves
_BY_TOKEN = "treats each token alone"


def in_alphabetical_order(tokens: Tokens) -> Rows:
    return torch.from_numpy(np.lexsort(tokens.T.flip(0).numpy()))


@contextmanager
def sharing_prefixes(model: Any, tokens: Tokens) -> Iterator[None]:
    """For one pass of a bridge over these tokens, on a CPU. An MLP with a hook runs as ever."""
    with ExitStack() as stack:
        if getattr(model.cfg, "d_model", 0) >= _LEAST_WIDTH:
            distinct, copies = _first_with_each_prefix(tokens).unique(return_inverse=True)
            is_worthwhile = len(distinct) <= (1 - _LEAST_SHARE) * tokens.numel()
            for block in getattr(model, "blocks", ()) if is_worthwhile else ():
                mlp = getattr(block, "mlp", None)
                if isinstance(mlp, nn.Module) and not is_observed(*mlp.modules()):
                    override(stack, mlp, forward=partial(_once_each, mlp, distinct, copies))
        yield


def _first_with_each_prefix(tokens: Tokens) -> Int[Tensor, "row pos"]:
    """For each token, a flat index that is the same wherever the text up to it is."""
    order, (n_rows, width) = in_alphabetical_order(tokens), tokens.shape
    is_new = (tokens[order] == tokens[order.roll(1)]).cumprod(1) == 0
    firsts = order[(torch.arange(n_rows)[:, None] * is_new).cummax(0).values]
    return (firsts * width + torch.arange(width))[order.argsort()]


def _once_each(
    mlp: nn.Module, distinct: Rows, copies: Int[Tensor, "row pos"], *given: Any, **options: Any
) -> Any:
    plain = partial(type(mlp).forward, mlp)
    if len(given) == 1 and not options and given[0].shape[:2] == copies.shape:
        own = given[0].flatten(0, 1)[distinct]
        # An edit may have made them differ, and each needs a gradient of its own.
        if not own.requires_grad and torch.equal(own[copies], given[0]):
            known = findings(mlp)
            if _BY_TOKEN in known or _treats_tokens_alone(plain, own[None, :4]):
                known.add(_BY_TOKEN)
                return plain(own[None])[0, copies]
    return plain(*given, **options)


def _treats_tokens_alone(mlp: Callable[[Stream], Any], row: Stream) -> bool:
    together, apart = mlp(row), mlp(row.transpose(0, 1))
    return isinstance(together, Tensor) and agree(apart.transpose(0, 1), together, row.dtype)
