"""Mittal et al.'s explicit models: all that a query learns of the context passes one vector."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.checks import check_count
from factorlens.core.protocol import NO_ITEM
from factorlens.core.site import Site
from factorlens.core.variables import Variable
from factorlens.models.base import HookedModel, PositionAxis, Predictions
from factorlens.models.blocks import make_blocks
from factorlens.models.config import ModelConfig
from factorlens.models.layers import Embed, HiddenLayer, LayerNorm, Unembed
from factorlens.models.lens import HookPoint
from factorlens.models.observers import through
from factorlens.models.tokens import UNLABELLED_FLAG, Layout, Tokens

Bottleneck = Float[Tensor, "batch 1 d_model"]
Queries = Float[Tensor, "batch feature n_query"]

_SMALL_ENCODER = {"n_layers": 2, "d_model": 64, "n_heads": 4, "d_mlp": 128}
_PAPER_ENCODER = {"n_layers": 4, "d_model": 256, "n_heads": 4, "d_mlp": 512}


@dataclass(kw_only=True)
class ExplicitConfig(ModelConfig):
    """An explicit model's configuration.

    Attributes:
        predictor_layers: The predictor's blocks, or its hidden layers if it is an MLP.
    """

    predictor_layers: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("predictor_layers", self.predictor_layers)


@dataclass(kw_only=True)
class ExplicitMLPConfig(ExplicitConfig):
    """The configuration of `explicit_mlp`.

    Attributes:
        d_predictor: The width of the predictor's hidden layers.
    """

    d_predictor: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("d_predictor", self.d_predictor)


class MLPPredictor(nn.Module):
    """An MLP of the bottleneck and the query, side by side."""

    def __init__(
        self, cfg: ExplicitMLPConfig, x: Variable, d_out: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.embed = Embed(1, [x], cfg.d_model, generator)
        self.hook_embed = HookPoint()
        d_inputs = [2 * cfg.d_model] + [cfg.d_predictor] * (cfg.predictor_layers - 1)
        self.layers = nn.Sequential(
            *(HiddenLayer(d_in, cfg.d_predictor, cfg.act_fn, generator) for d_in in d_inputs)
        )
        self.unembed = Unembed(cfg.d_predictor, d_out, generator)

    def forward(self, bottleneck: Bottleneck, queries: Queries) -> Predictions:
        embedded = self.hook_embed(self.embed(queries))
        inputs = torch.cat([bottleneck.expand_as(embedded), embedded], dim=-1)
        predictions: Predictions = self.unembed(self.layers(inputs))
        return predictions


class TransformerPredictor(nn.Module):
    """The bottleneck is the first token. Each query attends to it and to itself."""

    def __init__(
        self, cfg: ExplicitConfig, x: Variable, d_out: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.embed = Embed(1, [x], cfg.d_model, generator)
        self.hook_embed = HookPoint()
        self.blocks = make_blocks(cfg.predictor_layers, cfg, generator)
        self.ln_final = LayerNorm(cfg)
        self.unembed = Unembed(cfg.d_model, d_out, generator)

    def forward(self, bottleneck: Bottleneck, queries: Queries) -> Predictions:
        resid = self.hook_embed(torch.cat([bottleneck, self.embed(queries)], dim=1))
        src = torch.arange(resid.shape[1], device=resid.device)
        resid = self.ln_final(self.blocks(resid, (src == src[:, None]) | (src == 0)))
        predictions: Predictions = self.unembed(resid[:, 1:])
        return predictions


class ExplicitModel(HookedModel):
    """`blocks` encode the context and a readout token, whose output is the bottleneck."""

    predictor_reads_bottleneck_as_token: ClassVar[bool]

    def _make_predictor(self, x: Variable, d_out: int, generator: torch.Generator) -> nn.Module:
        raise NotImplementedError

    def _add_parts(self, generator: torch.Generator) -> None:
        self.hook_bottleneck = HookPoint()  # [batch, 1, d_model]
        self.predictor = self._make_predictor(self.task.x, self.task.y.width, generator)

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        context, queries = tokens.split([layout.first_query, layout.n_query], dim=-1)
        # A blank query: its flag's embedding is the learned readout token.
        readout = torch.zeros_like(queries[:, :, :1])
        readout[:, UNLABELLED_FLAG] = 1
        embedded = self.hook_embed(self.embed(torch.cat([context, readout], dim=-1)))
        bottleneck = through(self.hook_bottleneck, self._transform(embedded, None)[:, -1:])
        flag_and_x = queries.narrow(1, UNLABELLED_FLAG, 1 + self._tokenizer.x.width)
        predictions: Predictions = self.predictor(bottleneck, flag_and_x)
        return predictions

    def _position_axis(self, hook: str, layout: Layout) -> PositionAxis:
        context, queries = layout.items[: layout.n_context], layout.items[layout.n_context :]
        if hook == "hook_bottleneck":
            return PositionAxis({"readout": [0]}, [NO_ITEM])
        if not hook.startswith("predictor."):
            roles = {"readout": [len(context)], "x": context, "y": context}
            return PositionAxis(roles, [*context, NO_ITEM])
        if self.predictor_reads_bottleneck_as_token:
            roles = {"query": [*range(1, len(queries) + 1)], "readout": [0]}
            return PositionAxis(roles, [NO_ITEM, *queries])
        return PositionAxis({"query": range(len(queries))}, queries)

    def default_sites(self) -> list[Site]:
        return [*super().default_sites(), Site("hook_bottleneck")]


class ExplicitMLPModel(ExplicitModel):
    kind = "explicit_mlp"
    config_class = ExplicitMLPConfig
    predictor_reads_bottleneck_as_token = False
    sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {**_SMALL_ENCODER, "predictor_layers": 3, "d_predictor": 128},
        "paper": {**_PAPER_ENCODER, "predictor_layers": 3, "d_predictor": 512},
    }
    cfg: ExplicitMLPConfig

    def _make_predictor(self, x: Variable, d_out: int, generator: torch.Generator) -> nn.Module:
        return MLPPredictor(self.cfg, x, d_out, generator)


class ExplicitTransformerModel(ExplicitModel):
    kind = "explicit_transformer"
    config_class = ExplicitConfig
    predictor_reads_bottleneck_as_token = True
    sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {**_SMALL_ENCODER, "predictor_layers": 2},
        "paper": {**_PAPER_ENCODER, "predictor_layers": 4},
    }
    cfg: ExplicitConfig

    def _make_predictor(self, x: Variable, d_out: int, generator: torch.Generator) -> nn.Module:
        return TransformerPredictor(self.cfg, x, d_out, generator)
