"""Ablating attention in someone else's model, at each block's `hook_attn_out`."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from factorlens.models.nn.lens import HookPoint
from factorlens.models.wrapped.foreign import attached, block_prefixes, named_points

_OUTPUT = "hook_attn_out"
_OTHER_MIXER = re.compile(r"blocks\.\d+\.(mamba|mixer|ssm|linear_attn)(?=\.)")
_INSIDE = re.compile(r"(^|\.)(attn|ln1_post)\.")


def attention_outputs(model: nn.Module) -> dict[str, HookPoint]:
    """By the prefix of their block. A block without one might still mix tokens, so it raises."""
    points = named_points(model)
    found = {n.removesuffix(_OUTPUT): p for n, p in points.items() if n.endswith(_OUTPUT)}
    missing = [prefix for prefix in block_prefixes(points) if prefix not in found]
    if missing or not found:
        raise ValueError(
            f"Attention is ablated at each block's {_OUTPUT}, but this model has no "
            f"{''.join(missing[:1])}{_OUTPUT}. Pass whatever mixes tokens through a HookPoint of "
            "that name."
        )
    if mixer := next(filter(None, map(_OTHER_MIXER.search, points)), None):
        raise ValueError(
            f"{mixer[0]} mixes tokens beside attention, so ablating attention would not cut a "
            "token off from its context. Run the analysis with no examples instead."
        )
    return found


def is_inside_attention(model: nn.Module, point: HookPoint) -> bool:
    """Whether the point would still see other tokens while attention is ablated."""
    return bool(_INSIDE.search(str(point.name))) and point not in attention_outputs(model).values()


@contextmanager
def ablated(model: nn.Module, mode: str) -> Iterator[None]:
    """For one forward pass."""
    with ExitStack() as stack:
        for prefix, point in attention_outputs(model).items():
            stack.enter_context(_replaced(model, prefix, point, mode))
        yield


@contextmanager
def _replaced(model: nn.Module, prefix: str, point: HookPoint, mode: str) -> Iterator[None]:
    normalized: list[Tensor] = []
    ran = False

    def keep(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        normalized[:] = [output]

    def replace(module: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
        nonlocal ran
        ran = True
        if mode == "zero":
            return torch.zeros_like(inputs[0])
        if not normalized or normalized[-1].shape != inputs[0].shape:
            raise ValueError(
                f"Ablation by 'identity' passes on the output of {prefix}ln1, but this model has "
                "none of the right shape before its attention. Use 'zero'."
            )
        return normalized.pop().clone()

    with ExitStack() as stack:
        if mode == "identity":
            with suppress(AttributeError):  # `replace` says what is missing
                norm = model.get_submodule(prefix + "ln1")
                stack.enter_context(norm.register_forward_hook(keep))
        # A bridge may run a point only if it has a hook of TransformerLens's, as Granite's does.
        stack.enter_context(attached(model, [(prefix + _OUTPUT, lambda value, hook: None)]))
        # A pre-hook, so that all hooks on the point see the ablated value.
        stack.enter_context(point.register_forward_pre_hook(replace))
        yield
    if not ran:
        raise ValueError(
            f"{prefix}{_OUTPUT} did not run, so attention was not ablated. Pass attention's "
            "output through that HookPoint."
        )
