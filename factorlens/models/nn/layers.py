"""Layers other than attention, with HookedTransformer's names and shapes."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from factorlens.core.episodes import sent
from factorlens.core.variables import Variable
from factorlens.models.nn.config import ModelConfig
from factorlens.models.nn.gelu import consuming_gelu_new, gelu_new
from factorlens.models.nn.lens import HookPoint
from factorlens.models.nn.linear import linear, widen
from factorlens.models.nn.observers import is_observed, through

Residual = Float[Tensor, "batch pos d_model"]

_EMBEDDING_STD = 0.5

ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": gelu_new,
}


def random_weight(generator: torch.Generator, *shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(std * torch.randn(shape, generator=generator))


def fan_in_weight(generator: torch.Generator, *shape: int, fan_in: int) -> nn.Parameter:
    """Of the same variance as torch's default for a linear layer."""
    return random_weight(generator, *shape, std=(3 * fan_in) ** -0.5)


def zero_bias(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


class Mixer(nn.Module):
    """A layer through which tokens reach each other, unless it is ablated."""

    ablation: str | None = None


class Embed(nn.Module):
    """A linear map of a token's features. The rows of the role flags act as learned tokens."""

    def __init__(
        self, n_flags: int, variables: Sequence[Variable], d_model: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        # A flag and each variable start out equally loud. With one scale for all features, a
        # one-hot label is drowned by a long x, and training stays on its plateau for longer.
        shares = [1.0] * n_flags + [1 / v.size for v in variables for _ in range(v.width)]
        std = _EMBEDDING_STD * torch.tensor(shares).sqrt()[:, None]
        self.W_E = nn.Parameter(std * torch.randn(len(shares), d_model, generator=generator))

    def placed(self, tokens: Shaped[Tensor, "batch ... pos"]) -> Shaped[Tensor, "batch ... pos"]:
        """On the device and in the dtype that `forward` takes."""
        return sent(tokens.to(self.W_E.dtype), self.W_E.device)

    def forward(self, tokens: Float[Tensor, "batch feature pos"]) -> Residual:
        # The residual stream keeps the weights' precision under autocast.
        return (tokens.mT @ self.W_E).to(self.W_E.dtype)


class SymbolEmbed(Embed):
    """A row for each symbol."""

    def placed(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        return sent(tokens.long(), self.W_E.device)

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Residual:
        return F.embedding(tokens, self.W_E)


class PosEmbed(nn.Module):
    def __init__(self, n_ctx: int, d_model: int, std: float, generator: torch.Generator) -> None:
        super().__init__()
        self.W_pos = random_weight(generator, n_ctx, d_model, std=std)

    def forward(self, positions: Int[Tensor, " pos"], batch: int) -> Residual:
        # A copy for each episode, because hooks may write into it.
        return F.embedding(positions, self.W_pos).repeat(batch, 1, 1)


class Unembed(nn.Module):
    def __init__(self, d_in: int, d_out: int, generator: torch.Generator) -> None:
        super().__init__()
        self.W_U = fan_in_weight(generator, d_in, d_out, fan_in=d_in)
        self.b_U = zero_bias(d_out)

    def forward(self, x: Float[Tensor, "batch pos d_in"]) -> Float[Tensor, "batch pos d_out"]:
        return F.linear(x, self.W_U.T, self.b_U)


class LayerNorm(nn.Module):
    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.eps = cfg.eps
        self.w = nn.Parameter(torch.ones(cfg.d_model))
        self.b = zero_bias(cfg.d_model)
        self.hook_scale = HookPoint()  # [batch, pos, 1]
        self.hook_normalized = HookPoint()  # [batch, pos, d_model], before w and b

    def forward(self, x: Residual) -> Residual:
        if not is_observed(self.hook_scale, self.hook_normalized):
            return F.layer_norm(x, self.w.shape, self.w, self.b, self.eps)
        x = x - x.mean(-1, keepdim=True)
        scale = through(self.hook_scale, (x.square().mean(-1, keepdim=True) + self.eps).sqrt())
        return through(self.hook_normalized, x / scale) * self.w + self.b


def make_norm(cfg: ModelConfig) -> nn.Module:
    return nn.Identity() if cfg.normalization_type is None else LayerNorm(cfg)


class HiddenLayer(nn.Module):
    """A linear map and an activation."""

    def __init__(self, d_in: int, d_out: int, act_fn: str, generator: torch.Generator) -> None:
        super().__init__()
        self.act_fn = ACTIVATION_FUNCTIONS[act_fn]
        self.W_in = fan_in_weight(generator, d_in, d_out, fan_in=d_in)
        self.b_in = zero_bias(d_out)
        self.hook_pre = HookPoint()  # [batch, pos, d_out]
        self.hook_post = HookPoint()  # [batch, pos, d_out]

    def forward(self, x: Float[Tensor, "batch pos d_in"]) -> Float[Tensor, "batch pos d_out"]:
        pre = through(self.hook_pre, linear(x, self.W_in, self.b_in))
        return through(self.hook_post, self.act_fn(pre))


class MLP(HiddenLayer):
    in_training_pass = False  # one that nothing observes

    def __init__(self, cfg: ModelConfig, generator: torch.Generator) -> None:
        super().__init__(cfg.d_model, cfg.d_mlp, cfg.act_fn, generator)
        self.W_out = fan_in_weight(generator, cfg.d_mlp, cfg.d_model, fan_in=cfg.d_mlp)
        self.b_out = zero_bias(cfg.d_model)

    def forward(self, x: Residual) -> Residual:
        if self.in_training_pass and self.act_fn is gelu_new:
            hidden = consuming_gelu_new(widen(x, self.W_in, self.b_in))
        else:
            hidden = super().forward(x)
        return linear(hidden, self.W_out, self.b_out)
