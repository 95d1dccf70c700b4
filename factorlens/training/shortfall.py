"""Saying when a run ends far from the task's reference while its loss is still falling."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.core.episodes import Episodes, LengthRange
from factorlens.core.task import Task
from factorlens.models.network import Predictions
from factorlens.training.batches import Batches
from factorlens.training.wrapped import Trainee

_FEWEST_STEPS = 100  # fewer losses show no trend
_N_EPISODES, _MOST_BATCHES = 256, 16
_STANDARD_ERRORS = 3
_FAR_SHARE = 0.05  # of the way from the reference's error to the context-free one
_FAR_RATIO = 1.5  # to the reference's squared error
_NOISE_FREE = 1e-4  # of the context-free error; any model has many times so small an error
_REAL_FALL = 0.1  # of the loss that is left to lose; the decay of the rate alone gives less

_is_wanted: ContextVar[bool] = ContextVar("is_wanted", default=True)


class _Errors(NamedTuple):
    """On the same episodes. Each is a squared error, a share of wrong answers or a KL."""

    model: float
    reference: float
    context_free: float
    standard_error: float  # of the difference between the first two
    loss_left: float  # in the units of the training loss
    reference_name: str


@contextmanager
def without_shortfall_warnings() -> Iterator[None]:
    """For the jobs of a sweep, which would each give one."""
    token = _is_wanted.set(False)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def warn_of_shortfall(model: Trainee, batches: Batches, losses: Sequence[float]) -> None:
    """The model and the reference run only if the losses show a fall."""
    task, steps = batches.task, len(losses)
    has_reference = type(task).reference is not Task.reference or task._pool is not None
    if not _is_wanted.get() or steps < _FEWEST_STEPS or not has_reference:
        return
    quarter = steps // 4
    if not isinstance(batches.lengths, LengthRange) and len({*batches.lengths[-2 * quarter :]}) > 1:
        return  # longer contexts alone would lower the loss
    before, last = np.reshape(losses[-2 * quarter :], (2, quarter))
    fall = before.mean() - last.mean()
    if fall <= _STANDARD_ERRORS * np.sqrt((before.var() + last.var()) / quarter):
        return
    try:
        errors = _measure(model, batches, steps)
    except Exception as error:  # a fault in a user's reference must not cost them the run
        warnings.warn(
            f"Training finished, but the model could not be compared with the reference of "
            f"{type(task).__name__}. {type(error).__name__}: {error}",
            stacklevel=4,
        )
        return
    if errors and _is_far(errors, task.y.metric) and fall > _REAL_FALL * errors.loss_left:
        name = {"mse": "squared error", "accuracy": "error rate", "kl": "KL"}[task.y.metric]
        warnings.warn(
            f"The model was still improving when training ended: its loss fell from "
            f"{before.mean():.4g} to {last.mean():.4g} between the last two quarters of the run. "
            f"Its {name} is {errors.model:.3g}, against {errors.reference:.3g} for the task's "
            f"reference ({errors.reference_name}). Train a new model for longer, as with "
            f"steps={2 * steps}, before you draw conclusions from it.",
            stacklevel=4,
        )


def _is_far(errors: _Errors, metric: str) -> bool:
    excess = errors.model - errors.reference
    has_noise = metric == "mse" and errors.reference > _NOISE_FREE * errors.context_free
    return excess > _STANDARD_ERRORS * errors.standard_error and (
        excess > _FAR_SHARE * (errors.context_free - errors.reference)
        or (has_noise and errors.model > _FAR_RATIO * errors.reference)
    )


@torch.no_grad()
def _measure(model: Trainee, batches: Batches, steps: int) -> _Errors | None:
    """On training episodes, since more steps would not close a gap to held-out ones."""
    task, device = batches.task, batches.device
    if batches.fixed is None:  # one length, which is the one that `evaluate` reports
        lengths = batches.lengths
        middle = (lengths if isinstance(lengths, LengthRange) else lengths[-1]).middle
        batches = replace(batches, lengths=LengthRange(middle, middle))
    n_batches = min(-(-_N_EPISODES // batches.largest_size), _MOST_BATCHES)
    errors, losses = [], []
    # A user's hooks or reference may draw from the global streams.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        for step in range(steps - n_batches, steps):
            batch = batches.at(step)
            episodes = batch.to("cpu")
            if (reference := task._reference(episodes)) is None:
                return None
            if (context_free := task._context_free(episodes)) is None:
                context_free = task.y.from_standard(torch.zeros_like(reference))
            own = model._training_pass(batch)[0][:, -episodes.n_query :].to(reference)
            answers = (own, reference, context_free)
            errors.append(torch.stack([_error(task, each, episodes) for each in answers]))
            losses.append([float(task.loss(each, episodes)) for each in (own, reference)])
    by_episode = torch.cat(errors, dim=1)
    excess = by_episode[0] - by_episode[1]
    own_loss, floor = np.mean(losses, axis=0)
    if task.y.metric == "kl":  # the same difference, without the noise of the drawn tokens
        loss_left = float(excess.mean())
    else:  # a reference that is sure of its wrong classes has a loss that is no floor
        loss_left = float(own_loss - floor if floor < own_loss else own_loss)
    means = by_episode.mean(1).tolist()
    standard_error, name = float(excess.std()) / len(excess) ** 0.5, task._reference_name(episodes)
    return _Errors(means[0], means[1], means[2], standard_error, loss_left, name)


def _error(task: Task, answers: Predictions, episodes: Episodes) -> Float[Tensor, " batch"]:
    # A score under a name of the task's own may run in either direction.
    score = type(task).score if task.metric in (None, task.y.metric) else Task.score
    scores = score(task, answers, episodes).mean(1)
    return 1 - scores if task.y.metric == "accuracy" else scores
