"""A user's embeddings, with a table of their factors."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

import factorlens as fl
from factorlens.core.migrations import Rules, first_factor_value

from .._support.held_data import MOST_SAVED_BYTES, Held, located
from .._support.label_mappings import DrawnItems
from .._support.spelling import decimal_mark, outline, plain, read_number, with_point
from .._support.tables import Table, read_text
from .items import Items, Numbers, split_items, why_no_test

_MOST_VALUES = 256  # a mapping has a label for each, and the posterior their square
_MOST_BYTES = 10**9
_STRAY_TEXT = 0.1  # a smaller share of texts among numbers is taken for a mistake
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "<na>")


class OwnItems(Items):
    """Row i of the table describes row i of the embeddings."""

    @torch.inference_mode(False)
    def __init__(
        self, embeddings: Any, factor_table: Any, held_out: float, seed: int, rules: Rules
    ) -> None:
        if not isinstance(embeddings, Held):
            read = _read_embeddings(embeddings)
            is_small = read.nbytes <= MOST_SAVED_BYTES
            embeddings = Held(located(embeddings), None, {"vectors": read}, is_saved=is_small)
        vectors = embeddings.arrays["vectors"]
        if not isinstance(factor_table, Held):
            factor_table = _hold_table(factor_table, len(vectors), rules)
        self.held, self.rules = {"items": embeddings, "factor_table": factor_table}, rules
        codes = factor_table.arrays["codes"]
        if len(vectors) != len(codes):
            raise ValueError(
                f"There are {len(vectors)} embeddings, but factor_table has {len(codes)} rows. "
                "It needs a header, and then one row for each embedding, in the same order."
            )
        self.factor_values: dict[str, tuple[Any, ...]] = {}
        columns = []
        for (name, texts), own in zip(factor_table.record.items(), codes.T, strict=True):
            numbers, names = _encode(name, pd.Series(np.array(texts, dtype=object)[own]), rules)
            self.factor_values[name] = names
            columns.append(numbers)
        sizes = {name: len(names) for name, names in self.factor_values.items()}
        values = np.stack(columns, axis=-1)
        train, test = _split(vectors, values, list(sizes.values()), held_out, seed)
        self.why_no_test = why_no_test(values[test]) if held_out else None
        self.vectors, self.table = torch.from_numpy(vectors), torch.from_numpy(values)
        self.train, self.test = torch.from_numpy(train), torch.from_numpy(test)
        seen = vectors[train].astype(np.float64)
        # Rounded, so that a saved model finds equal units on any machine.
        mean, std = (float(f"{each:.4g}") for each in (seen.mean(), seen.std() or 1.0))
        self.x = fl.Continuous(vectors.shape[1], mean=mean, std=std)
        digest = hashlib.sha256(repr(list(sizes.items())).encode())
        for array in (vectors, values):
            digest.update(array.tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def values(self, numbers: Int[Tensor, "*n"]) -> Int[Tensor, "*n n_factors"]:
        return self.table[numbers]

    def render(self, drawn: DrawnItems) -> Float[Tensor, "batch n d_x"]:
        return self.vectors[drawn[..., -1]]


def _split(
    vectors: NDArray[np.float32], values: Numbers, sizes: list[int], held_out: float, seed: int
) -> tuple[Numbers, Numbers]:
    """Equal embeddings are one item, so that a copy of a training item is never a test item."""
    rows = (vectors + 0.0).view(np.dtype((np.void, 4 * vectors.shape[1])))[:, 0]  # no -0.0
    _, first, item = np.unique(rows, return_index=True, return_inverse=True)
    if len(first) < 2:
        raise ValueError("All the embeddings are equal, so they cannot tell the factors' values.")
    train, test = split_items(len(first), lambda each: values[first[each]], sizes, held_out, seed)
    return np.flatnonzero(np.isin(item, train)), np.flatnonzero(np.isin(item, test))


def _read_embeddings(given: Any) -> NDArray[np.float32]:
    if isinstance(given, str | os.PathLike):
        with Path(given).expanduser().open("rb") as file:
            try:
                given = np.lib.format.read_array(file, allow_pickle=False)
            except (ValueError, EOFError) as error:
                raise ValueError(
                    f"{file.name} is not a whole .npy file of numbers ({error}). Write it with "
                    "numpy.save."
                ) from error
    array = np.asarray(given.detach().cpu().float() if isinstance(given, Tensor) else given)
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiub":
        raise ValueError(
            f"Embeddings must be numbers of shape [n_items, d], got {array.dtype} of shape "
            f"{list(array.shape)}."
        )
    with np.errstate(over="ignore"):
        vectors = np.array(array, dtype=np.float32, order="C")
    if len(bad := np.flatnonzero(~np.isfinite(vectors).all(-1))):
        raise ValueError(f"Embedding {bad[0]} holds NaN or infinite values. Remove such items.")
    return vectors


def _hold_table(given: Any, n_items: int, rules: Rules) -> Held:
    if isinstance(given, str | os.PathLike):
        table = _read_file(Path(given).expanduser(), n_items, rules)
    elif isinstance(given, Mapping):
        columns = {n: c.cpu().numpy() if isinstance(c, Tensor) else c for n, c in given.items()}
        table = pd.DataFrame(columns)
    elif isinstance(given, pd.DataFrame):
        table = given
    else:
        raise TypeError(
            "Your own embeddings need a factor_table: a DataFrame, a dict of columns, or the path "
            f"of a CSV file. Got {type(given).__name__}."
        )
    if table.index.dtype.kind in "iu" and not table.index.is_monotonic_increasing:
        raise ValueError(
            "factor_table's index is out of order, and rows are matched to embeddings by position. "
            "Use .sort_index() if the index gives the order, or else .reset_index(drop=True)."
        )
    names = Counter(map(str, table.columns))
    if not names or max(names.values()) > 1 or "" in names:
        raise ValueError(
            f"factor_table needs a distinct name for each column, got {list(table.columns)}. "
            "Name each column, or remove it."
        )
    texts, codes = {}, []
    for name, column in table.items():
        own, distinct = pd.factorize(column.astype(str).where(column.notna(), ""), sort=True)
        texts[str(name)] = distinct.tolist()
        codes.append(own.astype(np.int32))
    return Held(located(given), texts, {"codes": np.stack(codes, axis=-1)})


def _read_file(path: Path, n_items: int, rules: Rules) -> pd.DataFrame:
    table = Table(read_text(path, _MOST_BYTES), path)
    header, rows = table.header._replace(cells=table.columns), list(table.rows)
    # Values come again further down, and names do not.
    while rows[1:] and not any(any(map(str.__eq__, rows[0].cells, row.cells)) for row in rows[1:]):
        if rules is Rules.NEW:
            raise ValueError(
                f"Either line {header.line} or line {rows[0].line} of {path} may name the factors, "
                f"since none of {rows[0].cells} comes again below. Remove any title or units."
            )
        if len(rows) <= n_items:
            break
        header = rows.pop(0)
    frame = pd.DataFrame([row.cells for row in rows], columns=header.cells)
    if header.cells[0] in ("", "Unnamed: 0") and frame.iloc[:, 0].is_unique:  # an index
        index = pd.to_numeric(frame.iloc[:, 0], errors="coerce")
        frame = frame.iloc[:, 1:].set_axis(pd.Index(index))
    return frame.loc[:, (frame.columns != "") | (frame != "").any().to_numpy()]


def _encode(name: str, column: "pd.Series[Any]", rules: Rules) -> tuple[Numbers, tuple[Any, ...]]:
    """Each row's value as a number from 0, and the values in that order."""
    as_first = rules is Rules.FIRST
    text = column.map(first_factor_value if as_first else plain)
    if (missing := text.str.casefold().isin(_MISSING)).any():
        item = missing.to_numpy().argmax()
        raise ValueError(
            f"The factor {name!r} has no value for item {item}: it is {column.iloc[item]!r}. Give "
            "it another, or remove the item."
        )
    mark = None if as_first else decimal_mark(text)
    if mark and all(read_number(each, mark) is not None for each in text.unique()):
        text = text.map(partial(with_point, decimal=mark))
    numbers = pd.to_numeric(text, errors="coerce")
    if 0 < numbers.isna().mean() < _STRAY_TEXT:
        raise ValueError(
            f"The factor {name!r} is numbers, apart from {text[numbers.isna()].iloc[0]!r}. Correct "
            "that, or give every value a name."
        )
    codes, values = pd.factorize(text if numbers.isna().any() else numbers, sort=True)
    written = text.str.replace(r"\.0+$", "", regex=True).groupby(codes).unique()
    if merged := [list(each) for each in written if len(each) > 1]:
        raise ValueError(f"The factor {name!r} writes one number as {merged[0]}. Choose one.")
    if not 2 <= len(values) <= min(_MOST_VALUES, len(column) // 2):
        raise ValueError(
            f"The column {name!r} has {len(values)} values for {len(column)} items. A factor needs "
            f"2 to {_MOST_VALUES}, each shared by several items. Drop the column, or bin it."
        )
    look = str.casefold if as_first else outline
    spellings = Counter(look(str(value)) for value in values)
    if twins := [value for value in values if spellings[look(str(value))] > 1]:
        raise ValueError(
            f"The factor {name!r} has values that differ only in case, punctuation or the "
            f"alphabet of a letter: {twins!a}. Spell them alike if they are one value, or else "
            "rename one."
        )
    return codes.astype(np.int64), tuple(values.tolist())
