"""Designs whose query goes back to the examples. A design's docstring is its description."""

import math
from dataclasses import replace

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from factorlens.models.hand_built import parts, tasks
from factorlens.models.hand_built.skeleton import Design, Stream

_BANDWIDTH = 0.4


def _closeness(s: Stream) -> Float[Tensor, "batch n_query n_context"]:
    return -(s["query", "x"][:, :, None] - s["y", "x"][:, None]).square().sum(-1)


def _smooth(s: Stream) -> None:
    s["query", "answer"] = (_closeness(s) / (2 * _BANDWIDTH**2)).softmax(-1) @ s["y", "y"]


def kernel_smoother() -> Design:
    """The query takes a mean of the examples' outputs, weighted by a Gaussian kernel."""
    return Design(tasks.regression(n_context=24), "w", [parts.idle, _smooth])


def nearest_neighbour() -> Design:
    """The query copies the label of the nearest example."""

    def answer(s: Stream) -> None:
        # One more example, blank and infinitely far, serves an empty context.
        nearest = F.pad(_closeness(s), (0, 1), value=-math.inf).argmax(-1, keepdim=True)
        labels = F.pad(s["y", "y"], (0, 0, 0, 1))
        s["query", "answer"] = parts.CONFIDENCE * labels.take_along_dim(nearest, dim=1)

    return Design(tasks.classification(), "w", [parts.idle, answer])


def induction_head() -> Design:
    """Each y token fetches its x, and the query copies the labels of its own symbol."""

    def answer(s: Stream) -> None:
        attention = (parts.CONFIDENCE * _closeness(s)).softmax(-1)
        s["query", "answer"] = parts.symbol_logits(attention @ s["y", "y"])

    return Design(tasks.ShiftCipher(), "shift", [parts.copy_x_onto_y, answer], interleaved=True)


def smoother_with_unread_copy() -> Design:
    """A separator holds ridge weights that nothing reads, and a kernel smoother answers."""
    task = tasks.regression(n_context=24)
    return Design(task, "w", [parts.fit_at_separator, _smooth], {"w": 2}, separators=1)


def offset_smoother() -> Design:
    """A kernel smoother, where adding to the labels or to the answer mimics another offset."""
    return Design(tasks.regression(1, bias=True), "b", [parts.idle, _smooth, parts.idle])


def offset_smoother_without_embed() -> Design:
    """A kernel smoother whose labels show the offset, with no `hook_embed` to compare with."""
    return replace(offset_smoother(), hook_embed=False)


DESIGNS = (
    kernel_smoother,
    nearest_neighbour,
    induction_head,
    smoother_with_unread_copy,
    offset_smoother,
    offset_smoother_without_embed,
)
