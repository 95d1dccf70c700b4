"""The pre-norm transformer that every architecture is built from."""

from collections.abc import Callable

import torch
from torch import nn

from factorlens.models.nn.attention import Attention, Mask, Past
from factorlens.models.nn.config import ModelConfig
from factorlens.models.nn.layers import MLP, Residual, make_norm
from factorlens.models.nn.lens import HookPoint

PastOf = Callable[[int], Past | None]
"""By a block's number."""


class Block(nn.Module):
    def __init__(self, cfg: ModelConfig, generator: torch.Generator) -> None:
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

    def forward(
        self,
        resid: Residual,
        mask: Mask,
        first: int = 0,
        first_block: int = 0,
        past_of: PastOf | None = None,
    ) -> Residual:
        """The last block computes only the positions from `first` on."""
        for number in range(first_block, len(self)):
            past = past_of(number) if past_of else None
            inputs = resid, mask, first if number == len(self) - 1 else 0, past
            block, compiled = self[number], self.compiled_block
            resid = block(*inputs) if compiled is None else compiled(block, *inputs)
        return resid


def make_blocks(n_layers: int, cfg: ModelConfig, generator: torch.Generator) -> Blocks:
    return Blocks([Block(cfg, generator) for _ in range(n_layers)])
