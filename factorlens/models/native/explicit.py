"""Mittal et al.'s explicit models: all that a query learns of the context passes one vector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Generator, Tensor, nn

from factorlens.core.batch import NO_ITEM
from factorlens.core.definition import Predictions
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import seeded_generator
from factorlens.core.site import Site
from factorlens.core.task import Task
from factorlens.core.variables import Categorical, Latents, Variable
from factorlens.models.native.model import (
    HookedModel,
    Loss,
    RolesAndItems,
    Tail,
    UnavailableVariantError,
)
from factorlens.models.native.tokens import N_FLAGS, UNLABELLED_FLAG, Layout, Tokenizer, Tokens
from factorlens.models.nn.blocks import (
    Block,
    Blocks,
    Embed,
    HiddenLayer,
    LayerNorm,
    Unembed,
    VariableHead,
)
from factorlens.models.nn.config import ModelConfig, Sizes
from factorlens.models.nn.lens import HookPoint, through

Bottleneck = Float[Tensor, "batch 1 d_model"]
Queries = Float[Tensor, "batch feature n_query"]

_SMALL_ENCODER = {"n_layers": 2, "d_model": 64, "n_heads": 4, "d_mlp": 128}
_PAPER_ENCODER = {"n_layers": 4, "d_model": 256, "n_heads": 4, "d_mlp": 512}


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

    @property
    def _has_blocks(self) -> bool:
        return not self.known_latent


@dataclass(kw_only=True)
class ExplicitConfig(BottleneckConfig):
    """`predictor_layers` counts the predictor's blocks, or its hidden layers if it is an MLP."""

    predictor_layers: int


@dataclass(kw_only=True)
class ExplicitMLPConfig(ExplicitConfig):
    """`d_predictor` is the width of the predictor's hidden layers."""

    d_predictor: int


class LatentHead(VariableHead):
    """A linear reading of the task's latents from the bottleneck."""

    def __init__(self, d_in: int, latents: Mapping[str, Variable], generator: Generator) -> None:
        super().__init__(d_in, latents, generator)
        self.hook_latents = HookPoint()  # [batch, 1, the latents' widths]

    def read(self, bottleneck: Bottleneck) -> dict[str, Float[Tensor, "batch width"]]:
        return self.by_name(self.hook_latents(self(bottleneck))[:, 0])


def _declared_latents(
    task: Task, variant: str, *, skip_opaque: bool = False
) -> dict[str, Variable]:
    """The latents that have coordinates. `variant` is what needs them, for the error."""
    latents = {name: each for name, each in task.latents.items() if isinstance(each, Variable)}
    reason = task.why_no_latents
    if reason is None and (not latents or (len(latents) < len(task.latents) and not skip_opaque)):
        opaque = [name for name in task.latents if name not in latents]
        reason = f"{opaque[0]!r} is opaque" if opaque else "it declares none"
    if reason:
        raise UnavailableVariantError(
            f"{variant} needs the values of {type(task).__name__}'s latents, but {reason}."
        )
    return latents


class ExplicitModel(HookedModel):
    """`blocks` encode the context and a readout token, whose output is the bottleneck."""

    cfg: BottleneckConfig

    def _make_predictor(self, generator: Generator) -> nn.Module:
        raise NotImplementedError

    def _make_tokenizer(self) -> Tokenizer:
        told = _declared_latents(self.task, "known_latent") if self.cfg.known_latent else {}
        return Tokenizer(self.task.x, self.task.y, interleaved=False, latents=told)

    def _add_parts(self, generator: Generator) -> None:
        self.hook_bottleneck = HookPoint()  # [batch, 1, d_model]
        self.predictor = self._make_predictor(generator)
        if self.cfg.auxiliary_weight:
            latents = _declared_latents(self.task, "auxiliary_weight", skip_opaque=True)
            self.auxiliary = LatentHead(self.cfg.d_model, latents, generator)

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
        return None if self.cfg.known_latent else Tail(self.cfg.n_layers - 1, 1, None)

    def _answer(self, tail: Bottleneck, queries: Tokens) -> Predictions:
        self._keep(bottleneck=(bottleneck := through(self.hook_bottleneck, tail)))
        flag_and_x = queries.narrow(1, UNLABELLED_FLAG, 1 + self._tokenizer.x.width)
        return self._predict(bottleneck, flag_and_x)

    def _predict(self, bottleneck: Bottleneck, queries: Queries) -> Predictions:
        predictions: Predictions = self.predictor(bottleneck, queries)
        return predictions

    def _extra_loss(self, kept: Mapping[str, Any], episodes: Episodes) -> Loss:
        """The mean over all components of all latents."""
        if not self.cfg.auxiliary_weight:
            return 0.0
        found, latents = self.auxiliary.read(kept["bottleneck"]), self.auxiliary.variables
        sums = [v.size * v.loss(found[n], episodes.latents[n]).mean() for n, v in latents.items()]
        n_components = sum(each.size for each in latents.values())
        return self.cfg.auxiliary_weight * (torch.stack(sums).sum() / n_components)

    def _built_around(self, task: Task) -> Mapping[str, object]:
        has_head = any(isinstance(part, LatentHead) for part in self.modules())
        return dict(sorted(task.latents.items())) if has_head or self.cfg.known_latent else {}

    def _position_axis(self, hook: str, layout: Layout) -> RolesAndItems:
        context, queries = layout.items[: layout.n_context], layout.items[layout.n_context :]
        if not hook.startswith(("hook_bottleneck", "predictor.")):
            return {"readout": [len(context)], "x": context, "y": context}, [*context, NO_ITEM]
        if hook == "hook_bottleneck" or isinstance(self, KnownDecoderModel):
            return {"readout": [0]}, [NO_ITEM]
        if isinstance(self, ExplicitTransformerModel):
            return {"query": range(1, len(queries) + 1), "readout": [0]}, [NO_ITEM, *queries]
        return {"query": range(len(queries))}, queries

    def default_sites(self) -> list[Site]:
        return [*super().default_sites(), Site("hook_bottleneck")]


class MLPPredictor(nn.Module):
    """An MLP of the bottleneck and the query, side by side."""

    def __init__(self, cfg: ExplicitMLPConfig, task: Task, generator: Generator) -> None:
        super().__init__()
        self.embed = Embed(1, [task.x], cfg.d_model, generator)
        self.hook_embed = HookPoint()
        d_inputs = [2 * cfg.d_model] + [cfg.d_predictor] * (cfg.predictor_layers - 1)
        layers = (HiddenLayer(d_in, cfg.d_predictor, cfg.act_fn, generator) for d_in in d_inputs)
        self.layers = nn.Sequential(*layers)
        self.unembed = Unembed(cfg.d_predictor, task.y.width, generator)

    def forward(self, bottleneck: Bottleneck, queries: Queries) -> Predictions:
        embedded = self.hook_embed(self.embed(queries))
        return self.unembed(self.layers(torch.cat([bottleneck.expand_as(embedded), embedded], -1)))


class ExplicitMLPModel(ExplicitModel):
    kind = "explicit_mlp"
    _config_class = ExplicitMLPConfig
    _sizes: ClassVar[Sizes] = {
        "small": {**_SMALL_ENCODER, "predictor_layers": 3, "d_predictor": 128},
        "paper": {**_PAPER_ENCODER, "predictor_layers": 3, "d_predictor": 512},
    }
    cfg: ExplicitMLPConfig

    def _make_predictor(self, generator: Generator) -> nn.Module:
        return MLPPredictor(self.cfg, self.task, generator)


class TransformerPredictor(nn.Module):
    """The bottleneck is the first token. Each query attends to it and to itself."""

    def __init__(self, cfg: ExplicitConfig, task: Task, generator: Generator) -> None:
        super().__init__()
        self.embed = Embed(1, [task.x], cfg.d_model, generator)
        self.hook_embed = HookPoint()
        self.blocks = Blocks(Block(cfg, generator) for _ in range(cfg.predictor_layers))
        self.ln_final = LayerNorm(cfg)
        self.unembed = Unembed(cfg.d_model, task.y.width, generator)

    def forward(self, bottleneck: Bottleneck, queries: Queries) -> Predictions:
        resid = self.hook_embed(torch.cat([bottleneck, self.embed(queries)], dim=1))
        src = torch.arange(resid.shape[1], device=resid.device)
        resid = self.ln_final(self.blocks(resid, (src == src[:, None]) | (src == 0)))
        return self.unembed(resid[:, 1:])


class ExplicitTransformerModel(ExplicitModel):
    kind = "explicit_transformer"
    _config_class = ExplicitConfig
    _sizes: ClassVar[Sizes] = {
        "small": {**_SMALL_ENCODER, "predictor_layers": 2},
        "paper": {**_PAPER_ENCODER, "predictor_layers": 4},
    }
    cfg: ExplicitConfig

    def _make_predictor(self, generator: Generator) -> nn.Module:
        return TransformerPredictor(self.cfg, self.task, generator)


class KnownDecoder(nn.Module):
    """A linear map of the bottleneck stands in for the latents."""

    def __init__(self, d_model: int, task: Task, generator: Generator) -> None:
        super().__init__()
        self.head = LatentHead(d_model, _declared_latents(task, "known_decoder"), generator)

    def forward(
        self, bottleneck: Bottleneck, queries: Queries, task: Task
    ) -> tuple[Predictions, Latents]:
        latents = {}
        for name, prediction in self.head.read(bottleneck).items():
            values = (variable := self.head.variables[name]).unflatten(prediction)
            latents[name] = values.softmax(-1) if isinstance(variable, Categorical) else values
        with torch.autocast(queries.device.type, enabled=False):
            x = task.x.unflatten(task.x.from_standard(queries[:, 1:].mT))
            x = x.argmax(-1) if isinstance(task.x, Categorical) else x
            return task.y.to_standard(task.decode(x, latents)), latents


class KnownDecoderModel(ExplicitModel):
    """It only has to infer: the task's own g makes its predictions."""

    kind = "known_decoder"
    _config_class = BottleneckConfig
    _sizes: ClassVar[Sizes] = {"small": _SMALL_ENCODER, "paper": _PAPER_ENCODER}

    def _make_predictor(self, generator: Generator) -> nn.Module:
        decoder = KnownDecoder(self.cfg.d_model, self.task, generator)
        _check_gradient(decoder, self.task, self.cfg.d_model)
        return decoder

    def _predict(self, bottleneck: Bottleneck, queries: Queries) -> Predictions:
        # Not a task of the predictor's own, because training may give the model another.
        decoded: tuple[Predictions, Latents] = self.predictor(bottleneck, queries, self.task)
        self._keep(latents=decoded[1])
        return decoded[0]

    def _training_pass(self, episodes: Episodes) -> tuple[Predictions, Loss]:
        predictions, kept = self._keeping(episodes)
        auxiliary = self._extra_loss(kept, episodes)
        if (own := self.task.decoder_loss(kept["latents"], episodes)) is None:
            return predictions, auxiliary
        predictions = predictions.detach()  # training adds their loss, which this one replaces
        return predictions, auxiliary + own - self.task.loss(predictions, episodes)


@torch.inference_mode(False)
@torch.enable_grad()
def _check_gradient(decoder: KnownDecoder, task: Task, d_model: int) -> None:
    """A g that rounds or looks values up would train without an error, and learn nothing."""
    x = task.sample(16, n_query=4, split="validation", seed=0).x_query
    queries = nn.functional.pad(task.x.to_standard(task.x.encode(x)), (1, 0), value=1.0).mT
    bottleneck = torch.randn(16, 1, d_model, generator=seeded_generator(0)).requires_grad_()
    try:
        predictions, _ = decoder(bottleneck, queries, task)
    except NotImplementedError as error:
        raise UnavailableVariantError(f"known_decoder needs a differentiable g: {error}.") from None
    if predictions.shape != (16, 4, task.y.width):
        raise ValueError(
            f"{type(task).__name__}.decode must return [batch, n, {task.y.width}], but gave "
            f"{list(predictions.shape)} for 16 episodes of 4 inputs."
        )
    gradient = None
    if predictions.requires_grad:
        (gradient,) = torch.autograd.grad(predictions.square().sum(), bottleneck, allow_unused=True)
    if gradient is None or not gradient.any() or not gradient.isfinite().all():
        raise UnavailableVariantError(
            f"known_decoder needs a differentiable g, but {type(task).__name__}'s has no finite "
            "gradient in its latents. A task can give a smooth one as decode(x, latents)."
        )
