"""Passes on CUDA that are recorded once and then replayed, so that they do not wait on the host.

A replay runs no Python, and reads each tensor where it was at first. So only our own code is
recorded, a shape first runs plainly, and a loss runs as ever. No other file starts, ends or frees a
graph. The calls that do, and their order, were verified on real hardware.
"""

import gc
import operator
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from factorlens.core.batch import Answers, Rows
from factorlens.core.definition import Predictions
from factorlens.core.episodes import Episodes, sent
from factorlens.models.native.explicit import KnownDecoderModel
from factorlens.models.native.model import HookedModel
from factorlens.models.nn.config import ACTIVATION_FUNCTIONS
from factorlens.models.nn.lens import HookPoint, is_observed
from factorlens.training.loop import Loop, LossAndNorm, Scalar
from factorlens.training.sources import OURS, package_of

Graph = torch.cuda.CUDAGraph
Vectors = Float[Tensor, "batch ... d"]
Rerun = Callable[[Vectors, Rows], Answers]
Outputs = tuple[Predictions, Scalar | float]
"""The predictions, and whatever the model adds to the task's loss."""

_MOST_SHAPES = 512
_RECORDING = threading.Lock()  # torch allows a process one recording at a time
_OPTIMIZER_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
# Their decorators and base classes are among ours.
_LIBRARIES = ("torch", "transformer_lens", "abc", "builtins", "contextlib", "dataclasses", "typing")


def can_record(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


class _Recorder:
    """Its graphs share one pool of memory, so what one leaves there holds only until the next."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    @contextmanager
    def graph(self) -> Iterator[Graph]:
        """Not `torch.cuda.graph`, which waits for the device and empties the cache every time."""
        graph = torch.cuda.CUDAGraph()
        with _RECORDING, _without_collector(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                graph.capture_end()


def error_summary(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".splitlines()[:2])


@contextmanager
def _without_collector() -> Iterator[None]:
    """It might free an older graph, which would spoil the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Replays:
    """The recordings of one model, by the shapes of their inputs."""

    def __init__(self, model: HookedModel) -> None:
        self._model, self._watch, self._has_given_up = model, _Watch(model), False
        self._recorder: _Recorder | None = None
        self._recordings: dict[Hashable, Any] = {}
        self._plain_runs = Counter[Hashable]()

    def free(self) -> None:
        self._recordings.clear()
        if self._recorder is not None:
            self._recorder = None
            # torch would not release the pool when a later recording lacks memory.
            with _RECORDING, suppress(RuntimeError):  # which it may raise after a failed recording
                torch.cuda.empty_cache()

    def _try_to_record(
        self, key: Hashable, device: torch.device, record: Callable[[_Recorder], object]
    ) -> None:
        try:
            self._recorder = self._recorder or _Recorder(device)
            self._recordings[key] = record(self._recorder)
            return
        except Exception as error:
            self._has_given_up, reason = True, error_summary(error)
        # After a failed recording, torch's default generator refuses to draw until one succeeds.
        with suppress(RuntimeError):
            scratch = torch.empty((), device=device)
            with _Recorder(device).graph():
                scratch.zero_()
        warnings.warn(
            f"A step could not be recorded as a CUDA graph, so the steps run plainly. That gives "
            f"the same result more slowly. {reason}",
            stacklevel=2,
        )


class _RecordedStep(NamedTuple):
    forward: Graph
    update: Graph
    inputs: list[Tensor]
    predictions: Predictions
    loss: Scalar
    gradient: Predictions
    loss_and_norm: LossAndNorm


class ReplayedSteps(_Replays):
    """Training steps, in two graphs each: the forward pass, and the backward pass with the update.

    Any change to the model but to the values of its weights starts all over again.
    """

    def __init__(
        self, model: HookedModel, forward: Callable[[Episodes], Outputs], loop: Loop, warm_up: int
    ) -> None:
        super().__init__(model)
        self._forward, self._loop, self._warm_up, self._task = forward, loop, warm_up, model.task
        self._is_recordable = is_recordable(model)

    def descend(self, batch: Episodes) -> LossAndNorm | None:
        """As `Loop.descend` does, on this batch's loss."""
        if not self._has_given_up and self._watch.sees_a_change():
            self.free()
            self._watch, self._plain_runs = _Watch(self._model), Counter()
            self._is_recordable = is_recordable(self._model) and self._loop.stays_on_device
        if not self._has_given_up and self._is_recordable and _is_plain(batch):
            values = _tensors(batch)
            key = (*batch.latents, None, *batch.factors, *((v.shape, v.dtype) for v in values))
            is_warm = self._plain_runs[key] >= self._warm_up
            if is_warm and key not in self._recordings and len(self._recordings) < _MOST_SHAPES:
                self._loop.is_updating = True  # so that Ctrl-C waits, and spoils no recording
                try:
                    self._try_to_record(key, batch.device, partial(self._record, batch))
                finally:
                    self._loop.is_updating = False  # nothing has run
                if self._has_given_up:
                    self.free()
            if key in self._recordings:
                return self._replay(self._recordings[key], batch)
            self._plain_runs[key] += 1
        try:
            return self._loop.descend(lambda: self._plain_loss(batch))
        except torch.cuda.OutOfMemoryError:
            if not self._recordings or self._loop.is_updating:
                raise
            self._has_given_up = True
        self.free()  # the graphs' memory may be all that was missing
        return self.descend(batch)

    def _plain_loss(self, batch: Episodes) -> Scalar:
        predictions, auxiliary = self._forward(batch)
        if self._has_given_up or not predictions.requires_grad:
            return self._task.loss(predictions, batch) + auxiliary
        differentiated = list[Tensor]()  # by the loss itself, for which it needs the model's graph
        source = predictions.grad_fn  # before the loss can write into them
        with predictions.register_hook(differentiated.append):
            loss = self._task.loss(predictions, batch)
        self._has_given_up = bool(differentiated) or not _depends_only_on(loss, source)
        return loss + auxiliary

    def _record(self, batch: Episodes, recorder: _Recorder) -> _RecordedStep:
        kept = replace(batch, extras={})._map(torch.clone)
        with recorder.graph() as forward, torch.enable_grad():
            predictions, auxiliary = self._forward(kept)
        loss, gradient = predictions.new_empty(()), torch.empty_like(predictions)
        with recorder.graph() as update:
            # The first has the gradient that `_replay` writes, and the second the value.
            both = self._loop.descend(
                lambda: ((predictions * gradient).sum() + auxiliary, loss + auxiliary)
            )
        assert both is not None
        inputs = _tensors(kept)
        return _RecordedStep(forward, update, inputs, predictions.detach(), loss, gradient, both)

    def _replay(self, recording: _RecordedStep, batch: Episodes) -> LossAndNorm | None:
        torch._foreach_copy_(recording.inputs, _tensors(batch))
        recording.forward.replay()
        with torch.enable_grad():
            leaf = recording.predictions.detach().requires_grad_()
            predictions = leaf.clone()  # the loss may keep them, or write into them
            source = predictions.grad_fn
            loss = self._task.loss(predictions, batch)
            if not _depends_only_on(loss, source):
                return self._finish_plainly(loss, leaf, batch)
            recording.gradient.copy_(torch.autograd.grad(loss, leaf)[0])
        recording.loss.copy_(loss.detach().reshape(()))
        self._loop.is_updating = True
        recording.update.replay()
        return recording.loss_and_norm.clone()

    def _finish_plainly(self, loss: Scalar, leaf: Tensor, batch: Episodes) -> LossAndNorm | None:
        """The loss has begun to use the weights. It may count its calls, so it gets no second."""
        self._has_given_up, gradient = True, None
        self._recordings.clear()
        if loss.requires_grad:
            (gradient,) = torch.autograd.grad(loss, leaf, retain_graph=True, allow_unused=True)

        def stand_in() -> tuple[Scalar, Scalar]:
            predictions, auxiliary = self._forward(batch)
            linear = 0.0 if gradient is None else (predictions * gradient).sum()
            return linear + loss + auxiliary, loss + auxiliary

        return self._loop.descend(stand_in)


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


def _depends_only_on(loss: Tensor, predictions: Node | None) -> bool:
    """Whether all of the loss's gradient goes through this `grad_fn`."""
    waiting, seen = [loss.grad_fn], set[Node]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):  # a weight
                return False
            if node is not predictions:
                waiting += [earlier for earlier, _ in node.next_functions]
    return predictions in seen


@contextmanager
def replayed(run: Rerun, model: object) -> Iterator[Rerun]:
    """A frozen model's pass from a site, for a loop that differentiates each call before the next.

    `run` must take its rows on the model's device, and do no more than run that model. Where the
    model cannot be recorded, it comes back as it is.
    """
    if not (isinstance(model, HookedModel) and can_record(model.device) and is_recordable(model)):
        yield run
        return
    replays = _ReplayedReruns(model)
    try:
        yield partial(replays.call, run)
    finally:
        replays.free()


class _RecordedRerun(NamedTuple):
    forward: Graph
    backward: Graph
    vectors: Vectors
    rows: Rows
    answers: Answers
    answers_gradient: Answers
    vectors_gradient: Vectors


class _ReplayedReruns(_Replays):
    def call(self, run: Rerun, vectors: Vectors, rows: Rows) -> Answers:
        self._has_given_up = self._has_given_up or self._watch.sees_a_change()
        if self._has_given_up:
            return run(vectors, rows)
        on_device, key = sent(rows, vectors.device), vectors.shape
        if not self._plain_runs[key]:
            self._plain_runs[key] += 1
            return run(vectors, on_device)
        if key not in self._recordings:
            self._try_to_record(key, vectors.device, partial(self._record, run, vectors, on_device))
        if self._has_given_up:
            return run(vectors, rows)
        answers: Answers = _Replay.apply(vectors, on_device, self._recordings[key])  # type: ignore[no-untyped-call]
        return answers

    @staticmethod
    def _record(run: Rerun, vectors: Vectors, rows: Rows, recorder: _Recorder) -> _RecordedRerun:
        kept, rows = vectors.detach().clone().requires_grad_(), rows.clone()
        with recorder.graph() as forward, torch.enable_grad():
            answers = run(kept, rows)
        gradient = torch.empty_like(answers)
        with recorder.graph() as backward:
            (found,) = torch.autograd.grad(answers, kept, gradient)
        kept, answers = kept.detach(), answers.detach()
        return _RecordedRerun(forward, backward, kept, rows, answers, gradient, found)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Vectors, rows: Rows, recording: _RecordedRerun) -> Answers:
        ctx.recording = recording
        torch._foreach_copy_([recording.vectors, recording.rows], [vectors, rows])
        recording.forward.replay()
        return recording.answers.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Answers) -> tuple[Vectors, None, None]:
        recording, ctx.recording = ctx.recording, None
        if recording is None:  # the first replay has overwritten what the forward pass left
            raise RuntimeError("On CUDA, a loss for DAS cannot differentiate the model itself.")
        recording.answers_gradient.copy_(gradient)
        recording.backward.replay()
        return recording.vectors_gradient.clone(), None, None


def is_recordable(model: HookedModel) -> bool:
    """Whether a pass runs none of the user's code, which might read `extras` or Python's state."""
    if not model._is_as_built():
        return False
    parts = _parts(model)
    functions = [each for part in parts for each in vars(part).values() if callable(each)]
    return (
        all(each in ACTIVATION_FUNCTIONS.values() for each in functions)
        and all(map(_is_trusted, _classes(parts)))
        and not any(map(_has_hooks, model.parameters()))
        and not any(_OPTIMIZER_HOOKS)
    )


class _Watch:
    """Tells whether a recording of the model, as it is now, would still hold."""

    def __init__(self, model: HookedModel) -> None:
        self._modules, self._parameters = tuple(model.modules()), list(model.parameters())
        self._parts = parts = [part for part in _parts(model) if not isinstance(part, HookPoint)]
        self._tables: list[Any] = [*map(vars, [*parts, *_classes(parts)]), *_OPTIMIZER_HOOKS]
        for module in (part for part in parts if isinstance(part, nn.Module)):
            self._tables += [module._modules, module._parameters, module._buffers]
        self._objects, self._state = self._read()

    def sees_a_change(self) -> bool:
        objects, state = self._read()
        is_same = len(objects) == len(self._objects) and state == self._state
        return not (is_same and all(map(operator.is_, objects, self._objects)))

    def _read(self) -> tuple[list[Any], list[Any]]:
        """What must stay the very same, and what must stay equal."""
        objects = list(chain.from_iterable([table.values() for table in self._tables]))
        weights = [(p.data_ptr(), p.requires_grad, _has_hooks(p)) for p in self._parameters]
        return objects, [is_observed(*self._modules), *map(type, self._parts), *weights]


def _parts(model: HookedModel) -> list[Any]:
    """All whose attributes and methods a pass may use."""
    task, tokenizer = model.task, model._tokenizer
    variables = [*tokenizer.variables, task.x, *task.latents.values(), *task.factors.values()]
    decoder = [task] if isinstance(model, KnownDecoderModel) else []
    return [*model.modules(), model.cfg, tokenizer, *variables, *decoder]


def _classes(parts: Iterable[Any]) -> list[type]:
    found = {base for kind in set(map(type, parts)) for base in kind.__mro__}
    return [each for each in found if package_of(each.__module__) not in _LIBRARIES]


def _is_trusted(kind: type) -> bool:
    """A notebook may have replaced a method on one of our classes."""
    return package_of(kind.__module__) in OURS and all(
        package_of(member.__globals__.get("__name__")) in (*OURS, *_LIBRARIES, "reprlib")
        for member in vars(kind).values()
        if isinstance(member, FunctionType)
    )


def _has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
