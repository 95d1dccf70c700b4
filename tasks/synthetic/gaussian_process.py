"""Regression on a Gaussian process with an RBF kernel, from Mittal et al."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import factorlens as fl

from .._support.normal_inputs import PAPER_CONTEXT, Inputs, Regression, Values
from .._support.options import check_positive

Bounds = tuple[float, float]

_INPUT_RANGE = 28.0  # no query is this far from a context input, even when tripled
_TAIL = 5.0  # in length scales; the kernel and its spectrum are then below 4e-6 of their peaks
_NODES_PER_E_FOLD = 12
_EPISODES_AT_ONCE = 256
_SMALLEST_NOISE = 1e-3
_MOST_WAVES = 2**16


class GaussianProcess(Regression):
    """y = f(x) + noise, where f has covariance scale² · exp(-(x - x')² / (2 · length_scale²)).

    The latent `function` is opaque: the white noise behind f's Fourier series. A kernel
    parameter that is given as a range is a latent too, and is uniform on it.

    Args:
        length_scale: A number or a range. The paper gives none, so this is the authors' code's.
        scale: A number or a range. The paper's formula has 1.
        noise: The standard deviation of the noise on y.
        n_context: The context length, or the shortest and the longest.
    """

    reference_name = "Bayes"
    training = fl.TrainingSettings(steps=3000, batch_size=32, optimizer="muon", lr=5e-3)

    def __init__(
        self,
        *,
        length_scale: float | Sequence[float] = (0.1, 0.6),
        scale: float | Sequence[float] = (0.1, 1.0),
        noise: float = 0.02,
        n_context: fl.ContextLength = PAPER_CONTEXT,
    ) -> None:
        super().__init__(1, noise, n_context)
        self._bounds = {
            "length_scale": _as_bounds("length_scale", length_scale),
            "scale": _as_bounds("scale", scale),
        }
        self.latents = {"function": fl.Opaque()} | {
            name: fl.Continuous(mean=(low + high) / 2, std=(high - low) / math.sqrt(12))
            for name, (low, high) in self._bounds.items()
            if low < high
        }
        shortest, longest = self._bounds["length_scale"]
        self._spacing = 2 * math.pi / (_INPUT_RANGE + _TAIL * longest)
        self._n_waves = math.ceil(_TAIL / shortest / self._spacing)
        if self._n_waves > _MOST_WAVES:
            raise ValueError(
                f"length_scale={length_scale} needs {self._n_waves:,} waves a function, and the "
                f"limit is {_MOST_WAVES:,}. Raise the shortest length scale."
            )

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {"function": draw.normal(batch, 2, self._n_waves)} | {
            name: low + (high - low) * draw.uniform(batch)
            for name, (low, high) in self._bounds.items()
            if low < high
        }

    def g(self, x: Inputs, latents: fl.Latents) -> Values:
        """A Fourier series whose variances are the kernel's spectrum."""
        length_scale, scale = (
            latents[name][:, None] if name in latents else bounds[0]
            for name, bounds in self._bounds.items()
        )
        frequencies = self._spacing * (torch.arange(self._n_waves, device=x.device) + 0.5)
        spectrum = length_scale * torch.exp(-((frequencies * length_scale) ** 2) / 2)
        deviations = scale * (spectrum * self._spacing * math.sqrt(2 / math.pi)).sqrt()
        first, second = latents["function"].unbind(1)
        waves = torch.addcmul(torch.atan2(first, second)[:, None], x, frequencies).sin_()
        return waves @ (deviations * torch.hypot(first, second))[:, :, None]

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """The posterior means of the kernel's parameters."""
        means = dict(zip(self._bounds, self._infer(episodes)[1].unbind(-1), strict=True))
        return {name: mean for name, mean in means.items() if name in self.latents}

    def reference(self, episodes: fl.Episodes) -> Values:
        """The posterior mean of f, for a learner who has to infer the kernel's parameters too."""
        return self._infer(episodes)[0]

    def _infer(self, episodes: fl.Episodes) -> tuple[Values, Float[Tensor, "batch 2"]]:
        # Kernel matrices are ill-conditioned, and not every device has float64.
        parts = map(self._integrate, episodes.to("cpu").batches(_EPISODES_AT_ONCE))
        answers, parameters = (
            torch.cat(each).to(episodes.y_query) for each in zip(*parts, strict=True)
        )
        return answers, parameters

    def _integrate(self, episodes: fl.Episodes) -> tuple[Values, Float[Tensor, "batch 2"]]:
        """Quadrature over the parameters. One eigendecomposition serves every scale."""
        x, y = episodes.x_context.double(), episodes.y_context.double()
        (lengths, length_prior), (scales, scale_prior) = map(_nodes, self._bounds.values())
        among, across = (x - x.mT).square(), (episodes.x_query - x.mT).square()
        log_likelihoods, means = [], []
        for length in lengths:
            eigenvalues, basis = torch.linalg.eigh(torch.exp(-among / (2 * length**2)))
            rotated = basis.mT @ y
            variances = eigenvalues.clamp(min=0)[..., None] * scales**2
            variances = variances + max(self.noise, _SMALLEST_NOISE) ** 2
            log_likelihoods.append(-(rotated.square() / variances + variances.log()).sum(1) / 2)
            weights = basis @ (rotated * scales**2 / variances)
            means.append(torch.exp(-across / (2 * length**2)) @ weights)
        log_posterior = (
            torch.stack(log_likelihoods, 1) + torch.outer(length_prior, scale_prior).log()
        )
        posterior = log_posterior.flatten(1).softmax(-1).reshape(log_posterior.shape)
        answers = torch.einsum("bls,blqs->bq", posterior, torch.stack(means, 1))
        parameters = [posterior.sum(2) @ lengths, posterior.sum(1) @ scales]
        return answers[..., None], torch.stack(parameters, dim=-1)


def _as_bounds(name: str, value: float | Sequence[float]) -> Bounds:
    ends = list(value[:3]) if isinstance(value, Sequence) else [value, value]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name} must be a number or a pair (lowest, highest), got {value}.")
    return check_positive(name, ends[0]), check_positive(name, ends[1])


def _nodes(bounds: Bounds) -> tuple[Float[Tensor, " nodes"], Float[Tensor, " nodes"]]:
    """Gauss-Legendre nodes in the logarithm, with weights for a uniform prior."""
    low, high = np.log(bounds)
    count = 1 if low == high else max(8, math.ceil(_NODES_PER_E_FOLD * (high - low)))
    points, weights = np.polynomial.legendre.leggauss(count)
    values = np.exp(low + (high - low) * (points + 1) / 2)
    return torch.from_numpy(values), torch.from_numpy(weights * values)
