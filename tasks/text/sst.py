"""SST-ICL: real film reviews, whose three sentiments get their labels in context.

They are the sentences of the Stanford Sentiment Treebank (Socher et al. 2013).
"""

import hashlib
import os
import re
import textwrap
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

import factorlens as fl

from .._support.cache import Download, fetch
from .._support.held_data import Held, HoldsData, located
from .._support.label_mappings import (
    DrawnItems,
    FixedFraction,
    MappedLabels,
    item_numbers,
    numbered,
    pick,
)
from .._support.lookup import Lookup
from .._support.options import check_choice, check_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SENTIMENTS = ("negative", "neutral", "positive")
_SENTIMENT_OF_RATING = (0, 0, 1, 2, 2)
_SPLITS = ("train", "validation", "test")
_MOST_DRAWN = 12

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


class _Bags(Lookup):
    """Each review's words, padded with the vocabulary's size, and an attribute for each split."""

    @torch.inference_mode(False)
    def __init__(self, by_split: Mapping[str, list[Sentence]], vocabulary: Sequence[str]) -> None:
        # A review that two splits have is drawn in the later one only.
        reviews = [(split, each) for split in _SPLITS for each in by_split[split]]
        last_split = {_bag(each): split for split, each in reviews}
        for split in _SPLITS:
            pool = [
                n for n, (s, each) in enumerate(reviews) if s == split == last_split[_bag(each)]
            ]
            if not pool:
                raise ValueError(f"The {split} split has no review of its own. Raise max_words.")
            setattr(self, split, torch.tensor(pool))
        column = {word: index for index, word in enumerate(vocabulary)}
        bags = [sorted(column[w] for w in _bag(each) if w in column) for _, each in reviews]
        longest = max(map(len, bags))
        self.words = torch.tensor([bag + [len(column)] * (longest - len(bag)) for bag in bags])
        self.sentiments = torch.tensor([[_SENTIMENT_OF_RATING[e.rating]] for _, e in reviews])


class SST(HoldsData, MappedLabels):
    """Reviews from the Stanford Sentiment Treebank, each as one bag of words.

    The item factor `sentiment` is negative, neutral or positive, and the latent `mapping` permutes
    those into labels. The splits are the treebank's own.

    Args:
        data: The path of `trainDevTestTrees_PTB.zip` or of its folder. By default it is downloaded.
        max_words: Longer reviews are dropped. With `None`, all are kept.
        n_words: The size of the vocabulary: the commonest words of the training reviews.
        fixed_fraction: As in `hidden_factor`.
        fixed_until: As in `hidden_factor`.
        test_fixed_fraction: As in `hidden_factor`.
        n_context: The context length, or the shortest and the longest.
        fingerprint: Refuse other reviews than those of the task that had this among its
            `options`. Saved models use it.

    Attributes:
        vocabulary: The word of each component of x.
    """

    # After that, a small model learns the training reviews by heart.
    training = fl.TrainingSettings(steps=1000, batch_size=64, schedule="constant")
    reference_name = "Bayes, told the sentiments"
    _data_options = ("data", "fingerprint")

    def __init__(
        self,
        *,
        data: str | os.PathLike[str] | None = None,
        max_words: int | None = 30,
        n_words: int = 2000,
        fixed_fraction: FixedFraction = 0.5,
        fixed_until: int | None = None,
        test_fixed_fraction: float = 0.0,
        n_context: fl.ContextLength = 4,
        fingerprint: str | None = None,
    ) -> None:
        sizes = {"sentiment": len(SENTIMENTS)}
        super().__init__(sizes, fixed_fraction, fixed_until, test_fixed_fraction)
        check_count("n_words", n_words)
        if max_words is not None:
            check_count("max_words", max_words)
        self.n_context = n_context
        held = source = located(data)
        if not isinstance(held, Held):
            held = Held(source, read_treebank(fetch(TREEBANK) if source is None else Path(source)))
        treebank = {
            split: [Sentence(tuple(words), rating) for words, rating in own]
            for split, own in held.record.items()
        }
        found = hashlib.sha256(ascii(treebank).encode()).hexdigest()[:16]
        self._as_read = {"data": held, "fingerprint": found}
        if fingerprint not in (None, found):
            raise ValueError(
                "The data has other reviews than when the task was saved. Restore it, or leave "
                "out fingerprint= to make a new task of it."
            )
        self._by_split = {
            split: [each for each in own if max_words is None or len(each.words) <= max_words]
            for split, own in treebank.items()
        }
        self._reviews = [each for split in _SPLITS for each in self._by_split[split]]
        counts = Counter(word for each in self._by_split["train"] for word in _bag(each))
        self.vocabulary = tuple(sorted(counts, key=lambda word: (-counts[word], word))[:n_words])
        self._bags = _Bags(self._by_split, self.vocabulary)
        self.x = fl.Continuous(len(self.vocabulary))

    def reviews(self, split: str) -> list[tuple[str, str]]:
        """The text and the sentiment of each of a split's reviews."""
        return [
            (" ".join(each.words), SENTIMENTS[_SENTIMENT_OF_RATING[each.rating]])
            for each in self._by_split[check_choice("split", split, _SPLITS)]
        ]

    def texts(self, episodes: fl.Episodes) -> list[list[str]]:
        """Each episode's reviews, the context's and then the queries'."""
        rows = item_numbers(episodes).tolist()
        return [[" ".join(self._reviews[number].words) for number in row] for row in rows]

    def sample_inputs(
        self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw
    ) -> DrawnItems:
        tables = self._bags.on(draw.device)
        numbers = pick(getattr(tables, draw.split), shape, draw)
        return numbered(tables.sentiments[numbers], numbers)

    def render(self, x: DrawnItems, draw: fl.Draw) -> Float[Tensor, "batch n n_words"]:
        """Which words a review has, scaled to length 1."""
        words = self._bags.on(x.device).words[x[..., -1]]
        bags = torch.zeros(*words.shape[:2], len(self.vocabulary) + 1, device=x.device)
        return torch.nn.functional.normalize(bags.scatter_(-1, words, 1.0)[..., :-1], dim=-1)

    def draw_episode(self, episode: fl.Episodes, ax: "Axes") -> None:
        labels = episode.y[0].tolist()
        shown = list(enumerate(zip(self.texts(episode)[0], labels, strict=True)))[-_MOST_DRAWN:]
        for row, (index, (text, label)) in enumerate(shown):
            is_query = index >= episode.n_context
            style: dict[str, Any] = {"va": "center", "color": "#D55E00" if is_query else "black"}
            ax.text(0, row, f"query: {label}" if is_query else f"label {label}", **style)
            wrapped = textwrap.fill(text, 80, max_lines=2 if len(shown) <= 8 else 1)
            ax.text(0.14, row, wrapped, fontsize="small", parse_math=False, **style)
        ax.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
        ax.set_axis_off()


def _bag(review: Sentence) -> frozenset[str]:
    return frozenset(word.lower() for word in review.words)
