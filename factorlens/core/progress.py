"""Progress bars that appear only once some work turns out to be long."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm.auto import tqdm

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
    if _is_silent.get():
        yield lambda n: None
        return
    bar = tqdm(desc=what, total=total, unit=unit, delay=_PATIENCE, leave=False, smoothing=0)
    with bar, silenced():
        yield bar.update
