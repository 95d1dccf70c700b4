"""Bayesian linear regression, from Mittal et al."""

from collections.abc import Sequence
from functools import cached_property

import torch

import factorlens as fl

from .._support.normal_inputs import PAPER_CONTEXT, Inputs, Regression, Values

_MOST_DIMS_FOR_ADAM = 2
_LONG_CONTEXT = 64


class LinearRegression(Regression):
    """y = w·x + noise, with x and w standard normal. In the `ood` split, queries are tripled.

    Args:
        dim: The length of x and of the latent `w`.
        bias: Add a standard normal latent `b` to y, as the authors' code does.
        noise: The standard deviation of the noise on y.
        n_context: The context length, or the shortest and the longest.
    """

    reference_name = "ridge"

    def __init__(
        self,
        *,
        dim: int = 1,
        bias: bool = False,
        noise: float = 0.1,
        n_context: fl.ContextLength = PAPER_CONTEXT,
    ) -> None:
        super().__init__(dim, noise, n_context)
        self.bias = bias
        self.latents = {"w": fl.Continuous(dim), **({"b": fl.Continuous()} if bias else {})}

    # As cached properties, a subclass or a user can still set these two.
    @cached_property
    def training(self) -> fl.TrainingSettings:  # type: ignore[override]
        if self.dim <= _MOST_DIMS_FOR_ADAM:
            return fl.TrainingSettings()
        batch_size = 16 if self._takes_lean_steps else 64
        return fl.TrainingSettings(steps=3000, batch_size=batch_size, optimizer="muon", lr=5e-3)

    @cached_property
    def training_queries(self) -> int | None:  # type: ignore[override]
        return 32 if self._takes_lean_steps else None

    @property
    def _takes_lean_steps(self) -> bool:
        """Long contexts make a step dear, and Muon learns from a fraction of the usual batch."""
        lengths = self.n_context if isinstance(self.n_context, Sequence) else [self.n_context]
        return self.dim > _MOST_DIMS_FOR_ADAM and max(lengths) > _LONG_CONTEXT

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        w = draw.normal(batch, self.dim)
        return {"w": w, "b": draw.normal(batch)} if self.bias else {"w": w}

    def g(self, x: Inputs, latents: fl.Latents) -> Values:
        y = x @ latents["w"][:, :, None]
        return y + latents["b"][:, None, None] if self.bias else y

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """The posterior mean: ridge regression with the noise variance as its penalty."""
        # Short contexts are ill-conditioned, and not every device has float64.
        x, y = episodes.x_context.cpu().double(), episodes.y_context.cpu().double()
        if self.bias:
            x = torch.cat([x, torch.ones_like(y)], dim=-1)
        precision = x.mT @ x + self.noise**2 * x.new_ones(x.shape[-1]).diag()
        # The pseudo-inverse gives the limit of ridge when there is no noise.
        mean = (torch.linalg.pinv(precision, hermitian=True) @ x.mT @ y)[:, :, 0]
        mean = mean.to(episodes.x_context)
        return {"w": mean[:, :-1], "b": mean[:, -1]} if self.bias else {"w": mean}

    def reference(self, episodes: fl.Episodes) -> Values:
        return self.g(episodes.x_query, self.posterior(episodes))

    def _features(self, x: Inputs) -> Inputs:
        return super()._features(x) if self.bias else x
