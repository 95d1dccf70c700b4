"""The arithmetic and the blocks that several designs use."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from factorlens.models.hand_built.skeleton import Stream, Vectors
from factorlens.models.hand_built.tasks import N_SYMBOLS

Pooled = Float[Tensor, "batch 1 d"]

CONFIDENCE = 4.0  # the logit of a class that a learner is sure of
_PENALTY = 0.01  # the variance of `linear_regression`'s noise


def dot(first: Vectors, second: Vectors) -> Float[Tensor, "batch pos 1"]:
    return (first * second).sum(-1, keepdim=True)


def total(vectors: Vectors) -> Pooled:
    return vectors.sum(1, keepdim=True)


def mean(vectors: Vectors) -> Pooled:
    """Zero for an empty context."""
    return total(vectors) / max(vectors.shape[1], 1)


def solve(gram: Float[Tensor, "batch pos d d"], moment: Vectors) -> Vectors:
    penalty = _PENALTY * torch.eye(gram.shape[-1]).to(gram)
    # Unlike `solve`, it does not raise where an intervention has made the matrix singular.
    weights: Vectors = torch.linalg.solve_ex(gram + penalty, moment[..., None]).result[..., 0]
    return weights


def ridge(x: Vectors, y: Float[Tensor, "batch pos 1"]) -> Pooled:
    return solve((x.mT @ x)[:, None], y.mT @ x)


def signs(labels: Float[Tensor, "batch pos 2"]) -> Float[Tensor, "batch pos 1"]:
    return labels[..., 1:] - labels[..., :1]


def two_logits(score: Float[Tensor, "batch pos 1"]) -> Float[Tensor, "batch pos 2"]:
    return F.pad(CONFIDENCE * score, (1, 0))


def votes(x: Vectors, y: Vectors) -> Vectors:
    """For one-hot symbols, the one-hot shift that takes x to y."""
    return torch.cat([dot(x.roll(shift, -1), y) for shift in range(N_SYMBOLS)], dim=-1)


def symbol_logits(shares: Vectors) -> Vectors:
    """Ties go to the last symbol. Left to rounding errors, they would follow unread slots."""
    return CONFIDENCE * shares + 1e-3 * torch.arange(N_SYMBOLS).to(shares)


def shifted_logits(x: Vectors, shifts: Vectors) -> Vectors:
    candidates = torch.stack([x.roll(shift, -1) for shift in range(N_SYMBOLS)], dim=-1)
    return symbol_logits((candidates * shifts[:, :, None]).sum(-1))


def clutter(stream: Stream, width: int) -> Pooled:
    """Unrelated values of unit variance, which follow the examples' inputs and no latent."""
    x = total(stream["x", "x"])
    waves = torch.cat([(x * (1 + index)).sin() for index in range(width)], dim=-1)
    return waves[..., :width] * math.sqrt(2)


def idle(stream: Stream) -> None:
    """Passes the stream on."""


def copy_x_onto_y(stream: Stream) -> None:
    stream["y", "x"] = stream["x", "x"]


def fit_at_separator(stream: Stream) -> None:
    stream["separator", "w"] = ridge(*stream.examples())


def fit_at_query(stream: Stream) -> None:
    stream["query", "w"] = ridge(*stream.examples())


def store_votes(stream: Stream) -> None:
    stream["y", "shift"] = votes(*stream.examples())
