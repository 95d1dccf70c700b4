"""Fitting and scoring the probes of several targets on the same features, on plain tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.engine.class_ids import as_columns, without_gaps
from factorlens.analysis.engine.hooks import full_precision
from factorlens.analysis.engine.metrics import Intervals, Metric, MetricOption, Outcome
from factorlens.analysis.engine.plan import ThreeWaySplit
from factorlens.analysis.engine.result import Row
from factorlens.analysis.readouts.linear_readouts import RIDGE_PENALTIES, LinearReadouts
from factorlens.analysis.readouts.principal_axes import CHUNK, MatrixView
from factorlens.analysis.readouts.readout import Readout, constant_answer, fit_estimator
from factorlens.core.randomness import seeded_generator
from factorlens.core.variables import Categorical, Variable

PendingRow = Callable[[], Row]
"""Call these last of all, so that their intervals share one set of resamples."""


class Question(NamedTuple):
    """A variable to decode, with its value and its group for each sample."""

    variable: Variable
    labels: ThreeWaySplit[Shaped[Tensor, "n ..."]]
    groups: ThreeWaySplit[Int[Tensor, " n"]]
    name: str = "The target"


class Decoded(NamedTuple):
    readout: Readout
    validation: float
    row: PendingRow


@dataclass
class Prober:
    """Fits and scores readouts in one way.

    Attributes:
        one_sample: Whether the three parts are a random split of the same rows.
    """

    estimator: Any
    metric: MetricOption | None
    seed: int
    one_sample: bool = False
    select_by: MetricOption | None = None

    def __post_init__(self) -> None:
        self._intervals = Intervals()

    @full_precision()
    def decode(
        self, control: str, features: ThreeWaySplit[MatrixView], questions: Sequence[Question]
    ) -> list[Decoded]:
        for question in questions:
            if (question.labels.fit == question.labels.fit[0]).all():
                raise ValueError(f"{question.name} never varies, so there is nothing to decode.")
        targets = [
            (without_gaps(each), as_columns(each, labels.fit), as_columns(each, labels.validation))
            for each, labels, _, _ in questions
        ]
        fit, validation, test = features
        if self.estimator is None:
            readouts = LinearReadouts(fit, validation, [test] if self.one_sample else []).fit(
                targets
            )
        else:
            readouts = [
                fit_estimator(self.estimator, variable, fit, labels, validation, self.seed)
                for variable, labels, _ in targets
            ]
        decoded = []
        for question, readout in zip(questions, readouts, strict=True):
            variable, labels, groups, _ = question
            outputs, answers = (readout.read_rows(each, labels.fit.dtype) for each in features[1:])
            checked = _outcome(variable, outputs, labels.validation, groups.validation)
            score = Metric.of("probe", variable, self.select_by).score(checked)
            row = self.score(control, question, answers, score)
            decoded.append(Decoded(replace(readout, variable=variable), score, row))
        return decoded

    def score(
        self,
        control: str,
        question: Question,
        predictions: Float[Tensor, "n width"],
        validation: float | None = None,
    ) -> PendingRow:
        variable, labels, groups, _ = question
        estimate = self._intervals.measure_later(
            Metric.of("probe", variable, self.metric),
            _outcome(variable, predictions, labels.test, groups.test),
        )
        return lambda: Row(control, *estimate(), validation=validation)

    def constant(self, question: Question) -> PendingRow:
        answer = constant_answer(question.variable, question.labels.fit)
        return self.score("constant", question, answer.expand(len(question.labels.test), -1))

    def shuffled(self, question: Question) -> Question:
        generator = seeded_generator(self.seed, "shuffled_labels")
        labels = question.labels.map(lambda x: x[torch.randperm(len(x), generator=generator)])
        return question._replace(labels=labels)

    def working_bytes(self, n_rows: int, d: int, variables: Sequence[Variable]) -> int:
        """Roughly what `decode` needs besides the features, for so many rows in all parts."""
        n_fit, n_scored = n_rows * 3 // 5, n_rows // 4  # the most that any way of splitting gives
        scoring = 12 * n_scored * max(variable.width for variable in variables)
        if self.estimator is not None:  # ours in float64, and the estimator's own
            return scoring + 16 * n_rows * d + 16 * d * d
        rank, chunk = min(n_fit, d), min(n_fit, CHUNK)
        axes = 8 * (2 * rank * rank + rank * d + 2 * chunk * d)
        widths = [each.width for each in variables if not isinstance(each, Categorical)]
        paths = 8 * len(RIDGE_PENALTIES) * (d * sum(widths) + chunk * max(widths, default=0))
        is_whitened = len(widths) < len(variables)
        return scoring + axes + paths + is_whitened * 4 * n_fit * rank


def _outcome(
    variable: Variable,
    predictions: Float[Tensor, "n width"],
    labels: Shaped[Tensor, "n ..."],
    groups: Int[Tensor, " n"],
) -> Outcome:
    return Outcome(variable, predictions, labels, variable.score(predictions, labels), groups)
