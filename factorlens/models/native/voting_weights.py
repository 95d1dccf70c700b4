"""The weights of Fu et al.'s Proposition 5.3, arranged to be exact in float32.

A factor survives if, among the examples so far, equal values and equal labels coincide. A label
gets a vote for each example that has it and each surviving factor on which that example matches
the query. Appendix E cannot be built as printed; `docs/construction.md` says why.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.models.nn.tokens import N_FLAGS

N_LAYERS = 3
WORD_BITS = 16  # sums of signed 16-bit words stay far inside float32's 24 exact bits

Weights = dict[str, Float[Tensor, "..."]]


@dataclass(frozen=True)
class Construction:
    factor_sizes: Sequence[int]
    n_labels: int
    max_context: int

    @property
    def n_factors(self) -> int:
        return len(self.factor_sizes)

    @property
    def n_words(self) -> int:
        return max(1, math.ceil(self.max_context / WORD_BITS))

    @cached_property
    def slices(self) -> dict[str, slice]:
        widths = {
            "factors": sum(self.factor_sizes),
            "label": self.n_labels,
            "position": 2 * self.max_context + 1,
            "copied_factors": sum(self.factor_sizes),
            "difference": self.n_factors * self.n_words,
            "mismatch": self.n_factors,
            "factor_votes": self.n_factors * self.n_labels,
            "total_mismatch": self.n_factors,
            "survives": self.n_factors,
            "votes": self.n_labels,
        }
        ends = zip(widths.items(), accumulate(widths.values()), strict=True)
        return {name: slice(end - width, end) for (name, width), end in ends}

    @property
    def dimensions(self) -> dict[str, int]:
        widest = max(self.factor_sizes) + self.n_labels
        return {
            "n_layers": N_LAYERS,
            "d_model": self.slices["votes"].stop,
            "n_heads": self.n_factors + 1,
            "d_head": max(self.max_context, widest, self.n_factors, self.n_words),
            "d_mlp": self.n_factors * max(2 * self.n_words, self.n_labels + 1),
        }

    def write(self, weights: Weights) -> None:
        """Set a model's parameters, by their names, in place."""
        for weight in weights.values():
            weight.zero_()
        told = torch.cat([self._reader("factors"), self._reader("label")], dim=1)
        weights["embed.W_E"][N_FLAGS:] = told.T
        weights["pos_embed.W_pos"][:] = self._reader("position").T
        weights["unembed.W_U"][:] = self._reader("votes")
        for layer, write_layer in enumerate((self._copy, self._compare, self._vote)):
            prefix = f"blocks.{layer}."
            own = {n.rpartition(".")[2]: w for n, w in weights.items() if n.startswith(prefix)}
            write_layer(own)

    def _copy(self, block: Weights) -> None:
        """Each label token takes the factors of the item before it."""
        position = self._reader("position")
        pairs = zip(self._by_value("factors"), self._by_value("copied_factors"), strict=True)
        for head, (source, target) in enumerate(pairs):
            _set_head(block, head, position[:, 1::2], position[:, :-1:2], source, target)

    def _compare(self, block: Weights) -> None:
        """Sum (same value - same label) * 2^example. That is zero only if every term is."""
        label, example = self._reader("label"), torch.arange(self.max_context)
        code = torch.zeros(self.max_context, self.n_words)
        code[example, example // WORD_BITS] = 2.0 ** (example % WORD_BITS)
        coded = self._reader("position")[:, 1::2] @ code
        difference = self._reader("difference")
        pairs = zip(
            self._by_value("copied_factors"), difference.split(self.n_words, 1), strict=True
        )
        for head, (value, target) in enumerate(pairs):
            query, key = torch.cat([value, label], dim=1), torch.cat([value, -label], dim=1)
            _set_head(block, head, query, key, coded, target)
        mismatch = self._reader("mismatch").repeat_interleave(self.n_words, dim=1)
        _set_mlp(block, torch.cat([difference, -difference], dim=1), mismatch.repeat(1, 2))

    def _vote(self, block: Weights) -> None:
        """Collect each factor's votes, and drop those of any factor with a mismatch."""
        factor_votes, total = self._reader("factor_votes"), self._reader("total_mismatch")
        targets = factor_votes.split(self.n_labels, dim=1)
        queries, keys = self._by_value("factors"), self._by_value("copied_factors")
        for head, (query, key, target) in enumerate(zip(queries, keys, targets, strict=True)):
            _set_head(block, head, query, key, self._reader("label"), target)
        nothing, last = total[:, :0], self.n_factors
        _set_head(block, last, nothing, nothing, self._reader("mismatch"), total)
        block["b_Q"][last, 0] = block["b_K"][last, 0] = 1.0  # every score is 1

        # One mismatch outweighs the most votes that a label can have.
        gated = factor_votes - self.max_context * total.repeat_interleave(self.n_labels, dim=1)
        votes = self._reader("votes").repeat(1, self.n_factors)
        inputs = torch.cat([-total, gated], dim=1)
        _set_mlp(block, inputs, torch.cat([self._reader("survives"), votes], dim=1))
        block["b_in"][: self.n_factors] = 1.0

    def _reader(self, name: str) -> Float[Tensor, "d_model width"]:
        """The matrix that takes a slice out of the residual stream. Its transpose writes there."""
        return torch.eye(self.slices["votes"].stop)[:, self.slices[name]]

    def _by_value(self, name: str) -> Sequence[Float[Tensor, "d_model size"]]:
        return list(self._reader(name).split(list(self.factor_sizes), dim=1))


def _set_head(
    block: Weights,
    head: int,
    query: Float[Tensor, "d_model qk"],
    key: Float[Tensor, "d_model qk"],
    source: Float[Tensor, "d_model v"],
    target: Float[Tensor, "d_model v"],
) -> None:
    for name, matrix in (("W_Q", query), ("W_K", key), ("W_V", source)):
        block[name][head, :, : matrix.shape[1]] = matrix
    block["W_O"][head, : target.shape[1]] = target.T


def _set_mlp(
    block: Weights, inputs: Float[Tensor, "d_model units"], targets: Float[Tensor, "d_model units"]
) -> None:
    block["W_in"][:, : inputs.shape[1]] = inputs
    block["W_out"][: targets.shape[1]] = targets.T
