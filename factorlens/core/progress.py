"""Progress bars that appear only once some work turns out to be long."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")

_PATIENCE = 5.0  # seconds

_is_silent: ContextVar[bool] = ContextVar("is_silent", default=False)


@contextmanager
def silenced(is_silent: bool = True) -> Iterator[None]:
    token = _is_silent.set(is_silent or _is_silent.get())
    try:
        yield
    finally:
        _is_silent.reset(token)


@contextmanager
def progress_bar(what: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """It gives the function that advances the bar. Work inside it gets no bar of its own."""
    with _bar(range(total), what, unit) as bar, silenced():
        yield bar.update


def tracked(jobs: Sequence[T], what: str) -> Iterator[T]:
    """For a few long jobs, each of which may show a bar of its own."""
    yield from _bar(jobs, what, "job") if len(jobs) > 1 else jobs


def new_bar(steps: Iterable[T], what: str, is_shown: bool, **options: Any) -> "tqdm[T]":
    """One that appears at once. Passing `disable=False` would overrule the user's TQDM_DISABLE."""
    if not is_shown:
        options["disable"] = True
    return tqdm(steps, what, **options)


def _bar(steps: Sequence[T], what: str, unit: str) -> "tqdm[T]":
    is_shown = not _is_silent.get()
    return new_bar(steps, what, is_shown, unit=unit, delay=_PATIENCE, leave=False, smoothing=0)
