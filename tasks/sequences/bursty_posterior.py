"""The exact probabilities of a query's label, in each kind of bursty episode."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .bursty_classes import Classes

LogWeights = Float[Tensor, "batch n_query n_labels"]
"""Log probabilities, up to a constant for each query."""

_LEAST_NOISE = 1e-4  # stands in for none, whose likelihood has no density


class ByLabel(NamedTuple):
    """The classes in a row for each label, which is filled up with impossible ones."""

    centres: Float[Tensor, "n_labels n_each dim"]
    half_squares: Float[Tensor, "n_labels n_each"]
    log_prior: Float[Tensor, "n_labels n_each"]
    shares: Float[Tensor, " n_labels"]

    @classmethod
    def of(cls, classes: Classes) -> Self:
        sizes, prior = (
            classes.labels.bincount().tolist(),
            classes.tickets.double() / classes.ends[-1],
        )
        centres, prior = (
            pad_sequence(list(each.split(sizes)), batch_first=True)
            for each in (classes.centres.double(), prior)
        )
        return cls(centres, centres.square().sum(-1) / 2, prior.log(), prior.sum(-1))


@dataclass
class Evidence:
    """Some episodes, in float64 on the CPU. An item here is its class's centre plus noise."""

    classes: ByLabel
    noise: float
    context: Float[Tensor, "batch n_context dim"]
    labels: Int[Tensor, "batch n_context"]
    queries: Float[Tensor, "batch n_query dim"]

    def query_alone(self) -> LogWeights:
        return (self.classes.log_prior + self._query_fit).logsumexp(-1)

    def context_alone(self) -> LogWeights:
        """Each example votes with the likelihood that it and the query have one centre."""
        if not self.labels.shape[1]:
            return torch.zeros_like(self.query_alone())
        misses = torch.cdist(self.queries, self.context).square()
        votes = -self.queries.shape[-1] * misses / (4 * self._variance)
        return (votes[..., None] + self._one_hots.log()[:, None]).logsumexp(2)

    def usual(self, burst: int, bursty_fraction: float) -> LogWeights:
        with_prior = self.classes.log_prior + self._fit(self.context)
        each = with_prior.take_along_dim(self.labels[..., None, None], dim=2).logsumexp(-1)
        independent = self.query_alone() + each.sum(1, keepdim=True)
        share = independent.new_tensor(bursty_fraction)
        return torch.logaddexp(share.log() + self._bursty(burst), (1 - share).log() + independent)

    def absent_class(self) -> LogWeights:
        # Leaving out a frequent label makes every label that was seen more likely.
        renormalised = -self.labels.shape[1] * (-self.classes.shares).log1p()
        return (self.query_alone() + renormalised).where(self._counts[:, None] == 0, -math.inf)

    def relabelled(self, burst: int) -> LogWeights:
        shifts = range(len(self.classes.shares))
        return torch.stack([self._bursty(burst, shift) for shift in shifts]).logsumexp(0)

    def new_classes(self, burst: int) -> LogWeights:
        """Each label's centre has a normal posterior, and so the query has a normal density."""
        seen = self._counts + self._variance
        spread = (self._variance + self._variance / seen)[:, None]
        misses = torch.cdist(self.queries, self._sums / seen[..., None]).square()
        density = -self.queries.shape[-1] / 2 * (misses / spread + spread.log())
        equal = torch.ones_like(self.classes.shares) / len(self.classes.shares)
        return density + _labels_in_bursts(self._counts, burst, equal)[:, None]

    def _bursty(self, burst: int, shift: int = 0) -> LogWeights:
        """The joint density with everything seen, if each label is its class's own plus `shift`."""
        counts, sums = self._counts.roll(-shift, 1), self._sums.roll(-shift, 1)
        centres, half_squares, log_prior, shares = self.classes
        agreement = torch.einsum("bld,lkd->blk", sums, centres) - counts[..., None] * half_squares
        with_context = (log_prior - shares.log()[:, None] + agreement * self._precision)[:, None]
        context = with_context.logsumexp(-1)
        query = (with_context + self._query_fit).logsumexp(-1) - context
        labels = _labels_in_bursts(counts, burst, shares)[:, None]
        return (labels + context.sum(-1, keepdim=True) + query).roll(shift, -1)

    def _fit(self, items: Float[Tensor, "batch n dim"]) -> Float[Tensor, "batch n n_labels n_each"]:
        """Each class's log likelihood, less the part that all share."""
        agreement = torch.einsum("bnd,lkd->bnlk", items, self.classes.centres)
        return (agreement - self.classes.half_squares) * self._precision

    @cached_property
    def _query_fit(self) -> Float[Tensor, "batch n_query n_labels n_each"]:
        return self._fit(self.queries)

    @cached_property
    def _one_hots(self) -> Float[Tensor, "batch n_context n_labels"]:
        one_hots: Tensor = F.one_hot(self.labels, len(self.classes.shares))
        return one_hots.double()

    @cached_property
    def _counts(self) -> Float[Tensor, "batch n_labels"]:
        return self._one_hots.sum(1)

    @cached_property
    def _sums(self) -> Float[Tensor, "batch n_labels dim"]:
        return self._one_hots.mT @ self.context

    @property
    def _variance(self) -> float:
        return max(self.noise, _LEAST_NOISE) ** 2

    @property
    def _precision(self) -> float:
        return self.queries.shape[-1] / self._variance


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
