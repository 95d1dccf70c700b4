"""The runs and jobs of releases 0.1 and 0.2. Nothing in them shows what code or data made them.

A job's folder was named after a JSON form of its arguments.
"""

import hashlib
import inspect
import numbers
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from factorlens.core import storage
from factorlens.core.task import Task


def with_later_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's or a job's record. With no `contents`, it is taken only with `accept_old`."""
    unknown = {"contents": None, "fixed_set": None}
    return {**unknown, "files": [], "callbacks": [], "observers": [], **record}


def old_key(value: object) -> str:
    return _old_hash(_old_form(value))


def old_job_folders(
    function: object, points: Mapping[Path, Mapping[str, Any]], others: Collection[Path]
) -> dict[Path, Path]:
    """Which of the other folders stand for those of these points."""
    by_label, found = defaultdict(list), {}
    for folder in others:
        by_label[folder.name.rpartition("-")[0]].append(folder)
    for new, point in points.items() if others else ():
        with suppress(TypeError):  # those releases refused it
            candidates = by_label[_old_label(point)]
            if candidates and len(own := _folders_of_job(function, point, candidates)) == 1:
                found[new] = own[0]
    claims = Counter(found.values())
    return {new: old for new, old in found.items() if claims[old] == 1}


def _old_hash(form: object) -> str:
    return hashlib.sha256(storage.to_json({"": form}).encode()).hexdigest()[:12]


def _old_label(point: Mapping[str, Any]) -> str:
    def short(value: object) -> str:
        if isinstance(value, str | numbers.Real) or type(value).__str__ is not object.__str__:
            return str(value)
        return type(value).__name__ if isinstance(value, Task) else ""

    words = (f"seed{v}" if name == "seed" else short(v) for name, v in sorted(point.items()))
    return re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join(words))[:80].strip("-.") or "job"


def _folders_of_job(function: object, point: object, folders: Sequence[Path]) -> list[Path]:
    name, matches = _old_form(_old_name(function)), []
    key = old_key([name, point])
    if exact := [folder for folder in folders if folder.name.endswith(key)]:
        return exact
    for folder in folders:  # a key also held bytecode, and a task may have gained options since
        with suppress(OSError, storage.FormatError):
            saved = storage.load(folder / "finished", "job").record.get("point")
            is_its_function = folder.name.endswith(_old_hash([_old_form(name), saved]))
            if is_its_function and _fits(saved, _old_form(point)):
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


def _old_name(function: Any) -> object:
    if isinstance(function, partial):
        return [_old_name(function.func), [function.args, function.keywords]]
    if inspect.isfunction(function) or inspect.isclass(function) or inspect.isbuiltin(function):
        return function.__qualname__
    owner = function.__self__ if inspect.ismethod(function) else function
    state = owner if isinstance(owner, Task | type) or is_dataclass(owner) else vars(owner)
    return [getattr(function, "__qualname__", type(owner).__qualname__), state]


def _old_form(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, np.generic):
        return _old_form(value.item())
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range | bytes | torch.device | torch.dtype):
        return repr(value)
    if isinstance(value, list | tuple):
        return [_old_form(item) for item in value]
    if isinstance(value, set | frozenset):
        return {"set": sorted(storage.to_json({"": _old_form(item)}) for item in value)}
    if isinstance(value, Mapping):
        return {str(key): _old_form(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        return {"array": storage.checksum({"": tensor})}
    if isinstance(value, Task):
        return _old_task_form(value)
    if isinstance(value, torch.nn.Module) and hasattr(value, "ablation"):  # one of our models
        own: Any = value
        parts = [own.kind, own.cfg.to_dict(), own.task, own.ablation, own.fingerprint()]
        return {"model": _old_form(parts)}
    if isinstance(value, partial):
        return {"partial": _old_form([value.func, value.args, value.keywords])}
    if inspect.isfunction(value) or inspect.isclass(value) or inspect.isbuiltin(value):
        return {"function" if inspect.isfunction(value) else "name": value.__qualname__}
    if is_dataclass(value):
        names = [each.name for each in fields(value) if each.metadata.get("old_key", each.compare)]
        state = {name: getattr(value, name) for name in names}
        return {"class": type(value).__qualname__, "fields": _old_form(state)}
    raise TypeError(f"A {type(value).__name__} had no key.")


def _old_task_form(task: Task) -> dict[str, Any]:
    options = dict.fromkeys(sorted(task.options))
    for name, value in task.options.items():
        with suppress(*[TypeError] * (name in task._data_options)):
            options[name] = _old_form(value)
    orders = [list(map(str, each)) for each in task.options.values() if isinstance(each, Mapping)]
    pool = task._pool and [task._pool.size, task._pool.seed]
    described = {"task": type(task).__qualname__, "options": [options, orders, pool]}
    fitted = task.fitted_tensors()
    return described | ({"fitted": storage.checksum(fitted)} if fitted else {})
