"""What we build on in TransformerLens, and the one rule for leaving a fast path."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

import torch
import transformer_lens
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformer_lens import hook_points
from transformer_lens.ActivationCache import ActivationCache as ActivationCache
from transformer_lens.FactoredMatrix import FactoredMatrix
from transformer_lens.hook_points import HookPoint as HookPoint

from factorlens.core.checks import check_name, unknown_name
from factorlens.models.nn.config import ModelConfig

if TYPE_CHECKING or hasattr(transformer_lens, "HookedRootModule"):
    from transformer_lens.HookedRootModule import HookedRootModule as HookedRootModule
else:
    HookedRootModule = hook_points.HookedRootModule  # version 2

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


class _ByHookName(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise unknown_name("hook", name, (known for known in self if "hook_" in known))


def _stacked(path: str) -> Any:
    def read(model: "LensModule") -> Float[Tensor, "layer ..."]:
        if path.startswith("mlp") and model.cfg.attn_only:
            raise ValueError(f"This model is attn_only, so it has no {path}.")
        return torch.stack([attrgetter(path)(block) for block in model.blocks])

    return property(read, doc=f"`{path}` of every block, on a new first axis.")


class LensModule(HookedRootModule):
    """With the conveniences that HookedTransformer adds, such as weights stacked over `blocks`."""

    cfg: ModelConfig
    blocks: nn.ModuleList

    W_Q, b_Q = _stacked("attn.W_Q"), _stacked("attn.b_Q")
    W_K, b_K = _stacked("attn.W_K"), _stacked("attn.b_K")
    W_V, b_V = _stacked("attn.W_V"), _stacked("attn.b_V")
    W_O, b_O = _stacked("attn.W_O"), _stacked("attn.b_O")
    W_in, b_in = _stacked("mlp.W_in"), _stacked("mlp.b_in")
    W_out, b_out = _stacked("mlp.W_out"), _stacked("mlp.b_out")
    W_E, W_pos = property(attrgetter("embed.W_E")), property(attrgetter("pos_embed.W_pos"))
    W_U, b_U = property(attrgetter("unembed.W_U")), property(attrgetter("unembed.b_U"))

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases before a block or, with `mlp_input`, before its MLP."""
        if not 0 <= layer + mlp_input <= self.cfg.n_layers or layer < 0:
            raise ValueError(f"layer={layer} is outside this model's {self.cfg.n_layers} blocks.")
        total: Tensor = self.b_O[: layer + mlp_input].sum(0)
        if include_mlp_biases and not self.cfg.attn_only:
            total = total + self.b_out[:layer].sum(0)
        return total

    def all_head_labels(self) -> list[str]:
        layers, heads = range(self.cfg.n_layers), range(self.cfg.n_heads)
        return [f"L{layer}H{head}" for layer in layers for head in heads]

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
            wants_all = self.cfg.use_attn_result
            names_filter = [n for n in self.hook_dict if wants_all or not n.endswith("hook_result")]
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
