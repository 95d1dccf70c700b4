"""What is kept of a wrapped model's passes, and starting again from it."""

from collections.abc import Collection, Hashable, Iterable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.batch import Answers, Rows
from factorlens.models.wrapped.blocks import IrregularPassError, Stream, Survey, skipped, stream_of
from factorlens.models.wrapped.caches import Heads, Replay, Tap
from factorlens.models.wrapped.feeds import Feed
from factorlens.models.wrapped.language.answered_feed import AnsweredFeed
from factorlens.models.wrapped.language.grading import Drafts
from factorlens.models.wrapped.language.prompt_feed import PromptFeed
from factorlens.models.wrapped.runner import Runner


class Entry(NamedTuple):
    """Where a pass starts again: at this block, with each prompt's last tokens or with all."""

    block: int
    n_last: int | None = None


def joint_entry(entries: Iterable[Entry]) -> Entry:
    blocks, counts = zip(*entries, strict=True)
    return Entry(min(blocks), None if None in counts else max(counts))


class Recording:
    """The streams, keys and values that these entries need, alone or in any joint.

    Prompts are kept padded on the left, so that their last tokens line up. After those, the streams
    go on over any answers that the feed shows.

    Attributes:
        is_whole: Whether every pass so far gave all that was to be kept.
    """

    def __init__(
        self, model: Runner, feed: Feed, survey: Survey, entries: Collection[Entry]
    ) -> None:
        self._model, self._feed, self._blocks = model, feed, survey.blocks
        self._lengths = lengths_of(feed, survey)
        self._width = int(self._lengths.max())
        self.stream_widths = {
            block: joint_entry(each for each in entries if each.block >= block).n_last
            or self._width
            for block in {entry.block for entry in entries} - {0}
        }
        with_past = [entry.block for entry in entries if entry.n_last]
        self.blocks_with_past = range(len(self._blocks))[
            min(with_past, default=len(self._blocks)) :
        ]
        self._kept: dict[Hashable, Tensor] = {}
        self.is_whole = True

    def past_bytes_per_token(self, blocks: Iterable[int]) -> int:
        return sum(self._kept[name, block][0, 0].nbytes for block in blocks for name in "kv")

    def record(self, rows: Rows) -> Answers:
        feed, lengths = self._feed.select(rows), self._lengths[rows]
        seen: list[Hashable] = []
        # Not read in `keep`, which the feed comes to hold: the cycle would keep all of this alive.
        shape = (len(rows), int(lengths.max()) + drafted(feed))

        def keep(key: Hashable, span: range, value: Float[Tensor, "batch pos ..."]) -> None:
            """`span` counts from each prompt's end."""
            seen.append(key)
            if value.shape[:2] != shape:
                self.is_whole = False
                return
            if key not in self._kept:
                self._kept[key] = value.new_empty(len(self._lengths), len(span), *value.shape[2:])
            positions = (lengths[:, None] + torch.tensor(span)).clamp(0, value.shape[1] - 1)
            self._kept[key][rows] = value.detach()[torch.arange(len(rows))[:, None], positions]

        def keep_stream(block: int, module: object, inputs: object, output: object) -> None:
            span = range(-self.stream_widths[block], drafted(self._feed))
            keep(block, span, stream_of(output))

        def keep_past(block: int, keys: Heads, values: Heads) -> None:
            if block in self.blocks_with_past:
                keep(("k", block), range(-self._width, 0), keys.transpose(1, 2))
                keep(("v", block), range(-self._width, 0), values.transpose(1, 2))

        if self.blocks_with_past:
            assert isinstance(feed, PromptFeed)
            feed = feed.with_cache(Tap(keep_past))
        with ExitStack() as stack:
            for block in self.stream_widths:
                before = self._blocks[block - 1].module
                stack.enter_context(before.register_forward_hook(partial(keep_stream, block)))
            answers = self._model._answers(feed)
        n_expected = len(self.stream_widths) + 2 * len(self.blocks_with_past)
        self.is_whole &= len(seen) == len(set(seen)) == n_expected
        return answers

    def resume(self, entry: Entry, rows: Rows) -> Answers:
        """It raises `IrregularPassError` if these rows do not run as they were recorded."""
        if not self.is_whole:
            raise IrregularPassError
        feed, blocks = self._feed.select(rows), self._blocks[: entry.block]
        if entry.n_last:
            assert isinstance(feed, PromptFeed)
            feed = self._with_past(feed, rows, entry.n_last)
        with skipped(blocks, self._stream(entry, rows, feed)) if blocks else nullcontext():
            return self._model._answers(feed)

    def continued(
        self, n_last: int, rows: Rows, drafts: Drafts
    ) -> Float[Tensor, "row 1+draft vocabulary"]:
        """From the first block, since no stream was kept for these drafts' tokens."""
        assert isinstance(self._feed, AnsweredFeed)
        feed = self._feed.bare.select(rows).with_drafts(drafts)
        return self._model._continued(self._with_past(feed, rows, n_last))

    def _with_past(self, feed: PromptFeed, rows: Rows, n_last: int) -> PromptFeed:
        n_past = int(self._lengths[rows].max()) - n_last
        past_of = partial(self._past, rows, slice(-n_last - n_past, -n_last))
        return feed.with_cache(Replay(past_of, len(self._blocks), n_past), n_last)

    def _stream(self, entry: Entry, rows: Rows, feed: Feed) -> Stream:
        kept, lengths = self._kept[entry.block], self._lengths[rows]
        end, n_drafted = self.stream_widths[entry.block], drafted(feed)
        if entry.n_last:
            return kept[:, end - entry.n_last : end + n_drafted][rows]
        # Padding repeats the last token. No token attends to it.
        from_end = torch.arange(int(lengths.max()) + n_drafted) - lengths[:, None]
        return kept[rows[:, None], end + from_end.clamp(max=n_drafted - 1)]

    def _past(self, rows: Rows, tokens: slice, block: int) -> tuple[Heads, Heads]:
        keys, values = (self._kept[name, block][:, tokens][rows].transpose(1, 2) for name in "kv")
        return keys, values


def drafted(feed: Feed) -> int:
    return feed.n_drafted if isinstance(feed, PromptFeed) else 0


def lengths_of(feed: Feed, survey: Survey) -> Int[Tensor, " batch"]:
    if isinstance(feed, PromptFeed):
        return feed.lengths
    return torch.full((feed.n_episodes,), survey.stream.shape[1])
