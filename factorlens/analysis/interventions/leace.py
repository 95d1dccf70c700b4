"""Removing a concept from activations with LEACE, and the hook that applies it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.interventions.edits import Edit
from factorlens.analysis.passes import Activation, Hook, read, write
from factorlens.core.protocol import Model
from factorlens.core.site import (
    Site,
)

Features = Float[Tensor, "n d"]
Encoded = Float[Tensor, "n width"]

_ROUNDING = 1e-6  # of float32 activations and labels


class Projection(NamedTuple):
    """v - (v - mean) @ reader @ writer, in float64 so that no trace is left to decode."""

    mean: Float[Tensor, " d"]
    reader: Float[Tensor, "d rank"]
    writer: Float[Tensor, "rank d"]

    @classmethod
    def among(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(*(tensors[name] for name in cls._fields))

    @classmethod
    def orthogonal(cls, mean: Float[Tensor, " d"], basis: Float[Tensor, "d rank"]) -> Self:
        return cls(mean, basis.double(), basis.double().T)

    @property
    def rank(self) -> int:
        return len(self.writer)

    def apply(self, vectors: Float[Tensor, "*lead d"]) -> Float[Tensor, "*lead d"]:
        if vectors.shape[-1] != len(self.mean):
            raise ValueError(
                f"The intervention was fitted in {len(self.mean)} dimensions, but the activation "
                f"has {vectors.shape[-1]}. Fit it again on this model."
            )
        mean, reader, writer = (each.to(vectors.device) for each in self)
        return vectors.double() - (vectors.double() - mean) @ reader @ writer


class Code(NamedTuple):
    """Labels as uncorrelated columns of unit variance, without those that never vary.

    LEACE drops directions of small covariance, so it would leave in a latent with small units, a
    rare class, or the difference of two correlated components.
    """

    mean: Float[Tensor, " width"]
    to_white: Float[Tensor, "width k"]
    from_white: Float[Tensor, "k width"]

    @classmethod
    def fit(cls, encoded: Encoded) -> Self:
        mean, scale = _moments(encoded.double())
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
    from concept_erasure import LeaceEraser  # it warns on import, which `load` should not

    mean, scale = _moments(features.double())
    varies = scale.isfinite()
    # Shrinkage pulls towards equal variances, which suits only standardised features.
    standard = ((features - mean) / scale)[:, varies]
    reader, writer = mean.new_zeros(len(mean), 0), mean.new_zeros(0, len(mean))
    if not varies.any():
        return Projection(mean, reader, writer)
    for shrinkage in (True, False):  # in very few dimensions, the shrunk estimate can be singular
        # The trace constraint may mix in a projection that does not erase.
        eraser = LeaceEraser.fit(
            standard, white, shrinkage=shrinkage, constrain_cov_trace=False, svd_tol=_ROUNDING
        )
        if (eraser(standard).T @ white / len(white)).abs().max() < 100 * _ROUNDING:
            break
    else:
        raise RuntimeError("LEACE left the target correlated with the activations.")
    kept = eraser.proj_left.any(0)
    reader = mean.new_zeros(len(mean), int(kept.sum()))
    writer = mean.new_zeros(int(kept.sum()), len(mean))
    reader[varies] = eraser.proj_right[kept].T / scale[varies, None]
    writer[:, varies] = eraser.proj_left[:, kept].T * scale[varies]
    return Projection(mean, reader, writer)


def random_basis(d: int, rank: int, generator: torch.Generator) -> Float[Tensor, "d rank"]:
    basis: Float[Tensor, "d rank"] = torch.linalg.qr(
        torch.randn(d, rank, generator=generator, dtype=torch.float64)
    ).Q
    return basis


def changing(model: Model, site: Site, change: Callable[[Tensor], Tensor]) -> Hook:
    def apply(activation: Activation, hook: object) -> Activation:
        return write(model, site, activation, change(read(model, site, activation)))

    return site.hook, apply


class Erasure(Edit):
    """Applies the projection that `tensors` holds."""

    def hook(self, model: Model, to: Any = None) -> Hook:
        self._takes_nothing(to)
        return changing(model, self.site, Projection.among(self.tensors).apply)


def _moments(values: Float[Tensor, "n d"]) -> tuple[Float[Tensor, " d"], Float[Tensor, " d"]]:
    """Means and scales. A column that varies only by rounding error gets an infinite scale."""
    scale = values.std(0)
    return values.mean(0), scale.where(scale > _ROUNDING * values.abs().amax(0), torch.inf)
