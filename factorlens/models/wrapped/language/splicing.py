"""Giving a prompt another prompt's activations on every token of some of its parts.

A site names only the last token of an input or an answer, and the two prompts' parts may differ in
length. At a residual stream nothing else reaches the later blocks, so the pass simply has the other
prompt's tokens for those parts. At any other hook it keeps its own, aligned from each part's end.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from factorlens.core.batch import Answers, Rows
from factorlens.core.site import LAST_EXAMPLE, SEPARATOR, Site
from factorlens.models.wrapped.foreign import attached
from factorlens.models.wrapped.language.prompt_feed import PromptFeed
from factorlens.models.wrapped.language.prompts import Prompt
from factorlens.models.wrapped.runner import Runner

Activation = Float[Tensor, "batch pos ..."]
Ends = Int[Tensor, "batch part"]
"""The position after each part of a prompt."""
Parts = Bool[Tensor, "*batch part"]

_STREAMS = ("hook_embed", "hook_resid_pre", "hook_resid_mid", "hook_resid_post")
_OF_AN_EXAMPLE = ("x", SEPARATOR, "y", SEPARATOR)
_OF_THE_QUERY = (SEPARATOR, "query", SEPARATOR, "readout")


class _AllReadError(Exception):
    """Ends a pass that has nothing more to give."""


class _Side(NamedTuple):
    feed: PromptFeed
    ends: Ends

    def select(self, rows: Rows) -> "_Side":
        return _Side(self.feed.select(rows), self.ends[rows])


class PromptSplice:
    """For one query an episode. It keeps both prompts' activations at the latest hooks."""

    def __init__(self, model: Runner, base: PromptFeed, other: PromptFeed) -> None:
        self._model = model
        self._sides = [_Side(e, torch.tensor(list(map(_ends, e.prompts)))) for e in (base, other)]
        self._roles = _OF_AN_EXAMPLE * len(base.prompts[0].y_ends) + _OF_THE_QUERY
        self._hooks: set[str] = set()
        self._kept: list[list[dict[str, Activation]]] = []

    def __call__(self, sites: Sequence[Site]) -> Answers | None:
        """`None` if the sites' own tokens are all that can differ there."""
        if not all(isinstance(site.position, str) for site in sites):
            return None
        if all(self._is_whole(site, side) for site in sites for side in self._sides):
            return None
        passes = torch.arange(self._sides[0].feed.n_episodes).split(self._per_pass)
        if (hooks := {site.hook for site in sites}) != self._hooks:
            self._hooks, self._kept = hooks, []
            self._kept = [[self._read(s.feed.select(rows)) for s in self._sides] for rows in passes]
        return torch.cat(list(map(partial(self._run, sites), passes, self._kept))).float().cpu()

    @cached_property
    def _per_pass(self) -> int:
        return min(side.feed.episodes_per_pass() for side in self._sides)

    @cached_property
    def _n_alike(self) -> Int[Tensor, " batch"]:
        """How many tokens both prompts start with. Their activations are the same."""
        base, other = (side.feed.tokens(torch.device("cpu")) for side in self._sides)
        width = min(base.shape[1], other.shape[1])
        return (base[:, :width] == other[:, :width]).long().cumprod(1).sum(1)

    def _parts(self, site: Site) -> Parts:
        parts = torch.tensor([role == site.position for role in self._roles])
        if site.position == LAST_EXAMPLE:
            parts[-len(_OF_THE_QUERY) - len(_OF_AN_EXAMPLE) : -len(_OF_THE_QUERY)] = True
        if site.position == "query":  # which a template may leave as the last token
            roles = self._sides[0].feed.roles
            parts[-1] = torch.equal(roles["query"][0], roles["readout"][0])
        return parts

    def _is_whole(self, site: Site, side: _Side) -> bool:
        positions = torch.arange(int(side.ends.max())).repeat(len(side.ends), 1)
        part = torch.searchsorted(side.ends, positions, right=True)
        is_chosen = torch.cat([self._parts(site), torch.tensor([False])])[part]
        is_chosen.scatter_(1, side.feed.locate(site).positions, False)
        return not (is_chosen & (positions >= self._n_alike[:, None])).any()

    def _read(self, feed: PromptFeed) -> dict[str, Activation]:
        found: dict[str, Activation] = {}

        def keep(name: str, activation: Activation, hook: object) -> None:
            found[name] = activation.detach().clone()
            if len(found) == len(self._hooks):
                raise _AllReadError

        hooks = [(name, partial(keep, name)) for name in self._hooks]
        with attached(self._model.model, hooks), suppress(_AllReadError):
            self._model._answers(feed)
        return found

    def _run(
        self, sites: Sequence[Site], rows: Rows, kept: Sequence[dict[str, Activation]]
    ) -> Answers:
        base, other = (side.select(rows) for side in self._sides)
        is_stream = len(self._hooks) == 1 and all(site.hook.endswith(_STREAMS) for site in sites)
        if not is_stream:
            patches = [partial(_patched, site, self._parts(site), base, other) for site in sites]
            hooks = [
                (site.hook, partial(patch, kept[1][site.hook]))
                for site, patch in zip(sites, patches, strict=True)
            ]
            with attached(self._model.model, hooks):
                return self._model._answers(base.feed)
        taken, name = torch.stack(list(map(self._parts, sites))).any(0), sites[0].hook
        # A separator that is merged into one of the two answers, as in "?\n", goes with its answer.
        owners, n = torch.arange(len(taken)), len(taken) - len(_OF_THE_QUERY)
        owners[1:n:2] = owners[1:n:2] // len(_OF_AN_EXAMPLE) * len(_OF_AN_EXAMPLE) + 2
        taken = taken.where(_lengths(base.ends) == _lengths(other.ends), taken[owners])
        ends = _lengths(other.ends).where(taken, _lengths(base.ends)).cumsum(1)

        def mixed(ours: Activation, theirs: Activation, width: int) -> Activation:
            is_taken, sources = _aligned(ends, width, other.ends, taken)
            own = _at(ours, _aligned(ends, width, base.ends, taken)[1])
            return _where(is_taken, _at(theirs, sources), own)

        ours, theirs = (side.feed.tokens(torch.device("cpu")) for side in (base, other))
        tokens = mixed(ours, theirs, int(ends.max())).tolist()
        feed = base.feed.with_prompts(list(map(_moved, base.feed.prompts, tokens, base.ends, ends)))

        def replace(activation: Activation, hook: object) -> Activation:
            return mixed(kept[0][name], kept[1][name], activation.shape[1])

        with attached(self._model.model, [(name, replace)]):
            return self._model._answers(feed)


def _ends(prompt: Prompt) -> list[int]:
    """A part is empty where the tokenizer merged it into the one before."""
    examples = zip(prompt.x_ends, prompt.gap_ends, prompt.y_ends, strict=False)
    lasts = [each for x, (before_y, before_x), y in examples for each in (x, before_y, y, before_x)]
    query, length = prompt.x_ends[-1], len(prompt.tokens)
    ends = torch.tensor([*lasts, query - 1, query, length]).add(1).clamp(max=length - 1)
    return [*ends.cummax(0).values.tolist(), length]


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


def _patched(
    site: Site,
    parts: Parts,
    base: _Side,
    other: _Side,
    theirs: Activation,
    activation: Activation,
    hook: object,
) -> Activation:
    is_taken, sources = _aligned(base.ends, activation.shape[1], other.ends, parts)
    patched = _where(is_taken, _at(theirs, sources), activation)
    if site.head is None:
        return patched
    changed = activation.clone()
    changed[:, :, site.head] = patched[:, :, site.head]
    return changed


def _moved(
    prompt: Prompt, tokens: list[int], old: Int[Tensor, " part"], new: Int[Tensor, " part"]
) -> Prompt:
    """With its parts at other lengths, so that a user's hooks still find their roles."""

    def moved(positions: Sequence[int]) -> list[int]:
        own = torch.tensor(positions, dtype=torch.long)
        part = torch.searchsorted(old, own, right=True)
        return list((own + (new - old)[part]).clamp(min=0).tolist())

    x_ends, y_ends, separators = map(moved, (prompt.x_ends, prompt.y_ends, prompt.separators))
    return Prompt(tokens[: int(new[-1])], x_ends, y_ends, separators, gap_ends=[])
