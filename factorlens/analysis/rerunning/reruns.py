"""Running the same episodes many times, under a hook at one site or another."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch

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
from factorlens.core.batch import Answers, Batch, GradedBatch, Rows
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import (
    AnySite,
    Site,
    members,
    plain_sites,
)
from factorlens.core.task import Task

Part = slice | Rows


class Reruns:
    """One pass now, after which a model with a shortcut starts again at the site.

    It holds while the model's weights, hooks and ablation stay as they are. If it is given a
    `GradedBatch`, all its answers are `Grades`.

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
        self._graded = prepared if isinstance(prepared, GradedBatch) else None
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
                    own = shortcut.record(batch, rows) if shortcut else self._whole_pass(rows)
                answers.put(rows, own)
        self._vectors = reader.vectors
        self.unchanged = self._checked(answers.values)
        if shortcut is not None:
            shortcut.verify(self.unchanged[:2])
        self.unchanged = self._settled(self.unchanged, None, self._all_rows, None)

    def vectors(self, site: AnySite) -> Vectors:
        """With `read`, those of a site, or of any joint of the sites."""
        return join([self._vectors[each] for each in members(site)])

    def resumes_from(self, site: AnySite) -> bool:
        return self._shortcut is not None and set(members(site)) <= set(self._shortcut.sites)

    def patched(
        self, site: AnySite, vectors: Vectors, rows: Rows, *, settle: bool = True
    ) -> Answers:
        """With `read`, some rows' answers when their vectors at the site are these, beside them."""
        sites = members(site)
        parts = unjoin(vectors, [self._vectors[each] for each in sites])

        def patch(at: Site, new: Vectors, activation: Activation, hook: object) -> Activation:
            return with_vectors(self.model, at, activation, new)

        def hook_for(part: Part) -> Hook:
            pairs = zip(sites, parts, strict=True)
            return together([(at.hook, partial(patch, at, new[part])) for at, new in pairs])

        return self.run(site, rows, hook_for, settle=settle).to(vectors.device)

    def with_vectors(self, site: AnySite, vectors: Vectors, *, settle: bool = True) -> Answers:
        """`patched`, for every episode."""
        return self._checked(self.patched(site, vectors, self._all_rows, settle=settle))

    def run(
        self, site: AnySite, rows: Rows, hook_for: Callable[[Part], Hook], *, settle: bool = True
    ) -> Answers:
        """Some rows' answers, on the device. `hook_for` gets a pass's part of `rows`.

        The hook must be at this site, and find its tokens with `read` and `write`. Whoever needs
        only the probabilities of whole answers saves some passes with `settle=False`.
        """
        shortcut = self._shortcut if self.resumes_from(site) else None
        is_short = bool(shortcut and shortcut.skips_context(site))

        def one_pass(part: Part) -> Answers:
            with hooked(self.model, [hook_for(part)]):
                return (
                    shortcut.resume(site, rows[part]) if shortcut else self._whole_pass(rows[part])
                )

        if self._graded and is_short:
            parts = self._graded.of_like_answers(rows, BATCH_SIZE)
            answers = torch.cat(list(map(one_pass, parts)))[
                torch.cat(list(parts)).argsort()
            ].float()
        else:
            size = max(BATCH_SIZE, self._per_pass) if is_short else self._per_pass
            slices = (slice(start, start + size) for start in range(0, len(rows), size))
            answers = torch.cat(list(map(one_pass, slices))).float()
        return self._settled(answers, site, rows, hook_for) if settle else answers

    def under(self, site: AnySite, hook_for: Callable[[Part], Hook]) -> Answers:
        """Every episode's answers."""
        return self._checked(self.run(site, self._all_rows, hook_for).cpu())

    @property
    def _all_rows(self) -> Rows:
        return torch.arange(len(self._episodes))

    def _whole_pass(self, rows: Rows) -> Answers:
        if self._graded:
            return self._graded.answers(rows)
        return self.model.predict(self._episodes[rows])

    def _settled(
        self,
        answers: Answers,
        site: AnySite | None,
        rows: Rows,
        hook_for: Callable[[Part], Hook] | None,
    ) -> Answers:
        if self._graded is None:
            return answers

        def under(part: Rows) -> AbstractContextManager[None]:
            return hooked(self.model, [hook_for(part)] if hook_for else [])

        return self._graded.settled(answers, rows, under, self._shortcut, site)

    def _checked(self, answers: Answers) -> Answers:
        if self._graded and not answers.isnan().any():
            return answers
        if self._graded:
            raise ValueError("The model predicts NaN. Check its weights and any hooks on it.")
        return check_answers(self._task, answers)
