"""Scoring a model's answers by one metric, as they are or under each of many interventions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.answers import (
    ContextFree,
    outcome_of,
    standard_score,
    units_of,
    writes_text,
)
from factorlens.analysis.plan import Plan
from factorlens.analysis.rerunning.changes import Change, ChangedRows, Name, gather
from factorlens.analysis.scoring import (
    Estimate,
    Metric,
    Outcome,
    choose_metric,
    measure,
    metric_name,
    point_score,
)
from factorlens.core.batch import Answers, Grades, Rows
from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.task import Task, leads

Scores = Float[Tensor, "batch n_query"]

TEXT_METRICS = ("accuracy", "first_token", "log_prob", "among_labels")

_GRADED = ("accuracy", "log_prob")
_SCORED_AT_ONCE = 1024


@dataclass(frozen=True)
class Judge:
    """One metric, for one task and one kind of model.

    Attributes:
        is_text: Whether the model writes free answers, which have metrics of their own.
        keeps_answers: Whether outcomes must hold them, also where the metric needs only scores.
    """

    task: Task
    metric: Metric
    is_text: bool
    keeps_answers: bool = False

    @classmethod
    def of(cls, model: Model, plan: Plan, metric: Metric | None) -> Self:
        task = plan.task
        is_text = writes_text(model, plan)
        if not is_text or callable(metric):
            return cls(task, choose_metric("evaluate", task.y, metric), is_text)
        check_name("metric for a language model's answers", metric or "accuracy", TEXT_METRICS)
        return cls(task, metric or "accuracy", is_text)

    def for_choosing(self, model: Model, plan: Plan, select_by: Metric | None) -> Self:
        """The one that picks a site. Free answers go by the reported metric, if it has a name."""
        if select_by is None and self._is_of_text:
            return self
        return self.of(model, plan, select_by)

    @property
    def name(self) -> str:
        return metric_name(self.metric)

    @property
    def labels(self) -> dict[str, str]:
        """What tables call some controls."""
        return {"context_free": "no examples"} if self.is_text else {}

    def estimate(self, outcome: Outcome) -> Estimate:
        return measure(self.metric, outcome)

    def score(self, outcome: Outcome) -> float:
        return point_score(self.metric, outcome)

    def unchanged(self, model: Model, episodes: Episodes) -> Outcome:
        return self.under(model, episodes, {None: None})[None]

    def context_free(self, model: Model, episodes: Episodes, baseline: ContextFree) -> Outcome:
        """For free answers, the model's own with no examples."""
        if not self.is_text:
            outcome = self.given(baseline, episodes)
            assert outcome is not None
            return outcome
        return self.without_context(model, episodes, {None: None})[None]

    def without_context(
        self, model: Model, episodes: Episodes, changes: Mapping[Name, Change | None]
    ) -> dict[Name, Outcome]:
        """`under`, for the queries alone. A question that comes several times runs once."""
        bare = episodes.without_context()
        if not self._is_of_text:
            return self.under(model, bare, changes)
        distinct, copies = _distinct(bare)
        return {
            name: self._of_scores(own.scores.unflatten(0, (len(distinct), -1))[copies], episodes)
            for name, own in self.under(model, distinct, changes).items()
        }

    def given(
        self, answer: Callable[[Episodes], Answers | None], episodes: Episodes
    ) -> Outcome | None:
        """For answers that are no model's."""
        if not self._is_of_text:
            answers = answer(episodes)
            return None if answers is None else self._of_answers(answers, episodes)
        scores = []
        for part in episodes.batches(_SCORED_AT_ONCE):
            if (answers := answer(part)) is None:
                return None
            own = -self.task.y.loss(answers, part.y_query)
            scores.append(own if self.metric == "log_prob" else self._scores(answers, part))
        return self._of_scores(torch.cat(scores), episodes)

    def under(
        self,
        model: Model,
        base: Episodes,
        changes: Mapping[Name, Change | None],
        target: Episodes | None = None,
    ) -> dict[Name, Outcome]:
        """The base's answers under each change, scored against the target's or its own."""
        wanted = base if target is None else target

        def keep(rerun: ChangedRows) -> Tensor:
            answers = rerun.answers()
            if self._is_graded:
                grades = Grades.of(answers)
                return grades.is_right if self.metric == "accuracy" else grades.log_prob
            return self._scores(answers, wanted[rerun.rows]) if self._needs_only_scores else answers

        to_grade = wanted.y_query if self._is_graded else None
        kept = gather(model, self.task, base, changes, keep, to_grade=to_grade)
        finish = self._of_scores if self._needs_only_scores else self._of_answers
        return {name: finish(each, wanted) for name, each in kept.items()}

    @property
    def _is_of_text(self) -> bool:
        return self.is_text and isinstance(self.metric, str)

    @property
    def _is_graded(self) -> bool:
        return self.is_text and self.metric in _GRADED

    @property
    def _needs_only_scores(self) -> bool:
        is_accuracy = self.metric == self.task.y.metric == "accuracy"
        return self._is_of_text or (is_accuracy and not self.keeps_answers)

    def _scores(self, answers: Answers, episodes: Episodes) -> Scores:
        if self.metric == "among_labels":
            return leads(answers, episodes)
        return standard_score(self.task, answers, episodes)

    def _of_answers(self, answers: Answers, episodes: Episodes) -> Outcome:
        return outcome_of(self.task, answers, episodes)

    def _of_scores(self, scores: Scores, episodes: Episodes) -> Outcome:
        nothing, targets = torch.empty(scores.numel(), 0), episodes.y_query.flatten(0, 1)
        groups = units_of(self.task, episodes)
        return Outcome(self.task.y, nothing, targets, scores.flatten(), groups)


def _distinct(bare: Episodes) -> tuple[Episodes, Rows]:
    """Of episodes with no context: each question once, and where each episode's is among them."""
    keys = torch.cat([bare.x_query.flatten(1).double(), bare.y_query.flatten(1).double()], dim=1)
    copies = keys.unique(dim=0, return_inverse=True)[1]
    one_each = torch.zeros(int(copies.max()) + 1, dtype=torch.long)
    one_each[copies] = torch.arange(len(copies))
    return bare[one_each], copies
