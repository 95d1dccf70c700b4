"""Fu et al.'s model: GPT-2 over x₁, y₁, x₂, y₂, …"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from factorlens.core.checks import check_positive
from factorlens.core.episodes import length_range
from factorlens.core.task import Task
from factorlens.models.native.causal import CausalConfig, CausalModel, causal_mask
from factorlens.models.network import Predictions, Tail
from factorlens.models.nn.layers import PosEmbed, Residual
from factorlens.models.nn.lens import HookPoint
from factorlens.models.nn.tokens import Layout, Tokens


@dataclass(kw_only=True)
class GPT2Config(CausalConfig):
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

    @classmethod
    def fill_in(
        cls, task: Task, preset: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        return with_max_context(task, super().fill_in(task, preset, overrides))


class GPT2Model(CausalModel):
    """Causal, with learned positions."""

    kind = "gpt2"
    _config_class = GPT2Config
    _sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {"n_layers": 4, "d_model": 64, "n_heads": 4, "d_mlp": 128, "pos_init_std": 0.5},
        "paper": {"n_layers": 12, "d_model": 128, "n_heads": 4, "d_mlp": 512},
    }
    cfg: GPT2Config

    def _add_parts(self, generator: torch.Generator) -> None:
        cfg = self.cfg
        self.pos_embed = PosEmbed(cfg.n_ctx, cfg.d_model, cfg.pos_init_std, generator)
        self.hook_pos_embed = HookPoint()
        super()._add_parts(generator)

    def _final_states(self, tokens: Tokens, layout: Layout) -> Residual:
        places = layout.positions(tokens.device).clamp(max=layout.first_query)
        embedded = self.hook_embed(self.embed(tokens))
        positions = self.hook_pos_embed(self.pos_embed(places, len(tokens)))
        return self._transform(embedded + positions, causal_mask(layout, tokens.device))

    def _tail(self, layout: Layout) -> Tail:
        return Tail(0, layout.first_query, causal_mask(layout, self.device))

    def _answer(self, tail: Residual, queries: Tokens) -> Predictions:
        predictions: Predictions = self.unembed(tail)
        return predictions


def with_max_context(task: Task, fields: Mapping[str, Any]) -> dict[str, Any]:
    given = fields.get("max_context")
    return {
        **fields,
        "max_context": length_range(task.n_context).longest if given is None else given,
    }
