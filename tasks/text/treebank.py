"""The film reviews of the Stanford Sentiment Treebank (Socher et al. 2013)."""

import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .._support.cache import Download

SENTIMENTS = ("negative", "neutral", "positive")
_SENTIMENT_OF_RATING = (0, 0, 1, 2, 2)

TREEBANK = Download(
    "https://nlp.stanford.edu/sentiment/trainDevTestTrees_PTB.zip",
    "trainDevTestTrees_PTB.zip",
    "sha256:5c613a4f673fc74097d523a2c83f38e0cc462984d847b82c7aaf36b01cbbbfcc",
)
_FILES = {"train": "train.txt", "validation": "dev.txt", "test": "test.txt"}
_NODE = re.compile(r"\([0-4] ")
_LEAF = re.compile(r"\([0-4] ([^()]+)\)")  # a word may hold a non-breaking space
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", r"\/": "/", r"\*": "*"}


class Sentence(NamedTuple):
    """`rating` runs from 0, very negative, to 4, very positive."""

    words: tuple[str, ...]
    rating: int


def read_treebank(path: Path) -> dict[str, list[Sentence]]:
    """Each split's sentences, from the zip or from the folder that it was unpacked into."""
    return {split: _parse(_read(path, name), f"{name} in {path}") for split, name in _FILES.items()}


def as_rows(treebank: Mapping[str, list[Sentence]]) -> list[tuple[str, str, str]]:
    """Each sentence's text, sentiment and split."""
    return [
        (" ".join(words), SENTIMENTS[_SENTIMENT_OF_RATING[rating]], split)
        for split, own in treebank.items()
        for words, rating in own
    ]


def _read(path: Path, name: str) -> bytes:
    if path.is_dir():
        found = [file for file in (path / name, *sorted(path.glob(f"*/{name}"))) if file.is_file()]
        _check_one(path, name, [str(file) for file in found])
        return found[0].read_bytes()
    if not path.exists():
        raise FileNotFoundError(f"There is no {path}. Pass the treebank's zip or its folder.")
    try:
        with zipfile.ZipFile(path) as archive:
            members = [each for each in archive.namelist() if PurePosixPath(each).name == name]
            _check_one(path, name, members)
            return archive.read(members[0])
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(
            f"{path} is not a whole zip file ({error}). Pass {TREEBANK.name} or its folder."
        ) from error


def _check_one(path: Path, name: str, found: list[str]) -> None:
    if len(found) != 1:
        cause = f"more than one {name} ({', '.join(found)})" if found else f"no {name}"
        raise ValueError(f"{path} has {cause}. Pass {TREEBANK.name} or its folder of trees.")


def _parse(contents: bytes, where: str) -> list[Sentence]:
    try:
        lines = re.split(r"\r\n|\r|\n", contents.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{where} is not UTF-8 text. Unpack the treebank again.") from error
    sentences = []
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line:
            continue
        if not _is_one_tree(line):
            raise ValueError(
                f"Line {number} of {where} is not one whole tree with labels from 0 to 4: "
                f"{line[:60]!r}. Unpack the treebank again."
            )
        sentences.append(Sentence(tuple(map(_unescaped, _LEAF.findall(line))), int(line[1])))
    if not sentences:
        raise ValueError(f"{where} is empty. Unpack the treebank again.")
    return sentences


def _is_one_tree(line: str) -> bool:
    """Fold finished subtrees into a newline, which no line holds, until nothing changes."""
    shape = _NODE.sub("(", _LEAF.sub("\n", line)).replace(" ", "")
    while (smaller := re.sub(r"\(\n+\)", "\n", shape)) != shape:
        shape = smaller
    return shape == "\n"


def _unescaped(word: str) -> str:
    for escape, character in _ESCAPES.items():
        word = word.replace(escape, character)
    return word
