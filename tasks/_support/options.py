"""Checks on the options of the built-in tasks."""

import math
import numbers
from collections.abc import Collection, Sequence

_WIDEST = 2**13  # tables and reference predictors hold a width's square
_LARGEST = 1e15  # float32 still holds its square


def check_count(name: str, value: int, *, at_least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}.")
    return int(value)


def check_width(name: str, value: int, *, at_least: int = 1) -> int:
    if check_count(name, value, at_least=at_least) > _WIDEST:
        raise ValueError(
            f"{name} is {value:,}, and the limit is {_WIDEST:,}. Choose a smaller number."
        )
    return int(value)


def longest_context(n_context: int | Sequence[int]) -> int:
    """From the ends alone, since a range may be too long to go through."""
    ends = [*n_context[:1], *n_context[-1:]] if isinstance(n_context, Sequence) else [n_context]
    return max((check_count("n_context", each, at_least=0) for each in ends), default=0)


def check_positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be finite and above 0, got {value}.")
    return _check_size(name, value)


def check_noise(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} is a standard deviation and must be 0 or more, got {value}.")
    return _check_size(name, value)


def _check_size(name: str, value: float) -> float:
    if value > _LARGEST:
        raise ValueError(f"{name} is above {_LARGEST:.0e}, which is the limit. Make it smaller.")
    return float(value)


def check_choice(name: str, value: str, known: Collection[str]) -> str:
    if value not in known:
        raise ValueError(f"Unknown {name} {value!r}. Known: {', '.join(known)}.")
    return value


def check_share(name: str, share: float) -> float:
    if not 0 <= share <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {share}.")
    return float(share)
