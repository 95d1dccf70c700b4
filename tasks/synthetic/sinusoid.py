"""Regression on a sum of sines, from Mittal et al."""

import math
import sys
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

import factorlens as fl

from .._support.normal_inputs import PAPER_CONTEXT, Inputs, Regression, Values
from .._support.options import check_positive, check_width

_HIGHEST_FREQUENCY = 5.0
_PAPER_TERMS = 3
_AMPLITUDE_VARIANCE = 1 / 3


class Sinusoid(Regression):
    """y = sum of amplitude · sin(2π · frequency · x).

    The latent `amplitudes` is uniform on (-1, 1), and `frequencies` on (0, 5). Terms with random
    frequencies are in ascending order, so that the context can identify each. The authors' code is
    `frequencies=(3.7882, 1.3966, 2.0153), angular=True`.

    Args:
        frequencies: How many are drawn for each episode, or their fixed values.
        angular: Leave the 2π out.
        noise: The standard deviation of the noise on y.
        n_context: The context length, or the shortest and the longest.
    """

    training = fl.TrainingSettings(steps=3000, batch_size=32, optimizer="muon", lr=5e-3)

    def __init__(
        self,
        *,
        frequencies: int | Sequence[float] = _PAPER_TERMS,
        angular: bool = False,
        noise: float = 0.0,
        n_context: fl.ContextLength = PAPER_CONTEXT,
    ) -> None:
        super().__init__(1, noise, n_context)
        self._radians = 1.0 if angular else 2 * math.pi
        self._fixed: list[float] = []
        if isinstance(frequencies, Sequence):
            check_width("The number of frequencies", len(frequencies[: sys.maxsize]))
            self._fixed = [check_positive("Each of frequencies", each) for each in frequencies]
            frequencies = len(frequencies)
        self._n_terms = check_width("The number of frequencies", frequencies)
        latents = {"amplitudes": fl.Continuous(self._n_terms)}
        if not self._fixed:
            latents["frequencies"] = fl.Continuous(self._n_terms, mean=2.5, std=1.5)
            self.swap_together = [("frequencies",)]  # one alone could break their order
        self.latents = latents
        self.reference_name = "least squares" if self._fixed else "kernel ridge"

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        latents = {"amplitudes": 2 * draw.uniform(batch, self._n_terms) - 1}
        if not self._fixed:
            unsorted = _HIGHEST_FREQUENCY * draw.uniform(batch, self._n_terms)
            latents["frequencies"] = unsorted.sort(dim=-1).values
        return latents

    def g(self, x: Inputs, latents: fl.Latents) -> Values:
        if self._fixed:
            sines = self._fixed_sines(x)
        else:
            sines = torch.sin(self._radians * x * latents["frequencies"][:, None])
        return sines @ latents["amplitudes"][:, :, None]

    def reference(self, episodes: fl.Episodes) -> Values:
        return self._kernel_ridge(self._covariance, episodes)

    def _features(self, x: Inputs) -> Float[Tensor, "batch n features"]:
        return self._fixed_sines(x) if self._fixed else super()._features(x)

    def _fixed_sines(self, x: Inputs) -> Float[Tensor, "batch n terms"]:
        return torch.cat([x * (self._radians * each) for each in self._fixed], dim=-1).sin()

    def _covariance(self, left: Inputs, right: Inputs) -> Float[Tensor, "batch n m"]:
        if self._fixed:
            return _AMPLITUDE_VARIANCE * self._fixed_sines(left) @ self._fixed_sines(right).mT
        # sin(a) sin(b) is half of cos(a - b) - cos(a + b), and a cosine averages to a sinc.
        width = self._radians * _HIGHEST_FREQUENCY / math.pi
        near, far = torch.sinc(width * (left - right.mT)), torch.sinc(width * (left + right.mT))
        return _AMPLITUDE_VARIANCE * self._n_terms * (near - far) / 2
