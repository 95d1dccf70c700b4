"""Telling one job of a sweep from another, in this process and in any later one."""

import hashlib
import inspect
import numbers
import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from factorlens.core import storage
from factorlens.core.task.base import Task
from factorlens.experiments.sweeps import own_keys
from factorlens.models.base import HookedModel
from factorlens.models.fingerprints import quick_checksum, weights_of
from factorlens.models.wrapped import WrappedModel
from factorlens.models.wrapped.foreign import all_modules

_LONGEST_LABEL = 80
_NOT_THE_USERS = ("factorlens", "builtins")


def describe(value: object, *, _within: tuple[int, ...] = ()) -> Any:
    """A JSON form that differs wherever two values would give different results.

    A user's function counts by its code, its defaults, and the values and neighbours that it reads.
    """
    if id(value) in _within:
        return "itself"
    return _describe(value, partial(describe, _within=(*_within, id(value))), _within)


def _describe(value: object, inner: Callable[[object], Any], within: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, np.generic):
        return inner(value.item())
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range | bytes | torch.device | torch.dtype):
        return repr(value)
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return {"set": sorted(storage.to_json({"": inner(item)}) for item in value)}
    if isinstance(value, Mapping):
        return {str(key): inner(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, torch.Tensor | np.ndarray):
        return {"array": storage.checksum({"": torch.as_tensor(value, device="cpu")})}
    if isinstance(value, Task):
        return _describe_task(value, inner)
    if isinstance(value, HookedModel):
        parts = [value.kind, value.cfg.to_dict(), value.task, value.ablation, value.fingerprint()]
        return {"model": inner(parts)}
    if isinstance(value, partial):
        return {"partial": inner([value.func, value.args, value.keywords])}
    if isinstance(value, FunctionType):
        return {"function": value.__qualname__, "code": _code_digest(value, within)}
    if isinstance(value, type):
        return {"name": own_keys.class_name(value)}
    if inspect.isbuiltin(value):
        return {"name": f"{value.__module__}.{value.__qualname__}"}
    if is_dataclass(value):
        state = {item.name: getattr(value, item.name) for item in fields(value) if item.compare}
        return {"class": type(value).__qualname__, "fields": inner(state)}
    raise TypeError(
        f"A sweep cannot tell one {type(value).__name__} from another, so it would not know which "
        "jobs are finished. Put a name or a path in the grid, and build the object in the function."
    )


def function_identity(function: object) -> Any:
    """The name of a sweep's function, and any arguments bound to it. Its code may change."""
    if isinstance(function, partial):
        return [function_identity(function.func), describe([function.args, function.keywords])]
    if isinstance(function, FunctionType | type) or inspect.isbuiltin(function):
        return function.__qualname__
    owner = function.__self__ if inspect.ismethod(function) else function
    state = owner if isinstance(owner, Task | type) or is_dataclass(owner) else vars(owner)
    return [getattr(function, "__qualname__", type(owner).__qualname__), describe(state)]


def code_fingerprints(function: object, point: Mapping[str, object]) -> list[str]:
    """Of the user's function and the user's classes among its arguments, to notice a change.

    A function of ours has several, so that its jobs outlive a change of Python too.
    """
    values: list[object] = [point]
    while isinstance(function, partial):
        values += [function.args, function.keywords]
        function = function.func
    owner = function.__self__ if inspect.ismethod(function) else function
    own, read = _loosely([owner, values], (), getattr(owner, "__module__", ""))
    if not (isinstance(owner, FunctionType) and own_keys.is_ours(owner)):
        return [digest([own, read])]
    frozen = own_keys.digests_by_python(owner).values()
    return [digest([each, read]) for each in (own, *({**own, "code": code} for code in frozen))]


def folder_name(function: object, point: Mapping[str, object]) -> str:
    """Readable at its start, and unique by its end."""
    words = [
        f"seed{value}" if name == "seed" else _short(value) for name, value in sorted(point.items())
    ]
    label = re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join(words))[:_LONGEST_LABEL].strip("-.")
    return f"{label or 'job'}-{digest([function_identity(function), point])}"


def _short(value: object) -> str:
    if isinstance(value, str | numbers.Real) or type(value).__str__ is not object.__str__:
        return str(value)
    return type(value).__name__ if isinstance(value, Task) else ""


def digest(value: object) -> str:
    return hashlib.sha256(storage.to_json({"": describe(value)}).encode()).hexdigest()[:12]


def _describe_task(task: Task, inner: Any) -> dict[str, Any]:
    options = task.options
    if options.get("fingerprint"):  # it stands for data that has no description of its own
        options = {name: _described_or_skipped(inner, value) for name, value in options.items()}
    # The order within an option, such as that of named factors, can change the episodes.
    orders = [list(map(str, value)) for value in options.values() if isinstance(value, Mapping)]
    pool = task._pool and [task._pool.size, task._pool.seed]
    described = {"task": type(task).__qualname__, "options": inner([options, orders, pool])}
    fitted = task.fitted_tensors()
    return described | ({"fitted": storage.checksum(fitted)} if fitted else {})


def _loosely(value: object, within: tuple[int, ...], home: str) -> Any:
    """For what code in the module `home` reads. A part with no description is left out."""
    if id(value) in within:
        return "itself"
    inner = partial(_loosely, within=(*within, id(value)), home=home)
    described = _described_or_skipped(partial(_describe, inner=inner, within=within), value)
    if isinstance(value, type):
        return [described, inner(_members(value))] if _is_own(value, home) else described
    if isinstance(value, WrappedModel):
        return inner([value.model, value.task])
    if isinstance(value, nn.Module) and described is None:
        described = [type(value).__qualname__, quick_checksum(weights_of(all_modules(value)))]
    if _is_own(type(value), home) or isinstance(value, Namespace | SimpleNamespace):
        return [
            described,
            inner(type(value)),
            None if is_dataclass(value) else inner(_settings(value)),
        ]
    return described


def _is_own(kind: type, home: str) -> bool:
    is_ours = kind.__module__.startswith(_NOT_THE_USERS)
    return not is_ours and (kind.__module__ == home or issubclass(kind, Task))


def _members(kind: type) -> list[tuple[str, object]]:
    return [
        (name, _unwrapped(member))
        for base in kind.__mro__
        if _is_own(base, kind.__module__)
        for name, member in sorted(vars(base).items())
        if not name.startswith("__") or isinstance(member, FunctionType)
    ]


def _settings(instance: object) -> dict[str, object]:
    """Its public attributes, without those that merely using it changes."""
    return {
        name: value
        for name, value in getattr(instance, "__dict__", {}).items()
        if not name.startswith("_")
        and not isinstance(getattr(type(instance), name, None), cached_property)
    }


def _unwrapped(member: object) -> object:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _code_digest(function: FunctionType, within: tuple[int, ...]) -> str:
    if not own_keys.is_ours(function):
        return digest(_function_parts(function, within))
    if captured := _captured(inspect.unwrap(function)):  # such as the options of a callback
        return digest(_loosely(captured, (*within, id(function)), function.__module__))
    return own_keys.frozen_digest(function)


def _captured(function: FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            values.append(cell.cell_contents)
    return values


def _function_parts(function: FunctionType, within: tuple[int, ...]) -> list[Any]:
    codes = _code_objects(function.__code__)
    names = [name for code in codes for name in code.co_names]
    read = [function.__globals__.get(name) for name in names]
    constants = [each for code in codes for each in code.co_consts if not inspect.iscode(each)]
    values = [*constants, function.__defaults__, function.__kwdefaults__]
    values += [
        each
        for each in read
        if not isinstance(each, FunctionType) or each.__module__ == function.__module__
    ]
    values += _captured(function)
    described = _loosely(values, (*within, id(function)), function.__module__)
    return [[code.co_code.hex() for code in codes], names, described]


def _code_objects(code: CodeType) -> list[CodeType]:
    nested = (each for each in code.co_consts if inspect.iscode(each))
    return [code, *(inner for each in nested for inner in _code_objects(each))]


def _described_or_skipped(function: Any, value: object) -> Any:
    try:
        return function(value)
    except TypeError:
        return None
