"""A transformer with an attention mask for each block, and the tokens that it reads."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from transformer_lens.hook_points import HookPoint

import factorlens as fl

try:
    from transformer_lens import HookedRootModule
except ImportError:  # TransformerLens 2
    from transformer_lens.hook_points import HookedRootModule

# The last features of every token. Holders are the tokens set aside for a summary.
FLAGS = ("is_x", "is_y", "is_query", "is_holder")


@dataclass
class Record:
    model: object
    task: fl.Task
    latent: str
    acceptable: set
    is_trained: bool
    why: str
    split: str = "test"


def width(space):
    return math.prod(space.shape) * getattr(space, "n_classes", 1)


def encode(values, space):
    if isinstance(space, fl.Categorical):
        return nn.functional.one_hot(values, space.n_classes).float()
    return values.reshape(*values.shape[:2], -1).float()


@dataclass
class Format:
    """The examples, then the separators, then the queries.

    The separators are holders. So is the example that `host` picks from the encoded inputs.
    """

    task: fl.Task
    per_example: int = 1
    n_separators: int = 0
    host: object = None

    @property
    def width(self):
        return width(self.task.x) + width(self.task.y) + len(FLAGS)

    def tokens(self, episodes):
        x, y = encode(episodes.x_context, self.task.x), encode(episodes.y_context, self.task.y)
        queries = encode(episodes.x_query, self.task.x)
        batch = len(x)

        def make(n, flags, xs=None, ys=None):
            xs = x.new_zeros(batch, n, x.shape[-1]) if xs is None else xs
            ys = x.new_zeros(batch, n, y.shape[-1]) if ys is None else ys
            return torch.cat([xs, ys, x.new_tensor(flags).expand(batch, n, -1)], -1)

        n = x.shape[1]
        if self.per_example == 1:
            examples = make(n, [1, 1, 0, 0], x, y)
        else:
            pairs = [make(n, [1, 0, 0, 0], xs=x), make(n, [0, 1, 0, 0], ys=y)]
            examples = torch.stack(pairs, 2).flatten(1, 2)
        if self.host:
            examples[torch.arange(batch), (self.host(x) + 1) * self.per_example - 1, -1] = 1
        separators = make(self.n_separators, [0, 0, 0, 1])
        return torch.cat([examples, separators, make(queries.shape[1], [0, 0, 1, 0], queries)], 1)

    def positions(self, episodes):
        step = self.per_example
        end = step * episodes.x_context.shape[1]
        first = end + self.n_separators
        return {
            "x": list(range(0, end, step)),
            "y": list(range(step - 1, end, step)),
            "query": list(range(first, first + episodes.x_query.shape[1])),
        }

    def wrap(self, network, untrained, roles=True, **options):
        """`roles` is False for no `positions`, or "readout" to name the last context token."""

        def positions(episodes):
            found = self.positions(episodes)
            if isinstance(roles, str):
                found[roles] = found["query"][0] - 1
            return found

        return fl.wrap(
            network.eval(),
            self.task,
            to_tokens=self.tokens,
            to_predictions=lambda output: output,
            positions=positions if roles else None,
            untrained=untrained,
            **options,
        )


class Tokens:
    """What a mask may know: [batch, pos] properties of the tokens."""

    def __init__(self, tokens):
        self.x, self.y, self.query, self.holder = (tokens[..., -len(FLAGS) :] > 0.5).unbind(-1)
        self.example = self.x | self.y
        self.first_feature = tokens[..., 0]
        self.number = self.x.cumsum(1)
        self.index = torch.arange(tokens.shape[1], device=tokens.device).expand_as(self.x)


def link(readers, read):
    return readers[:, :, None] & read[:, None, :]


def gap(values):
    """The reader's value less that of the token read."""
    return values[:, :, None] - values[:, None, :]


def alone(t):
    return gap(t.index) == 0


def among_examples(t):
    return link(t.example, t.example)


def own_input(t):
    return link(t.y, t.x) & (gap(t.number) == 0)


def earlier_examples(t):
    return among_examples(t) & (gap(t.index) >= 0)


def previous_example(t):
    return among_examples(t) & (gap(t.number) == 1)


def holder_reads(t):
    return link(t.holder, t.y)


def query_reads_holder(t):
    return link(t.query, t.holder)


def query_reads_examples(t):
    return link(t.query, t.y)


def either(*masks):
    return lambda t: torch.stack([mask(t) for mask in masks]).any(0)


class Attention(nn.Module):
    """With `is_fixed`, the query vector is a constant, so that all readers weigh tokens alike."""

    def __init__(self, d_model, n_heads, d_head, is_fixed=False):
        super().__init__()
        self.n_heads, self.d_head, self.is_fixed = n_heads, d_head, is_fixed
        self.q, self.k, self.v = (nn.Linear(d_model, n_heads * d_head) for _ in range(3))
        self.o = nn.Linear(n_heads * d_head, d_model)
        self.hook_q, self.hook_k, self.hook_v, self.hook_z = (HookPoint() for _ in range(4))
        self.hook_attn_scores, self.hook_pattern = HookPoint(), HookPoint()

    def forward(self, resid, allowed):
        heads = (self.n_heads, self.d_head)
        q = self.hook_q(self.q(0 * resid if self.is_fixed else resid).unflatten(-1, heads))
        k = self.hook_k(self.k(resid).unflatten(-1, heads))
        v = self.hook_v(self.v(resid).unflatten(-1, heads))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(self.d_head)
        scores = self.hook_attn_scores(scores.masked_fill(~allowed[:, None], -math.inf))
        pattern = self.hook_pattern(scores.softmax(-1))
        return self.o(self.hook_z(torch.einsum("bhqk,bkhd->bqhd", pattern, v)).flatten(-2))


class Block(nn.Module):
    def __init__(self, attn, mlp, d_norm=None):
        super().__init__()
        self.attn, self.mlp = attn, mlp
        self.ln1, self.ln2 = (nn.LayerNorm(d_norm) if d_norm else nn.Identity() for _ in range(2))
        self.hook_resid_pre, self.hook_resid_mid = HookPoint(), HookPoint()
        self.hook_attn_out, self.hook_mlp_out = HookPoint(), HookPoint()
        self.hook_resid_post = HookPoint()

    def forward(self, resid, allowed):
        resid = self.hook_resid_pre(resid)
        resid = self.hook_resid_mid(resid + self.hook_attn_out(self.attn(self.ln1(resid), allowed)))
        return self.hook_resid_post(resid + self.hook_mlp_out(self.mlp(self.ln2(resid))))


class Transformer(HookedRootModule):
    """A token that its block's mask lets read nothing reads itself."""

    def __init__(self, d_in, d_model, d_out, blocks, masks):
        super().__init__()
        self.embed, self.hook_embed = nn.Linear(d_in, d_model), HookPoint()
        self.blocks, self.masks = nn.ModuleList(blocks), masks
        self.unembed = nn.Linear(d_model, d_out)
        self.setup()

    def residual(self, tokens):
        t = Tokens(tokens)
        resid = self.hook_embed(self.embed(tokens))
        for block, mask in zip(self.blocks, self.masks, strict=True):
            allowed = mask(t)
            resid = block(resid, allowed | (alone(t) & ~allowed.any(-1, keepdim=True)))
        return resid

    def forward(self, tokens):
        n_query = int(Tokens(tokens).query[0].sum())
        return self.unembed(self.residual(tokens)[:, -n_query:])
