"""A place in a model: a hook point, token positions, and perhaps one head."""

import numbers
import re
from dataclasses import KW_ONLY, dataclass

from factorlens.core.checks import check_count, check_name

ROLES = ("query", "readout", "x", "y")


@dataclass(frozen=True)
class Site:
    """Where to read or write activations.

    Attributes:
        hook: A hook point's full name.
        position: A token index, or a role: `"query"`, `"readout"`, or the context's `"x"` or
            `"y"` tokens. `None` takes the natural one. A probe treats a role's positions as
            separate samples, and an intervention patches them all.
        head: One head, at hooks that have a head axis. Without it the heads are concatenated.
    """

    hook: str
    position: int | str | None = None
    _: KW_ONLY
    head: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.hook, str):
            raise TypeError(f"A site needs a hook's name as a string, got {self.hook!r}.")
        if isinstance(self.position, numbers.Integral):
            object.__setattr__(self, "position", int(self.position))
        elif self.position is not None:
            check_name("role", self.position, ROLES)
        if self.head is not None:
            object.__setattr__(self, "head", check_count("head", self.head, at_least=0))

    @property
    def layer(self) -> int | None:
        """The block's number, if the hook is in `blocks`."""
        match = re.match(r"blocks\.(\d+)\.", self.hook)
        return int(match[1]) if match else None

    def __str__(self) -> str:
        head = "" if self.head is None else f" head {self.head}"
        return self.hook + head + ("" if self.position is None else f" @ {self.position}")
