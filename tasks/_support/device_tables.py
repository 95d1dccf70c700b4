"""Look-up tables that are built once, and copied once to each device."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

Tables = TypeVar("Tables", bound=tuple[torch.Tensor, ...])


def on_device(build: Callable[..., Tables], device: torch.device, *options: Any) -> Tables:
    """The named tuple of tensors that `build(*options)` makes on the CPU."""
    tables: Tables = _cached(build, device, *options)
    return tables


@cache
def _cached(build: Callable[..., Any], device: torch.device, *options: Any) -> Any:
    # Tensors made in inference mode could not be used in a later backward pass.
    with torch.inference_mode(False):
        if device.type == "cpu":
            with torch.device("cpu"):  # whatever the user's default is
                return build(*options)
        tables = _cached(build, torch.device("cpu"), *options)
        return type(tables)(*(table.to(device) for table in tables))
