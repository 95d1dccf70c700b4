"""The untrained control of a TransformerLens model, from the model's own configuration."""

import copy
import gc
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from factorlens.core.checks import check_memory
from factorlens.core.randomness import derive_seed, usual_defaults
from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.foreign import weights_of

_SWITCHES = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")
_WORTH_COLLECTING = 2**26  # bytes; a collection takes a third of a second


class _NoCopyError(Exception):
    """Says why, in a sentence."""


def untrained_copies(model: nn.Module) -> "UntrainedCopies | None":
    """From a seed to a fresh copy, if this is a kind of model that has a configuration."""
    kinds = {kind.__name__ for kind in type(model).__mro__}
    return UntrainedCopies(model) if kinds & {"TransformerBridge", "HookedTransformer"} else None


class UntrainedCopies:
    """Where it cannot make a copy it gives `None`, and the first time a warning."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._has_warned = model, False
        self._last_weights: list[weakref.ref[Tensor]] = []

    def __call__(self, seed: int) -> nn.Module | None:
        try:
            return self._make(seed)
        except (_NoCopyError, MemoryError, torch.cuda.OutOfMemoryError) as cause:
            if not self._has_warned:
                warnings.warn(
                    f"There is no untrained control. {str(cause).strip()} Give wrap a function "
                    "as untrained= to build one yourself, or untrained=False to go without.",
                    stacklevel=3,
                )
            self._has_warned = True
            return None

    @usual_defaults()
    def _make(self, seed: int) -> nn.Module:
        weights = weights_of(foreign.all_modules(self._model))
        parameters = [each for each in weights if isinstance(each, nn.Parameter)]
        _check_plain(self._model, parameters)
        largest = max(parameters, key=torch.numel)
        if any(weight() is not None for weight in self._last_weights):
            gc.collect()
        # An unembedding exists for a moment before it is tied to the embedding.
        n_bytes = sum(each.nbytes for each in weights) + largest.nbytes
        check_memory("A second copy of the model", n_bytes, "", largest.device)
        with (
            torch.random.fork_rng(devices=[largest.device] if largest.is_cuda else []),
            warnings.catch_warnings(action="ignore"),  # the user saw them when loading the model
        ):
            # Not the seed itself, from which the user's own model may have started.
            _seed(largest.device, derive_seed(seed, "untrained copy"))
            build = _fresh_bridge if foreign.is_bridge(self._model) else _fresh_hooked
            try:
                fresh: nn.Module = build(self._model, largest.device, largest.dtype).eval()
            except (TypeError, AttributeError) as error:  # such as a subclass's own arguments
                raise _NoCopyError(
                    f"The model could not be built again from its configuration: {error!r}."
                ) from error
        _check_alike(self._model, fresh)
        if n_bytes > _WORTH_COLLECTING:
            self._last_weights = list(map(weakref.ref, weights_of(foreign.all_modules(fresh))))
        return fresh


def free_with(owner: object, model: nn.Module) -> None:
    """A bridge's parts refer to each other, so their weights would outlive its last owner."""
    if sum(each.nbytes for each in weights_of(foreign.all_modules(model))) > _WORTH_COLLECTING:
        vars(owner)["_collector"] = _Collector()


class _Collector:
    """As its owner's last attribute, this is dropped just after the model."""

    def __del__(self, collect: Callable[[], int] = gc.collect) -> None:
        collect()


def _seed(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would reach every other device too."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _check_plain(model: Any, parameters: list[nn.Parameter]) -> None:
    config = getattr(model.original_model, "config", None) if foreign.is_bridge(model) else None
    if getattr(config, "quantization_config", None) or any(
        not each.is_floating_point() or each.element_size() < 2 for each in parameters
    ):
        raise _NoCopyError("The model is quantised, and fresh weights would not be.")
    devices = sorted({str(each.device) for each in parameters})
    if len(devices) > 1 or devices == ["meta"]:
        raise _NoCopyError(
            f"The model is spread over devices or offloaded: its weights are on {devices}."
        )


def _check_alike(model: nn.Module, fresh: nn.Module) -> None:
    """A configuration does not tell of what was added to the model after it was built."""

    def parts(each: nn.Module) -> set[str]:
        with_weights = (module for module in foreign.all_modules(each) if module._parameters)
        return {type(module).__name__ for module in with_weights} | set(foreign.named_points(each))

    if differing := sorted(parts(model) ^ parts(fresh)):
        raise _NoCopyError(
            f"The model differs from what its configuration describes, as in {differing[0]}."
        )


def _fresh_bridge(model: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """The boot functions would fetch a tokenizer or change the user's, so they are not used."""
    from transformer_lens.model_bridge.sources import native
    from transformers import PreTrainedModel

    inner, cfg = model.original_model, copy.deepcopy(model.cfg)
    cfg.device, cfg.dtype, kind = str(device), dtype, type(inner)
    if isinstance(inner, PreTrainedModel):
        with device if device.type == "cuda" else torch.device("cpu"):
            built = kind._from_config(copy.deepcopy(inner.config), dtype=dtype)
    elif isinstance(inner, native.NativeModel):
        cfg.seed = None
        built = native.NativeModel(cfg)
        native.initialize_native_model(built, cfg)
        built.to(dtype)
    else:
        raise _NoCopyError(
            f"The bridge holds a {type(inner).__name__}, which has no configuration."
        )
    adapter = type(model.adapter)(cfg)
    adapter.prepare_model(built.to(device).eval())
    fresh: Any = type(model)(built, adapter, model.tokenizer)
    if model.compatibility_mode:
        # Folding and centring would take another copy of the weights, and change no prediction.
        fresh.enable_compatibility_mode(disable_warnings=True, no_processing=True)
    for switch in _SWITCHES:
        if getattr(model.cfg, switch, False):
            getattr(fresh, f"set_{switch}")(True)
    return fresh


def _fresh_hooked(model: Any, device: torch.device, dtype: torch.dtype) -> Any:
    cfg = copy.deepcopy(model.cfg)
    # With a tokenizer's name it would be fetched, and with a seed all copies would be the same.
    cfg.tokenizer_name, cfg.seed, cfg.init_weights = None, None, True
    fresh = type(model)(cfg, move_to_device=False)
    fresh.tokenizer, fresh.cfg.tokenizer_name = model.tokenizer, model.cfg.tokenizer_name
    if dtype != cfg.dtype:  # as after `model.double()`
        nn.Module.to(fresh, dtype)
    return nn.Module.to(fresh, device)  # its own `to` would print
