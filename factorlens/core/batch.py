"""Episodes as one model takes them: their tokens, the tokens' roles, and how to run them again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.site import LAST_EXAMPLE, SEPARATOR, AnySite, Site

NO_ITEM = -1
FREE_TEXT = -2

Rows = Int[Tensor, " batch"]
Answers = Float[Tensor, "batch n_query d_out"]
Found = tuple[Int[Tensor, "#batch k"], Int[Tensor, " k"]]
"""Some tokens' positions and items, as in `Location`."""


class NoSuchRoleError(ValueError):
    """A hook point has no token of the role asked for."""


class NoSuchPositionError(ValueError):
    """Some token positions do not fit these episodes, as at another context length."""


class Location(NamedTuple):
    """The tokens that a site means.

    Attributes:
        site: The site, with the natural position filled in.
        positions: Indices into the hook's position axis. One row serves every episode.
        items: The example that each position belongs to, counting the context and then the
            queries, or `NO_ITEM`. In a text that is no episode, it is `FREE_TEXT`.
    """

    site: Site
    positions: Int[Tensor, "#batch k"]
    items: Int[Tensor, " k"]


class Grades(NamedTuple):
    """Whether each episode's whole greedy answer is right, and the right one's log probability."""

    is_right: Float[Tensor, " batch"]
    log_prob: Float[Tensor, " batch"]


class Shortcut(Protocol):
    """Runs some episodes again from a site, and recomputes only what the site can change."""

    @property
    def sites(self) -> Collection[Site]:
        """Those of the sites asked for that it serves, alone or in any joint of them."""

    def skips_context(self, site: AnySite) -> bool:
        """Whether only a few tokens are recomputed, so that many episodes can share a pass."""

    def record(self, batch: Episodes, rows: Rows) -> Answers:
        """An ordinary pass over these rows, of which it keeps what `resume` needs."""

    def verify(self, answers: Answers) -> None:
        """Stop serving any site from which the first rows do not get these answers again."""

    def resume(self, site: AnySite, rows: Int[Tensor, " batch"]) -> Answers:
        """The answers for recorded rows, under whatever hook is now at the site."""


class Batch(ABC):
    """What `Model.prepare` returns."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes = episodes

    @property
    @abstractmethod
    def has_fixed_layout(self) -> bool:
        """Whether a token index means the same in every episode of this length."""

    @abstractmethod
    def tokens(self) -> Any:
        """The model's input, which holds no query label."""

    @abstractmethod
    def episodes_per_pass(self, most: int) -> int:
        """How many of these to run at once."""

    def passes(self, most: int) -> Sequence[Rows]:
        """The episodes of each pass."""
        rows: Sequence[Rows] = torch.arange(len(self.episodes)).split(self.episodes_per_pass(most))
        return rows

    def recordings(self, most: int) -> Sequence[Rows]:
        """Groups of episodes that a shortcut can keep in a modest amount of memory."""
        rows: Sequence[Rows] = torch.arange(len(self.episodes)).split(most)
        return rows

    def part(self, rows: Rows, *, to_grade: bool) -> "Batch | None":
        """Some of the episodes, if that is cheaper than preparing them anew."""
        return None

    @property
    def can_grade(self) -> bool:
        """Whether the model writes its answers as free text."""
        return False

    def grade(
        self,
        labels: Int[Tensor, " batch"],
        under: Callable[[Rows], AbstractContextManager[None]],
        shortcut: Shortcut | None = None,
        site: AnySite | None = None,
    ) -> Grades:
        """For one query an episode. `under` is around each pass, and may hook only this site."""
        raise NotImplementedError

    @abstractmethod
    def shortcut(self, sites: Sequence[Site]) -> Shortcut | None:
        """A way to resume from some of these sites, if there is a sound one."""

    @abstractmethod
    def locate(self, site: Site) -> Location:
        """A site's tokens."""


class Roles(ABC):
    """Which tokens stand where. A pass knows this even if it was given bare tokens."""

    def locate(self, site: Site) -> Location:
        position = self._natural(site.hook) if site.position is None else site.position
        if position == LAST_EXAMPLE:
            found = self._of_last_example(site.hook)
        elif isinstance(position, str):
            found = self._at_role(site.hook, position)
        else:
            indices = position if isinstance(position, tuple) else (position,)
            found = side_by_side([self._at_index(site.hook, index) for index in indices])
        return Location(replace(site, position=position), *found)

    def _of_last_example(self, hook: str) -> Found:
        found: list[Found] = []
        for role in ("x", "y"):
            with suppress(NoSuchRoleError):  # one is enough
                positions, items = self._at_role(hook, role)
                last = items == items.max()
                if not (found and torch.equal(found[0][0], positions[:, last])):
                    found.append((positions[:, last], items[last]))
        if not found:
            raise NoSuchRoleError(f"No token of {hook} is known to be an example's x or y.")
        with suppress(NoSuchRoleError):
            positions, items = self._at_role(hook, SEPARATOR)
            last = items == found[0][1][0]
            found.append((positions[:, last], items[last]))
        return side_by_side(found)

    @abstractmethod
    def _natural(self, hook: str) -> str:
        """The role that a site without a position means."""

    @abstractmethod
    def _at_role(self, hook: str, role: str) -> Found:
        """It raises `NoSuchRoleError` unless there is such a token."""

    @abstractmethod
    def _at_index(self, hook: str, index: int) -> Found: ...


def side_by_side(found: Sequence[Found]) -> Found:
    n_rows = max(len(positions) for positions, _ in found)
    positions = torch.cat([each.expand(n_rows, -1) for each, _ in found], dim=1)
    return positions, torch.cat([items for _, items in found])
