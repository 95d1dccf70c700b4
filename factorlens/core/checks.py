"""Refusing bad arguments, and requests too large for the memory, with the cause and the fix."""

import difflib
import itertools
import math
import numbers
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from jaxtyping import Shaped
from torch import Tensor

_MOST_NAMES_LISTED = 12
_TOO_SMALL_TO_ASK = 2**26  # asking the system would cost more than drawing a training batch
_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_Value = TypeVar("_Value")


class UnknownNameError(KeyError, ValueError):
    """A name that is not among the known ones. The message lists the near matches."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would wrap the message in quotes


def unknown_name(what: str, name: object, known: Iterable[str]) -> UnknownNameError:
    names = list(known)
    typed = str(name).lower()
    near = difflib.get_close_matches(typed, names, n=3)
    near += [other for other in names if typed in other.lower() and other not in near][:3]
    message = f"Unknown {what} {name!r}."
    if near:
        message += f" Did you mean {' or '.join(map(repr, near))}?"
    if not near or len(names) <= _MOST_NAMES_LISTED:
        shown = ", ".join(map(repr, names[:_MOST_NAMES_LISTED])) or "none"
        hidden = len(names) - _MOST_NAMES_LISTED
        message += f" Known: {shown}" + (f" and {hidden} more." if hidden > 0 else ".")
    return UnknownNameError(message)


def check_name(what: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise unknown_name(what, name, known)


def check_count(what: str, value: object, *, at_least: int = 1, at_most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be a whole number, got {value!r}.")
    if int(value) < at_least:
        raise ValueError(f"{what} must be at least {at_least}, got {value}.")
    if at_most is not None and int(value) > at_most:
        raise ValueError(
            f"{what} is {value:,}, and the limit is {at_most:,}. Choose a smaller number."
        )
    return int(value)


def listed(what: str, values: Iterable[_Value], *, at_most: int = 2**16) -> list[_Value]:
    """A user's values as a list. A huge range or an endless iterator is refused, not listed."""
    first = list(itertools.islice(values, at_most + 1))
    if len(first) > at_most:
        raise ValueError(
            f"{what} has more than {at_most:,} values, which is the limit. Give fewer."
        )
    return first


def check_positive(what: str, value: object, *, or_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, got {value!r}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        bound = "zero or more" if or_zero else "above zero"
        raise ValueError(f"{what} must be finite and {bound}, got {value}.")
    return number


def check_finite(what: str, values: Shaped[Tensor, "..."]) -> None:
    bad = ~torch.isfinite(values)
    if bad.any():
        raise ValueError(
            f"{what} holds {int(bad.sum())} NaN or infinite values, the first at index "
            f"{bad.nonzero()[0].tolist()}. Remove or replace them."
        )


def check_memory(what: str, n_bytes: int, fix: str, device: torch.device | str = "cpu") -> None:
    """Raise a `MemoryError` with the size needed, unless that much is free."""
    if n_bytes > _TOO_SMALL_TO_ASK and n_bytes > (free := free_memory(torch.device(device))):
        raise MemoryError(
            f"{what} would need {_in_words(n_bytes)}, and {_in_words(free)} is free on {device}. "
            f"{fix}"
        )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    # In a container or a Slurm job, the machine's figure overstates what this process may take.
    own = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(cap - own for cap in _limits())]))


def _limits() -> Iterator[int]:
    """Those of this process's control groups and their parents, in versions 1 and 2."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            inside = Path(group.lstrip("/"))
            for folder in (inside, *inside.parents):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    yield int((_CGROUP_ROOT / controllers / folder / name).read_text())


def _in_words(n_bytes: int) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.0f} MB"
