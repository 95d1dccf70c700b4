"""A place in a model: a hook point, token positions, and perhaps one head. Or several as one."""

import numbers
import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from factorlens.core.checks import check_count, check_name, listed

ROLES = ("query", "readout", "x", "y")
LAST_EXAMPLE, SEPARATOR, ALL_TOKENS = "last_example", "separator", "all"

_MOST_INDICES_SHOWN = 4
_MOST_POSITIONS = 2**20

Position = int | str | tuple[int, ...] | None


@dataclass(frozen=True)
class Site:
    """Where to read or write activations.

    Attributes:
        hook: A hook point's full name.
        position: A token index, a tuple of them, or a role: `"query"`, `"readout"`, the context's
            `"x"` or `"y"` tokens, those of its `"last_example"`, a prompt's `"separator"` tokens,
            or `"all"` of a token sequence. `None` takes the natural one. A probe treats several
            positions as separate samples, and an intervention patches them all.
        head: One head, at hooks that have a head axis. Without it the heads are concatenated.
    """

    hook: str
    position: Position = None
    _: KW_ONLY
    head: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.hook, str):
            raise TypeError(f"A site needs a hook's name as a string, got {self.hook!r}.")
        if isinstance(self.position, numbers.Integral):
            object.__setattr__(self, "position", int(self.position))
        elif isinstance(self.position, tuple | list | range):
            given = listed("position", self.position, at_most=_MOST_POSITIONS)
            whole = tuple(int(each) for each in given if isinstance(each, numbers.Integral))
            if not whole or len(set(whole)) < len(given):
                raise ValueError(f"Several positions must be distinct token indices, got {given}.")
            object.__setattr__(self, "position", whole)
        elif self.position is not None:
            check_name("role", self.position, (*ROLES, LAST_EXAMPLE, SEPARATOR, ALL_TOKENS))
        if self.head is not None:
            object.__setattr__(self, "head", check_count("head", self.head, at_least=0))

    @property
    def layer(self) -> int | None:
        """The block's number, if the hook is in `blocks`."""
        match = re.match(r"blocks\.(\d+)\.", self.hook)
        return int(match[1]) if match else None

    def __str__(self) -> str:
        head, position = "" if self.head is None else f" head {self.head}", self.position
        if isinstance(position, tuple):
            is_long = len(position) > _MOST_INDICES_SHOWN
            shown = [*position[:2], "...", position[-1]] if is_long else position
            position = ", ".join(map(str, shown))
        return self.hook + head + ("" if position is None else f" @ {position}")


@dataclass(frozen=True, init=False)
class Joint:
    """Several sites as one.

    A probe or a subspace sees their vectors end to end: position by position if all have as many
    positions, and otherwise as one vector for each episode. An intervention changes them together.

    Attributes:
        sites: Given as sites or hook names.
    """

    sites: tuple[Site, ...]

    def __init__(self, sites: Iterable["str | Site | Joint"]) -> None:
        if isinstance(sites, str) or not isinstance(sites, Iterable):
            raise TypeError(f"Joint takes a list of sites or hook names, got {sites!r}.")
        found = plain_sites(map(as_site, listed("A Joint", sites)))
        if not found:
            raise ValueError("A Joint needs at least one site.")
        object.__setattr__(self, "sites", tuple(found))

    @property
    def hook(self) -> str:
        """The hooks' names, with " + " between them."""
        return " + ".join(dict.fromkeys(site.hook for site in self.sites))

    @property
    def layer(self) -> int | None:
        """The block's number, if all the sites are in one."""
        layers = {site.layer for site in self.sites}
        return layers.pop() if len(layers) == 1 else None

    def __str__(self) -> str:
        return " + ".join(map(str, self.sites))


AnySite = Site | Joint
Sites = str | AnySite | Iterable[str | AnySite] | None


def as_site(site: str | AnySite) -> AnySite:
    return site if isinstance(site, Site | Joint) else Site(site)


def list_sites(sites: str | AnySite | Iterable[str | AnySite]) -> list[AnySite]:
    given = [sites] if isinstance(sites, str | Site | Joint) else listed("sites", sites)
    if not given:
        raise ValueError("sites is empty. Name at least one, or pass None for every layer.")
    return [as_site(site) for site in given]


def members(site: AnySite) -> tuple[Site, ...]:
    return site.sites if isinstance(site, Joint) else (site,)


def joined(sites: Sequence[Site]) -> AnySite:
    return sites[0] if len(sites) == 1 else Joint(sites)


def plain_sites(sites: Iterable[AnySite]) -> list[Site]:
    """Each once, with every joint taken apart."""
    return list(dict.fromkeys(member for site in sites for member in members(site)))


def at_position(site: AnySite, position: Position) -> AnySite:
    """With this position wherever there is none."""
    if isinstance(site, Joint):
        return Joint(at_position(each, position) for each in site.sites)
    return replace(site, position=position) if site.position is None else site


def as_code(site: AnySite) -> str:
    if isinstance(site, Joint):
        return f"fl.Joint([{', '.join(map(as_code, site.sites))}])"
    return f"fl.{site!r}"
