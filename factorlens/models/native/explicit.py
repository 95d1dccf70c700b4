"""Mittal et al.'s explicit models: all that a query learns of the context passes one vector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.batch import NO_ITEM
from factorlens.core.checks import check_count, check_positive
from factorlens.core.episodes import Episodes
from factorlens.core.site import Site
from factorlens.core.task import Task
from factorlens.core.variables import Variable
from factorlens.models.base import HookedModel
from factorlens.models.native.latent_head import LatentHead, declared_latents
from factorlens.models.network import Predictions, RolesAndItems, Tail
from factorlens.models.nn.blocks import make_blocks
from factorlens.models.nn.config import ModelConfig
from factorlens.models.nn.layers import Embed, HiddenLayer, LayerNorm, Unembed
from factorlens.models.nn.lens import HookPoint
from factorlens.models.nn.observers import through
from factorlens.models.nn.tokens import N_FLAGS, UNLABELLED_FLAG, Layout, Tokens

Bottleneck = Float[Tensor, "batch 1 d_model"]
Queries = Float[Tensor, "batch feature n_query"]

SMALL_ENCODER = {"n_layers": 2, "d_model": 64, "n_heads": 4, "d_mlp": 128}
PAPER_ENCODER = {"n_layers": 4, "d_model": 256, "n_heads": 4, "d_mlp": 512}


@dataclass(kw_only=True)
class BottleneckConfig(ModelConfig):
    """What any model with a bottleneck can be told about the latents.

    Attributes:
        known_latent: The bottleneck is a linear map of the true latents, and there is no encoder.
        auxiliary_weight: The weight of a loss for predicting the latents linearly from the
            bottleneck. Mittal et al. use 1.
    """

    known_latent: bool = False
    auxiliary_weight: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.known_latent, bool):
            raise TypeError(f"known_latent must be True or False, got {self.known_latent!r}.")
        if self.known_latent:
            self.n_layers = 0
        super().__post_init__()
        check_positive("auxiliary_weight", self.auxiliary_weight, or_zero=True)

    @property
    def _fewest_layers(self) -> int:
        return 0 if self.known_latent else 1


@dataclass(kw_only=True)
class ExplicitConfig(BottleneckConfig):
    """The configuration of an explicit model that learns its predictor.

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

    predictor_reads_bottleneck_as_token: ClassVar[bool] = False
    cfg: BottleneckConfig
    _kept: list[Bottleneck] | None = None  # for the auxiliary loss; a hook could not be compiled

    def _make_predictor(self, x: Variable, d_out: int, generator: torch.Generator) -> nn.Module:
        raise NotImplementedError

    def _add_parts(self, generator: torch.Generator) -> None:
        self.hook_bottleneck = HookPoint()  # [batch, 1, d_model]
        self.predictor = self._make_predictor(self.task.x, self.task.y.width, generator)
        if self.cfg.auxiliary_weight:
            latents = declared_latents(self.task, "auxiliary_weight", skip_opaque=True)
            self.auxiliary = LatentHead(self.cfg.d_model, latents, generator)

    def _latents_told(self) -> Mapping[str, Variable]:
        return declared_latents(self.task, "known_latent") if self.cfg.known_latent else {}

    def _check_latents(self, task: Task) -> None:
        has_head = any(isinstance(part, LatentHead) for part in self.modules())
        if (has_head or self.cfg.known_latent) and task.latents != self.task.latents:
            raise ValueError(
                f"The model is built around the latents {self.task.latents}, but {task} has "
                f"{task.latents}. Make the model for this task."
            )

    def _training_pass(self, episodes: Episodes) -> tuple[Predictions, Float[Tensor, ""] | float]:
        if not self.cfg.auxiliary_weight:
            return super()._training_pass(episodes)
        kept: list[Bottleneck] = []
        self._kept = kept
        try:
            predictions = super()._training_pass(episodes)[0]
        finally:
            self._kept = None
        loss = self.auxiliary.loss(kept[-1], episodes.latents)
        return predictions, self.cfg.auxiliary_weight * loss

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        context, queries = tokens.split([layout.first_query, layout.n_query], dim=-1)
        # A query without its x: its flag's embedding is the learned readout token.
        readout = queries[:, :, :1].clone()
        readout[:, : N_FLAGS + self._tokenizer.x.width + self._tokenizer.y.width] = 0
        readout[:, UNLABELLED_FLAG] = 1
        embedded = self.hook_embed(self.embed(torch.cat([context, readout], dim=-1)))
        if self.cfg.known_latent:
            summary = embedded[:, -1:]
        else:
            summary = self._transform(embedded, None, layout.first_query)
        return self._answer(summary, queries)

    def _tail(self, layout: Layout) -> Tail | None:
        """The context reads the readout token, which is harmless only in the last block."""
        if self.cfg.known_latent:
            return None
        return Tail(self.cfg.n_layers - 1, layout.first_query, None)

    def _answer(self, tail: Bottleneck, queries: Tokens) -> Predictions:
        bottleneck = through(self.hook_bottleneck, tail)
        if self._kept is not None:
            self._kept.append(bottleneck)
        flag_and_x = queries.narrow(1, UNLABELLED_FLAG, 1 + self._tokenizer.x.width)
        return self._predict(bottleneck, flag_and_x)

    def _predict(self, bottleneck: Bottleneck, queries: Queries) -> Predictions:
        predictions: Predictions = self.predictor(bottleneck, queries)
        return predictions

    def _position_axis(self, hook: str, layout: Layout) -> RolesAndItems:
        context, queries = layout.items[: layout.n_context], layout.items[layout.n_context :]
        if hook == "hook_bottleneck":
            return {"readout": [0]}, [NO_ITEM]
        if not hook.startswith("predictor."):
            roles = {"readout": [len(context)], "x": context, "y": context}
            return roles, [*context, NO_ITEM]
        if self.predictor_reads_bottleneck_as_token:
            roles = {"query": [*range(1, len(queries) + 1)], "readout": [0]}
            return roles, [NO_ITEM, *queries]
        return {"query": range(len(queries))}, queries

    def default_sites(self) -> list[Site]:
        return [*super().default_sites(), Site("hook_bottleneck")]


class ExplicitMLPModel(ExplicitModel):
    kind = "explicit_mlp"
    _config_class = ExplicitMLPConfig
    _sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {**SMALL_ENCODER, "predictor_layers": 3, "d_predictor": 128},
        "paper": {**PAPER_ENCODER, "predictor_layers": 3, "d_predictor": 512},
    }
    cfg: ExplicitMLPConfig

    def _make_predictor(self, x: Variable, d_out: int, generator: torch.Generator) -> nn.Module:
        return MLPPredictor(self.cfg, x, d_out, generator)


class ExplicitTransformerModel(ExplicitModel):
    kind = "explicit_transformer"
    _config_class = ExplicitConfig
    predictor_reads_bottleneck_as_token = True
    _sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {**SMALL_ENCODER, "predictor_layers": 2},
        "paper": {**PAPER_ENCODER, "predictor_layers": 4},
    }
    cfg: ExplicitConfig

    def _make_predictor(self, x: Variable, d_out: int, generator: torch.Generator) -> nn.Module:
        return TransformerPredictor(self.cfg, x, d_out, generator)
