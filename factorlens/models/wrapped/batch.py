"""Episodes as a wrapped model takes them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from jaxtyping import Int
from torch import Tensor

from factorlens.core.batch import Batch, Grades, Location, Rows, Shortcut
from factorlens.core.episodes import Episodes
from factorlens.core.site import AnySite, Site
from factorlens.models.wrapped.feeds import Feed
from factorlens.models.wrapped.language.grading import Continued, Drafts, grade
from factorlens.models.wrapped.language.prompt_feed import PromptFeed
from factorlens.models.wrapped.runner import Runner
from factorlens.models.wrapped.shortcut import Trials, WrappedShortcut

_PASSES_A_RECORDING = 3


class WrappedBatch(Batch):
    def __init__(self, model: Runner, episodes: Episodes) -> None:
        super().__init__(episodes)
        self._model, self._to_grade = model, False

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
        return min(self._feed.episodes_per_pass() or most, most)

    def passes(self, most: int) -> Sequence[Rows]:
        feed = self._feed
        return feed.groups(most) if isinstance(feed, PromptFeed) else super().passes(most)

    def recordings(self, most: int) -> Sequence[Rows]:
        if isinstance(self._feed, PromptFeed):
            return self._feed.groups(most, _PASSES_A_RECORDING)
        return super().recordings(most)

    def part(self, rows: Rows, *, to_grade: bool) -> "WrappedBatch":
        part = WrappedBatch(self._model, self.episodes[rows])
        part._feed, part._trials, part._to_grade = self._feed.select(rows), self._trials, to_grade
        return part

    def shortcut(self, sites: Sequence[Site]) -> WrappedShortcut | None:
        if self._model._ablation is not None:  # each pass checks that every block was ablated
            return None
        return self._trials.shortcut(self._feed, sites, self._to_grade)

    @property
    def can_grade(self) -> bool:
        return isinstance(self._feed, PromptFeed) and self._feed.spelling is not None

    def grade(
        self,
        labels: Int[Tensor, " batch"],
        under: Callable[[Rows], AbstractContextManager[None]],
        shortcut: Shortcut | None = None,
        site: AnySite | None = None,
    ) -> Grades:
        feed, model = self._feed, self._model
        assert isinstance(feed, PromptFeed)
        assert feed.spelling is not None
        short = shortcut.continuation(site) if isinstance(shortcut, WrappedShortcut) else None

        def run(rows: Rows, drafts: Drafts) -> Continued:
            with under(rows):
                if short is not None:
                    return short(rows, drafts)
                return model._continued(feed.select(rows).with_drafts(drafts))

        most = feed.episodes_per_pass() if short is None else len(labels)
        return grade(feed.spelling, labels.tolist(), run, most)
