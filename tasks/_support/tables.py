"""Delimited tables, as people and spreadsheets save them."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .spelling import plain

_FIRST_LINES = 100
_BLANK = " \t\r\n,;|"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_FENCE = re.compile(r"\A```\w*(?=[\r\n])|(?<=[\r\n])```\s*\Z")  # of Markdown
_RULE = re.compile(r"(:?(-{3,}|={3,}):?)?")
_QUOTED = r' *+"(?:[^"]|"")*+" *'


class Row(NamedTuple):
    line: int
    cells: list[str]
    text: str

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return next((n for n in range(len(self.cells), 0, -1) if self.cells[n - 1]), 0)


class Table(NamedTuple):
    """Each of `rows` has a cell for each of the header's. An index column is called `""`."""

    titles: list[Row]
    header: Row
    rows: Iterator[Row]


def read_text(path: Path, most_bytes: int, encodings: Sequence[str] | None = None) -> str:
    """A plain or gzipped file."""
    import chardet

    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = io.BytesIO()
            while data.tell() <= most_bytes and data.write(file.read(2**24)):
                pass
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}.") from error
    if (size := data.tell()) > most_bytes:
        raise ValueError(f"{path} holds over {most_bytes // 10**6:,} MB, the limit. Give a sample.")
    found = chardet.detect(data.getvalue(), max_bytes=size + 1, include_encodings=encodings)
    if (encoding := found["encoding"]) is None:
        raise ValueError(
            f"{path} is no text. Save the table as CSV in UTF-8, plain or as .gz. A workbook or an "
            "archive cannot be read as it is."
        )
    text = data.getvalue().decode(encoding)
    return _FENCE.sub("", text) if text.startswith("```") else text


def parse_table(
    text: str,
    path: Path,
    separators: str,
    names: Sequence[Collection[str]] = (),
    *,
    any_text: bool = False,
) -> Table:
    """The rows are read as they are asked for.

    Args:
        text: The file's contents.
        path: What messages call it.
        separators: Those that it may have. Of two that fit equally well, the first is taken.
        names: For each column that the header must have, what it may be called.
        any_text: A cell may hold anything, or be missing. Nothing in the values then shows that a
            row was misread, so a doubtful one is refused.
    """
    filled = ((number, line) for number, line in _lines(text) if line.strip().strip(_BLANK))
    if not (first := list(itertools.islice(filled, _FIRST_LINES))):
        raise ValueError(f"{path} is empty.")
    offered = [each for each in separators if any(each in line for _, line in first)]
    layouts = {each: _find_header(first, each, names) for each in offered or ","}
    separator = max(layouts, key=lambda each: layouts[each][0])
    *titles, header = layouts[separator][1]
    is_literal = separator == "\t" and _has_literal_quotes(text, header, path)
    rows = _rows(text, header.line, separator, is_literal, path)
    return Table(titles, *_checked(rows, separator, path, any_text))


def column_name(cell: str) -> str:
    return plain(cell).casefold().strip("\"' :")


def _lines(text: str, start: int = 1) -> Iterator[tuple[int, str]]:
    return itertools.islice(enumerate((m[0] for m in _LINE.finditer(text)), 1), start - 1, None)


def _find_header(
    lines: Sequence[tuple[int, str]], separator: str, names: Sequence[Collection[str]]
) -> tuple[tuple[int, ...], list[Row]]:
    """How well the separator fits, and the lines down to the header.

    That is the first line that has the names and is as wide as the rows.
    """
    split = re.compile(rf"(?:^|{re.escape(separator)})({_QUOTED}|[^{re.escape(separator)}]*)")
    rows = [
        Row(number, [cell.strip().strip('"') for cell in split.findall(line)], line)
        for number, line in lines
    ]
    usual = Counter(row.width for row in reversed(rows)).most_common(1)[0][0]
    counts = Counter(cell for row in rows if not names for cell in enumerate(row.cells))

    def fit(place: int) -> tuple[bool, int]:
        row, below = rows[place], rows[place + 1 :]
        if names:
            cells = set(map(column_name, set(row.cells)))
            is_named = all(not cells.isdisjoint(each) for each in names)
        else:  # values come again and again, and names only where files were joined
            is_named = min(counts[cell] for cell in enumerate(row.cells)) <= 1 + len(rows) // 10
        n_unnamed = _has_row_names(row, below) and not (names and row.width == 1)
        return is_named, -abs(row.width + n_unnamed - usual)

    place = max(range(len(rows)), key=fit)
    n_fitting = 1 + sum(row.width == usual for row in rows[place + 1 :])
    is_named = bool(names) and fit(place)[0] and rows[place].width > 1
    return (is_named, usual > 1, n_fitting), rows[: place + 1]


def _has_row_names(header: Row, below: Sequence[Row]) -> bool:
    """R gives the column of row names no place in the header."""
    is_one_wider = all(row.width == header.width + 1 and row.cells[0] for row in below)
    return is_one_wider and len({row.cells[0] for row in below}) == len(below) > 1


def _has_literal_quotes(text: str, header: Row, path: Path) -> bool:
    """Some programs put quotes around the cells between tabs, and others write them as they are."""
    if '"' in header.text:
        return False
    lines = [(n, line.rstrip("\r\n")) for n, line in _lines(text, header.line) if '"' in line]
    cells = [(n, cell) for n, line in lines for cell in line.split("\t") if '"' in cell]
    if broken := {n for n, cell in cells if not re.fullmatch(_QUOTED, cell)}:
        # Unless quotes hold a tab or a line break, which gives those lines another width.
        widths = [(line.rstrip().count("\t"), line.count("\t")) for n, line in lines if n in broken]
        body = "".join(line for _, line in _lines(text, header.line))
        has_strays = '"' in re.sub(rf"(?<![^\t\r\n]){_QUOTED}(?![^\t\r\n])", "", body)
        return has_strays or all(least < header.width <= most + 1 for least, most in widths)
    if cells and not any('"' in cell.strip()[1:-1] for _, cell in cells):
        raise ValueError(
            f"Line {cells[0][0]} of {path} has {cells[0][1][:80]}, whose quotes may or may not be "
            "part of the text. If they are not, remove them or put the header's names in quotes "
            'too. If they are, double them and put quotes around the cell: """text""".'
        )
    return False


def _rows(text: str, start: int, separator: str, is_literal: bool, path: Path) -> Iterator[Row]:
    """Those from line `start` on that are not blank."""
    lines, copies = itertools.tee(line for _, line in _lines(text, start))
    quote = None if is_literal else '"'
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, quotechar=quote)
    cell = rf'(?:{_QUOTED}|(?! *")[^{re.escape(separator)}]*+)'
    whole = re.compile(rf"{cell}(?:{re.escape(separator)}{cell})*+\s*")
    line = start
    try:
        for cells in reader:
            written = "".join(itertools.islice(copies, start + reader.line_num - line))
            if '"' in written and not is_literal:
                swallowed = (separator in each and re.search("[\r\n]", each) for each in cells)
                if any(swallowed) or not whole.fullmatch(written):
                    raise csv.Error
            if any(stripped := [each.strip() for each in cells]):
                yield Row(line, stripped, written)
            line = start + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"In line {line} of {path}, a quote is left open or closed too early, or a cell runs "
            "on. Put quotes around a cell that holds a quote, and double the one inside: "
            '"5"" nail". No cell may hold both a line break and the separator.'
        ) from error


def _checked(
    rows: Iterator[Row], separator: str, path: Path, any_text: bool
) -> tuple[Row, Iterator[Row]]:
    header, *below = itertools.islice(rows, _FIRST_LINES)
    if below and all(map(_RULE.fullmatch, below[0].cells)):  # it underlines the header
        del below[0]
    names = header.cells[: header.width]
    # Without R's quotes, each row may as well have a separator inside its last text.
    is_sure = all(row.text.startswith('"') for row in (header, *below))
    if _has_row_names(header, below) and (is_sure or not (any_text or separator == ",")):
        names = ["", *names]
    # Where the last cell may be empty, a row can be shifted into it and look whole.
    may_shift = any(row.width < len(names) for row in below)
    most_cells = max(len(header.cells), len(names), min((len(r.cells) for r in below), default=0))
    spaced = f"{separator} "
    may_hide = any_text and len(names) > 2 and separator != "\t" and spaced not in header.text

    def checked() -> Iterator[Row]:
        for row in itertools.chain(below, rows):
            cells = row.cells[: len(names)]
            if not any_text and _repeats(row, header):
                continue
            if any_text:
                cells += [""] * (len(names) - len(cells))
            n_fields = len(row.cells) if may_shift and row.cells[most_cells:] else row.width
            if len(cells) < len(names) or n_fields > len(names):
                raise ValueError(
                    f"Line {row.line} of {path} has {n_fields} fields, but the header in line "
                    f"{header.line} has {len(names)}. Give every column a name and every row all "
                    "its values, put quotes around values that hold the separator, and remove any "
                    "notes."
                )
            if may_hide and re.search(
                f'{re.escape(spaced)}+[^\\s"]', re.sub(_QUOTED, '"', row.text)
            ):
                raise ValueError(
                    f"Line {row.line} of {path} has {spaced!r}, which may end a cell or be part of "
                    "a text. Remove the space, or put quotes around the text."
                )
            yield Row(row.line, cells, row.text)

    return Row(header.line, names, header.text), checked()


def _repeats(row: Row, header: Row) -> bool:
    """As where files were joined."""
    pairs = itertools.zip_longest(row.cells, header.cells, fillvalue="")
    return all(column_name(own) == column_name(name) for own, name in pairs)
