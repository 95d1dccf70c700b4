"""Predicting a neuron's voltage from samples of it, from Mittal et al.

The neuron is the Hodgkin-Huxley one of the sbi tutorial, in mV, ms and mS/cm².
"""

import math

import numpy as np
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

import factorlens as fl

from ._support.cache import read_or_compute
from ._support.lookup import Lookup
from ._support.options import (
    OOD_SCALE,
    PAPER_CONTEXT,
    WITH_MUON,
    check_choice,
    check_count,
    check_size,
)

Values = Float[Tensor, " n"]
Samples = Float[Tensor, "batch n 1"]

_VERSION = 1  # part of the cache key: raise it when the simulation or the grid changes
_G_LEAK, _G_M = 0.1, 0.07
_E_LEAK, _E_NA, _E_K = -70.0, 53.0, -107.0
_RESTING_VOLTAGE = -70.0
_CURRENT = 3.24806  # µA/cm², into a capacitance of 1 µF/cm²
_DURATION = 120.0
_SUBSTEPS = 12  # with one step a sample, spikes drift and the error is 12 mV
# The number of samples, and when the current goes on and off.
_PROTOCOLS = {"constant": (1000, 0.0, math.inf), "pulse": (1001, 10.0, 110.0)}
_GRID_SIZE, _LARGEST_CONDUCTANCE = 80, 40.0
_GRID_STEP = _LARGEST_CONDUCTANCE / (_GRID_SIZE - 1)
_N_TIMES = 1000
_INDISTINGUISHABLE = 1e-8  # mV², summed over the context: the rounding of float32 traces


def simulate(g_na: Values, g_k: Values, protocol: str, noise: float) -> Float[Tensor, "n time"]:
    """Exponential Euler on the CPU, in float64. The current's noise is the same at every call."""
    g_na, g_k = g_na.detach().cpu().double(), g_k.detach().cpu().double()
    n_samples, current_on, current_off = _PROTOCOLS[protocol]
    dt = _DURATION / (n_samples - 1) / _SUBSTEPS
    voltage = torch.full_like(g_na, _RESTING_VOLTAGE)
    gates, samples = _gate_dynamics(voltage)[0], [voltage]
    frozen_stream = np.random.RandomState(0)
    for step in range((n_samples - 1) * _SUBSTEPS):
        m, h, n, p = gates
        sodium, potassium = g_na * m**3 * h, g_k * n.square().square() + _G_M * p
        is_on = current_on <= (step + 0.5) * dt < current_off
        drive = sodium * _E_NA + potassium * _E_K + (_G_LEAK * _E_LEAK + _CURRENT * is_on)
        if noise:
            drive += torch.from_numpy(frozen_stream.normal(0, noise / math.sqrt(dt), len(g_na)))
        conductance = sodium + potassium + _G_LEAK
        voltage = torch.lerp(drive / conductance, voltage, torch.exp(-dt * conductance))
        steady, rates = _gate_dynamics(voltage)
        gates = torch.lerp(steady, gates, torch.exp(-dt * rates))
        if (step + 1) % _SUBSTEPS == 0:
            samples.append(voltage)
    return torch.stack(samples, dim=-1)


def _gate_dynamics(voltage: Values) -> tuple[Float[Tensor, "4 n"], Float[Tensor, "4 n"]]:
    """The steady states of the gates m, h, n and p, and their rates of approach."""
    u, w = voltage + 60, voltage + 35
    opening = torch.stack(
        [1.28 * _ramp((13 - u) / 4), 0.128 * torch.exp((17 - u) / 18), 0.16 * _ramp((15 - u) / 5)]
    )
    closing = torch.stack(
        [1.4 * _ramp((u - 40) / 5), 4 * torch.sigmoid((u - 40) / 5), 0.5 * torch.exp((10 - u) / 40)]
    )
    rates, growth = opening + closing, torch.exp(w / 20)
    slow_rate = (3.3 * growth + 1 / growth) / 600
    steady = torch.cat([opening / rates, torch.sigmoid(w / 10)[None]])
    return steady, torch.cat([rates, slow_rate[None]])


def _ramp(z: Values) -> Values:
    return (z / (z.exp() - 1)).where(z.abs() > 1e-6, 1.0)


class _Grid(Lookup):
    """Each neuron's two conductances and its trace: simulated once, then read from the cache."""

    def __init__(self, protocol: str, noise: float) -> None:
        axis = _GRID_STEP * torch.arange(_GRID_SIZE, dtype=torch.float64)
        pairs = torch.cartesian_prod(axis, axis)

        def compute() -> dict[str, Tensor]:
            traces = simulate(pairs[:, 0], pairs[:, 1], protocol, noise)
            return {"traces": traces[:, :_N_TIMES].float().contiguous()}

        name = f"hodgkin-huxley-{_VERSION}-{protocol}-{noise}"
        self.conductances, self.traces = pairs.float(), read_or_compute(name, compute)["traces"]


class HodgkinHuxley(fl.Task):
    """x is a time index, and y a neuron's voltage then, in mV. A sample is 0.12 ms.

    The latents `g_na` and `g_k` lie on an 80 by 80 grid from 0 to 40 mS/cm². A query is never in
    its context. In the `ood` split, the queries' indices are then tripled.

    Args:
        protocol: `"constant"` applies the current throughout, as the authors' code does, and
            `"pulse"` from 10 to 110 ms, as sbi does.
        current_noise: The noise on the current; sbi has 0.1. Each neuron has one fixed trace.
        horizon: The number of time indices that training sees.
    """

    has_ood_split = True
    reference_name = "Bayes"
    training = WITH_MUON

    def __init__(
        self,
        *,
        protocol: str = "constant",
        current_noise: float = 0.0,
        horizon: int = 250,
        n_context: fl.ContextLength = PAPER_CONTEXT,
    ) -> None:
        self.protocol = check_choice("protocol", protocol, _PROTOCOLS)
        self.current_noise = check_size("current_noise", current_noise, or_zero=True)
        check_count("horizon", horizon, at_least=2, at_most=_N_TIMES)
        self.horizon, self.n_context = horizon, n_context
        self.has_ood_split = OOD_SCALE * (horizon - 1) < _N_TIMES
        conductance = fl.Continuous(mean=20, std=12)
        self.latents = {"g_na": conductance, "g_k": conductance}
        self.x = fl.Continuous(1, mean=horizon / 2, std=horizon / 4)
        self.y = fl.Continuous(1, mean=-55, std=25)

    def simulate(
        self, g_na: Float[Tensor, " n"], g_k: Float[Tensor, " n"], *, protocol: str | None = None
    ) -> Float[Tensor, "n time"]:
        """Noise-free voltages for any conductances: 1,000 samples, or 1,001 of a pulse."""
        g_na, g_k = (c if isinstance(c, Tensor) else torch.as_tensor(c) for c in (g_na, g_k))
        if g_na.ndim != 1 or g_na.shape != g_k.shape:
            raise ValueError(
                "g_na and g_k must be 1-D and of one length, got shapes "
                f"{list(g_na.shape)} and {list(g_k.shape)}."
            )
        if not all((each.isfinite() & (each >= 0)).all() for each in (g_na, g_k)):
            raise ValueError("Conductances must be finite, and 0 or more.")
        chosen = check_choice("protocol", protocol or self.protocol, _PROTOCOLS)
        with torch.device("cpu"):
            voltages = simulate(g_na, g_k, chosen, noise=0.0)
        return voltages.to(g_na.device, torch.promote_types(g_na.dtype, torch.float32))

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {name: _GRID_STEP * draw.integers(_GRID_SIZE, batch) for name in self.latents}

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[Samples, Samples]:
        if n_context >= self.horizon:
            raise ValueError(
                f"n_context={n_context} leaves none of the {self.horizon} times for a query. "
                "Shorten it, or raise horizon."
            )
        order = draw.uniform(batch, self.horizon).argsort(dim=-1)
        unseen = n_context + torch.arange(n_query, device=draw.device) % (self.horizon - n_context)
        queries = order[:, unseen] * (OOD_SCALE if draw.split == "ood" else 1)
        x = torch.cat([order[:, :n_context], queries], dim=1)[..., None].float()
        return x, self.g(x, latents)

    def g(self, x: Samples, latents: fl.Latents) -> Samples:
        """Looked up on the grid, and NaN off it. `simulate` takes any conductances."""
        steps = torch.stack([latents["g_na"], latents["g_k"]]) / _GRID_STEP
        row, column = nearest = steps.round().long().clamp(0, _GRID_SIZE - 1)
        on_grid = ((steps - nearest).abs() < 1e-3).all(0)[:, None, None]
        traces = self._grid.on(x.device).traces
        voltages = traces[(_GRID_SIZE * row + column)[:, None, None], x.round().long()]
        return voltages.where(on_grid, torch.nan)

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """The mean of the grid's neurons that agree with the context."""
        means = self._agreeing(episodes) @ self._grid.conductances
        return dict(zip(self.latents, means.to(episodes.device).unbind(-1), strict=True))

    def reference(self, episodes: fl.Episodes) -> Samples:
        mean_traces = self._agreeing(episodes) @ self._grid.traces
        return mean_traces.to(episodes.device)[..., None].gather(1, episodes.x_query.long())

    def context_free(self, episodes: fl.Episodes) -> Samples:
        return self._grid.on(episodes.device).traces.mean(0)[episodes.x_query.long()]

    def draw_episode(self, episode: fl.Episodes, ax: Axes) -> None:
        last = max(self.horizon, int(episode.x.max()) + 1)
        times = torch.arange(last).float()[None, :, None]
        ax.plot(self.g(times, episode.latents).flatten(), color="0.75", linewidth=1, zorder=0)
        super().draw_episode(episode, ax)
        ax.set(xlabel="Time index", ylabel="Voltage (mV)")

    def _agreeing(self, episodes: fl.Episodes) -> Float[Tensor, "batch neuron"]:
        """Equal weights on the neurons that fit the context best, which is exactly."""
        times, seen = episodes.x_context[..., 0].cpu().long(), episodes.y_context[..., 0].cpu()
        span = int(times.max()) + 1 if episodes.n_context else 1
        traces = self._grid.traces[:, :span].double()
        counts, sums = (
            traces.new_zeros(len(times), span).scatter_add_(1, times, values.double())
            for values in (torch.ones_like(seen), seen)
        )
        errors = counts @ traces.square().T - 2 * sums @ traces.T  # up to a constant
        best = (errors <= errors.amin(-1, keepdim=True) + _INDISTINGUISHABLE).float()
        return best / best.sum(-1, keepdim=True)

    @property
    def _grid(self) -> _Grid:
        return _Grid.shared(self.protocol, self.current_noise)
