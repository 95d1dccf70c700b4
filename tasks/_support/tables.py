"""Delimited tables, as people and spreadsheets save them."""

import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from .spelling import plain

Lines = Mapping[int, str]
"""By their numbers in the file."""

# A few accents cannot tell the other code pages apart, and a wrong one changes names.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_FIRST_LINES = 100
_SAMPLE_CHARACTERS = 100_000  # detecting a separator takes seconds for a million
_BLANK = ' \t\r\n,;|"'
_SWAP_MARKS = str.maketrans(".,", ",.")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,' ])\d{3}(\1\d{3})*(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.' ])\d{3}(\1\d{3})*(,\d*)?"),
}


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return next((n for n in range(len(self.cells), 0, -1) if self.cells[n - 1]), 0)


class Table(NamedTuple):
    """Each of `rows` has a cell for each of the header's. An index column is called `""`."""

    header: Row
    rows: Iterator[Row]


@contextmanager
def open_table(
    path: Path,
    separators: str,
    find_header: Callable[[Lines], int],
    n_lines: int = _FIRST_LINES,
    *,
    fill_short_rows: bool = False,
) -> Iterator[Table]:
    """The rows are read as they are asked for, inside the block.

    `find_header` gets the first `n_lines` that are not blank, and returns the header's number.
    A row that ends early is refused, unless `fill_short_rows` gives it empty cells.
    """
    with open_text(path) as file:
        filled = (
            (number, line) for number, line in enumerate(file, 1) if line.strip(_BLANK).strip()
        )
        if not (lines := dict(itertools.islice(filled, n_lines))):
            raise ValueError(f"{path} is empty.")
        start = find_header(lines)
        separator = _separator([line for n, line in lines.items() if n >= start], separators)
        file.seek(0)
        yield _table(_rows(file, start, separator), path, fill_short_rows)


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """A plain or gzipped file, in any encoding that Excel or an editor gives a table."""
    try:
        with _open(path, "rt", encoding=_encoding(path), newline="") as file:
            yield file
    except UnicodeError as error:
        raise ValueError(
            f"{path} is no text in UTF-8, UTF-16 or Windows-1252. Save the table as CSV in UTF-8, "
            "plain or as .gz. A workbook or an archive cannot be read as it is."
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error, csv.Error) as error:
        raise ValueError(
            f"{path} is damaged or cut short, or leaves a quote open: {error}."
        ) from error


def with_point(text: str, decimal: str) -> str:
    """A number as Python writes it. It may have had its thousands set apart."""
    text = plain(text)
    if grouped := _GROUPED[decimal].fullmatch(text):
        text = text.replace(grouped[1], "")
    return text if decimal == "." else text.translate(_SWAP_MARKS)  # a stray point spoils it


def read_number(text: str, decimal: str) -> float | None:
    try:
        return float(with_point(text, decimal))
    except ValueError:
        return None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark under which more cells are numbers. `None` if `1,234` or `1.234` may be either."""
    distinct = set(cells)
    with_comma = {cell for cell in distinct if "," in cell}
    if not with_comma:
        dotted = [cell for cell in distinct if "." in cell]
        may_be_thousands = dotted and all(map(_GROUPED[","].fullmatch, dotted))
        has_hundreds = any(len(cell) == 3 and cell.isdigit() for cell in distinct)
        return None if may_be_thousands and has_hundreds else "."
    point, comma = (sum(read_number(c, mark) is not None for c in distinct) for mark in ".,")
    if point != comma:
        return "." if point > comma else ","
    # Where commas set thousands apart, the numbers below a thousand have none.
    return None if any(read_number(cell, ".") for cell in distinct - with_comma) else ","


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    file: IO[Any] = opener(path, mode, **options)
    return file


def _encoding(path: Path) -> str:
    import chardet

    with _open(path, "rb") as file:
        telling = itertools.islice(itertools.filterfalse(bytes.isascii, file), _FIRST_LINES)
        sample = b"".join(telling)
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise UnicodeError
    return found["encoding"]


def _separator(lines: Sequence[str], separators: str) -> str:
    """One of those that the header, which is the first line, holds."""
    import clevercsv

    n_lines = min(max(2, _SAMPLE_CHARACTERS // len(lines[0])), _FIRST_LINES)
    sample = "\n".join(line.rstrip("\r\n").replace("\0", "") for line in lines[:n_lines])
    offered = [each for each in separators if each in lines[0]]
    dialect = clevercsv.Detector().detect(sample, delimiters=offered) if offered[1:] else None
    return (dialect and dialect.delimiter) or [*offered, "\t"][0]


def _rows(file: IO[str], start: int, separator: str) -> Iterator[Row]:
    """Those from line `start` on that are not blank."""
    lines = itertools.islice(file, start - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield Row(start - 1 + reader.line_num, stripped)


def _table(rows: Iterator[Row], path: Path, fill_short_rows: bool) -> Table:
    header, *below = itertools.islice(rows, _FIRST_LINES)
    names = header.cells[: header.width]
    is_one_wider = all(row.width == len(names) + 1 for row in below)
    if is_one_wider and len({row.cells[0] for row in below}) == len(below) > 1:
        names = ["", *names]  # R gives the column of row names no place in the header

    def checked(row: Row) -> Row:
        if fill_short_rows:
            row = Row(row.line, row.cells + [""] * (len(names) - len(row.cells)))
        if len(row.cells) < len(names) or row.width > len(names):
            raise ValueError(
                f"Line {row.line} of {path} has {row.width} fields, but the header in line "
                f"{header.line} has {len(names)}. Give every column a name and every row all its "
                "values, put quotes around values that hold the separator, and remove any notes."
            )
        return Row(row.line, row.cells[: len(names)])

    return Table(Row(header.line, names), map(checked, itertools.chain(below, rows)))
