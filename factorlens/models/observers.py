"""The one rule for leaving a fast path."""

from torch import nn
from torch.nn.modules import module as torch_modules

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_observed(*modules: nn.Module) -> bool:
    """Whether anything would notice if these modules were skipped.

    `HookPoint.has_hooks` is not enough: pyvene uses torch's own hooks, and nnsight replaces an
    instance's `forward`.
    """
    return any(getattr(torch_modules, "_global" + table) for table in _HOOK_TABLES) or any(
        "forward" in vars(module) or any(getattr(module, table) for table in _HOOK_TABLES)
        for module in modules
    )
