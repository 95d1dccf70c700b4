"""What a run shows: to its callbacks and loggers as it goes, and to the caller at its end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, SupportsFloat

import pandas as pd
from matplotlib.axes import Axes

from factorlens.core import storage
from factorlens.core.checks import check_count
from factorlens.core.definition import TrainingSettings
from factorlens.core.registry import TASK_TENSORS
from factorlens.core.task import Task
from factorlens.models.catalog import restore_model
from factorlens.models.kept_hooks import Hooks, check_has, put_back
from factorlens.report.plots import plot_history
from factorlens.report.text import Panel, Section
from factorlens.training.digests import bound_hooks
from factorlens.training.loop import Loop
from factorlens.training.wrapped import TrainedModel, Trainee, WrappedWeights

_HISTORY_COLUMNS = ("step", "loss", "lr")


@dataclass(frozen=True)
class Progress:
    """What a callback receives.

    Attributes:
        step: The number of updates made: 0 before the first.
        steps: The number that the run will make.
        model: The model being trained, in eval mode.
        task: The task it is trained on.
        metrics: What the callbacks before this one in the list returned at this step.
    """

    step: int
    steps: int
    model: TrainedModel
    task: Task
    metrics: Mapping[str, float]
    _loop: Loop = field(repr=False)

    @property
    def loss(self) -> float | None:
        """This step's loss, or `None` at step 0. On a GPU, reading it waits for the device."""
        return self._loop.losses[self.step - 1] if self.step else None


Callback = Callable[[Progress], Mapping[str, SupportsFloat] | None]


def run_callbacks(
    callbacks: Iterable[Callback], model: TrainedModel, loop: Loop
) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for callback in callbacks:
        progress = Progress(loop.step, loop.settings.steps, model, model.task, dict(metrics), loop)
        returned = callback(progress)
        if not isinstance(returned, Mapping | None):
            raise TypeError(f"A callback returned {returned!r}. Return a dict of numbers, or None.")
        for name, value in (returned or {}).items():
            if name in _HISTORY_COLUMNS:
                raise ValueError(f"A callback returned {name!r}, which the history has. Rename it.")
            loop.catch_up()  # no logger may get a figure for a step that turns out not to be made
            metrics[name] = float(value)
    return metrics


def log_to(logger: Any, *, every: int = 50) -> Callable[[Progress], None]:
    """A callback for `train` that sends metrics to Weights & Biases or TensorBoard.

    It sends the loss every so many steps and at the last, and whatever the callbacks before it
    return, whenever they do. Steps that a resumed run repeats are sent again under their own
    numbers.

    Args:
        logger: A run from `wandb.init`, whose charts then have `step` as their x axis, or a
            `SummaryWriter`. It stays open.
        every: Steps between losses. Reading one makes the host wait for the GPU.
    """
    check_count("every", every)
    is_tensorboard, charted = hasattr(logger, "add_scalar"), set[str]()
    if not is_tensorboard and not (hasattr(logger, "log") and hasattr(logger, "define_metric")):
        raise TypeError(
            "log_to needs a run from wandb.init() or a TensorBoard SummaryWriter, got "
            f"{type(logger).__name__}. For anything else, write a callback."
        )

    def log(progress: Progress) -> None:
        values = dict(progress.metrics)
        is_due = progress.step % every == 0 or progress.step == progress.steps
        if is_due and (loss := progress.loss) is not None:
            values["loss"] = loss
        if values and is_tensorboard:
            for name, value in values.items():
                logger.add_scalar(name, value, progress.step)
            logger.flush()  # or a job that is killed loses steps that it will not repeat
        elif values:
            # Not log(step=), which drops every step below the highest so far, as after a resume.
            for name in values.keys() - charted:
                logger.define_metric(name, step_metric="step")
                charted.add(name)
            logger.log({"step": progress.step, **values})

    return log


class Snapshots(Mapping[int, TrainedModel]):
    """Models by training step, built when they are asked for. On disk if there is a folder."""

    _hooks: Hooks | None = None  # until they are chosen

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

    def __contains__(self, step: object) -> bool:
        return step in list(self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, step: int) -> TrainedModel:
        if step not in (steps := list(self)):
            raise KeyError(f"No snapshot at step {step}; there are {steps}. See train(keep=).")
        on_disk = self._folder and storage.load(self._folder / f"step-{step}", "model")
        return self._build(step, *(on_disk or self._in_memory[step]))

    def _build(self, step: int, record: Mapping[str, Any], weights: storage.Tensors) -> Any:
        if self._wrapped is not None:
            model: TrainedModel = self._wrapped.copy_with(weights)
        else:  # the task was checked when the run was opened
            model = restore_model(f"snapshot {step}", record, weights, self._task, accept_old=True)
        put_back(model, record.get("hooks", []), self._hooks, step)
        return model


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A training run.

    Attributes:
        history: A row for each step, with its `loss`, its `lr` and what the callbacks returned.
            There is a row for step 0 only if a callback returned something then.
        snapshots: Models by step, as asked for with `keep=`. Each has the hooks of its step.
        settings: The optimiser's settings.
        precision: `"fp32"`, `"tf32"` or `"bf16"`.
    """

    _model: TrainedModel
    history: pd.DataFrame
    snapshots: Snapshots
    settings: TrainingSettings
    precision: str
    _last_hooks: list[str]

    @property
    def model(self) -> TrainedModel:
        """The trained model. It is refused if it lacks a hook that it had at its last step."""
        check_has(self._model, [] if self.snapshots._hooks == [] else self._last_hooks)
        return self._model

    def with_hooks(self, hooks: Hooks) -> Self:
        """The run with copies of its models, which have its hooks again or, with `[]`, none."""
        snapshots, trainee = copy(self.snapshots), self.snapshots._wrapped or self._model
        snapshots._hooks, record = list(hooks), trainee._describe() | {"hooks": self._last_hooks}
        bound_hooks(self._model, snapshots._hooks, has_snapshots=bool(snapshots))
        model = snapshots._build(self.steps_done, record, trainee.state_dict())
        return replace(self, _model=model, snapshots=snapshots)

    @classmethod
    def load(
        cls,
        path: storage.PathLike,
        *,
        task: Task | None = None,
        accept_old: bool = False,
        hooks: Hooks | None = None,
    ) -> Self:
        """Open the folder of `train(out=)` as of its last checkpoint, finished or not.

        `task`, `accept_old` and `hooks` are as in `fl.load`.
        """
        record, tensors = storage.load(path, "run")
        with storage.interpreting(path):
            described, precision = record["identity"]["model"], record["identity"]["precision"]
            settings = saved_settings(record)
            history = history_table(tensors["losses"].tolist(), record["metrics"], settings)
        fitted = {name: each for name, each in tensors.items() if name.startswith(TASK_TENSORS)}
        weights = {**storage.under(tensors, "weights/"), **fitted}
        model = restore_model(path, described, weights, task, accept_old=accept_old)
        snapshots = Snapshots(model.task, Path(path).expanduser())
        run = cls(model, history, snapshots, settings, precision, record.get("hooks", []))
        return run if hooks is None else run.with_hooks(hooks)

    @property
    def steps_done(self) -> int:
        return int(self.history["loss"].count())

    @property
    def _kind(self) -> str:
        return getattr(self._model, "kind", WrappedWeights.kind)

    def plot(self, ax: Axes | None = None) -> Axes:
        """The loss over time."""
        return plot_history({self._kind: self.history}, ax)

    def _sections(self) -> list[Section]:
        return [Section("", repr(self), [Panel("", self.plot)])]

    def __repr__(self) -> str:
        recent = self.history["loss"].tail(50).mean()
        return (
            f"Run({self._kind}, {self.steps_done} of {self.settings.steps} steps, "
            f"recent loss {recent:.4g}, {len(self.snapshots)} snapshots)"
        )


def saved_settings(record: Mapping[str, Any]) -> TrainingSettings:
    saved = record["identity"]["settings"]
    return TrainingSettings(**saved | {"betas": tuple(saved["betas"])})


def history_table(
    losses: Sequence[float], metrics: Sequence[Mapping[str, Any]], settings: TrainingSettings
) -> pd.DataFrame:
    steps = range(1, len(losses) + 1)
    rates = [settings._rate_at(step - 1) for step in steps]
    table = pd.DataFrame({"step": steps, "loss": losses, "lr": rates})
    return table.merge(pd.DataFrame(metrics), "outer", on="step", sort=True) if metrics else table
