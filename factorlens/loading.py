"""Opening whatever factorlens saved."""

from importlib import import_module
from typing import Any

from factorlens.analysis.engine.saving import open_saved
from factorlens.core import storage
from factorlens.core.task import Task
from factorlens.models.catalog import find_folder, restore_model
from factorlens.models.kept_hooks import Hooks, put_back
from factorlens.training.run import Run


def load(
    path: storage.PathLike,
    *,
    task: Task | None = None,
    accept_old: bool = False,
    hooks: Hooks | None = None,
) -> Any:
    """Open a saved model, probe, subspace, result or audit. A finished run gives its model.

    Nothing is unpickled, and no code that the files name is imported.

    Args:
        path: The folder that was given to `save`, or to `train(out=)`, or the name of a model in
            `list_models`. A name that is also a folder here is refused: write `"./name"` for that.
        task: The model's task, if it is unregistered or has a function among its options.
        accept_old: Take `task` even if it differs from the one that the model was saved with.
        hooks: For a model that had hooks, the same ones, as `train` takes them, or `[]` for none.
    """
    path = find_folder(path)
    kind = storage.saved_kind(path)
    if kind == "model":
        record, weights = storage.load(path, "model")
        model = restore_model(path, record, weights, task, accept_old=accept_old)
        put_back(model, record.get("hooks", []), hooks)
        return model
    if kind == "run":
        run = Run.load(path, task=task, accept_old=accept_old, hooks=hooks)
        if run.steps_done < run.settings.steps:
            raise ValueError(
                f"The run in {path} is unfinished, at step {run.steps_done} of "
                f"{run.settings.steps}. Call train again to resume it, or take the weights so far "
                "from fl.Run.load(path).model."
            )
        return run.model
    if kind == "job":
        raise ValueError(f"{path} is a sweep's record of a job. Call sweep again to get its table.")
    package = import_module("factorlens")
    for name in package.__all__:  # a result's class is known once its module is imported
        getattr(package, name)
    return open_saved(path, kind)
