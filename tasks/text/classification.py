"""Texts in classes, such as reviews and their sentiments. The latent gives each class a label."""

import dataclasses
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .._support.held_data import Held, HoldsData
from .._support.label_mappings import (
    DrawnItems,
    FixedFraction,
    MappedLabels,
    item_numbers,
    numbered,
)
from .._support.lookup import Lookup
from .._support.options import check_choice, check_count, check_share
from .._support.spelling import plain
from .labelled import Labelled, read_labelled
from .pair_lists import some
from .relations import SPLITS, assign_splits, draw_pairs, drawn_places

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAPPINGS = ("random", "true", "flipped")
_USUAL_LENGTH = 8
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\S")  # a mark is a word, and so is a Chinese character
_BYTE_VALUES = (1, 2**8, 2**16)
_FAINT = 2**-32
_TIE_BREAK = 1e-5


class _Bags(Lookup):
    """Each text's class and words, padded with the vocabulary's size, and each split's texts."""

    @torch.inference_mode(False)
    def __init__(
        self, classes: list[int], bags: list[list[int]], n_words: int, pools: Mapping[str, Any]
    ) -> None:
        vars(self).update({split: torch.tensor(pool).long() for split, pool in pools.items()})
        self.classes, self.byte_values = torch.tensor(classes)[:, None], torch.tensor(_BYTE_VALUES)
        own = [torch.tensor(bag, dtype=torch.int32) for bag in bags]
        self.words = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=n_words)


class LabelledTexts(HoldsData, MappedLabels):
    """Episodes of distinct texts of one split. A subclass gives the texts, classes and splits."""

    # After that, a small model learns the training texts by heart.
    training = fl.TrainingSettings(steps=1000, batch_size=64, schedule="constant")
    template = "Text: {x}\nLabel: {y}\n"
    classes: tuple[str, ...]
    labels: Sequence[str]

    def _keep(self, rows: Sequence[tuple[str, str, str]], n_words: int) -> list[str]:
        """Take these `(text, class, split)`, and return the texts that are in several classes."""
        check_count("n_words", n_words)
        self._rows = [(text, own, split) for text, own, split in rows]  # a file holds lists
        self.inputs = tuple(text for text, _, _ in rows)
        words = list(map(self._words, self.inputs))
        copies: dict[Any, list[int]] = defaultdict(list)
        for number in sorted(range(len(rows)), key=lambda n: -SPLITS.index(rows[n][2])):
            copies[self._identity(words[number])].append(number)
        pools: dict[str, list[int]] = {split: [] for split in SPLITS}
        disputed = []
        for first, *others in copies.values():  # the first is in the last split that has the text
            text, own, split = rows[first]
            if all(rows[other][1] == own for other in others):
                pools[split].append(first)
            else:
                disputed.append(text)
        training = (own for own, row in zip(words, rows, strict=True) if row[2] == "train")
        counts = Counter(word for own in training for word in set(own))
        self.vocabulary = tuple(sorted(counts, key=lambda word: (-counts[word], word))[:n_words])
        column = {word: index for index, word in enumerate(self.vocabulary)}
        bags = [[column[word] for word in column.keys() & own] for own in words]
        if empty := [split for split in SPLITS if not pools[split]]:
            raise ValueError(
                f"The {empty[0]} split has no text of its own. Add texts, or raise max_words."
            )
        self._bags = _Bags([self.classes.index(row[1]) for row in rows], bags, len(column), pools)
        return disputed

    def _words(self, text: str) -> list[str]:
        return _WORD.findall(plain(text).casefold())

    def _identity(self, words: list[str]) -> Any:
        """Equal for texts that count as one."""
        return tuple(words)

    def _numbers(self, episodes: fl.Episodes) -> Int[Tensor, "batch n"]:
        return item_numbers(episodes)

    def texts(self, episodes: fl.Episodes) -> list[list[str]]:
        """Each episode's texts, the context's and then the queries'."""
        return [[self.inputs[number] for number in row] for row in self._numbers(episodes).tolist()]

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[DrawnItems, Int[Tensor, "batch n"]]:
        bags = self._bags.on(draw.device)
        if len(pool := getattr(bags, draw.split)) <= n_context:
            raise ValueError(
                f"The {draw.split} split has {len(pool)} texts, too few for {n_context} examples "
                "and a query that is not among them. Add texts, or lower n_context."
            )
        uniform = draw.uniform(batch, n_context + n_query)
        numbers = pool[drawn_places(pool.new_full((1,), len(pool)), uniform, n_context)]
        x = numbered(bags.classes[numbers], numbers)
        return x, self.g(x, latents)

    def render(self, x: DrawnItems, draw: fl.Draw) -> Float[Tensor, "batch n d_x"]:
        """Which words a text has, scaled to length 1."""
        words = self._bags.on(x.device).words[x[..., -1]].long()
        bags = torch.zeros(*words.shape[:2], len(self.vocabulary) + 1, device=x.device)
        return F.normalize(bags.scatter_(-1, words, 1.0)[..., :-1], dim=-1)

    def draw_episode(self, episode: fl.Episodes, ax: "Axes") -> None:
        draw_pairs(self.texts(episode)[0], self.labels, episode, ax)


class TextClassification(LabelledTexts, fl.TextTask):
    """Label a text as the examples label the texts of its class.

    The item factor `class` is a text's class in the data, and the latent `mapping` holds each
    class's label. An episode's texts are distinct, and all from one split.

    Args:
        data: The path of a CSV, TSV, JSON or JSON-lines file, a DataFrame, a list of
            `(text, label)` pairs, or the path of the Stanford Sentiment Treebank's zip or folder.
        text_column: The name of the texts' column, in any letter case.
        label_column: That of their classes.
        mapping: `"random"` permutes the labels anew in each episode. With `"true"` each class has
            its own label, and with `"flipped"` that of the next class.
        labels: The classes' words in a prompt, as a dict by class or a list in the order of
            `classes`. By default they are as in the data.
        n_context: The context length, or the shortest and the longest. By default 8, or as many as
            the smallest split allows.
        max_words: Longer texts are dropped. A punctuation mark counts as a word.
        held_out: The share of the texts that is kept for validation and test, half each.
        split_seed: Fixes which texts those are.
        n_words: Our own models read which of the commonest so many training words a text has.
        fixed_fraction: With `"random"`, the share of training episodes with the true labels.
        fixed_until: As in `hidden_factor`.

    Attributes:
        classes: The labels in the data, sorted.
        labels: The text of each class of y.
        vocabulary: The word of each component of x. Three more components hold the text's number.
        template: What `wrap` takes if it is given none.
    """

    reference_name = "Bayes, told the classes"
    _data_options = ("data",)

    def __init__(
        self,
        *,
        data: Any,
        text_column: str = "text",
        label_column: str = "label",
        mapping: str = "random",
        labels: Sequence[str] | Mapping[Any, str] | None = None,
        n_context: fl.ContextLength | None = None,
        max_words: int | None = None,
        held_out: float = 0.4,
        split_seed: int = 0,
        n_words: int = 2000,
        fixed_fraction: FixedFraction = 0.5,
        fixed_until: int | None = None,
    ) -> None:
        held = read_labelled(data, text_column, label_column)
        table = Labelled(**held.record)
        self.classes, sizes = tuple(table.classes), {"class": len(table.classes)}
        if check_choice("mapping", mapping, _MAPPINGS) == "random":
            super().__init__(sizes, fixed_fraction, fixed_until, 0.0)
        else:
            super().__init__(sizes, 1.0, None, 1.0)
            self.why_no_counterfactuals = (
                f"every episode has the {mapping} labels, and only mapping='random' varies them"
            )
        self._shift = int(mapping == "flipped")
        if isinstance(labels, Mapping):  # a file holds only texts as keys
            labels = {str(name): word for name, word in labels.items()}
        self._as_read = {"data": held, "labels": labels}
        self.labels = _label_words(labels, self.classes)

        most = np.inf if max_words is None else check_count("max_words", max_words)
        rows = table.rows if table.has_splits else self._split(table.rows, held_out, split_seed)
        disputed = self._keep([row for row in rows if len(self._words(row[0])) <= most], n_words)
        if disputed and not isinstance(data, Held):
            warnings.warn(
                f"Dropped because they have several labels: {some(disputed)}.", stacklevel=4
            )
        self._check_classes()
        fewest = min(len(getattr(self._bags, split)) for split in SPLITS)
        self.n_context = min(_USUAL_LENGTH, fewest - 1) if n_context is None else n_context
        self.x = fl.Continuous(len(self.vocabulary) + len(_BYTE_VALUES))
        self.y = fl.Categorical(len(self.labels) + 1)

    def pairs(self, split: str | None = None) -> list[tuple[str, str]]:
        """Each text that is drawn, and its class: in one split, or in all."""
        splits = SPLITS if split is None else [check_choice("split", split, SPLITS)]
        numbers = torch.cat([getattr(self._bags, each) for each in splits]).tolist()
        return [self._rows[number][:2] for number in numbers]

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        drawn = super().sample_latents(batch, draw)["mapping"]
        return {"mapping": (drawn + self._shift) % self.n_labels}

    def render(self, x: DrawnItems, draw: fl.Draw) -> Float[Tensor, "batch n d_x"]:
        """The words, and the bytes of the text's number, too faint for a model to read.

        Analyses tell texts apart by x, and two texts may have the same words of the vocabulary.
        """
        number = x[..., -1:] // self._bags.on(x.device).byte_values % 2**8
        return torch.cat([super().render(x, draw), number * _FAINT], dim=-1)

    def reference(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels+1"]:
        """The log of the exact posterior predictive, for a learner who knows the texts' classes."""
        # Equal predictions would all count as right, being taken for one first token.
        order = _TIE_BREAK * torch.arange(self.n_labels, device=episodes.device)
        return F.pad(super().reference(episodes) - order, (0, 1), value=-torch.inf)

    def _infer(self, episodes: fl.Episodes, asked: Tensor) -> tuple[Tensor, Tensor]:
        unflipped = (episodes.y_context - self._shift) % self.n_labels
        factor, answers = super()._infer(dataclasses.replace(episodes, y_context=unflipped), asked)
        return factor, answers.roll(self._shift, -1)

    def _numbers(self, episodes: fl.Episodes) -> Int[Tensor, "batch n"]:
        x = episodes.x
        self.x.check_shape("These episodes' x", x, x.shape[:2])
        number = (x[..., len(self.vocabulary) :] / _FAINT).round().long()
        return (number * self._bags.on(x.device).byte_values).sum(-1)

    def _split(self, rows: Sequence[Any], held_out: float, seed: int) -> list[Any]:
        """Texts stay together if they differ only in their marks and the order of their words."""
        if check_share("held_out", held_out) in (0, 1):
            raise ValueError(f"held_out={held_out} leaves a split empty. Use a share such as 0.4.")
        words = (sorted(set(self._words(text))) for text, *_ in rows)
        keys = [" ".join([word for word in own if word.isalnum()] or own) for own in words]
        distinct, numbers = np.unique(np.array(keys, dtype=object), return_inverse=True)
        owners = np.array([own for _, own, _ in rows], dtype=object)
        members = [np.unique(numbers[owners == each]) for each in self.classes]
        seed = check_count("split_seed", seed, at_least=0)
        splits = assign_splits(distinct.tolist(), members, held_out, seed)[numbers]
        return [(text, own, SPLITS[n]) for (text, own, _), n in zip(rows, splits, strict=True)]

    def _check_classes(self) -> None:
        for split in SPLITS:
            found = {own for _, own in self.pairs(split)}
            if missing := [each for each in self.classes if each not in found]:
                raise ValueError(
                    f"The {split} split has no text with the label {some(missing)}. Mend or remove "
                    "those rows if the label is a mistake. Otherwise add distinct texts with it, "
                    "or change max_words or held_out."
                )


def _label_words(given: Any, classes: tuple[str, ...]) -> tuple[str, ...]:
    if given is None:
        return classes
    words = given
    if isinstance(given, Mapping) and given.keys() == set(classes):
        words = [given[each] for each in classes]
    is_list = isinstance(words, list | tuple) and all(isinstance(w, str) for w in words)
    if not is_list or not len(classes) == len(words) == len({w.strip() for w in words} - {""}):
        raise ValueError(
            f"labels= needs a word of its own for each of the classes {some(classes)}, as a dict "
            f"by class or a list in that order. Got {given!r}."
        )
    places = {name.casefold(): place for place, name in enumerate(classes)}
    if words is given and any(places.get(w.casefold(), n) != n for n, w in enumerate(words)):
        raise ValueError(
            f"labels={given!r} gives a class the name of another, since their order is "
            f"{some(classes)}. Reorder it, or pass a dict by class. To flip the labels, pass "
            "mapping='flipped'."
        )
    return tuple(words)
