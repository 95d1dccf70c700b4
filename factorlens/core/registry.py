"""Tasks by name, found through the `factorlens.tasks` entry points."""

import hashlib
import json
import numbers
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, NamedTuple

from factorlens.core.checks import check_name
from factorlens.core.storage import Tensors, under
from factorlens.core.task import Task

GROUP = "factorlens.tasks"
TASK_TENSORS = "task/"
_DATA = "data/"
_RANGE = "$range"


class TaskRecord(NamedTuple):
    """A task as a file holds it. `name` is the registered name, if there is one."""

    name: str | None
    class_name: str
    options: dict[str, Any]
    unsaved_options: list[str]
    pool: dict[str, int] | None = None
    data: str | None = None


def list_tasks() -> list[str]:
    """The names that `make_task` knows, from every installed package."""
    return sorted(entry_points(group=GROUP).names)


def make_task(name: str, **options: Any) -> Task:
    """Build a registered task. The options are those of its class.

    Every built-in task takes `n_context`: the number of examples, or of a sequence's tokens before
    the query. It is one number, or the fewest and the most.
    """
    return _registered(name)(**options)


def _registered(name: str) -> type[Task]:
    check_name("task", name, list_tasks())
    found = {point.value: point for point in entry_points(group=GROUP, name=name)}
    if len(found) > 1:
        raise RuntimeError(
            f"Several packages register a task named {name!r}: {sorted(found)}. Uninstall one, "
            "or import the class that you want and call it."
        )
    (point,) = found.values()
    task_class = point.load()
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise TypeError(f"The entry point {name!r} ({point.value}) is not a subclass of fl.Task.")
    return task_class


def describe_task(task: Task) -> dict[str, Any]:
    """A JSON record from which `rebuild_task` makes the task again, or says why it cannot."""
    options, unsaved = {}, []
    for option, value in task.options.items():
        try:
            options[option] = _to_json(value)
        except TypeError:
            unsaved.append(option)
    names = (point.name for point in entry_points(group=GROUP) if _names_class(point, type(task)))
    pool = None if task._pool is None else {"size": task._pool.size, "seed": task._pool.seed}
    name, data = next(names, None), _data_of(task)
    return TaskRecord(name, type(task).__name__, options, unsaved, pool, data)._asdict()


def task_tensors(task: Task) -> Tensors:
    """The task's data and what it has fitted, under the names that they have in a model's file."""
    data = {_DATA + name: tensor for name, tensor in task._data_tensors().items()}
    return {TASK_TENSORS + name: each for name, each in {**task.fitted_tensors(), **data}.items()}


def with_fitted(task: Task, tensors: Tensors) -> Task:
    """The task with what it had fitted when a model's file got these tensors."""
    own = under(tensors, TASK_TENSORS).items()
    fitted = {name: each for name, each in own if not name.startswith(_DATA)}
    return task.with_fitted_tensors(fitted) if fitted else task


def rebuild_task(record: TaskRecord, tensors: Tensors) -> Task:
    """The task of a saved record. The record picks among installed tasks and imports nothing."""
    if record.name is None:
        reason = "is not registered"
    elif record.name not in list_tasks():
        reason = f"is registered as {record.name!r} by a package that is not installed"
    else:
        kind, data = _registered(record.name), under(tensors, TASK_TENSORS + _DATA)
        lost = [
            name for name in record.unsaved_options if not data or name not in kind._data_options
        ]
        reason = f"has options that a file cannot hold ({', '.join(lost)})"
        try:
            if not lost:
                options = _from_json(record.options)
                if data:
                    task = kind._from_data(options, data)
                else:
                    task = kind(**options) if record.data else kind._from_options(options)
                if record.data in (None, _data_of(task)):
                    return task if record.pool is None else task.with_latent_pool(**record.pool)
                reason = "had other data than its files have now. Restore the files"
        except (TypeError, ValueError, OSError) as error:
            reason = f"rejects its saved options {record.options} ({error})"
    raise ValueError(
        f"The saved task {record.class_name} {reason}. Build it yourself and pass it as task=."
    )


def differences(record: TaskRecord, task: Task) -> list[str]:
    """How a task differs from a saved one, as far as a file can tell. Its files may have moved."""
    now = TaskRecord(**describe_task(task))
    if now.class_name != record.class_name:
        return [f"the class was {record.class_name}, and is now {now.class_name}"]
    sources = {*task._data_options} - {"fingerprint"} if now.data else set()
    if record.data and now.data:
        sources |= {"fingerprint", *_files_of(task)}
    changes = [
        f"{name} was {value!r}, and is now {task.options[name]!r}"
        for name, value in record.options.items()
        if name in task.options.keys() - sources and now.options.get(name) != value
    ]
    if record.data not in (None, now.data):
        changes.append("it had other data")
    if now.pool != record.pool:
        changes.append(f"the latent pool was {record.pool}, and is now {now.pool}")
    return changes


def _files_of(task: Task) -> dict[str, Path]:
    """Those among the options of a task that does not digest its data itself."""
    files = {}
    for name, value in () if task._data_options else task.options.items():
        with suppress(OSError):  # a text that can be no path
            if isinstance(value, str | Path) and Path(value).suffix and Path(value).is_file():
                files[name] = Path(value)
    return files


def _data_of(task: Task) -> str | None:
    digests = []
    for path in _files_of(task).values():
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    return task._data_digest() or " ".join(digests) or None


def _names_class(point: EntryPoint, task_class: type) -> bool:
    # A package may register a class under a name that it re-exports from a submodule.
    same_package = point.module.partition(".")[0] == task_class.__module__.partition(".")[0]
    return same_package and point.attr == task_class.__qualname__ and point.load() is task_class


def _to_json(value: object) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return {_RANGE: [value.start, value.stop, value.step]}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _to_json(item) for key, item in value.items()}
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _from_json(options: Mapping[str, Any]) -> Any:
    return json.loads(
        json.dumps(options), object_hook=lambda x: range(*x[_RANGE]) if _RANGE in x else x
    )
