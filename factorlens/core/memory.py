"""Refusing a request that cannot fit, before the system kills the process for it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_TOO_SMALL_TO_ASK = 2**26  # asking the system would cost more than drawing a training batch
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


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
