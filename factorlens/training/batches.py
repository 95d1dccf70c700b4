"""The episodes of each training step, as a pure function of the seed and the step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.lengths import LengthRange
from factorlens.core.randomness import derive_seed, seeded_generator
from factorlens.core.task import Task


class Epochs:
    """Goes over `n` things in batches, in a new order each epoch."""

    def __init__(self, n: int, batch_size: int, seed: int) -> None:
        self.n, self.batch_size, self.seed = n, batch_size, seed
        self._epoch, self._order = -1, torch.arange(n)

    def rows_at(self, step: int) -> Int[Tensor, " batch"]:
        epoch, batch = divmod(step, math.ceil(self.n / self.batch_size))
        if epoch != self._epoch:
            generator = seeded_generator(self.seed, "epoch", epoch)
            self._epoch, self._order = epoch, torch.randperm(self.n, generator=generator)
        return self._order[batch * self.batch_size : (batch + 1) * self.batch_size]


@dataclass
class Batches:
    """Fresh episodes, or epochs over a fixed set.

    A set given by its size is never stored. Each of its batches is drawn again from its own seed,
    so the set takes no memory, and a task that changes with the step still does.
    """

    task: Task
    fixed: int | Episodes | None
    batch_size: int
    lengths: LengthRange | Sequence[LengthRange]  # one for all steps, or one for each
    n_query: int | None  # None: as many as context examples
    seed: int

    def __post_init__(self) -> None:
        if isinstance(self.fixed, Episodes):
            self._epochs = Epochs(len(self.fixed), self.batch_size, self.seed)
        elif self.fixed is not None:
            self._epochs = Epochs(math.ceil(self.fixed / self.batch_size), 1, self.seed)

    def at(self, step: int, device: torch.device) -> Episodes:
        if isinstance(self.fixed, Episodes):
            return self.fixed[self._epochs.rows_at(step)].to(device)
        number, size = step, self.batch_size
        if self.fixed is not None:
            number = int(self._epochs.rows_at(step))
            size = min(size, self.fixed - number * size)
        lengths = self.lengths if isinstance(self.lengths, LengthRange) else self.lengths[step]
        n_context = lengths.pick(derive_seed(self.seed, "length", number))
        return self.task.sample(
            size,
            n_context=n_context,
            n_query=self.n_query or max(n_context, 1),
            split="train",
            seed=derive_seed(self.seed, "batch", number),
            device=device,
            step=step,
        )
