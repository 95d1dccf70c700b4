"""Mittal et al.'s implicit model: queries attend to the context directly."""

from typing import Any, ClassVar

import torch
from jaxtyping import Bool
from torch import Tensor

from factorlens.models.base import HookedModel
from factorlens.models.network import Predictions, Tail
from factorlens.models.nn.layers import Residual, Unembed
from factorlens.models.nn.tokens import Layout, Tokens


class ImplicitModel(HookedModel):
    """One token an example, no positions, and no attention to any query."""

    kind = "implicit"
    _sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {"n_layers": 4, "d_model": 64, "n_heads": 4, "d_mlp": 128},
        "paper": {"n_layers": 8, "d_model": 256, "n_heads": 4, "d_mlp": 512},
    }

    def _add_parts(self, generator: torch.Generator) -> None:
        self.unembed = Unembed(self.cfg.d_model, self.task.y.width, generator)

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        embedded = self.hook_embed(self.embed(tokens))
        resid = self._transform(embedded, _mask(layout, tokens.device), layout.first_query)
        return self._answer(resid, tokens[:, :, layout.first_query :])

    def _tail(self, layout: Layout) -> Tail:
        return Tail(0, layout.first_query, _mask(layout, self.device))

    def _answer(self, tail: Residual, queries: Tokens) -> Predictions:
        predictions: Predictions = self.unembed(tail)
        return predictions


def _mask(layout: Layout, device: torch.device) -> Bool[Tensor, "dest src"]:
    is_context = layout.positions(device) < layout.first_query
    return is_context.expand(layout.n_tokens, -1)
