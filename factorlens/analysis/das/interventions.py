"""pyvene's interventions, which make every swap. Importing it takes seconds, so do that late.

They run inside our hooks, because pyvene's `IntervenableModel` would delete the user's.
"""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils import parametrize

from factorlens.analysis.engine.hooks import full_precision

with contextlib.redirect_stdout(io.StringIO()), torch.random.fork_rng(devices=[]):
    import pyvene  # it prints a notice

Matrix = Float[Tensor, "d rank"]

_COLDEST = 0.1


class ObliqueIntervention(pyvene.LowRankRotatedSpaceIntervention):  # type: ignore[misc]
    """pyvene's low-rank swap, where the directions that are read may differ from those written.

    Args:
        heads: At a hook with a head axis, those that the directions lie in. By default all.
    """

    def __init__(
        self, writer: Matrix, reader: Matrix, heads: Sequence[int] | None = None, **options: Any
    ) -> None:
        # Past the parent, whose rotation is random, orthogonal and slow to build.
        pyvene.TrainableIntervention.__init__(self, **options)
        self.rotate_layer, self.heads = _Directions(writer, reader), heads
        self.trainable = False

    def forward(self, base: Tensor, source: Tensor, subspaces: Any = None, **options: Any) -> Any:
        if base.ndim != 4 or not self.keep_last_dim:
            return super().forward(base, source, subspaces, **options)
        heads, changed = slice(None) if self.heads is None else list(self.heads), base.clone()
        flat = (each[:, :, heads].flatten(2) for each in (base, source))
        changed[:, :, heads] = super().forward(*flat, subspaces).unflatten(2, (-1, base.shape[3]))
        return changed


class _Directions(nn.Module):
    """In place of pyvene's rotation, which reads by being called and writes along `weight`."""

    weight: Matrix
    reader: Matrix

    def __init__(self, writer: Matrix, reader: Matrix) -> None:
        super().__init__()
        self.register_buffer("weight", writer)
        self.register_buffer("reader", reader)

    def forward(self, vectors: Float[Tensor, "*lead d"]) -> Float[Tensor, "*lead rank"]:
        return vectors.to(self.reader.dtype) @ self.reader


def moved(
    intervention: nn.Module, differences: Float[Tensor, "*lead d"]
) -> Float[Tensor, "*lead d"]:
    """What a swap adds to the base. It gets only the differences, since a large offset rounds."""
    rows = differences.reshape(-1, differences.shape[-1])  # Boundless DAS takes only [n, d]
    found: Tensor = intervention(torch.zeros_like(rows), rows)
    return found.reshape(differences.shape)


def orthogonal_intervention(basis: Matrix, seed: int = 0, **options: Any) -> Any:
    """pyvene's own class, with its trainable rotation set to this basis."""
    with _seeded(seed):
        made = pyvene.LowRankRotatedSpaceIntervention(
            embed_dim=len(basis), low_rank_dimension=basis.shape[1], **options
        ).float()
    with _seeded(seed):  # torch completes the basis at random
        made.rotate_layer.weight = basis.clone()
    return made


class Rotation(nn.Module):
    """A swap to be fitted: pyvene's rotation of a frame, and a tilt of the reading away from it.

    A tilt lets it change a variable and leave alone another that is correlated with it.
    """

    def __init__(self, start: Float[Tensor, "m rank"], seed: int) -> None:
        super().__init__()
        self.rotate_layer = orthogonal_intervention(start, seed).rotate_layer
        self.tilt = nn.Parameter(torch.zeros_like(start))
        self.swap = ObliqueIntervention(start, start)

    def forward(
        self, differences: Float[Tensor, "*lead d"], frame: tuple[Tensor, Tensor], progress: float
    ) -> tuple[Float[Tensor, "*lead d"], Float[Tensor, ""]]:
        """What the swap adds to the base, and the size of the tilt."""
        (to_white, from_white), layer = frame, self.swap.rotate_layer
        writer, reader = (each.to(differences) for each in self.directions())
        layer.reader, layer.weight = to_white @ reader, (writer.T @ from_white).T
        return moved(self.swap, differences), self.tilt.square().sum()

    @full_precision()
    def directions(self) -> tuple[Float[Tensor, "m rank"], Float[Tensor, "m rank"]]:
        """In the frame: those that are written, and those that are read."""
        basis: Tensor = self.rotate_layer.weight
        return basis, basis + self.tilt - basis @ (basis.T @ self.tilt)


class _Orthonormal(nn.Module):
    """Gram-Schmidt, so a direction depends only on those before it."""

    def forward(self, columns: Float[Tensor, "d most"]) -> Float[Tensor, "d most"]:
        basis: Tensor = torch.linalg.qr(columns).Q
        return basis


class BoundlessRotation(nn.Module):
    """pyvene's Boundless DAS: a soft mask whose length is learned, over the start's directions.

    pyvene's own rotation is a d by d matrix exponential, which is slow and makes the host wait for
    a GPU. Its mask also keeps a thousandth of all the directions, however few are needed.
    """

    def __init__(self, start: Float[Tensor, "d most"], seed: int) -> None:
        super().__init__()
        self.most = start.shape[1]
        with _seeded(seed):
            self.intervention = pyvene.BoundlessRotatedSpaceIntervention(
                embed_dim=self.most
            ).float()
        layer = self.intervention.rotate_layer
        with full_precision():
            parametrize.remove_parametrizations(layer, "weight")
            layer.weight = nn.Parameter(start.clone(memory_format=torch.contiguous_format))
            parametrize.register_parametrization(layer, "weight", _Orthonormal())
        del self.intervention.embed_dim  # a buffer, which each pass would read from the device
        self.intervention.embed_dim = self.most
        self.intervention.temperature.requires_grad_(False)
        # pyvene puts the first direction on the mask's edge, where only half of it is ever swapped.
        centres = nn.Parameter(torch.arange(self.most) + 0.5, requires_grad=False)
        self.intervention.intervention_population = centres

    def forward(
        self, differences: Float[Tensor, "*lead d"], frame: tuple[Tensor, Tensor], progress: float
    ) -> tuple[Float[Tensor, "*lead d"], Float[Tensor, ""]]:
        """What the swap adds to the base, and how many directions it takes.

        The mask is soft over an eighth of the directions at a progress of 0, and hard at 1.
        """
        (to_white, from_white), warmest = frame, max(self.most / 8, _COLDEST)
        self.intervention.temperature.fill_(warmest * (_COLDEST / warmest) ** progress)
        # Past pyvene's own clamp the boundary would get no gradient, and could never return.
        self.intervention.intervention_boundaries.data.clamp_(1 / self.most, 1)
        with parametrize.cached(), full_precision():
            inside = moved(self.intervention, (differences @ to_white).float())
        return inside.to(differences) @ from_white, self._length

    @full_precision()
    def directions(self) -> tuple[Float[Tensor, "m rank"], Float[Tensor, "m rank"]]:
        """Those inside the hardened mask, to write and to read."""
        basis = self.intervention.rotate_layer.weight[:, : max(1, round(self._length.item()))]
        return basis, basis

    @property
    def _length(self) -> Float[Tensor, ""]:
        share: Tensor = self.intervention.intervention_boundaries[0]
        return share * self.most


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """pyvene's modules draw on global random state."""
    with torch.random.fork_rng(devices=[]), full_precision():
        torch.default_generator.manual_seed(seed)
        yield
