"""The interchange of a subspace, and the coordinates in which one is fitted."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.hooks import full_precision
from factorlens.core.randomness import seeded_generator

Directions = Float[Tensor, "d rank"]

_ROUNDING = 1e-5  # of float32 values after a few layers, as a share of their size
_UNREAD = 0.01  # of a direction's variance
_MOST_SAMPLES = 8192
_QUIET_SHARES = (0.01, 0.3, 10.0)  # of a swapped direction's variance


@dataclass(frozen=True, eq=False)
class Swap:
    """It moves the base along `basis` until `reader` reads the source's values.

    Attributes:
        basis: Orthonormal columns.
        reader: With `reader.T @ basis` the identity. `None` is the basis itself.
    """

    basis: Directions
    reader: Directions | None = None

    @classmethod
    def along(cls, directions: Directions) -> Self:
        """The orthogonal swap of the columns' span."""
        return cls(torch.linalg.qr(directions.double()).Q.float())

    @classmethod
    def oblique(cls, writer: Directions, reader: Directions) -> Self:
        basis, scaling = torch.linalg.qr(writer.double())
        return cls(basis.float(), (reader.double() @ scaling.T).float())

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def reading(self) -> Directions:
        return self.basis if self.reader is None else self.reader

    @full_precision()
    def __call__(
        self, base: Float[Tensor, "*lead d"], source: Float[Tensor, "*lead d"]
    ) -> Float[Tensor, "*lead d"]:
        from factorlens.analysis.das.interventions import ObliqueIntervention, moved

        precise = base.to(torch.promote_types(base.dtype, torch.float32))
        swap = ObliqueIntervention(self.basis.to(precise), self.reading.to(precise))
        return (precise + moved(swap, source.to(precise) - precise)).to(base.dtype)

    def at_random(self, base: Tensor, source: Tensor, frame: "Frame", seed: int) -> "Swap | None":
        """One like it in other directions, among those in which these vectors differ."""
        generator = seeded_generator(seed, "random_subspace")
        if not (directions := torch.randn(frame.width, self.rank, generator=generator)).numel():
            return None
        return frame.swap(basis := Swap.along(directions).basis, basis)

    def padded(self, rank: int) -> "Swap":
        """With further directions that change nothing of what this one reads and writes."""
        if rank == self.rank:
            return self
        reader = self.reading.double()
        extra = torch.linalg.qr(reader, mode="complete").Q[:, self.rank : rank]
        extra_reader = extra - reader @ (self.basis.double().T @ extra)
        if self.reader is None:
            return Swap.along(torch.cat([reader, extra], dim=1))
        return Swap.oblique(torch.cat([self.basis, extra], 1), torch.cat([reader, extra_reader], 1))


class Frame(NamedTuple):
    """Coordinates in which some vectors vary alike in every direction, whatever their units.

    Directions in which nothing varies have no unit and are left out. So no fit can work through a
    direction that the model leaves dormant.
    """

    to_white: Float[Tensor, "d m"]
    from_white: Float[Tensor, "m d"]

    @classmethod
    @full_precision()
    def between(cls, base: Float[Tensor, "n ... d"], source: Float[Tensor, "n ... d"]) -> Self:
        """For the differences between these."""
        step = math.ceil(base[..., 0].numel() / _MOST_SAMPLES) or 1
        base, source = (each[::step].flatten(0, -2).double() for each in (base, source))
        differences, size = source - base, base.square().mean(0).sqrt()
        scale = differences.square().mean(0).sqrt()
        varies = scale > _ROUNDING / 10 * size
        if not varies.any():
            return cls(torch.zeros(len(scale), 0).double(), torch.zeros(0, len(scale)).double())
        inverse = scale.reciprocal().where(varies, 0)
        standard = differences * inverse / len(base) ** 0.5
        if standard.shape[0] < standard.shape[1]:
            _, spread, axes = torch.linalg.svd(standard, full_matrices=False)
        else:
            variances, columns = torch.linalg.eigh(standard.T @ standard)
            spread, axes = variances.flip(0).clamp(min=0).sqrt(), columns.flip(1).T
        kept = spread > _ROUNDING * (size * inverse)[varies].median().clamp(min=1)
        kept[0] = True
        spread, axes = spread[kept], axes[kept]
        if len(spread) > len(base) // 2:  # too few samples to tell the quiet directions' spreads
            spread = spread.clamp(min=spread[len(base) // 8])
        return cls(inverse[:, None] * axes.T / spread, spread[:, None] * axes * scale * varies)

    @property
    def width(self) -> int:
        return len(self.from_white)

    def swap(self, writer: Float[Tensor, "m rank"], reader: Float[Tensor, "m rank"]) -> Swap:
        return Swap.oblique(self.from_white.T @ writer.double(), self.to_white @ reader.double())

    def orthogonal_near(self, swap: Swap) -> list[Swap]:
        """A fit pins its reader down in loud directions, and its basis in quiet ones."""
        assert swap.reader is not None
        _, spread, axes = torch.linalg.svd(self.from_white, full_matrices=False)
        variances, reader = spread.square()[:, None], axes @ swap.reader.double()
        own = (variances * reader.square()).sum(0) / reader.square().sum(0)
        return [
            Swap.along(axes.T @ (reader * variances / (variances + quiet * own)))
            for quiet in _QUIET_SHARES
        ] + [Swap(swap.basis)]

    def ignoring(
        self, unwanted: Float[Tensor, "n ... d"], differences: Float[Tensor, "n ... d"]
    ) -> Swap | None:
        """The largest swap that reads nothing of `unwanted`, which is a part of the differences."""
        noise, whole = (e.flatten(0, -2).double() @ self.to_white for e in (unwanted, differences))
        shares, directions = torch.linalg.eigh(noise.T @ noise / len(noise))
        reader = directions[:, shares < _UNREAD]
        if not reader.numel():
            return None
        wanted = whole - noise
        return self.swap((torch.linalg.pinv(wanted @ reader) @ wanted).T, reader)

    def agreeing(
        self, first: Float[Tensor, "n ... m"], second: Float[Tensor, "n ... m"]
    ) -> Float[Tensor, "m m"]:
        """Orthonormal directions, first those along which these covary most."""
        products = first.flatten(0, -2).double().T @ second.flatten(0, -2).double()
        directions: Tensor = torch.linalg.eigh(products + products.T).eigenvectors.flip(1)
        return directions.float()
