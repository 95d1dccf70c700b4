"""A model's step in training: in the run's precision, and replayed or compiled if that is safe."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from factorlens.core.episodes import Episodes
from factorlens.models.native.model import HookedModel
from factorlens.models.native.tokens import Layout
from factorlens.models.nn.blocks import MLP, Blocks, Residual
from factorlens.models.nn.kernels import override
from factorlens.models.nn.lens import is_observed
from factorlens.models.wrapped.foreign import all_modules
from factorlens.training import graphs
from factorlens.training.batches import Batches
from factorlens.training.graphs import Outputs, ReplayedSteps, error_summary, is_recordable
from factorlens.training.loop import Loop, Scalar
from factorlens.training.wrapped import Trainee, WrappedWeights

_ANCHOR_BYTES = 2**24  # more than the gaps between activations, so that it lands above them
_SECONDS_TO_COMPILE = 20
# On an H100, compiled blocks saved 2 ms a step: 12 blocks of width 128, on 128 rows of 81 tokens.
_SECONDS_SAVED_A_NUMBER = 0.002 / (12 * 128 * 128 * 81)


class TrainingPass:
    """It leaves the model as it is between steps. Closing it frees its graphs."""

    def __init__(self, model: Trainee, batches: Batches, precision: str) -> None:
        self._model, self._batches, self._precision = model, batches, precision
        self._dtype = next(model.parameters()).dtype
        self._compiled: Callable[..., Residual] | None = None
        self._ran_compiled = False
        self._replays: ReplayedSteps | None = None
        self._anchor = HeapAnchor() if batches.device.type == "cpu" else None
        self._trained: list[int] = []

    def close(self) -> None:
        if self._replays is not None:
            self._replays.free()

    def follow_model(self, loop: Loop) -> None:
        """Call it when parts of the model may have been frozen, unfrozen or replaced."""
        self._modules = tuple(all_modules(self._model))
        parameters = (p for module in self._modules for p in module._parameters.values())
        # The loop holds these parameters, so nothing else can come to have their ids.
        trained = [id(p) for p in parameters if p is not None and p.requires_grad]
        if trained != self._trained:
            self._trained = trained
            loop.follow_module()

    def choose(self, compile: bool | None, loop: Loop) -> None:
        """Whether to replay and to compile. `None` compiles where it should repay its time."""
        self.follow_model(loop)
        model, batches = self._model, self._batches
        if compile is False or not isinstance(model, HookedModel):
            return
        may_replay = loop.stays_on_device and graphs.can_record(batches.device)
        if compile is None:
            compile = may_replay and _repays_compiling(model, batches, loop)
        if compile and any(isinstance(each, Blocks) for each in self._modules):
            self._compiled = _compiled_block(is_static=len(batches.range_ends) == 1)
        if may_replay:
            # The first pass fills a cache of einops, so the second compiles again.
            warm_up_steps = 1 if self._compiled is None else 2
            self._replays = ReplayedSteps(model, self._predict, loop, warm_up_steps)

    def update(self, loop: Loop) -> None:
        """The loop's next update, made again uncompiled if the compiler fails in either pass."""
        self._batch = self._batches.at(loop.step)  # not in TF32, which would round the answers
        try:
            return self._update(loop)
        except Exception as error:
            if not self._ran_compiled or loop.is_updating:
                raise
            self._compiled, reason = None, error_summary(error)
        self._update(loop)  # an error that is not the compiler's comes again here
        _warn(reason)

    def _update(self, loop: Loop) -> None:
        self._ran_compiled = False
        with tf32_as_in(self._precision, self._batches.device):
            try:
                loop.update(partial(self._replays.descend, self._batch) if self._replays else None)
            finally:
                if isinstance(self._model, WrappedWeights):
                    self._model.gather_pieces()

    def loss_at(self, step: int) -> Scalar:
        """For the loop to call during `update`."""
        model, batch, seed = self._model, self._batch, self._batches.seed
        with model.stepping(seed, step) if isinstance(model, WrappedWeights) else nullcontext():
            predictions, auxiliary_loss = self._predict(batch)
        loss = self._batches.task.loss(predictions, batch)
        if self._anchor is not None:
            self._anchor.raise_to_top()
        return loss + auxiliary_loss

    def _predict(self, batch: Episodes) -> Outputs:
        # Inside a user's own autocast, ours would use the first step's copies of the weights.
        torch.clear_autocast_cache()
        is_bf16, device_type = self._precision == "bf16", self._batches.device.type
        with self._announced(batch), torch.autocast(device_type, torch.bfloat16, enabled=is_bf16):
            predictions, auxiliary_loss = self._model._training_pass(batch)
        return predictions.to(self._dtype), auxiliary_loss

    @contextmanager
    def _announced(self, batch: Episodes) -> Iterator[None]:
        """Tell the blocks to run compiled, or else the MLPs that they may work in place.

        Either would skip hooks silently, and a callback may add one at any step.
        """
        is_alone = not is_observed(*self._modules)
        is_whole = len(batch) == self._batches.largest_size  # an epoch's rest is not worth it
        self._ran_compiled = is_alone and is_whole and self._compiled is not None
        with ExitStack() as stack:
            for module in self._modules if is_alone else ():
                if self._ran_compiled and isinstance(module, Blocks):
                    override(stack, module, compiled_block=self._compiled)
                elif not self._ran_compiled and isinstance(module, MLP):
                    override(stack, module, in_training_pass=True)
            yield


def _repays_compiling(model: HookedModel, batches: Batches, loop: Loop) -> bool:
    n_context, *others = batches.range_ends
    layout = Layout(n_context, batches.n_query or n_context, model._tokenizer.interleaved)
    n_numbers = model.cfg.n_layers * model.cfg.d_model * batches.largest_size * layout.n_tokens
    saved = (loop.settings.steps - loop.step) * n_numbers * _SECONDS_SAVED_A_NUMBER
    return not others and saved >= _SECONDS_TO_COMPILE and is_recordable(model)


def _run_block(block: nn.Module, *inputs: Any) -> Any:
    return block(*inputs)


def _compiled_block(*, is_static: bool) -> Callable[..., Residual] | None:
    # torch allows a code object eight compilations, which the runs of a sweep would use up.
    own_copy = FunctionType(_run_block.__code__.replace(), _run_block.__globals__)
    try:
        return torch.compile(own_copy, fullgraph=True, dynamic=False if is_static else None)
    except RuntimeError as error:  # such as a Python that is too new for this torch
        _warn(error_summary(error))
        return None


def _warn(reason: str) -> None:
    warnings.warn(
        f"torch.compile failed, so training goes on uncompiled. Pass compile=False to skip the "
        f"attempt. {reason}",
        stacklevel=2,
    )


@contextmanager
def tf32_as_in(precision: str, device: torch.device) -> Iterator[None]:
    """torch's settings for `"tf32"` or `"fp32"` on CUDA, and afterwards the user's own."""
    with ExitStack() as stack:
        if device.type == "cuda" and precision != "bf16":
            matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
            with suppress(RuntimeError):  # as below
                if torch.get_float32_matmul_precision() == "medium":  # which the flag cannot say
                    stack.callback(torch.set_float32_matmul_precision, "medium")
            _allow_tf32(stack, matmul, matmul, precision == "tf32")
            _allow_tf32(stack, cudnn, getattr(cudnn, "rnn", None), precision == "tf32")
        yield


def _allow_tf32(stack: ExitStack, older: Any, newer: Any, is_wanted: bool) -> None:
    """torch 2.9 added a second setting, and refuses to read the first while they disagree."""
    if hasattr(newer, "fp32_precision"):
        stack.callback(setattr, newer, "fp32_precision", newer.fp32_precision)
    try:
        was_allowed = older.allow_tf32
    except RuntimeError:
        newer.fp32_precision = "tf32" if is_wanted else "ieee"
        return
    if was_allowed != is_wanted:
        stack.callback(setattr, older, "allow_tf32", was_allowed)
        older.allow_tf32 = is_wanted


class HeapAnchor:
    """An untouched block that stops glibc from shrinking the heap after every backward pass.

    Getting those pages back from the system can cost a quarter of a step. Unlike `mallopt`, this
    ends with the training. With another allocator it does nothing.
    """

    def __init__(self) -> None:
        _block(3 * _ANCHOR_BYTES // 2)  # once this is freed, glibc keeps smaller ones in the heap
        self._held = _block(1)

    def raise_to_top(self) -> None:
        """Call it when the most memory is in use, after the forward pass."""
        block = _block(_ANCHOR_BYTES)
        if len(self._held) == 1 or block.data_ptr() > self._held.data_ptr():
            self._held = block


def _block(n_bytes: int) -> torch.Tensor:
    return torch.empty(n_bytes, dtype=torch.uint8, device="cpu")
