"""The only file that touches pyvene. Its `IntervenableModel` would delete the user's hooks."""

import contextlib
import io
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils import parametrize

from factorlens.analysis.precision import full_precision

_COLDEST = 0.1


def _build(name: str, seed: int, **options: int) -> Any:
    # Importing pyvene takes seconds and prints a notice; building draws on global state.
    with (
        contextlib.redirect_stdout(io.StringIO()),
        torch.random.fork_rng(devices=[]),
        full_precision(),
    ):
        import pyvene

        torch.default_generator.manual_seed(seed)
        return getattr(pyvene, name)(**options).float()


class Rotation(nn.Module):
    """pyvene's low-rank rotation, whose reading may tilt away from the directions that it swaps.

    A tilt lets it change a variable and leave alone another that is correlated with it.
    """

    def __init__(self, start: Float[Tensor, "d rank"], seed: int) -> None:
        super().__init__()
        name, (d, rank) = "LowRankRotatedSpaceIntervention", start.shape
        self.intervention = _build(name, seed, embed_dim=d, low_rank_dimension=rank)
        with torch.random.fork_rng(devices=[]), full_precision():
            torch.default_generator.manual_seed(seed)  # torch completes the basis at random
            self.intervention.rotate_layer.weight = start.clone()
        self.tilt = nn.Parameter(torch.zeros_like(start))

    def forward(self) -> tuple[Float[Tensor, "d rank"], Float[Tensor, "d rank"]]:
        """The directions that are written, and those that are read."""
        with full_precision():
            basis: Tensor = self.intervention.rotate_layer.weight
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
        self.intervention = _build("BoundlessRotatedSpaceIntervention", seed, embed_dim=self.most)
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

    def forward(self, differences: Float[Tensor, "*lead d"]) -> Float[Tensor, "*lead d"]:
        """Their part inside the mask."""
        rows = differences.flatten(0, -2)  # it takes only [n, d]
        with parametrize.cached(), full_precision():
            moved: Tensor = self.intervention(torch.zeros_like(rows), rows)
        return moved.reshape(differences.shape)

    def anneal(self, progress: float) -> None:
        """From a mask that is soft over an eighth of the directions at 0, to a hard one at 1."""
        warmest = max(self.most / 8, _COLDEST)
        self.intervention.temperature.fill_(warmest * (_COLDEST / warmest) ** progress)
        # Past pyvene's own clamp the boundary would get no gradient, and could never return.
        self.intervention.intervention_boundaries.data.clamp_(1 / self.most, 1)

    @property
    def length(self) -> Float[Tensor, ""]:
        """How many directions are swapped."""
        share: Tensor = self.intervention.intervention_boundaries[0]
        return share * self.most

    @property
    def basis(self) -> Float[Tensor, "d rank"]:
        """The directions inside the hardened mask."""
        with full_precision():
            weight: Tensor = self.intervention.rotate_layer.weight
        return weight[:, : max(1, round(self.length.item()))].detach().clone()
