"""Fu et al.'s model: GPT-2 over x₁, y₁, x₂, y₂, …"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from factorlens.core.checks import check_positive
from factorlens.models.base import HookedModel, Predictions
from factorlens.models.config import ModelConfig
from factorlens.models.layers import PosEmbed, Unembed
from factorlens.models.lens import HookPoint
from factorlens.models.tokens import Layout, Tokens


@dataclass(kw_only=True)
class GPT2Config(ModelConfig):
    """Here `max_context` sizes the position table, and defaults to the task's longest context.

    Attributes:
        pos_init_std: The scale of the initial position embeddings. Large ones help a small model
            to find the token before a label.
    """

    max_context: int
    act_fn: str = "gelu_new"
    pos_init_std: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("pos_init_std", self.pos_init_std, or_zero=True)

    @property
    def n_ctx(self) -> int:
        return 2 * self.max_context + 1


class GPT2Model(HookedModel):
    """Causal, with learned positions. Every query stands directly after the context."""

    kind = "gpt2"
    causal = True
    config_class = GPT2Config
    sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {"n_layers": 4, "d_model": 64, "n_heads": 4, "d_mlp": 128, "pos_init_std": 0.5},
        "paper": {"n_layers": 12, "d_model": 128, "n_heads": 4, "d_mlp": 512},
    }
    cfg: GPT2Config

    def _add_parts(self, generator: torch.Generator) -> None:
        cfg = self.cfg
        self.pos_embed = PosEmbed(cfg.n_ctx, cfg.d_model, cfg.pos_init_std, generator)
        self.hook_pos_embed = HookPoint()
        self.unembed = Unembed(cfg.d_model, self.task.y.width, generator)

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        src, first_query = layout.positions(tokens.device), layout.first_query
        dest = src[:, None]
        mask = (src == dest) | ((src < dest) & (src < first_query))
        embedded = self.hook_embed(self.embed(tokens))
        positions = self.hook_pos_embed(self.pos_embed(src.clamp(max=first_query), len(tokens)))
        resid = self._transform(embedded + positions, mask)
        at_inputs = torch.cat([resid[:, :first_query:2], resid[:, first_query:]], dim=1)
        predictions: Predictions = self.unembed(at_inputs)
        return predictions
