"""From a name, a folder or a Hugging Face model to a `TransformerBridge`."""

import copy
import inspect
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.deferred import Deferred

Name = str | os.PathLike[str]
DeviceMap = str | Mapping[str, int | str | torch.device]

_LIBRARIES = ("transformers.", "accelerate.")
_MOST_COPIED = 2**20  # numbers in a buffer, which a bridge may write into, as it does into BART's
_FUSED = re.compile(r"query_key_value|qkv|c_attn")

_split_copies: WeakKeyDictionary[nn.Module, "_SplitCopies"] = WeakKeyDictionary()


def bridge_to(
    model: Any,
    *,
    needs_tokenizer: bool = False,
    tokenizer: Any = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    device_map: DeviceMap | None = None,
    revision: str | None = None,
) -> nn.Module:
    """Its `cfg` has the `model_name` and, if the model came from the Hub, the `revision`."""
    if (lens := version("transformer-lens")).startswith("2."):
        raise TypeError(
            f"A name, a folder or a Hugging Face model needs TransformerLens 3 or later, and this "
            f"is {lens}. Run `pip install -U transformer-lens`, or give wrap "
            "transformer_lens.HookedTransformer.from_pretrained_no_processing(name)."
        )
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    if device is not None and device_map is not None:
        raise TypeError("Pass device= for one device or device_map= for several, and not both.")
    is_given, dtype = isinstance(model, nn.Module), _floating(dtype)
    if is_given and (revision is not None or device_map is not None):
        raise TypeError(
            "revision= and device_map= say how to load a model, and this one is loaded already. "
            "Pass them to from_pretrained, or give wrap the model's name."
        )
    name = model.name_or_path if is_given else os.path.expanduser(model)  # noqa: PTH111
    inner = _twin(model, dtype, device) if is_given else None
    inner = inner or _load(name, dtype, device, device_map, revision)
    _check_bridgeable(inner)
    if isinstance(tokenizer, (str, os.PathLike)):
        tokenizer = _load_tokenizer(os.path.expanduser(tokenizer), None)  # noqa: PTH111
    elif tokenizer is None and needs_tokenizer:
        tokenizer = _load_tokenizer(name, revision)
    inner.eval().set_attn_implementation("eager")  # no other shows its pattern to hooks
    _defer_offloaded(inner)
    _keep_gradients(inner)
    kind = next(each for each in type(inner).__mro__ if each.__module__.startswith("transformers"))
    try:
        bridge: Any = build_bridge_from_module(
            inner,
            kind.__name__,
            hf_config=copy.deepcopy(inner.config),
            tokenizer=None if tokenizer is None else _for_bridge(tokenizer),
            model_name=name or type(inner).__name__,
        )
    except RuntimeError as error:
        if not getattr(inner, "is_quantized", False):
            raise
        raise ValueError(
            "TransformerLens cannot split this model's fused layers once they are quantised. "
            "Leave those out, as with BitsAndBytesConfig(llm_int8_skip_modules=['query_key_value', "
            "'c_attn', 'qkv_proj', 'gate_up_proj', 'lm_head', 'embed_out'])."
        ) from error
    if name and not Path(name).is_dir():
        commit = (
            getattr(model.config, "_commit_hash", None) if is_given else _commit(name, revision)
        )
        known = dict.fromkeys(filter(None, (revision, commit)))
        bridge.cfg.revision = ", at commit ".join(known) or "not known"
    if is_given:
        _watch_copies(model, bridge)
    return bridge  # type: ignore[no-any-return]


def _floating(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = getattr(torch, dtype.removeprefix("torch."), dtype) if isinstance(dtype, str) else dtype
    if found not in (None, torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ValueError(
            f"dtype must be float32, bfloat16, float16 or float64, got {dtype!r}. For a quantised "
            "model, pass quantization_config= to from_pretrained, and wrap what it returns."
        )
    return found


def _load(name: str, dtype: Any, device: Any, device_map: Any, revision: str | None) -> Any:
    if revision is not None and Path(name).is_dir():
        raise ValueError(f"{name} is a folder, which has no revisions. Leave revision= out.")
    is_path = Path(name).exists() or Path(name).is_absolute() or name.startswith(".")
    if is_path and not Path(name, "config.json").is_file():
        raise FileNotFoundError(
            f"{name} is not a folder with a config.json, as save_pretrained writes. For a model "
            "that factorlens saved, use fl.load."
        )
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    # Weights stay in their own files where they can. Others are written here.
    folder = None if device_map is None else tempfile.TemporaryDirectory(prefix="factorlens-")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        revision=revision,
        dtype=dtype or torch.float32,
        device_map=copy.copy(device_map) or torch.device(device),
        offload_folder=folder and folder.name,
    )
    vars(model)["_offload_folder"] = folder  # which is deleted with the model
    return model


def _commit(name: str, revision: str | None) -> str | None:
    """The Hub's cache keeps each commit's files in a folder of that name."""
    file = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(file).parent.name if isinstance(file, str) else None


def _load_tokenizer(name: str, revision: str | None) -> Any:
    fix = "Give wrap the model's tokenizer, or its name, as tokenizer=."
    if not name:
        raise ValueError(f"This model has no name by which to find its tokenizer. {fix}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"No tokenizer could be loaded from {name}. {fix}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # made from the model's config alone
        raise ValueError(f"{name} holds no tokenizer. {fix}")
    return tokenizer


def _for_bridge(tokenizer: Any) -> Any:
    """A bridge changes its tokenizer, or loads it anew by name and so loses what was added."""
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise TypeError(
            "tokenizer must be a Hugging Face tokenizer or the name of one, got "
            f"{type(tokenizer).__name__}."
        )
    own = copy.deepcopy(tokenizer)
    own.init_kwargs |= {"add_bos_token": True, "name_or_path": own.name_or_path}
    return own


def _twin(model: Any, dtype: torch.dtype | None, device: torch.device | str | None) -> Any:
    """New modules around the same weights, since a bridge replaces the modules that it is given."""
    is_placed = getattr(model, "is_quantized", False) or any(foreign.offloaded(model))
    is_placed |= len({each.device for each in model.parameters()}) > 1
    if is_placed and (dtype, device) != (None, None):
        raise ValueError(
            "A model that is quantised, offloaded or spread over devices cannot be cast or moved. "
            "Pass dtype= and device_map= to from_pretrained instead."
        )
    for name, module in model.named_modules():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if not all(foreign.comes_from(hook, _LIBRARIES) for hook in hooks):
            raise ValueError(
                f"{name or 'The model'} has a torch hook, which TransformerLens might skip. Remove "
                "it, and after wrap use model.model.add_hook, with a name from model.hook_dict."
            )

    def alias(weight: nn.Parameter) -> Tensor:
        if not issubclass(kind := type(weight), nn.Parameter):  # such as torchao's
            return weight
        values = weight.detach().to(device, dtype if weight.is_floating_point() else None)
        is_trained = weight.requires_grad and not values.is_inference()
        return Tensor._make_subclass(kind, values, is_trained)

    copies: dict[int, Any] = {id(weight): alias(weight) for weight in model.parameters()}
    with _SharingTensors(device):
        twin = copy.deepcopy(model, copies)
        for weight in model.parameters():  # bitsandbytes keeps scales there, which a pass removes
            if copies[id(weight)] is not weight:
                vars(copies[id(weight)]).update(copy.deepcopy(vars(weight), copies))
    for name in ("to", "cuda"):  # accelerate's stand-ins for these would move the user's model
        vars(twin).pop(name, None)
    return twin


class _SharingTensors(TorchFunctionMode):
    """Under this, `deepcopy` copies no large tensor, wherever accelerate or a quantiser has one."""

    def __init__(self, device: torch.device | str | None) -> None:
        self._device = device

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().to(self._device, copy=args[0].numel() <= _MOST_COPIED)
        return func(*args, **kwargs or {})


class _SplitCopies:
    """A bridge copies some fused attention layers as it splits them, and shares all else."""

    def __init__(self, fused: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        self._both, self._versions = (fused, copies), list[int]()
        self._norms: list[list[float]] = [[], []]
        self.are_stale()

    def are_stale(self) -> bool:
        """Training the wrapped model changes both, and a change to the user's only the fused."""
        versions = [each._version for weights in self._both for each in weights]
        if versions != self._versions:
            norms = [[float(each.detach().norm()) for each in weights] for weights in self._both]
            if norms[0] != self._norms[0] and norms[1] == self._norms[1]:
                return True
            self._versions, self._norms = versions, norms
        return False


def _watch_copies(model: nn.Module, bridge: nn.Module) -> None:
    """For a bridge around the weights of a model that its user still has."""
    weights = [*model.parameters(), *bridge.parameters()]
    if any(type(each) is not nn.Parameter or each.is_inference() for each in weights):
        return  # quantised or offloaded, or without a version
    theirs = set(map(foreign.address, model.parameters()))
    matrices = [each for each in bridge.parameters() if each.ndim > 1]  # a bridge may add biases
    copies = [each for each in matrices if foreign.address(each) not in theirs]
    if 0 < len(copies) < len(matrices):
        fused = [each for name, each in model.named_parameters() if _FUSED.search(name)]
        _split_copies[bridge] = _SplitCopies(fused, copies)


def check_current(bridge: nn.Module) -> None:
    if bridge in _split_copies and _split_copies[bridge].are_stale():
        raise ValueError(
            "The Hugging Face model's weights have changed since it was wrapped, and "
            "TransformerLens still has copies of the old attention weights. Call fl.wrap again."
        )


def _check_bridgeable(model: Any) -> None:
    if model.base_model is model and model.get_output_embeddings() is None:
        raise TypeError(
            f"{type(model).__name__} has no head, and so predicts nothing. Load the model with "
            "AutoModelForCausalLM."
        )
    if getattr(model, "_hf_peft_config_loaded", False) or hasattr(model, "peft_config"):
        raise ValueError(
            "This model has PEFT adapters, which TransformerLens may skip. Load it with peft, and "
            "wrap what its merge_and_unload() returns."
        )


def _keep_gradients(model: nn.Module) -> None:
    """On some CPUs, bitsandbytes repacks 4-bit weights for a kernel that has no backward pass."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            vars(module)["support_avx512bf16_for_cpu"] = False
            module.state_dict()  # which undoes any repacking


def _defer_offloaded(model: Any) -> None:
    """Weights are read from where accelerate put them, but no longer by its hooks."""

    def read(store: Mapping[str, Tensor], name: str, device: Any, dtype: torch.dtype) -> Tensor:
        return store[name].to(device, dtype, copy=True).contiguous()

    for module, hook in list(foreign.offloaded(model)):
        hook.offload, device = False, torch.empty(0, device=hook.execution_device).device
        for name, weight in (*module.named_parameters(), *module.named_buffers()):
            if weight.is_meta and (hook.place_submodules or "." not in name):
                steps: list[Any] = [partial(read, hook.weights_map, name, device, weight.dtype)]
                values: Tensor = Deferred(weight.detach().contiguous(), device, steps)
                if isinstance(weight, nn.Parameter):
                    values = nn.Parameter(values, requires_grad=False)
                _put(module, name, values)
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        if all(isinstance(model.get_parameter(each), Deferred) for each in (target, source)):
            _put(model, target, model.get_parameter(source))
    # With one device, the hooks now have nothing to move, and only stand in the way of fast paths.
    if len({each.device for each in model.parameters()}) == 1:
        for own in (vars(module) for module in model.modules() if "_hf_hook" in vars(module)):
            if inspect.ismethod(own["_old_forward"]):
                del own["_hf_hook"], own["_old_forward"], own["forward"]


def _put(module: nn.Module, name: str, weight: Tensor) -> None:
    path, _, own = name.rpartition(".")
    setattr(module.get_submodule(path), own, weight)
