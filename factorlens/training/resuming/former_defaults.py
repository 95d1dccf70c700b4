"""The defaults of release 0.1.0, with which a run that began under them goes on."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from factorlens.core import storage
from factorlens.core.settings import TrainingSettings
from factorlens.core.task.base import Task

Choices = tuple[TrainingSettings, int | None]  # with the queries an episode

_FORMER: dict[str, Choices] = {
    "factorlens_tasks.synthetic.linear_regression.LinearRegression": (
        TrainingSettings(steps=1500, batch_size=64, optimizer="adamw", lr=2e-3),
        None,
    ),
}


def former_choices(
    task: Task, folder: Path, resolve: Callable[[TrainingSettings, int | None], Choices]
) -> Choices | None:
    """What the call meant in 0.1.0, if it means something else now and the folder's run has that.

    `resolve` lays the call's own arguments over some defaults.
    """
    names = (f"{base.__module__}.{base.__qualname__}" for base in type(task).__mro__)
    former = next((resolve(*_FORMER[name]) for name in names if name in _FORMER), None)
    if former is None or former == resolve(task.training, task.training_queries):
        return None
    with suppress(OSError, storage.FormatError):  # the checkpoints will say what is wrong with it
        record = storage.load(folder, "run").record
        with storage.interpreting(folder):
            saved = {name: record["identity"][name] for name in ("settings", "n_query")}
        wanted = {"settings": asdict(former[0]), "n_query": former[1]}
        if saved == json.loads(storage.to_json(wanted)):
            return former
    return None
