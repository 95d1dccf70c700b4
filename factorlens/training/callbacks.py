"""What callbacks are told, and what they may return."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat

from factorlens.core.task import Task
from factorlens.training.loop import Loop
from factorlens.training.run import HISTORY_COLUMNS
from factorlens.training.wrapped import TrainedModel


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
            if name in HISTORY_COLUMNS:
                raise ValueError(f"A callback returned {name!r}, which the history has. Rename it.")
            loop.catch_up()  # no logger may get a figure for a step that turns out not to be made
            metrics[name] = float(value)
    return metrics
