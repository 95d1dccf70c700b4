"""A user's autocast is for the model, and not for the analyses' own arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False):
        yield
