"""From a text task's episodes to a prompt's tokens, and to where each item ends among them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor, nn

from factorlens.core.batch import Rows
from factorlens.core.episodes import Episodes
from factorlens.core.task import Task, TextTask, listed_texts
from factorlens.core.variables import Categorical
from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.spelling import Spelling, decode
from factorlens.models.wrapped.template import CHAT, Template

PADDING = 0  # no token sees it, and the tokenizer's own may be one that the model lacks

_TOKENIZED_AT_ONCE = 256
_EPISODES_COMPARED = 16

_Span = tuple[int, int]
_Question = tuple[Sequence[str], Sequence[int]]
"""The context's inputs and then one query, and the labels."""


class Prompts(NamedTuple):
    """A row for each query. Its tokens stop just before the answer, and are padded on the right.

    Attributes:
        ends: The last token of four parts of each example: its x, the gap before its y, its y, and
            the gap before the next x. Then comes the query's last token.
    """

    tokens: Int[Tensor, "row pos"]
    lengths: Int[Tensor, " row"]
    ends: Int[Tensor, "row part"]

    def select(self, rows: Rows) -> "Prompts":
        lengths = self.lengths[rows]
        return Prompts(self.tokens[rows, : int(lengths.max())], lengths, self.ends[rows])


def padded(rows: Sequence[Sequence[Any]], filler: Any = PADDING) -> Int[Tensor, "row longest ..."]:
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (longest - len(row))] for row in rows]).long()


class Prompter:
    """A template, checked against a task and a language model. It writes and tokenizes prompts.

    A prompt is tokenized whole, as the model's training text was. With a closed set of labels, it
    has a placeholder answer that is then cut off, so a space before the answer goes wherever the
    tokenizer puts it.

    Attributes:
        start: The tokens before every prompt.
        spelling: For a task with free answers, their tokens.
        label_tokens: The first token of each label.
        origin: What results record of the prompts, as texts.
    """

    def __init__(
        self, model: nn.Module, task: Task, template: str, prefix: str, labels: Sequence[str] | None
    ) -> None:
        self.tokenizer = tokenizer = _tokenizer_of(model)
        if not callable(getattr(task, "texts", None)):
            raise TypeError(
                f"{type(task).__name__} is not a text task. Give it a method texts(episodes) that "
                "returns each episode's inputs as strings, the context's and then the queries'."
            )
        self._task: Any = task
        self._sample = sample = self._texts(task.sample(1, split="validation", seed=0))[0][-1]
        self._template = form = Template.of(template, prefix, tokenizer)
        fitted = str.strip if template == CHAT else form.fitted
        self._labels = tuple(map(fitted, _checked_labels(task, labels)))
        given = {"Template": template, "Prefix": prefix, "Labels": labels}
        self.origin = {name: repr(value) for name, value in given.items() if value}
        cfg = getattr(model, "cfg", None)
        self.n_ctx: int | None = getattr(cfg, "n_ctx", None)
        self.start = _start_tokens(tokenizer, getattr(cfg, "default_prepend_bos", True))
        # A chat template writes its own start tokens, if its model has any.
        if template == CHAT or form.prefix.startswith(decode(tokenizer, self.start)):
            self.start = []
        self.spelling = None
        if isinstance(task, TextTask):
            self.spelling = Spelling(form, self._labels, tokenizer, sample, _stop_tokens(model))
        firsts = [own[0] for own in self.spelling.tokens] if self.spelling else self._first_tokens()
        self.label_tokens = torch.tensor(firsts, device="cpu")

    def __call__(self, episodes: Episodes) -> Prompts:
        n, placeholder = episodes.n_context, [] if self.spelling else [0]
        self._task.y.check_values("y_context", episodes.y_context)
        # Each query has a prompt of its own, so that it sees neither other queries nor answers.
        pairs = zip(self._texts(episodes), episodes.y_context.tolist(), strict=True)
        questions = [([*xs[:n], query], ys + placeholder) for xs, ys in pairs for query in xs[n:]]
        tokens, ends, firsts = zip(*self._tokenize(questions), strict=True)
        usual = self.label_tokens.tolist()
        for question, found in zip(questions, firsts, strict=True):
            for text, label, token in zip(*question, found, strict=False):
                if token != usual[label]:
                    raise ValueError(
                        f"The label {self._labels[label]!r} starts with another token after "
                        f"{text!r} than elsewhere. In the template, put a space before {{y}} and "
                        "a line break after it."
                    )
        if self.n_ctx is not None and (longest := max(map(len, tokens))) > self.n_ctx:
            raise ValueError(
                f"A prompt with {n} examples has {longest} tokens, but the model takes at most "
                f"{self.n_ctx}. Lower n_context, or shorten the texts or the template."
            )
        return Prompts(padded(tokens), torch.tensor(list(map(len, tokens))), torch.tensor(ends))

    @cached_property
    def gaps_with_tokens(self) -> list[int]:
        """Among an example's four parts. Settled once, so that it does not depend on the batch."""
        question = [self._sample] * 3, [0, 0] if self.spelling else [0, 0, 0]
        ((_, ends, _),) = self._tokenize([question])
        return [gap for gap in (1, 3) if ends[gap] > ends[gap - 1]]

    def check_same_texts(self, task: Task) -> None:
        """Episodes hold only the texts' numbers, and prompts look those up in the wrapped task."""
        if task is (own := self._task):
            return
        if hasattr(task, "texts") and listed_texts(task) == listed_texts(own):
            episodes = task.sample(_EPISODES_COMPARED, split="validation", seed=0)
            with suppress(ValueError, IndexError):  # a number that the wrapped task has no text for
                if list(map(list, task.texts(episodes))) == list(map(list, self._texts(episodes))):
                    return
        raise ValueError(
            "This task has other texts than the one that the model was wrapped for, whose words "
            "would fill the prompts. Call fl.wrap again with this task, which copies nothing."
        )

    def _texts(self, episodes: Episodes) -> Sequence[Sequence[str]]:
        texts: Sequence[Sequence[str]] = self._task.texts(episodes)
        n = episodes.n_context + episodes.n_query
        if len(texts) != len(episodes) or any(isinstance(r, str) or len(r) != n for r in texts):
            raise ValueError(
                f"{type(self._task).__name__}.texts must return {len(episodes)} lists of {n} "
                "strings here: for each episode, the context's inputs and then the queries'."
            )
        return texts

    def _first_tokens(self) -> list[int]:
        found = list(self._tokenize([([self._sample], [n]) for n in range(len(self._labels))]))
        owners: dict[int, str] = {}
        for label, (tokens, _, (token,)) in zip(self._labels, found, strict=True):
            if tokens != found[0][0]:
                raise ValueError(
                    f"The prompt's own tokens differ before the labels {self._labels[0]!r} and "
                    f"{label!r}, so no one position predicts both. Choose labels of one kind, "
                    "such as all words or all digits."
                )
            if token == self.tokenizer.unk_token_id:
                raise ValueError(f"The tokenizer does not know {label!r}. Choose other labels.")
            if token in owners:
                raise ValueError(
                    f"The labels {owners[token]!r} and {label!r} both start with the token "
                    f"{self.tokenizer.decode([token])!r}, so their scores would be the same. "
                    "Choose labels that differ in their first token, with labels= or in the task, "
                    "or score whole answers with the task text_relations."
                )
            owners[token] = label
        return list(owners)

    def _tokenize(self, questions: Sequence[_Question]) -> Iterator[tuple[list[int], ...]]:
        """Each prompt's tokens, its `Prompts.ends`, and the first token of each closed label."""
        options = {"add_special_tokens": False, "truncation": False, "verbose": False}
        for start in range(0, len(questions), _TOKENIZED_AT_ONCE):
            some = questions[start : start + _TOKENIZED_AT_ONCE]
            texts, xs, ys = zip(*map(self._write, some), strict=True)
            found = self.tokenizer(list(texts), return_offsets_mapping=True, **options)
            yield from map(self._align, texts, xs, ys, found["input_ids"], found["offset_mapping"])

    def _align(
        self, text: str, xs: list[_Span], ys: list[_Span], tokens: list[int], spans: list[_Span]
    ) -> tuple[list[int], ...]:
        starts, ends = zip(*spans, strict=True)
        firsts = [] if self.spelling else [bisect_right(ends, start) for start, _ in ys]
        for first, (start, end) in zip(firsts, ys, strict=False):
            if first == len(tokens) or text[starts[first] : start].strip():
                raise ValueError(
                    f"The label {text[start:end]!r} does not start a token of its own in "
                    f"{text[:end][-40:]!r}. In the template, put a space before {{y}}."
                )
        items = [span for pair in zip(xs[:-1], ys, strict=False) for span in pair] + xs[-1:]
        # How many tokens come before each item, and how many up to its end
        counts = [n for a, b in items for n in (bisect_right(ends, a), bisect_left(starts, b))]
        prompt = self.start + (tokens[: firsts[-1]] if firsts else tokens)
        return prompt, [len(self.start) + n - 1 for n in counts[1:]], [tokens[n] for n in firsts]

    def _write(self, question: _Question) -> tuple[str, list[_Span], list[_Span]]:
        """A text, and the characters of each x and y. Only a free answer has a space before it."""
        text, before, between, after, before_query, after_query = self._template
        xs, ys = list[_Span](), list[_Span]()
        for x, label in zip_longest(*question):
            if not isinstance(x, str) or not x.strip():
                raise ValueError(f"The task's texts must be strings with a word in them: {x!r}.")
            is_query = len(xs) == len(question[0]) - 1
            text += before_query if is_query else before
            xs.append((len(text), len(text) + len(x.rstrip())))
            if is_query and self.spelling:
                return text + x + self.spelling.cue, xs, ys
            text += x + (after_query if is_query else between)
            y = self._labels[label]
            start = len(text) + len(y) - len(y.lstrip())
            if self.spelling:  # the space may be a token of its own before only some answers
                start = len(text if self.spelling.cue == after_query else text.rstrip(" "))
            ys.append((start, len(text) + len(y.rstrip())))
            text += y + after
        return text, xs, ys


def _start_tokens(tokenizer: Any, wants_bos: bool) -> list[int]:
    """Those that the tokenizer puts before every text. TransformerLens decides about a lone BOS."""
    encoded, bos = tokenizer("a", return_special_tokens_mask=True), tokenizer.bos_token_id
    own: list[int] = encoded["input_ids"][: sum(takewhile(bool, encoded["special_tokens_mask"]))]
    if own not in ([], [bos]):
        return own
    return [bos] if wants_bos and bos is not None else []


def _stop_tokens(model: nn.Module) -> list[int]:
    """Those at which Hugging Face's `generate` stops, and TransformerLens's."""
    configs = [vars(module).get("generation_config") for module in foreign.all_modules(model)]
    stops: list[int] = []
    for config in (getattr(model, "cfg", None), *configs):
        own = getattr(config, "eos_token_id", None)
        stops += [own] if isinstance(own, int) else own or []
    return stops


def _tokenizer_of(model: nn.Module) -> Any:
    tokenizer = getattr(model, "tokenizer", None)
    if not getattr(tokenizer, "is_fast", False):
        raise ValueError(
            "A template needs model.tokenizer to be a fast Hugging Face tokenizer, which tells "
            "where each token is in the text. Set one, or pass to_tokens= and to_predictions=."
        )
    direction = getattr(getattr(model, "cfg", None), "attention_dir", "causal")
    is_decoder = not foreign.is_bridge(model) or (
        getattr(model.adapter, "supports_causal_loss", True)
        and not getattr(getattr(model.original_model, "config", None), "is_encoder_decoder", False)
    )
    if direction != "causal" or not is_decoder:
        raise ValueError(
            "A template needs a causal, decoder-only language model. For any other, pass "
            "to_tokens= and to_predictions= instead."
        )
    return tokenizer


def _checked_labels(task: Task, given: Sequence[str] | None) -> tuple[str, ...]:
    if not isinstance(task.y, Categorical) or task.y.shape:
        raise ValueError(
            f"A template needs a task whose y is one class label, but this one's is {task.y}. "
            "Pass to_tokens= and to_predictions= instead."
        )
    labels = getattr(task, "labels", None) if given is None else given
    n_labels = task.y.n_classes - isinstance(task, TextTask)
    if (
        not isinstance(labels, Sequence)
        or isinstance(labels, str)
        or len(labels) != n_labels
        or not all(isinstance(label, str) and label.strip() for label in labels)
    ):
        raise ValueError(
            f"Pass labels= as a list of {n_labels} words, one for each class of "
            f"{type(task).__name__}'s y. Got {labels!r}."
        )
    return tuple(labels)
