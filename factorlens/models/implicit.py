"""Mittal et al.'s implicit model: queries attend to the context directly."""

from typing import Any, ClassVar

import torch

from factorlens.models.base import HookedModel, Predictions
from factorlens.models.layers import Unembed
from factorlens.models.tokens import Layout, Tokens


class ImplicitModel(HookedModel):
    """One token an example, no positions, and no attention to any query."""

    kind = "implicit"
    sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {"n_layers": 4, "d_model": 64, "n_heads": 4, "d_mlp": 128},
        "paper": {"n_layers": 8, "d_model": 256, "n_heads": 4, "d_mlp": 512},
    }

    def _add_parts(self, generator: torch.Generator) -> None:
        self.unembed = Unembed(self.cfg.d_model, self.task.y.width, generator)

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        is_context = layout.positions(tokens.device) < layout.first_query
        mask = is_context.expand(layout.n_tokens, -1)
        resid = self._transform(self.hook_embed(self.embed(tokens)), mask, layout.first_query)
        predictions: Predictions = self.unembed(resid)
        return predictions
