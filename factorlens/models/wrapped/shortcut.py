"""A wrapped model's short path. Nothing in its modules says that it is sound, so it is tried."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.batch import Answers, Rows
from factorlens.core.episodes import Episodes
from factorlens.core.site import AnySite, Site, members
from factorlens.models.nn.blocks import Past
from factorlens.models.passes import Entry, Recording, agree
from factorlens.models.wrapped import blocks, foreign
from factorlens.models.wrapped.batch import WrappedBatch
from factorlens.models.wrapped.blocks import IrregularPassError, Survey
from factorlens.models.wrapped.grading import Drafts
from factorlens.models.wrapped.language import AnsweredBatch, PromptBatch

_SHARE_OF_SPREAD = 0.1
_FEW_TOKENS = 8  # a full batch of so many is no larger than an ordinary pass
_N_TRIED = 3


class WrappedShortcut(Recording):
    """Skips the blocks before a site and, in a bridge's prompts, the tokens before it.

    Prompts are kept padded on the left, so that their last tokens line up. After those, the streams
    go on over any answers that the batch shows.

    Attributes:
        can_continue: Whether it can go on past the prompts, which needs every block's past.
        is_whole: Whether every pass so far gave all that was to be kept.
    """

    def __init__(
        self, batch: WrappedBatch, seen: Survey, sites: Mapping[Site, Entry], can_continue: bool
    ) -> None:
        self._batch, self._seen, self.can_continue, self.is_whole = batch, seen, can_continue, True
        alike = torch.full((len(batch.episodes),), seen.stream.shape[1])
        self._lengths = batch.lengths if isinstance(batch, PromptBatch) else alike
        shape = len(self._lengths), int(self._lengths.max())
        super().__init__(sites, shape, len(seen.blocks), *[Entry(0, 1)] * can_continue)
        self.stream_widths.pop(0, None)  # the model embeds its tokens again

    def skips_context(self, site: AnySite) -> bool:
        return 0 < (self.start(site).n_last or 0) <= _FEW_TOKENS

    def record(self, batch: Episodes, rows: Rows) -> Answers:
        part, lengths, seen = self._batch.select(rows), self._lengths[rows], list[Hashable]()
        # Not read in `keep`, which the part comes to hold: the cycle would keep all of this alive.
        shape = (len(rows), int(lengths.max()) + part.n_drafted)

        def keep(key: Hashable, start: int, stop: int, value: blocks.Stream) -> None:
            """`start` and `stop` count from each prompt's end."""
            seen.append(key)
            if value.shape[:2] != shape:
                self.is_whole = False
                return
            at = (lengths[:, None] + torch.arange(start, stop)).clamp(0, value.shape[1] - 1)
            self.keep(key, rows, value.detach()[torch.arange(len(rows))[:, None], at])

        def keep_stream(block: int, module: object, inputs: object, output: object) -> None:
            keep(block, -self.stream_widths[block], self._batch.n_drafted, blocks.stream_of(output))

        def keep_past(block: int, new: Past) -> Past:
            if block in self.blocks_with_past:
                for name, heads in zip("kv", new, strict=True):
                    keep((name, block), -self._n_tokens, 0, heads.transpose(1, 2))
            return new

        if self.blocks_with_past:
            assert isinstance(part, PromptBatch)
            part.use_cache(blocks.LayerCache(keep_past))
        with ExitStack() as stack:
            for block in self.stream_widths:
                before = self._seen.blocks[block - 1].module
                stack.enter_context(before.register_forward_hook(partial(keep_stream, block)))
            answers = part.predict()
        n_expected = len(self.stream_widths) + 2 * len(self.blocks_with_past)
        self.is_whole &= len(seen) == len(set(seen)) == n_expected
        return answers

    def verify(self, answers: Answers) -> None:
        """The entries have been tried. This catches answers that depend on the rest of a batch."""
        rows = torch.arange(len(answers)).flip(0)
        resumed = self.resume(max(self.sites, key=lambda site: self.sites[site].block), rows)
        if not (self.is_whole and _agree(resumed, answers[rows], self._seen)):
            self.sites = {}

    def resume(self, site: AnySite, rows: Rows) -> Answers:
        with suppress(IrregularPassError):  # as when `to_tokens` pads these rows to another width
            return self.resume_at(self.start(site), rows.cpu())
        return self._batch.select(rows.cpu()).predict()

    def resume_at(self, entry: Entry, rows: Rows) -> Answers:
        """It raises `IrregularPassError` if these rows do not run as they were recorded."""
        if not self.is_whole:
            raise IrregularPassError
        part, (block, n_last) = self._batch.select(rows), entry
        if n_last:
            self._give_past(rows, n_last, part)
        if not block:
            return part.predict()
        kept, end, lengths = self.kept[block], self.stream_widths[block], self._lengths[rows]
        if n_last:
            stream = kept[:, end - n_last : end + part.n_drafted][rows]
        else:  # padding repeats the last token, and no token attends to it
            from_end = torch.arange(int(lengths.max()) + part.n_drafted) - lengths[:, None]
            stream = kept[rows[:, None], end + from_end.clamp(max=part.n_drafted - 1)]
        with blocks.skipped(self._seen.blocks[:block], stream):
            return part.predict()

    def continuation(self, site: AnySite | None) -> Callable[[Rows, Drafts], Tensor] | None:
        """A way to go on past the prompts under a hook at this site, or under none."""
        is_served = site is None or all(each in self.sites for each in members(site))
        if not (self.can_continue and self.sites and is_served):
            return None
        n_last = 1 if site is None else self.start(site).n_last
        return None if n_last is None else partial(self.continued, n_last)

    def continued(self, n_last: int, rows: Rows, drafts: Drafts) -> Float[Tensor, "row pos vocab"]:
        """From the first block, since no stream was kept for these drafts' tokens."""
        assert isinstance(self._batch, PromptBatch)
        return self._batch.continued(rows, drafts, partial(self._give_past, rows, n_last))

    def _give_past(self, rows: Rows, n_last: int, part: WrappedBatch) -> None:
        assert isinstance(part, PromptBatch)
        width = int(self._lengths[rows].max())

        def with_past(block: int, new: Past) -> Past:
            k, v = (self.kept[n, block][:, -width:-n_last][rows].transpose(1, 2) for n in "kv")
            return torch.cat([k, new[0]], dim=2), torch.cat([v, new[1]], dim=2)

        part.use_cache(blocks.LayerCache(with_past, len(self._seen.blocks), width - n_last), n_last)


def find_shortcut(batch: WrappedBatch, sites: Sequence[Site]) -> WrappedShortcut | None:
    """A batch and its parts share one trial."""
    whole, key = batch.whole or batch, tuple(sites)
    if key not in whole.trials:
        whole.trials[key] = None
        with suppress(Exception):  # if the fault is not the trial's own, passes raise it again
            if len(whole.episodes) >= _N_TRIED:
                whole.trials[key] = _Trial(whole, sites)
    trial: _Trial | None = whole.trials[key]
    if trial is None:
        return None
    return trial.shortcut(batch, with_past=True) or trial.shortcut(batch, with_past=False)


class _Trial:
    """Chooses where to start again for each site, and tries that on three episodes."""

    def __init__(self, batch: WrappedBatch, sites: Sequence[Site]) -> None:
        model, rows = batch.owner.model, torch.arange(_N_TRIED)
        if isinstance(batch, PromptBatch):  # the shortest and the longest, since padding may matter
            rows = batch.lengths.argsort(stable=True)[[0, len(batch.episodes) // 2, -1]]
        self._sample, points = batch.select(rows), foreign.named_points(model)
        self._points, observed = {s: points[s.hook] for s in sites}, foreign.observed_modules(model)
        self._seen = seen = blocks.survey(
            model, self._sample.predict, [*self._points.values(), *observed]
        )
        limit = min(map(seen.before_observer, observed), default=len(seen.blocks))
        can_cut = foreign.is_bridge(model) and not observed
        self._entries: dict[Site, Entry] = {}
        for site, point in self._points.items():
            n_last = _n_last(batch, site) if can_cut and point in seen.by_token else None
            self._entries[site] = Entry(min(seen.before_point(point), limit), n_last)
        self._sound: dict[bool, WrappedShortcut | None] = {}

    def shortcut(self, part: WrappedBatch, *, with_past: bool) -> WrappedShortcut | None:
        if with_past not in self._sound:
            self._sound[with_past] = self._try(with_past)
        if (tried := self._sound[with_past]) is None:
            return None
        found = WrappedShortcut(part, self._seen, tried.sites, tried.can_continue)
        past = sum(tried.kept[n, b][0, 0].nbytes for b in found.blocks_with_past for n in "kv")
        return found if found.fits(self._seen.stream[0, 0].nbytes, past, part.device) else None

    def _try(self, with_past: bool) -> WrappedShortcut | None:
        """The sample's shortcut, with the sites at which it worked."""
        entries = {s: e if with_past else Entry(e.block) for s, e in self._entries.items()}
        wanted = {site: entry for site, entry in entries.items() if entry != Entry(0)}
        if not wanted or (with_past and not any(entry.n_last for entry in wanted.values())):
            return None
        to_grade = with_past and isinstance(self._sample, AnsweredBatch)
        tried = WrappedShortcut(self._sample, self._seen, wanted, to_grade)
        try:
            tried.record(self._sample.episodes, torch.arange(_N_TRIED))
        except Exception:  # such as a recurrent layer that needs another kind of cache
            return None
        failed = {entry.block for entry in _to_try(wanted) if not self._works(tried, entry)}
        tried.sites = {site: entry for site, entry in wanted.items() if entry.block not in failed}
        if not tried.sites or (failed and with_past):
            return None
        tried.can_continue = to_grade and self._continues(tried)
        return tried

    def _works(self, tried: WrappedShortcut, entry: Entry) -> bool:
        # Fewer rows, in another order, so that nothing left over from the last pass can fit them.
        rows = torch.tensor([_N_TRIED - 1, 0])
        width = self._sample.select(rows).n_drafted + (entry.n_last or 0)

        def check_width(point: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if entry.n_last and inputs[0].shape[1] != width:  # as when keys include the cache's
                raise IrregularPassError

        with suppress(Exception), ExitStack() as stack:
            for point in {self._points[site] for site, own in tried.sites.items() if own.n_last}:
                stack.enter_context(point.register_forward_pre_hook(check_width))
            return _agree(tried.resume_at(entry, rows), self._seen.answers[rows], self._seen)
        return False

    def _continues(self, tried: WrappedShortcut) -> bool:
        assert isinstance(self._sample, PromptBatch)
        rows, drafts = torch.arange(_N_TRIED), [[1, 2], [3, 4], [5, 6]]
        with suppress(Exception):
            whole, likeliest = self._sample.continued(rows, drafts).max(-1, keepdim=True)
            return _agree(tried.continued(1, rows, drafts).gather(-1, likeliest), whole, self._seen)
        return False


def _n_last(batch: WrappedBatch, site: Site) -> int | None:
    """How many of each prompt's last tokens hold the site, if they are few enough."""
    # Without a position, an ablation takes every token.
    if site.position is None or not isinstance(batch, PromptBatch):
        return None
    n_last = int((batch.lengths[:, None] - batch.locate(site).positions).max())
    return n_last if 2 * n_last <= batch.lengths.max() and n_last < batch.lengths.min() else None


def _to_try(sites: Mapping[Site, Entry]) -> list[Entry]:
    """Each block with its fewest tokens, and each number of tokens from its earliest block.

    Later blocks come first, so that no skipped block has yet run on the rows that are tried.
    """
    entries = sorted(set(sites.values()), key=lambda each: (each.block, each.n_last or torch.inf))
    by_block = {entry.block: entry for entry in reversed(entries)}
    by_count = {entry.n_last: entry for entry in reversed(entries)}
    return [each for each in reversed(entries) if each in {*by_block.values(), *by_count.values()}]


def _agree(resumed: Answers, expected: Answers, seen: Survey) -> bool:
    """To within rounding, and far better than the episodes agree with each other."""
    spread = (expected - expected.flip(0)).abs().max()
    error = (resumed.detach().to(expected) - expected).abs().max()
    is_close = bool(error <= _SHARE_OF_SPREAD * spread or not spread)
    return is_close and agree(resumed, expected, seen.stream.dtype)
