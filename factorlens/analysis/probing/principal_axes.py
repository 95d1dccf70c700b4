"""Standardised features in their principal axes, and the erratic ones among them.

A feature is erratic if a few rows decide its spread: it is rarely active, or a constant that may
jump. A new row can lie thousands of standard deviations out along it. A weight that was fitted to
noise then ruins the answer, so these features have to earn their place.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

CHUNK = 2048
"""How many rows are held in float64 at once."""

_ROUNDING = 1e-13  # as a share of the largest variance
_MOST_PICKS = 64
_LEAST_REACH = 8  # in standard deviations
_SPENT = 1e-12  # of a unit variance


@dataclass(frozen=True)
class MatrixView:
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

    def bounds(self) -> Float[Tensor, "2 d"]:
        """Each column's least and greatest value."""
        return _bounds([end for chunk in self.chunks() for end in (chunk.amin(0), chunk.amax(0))])


class Moments(NamedTuple):
    """In float64. A feature that does not vary has an infinite scale."""

    mean: Float[Tensor, " d"]
    scale: Float[Tensor, " d"]
    bounds: Float[Tensor, "2 d"]

    @classmethod
    def of(cls, rows: MatrixView) -> Self:
        total, squares = torch.zeros(2, rows.width, dtype=torch.float64)
        # Measured from one of the rows, the moments do not cancel however large the mean is.
        origin, ends = next(rows.chunks())[0].double(), []
        for chunk in rows.chunks():
            ends += [chunk.amin(0), chunk.amax(0)]
            offsets = _centred(chunk, origin)
            total += offsets.sum(0)
            squares += offsets.square_().sum(0)
        scale = ((squares - total.square() / len(rows)).clamp(min=0) / (len(rows) - 1)).sqrt()
        # Variation below this is rounding error, which standardising would blow up into a signal.
        resolution = torch.finfo(torch.promote_types(rows.matrix.dtype, torch.float32)).eps
        bounds = _bounds(ends)
        scale[scale <= 2 * resolution * bounds.abs().amax(0)] = torch.inf
        return cls(origin + total / len(rows), scale, bounds)


@dataclass(frozen=True)
class PrincipalAxes:
    """`(features - mean) @ axes` rotates the standardised features into uncorrelated columns.

    A rotation leaves an L2 penalty as it is. Directions in which nothing varies are left out.
    """

    moments: Moments
    axes: Float[Tensor, "d rank"]
    variances: Float[Tensor, " rank"]

    @classmethod
    def of(cls, rows: MatrixView) -> Self:
        mean, scale, _ = moments = Moments.of(rows)
        if rows.width > len(rows):
            squares, vectors = _spectrum_of((rows.whole() - mean).div_(scale))
        else:
            gram = mean.new_zeros(rows.width, rows.width)
            for chunk in rows.chunks():
                centred = _centred(chunk, mean)
                gram.addmm_(centred.T, centred)
            squares, vectors = _spectrum(gram.div_(scale).div_(scale[:, None]))
        return cls(moments, vectors.div_(scale[:, None]), squares / len(rows))

    @property
    def mean(self) -> Float[Tensor, " d"]:
        return self.moments.mean

    @cached_property
    def whitener(self) -> Float[Tensor, "d rank"]:
        return self.axes / self.variances.sqrt()

    def loadings(self) -> Float[Tensor, "d rank"]:
        """Each standardised feature as a sum of the whitened columns."""
        return self.axes * self.moments.scale.nan_to_num(posinf=0)[:, None] * self.variances.sqrt()

    def of_columns(self, columns: Int[Tensor, " kept"]) -> Self:
        """What `of` gives if no other column varies, without another pass over the rows."""
        if not len(columns):
            return type(self)(self.moments, self.axes[:, :0], self.variances[:0])
        variances, vectors = _spectrum_of(self.loadings()[columns].T)
        axes = vectors.new_zeros(len(self.axes), len(variances))
        axes[columns] = vectors / self.moments.scale[columns, None]
        return type(self)(self.moments, axes, variances)

    def centred(self, rows: MatrixView) -> Iterator[Float[Tensor, "chunk d"]]:
        return (_centred(chunk, self.mean) for chunk in rows.chunks())


def find_erratic(
    moments: Moments, n_rows: int, others: Sequence[MatrixView] = ()
) -> Bool[Tensor, " d"]:
    """Where one row, of the fit or of `others`, would hold a tenth of the fit's variance."""
    bounds = torch.cat([moments.bounds, *(each.bounds() for each in others)])
    reach = (bounds - moments.mean).abs().amax(0) / moments.scale
    return reach > max(_LEAST_REACH, math.sqrt(n_rows / 10))


def correlations(
    principal: PrincipalAxes, rows: MatrixView, targets: Float[Tensor, "n width"]
) -> Float[Tensor, "rank width"]:
    """Between the whitened features and each target."""
    mean, scale, _ = Moments.of(MatrixView(targets))
    product = mean.new_zeros(rows.width, len(mean))
    for x, y in zip(principal.centred(rows), targets.split(CHUNK), strict=True):
        product.addmm_(x.T, (y - mean) / scale)
    return principal.whitener.T @ product / len(rows)


def with_evidence(
    principal: PrincipalAxes, rows: MatrixView, targets: Float[Tensor, "n width"]
) -> Int[Tensor, " picked"]:
    """Forward selection: features join one by one, while they explain more than chance would."""
    features, unexplained = principal.loadings(), correlations(principal, rows, targets)
    residual = unexplained.new_ones(unexplained.shape[1])
    # About one selection in 200 takes a feature that has nothing to do with the targets.
    chance = (2 * math.log(len(features) * len(residual)) + 8) / len(rows)
    covariances, variances = features @ unexplained, features.square().sum(1)
    picked, directions = [], features[:0]
    for _ in range(_MOST_PICKS):
        shares = covariances.square() / variances.where(variances > _SPENT, torch.inf)[:, None]
        share, best = (shares / residual.clamp(min=_SPENT)).amax(1).max(0)
        if share <= chance:
            break
        direction = features[best] - (directions @ features[best]) @ directions
        direction /= direction.norm()
        overlap, explained = features @ direction, direction @ unexplained
        covariances -= overlap[:, None] * explained
        variances -= overlap.square()
        residual -= explained.square()
        picked.append(int(best))
        directions = torch.cat([directions, direction[None]])
    return torch.tensor(sorted(picked), dtype=torch.long)


def trusted(erratic: Bool[Tensor, " d"], picked: Int[Tensor, " picked"]) -> Int[Tensor, " kept"]:
    return (~erratic).index_fill(0, picked, True).nonzero()[:, 0]


Spectrum = tuple[Float[Tensor, " rank"], Float[Tensor, "d rank"]]


def _spectrum(gram: Float[Tensor, "d d"]) -> Spectrum:
    squares, vectors = torch.linalg.eigh(gram)
    varies = squares > _ROUNDING * squares[-1]
    return squares[varies], vectors[:, varies]


def _spectrum_of(matrix: Float[Tensor, "n d"]) -> Spectrum:
    """That of `matrix.T @ matrix`, by way of the smaller Gram matrix."""
    if matrix.shape[1] <= len(matrix):
        return _spectrum(matrix.T @ matrix)
    squares, vectors = _spectrum(matrix @ matrix.T)
    return squares, matrix.T @ (vectors / squares.sqrt())


def _bounds(ends: list[Float[Tensor, " d"]]) -> Float[Tensor, "2 d"]:
    return torch.stack(torch.stack(ends).double().aminmax(dim=0))


def _centred(chunk: Float[Tensor, "n d"], mean: Float[Tensor, " d"]) -> Float[Tensor, "n d"]:
    return chunk.to(torch.float64, copy=True).sub_(mean)
