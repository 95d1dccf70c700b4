"""Texts that look alike, and numbers with a decimal point or comma."""

import re
import unicodedata
from collections.abc import Iterable

_QUOTES_AND_MINUS = str.maketrans("\u2018\u2019\u02bc\u00b4\u201c\u201d\u2212", "''''\"\"-")
_CYRILLIC = (
    "\u0430\u0432\u0435\u043a\u043c\u043d\u043e\u0440\u0441\u0442\u0443\u0445\u0456\u0458\u0455"
)
_AS_LATIN = str.maketrans(_CYRILLIC + "\u03bf", "abekmhopctyxijso")
_GREEK_CAPITALS = "\u0391\u0392\u0395\u0396\u0397\u0399\u039a\u039c\u039d\u03a1\u03a4\u03a7"
_CAPITALS_AS_LATIN = str.maketrans(_GREEK_CAPITALS, "ABEZHIKMNPTX")
_SWAP_MARKS = str.maketrans(".,", ",.")
_GROUPED = {  # numbers whose thousands are set apart, by decimal mark
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,' ])\d{3}(\1\d{3})*(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.' ])\d{3}(\1\d{3})*(,\d*)?"),
}


def plain(text: str) -> str:
    """With one kind of space, dash and quote, letters of usual width, and nothing invisible."""
    if not (text.isascii() and text.isprintable()):
        text = "".join(map(_plain_character, text.translate(_QUOTES_AND_MINUS)))
    return " ".join(unicodedata.normalize("NFC", text).split())


def outline(text: str) -> str:
    """Equal for texts that differ only in case, punctuation or the alphabet of a letter."""
    text = re.sub(r"(?<=[^\W\d])[.,;:]+$|(?<=[^\W\d])[-_ ]+(?=[^\W\d])", " ", text).rstrip()
    return text.translate(_CAPITALS_AS_LATIN).casefold().translate(_AS_LATIN)


def _plain_character(character: str) -> str:
    category = unicodedata.category(character)
    if character.isspace():
        return " "
    if category in ("Cc", "Cf") or character in "\ufe0e\ufe0f":  # the last two pick a glyph
        return ""
    if category == "Pd":
        return "-"
    if unicodedata.decomposition(character).startswith(("<super>", "<sub>")):  # x² is not x₂
        return character
    return unicodedata.normalize("NFKC", character)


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
