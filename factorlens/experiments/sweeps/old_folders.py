"""Finding the folders that releases with version 1 of the job format wrote.

They named a folder after a JSON form of its arguments. Nothing shows what code or data made them.
"""

import hashlib
import inspect
import numbers
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from factorlens.core import storage
from factorlens.core.task import Task
from factorlens.experiments.sweeps.job_keys import Point, label
from factorlens.experiments.sweeps.jobs import RECORD
from factorlens.models.base import HookedModel


def old_key(value: object) -> str:
    return _hashed(_described(value))


def _hashed(described: object) -> str:
    return hashlib.sha256(storage.to_json({"": described}).encode()).hexdigest()[:12]


def old_folders(function: object, points: Sequence[Point], others: set[Path]) -> dict[int, Path]:
    """Which of these folders are the points', by their numbers."""
    by_label, found = defaultdict(list), {}
    for folder in others:
        by_label[folder.name.rpartition("-")[0]].append(folder)
    for number, point in enumerate(points if others else ()):
        with suppress(TypeError):  # those releases refused it
            candidates = by_label[label(point, _short)]
            if candidates and len(own := _matching(function, point, candidates)) == 1:
                found[number] = own[0]
    claims = Counter(found.values())
    return {number: folder for number, folder in found.items() if claims[folder] == 1}


def _matching(function: object, point: Point, folders: Sequence[Path]) -> list[Path]:
    name = _described(_name_of(function))
    key, matches = old_key([name, point]), []
    if exact := [folder for folder in folders if folder.name.endswith(key)]:
        return exact
    for folder in folders:  # a key also held bytecode, and a task may have gained options since
        with suppress(OSError, storage.FormatError):
            saved = storage.load(folder / RECORD, "job").record.get("point")
            is_its_function = folder.name.endswith(_hashed([_described(name), saved]))
            if is_its_function and _fits(saved, _described(point)):
                matches.append(folder)
    return matches


def _fits(saved: Any, now: Any) -> bool:
    if isinstance(saved, list) and isinstance(now, list):
        return len(saved) == len(now) and all(map(_fits, saved, now))
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        return bool(saved == now)
    if "function" in now or now.keys() == {"name"}:
        return all(str(saved.get(key)).endswith(str(now[key])) for key in now)
    if saved.keys() == now.keys() and now.keys() >= {"task", "options"}:
        (given, orders, pool), (options, own_orders, own_pool) = saved["options"], now["options"]
        return (
            saved | {"options": pool} == now | {"options": own_pool}
            and all(order in own_orders for order in orders)
            and all(_is_same_option(value, options.get(name)) for name, value in given.items())
        )
    return saved.keys() == now.keys() and all(_fits(saved[key], now[key]) for key in saved)


def _is_same_option(saved: Any, now: Any) -> bool:
    """A task now keeps its files' paths in full, and by name."""

    def files(value: Any) -> list[object]:
        listed = [*value.values()] if isinstance(value, dict) else value
        listed = listed if isinstance(listed, list) else [listed]
        return sorted((os.path.realpath(x) if isinstance(x, str) else x for x in listed), key=str)

    return _fits(saved, now) or (isinstance(now, dict | str) and files(saved) == files(now))


def _name_of(function: Any) -> object:
    if isinstance(function, partial):
        return [_name_of(function.func), [function.args, function.keywords]]
    if inspect.isfunction(function) or inspect.isclass(function) or inspect.isbuiltin(function):
        return function.__qualname__
    owner = function.__self__ if inspect.ismethod(function) else function
    state = owner if isinstance(owner, Task | type) or is_dataclass(owner) else vars(owner)
    return [getattr(function, "__qualname__", type(owner).__qualname__), state]


def _short(value: object) -> str:
    if isinstance(value, str | numbers.Real) or type(value).__str__ is not object.__str__:
        return str(value)
    return type(value).__name__ if isinstance(value, Task) else ""


def _described(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, np.generic):
        return _described(value.item())
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range | bytes | torch.device | torch.dtype):
        return repr(value)
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, set | frozenset):
        return {"set": sorted(storage.to_json({"": _described(item)}) for item in value)}
    if isinstance(value, Mapping):
        return {str(key): _described(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        return {"array": storage.checksum({"": tensor})}
    if isinstance(value, Task):
        return _described_task(value)
    if isinstance(value, HookedModel):
        parts = [value.kind, value.cfg.to_dict(), value.task, value.ablation, value.fingerprint()]
        return {"model": _described(parts)}
    if isinstance(value, partial):
        return {"partial": _described([value.func, value.args, value.keywords])}
    if inspect.isfunction(value) or inspect.isclass(value) or inspect.isbuiltin(value):
        return {"function" if inspect.isfunction(value) else "name": value.__qualname__}
    if is_dataclass(value):
        names = [each.name for each in fields(value) if each.metadata.get("old_key", each.compare)]
        state = {name: getattr(value, name) for name in names}
        return {"class": type(value).__qualname__, "fields": _described(state)}
    raise TypeError(f"A {type(value).__name__} had no key.")


def _described_task(task: Task) -> dict[str, Any]:
    options = dict.fromkeys(sorted(task.options))
    for name, value in task.options.items():
        with suppress(*[TypeError] * (name in task._data_options)):
            options[name] = _described(value)
    orders = [list(map(str, each)) for each in task.options.values() if isinstance(each, Mapping)]
    pool = task._pool and [task._pool.size, task._pool.seed]
    described = {"task": type(task).__qualname__, "options": [options, orders, pool]}
    fitted = task.fitted_tensors()
    return described | ({"fitted": storage.checksum(fitted)} if fitted else {})
