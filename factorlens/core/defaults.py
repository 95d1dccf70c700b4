"""Keeping torch's default device and dtype from changing what a seed gives."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch

_users: ContextVar[tuple[torch.dtype, torch.device] | None] = ContextVar("users", default=None)


def _users_defaults() -> tuple[torch.dtype, torch.device]:
    return _users.get() or (torch.get_default_dtype(), torch.empty(0).device)


def wanted_dtype() -> torch.dtype:
    """The user's default if it is float64. Half precision is too coarse for data and weights."""
    return torch.promote_types(_users_defaults()[0], torch.float32)


@contextmanager
def usual_defaults(dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Inside it, tensors are made on the CPU and in this dtype. It also serves as a decorator."""
    token = _users.set(_users_defaults())
    try:
        with _defaults(dtype, torch.device("cpu")):
            yield
    finally:
        _users.reset(token)


def users_defaults() -> AbstractContextManager[None]:
    """Inside `usual_defaults`, for a user's model, which may count on their own."""
    return _defaults(*_users_defaults())


@contextmanager
def _defaults(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        # A device in force slows every call of torch, so it is set only where it has to be.
        with nullcontext() if torch.empty(0).device == device else device:
            yield
    finally:
        torch.set_default_dtype(before)


def defaults_for(task_class: type) -> AbstractContextManager[None]:
    """A user's own task may hold tensors in their default dtype. The built-in ones never do."""
    is_built_in = any(
        base.__module__.startswith("factorlens_tasks.") for base in task_class.__mro__
    )
    return usual_defaults(torch.float32 if is_built_in else wanted_dtype())
