"""Sending a run's metrics to Weights & Biases or TensorBoard, without depending on either."""

from collections.abc import Callable
from typing import Any

from factorlens.core.checks import check_count
from factorlens.training.callbacks import Progress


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
    send = _sender(logger)

    def log(progress: Progress) -> None:
        values = dict(progress.metrics)
        is_due = progress.step % every == 0 or progress.step == progress.steps
        if is_due and (loss := progress.loss) is not None:
            values["loss"] = loss
        if values:
            send(progress.step, values)

    return log


def _sender(logger: Any) -> Callable[[int, dict[str, float]], None]:
    def to_tensorboard(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            logger.add_scalar(name, value, step)
        logger.flush()  # or a job that is killed loses steps that it will not repeat

    charted: set[str] = set()

    def to_wandb(step: int, values: dict[str, float]) -> None:
        # Not log(step=), which drops every step below the highest so far, as after a resume.
        for name in values.keys() - charted:
            logger.define_metric(name, step_metric="step")
            charted.add(name)
        logger.log({"step": step, **values})

    if hasattr(logger, "add_scalar"):
        return to_tensorboard
    if hasattr(logger, "log") and hasattr(logger, "define_metric"):
        return to_wandb
    raise TypeError(
        "log_to needs a run from wandb.init() or a TensorBoard SummaryWriter, got "
        f"{type(logger).__name__}. For anything else, write a callback."
    )
