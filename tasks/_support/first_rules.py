"""How earlier releases read files, labels and columns. Only a saved model leads here."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum
from typing import TypeVar

Data = TypeVar("Data")

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
ANNOTATIONS = re.compile(
    r"|x|unnamed\d+|index|id|cell|cellid|(cell)?barcode|gemgroup|batch|lane|sample|replicate|"
    r"ngenes.*|nfeature.*|nperts|umicount|readcount|coverage|leiden|louvain|cluster|"
    r"percent.*|pct(counts.*|mt|mito|ribo)"
)
_CONTROLS = r"ctrl|control|ntc|non[-_ ]?targeting|negctrl\d*"
_MISSING = ("", "na", "n/a", "#n/a", "nan", "none", "null")


class Rules(Enum):
    NEW = "new"
    SAVED = "saved"  # guess where a new task would refuse, since the fingerprint checks the guess
    FIRST = "0.1.0"


def read_as_saved(
    read: Callable[[Rules], tuple[Data, str | None]], fingerprint: str | None, changed: str
) -> Data:
    """The data with that fingerprint."""
    if fingerprint is None:
        return read(Rules.NEW)[0]
    failure = ValueError(changed)
    try:
        data, found = read(Rules.SAVED)
        if found == fingerprint:
            return data
    except ValueError as error:
        failure = error
    found = None
    with suppress(ValueError):
        data, found = read(Rules.FIRST)
    if found != fingerprint:
        raise failure
    return data


def warn_of_misreading() -> None:
    warnings.warn(
        "Release 0.1.0 misread this task's table: it counted two spellings of one label apart, or "
        "took a column for a gene that may be none. The task is restored as it was saved, so its "
        "test split may not be held out. Make a new task, and train again.",
        stacklevel=3,
    )


def targets(labels: Collection[str], control: str | None) -> dict[str, tuple[str, ...] | None]:
    def normal(text: str) -> str:
        return unicodedata.normalize("NFKC", text).strip()

    controls = re.compile(_CONTROLS if control is None else re.escape(normal(control)), re.I)
    joint = "[+,]" if any(re.search("[+,]", normal(label)) for label in labels) else "_"

    def of(label: str) -> tuple[str, ...] | None:
        if controls.fullmatch(label):
            return ()
        names = (name.strip() for name in re.split(joint, label))
        kept = tuple(name for name in names if name and not controls.fullmatch(name))
        return None if label.casefold() in _MISSING else kept

    return {label: of(normal(label)) for label in labels}


def factor_value(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
