"""Multi-head attention, fused unless something looks inside it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from factorlens.models.nn.config import ModelConfig
from factorlens.models.nn.layers import Mixer, Residual, fan_in_weight, random_weight, zero_bias
from factorlens.models.nn.lens import HookPoint
from factorlens.models.nn.linear import linear, widen
from factorlens.models.nn.observers import is_observed, through

Mask = Bool[Tensor, "dest src"] | None
"""Which positions each position may attend to. `None` allows all."""

PerHead = Float[Tensor, "batch pos head d_head"]

_ROTARY_BASE = 10_000
_IS_ALLOWED: dict[SDPBackend, Callable[[], bool]] = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


class Past(NamedTuple):
    """The keys and values of earlier tokens, which are not computed again."""

    k: Float[Tensor, "batch head src d_head"]
    v: Float[Tensor, "batch head src d_head"]


class Attention(Mixer):
    def __init__(self, cfg: ModelConfig, generator: torch.Generator) -> None:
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
        q, k, v = self._project(x)
        if self.cfg.is_rotary:
            start = 0 if past is None else past.k.shape[2]
            q = through(self.hook_rot_q, _rotated(q, start))
            k = through(self.hook_rot_k, _rotated(k, start))
        if first > 0:
            q, mask = q[:, first:], None if mask is None else mask[first:]
        z = through(self.hook_z, self._mix(q, k, v, mask, past))
        if is_observed(self.hook_result):
            by_head = einsum(z, self.W_O, "b p head d, head d m -> b p head m")
            result: Float[Tensor, "batch pos head d_model"] = self.hook_result(by_head)
            return result.sum(-2) + self.b_O
        return linear(z.flatten(-2), self.W_O.flatten(0, 1), self.b_O)

    def _project(self, x: Residual) -> tuple[PerHead, PerHead, PerHead]:
        weight = rearrange([self.W_Q, self.W_K, self.W_V], "qkv head m d -> (qkv head d) m")
        bias = torch.cat([self.b_Q, self.b_K, self.b_V]).flatten()
        q, k, v = widen(x, weight.T, bias).unflatten(-1, (3, *self.b_Q.shape)).unbind(-3)
        return through(self.hook_q, q), through(self.hook_k, k), through(self.hook_v, v)

    def _mix(self, q: PerHead, k: PerHead, v: PerHead, mask: Mask, past: Past | None) -> PerHead:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        fused_is_slower = past is not None or (q.device.type == "cpu" and q.dtype == torch.bfloat16)
        softmax = self.cfg.softmax
        if softmax and not (
            fused_is_slower or is_observed(self.hook_attn_scores, self.hook_pattern)
        ):
            with _without_cudnn(q.device):
                return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2)
        q = q * self.cfg.d_head**-0.5 if softmax else q
        # Joined to the new keys and values, the past would be copied and get gradients.
        scores = q @ k.mT if past is None else torch.cat([q @ past.k.mT, q @ k.mT], dim=-1)
        if mask is not None and softmax:  # added, as in the fused kernel; filling is slower
            scores = scores.add_(scores.new_zeros(mask.shape).masked_fill_(~mask, float("-inf")))
        elif mask is not None:
            scores = scores.masked_fill(~mask, 0.0)
        scores = self.hook_attn_scores(scores)
        pattern = through(self.hook_pattern, scores.softmax(-1) if softmax else scores)
        if past is None:
            return (pattern @ v).transpose(1, 2)
        on_past, on_new = pattern.split([past.v.shape[2], v.shape[2]], dim=-1)
        return torch.add(on_past @ past.v, on_new @ v).transpose(1, 2)


def _without_cudnn(device: torch.device) -> AbstractContextManager[object]:
    """cuDNN makes a plan for each sequence length, and training draws a hundred or more."""
    if torch.compiler.is_compiling():  # which cannot ask what the user allows
        return sdpa_kernel(
            [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        )
    if device.type != "cuda":
        return nullcontext()
    others = [kernel for kernel, is_allowed in _IS_ALLOWED.items() if is_allowed()]
    return sdpa_kernel(others) if others else nullcontext()


def _rotated(x: PerHead, start: int) -> PerHead:
    """Turns each pair of a coordinate in the first half and its twin in the second, as in NeoX."""
    dtype, half = torch.promote_types(x.dtype, torch.float32), x.shape[-1] // 2
    places = torch.arange(start, start + x.shape[1], device=x.device, dtype=dtype)
    speeds = _ROTARY_BASE ** -(torch.arange(half, device=x.device, dtype=dtype) / half)
    angles = (places[:, None] * speeds)[:, None]
    cos, sin, (first, second) = angles.cos().to(x), angles.sin().to(x), x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
