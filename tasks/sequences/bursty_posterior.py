"""The exact probabilities of a query's label, in each kind of bursty episode."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from .bursty_classes import Classes

LogWeights = Float[Tensor, "batch n_query n_labels"]
"""Log probabilities, up to a constant for each query."""

_LEAST_NOISE = 1e-4  # stands in for none, whose likelihood has no density


@dataclass
class Evidence:
    """Some episodes, in float64 on the CPU. An item here is its class's centre plus noise."""

    classes: Classes
    noise: float
    context: Float[Tensor, "batch n_context dim"]
    labels: Int[Tensor, "batch n_context"]
    queries: Float[Tensor, "batch n_query dim"]

    def query_alone(self) -> LogWeights:
        return self._by_label(self._log_prior + self._query_fit)

    def context_alone(self) -> LogWeights:
        """Each example votes with the likelihood that it and the query have one centre."""
        if not self.labels.shape[1]:
            return torch.zeros_like(self.query_alone())
        misses = torch.cdist(self.queries, self.context).square()
        votes = -self.queries.shape[-1] * misses / (4 * self._variance)
        return (votes[..., None] + self._one_hots.log()[:, None]).logsumexp(2)

    def usual(self, burst: int, bursty_fraction: float) -> LogWeights:
        own_label = self.classes.labels == self.labels[..., None]
        each = (self._log_prior + self._fit(self.context, 1)).where(own_label, -math.inf)
        independent = self.query_alone() + each.logsumexp(-1).sum(-1)[:, None, None]
        share = independent.new_tensor(bursty_fraction)
        return torch.logaddexp(share.log() + self._bursty(burst), (1 - share).log() + independent)

    def absent_class(self) -> LogWeights:
        # Leaving out a frequent label makes every label that was seen more likely.
        renormalised = -self.labels.shape[1] * (-self._label_shares).log1p()
        return (self.query_alone() + renormalised).where(self._counts[:, None] == 0, -math.inf)

    def relabelled(self, burst: int) -> LogWeights:
        shifts = range(len(self._label_shares))
        return torch.stack([self._bursty(burst, shift) for shift in shifts]).logsumexp(0)

    def new_classes(self, burst: int) -> LogWeights:
        """Each label's centre has a normal posterior, and so the query has a normal density."""
        seen = self._counts + self._variance
        spread = (self._variance + self._variance / seen)[:, None]
        misses = torch.cdist(self.queries, self._sums / seen[..., None]).square()
        density = -self.queries.shape[-1] / 2 * (misses / spread + spread.log())
        equal = torch.ones_like(self._label_shares) / len(self._label_shares)
        return density + _labels_in_bursts(self._counts, burst, equal)[:, None]

    def _bursty(self, burst: int, shift: int = 0) -> LogWeights:
        """The joint density with everything seen, if each label is its class's own plus `shift`."""
        counts, sums = self._counts.roll(-shift, 1), self._sums.roll(-shift, 1)
        own, shares = self.classes.labels, self._label_shares
        fit = self._fit(sums, counts[..., None]).gather(1, own.expand(len(sums), 1, -1))
        with_context = self._log_prior - shares.log()[own] + fit
        context = self._by_label(with_context)
        query = self._by_label(with_context + self._query_fit) - context
        labels = _labels_in_bursts(counts, burst, shares)[:, None]
        return (labels + context.sum(-1, keepdim=True) + query).roll(shift, -1)

    def _fit(
        self, sums: Float[Tensor, "batch n dim"], counts: Float[Tensor, "batch n 1"] | int
    ) -> Float[Tensor, "batch n n_classes"]:
        """The log likelihood of items with this sum, less the part that no class changes."""
        centres = self.classes.centres.double()
        agreement = sums @ centres.T - counts * centres.square().sum(-1) / 2
        return agreement * centres.shape[-1] / self._variance

    def _by_label(self, values: Float[Tensor, "batch n n_classes"]) -> LogWeights:
        parts = values.split(self.classes.labels.bincount().tolist(), dim=-1)
        return torch.stack([part.logsumexp(-1) for part in parts], dim=-1)

    @cached_property
    def _query_fit(self) -> Float[Tensor, "batch n_query n_classes"]:
        return self._fit(self.queries, 1)

    @cached_property
    def _one_hots(self) -> Float[Tensor, "batch n_context n_labels"]:
        one_hots: Tensor = F.one_hot(self.labels, len(self._label_shares))
        return one_hots.double()

    @property
    def _counts(self) -> Float[Tensor, "batch n_labels"]:
        return self._one_hots.sum(1)

    @property
    def _sums(self) -> Float[Tensor, "batch n_labels dim"]:
        return self._one_hots.mT @ self.context

    @property
    def _variance(self) -> float:
        return max(self.noise, _LEAST_NOISE) ** 2

    @property
    def _log_prior(self) -> Float[Tensor, " n_classes"]:
        return (self.classes.tickets.double() / self.classes.ends[-1]).log()

    @property
    def _label_shares(self) -> Float[Tensor, " n_labels"]:
        return self.classes.label_tickets.double() / self.classes.ends[-1]


def _labels_in_bursts(
    counts: Float[Tensor, "batch n_labels"], burst: int, shares: Float[Tensor, " n_labels"]
) -> Float[Tensor, "batch n_labels"]:
    """The log probability of the context's sequence of labels together with each query label."""
    n_context = int(counts[0].sum())
    if not n_context:
        return shares.log().expand_as(counts)
    burst = min(burst, n_context)
    whole, has_rest = counts // burst, counts % burst > 0
    n_whole = n_context // burst
    possible = (whole.sum(-1) == n_whole) & (has_rest.sum(-1) <= 1)
    drawn = (whole + has_rest) * shares.log() - (whole + 1).lgamma() + (counts + 1).lgamma()
    sequence = drawn.sum(-1) + math.lgamma(n_whole + 1) - math.lgamma(n_context + 1)
    return sequence.where(possible, -math.inf)[:, None] + (whole / n_whole).log()
