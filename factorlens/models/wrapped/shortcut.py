"""A wrapped model's short path. Nothing in its modules says that it is sound, so it is tried."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.batch import Answers, Rows, Start, as_slice, findings
from factorlens.core.episodes import Episodes
from factorlens.core.site import AnySite, Site, members
from factorlens.models.nn.blocks import Past
from factorlens.models.passes import Recording, agree
from factorlens.models.wrapped import blocks, foreign
from factorlens.models.wrapped.batch import WrappedBatch
from factorlens.models.wrapped.blocks import IrregularPassError, Survey
from factorlens.models.wrapped.grading import Drafts
from factorlens.models.wrapped.language import AnsweredBatch, PromptBatch
from factorlens.models.wrapped.shared_past import Copies, SharedPast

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
        self,
        batch: WrappedBatch,
        seen: Survey,
        sites: Mapping[Site, Start],
        can_continue: bool,
        works: Callable[[Start], bool] = lambda start: True,
    ) -> None:
        self._works = works
        self._batch, self._seen, self.can_continue, self.is_whole = batch, seen, can_continue, True
        alike = torch.full((len(batch.episodes),), seen.stream.shape[1])
        self._lengths = batch.lengths if isinstance(batch, PromptBatch) else alike
        shape = len(self._lengths), int(self._lengths.max())
        super().__init__(sites, shape, len(seen.blocks), *[Start(0, 1)] * can_continue)
        self.stream_widths.pop(0, None)  # the model embeds its tokens again

    def skips_context(self, site: AnySite) -> bool:
        return 0 < (self.start(site).n_last or 0) <= _FEW_TOKENS

    def works_from(self, site: AnySite) -> bool:
        return self._works(self.start(site))

    def record(self, batch: Episodes, rows: Rows) -> Answers:
        part, lengths, seen = self._batch.select(rows), self._lengths[rows], list[Hashable]()
        # Not read in `keep`, which the part comes to hold: the cycle would keep all of this alive.
        shape = (len(rows), int(lengths.max()) + part.n_drafted)

        def keep(key: Hashable, start: int, stop: int, value: blocks.Stream, axis: int = 1) -> None:
            """`start` and `stop` count from each prompt's end. The positions are kept on `axis`."""
            seen.append(key)
            if value.shape[:2] != shape:
                self.is_whole = False
                return
            at = (lengths[:, None] + torch.arange(start, stop)).clamp(0, value.shape[1] - 1)
            aligned = value.detach()[torch.arange(len(rows))[:, None], at]
            self.keep(key, rows, aligned.movedim(1, axis))

        def keep_stream(block: int, module: object, inputs: object, output: object) -> None:
            keep(block, -self.stream_widths[block], self._batch.n_drafted, blocks.stream_of(output))

        def keep_past(block: int, new: Past) -> Past:
            if block in self.blocks_with_past:
                for name, heads in zip("kv", new, strict=True):
                    keep((name, block), -self._n_tokens, 0, heads.transpose(1, 2), axis=2)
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
        """This catches answers that depend on the rest of a batch, which the trial does not."""
        rows = torch.arange(len(answers)).flip(0)
        latest_first = sorted(self.sites, key=lambda site: -self.sites[site].block)
        site = next(filter(self.works_from, latest_first), None)
        is_sound = site and _agree(self.resume(site, rows), answers[rows], self._seen)
        if not (self.is_whole and is_sound):
            self.sites = {}

    def resume(self, site: AnySite, rows: Rows) -> Answers:
        with suppress(IrregularPassError):  # as when `to_tokens` pads these rows to another width
            return self.resume_at(self.start(site), rows.cpu())
        return self._batch.select(rows.cpu()).predict()

    def resume_at(self, start: Start, rows: Rows) -> Answers:
        """It raises `IrregularPassError` if these rows do not run as they were recorded."""
        if not self.is_whole:
            raise IrregularPassError
        part, (block, n_last) = self._batch.select(rows), start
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

    def continued(self, n_last: int, rows: Rows, drafts: Drafts) -> Float[Tensor, "row pos 2"]:
        """From the first block, since no stream was kept for these drafts' tokens."""
        assert isinstance(self._batch, PromptBatch)
        return self._batch.continued(rows, drafts, partial(self._give_past, rows, n_last))

    def _give_past(self, rows: Rows, n_last: int, part: WrappedBatch) -> None:
        assert isinstance(part, PromptBatch)
        width, (episodes, places) = int(self._lengths[rows].max()), rows.unique(return_inverse=True)
        own, copies = as_slice(episodes), Copies.of(places, part.device)

        def with_past(block: int, new: Past) -> Past:
            k, v = (self.kept[name, block][own, :, -width:-n_last] for name in "kv")
            return SharedPast.of(k, new[0], copies), SharedPast.of(v, new[1], copies)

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
    """Chooses where to start again for each site, and tries that on three episodes.

    Each number of tokens is tried at once, from its earliest block. Any other block is tried just
    before a pass first starts there, which then overwrites whatever the trial left in the model.
    """

    def __init__(self, batch: WrappedBatch, sites: Sequence[Site]) -> None:
        model, rows = batch.owner.model, torch.arange(_N_TRIED)
        if isinstance(batch, PromptBatch):  # the shortest and the longest, since padding may matter
            rows = batch.lengths.argsort(stable=True)[[0, len(batch.episodes) // 2, -1]]
        self._sample, points = batch.select(rows), foreign.named_points(model)
        self._points, observed = {s: points[s.hook] for s in sites}, foreign.observed_modules(model)
        watched = [*self._points.values(), *observed]
        self._seen = seen = blocks.survey(model, self._sample.predict, watched)
        limit = min(map(seen.before_observer, observed), default=len(seen.blocks))
        can_cut = foreign.is_bridge(model) and not observed
        self._starts: dict[Site, Start] = {}
        for site, point in self._points.items():
            n_last = _n_last(batch, site) if can_cut and point in seen.by_token else None
            self._starts[site] = Start(min(seen.before_point(point), limit), n_last)
        self._sound: dict[bool, WrappedShortcut | None] = {}
        self._findings, self._outcomes = findings(batch.owner), dict[Start, bool]()

    def shortcut(self, part: WrappedBatch, *, with_past: bool) -> WrappedShortcut | None:
        if with_past not in self._sound:
            self._sound[with_past] = self._try(with_past)
        if (tried := self._sound[with_past]) is None:
            return None
        works = partial(self._is_sound, tried)
        found = WrappedShortcut(part, self._seen, tried.sites, tried.can_continue, works)
        past = sum(tried.kept[n, b][0, :, 0].nbytes for b in found.blocks_with_past for n in "kv")
        return found if found.fits(self._seen.stream[0, 0].nbytes, past, part.device) else None

    def _try(self, with_past: bool) -> WrappedShortcut | None:
        """The sample's shortcut, with the sites at which it worked."""
        starts = {s: e if with_past else Start(e.block) for s, e in self._starts.items()}
        wanted = {site: start for site, start in starts.items() if start != Start(0)}
        if not wanted or (with_past and not any(start.n_last for start in wanted.values())):
            return None
        to_grade = with_past and isinstance(self._sample, AnsweredBatch)
        tried = WrappedShortcut(self._sample, self._seen, wanted, to_grade)
        try:
            tried.record(self._sample.episodes, torch.arange(_N_TRIED))
        except Exception:  # such as a recurrent layer that needs another kind of cache
            return None
        by_count = {e.n_last: e for e in sorted(wanted.values(), key=lambda e: -e.block)}
        # Later blocks come first, so that no skipped block has yet run on the rows that are tried.
        firsts = sorted((e for e in by_count.values() if e.n_last), reverse=True)
        if not all(self._works(tried, start) for start in firsts):
            return None
        tried.can_continue = to_grade and self._continues(tried)
        return tried

    def _is_sound(self, tried: WrappedShortcut, start: Start) -> bool:
        """Blocks that could be skipped for other episodes, or with other tokens, can be here."""
        counts = {each.n_last for each, works in self._outcomes.items() if works}
        if start in self._outcomes:
            return self._outcomes[start]
        is_known = start.n_last in counts and ("skips", start.block) in self._findings
        return is_known or self._works(tried, start)

    @torch.no_grad()
    def _works(self, tried: WrappedShortcut, start: Start) -> bool:
        # Fewer rows, in another order, so that nothing left over from the last pass can fit them.
        rows = torch.tensor([_N_TRIED - 1, 0])
        width = self._sample.select(rows).n_drafted + (start.n_last or 0)

        def check_width(point: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if start.n_last and inputs[0].shape[1] != width:  # as when keys include the cache's
                raise IrregularPassError

        works = False
        with suppress(Exception), ExitStack() as stack:
            for point in {self._points[site] for site, own in tried.sites.items() if own.n_last}:
                stack.enter_context(point.register_forward_pre_hook(check_width))
            works = _agree(tried.resume_at(start, rows), self._seen.answers[rows], self._seen)
        if works:
            self._findings.add(("skips", start.block))
        return self._outcomes.setdefault(start, works)

    def _continues(self, tried: WrappedShortcut) -> bool:
        assert isinstance(self._sample, PromptBatch)
        rows, drafts = torch.arange(_N_TRIED), [[1, 2], [3, 4], [5, 6]]
        with suppress(Exception):
            whole, short = self._sample.continued(rows, drafts), tried.continued(1, rows, drafts)
            return _agree(short[..., :1], whole[..., :1], self._seen)
        return False


def _n_last(batch: WrappedBatch, site: Site) -> int | None:
    """How many of each prompt's last tokens hold the site, if they are few enough."""
    # Without a position, an ablation takes every token.
    if site.position is None or not isinstance(batch, PromptBatch):
        return None
    n_last = int((batch.lengths[:, None] - batch.locate(site).positions).max())
    return n_last if 2 * n_last <= batch.lengths.max() and n_last < batch.lengths.min() else None


def _agree(resumed: Answers, expected: Answers, seen: Survey) -> bool:
    """To within rounding, and far better than the episodes agree with each other."""
    spread = (expected - expected.flip(0)).abs().max()
    error = (resumed.detach().to(expected) - expected).abs().max()
    is_close = bool(error <= _SHARE_OF_SPREAD * spread or not spread)
    return is_close and agree(resumed, expected, seen.stream.dtype)
