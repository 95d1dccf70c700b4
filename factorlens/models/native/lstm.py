"""Fu et al.'s recurrent baseline: stacked LSTM layers, with no residual stream."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.episodes import Episodes
from factorlens.core.site import Site
from factorlens.core.task import Task
from factorlens.models.native.causal import CausalConfig, CausalModel
from factorlens.models.network import Predictions
from factorlens.models.nn.layers import Mixer, Residual
from factorlens.models.nn.lens import HookPoint
from factorlens.models.nn.observers import is_observed, through
from factorlens.models.nn.tokens import Layout, Tokens

State = Float[Tensor, "batch #pos d_model"]


@dataclass(kw_only=True)
class LSTMConfig(CausalConfig):
    """`n_layers` layers of `d_model` units. A transformer's other fields cannot be set."""

    n_heads: int = field(default=1, init=False)
    d_head: int = field(default=1, init=False)
    d_mlp: int = field(default=1, init=False)
    act_fn: str = field(default="relu", init=False)
    attn_only: bool = field(default=False, init=False)

    @classmethod
    def fill_in(
        cls, task: Task, preset: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        return {**preset, **overrides}


class LSTMLayer(Mixer):
    """Hooks change what the layers above read, and not this layer's own later steps."""

    def __init__(self, d_model: int, generator: torch.Generator) -> None:
        super().__init__()
        # Built on the meta device, because torch would initialise it from global random state.
        self.lstm = nn.LSTM(d_model, d_model, batch_first=True, device="meta").to_empty(
            device="cpu"
        )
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
            gate, cell = self._step(step, hidden, cell)
            hidden = gate * cell.tanh()
            gates.append(gate)
            cells.append(cell)
        stepped = torch.cat(gates, dim=1) * through(self.hook_cell, torch.cat(cells, dim=1)).tanh()
        return through(self.hook_hidden, torch.cat([*outputs, stepped], dim=1))

    def _can_fuse(self, device: torch.device) -> bool:
        if device.type == "cuda":
            return self.lstm.training  # cuDNN has no backward pass in eval mode
        return device.type == "cpu" and not torch.is_autocast_enabled("cpu")

    def _step(
        self, inputs: Float[Tensor, "batch pos gates"], hidden: State, cell: State
    ) -> tuple[State, State]:
        """The output gate and the new cell."""
        recurrent = F.linear(hidden, self.lstm.weight_hh_l0, self.lstm.bias_hh_l0)  # type: ignore[arg-type]
        write, keep, content, read = (inputs + recurrent).chunk(4, dim=-1)
        return read.sigmoid(), keep.sigmoid() * cell + write.sigmoid() * content.tanh()


class LSTMModel(CausalModel):
    kind = "lstm"
    _config_class = LSTMConfig
    _sizes: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {"n_layers": 2, "d_model": 128},
        "paper": {"n_layers": 6, "d_model": 512},  # the paper says only that it is the wider model
    }

    def _make_blocks(self, generator: torch.Generator) -> nn.ModuleList:
        return nn.ModuleList(
            LSTMLayer(self.cfg.d_model, generator) for _ in range(self.cfg.n_layers)
        )

    def _training_pass(self, episodes: Episodes) -> tuple[Predictions, Float[Tensor, ""] | float]:
        """In train mode, whose only effect here is that cuDNN can be used."""
        was_training = self.blocks.training
        self.blocks.train()
        try:
            return super()._training_pass(episodes)
        finally:
            self.blocks.train(was_training)

    def _final_states(self, tokens: Tokens, layout: Layout) -> Residual:
        states = self.hook_embed(self.embed(tokens))
        for layer in self.blocks:
            states = layer(states, layout.first_query)
        normalized: Residual = self.ln_final(states.to(self.embed.W_E.dtype))
        return normalized

    def default_sites(self) -> list[Site]:
        return [Site(f"blocks.{layer}.hook_hidden") for layer in range(self.cfg.n_layers)]
