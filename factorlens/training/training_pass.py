"""A model's pass in training: in the run's precision, and compiled where that is safe."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.episodes import Episodes
from factorlens.models.network import Predictions
from factorlens.models.nn.layers import MLP
from factorlens.models.nn.observers import is_observed
from factorlens.training.batches import Batches
from factorlens.training.heap import HeapAnchor
from factorlens.training.loop import Loop
from factorlens.training.wrapped import Trainee, WrappedWeights

Outputs = tuple[Predictions, Float[Tensor, ""] | float]

_STEPS_WORTH_COMPILING = 10_000  # a guess: a minute or two of compiling, some ms saved a step


class TrainingPass:
    """Only a function is compiled, so the model itself stays as it is."""

    def __init__(self, model: Trainee, batches: Batches, precision: str) -> None:
        self._model, self._batches, self._bf16 = model, batches, precision == "bf16"
        self._modules, self._dtype = tuple(model.modules()), next(model.parameters()).dtype
        self._compiled: Callable[[Trainee, Episodes, str, bool], Outputs] | None = None
        self._ran_compiled = False
        self._anchor = HeapAnchor() if batches.device.type == "cpu" else None

    def choose(self, compile: bool | None, steps_left: int) -> None:
        """Whether to compile. `None` does so where it should repay its time."""
        on_cuda = self._batches.device.type == "cuda"
        if compile is None:
            # torch does not trace recurrent layers, which cuDNN fuses anyway.
            is_recurrent = any(isinstance(module, nn.RNNBase) for module in self._modules)
            compile = on_cuda and steps_left >= _STEPS_WORTH_COMPILING and not is_recurrent
        if not compile:
            return
        # torch allows a code object eight compilations, which the runs of a sweep would use up.
        own_copy = FunctionType(_run.__code__.replace(), _run.__globals__)
        is_static = len(self._batches.range_ends) == 1
        try:
            self._compiled = torch.compile(
                own_copy,
                fullgraph=True,
                dynamic=False if is_static else None,
                # A CUDA graph is recorded for each shape, and replays only that.
                mode="reduce-overhead" if on_cuda and is_static else None,
            )
        except RuntimeError as error:  # such as a Python that is too new for this torch
            _warn(_summary(error))

    def __call__(self, step: int) -> Float[Tensor, ""]:
        """The loss of this step's batch."""
        self._ran_compiled, run = False, _run
        batch = self._batches.at(step)
        # Compiled code would skip hooks silently, and a callback may add one at any step.
        is_alone = not is_observed(*self._modules)
        if self._compiled is not None and is_alone:
            torch.compiler.cudagraph_mark_step_begin()
            self._ran_compiled, run = True, self._compiled  # type: ignore[assignment]
        model, seed = self._model, self._batches.seed
        with (
            self._announced(is_alone and not self._ran_compiled),
            model.stepping(seed, step) if isinstance(model, WrappedWeights) else nullcontext(),
        ):
            predictions, auxiliary_loss = run(model, batch, self._batches.device.type, self._bf16)
        loss = self._batches.task.loss(predictions.to(self._dtype), batch)
        if self._anchor is not None:
            self._anchor.raise_to_top()
        return loss + auxiliary_loss

    @contextmanager
    def _announced(self, is_private: bool) -> Iterator[None]:
        """MLPs may work in place while they know that only the loop will differentiate them."""
        mlps = [module for module in self._modules if isinstance(module, MLP)] if is_private else []
        try:
            for mlp in mlps:
                mlp.in_training_pass = True
            yield
        finally:
            for mlp in mlps:
                mlp.in_training_pass = False

    def update(self, loop: Loop) -> None:
        """The loop's next update, made again uncompiled if the compiler fails in either pass."""
        if isinstance(self._model, WrappedWeights):
            try:
                return loop.update()
            finally:
                self._model.gather_pieces()
        try:
            return loop.update()
        except Exception as error:
            if not self._ran_compiled or loop.is_updating:
                raise
            self._compiled, reason = None, _summary(error)
        loop.update()  # an error that is not the compiler's comes again here
        _warn(reason)


def _run(model: Trainee, batch: Episodes, device_type: str, bf16: bool) -> Outputs:
    with torch.autocast(device_type, torch.bfloat16, enabled=bf16):
        return model._training_pass(batch)


def _summary(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".splitlines()[:2])


def _warn(reason: str) -> None:
    warnings.warn(
        f"torch.compile failed, so training goes on uncompiled. Pass compile=False to skip the "
        f"attempt. {reason}",
        stacklevel=2,
    )
