"""Finding the edit that removes a concept from activations, with LEACE."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.edits import Edit
from factorlens.analysis.engine.saving import Savable
from factorlens.analysis.probing.principal_axes import (
    MatrixView,
    Moments,
    PrincipalAxes,
    correlations,
    find_erratic,
    trusted,
    with_evidence,
)
from factorlens.core.site import (
    AnySite,
)

Features = Float[Tensor, "n d"]
Encoded = Float[Tensor, "n width"]

SAMPLES_PER_DIMENSION = 4
"""With fewer, the features' covariance is too uncertain to use as it is."""

_ROUNDING = 1e-6  # of float32 activations and labels


class Projection(NamedTuple):
    """It sets what `reader` reads to that of the mean, by moving along `writer`."""

    mean: Float[Tensor, " d"]
    reader: Float[Tensor, "d rank"]
    writer: Float[Tensor, "d rank"]

    def at(self, site: AnySite) -> Edit:
        return Edit(site, (self.mean @ self.reader)[None, None], self.reader, self.writer)


@dataclass(frozen=True, eq=False)
class Code(Savable):
    """Labels as uncorrelated columns of unit variance, without those that never vary.

    LEACE drops directions of small covariance, so it would leave in a latent with small units, a
    rare class, or the difference of two correlated components.
    """

    mean: Float[Tensor, " width"]
    to_white: Float[Tensor, "width k"]
    from_white: Float[Tensor, "k width"]

    @classmethod
    def fit(cls, encoded: Encoded) -> Self:
        mean, scale, _ = Moments.of(MatrixView(encoded))
        standard = (encoded - mean) / scale
        _, spread, directions = torch.linalg.svd(standard, full_matrices=False)
        kept = spread > 10 * _ROUNDING * spread[0]
        if not kept.any():
            raise ValueError("The target never varies, so no direction stands for it.")
        spread, directions = spread[kept] / (len(encoded) - 1) ** 0.5, directions[kept]
        from_white = spread[:, None] * directions * scale.nan_to_num(posinf=0)
        return cls(mean, directions.T / spread / scale[:, None], from_white)

    def __call__(self, encoded: Float[Tensor, "*lead width"]) -> Float[Tensor, "*lead k"]:
        return (encoded - self.mean) @ self.to_white


def fit_leace(features: Features, white: Float[Tensor, "n k"]) -> Projection:
    """After the projection, no feature of these samples is correlated with any label."""
    rows = MatrixView(features)
    principal = PrincipalAxes.of(rows)
    mean, scale, _ = principal.moments
    centred = (features - mean).masked_fill_(scale.isinf(), 0)
    covariance = centred.T @ white / len(white)
    if not len(principal.variances):
        return Projection(mean, mean.new_zeros(len(mean), 0), mean.new_zeros(len(mean), 0))
    for reader in _readers(principal, rows, centred, white):
        # Whatever reads the labels, taking away this much leaves no covariance with them.
        read = reader.T @ covariance
        writer = torch.linalg.pinv(read).T @ covariance.T
        left = (covariance - writer.T @ read) / scale[:, None]
        if left.abs().max() < 100 * _ROUNDING:
            return Projection(mean, reader, writer.T)
    raise RuntimeError("LEACE left the target correlated with the activations.")


def _readers(
    principal: PrincipalAxes, rows: MatrixView, centred: Features, white: Float[Tensor, "n k"]
) -> Iterator[Float[Tensor, "d rank"]]:
    """Ways to estimate the labels from the features, the best first."""
    if len(rows) < SAMPLES_PER_DIMENSION * len(principal.variances):
        # Shrinkage pulls towards equal variances, which suits only standardised features.
        varies = principal.moments.scale.isfinite()
        scale = principal.moments.scale[varies]
        found = _leace_reader(centred[:, varies] / scale, white, shrinkage=True)
        reader = found.new_zeros(rows.width, found.shape[1])
        reader[varies] = found / scale[:, None]
        yield reader  # in very few dimensions, the shrunk estimate can be singular
    if (erratic := find_erratic(principal.moments, len(rows))).any():
        steady = principal.of_columns(trusted(erratic, with_evidence(principal, rows, white)))
        kept, whole = (correlations(each, rows, white) for each in (steady, principal))
        # If it tells much less of the labels, erasing by it would do needless harm.
        if torch.linalg.eigvalsh(kept.T @ kept - whole.T @ whole / 2).min() > -(_ROUNDING**2):
            yield _whitened_reader(steady, centred, white)
    yield _whitened_reader(principal, centred, white)


def _whitened_reader(
    principal: PrincipalAxes, centred: Features, white: Float[Tensor, "n k"]
) -> Float[Tensor, "d rank"]:
    """The same under any invertible map of the features, since whitening undoes the map."""
    whitener = principal.whitener
    return whitener @ _leace_reader(centred @ whitener, white, shrinkage=False)


def _leace_reader(
    features: Features, white: Float[Tensor, "n k"], *, shrinkage: bool
) -> Float[Tensor, "d rank"]:
    from concept_erasure import LeaceEraser  # it warns on import, which `load` should not

    # The trace constraint may mix in a projection that does not erase.
    eraser = LeaceEraser.fit(
        features, white, shrinkage=shrinkage, constrain_cov_trace=False, svd_tol=_ROUNDING
    )
    reader: Float[Tensor, "d rank"] = eraser.proj_right[eraser.proj_left.any(0)].T
    return reader


def random_basis(d: int, rank: int, generator: torch.Generator) -> Float[Tensor, "d rank"]:
    basis: Float[Tensor, "d rank"] = torch.linalg.qr(
        torch.randn(d, rank, generator=generator, dtype=torch.float64)
    ).Q
    return basis
