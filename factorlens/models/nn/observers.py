"""The one rule for leaving a fast path, and for handing hooks a value of their own."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from factorlens.models.nn.lens import HookPoint

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_observed(
    *modules: nn.Module, counts: Callable[[Callable[..., Any]], bool] | None = None
) -> bool:
    """Whether anything would notice if these modules were skipped.

    `HookPoint.has_hooks` is not enough: pyvene uses torch's own hooks, and nnsight replaces an
    instance's `forward`. `counts` says which of those functions matter, if not all do.
    """
    if any(getattr(torch_modules, "_global" + table) for table in _HOOK_TABLES):
        return True
    # torch 2.6 cannot compile `vars(module)`, nor torch 2.11 a `:=` inside a generator.
    for module in modules:
        if "forward" in module.__dict__ and (not counts or counts(module.forward)):
            return True
        for table in _HOOK_TABLES:
            hooks = getattr(module, table)
            if hooks and (not counts or any(map(counts, hooks.values()))):
                return True
    return False


def is_plain(*modules: nn.Module) -> bool:
    """Whether these parts of one of our models may be run on some of the tokens only.

    A module that a user has spliced in could depend on the others, or on its place among them.
    """
    return not is_observed(*modules) and all(
        type(module).__module__.startswith("factorlens.")
        or type(module) in (HookPoint, nn.Identity, nn.Sequential)
        for module in modules
    )


def through(hook: nn.Module, value: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Hooks may write into their value, which autograd forbids for views and saved outputs."""
    if is_observed(hook):
        value = hook(value.clone(memory_format=torch.contiguous_format))
    return value
