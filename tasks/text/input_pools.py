"""The pairs of many relations, in memory that grows only with their number."""

from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import sparse
from torch import Tensor

from .held_out import SPLITS


class Pools(NamedTuple):
    """A pool is the inputs that a relation has in a split.

    Each pair has a key, which sorts by relation, then split, then input.
    """

    keys: Int[Tensor, " pairs"]
    answers: Int[Tensor, " pairs"]
    split_of: Int[Tensor, " inputs"]
    starts: Int[Tensor, "relation split"]
    sizes: Int[Tensor, "relation split"]

    @classmethod
    def of(
        cls,
        lengths: Int[Tensor, " relation"],
        inputs: Int[Tensor, " pairs"],
        answers: Int[Tensor, " pairs"],
        split_of: Int[Tensor, " inputs"],
    ) -> Self:
        pools = torch.arange(len(lengths)).repeat_interleave(lengths) * len(SPLITS)
        pools += split_of[inputs]
        sizes = pools.bincount(minlength=len(lengths) * len(SPLITS))
        keys, order = (pools * len(split_of) + inputs).sort()
        starts = (sizes.cumsum(0) - sizes).view(-1, len(SPLITS))
        return cls(keys, answers[order], split_of, starts, sizes.view(-1, len(SPLITS)))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(each.to(device) for each in self))

    def inputs(self, relation: int, split: int) -> Int[Tensor, " n"]:
        start = int(self.starts[relation, split])
        return self.keys[start : start + int(self.sizes[relation, split])] % len(self.split_of)

    def look_up(
        self, relation: Int[Tensor, "*#n"], x: Int[Tensor, "*#n"], missing: int
    ) -> Int[Tensor, "*n"]:
        keys = (relation * len(SPLITS) + self.split_of[x]) * len(self.split_of) + x
        places = torch.searchsorted(self.keys, keys.contiguous()).clamp(max=len(self.keys) - 1)
        return self.answers[places].long().where(self.keys[places] == keys, missing)

    def count_shared(self) -> Int[Tensor, "relation relation split"]:
        n_inputs = len(self.split_of)
        places = (self.keys // n_inputs).numpy(), (self.keys % n_inputs).numpy()
        ones = np.ones(len(self.keys), dtype=np.int32)
        has = sparse.csr_matrix((ones, places), shape=(self.sizes.numel(), n_inputs))
        by_split = [has[split :: len(SPLITS)] for split in range(len(SPLITS))]
        return torch.from_numpy(np.dstack([(own @ own.T).toarray() for own in by_split])).long()

    def draw(
        self,
        own: Int[Tensor, " batch"],
        other: Int[Tensor, " batch"] | None,
        split: int,
        uniform: Float[Tensor, "batch n"],
        n_context: int | None,
    ) -> Int[Tensor, "batch n"]:
        """Inputs of a relation, which the `other` has too.

        With `n_context` they are distinct, except that queries repeat once none is left.
        """
        if other is None:
            places = _places(self.sizes[own, split], uniform, n_context)
            return self.keys[self.starts[own, split, None] + places] % len(self.split_of)
        drawn = torch.empty_like(uniform, dtype=torch.long)
        for first, second in set(zip(own.tolist(), other.tolist(), strict=True)):
            inputs, rows = self.inputs(first, split), (own == first) & (other == second)
            shared = inputs[self.look_up(own.new_tensor(second), inputs, -1) >= 0]
            drawn[rows] = shared[_places(own.new_tensor([len(shared)]), uniform[rows], n_context)]
        return drawn


def _places(
    sizes: Int[Tensor, " #batch"], uniform: Float[Tensor, "batch n"], n_context: int | None
) -> Int[Tensor, "batch n"]:
    steps = torch.arange(uniform.shape[1], device=uniform.device)
    left = (sizes[:, None] - steps * (n_context is not None)).clamp(min=1)
    picks = (uniform * left).long().minimum(left - 1)
    if n_context is None:
        return picks
    for step in range(1, uniform.shape[1]):
        # From a rank among those not yet taken to a place among all.
        free_below = picks[:, :step].sort().values - steps[:step]
        picks[:, step] += (free_below <= picks[:, step, None]).sum(1)
    again = n_context + (steps - n_context) % (sizes[:, None] - n_context).clamp(min=1)
    return picks.gather(1, steps.where(steps < sizes[:, None], again).expand_as(picks))
