"""The episodes of each training step, as a pure function of the seed and the step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from factorlens.core.episodes import Episodes, LengthRange
from factorlens.core.randomness import derive_seed, seeded_generator
from factorlens.core.task import Task


class Epochs:
    """Goes over `n` things in batches, in a new order each epoch."""

    def __init__(
        self, n: int, batch_size: int, seed: int, device: torch.device | str = "cpu"
    ) -> None:
        self.n, self.batch_size, self.seed, self.device = n, batch_size, seed, device
        self._epoch, self._order = -1, torch.empty(0, device="cpu")

    def rows_at(self, step: int) -> Int[Tensor, " batch"]:
        epoch, batch = divmod(step, math.ceil(self.n / self.batch_size))
        if epoch != self._epoch:
            generator = seeded_generator(self.seed, "epoch", epoch, device=self.device)
            self._order = torch.randperm(self.n, generator=generator, device=self.device)
            self._epoch = epoch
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
    device: torch.device

    def __post_init__(self) -> None:
        self.drawn_on = self.device  # a resumed run may have begun on another
        if isinstance(self.fixed, Episodes):
            self._on_device = self.fixed.to(self.device)
            self._epochs = Epochs(len(self.fixed), self.batch_size, self.seed, self.device)
        elif self.fixed is not None:
            self._epochs = Epochs(math.ceil(self.fixed / self.batch_size), 1, self.seed)

    @property
    def range_ends(self) -> list[int]:
        """The shortest and longest context of each step, in order and each once."""
        ranges = {self.lengths} if isinstance(self.lengths, LengthRange) else set(self.lengths)
        return sorted({end for lengths in ranges for end in lengths})

    @property
    def largest_size(self) -> int:
        size = len(self.fixed) if isinstance(self.fixed, Episodes) else self.fixed
        return min(self.batch_size, size or self.batch_size)

    def lengths_at(self, step: int) -> LengthRange:
        return self.lengths if isinstance(self.lengths, LengthRange) else self.lengths[step]

    def at(self, step: int) -> Episodes:
        if isinstance(self.fixed, Episodes):
            return self._on_device._take(self._epochs.rows_at(step))
        number, size = step, self.batch_size
        if self.fixed is not None:
            number = int(self._epochs.rows_at(step))
            size = min(size, self.fixed - number * size)
        n_context = self.lengths_at(step).pick(derive_seed(self.seed, "length", number))
        episodes = self.task.sample(
            size,
            n_context=n_context,
            n_query=self.n_query or max(n_context, 1),
            split="train",
            seed=derive_seed(self.seed, "batch", number),
            device=self.drawn_on,
            step=step,
        )
        return episodes if self.drawn_on == self.device else episodes.to(self.device)
