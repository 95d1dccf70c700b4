"""From texts and labels to a prompt's tokens, and to where each item ends among them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from string import Formatter
from typing import Any, NamedTuple

from factorlens.core.batch import NO_ITEM

_Span = tuple[int, int]


class Question(NamedTuple):
    """The context's inputs and then one query, with the context's labels."""

    texts: Sequence[str]
    labels: Sequence[int]


class Prompt(NamedTuple):
    """Tokens that stop just before the answer, and the last token of each x and each y.

    Attributes:
        separators: The start token, and then as many for each example.
    """

    tokens: list[int]
    x_ends: list[int]
    y_ends: list[int]
    separators: list[int]


class _Tokenized(NamedTuple):
    tokens: list[int]
    x_ends: list[int]
    y_ends: list[int]
    gap_ends: list[tuple[int, int]]  # the last token before each example's y, and before the next x
    first_tokens: list[int]  # of each label in the text


class Prompter:
    """Writes and tokenizes prompts.

    A prompt is tokenized whole, as the model's training text was, and with a placeholder answer
    that is then cut off. So a space before the answer goes wherever the tokenizer puts it.

    Attributes:
        label_tokens: The first token of each label, by which it is scored.
    """

    def __init__(
        self, template: str, labels: Sequence[str], tokenizer: Any, start: list[int], sample: str
    ) -> None:
        self._before, self._between, self._after = _split(template)
        self._labels, self._tokenizer, self._start = labels, tokenizer, start
        self._sample, self.label_tokens = sample, self._find_label_tokens(sample)

    def __call__(self, questions: Sequence[Question]) -> list[Prompt]:
        answered = [Question(texts, [*labels, 0]) for texts, labels in questions]
        prompts = []
        for question, found in zip(answered, self._tokenize(answered), strict=True):
            for text, label, token in zip(*question, found.first_tokens, strict=True):
                if token != self.label_tokens[label]:
                    raise ValueError(
                        f"The label {self._labels[label]!r} starts with another token after "
                        f"{text!r} than elsewhere. In the template, put a space before {{y}} and "
                        "a line break after it."
                    )
            separators = [ends[gap] for ends in found.gap_ends for gap in self._gaps_with_tokens]
            start = range(len(self._start))
            prompts.append(Prompt(found.tokens, found.x_ends, found.y_ends, [*start, *separators]))
        return prompts

    def separator_items(self, n_context: int) -> list[int]:
        """The example that each of a prompt's separators belongs to."""
        examples = [item for item in range(n_context) for _ in self._gaps_with_tokens]
        return [NO_ITEM] * len(self._start) + examples

    @cached_property
    def _gaps_with_tokens(self) -> list[int]:
        """It is settled once, so that the number of separators does not depend on the batch."""
        (found,) = self._tokenize([Question([self._sample] * 2, [0, 0])])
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
                    "Choose labels that differ in their first token, with labels= or in the task."
                )
            owners[token] = label
        return list(owners)

    def _tokenize(self, questions: Sequence[Question]) -> Iterator[_Tokenized]:
        written = [self._write(question) for question in questions]
        encoded = self._tokenizer(
            [text for text, _, _ in written],
            add_special_tokens=False,
            truncation=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        for (text, xs, ys), tokens, offsets in zip(
            written, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            starts, ends = zip(*offsets, strict=True)
            firsts = [bisect_right(ends, start) for start, _ in ys]
            for first, (start, end) in zip(firsts, ys, strict=True):
                if first == len(tokens) or text[starts[first] : start].strip():
                    raise ValueError(
                        f"The label {text[start:end]!r} does not start a token of its own in "
                        f"{text[:end][-40:]!r}. In the template, put a space before {{y}}."
                    )
            x_ends, y_ends = (
                [len(self._start) + bisect_left(starts, end) - 1 for _, end in spans]
                for spans in (xs, ys[:-1])
            )
            before_x, before_y = (
                [len(self._start) + bisect_right(ends, start) - 1 for start, _ in spans]
                for spans in (xs[1:], ys[:-1])
            )
            yield _Tokenized(
                self._start + tokens[: firsts[-1]],
                x_ends,
                y_ends,
                list(zip(before_y, before_x, strict=True)),
                [tokens[first] for first in firsts],
            )

    def _write(self, question: Question) -> tuple[str, list[_Span], list[_Span]]:
        """The text, and the characters of each x and each y, without the space around them."""
        text, xs, ys = "", [], []
        for x, label in zip(*question, strict=True):
            if not isinstance(x, str) or not x.strip():
                raise ValueError(f"The task's texts must be strings with a word in them: {x!r}.")
            text += self._before
            xs.append((len(text), len(text) + len(x.rstrip())))
            text += x + self._between
            y = self._labels[label]
            ys.append((len(text) + len(y) - len(y.lstrip()), len(text) + len(y.rstrip())))
            text += y + self._after
        return text, xs, ys


def _split(template: str) -> tuple[str, str, str]:
    """The text before {x}, between {x} and {y}, and after {y}."""
    example = r"such as ' {x}: {y}\n'"
    if not isinstance(template, str):
        raise TypeError(f"template must be a string {example}, got {type(template).__name__}.")
    pieces, fields = [""], []
    try:
        for literal, name, spec, conversion in Formatter().parse(template):
            pieces[-1] += literal
            if name is not None:
                fields.append(None if spec or conversion else name)
                pieces.append("")
    except ValueError:
        fields = []
    if fields != ["x", "y"]:
        raise ValueError(
            f"The template is one example, with {{x}} and then {{y}}, {example}. Double any other "
            f"braces. Got {template!r}."
        )
    before, between, after = pieces
    if not between or not before + after:
        raise ValueError(
            f"In the template {template!r}, x and y run into each other. Separate them, and the "
            f"examples too, {example}."
        )
    return before, between, after
