"""Whether results of other code or data are accepted, and what to say when they are not."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_MOST_NAMED = 4

# A sweep's `accept_old` reaches the calls of `train` in its jobs, which add the folders they took.
_accepted: ContextVar[list[Path] | None] = ContextVar("accepted", default=None)
_before_use: dict[tuple[Path | None, frozenset[tuple[str, str]]], Mapping[str, str]] = {}


@contextmanager
def accepting(accept_old: bool) -> Iterator[list[Path]]:
    """It gives the folders whose old results were taken meanwhile."""
    if not isinstance(accept_old, bool):
        raise TypeError(f"accept_old must be True or False, got {accept_old!r}.")
    outer = _accepted.get()
    taken = [] if outer is None else outer
    token = _accepted.set(taken if accept_old else outer)
    try:
        yield taken
    finally:
        _accepted.reset(token)


def is_accepting() -> bool:
    return _accepted.get() is not None


def accept_or_refuse(folder: Path, what: str, changes: list[str], otherwise: str) -> None:
    if (taken := _accepted.get()) is None:
        more = ["and more"] * (len(changes) > _MOST_NAMED)
        raise FileExistsError(
            f"{folder} holds {what} that other code or data may have made "
            f"({'; '.join(changes[:_MOST_NAMED] + more)}). {otherwise}, or pass accept_old=True to "
            "take the old results as they are."
        )
    taken.append(folder)


def changed_parts(saved: Mapping[str, str] | None, now: Mapping[str, str]) -> list[str]:
    """In words, from two of `Contents.parts`."""
    if saved is None:
        return ["it is from an earlier release, or was resumed with accept_old"]
    names = [name for name in {**now, **saved} if saved.get(name) != now.get(name)]
    in_both = [name for name in names if name in saved and name in now]
    return [f"{name} has changed" for name in in_both] or [
        f"{name} is {'new' if name in now else 'gone'}" for name in names
    ]


def note_use(before: Mapping[str, str], after: Mapping[str, str], run: Path | None = None) -> None:
    """A call may change what it reads, such as a cache or a counter."""
    if after != before:
        _before_use[run and run.resolve(), frozenset(after.items())] = before


def before_use(parts: Mapping[str, str], run: Path | None = None) -> Mapping[str, str]:
    """The parts as they were, if only earlier jobs, or calls for this run, have changed them."""
    return _before_use.get((run and run.resolve(), frozenset(parts.items())), parts)
