"""Saying when a run ends far from the task's reference while its loss is still falling."""

import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
import torch

from factorlens.core.episodes import LengthRange
from factorlens.core.task import Task
from factorlens.training.batches import Batches
from factorlens.training.wrapped import Trainee

_FEWEST_STEPS = 100  # fewer losses show no trend
_N_EPISODES, _MOST_BATCHES = 256, 16
_STANDARD_ERRORS = 3
_FAR_SHARE = 0.05  # of the way from the reference's error to the context-free one
_FAR_RATIO = 1.5  # to the reference's squared error
_NOISE_FREE = 1e-4  # of the context-free error; any model has many times so small an error
_REAL_FALL = 0.1  # of the loss that is left to lose; the decay of the rate alone gives less

# Not in the jobs of a sweep, which would each give one.
wants_shortfall_warning: ContextVar[bool] = ContextVar("wants_shortfall_warning", default=True)


def warn_of_shortfall(model: Trainee, batches: Batches, losses: Sequence[float]) -> None:
    """The model and the reference run only if the losses show a fall."""
    task, steps, quarter = batches.task, len(losses), len(losses) // 4
    has_reference = type(task).reference is not Task.reference or task._pool is not None
    if not wants_shortfall_warning.get() or steps < _FEWEST_STEPS or not has_reference:
        return
    if not isinstance(batches.lengths, LengthRange) and len({*batches.lengths[-2 * quarter :]}) > 1:
        return  # longer contexts alone would lower the loss
    before, last = np.reshape(losses[-2 * quarter :], (2, quarter))
    fall = before.mean() - last.mean()
    if fall <= _STANDARD_ERRORS * np.sqrt((before.var() + last.var()) / quarter):
        return
    devices = [batches.device] if batches.device.type == "cuda" else []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices):  # a user's code may draw from them
            gap = _gap_to_reference(model, batches, steps, fall)
    except Exception as error:  # a fault in a user's reference must not cost them the run
        warnings.warn(
            f"Training finished, but the model could not be compared with the reference of "
            f"{type(task).__name__}. {type(error).__name__}: {error}",
            stacklevel=4,
        )
        return
    if gap:
        warnings.warn(
            f"The model was still improving when training ended: its loss fell from "
            f"{before.mean():.4g} to {last.mean():.4g} between the last two quarters of the run. "
            f"{gap} Train a new model for longer, as with steps={2 * steps}, before you draw "
            "conclusions from it.",
            stacklevel=4,
        )


def _gap_to_reference(model: Trainee, batches: Batches, steps: int, fall: float) -> str | None:
    """In words, if it is wide and closing. On training episodes, which more steps would fit."""
    task, metric = batches.task, batches.task.y.metric
    if batches.fixed is None:  # one length, which is the one that `evaluate` reports
        middle = batches.lengths_at(-1).middle
        batches = replace(batches, lengths=LengthRange(middle, middle))
    # A score under a name of the task's own may run in either direction.
    score = type(task).score if task.metric in (None, metric) else Task.score
    scores, losses = [], []
    for step in range(steps - min(-(-_N_EPISODES // batches.largest_size), _MOST_BATCHES), steps):
        episodes = (batch := batches.at(step)).to("cpu")
        if (best := task._reference(episodes)) is None:
            return None
        if (blind := task._context_free(episodes)) is None:
            blind = task.y.from_standard(torch.zeros_like(best))
        own = model._training_pass(batch)[0][:, -episodes.n_query :].to(best)
        scores.append(torch.stack([score(task, a, episodes).mean(1) for a in (own, best, blind)]))
        losses.append([float(task.loss(answers, episodes)) for answers in (own, best)])
    errors = 1 - torch.cat(scores, dim=1) if metric == "accuracy" else torch.cat(scores, dim=1)
    error, reference, context_free = errors.mean(1).tolist()
    excess = error - reference
    standard_error = (errors[0] - errors[1]).std() / len(errors[0]) ** 0.5
    has_noise = metric == "mse" and reference > _NOISE_FREE * context_free
    is_far = excess > _STANDARD_ERRORS * standard_error and (
        excess > _FAR_SHARE * (context_free - reference)
        or (has_noise and error > _FAR_RATIO * reference)
    )
    own_loss, floor = np.mean(losses, axis=0)
    # A KL has the loss's difference without the noise of the drawn tokens. A reference that is
    # sure of its wrong classes has a loss that is no floor.
    loss_left = excess if metric == "kl" else own_loss - floor if floor < own_loss else own_loss
    if not (is_far and fall > _REAL_FALL * loss_left):
        return None
    name = {"mse": "squared error", "accuracy": "error rate", "kl": "KL"}[metric]
    return (
        f"Its {name} is {error:.3g}, against {reference:.3g} for the task's reference "
        f"({task._reference_name(episodes)})."
    )
