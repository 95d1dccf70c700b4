"""Regression on random linear maps, networks, sums of sines and Gaussian processes.

These are Mittal et al.'s. Their classification tasks share `NormalInputs` and `RandomMLP`.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import factorlens as fl

from .._support.options import (
    OOD_SCALE,
    PAPER_CONTEXT,
    WITH_MUON,
    check_count,
    check_size,
    check_width,
    longest_context,
)
from .algorithms import Inputs, Values, usual_regressors, with_intercept

Bounds = tuple[float, float]
Kernel = Callable[[Float[Tensor, "batch n dim"], Float[Tensor, "batch m dim"]], Tensor]

_JITTER = 1e-6  # float32 data have this much noise of their own
_EPISODES_AT_ONCE = 128
_LEAST_PENALTY = 1e-4  # ridge needs one to tune, even where there is no noise
_MOST_DIMS_FOR_ADAM, _LONG_CONTEXT = 2, 64
_HIGHEST_FREQUENCY, _AMPLITUDE_VARIANCE = 5.0, 1 / 3
_MOST_PARAMETERS = 2**24  # of a random network, since each episode has its own
# Of a Gaussian process.
_INPUT_RANGE = 28.0  # no query is this far from a context input, even when tripled
_TAIL = 5.0  # in length scales; the kernel and its spectrum are then below 4e-6 of their peaks
_NODES_PER_E_FOLD = 12
_SMALLEST_NOISE = 1e-3
_MOST_WAVES = 2**16


class NormalInputs(fl.Task):
    """x is standard normal. In the `ood` split, queries are tripled."""

    has_ood_split = True

    def __init__(self, dim: int, n_context: fl.ContextLength) -> None:
        self.dim, self.n_context = check_width("dim", dim), n_context
        self.x = fl.Continuous(dim)

    def sample_inputs(self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw) -> Inputs:
        return draw.normal(*shape, self.dim)

    def sample_queries(self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw) -> Inputs:
        x = self.sample_inputs(shape, latents, draw)
        return OOD_SCALE * x if draw.split == "ood" else x


class Regression(NormalInputs):
    """y is g plus normal noise, and has mean zero over the latents."""

    def __init__(self, dim: int, noise: float, n_context: fl.ContextLength) -> None:
        super().__init__(dim, n_context)
        self.noise = check_size("noise", noise, or_zero=True)
        self.y = fl.Continuous(1)

    def sample_outputs(self, x: Inputs, latents: fl.Latents, draw: fl.Draw) -> Values:
        return self.g(x, latents) + self.noise * draw.normal(*x.shape[:2], 1)

    def context_free(self, episodes: fl.Episodes) -> Values:
        return torch.zeros_like(episodes.y_query)

    def algorithms(self) -> list[fl.Algorithm]:
        return usual_regressors(self._features, penalty=max(self.noise**2, _LEAST_PENALTY))

    def _features(self, x: Inputs) -> Float[Tensor, "batch n features"]:
        """What the linear algorithms are linear in."""
        return with_intercept(x)

    def _kernel_ridge(self, kernel: Kernel, episodes: fl.Episodes) -> Values:
        """With g's true covariance as the kernel, the best predictor that is linear in y."""
        answers = []
        # The systems are ill-conditioned, and not every device has float64.
        for part in episodes.to("cpu").batches(_EPISODES_AT_ONCE):
            x, y, queries = part.x_context.double(), part.y_context.double(), part.x_query.double()
            ridge = max(self.noise**2, _JITTER) * x.new_ones(part.n_context).diag()
            weights = torch.cholesky_solve(y, torch.linalg.cholesky(kernel(x, x) + ridge))
            answers.append(kernel(queries, x) @ weights)
        return torch.cat(answers).to(episodes.y_query)


class LinearRegression(Regression):
    """y = w·x + noise, with x and w standard normal. In the `ood` split, queries are tripled.

    Args:
        dim: The length of x and of the latent `w`.
        bias: Add a standard normal latent `b` to y, as the authors' code does.
        noise: The standard deviation of the noise on y.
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
        return replace(WITH_MUON, batch_size=16 if self._takes_lean_steps else 64)

    @cached_property
    def training_queries(self) -> int | None:  # type: ignore[override]
        return 32 if self._takes_lean_steps else None

    @property
    def _takes_lean_steps(self) -> bool:
        """Long contexts make a step dear, and Muon learns from a fraction of the usual batch."""
        return self.dim > _MOST_DIMS_FOR_ADAM and longest_context(self.n_context) > _LONG_CONTEXT

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        w = draw.normal(batch, self.dim)
        return {"w": w, "b": draw.normal(batch)} if self.bias else {"w": w}

    def g(self, x: Inputs, latents: fl.Latents) -> Values:
        y = x @ latents["w"][:, :, None]
        return y + latents["b"][:, None, None] if self.bias else y

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """The posterior mean: ridge regression with the noise variance as its penalty."""
        # Short contexts are ill-conditioned, and not every device has float64.
        x, y = self._features(episodes.x_context.cpu().double()), episodes.y_context.cpu().double()
        precision = x.mT @ x + self.noise**2 * x.new_ones(x.shape[-1]).diag()
        # The pseudo-inverse gives the limit of ridge when there is no noise.
        mean = (torch.linalg.pinv(precision, hermitian=True) @ x.mT @ y)[:, :, 0]
        mean = mean.to(episodes.x_context)
        return {"w": mean[:, :-1], "b": mean[:, -1]} if self.bias else {"w": mean}

    def reference(self, episodes: fl.Episodes) -> Values:
        return self.g(episodes.x_query, self.posterior(episodes))

    def _features(self, x: Inputs) -> Inputs:
        return super()._features(x) if self.bias else x


class RandomMLP:
    """ReLU networks with one hidden layer, whose parameters are all standard normal."""

    def __init__(self, d_in: int, hidden: int, d_out: int) -> None:
        self.d_in, self.d_hidden, self.d_out = d_in, check_width("hidden", hidden), d_out
        self.n_parameters = (d_in + 1) * hidden + (hidden + 1) * d_out
        name = "The number of parameters that dim and hidden give each network"
        check_count(name, self.n_parameters, at_most=_MOST_PARAMETERS)

    def apply(self, x: Inputs, parameters: Float[Tensor, "batch n_parameters"]) -> Values:
        """The parameters are two `[inputs + 1, outputs]` matrices, with the biases last."""
        first, second = parameters.tensor_split([(self.d_in + 1) * self.d_hidden], dim=-1)
        hidden = (with_intercept(x) @ first.unflatten(-1, (-1, self.d_hidden))).relu()
        return with_intercept(hidden) @ second.reshape(len(x), -1, self.d_out)

    def covariance(self, left: Inputs, right: Inputs) -> Float[Tensor, "batch n m"]:
        """Of one output over the parameters: the arc-cosine kernel of Cho and Saul."""
        left, right = with_intercept(left), with_intercept(right)
        norms = left.norm(dim=-1)[:, :, None] * right.norm(dim=-1)[:, None]
        cosine = (left @ right.mT / norms).clamp(-1, 1)
        angle = torch.acos(cosine)
        per_unit: Tensor = norms * (angle.sin() + (math.pi - angle) * cosine) / (2 * math.pi)
        return self.d_hidden * per_unit + 1


class MLPRegression(Regression):
    """y = f(x) + noise, where f has one hidden layer and standard normal parameters.

    The latent `weights` is opaque, because hidden units can be permuted and rescaled.

    Args:
        dim: The length of x. The authors' code has 2.
        hidden: The number of hidden units.
        noise: The standard deviation of the noise on y.
    """

    reference_name = "kernel ridge"
    training = WITH_MUON

    def __init__(
        self,
        *,
        dim: int = 1,
        hidden: int = 64,
        noise: float = 0.1,
        n_context: fl.ContextLength = PAPER_CONTEXT,
    ) -> None:
        super().__init__(dim, noise, n_context)
        self._network = RandomMLP(dim, hidden, 1)
        self.latents = {"weights": fl.Opaque()}
        self.y = fl.Continuous(1, std=math.sqrt(hidden * (dim + 1) / 2 + 1))

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {"weights": draw.normal(batch, self._network.n_parameters)}

    def g(self, x: Inputs, latents: fl.Latents) -> Values:
        return self._network.apply(x, latents["weights"])

    def reference(self, episodes: fl.Episodes) -> Values:
        return self._kernel_ridge(self._network.covariance, episodes)


class Sinusoid(Regression):
    """y = sum of amplitude · sin(2π · frequency · x).

    The latent `amplitudes` is uniform on (-1, 1), and `frequencies` on (0, 5). Terms with random
    frequencies are in ascending order, so that the context can identify each. The authors' code is
    `frequencies=(3.7882, 1.3966, 2.0153), angular=True`.

    Args:
        frequencies: How many are drawn for each episode, or their fixed values.
        angular: Leave the 2π out.
        noise: The standard deviation of the noise on y.
    """

    training = WITH_MUON

    def __init__(
        self,
        *,
        frequencies: int | Sequence[float] = 3,
        angular: bool = False,
        noise: float = 0.0,
        n_context: fl.ContextLength = PAPER_CONTEXT,
    ) -> None:
        super().__init__(1, noise, n_context)
        self._radians = 1.0 if angular else 2 * math.pi
        self._fixed: list[float] = []
        if isinstance(frequencies, Sequence):
            check_width("The number of frequencies", len(frequencies[: sys.maxsize]))
            self._fixed = [check_size("Each of frequencies", each) for each in frequencies]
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


class GaussianProcess(Regression):
    """y = f(x) + noise, where f has covariance scale² · exp(-(x - x')² / (2 · length_scale²)).

    The latent `function` is opaque: the white noise behind f's Fourier series. A kernel
    parameter that is given as a range is a latent too, and is uniform on it.

    Args:
        length_scale: A number or a range. The paper gives none, so this is the authors' code's.
        scale: A number or a range. The paper's formula has 1.
        noise: The standard deviation of the noise on y.
    """

    reference_name = "Bayes"
    training = WITH_MUON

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
        parts = map(self._integrate, episodes.to("cpu").batches(2 * _EPISODES_AT_ONCE))
        answers, parameters = map(torch.cat, zip(*parts, strict=True))
        return answers.to(episodes.y_query), parameters.to(episodes.y_query)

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
        log_prior = torch.outer(length_prior, scale_prior).log()
        log_posterior = torch.stack(log_likelihoods, 1) + log_prior
        posterior = log_posterior.flatten(1).softmax(-1).reshape(log_posterior.shape)
        answers = torch.einsum("bls,blqs->bq", posterior, torch.stack(means, 1))
        parameters = [posterior.sum(2) @ lengths, posterior.sum(1) @ scales]
        return answers[..., None], torch.stack(parameters, dim=-1)


def _as_bounds(name: str, value: float | Sequence[float]) -> Bounds:
    ends = list(value[:3]) if isinstance(value, Sequence) else [value, value]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name} must be a number or a pair (lowest, highest), got {value}.")
    return check_size(name, ends[0]), check_size(name, ends[1])


def _nodes(bounds: Bounds) -> tuple[Float[Tensor, " nodes"], Float[Tensor, " nodes"]]:
    """Gauss-Legendre nodes in the logarithm, with weights for a uniform prior."""
    low, high = np.log(bounds)
    count = 1 if low == high else max(8, math.ceil(_NODES_PER_E_FOLD * (high - low)))
    points, weights = np.polynomial.legendre.leggauss(count)
    values = np.exp(low + (high - low) * (points + 1) / 2)
    return torch.from_numpy(values), torch.from_numpy(weights * values)
