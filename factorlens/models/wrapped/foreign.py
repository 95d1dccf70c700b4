"""What we rely on in someone else's TransformerLens model, and where a bridge differs."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from factorlens.models.nn.lens import HookPoint, is_observed
from factorlens.models.wrapped.deferred import loaded

_CHUNK = 2**18
_WORDS = {1: torch.uint8, 2: torch.int16}
_OUTPUT = "hook_attn_out"
_OTHER_MIXER = re.compile(r"blocks\.\d+\.(mamba|mixer|ssm|linear_attn)(?=\.)")
_INSIDE = re.compile(r"(^|\.)(attn|ln1_post)\.")
_PAIRWISE = ("hook_pattern", "hook_attn_scores")
_BLOCK = re.compile(r"(?:\w+\.)*\w*blocks\.\d+\.")
# These modules hook a bridge's parts for their own ends.
_PLUMBING = ("transformer_lens.model_bridge.", "transformers.utils.output_capturing", "accelerate.")
# Hooks are removed by level. The user's count up from 1, and the analyses' from a million.
_private_levels = itertools.count(2**40)


def is_a(model: object, name: str) -> bool:
    """By the class's name. It may be missing, or importing it may change the environment."""
    return any(kind.__name__ == name for kind in type(model).__mro__)


is_bridge = partial(is_a, name="TransformerBridge")
is_pretrained = partial(is_a, name="PreTrainedModel")  # Hugging Face's


def named_points(model: Any) -> Mapping[str, HookPoint]:
    """Under a bridge, one point may have several names, of which `point.name` is only one."""
    points: Mapping[str, HookPoint] = model.hook_dict
    return points


def hook_points(model: nn.Module) -> list[HookPoint]:
    return list(dict.fromkeys(named_points(model).values()))


def all_modules(model: Any) -> Iterator[nn.Module]:
    """A bridge's own `modules` misses parts of the model inside it, such as a dropout.

    It also takes longer than a short pass, since it names each module through nested generators.
    """
    waiting = [model.original_model, model] if is_bridge(model) else [model]
    found: dict[nn.Module, None] = {}
    while waiting:
        if (module := waiting.pop()) is not None and module not in found:
            found[module] = None
            waiting += reversed(module._modules.values())
    return iter(found)


def input_device(model: nn.Module) -> torch.device:
    """That of the first weights or, if those are offloaded, the one that they are loaded to."""
    device = next(model.parameters(), torch.empty(0)).device
    if device.type == "meta":
        for _, hook in offloaded(model):
            return torch.device(hook.execution_device)
    return device


def stored_weights(model: nn.Module) -> Iterator[Tensor]:
    """Offloaded ones are read back one at a time."""
    stores = {
        id(weight): (hook.weights_map, name)
        for module, hook in offloaded(model)
        for name, weight in (*module._parameters.items(), *module._buffers.items())
    }
    for weight in weights_of(all_modules(model)):
        if weight.is_meta and id(weight) in stores:
            store, name = stores[id(weight)]
            yield store[name].to(weight.dtype)
        else:
            yield loaded(weight)


def offloaded(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """The modules whose weights `accelerate` loads for each pass, with its hook that does so."""
    for module in all_modules(model):
        if getattr(hook := vars(module).get("_hf_hook"), "offload", False):
            yield module, hook


def has_folded_value_biases(model: nn.Module) -> bool:
    """Nothing records it, but it leaves queries with biases and values with none."""
    for layer in (each for each in all_modules(model) if hasattr(each, "hook_pattern")):
        queries, values = getattr(layer, "b_Q", None), getattr(layer, "b_V", None)
        are_here = all(isinstance(each, Tensor) and not each.is_meta for each in (queries, values))
        if are_here and queries.any() and not values.any():  # type: ignore[union-attr]
            return True
    return False


def observed_modules(model: nn.Module) -> list[nn.Module]:
    """Those with a hook of the user's."""
    return [
        module
        for module in all_modules(model)
        if is_observed(module, counts=None if isinstance(module, HookPoint) else is_users)
    ]


def is_users(hook: Callable[..., Any]) -> bool:
    return not comes_from(hook, _PLUMBING)


def comes_from(hook: Callable[..., Any], packages: tuple[str, ...]) -> bool:
    """`functools.wraps` would give a user's function the `__module__` of a library's."""
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(packages)


def block_prefixes(names: Iterable[str]) -> list[str]:
    """Such as `"blocks.0."`, in the model's order."""
    return list(dict.fromkeys(match[0] for match in map(_BLOCK.match, names) if match))


def has_token_axis(point: HookPoint) -> bool:
    """Whether the point's value is `[batch, pos, ...]`, as far as the model says."""
    return (
        not str(point.name).endswith(_PAIRWISE)
        and getattr(point, "pos_dim", None) in (None, 1)
        and not getattr(point, "tokens_flattened", False)
    )


def matching(name: str | Callable[[str], bool], points: Mapping[str, HookPoint]) -> list[str]:
    """A name as it is, or a filter's. It may match one point of a bridge under several."""
    return [*{points[n]: n for n in points if name(n)}.values()] if callable(name) else [name]


class Alias:
    """A hook point under the name that was asked for, so that `cache[hook.name]` works."""

    def __init__(self, name: str, point: HookPoint) -> None:
        self.name, self._point = name, point

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._point, attribute)


@contextmanager
def attached(
    model: nn.Module, hooks: Iterable[tuple[str, Callable[..., Any]]]
) -> Iterator[set[str]]:
    """Add hooks after the user's and remove only these. It gives the names of those that ran."""
    level, points, ran = next(_private_levels), named_points(model), set[str]()

    def call(name: str, function: Callable[..., Any], value: Tensor, hook: HookPoint) -> Any:
        ran.add(name)
        return function(value, hook=hook if hook.name == name else Alias(name, hook))

    with ExitStack() as stack:
        for name, function in hooks:
            points[name].add_hook(partial(call, name, function), level=level)
            stack.callback(points[name].remove_hooks, "fwd", level=level)
        yield ran


def own_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Its parameters and saved buffers, without its children's."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def weights_of(modules: Iterable[nn.Module]) -> list[Shaped[Tensor, "..."]]:
    """Each once. A bridge's `state_dict` leaves some out."""
    return list({id(each): each for module in modules for _, each in own_weights(module)}.values())


def address(weight: Tensor) -> int:
    """The same for all views of one tensor."""
    return weight.untyped_storage().data_ptr()


@cache
def _multipliers() -> Shaped[np.ndarray, " chunk"]:
    return np.random.RandomState(0).randint(2**63, size=_CHUNK, dtype=np.int64)


def quick_checksum(tensors: Iterable[Shaped[Tensor, "..."]]) -> str:
    """Of every bit, and the same on any device.

    Each chunk becomes one randomly weighted integer sum where it lies, so the weights are not
    copied to the host. Nothing is cached, because torch does not count edits through `.data`.
    """
    multipliers, digest = torch.from_numpy(_multipliers()), hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{list(tensor.shape)}{tensor.dtype}".encode())
        words = tensor.detach().contiguous().view(-1)
        words = words.view(_WORDS.get(tensor.element_size(), torch.int32))
        multipliers = multipliers.to(tensor.device)
        sums = [(part * multipliers[: len(part)]).sum() for part in words.split(_CHUNK)]
        digest.update(torch.stack(sums).cpu().numpy().tobytes())
    return digest.hexdigest()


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
    """For one forward pass, attention's output is replaced at each block's `hook_attn_out`."""
    outputs, normalized, ran = attention_outputs(model), dict[str, Tensor](), set[str]()

    def keep(prefix: str, module: nn.Module, inputs: object, output: Tensor) -> None:
        normalized[prefix] = output

    def replace(prefix: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        ran.add(prefix)
        if mode == "zero":
            return torch.zeros_like(inputs[0])
        if prefix not in normalized or normalized[prefix].shape != inputs[0].shape:
            raise ValueError(
                f"Ablation by 'identity' passes on the output of {prefix}ln1, but this model has "
                "none of the right shape before its attention. Use 'zero'."
            )
        return normalized.pop(prefix).clone()

    # A bridge may run a point only if it has a hook of TransformerLens's, as Granite's does.
    idle_hooks = [(prefix + _OUTPUT, lambda value, hook: None) for prefix in outputs]
    with attached(model, idle_hooks), ExitStack() as stack:
        for prefix, point in outputs.items():
            if mode == "identity":
                with suppress(AttributeError):  # `replace` says what is missing
                    norm = model.get_submodule(prefix + "ln1")
                    stack.enter_context(norm.register_forward_hook(partial(keep, prefix)))
            # A pre-hook, so that all hooks on the point see the ablated value.
            stack.enter_context(point.register_forward_pre_hook(partial(replace, prefix)))
        yield
    if missed := [prefix for prefix in outputs if prefix not in ran]:
        raise ValueError(
            f"{missed[0]}{_OUTPUT} did not run, so attention was not ablated. Pass attention's "
            "output through that HookPoint."
        )
