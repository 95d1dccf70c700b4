"""Running episodes under each of many interventions, a part of the episodes at a time."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, Self, TypeVar

from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.passes import Gathered, Hook
from factorlens.analysis.rerunning.reruns import Reruns
from factorlens.core.batch import Answers, Labels, Rows
from factorlens.core.episodes import Episodes
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite
from factorlens.core.task import Task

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
    reruns: Reruns

    def answers(self) -> Answers:
        rows, change, reruns = self
        if change is None:
            return reruns.unchanged
        return reruns.under(change.site, lambda some: change.hook_for(rows[some]))


def gather(
    model: Model,
    task: Task,
    episodes: Episodes,
    changes: Mapping[Name, Change | None],
    keep: Callable[[ChangedRows], Float[Tensor, "row ..."]],
    *,
    to_grade: Labels | None = None,
) -> dict[Name, Float[Tensor, "batch ..."]]:
    """What `keep` gives for each change. Nothing else of an earlier part stays in memory.

    With whole answers to grade, the answers that `keep` gets are their `Grades`.
    """
    prepared, sites = model.prepare(episodes), [each.site for each in changes.values() if each]
    if to_grade is not None:
        prepared = prepared.graded(to_grade, to_grade)
    kept = {name: Gathered(len(episodes)) for name in changes}
    with progress_bar("Scoring", len(episodes) * len(changes), "answer") as advance:
        for rows in prepared.recordings(_MOST_RECORDED):
            part = prepared.part(rows) or model.prepare(episodes[rows])
            reruns = None  # which frees the last part's
            reruns = Reruns(model, task, part.episodes, sites, prepared=part)
            for name, change in changes.items():
                kept[name].put(rows, keep(ChangedRows(rows, change, reruns)))
                advance(len(rows))
    return {name: each.values for name, each in kept.items()}
