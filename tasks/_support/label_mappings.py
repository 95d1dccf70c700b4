"""What Fu et al.'s tasks share: labels that permute one factor's values, on a schedule."""

from collections.abc import Callable, Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .lookup import Lookup
from .options import check_count, check_share

DrawnItems = Int[Tensor, "batch n n_factors+1"]
"""Each item's factor values, and then its number."""

FixedFraction = float | Callable[[int], float]


class _Sizes(Lookup):
    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes: Int[Tensor, " n_factors"] = torch.tensor(sizes)


class MappedLabels(fl.Task):
    """A subclass draws and renders the items. With one factor, `mapping` is the only latent."""

    # Validation episodes have test mappings, as the paper's probes do.
    fit_split = "validation"
    reference_name = "Bayes"

    def __init__(
        self,
        factor_sizes: Mapping[str, int],
        fixed_fraction: FixedFraction,
        fixed_until: int | None,
        test_fixed_fraction: float,
    ) -> None:
        if not callable(fixed_fraction):
            check_share("fixed_fraction", fixed_fraction)
        if fixed_until is not None:
            check_count("fixed_until", fixed_until, at_least=0)
        if taken := {"factor", "mapping", "factors"} & set(factor_sizes):
            raise ValueError(f"A factor cannot be named {min(taken)!r}. Rename it.")
        self.fixed_fraction, self.fixed_until = fixed_fraction, fixed_until
        self.test_fixed_fraction = check_share("test_fixed_fraction", test_fixed_fraction)
        self.factor_sizes = tuple(factor_sizes.values())
        self._factor_sizes = _Sizes.shared(self.factor_sizes)
        self.n_labels = max(self.factor_sizes)
        self.factors = {name: fl.Categorical(size) for name, size in factor_sizes.items()}
        self.y = fl.Categorical(self.n_labels)
        self.latents = {"mapping": fl.Categorical(self.n_labels, shape=self.n_labels)}
        if len(factor_sizes) > 1:
            self.latents = {"factor": fl.Categorical(len(factor_sizes)), **self.latents}
        self.swap_together = (tuple(self.latents),)  # one entry of a permutation cannot change

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        factor = draw.integers(len(self.factor_sizes), batch)
        values = torch.arange(self.n_labels, device=draw.device)
        is_random = draw.uniform(batch, 1) >= self._fixed_share(draw)
        shuffled = is_random & (values < self._factor_sizes.on(draw.device).sizes[factor, None])
        # Keys of 1 and above sort last and in order, so those values map to themselves.
        keys = torch.where(shuffled, draw.uniform(batch, self.n_labels), values + 1.0)
        return self._declared(factor=factor, mapping=keys.argsort(dim=-1))

    def g(self, x: DrawnItems, latents: fl.Latents) -> Int[Tensor, "batch n"]:
        """The labels of items that are given by their factor values."""
        if "factor" in self.latents:
            x = x.take_along_dim(latents["factor"][:, None, None], dim=-1)
        return latents["mapping"].gather(1, x[..., 0])

    def item_factors(self, x: DrawnItems) -> dict[str, Int[Tensor, "batch n"]]:
        return {name: x[..., column] for column, name in enumerate(self.factors)}

    def extras(
        self, x: DrawnItems, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> dict[str, Tensor]:
        # The posterior needs the prior of the split and step that an episode came from.
        share = torch.full((len(x),), self._fixed_share(draw), device=x.device)
        return {"fixed_fraction": share, "items": x[..., -1]}

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """The exact probabilities of the factor, and of each value's label."""
        values = torch.arange(self.n_labels, device=episodes.device)
        factor, mapping = self._infer(episodes, values.expand(len(episodes), len(self.factors), -1))
        return self._declared(factor=factor, mapping=mapping)

    def reference(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        """The log of the exact posterior predictive, for a learner who knows the item factors."""
        return self._infer(episodes, self._values(episodes)[..., episodes.n_context :])[1].log()

    def context_free(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        return self.reference(episodes.without_context())

    def _infer(
        self, episodes: fl.Episodes, asked: Int[Tensor, "batch n_factors n"]
    ) -> tuple[Float[Tensor, "batch n_factors"], Float[Tensor, "batch n label"]]:
        """P(factor | context), and P(label | context) for items that have these values."""
        sizes = self._factor_sizes.on(episodes.device).sizes
        every = torch.arange(self.n_labels, device=episodes.device)
        values = self._values(episodes)[..., : episodes.n_context]
        labels = episodes.y_context[:, None].expand_as(values)
        unseen = values.new_full((*values.shape[:2], self.n_labels), -1)
        label_of, value_of = unseen.scatter(-1, values, labels), unseen.scatter(-1, labels, values)
        # It fails where a value has two labels, a label two values, or a label is out of range.
        agrees = (label_of.gather(-1, values) == labels) & (value_of.gather(-1, labels) == values)
        fits_random = (agrees & (labels < sizes[:, None])).all(-1)
        fits_fixed = (values == labels).all(-1)
        is_free = (value_of < 0) & (every < sizes[:, None])
        n_free = is_free.sum(-1).float()

        share = episodes.extras.get("fixed_fraction")
        if share is None:
            share = n_free.new_full((len(episodes),), self.test_fixed_fraction)
        # n_free! of a factor's size! permutations agree with the context.
        agreeing = torch.lgamma(n_free + 1) - torch.lgamma(sizes.float() + 1)
        log_random = (1 - share[:, None]).log() + agreeing + fits_random.float().log()
        log_fixed = share[:, None].log() + fits_fixed.float().log()
        log_factor = torch.logaddexp(log_random, log_fixed)
        if log_factor.isneginf().all(-1).any():
            raise ValueError("No factor and mapping explain some of these contexts' labels.")

        factor = log_factor.softmax(-1)
        is_fixed = (log_fixed - log_factor).exp().nan_to_num(0.0)
        if_fixed, if_random = (factor * is_fixed)[..., None], (factor * (1 - is_fixed))[..., None]
        # Each factor's weight goes to the value itself, to its known label, or to the free labels.
        known = label_of.gather(-1, asked).where(asked < sizes[:, None], asked)
        undecided = if_random * (known < 0) / n_free.clamp(min=1)[..., None]
        answers = undecided.mT @ is_free.float()
        answers.scatter_add_(-1, asked.mT, if_fixed.expand_as(asked).mT)
        answers.scatter_add_(-1, known.clamp(min=0).mT, (if_random * (known >= 0)).mT)
        return factor, answers

    def _numbers(self, episodes: fl.Episodes) -> Int[Tensor, "batch n"]:
        """Which items these are, the context's and then the queries'."""
        if "items" not in episodes.extras:
            raise ValueError("These episodes do not say which items they hold. Use task.sample.")
        numbers: Tensor = episodes.extras["items"]
        return numbers[:, -(episodes.n_context + episodes.n_query) :]  # the context may be cut off

    def _values(self, episodes: fl.Episodes) -> Int[Tensor, "batch n_factors n"]:
        return torch.stack([episodes.factors[name] for name in self.factors], dim=1)

    def _fixed_share(self, draw: fl.Draw) -> float:
        if draw.split != "train":
            return self.test_fixed_fraction
        share, step = self.fixed_fraction, draw.step
        if not callable(share) and self.fixed_until is None:
            return float(share)
        if step is None:
            raise ValueError(
                "The share of fixed mappings depends on the training step, so the train split "
                "needs one. Pass step= to sample. A latent pool needs a constant share."
            )
        if self.fixed_until is not None and step >= self.fixed_until:
            return 0.0
        return check_share(f"fixed_fraction({step})", share(step) if callable(share) else share)

    def _declared(self, **latents: Tensor) -> fl.Latents:
        return {name: latents[name] for name in self.latents}
