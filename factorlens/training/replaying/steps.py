"""A training step, recorded once for each shape of batch and then replayed."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.models.base import HookedModel
from factorlens.models.network import Predictions
from factorlens.training.loop import Loop, LossAndNorm
from factorlens.training.replaying.graphs import Graph, Recorder, recover, release_pools, summary
from factorlens.training.replaying.safety import Watch, depends_only_on, is_recordable

Scalar = Float[Tensor, ""]
Outputs = tuple[Predictions, Scalar | float]
"""The predictions, and whatever the model adds to the task's loss."""

_MOST_SHAPES = 512


class _Recording(NamedTuple):
    forward: Graph
    update: Graph
    inputs: list[Tensor]
    predictions: Predictions
    loss: Scalar
    gradient: Predictions
    loss_and_norm: LossAndNorm


class Replays:
    """Only our own code is recorded: the forward pass, and the backward pass with the update.

    Drawing episodes and the task's loss run as ever, so they may read values or Python's state.
    A shape first runs plainly, which warms it up. Any change to the model but to the values of its
    weights starts all over again.
    """

    def __init__(
        self,
        model: HookedModel,
        forward: Callable[[Episodes], Outputs],
        loss: Callable[[Predictions, Episodes], Scalar],
        loop: Loop,
        warm_up_steps: int,
    ) -> None:
        self._model, self._forward, self._loss, self._loop = model, forward, loss, loop
        self._warm_up_steps, self._has_given_up = warm_up_steps, False
        self._recorder: Recorder | None = None
        self._recordings: dict[Hashable, _Recording] = {}
        self._start_over()

    def descend(self, batch: Episodes) -> LossAndNorm | None:
        """As `Loop.descend` does, on this batch's loss."""
        if not self._has_given_up and self._watch.sees_a_change():
            self._start_over()
        if not self._has_given_up and self._is_recordable and _is_plain(batch):
            values = _tensors(batch)
            key = (*batch.latents, None, *batch.factors, *((v.shape, v.dtype) for v in values))
            is_warm = self._plain_steps[key] >= self._warm_up_steps
            if is_warm and key not in self._recordings and len(self._recordings) < _MOST_SHAPES:
                self._try_to_record(key, batch)
            if key in self._recordings:
                return self._replay(self._recordings[key], batch)
            self._plain_steps[key] += 1
        try:
            return self._loop.descend(lambda: self._plain_loss(batch))
        except torch.cuda.OutOfMemoryError:
            if not self._recordings or self._loop.is_updating:
                raise
            self._has_given_up = True
        self.free()  # the graphs' memory may be all that was missing
        return self.descend(batch)

    def free(self) -> None:
        self._recordings.clear()
        if self._recorder is not None:
            self._recorder = None
            release_pools()

    def _start_over(self) -> None:
        self.free()
        self._watch = Watch(self._model)
        self._is_recordable = is_recordable(self._model) and self._loop.stays_on_device
        self._plain_steps = Counter[Hashable]()

    def _plain_loss(self, batch: Episodes) -> Scalar:
        predictions, auxiliary = self._forward(batch)
        if self._has_given_up or not predictions.requires_grad:
            return self._loss(predictions, batch) + auxiliary
        differentiated: list[
            Tensor
        ] = []  # by the loss itself, for which it needs the model's graph
        source = predictions.grad_fn  # before the loss can write into them
        with predictions.register_hook(differentiated.append):
            loss = self._loss(predictions, batch)
        self._has_given_up = bool(differentiated) or not depends_only_on(loss, source)
        return loss + auxiliary

    def _replay(self, recording: _Recording, batch: Episodes) -> LossAndNorm | None:
        torch._foreach_copy_(recording.inputs, _tensors(batch))
        recording.forward.replay()
        with torch.enable_grad():
            leaf = recording.predictions.detach().requires_grad_()
            predictions = leaf.clone()  # the loss may keep them, or write into them
            source = predictions.grad_fn
            loss = self._loss(predictions, batch)
            if not depends_only_on(loss, source):
                return self._finish_plainly(loss, leaf, batch)
            recording.gradient.copy_(torch.autograd.grad(loss, leaf)[0])
        recording.loss.copy_(loss.detach().reshape(()))
        self._loop.is_updating = True
        recording.update.replay()
        return recording.loss_and_norm.clone()

    def _finish_plainly(
        self, loss: Scalar, leaf: Predictions, batch: Episodes
    ) -> LossAndNorm | None:
        """The loss has begun to use the weights. It may count its calls, so it gets no second."""
        self._has_given_up = True
        self._recordings.clear()
        gradient = None
        if loss.requires_grad:
            (gradient,) = torch.autograd.grad(loss, leaf, retain_graph=True, allow_unused=True)

        def stand_in() -> tuple[Scalar, Scalar]:
            predictions, auxiliary = self._forward(batch)
            linear = 0.0 if gradient is None else (predictions * gradient).sum()
            return linear + loss + auxiliary, loss + auxiliary

        return self._loop.descend(stand_in)

    def _try_to_record(self, key: Hashable, batch: Episodes) -> None:
        self._loop.is_updating = True  # so that Ctrl-C waits, since it would spoil the recording
        try:
            self._recordings[key] = self._record(batch)
            return
        except Exception as error:
            self._has_given_up, reason = True, summary(error)
        finally:
            self._loop.is_updating = False  # nothing has run
        recover(batch.device, reason)
        self.free()

    def _record(self, batch: Episodes) -> _Recording:
        self._recorder = recorder = self._recorder or Recorder(batch.device)
        kept = replace(batch, extras={})._map(torch.clone)
        with recorder.graph() as forward, torch.enable_grad():
            predictions, auxiliary = self._forward(kept)
        loss, gradient = predictions.new_empty(()), torch.empty_like(predictions)

        def stand_in() -> tuple[Scalar, Scalar]:
            """The first has the gradient that `_replay` writes, and the second the value."""
            return (predictions * gradient).sum() + auxiliary, loss + auxiliary

        with recorder.graph() as update:
            both = self._loop.descend(stand_in)
        assert both is not None
        return _Recording(
            forward, update, _tensors(kept), predictions.detach(), loss, gradient, both
        )


def _tensors(batch: Episodes) -> list[Tensor]:
    """All that one of our models may read."""
    fields = [batch.x_context, batch.y_context, batch.x_query, batch.y_query]
    return [*fields, *batch.latents.values(), *batch.factors.values()]


def _is_plain(batch: Episodes) -> bool:
    """A copy of it holds all that the model could take from it."""
    device = batch.device
    return type(batch) is Episodes and not any(
        value.requires_grad or value.device != device for value in _tensors(batch)
    )
