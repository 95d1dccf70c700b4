"""Episodes as one model takes them: their tokens, the tokens' roles, and how to run them again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.site import LAST_EXAMPLE, SEPARATOR, AnySite, Site

NO_ITEM = -1
FREE_TEXT = -2
UNSETTLED = 0.5

_FINDINGS = ContextVar[WeakKeyDictionary[object, set[Hashable]] | None]("findings", default=None)

Rows = Int[Tensor, " batch"]
Labels = Int[Tensor, "batch n_query"]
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
    """What a model makes of whole answers. Stacked on a last axis, they stand in for `Answers`.

    Attributes:
        is_right: Whether greedy generation gives the wanted answer and ends it, or `UNSETTLED`.
        log_prob: Of the wanted answer's tokens.
        log_prob_ended: Of those and then an end.
        rival_prob: Of the rival answer, up to the first token that tells it from the wanted one.
    """

    is_right: Float[Tensor, "batch n_query"]
    log_prob: Float[Tensor, "batch n_query"]
    log_prob_ended: Float[Tensor, "batch n_query"]
    rival_prob: Float[Tensor, "batch n_query"]

    @classmethod
    def of(cls, answers: Answers) -> Self:
        return cls(*answers.unbind(-1))


class Start(NamedTuple):
    """Where a pass starts again: at this block, with each row's last tokens or with all."""

    block: int
    n_last: int | None = None


class Shortcut(Protocol):
    """Runs some episodes again from a site, and recomputes only what the site can change."""

    @property
    def sites(self) -> Collection[Site]:
        """Those of the sites asked for that it serves, alone or in any joint of them."""

    def start(self, site: AnySite) -> Start:
        """A pass from there also serves any site that starts later and has as many tokens."""

    def works_from(self, site: AnySite) -> bool:
        """Ask just before resuming there, and before adding hooks, since it may run a trial."""

    def skips_context(self, site: AnySite) -> bool:
        """Whether only a few tokens are recomputed, so that many episodes can share a pass."""

    def record(self, batch: Episodes, rows: Rows) -> Answers:
        """An ordinary pass over these rows, of which it keeps what `resume` needs."""

    def verify(self, answers: Answers) -> None:
        """Stop serving any site from which the first rows do not get these answers again."""

    def resume(self, site: AnySite, rows: Int[Tensor, " batch"]) -> Answers:
        """The answers for recorded rows, which may repeat, under the hooks now at the site."""


Splice = Callable[[Sequence[Site]], Answers | None]
"""The answers when every token in these sites' roles has another episode's activation.

It gives `None` where the sites' own tokens are all that there are.
"""


class Batch(ABC):
    """What `Model.prepare` returns.

    Attributes:
        has_fixed_layout: Whether a token index means the same in every episode of this length.
        can_grade: Whether the model writes its answers as free text.
    """

    episodes: Episodes
    has_fixed_layout: bool
    can_grade = False

    @abstractmethod
    def tokens(self) -> Any:
        """The model's input, which holds no query label."""

    @abstractmethod
    def answers(self, rows: Rows) -> Answers:
        """One whole pass over these rows, which may repeat, under the hooks now on the model."""

    def among_labels(self) -> Self:
        """From now on, its logits may lack a constant for each answer, if that saves work."""
        return self

    @abstractmethod
    def episodes_per_pass(self, most: int) -> int:
        """How many of these to run at once. A GPU may need more than `most` to be kept busy."""

    def rows_per_short_pass(self, most: int, n_last: int) -> int:
        """The same, where only so many of each row's last tokens run."""
        return max(most, self.episodes_per_pass(most))

    def passes(self, most: int) -> Sequence[Rows]:
        """The episodes of each pass."""
        rows: Sequence[Rows] = torch.arange(len(self.episodes)).split(self.episodes_per_pass(most))
        return rows

    def recordings(self, most: int) -> Sequence[Rows]:
        """Groups of episodes that a shortcut can keep in a modest amount of memory."""
        rows: Sequence[Rows] = torch.arange(len(self.episodes)).split(most)
        return rows

    def part(self, rows: Rows) -> "Batch | None":
        """Some of the episodes, if that is cheaper than preparing them anew."""
        return None

    def graded(self, wanted: Labels, rivals: Labels) -> "GradedBatch":
        """If it can grade, the same episodes with these answers to score."""
        raise NotImplementedError

    def splice(self, other: Self) -> Splice | None:
        """If inputs or answers can have several tokens, a way to take those from other episodes."""
        return None

    @abstractmethod
    def shortcut(self, sites: Sequence[Site]) -> Shortcut | None:
        """A way to resume from some of these sites, if there is a sound one."""

    @abstractmethod
    def locate(self, site: Site) -> Location:
        """A site's tokens."""


class GradedBatch(Batch):
    """Its passes, and its shortcut's, show the model the wanted answers and give their `Grades`."""

    @abstractmethod
    def of_like_answers(self, rows: Rows, most: int) -> Sequence[Rows]:
        """Indices into `rows`, in groups with little padding, for passes that skip the context."""

    @abstractmethod
    def settled(
        self,
        answers: Answers,
        rows: Rows,
        under: Callable[[Rows], AbstractContextManager[None]],
        shortcut: Shortcut | None,
        site: AnySite | None,
    ) -> Answers:
        """Where the model left the wanted tokens and may still be right, let it go on.

        `under` is around each pass. It gets indices into `rows`, and may hook only this site.
        """


@contextmanager
def keeping_findings() -> Iterator[None]:
    """Around one analysis, during which no model is rebuilt."""
    outer = _FINDINGS.get()
    token = _FINDINGS.set(WeakKeyDictionary() if outer is None else outer)
    try:
        yield
    finally:
        _FINDINGS.reset(token)


def findings(model: object) -> set[Hashable]:
    """What this analysis's passes have shown of the model so far, and need not show again."""
    kept = _FINDINGS.get()
    return set() if kept is None else kept.setdefault(model, set())


def as_slice(rising: Rows) -> Rows | slice:
    """Where they are consecutive. That copies nothing, and a CUDA graph can replay it."""
    first, last = int(rising[0]), int(rising[-1])
    return slice(first, last + 1) if last - first + 1 == len(rising) else rising


def locate_by(
    site: Site, natural: str, at_role: Callable[[str], Found], at_index: Callable[[int], Found]
) -> Location:
    """`at_role` raises `NoSuchRoleError` unless there is such a token."""
    position = natural if site.position is None else site.position
    if position == LAST_EXAMPLE:
        found = _of_last_example(site.hook, at_role)
    elif isinstance(position, str):
        found = [at_role(position)]
    else:
        found = list(map(at_index, position if isinstance(position, tuple) else (position,)))
    if len(found) == 1:
        return Location(replace(site, position=position), *found[0])
    n_rows = max(len(positions) for positions, _ in found)
    positions = torch.cat([each.expand(n_rows, -1) for each, _ in found], dim=1)
    return Location(replace(site, position=position), positions, torch.cat([i for _, i in found]))


def locate_in_row(site: Site, roles: Mapping[str, Sequence[int]], items: Sequence[int]) -> Location:
    """Where all episodes are laid out alike. The natural role comes first."""

    def at_role(role: str) -> Found:
        if not (positions := list(roles.get(role, ()))):
            raise NoSuchRoleError(
                f"In this model, {site.hook} has no {role!r} token. Use one of the roles "
                f"{[name for name, tokens in roles.items() if tokens]}, or a token index."
            )
        return torch.tensor([positions]), torch.tensor([items[index] for index in positions])

    def at_index(index: int) -> Found:
        if not -len(items) <= index < len(items):
            raise NoSuchPositionError(
                f"Position {index} is out of range: {site.hook} has {len(items)} here."
            )
        return torch.tensor([[index % len(items)]]), torch.tensor([items[index]])

    return locate_by(site, next(iter(roles)), at_role, at_index)


def _of_last_example(hook: str, at_role: Callable[[str], Found]) -> list[Found]:
    found: list[Found] = []
    for role in ("x", "y"):
        with suppress(NoSuchRoleError):  # one is enough
            positions, items = at_role(role)
            last = items == items.max()
            if not (found and torch.equal(found[0][0], positions[:, last])):
                found.append((positions[:, last], items[last]))
    if not found:
        raise NoSuchRoleError(f"No token of {hook} is known to be an example's x or y.")
    with suppress(NoSuchRoleError):
        positions, items = at_role(SEPARATOR)
        last = items == found[0][1][0]
        found.append((positions[:, last], items[last]))
    return found
