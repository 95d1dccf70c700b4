"""A task keeps its data as it was read, since a file may change and an iterator runs out."""

import hashlib
import inspect
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import factorlens as fl

MOST_SAVED_BYTES = 50_000_000  # every snapshot of a model has a copy


@dataclass(eq=False)
class Held:
    """The contents of one option, for which it can stand.

    Attributes:
        source: What the user gave, or itself if a saved model could not say.
        record: The texts, in a form that JSON holds.
        arrays: The numbers.
        is_saved: Whether models are saved with it.
    """

    source: Any
    record: Any
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    is_saved: bool = True

    @cached_property
    def stored(self) -> dict[str, NDArray[Any]]:
        record = np.frombuffer(bytearray(json.dumps(self.record), "ascii"), dtype=np.uint8)
        return {"record": record, **self.arrays}

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, array in sorted(self.stored.items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]

    def __repr__(self) -> str:
        return repr(self.source) if isinstance(self.source, str) else "<data>"


class HoldsData(fl.Task):
    """A subclass puts in `_as_read` what its options came to, with a `Held` for each of its data.

    Its `__init__` must take those back, because `replace` and `fl.load` pass them.
    """

    _as_read: Mapping[str, Any]

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments. Paths are absolute."""
        return super().options | {name: held.source for name, held in self._held().items()}

    def replace(self, **options: Any) -> Self:
        if "fingerprint" in self._options and options.keys() & self._data_options:
            options = {"fingerprint": None, **options}
        return super().replace(**options)

    def _check_declaration(self) -> None:
        # A user's subclass may take fewer options.
        self._options.update({n: each for n, each in self._as_read.items() if n in self._options})
        super()._check_declaration()

    def _held(self) -> dict[str, Held]:
        return {name: each for name, each in self._options.items() if isinstance(each, Held)}

    def _data_digest(self) -> str | None:
        return "-".join(h.digest for h in self._as_read.values() if isinstance(h, Held)) or None

    def _data_tensors(self) -> Mapping[str, Tensor]:
        return {
            f"{option}/{name}": torch.from_numpy(array)
            for option, held in self._held().items()
            if held.is_saved
            for name, array in held.stored.items()
        }

    @classmethod
    def _from_data(cls, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        by_option: dict[str, dict[str, NDArray[Any]]] = {}
        for key, tensor in tensors.items():
            option, name = key.split("/")
            by_option.setdefault(option, {})[name] = tensor.numpy()
        options = dict(options)
        for option, arrays in by_option.items():
            held = Held(None, json.loads(arrays.pop("record").tobytes()), arrays)
            held.source, options[option] = options.get(option, held), held
        taken = inspect.signature(cls.__init__).parameters.keys() & cls._data_options
        if lost := taken - options.keys():
            raise ValueError(f"{min(lost)} came from memory, and was too large to save")
        return cls(**options)


def located(source: Any) -> Any:
    """A path made absolute, so that it outlives a change of folder. Anything else as it is."""
    is_path = isinstance(source, str | os.PathLike)
    return os.fspath(Path(source).expanduser().absolute()) if is_path else source
