"""Classification by a hidden factor, from Fu et al."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

import factorlens as fl

SHAPES3D_FACTORS = {
    "floor_hue": 10,
    "wall_hue": 10,
    "object_hue": 10,
    "scale": 8,
    "shape": 4,
    "orientation": 15,
}
_ITEM_KINDS = ("one_hot", "code")
_MOST_ITEMS = 20_000_000  # the split lists every item
_BALANCED_BY_CHANCE = 10_000

FactorValues = Int[Tensor, "batch n n_factors"]


class _Tables(NamedTuple):
    sizes: Int[Tensor, " n_factors"]
    strides: Int[Tensor, " n_factors"]
    offsets: Int[Tensor, " n_factors"]
    train_items: Int[Tensor, " n_train"]
    test_items: Int[Tensor, " n_test"]
    phases: Float[Tensor, "n_values d_phase"]
    projection: Float[Tensor, "d_phase code_dim"]


class HiddenFactor(fl.Task):
    """Items have several factors. In each episode one of them decides the label.

    The latent `factor` says which, and `mapping` permutes that factor's values into labels. The
    fixed mapping is the identity. Test episodes use items that no other split has.

    Args:
        factor_sizes: How many values each factor has: a dict by name, or a list for the names
            `factor_0`, `factor_1` and so on. By default, the six factors of 3D Shapes.
        items: What the model sees. `"one_hot"` concatenates the factors' one-hots, and `"code"`
            is a fixed random nonlinear code of them.
        fixed_fraction: The share of training episodes with the fixed mapping: 1 for D_fix, 0 for
            D_rnd, 0.5 for both, or a function of the training step.
        test_fixed_fraction: The same share in validation and test episodes.
        n_context: The context length, or the shortest and the longest.
        held_out: The share of items kept for the test split. With 0, all splits share all items.
        code_dim: The length of a `"code"` item.
        item_seed: Fixes the code and the split of the items.
    """

    swap_together = (("factor", "mapping"),)
    # Validation episodes have training items and test mappings, as the paper's probes do.
    fit_split = "validation"
    training = fl.TrainingSettings(steps=8000, batch_size=32, schedule="constant")
    reference_name = "Bayes"

    def __init__(
        self,
        *,
        factor_sizes: Sequence[int] | Mapping[str, int] = SHAPES3D_FACTORS,
        items: str = "code",
        fixed_fraction: float | Callable[[int], float] = 0.5,
        test_fixed_fraction: float = 0.0,
        n_context: fl.ContextLength = 40,
        held_out: float = 0.2,
        code_dim: int = 32,
        item_seed: int = 0,
    ) -> None:
        if not isinstance(factor_sizes, Mapping):
            factor_sizes = {f"factor_{index}": size for index, size in enumerate(factor_sizes)}
        sizes = list(factor_sizes.values())
        if len(sizes) < 2 or min(sizes) < 2 or math.prod(sizes) > _MOST_ITEMS:
            raise ValueError(
                "factor_sizes needs two or more factors of two or more values, with at most "
                f"{_MOST_ITEMS:,} combinations; got {sizes}."
            )
        if items not in _ITEM_KINDS:
            raise ValueError(f"Unknown items {items!r}. Known: {', '.join(_ITEM_KINDS)}.")
        if not callable(fixed_fraction):
            _check_share("fixed_fraction", fixed_fraction)
        _check_share("test_fixed_fraction", test_fixed_fraction)
        if _check_share("held_out", held_out) == 1:
            raise ValueError("held_out must be below 1, or no item is left to train on.")
        self.factor_sizes, self.items, self.n_context = tuple(sizes), items, n_context
        self.fixed_fraction, self.test_fixed_fraction = fixed_fraction, test_fixed_fraction
        self.held_out, self.code_dim, self.item_seed = held_out, code_dim, item_seed
        self.n_labels = max(sizes)
        self.latents = {
            "factor": fl.Categorical(len(sizes)),
            "mapping": fl.Categorical(self.n_labels, shape=self.n_labels),
        }
        self.factors = {name: fl.Categorical(size) for name, size in factor_sizes.items()}
        self.x = fl.Continuous(sum(sizes) if items == "one_hot" else code_dim)
        self.y = fl.Categorical(self.n_labels)
        self._tables_by_device: dict[torch.device, _Tables] = {}

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        factor = draw.integers(len(self.factor_sizes), batch)
        values = torch.arange(self.n_labels, device=draw.device)
        is_random = draw.uniform(batch, 1) >= self._fixed_share(draw)
        shuffled = is_random & (values < self._tables(draw.device).sizes[factor, None])
        # Keys of 1 and above sort last and in order, so those values map to themselves.
        keys = torch.where(shuffled, draw.uniform(batch, self.n_labels), values + 1.0)
        return {"factor": factor, "mapping": keys.argsort(dim=-1)}

    def sample_inputs(
        self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw
    ) -> FactorValues:
        tables = self._tables(draw.device)
        pool = tables.test_items if draw.split == "test" else tables.train_items
        return pool[draw.integers(len(pool), *shape), None] // tables.strides % tables.sizes

    def g(self, x: FactorValues, latents: fl.Latents) -> Int[Tensor, "batch n"]:
        """The labels of items that are given by their factor values."""
        values = x.take_along_dim(latents["factor"][:, None, None], dim=-1)[..., 0]
        return latents["mapping"].gather(1, values)

    def render(self, x: FactorValues, draw: fl.Draw) -> Float[Tensor, "batch n d_x"]:
        tables = self._tables(x.device)
        one_hots = torch.zeros(*x.shape[:2], sum(self.factor_sizes), device=x.device)
        one_hots.scatter_(-1, x + tables.offsets, 1.0)
        if self.items == "one_hot":
            return one_hots
        return torch.sin(one_hots @ tables.phases) @ tables.projection

    def item_factors(self, x: FactorValues) -> dict[str, Int[Tensor, "batch n"]]:
        return dict(zip(self.factors, x.unbind(-1), strict=True))

    def extras(
        self, x: FactorValues, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> dict[str, Float[Tensor, " batch"]]:
        # The posterior needs the prior of the split and step that an episode came from.
        return {"fixed_fraction": torch.full((len(x),), self._fixed_share(draw), device=x.device)}

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """The exact probabilities of the factor, and of each value's label."""
        factor, mapping_given_factor = self._infer(episodes)
        return {
            "factor": factor,
            "mapping": torch.einsum("bf,bfvl->bvl", factor, mapping_given_factor),
        }

    def reference(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        """The log of the exact posterior predictive, for a learner who knows the item factors."""
        factor, mapping_given_factor = self._infer(episodes)
        queries = self._value_one_hots(episodes)[:, episodes.n_context :]
        return torch.einsum("bf,bqfv,bfvl->bql", factor, queries, mapping_given_factor).log()

    def context_free(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        return self.reference(episodes.without_context())

    def _infer(
        self, episodes: fl.Episodes
    ) -> tuple[Float[Tensor, "batch n_factors"], Float[Tensor, "batch n_factors value label"]]:
        """P(factor | context), and P(a value's label | factor, context)."""
        sizes = self._tables(episodes.device).sizes
        identity = torch.eye(self.n_labels, device=episodes.device)
        values = self._value_one_hots(episodes)[:, : episodes.n_context]
        seen = torch.einsum("bnfv,bnl->bfvl", values, identity[episodes.y_context]).clamp(max=1)
        exists = (torch.arange(self.n_labels, device=episodes.device) < sizes[:, None]).float()
        free_values, free_labels = exists - seen.sum(-1), exists - seen.sum(-2)
        # Negative where a value has two labels, a label two values, or a label is out of range.
        fits_random = (free_values >= 0).all(-1) & (free_labels >= 0).all(-1)
        fits_fixed = (seen <= identity).flatten(-2).all(-1)
        n_free = free_values.clamp(min=0).sum(-1)

        share = episodes.extras.get("fixed_fraction")
        if share is None:
            share = identity.new_full((len(episodes),), self.test_fixed_fraction)
        # n_free! of a factor's size! permutations agree with the context.
        agreeing = torch.lgamma(n_free + 1) - torch.lgamma(sizes + 1.0)
        log_random = (1 - share[:, None]).log() + agreeing + fits_random.float().log()
        log_fixed = share[:, None].log() + fits_fixed.float().log()
        log_factor = torch.logaddexp(log_random, log_fixed)
        if log_factor.isneginf().all(-1).any():
            raise ValueError("No factor and mapping explain some of these contexts' labels.")

        undecided = free_values[..., None] * free_labels[..., None, :]
        if_random = seen + undecided / n_free.clamp(min=1)[..., None, None]
        if_random = if_random + identity * (1 - exists)[:, :, None]
        is_fixed = (log_fixed - log_factor).exp().nan_to_num(0.0)[..., None, None]
        return log_factor.softmax(-1), is_fixed * identity + (1 - is_fixed) * if_random

    def _value_one_hots(self, episodes: fl.Episodes) -> Float[Tensor, "batch n n_factors value"]:
        values = torch.stack([episodes.factors[name] for name in self.factors], dim=-1)
        return F.one_hot(values, self.n_labels).float()

    def _fixed_share(self, draw: fl.Draw) -> float:
        if draw.split != "train":
            return float(self.test_fixed_fraction)
        if not callable(self.fixed_fraction):
            return float(self.fixed_fraction)
        if draw.step is None:
            raise ValueError(
                "fixed_fraction depends on the training step, so the train split needs one. Pass "
                "step= to sample, or use task.replace(fixed_fraction=<a number>)."
            )
        return _check_share(f"fixed_fraction({draw.step})", self.fixed_fraction(draw.step))

    def _tables(self, device: torch.device) -> _Tables:
        if device not in self._tables_by_device:
            # NumPy freezes RandomState's streams, so a saved model always finds the same items.
            state = np.random.RandomState(self.item_seed)
            sizes, d_phase = np.array(self.factor_sizes), 4 * self.code_dim
            phases = state.normal(size=(sizes.sum(), d_phase)) / math.sqrt(len(sizes))
            projection = state.normal(size=(d_phase, self.code_dim)) * math.sqrt(2 / d_phase)
            arrays = (
                sizes,
                sizes.prod() // sizes.cumprod(),
                sizes.cumsum() - sizes,
                *_split_items(self.factor_sizes, self.held_out, self.item_seed),
                phases.astype(np.float32),
                projection.astype(np.float32),
            )
            with torch.inference_mode(False):
                tables = _Tables(*(torch.from_numpy(array).to(device) for array in arrays))
            self._tables_by_device[device] = tables
        return self._tables_by_device[device]


def _split_items(
    sizes: Sequence[int], held_out: float, seed: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The training items and the test items, numbered in C order over the factors."""
    order = np.random.RandomState([seed, 1]).permutation(math.prod(sizes))
    n_test = min(math.ceil(round(held_out * len(order), 6)), len(order) - 1)
    if n_test == 0:
        return order, order
    if len(order) > _BALANCED_BY_CHANCE:
        return order[n_test:], order[:n_test]
    # In a small random split, a value that is rare in training is common in the test. Probes then
    # score far below chance. So keep taking the item whose values the test has least of.
    values = np.stack(np.unravel_index(order, tuple(sizes)), axis=-1)
    crowding = np.zeros(len(order))
    for _ in range(n_test):
        taken = crowding.argmin()
        shared = (values == values[taken]) @ np.array(sizes)
        # The square spreads pairs of values too. Whole numbers keep ties exact on any machine.
        crowding += shared * sum(sizes) ** 2 + shared**2
        crowding[taken] = np.inf
    return order[np.isfinite(crowding)], order[np.isinf(crowding)]


def _check_share(name: str, share: float) -> float:
    if not 0 <= share <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {share}.")
    return float(share)
