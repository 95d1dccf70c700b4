"""Classification that can be learned in the weights or from the context, from Reddy (2024)."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import factorlens as fl

from ._support.lookup import Lookup
from ._support.options import check_choice, check_count, check_share, check_size, check_width

DrawnItems = Float[Tensor, "batch n dim+1"]
"""Each item, and then its label, or -1 if the latent gives that."""
Items = Float[Tensor, "batch n dim"]
Labels = Int[Tensor, "batch n"]
Numbers = Int[Tensor, "..."]
Answers = Float[Tensor, "batch n_query n_labels"]
LogWeights = Answers  # log probabilities, up to a constant for each query

_KINDS = ("usual", "absent_class", "new_classes", "relabelled")
_MOST_NUMBERS = 2**26  # in the classes' centres
_NUMBERS_AT_ONCE = 2**22  # in one table of likelihoods
_LEAST_NOISE = 1e-4  # stands in for none, whose likelihood has no density
# Frequencies are whole numbers of tickets: float32 would lose the rare classes, and not every
# device has float64.
_TICKETS = 2**40


class _Classes(Lookup):
    """The classes in the order of their labels, each holding a run of consecutive tickets."""

    def __init__(self, n_classes: int, n_labels: int, dim: int, exponent: float, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        centres = torch.randn(n_classes, dim, generator=generator, dtype=torch.float32) / dim**0.5
        # The classes take the labels in turn, from the most frequent down.
        self.labels, ranks = (torch.arange(n_classes) % n_labels).sort(stable=True)
        weights = (ranks.double() + 1) ** -exponent
        self.tickets = tickets = (weights / weights.sum() * _TICKETS).ceil().clamp(min=1).long()
        self.centres, self.ends = centres[ranks], tickets.cumsum(0)
        self.label_tickets = tickets.new_zeros(n_labels).index_add(0, self.labels, tickets)
        self.label_starts = self.label_tickets.cumsum(0) - self.label_tickets

    @cached_property
    def by_label(self) -> tuple[Float[Tensor, "n_labels ..."], ...]:
        """The centres, half their squares and their log priors, and each label's share.

        A label has a row of classes, which is filled up with impossible ones.
        """
        sizes = self.labels.bincount().tolist()
        centres, prior = (
            pad_sequence(list(each.split(sizes)), batch_first=True)
            for each in (self.centres.double(), self.tickets.double() / self.ends[-1])
        )
        return centres, centres.square().sum(-1) / 2, prior.log(), prior.sum(-1)

    def pick(self, numbers: Numbers) -> Numbers:
        """A class for each large random number."""
        return torch.searchsorted(self.ends, numbers % self.ends[-1], right=True)

    def pick_with(self, label: Numbers, numbers: Numbers) -> Numbers:
        return self.pick(self.label_starts[label] + numbers % self.label_tickets[label])

    def pick_without(self, label: Numbers, numbers: Numbers) -> Numbers:
        skipped = self.label_tickets[label]
        ticket = numbers % (self.ends[-1] - skipped)
        return self.pick(ticket + skipped * (ticket >= self.label_starts[label]))


class BurstyClassification(fl.Task):
    """Items are noisy copies of fixed classes, and each class has a fixed label.

    A model can answer by remembering the class's label, or by finding the class in the context.
    A bursty context is a shuffle of bursts, each of one class, and the query's class is one of
    those. Bursts with the same label have the same class. The latent `label` is the query's, and
    an episode's queries are all of one class.

    Args:
        n_classes: How many classes training draws from.
        n_labels: How many labels they share.
        dim: The length of an item. Its norm is about 1.
        exponent: The class of rank k has a frequency in proportion to k to the minus this.
        burstiness: The examples in a burst. The last burst may be shorter, but is then not the
            query's unless it is the only one. With 0, no training episode is bursty.
        bursty_fraction: The share of training episodes that are bursty. In the others, the query
            and every example have independent classes.
        noise: The size of an item's noise, against that of its class's centre.
        test_episodes: What the validation and test splits hold. `"new_classes"` are bursty
            episodes of classes that were never seen, which only the context can answer.
            `"absent_class"` has known classes and no example with the query's label, which only
            the weights can answer. `"relabelled"` are bursty episodes of known classes whose
            labels are all rotated at random, so that the two disagree. `"usual"` is as in training.
        class_seed: Fixes the classes.
    """

    fit_split = "validation"
    reference_name = "Bayes"
    training = fl.TrainingSettings(steps=1500, optimizer="muon", lr=1e-2)
    training_queries = 1

    def __init__(
        self,
        *,
        n_classes: int = 1024,
        n_labels: int = 32,
        dim: int = 63,
        exponent: float = 0.0,
        burstiness: int = 2,
        bursty_fraction: float = 1.0,
        noise: float = 0.1,
        test_episodes: str = "new_classes",
        n_context: fl.ContextLength = 8,
        class_seed: int = 0,
    ) -> None:
        self.n_labels = check_width("n_labels", n_labels, at_least=2)
        self.n_classes, self.dim = check_count("n_classes", n_classes), check_width("dim", dim)
        if n_classes < n_labels:
            raise ValueError(
                f"n_classes is {n_classes}, which leaves some of the {n_labels} labels without a "
                "class. Raise it, or lower n_labels."
            )
        check_count("n_classes times dim", self.n_classes * self.dim, at_most=_MOST_NUMBERS)
        self.exponent = check_size("exponent", exponent, or_zero=True)
        self.noise = check_size("noise", noise, or_zero=True)
        self.burstiness = check_width("burstiness", burstiness, at_least=0)
        self._burst = max(self.burstiness, 1)
        self.bursty_fraction = check_share("bursty_fraction", bursty_fraction)
        self.test_episodes = check_choice("test_episodes", test_episodes, _KINDS)
        self.class_seed = check_count("class_seed", class_seed, at_least=0)
        self.x, self.y = fl.Continuous(dim), fl.Categorical(n_labels)
        self.latents, self.n_context = {"label": self.y}, n_context

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        if self._kind(draw) in ("new_classes", "relabelled"):
            return {"label": draw.integers(self.n_labels, batch)}
        classes = self._classes.on(draw.device)
        return {"label": classes.labels[classes.pick(draw.integers(2**62, batch))]}

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[DrawnItems, Int[Tensor, "batch n"]]:
        kind = self._kind(draw)
        centres, labels = self._sources(kind, latents["label"][:, None], n_context, draw)
        is_bursty = draw.uniform(batch, 1) < self._bursty_share(kind)
        places = draw.uniform(batch, n_context).argsort(dim=-1)
        rows = torch.arange(batch, device=draw.device)[:, None]

        numbers = torch.arange(n_context + 1, device=draw.device).expand(batch, -1)
        first_with_label = labels.new_full((batch, self.n_labels), n_context)
        first_with_label = first_with_label.scatter_reduce(1, labels, numbers, "amin")
        in_bursts = first_with_label[rows, labels[rows, places // self._burst]]
        sources = in_bursts.where(is_bursty, numbers[:, 1:])
        sources = torch.cat([sources, sources.new_zeros(batch, n_query)], dim=1)

        noise = self.noise * draw.normal(*sources.shape, self.dim) / self.dim**0.5
        items = (centres[rows, sources] + noise) / math.hypot(1, self.noise)
        y = labels[rows, sources]
        own_labels = y.where(sources > 0, -1) if kind in ("new_classes", "relabelled") else y
        return torch.cat([items, own_labels[..., None].to(items)], dim=-1), y

    def g(self, x: DrawnItems, latents: fl.Latents) -> Int[Tensor, "batch n"]:
        """Where classes keep their labels, the answer does not depend on the latent."""
        own_labels = x[..., -1].long()
        return own_labels.where(own_labels >= 0, latents["label"][:, None])

    def render(self, x: DrawnItems, draw: fl.Draw) -> Items:
        return x[..., :-1]

    def extras(
        self, x: DrawnItems, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> dict[str, Tensor]:
        # The posterior needs the prior of the split that an episode came from.
        return {"kind": torch.full((len(x),), _KINDS.index(self._kind(draw)), device=x.device)}

    def loss(
        self, predictions: Float[Tensor, "batch n n_labels"], episodes: fl.Episodes
    ) -> Float[Tensor, ""]:
        """Only the queries count: an example's class is less often among those before it."""
        return super().loss(predictions[:, -episodes.n_query :], episodes)

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """The exact probabilities of the label, given the context and the first query."""
        return {"label": self.reference(episodes)[:, 0].exp()}

    def reference(self, episodes: fl.Episodes) -> Answers:
        """The log of the exact posterior predictive, for a learner who knows the fixed classes."""
        default = torch.full((len(episodes),), _KINDS.index(self.test_episodes), device="cpu")
        kinds = episodes.extras.get("kind", default).to(episodes.device)
        answers = episodes.x_query.new_empty(len(episodes), episodes.n_query, self.n_labels)
        for number in kinds.unique().tolist():
            own, weigh = episodes[kinds == number], getattr(_Evidence, _KINDS[number])
            answers[kinds == number] = self._infer(own.x_context, own.y_context, own.x_query, weigh)
        return answers

    def context_free(self, episodes: fl.Episodes) -> Answers:
        return self.reference(episodes.without_context())

    def algorithms(self) -> list[fl.Algorithm]:
        """One recognises the query among the fixed classes, and the other among the examples."""

        def from_weights(variables: Mapping[str, Tensor], x_query: Items) -> Answers:
            no_labels = x_query.new_zeros(len(x_query), 0)
            return self._infer(x_query[:, :0], no_labels, x_query, _Evidence.query_alone)

        def from_context(variables: Mapping[str, Tensor], x_query: Items) -> Answers:
            return self._infer(variables["x"], variables["y"], x_query, _Evidence.context_alone)

        return [
            fl.Algorithm("in-weights", summarise=lambda episodes: {}, answer=from_weights),
            fl.Algorithm("in-context", answer=from_context),
        ]

    def _sources(
        self, kind: str, label: Int[Tensor, "batch 1"], n_others: int, draw: fl.Draw
    ) -> tuple[Float[Tensor, "batch n_others+1 dim"], Int[Tensor, "batch n_others+1"]]:
        """The centre and label of the query's class, and then of others for the context to use."""
        if kind == "new_classes":
            labels = torch.cat([label, draw.integers(self.n_labels, len(label), n_others)], dim=1)
            return draw.normal(*labels.shape, self.dim) / self.dim**0.5, labels
        classes = self._classes.on(draw.device)
        own, rest = draw.integers(2**62, len(label), 1), draw.integers(2**62, len(label), n_others)
        query = classes.pick(own) if kind == "relabelled" else classes.pick_with(label, own)
        others = classes.pick_without(label, rest) if kind == "absent_class" else classes.pick(rest)
        picked = torch.cat([query, others], dim=1)
        shift = label - classes.labels[query]
        return classes.centres[picked], (classes.labels[picked] + shift) % self.n_labels

    def _infer(
        self, context: Items, labels: Labels, queries: Items, weigh: Callable[..., LogWeights]
    ) -> Answers:
        scale = math.hypot(1, self.noise)
        x, x_query = context.cpu().double() * scale, queries.cpu().double() * scale
        widest = max(self.n_classes, self.n_labels * max(self.dim, self.n_labels))
        size = max(1, _NUMBERS_AT_ONCE // ((x.shape[1] + x_query.shape[1]) * widest))
        parts = zip(*(each.split(size) for each in (x, labels.cpu().long(), x_query)), strict=True)
        weights = torch.cat([weigh(_Evidence(self, *part)) for part in parts])
        if weights.isneginf().all(-1).any():
            raise ValueError(
                f"{self} never draws some of these contexts' labels, so they have no posterior. "
                "Draw the episodes from this task, and at the length that you need: cutting a "
                "context breaks its bursts."
            )
        return weights.log_softmax(-1).to(queries)

    def _bursty_share(self, kind: str) -> float:
        if kind == "usual":
            return self.bursty_fraction if self.burstiness else 0.0
        return float(kind != "absent_class")

    def _kind(self, draw: fl.Draw) -> str:
        return "usual" if draw.split == "train" else self.test_episodes

    @property
    def _classes(self) -> _Classes:
        options = (self.n_classes, self.n_labels, self.dim, self.exponent, self.class_seed)
        return _Classes.shared(*options)


class _Evidence:
    """The exact probabilities of the queries' labels, with a method for each kind of episode.

    It is all in float64 on the CPU. An item here is its class's centre plus noise.
    """

    def __init__(
        self, task: BurstyClassification, context: Items, labels: Labels, queries: Items
    ) -> None:
        self.context, self.labels, self.queries = context, labels, queries
        self.burst, self.bursty_share = task._burst, task._bursty_share("usual")
        self.centres, self.half_squares, self.log_prior, self.shares = task._classes.by_label
        self.variance = max(task.noise, _LEAST_NOISE) ** 2
        self.precision = task.dim / self.variance
        self.one_hots: Tensor = F.one_hot(labels, task.n_labels).double()
        self.counts, self.sums = self.one_hots.sum(1), self.one_hots.mT @ context

    def query_alone(self) -> LogWeights:
        return (self.log_prior + self._query_fit).logsumexp(-1)

    def context_alone(self) -> LogWeights:
        """Each example votes with the likelihood that it and the query have one centre."""
        if not self.labels.shape[1]:
            return torch.zeros_like(self.query_alone())
        misses = torch.cdist(self.queries, self.context).square()
        votes = -self.queries.shape[-1] * misses / (4 * self.variance)
        return (votes[..., None] + self.one_hots.log()[:, None]).logsumexp(2)

    def usual(self) -> LogWeights:
        with_prior = self.log_prior + self._fit(self.context)
        each = with_prior.take_along_dim(self.labels[..., None, None], dim=2).logsumexp(-1)
        independent = self.query_alone() + each.sum(1, keepdim=True)
        share = independent.new_tensor(self.bursty_share)
        return torch.logaddexp(share.log() + self._bursty(), (1 - share).log() + independent)

    def absent_class(self) -> LogWeights:
        # Leaving out a frequent label makes every label that was seen more likely.
        renormalised = -self.labels.shape[1] * (-self.shares).log1p()
        return (self.query_alone() + renormalised).where(self.counts[:, None] == 0, -math.inf)

    def relabelled(self) -> LogWeights:
        shifts = range(len(self.shares))
        return torch.stack([self._bursty(shift) for shift in shifts]).logsumexp(0)

    def new_classes(self) -> LogWeights:
        """Each label's centre has a normal posterior, and so the query has a normal density."""
        seen = self.counts + self.variance
        spread = (self.variance + self.variance / seen)[:, None]
        misses = torch.cdist(self.queries, self.sums / seen[..., None]).square()
        density = -self.queries.shape[-1] / 2 * (misses / spread + spread.log())
        equal = torch.ones_like(self.shares) / len(self.shares)
        return density + _labels_in_bursts(self.counts, self.burst, equal)[:, None]

    def _bursty(self, shift: int = 0) -> LogWeights:
        """The joint density with everything seen, if each label is its class's own plus `shift`."""
        counts, sums = self.counts.roll(-shift, 1), self.sums.roll(-shift, 1)
        agreement = torch.einsum("bld,lkd->blk", sums, self.centres)
        agreement = agreement - counts[..., None] * self.half_squares
        in_label = self.log_prior - self.shares.log()[:, None]
        with_context = (in_label + agreement * self.precision)[:, None]
        context = with_context.logsumexp(-1)
        query = (with_context + self._query_fit).logsumexp(-1) - context
        labels = _labels_in_bursts(counts, self.burst, self.shares)[:, None]
        return (labels + context.sum(-1, keepdim=True) + query).roll(shift, -1)

    def _fit(self, items: Float[Tensor, "batch n dim"]) -> Float[Tensor, "batch n n_labels n_each"]:
        """Each class's log likelihood, less the part that all share."""
        agreement = torch.einsum("bnd,lkd->bnlk", items, self.centres)
        return (agreement - self.half_squares) * self.precision

    @cached_property
    def _query_fit(self) -> Float[Tensor, "batch n_query n_labels n_each"]:
        return self._fit(self.queries)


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
