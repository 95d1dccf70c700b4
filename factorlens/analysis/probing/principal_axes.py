"""Standardised features in their principal axes, which every linear readout of a site shares."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

CHUNK = 2048
"""How many rows are held in float64 at once."""

_ROUNDING = 1e-13  # as a share of the largest variance


@dataclass(frozen=True)
class Rows:
    """The rows `kept` of a matrix, or all of them, without a copy."""

    matrix: Float[Tensor, "all d"]
    kept: Int[Tensor, " n"] | None = None

    def __len__(self) -> int:
        return len(self.matrix if self.kept is None else self.kept)

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def whole(self) -> Float[Tensor, "n d"]:
        return self.matrix if self.kept is None else self.matrix[self.kept]

    def chunks(self) -> Iterator[Float[Tensor, "chunk d"]]:
        if self.kept is None:
            return (self.matrix[start : start + CHUNK] for start in range(0, len(self), CHUNK))
        return (self.matrix.index_select(0, rows) for rows in self.kept.split(CHUNK))


@dataclass(frozen=True)
class PrincipalAxes:
    """`(features - mean) @ axes` rotates the standardised features into uncorrelated columns.

    A rotation leaves an L2 penalty as it is. Directions in which nothing varies are left out.
    """

    mean: Float[Tensor, " d"]
    axes: Float[Tensor, "d rank"]
    variances: Float[Tensor, " rank"]

    @classmethod
    def of(cls, rows: Rows) -> Self:
        mean, scale = mean_and_scale(rows)
        is_wide = rows.width > len(rows)
        if is_wide:  # the Gram matrix of the rows is the smaller one
            standardised = (rows.whole() - mean).div_(scale)
            gram = standardised @ standardised.T
        else:
            gram = mean.new_zeros(rows.width, rows.width)
            for chunk in rows.chunks():
                centred = _centred(chunk, mean)
                gram.addmm_(centred.T, centred)
            gram.div_(scale).div_(scale[:, None])
        squares, vectors = torch.linalg.eigh(gram)
        varies = squares > _ROUNDING * squares[-1]
        squares, vectors = squares[varies], vectors[:, varies]
        if is_wide:
            vectors = standardised.T @ (vectors / squares.sqrt())
        return cls(mean, vectors.div_(scale[:, None]), squares / len(rows))

    def centred(self, rows: Rows) -> Iterator[Float[Tensor, "chunk d"]]:
        return (_centred(chunk, self.mean) for chunk in rows.chunks())


def mean_and_scale(rows: Rows) -> tuple[Float[Tensor, " d"], Float[Tensor, " d"]]:
    """In float64. A feature that does not vary has an infinite scale."""
    total, squares, largest = torch.zeros(3, rows.width, dtype=torch.float64)
    # Measured from one of the rows, the moments do not cancel however far the mean is from zero.
    origin = next(rows.chunks())[0].double()
    for chunk in rows.chunks():
        largest = largest.maximum(chunk.abs().amax(0))
        offsets = _centred(chunk, origin)
        total += offsets.sum(0)
        squares += offsets.square_().sum(0)
    scale = ((squares - total.square() / len(rows)).clamp(min=0) / (len(rows) - 1)).sqrt()
    # Variation below this is rounding error, which standardising would blow up into a signal.
    scale[scale <= 1e-6 * largest] = torch.inf
    return origin + total / len(rows), scale


def _centred(chunk: Float[Tensor, "n d"], mean: Float[Tensor, " d"]) -> Float[Tensor, "n d"]:
    return chunk.to(torch.float64, copy=True).sub_(mean)
