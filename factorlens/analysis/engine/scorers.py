"""How a model's answers become outcomes, losses and distances, for each kind of answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from torch import Tensor

from factorlens.analysis.engine.edits import Edits
from factorlens.analysis.engine.hooks import underlying
from factorlens.analysis.engine.metrics import Metric, MetricOption, Outcome
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.runner import Name, run_each
from factorlens.core.batch import Answers, Batch, Grades, Rows
from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.task import Counterfactuals, Task, TextTask, leads, own_prediction
from factorlens.core.variables import Categorical, Distribution, NextToken

PerQuery = Float[Tensor, " batch*n_query"]

FIRST_TOKEN = "first_token"

_TEXT_METRICS = ("accuracy", FIRST_TOKEN, "log_prob", "among_labels")
_IMPOSSIBLE = -1e4  # a log probability, so that no infinity is taken from another
_LEAST_PROB = 1e-6  # what 1 - p resolves in float32
_ROUNDING = 1e-5
_TEXTS_AT_ONCE = 1024
_EPISODES_TO_FIT, _LEAF_SIZES = 4096, (2, 8, 32, 128)  # of the regressors that ignore the context


@dataclass(frozen=True)
class Scorer:
    """One metric on one task, for answers that are the model's predictions.

    Attributes:
        is_text: Whether the model writes free text. Its predictions are then of first tokens.
        is_shown: Whether a function of the user's gets the predictions, besides any metric.
    """

    task: Task
    metric: Metric
    is_text: bool = False
    is_shown: bool = False

    @property
    def origin(self) -> dict[str, str]:
        """What a result should record, if the metric's name does not say it."""
        is_unsaid = self.is_text and not isinstance(self, Marks | WholeAnswers)
        return {"Answers": "by their first tokens"} if is_unsaid else {}

    def prepare(self, model: Model, episodes: Episodes, target: Episodes, base: Episodes) -> Batch:
        """Any episodes, whose answers are to be held against the target's and the base's."""
        batch = model.prepare(episodes)
        is_users = callable(self.metric.given) or self.is_shown or has_own_metric(self.task)
        has_own_loss = type(underlying(self.task)).loss is not Task.loss
        return batch if is_users or has_own_loss else batch.among_labels()

    def keep(self, answers: Answers, target: Episodes) -> Answers:
        """As much of a pass's answers as `outcome` needs."""
        return answers

    def outcome(self, kept: Answers, target: Episodes, unchanged: Answers | None = None) -> Outcome:
        task, scored = self.task, self.task.scored_outputs(target)
        variable, right = task._right_answers(target)
        return Outcome(
            variable,
            kept.flatten(0, 1),
            right.flatten(0, 1),
            standard_score(task, kept, target).flatten(),
            units_of(task, target),
            None if unchanged is None else standard_score(task, unchanged, target).flatten(),
            None if scored is None else scored[:, target.n_context :].flatten(0, 1),
        )

    def unchanged(self, model: Model, episodes: Episodes) -> Outcome:
        return self.under(model, episodes, {None: ()})[None]

    def under(
        self,
        model: Model,
        base: Episodes | None,
        edits: Mapping[Name, Edits],
        target: Episodes | None = None,
    ) -> dict[Name, Outcome]:
        """The base's answers under each set of edits, scored against the target's or its own.

        With no base, the target's queries run alone, and a text that comes several times runs once.
        """
        copies: Rows | slice = slice(None)
        wanted = base if target is None else target
        assert wanted is not None
        scored = wanted
        if base is None:
            base = wanted = scored = wanted.without_context()
            if self.is_text:
                keys = [each.flatten(1).double() for each in (base.x_query, base.y_query)]
                copies = inverse = torch.cat(keys, dim=1).unique(dim=0, return_inverse=True)[1]
                base = wanted = base[one_of_each(inverse)]
        batch = self.prepare(model, base, wanted, wanted)
        kept = run_each(model, self.task, batch, edits, lambda a, rows: self.keep(a, wanted[rows]))
        return {name: self.outcome(each[copies], scored) for name, each in kept.items()}

    def given(
        self,
        answer: Callable[[Episodes], Answers | None],
        target: Episodes,
        unchanged: Answers | None = None,
    ) -> Outcome | None:
        """For predictions that are no model's, such as the task's reference's."""
        kept = []
        for part in target.batches(_TEXTS_AT_ONCE) if self.is_text else [target]:
            if (predictions := answer(part)) is None:
                return None
            if predictions.shape != (shape := (len(part), part.n_query, self.task.y.width)):
                raise ValueError(
                    f"Answers to {type(self.task).__name__} need shape {list(shape)}, with logits "
                    f"for class labels, but got {list(predictions.shape)}. Check its reference and "
                    "context_free."
                )
            kept.append(self._from_predictions(predictions, part))
        return self.outcome(torch.cat(kept), target, unchanged)

    def context_free(
        self, model: Model, target: Episodes, baseline: Callable[[Episodes], Answers]
    ) -> Outcome | None:
        """For free text, the model's own answers with no examples."""
        if self.is_text:
            return self.under(model, None, {None: ()}, target)[None]
        return self.given(baseline, target)

    def label(self, control: str) -> str | None:
        """What tables call a control, if not by its name."""
        return "no examples" if self.is_text and control == "context_free" else None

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

    def distances(self, first: Answers, second: Answers, target: Episodes) -> PerQuery:
        """Squared, for each query: between values, or between probabilities."""
        if isinstance(self.task.y, Categorical):
            first, second = (self._log_probs(each).exp().flatten(2) for each in (first, second))
        return self._summed((first.double() - second.double()).square(), target)

    def disagreements(self, first: Answers, second: Answers, target: Episodes) -> PerQuery:
        """`distances`, but for classes whether the answers differ at all.

        A flat guess lies half of the way between any two answers, and would pass for most of one.
        """
        if isinstance(self.task.y, NextToken) or not isinstance(self.task.y, Categorical):
            return self.distances(first, second, target)
        ours, theirs = (self._log_probs(each).argmax(-1).flatten(0, 1) for each in (first, second))
        return (ours != theirs).reshape(len(ours), -1).any(-1).double()

    def right_distances(self, first: Episodes, second: Episodes) -> PerQuery:
        """`distances`, between the right answers."""
        (variable, ours), (_, theirs) = map(self.task._right_answers, (first, second))
        if isinstance(variable, Categorical):
            return 2.0 * (ours != theirs).reshape(len(first) * first.n_query, -1).sum(-1).double()
        errors = (variable.encode(ours) - variable.encode(theirs)).double().square()
        return self._summed(errors, second)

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
            return outcome, self.outcome(variable.encode(right), target, variable.encode(was))

        def distance(probabilities: Answers) -> PerQuery:
            return (probabilities - right).square().sum(-1).flatten()

        whole = distance(was) * answers_differ(task, base, target).repeat_interleave(base.n_query)
        scores, unchanged = (distance(each.softmax(-1)) for each in (after, before))
        return (
            replace(outcome, scores=scores, unchanged=unchanged),
            replace(outcome, scores=distance(right), unchanged=whole),
        )

    def _summed(self, errors: Answers, target: Episodes) -> PerQuery:
        scored = self.task.scored_outputs(target)
        errors = errors if scored is None else errors * scored[:, target.n_context :]
        return errors.sum(-1).flatten()

    def _from_predictions(self, predictions: Answers, target: Episodes) -> Answers:
        return self.keep(predictions, target)

    def _log_probs(self, answers: Answers) -> Float[Tensor, "batch n_query ... class"]:
        return self.task.y.unflatten(answers).log_softmax(-1)


@dataclass(frozen=True, kw_only=True)
class Marks(Scorer):
    """Keeps only each answer's score, since predictions may be as wide as a vocabulary."""

    mark: Callable[[Answers, Episodes], Float[Tensor, "batch n_query"]]

    def keep(self, answers: Answers, target: Episodes) -> Answers:
        return self.mark(answers, target)[..., None]

    def outcome(self, kept: Answers, target: Episodes, unchanged: Answers | None = None) -> Outcome:
        nothing, targets = torch.empty(kept.numel(), 0), target.y_query.flatten(0, 1)
        return Outcome(self.task.y, nothing, targets, kept.flatten(), units_of(self.task, target))


class WholeAnswers(Scorer):
    """For free text. The answers are `Grades`, of the target's answer against the base's.

    As a distribution they have three classes: the target's, the base's, and any other.
    """

    def prepare(self, model: Model, episodes: Episodes, target: Episodes, base: Episodes) -> Batch:
        return model.prepare(episodes).graded(target.y_query, base.y_query)

    def outcome(self, kept: Answers, target: Episodes, unchanged: Answers | None = None) -> Outcome:
        """Of two classes, the first of which is the right answer."""
        is_right, log_prob, _, _ = (each.flatten() for each in Grades.of(kept))
        return Outcome(
            Categorical(2),
            torch.stack([log_prob, _log_of_rest(log_prob.exp())], -1),
            torch.zeros(len(log_prob), dtype=torch.long),
            is_right,
            units_of(self.task, target),
            None if unchanged is None else Grades.of(unchanged).is_right.flatten(),
        )

    def loss(self, answers: Answers, target: Episodes) -> Float[Tensor, ""]:
        return -Grades.of(answers).log_prob_ended.mean()

    def response(
        self, drawn: Counterfactuals, before: Answers, after: Answers
    ) -> tuple[Outcome, Outcome]:
        outcome = self.outcome(after, drawn.target, before)
        was_right = (drawn.base.y_query == drawn.target.y_query).flatten().float()
        return outcome, replace(outcome, scores=torch.ones_like(was_right), unchanged=was_right)

    def _from_predictions(self, predictions: Answers, target: Episodes) -> Answers:
        log_prob = -self.task.y.loss(predictions, target.y_query)
        is_right = standard_score(self.task, predictions, target)
        return torch.stack(Grades(is_right, log_prob, log_prob, torch.zeros_like(log_prob)), -1)

    def _log_probs(self, answers: Answers) -> Float[Tensor, "batch n_query class"]:
        _, _, wanted, rival = Grades.of(answers)
        of_rival = rival.clamp(min=torch.finfo(rival.dtype).tiny).log()
        return torch.stack([wanted, of_rival, _log_of_rest(wanted.exp() + rival)], -1)


def answer_scorer(model: Model, plan: Plan, metric: MetricOption | None = None) -> Scorer:
    """For how good the answers are, with the metrics of `evaluate`."""
    task, is_text = plan.task, writes_text(model, plan)
    if is_text and not callable(metric):
        metric = metric or "accuracy"
        check_name("metric for a language model's answers", metric, _TEXT_METRICS)
        if metric in ("accuracy", "log_prob"):
            return WholeAnswers(task, Metric(metric), is_text)
        _check_first_tokens(model, plan, metric)
        mark = partial(standard_score, task) if metric == FIRST_TOKEN else leads
        return Marks(task, Metric(metric), is_text, mark=mark)
    chosen = Metric.of("evaluate", task.y, metric)
    if chosen.given == task.y.metric == "accuracy":
        return Marks(task, chosen, mark=partial(standard_score, task))
    return Scorer(task, chosen, is_text)


def pair_scorer(model: Model, plan: Plan, metric: MetricOption | None = None) -> Scorer:
    """For how far the answers follow a counterfactual, with the metrics of `das`."""
    task, is_text = plan.task, writes_text(model, plan)
    if metric == FIRST_TOKEN and not is_text:
        raise ValueError(
            f"metric={metric!r} is for a language model's free answers, as in text_relations. "
            f"Those of {type(underlying(task)).__name__} are not that, so leave it out."
        )
    if metric == FIRST_TOKEN:
        _check_first_tokens(model, plan, metric)
    kind = WholeAnswers if is_text and metric != FIRST_TOKEN and not callable(metric) else Scorer
    return kind(task, Metric.of("das", task.y, None if metric == FIRST_TOKEN else metric), is_text)


def effect_scorer(model: Model, plan: Plan, metric: str | None) -> Scorer:
    """Effects are in the default metric, so the only choice is how free text counts."""
    if metric is not None:
        check_name("metric for a language model's answers", metric, ("accuracy", FIRST_TOKEN))
    is_whole = metric == "accuracy" and writes_text(model, plan)
    return pair_scorer(model, plan, None if is_whole or metric is None else FIRST_TOKEN)


def _check_first_tokens(model: Model, plan: Plan, metric: object) -> None:
    """Classes whose labels start alike would all count as right."""
    batch: Any = model.prepare(plan.trial())
    n_classes = len(getattr(underlying(plan.task), "classes", ()))
    if len(batch.first_tokens[:n_classes].unique()) < n_classes:
        raise ValueError(
            f"metric={metric!r} looks at one token, and some of this task's labels start with the "
            "same one. Leave the metric out to score whole answers, or choose other labels=."
        )


def has_own_metric(task: Task) -> bool:
    return task.metric not in (None, task.y.metric)


def writes_text(model: Model, plan: Plan) -> bool:
    """Whether the answers are free text, and not one of a set of labels."""
    return isinstance(underlying(plan.task), TextTask) and model.prepare(plan.trial()).can_grade


def units_of(task: Task, episodes: Episodes) -> Int[Tensor, " batch*n_query"]:
    """What an interval resamples. A list has only so many texts, however often they are asked."""
    if not hasattr(underlying(task), "texts"):
        return torch.arange(len(episodes)).repeat_interleave(episodes.n_query)
    queries = episodes.x_query.flatten(0, 1)
    units: Tensor = queries.reshape(len(queries), -1).unique(dim=0, return_inverse=True)[1]
    return units


def standard_score(
    task: Task, answers: Answers, episodes: Episodes
) -> Float[Tensor, "batch n_query"]:
    """A squared error, a correctness or a KL, so that its direction and best value are known."""
    if has_own_metric(task):
        return Task.score(task, answers, episodes)
    return task.score(answers, episodes)


def answers_differ(task: Task, first: Episodes, second: Episodes) -> Bool[Tensor, " batch"]:
    variable, ours = task._right_answers(first)
    theirs = task._right_answers(second)[1]
    if isinstance(variable, Distribution):  # two ways to one belief round differently
        return ((ours - theirs).abs() > _ROUNDING).flatten(1).any(1)
    return (ours != theirs).flatten(1).any(1)


def one_of_each(groups: Int[Tensor, " n"]) -> Int[Tensor, " group"]:
    """A row for each group."""
    rows = torch.zeros(int(groups.max()) + 1, dtype=torch.long)
    rows[groups] = torch.arange(len(groups))
    return rows


def _log_of_rest(probs: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    return (1 - probs).clamp(min=_LEAST_PROB).log()


@dataclass(eq=False)
class ContextFree:
    """The plan's task's own answer from the query alone, or else the best of a few regressors."""

    plan: Plan

    def __call__(self, episodes: Episodes) -> Answers:
        exact = self.plan.task._context_free(episodes)
        return self._answer(self._regressor, episodes) if exact is None else exact

    @cached_property
    def _regressor(self) -> Any:
        task, plan = self.plan.task, self.plan.sized(_EPISODES_TO_FIT)
        fit, validation = (
            replace(plan, split=split).apart("context_free", index).sample()
            for index, split in enumerate((task.fit_split, "validation"))
        )
        x, y = task.x.encode(fit.x_query[:, 0]), task.y.encode(fit.y_query[:, 0]).squeeze(-1)
        forest = partial(ExtraTreesRegressor, 32, max_features=min(x.shape[1], 64), random_state=0)
        candidates = [DummyRegressor(), Ridge(), *(forest(min_samples_leaf=n) for n in _LEAF_SIZES)]

        def error(regressor: Any) -> float:
            score = standard_score(task, self._answer(regressor, validation), validation).mean()
            return float(-score if task.y.metric == "accuracy" else score)

        return min((each.fit(x.numpy(), y.numpy()) for each in candidates), key=error)

    def _answer(self, regressor: Any, episodes: Episodes) -> Answers:
        x = self.plan.task.x.encode(episodes.x_query)
        means = torch.from_numpy(regressor.predict(x.flatten(0, 1).numpy())).float()
        means = means.reshape(*x.shape[:2], -1)
        return means.clamp(min=1e-6).log() if isinstance(self.plan.task.y, Categorical) else means
