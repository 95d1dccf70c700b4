"""The pre-norm transformer of every architecture, with HookedTransformer's names and shapes.

A part takes a fused kernel unless something observes the values inside it.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int, Shaped
from torch import Generator, Tensor, nn

from factorlens.core.episodes import sent
from factorlens.core.variables import Variable
from factorlens.models.nn import kernels
from factorlens.models.nn.config import ACTIVATION_FUNCTIONS, ModelConfig
from factorlens.models.nn.kernels import Heads
from factorlens.models.nn.lens import HookPoint, is_observed, through

Residual = Float[Tensor, "batch pos d_model"]
PerHead = Float[Tensor, "batch pos head d_head"]
Mask = Bool[Tensor, "dest src"] | None
"""Which positions each position may attend to. `None` allows all."""
Past = tuple[Heads, Heads]
"""The keys and values of earlier tokens, which are not computed again."""

_EMBEDDING_STD = 0.5
_ROTARY_BASE = 10_000


def random_weight(generator: Generator, *shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(std * torch.randn(shape, generator=generator))


def fan_in_weight(generator: Generator, *shape: int, fan_in: int) -> nn.Parameter:
    """Of the same variance as torch's default for a linear layer."""
    return random_weight(generator, *shape, std=(3 * fan_in) ** -0.5)


def zero_bias(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


class Embed(nn.Module):
    """A linear map of a token's features. The rows of the role flags act as learned tokens."""

    def __init__(
        self, n_flags: int, variables: Sequence[Variable], d_model: int, generator: Generator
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
    def __init__(self, n_ctx: int, d_model: int, std: float, generator: Generator) -> None:
        super().__init__()
        self.W_pos = random_weight(generator, n_ctx, d_model, std=std)

    def forward(self, positions: Int[Tensor, " pos"], batch: int) -> Residual:
        # A copy for each episode, because hooks may write into it.
        return F.embedding(positions, self.W_pos).repeat(batch, 1, 1)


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


class Mixer(nn.Module):
    """A layer through which tokens reach each other, unless it is ablated."""

    ablation: str | None = None


class Attention(Mixer):
    def __init__(self, cfg: ModelConfig, generator: Generator) -> None:
        super().__init__()
        self.cfg = cfg
        heads, d_model, d_head = cfg.n_heads, cfg.d_model, cfg.d_head
        # Scores start with unit variance. Flatter attention takes longer to find the labels.
        self.W_Q = random_weight(generator, heads, d_model, d_head, std=d_model**-0.5)
        self.W_K = random_weight(generator, heads, d_model, d_head, std=d_model**-0.5)
        self.W_V = fan_in_weight(generator, heads, d_model, d_head, fan_in=d_model)
        self.W_O = fan_in_weight(generator, heads, d_head, d_model, fan_in=heads * d_head)
        self.b_Q = zero_bias(heads, d_head)
        self.b_K = zero_bias(heads, d_head)
        self.b_V = zero_bias(heads, d_head)
        self.b_O = zero_bias(d_model)
        self.hook_q = HookPoint()  # [batch, pos, head, d_head]
        self.hook_k = HookPoint()
        self.hook_v = HookPoint()
        if cfg.is_rotary:
            self.hook_rot_q = HookPoint()
            self.hook_rot_k = HookPoint()
        self.hook_attn_scores = HookPoint()  # [batch, head, dest, src]
        self.hook_pattern = HookPoint()
        self.hook_z = HookPoint()  # [batch, pos, head, d_head]
        self.hook_result = HookPoint()  # [batch, pos, head, d_model]

    def forward(
        self, x: Residual, mask: Mask, first: int = 0, past: Past | None = None
    ) -> Residual:
        """The output at the positions from `first` on."""
        if self.ablation is not None:
            return (torch.zeros_like(x) if self.ablation == "zero" else x)[:, first:]
        weight = rearrange([self.W_Q, self.W_K, self.W_V], "qkv head m d -> (qkv head d) m")
        bias = torch.cat([self.b_Q, self.b_K, self.b_V]).flatten()
        q, k, v = kernels.linear(x, weight.T, bias).unflatten(-1, (3, *self.b_Q.shape)).unbind(-3)
        q, k, v = through(self.hook_q, q), through(self.hook_k, k), through(self.hook_v, v)
        if self.cfg.is_rotary:
            start = 0 if past is None else past[0].shape[2]
            q = through(self.hook_rot_q, _rotated(q, start))
            k = through(self.hook_rot_k, _rotated(k, start))
        if first > 0:
            q, mask = q[:, first:], None if mask is None else mask[first:]
        z = self._mix(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, past)
        z = through(self.hook_z, z.transpose(1, 2))
        if is_observed(self.hook_result):
            by_head = einsum(z, self.W_O, "b p head d, head d m -> b p head m")
            result: Float[Tensor, "batch pos head d_model"] = self.hook_result(by_head)
            return result.sum(-2) + self.b_O
        return kernels.linear(z.flatten(-2), self.W_O.flatten(0, 1), self.b_O)

    def _mix(self, q: Heads, k: Heads, v: Heads, mask: Mask, past: Past | None) -> Heads:
        softmax, is_seen = self.cfg.softmax, is_observed(self.hook_attn_scores, self.hook_pattern)
        fused_is_slower = past is not None or (q.device.type == "cpu" and q.dtype == torch.bfloat16)
        if softmax and not is_seen and not fused_is_slower:
            return kernels.fused_attention(q, k, v, mask)
        q = q * self.cfg.d_head**-0.5 if softmax else q
        # Joined to the new keys and values, the past would be copied and get gradients.
        scores = q @ k.mT if past is None else torch.cat([q @ past[0].mT, q @ k.mT], dim=-1)
        if mask is not None and softmax:  # added, as in the fused kernel; filling is slower
            scores = scores.add_(scores.new_zeros(mask.shape).masked_fill_(~mask, float("-inf")))
        elif mask is not None:
            scores = scores.masked_fill(~mask, 0.0)
        scores = self.hook_attn_scores(scores)
        pattern = through(self.hook_pattern, scores.softmax(-1) if softmax else scores)
        if past is None:
            return pattern @ v
        on_past, on_new = pattern.split([past[1].shape[2], v.shape[2]], dim=-1)
        return torch.add(on_past @ past[1], on_new @ v)


def _rotated(x: PerHead, start: int) -> PerHead:
    """Turns each pair of a coordinate in the first half and its twin in the second, as in NeoX."""
    dtype, half = torch.promote_types(x.dtype, torch.float32), x.shape[-1] // 2
    places = torch.arange(start, start + x.shape[1], device=x.device, dtype=dtype)
    speeds = _ROTARY_BASE ** -(torch.arange(half, device=x.device, dtype=dtype) / half)
    angles = (places[:, None] * speeds)[:, None]
    cos, sin, (first, second) = angles.cos().to(x), angles.sin().to(x), x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class HiddenLayer(nn.Module):
    """A linear map and an activation."""

    def __init__(self, d_in: int, d_out: int, act_fn: str, generator: Generator) -> None:
        super().__init__()
        self.act_fn = ACTIVATION_FUNCTIONS[act_fn]
        self.W_in = fan_in_weight(generator, d_in, d_out, fan_in=d_in)
        self.b_in = zero_bias(d_out)
        self.hook_pre = HookPoint()  # [batch, pos, d_out]
        self.hook_post = HookPoint()  # [batch, pos, d_out]

    def forward(self, x: Float[Tensor, "batch pos d_in"]) -> Float[Tensor, "batch pos d_out"]:
        pre = through(self.hook_pre, kernels.linear(x, self.W_in, self.b_in))
        return through(self.hook_post, self.act_fn(pre))


class MLP(HiddenLayer):
    in_training_pass = False  # one that nothing observes

    def __init__(self, cfg: ModelConfig, generator: Generator) -> None:
        super().__init__(cfg.d_model, cfg.d_mlp, cfg.act_fn, generator)
        self.W_out = fan_in_weight(generator, cfg.d_mlp, cfg.d_model, fan_in=cfg.d_mlp)
        self.b_out = zero_bias(cfg.d_model)

    def forward(self, x: Residual) -> Residual:
        if self.in_training_pass and self.act_fn is kernels.gelu_new:
            hidden = kernels.consuming_gelu_new(kernels.linear(x, self.W_in, self.b_in))
        else:
            hidden = super().forward(x)
        return kernels.linear(hidden, self.W_out, self.b_out)


class Block(nn.Module):
    def __init__(self, cfg: ModelConfig, generator: Generator) -> None:
        super().__init__()
        self.attn_only = cfg.attn_only
        self.hook_resid_pre = HookPoint()
        self.ln1 = make_norm(cfg)
        self.attn = Attention(cfg, generator)
        self.hook_attn_out = HookPoint()
        if not cfg.attn_only:
            self.hook_resid_mid = HookPoint()
            self.ln2 = make_norm(cfg)
            self.mlp = MLP(cfg, generator)
            self.hook_mlp_out = HookPoint()
        self.hook_resid_post = HookPoint()

    def forward(
        self, resid: Residual, mask: Mask, first: int = 0, past: Past | None = None
    ) -> Residual:
        """The residual stream at the positions from `first` on. They follow those of `past`."""
        resid = self.hook_resid_pre(resid)
        attended = self.hook_attn_out(self.attn(self.ln1(resid), mask, first, past))
        resid = (resid[:, first:] if first > 0 else resid) + attended
        if not self.attn_only:
            resid = self.hook_resid_mid(resid)
            resid = resid + self.hook_mlp_out(self.mlp(self.ln2(resid)))
        resid_post: Residual = self.hook_resid_post(resid)
        return resid_post


class Blocks(nn.ModuleList):
    compiled_block: Callable[..., Residual] | None = None  # in a training pass; it takes the block

    def forward(self, resid: Residual, mask: Mask, first: int = 0) -> Residual:
        """The last block computes only the positions from `first` on."""
        compiled = self.compiled_block
        for number, block in enumerate(self):
            inputs = resid, mask, first if number == len(self) - 1 else 0
            resid = block(*inputs) if compiled is None else compiled(block, *inputs)
        return resid


class Unembed(nn.Module):
    __call__: Callable[..., Tensor]

    def __init__(self, d_in: int, d_out: int, generator: Generator) -> None:
        super().__init__()
        self.W_U = fan_in_weight(generator, d_in, d_out, fan_in=d_in)
        self.b_U = zero_bias(d_out)

    def forward(self, x: Float[Tensor, "batch pos d_in"]) -> Float[Tensor, "batch pos d_out"]:
        return F.linear(x, self.W_U.T, self.b_U)


class VariableHead(Unembed):
    """A linear reading of some of a task's variables."""

    def __init__(self, d_in: int, variables: Mapping[str, Variable], generator: Generator) -> None:
        super().__init__(d_in, sum(each.width for each in variables.values()), generator)
        self.variables = dict(variables)

    def by_name(self, outputs: Float[Tensor, "*lead d"]) -> dict[str, Float[Tensor, "*lead width"]]:
        """A flat prediction of each variable: its values, or logits."""
        parts = outputs.to(self.W_U.dtype).split([v.width for v in self.variables.values()], -1)
        named = zip(self.variables.items(), parts, strict=True)
        return {name: variable.from_standard(part) for (name, variable), part in named}
