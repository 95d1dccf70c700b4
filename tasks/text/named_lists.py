"""The lists of a task, with their texts numbered."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from .._support.held_data import Held, located
from .pair_lists import read_pairs

_MOST_RELATIONS = 256
_MOST_PAIRS_IN_ALL = 10_000_000
_LASTING = (str, os.PathLike, list, tuple, dict, np.ndarray, pd.DataFrame, pd.Series)


def read_lists(relations: Any, *, as_saved: bool = False) -> Held:
    """The sorted texts, and the numbers of each list's pairs. Their order makes no difference."""
    inputs: dict[str, int] = {}
    labels: dict[str, int] = {}
    sources, xs, ys = {}, [], []
    for name, source in _by_name(relations).items():
        pairs = sorted(read_pairs(name, source, as_saved=as_saved))
        sources[name] = located(source) if isinstance(source, _LASTING) else pairs
        xs.append(np.array([inputs.setdefault(x, len(inputs)) for x, _ in pairs], dtype=np.int32))
        ys.append(np.array([labels.setdefault(y, len(labels)) for _, y in pairs], dtype=np.int32))
        if sum(map(len, xs)) > _MOST_PAIRS_IN_ALL:
            raise ValueError(
                f"With {name!r}, the relations have over {_MOST_PAIRS_IN_ALL:,} pairs in all, the "
                "limit. Give fewer lists, or a sample of each."
            )
    record = {"names": list(sources), "inputs": sorted(inputs), "labels": sorted(labels)}
    arrays = {
        "lengths": np.array([len(each) for each in xs], dtype=np.int64),
        "x": _ranks(inputs, record["inputs"])[np.concatenate(xs)],
        "y": _ranks(labels, record["labels"])[np.concatenate(ys)],
    }
    return Held(sources, record, arrays)


def _ranks(numbers: Mapping[str, int], ordered: Sequence[str]) -> Int[np.ndarray, " texts"]:
    return np.argsort([numbers[text] for text in ordered]).astype(np.int32)


def _by_name(relations: Any) -> Mapping[str, Any]:
    def is_path(value: object) -> bool:
        return isinstance(value, str | os.PathLike)

    def is_word(value: object) -> bool:
        return isinstance(value, str) and not (Path(value).suffix or Path(value).exists())

    if is_path(relations):
        relations = [relations]
    if isinstance(relations, Sequence) and relations and all(map(is_path, relations)):
        paths, relations = (
            relations,
            {Path(each).name.partition(".")[0]: each for each in relations},
        )
        if len(relations) < len(paths):
            raise ValueError("Two of these files have one name. Pass a dict from names to paths.")
    if not isinstance(relations, Mapping):
        return {"relation": relations}
    if not all(isinstance(name, str) for name in relations):
        raise TypeError(f"The relations' names must be strings, got {list(relations)!r}.")
    if relations and all(is_word(each) for each in relations.values()):
        raise ValueError(
            "relations= maps each list's name to its pairs or its file, but these values name no "
            "file. For one list from inputs to answers, pass relations={'name': your_dict}."
        )
    if not 0 < len(relations) <= _MOST_RELATIONS:
        raise ValueError(
            f"There are {len(relations)} relations, and a task takes 1 to {_MOST_RELATIONS}. Pass "
            "them by name, as in {'plural': [('cat', 'cats'), ...]}."
        )
    return relations
