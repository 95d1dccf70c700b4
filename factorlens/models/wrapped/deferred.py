"""Weights that take no memory, because each operation that needs one reads or draws it again.

To the model they are ordinary tensors on their device. So a bridge can cut a fused layer into
pieces that take no memory either, and a backward pass does not keep what the forward pass loaded.
"""

import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
_OVERWRITING = (_aten.normal_, _aten.uniform_, _aten.zero_, _aten.fill_)
_KEPT = 2**18  # numbers; a smaller matrix is not worth drawing again


class Deferred(Tensor):
    """A view of what `steps` make: the first gives a new tensor, and the others write into it.

    Attributes:
        layout_only: A tensor on the meta device with this one's shape, strides and dtype.
    """

    layout_only: Tensor
    steps: list[Callable[..., Any]]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, steps: list[Callable[..., Any]]) -> Self:
        with torch.inference_mode(False):  # where a view of a weight could not be made
            self = Tensor._make_wrapper_subclass(
                cls, *_geometry(like), dtype=like.dtype, device=device
            )
        self.layout_only, self.steps = like, steps
        return self

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"Deferred({loaded(self)!r})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first, rest, kwargs = args[0], args[1:], kwargs or {}
        if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed  # as in inference mode, where `linear` and `reshape` arrive whole
        if func._schema.is_mutable and isinstance(first, Deferred):
            first._note(func, rest, kwargs)
            return first
        if func._schema.is_mutable and isinstance(first, list):
            raise RuntimeError("Offloaded weights cannot be trained. Load the model whole.")
        if func is _aten.clone.default:
            source = cls(first.layout_only, first.device, [*first.steps])
            steps = [lambda: func(loaded(source), **kwargs)]
            return cls(func(first.layout_only, **kwargs), first.device, steps)
        if (func.is_view and func is not _aten.view.dtype) or func is _aten._unsafe_view.default:
            views = func(first.layout_only, *rest, **kwargs)
            return tree_map_only(Tensor, lambda view: cls(view, first.device, first.steps), views)
        args, kwargs = tree_map_only(Deferred, loaded, (args, kwargs))
        return func(*args, **kwargs)

    def _note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Add an operation that writes into this tensor."""
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
        geometry, device, state = _geometry(self), self.device, None
        blank = partial(_blank, self.layout_only, device)
        if torch.Tag.nondeterministic_seeded in func.tags:
            state = (kwargs.get("generator") or _default_generator(device)).get_state()
            # It runs once now, so that the next weights are drawn as they would have been.
            func(blank().as_strided(*geometry), *args, **kwargs)

        def write(whole: Tensor) -> None:
            own = {} if state is None else {"generator": torch.Generator(device).set_state(state)}
            func(whole.as_strided(*geometry), *args, **kwargs | own)

        if self.nbytes == _size(self.layout_only) and func.overloadpacket in _OVERWRITING:
            self.steps[:] = [blank]
        self.steps.append(write)


def loaded(weight: Tensor) -> Tensor:
    """The weight's values, as an ordinary tensor."""
    return _whole(weight).as_strided(*_geometry(weight)) if isinstance(weight, Deferred) else weight


def _whole(weight: Deferred) -> Tensor:
    """All that it is a view of, in one row."""
    make, *edits = weight.steps
    whole: Tensor = make()
    for edit in edits:
        edit(whole)
    return whole.as_strided([_size(whole) // whole.itemsize], [1])


class DeferringMatrices(TorchFunctionMode):
    """A model that is built under this has the weights that it would have had, but holds few."""

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        made = func(*args, **kwargs or {})
        if func is not torch.empty or made.ndim < 2 or made.numel() < _KEPT or made.is_meta:
            return made
        like = torch.empty_like(made, device="meta")
        return Deferred(like, made.device, [partial(_blank, like, made.device)])


def keep_on_disk(weights: Iterable[Tensor]) -> None:
    """A CPU reads weights far faster than it draws them. With little room, this does nothing."""
    own = {id(each.steps): each for each in weights if isinstance(each, Deferred) and each.is_cpu}
    n_bytes = sum(_size(each.layout_only) for each in own.values())
    if not own or 2 * n_bytes > shutil.disk_usage(tempfile.gettempdir()).free:
        return
    file = tempfile.TemporaryFile()  # noqa: SIM115, as it lasts as long as the weights do

    def read(start: int, size: int, dtype: torch.dtype) -> Tensor:
        pages = mmap.mmap(file.fileno(), size, offset=start, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=dtype)

    weakref.finalize(read, file.close)
    for weight in own.values():
        start = file.seek(-file.tell() % mmap.ALLOCATIONGRANULARITY, os.SEEK_CUR)
        size = file.write(_whole(weight).view(torch.uint8).numpy().data)
        weight.steps[:] = [partial(read, start, size, weight.dtype)]
    file.flush()


def _blank(like: Tensor, device: torch.device) -> Tensor:
    """On a CPU it is not from malloc, which holds on to what is freed: in the end, all of it."""
    if device.type != "cpu":
        return torch.empty(_size(like) // like.itemsize, dtype=like.dtype, device=device)
    pages = mmap.mmap(-1, _size(like), access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has this way to fewer page faults
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=like.dtype)


def _size(view: Tensor) -> int:
    """In bytes, of all that it is a view of."""
    return view.untyped_storage().nbytes()


@contextmanager
def seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    """Not by `torch.manual_seed`, which would reach every other device too."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        for generator in (torch.default_generator, _default_generator(device)):
            generator.manual_seed(seed)
        yield


def _default_generator(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator


def _geometry(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
