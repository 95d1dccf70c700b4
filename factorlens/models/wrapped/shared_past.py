"""Kept keys and values that several rows of a pass attend to, without a copy for each row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils._pytree import tree_map_only

from factorlens.core.batch import Rows

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_DESCRIPTIONS = tuple(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device"))
_NEW_AXIS = ((slice(None), slice(None), None, slice(None), slice(None)),)


class Copies(NamedTuple):
    """For each row of a pass: its episode, and how many earlier rows have the same one."""

    episodes: Rows
    turns: Rows
    most: int

    @classmethod
    def of(cls, episodes: Rows, device: torch.device) -> Self:
        (rising, order), turns = episodes.sort(stable=True), torch.empty_like(episodes)
        turns[order] = torch.arange(len(order)) - torch.searchsorted(rising, rising)
        return cls(episodes.to(device), turns.to(device), int(turns.max()) + 1)

    def times(
        self, left: Float[Tensor, "row head new a"], right: Float[Tensor, "episode head a b"]
    ) -> Float[Tensor, "row head new b"]:
        at = self.episodes.to(left.device), slice(None), self.turns.to(left.device)
        grid = left.new_zeros(*right.shape[:2], self.most, *left.shape[2:])
        grid[at] = left
        return torch.unflatten(grid.flatten(2, 3) @ right, 2, (self.most, -1))[at]


class SharedPast(Tensor):
    """Stands for each row's episode's past, followed by the row's own new keys or values.

    It is not written out for what attention usually does: repeating heads, transposing and
    multiplying. Any other operation gets the ordinary tensor.
    """

    _parts: tuple[Tensor, Tensor]
    _copies: Copies
    _axis: int  # of the positions

    @classmethod
    def of(cls, past: Tensor, new: Tensor, copies: Copies, axis: int = -2) -> Tensor:
        shape = list(new.shape)
        shape[axis] += past.shape[axis]
        # If anything reads its own memory, the answers show it.
        self = new.new_full((), torch.nan).expand(shape).as_subclass(cls)
        self._parts, self._copies, self._axis = (past, new), copies, axis
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        found, kwargs = None, kwargs or {}
        if func in _PRODUCTS and not kwargs and not isinstance(args[0], cls):
            found = args[1]._after(args[0])
        elif args and isinstance(args[0], cls):
            found = args[0]._rearranged(func, tuple(args[1:]), kwargs)
        if found is not None:
            return found
        args, kwargs = tree_map_only(cls, cls._written_out, (args, kwargs))
        return func(*args, **kwargs)

    def _written_out(self) -> Tensor:
        past, new = self._parts
        return torch.cat([past[self._copies.episodes.to(past.device)], new], self._axis)

    def _after(self, left: Tensor) -> Tensor | None:
        """`left @ self`."""
        past, new = self._parts
        if not (left.ndim == new.ndim == 4 and left.shape[:2] == new.shape[:2]):
            return None
        if self._axis == -1:
            return torch.cat([self._copies.times(left, past), left @ new], -1)
        n_past = past.shape[-2]
        return self._copies.times(left[..., :n_past], past) + left[..., n_past:] @ new

    def _rearranged(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        """If the operation leaves rows and positions alone, it is done to each part."""
        shape, axis, parts = self.shape, self._axis, self._parts
        rows_and_positions = shape[0], *shape[-2:]
        if kwargs != ({"dim": 1} if func is Tensor.repeat_interleave else {}):
            return None
        if func is Tensor.transpose and {n % len(shape) - len(shape) for n in args} == {-2, -1}:
            past, new, axis = parts[0].mT, parts[1].mT, -3 - axis
        elif func in (Tensor.expand, Tensor.reshape) and args[:1] + args[-2:] == rows_and_positions:
            past, new = (func(each, len(each), *args[1:-2], *each.shape[-2:]) for each in parts)
        elif func is Tensor.repeat_interleave or (func is Tensor.__getitem__ and args == _NEW_AXIS):
            past, new = (func(each, *args, **kwargs) for each in parts)
        else:
            return None
        return self.of(past, new, self._copies, axis)
