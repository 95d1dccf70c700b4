"""How earlier releases read a task's data. Only a saved model leads here.

The built-in tasks import this module, and nothing else from inside factorlens.
"""

import re
import unicodedata
import warnings
from collections.abc import Callable, Collection
from enum import Enum
from typing import Protocol, TypeVar

OLD_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")  # of a file of pairs, in 0.2.0
# Names such as NKX2-1 and NKX2-5 were taken for genes, where they are now asked about.
OLD_FAMILIES = re.compile(r"(nkx\d|krtap\d+|h[1-4]|mir\w+|(ig[hkl]|tr[abdg])[vdj]\d+)-\d+")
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


class _Read(Protocol):
    rules: Rules
    fingerprint: str


Data = TypeVar("Data", bound=_Read)


def read_as_saved(read: Callable[[Rules], Data], fingerprint: str | None, changed: str) -> Data:
    """The data with that fingerprint, by whichever rules give it. Without one, by today's."""
    data, failure = None, ValueError(changed)
    for rules in [Rules.NEW] if fingerprint is None else [Rules.SAVED, Rules.FIRST]:
        try:
            data = read(rules)
        except ValueError as error:
            failure = failure if rules is Rules.FIRST else error
        if data is not None and fingerprint in (None, data.fingerprint):
            break
    else:
        raise failure
    if data.rules is Rules.FIRST:
        warnings.warn(
            "Release 0.1.0 misread this task's table: it counted two spellings of one label apart, "
            "or took a column for a gene that may be none. The task is restored as it was saved, "
            "so its test split may not be held out. Make a new task, and train again.",
            stacklevel=3,
        )
    return data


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
