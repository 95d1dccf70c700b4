"""A site whose token differs from episode to episode, and is known by what it holds."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.engine.saving import Savable
from factorlens.core.site import Site
from factorlens.core.storage import checksum

_MOST_DIMENSIONS = 64
_RIDGE = (
    0.01  # of the whitened variance, so that a direction in which nothing varies counts finitely
)


@dataclass(frozen=True, eq=False)
class Marker(Savable):
    """Tells one token from the others, by a Gaussian model of each kind's vectors."""

    mean: Float[Tensor, " d"]
    to_white: Float[Tensor, "d m"]
    quadratic: Float[Tensor, "m m"]
    linear: Float[Tensor, " m"]

    @classmethod
    def fit(cls, vectors: Float[Tensor, "batch k d"], marked: Int[Tensor, " batch"]) -> Self:
        rows = vectors.flatten(0, 1).double()
        _, spread, axes = torch.linalg.svd(rows - (mean := rows.mean(0)), full_matrices=False)
        kept = min(_MOST_DIMENSIONS, int((spread > 1e-5 * spread[0]).sum()))
        to_white = axes[:kept].T / spread[:kept] * len(rows) ** 0.5
        is_marked = (torch.arange(vectors.shape[1]) == marked[:, None]).flatten()
        quadratic, linear = rows.new_zeros(kept, kept), rows.new_zeros(kept)
        for sign, own in ((1, rows[is_marked]), (-1, rows[~is_marked])):
            white = (own - mean) @ to_white
            centred = white - white.mean(0)
            precision = (centred.T @ centred / len(white) + _RIDGE * torch.eye(kept)).inverse()
            quadratic, linear = (
                quadratic - sign * precision / 2,
                linear + sign * white.mean(0) @ precision,
            )
        return cls(mean.float(), to_white.float(), quadratic.float(), linear.float())

    def pick(self, vectors: Float[Tensor, "batch k d"]) -> Int[Tensor, " batch"]:
        mean, to_white, quadratic, linear = (e.to(vectors.device) for e in self._tensors.values())
        white = (vectors.detach().float() - mean) @ to_white
        return ((white @ quadratic + linear) * white).sum(-1).argmax(1)

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def _checksum(self) -> str:
        return checksum(self._tensors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Marker) and self._checksum == other._checksum

    def __hash__(self) -> int:
        return hash(self._checksum)

    def __repr__(self) -> str:
        return f"<marker {self._checksum[:8]}>"


@dataclass(frozen=True)
class MovingSite(Site, Savable):
    """In each episode, the one of the position's tokens that the marker picks."""

    marker: Marker = field(kw_only=True)

    def __str__(self) -> str:
        return super().__str__().replace(" @ ", " @ one of ")
