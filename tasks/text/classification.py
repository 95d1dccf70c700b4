"""Texts in classes, such as reviews and their sentiments. The latent gives each class a label."""

import dataclasses
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .._support.held_data import Held
from .._support.label_mappings import DrawnItems, FixedFraction, MappedLabels
from .._support.lookup import Lookup
from .._support.options import check_choice, check_count, check_share
from .._support.spelling import plain
from .labelled import Labelled, read_labelled
from .pair_lists import some
from .relations import SPLITS, OfTexts, assign_splits

_MAPPINGS = ("random", "true", "flipped")
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\S")  # a mark is a word, and so is a Chinese character
_BYTE_VALUES = (1, 2**8, 2**16)
_FAINT = 2**-32
_TIE_BREAK = 1e-5

Places = Int[Tensor, "batch n"]
Row = tuple[str, str, str]  # a text, its class and its split


class _Bags(Lookup):
    """Each text's class and words, padded with the vocabulary's size, and each split by class."""

    @torch.inference_mode(False)
    def __init__(
        self, classes: list[int], bags: list[list[int]], n_words: int, pools: Mapping[str, Any]
    ) -> None:
        for split, pool in pools.items():
            setattr(self, split, torch.tensor(sorted(pool, key=classes.__getitem__)))
        self.classes, self.byte_values = torch.tensor(classes)[:, None], torch.tensor(_BYTE_VALUES)
        own = [torch.tensor(bag, dtype=torch.int32) for bag in bags]
        self.words = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=n_words)


class LabelledTexts(MappedLabels, OfTexts):
    """Episodes of one split's texts. A subclass gives the texts, classes and splits."""

    # After that, a small model learns the training texts by heart.
    training = fl.TrainingSettings(steps=1000, batch_size=64, schedule="constant")
    template = "Text: {x}\nLabel: {y}\n"
    classes: tuple[str, ...]

    def _keep(self, rows: Sequence[Row], max_words: int | None, n_words: int) -> list[str]:
        """Take the short enough rows, and return the texts that are in several classes."""
        most = np.inf if max_words is None else check_count("max_words", max_words)
        rows = [row for row in rows if len(self._words(row[0])) <= most]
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
        self._sizes = {split: Counter(rows[n][1] for n in pools[split]) for split in SPLITS}
        self._bags = _Bags([self.classes.index(row[1]) for row in rows], bags, len(column), pools)
        return disputed

    def _words(self, text: str) -> list[str]:
        return _WORD.findall(plain(text).casefold())

    def _identity(self, words: list[str]) -> Any:
        """Equal for texts that count as one."""
        return tuple(words)

    def _check_sizes(self, split: str, classes: Iterable[str]) -> None:
        if scarce := [each for each in classes if self._sizes[split][each] < 2]:
            raise ValueError(
                f"The {split} split has too few texts with the label {some(scarce)}: it needs one "
                "for an example and another for a query. Mend or remove those rows if the label "
                "is a mistake. Otherwise add texts with it, or change max_words or held_out."
            )

    def texts(self, episodes: fl.Episodes) -> list[list[str]]:
        return [[self.inputs[number] for number in row] for row in self._numbers(episodes).tolist()]

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[DrawnItems, Int[Tensor, "batch n"]]:
        self._check_sizes(draw.split, self._sizes[draw.split])
        bags, shape = self._bags.on(draw.device), (batch, n_context + n_query)
        pool = getattr(bags, draw.split)
        # Classes come first. Were texts dealt from the whole of a small split, the examples'
        # rarest label would be the likeliest answer.
        classes = bags.classes[pool, 0]
        drawn = classes[draw.integers(len(pool), *shape)]
        start, end = (torch.searchsorted(classes, drawn, right=right) for right in (False, True))
        numbers = pool[_places(start, end - start, draw.integers(2**62, *shape), n_context)]
        x = torch.cat([bags.classes[numbers], numbers[..., None]], dim=-1)
        return x, self.g(x, latents)

    def render(self, x: DrawnItems, draw: fl.Draw) -> Float[Tensor, "batch n d_x"]:
        """Which words a text has, scaled to length 1."""
        words = self._bags.on(x.device).words[x[..., -1]].long()
        bags = torch.zeros(*words.shape[:2], len(self.vocabulary) + 1, device=x.device)
        return F.normalize(bags.scatter_(-1, words, 1.0)[..., :-1], dim=-1)


class TextClassification(LabelledTexts, fl.TextTask):
    """Label a text as the examples label the texts of its class.

    The item factor `class` is a text's class in the data, and the latent `mapping` holds each
    class's label. An episode's texts are all from one split, and no query is among its examples.

    Args:
        data: The path of a CSV, TSV, JSON or JSON-lines file, a DataFrame, a list of
            `(text, label)` pairs, or the path of the Stanford Sentiment Treebank's zip or folder.
        text_column: The name of the texts' column, in any letter case.
        label_column: That of their classes.
        mapping: `"random"` permutes the labels anew in each episode. With `"true"` each class has
            its own label, and with `"flipped"` that of the next class.
        labels: The classes' words in a prompt, as a dict by class or a list in the order of
            `classes`. By default they are as in the data.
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
        n_context: fl.ContextLength = 8,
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

        rows = table.rows if table.has_splits else self._split(table.rows, held_out, split_seed)
        disputed = self._keep(rows, max_words, n_words)
        if disputed and not isinstance(data, Held):
            warnings.warn(
                f"Dropped because they have several labels: {some(disputed)}.", stacklevel=4
            )
        for split in SPLITS:
            self._check_sizes(split, self.classes)
        self.n_context = n_context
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
        order = _TIE_BREAK * torch.arange(self.n_labels, device=episodes.device).float()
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


def _places(start: Places, size: Places, lots: Places, n_context: int) -> Places:
    """For each item, a place among the `size` from `start` on that its class has.

    They are distinct while the class has enough. The examples leave one of them for the queries.
    Then an example repeats an example, and a query a query.
    """
    places, is_new = start + lots % size, torch.ones_like(start, dtype=torch.bool)
    steps = torch.arange(start.shape[1], device=start.device)
    for step in range(1, len(steps)):
        is_alike = start[:, :step] == start[:, step, None]
        is_taken = is_alike & is_new[:, :step]
        n_free = size[:, step] - is_taken.sum(1)
        is_new[:, step] = n_free > int(step < n_context)
        # From a rank among those not yet taken to a place among all.
        new = start[:, step] + lots[:, step] % n_free.clamp(min=1)
        free_below = places[:, :step].where(is_taken, 2**62).sort().values - steps[:step]
        new += (free_below <= new[:, None]).sum(1)
        may_repeat = is_alike & ((steps[:step] < n_context) == (step < n_context))
        repeated = (may_repeat * (1 + (lots[:, :step] ^ lots[:, step, None]))).argmax(1, True)
        places[:, step] = new.where(is_new[:, step], places.gather(1, repeated)[:, 0])
    return places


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
