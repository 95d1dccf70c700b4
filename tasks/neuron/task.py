"""Predicting a neuron's voltage from samples of it, from Mittal et al."""

import hashlib
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import factorlens as fl

from .._support.device_tables import on_device
from .._support.downloads import cache_dir
from .._support.normal_inputs import OOD_SCALE, PAPER_CONTEXT
from .._support.options import check_choice, check_count, check_noise
from . import simulation as neuron

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Samples = Float[Tensor, "batch n 1"]

_GRID_SIZE, _LARGEST_CONDUCTANCE = 80, 40.0
_GRID_STEP = _LARGEST_CONDUCTANCE / (_GRID_SIZE - 1)
_N_TIMES = 1000
_INDISTINGUISHABLE = 1e-8  # mV², summed over the context: the rounding of float32 traces


class _Grid(NamedTuple):
    conductances: Float[Tensor, "neuron 2"]
    traces: Float[Tensor, "neuron time"]


class HodgkinHuxley(fl.Task):
    """x is a time index, and y a neuron's voltage then, in mV. A sample is 0.12 ms.

    The latents `g_na` and `g_k` lie on an 80 by 80 grid from 0 to 40 mS/cm². A query is never in
    its context. In the `ood` split, the queries' indices are then tripled.

    Args:
        protocol: `"constant"` applies the current throughout, as the authors' code does, and
            `"pulse"` from 10 to 110 ms, as sbi does.
        current_noise: The noise on the current; sbi has 0.1. Each neuron has one fixed trace.
        horizon: The number of time indices that training sees.
        n_context: The context length, or the shortest and the longest.
    """

    has_ood_split = True
    reference_name = "Bayes"
    training = fl.TrainingSettings(steps=3000, batch_size=32, optimizer="muon", lr=5e-3)

    def __init__(
        self,
        *,
        protocol: str = "constant",
        current_noise: float = 0.0,
        horizon: int = 250,
        n_context: fl.ContextLength = PAPER_CONTEXT,
    ) -> None:
        self.protocol = check_choice("protocol", protocol, neuron.PROTOCOLS)
        self.current_noise = check_noise("current_noise", current_noise)
        if check_count("horizon", horizon, at_least=2) > _N_TIMES:
            raise ValueError(f"horizon must be at most {_N_TIMES}, got {horizon}.")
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
        chosen = check_choice("protocol", protocol or self.protocol, neuron.PROTOCOLS)
        with torch.device("cpu"):
            voltages = neuron.simulate(g_na, g_k, neuron.PROTOCOLS[chosen])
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
        traces = self._grid(x.device).traces
        voltages = traces[(_GRID_SIZE * row + column)[:, None, None], x.round().long()]
        return voltages.where(on_grid, torch.nan)

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """The mean of the grid's neurons that agree with the context."""
        means = self._agreeing(episodes) @ self._grid(torch.device("cpu")).conductances
        return dict(zip(self.latents, means.to(episodes.device).unbind(-1), strict=True))

    def reference(self, episodes: fl.Episodes) -> Samples:
        mean_traces = self._agreeing(episodes) @ self._grid(torch.device("cpu")).traces
        return mean_traces.to(episodes.device)[..., None].gather(1, episodes.x_query.long())

    def context_free(self, episodes: fl.Episodes) -> Samples:
        return self._grid(episodes.device).traces.mean(0)[episodes.x_query.long()]

    def draw_episode(self, episode: fl.Episodes, ax: "Axes") -> None:
        last = max(self.horizon, int(episode.x.max()) + 1)
        times = torch.arange(last).float()[None, :, None]
        ax.plot(self.g(times, episode.latents).flatten(), color="0.75", linewidth=1, zorder=0)
        super().draw_episode(episode, ax)
        ax.set(xlabel="Time index", ylabel="Voltage (mV)")

    def _agreeing(self, episodes: fl.Episodes) -> Float[Tensor, "batch neuron"]:
        """Equal weights on the neurons that fit the context best, which is exactly."""
        times, seen = episodes.x_context[..., 0].cpu().long(), episodes.y_context[..., 0].cpu()
        span = int(times.max()) + 1 if episodes.n_context else 1
        traces = self._grid(torch.device("cpu")).traces[:, :span].double()
        counts, sums = (
            traces.new_zeros(len(times), span).scatter_add_(1, times, values.double())
            for values in (torch.ones_like(seen), seen)
        )
        errors = counts @ traces.square().T - 2 * sums @ traces.T  # up to a constant
        best = (errors <= errors.amin(-1, keepdim=True) + _INDISTINGUISHABLE).float()
        return best / best.sum(-1, keepdim=True)

    def _grid(self, device: torch.device) -> _Grid:
        return on_device(_load_grid, device, self.protocol, self.current_noise)


def _load_grid(protocol: str, noise: float) -> _Grid:
    """Simulated once, and then read from the user's cache."""
    axis = _GRID_STEP * torch.arange(_GRID_SIZE, dtype=torch.float64)
    conductances = torch.cartesian_prod(axis, axis)
    recipe = Path(neuron.__file__).read_bytes() + f"{protocol} {noise} {axis.tolist()}".encode()
    file = cache_dir() / f"hodgkin-huxley-{hashlib.sha256(recipe).hexdigest()[:16]}.npz"
    # The archive's checksum turns a damaged file into one of these errors.
    unreadable = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
    with suppress(*unreadable), file.open("rb") as stream:
        return _Grid(conductances.float(), torch.from_numpy(np.load(stream)["traces"]))
    g_na, g_k = conductances.T
    traces = neuron.simulate(g_na, g_k, neuron.PROTOCOLS[protocol], noise)[:, :_N_TIMES].float()
    with suppress(OSError):  # without a cache it only takes longer
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}.npz")
        np.savez(partial, traces=traces.numpy())
        partial.replace(file)
    return _Grid(conductances.float(), traces)
