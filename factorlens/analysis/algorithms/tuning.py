"""The settings that bring an algorithm nearest to a model."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

import numpy as np
from scipy.optimize import minimize

from factorlens.core.algorithms import Algorithm

NEGLIGIBLE = 0.05  # a difference between two distances, as a share of the smaller

_DECADES = 6  # to either side of a setting's own value
_WHOLE_DECADES = 2  # above a whole number, which may be a number of steps to take
_NEIGHBOURS = 4
_EXACT = 1e-6  # of the next whole number's distance
_UNUSABLE = (ArithmeticError, LookupError, RuntimeError, ValueError)
_COARSE_STEP, _FINE_STEP = 1 / 2, 1 / 8  # in decades
_FARTHEST = 1e100  # in place of what a diverging algorithm gives


Values = tuple[float, ...]


def tuned(algorithm: Algorithm, distance: Callable[[Algorithm], float]) -> Algorithm:
    """Unless the gain matters, nothing changes."""
    if not algorithm.settings:
        return algorithm
    untuned = distance(algorithm)
    is_whole = any(isinstance(each, int) for each in algorithm.settings.values())

    @cache
    def attempt(values: tuple[float, ...]) -> float:
        try:
            found = distance(_with(algorithm, values))
        except _UNUSABLE:
            if not is_whole:
                raise
            return _FARTHEST  # as with more neighbours than examples
        return found if found < _FARTHEST else _FARTHEST

    best = _best_whole(_searched(tuple(algorithm.settings.values()), attempt), attempt)
    at_floor = [
        n for n, v in zip(algorithm.settings, best, strict=True) if v == 1 and isinstance(v, int)
    ]
    above = tuple(2 if isinstance(each, int) and each == 1 else each for each in best)
    if at_floor and attempt(best) > _EXACT * attempt(above):
        # No whole number fits, so this may be a real one, written as in {"penalty": 1}.
        real = _with(algorithm, best).with_settings(**dict.fromkeys(at_floor, 1.0))
        with suppress(AssertionError, TypeError, *_UNUSABLE):
            if (found := tuned(real, distance)) is not real:
                return found
    if (1 + NEGLIGIBLE) * attempt(best) < min(untuned, _FARTHEST):
        return _with(algorithm, best)
    return algorithm


def _with(algorithm: Algorithm, values: Values) -> Algorithm:
    return algorithm.with_settings(**dict(zip(algorithm.settings, values, strict=True)))


def _searched(own: Values, attempt: Callable[[Values], float]) -> Values:
    """Grids along each setting, then a local search."""
    tried: dict[Values, float] = {}

    def at(decades: Iterable[float]) -> float:
        values = tuple(map(_scaled, own, decades))
        return tried.setdefault(values, attempt(values))

    axes = np.eye(len(own))
    best = np.zeros(len(own))
    for reach, step in ((_DECADES, _COARSE_STEP), (_COARSE_STEP, _FINE_STEP)):
        offsets = sorted(np.linspace(-reach, reach, round(2 * reach / step) + 1), key=abs)
        for axis in axes:
            best = min((best + offset * axis for offset in offsets), key=at)
    simplex = np.vstack([best, best + _FINE_STEP * axes])
    options = {"initial_simplex": simplex, "xatol": 1e-5, "fatol": np.inf, "maxfev": 60 * len(axes)}
    minimize(at, best, method="Nelder-Mead", options=options)
    return min(tried, key=tried.__getitem__)


def _scaled(own: float, decades: float) -> float:
    if isinstance(own, int):
        return max(1, round(own * 10 ** min(float(decades), _WHOLE_DECADES)))
    return own * 10 ** float(np.clip(decades, -_DECADES, _DECADES))


def _best_whole(values: Values, attempt: Callable[[Values], float]) -> Values:
    """A search by factors can step over the best whole number, so its neighbours are tried."""
    for place, value in enumerate(values):
        if isinstance(value, int):
            near = sorted(
                range(max(1, value - _NEIGHBOURS), value + _NEIGHBOURS + 1),
                key=lambda each: abs(each - value),
            )
            values = min(((*values[:place], n, *values[place + 1 :]) for n in near), key=attempt)
    return values
