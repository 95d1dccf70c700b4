"""Episodes as a wrapped model takes them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Int
from torch import Tensor

from factorlens.core.batch import (
    UNSETTLED,
    Answers,
    Batch,
    GradedBatch,
    Grades,
    Labels,
    Location,
    Rows,
    Shortcut,
)
from factorlens.core.episodes import Episodes
from factorlens.core.site import AnySite, Site
from factorlens.models.wrapped.feeds import Feed
from factorlens.models.wrapped.language.answered_feed import AnsweredFeed
from factorlens.models.wrapped.language.grading import Chosen, Drafts, grade, of_like_length
from factorlens.models.wrapped.language.prompt_feed import PromptFeed
from factorlens.models.wrapped.language.splicing import PromptSplice
from factorlens.models.wrapped.runner import Runner
from factorlens.models.wrapped.shortcut import Trials, WrappedShortcut

_PASSES_A_RECORDING = 3


class WrappedBatch(Batch):
    def __init__(self, model: Runner, episodes: Episodes) -> None:
        super().__init__(episodes)
        self._model = model

    @cached_property
    def _feed(self) -> Feed:
        return self._model._feed(self.episodes)

    @cached_property
    def _trials(self) -> Trials:
        return Trials(self._model, self._feed)

    @property
    def has_fixed_layout(self) -> bool:
        return self._feed.has_fixed_layout

    def tokens(self) -> Any:
        return self._model.to_tokens(self.episodes)

    def locate(self, site: Site) -> Location:
        self._model._check_site(site)
        return self._feed.locate(site)

    def episodes_per_pass(self, most: int) -> int:
        most = self._raised(most)
        return min(self._feed.episodes_per_pass() or most, most)

    def passes(self, most: int) -> Sequence[Rows]:
        feed = self._feed
        return (
            feed.groups(self._raised(most))
            if isinstance(feed, PromptFeed)
            else super().passes(most)
        )

    def _raised(self, most: int) -> int:
        """On a GPU, only the number of tokens limits a pass over prompts."""
        is_free = isinstance(self._feed, PromptFeed) and self._feed.is_for_a_gpu
        return max(most, len(self.episodes)) if is_free else most

    def recordings(self, most: int) -> Sequence[Rows]:
        if isinstance(self._feed, PromptFeed):
            return self._feed.groups(most, _PASSES_A_RECORDING)
        return super().recordings(most)

    def part(self, rows: Rows) -> Self:
        part = type(self)(self._model, self.episodes[rows])
        part._feed, part._trials = self._feed.select(rows), self._trials
        return part

    def shortcut(self, sites: Sequence[Site]) -> WrappedShortcut | None:
        if self._model._ablation is not None:  # each pass checks that every block was ablated
            return None
        return self._trials.shortcut(self._feed, sites)

    @property
    def can_grade(self) -> bool:
        return isinstance(self._feed, PromptFeed) and self._feed.spelling is not None

    @property
    def first_tokens(self) -> Int[Tensor, " label"]:
        """Those of free answers."""
        assert isinstance(self._feed, PromptFeed)
        return self._feed.label_tokens

    def splice(self, other: Self) -> PromptSplice | None:
        if isinstance(self._feed, PromptFeed) and isinstance(other._feed, PromptFeed):
            return PromptSplice(self._model, self._feed, other._feed)
        return None

    def graded(self, wanted: Labels, rivals: Labels) -> "_GradedBatch":
        assert isinstance(self._feed, PromptFeed)
        batch = _GradedBatch(self._model, self.episodes)
        batch._feed = AnsweredFeed(self._feed, wanted, rivals)
        return batch


class _GradedBatch(WrappedBatch, GradedBatch):
    _feed: AnsweredFeed

    def of_like_answers(self, rows: Rows, most: int) -> Sequence[Rows]:
        lengths = self._feed.draft_lengths[rows].tolist()
        return list(map(torch.tensor, of_like_length(dict(enumerate(lengths)), most)))

    def answers(self, rows: Rows) -> Answers:
        return self._model._answers(self._feed.select(rows))

    def settled(
        self,
        answers: Answers,
        rows: Rows,
        under: Callable[[Rows], AbstractContextManager[None]],
        shortcut: Shortcut | None,
        site: AnySite | None,
    ) -> Answers:
        feed, grades = self._feed, Grades.of(answers)
        assert feed.spelling is not None
        episodes, queries = (grades.is_right == UNSETTLED).nonzero().cpu().T
        short = shortcut.continuation(site) if isinstance(shortcut, WrappedShortcut) else None

        def run(some: Rows, drafts: Drafts) -> Chosen:
            """Hooks see whole episodes, so their other prompts run too, with nothing drafted."""
            own, places = episodes[some].unique(return_inverse=True)
            prompts = (places * feed.n_query + queries[some]).tolist()
            by_prompt = dict(zip(prompts, drafts, strict=True))
            padded = [by_prompt.get(n, ()) for n in range(len(own) * feed.n_query)]
            with under(own):
                if short is not None:
                    return short(rows[own], padded).argmax(-1)[prompts]
                drafted = feed.bare.select(rows[own]).with_drafts(padded)
                return self._model._continued(drafted).argmax(-1)[prompts]

        labels = feed.wanted[rows[episodes], queries].tolist()
        most = feed.episodes_per_pass() if short is None else len(labels)
        is_right = grades.is_right.clone()
        is_right[episodes, queries] = grade(feed.spelling, labels, run, most).to(is_right)
        return torch.stack(grades._replace(is_right=is_right), -1)
