"""Regression on a random ReLU network, from Mittal et al."""

import math

import factorlens as fl

from .._support.normal_inputs import PAPER_CONTEXT, Inputs, Regression, Values
from .._support.options import check_width
from .random_mlp import RandomMLP


class MLPRegression(Regression):
    """y = f(x) + noise, where f has one hidden layer and standard normal parameters.

    The latent `weights` is opaque, because hidden units can be permuted and rescaled.

    Args:
        dim: The length of x. The authors' code has 2.
        hidden: The number of hidden units.
        noise: The standard deviation of the noise on y.
        n_context: The context length, or the shortest and the longest.
    """

    reference_name = "kernel ridge"
    training = fl.TrainingSettings(steps=3000, batch_size=32, optimizer="muon", lr=5e-3)

    def __init__(
        self,
        *,
        dim: int = 1,
        hidden: int = 64,
        noise: float = 0.1,
        n_context: fl.ContextLength = PAPER_CONTEXT,
    ) -> None:
        super().__init__(dim, noise, n_context)
        self._network = RandomMLP(dim, check_width("hidden", hidden), 1).checked()
        self.latents = {"weights": fl.Opaque()}
        self.y = fl.Continuous(1, std=math.sqrt(hidden * (dim + 1) / 2 + 1))

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {"weights": draw.normal(batch, self._network.n_parameters)}

    def g(self, x: Inputs, latents: fl.Latents) -> Values:
        return self._network.apply(x, latents["weights"])

    def reference(self, episodes: fl.Episodes) -> Values:
        return self._kernel_ridge(self._network.covariance, episodes)
