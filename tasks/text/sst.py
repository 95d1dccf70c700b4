"""SST-ICL, from Fu et al.: the treebank's three sentiments get their labels in context."""

import hashlib
import os
from pathlib import Path

import factorlens as fl
from factorlens.core.migrations import CHANGED

from .._support.cache import fetch
from .._support.held_data import Held, located
from .._support.label_mappings import FixedFraction
from .._support.options import check_choice
from .classification import LabelledTexts
from .relations import SPLITS
from .treebank import SENTIMENTS, TREEBANK, Sentence, as_rows, read_treebank


class SST(LabelledTexts):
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
        fingerprint: Refuse other reviews than those of the task that had this among its
            `options`. Saved models use it.

    Attributes:
        vocabulary: The word of each component of x.
    """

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
        self.n_context, self.classes, self.labels = n_context, SENTIMENTS, SENTIMENTS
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
            raise ValueError(CHANGED)
        self._keep(as_rows(treebank), max_words, n_words)
        self.x = fl.Continuous(len(self.vocabulary))

    def reviews(self, split: str) -> list[tuple[str, str]]:
        """The text and the sentiment of each of a split's reviews."""
        check_choice("split", split, SPLITS)
        return [row[:2] for row in self._rows if row[2] == split]

    def _words(self, text: str) -> list[str]:
        return text.lower().split(" ")  # the treebank's own

    def _identity(self, words: list[str]) -> frozenset[str]:
        return frozenset(words)
