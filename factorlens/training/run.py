"""What training returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
from matplotlib.axes import Axes

from factorlens.core import storage
from factorlens.core.definition import TrainingSettings
from factorlens.core.registry import TASK_TENSORS
from factorlens.core.task import Task
from factorlens.models.catalog import load_model, restore_model
from factorlens.report.plots import plot_history
from factorlens.training.wrapped import WRAPPED, TrainedModel, Trainee, WrappedWeights

HISTORY_COLUMNS = ("step", "loss", "lr")


class Snapshots(Mapping[int, TrainedModel]):
    """Models by training step, built when they are asked for. On disk if there is a folder."""

    def __init__(
        self, task: Task, run_folder: Path | None, wrapped: WrappedWeights | None = None
    ) -> None:
        self._task, self._wrapped = task, wrapped
        self._folder = run_folder and run_folder / "snapshots"
        self._in_memory: dict[int, storage.Saved] = {}

    def add(self, step: int, model: Trainee) -> None:
        if self._folder is not None:
            model.save(self._folder / f"step-{step}", overwrite=True)
        else:
            weights = {name: value.cpu().clone() for name, value in model.state_dict().items()}
            self._in_memory[step] = storage.Saved(model._describe(), weights)

    def __iter__(self) -> Iterator[int]:
        if self._folder is None:
            return iter(self._in_memory)
        manifests = self._folder.glob(f"step-*/{storage.MANIFEST}")
        names = (manifest.parent.name.removeprefix("step-") for manifest in manifests)
        return iter(sorted(int(name) for name in names if name.isdecimal()))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, step: int) -> TrainedModel:
        if step not in (steps := list(self)):
            raise KeyError(f"No snapshot at step {step}; there are {steps}. See train(keep=).")
        if self._wrapped is not None:
            on_disk = self._folder and storage.load(self._folder / f"step-{step}", "model")
            return self._wrapped.copy_with((on_disk or self._in_memory[step])[1])
        # The task was checked when the run was opened.
        if self._folder is not None:
            return load_model(self._folder / f"step-{step}", self._task, accept_old=True)
        return restore_model(
            f"snapshot {step}", *self._in_memory[step], self._task, accept_old=True
        )


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A training run.

    Attributes:
        model: The trained model.
        history: A row for each step, with its `loss`, its `lr` and what the callbacks returned.
            There is a row for step 0 only if a callback returned something then.
        snapshots: Models by step, as asked for with `keep=`.
        settings: The optimiser's settings.
        precision: `"fp32"`, `"tf32"` or `"bf16"`.
    """

    model: TrainedModel
    history: pd.DataFrame
    snapshots: Mapping[int, TrainedModel]
    settings: TrainingSettings
    precision: str

    @classmethod
    def load(
        cls, path: storage.PathLike, *, task: Task | None = None, accept_old: bool = False
    ) -> Self:
        """Open the folder of `train(out=)` as of its last checkpoint, finished or not.

        `task` and `accept_old` are as in `fl.load`.
        """
        record, tensors = storage.load(path, "run")
        with storage.interpreting(path):
            described = record["identity"]["model"]
            saved = record["identity"]["settings"]
            settings = TrainingSettings(**{**saved, "betas": tuple(saved["betas"])})
            history = history_table(tensors["losses"].tolist(), record["metrics"], settings)
            precision = record["identity"]["precision"]
        fitted = {name: each for name, each in tensors.items() if name.startswith(TASK_TENSORS)}
        weights = {**storage.under(tensors, "weights/"), **fitted}
        model = restore_model(path, described, weights, task, accept_old=accept_old)
        snapshots = Snapshots(model.task, Path(path).expanduser())
        return cls(model, history, snapshots, settings, precision)

    @property
    def steps_done(self) -> int:
        return int(self.history["loss"].count())

    @property
    def _kind(self) -> str:
        return getattr(self.model, "kind", WRAPPED)

    def plot(self, ax: Axes | None = None) -> Axes:
        """The loss over time."""
        return plot_history({self._kind: self.history}, ax)

    def __repr__(self) -> str:
        recent = self.history["loss"].tail(50).mean()
        return (
            f"Run({self._kind}, {self.steps_done} of {self.settings.steps} steps, "
            f"recent loss {recent:.4g}, {len(self.snapshots)} snapshots)"
        )


def history_table(
    losses: Sequence[float], metrics: Sequence[Mapping[str, Any]], settings: TrainingSettings
) -> pd.DataFrame:
    steps = range(1, len(losses) + 1)
    rates = [settings._rate_at(step - 1) for step in steps]
    table = pd.DataFrame(dict(zip(HISTORY_COLUMNS, (steps, losses, rates), strict=True)))
    if not metrics:
        return table
    return table.merge(pd.DataFrame(metrics), on="step", how="outer", sort=True)
