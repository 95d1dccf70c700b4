"""Giving a prompt another prompt's activations on every token of some of its parts.

A site names only the last token of an input or an answer, and the two prompts' parts may differ in
length. At a residual stream nothing else reaches the later blocks, so the pass simply has the other
prompt's tokens for those parts. At any other hook it keeps its own, aligned from each part's end.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from factorlens.core.batch import Answers, Rows
from factorlens.core.site import LAST_EXAMPLE, SEPARATOR, Site
from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.batch import WrappedBatch
from factorlens.models.wrapped.prompts import PADDING, Prompts

Activation = Float[Tensor, "batch pos ..."]
Kept = Mapping[str, Activation]
Ends = Int[Tensor, "batch part"]
"""The position after each part of a prompt."""
Parts = Bool[Tensor, "*batch part"]

_STREAMS = ("hook_embed", "hook_resid_pre", "hook_resid_mid", "hook_resid_post")
_OF_AN_EXAMPLE = ("x", SEPARATOR, "y", SEPARATOR)
_OF_THE_QUERY = (SEPARATOR, "query", SEPARATOR, "readout")


class _AllReadError(Exception):
    """Ends a pass that has nothing more to give."""


class PromptSplice:
    """Of two `PromptBatch`es with one query an episode. It keeps the latest hooks' activations."""

    def __init__(self, base: Any, other: Any) -> None:
        self._base, self._other, self._model = base, other, base.owner.model
        self._roles = _OF_AN_EXAMPLE * base.episodes.n_context + _OF_THE_QUERY
        self._per_pass = min(base.n_fitting(), other.n_fitting())
        self._hooks: set[str] = set()
        self._kept: list[list[dict[str, Activation]]] = []

    def __call__(self, sites: Sequence[Site]) -> Answers | None:
        """`None` if the sites' own tokens are all that can differ there."""
        sides = self._base, self._other
        if not all(isinstance(site.position, str) for site in sites):
            return None
        if all(self._is_whole(site, side) for site in sites for side in sides):
            return None
        passes = torch.arange(len(self._base.episodes)).split(self._per_pass)
        if (hooks := {site.hook for site in sites}) != self._hooks:
            self._hooks, self._kept = hooks, []
            self._kept = [[self._read(side.select(rows)) for side in sides] for rows in passes]
        is_stream = len(hooks) == 1 and sites[0].hook.endswith(_STREAMS)
        run = partial(self._rebuilt if is_stream else self._patched, sites)
        found = [run(rows, *kept) for rows, kept in zip(passes, self._kept, strict=True)]
        return torch.cat(found).float().cpu()

    def _parts(self, site: Site) -> Parts:
        parts = torch.tensor([role == site.position for role in self._roles])
        if site.position == LAST_EXAMPLE:
            parts[-len(_OF_THE_QUERY) - len(_OF_AN_EXAMPLE) : -len(_OF_THE_QUERY)] = True
        if site.position == "query":  # which a template may leave as the last token
            parts[-1] = torch.equal(self._base.prompts.ends[:, -1], self._base.lengths - 1)
        return parts

    def _is_whole(self, site: Site, side: Any) -> bool:
        """Tokens that both prompts start with have the same activations, and do not count."""
        ours, theirs = self._base.prompts.tokens, self._other.prompts.tokens
        ends = _ends(side.prompts)
        n_alike = (ours[:, : theirs.shape[1]] == theirs[:, : ours.shape[1]]).cumprod(1).sum(1)
        positions = torch.arange(int(ends.max())).repeat(len(ends), 1)
        part = torch.searchsorted(ends, positions, right=True)
        is_chosen = torch.cat([self._parts(site), torch.tensor([False])])[part]
        is_chosen.scatter_(1, side.locate(site).positions, False)
        return not (is_chosen & (positions >= n_alike[:, None])).any()

    def _read(self, batch: WrappedBatch) -> dict[str, Activation]:
        found: dict[str, Activation] = {}

        def keep(activation: Activation, hook: Any) -> None:
            found[hook.name] = activation.detach().clone()
            if len(found) == len(self._hooks):
                raise _AllReadError

        with suppress(_AllReadError):
            self._run(batch, [(name, keep) for name in self._hooks])
        return found

    def _patched(self, sites: Sequence[Site], rows: Rows, _: Kept, theirs: Kept) -> Answers:
        """A pass over the base's own tokens."""
        ends, their_ends = _ends(self._base.prompts)[rows], _ends(self._other.prompts)[rows]

        def patch(site: Site, value: Activation, hook: object) -> Activation:
            is_taken, sources = _aligned(ends, value.shape[1], their_ends, self._parts(site))
            patched = _where(is_taken, _at(theirs[site.hook], sources), value)
            if site.head is None:
                return patched
            changed = value.clone()
            changed[:, :, site.head] = patched[:, :, site.head]
            return changed

        return self._run(self._base.select(rows), [(s.hook, partial(patch, s)) for s in sites])

    def _rebuilt(self, sites: Sequence[Site], rows: Rows, ours: Kept, theirs: Kept) -> Answers:
        """A pass with the other prompts' tokens for the sites' parts."""
        base, other = self._base.prompts.select(rows), self._other.prompts.select(rows)
        our_ends, their_ends, name = _ends(base), _ends(other), sites[0].hook
        taken = torch.stack(list(map(self._parts, sites))).any(0)
        # A separator that is merged into one of the two answers, as in "?\n", goes with its answer.
        owners, n = torch.arange(len(taken)), len(taken) - len(_OF_THE_QUERY)
        owners[1:n:2] = owners[1:n:2] // len(_OF_AN_EXAMPLE) * len(_OF_AN_EXAMPLE) + 2
        taken = taken.where(_lengths(our_ends) == _lengths(their_ends), taken[owners])
        ends = _lengths(their_ends).where(taken, _lengths(our_ends)).cumsum(1)

        def mixed(own: Activation, given: Activation, width: int) -> Activation:
            is_taken, sources = _aligned(ends, width, their_ends, taken)
            own = _at(own, _aligned(ends, width, our_ends, taken)[1])
            return _where(is_taken, _at(given, sources), own)

        def replace(value: Activation, hook: object) -> Activation:
            return mixed(ours[name], theirs[name], value.shape[1])

        # The items' ends move with their parts, so that a user's hooks still find their roles.
        shifts = (ends - our_ends).gather(1, torch.searchsorted(our_ends, base.ends, right=True))
        tokens = mixed(base.tokens, other.tokens, int(ends.max()))
        tokens[torch.arange(tokens.shape[1]) >= ends[:, -1:]] = PADDING
        prompts = Prompts(tokens, ends[:, -1], (base.ends + shifts).clamp(min=0))
        return self._run(self._base.select(rows, prompts), [(name, replace)])

    def _run(self, batch: WrappedBatch, hooks: Sequence[tuple[str, Any]]) -> Answers:
        with foreign.attached(self._model, hooks):
            return batch.predict()


def _ends(prompts: Prompts) -> Ends:
    """A part is empty where the tokenizer merged it into the one before."""
    query, lengths = prompts.ends[:, -1:], prompts.lengths[:, None]
    lasts = torch.cat([prompts.ends[:, :-1], query - 1, query, lengths], dim=1)
    return torch.cat([(lasts + 1).minimum(lengths - 1).cummax(1).values, lengths], dim=1)


def _lengths(ends: Ends) -> Int[Tensor, "batch part"]:
    return ends.diff(prepend=torch.zeros_like(ends[:, :1]))


def _aligned(
    ends: Ends, width: int, source: Ends, parts: Parts
) -> tuple[Bool[Tensor, "batch pos"], Int[Tensor, "batch pos"]]:
    """Whether each position is in these parts, and its counterpart: as far from its part's end.

    Any answer that is shown after the prompt is in no part, and goes on from the source's end.
    """
    positions = torch.arange(width).repeat(len(ends), 1)
    part = torch.searchsorted(ends, positions, right=True).clamp(max=ends.shape[1] - 1)
    from_end = (ends.gather(1, part) - positions).minimum(_lengths(source).gather(1, part))
    is_in = parts.expand_as(ends).gather(1, part) & (from_end > 0)
    return is_in, source.gather(1, part) - from_end


def _at(values: Activation, positions: Int[Tensor, "batch pos"]) -> Activation:
    return values[torch.arange(len(values))[:, None], positions.clamp(max=values.shape[1] - 1)]


def _where(chosen: Bool[Tensor, "batch pos"], theirs: Activation, ours: Activation) -> Activation:
    return theirs.where(chosen.to(ours.device).reshape(*chosen.shape, *[1] * (ours.ndim - 2)), ours)
