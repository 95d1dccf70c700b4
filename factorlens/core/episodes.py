"""A batch of in-context learning problems, and the lengths of their contexts."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from factorlens.core.checks import check_count, listed


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Episodes of equal length. Index it like a tensor; an integer keeps the batch axis.

    Attributes:
        x_context: Inputs of the examples that the model sees.
        y_context: Their outputs. Class labels are integers, `[batch, n_context]`.
        x_query: Inputs that the model is asked about.
        y_query: The right answers, which no model receives.
        latents: Each episode's hidden variables, `[batch, ...]`.
        factors: Properties of each item, `[batch, n_context + n_query, ...]`.
        extras: What only one task needs: tensors or lists with one entry an episode.
    """

    x_context: Shaped[Tensor, "batch n_context ..."]
    y_context: Shaped[Tensor, "batch n_context ..."]
    x_query: Shaped[Tensor, "batch n_query ..."]
    y_query: Shaped[Tensor, "batch n_query ..."]
    latents: Mapping[str, Shaped[Tensor, "batch ..."]] = field(default_factory=dict)
    factors: Mapping[str, Shaped[Tensor, "batch n_items ..."]] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("x_context", "y_context", "x_query", "y_query"):
            value = getattr(self, name)
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a torch tensor, got {type(value).__name__}.")
            if value.ndim < 2:
                raise ValueError(f"{name} has shape {list(value.shape)}; it needs [batch, n, ...].")
        batch, n_context, n_query = len(self), self.n_context, self.n_query
        expected = {
            "y_context": (self.y_context, (batch, n_context, *self.y_context.shape[2:])),
            "x_query": (self.x_query, (batch, n_query, *self.x_context.shape[2:])),
            "y_query": (self.y_query, (batch, n_query, *self.y_context.shape[2:])),
        }
        for name, value in self.latents.items():
            expected[f"latents[{name!r}]"] = (value, (batch, *value.shape[1:]))
        for name, value in self.factors.items():
            expected[f"factors[{name!r}]"] = (value, (batch, n_context + n_query, *value.shape[2:]))
        for name, (value, shape) in expected.items():
            if value.shape != shape:
                found, needed = list(value.shape), list(shape)
                raise ValueError(f"{name} has shape {found}, but the other fields need {needed}.")
        for name, extra in self.extras.items():
            if len(extra) != batch:
                raise ValueError(f"extras[{name!r}] has {len(extra)} entries for {batch} episodes.")

    @property
    def n_context(self) -> int:
        return self.x_context.shape[1]

    @property
    def n_query(self) -> int:
        return self.x_query.shape[1]

    @property
    def device(self) -> torch.device:
        return self.x_context.device

    @property
    def x(self) -> Shaped[Tensor, "batch n_items ..."]:
        """The context's inputs, then the queries'."""
        return torch.cat([self.x_context, self.x_query], dim=1)

    @property
    def y(self) -> Shaped[Tensor, "batch n_items ..."]:
        """The context's outputs, then the queries'."""
        return torch.cat([self.y_context, self.y_query], dim=1)

    def __len__(self) -> int:
        return self.x_context.shape[0]

    def __getitem__(self, index: int | slice | Sequence[int] | Shaped[Tensor, "..."]) -> Self:
        if isinstance(index, tuple):
            raise IndexError("Episodes are indexed along the batch only; index a field instead.")
        if isinstance(index, numbers.Integral):
            index = [int(index)]
        if isinstance(index, Tensor):
            index = index.cpu()
        return self._take(torch.arange(len(self), device="cpu")[index].reshape(-1))

    def _take(self, rows: Int[Tensor, " batch"]) -> Self:
        """Unchecked, so that rows on a GPU stay there, unless `extras` holds a list."""
        return self._map(
            lambda v: v[rows] if isinstance(v, Tensor) else [v[n] for n in rows.tolist()]
        )

    def to(self, device: torch.device | str) -> Self:
        """The same episodes on another device."""
        return self._map(lambda value: value.to(device) if isinstance(value, Tensor) else value)

    def batches(self, size: int) -> Iterator[Self]:
        """Consecutive parts of at most `size` episodes."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def without_context(self) -> Self:
        """The same queries with no examples before them."""
        return replace(
            self,
            x_context=self.x_context[:, :0],
            y_context=self.y_context[:, :0],
            factors={name: value[:, self.n_context :] for name, value in self.factors.items()},
        )

    def _map(self, change: Callable[[Any], Any]) -> Self:
        examples = (self.x_context, self.y_context, self.x_query, self.y_query)
        groups = (self.latents, self.factors, self.extras)
        changed = ({name: change(value) for name, value in group.items()} for group in groups)
        return type(self)(*map(change, examples), *changed)

    def __repr__(self) -> str:
        return (
            f"Episodes(batch={len(self)}, n_context={self.n_context}, n_query={self.n_query}, "
            f"latents={list(self.latents)}, factors={list(self.factors)}, device='{self.device}')"
        )


ContextLength = int | range | Sequence[int]
Curriculum = Callable[[int], ContextLength]

MOST_EXAMPLES = 2**15  # of each kind in an episode; attention costs their square
_MOST_LENGTHS = 2**12


class LengthRange(NamedTuple):
    """Both ends are included."""

    shortest: int
    longest: int

    @property
    def middle(self) -> int:
        return (self.shortest + self.longest) // 2

    def pick(self, random_number: int) -> int:
        return self.shortest + random_number % (self.longest - self.shortest + 1)


def length_range(n_context: ContextLength) -> LengthRange:
    if isinstance(n_context, range):
        if n_context.step != 1:
            raise ValueError(f"n_context must be a range with step 1, got {n_context}.")
        n_context = (n_context.start, n_context.stop - 1)
    is_pair = isinstance(n_context, Sequence) and not isinstance(n_context, str)
    given: Any = n_context if is_pair else (n_context, n_context)
    ends = [check_count("n_context", end, at_least=0, at_most=MOST_EXAMPLES) for end in given]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(
            f"n_context must be a number or a (shortest, longest) pair, got {n_context!r}."
        )
    return LengthRange(*ends)


def curve_lengths(given: Iterable[int] | None, n_context: ContextLength) -> set[int]:
    """A user's `context_lengths`. By default, the longest context and powers of two below it."""
    if given is None:
        longest = length_range(n_context).longest
        return {longest, *(2**power for power in range(longest.bit_length()))}
    return {
        check_count("A context length", each, at_least=0, at_most=MOST_EXAMPLES)
        for each in listed("context_lengths", given, at_most=_MOST_LENGTHS)
    }


def sent(tensor: Shaped[Tensor, "*shape"], device: torch.device) -> Shaped[Tensor, "*shape"]:
    """`tensor.to(device)`, which on CUDA would wait for all the work that is queued there."""
    if tensor.device.type == "cpu" and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
