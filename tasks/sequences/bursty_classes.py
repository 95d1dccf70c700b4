"""The fixed classes of `bursty_classification`, and drawing them by their frequencies."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

# Frequencies are whole numbers of tickets: float32 would lose the rare classes, and not every
# device has float64.
_TICKETS = 2**40


class Classes(NamedTuple):
    """The classes in the order of their labels, each holding a run of consecutive tickets."""

    centres: Float[Tensor, "n_classes dim"]
    labels: Int[Tensor, " n_classes"]
    tickets: Int[Tensor, " n_classes"]
    ends: Int[Tensor, " n_classes"]
    label_tickets: Int[Tensor, " n_labels"]
    label_starts: Int[Tensor, " n_labels"]

    def pick(self, numbers: Int[Tensor, "..."]) -> Int[Tensor, "..."]:
        """A class for each large random number."""
        return self._holders(numbers % self.ends[-1])

    def pick_with(
        self, label: Int[Tensor, "..."], numbers: Int[Tensor, "..."]
    ) -> Int[Tensor, "..."]:
        return self._holders(self.label_starts[label] + numbers % self.label_tickets[label])

    def pick_without(
        self, label: Int[Tensor, "..."], numbers: Int[Tensor, "..."]
    ) -> Int[Tensor, "..."]:
        skipped = self.label_tickets[label]
        ticket = numbers % (self.ends[-1] - skipped)
        return self._holders(ticket + skipped * (ticket >= self.label_starts[label]))

    def _holders(self, tickets: Int[Tensor, "..."]) -> Int[Tensor, "..."]:
        return torch.searchsorted(self.ends, tickets, right=True)


def make_classes(n_classes: int, n_labels: int, dim: int, exponent: float, seed: int) -> Classes:
    """The classes take the labels in turn, from the most frequent down."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(n_classes, dim, generator=generator, dtype=torch.float32) / dim**0.5
    labels, ranks = (torch.arange(n_classes) % n_labels).sort(stable=True)
    weights = (ranks.double() + 1) ** -exponent
    tickets = (weights / weights.sum() * _TICKETS).ceil().clamp(min=1).long()
    by_label = tickets.new_zeros(n_labels).index_add(0, labels, tickets)
    starts = by_label.cumsum(0) - by_label
    return Classes(centres[ranks], labels, tickets, tickets.cumsum(0), by_label, starts)
