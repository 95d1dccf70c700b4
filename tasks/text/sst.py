"""SST-ICL: real film reviews, whose three sentiments get their labels in context."""

import hashlib
import os
import textwrap
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .._support.downloads import fetch
from .._support.held_data import Held, HoldsData, located
from .._support.label_mappings import (
    DrawnItems,
    FixedFraction,
    MappedLabels,
    item_numbers,
    numbered,
    pick,
)
from .._support.options import check_choice, check_count
from .treebank import TREEBANK, Sentence, read_treebank

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SENTIMENTS = ("negative", "neutral", "positive")
_SENTIMENT_OF_RATING = (0, 0, 1, 2, 2)
_SPLITS = ("train", "validation", "test")
_MOST_DRAWN = 12


class _Tables(NamedTuple):
    words: Int[Tensor, "n_reviews longest"]  # padded with the vocabulary's size
    sentiments: Int[Tensor, "n_reviews 1"]
    train: Int[Tensor, " n_train"]
    validation: Int[Tensor, " n_validation"]
    test: Int[Tensor, " n_test"]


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
        held = _hold(data)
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
        self._by_device = {torch.device("cpu"): self._make_tables()}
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
        tables = self._tables(draw.device)
        numbers = pick(getattr(tables, draw.split), shape, draw)
        return numbered(tables.sentiments[numbers], numbers)

    def render(self, x: DrawnItems, draw: fl.Draw) -> Float[Tensor, "batch n n_words"]:
        """Which words a review has, scaled to length 1."""
        words = self._tables(x.device).words[x[..., -1]]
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

    @torch.inference_mode(False)
    def _make_tables(self) -> _Tables:
        # A review that two splits have is drawn in the later one only.
        last_split = {_bag(each): split for split in _SPLITS for each in self._by_split[split]}
        splits = [split for split in _SPLITS for _ in self._by_split[split]]
        pools: dict[str, list[int]] = {split: [] for split in _SPLITS}
        for number, (review, split) in enumerate(zip(self._reviews, splits, strict=True)):
            if last_split[_bag(review)] == split:
                pools[split].append(number)
        if empty := [split for split, pool in pools.items() if not pool]:
            raise ValueError(f"The {empty[0]} split has no review of its own. Raise max_words.")
        column = {word: index for index, word in enumerate(self.vocabulary)}
        bags = [[column[w] for w in _bag(each) if w in column] for each in self._reviews]
        longest = max(map(len, bags))
        return _Tables(
            torch.tensor([sorted(bag) + [len(column)] * (longest - len(bag)) for bag in bags]),
            torch.tensor([[_SENTIMENT_OF_RATING[each.rating]] for each in self._reviews]),
            *(torch.tensor(pool) for pool in pools.values()),
        )

    def _tables(self, device: torch.device) -> _Tables:
        if device not in self._by_device:
            here = self._by_device[torch.device("cpu")]
            self._by_device[device] = _Tables(*(table.to(device) for table in here))
        return self._by_device[device]


def _hold(data: Any) -> Held:
    if isinstance(data, Held):
        return data
    source = located(data)
    return Held(source, read_treebank(fetch(TREEBANK) if source is None else Path(source)))


def _bag(review: Sentence) -> frozenset[str]:
    return frozenset(word.lower() for word in review.words)
