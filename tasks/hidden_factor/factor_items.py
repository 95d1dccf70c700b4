"""The items of `hidden_factor`: how they are split and drawn, and the two synthetic kinds."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

import factorlens as fl

from .._support.device_tables import on_device
from .._support.label_mappings import DrawnItems, numbered, pick

Numbers = NDArray[np.int64]

_MOST_ITEMS = 20_000_000  # the split lists every item
_BALANCED_BY_CHANCE = 10_000


class Items(ABC):
    """Numbered things with factor values."""

    factor_sizes: Mapping[str, int]
    x: fl.Continuous
    fingerprint: str | None = None

    @property
    def factor_values(self) -> Mapping[str, tuple[Any, ...]]:
        return {name: tuple(range(size)) for name, size in self.factor_sizes.items()}

    @abstractmethod
    def draw(self, shape: tuple[int, int], draw: fl.Draw) -> DrawnItems:
        """Test items in the test split, and otherwise training items."""

    @abstractmethod
    def render(self, drawn: DrawnItems) -> Float[Tensor, "batch n d_x"]:
        """What a model sees of them."""


class Grid(NamedTuple):
    """Every combination of factor values, numbered in C order."""

    sizes: Int[Tensor, " n_factors"]
    strides: Int[Tensor, " n_factors"]
    train: Int[Tensor, " n_train"]
    test: Int[Tensor, " n_test"]

    def values(self, numbers: Int[Tensor, "*n"]) -> Int[Tensor, "*n n_factors"]:
        return numbers[..., None] // self.strides % self.sizes


class _Code(NamedTuple):
    offsets: Int[Tensor, " n_factors"]
    phases: Float[Tensor, "n_values d_phase"]
    projection: Float[Tensor, "d_phase code_dim"]


class SyntheticItems(Items):
    """The factors' one-hots side by side or, with a `code_dim`, a random code of them."""

    def __init__(
        self, factor_sizes: Mapping[str, int], code_dim: int | None, held_out: float, seed: int
    ) -> None:
        self.factor_sizes, self._sizes = factor_sizes, tuple(factor_sizes.values())
        count_combinations(self._sizes)
        self._code_dim, self._held_out, self._seed = code_dim, held_out, seed
        self.x = fl.Continuous(code_dim or sum(self._sizes))

    def draw(self, shape: tuple[int, int], draw: fl.Draw) -> DrawnItems:
        grid = on_device(make_grid, draw.device, self._sizes, self._held_out, self._seed)
        if draw.split == "test" and self._why_no_test:
            raise ValueError(self._why_no_test)
        numbers = pick(grid.test if draw.split == "test" else grid.train, shape, draw)
        return numbered(grid.values(numbers), numbers)

    def render(self, drawn: DrawnItems) -> Float[Tensor, "batch n d_x"]:
        code = on_device(_make_code, drawn.device, self._sizes, self._code_dim or 1, self._seed)
        one_hots = torch.zeros(*drawn.shape[:2], sum(self._sizes), device=drawn.device)
        one_hots.scatter_(-1, drawn[..., : len(self._sizes)] + code.offsets, 1.0)
        if self._code_dim is None:
            return one_hots
        return torch.sin(one_hots @ code.phases) @ code.projection

    @cached_property
    def _why_no_test(self) -> str | None:
        grid = on_device(make_grid, torch.device("cpu"), self._sizes, self._held_out, self._seed)
        is_small = len(grid.test) <= _BALANCED_BY_CHANCE
        return why_no_test(grid.values(grid.test).numpy()) if is_small else None


def count_combinations(sizes: tuple[int, ...]) -> int:
    if (count := math.prod(sizes)) > _MOST_ITEMS:
        raise ValueError(
            f"factor_sizes may have at most {_MOST_ITEMS:,} combinations; got {sizes}."
        )
    return count


def make_grid(sizes: tuple[int, ...], held_out: float, seed: int) -> Grid:
    def values_of(numbers: Numbers) -> Numbers:
        return np.stack(np.unravel_index(numbers, sizes), axis=-1)

    train, test = split_items(math.prod(sizes), values_of, sizes, held_out, seed)
    strides = math.prod(sizes) // np.cumprod(sizes)
    return Grid(*map(torch.as_tensor, (sizes, strides, train, test)))


def split_items(
    n_items: int,
    values_of: Callable[[Numbers], Numbers],
    sizes: Sequence[int],
    held_out: float,
    seed: int,
) -> tuple[Numbers, Numbers]:
    """The numbers of the training items and of the test items."""
    # NumPy freezes RandomState's streams, so a saved model always finds the same items.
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


def _make_code(sizes: tuple[int, ...], code_dim: int, seed: int) -> _Code:
    state, d_phase = np.random.RandomState(seed), 4 * code_dim
    phases = state.normal(size=(sum(sizes), d_phase)) / math.sqrt(len(sizes))
    projection = state.normal(size=(d_phase, code_dim)) * math.sqrt(2 / d_phase)
    offsets = torch.as_tensor(np.cumsum(sizes) - sizes)
    return _Code(offsets, torch.as_tensor(phases).float(), torch.as_tensor(projection).float())
