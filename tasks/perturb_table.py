"""A delimited table with a row for each cell and a column for each gene."""

import csv
import gzip
import itertools
import math
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Float
from scipy import sparse

from .perturb_labels import LABEL_COLUMNS, MISSING, find_label_column
from .perturb_matrix import Screen

_SEPARATORS = "\t,;| "
_VALUES_A_BLOCK = 500_000
# Names are compared in lower case and without punctuation.
_TOTALS = ("totalumi", "totalumis", "totalcounts", "ncounts", "ncountrna", "numi", "librarysize")
_ANNOTATIONS = re.compile(
    r"|x|unnamed\d+|index|id|cell|cellid|(cell)?barcode|gemgroup|batch|lane|sample|replicate|"
    r"ngenes.*|nfeature.*|nperts|umicount|readcount|coverage|leiden|louvain|cluster|"
    r"percent.*|pct(counts.*|mt|mito|ribo)"  # PCTP is a gene
)

_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")

_Row = tuple[int, list[str]]  # with its line number


def read_table(path: Path, column: str | None, not_genes: Sequence[str]) -> Screen:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(
            path, "rt", encoding="utf-8-sig", newline=""
        ) as file:
            return _read(_rows(file, path, column), path, column, not_genes)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text. Save a table as UTF-8, plain or as .gz; give an AnnData "
            "file the ending .h5ad; and unpack an archive first."
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error, csv.Error) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}.") from error


def _rows(file: IO[str], path: Path, column: str | None) -> Iterator[_Row]:
    """The rows that are not blank. The separator is the one that reveals the label column."""
    header = next((line for line in file if line.strip(_SEPARATORS + '"\r\n')), "")
    if "\0" in header:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    wanted = set(LABEL_COLUMNS) if column is None else {column.casefold()}

    def fit(separator: str) -> tuple[bool, int]:
        names = next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])
        return bool(wanted & {name.strip().casefold() for name in names}), len(names)

    separator = max(_SEPARATORS, key=lambda each: (fit(each)[0], each != " ", fit(each)[1]))
    file.seek(0)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(map(str.strip, row)):
            yield reader.line_num, row


def _read(rows: Iterator[_Row], path: Path, column: str | None, not_genes: Sequence[str]) -> Screen:
    line, header = next(rows, (0, []))
    if not header:
        raise ValueError(f"{path} is empty.")
    header = [name.strip() for name in header]
    where = f"The header of {path} (line {line}; no title may stand above it)"
    label = find_label_column(header, column, where)
    blocks = _blocks(rows, len(header), path)
    if (first := next(blocks, None)) is None:
        raise ValueError(f"{path} has a header but no cells.")
    genes, total = _sort_columns(header, first, label, not_genes, path)

    labels, pieces, totals = [], [], []
    for block in itertools.chain([first], blocks):
        for line, row in block:
            if row[label].strip(" :").casefold() in _SUMMARIES:
                raise ValueError(f"Line {line} of {path} is a summary and no cell. Remove it.")
            labels.append(row[label])
        pieces.append(sparse.csr_matrix(_numbers(block, genes, header, path)))
        if total is not None:
            totals.append(_numbers(block, [total], header, path)[:, 0])
    return Screen(
        matrix=sparse.vstack(pieces, format="csr"),
        genes=[header[index] for index in genes],
        labels=labels,
        column=header[label],
        totals=np.concatenate(totals) if totals else None,
    )


def _blocks(rows: Iterator[_Row], width: int, path: Path) -> Iterator[list[_Row]]:
    while block := list(itertools.islice(rows, max(16, _VALUES_A_BLOCK // width))):
        for line, row in block:
            if len(row) != width:
                raise ValueError(
                    f"Line {line} of {path} has {len(row)} fields, but the header has {width}. "
                    "Give every column a name and every row all its values, and remove any notes."
                )
        yield block


def _sort_columns(
    header: list[str], block: list[_Row], label: int, not_genes: Sequence[str], path: Path
) -> tuple[list[int], int | None]:
    """The columns that are genes, and the one with each cell's total count."""
    folded = [name.casefold() for name in header]
    if repeated := [name for name, count in Counter(folded).items() if name and count > 1]:
        raise ValueError(f"{path} has several columns called {repeated[0]!r}. Rename or drop one.")
    if unknown := [name for name in not_genes if name.casefold() not in folded]:
        raise ValueError(f"not_genes names {unknown}, but {path} has no such column.")
    left_out = {folded[label], *(name.casefold() for name in not_genes)}
    plain = {
        index: re.sub(r"[\W_]", "", name)
        for index, name in enumerate(folded)
        if name not in left_out
    }
    totals = [index for index, name in plain.items() if name in _TOTALS]
    if len(totals) > 1:
        raise ValueError(
            f"{path} has several columns of total counts: {[header[index] for index in totals]}. "
            "List all but one in not_genes=."
        )
    genes = [
        index
        for index, name in plain.items()
        if name not in _TOTALS
        and not _ANNOTATIONS.fullmatch(name)
        and not _is_text([row[index] for _, row in block])
    ]
    if not genes:
        raise ValueError(f"{path} has no column of numbers that could be a gene.")
    names = [header[index] for index in genes]
    unusual = [name for name in names if name.islower() or re.search(r"[_\s]", name)]
    if 0 < len(unusual) < len(names) / 2:
        warnings.warn(
            f"The columns {unusual[:8]} of {path} are read as genes, but are named unlike the "
            "others. If they are not genes, list them in not_genes=.",
            stacklevel=2,
        )
    return genes, next(iter(totals), None)


def _is_text(values: list[str]) -> bool:
    """Whether a column holds only words. Badly written numbers must get an error instead."""
    present = [value for value in values if value.strip().casefold() not in MISSING]
    return bool(present) and all(re.search(r"[^\W\d_eE]", value) for value in present)


def _numbers(
    block: list[_Row], columns: list[int], header: list[str], path: Path
) -> Float[np.ndarray, "rows columns"]:
    values = np.array([[_number(row[index]) for index in columns] for _, row in block])
    for position, index in np.argwhere(~np.isfinite(values))[:1]:
        line, row = block[position]
        raise ValueError(
            f"Line {line} of {path} has {row[columns[index]]!r} in column "
            f"{header[columns[index]]!r}. Every value must be a number with a decimal point and no "
            "thousands separator. If that column is no gene, list it in not_genes=."
        )
    return values


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
