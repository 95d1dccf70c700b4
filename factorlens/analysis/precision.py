"""A user's autocast or device is for the model, and not for the analyses' own arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor

_WITHOUT_FLOAT64 = ("mps",)


@contextmanager
def full_precision() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False):
        yield


def in_float64(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """On their own device or, if that has no float64, on the CPU."""
    return (values.cpu() if values.device.type in _WITHOUT_FLOAT64 else values).double()
