"""The one form of edit, and the hooks that make edits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.hooks import Hook, hooked, in_float64, join, unjoin
from factorlens.analysis.engine.positions import Activation, Vectors, index_of
from factorlens.analysis.engine.saving import Savable
from factorlens.core.batch import Rows
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite, Site, members, plain_sites


@dataclass(frozen=True, eq=False)
class Edit(Savable):
    """The site's activation `a` becomes `a + (value - a @ reader) @ writer.T`.

    Attributes:
        value: For every episode and position alike, or for each. `of_rows` deals fewer rows than
            there are episodes out to them in turn.
        reader: With `writer`, it is `None` for the whole activation. A subspace is edited in
            float64, so that no trace of what was there is left to decode.
        adds: Nothing is read, so the value is added to the whole activation.
    """

    site: AnySite
    value: Float[Tensor, "#batch #k width"]
    reader: Float[Tensor, "d width"] | None = None
    writer: Float[Tensor, "d width"] | None = None
    adds: bool = False

    def __call__(self, vectors: Vectors) -> Vectors:
        self._check_fit(vectors)
        if self.reader is None or self.writer is None:
            value = self.value.to(vectors.dtype).to(vectors.device).expand_as(vectors)
            return vectors + value if self.adds else value
        precise = in_float64(vectors)
        value, reader, writer = (e.to(precise) for e in (self.value, self.reader, self.writer))
        return precise + (value - precise @ reader) @ writer.T

    def make(self, model: Model | None, activation: Activation, part: slice) -> None:
        """From inside a hook, change this part of the batch in place."""
        indices = [index_of(model, each, activation, part) for each in members(self.site)]
        own = [activation[index].flatten(2) for index in indices]
        for index, new in zip(indices, unjoin(self(join(own)), own), strict=True):
            # The type changes before the device does, which may have no float64.
            new = new.to(activation.dtype).to(activation.device)
            activation[index] = new.unflatten(2, activation.shape[len(index) :])

    def of_rows(self, rows: Rows | slice) -> Self:
        if len(self.value) == 1:
            return self
        own = rows if isinstance(rows, slice) else rows % len(self.value)
        return replace(self, value=self.value[own])

    @property
    def rank(self) -> int | None:
        return None if self.reader is None else self.reader.shape[1]

    @property
    def is_spread(self) -> bool:
        """Whether what it writes at one hook point may depend on a later one."""
        return len({each.hook for each in members(self.site)}) > 1

    def _check_fit(self, vectors: Vectors) -> None:
        d = self.value.shape[-1] if self.reader is None else len(self.reader)
        if vectors.shape[-1] != d:
            raise ValueError(
                f"The edit has {d} dimensions, but {self.site} has {vectors.shape[-1]}. Use the "
                "model and the kind of site that it was made for."
            )
        for axis, what in enumerate(("episodes", f"positions at {self.site}")):
            if self.value.shape[axis] not in (1, vectors.shape[axis]):
                raise ValueError(
                    f"The source has {self.value.shape[axis]} {what}, and the base has "
                    f"{vectors.shape[axis]}. Give the source as many, or one."
                )


Edits = Sequence[Edit]
"""One intervention. At a hook point, they are made in their order."""


def patches(site: AnySite, vectors: Vectors, like: Mapping[Site, Vectors]) -> list[Edit]:
    """Those that give a site these vectors. `like` shows how a joint's divide among its sites."""
    parts = unjoin(vectors, [like[each] for each in members(site)])
    return [Edit(each, own) for each, own in zip(members(site), parts, strict=True)]


def unspread(edits: Edits, known: Mapping[Site, Vectors]) -> list[Edit]:
    """Each joint of several hook points is edited ahead of the pass, from its known vectors."""
    ahead: dict[AnySite, Vectors] = {}
    for edit in (each for each in edits if each.is_spread):
        before = join([known[each] for each in members(edit.site)])
        ahead[edit.site] = edit(ahead.get(edit.site, before))
    kept = [each for each in edits if not each.is_spread]
    return kept + [each for site, new in ahead.items() for each in patches(site, new, known)]


def spread_sites(edits: Iterable[Edit]) -> list[Site]:
    return plain_sites(each.site for each in edits if each.is_spread)


def hooks_for(model: Model | None, stacked: Iterable[tuple[slice, Edits]]) -> list[Hook]:
    """One for each hook point, which makes every edit in its own part of the batch."""
    by_hook: dict[str, list[tuple[slice, Edit]]] = defaultdict(list)
    for part, edits in stacked:
        for edit in edits:
            by_hook[edit.site.hook].append((part, edit))

    def make(own: Sequence[tuple[slice, Edit]], activation: Activation, hook: object) -> Activation:
        activation = activation.clone()
        for part, edit in own:
            edit.make(model, activation, part)
        return activation

    return [(name, partial(make, own)) for name, own in by_hook.items()]


def editing(model: Model, edits: Edits) -> AbstractContextManager[None]:
    """While it lasts, every pass has these edits."""
    return hooked(model, hooks_for(model, [(slice(None), edits)]))
