"""Classification that can be learned in the weights or from the context, from Reddy (2024)."""

import math
from collections.abc import Callable, Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .._support.device_tables import on_device
from .._support.options import check_choice, check_count, check_noise, check_share, check_width
from .bursty_classes import Classes, make_classes
from .bursty_posterior import ByLabel, Evidence, LogWeights

DrawnItems = Float[Tensor, "batch n dim+1"]
"""Each item, and then its label, or -1 if the latent gives that."""

Items = Float[Tensor, "batch n dim"]
Answers = Float[Tensor, "batch n_query n_labels"]

_KINDS = ("usual", "absent_class", "new_classes", "relabelled")
_MOST_NUMBERS = 2**26  # in the classes' centres
_NUMBERS_AT_ONCE = 2**22  # in one table of likelihoods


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
        n_context: The context length, or the shortest and the longest.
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
        if self.n_classes * self.dim > _MOST_NUMBERS:
            raise ValueError(
                f"n_classes times dim is {self.n_classes * self.dim:,}, and the limit is "
                f"{_MOST_NUMBERS:,}. Choose fewer classes, or shorter items."
            )
        if not 0 <= exponent < math.inf:
            raise ValueError(f"exponent must be finite and 0 or more, got {exponent}.")
        self.exponent, self.noise = float(exponent), check_noise("noise", noise)
        self.burstiness = check_width("burstiness", burstiness, at_least=0)
        self.bursty_fraction = check_share("bursty_fraction", bursty_fraction)
        self.test_episodes = check_choice("test_episodes", test_episodes, _KINDS)
        self.class_seed = check_count("class_seed", class_seed, at_least=0)
        self.x, self.y = fl.Continuous(dim), fl.Categorical(n_labels)
        self.latents, self.n_context = {"label": self.y}, n_context

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        if self._kind(draw) in ("new_classes", "relabelled"):
            return {"label": draw.integers(self.n_labels, batch)}
        classes = self._classes(draw.device)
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
        ways: dict[str, Callable[[Evidence], LogWeights]] = {
            "usual": lambda seen: seen.usual(self._burst, self._bursty_share("usual")),
            "absent_class": Evidence.absent_class,
            "new_classes": lambda seen: seen.new_classes(self._burst),
            "relabelled": lambda seen: seen.relabelled(self._burst),
        }
        for number in kinds.unique().tolist():
            own, weigh = episodes[kinds == number], ways[_KINDS[number]]
            answers[kinds == number] = self._infer(own.x_context, own.y_context, own.x_query, weigh)
        return answers

    def context_free(self, episodes: fl.Episodes) -> Answers:
        return self.reference(episodes.without_context())

    def algorithms(self) -> list[fl.Algorithm]:
        """One recognises the query among the fixed classes, and the other among the examples."""

        def from_weights(variables: Mapping[str, Tensor], x_query: Items) -> Answers:
            no_labels = x_query.new_zeros(len(x_query), 0)
            return self._infer(x_query[:, :0], no_labels, x_query, Evidence.query_alone)

        def from_context(variables: Mapping[str, Tensor], x_query: Items) -> Answers:
            return self._infer(variables["x"], variables["y"], x_query, Evidence.context_alone)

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
        classes = self._classes(draw.device)
        own, rest = draw.integers(2**62, len(label), 1), draw.integers(2**62, len(label), n_others)
        query = classes.pick(own) if kind == "relabelled" else classes.pick_with(label, own)
        others = classes.pick_without(label, rest) if kind == "absent_class" else classes.pick(rest)
        picked = torch.cat([query, others], dim=1)
        shift = label - classes.labels[query]
        return classes.centres[picked], (classes.labels[picked] + shift) % self.n_labels

    def _infer(
        self,
        context: Items,
        labels: Int[Tensor, "batch n"],
        queries: Items,
        weigh: Callable[[Evidence], LogWeights],
    ) -> Answers:
        # Not every device has float64.
        x, x_query = (
            each.cpu().double() * math.hypot(1, self.noise) for each in (context, queries)
        )
        classes, n_items = ByLabel.of(self._classes(x.device)), x.shape[1] + x_query.shape[1]
        widest = max(self.n_classes, self.n_labels * max(self.dim, self.n_labels))
        size = max(1, _NUMBERS_AT_ONCE // (n_items * widest))
        parts = zip(*(each.split(size) for each in (x, labels.cpu().long(), x_query)), strict=True)
        weights = torch.cat([weigh(Evidence(classes, self.noise, *part)) for part in parts])
        if weights.isneginf().all(-1).any():
            raise ValueError(
                f"{self} never draws some of these contexts' labels, so they have no posterior. "
                "Draw the episodes from this task, and at the length that you need: cutting a "
                "context breaks its bursts."
            )
        return weights.log_softmax(-1).to(queries)

    @property
    def _burst(self) -> int:
        return max(self.burstiness, 1)

    def _bursty_share(self, kind: str) -> float:
        if kind == "usual":
            return self.bursty_fraction if self.burstiness else 0.0
        return float(kind != "absent_class")

    def _kind(self, draw: fl.Draw) -> str:
        return "usual" if draw.split == "train" else self.test_episodes

    def _classes(self, device: torch.device) -> Classes:
        options = (self.n_classes, self.n_labels, self.dim, self.exponent, self.class_seed)
        return on_device(make_classes, device, *options)
