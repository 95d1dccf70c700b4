"""Running the same episodes many times, under a hook at one site or another."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from factorlens.analysis.answers import Answers
from factorlens.analysis.passes import (
    BATCH_SIZE,
    Activation,
    Gathered,
    Hook,
    Reader,
    Vectors,
    check_answers,
    hooked,
    in_passes,
    join,
    together,
    unjoin,
    with_vectors,
)
from factorlens.core.batch import Batch, Grades, Rows
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import (
    AnySite,
    Site,
    members,
    plain_sites,
)
from factorlens.core.task.base import Task


class Reruns:
    """One pass now, after which a model with a shortcut starts again at the site.

    It holds while the model's weights, hooks and ablation stay as they are.

    Attributes:
        unchanged: The answers with no intervention.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        episodes: Episodes,
        sites: Sequence[AnySite],
        *,
        read: bool = False,
        resumable: bool = True,
        prepared: Batch | None = None,
    ) -> None:
        self.model, self._task, self._episodes = model, task, episodes
        self._prepared = prepared = prepared or model.prepare(episodes)
        plain = plain_sites(sites)
        self._per_pass = prepared.episodes_per_pass(BATCH_SIZE)
        self._shortcut = shortcut = prepared.shortcut(plain) if plain and resumable else None
        reader, answers = (
            Reader(model, len(episodes), plain if read else ()),
            Gathered(len(episodes)),
        )
        with in_passes(prepared) as passes:
            for rows, batch in passes:
                with reader.reading(rows):
                    own = model.predict(batch) if shortcut is None else shortcut.record(batch, rows)
                answers.put(rows, own)
        self._vectors = reader.vectors
        self.unchanged = check_answers(task, answers.values)
        if shortcut is not None:
            shortcut.verify(self.unchanged[:2])

    def vectors(self, site: AnySite) -> Vectors:
        """With `read`, those of a site, or of any joint of the sites."""
        return join([self._vectors[each] for each in members(site)])

    def patched(self, site: AnySite, vectors: Vectors, rows: Rows) -> Answers:
        """With `read`, some rows' answers when their vectors at the site are these, beside them."""
        sites = members(site)
        parts = unjoin(vectors, [self._vectors[each] for each in sites])

        def patch(at: Site, new: Vectors, activation: Activation, hook: object) -> Activation:
            return with_vectors(self.model, at, activation, new)

        def hook_for(part: slice) -> Hook:
            pairs = zip(sites, parts, strict=True)
            return together([(at.hook, partial(patch, at, new[part])) for at, new in pairs])

        return self.run(site, rows, hook_for).to(vectors.device)

    def with_vectors(self, site: AnySite, vectors: Vectors) -> Answers:
        """`patched`, for every episode."""
        return check_answers(self._task, self.patched(site, vectors, torch.arange(len(vectors))))

    def run(self, site: AnySite, rows: Rows, hook_for: Callable[[slice], Hook]) -> Answers:
        """Some rows' answers, on the device. `hook_for` gets a pass's part of `rows`.

        The hook must be at this site, and find its tokens with `read` and `write`.
        """
        shortcut = self._shortcut
        if shortcut and not all(each in shortcut.sites for each in members(site)):
            shortcut = None
        size = BATCH_SIZE if shortcut and shortcut.skips_context(site) else self._per_pass
        parts = []
        for part in (slice(start, start + size) for start in range(0, len(rows), size)):
            with hooked(self.model, [hook_for(part)]):
                if shortcut:
                    parts.append(shortcut.resume(site, rows[part]))
                else:
                    parts.append(self.model.predict(self._episodes[rows[part]]))
        return torch.cat(parts).float()

    def grades(
        self,
        labels: Int[Tensor, " batch"],
        site: AnySite | None,
        hooks_for: Callable[[Rows], Sequence[Hook]],
    ) -> Grades:
        """Of every episode's whole answer, under hooks at this site."""
        return self._prepared.grade(
            labels, lambda rows: hooked(self.model, hooks_for(rows)), self._shortcut, site
        )

    def under(self, site: AnySite, hook_for: Callable[[slice], Hook]) -> Answers:
        """Every episode's answers."""
        return check_answers(
            self._task, self.run(site, torch.arange(len(self._episodes)), hook_for).cpu()
        )
