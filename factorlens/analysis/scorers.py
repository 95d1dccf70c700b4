"""How a model's answers to counterfactual pairs become scores, losses and distances."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.answers import (
    answers_differ,
    outcome_of,
    standard_score,
    underlying,
    units_of,
    writes_text,
)
from factorlens.analysis.origin import FIRST_TOKENS
from factorlens.analysis.plan import Plan
from factorlens.analysis.scoring import Outcome
from factorlens.core.batch import Answers, Batch, Grades
from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.task import Counterfactuals, Task, TextTask, own_prediction
from factorlens.core.variables import Categorical, Distribution

FIRST_TOKEN = "first_token"

_IMPOSSIBLE = -1e4  # a log probability, so that no infinity is taken from another
_LEAST_PROB = 1e-6  # what 1 - p resolves in float32


@dataclass(frozen=True)
class Scorer:
    """For answers that are the model's predictions."""

    task: Task

    @property
    def origin(self) -> dict[str, str]:
        """What a result should record of it."""
        return {}

    def prepare(self, model: Model, episodes: Episodes, drawn: Counterfactuals) -> Batch:
        """Any episodes, whose answers are to be compared with those of these pairs."""
        return model.prepare(episodes)

    def outcome(self, answers: Answers, target: Episodes, unchanged: Answers) -> Outcome:
        return outcome_of(self.task, answers, target, unchanged)

    def given(self, predictions: Answers, target: Episodes, unchanged: Answers) -> Outcome:
        """`outcome`, for predictions that are no model's."""
        return self.outcome(predictions, target, unchanged)

    def loss(self, answers: Answers, target: Episodes) -> Float[Tensor, ""]:
        return self.task.loss(answers, target)

    def divergence(self, answers: Answers, wanted: Answers, target: Episodes) -> Float[Tensor, ""]:
        """A loss towards other answers of the model's."""
        y = self.task.y
        if isinstance(y, Categorical):
            got, want = (self._log_probs(each).clamp(min=_IMPOSSIBLE) for each in (answers, wanted))
            return (want.exp() * (want - got)).sum(-1).mean()
        errors = (y.to_standard(answers) - y.to_standard(wanted)).square()
        if (scored := self.task.scored_outputs(target)) is None:
            return errors.mean()
        scored = scored[:, target.n_context :]  # as an index, it would make the host wait
        return errors.where(scored, 0).sum() / scored.sum()

    def distances(self, first: Answers, second: Answers, target: Episodes) -> Float[Tensor, " n"]:
        """Squared, for each query: between values, or between probabilities."""
        if isinstance(self.task.y, Categorical):
            first, second = (self._probs(each).flatten(2) for each in (first, second))
        errors = (first.double() - second.double()).square()
        if (scored := self.task.scored_outputs(target)) is not None:
            errors = errors * scored[:, target.n_context :]
        return errors.sum(-1).flatten()

    def response(
        self, drawn: Counterfactuals, before: Answers, after: Answers
    ) -> tuple[Outcome, Outcome]:
        """What a change from base to target does for these answers, and for the right ones.

        Distributions are compared by squared distance here, since the KL between two right answers
        is infinite where one rules a token out.
        """
        task, (base, _, target) = self.task, drawn
        variable, right = task._right_answers(target)
        outcome, was = self.outcome(after, target, before), task._right_answers(base)[1]
        if isinstance(underlying(task), TextTask):  # answers with one first token are alike here
            was = was.where(own_prediction(after, base) != own_prediction(after, target), right)
        if not isinstance(variable, Distribution):
            return outcome, outcome_of(task, variable.encode(right), target, variable.encode(was))

        def distance(probabilities: Answers) -> Float[Tensor, " n"]:
            return (probabilities - right).square().sum(-1).flatten()

        whole = distance(was) * answers_differ(task, base, target).repeat_interleave(base.n_query)
        scores, unchanged = (distance(each.softmax(-1)) for each in (after, before))
        return (
            replace(outcome, scores=scores, unchanged=unchanged),
            replace(outcome, scores=distance(right), unchanged=whole),
        )

    def _probs(self, answers: Answers) -> Float[Tensor, "batch n_query ... class"]:
        return self.task.y.unflatten(answers).softmax(-1)

    def _log_probs(self, answers: Answers) -> Float[Tensor, "batch n_query ... class"]:
        return self.task.y.unflatten(answers).log_softmax(-1)


class FirstTokens(Scorer):
    """For free text, by the predictions of the answers' first tokens."""

    @property
    def origin(self) -> dict[str, str]:
        return FIRST_TOKENS


class WholeAnswers(Scorer):
    """For free text. The answers are `Grades`, of the target's answer against the base's.

    As a distribution they have three classes: the target's, the base's, and any other.
    """

    def prepare(self, model: Model, episodes: Episodes, drawn: Counterfactuals) -> Batch:
        return model.prepare(episodes).graded(drawn.target.y_query, drawn.base.y_query)

    def outcome(self, answers: Answers, target: Episodes, unchanged: Answers) -> Outcome:
        grades = Grades.of(answers)
        return self._outcome(grades.is_right, grades.log_prob, target, unchanged)

    def given(self, predictions: Answers, target: Episodes, unchanged: Answers) -> Outcome:
        log_prob = -self.task.y.loss(predictions, target.y_query)
        is_right = standard_score(self.task, predictions, target)
        return self._outcome(is_right, log_prob, target, unchanged)

    def loss(self, answers: Answers, target: Episodes) -> Float[Tensor, ""]:
        return -Grades.of(answers).log_prob_ended.mean()

    def response(
        self, drawn: Counterfactuals, before: Answers, after: Answers
    ) -> tuple[Outcome, Outcome]:
        outcome = self.outcome(after, drawn.target, before)
        was_right = (drawn.base.y_query == drawn.target.y_query).flatten().float()
        return outcome, replace(outcome, scores=torch.ones_like(was_right), unchanged=was_right)

    def _outcome(
        self,
        is_right: Float[Tensor, "batch n_query"],
        log_prob: Float[Tensor, "batch n_query"],
        target: Episodes,
        unchanged: Answers,
    ) -> Outcome:
        """Of two classes, the first of which is the right answer."""
        log_prob = log_prob.flatten()
        logits = torch.stack([log_prob, _log_of_rest(log_prob.exp())], -1)
        return Outcome(
            Categorical(2),
            logits,
            torch.zeros(len(logits), dtype=torch.long),
            is_right.flatten(),
            units_of(self.task, target),
            Grades.of(unchanged).is_right.flatten(),
        )

    def _probs(self, answers: Answers) -> Float[Tensor, "batch n_query class"]:
        return self._log_probs(answers).exp()

    def _log_probs(self, answers: Answers) -> Float[Tensor, "batch n_query class"]:
        _, _, wanted, rival = Grades.of(answers)
        of_rival = rival.clamp(min=torch.finfo(rival.dtype).tiny).log()
        return torch.stack([wanted, of_rival, _log_of_rest(wanted.exp() + rival)], -1)


def scorer_for(model: Model, plan: Plan, metric: str | None = None) -> Scorer:
    """Free text is scored whole, unless the metric is `"first_token"`."""
    if not writes_text(model, plan):
        if metric is not None:
            raise ValueError(
                f"metric={metric!r} is for a language model's free answers, as in text_relations. "
                f"Those of {type(underlying(plan.task)).__name__} are not that, so leave it out."
            )
        return Scorer(plan.task)
    if metric is not None:
        check_name("metric for a language model's answers", metric, ("accuracy", FIRST_TOKEN))
    return (FirstTokens if metric == FIRST_TOKEN else WholeAnswers)(plan.task)


def _log_of_rest(probs: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    return (1 - probs).clamp(min=_LEAST_PROB).log()
