"""Keeping torch's default device and dtype from changing what a seed gives."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch

_users_dtype: ContextVar[torch.dtype | None] = ContextVar("users_dtype", default=None)


def wanted_dtype() -> torch.dtype:
    """The user's default if it is float64. Half precision is too coarse for data and weights."""
    return torch.promote_types(_users_dtype.get() or torch.get_default_dtype(), torch.float32)


@contextmanager
def usual_defaults(dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Inside it, tensors are made on the CPU and in this dtype. It also serves as a decorator."""
    before, token = torch.get_default_dtype(), _users_dtype.set(wanted_dtype())
    torch.set_default_dtype(dtype)
    try:
        # A device in force slows every call of torch, so it is set only where it has to be.
        with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(before)
        _users_dtype.reset(token)


def defaults_for(task_class: type) -> AbstractContextManager[None]:
    """A user's own task may hold tensors in their default dtype. The built-in ones never do."""
    is_built_in = any(
        base.__module__.startswith("factorlens_tasks.") for base in task_class.__mro__
    )
    return usual_defaults(torch.float32 if is_built_in else wanted_dtype())
