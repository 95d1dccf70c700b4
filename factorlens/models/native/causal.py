"""Models that read in order: Fu et al.'s GPT-2 and LSTM over examples, and a language model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Generator, nn

from factorlens.core.checks import check_name
from factorlens.core.definition import Predictions
from factorlens.core.episodes import Episodes, length_range
from factorlens.core.sequences import SequenceTask
from factorlens.core.site import ALL_TOKENS, Site
from factorlens.core.task import Task
from factorlens.core.variables import Variable
from factorlens.models.native.model import (
    HookedModel,
    Loss,
    RolesAndItems,
    Tail,
    UnavailableVariantError,
)
from factorlens.models.native.tokens import Layout, SymbolTokenizer, Tokenizer, Tokens
from factorlens.models.nn.blocks import Mixer, PosEmbed, Residual, VariableHead
from factorlens.models.nn.config import AttentionFreeConfig, Fields, ModelConfig, Sizes
from factorlens.models.nn.lens import HookPoint, is_observed, through

POSITIONS = ("learned", "rotary", "none")


@dataclass(kw_only=True)
class CausalConfig(ModelConfig):
    """What a causal model can be taught besides the labels.

    Attributes:
        auxiliary_weight: The weight of a loss for predicting `auxiliary_targets` linearly, from
            wherever labels are predicted. Fu et al.'s later paper uses 0.1.
        auxiliary_targets: Names of latents and item factors. By default, all of them.
    """

    auxiliary_weight: float = 0.0
    auxiliary_targets: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (targets := self.auxiliary_targets) is not None:
            self.auxiliary_targets = (targets,) if isinstance(targets, str) else tuple(targets)
            if not (self.auxiliary_weight and self.auxiliary_targets):
                raise ValueError(
                    "auxiliary_targets needs at least one name, and an auxiliary_weight above 0."
                )


class CausalModel(HookedModel):
    """It reads x₁, y₁, x₂, y₂, … and predicts at every x. Every query follows the context."""

    causal = True
    cfg: CausalConfig

    def _add_parts(self, generator: Generator) -> None:
        super()._add_parts(generator)
        if self.cfg.auxiliary_weight:
            self.auxiliary = VariableHead(self.cfg.d_model, self._targets(self.task), generator)

    def _at_inputs(self, states: Residual, layout: Layout) -> Predictions:
        first_query = layout.first_query
        states = torch.cat([states[:, :first_query:2], states[:, first_query:]], dim=1)
        self._keep(states=states)
        return self.unembed(states)

    def _extra_loss(self, kept: Mapping[str, Any], episodes: Episodes) -> Loss:
        """The mean over the item factors, plus the mean over the latents."""
        if not self.cfg.auxiliary_weight:
            return 0.0
        head, episodes, of_factors, of_latents = self.auxiliary, episodes.to(self.device), [], []
        for name, found in head.by_name(head(kept["states"])).items():
            variable = head.variables[name]
            if name in episodes.factors:
                of_factors.append(variable.loss(found, episodes.factors[name]).mean())
            elif name in episodes.latents:
                repeated = episodes.latents[name][:, None].expand(*found.shape[:2], *variable.shape)
                of_latents.append(variable.loss(found, repeated).mean())
            else:
                raise ValueError(f"The auxiliary loss needs {name!r}, which the episodes lack.")
        means = [torch.stack(group).mean() for group in (of_factors, of_latents) if group]
        return self.cfg.auxiliary_weight * torch.stack(means).sum()

    def _built_around(self, task: Task) -> Mapping[str, object]:
        return self._targets(task) if self.cfg.auxiliary_weight else {}

    def _targets(self, task: Task) -> dict[str, Variable]:
        declared = {**({} if task.why_no_latents else task.latents), **task.factors}
        offered = {name: each for name, each in declared.items() if isinstance(each, Variable)}
        if not offered:
            raise UnavailableVariantError(
                f"auxiliary_weight needs latents with coordinates or item factors, and "
                f"{type(task).__name__} has neither."
            )
        for name in (names := self.cfg.auxiliary_targets or offered):
            check_name("auxiliary target", name, offered)
        return {name: offered[name] for name in names}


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

    @property
    def n_ctx(self) -> int:
        return 2 * self.max_context + 1

    @classmethod
    def fill_in(cls, task: Task, preset: Fields, overrides: Fields) -> Fields:
        return with_max_context(task, super().fill_in(task, preset, overrides))


def with_max_context(task: Task, fields: Fields) -> Fields:
    given, longest = fields.get("max_context"), length_range(task.n_context).longest
    return {**fields, "max_context": longest if given is None else given}


class GPT2Model(CausalModel):
    """With learned positions."""

    kind = "gpt2"
    _config_class = GPT2Config
    _sizes: ClassVar[Sizes] = {
        "small": {"n_layers": 4, "d_model": 64, "n_heads": 4, "d_mlp": 128, "pos_init_std": 0.5},
        "paper": {"n_layers": 12, "d_model": 128, "n_heads": 4, "d_mlp": 512},
    }
    cfg: GPT2Config

    def _add_parts(self, generator: Generator) -> None:
        cfg = self.cfg
        self.pos_embed = PosEmbed(cfg.n_ctx, cfg.d_model, cfg.pos_init_std, generator)
        self.hook_pos_embed = HookPoint()
        super()._add_parts(generator)

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        places = layout.positions(tokens.device).clamp(max=layout.first_query)
        resid = self.hook_embed(self.embed(tokens))
        resid = resid + self.hook_pos_embed(self.pos_embed(places, len(tokens)))
        return self._at_inputs(self._transform(resid, self._tail(layout).mask), layout)

    def _tail(self, layout: Layout) -> Tail:
        """A token sees itself and the context before it, and never another query."""
        src = layout.positions(self.embed.W_E.device)
        dest = src[:, None]
        return Tail(0, layout.n_query, (src == dest) | ((src < dest) & (src < layout.first_query)))


@dataclass(kw_only=True)
class LSTMConfig(AttentionFreeConfig, CausalConfig):
    """`n_layers` layers of `d_model` units."""


class LSTMLayer(Mixer):
    """Hooks change what the layers above read, and not this layer's own later steps."""

    def __init__(self, d_model: int, generator: Generator) -> None:
        super().__init__()
        # Built on the meta device, because torch would initialise it from global random state.
        self.lstm = nn.LSTM(d_model, d_model, batch_first=True, device="meta")
        self.lstm.to_empty(device="cpu")
        with torch.no_grad():
            for name, parameter in self.lstm.named_parameters():
                std = 0.0 if name.startswith("bias") else d_model**-0.5
                parameter.copy_(std * torch.randn(parameter.shape, generator=generator))
                if name.startswith("bias_ih"):
                    parameter[d_model : 2 * d_model] = 1.0  # the forget gate starts open
        self.hook_cell = HookPoint()  # [batch, pos, d_model]
        self.hook_hidden = HookPoint()

    def forward(self, x: Residual, first_query: int) -> Residual:
        """Each query takes one step from the context's last state. Ablated, no token has a past."""
        n_context = first_query if self.ablation is None else 0
        hidden = cell = x.new_zeros(len(x), 1, x.shape[-1])
        outputs, gates, cells = [], [], []
        weight, bias = self.lstm.get_parameter("weight_ih_l0"), self.lstm.bias_ih_l0
        if n_context and self._can_fuse(x.device) and not is_observed(self.hook_cell):
            # Autocast would give cuDNN float16, whose gradients underflow without scaling.
            with torch.autocast(x.device.type, enabled=False):
                context, (hidden, cell) = self.lstm(x[:, :n_context].to(weight.dtype))
            outputs, hidden, cell = [context], hidden.transpose(0, 1), cell.transpose(0, 1)
            x, n_context = x[:, n_context:], 0
        inputs = F.linear(x, weight, bias)  # type: ignore[arg-type]
        for step in inputs.split([1] * n_context + [x.shape[1] - n_context], dim=1):
            recurrent = F.linear(hidden, self.lstm.weight_hh_l0, self.lstm.bias_hh_l0)  # type: ignore[arg-type]
            write, keep, content, read = (step + recurrent).chunk(4, dim=-1)
            gate, cell = read.sigmoid(), keep.sigmoid() * cell + write.sigmoid() * content.tanh()
            hidden = gate * cell.tanh()
            gates.append(gate)
            cells.append(cell)
        stepped = torch.cat(gates, dim=1) * through(self.hook_cell, torch.cat(cells, dim=1)).tanh()
        return through(self.hook_hidden, torch.cat([*outputs, stepped], dim=1))

    def _can_fuse(self, device: torch.device) -> bool:
        if device.type == "cuda":
            return self.lstm.training  # cuDNN has no backward pass in eval mode
        return device.type == "cpu" and not torch.is_autocast_enabled("cpu")


class LSTMModel(CausalModel):
    """Stacked layers, with no residual stream."""

    kind = "lstm"
    _config_class = LSTMConfig
    _sizes: ClassVar[Sizes] = {
        "small": {"n_layers": 2, "d_model": 128},
        "paper": {"n_layers": 6, "d_model": 512},  # the paper says only that it is the wider model
    }

    def _make_blocks(self, generator: Generator) -> nn.ModuleList:
        cfg = self.cfg
        return nn.ModuleList(LSTMLayer(cfg.d_model, generator) for _ in range(cfg.n_layers))

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        states = self.hook_embed(self.embed(tokens))
        for layer in self.blocks:
            states = layer(states, layout.first_query)
        return self._at_inputs(self.ln_final(states.to(self.embed.W_E.dtype)), layout)

    def _training_pass(self, episodes: Episodes) -> tuple[Predictions, Loss]:
        """In train mode, whose only effect here is that cuDNN can be used."""
        was_training = self.blocks.training
        self.blocks.train()
        try:
            return super()._training_pass(episodes)
        finally:
            self.blocks.train(was_training)

    def default_sites(self) -> list[Site]:
        return [Site(f"blocks.{layer}.hook_hidden") for layer in range(self.cfg.n_layers)]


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
        if self.is_rotary and self.d_head % 2:
            raise ValueError(
                f"Rotary positions turn pairs of coordinates, but d_head is {self.d_head}. Make "
                "it even."
            )

    @property
    def is_rotary(self) -> bool:
        return self.positions == "rotary"

    @classmethod
    def fill_in(cls, task: Task, preset: Fields, overrides: Fields) -> Fields:
        if not isinstance(task, SequenceTask):
            raise ValueError(
                f"The next_token model reads token sequences, and {type(task).__name__} is no "
                "SequenceTask. For a causal model of examples, use gpt2."
            )
        fields = super().fill_in(task, preset, overrides)
        is_learned = fields.get("positions", cls.positions) == "learned"
        return with_max_context(task, fields) if is_learned else fields


class NextTokenModel(HookedModel):
    """One token for each symbol of a sequence task, and a prediction at every position."""

    kind = "next_token"
    causal = True
    _config_class = NextTokenConfig
    _sizes: ClassVar[Sizes] = {
        "small": {"n_layers": 2, "d_model": 64, "n_heads": 4, "d_mlp": 128},
        "paper": {"n_layers": 4, "d_model": 64, "n_heads": 1, "d_head": 8, "d_mlp": 256},
    }
    cfg: NextTokenConfig

    def _make_tokenizer(self) -> Tokenizer:
        return SymbolTokenizer(self.task.x, self.task.y, interleaved=False, latents={})

    def _add_parts(self, generator: Generator) -> None:
        cfg = self.cfg
        if cfg.positions == "learned":
            assert cfg.max_context is not None
            self.pos_embed = PosEmbed(cfg.max_context + 1, cfg.d_model, cfg.pos_init_std, generator)
            self.hook_pos_embed = HookPoint()
        super()._add_parts(generator)

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        self._check_context(layout.n_tokens - 1)  # a query is part of the next one's context
        resid = self.hook_embed(self.embed(tokens))
        if self.cfg.positions == "learned":
            places = layout.positions(tokens.device)
            resid = resid + self.hook_pos_embed(self.pos_embed(places, len(tokens)))
        return self.unembed(self._transform(resid, self._tail(layout).mask))

    def _tail(self, layout: Layout) -> Tail:
        places = layout.positions(self.embed.W_E.device)
        return Tail(0, layout.n_query, places <= places[:, None])

    def _position_axis(self, hook: str, layout: Layout) -> RolesAndItems:
        return {**layout.roles, ALL_TOKENS: range(layout.n_tokens)}, layout.items
