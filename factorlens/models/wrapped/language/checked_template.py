"""A template, checked against a task and a language model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from factorlens.core.batch import FREE_TEXT, Location
from factorlens.core.episodes import Episodes
from factorlens.core.site import Site
from factorlens.core.task import Task, TextTask, listed_texts
from factorlens.core.variables import Categorical
from factorlens.models.wrapped.foreign import all_modules, is_bridge
from factorlens.models.wrapped.language.prompt_feed import PromptFeed
from factorlens.models.wrapped.language.prompts import Prompter, Question
from factorlens.models.wrapped.language.spelling import Spelling, decode
from factorlens.models.wrapped.language.template import CHAT, Template

_EPISODES_COMPARED = 16
_PADDING = 0  # no token sees it, and the tokenizer's own may be one that the model lacks


class Prompting:
    """From a text task's episodes to a feed."""

    def __init__(
        self, model: nn.Module, task: Task, template: str, prefix: str, labels: Sequence[str] | None
    ) -> None:
        tokenizer, cfg = _tokenizer_of(model), getattr(model, "cfg", None)
        texts = getattr(task, "texts", None)
        if not callable(texts):
            raise TypeError(
                f"{type(task).__name__} is not a text task. Give it a method texts(episodes) that "
                "returns each episode's inputs as strings, the context's and then the queries'."
            )
        self._model, self._task, self._texts_of = model, task, texts
        self._n_ctx: int | None = getattr(cfg, "n_ctx", None)
        sample = self._texts(task.sample(1, split="validation", seed=0))[0][-1]
        form = Template.of(template, prefix, tokenizer)
        words = tuple(
            map(str.strip if template == CHAT else form.fitted, _checked_labels(task, labels))
        )
        start = _start_tokens(tokenizer, getattr(cfg, "default_prepend_bos", True))
        # A chat template writes its own start tokens, if its model has any.
        if template == CHAT or form.prefix.startswith(decode(tokenizer, start)):
            start = []
        spelling = None
        if isinstance(task, TextTask):
            spelling = Spelling(form, words, tokenizer, sample, _stop_tokens(model))
        self._prompter = Prompter(form, words, tokenizer, start, sample, spelling)

    def __call__(self, episodes: Episodes) -> PromptFeed:
        n = episodes.n_context
        self._task.y.check_values("y_context", episodes.y_context)
        # Each query has a prompt of its own, so that it sees neither other queries nor answers.
        questions = [
            Question([*texts[:n], query], labels)
            for texts, labels in zip(
                self._texts(episodes), episodes.y_context.tolist(), strict=True
            )
            for query in texts[n:]
        ]
        prompts = self._prompter(questions)
        longest = max(len(prompt.tokens) for prompt in prompts)
        if self._n_ctx is not None and longest > self._n_ctx:
            raise ValueError(
                f"A prompt with {n} examples has {longest} tokens, but the model takes at most "
                f"{self._n_ctx}. Lower n_context, or shorten the texts or the template."
            )
        return PromptFeed(
            prompts, episodes.n_query, self._prompter, _PADDING, self._n_ctx, self._model
        )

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
        texts: Sequence[Sequence[str]] = self._texts_of(episodes)
        n = episodes.n_context + episodes.n_query
        if len(texts) != len(episodes) or any(isinstance(r, str) or len(r) != n for r in texts):
            raise ValueError(
                f"{type(self._task).__name__}.texts must return {len(episodes)} lists of {n} "
                "strings here: for each episode, the context's inputs and then the queries'."
            )
        return texts


def locate_in_free_text(site: Site) -> Location:
    """In a pass of the user's model itself, of which only the last token has a known role."""
    position = "readout" if site.position is None else site.position
    if isinstance(position, str) and position != "readout":
        raise RuntimeError(
            f"Outside a forward pass of the wrapped model, no token has the role {position!r}. Run "
            "hooks with the run_with_hooks of what wrap returned, or give locate the episodes."
        )
    indices = torch.tensor(-1 if position == "readout" else position).reshape(1, -1)
    return Location(
        replace(site, position=position), indices, torch.full_like(indices[0], FREE_TEXT)
    )


def _start_tokens(tokenizer: Any, wants_bos: bool) -> list[int]:
    """Those that the tokenizer puts before every text. TransformerLens decides about a lone BOS."""
    encoded, bos = tokenizer("a", return_special_tokens_mask=True), tokenizer.bos_token_id
    own: list[int] = encoded["input_ids"][: sum(takewhile(bool, encoded["special_tokens_mask"]))]
    if own not in ([], [bos]):
        return own
    return [bos] if wants_bos and bos is not None else []


def _stop_tokens(model: nn.Module) -> list[int]:
    """Those at which Hugging Face's `generate` stops, and TransformerLens's."""
    configs = [vars(module).get("generation_config") for module in all_modules(model)]
    listed = [
        getattr(each, "eos_token_id", None) for each in (getattr(model, "cfg", None), *configs)
    ]
    return [
        token
        for own in listed
        if own is not None
        for token in ([own] if isinstance(own, int) else own)
    ]


def _tokenizer_of(model: nn.Module) -> Any:
    tokenizer = getattr(model, "tokenizer", None)
    if not getattr(tokenizer, "is_fast", False):
        raise ValueError(
            "A template needs model.tokenizer to be a fast Hugging Face tokenizer, which tells "
            "where each token is in the text. Set one, or pass to_tokens= and to_predictions=."
        )
    direction = getattr(getattr(model, "cfg", None), "attention_dir", "causal")
    is_decoder = not is_bridge(model) or (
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
