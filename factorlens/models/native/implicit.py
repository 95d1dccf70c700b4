"""Mittal et al.'s implicit model: queries attend to the context directly."""

from typing import ClassVar

from factorlens.core.definition import Predictions
from factorlens.models.native.model import HookedModel, Tail
from factorlens.models.native.tokens import Layout, Tokens
from factorlens.models.nn.config import Sizes


class ImplicitModel(HookedModel):
    """One token an example, no positions, and no attention to any query."""

    kind = "implicit"
    _sizes: ClassVar[Sizes] = {
        "small": {"n_layers": 4, "d_model": 64, "n_heads": 4, "d_mlp": 128},
        "paper": {"n_layers": 8, "d_model": 256, "n_heads": 4, "d_mlp": 512},
    }

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        embedded = self.hook_embed(self.embed(tokens))
        return self.unembed(self._transform(embedded, self._tail(layout).mask, layout.first_query))

    def _tail(self, layout: Layout) -> Tail:
        is_context = layout.positions(self.embed.W_E.device) < layout.first_query
        return Tail(0, layout.n_query, is_context.expand(layout.n_tokens, -1))
