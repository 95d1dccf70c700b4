"""What we rely on in someone else's TransformerLens model, and where a bridge differs."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from factorlens.models.fingerprints import weights_of
from factorlens.models.nn.lens import HookPoint
from factorlens.models.nn.observers import is_observed

_PAIRWISE = ("hook_pattern", "hook_attn_scores")
_BLOCK = re.compile(r"(?:\w+\.)*\w*blocks\.\d+\.")
# These modules hook a bridge's parts for their own ends.
_PLUMBING = ("transformer_lens.model_bridge.", "transformers.utils.output_capturing")
# Hooks are removed by level. The user's count up from 1, and the analyses' from a million.
_private_levels = itertools.count(2**40)


def is_bridge(model: nn.Module) -> bool:
    return any(kind.__name__ == "TransformerBridge" for kind in type(model).__mro__)


def is_hooked_transformer(model: nn.Module) -> bool:
    return any(kind.__name__ == "HookedTransformer" for kind in type(model).__mro__)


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
        for _, hook in _offloaded(model):
            return torch.device(hook.execution_device)
    return device


def stored_weights(model: nn.Module) -> Iterator[Tensor]:
    """Offloaded ones are read back one at a time."""
    stores = {
        id(weight): (hook.weights_map, name)
        for module, hook in _offloaded(model)
        for name, weight in (*module._parameters.items(), *module._buffers.items())
    }
    for weight in weights_of(all_modules(model)):
        if weight.is_meta and id(weight) in stores:
            store, name = stores[id(weight)]
            yield store[name].to(weight.dtype)
        else:
            yield weight


def _offloaded(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """The modules whose weights `accelerate` loads for each pass, with its hook that does so."""
    for module in all_modules(model):
        if getattr(hook := vars(module).get("_hf_hook"), "offload", False):
            yield module, hook


def has_folded_value_biases(model: nn.Module) -> bool:
    """Nothing records it, but it leaves queries with biases and values with none."""
    layers: list[list[Any]] = [
        [getattr(module, name, None) for name in ("b_Q", "b_V")]
        for module in all_modules(model)
        if hasattr(module, "hook_pattern")
    ]
    return any(
        all(isinstance(each, Tensor) and not each.is_meta for each in (queries, values))
        and bool(queries.any() and not values.any())
        for queries, values in layers
    )


def observed_modules(model: nn.Module) -> list[nn.Module]:
    """Those with a hook of the user's."""

    def is_users(hook: Callable[..., Any]) -> bool:
        # `functools.wraps` would give a user's function the `__module__` of the bridge's.
        return not getattr(hook, "__globals__", {}).get("__name__", "").startswith(_PLUMBING)

    return [
        module
        for module in all_modules(model)
        if is_observed(module, counts=None if isinstance(module, HookPoint) else is_users)
    ]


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


class _Alias:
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

    def named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(value: Tensor, hook: HookPoint) -> Any:
            ran.add(name)
            return function(value, hook=hook if hook.name == name else _Alias(name, hook))

        return call

    with ExitStack() as stack:
        for name, function in hooks:
            points[name].add_hook(named(name, function), level=level)
            stack.callback(points[name].remove_hooks, "fwd", level=level)
        yield ran
