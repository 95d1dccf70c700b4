"""Telling one job of a sweep from another, in this process and in any later one.

A job's folder is named after its arguments, so that other arguments are another job. Its record
has the contents of all that it reaches, which show whether its result still stands.
"""

import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch

from factorlens.core.task import Task
from factorlens.training.resuming.accepting import before_use, note_use
from factorlens.training.resuming.contents import Contents
from factorlens.training.resuming.files import project_folder

Point = Mapping[str, Any]

_LONGEST_LABEL = 80
_KEY_LENGTH = 12


class JobKeys:
    """For one function. A value that many points share is read once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.project, self._function = project_folder(), function
        self._names = Contents(self.project, deep=False)
        self._read: dict[tuple[str, int], tuple[object, Contents]] = {}

    def key(self, point: Point) -> str:
        return self._names.digest(sorted(point.items()))[:_KEY_LENGTH]

    def folder_name(self, point: Point) -> str:
        """Readable at its start, and unique by its end."""
        named = {"function": _name_and_arguments(self._function), "point": self.key(point)}
        return f"{label(point, _short)}-{self.key(named)}"

    def contents(self, point: Point) -> tuple[dict[str, str], set[Path]]:
        """The digests of its code and data, and the files that those name."""
        parts, files = dict[str, str](), set[Path]()
        arguments = ((f"the argument {name}", value) for name, value in sorted(point.items()))
        for name, value in (*arguments, ("the function", self._function)):
            if (name, id(value)) not in self._read:
                contents = self._contents_of(name, value)
                contents.parts = dict(before_use(contents.parts))
                self._read[name, id(value)] = value, contents
            _, contents = self._read[name, id(value)]
            parts |= contents.parts
            files |= contents.files
        return parts, files

    def note_use(self) -> None:
        """Call it once jobs have run in this process, where they may have filled a cache."""
        for (name, _), (value, before) in self._read.items():
            note_use(before.parts, self._contents_of(name, value).parts)

    def _contents_of(self, name: str, value: object) -> Contents:
        contents = Contents(self.project)
        contents.add(name, value)
        contents.add("torch's default dtype", str(torch.get_default_dtype()))
        return contents


def key_of(value: object) -> str:
    return Contents(project_folder(), deep=False).digest(value)[:_KEY_LENGTH]


def label(point: Point, short: Callable[[object], str]) -> str:
    words = (f"seed{v}" if name == "seed" else short(v) for name, v in sorted(point.items()))
    return re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join(words))[:_LONGEST_LABEL].strip("-.") or "job"


def _short(value: object) -> str:
    if isinstance(value, str | PurePath) and PurePath(value).is_absolute():
        return PurePath(value).name  # the project may be moved
    if isinstance(value, Task):
        return type(value).__name__
    has_name = is_dataclass(value) and type(value).__str__ is not object.__str__
    return str(value) if has_name or isinstance(value, str | PurePath | numbers.Real) else ""


def _name_and_arguments(function: Any) -> object:
    """Without its code, so that the old results are still found after an edit."""
    if isinstance(function, partial):
        return _name_and_arguments(function.func), function.args, sorted(function.keywords.items())
    if inspect.ismethod(function):
        return function.__qualname__, function.__self__
    return getattr(function, "__qualname__", function)
