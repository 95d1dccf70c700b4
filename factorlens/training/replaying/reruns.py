"""A frozen model's pass from a site, recorded once for each shape and then replayed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.core.batch import Answers, Rows
from factorlens.core.episodes import sent
from factorlens.models.base import HookedModel
from factorlens.training.replaying import graphs
from factorlens.training.replaying.safety import Watch, is_recordable

Vectors = Float[Tensor, "batch ... d"]
Run = Callable[[Vectors, Rows], Answers]


@contextmanager
def replayed(run: Run, model: object) -> Iterator[Run]:
    """`run`, for a loop that differentiates each call once, before it makes the next.

    `run` must take its rows on the model's device, and do no more than run that model. Where the
    model cannot be recorded, it comes back as it is.
    """
    if isinstance(model, HookedModel) and graphs.can_record(model.device) and is_recordable(model):
        replays = _Replays(run, model)
        try:
            yield replays
        finally:
            replays.free()
    else:
        yield run


class _Recording(NamedTuple):
    forward: graphs.Graph
    backward: graphs.Graph
    vectors: Vectors
    rows: Rows
    answers: Answers
    answers_gradient: Answers
    vectors_gradient: Vectors


class _Replays:
    """As in training, a shape first runs plainly, and the loss is never recorded."""

    def __init__(self, run: Run, model: HookedModel) -> None:
        self._run, self._watch, self._has_given_up = run, Watch(model), False
        self._recorder: graphs.Recorder | None = None
        self._recordings: dict[torch.Size, _Recording | None] = {}

    def __call__(self, vectors: Vectors, rows: Rows) -> Answers:
        self._has_given_up = self._has_given_up or self._watch.sees_a_change()
        if self._has_given_up:
            return self._run(vectors, rows)
        on_device = sent(rows, vectors.device)
        if vectors.shape not in self._recordings:
            self._recordings[vectors.shape] = None
            return self._run(vectors, on_device)
        try:
            recording = self._recordings[vectors.shape] or self._record(vectors, on_device)
        except Exception as error:
            self._has_given_up, reason = True, graphs.summary(error)
        else:
            self._recordings[vectors.shape] = recording
            answers: Answers = _Replay.apply(vectors, on_device, recording)  # type: ignore[no-untyped-call]
            return answers
        graphs.recover(vectors.device, reason)
        return self._run(vectors, rows)

    def free(self) -> None:
        self._recordings.clear()
        if self._recorder is not None:
            self._recorder = None
            graphs.release_pools()

    def _record(self, vectors: Vectors, rows: Rows) -> _Recording:
        self._recorder = recorder = self._recorder or graphs.Recorder(vectors.device)
        kept, rows = vectors.detach().clone().requires_grad_(), rows.clone()
        with recorder.graph() as forward, torch.enable_grad():
            answers = self._run(kept, rows)
        gradient = torch.empty_like(answers)
        with recorder.graph() as backward:
            (found,) = torch.autograd.grad(answers, kept, gradient)
        return _Recording(forward, backward, kept.detach(), rows, answers.detach(), gradient, found)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Vectors, rows: Rows, recording: _Recording) -> Answers:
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
