"""Lists of (input, answer) pairs, from files or from memory."""

import itertools
import json
import numbers
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .._support.spelling import plain
from .._support.tables import Lines, Row, open_table, open_text

Pair = tuple[str, str]
PairSource = str | os.PathLike[str] | Iterable[Any]

MOST_PAIRS = 200_000
MOST_BYTES = 50_000_000
_MOST_NAMED = 20
_SEPARATORS = ",;\t|"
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


def read_pairs(name: str, source: PairSource) -> list[Pair]:
    """The pairs of the relation `name`, in their order, each once.

    Args:
        name: What messages call the relation.
        source: The path of a JSON, JSON-lines, CSV or TSV file; or a list of (input, answer)
            pairs, a list of `{"input", "output"}` records, a dict from input to answer, or a
            DataFrame with two columns. At most 200,000 pairs, and 50 MB.

    Pairs that lack an input or an answer, and all pairs of an input that has several answers, are
    dropped with one warning.
    """
    try:
        if isinstance(source, str | os.PathLike):
            given = _from_file(Path(source).expanduser())
        else:
            given = _from_memory(source)
        pairs = [(_text(x), _text(y)) for x, y in itertools.islice(given, MOST_PAIRS + 1)]
        if len(pairs) > MOST_PAIRS:
            raise ValueError(f"It has over {MOST_PAIRS:,} pairs, the limit. Give a sample of them.")
    except ValueError as error:
        raise ValueError(f"Cannot read the relation {name!r}. {error}") from error
    return _usable(name, [pair for pair in dict.fromkeys(pairs) if any(pair)])


def _usable(name: str, pairs: Sequence[Pair]) -> list[Pair]:
    answers: dict[str, list[str]] = {}
    for x, y in filter(all, pairs):
        answers.setdefault(x, []).append(y)
    kept = [(x, ys[0]) for x, ys in answers.items() if len(ys) == 1]
    dropped = {
        "the input has several answers": [
            (x, y) for x, ys in answers.items() if ys[1:] for y in ys
        ],
        "the input or the answer is missing": [pair for pair in pairs if not all(pair)],
    }
    reasons = "".join(
        f" Dropped because {why}: {_some(which)}." for why, which in dropped.items() if which
    )
    if any(len(ys) > 1 for ys in answers.values()):
        reasons += " If these are several lists, give each under a name of its own."
    if not kept:
        raise ValueError(f"The relation {name!r} has no usable pair.{reasons} {_FORMS}")
    if reasons:
        warnings.warn(
            f"The relation {name!r} keeps {len(kept):,} of its {len(pairs):,} pairs.{reasons}",
            stacklevel=3,
        )
    return kept


def _some(values: Sequence[Any]) -> str:
    named = ", ".join(map(_short, values[:_MOST_NAMED]))
    return f"{named} and {len(values) - _MOST_NAMED:,} more" if values[_MOST_NAMED:] else named


def _short(value: Any) -> str:
    text = repr(dict(value) if isinstance(value, _Object) else value)
    return text if len(text) <= 120 else text[:117] + "..."


def _text(value: Any) -> str:
    """Empty where the value is missing."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip().strip(_INVISIBLE).strip())
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, numbers.Real | np.bool_):
        return str(value)
    raise ValueError(
        f"An input or an answer must be one text or number, got {_short(value)}. {_FORMS}"
    )


def _places(names: Iterable[Any]) -> tuple[list[int], list[int]]:
    """Where the input is named, and where the answer."""
    words = [plain(str(name)).casefold().strip("\"' :") for name in names]
    return (
        [place for place, word in enumerate(words) if word in _INPUT_NAMES],
        [place for place, word in enumerate(words) if word in _ANSWER_NAMES],
    )


def _columns(names: Sequence[Any], where: str) -> tuple[int, int]:
    inputs, answers = _places(names)
    if len(inputs) != 1 or len(answers) != 1:
        raise ValueError(
            f"{where} has the names {_some(names)}. "
            "Exactly one must be 'input', and exactly one 'output' or 'answer'."
        )
    return inputs[0], answers[0]


def _from_memory(source: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(source, pd.DataFrame):
        return _from_frame(source)
    if isinstance(source, Mapping | pd.Series):
        source = _Object(source.items())
    if isinstance(source, _Object):
        return _from_items(source)
    if isinstance(source, Set):
        raise ValueError("A set has another order in each run, and so would the splits. Sort it.")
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


def _from_items(items: _Object) -> Iterable[tuple[Any, Any]]:
    """A dict from input to answer, or of two columns."""
    if not all(isinstance(value, list | np.ndarray | pd.Series) for _, value in items):
        return items
    if not all(_places(names := [key for key, _ in items])):
        return items
    x, y = (items[place][1] for place in _columns(names, "The dict"))
    if len(x) != len(y):
        raise ValueError(f"It has {len(x):,} inputs and {len(y):,} answers. Give one for each.")
    return zip(x, y, strict=True)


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


def _from_file(path: Path) -> Iterable[tuple[Any, Any]]:
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path.absolute()}. Give the path of a JSON, JSON-lines, CSV or TSV "
            "file, or the pairs themselves."
        )
    too_large = f"{path} holds over {MOST_BYTES // 10**6} MB, the limit. Give a sample of it."
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(too_large)
    with open_text(path) as file:
        if len(text := file.read(MOST_BYTES + 1)) > MOST_BYTES:  # it was compressed
            raise ValueError(too_large)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _JSON_SUFFIXES:
        return _from_table(path)
    values = list(itertools.islice(_json_values(text, path), MOST_PAIRS + 1))
    pairs = _from_memory(values[0] if len(values) == 1 and not _is_entry(values[0]) else values)
    return ((_json_word(x), _json_word(y)) for x, y in pairs)


def _json_values(text: str, path: Path) -> Iterator[Any]:
    """One value for JSON, and one a line for JSON lines. Either may have the other's suffix."""
    decoder = json.JSONDecoder(object_pairs_hook=_Object, parse_int=str, parse_float=str)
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
    if not isinstance(value, list | _Object) or len(value) != 2:
        return False
    if isinstance(value, list):
        return all(isinstance(each, str) for each in value)
    return all(_places(dict(value))) and all(isinstance(each, str) for _, each in value)


def _json_word(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool) else value


def _from_table(path: Path) -> Iterator[Pair]:
    n_names = 0

    def find_header(lines: Lines) -> int:
        nonlocal n_names
        header = _find_header(lines, path)
        n_names = len(_cells(lines[header]))
        return header

    with open_table(path, _SEPARATORS, find_header, fill_short_rows=True) as table:
        x, y = _columns(table.header.cells, f"The header of {path} (line {table.header.line})")
        for row in table.rows:
            _check_row(row, table.header, n_names, path)
            yield row.cells[x], row.cells[y]


def _cells(line: str) -> list[str]:
    return re.split(f"[{_SEPARATORS}]", line.rstrip("\r\n"))


def _find_header(lines: Lines, path: Path) -> int:
    """Only its names tell a header from a pair: `country,capital` looks just like `cat,cats`."""
    header = next((n for n, line in lines.items() if all(_places(_cells(line)))), None)
    rows = [n for n, line in lines.items() if sum(bool(c.strip()) for c in _cells(line)) > 1]
    if header is None and not rows:
        raise ValueError(
            f"{path} has one column. Put a comma, a semicolon or a tab between each input and its "
            "answer, below a header such as 'input,output'."
        )
    if header is None:
        raise ValueError(
            f"No line of {path} names the columns 'input' and 'output', so line {rows[0]}, "
            f"{_short(lines[rows[0]].strip())}, may be a header or a pair. If it is a header, "
            "give the two columns those names. If it is a pair, add such a header above it. "
            "A file holds one list, and other columns are skipped. "
            "(A JSON file must end in .json or .jsonl.)"
        )
    separators = set(lines[header]) & set(_SEPARATORS)
    if above := [lines[n].strip() for n in rows if n < header and separators & set(lines[n])]:
        warnings.warn(
            f"Line {header} of {path} is taken for the header, and {_some(above)} above it for a "
            "title. If those are pairs, add a header above them.",
            stacklevel=2,
        )
    return header


def _check_row(row: Row, header: Row, n_names: int, path: Path) -> None:
    if len(header.cells) > n_names and not row.cells[0].isdigit():  # R's row numbers have no name
        raise ValueError(
            f"The rows of {path} have more fields than the header in line {header.line} has "
            "names. Give every column a name, and put quotes around texts that hold the separator."
        )
    for cell in row.cells:
        if re.search(f"[\r\n].*[{_SEPARATORS}]", cell):
            raise ValueError(
                f"A quote is left open above line {row.line + 1} of {path}: {_short(cell)} is one "
                "cell. Close it, and double any quote inside a text. If the text is meant so, "
                "save the pairs as JSON."
            )
    if row.cells == header.cells:
        warnings.warn(
            f"Line {row.line} of {path} repeats the header, and is kept as a pair. "
            "Remove it if it is none.",
            stacklevel=2,
        )
