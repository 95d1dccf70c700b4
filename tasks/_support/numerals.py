"""Numbers with a decimal point or comma, whose thousands may be set apart."""

import re
from collections.abc import Iterable

from .spelling import plain

_SWAP_MARKS = str.maketrans(".,", ",.")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,' ])\d{3}(\1\d{3})*(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.' ])\d{3}(\1\d{3})*(,\d*)?"),
}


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
