"""Tasks by name, found through the `factorlens.tasks` entry points."""

import numbers
import os
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

from factorlens.core.checks import check_name
from factorlens.core.storage import Tensors
from factorlens.core.task.base import Task

GROUP = "factorlens.tasks"
TASK_TENSORS = "task/"
_RANGE = "$range"


class TaskRecord(NamedTuple):
    """A task as a file holds it. `name` is the registered name, if there is one."""

    name: str | None
    class_name: str
    options: dict[str, Any]
    unsaved_options: list[str]
    pool: dict[str, int] | None = None


def list_tasks() -> list[str]:
    """The names that `make_task` knows, from every installed package."""
    return sorted(entry_points(group=GROUP).names)


def make_task(name: str, **options: Any) -> Task:
    """Build a registered task. The options are those of its class."""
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
    task: Task = task_class(**options)
    return task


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
    return TaskRecord(next(names, None), type(task).__name__, options, unsaved, pool)._asdict()


def task_tensors(task: Task) -> Tensors:
    """What the task has fitted, under the names that it has in a model's file."""
    return {TASK_TENSORS + name: tensor for name, tensor in task.fitted_tensors().items()}


def rebuild_task(record: TaskRecord) -> Task:
    """The task of a saved record. The record picks among installed tasks and imports nothing."""
    if record.name is None:
        reason = "is not registered"
    elif record.name not in list_tasks():
        reason = f"is registered as {record.name!r} by a package that is not installed"
    elif record.unsaved_options:
        reason = f"has options that a file cannot hold ({', '.join(record.unsaved_options)})"
    else:
        try:
            task = make_task(record.name, **_from_json(record.options))
            return task if record.pool is None else task.with_latent_pool(**record.pool)
        except (TypeError, ValueError, OSError) as error:
            reason = f"rejects its saved options {record.options} ({error})"
    raise ValueError(
        f"The saved task {record.class_name} {reason}. Build it yourself and pass it as task=."
    )


def differences(record: TaskRecord, task: Task) -> list[str]:
    """How a task differs from a saved one, as far as a file can tell."""
    now = TaskRecord(**describe_task(task))
    if now.class_name != record.class_name:
        return [f"the class was {record.class_name}, and is now {now.class_name}"]
    changes = [
        f"{name} was {value!r}, and is now {task.options[name]!r}"
        for name, value in record.options.items()
        if name in task.options and now.options.get(name) != value
    ]
    if now.pool != record.pool:
        changes.append(f"the latent pool was {record.pool}, and is now {now.pool}")
    return changes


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


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _RANGE in value:
        return range(*value[_RANGE])
    return {key: _from_json(item) for key, item in value.items()}
