"""Running episodes under each of many interventions, a part of the episodes at a time."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import NamedTuple, Self, TypeVar

from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.passes import Gathered, Hook
from factorlens.analysis.rerunning.reruns import Reruns
from factorlens.core.batch import Answers, Batch, Grades, Rows
from factorlens.core.episodes import Episodes
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite
from factorlens.core.task.base import Task

Name = TypeVar("Name", bound=Hashable)

_MOST_RECORDED = 1024


class Change(NamedTuple):
    """An intervention at one site. `hook_for` gets the rows of the episodes in a pass."""

    site: AnySite
    hook_for: Callable[[Rows], Hook]

    @classmethod
    def always(cls, site: AnySite, hook: Hook) -> Self:
        return cls(site, lambda rows: hook)


class ChangedRows(NamedTuple):
    """Some rows of the episodes, under one change or none."""

    rows: Rows
    change: Change | None
    batch: Batch
    reruns: Reruns | None

    def answers(self) -> Answers:
        rows, change, _, reruns = self
        assert reruns is not None
        if change is None:
            return reruns.unchanged
        return reruns.under(change.site, lambda some: change.hook_for(rows[some]))

    def grades(self, labels: Int[Tensor, " batch"]) -> Grades:
        rows, change, batch, reruns = self
        if reruns is None:
            return batch.grade(labels, lambda some: nullcontext())
        if change is None:
            return reruns.grades(labels, None, lambda some: [])
        return reruns.grades(labels, change.site, lambda some: [change.hook_for(rows[some])])


def gather(
    model: Model,
    task: Task,
    episodes: Episodes,
    changes: Mapping[Name, Change | None],
    keep: Callable[[ChangedRows], Float[Tensor, "row ..."]],
    *,
    to_grade: bool = False,
) -> dict[Name, Float[Tensor, "batch ..."]]:
    """What `keep` gives for each change. Nothing else of an earlier part stays in memory."""
    prepared, sites = model.prepare(episodes), [each.site for each in changes.values() if each]
    kept = {name: Gathered(len(episodes)) for name in changes}
    with progress_bar("Scoring", len(episodes) * len(changes), "answer") as advance:
        for rows in prepared.recordings(_MOST_RECORDED):
            part = prepared.part(rows, to_grade=to_grade) or model.prepare(episodes[rows])
            reruns = None  # which frees the last part's
            if sites or not to_grade:  # grading makes passes of its own
                reruns = Reruns(model, task, part.episodes, sites, prepared=part)
            for name, change in changes.items():
                kept[name].put(rows, keep(ChangedRows(rows, change, part, reruns)))
                advance(len(rows))
    return {name: each.values for name, each in kept.items()}
