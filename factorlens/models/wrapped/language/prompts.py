"""From texts and labels to a prompt's tokens, and to where each item ends among them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from factorlens.core.batch import NO_ITEM
from factorlens.models.wrapped.language.spelling import Spelling, decode
from factorlens.models.wrapped.language.template import Template

_Span = tuple[int, int]

_TOKENIZED_AT_ONCE = 256


class Question(NamedTuple):
    """The context's inputs and then one query, with the context's labels."""

    texts: Sequence[str]
    labels: Sequence[int]


class Prompt(NamedTuple):
    """Tokens that stop just before the answer, and the last token of each x and each y.

    Attributes:
        separators: The start tokens, and then as many for each example.
        gap_ends: For each example, the last token before its y, and the last before the next x.
    """

    tokens: list[int]
    x_ends: list[int]
    y_ends: list[int]
    separators: list[int]
    gap_ends: list[tuple[int, int]]


class _Written(NamedTuple):
    """A text, and the characters of each x and each y. Only a free answer has a space before it."""

    text: str
    xs: list[_Span]
    ys: list[_Span]


class _Tokenized(NamedTuple):
    tokens: list[int]
    x_ends: list[int]
    y_ends: list[int]
    gap_ends: list[tuple[int, int]]
    first_tokens: list[int]  # of each label in the text


class Prompter:
    """Writes and tokenizes prompts.

    A prompt is tokenized whole, as the model's training text was. With a closed set of labels, it
    has a placeholder answer that is then cut off, so a space before the answer goes wherever the
    tokenizer puts it.

    Attributes:
        spelling: For a task with free answers, their tokens.
        label_tokens: The first token of each label.
    """

    def __init__(
        self,
        template: Template,
        labels: Sequence[str],
        tokenizer: Any,
        start: list[int],
        sample: str,
        spelling: Spelling | None,
    ) -> None:
        self._template, self._labels, self._tokenizer = template, labels, tokenizer
        self._start, self._sample, self.spelling = start, sample, spelling
        firsts = (
            [own[0] for own in spelling.tokens] if spelling else self._find_label_tokens(sample)
        )
        self.label_tokens = torch.tensor(firsts, device="cpu")

    def __call__(self, questions: Sequence[Question]) -> list[Prompt]:
        answered, prompts = list(map(self._answered, questions)), []
        for question, found in zip(answered, self._tokenize(answered), strict=True):
            if not self.spelling:
                self._check_first_tokens(question, found.first_tokens)
            separators = [ends[gap] for ends in found.gap_ends for gap in self._gaps_with_tokens]
            separators = [*range(len(self._start)), *separators]
            prompts.append(
                Prompt(found.tokens, found.x_ends, found.y_ends, separators, found.gap_ends)
            )
        return prompts

    def _answered(self, question: Question) -> Question:
        return question if self.spelling else Question(question.texts, [*question.labels, 0])

    def _check_first_tokens(self, question: Question, found: Sequence[int]) -> None:
        usual = self.label_tokens[list(question.labels)].tolist()
        for text, label, token, wanted in zip(*question, found, usual, strict=True):
            if token != wanted:
                raise ValueError(
                    f"The label {self._labels[label]!r} starts with another token after "
                    f"{text!r} than elsewhere. In the template, put a space before {{y}} and "
                    "a line break after it."
                )

    def decode(self, tokens: Sequence[int]) -> str:
        return decode(self._tokenizer, tokens)

    def separator_items(self, n_context: int) -> list[int]:
        """The example that each of a prompt's separators belongs to."""
        examples = [item for item in range(n_context) for _ in self._gaps_with_tokens]
        return [NO_ITEM] * len(self._start) + examples

    @cached_property
    def _gaps_with_tokens(self) -> list[int]:
        """It is settled once, so that the number of separators does not depend on the batch."""
        (found,) = self._tokenize([self._answered(Question([self._sample] * 3, [0, 0]))])
        item_ends = found.x_ends[0], found.y_ends[0]
        return [gap for gap, end in enumerate(found.gap_ends[0]) if end > item_ends[gap]]

    def _find_label_tokens(self, sample: str) -> list[int]:
        questions = [Question([sample], [label]) for label in range(len(self._labels))]
        found = list(self._tokenize(questions))
        owners: dict[int, str] = {}
        for label, prompt in zip(self._labels, found, strict=True):
            (token,) = prompt.first_tokens
            if prompt.tokens != found[0].tokens:
                raise ValueError(
                    f"The prompt's own tokens differ before the labels {self._labels[0]!r} and "
                    f"{label!r}, so no one position predicts both. Choose labels of one kind, "
                    "such as all words or all digits."
                )
            if token == self._tokenizer.unk_token_id:
                raise ValueError(f"The tokenizer does not know {label!r}. Choose other labels.")
            if token in owners:
                raise ValueError(
                    f"The labels {owners[token]!r} and {label!r} both start with the token "
                    f"{self._tokenizer.decode([token])!r}, so their scores would be the same. "
                    "Choose labels that differ in their first token, with labels= or in the task, "
                    "or score whole answers with the task text_relations."
                )
            owners[token] = label
        return list(owners)

    def _tokenize(self, questions: Sequence[Question]) -> Iterator[_Tokenized]:
        for start in range(0, len(questions), _TOKENIZED_AT_ONCE):
            written = list(map(self._write, questions[start : start + _TOKENIZED_AT_ONCE]))
            encoded = self._tokenizer(
                [each.text for each in written],
                add_special_tokens=False,
                truncation=False,
                return_offsets_mapping=True,
                verbose=False,
            )
            yield from map(self._align, written, encoded["input_ids"], encoded["offset_mapping"])

    def _align(self, written: _Written, tokens: list[int], offsets: Sequence[_Span]) -> _Tokenized:
        text, xs, ys = written
        starts, ends = zip(*offsets, strict=True)
        firsts = [] if self.spelling else [bisect_right(ends, start) for start, _ in ys]
        for first, (start, end) in zip(firsts, ys, strict=False):
            if first == len(tokens) or text[starts[first] : start].strip():
                raise ValueError(
                    f"The label {text[start:end]!r} does not start a token of its own in "
                    f"{text[:end][-40:]!r}. In the template, put a space before {{y}}."
                )
        shown = ys[: len(xs) - 1]
        x_ends, y_ends = (
            [len(self._start) + bisect_left(starts, end) - 1 for _, end in spans]
            for spans in (xs, shown)
        )
        before_x, before_y = (
            [len(self._start) + bisect_right(ends, start) - 1 for start, _ in spans]
            for spans in (xs[1:], shown)
        )
        return _Tokenized(
            self._start + (tokens[: firsts[-1]] if firsts else tokens),
            x_ends,
            y_ends,
            list(zip(before_y, before_x, strict=True)),
            [tokens[first] for first in firsts],
        )

    def _write(self, question: Question) -> _Written:
        text, before, between, after, before_query, after_query = self._template
        xs, ys = list[_Span](), list[_Span]()
        for x, label in zip_longest(*question):
            if not isinstance(x, str) or not x.strip():
                raise ValueError(f"The task's texts must be strings with a word in them: {x!r}.")
            is_query = len(xs) == len(question.texts) - 1
            text += before_query if is_query else before
            xs.append((len(text), len(text) + len(x.rstrip())))
            if label is None:
                assert self.spelling is not None
                return _Written(text + x + self.spelling.cue, xs, ys)
            text += x + (after_query if is_query else between)
            y = self._labels[label]
            start = len(text) + len(y) - len(y.lstrip())
            if self.spelling:  # the space may be a token of its own before only some answers
                start = len(text if self.spelling.cue == after_query else text.rstrip(" "))
            ys.append((start, len(text) + len(y.rstrip())))
            text += y + after
        return _Written(text, xs, ys)
