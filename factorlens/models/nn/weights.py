"""HookedTransformer's views of the weights, stacked over `blocks`."""

from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.models.nn.config import ModelConfig
from factorlens.models.nn.lens import FactoredMatrix


def _stacked(path: str) -> Any:
    def read(model: "StackedWeights") -> Float[Tensor, "layer ..."]:
        if path.startswith("mlp") and model.cfg.attn_only:
            raise ValueError(f"This model is attn_only, so it has no {path}.")
        return torch.stack([attrgetter(path)(block) for block in model.blocks])

    return property(read, doc=f"`{path}` of every block, on a new first axis.")


class StackedWeights:
    cfg: ModelConfig
    blocks: nn.ModuleList

    W_Q = _stacked("attn.W_Q")
    W_K = _stacked("attn.W_K")
    W_V = _stacked("attn.W_V")
    W_O = _stacked("attn.W_O")
    W_in = _stacked("mlp.W_in")
    W_out = _stacked("mlp.W_out")
    b_Q = _stacked("attn.b_Q")
    b_K = _stacked("attn.b_K")
    b_V = _stacked("attn.b_V")
    b_O = _stacked("attn.b_O")
    b_in = _stacked("mlp.b_in")
    b_out = _stacked("mlp.b_out")
    W_E = property(attrgetter("embed.W_E"))
    W_pos = property(attrgetter("pos_embed.W_pos"))
    W_U = property(attrgetter("unembed.W_U"))
    b_U = property(attrgetter("unembed.b_U"))

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases before a block or, with `mlp_input`, before its MLP."""
        if not 0 <= layer + mlp_input <= self.cfg.n_layers or layer < 0:
            raise ValueError(f"layer={layer} is outside this model's {self.cfg.n_layers} blocks.")
        total: Tensor = self.b_O[: layer + mlp_input].sum(0)
        if include_mlp_biases and not self.cfg.attn_only:
            total = total + self.b_out[:layer].sum(0)
        return total

    def all_head_labels(self) -> list[str]:
        layers, heads = range(self.cfg.n_layers), range(self.cfg.n_heads)
        return [f"L{layer}H{head}" for layer in layers for head in heads]
