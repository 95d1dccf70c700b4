"""Tables of texts and their labels, from files or from memory."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from .._support.held_data import Held, located
from .._support.spelling import outline, plain, read_number
from .._support.tables import Table, column_name, read_text
from .pair_lists import MOST_BYTES, MOST_PAIRS, Pair, as_text, is_json, json_values, some
from .treebank import SENTIMENTS, as_rows, read_treebank

_MOST_CLASSES = 256
_MAY_BE_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "-", "?")


class Labelled(NamedTuple):
    """As a saved model holds it. Each row is a text, its class, and its split if the data says."""

    columns: list[str]
    classes: list[str]
    rows: list[Any]

    @property
    def has_splits(self) -> bool:
        return self.rows[0][2] is not None


def read_labelled(data: Any, text_column: str, label_column: str) -> Held:
    """The order of a table's rows makes no difference, and nor does a repeated row."""
    columns = [column_name(str(each)) for each in (text_column, label_column)]
    if isinstance(data, Held):
        if data.record["columns"] != columns:
            raise ValueError("The task keeps only the columns that it read. Pass data= again too.")
        return data
    if isinstance(data, str | os.PathLike):
        path = Path(data := located(data))
        if path.is_dir() or path.suffix.lower() == ".zip":
            trees = as_rows(read_treebank(path))
            return Held(data, Labelled(columns, list(SENTIMENTS), trees)._asdict())
        given = _from_file(path, columns)
    else:
        given = _from_frame(data := _frame(data, "data"), columns, "data")
    pairs = {_clean(as_text(text), as_text(label)) for text, label in given}
    # Where files were joined, the header comes again.
    pairs = {pair for pair in pairs if any(pair) and list(map(column_name, pair)) != columns}
    if len(pairs) > MOST_PAIRS:
        raise ValueError(f"The data has over {MOST_PAIRS:,} texts, the limit. Give a sample.")
    if missing := sorted(pair for pair in pairs if not (plain(pair[0]) and pair[1])):
        warnings.warn(f"Dropped for lack of a text or a label: {some(missing)}.", stacklevel=5)
    rows = [(text, label, None) for text, label in sorted(pairs.difference(missing))]
    return Held(data, Labelled(columns, _classes({row[1] for row in rows}), rows)._asdict())


def _clean(text: str, label: str) -> Pair:
    """One missing label makes pandas hold, and write, every 1 as 1.0."""
    return re.sub(r"\r\n?", "\n", text), re.sub(r"^(-?\d+)\.0+$", r"\1", plain(label))


def _classes(labels: Collection[str]) -> list[str]:
    """Numbers are sorted by value, and come before words."""
    if not 2 <= len(labels) <= _MOST_CLASSES:
        raise ValueError(
            f"The data has {len(labels):,} distinct labels ({some(sorted(labels))}), and a task "
            f"takes 2 to {_MOST_CLASSES}. Check that label_column= names the classes."
        )
    if doubtful := sorted(each for each in labels if each.casefold() in _MAY_BE_MISSING):
        raise ValueError(
            f"The label {some(doubtful)} may be a class or stand for a missing one. Rename the "
            "class, or empty those cells."
        )
    spellings = defaultdict(list)
    for label in sorted(labels):
        number = read_number(label.replace(",", "."), ".")
        key = (1, outline(label.strip("\"'"))) if number is None else (0, number)
        spellings[key].append(label)
    if alike := [each for each in spellings.values() if len(each) > 1]:
        raise ValueError(
            f"The labels {some(alike[0])} may be one class or several. Spell them alike, or give "
            "them names that differ more."
        )
    return [spellings[key][0] for key in sorted(spellings)]


def _places(names: Sequence[Any], columns: list[str], where: str) -> list[int]:
    found = [column_name(str(name)) for name in names]
    if any(found.count(each) != 1 for each in columns) or columns[0] == columns[1]:
        raise ValueError(
            f"{where} has the columns [{some(names)}], and needs exactly one {columns[0]!r} and "
            f"one {columns[1]!r}. Name the two with text_column= and label_column=. If those are "
            "values, add a header above them."
        )
    return [found.index(each) for each in columns]


def _frame(source: Any, where: str) -> pd.DataFrame:
    try:
        return pd.DataFrame(source)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"{where} is no table ({error}). Give a path, a DataFrame, a list of (text, label) "
            'pairs, or a list of {"text": ..., "label": ...} records.'
        ) from error


def _from_frame(frame: pd.DataFrame, columns: list[str], where: str) -> Iterable[tuple[Any, Any]]:
    names: list[Any] = list(frame.columns)
    is_pairs = names == [0, 1] and columns == ["text", "label"]
    places = [0, 1] if is_pairs else _places(names, columns, where)
    return zip(*(frame.iloc[:, place].array for place in places), strict=True)


def _from_file(path: Path, columns: list[str]) -> Iterable[tuple[Any, Any]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Give a table's path, or a DataFrame.")
    text = read_text(path, MOST_BYTES)
    if is_json(path):
        values = list(json_values(text, path, dict))
        frame = _frame(values[0] if len(values) == 1 else values, str(path))
        return _from_frame(frame, columns, str(path))
    table = Table(text, path, names=[[each] for each in columns], any_text=True, prose=True)
    return _from_table(table, columns)


def _from_table(table: Table, columns: list[str]) -> list[Pair]:
    x, y = _places(table.columns, columns, f"Line {table.header.line} of {table.path}")
    rows = list(table.rows)
    labels = {row.cells[y] for row in rows} - {""}
    for row in table.titles:
        if labels.intersection(row.cells[y : y + 1]):
            raise table.error(row.line, "may be a title or a text. Move the header above it.")

    def is_row(line: str) -> bool:
        cells = [cell.strip(' "') for cell in line.split(table.separator)]
        n_more = len(cells) - len(table.columns)  # a text may hold the separator
        return n_more >= 0 and cells[y + n_more * (y > x)] in labels

    for row in rows:
        # Two stray quotes make one cell of the rows between them, labels and all.
        lines = [line for line in row.text.splitlines() if line.strip()]
        if len(lines) > 1 and sum(map(is_row, lines)) > len(lines) / 2:
            raise table.error(
                row.line,
                "has a quoted text that runs on over what may be other rows. Put quotes around a "
                "text that holds a quote, and double the one inside. If it is one text, save the "
                "table as JSON lines.",
            )
    return [(row.cells[x], row.cells[y]) for row in rows]
