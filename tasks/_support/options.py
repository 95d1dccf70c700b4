"""Checks on the options of the built-in tasks, and defaults that several have."""

import numbers
from collections.abc import Collection, Sequence

import factorlens as fl

PAPER_CONTEXT = (16, 128)  # Mittal et al.'s
OOD_SCALE = 3  # by which they multiply the queries
WITH_MUON = fl.TrainingSettings(steps=3000, batch_size=32, optimizer="muon", lr=5e-3)

_WIDEST = 2**13  # tables and reference predictors hold a width's square
_LARGEST = 1e15  # float32 still holds its square


def check_count(name: str, value: int, *, at_least: int = 1, at_most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}.")
    if at_most is not None and value > at_most:
        raise ValueError(f"{name} is {value:,}, and the limit is {at_most:,}. Make it smaller.")
    return int(value)


def check_width(name: str, value: int, *, at_least: int = 1) -> int:
    return check_count(name, value, at_least=at_least, at_most=_WIDEST)


def check_size(name: str, value: float, *, or_zero: bool = False) -> float:
    if not (0 < value <= _LARGEST or (or_zero and value == 0)):
        least = "0 or more" if or_zero else "above 0"
        raise ValueError(f"{name} must be {least}, up to the limit of {_LARGEST:.0e}; got {value}.")
    return float(value)


def check_share(name: str, share: float, *, at_most: float = 1) -> float:
    if not 0 <= share <= at_most:
        raise ValueError(f"{name} must be between 0 and {at_most}, got {share}.")
    return float(share)


def check_choice(name: str, value: str, known: Collection[str]) -> str:
    if value not in known:
        raise ValueError(f"Unknown {name} {value!r}. Known: {', '.join(known)}.")
    return value


def longest_context(n_context: int | Sequence[int]) -> int:
    """From the ends alone, since a range may be too long to go through."""
    ends = [*n_context[:1], *n_context[-1:]] if isinstance(n_context, Sequence) else [n_context]
    return max((check_count("n_context", each, at_least=0) for each in ends), default=0)
