"""The items of `hidden_factor`: how they are split and drawn, and the synthetic kinds.

They take random numbers from NumPy's `RandomState`, whose streams are frozen, so that a saved
model always finds the same items.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

import factorlens as fl

from .._support.label_mappings import DrawnItems
from .._support.lookup import Lookup
from .._support.options import check_count, check_width

Numbers = NDArray[np.int64]
Sizes = tuple[tuple[str, int], ...]
"""Each factor's name and its number of values."""

_MOST_ITEMS = 20_000_000  # the split lists every item
_BALANCED_BY_CHANCE = 10_000
_N_STYLES, _CLUTTER = 8192, 0.5


class Items(Lookup):
    """Numbered things with factor values. `factor_values` says what 0, 1, … stand for."""

    factor_values: Mapping[str, tuple[Any, ...]]
    x: fl.Continuous
    train: Int[Tensor, " n_train"]
    test: Int[Tensor, " n_test"]
    why_no_test: str | None = None

    def draw(self, shape: tuple[int, int], draw: fl.Draw) -> Int[Tensor, "batch n"]:
        """The numbers of test items in the test split, and otherwise of training items."""
        if draw.split == "test" and self.why_no_test:
            raise ValueError(self.why_no_test)
        pool = self.test if draw.split == "test" else self.train
        return pool[draw.integers(len(pool), *shape)]

    def values(self, numbers: Int[Tensor, "*n"]) -> Int[Tensor, "*n n_factors"]:
        raise NotImplementedError

    def render(self, drawn: DrawnItems) -> Float[Tensor, "batch n d_x"]:
        """What a model sees of them."""
        raise NotImplementedError


class Grid(Items):
    """Every combination of factor values, numbered in C order."""

    def __init__(self, factors: Sizes) -> None:
        self.factor_values = {name: tuple(range(size)) for name, size in factors}
        self.shape = tuple(size for _, size in factors)
        name = "The number of combinations of factor_sizes"
        self.count = check_count(name, math.prod(self.shape), at_most=_MOST_ITEMS)
        self.sizes = sizes = torch.tensor(self.shape)
        self.strides, self.offsets = self.count // sizes.cumprod(0), sizes.cumsum(0) - sizes

    def values(self, numbers: Int[Tensor, "*n"]) -> Int[Tensor, "*n n_factors"]:
        return numbers[..., None] // self.strides % self.sizes

    def split(self, held_out: float, seed: int) -> None:
        def values_of(numbers: Numbers) -> Numbers:
            return np.stack(np.unravel_index(numbers, self.shape), axis=-1)

        pools = split_items(self.count, values_of, self.shape, held_out, seed)
        self.train, self.test = map(torch.as_tensor, pools)


class CodedItems(Grid):
    """The factors' one-hots side by side or, with a `code_dim`, a random code of them."""

    def __init__(self, factors: Sizes, code_dim: int | None, held_out: float, seed: int) -> None:
        super().__init__(factors)
        self.split(held_out, seed)
        if len(self.test) <= _BALANCED_BY_CHANCE:
            self.why_no_test = why_no_test(self.values(self.test).numpy())
        self.code_dim, self.x = code_dim, fl.Continuous(code_dim or sum(self.shape))
        if code_dim:
            state, d_phase = np.random.RandomState(seed), 4 * code_dim
            phases = state.normal(size=(sum(self.shape), d_phase)) / math.sqrt(len(factors))
            projection = state.normal(size=(d_phase, code_dim)) * math.sqrt(2 / d_phase)
            self.phases, self.projection = _as_floats(phases), _as_floats(projection)

    def render(self, drawn: DrawnItems) -> Float[Tensor, "batch n d_x"]:
        one_hots = torch.zeros(*drawn.shape[:2], sum(self.shape), device=drawn.device)
        one_hots.scatter_(-1, drawn[..., : len(self.shape)] + self.offsets, 1.0)
        return torch.sin(one_hots @ self.phases) @ self.projection if self.code_dim else one_hots


class TangledItems(Grid):
    """Items whose factors no linear map can read, so that a model has to learn to.

    Each factor value has an axis, and an item is a combination of values in one of many styles.
    The style says which way each factor points along its value's axis, so every value has the same
    mean. It also adds clutter, in as many other dimensions. Styles are held out, not combinations.
    Without `signed`, the same items all point the same way.
    """

    def __init__(self, factors: Sizes, signed: bool, held_out: float, seed: int) -> None:
        super().__init__(factors)
        state, n_values = np.random.RandomState([seed, 2]), sum(self.shape)
        self.x = fl.Continuous(check_width("The length of x, 2 * sum(factor_sizes),", 2 * n_values))
        axes, triangle = np.linalg.qr(state.normal(size=(2 * n_values, 2 * n_values)))
        axes = (axes * np.sign(triangle.diagonal())).T  # libraries differ in the signs of a QR
        signs = 2 * state.randint(2, size=(_N_STYLES, len(factors))) - 1
        spread = _CLUTTER * math.sqrt(len(factors) / n_values)
        clutter = spread * state.normal(size=(_N_STYLES, n_values)) @ axes[n_values:]
        # So that x has a mean square of 1.
        scale = math.sqrt(2 * n_values / (len(factors) * (1 + _CLUTTER**2)))
        n_test = min(math.ceil(held_out * _N_STYLES), _N_STYLES - 1)
        self.train, self.test = torch.arange(n_test, _N_STYLES), torch.arange(n_test or _N_STYLES)
        self.directions = _as_floats(scale * axes[:n_values])
        self.signs = _as_floats(signs) if signed else None
        self.clutter = _as_floats(scale * clutter)

    def draw(self, shape: tuple[int, int], draw: fl.Draw) -> Int[Tensor, "batch n"]:
        styles = super().draw(shape, draw)
        return draw.integers(self.count, *shape) * _N_STYLES + styles

    def values(self, numbers: Int[Tensor, "*n"]) -> Int[Tensor, "*n n_factors"]:
        return super().values(numbers // _N_STYLES)

    def render(self, drawn: DrawnItems) -> Float[Tensor, "batch n d_x"]:
        styles = drawn[..., -1] % _N_STYLES
        parts = self.directions[drawn[..., :-1] + self.offsets]
        if self.signs is not None:
            parts = parts * self.signs[styles][..., None]
        return parts.sum(-2) + self.clutter[styles]


def split_items(
    n_items: int,
    values_of: Callable[[Numbers], Numbers],
    sizes: Sequence[int],
    held_out: float,
    seed: int,
) -> tuple[Numbers, Numbers]:
    """The numbers of the training items and of the test items."""
    order = np.random.RandomState([seed, 1]).permutation(n_items)
    n_test = min(math.ceil(round(held_out * n_items, 6)), n_items - 1)
    if n_test == 0:
        return order, order
    if n_items > _BALANCED_BY_CHANCE:
        return order[n_test:], order[:n_test]
    # In a small random split, a value that is rare in training is common in the test. Probes then
    # score far below chance. So keep taking the item whose values the test has least of.
    values, crowding = values_of(order), np.zeros(n_items)
    for _ in range(n_test):
        taken = crowding.argmin()
        shared = (values == values[taken]) @ np.array(sizes)
        # The square spreads pairs of values too. Whole numbers keep ties exact on any machine.
        crowding += shared * sum(sizes) ** 2 + shared**2
        crowding[taken] = np.inf
    return order[np.isfinite(crowding)], order[np.isinf(crowding)]


def why_no_test(test_values: Numbers) -> str | None:
    for first, second in itertools.combinations(test_values.T.tolist(), 2):
        if len({*zip(first, second, strict=True)}) == len({*first}) == len({*second}):
            return (
                f"On the {len(test_values)} held-out items, two factors group the items alike, so "
                "no test context can tell which is hidden, and copying answers most queries. Use "
                "more factors or values, another held_out or item_seed, or split='validation'."
            )
    return None


def _as_floats(values: NDArray[Any]) -> Float[Tensor, "..."]:
    return torch.as_tensor(values).float()
