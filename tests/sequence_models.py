"""Token models whose mechanism is known, and a process as a user would write it."""

import torch
import torch.nn.functional as F
from torch import nn
from transformer_lens.hook_points import HookPoint

import factorlens as fl
from factorlens.models.nn.lens import HookedRootModule

WIDTH = 16


class Observer(HookedRootModule):
    """Its stream has slots for the token, a belief and the answer, in a random basis.

    Args:
        design: `"filter"` keeps the exact belief on each token, and answers from the one before
            the query. `"rereads"` keeps none, and answers from all the tokens. `"last_token"`
            answers from the query alone, and so does `"unused"`, which keeps the belief too.
    """

    def __init__(self, task, design):
        super().__init__()
        self.task, self.design = task, design
        noise = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
        self.basis = nn.Parameter(torch.linalg.qr(noise).Q, requires_grad=False)
        self.hook_embed = HookPoint()
        self.blocks = nn.ModuleList(nn.ModuleDict({"hook_resid_post": HookPoint()}) for _ in "12")
        self.setup()

    def through(self, hook, *slots):
        stream = torch.cat(slots, -1)
        stream = hook(F.pad(stream, (0, WIDTH - stream.shape[-1])) @ self.basis) @ self.basis.T
        return [each.clamp(min=1e-9) for each in stream.split(self.sizes(slots), -1)[:-1]]

    def sizes(self, slots):
        widths = [each.shape[-1] for each in slots]
        return [*widths, WIDTH - sum(widths)]

    def step(self, belief, token):
        joint = torch.einsum("...f,...k,kft->...t", belief, token, self.table) + 1e-20
        return joint / joint.sum(-1, keepdim=True)

    def run_filter(self, tokens):
        beliefs = [self.task.prior.expand(len(tokens), -1)]
        for token in tokens.unbind(1):
            beliefs.append(self.step(beliefs[-1], token))
        return torch.stack(beliefs[1:], 1)

    def forward(self, tokens):
        self.table = self.task.transitions.float()
        prior = self.task.prior.expand(*tokens.shape, -1)
        (token,) = self.through(self.hook_embed, self.task.x.encode(tokens))
        kept = self.run_filter(token) if self.design in ("filter", "unused") else prior
        token, kept = self.through(self.blocks[0].hook_resid_post, token, kept)
        if self.design == "rereads":
            belief = self.run_filter(token)
        else:
            before = torch.cat([prior[:, :1], kept[:, :-1]], 1)
            belief = self.step(before if self.design == "filter" else prior, token)
        answer = belief @ self.table.sum(-1).T
        logits = (answer + 1e-9).log() / 30 + 1  # positive, as `through` needs
        return 30 * self.through(self.blocks[1].hook_resid_post, token, logits)[1]


def observer(task, design):
    return fl.wrap(Observer(task, design), task)


class Urn(fl.BeliefTask):
    """Pólya's urn: a ball that is drawn goes back with another of its colour."""

    def __init__(self, n_context=9):
        super().__init__(n_tokens=2, prior=[1, 1], n_context=n_context)

    def update(self, belief, token):
        return belief + F.one_hot(token, 2)

    def next_token(self, belief):
        return belief / belief.sum(-1, keepdim=True)
