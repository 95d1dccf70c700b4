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

SEPARATORS = "\t;|,"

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


class Table:
    """A header, the titles above it, and rows that are read as they are asked for.

    Args:
        text: The file's contents.
        path: What messages call it.
        separators: Those that it may have. Of two that fit equally well, the first is taken.
        names: For each column that the header must have, what it may be called.
        any_text: A cell may hold anything, or be missing. Nothing in the values then shows that a
            row was misread, so a doubtful one is refused.
        prose: With `any_text`, a quoted cell may hold both line breaks and the separator. The
            caller must then see whether it has swallowed rows.

    Attributes:
        separator: The one that it has.
        columns: The header's names. An index column is called `""`.
        rows: Each has a cell for each of `columns`.
    """

    def __init__(
        self,
        text: str,
        path: Path,
        separators: str = SEPARATORS,
        names: Sequence[Collection[str]] = (),
        *,
        any_text: bool = False,
        prose: bool = False,
    ) -> None:
        filled = ((number, line) for number, line in _lines(text) if line.strip().strip(_BLANK))
        if not (first := list(itertools.islice(filled, _FIRST_LINES))):
            raise ValueError(f"{path} is empty.")
        offered = [each for each in separators if any(each in line for _, line in first)]
        layouts = {each: _find_header(first, each, names) for each in offered or ","}
        self.path, self.separator = path, max(layouts, key=lambda each: layouts[each][0])
        *self.titles, self.header = layouts[self.separator][1]
        rows = self._parse(text, prose)
        self.header, *below = itertools.islice(rows, _FIRST_LINES)
        if below and all(map(_RULE.fullmatch, below[0].cells)):  # it underlines the header
            del below[0]
        self.columns = self.header.cells[: self.header.width]
        # Without R's quotes, each row may as well have a separator inside its last text.
        is_sure = all(row.text.startswith('"') for row in (self.header, *below))
        is_doubtful = not is_sure and (any_text or self.separator == ",")
        if _has_row_names(self.header, below) and not is_doubtful:
            self.columns.insert(0, "")
        self.rows = self._checked(below, rows, any_text)

    def error(self, line: int, problem: str) -> ValueError:
        return ValueError(f"Line {line} of {self.path} {problem}")

    def _parse(self, text: str, prose: bool) -> Iterator[Row]:
        """The header and the rows that are not blank. `csv` alone would let bad quotes pass."""
        separator, line = self.separator, self.header.line
        quote = None if separator == "\t" and self._has_literal_quotes(text) else '"'
        lines, copies = itertools.tee(each for _, each in _lines(text, line))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, quotechar=quote)
        cell = rf'(?:{_QUOTED}|(?! *")[^{re.escape(separator)}]*+)'
        whole, start = re.compile(rf"{cell}(?:{re.escape(separator)}{cell})*+\s*"), line
        try:
            for cells in reader:
                written = "".join(itertools.islice(copies, start + reader.line_num - line))
                if quote and quote in written:
                    swallowed = (separator in each and re.search("[\r\n]", each) for each in cells)
                    if (not prose and any(swallowed)) or not whole.fullmatch(written):
                        raise csv.Error
                if any(stripped := [each.strip() for each in cells]):
                    yield Row(line, stripped, written)
                line = start + reader.line_num
        except csv.Error as error:
            raise ValueError(
                f"In line {line} of {self.path}, a quote is left open or closed too early, or a "
                "cell runs on. Put quotes around a cell that holds a quote, and double the one "
                'inside: "5"" nail".'
                + ("" if prose else " No cell may hold both a line break and the separator.")
            ) from error

    def _has_literal_quotes(self, text: str) -> bool:
        """Between tabs, some programs put quotes around cells, and others write them as typed."""
        header = self.header
        if '"' in header.text:
            return False
        lines = {n: line.rstrip("\r\n") for n, line in _lines(text, header.line) if '"' in line}
        cells = [(n, cell) for n, line in lines.items() for cell in line.split("\t") if '"' in cell]
        if broken := {lines[n] for n, cell in cells if not re.fullmatch(_QUOTED, cell)}:
            # Unless quotes hold a tab or a line break, which gives those lines another width.
            fit = (x.rstrip().count("\t") < header.width <= x.count("\t") + 1 for x in broken)
            body = "".join(line for _, line in _lines(text, header.line))
            return '"' in re.sub(rf"(?<![^\t\r\n]){_QUOTED}(?![^\t\r\n])", "", body) or all(fit)
        if cells and not any('"' in cell.strip()[1:-1] for _, cell in cells):
            raise self.error(
                cells[0][0],
                f"has {cells[0][1][:80]}, whose quotes may or may not be part of the text. If they "
                "are not, remove them or put the header's names in quotes too. If they are, double "
                'them and put quotes around the cell: """text""".',
            )
        return False

    def _checked(self, first: list[Row], rest: Iterator[Row], any_text: bool) -> Iterator[Row]:
        header, width, spaced = self.header, len(self.columns), f"{self.separator} "
        # Where the last cell may be empty, a row can be shifted into it and look whole.
        may_shift = any(row.width < width for row in first)
        most_cells = max(len(header.cells), width, min((len(r.cells) for r in first), default=0))
        may_hide = any_text and width > 2 and spaced != "\t " and spaced not in header.text
        hiding = re.compile(f'{re.escape(spaced)}+[^\\s"]')
        for row in itertools.chain(first, rest):
            pairs = itertools.zip_longest(row.cells, header.cells, fillvalue="")
            if not any_text and all(column_name(own) == column_name(name) for own, name in pairs):
                continue  # the header again, as where files were joined
            n_fields = len(row.cells) if may_shift and row.cells[most_cells:] else row.width
            if n_fields > width or (len(row.cells) < width and not any_text):
                raise self.error(
                    row.line,
                    f"has {n_fields} fields, but the header in line {header.line} has {width}. "
                    "Give every column a name and every row all its values, put quotes around "
                    "values that hold the separator, and remove any notes.",
                )
            if may_hide and hiding.search(re.sub(_QUOTED, '"', row.text)):
                raise self.error(
                    row.line,
                    f"has {spaced!r}, which may end a cell or be part of a text. Remove the space, "
                    "or put quotes around the text.",
                )
            yield row._replace(cells=row.cells[:width] + [""] * (width - len(row.cells)))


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
