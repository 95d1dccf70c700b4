"""The settings that bring an algorithm nearest to a model."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy.optimize import minimize

from factorlens.core.algorithms.algorithm import Algorithm

NEGLIGIBLE = 0.05  # a difference between two distances, as a share of the smaller

_DECADES = 6  # to either side of a setting's own value
_COARSE_STEP, _FINE_STEP = 1 / 2, 1 / 8  # in decades
_FARTHEST = 1e100  # in place of what a diverging algorithm gives


def tuned(algorithm: Algorithm, distance: Callable[[Algorithm], float]) -> Algorithm:
    """Grids along each setting, then a local search. Unless the gain matters, nothing changes."""
    if not algorithm.settings:
        return algorithm
    tried: dict[tuple[float, ...], float] = {}

    def at(decades: Iterable[float]) -> Algorithm:
        pairs = zip(algorithm.settings.items(), decades, strict=True)
        return algorithm.with_settings(**{n: own * 10 ** float(d) for (n, own), d in pairs})

    def attempt(decades: Iterable[float]) -> float:
        if (key := tuple(np.clip(list(decades), -_DECADES, _DECADES))) not in tried:
            found = distance(at(key))
            tried[key] = found if found < _FARTHEST else _FARTHEST
        return tried[key]

    axes = np.eye(len(algorithm.settings))
    untuned = attempt(best := np.zeros(len(axes)))
    for reach, step in ((_DECADES, _COARSE_STEP), (_COARSE_STEP, _FINE_STEP)):
        offsets = sorted(np.linspace(-reach, reach, round(2 * reach / step) + 1), key=abs)
        for axis in axes:
            best = min((best + offset * axis for offset in offsets), key=attempt)
    simplex = np.vstack([best, best + _FINE_STEP * axes])
    options = {"initial_simplex": simplex, "xatol": 1e-5, "fatol": np.inf, "maxfev": 60 * len(axes)}
    minimize(attempt, best, method="Nelder-Mead", options=options)
    found = min(tried, key=tried.__getitem__)
    return at(found) if (1 + NEGLIGIBLE) * tried[found] < untuned else algorithm
