"""Episodes as one model takes them: their tokens, the tokens' roles, and how to run them again."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.site import Site

NO_ITEM = -1

Answers = Float[Tensor, "batch n_query d_out"]
Found = tuple[Int[Tensor, "#batch k"], Int[Tensor, " k"]]
"""Some tokens' positions and items, as in `Location`."""


class NoSuchRoleError(ValueError):
    """A hook point has no token of the role asked for."""


class Location(NamedTuple):
    """The tokens that a site means.

    Attributes:
        site: The site, with the natural position filled in.
        positions: Indices into the hook's position axis. One row serves every episode.
        items: The example that each position belongs to, counting the context and then the
            queries, or `NO_ITEM`.
    """

    site: Site
    positions: Int[Tensor, "#batch k"]
    items: Int[Tensor, " k"]


class Shortcut(Protocol):
    """Runs some episodes again from a site, and recomputes only what the site can change."""

    @property
    def sites(self) -> Collection[Site]:
        """Those of the sites asked for that it serves."""

    def skips_context(self, site: Site) -> bool:
        """Whether only a few tokens are recomputed, so that many episodes can share a pass."""

    def record(self, batch: Episodes, rows: slice) -> Answers:
        """An ordinary pass over these rows, of which it keeps what `resume` needs."""

    def verify(self, answers: Answers) -> None:
        """Stop serving any site from which the first rows do not get these answers again."""

    def resume(self, site: Site, rows: Int[Tensor, " batch"]) -> Answers:
        """The answers for recorded rows, under whatever hook is now at the site."""


class Batch(ABC):
    """What `Model.prepare` returns."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes = episodes

    @abstractmethod
    def tokens(self) -> Any:
        """The model's input, which holds no query label."""

    @abstractmethod
    def episodes_per_pass(self, most: int) -> int:
        """How many of these to run at once. With a user's hook on the model, `most`."""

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
        if isinstance(position, str):
            return Location(replace(site, position=position), *self._at_role(site.hook, position))
        return Location(site, *self._at_index(site.hook, position))

    @abstractmethod
    def _natural(self, hook: str) -> str:
        """The role that a site without a position means."""

    @abstractmethod
    def _at_role(self, hook: str, role: str) -> Found:
        """It raises `NoSuchRoleError` unless there is such a token."""

    @abstractmethod
    def _at_index(self, hook: str, index: int) -> Found: ...
