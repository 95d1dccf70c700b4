"""Choosing where a wrapped model starts again for each site, by trying it on a few episodes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from factorlens.core.batch import Answers, Rows
from factorlens.core.checks import free_memory
from factorlens.core.episodes import Episodes
from factorlens.core.site import AnySite, Site, members
from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.blocks import IrregularPassError, Survey, survey
from factorlens.models.wrapped.feeds import Feed
from factorlens.models.wrapped.language.answered_feed import AnsweredFeed
from factorlens.models.wrapped.language.grading import Drafts
from factorlens.models.wrapped.language.prompt_feed import PromptFeed
from factorlens.models.wrapped.recording import Entry, Recording, drafted, joint_entry, lengths_of
from factorlens.models.wrapped.runner import Runner

_ROUNDING = 1e-4
_SHARE_OF_SPREAD = 0.1
_SHARE_OF_MEMORY = 0.5
_COPIES_OF_A_STREAM = 4  # the analysis has yet to collect vectors of about that size, and must fit
_FEW_TOKENS = 8  # a full batch of so many is no larger than an ordinary pass
_N_TRIED = 3


class WrappedShortcut:
    """Skips the blocks before a site and, in a bridge's prompts, the tokens before it."""

    def __init__(
        self,
        model: Runner,
        feed: Feed,
        seen: Survey,
        sites: Mapping[Site, Entry],
        can_continue: bool,
    ) -> None:
        self._model, self._feed, self._dtype = model, feed, seen.stream.dtype
        self.sites, self._can_continue = sites, can_continue
        self.recording = Recording(model, feed, seen, _entries(sites, can_continue))

    def skips_context(self, site: AnySite) -> bool:
        n_last = self.start(site).n_last
        return n_last is not None and n_last <= _FEW_TOKENS

    def record(self, batch: Episodes, rows: Rows) -> Answers:
        return self.recording.record(rows)

    def verify(self, answers: Answers) -> None:
        """The entries have been tried. This catches answers that depend on the rest of a batch."""
        rows = torch.arange(len(answers)).flip(0)
        resumed = self.resume(max(self.sites, key=lambda site: self.sites[site].block), rows)
        if not (self.recording.is_whole and _agree(resumed, answers[rows], self._dtype)):
            self.sites = {}

    def resume(self, site: AnySite, rows: Rows) -> Answers:
        rows = rows.cpu()
        with suppress(IrregularPassError):  # as when `to_tokens` pads these rows to another width
            return self.recording.resume(self.start(site), rows)
        return self._model._answers(self._feed.select(rows))

    def continuation(self, site: AnySite | None) -> Callable[[Rows, Drafts], Tensor] | None:
        """A way to go on past the prompts under a hook at this site, or under none."""
        if not (self._can_continue and self.sites):
            return None
        if site is not None and not all(each in self.sites for each in members(site)):
            return None
        n_last = 1 if site is None else self.start(site).n_last
        return None if n_last is None else partial(self.recording.continued, n_last)

    def start(self, site: AnySite) -> Entry:
        return joint_entry(self.sites[each] for each in members(site))


class Trials:
    """The shortcuts of a feed and of its parts, which are tried once for all."""

    def __init__(self, model: Runner, feed: Feed) -> None:
        self._model, self._feed = model, feed
        self._by_sites: dict[tuple[Site, ...], _Trial | None] = {}

    def shortcut(self, part: Feed, sites: Sequence[Site]) -> WrappedShortcut | None:
        if (key := tuple(sites)) not in self._by_sites:
            self._by_sites[key] = None
            with suppress(Exception):  # if the fault is not the trial's own, passes raise it again
                if self._feed.n_episodes >= _N_TRIED:
                    self._by_sites[key] = _Trial(self._model, self._feed, sites)
        if (trial := self._by_sites[key]) is None:
            return None
        return trial.shortcut(part, with_past=True) or trial.shortcut(part, with_past=False)


class _Sound(NamedTuple):
    """What a trial found to work."""

    sites: Mapping[Site, Entry]
    can_continue: bool
    tried: Recording


class _Trial:
    """Nothing in a model's modules says that a shortcut is sound, so three episodes try it."""

    def __init__(self, model: Runner, feed: Feed, sites: Sequence[Site]) -> None:
        self._model, self._feed, points = model, feed, model.hook_dict
        self._points = {site: points[site.hook] for site in sites}
        self._sample = sample = feed.select(_rows_to_try(feed))
        observed = foreign.observed_modules(model.model)
        watched = [*self._points.values(), *observed]
        self._seen = seen = survey(model.model, lambda: model._answers(sample), watched)
        self._limit = min(map(seen.before_observer, observed), default=len(seen.blocks))
        self._can_cut = foreign.is_bridge(model.model) and not observed
        self._found: dict[bool, _Sound | None] = {}

    def shortcut(self, part: Feed, *, with_past: bool) -> WrappedShortcut | None:
        if with_past not in self._found:
            self._found[with_past] = self._try(with_past)
        if (sound := self._found[with_past]) is None:
            return None
        shortcut = WrappedShortcut(self._model, part, self._seen, sound.sites, sound.can_continue)
        return shortcut if self._fits(part, shortcut.recording, sound.tried) else None

    def _try(self, with_past: bool) -> _Sound | None:
        model, seen = self._model, self._seen
        to_grade = with_past and isinstance(self._sample, AnsweredFeed)
        wanted = {
            site: Entry(
                min(seen.before_point(point), self._limit),
                self._n_last(site) if with_past else None,
            )
            for site, point in self._points.items()
        }
        wanted = {site: entry for site, entry in wanted.items() if entry != Entry(0)}
        if not wanted or (with_past and not any(entry.n_last for entry in wanted.values())):
            return None
        tried = Recording(model, self._sample, seen, _entries(wanted, to_grade))
        try:
            tried.record(torch.arange(_N_TRIED))
        except Exception:  # such as a recurrent layer that needs another kind of cache
            return None
        failed = {entry.block for entry in _to_try(wanted) if not self._works(tried, entry, wanted)}
        sound = {site: entry for site, entry in wanted.items() if entry.block not in failed}
        if not sound or (failed and with_past):
            return None
        return _Sound(sound, to_grade and self._continues(tried), tried)

    def _continues(self, tried: Recording) -> bool:
        assert isinstance(self._sample, AnsweredFeed)
        drafts = [[1, 2], [3, 4], [5, 6]]
        with suppress(Exception):
            whole = self._model._continued(self._sample.bare.with_drafts(drafts))
            short = tried.continued(1, torch.arange(_N_TRIED), drafts)
            likeliest = whole.argmax(-1, keepdim=True)
            short, whole = (each.gather(-1, likeliest) for each in (short, whole))
            return _agree(short, whole, self._seen.stream.dtype)
        return False

    def _n_last(self, site: Site) -> int | None:
        """How many of each prompt's last tokens hold the site, if they are few enough."""
        feed = self._feed
        # Without a position, an ablation takes every token.
        can_cut = self._can_cut and site.position is not None
        if not (
            can_cut and isinstance(feed, PromptFeed) and self._points[site] in self._seen.by_token
        ):
            return None
        n_last = int((feed.lengths[:, None] - feed.locate(site).positions).max())
        return n_last if 2 * n_last <= feed.lengths.max() and n_last < feed.lengths.min() else None

    def _works(self, tried: Recording, entry: Entry, sites: Mapping[Site, Entry]) -> bool:
        # Fewer rows, in another order, so that nothing left over from the last pass can fit them.
        rows = torch.tensor([_N_TRIED - 1, 0])
        n_drafted = drafted(self._sample.select(rows))

        def check_width(point: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if (
                inputs[0].shape[1] - n_drafted != entry.n_last
            ):  # such as keys that include the cache's
                raise IrregularPassError

        with suppress(Exception), ExitStack() as stack:
            for point in {self._points[site] for site in sites if sites[site].n_last}:
                if entry.n_last:
                    stack.enter_context(point.register_forward_pre_hook(check_width))
            resumed = tried.resume(entry, rows)
            return _agree(resumed, self._seen.answers[rows], self._seen.stream.dtype)
        return False

    def _fits(self, part: Feed, planned: Recording, tried: Recording) -> bool:
        streams = sum(planned.stream_widths.values()) * self._seen.stream[0, 0].nbytes
        width = int(lengths_of(part, self._seen).max())
        past = width * tried.past_bytes_per_token(planned.blocks_with_past)
        n_bytes = part.n_episodes * (_COPIES_OF_A_STREAM * streams + past)
        return n_bytes <= _SHARE_OF_MEMORY * free_memory(self._model.device)


def _entries(sites: Mapping[Site, Entry], to_continue: bool) -> set[Entry]:
    """Going on past the prompts needs every block's keys and values."""
    return {*sites.values(), *([Entry(0, 1)] if to_continue else [])}


def _rows_to_try(feed: Feed) -> Rows:
    """Of prompts, the shortest comes first and the longest last, since padding may matter."""
    if isinstance(feed, PromptFeed):
        return feed.lengths.argsort(stable=True)[[0, feed.n_episodes // 2, -1]]
    return torch.arange(_N_TRIED)


def _to_try(sites: Mapping[Site, Entry]) -> list[Entry]:
    """Each block with its fewest tokens, and each number of tokens from its earliest block.

    Later blocks come first, so that no skipped block has yet run on the rows that are tried.
    """
    entries = sorted(set(sites.values()), key=lambda each: (each.block, each.n_last or torch.inf))
    by_block = {entry.block: entry for entry in reversed(entries)}
    by_count = {entry.n_last: entry for entry in reversed(entries)}
    return [each for each in reversed(entries) if each in {*by_block.values(), *by_count.values()}]


def _agree(resumed: Answers, expected: Answers, dtype: torch.dtype) -> bool:
    """To within rounding, and far better than the episodes agree with each other."""
    rounding = max(_ROUNDING, 4 * torch.finfo(dtype).eps) * expected.abs().max()
    spread = (expected - expected.flip(0)).abs().max()
    error = (resumed.detach().to(expected) - expected).abs().max()
    return bool(error <= rounding and (error <= _SHARE_OF_SPREAD * spread or not spread))
