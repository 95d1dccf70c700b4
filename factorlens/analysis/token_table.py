"""Which example each token of a pass belongs to, and its counterpart in another episode."""

from contextlib import suppress
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from factorlens.analysis.engine.hooks import Activation
from factorlens.analysis.token_groups import TokenGroups
from factorlens.core.batch import NO_ITEM, Batch, Location, NoSuchRoleError, Rows
from factorlens.core.site import SEPARATOR, Site

GROUPS = ("examples", "x", "y", "last example", "no role", "query")

_ROLES = ("x", "y", SEPARATOR, "query", "readout")
_X, _Y = 0, 1


class TokenTable(NamedTuple):
    """Every token of a pass.

    Attributes:
        items: Its example, `n_context` for the query, or `NO_ITEM`.
        is_x: Whether it is of an example's input. With one token an example, `is_y` holds too.
        counterparts: The position with the same role in the other episode.
    """

    items: Int[Tensor, "#batch pos"]
    is_x: Bool[Tensor, "#batch pos"]
    is_y: Bool[Tensor, "#batch pos"]
    counterparts: Int[Tensor, "#batch pos"]
    n_context: int

    @classmethod
    def of(
        cls, groups: TokenGroups, hook: str, width: int, batch: Batch, other: Batch, rows: Rows
    ) -> Self:
        """For a pass over these rows, in which the hook has so many tokens."""
        n, ours, positions = groups.n_context, _located(batch, hook), torch.arange(width)[None]
        if batch.has_fixed_layout:
            is_x, is_y = (
                torch.isin(positions, ours[r].positions % width if r in ours else positions[:0])
                for r in "xy"
            )
            return cls(torch.tensor([groups.items_by_token(hook)]), is_x, is_y, positions, n)
        # A role names the last token of its part, and parts are aligned from their ends.
        items = torch.cat([each.items for each in ours.values()])
        roles = torch.cat([torch.full_like(e.items, _ROLES.index(r)) for r, e in ours.items()])
        ends, their_ends = (_ends(each, hook, rows, width) for each in (batch, other))
        rising, order = ends.sort(stable=True)
        place = torch.searchsorted(rising, positions.expand(len(rows), -1).contiguous())
        part = order.gather(1, place.clamp(max=len(items) - 1))
        # What follows the last role, such as the answer that is shown, goes with the query.
        part = part.where(place < len(items), len(items) - 1)
        starts = _starts(their_ends).gather(1, part)
        counterparts = (their_ends.gather(1, part) + positions - ends.gather(1, part)).maximum(
            starts
        )
        return cls(items[part], roles[part] == _X, roles[part] == _Y, counterparts, n)

    def group(self, name: str) -> Bool[Tensor, "#batch pos"]:
        if name in ("x", "y"):
            return self.is_x if name == "x" else self.is_y
        first, last = {
            "examples": (0, self.n_context - 1),
            "last example": (self.n_context - 1,) * 2,
            "no role": (NO_ITEM,) * 2,
            "query": (self.n_context,) * 2,
        }[name]
        return (first <= self.items) & (self.items <= last)

    def aligned(self, theirs: Activation) -> Activation:
        """The other episode's activation, token by token beside this one's."""
        positions = self.counterparts.clamp(max=theirs.shape[1] - 1).to(theirs.device)
        return theirs[torch.arange(len(theirs), device=theirs.device)[:, None], positions]


def _located(batch: Batch, hook: str) -> dict[str, Location]:
    found = {}
    for role in _ROLES:
        with suppress(NoSuchRoleError):
            found[role] = batch.locate(Site(hook, role))
    return found


def _ends(batch: Batch, hook: str, rows: Rows, width: int) -> Int[Tensor, "row part"]:
    located = (e.positions.expand(len(batch.episodes), -1) for e in _located(batch, hook).values())
    ends = torch.cat(list(located), dim=1)[rows]
    return ends.where(ends >= 0, ends + width)


def _starts(ends: Int[Tensor, "row part"]) -> Int[Tensor, "row part"]:
    return ends[:, None].where(ends[:, None] < ends[..., None], -1).amax(-1) + 1
