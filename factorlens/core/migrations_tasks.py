"""How earlier releases read a task's data. Only a saved model leads here.

The built-in tasks import this module, and nothing else from inside factorlens.
"""

import re
import unicodedata
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum
from typing import TypeVar

Data = TypeVar("Data")

OLD_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")  # of a file of pairs, in 0.2.0
FIRST_ANNOTATIONS = re.compile(
    r"|x|unnamed\d+|index|id|cell|cellid|(cell)?barcode|gemgroup|batch|lane|sample|replicate|"
    r"ngenes.*|nfeature.*|nperts|umicount|readcount|coverage|leiden|louvain|cluster|"
    r"percent.*|pct(counts.*|mt|mito|ribo)"
)


class Rules(Enum):
    """By which a task's files, labels and columns are read. Saved data records the value."""

    NEW = "0.3.0"
    SAVED = "saved"  # guess where a new task would refuse, since the fingerprint checks the guess
    FIRST = "0.1.0"

    @classmethod
    def _missing_(cls, value: object) -> "Rules | None":
        return cls.SAVED if value == "new" else None  # those still guessed at guides' names


def read_as_saved(
    read: Callable[[Rules], tuple[Data, str]], fingerprint: str | None, changed: str
) -> Data:
    """The data with that fingerprint. `read` gives the data and its fingerprint."""
    if fingerprint is None:
        return read(Rules.NEW)[0]
    failure = ValueError(changed)
    try:
        data, found = read(Rules.SAVED)
        if found == fingerprint:
            return data
    except ValueError as error:
        failure = error
    with suppress(ValueError):
        data, found = read(Rules.FIRST)
        if found == fingerprint:
            return data
    raise failure


def warn_if_misread(rules: Rules) -> None:
    if rules is Rules.FIRST:
        warnings.warn(
            "Release 0.1.0 misread this task's table: it counted two spellings of one label apart, "
            "or took a column for a gene that may be none. The task is restored as it was saved, "
            "so its test split may not be held out. Make a new task, and train again.",
            stacklevel=3,
        )


def first_targets(
    labels: Collection[str], control: str | None
) -> dict[str, tuple[str, ...] | None]:
    """The genes that release 0.1.0 found in each label."""

    def normal(text: str) -> str:
        return unicodedata.normalize("NFKC", text).strip()

    usual = r"ctrl|control|ntc|non[-_ ]?targeting|negctrl\d*"
    controls = re.compile(usual if control is None else re.escape(normal(control)), re.I)
    joint = "[+,]" if any(re.search("[+,]", normal(label)) for label in labels) else "_"

    def of(label: str) -> tuple[str, ...] | None:
        if controls.fullmatch(label):
            return ()
        names = (name.strip() for name in re.split(joint, label))
        kept = tuple(name for name in names if name and not controls.fullmatch(name))
        return (
            None if label.casefold() in ("", "na", "n/a", "#n/a", "nan", "none", "null") else kept
        )

    return {label: of(normal(label)) for label in labels}


def first_factor_value(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
