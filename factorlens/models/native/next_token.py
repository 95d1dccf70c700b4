"""A plain language model over a sequence task's symbols."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from factorlens.core.checks import check_name, check_positive
from factorlens.core.episodes import Episodes
from factorlens.core.sequences import SequenceTask
from factorlens.core.site import ALL_TOKENS
from factorlens.core.task import Task
from factorlens.models.base import HookedModel
from factorlens.models.native.gpt2 import with_max_context
from factorlens.models.network import Predictions, RolesAndItems, Tail
from factorlens.models.nn.config import ModelConfig
from factorlens.models.nn.layers import Embed, PosEmbed, Residual, SymbolEmbed, Unembed
from factorlens.models.nn.lens import HookPoint
from factorlens.models.nn.tokens import Layout, Tokenizer, Tokens

Symbols = Int[Tensor, "batch pos"]

POSITIONS = ("learned", "rotary", "none")


@dataclass(kw_only=True)
class NextTokenConfig(ModelConfig):
    """With learned positions, `max_context` sizes their table, by default for the task's longest.

    Attributes:
        positions: `"learned"`, `"rotary"` or `"none"`.
        pos_init_std: The scale of the initial learned positions.
    """

    positions: str = "learned"
    pos_init_std: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name("kind of positions", self.positions, POSITIONS)
        check_positive("pos_init_std", self.pos_init_std, or_zero=True)
        if self.is_rotary and self.d_head % 2:
            raise ValueError(
                f"Rotary positions turn pairs of coordinates, but d_head is {self.d_head}. Make "
                "it even."
            )

    @property
    def is_rotary(self) -> bool:
        return self.positions == "rotary"

    @classmethod
    def fill_in(
        cls, task: Task, preset: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        if not isinstance(task, SequenceTask):
            raise ValueError(
                f"The next_token model reads token sequences, and {type(task).__name__} is no "
                "SequenceTask. For a causal model of examples, use gpt2."
            )
        fields = super().fill_in(task, preset, overrides)
        is_learned = fields.get("positions", cls.positions) == "learned"
        return with_max_context(task, fields) if is_learned else fields


class SymbolTokenizer(Tokenizer):
    """The tokens are `episodes.x`, as integers."""

    def encode(self, episodes: Episodes, *, check_values: bool) -> Symbols:
        tokens = episodes.x
        self.x.check_shape("episodes.x", tokens, tokens.shape[:2])
        if check_values:
            self.x.check_values("episodes.x", tokens)
        return tokens

    def read_layout(self, tokens: Symbols) -> Layout:
        """The last token is the query."""
        if tokens.ndim != 2 or not tokens.numel():
            raise ValueError(f"Tokens must have shape [batch, pos], but got {list(tokens.shape)}.")
        self.x.check_values("The token tensor", tokens)
        return Layout(tokens.shape[1] - 1, 1, interleaved=False)


class NextTokenModel(HookedModel):
    """One token a symbol, causal attention, and a prediction at every position."""

    kind = "next_token"
    causal = True
    _config_class = NextTokenConfig
    _sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {"n_layers": 2, "d_model": 64, "n_heads": 4, "d_mlp": 128},
        "paper": {"n_layers": 4, "d_model": 64, "n_heads": 1, "d_head": 8, "d_mlp": 256},
    }
    cfg: NextTokenConfig

    def _make_tokenizer(self) -> Tokenizer:
        return SymbolTokenizer(self.task.x, self.task.y, interleaved=False, latents={})

    def _make_embed(self, generator: torch.Generator) -> Embed:
        return SymbolEmbed(0, [self.task.x], self.cfg.d_model, generator)

    def _add_parts(self, generator: torch.Generator) -> None:
        cfg = self.cfg
        if cfg.positions == "learned":
            assert cfg.max_context is not None
            self.pos_embed = PosEmbed(cfg.max_context + 1, cfg.d_model, cfg.pos_init_std, generator)
            self.hook_pos_embed = HookPoint()
        self.unembed = Unembed(cfg.d_model, self.task.y.width, generator)

    def _compute(self, tokens: Symbols, layout: Layout) -> Predictions:
        self._check_context(layout.n_tokens - 1)  # a query is part of the next one's context
        resid = self.hook_embed(self.embed(tokens))
        if self.cfg.positions == "learned":
            places = layout.positions(tokens.device)
            resid = resid + self.hook_pos_embed(self.pos_embed(places, len(tokens)))
        return self._answer(self._transform(resid, _mask(layout, tokens.device)), tokens)

    def _tail(self, layout: Layout) -> Tail:
        return Tail(0, layout.first_query, _mask(layout, self.device))

    def _answer(self, tail: Residual, queries: Tokens) -> Predictions:
        predictions: Predictions = self.unembed(tail)
        return predictions

    def _position_axis(self, hook: str, layout: Layout) -> RolesAndItems:
        return {**layout.roles, ALL_TOKENS: range(layout.n_tokens)}, layout.items


def _mask(layout: Layout, device: torch.device) -> Bool[Tensor, "dest src"]:
    places = layout.positions(device)
    return places <= places[:, None]
