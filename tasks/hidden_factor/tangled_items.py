"""Items whose factors no linear map can read, so that a model has to learn to."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .._support.device_tables import on_device
from .._support.label_mappings import DrawnItems, numbered, pick
from .._support.options import check_width
from .factor_items import Items, count_combinations

_N_STYLES = 8192
_CLUTTER = 0.5


class _Tables(NamedTuple):
    sizes: Int[Tensor, " n_factors"]
    strides: Int[Tensor, " n_factors"]
    offsets: Int[Tensor, " n_factors"]
    directions: Float[Tensor, "n_values d_x"]
    signs: Float[Tensor, "n_styles n_factors"]
    clutter: Float[Tensor, "n_styles d_x"]
    train: Int[Tensor, " n_train"]
    test: Int[Tensor, " n_test"]


class TangledItems(Items):
    """Each factor value has an axis, and an item is a combination of values in one of many styles.

    The style says which way each factor points along its value's axis, so every value has the same
    mean. It also adds clutter, in as many other dimensions. Styles are held out, not combinations.
    Without `signed`, the same items all point the same way.
    """

    def __init__(
        self, factor_sizes: Mapping[str, int], signed: bool, held_out: float, seed: int
    ) -> None:
        self.factor_sizes, self._signed = factor_sizes, signed
        sizes = tuple(factor_sizes.values())
        self._n_combinations, self._options = count_combinations(sizes), (sizes, held_out, seed)
        self.x = fl.Continuous(
            check_width("The length of x, 2 * sum(factor_sizes),", 2 * sum(sizes))
        )

    def draw(self, shape: tuple[int, int], draw: fl.Draw) -> DrawnItems:
        tables = on_device(_make_tables, draw.device, *self._options)
        styles = pick(tables.test if draw.split == "test" else tables.train, shape, draw)
        combinations = draw.integers(self._n_combinations, *shape)
        values = combinations[..., None] // tables.strides % tables.sizes
        return numbered(values, combinations * _N_STYLES + styles)

    def render(self, drawn: DrawnItems) -> Float[Tensor, "batch n d_x"]:
        tables = on_device(_make_tables, drawn.device, *self._options)
        styles = drawn[..., -1] % _N_STYLES
        parts = tables.directions[drawn[..., :-1] + tables.offsets]
        if self._signed:
            parts = parts * tables.signs[styles][..., None]
        return parts.sum(-2) + tables.clutter[styles]


def _make_tables(sizes: tuple[int, ...], held_out: float, seed: int) -> _Tables:
    # NumPy freezes RandomState's streams, so a saved model always finds the same items.
    state, n_values = np.random.RandomState([seed, 2]), sum(sizes)
    axes, triangle = np.linalg.qr(state.normal(size=(2 * n_values, 2 * n_values)))
    axes = (axes * np.sign(triangle.diagonal())).T  # libraries differ in the signs of a QR
    signs = 2 * state.randint(2, size=(_N_STYLES, len(sizes))) - 1
    spread = _CLUTTER * math.sqrt(len(sizes) / n_values)
    clutter = spread * state.normal(size=(_N_STYLES, n_values)) @ axes[n_values:]
    scale = math.sqrt(2 * n_values / (len(sizes) * (1 + _CLUTTER**2)))  # x has a mean square of 1
    n_test, styles = min(math.ceil(held_out * _N_STYLES), _N_STYLES - 1), torch.arange(_N_STYLES)
    return _Tables(
        sizes=torch.tensor(sizes),
        strides=torch.as_tensor(math.prod(sizes) // np.cumprod(sizes)),
        offsets=torch.as_tensor(np.cumsum(sizes) - sizes),
        directions=torch.as_tensor(scale * axes[:n_values]).float(),
        signs=torch.as_tensor(signs).float(),
        clutter=torch.as_tensor(scale * clutter).float(),
        train=styles[n_test:],
        test=styles[:n_test] if n_test else styles,
    )
