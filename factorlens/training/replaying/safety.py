"""What may be recorded. A replay runs no Python, and reads each tensor where it was at first."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from factorlens.models.base import HookedModel
from factorlens.models.native.known_decoder import KnownDecoderModel
from factorlens.models.nn.layers import ACTIVATION_FUNCTIONS
from factorlens.models.nn.lens import HookPoint
from factorlens.models.nn.observers import is_observed

_OPTIMIZER_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
_OURS = ("factorlens", "factorlens_tasks")
# Their decorators and base classes are among ours.
_LIBRARIES = ("torch", "transformer_lens", "abc", "builtins", "contextlib", "dataclasses", "typing")


def is_recordable(model: object) -> bool:
    """Whether a pass runs none of the user's code, which might read `extras` or Python's state."""
    if not isinstance(model, HookedModel) or not model._is_as_built():
        return False
    parts = _parts(model)
    functions = [each for part in parts for each in vars(part).values() if callable(each)]
    return (
        all(each in ACTIVATION_FUNCTIONS.values() for each in functions)
        and all(map(_is_trusted, _classes(parts)))
        and not any(map(_has_hooks, model.parameters()))
        and not any(_OPTIMIZER_HOOKS)
    )


class Watch:
    """Tells whether a recording of the model, as it is now, would still hold."""

    def __init__(self, model: HookedModel) -> None:
        self._modules, self._parameters = tuple(model.modules()), list(model.parameters())
        self._parts = parts = [part for part in _parts(model) if not isinstance(part, HookPoint)]
        self._tables: list[Mapping[Any, Any]] = [*map(vars, [*parts, *_classes(parts)])]
        self._tables += _OPTIMIZER_HOOKS
        for module in (part for part in parts if isinstance(part, nn.Module)):
            self._tables += [module._modules, module._parameters, module._buffers]
        self._contents, self._state = self._read_contents(), self._read_state()

    def sees_a_change(self) -> bool:
        contents = self._read_contents()
        return (
            len(contents) != len(self._contents)
            or not all(map(operator.is_, contents, self._contents))
            or self._read_state() != self._state
        )

    def _read_contents(self) -> list[Any]:
        return list(chain.from_iterable([table.values() for table in self._tables]))

    def _read_state(self) -> list[Any]:
        weights = [(p.data_ptr(), p.requires_grad, _has_hooks(p)) for p in self._parameters]
        return [is_observed(*self._modules), *map(type, self._parts), *weights]


def depends_only_on(loss: Tensor, predictions: Node | None) -> bool:
    """Whether all of the loss's gradient goes through this `grad_fn`."""
    is_reached, seen = False, set[Node]()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        if node is predictions:
            is_reached = True
        elif hasattr(node, "variable"):  # a weight
            return False
        else:
            waiting += [earlier for earlier, _ in node.next_functions]
    return is_reached


def _parts(model: HookedModel) -> list[Any]:
    """All whose attributes and methods a pass may use."""
    task, tokenizer = model.task, model._tokenizer
    variables = [*tokenizer.variables, task.x, *task.latents.values(), *task.factors.values()]
    decoder = [task] if isinstance(model, KnownDecoderModel) else []
    return [*model.modules(), model.cfg, tokenizer, *variables, *decoder]


def _classes(parts: Iterable[Any]) -> list[type]:
    found = {base for kind in set(map(type, parts)) for base in kind.__mro__}
    return [each for each in found if _package(each.__module__) not in _LIBRARIES]


def _is_trusted(kind: type) -> bool:
    """A notebook may have replaced a method on one of our classes."""
    return _package(kind.__module__) in _OURS and all(
        _package(function.__globals__.get("__name__", "")) in (*_OURS, *_LIBRARIES, "reprlib")
        for function in _functions(kind)
    )


def _functions(kind: type) -> Iterator[FunctionType]:
    return (each for each in vars(kind).values() if isinstance(each, FunctionType))


def _package(module: str) -> str:
    return module.partition(".")[0]


def _has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
