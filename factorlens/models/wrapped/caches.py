"""Hugging Face caches that store nothing, so that a pass holds one layer's past at a time."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import DynamicCache

Heads = Float[Tensor, "batch head pos d_head"]


class Tap(DynamicCache):
    """Shows each layer's keys and values to a function."""

    def __init__(self, see: Callable[[int, Heads, Heads], None]) -> None:
        super().__init__()
        self._see = see

    def update(
        self, key_states: Heads, value_states: Heads, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Heads, Heads]:
        self._see(layer_idx, key_states, value_states)
        return key_states, value_states


class Replay(DynamicCache):
    """Asks a function for each layer's earlier keys and values."""

    def __init__(
        self, past_of: Callable[[int], tuple[Heads, Heads]], n_layers: int, n_tokens: int
    ) -> None:
        super().__init__()
        self._past_of = past_of
        placeholder = torch.zeros(1, 1, n_tokens, 1)  # the model sizes its mask by it
        for layer in range(n_layers):
            super().update(placeholder, placeholder, layer)

    def update(
        self, key_states: Heads, value_states: Heads, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Heads, Heads]:
        keys, values = self._past_of(layer_idx)
        return torch.cat([keys, key_states], dim=2), torch.cat([values, value_states], dim=2)
