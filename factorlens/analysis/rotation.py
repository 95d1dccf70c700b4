"""The only file that touches pyvene. Its `IntervenableModel` would delete the user's hooks."""

import contextlib
import io

import torch
from jaxtyping import Float
from torch import Tensor, nn


class Rotation(nn.Module):
    """pyvene's low-rank rotation: swaps a learned subspace of the base for the source's."""

    def __init__(self, d: int, rank: int, seed: int) -> None:
        super().__init__()
        # Importing pyvene takes seconds and prints a notice; building draws on global state.
        with contextlib.redirect_stdout(io.StringIO()), torch.random.fork_rng(devices=[]):
            import pyvene

            torch.default_generator.manual_seed(seed)
            self.intervention = pyvene.LowRankRotatedSpaceIntervention(
                embed_dim=d, low_rank_dimension=rank
            )

    def forward(
        self, base: Float[Tensor, "*lead d"], source: Float[Tensor, "*lead d"]
    ) -> Float[Tensor, "*lead d"]:
        with nn.utils.parametrize.cached():
            patched: Tensor = self.intervention(base, source)
        return patched

    @property
    def basis(self) -> Float[Tensor, "d rank"]:
        weight: Tensor = self.intervention.rotate_layer.weight
        return weight.detach().clone()
