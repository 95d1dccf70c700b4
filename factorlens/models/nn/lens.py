"""The parts of TransformerLens that we build on, from wherever its version keeps them."""

from typing import TYPE_CHECKING

import transformer_lens
from transformer_lens import hook_points
from transformer_lens.ActivationCache import ActivationCache
from transformer_lens.FactoredMatrix import FactoredMatrix
from transformer_lens.hook_points import HookPoint

if TYPE_CHECKING or hasattr(transformer_lens, "HookedRootModule"):
    from transformer_lens.HookedRootModule import HookedRootModule
else:
    HookedRootModule = hook_points.HookedRootModule  # version 2

__all__ = ["ActivationCache", "FactoredMatrix", "HookPoint", "HookedRootModule"]
