"""Saving any result field by field, and opening it without running code that the files name."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, dataclass_transform

import pandas as pd
from torch import Tensor

from factorlens.analysis.engine.labels import Scattered
from factorlens.analysis.engine.metrics import Estimate
from factorlens.core import storage
from factorlens.core.episodes import Episodes
from factorlens.core.migrations import upgraded_result
from factorlens.core.site import Joint, Site
from factorlens.core.storage import PathLike, Tensors
from factorlens.core.variables import Categorical, Continuous, Distribution, NextToken
from factorlens.report.text import FILE_TYPES, export

_VARIABLES = (Continuous, Categorical, NextToken, Distribution, Scattered)
_CLASSES: dict[str, Any] = {e.__name__: e for e in (Site, Joint, Episodes, Estimate, *_VARIABLES)}


class Savable:
    """A subclass is saved as the arguments of its constructor, and is opened by its name.

    So its name and those arguments are a file format. To change them, add a migration.
    """

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("factorlens.") or cls.__name__ not in _CLASSES:
            _CLASSES[cls.__name__] = cls


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
class Saved(Savable):
    """What users get and can save. A subclass is a frozen dataclass with keyword-only fields."""

    _kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder that `fl.load` opens, or a `.pdf`, `.png`, `.csv` or `.html` file."""
        if Path(path).suffix.lower() in FILE_TYPES:
            return export(self, path, overwrite)
        tensors: dict[str, Tensor] = {}
        storage.save(path, self._kind, _encoded(self, tensors), tensors, overwrite=overwrite)


def open_saved(path: PathLike, kind: str) -> Any:
    record, tensors = storage.load(path, kind)
    with storage.interpreting(path):
        return _decoded(upgraded_result(kind, record, tensors), tensors)


def _encoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[key := str(len(tensors))] = value
        return {"type": "tensor", "key": key}
    if isinstance(value, pd.DataFrame):
        return {"type": "table", "columns": list(value), "rows": value.to_numpy().tolist()}
    if isinstance(value, Mapping):
        return {"type": "mapping", "items": _encoded(list(value.items()), tensors)}
    if isinstance(value, Savable) or type(value) in _CLASSES.values():
        given = {name: getattr(value, name) for name in inspect.signature(type(value)).parameters}
        return {"type": type(value).__name__} | {n: _encoded(v, tensors) for n, v in given.items()}
    return [_encoded(each, tensors) for each in value] if isinstance(value, list | tuple) else value


def _decoded(value: Any, tensors: Tensors) -> Any:
    if isinstance(value, list):
        return tuple(_decoded(each, tensors) for each in value)
    if not isinstance(value, dict):
        return value
    fields = {name: _decoded(each, tensors) for name, each in value.items() if name != "type"}
    match value["type"]:
        case "tensor":
            return tensors[fields["key"]]
        case "table":
            return pd.DataFrame(list(fields["rows"]), columns=list(fields["columns"]))
        case "mapping":
            return dict(fields["items"])
    return _CLASSES[value["type"]](**fields)
