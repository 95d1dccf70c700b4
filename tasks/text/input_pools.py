"""The inputs that one relation has, or that two share, in each split."""

from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from .held_out import SPLITS


class Pools(NamedTuple):
    """The pool of a relation with itself is all its own inputs."""

    inputs: Int[Tensor, " total"]
    starts: Int[Tensor, "relation relation split"]
    sizes: Int[Tensor, "relation relation split"]

    @classmethod
    def of(cls, has: Bool[Tensor, "relation input"], splits: Bool[Tensor, "split input"]) -> Self:
        found = [(own & has[:, None] & splits).nonzero() for own in has]
        n_pools = len(has) * len(SPLITS)
        sizes = torch.cat(
            [(each[:, 0] * len(SPLITS) + each[:, 1]).bincount(minlength=n_pools) for each in found]
        )
        shape = len(has), len(has), len(SPLITS)
        inputs = torch.cat([each[:, 2] for each in found])
        return cls(inputs, (sizes.cumsum(0) - sizes).reshape(shape), sizes.reshape(shape))

    def draw(
        self,
        own: Int[Tensor, " batch"],
        other: Int[Tensor, " batch"],
        split: int,
        uniform: Float[Tensor, "batch n"],
        *,
        distinct: bool,
    ) -> Int[Tensor, "batch n"]:
        sizes = self.sizes[own, other, split][:, None]
        steps = torch.arange(uniform.shape[1], device=uniform.device)
        left = sizes - steps * distinct
        picks = (uniform * left).long().minimum(left - 1)
        for step in range(1, uniform.shape[1]) if distinct else ():
            # From a rank among those not yet taken to a place among all.
            free_below = picks[:, :step].sort().values - steps[:step]
            picks[:, step] += (free_below <= picks[:, step, None]).sum(1)
        return self.inputs[self.starts[own, other, split][:, None] + picks]
