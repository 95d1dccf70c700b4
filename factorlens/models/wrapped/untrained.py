"""The untrained control of a TransformerLens model, from the model's own configuration."""

import copy
import gc
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from factorlens.core.checks import check_memory
from factorlens.core.randomness import derive_seed, usual_defaults
from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.deferred import DeferringMatrices, keep_on_disk, seeded_globally
from factorlens.models.wrapped.foreign import weights_of

_SWITCHES = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")
_LINEAR = {"Linear", "Conv1D", "Linear4bit", "Linear8bitLt"}  # bitsandbytes swaps these
_WORTH_COLLECTING = 2**26  # bytes; a collection takes a third of a second


class _NoCopyError(Exception):
    """Says why, in a sentence."""


class UntrainedCopies:
    """Where it cannot make a copy it gives `None`, and the first time a warning."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._has_warned = model, False

    def __call__(self, seed: int, *, to_read: bool = False) -> nn.Module | None:
        """A copy that is only `to_read` has the same weights, but holds no large one in memory."""
        try:
            return self._make(seed, to_read)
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
    def _make(self, seed: int, to_read: bool) -> nn.Module:
        model, device = self._model, foreign.input_device(self._model)
        weights = weights_of(foreign.all_modules(model))
        # The copy of a quantised model has the dtype of the weights that were left as they are.
        unquantised = (w for w in weights if not hasattr(w, "quant_state"))
        plain = [w for w in unquantised if isinstance(w, nn.Parameter)]
        largest = max(plain, key=lambda w: w.numel() * (w.is_floating_point() and w.itemsize > 1))
        is_pretrained = foreign.is_pretrained(getattr(model, "original_model", None))
        defers = to_read and is_pretrained and device.type in ("cpu", "cuda")
        if not defers:  # an unembedding exists for a moment before it is tied to the embedding
            n_bytes = sum(each.nbytes for each in weights) + largest.nbytes
            check_memory("A second copy of the model", n_bytes, "", device)
        with (
            # Not the seed itself, from which the user's own model may have started.
            seeded_globally(derive_seed(seed, "untrained copy"), device),
            warnings.catch_warnings(action="ignore"),  # the user saw them when loading the model
        ):
            try:
                if foreign.is_bridge(model):
                    fresh: nn.Module = _fresh_bridge(model, device, largest.dtype, defers).eval()
                else:
                    fresh = _fresh_hooked(model, device, largest.dtype).eval()
            except (TypeError, AttributeError) as error:  # such as a subclass's own arguments
                raise _NoCopyError(
                    f"The model could not be built again from its configuration: {error!r}."
                ) from error
        _check_alike(model, fresh)
        keep_on_disk(weights_of(foreign.all_modules(fresh)))
        return fresh


def free_with(owner: object, model: nn.Module) -> None:
    """A bridge's parts refer to each other, so their weights would outlive its last owner."""
    if sum(each.nbytes for each in weights_of(foreign.all_modules(model))) > _WORTH_COLLECTING:
        vars(owner)["_collector"] = _Collector()


class _Collector:
    """As its owner's last attribute, this is dropped just after the model."""

    def __del__(self, collect: Callable[[], int] = gc.collect) -> None:
        collect()


def _check_alike(model: nn.Module, fresh: nn.Module) -> None:
    """A configuration does not tell of what was added to the model after it was built."""

    def parts(each: nn.Module) -> set[str]:
        with_weights = (module for module in foreign.all_modules(each) if module._parameters)
        kinds = {type(module).__name__ for module in with_weights} - _LINEAR
        return kinds | set(foreign.named_points(each))

    if differing := sorted(parts(model) ^ parts(fresh)):
        raise _NoCopyError(
            f"The model differs from what its configuration describes, as in {differing[0]}."
        )


def _fresh_bridge(model: Any, device: torch.device, dtype: torch.dtype, defers: bool) -> Any:
    """The boot functions would fetch a tokenizer or change the user's, so they are not used."""
    from transformer_lens.model_bridge.sources import native

    inner, cfg = model.original_model, copy.deepcopy(model.cfg)
    cfg.device, cfg.dtype, kind = str(device), dtype, type(inner)
    if foreign.is_pretrained(inner):
        config, drawn_on = copy.deepcopy(inner.config), device if device.type == "cuda" else "cpu"
        vars(config).pop("quantization_config", None)
        with torch.device(drawn_on), DeferringMatrices() if defers else nullcontext():
            built = kind._from_config(config, dtype=dtype)
    elif isinstance(inner, native.NativeModel):
        cfg.seed = None
        built = native.NativeModel(cfg)
        native.initialize_native_model(built, cfg)
        built.to(dtype)
    else:
        raise _NoCopyError(f"The bridge holds a {kind.__name__}, which has no configuration.")
    adapter = type(model.adapter)(cfg)
    adapter.prepare_model(built.to(device).eval())
    fresh: Any = type(model)(built, adapter, model.tokenizer)
    fresh.cfg.model_name, fresh.cfg.revision = f"an untrained {cfg.model_name}", None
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
