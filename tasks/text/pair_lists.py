"""Lists of (input, answer) pairs, from files or from memory."""

import itertools
import json
import numbers
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from factorlens.core.migrations import OLD_ENCODINGS

from .._support.held_data import Held, located
from .._support.tables import SEPARATORS, Row, Table, column_name, read_text

Pair = tuple[str, str]

MOST_PAIRS = 200_000
MOST_BYTES = 50_000_000
_MOST_RELATIONS = 256
_MOST_PAIRS_IN_ALL = 10_000_000
_LASTING = (str, os.PathLike, list, tuple, dict, np.ndarray, pd.DataFrame, pd.Series)
_MOST_NAMED = 20
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_INPUT_NAMES = ("input", "inputs")
_ANSWER_NAMES = ("output", "outputs", "answer", "answers")
_INVISIBLE = "\0\ufeff\u200b\u200e\u200f\u2060"  # these come along with pasted or exported text
_NOT_SPACE = re.compile(r"\S")
_FORMS = (
    'Give a list of (input, answer) pairs, a list of {"input": ..., "output": ...} records, '
    "or a dict from each input to its answer."
)


class _Object(tuple[tuple[Any, Any], ...]):
    """The items of a JSON object. A dict would hide all but the last answer of a repeated key."""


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
    arrays: dict[str, Any] = {"lengths": np.array([len(each) for each in xs], dtype=np.int64)}
    for key, seen, lists in (("x", inputs, xs), ("y", labels, ys)):
        ranks = np.argsort([seen[text] for text in sorted(seen)]).astype(np.int32)
        arrays[key] = ranks[np.concatenate(lists)]
    return Held(sources, record, arrays)


def _by_name(relations: Any) -> Mapping[str, Any]:
    def is_path(value: object) -> bool:
        return isinstance(value, str | os.PathLike)

    def is_word(value: object) -> bool:
        return isinstance(value, str) and not (Path(value).suffix or Path(value).exists())

    if is_path(relations):
        relations = [relations]
    if isinstance(relations, Sequence) and relations and all(map(is_path, relations)):
        paths = relations
        relations = {Path(each).name.partition(".")[0]: each for each in paths}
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


def read_pairs(name: str, source: Any, *, as_saved: bool = False) -> list[Pair]:
    """The pairs of the relation `name`, in their order, each once.

    Pairs that lack an input or an answer, and all pairs of an input that has several answers, are
    dropped with one warning. `as_saved` reads a file as release 0.2.0 did for a model that it
    saved: in one of four encodings, with any line above the header for a title, and any below it
    for a pair.
    """
    try:
        if isinstance(source, str | os.PathLike):
            given = _from_file(Path(source).expanduser(), as_saved)
        else:
            given = _from_memory(source)
        pairs = [(as_text(x), as_text(y)) for x, y in itertools.islice(given, MOST_PAIRS + 1)]
        if len(pairs) > MOST_PAIRS:
            raise ValueError(f"It has over {MOST_PAIRS:,} pairs, the limit. Give a sample of them.")
    except ValueError as error:
        raise ValueError(f"Cannot read the relation {name!r}. {error}") from error
    return _usable(name, [pair for pair in dict.fromkeys(pairs) if any(pair)])


def _usable(name: str, pairs: Sequence[Pair]) -> list[Pair]:
    n_answers = Counter(x for x, _ in filter(all, pairs))
    kept = [pair for pair in filter(all, pairs) if n_answers[pair[0]] == 1]
    reasons = ""
    if missing := [pair for pair in pairs if not all(pair)]:
        reasons += f" Dropped because the input or the answer is missing: {some(missing)}."
    if several := [pair for pair in filter(all, pairs) if n_answers[pair[0]] > 1]:
        reasons += f" Dropped because the input has several answers: {some(several)}."
        reasons += " If these are several lists, give each under a name of its own."
    if not kept:
        raise ValueError(f"The relation {name!r} has no usable pair.{reasons} {_FORMS}")
    if reasons:
        warnings.warn(
            f"The relation {name!r} keeps {len(kept):,} of its {len(pairs):,} pairs.{reasons}",
            stacklevel=3,
        )
    return kept


def some(values: Sequence[Any]) -> str:
    named = ", ".join(map(_short, values[:_MOST_NAMED]))
    return f"{named} and {len(values) - _MOST_NAMED:,} more" if values[_MOST_NAMED:] else named


def _short(value: Any) -> str:
    text = repr(dict(value) if isinstance(value, _Object) else value)
    return text if len(text) <= 120 else text[:117] + "..."


def as_text(value: Any) -> str:
    """Empty where the value is missing."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip().strip(_INVISIBLE).strip())
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, numbers.Real | np.bool_):
        return str(value)
    raise ValueError(f"Each value must be one text or number, got {_short(value)}.")


def _places(names: Iterable[Any]) -> tuple[list[int], list[int]]:
    """Where the input is named, and where the answer."""
    words = [column_name(str(name)) for name in names]
    return (
        [place for place, word in enumerate(words) if word in _INPUT_NAMES],
        [place for place, word in enumerate(words) if word in _ANSWER_NAMES],
    )


def _columns(names: Sequence[Any], where: str) -> tuple[int, int]:
    inputs, answers = _places(names)
    if len(inputs) != 1 or len(answers) != 1:
        raise ValueError(
            f"{where} has the names {some(names)}. "
            "Exactly one must be 'input', and exactly one 'output' or 'answer'."
        )
    return inputs[0], answers[0]


def _from_memory(source: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(source, Mapping | pd.Series):
        source = _Object(source.items())
    if isinstance(source, _Object):
        has_lists = all(isinstance(value, list | np.ndarray | pd.Series) for _, value in source)
        if not (has_lists and all(_places(key for key, _ in source))):
            return source
        source = pd.DataFrame({key: list(column) for key, column in source}, dtype=object)
    if isinstance(source, pd.DataFrame):
        return _from_frame(source)
    if isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise ValueError(f"{_short(source)} holds no pairs. {_FORMS}")
    return itertools.starmap(_from_entry, enumerate(source, 1))


def _from_frame(frame: pd.DataFrame) -> Iterable[tuple[Any, Any]]:
    inputs, answers = _places(frame.columns)
    if frame.shape[1] == 2 and len(inputs) < 2 and len(answers) < 2:
        places = (1, 0) if inputs == [1] or answers == [0] else (0, 1)
    else:
        places = _columns(list(frame.columns), "The DataFrame")
    # One missing value makes pandas hold whole numbers as floats, and 7 would become "7.0".
    columns = [frame.iloc[:, place] for place in places]
    x, y = (column.convert_dtypes() if column.hasnans else column for column in columns)
    return zip(x.array, y.array, strict=True)


def _from_entry(number: int, entry: Any) -> tuple[Any, Any]:
    if isinstance(entry, Mapping):
        entry = _Object(entry.items())
    elif hasattr(entry, "_fields") and all(_places(entry._fields)):  # a named tuple
        entry = _Object(entry._asdict().items())
    if isinstance(entry, _Object):
        names = [key for key, _ in entry]
        inputs, answers = _places(names)
        if len(inputs + answers) != 1 and names:
            _columns(names, f"Record {number}")
        x, y = (entry[places[0]][1] if places else None for places in (inputs, answers))
        return x, y
    if entry is None:
        return None, None
    if not isinstance(entry, list | tuple | np.ndarray) or len(entry) != 2:
        raise ValueError(f"Entry {number} is {_short(entry)}, which is no pair. {_FORMS}")
    return entry[0], entry[1]


def _from_file(path: Path, as_saved: bool) -> Iterable[tuple[Any, Any]]:
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path.absolute()}. Give the path of a JSON, JSON-lines, CSV or TSV "
            "file, or the pairs themselves."
        )
    text = read_text(path, MOST_BYTES, OLD_ENCODINGS if as_saved else None)
    if not is_json(path):
        return _from_table(text, path, as_saved)
    values = list(itertools.islice(json_values(text, path), MOST_PAIRS + 1))
    pairs = _from_memory(values[0] if len(values) == 1 and not _is_entry(values[0]) else values)
    return ((_json_word(x), _json_word(y)) for x, y in pairs)


def is_json(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in _JSON_SUFFIXES


def json_values(text: str, path: Path, as_object: type = _Object) -> Iterator[Any]:
    """One value for JSON, and one a line for JSON lines. Either may have the other's suffix."""
    decoder = json.JSONDecoder(object_pairs_hook=as_object, parse_int=str, parse_float=str)
    end = 0
    while start := _NOT_SPACE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path} is not valid JSON at line {error.lineno}, column {error.colno} "
                f"({error.msg}). JSON takes straight double quotes, no comments, and no comma "
                "after the last entry."
            ) from error
        yield value


def _is_entry(value: Any) -> bool:
    """Whether a file's only value is one pair, as in JSON lines of one line."""
    is_record = isinstance(value, _Object) and all(_places(dict(value)))
    texts = [each for _, each in value] if is_record else value
    return isinstance(texts, list) and [type(each) for each in texts] == [str, str]


def _json_word(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool) else value


def _from_table(text: str, path: Path, as_saved: bool) -> list[Pair]:
    table = Table(text, path, names=(_INPUT_NAMES, _ANSWER_NAMES), any_text=True)
    header = table.header
    if len(table.columns) == 1:
        raise ValueError(
            f"{path} has one column. Put a comma, a semicolon or a tab between each input and its "
            "answer, below a header such as 'input,output'."
        )
    # Only its names tell a header from a pair: `country,capital` looks just like `cat,cats`.
    if not all(_places(table.columns)):
        raise ValueError(
            f"No line of {path} names the columns 'input' and 'output', so line {header.line}, "
            f"{_short(header.text.strip())}, may be a header or a pair. If it is a header, give "
            "the two columns those names. If it is a pair, add such a header above it. A file "
            "holds one list, and other columns are skipped. (JSON must end in .json or .jsonl.)"
        )
    x, y = _columns(table.columns, f"The header of {path} (line {header.line})")
    rows = list(itertools.islice(table.rows, MOST_PAIRS + 1))
    pairs = [(row.cells[x], row.cells[y]) for row in rows]
    if as_saved:
        return pairs

    def refuse(row: Row, doubt: str) -> NoReturn:
        raise table.error(row.line, f"({_short(row.text.strip())}) {doubt}")

    for row in table.titles:
        if max(x, y) < row.width <= len(table.columns) and not row.text.startswith("# "):
            refuse(row, "may be a title or a pair. Remove it, or move the header above it.")
    or_json = "If it is a pair, save the list as JSON."
    for row, pair in zip(rows, pairs, strict=True):
        is_one_cell = row.width == 1 and row.text.rstrip("\r\n")[-1] not in SEPARATORS
        if is_one_cell and re.search(f"[{SEPARATORS}]", row.cells[0]):
            refuse(row, "is one cell. Remove it, or use the header's separator outside any quotes.")
        is_total = row is rows[-1] and re.fullmatch(r"(?i)(total|count):?", row.cells[0])
        is_comment = re.match(r"#+ +\w", row.text) and all(pair)
        if is_comment or (is_total and pair[1] == str(len(rows) - 1)):
            refuse(row, f"may be a note or a pair. Remove a note. {or_json}")
        if len(pair[0]) < 10 and all(_places(pair)) and not _is_opposite(pair, pairs):
            refuse(row, f"repeats the header. Remove it, and keep to one list a file. {or_json}")
    return pairs


def _is_opposite(pair: Pair, pairs: Sequence[Pair]) -> bool:
    """Whether this is the pair (output, input), in a list that has other pairs both ways round."""
    others = {each for each in pairs if set(each) != set(pair) and each[0] != each[1]}
    return _places(pair)[0] == [1] and any((y, x) in others for x, y in others)
