"""Models that run a known algorithm, written in NumPy or by loops and apart from the candidates."""

import numpy as np
import torch
from torch import nn

import factorlens as fl
from factorlens.models.nn.lens import HookedRootModule, HookPoint


def ridge(penalty):
    """In the dual form, which shares no step with the candidate's."""

    def answer(x, y, query):
        gram = np.einsum("bid,bjd->bij", x, x) + penalty * np.eye(x.shape[1])
        return np.einsum("bd,bid,bi->b", query, x, np.linalg.solve(gram, y[..., None])[..., 0])

    return answer


def least_squares(x, y, query):
    return np.array([q @ np.linalg.lstsq(a, b, rcond=None)[0] for a, b, q in zip(x, y, query)])  # noqa: B905


def descent(step_size, steps=1):
    """On the residuals, as layers of linear attention do it."""

    def answer(x, y, query):
        residuals, total = y, 0
        for _ in range(steps):
            update = step_size * (residuals[..., None] * x).mean(1)
            total = total + (update * query).sum(-1)
            residuals = residuals - (x * update[:, None]).sum(-1)
        return total

    return answer


def nearest_neighbour(x, y, query):
    return y[np.arange(len(x)), np.linalg.norm(x - query[:, None], axis=-1).argmin(1)]


class _Rule(HookedRootModule):
    def __init__(self, rule, noise):
        super().__init__()
        self.rule, self.noise, self.random = rule, noise, np.random.default_rng(0)
        self.hook_embed, self.unused = HookPoint(), nn.Parameter(torch.zeros(1))
        self.setup()

    def forward(self, tokens):
        rows = self.hook_embed(tokens).double().numpy()
        answers = self.rule(rows[:, :-1, :-1], rows[:, :-1, -1], rows[:, -1, :-1])
        answers = answers + self.noise * self.random.standard_normal(answers.shape)
        return torch.from_numpy(answers).float().reshape(len(rows), 1, -1)


def running(rule, task, noise=0.0):
    """A wrapped model that answers `rule(x, y, query)`, for one query an episode."""

    def to_tokens(episodes):
        seen = episodes.y_context.reshape(len(episodes), -1, 1).float()
        y = torch.cat([seen, torch.zeros(len(episodes), 1, 1)], dim=1)
        return torch.cat([episodes.x.reshape(*y.shape[:2], -1).float(), y], dim=-1)

    return fl.wrap(
        _Rule(rule, noise),
        task,
        to_tokens=to_tokens,
        to_predictions=lambda answers: answers,
        positions=lambda e: {"x": range(e.n_context), "query": [e.n_context]},
    )
