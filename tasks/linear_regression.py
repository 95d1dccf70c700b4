"""Bayesian linear regression, from Mittal et al."""

import torch
from jaxtyping import Float
from torch import Tensor

import factorlens as fl

_OOD_SCALE = 3.0


class LinearRegression(fl.Task):
    """y = w·x + noise, with x and w standard normal. In the `ood` split, queries are tripled.

    Args:
        dim: The length of x and of the latent `w`.
        bias: Add a standard normal latent `b` to y, as the authors' code does.
        noise: The standard deviation of the noise on y.
        n_context: The context length, or the shortest and the longest.
    """

    has_ood_split = True
    reference_name = "ridge"

    def __init__(
        self,
        *,
        dim: int = 1,
        bias: bool = False,
        noise: float = 0.1,
        n_context: fl.ContextLength = (16, 128),
    ) -> None:
        if dim < 1:
            raise ValueError(f"dim must be at least 1, got {dim}.")
        if not 0 <= noise < float("inf"):
            raise ValueError(f"noise is a standard deviation and must be 0 or more, got {noise}.")
        self.dim, self.bias, self.noise, self.n_context = dim, bias, noise, n_context
        self.latents = {"w": fl.Continuous(dim), **({"b": fl.Continuous()} if bias else {})}
        self.x = fl.Continuous(dim)
        self.y = fl.Continuous(1)

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        w = draw.normal(batch, self.dim)
        return {"w": w, "b": draw.normal(batch)} if self.bias else {"w": w}

    def sample_inputs(
        self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw
    ) -> Float[Tensor, "batch n dim"]:
        return draw.normal(*shape, self.dim)

    def sample_queries(
        self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw
    ) -> Float[Tensor, "batch n dim"]:
        x = self.sample_inputs(shape, latents, draw)
        return _OOD_SCALE * x if draw.split == "ood" else x

    def g(self, x: Float[Tensor, "batch n dim"], latents: fl.Latents) -> Float[Tensor, "batch n 1"]:
        y = x @ latents["w"][:, :, None]
        return y + latents["b"][:, None, None] if self.bias else y

    def sample_outputs(
        self, x: Float[Tensor, "batch n dim"], latents: fl.Latents, draw: fl.Draw
    ) -> Float[Tensor, "batch n 1"]:
        return self.g(x, latents) + self.noise * draw.normal(*x.shape[:2], 1)

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """The posterior mean: ridge regression with the noise variance as its penalty."""
        # Short contexts are ill-conditioned, and not every device has float64.
        x, y = episodes.x_context.cpu().double(), episodes.y_context.cpu().double()
        if self.bias:
            x = torch.cat([x, torch.ones_like(y)], dim=-1)
        precision = x.mT @ x + self.noise**2 * torch.eye(x.shape[-1], dtype=x.dtype)
        # The pseudo-inverse gives the limit of ridge when there is no noise.
        mean = (torch.linalg.pinv(precision, hermitian=True) @ x.mT @ y)[:, :, 0]
        mean = mean.to(episodes.x_context)
        return {"w": mean[:, :-1], "b": mean[:, -1]} if self.bias else {"w": mean}

    def reference(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query 1"]:
        return self.g(episodes.x_query, self.posterior(episodes))

    def context_free(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query 1"]:
        return self.reference(episodes.without_context())
