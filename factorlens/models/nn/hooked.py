"""A HookedRootModule with the conveniences that HookedTransformer adds to it."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.core.checks import check_name, unknown_name
from factorlens.models.nn.config import ModelConfig
from factorlens.models.nn.lens import ActivationCache, HookedRootModule
from factorlens.models.nn.weights import StackedWeights


class _ByHookName(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise unknown_name("hook", name, (known for known in self if "hook_" in known))


class LensModule(StackedWeights, HookedRootModule):
    def setup(self) -> None:
        super().setup()  # type: ignore[no-untyped-call]
        self.mod_dict, self.hook_dict = _ByHookName(self.mod_dict), _ByHookName(self.hook_dict)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def config(self) -> ModelConfig:
        """`cfg`, under the name that pyvene looks for."""
        return self.cfg

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        """Whether a full cache includes `hook_result`. A hook placed there always runs."""
        self.cfg.use_attn_result = use_attn_result

    def run_with_cache(
        self,
        *inputs: Any,
        names_filter: str | Sequence[str] | Callable[[str], bool] | None = None,
        return_cache_object: bool = True,
        remove_batch_dim: bool = False,
        **options: Any,
    ) -> tuple[Float[Tensor, "batch prediction d_out"], Any]:
        """The predictions and an `ActivationCache`, with TransformerLens's options."""
        if names_filter is None:
            names_filter = [
                name
                for name in self.hook_dict
                if self.cfg.use_attn_result or not name.endswith("hook_result")
            ]
        elif not callable(names_filter):
            names_filter = [names_filter] if isinstance(names_filter, str) else list(names_filter)
            for name in names_filter:
                check_name("hook", name, self.hook_dict)
        if remove_batch_dim and inputs and len(inputs[0]) != 1:
            raise ValueError(f"remove_batch_dim needs one episode, got {len(inputs[0])}.")
        predictions, cache = super().run_with_cache(
            *inputs, names_filter=names_filter, remove_batch_dim=remove_batch_dim, **options
        )
        if return_cache_object:
            cache = ActivationCache(cache, self, has_batch_dim=not remove_batch_dim)
        return predictions, cache

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        # Every move and cast ends here, and the patching helpers allocate on cfg.device.
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self.cfg.device, self.cfg.dtype = str(self.device), next(self.parameters()).dtype
        return self
