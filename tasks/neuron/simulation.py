"""The Hodgkin-Huxley neuron of the sbi tutorial, in mV, ms and mS/cm²."""

import math
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

Values = Float[Tensor, " n"]

_G_LEAK, _G_M = 0.1, 0.07
_E_LEAK, _E_NA, _E_K = -70.0, 53.0, -107.0
_RESTING_VOLTAGE = -70.0
_CURRENT = 3.24806  # µA/cm², into a capacitance of 1 µF/cm²
_DURATION = 120.0
_SUBSTEPS = 12  # with one step a sample, spikes drift and the error is 12 mV


class Protocol(NamedTuple):
    n_samples: int
    current_on: float
    current_off: float


PROTOCOLS = {"constant": Protocol(1000, 0.0, math.inf), "pulse": Protocol(1001, 10.0, 110.0)}


def simulate(
    g_na: Values, g_k: Values, protocol: Protocol, noise: float = 0.0
) -> Float[Tensor, "n n_samples"]:
    """Exponential Euler on the CPU, in float64. The current's noise is the same at every call."""
    g_na, g_k = g_na.detach().cpu().double(), g_k.detach().cpu().double()
    dt = _DURATION / (protocol.n_samples - 1) / _SUBSTEPS
    voltage = torch.full_like(g_na, _RESTING_VOLTAGE)
    gates, samples = _gate_dynamics(voltage)[0], [voltage]
    frozen_stream = np.random.RandomState(0)
    for step in range((protocol.n_samples - 1) * _SUBSTEPS):
        m, h, n, p = gates
        sodium, potassium = g_na * m**3 * h, g_k * n.square().square() + _G_M * p
        is_on = protocol.current_on <= (step + 0.5) * dt < protocol.current_off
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
