"""Random streams that never touch global state, and that torch's defaults do not change."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.checks import check_count


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A seed for one purpose, so that one user-facing seed gives many unrelated streams."""
    text = "/".join(map(str, (check_count("seed", seed, at_least=0), *purpose)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


def seeded_generator(
    seed: int, *purpose: str | int, device: torch.device | str = "cpu"
) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, *purpose))


@dataclass(frozen=True)
class Draw:
    """Where a task gets its random numbers, and what they are for.

    Attributes:
        generator: Pass it to any torch sampler that the methods here do not cover.
        split: `"train"`, `"validation"`, `"test"` or `"ood"`.
        step: The training step that the episodes are for, counted from 0; otherwise `None`.
        counterpart: When one side of a counterfactual is drawn, the other side's latents.
    """

    generator: torch.Generator
    split: str
    step: int | None = None
    counterpart: Mapping[str, Tensor] | None = None

    @property
    def device(self) -> torch.device:
        return self.generator.device

    def normal(self, *shape: int | Sequence[int]) -> Float[Tensor, "..."]:
        """Standard normal values."""
        return self._floats(torch.randn, _sizes(shape))

    def uniform(self, *shape: int | Sequence[int]) -> Float[Tensor, "..."]:
        """Uniform values in [0, 1)."""
        return self._floats(torch.rand, _sizes(shape))

    def integers(self, high: int, *shape: int | Sequence[int]) -> Int[Tensor, "..."]:
        """Uniform integers from 0 to `high - 1`."""
        return torch.randint(high, _sizes(shape), generator=self.generator, device=self.device)

    def copy(self) -> Self:
        """A stream that will give the same numbers as this one."""
        twin = torch.Generator(self.device)
        twin.set_state(self.generator.get_state())
        return replace(self, generator=twin)

    def _floats(self, sampler: Callable[..., Tensor], sizes: list[int]) -> Float[Tensor, "..."]:
        # Drawn in another dtype, one seed would give other numbers, and so another latent pool.
        drawn = sampler(sizes, generator=self.generator, device=self.device, dtype=torch.float32)
        return drawn.to(torch.promote_types(torch.get_default_dtype(), torch.float32))


def _sizes(shape: Sequence[int | Sequence[int]]) -> list[int]:
    return [size for part in shape for size in (part if isinstance(part, Sequence) else [part])]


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
    is_built_in = any(cls.__module__.startswith("factorlens_tasks.") for cls in task_class.__mro__)
    return usual_defaults(torch.float32 if is_built_in else wanted_dtype())
