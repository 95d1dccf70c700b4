"""A metric that a user gives as a function, in our convention or in scikit-learn's."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from scipy.stats import poisson
from torch import Tensor

from factorlens.analysis.engine.intervals import Extra, Weights, extremes_of
from factorlens.analysis.engine.labels import IMPOSSIBLE, Labels, Scattered, as_columns
from factorlens.core.batch import Rows
from factorlens.core.variables import Categorical, Variable

Function = Callable[[Tensor, Tensor], Any]
Predictions = Float[Tensor, "n width"]

# What scikit-learn calls the predictions shows which form they should have.
_CLASSES = ("y_pred", "y2", "labels_pred")
_PROBABILITIES = ("y_prob", "y_proba")
_SCORES = ("y_score", "probas_pred", "pred_decision")
_TARGETS = ("y_true", "y1", "labels_true", "target", "targets", "labels")
_TRIED_ROWS = 8
# An exponential weight above k of these is as likely as a Poisson count above k - 1.
_COUNT_STEPS = -poisson.logsf(range(16), 1)


def function_name(function: Function) -> str:
    return getattr(_unwrapped(function), "__name__", "custom")


class Call:
    """A metric function with its two arguments, to be asked about any of their rows."""

    def __init__(
        self, function: Function, variable: Variable, predictions: Predictions, targets: Labels
    ) -> None:
        self.given = (function, variable, predictions, targets)
        self._function: Callable[..., Any] = function
        names = _parameter_names(function)
        self.takes_weights = "sample_weight" in names
        self._is_scikit = getattr(_unwrapped(function), "__module__", "").startswith("sklearn")
        outputs = variable.unflatten(predictions)
        if self._is_scikit:
            if len(names) < 2 or names[1] not in (*_CLASSES, *_PROBABILITIES, *_SCORES):
                raise TypeError(
                    f"{function!r} does not compare labels with predictions. Pass the metric "
                    "itself, such as sklearn.metrics.f1_score, with its options bound by "
                    "functools.partial."
                )
            if isinstance(variable, Categorical):
                outputs = self._of_classes(variable, outputs, targets, names)
        elif names and names[0] in _TARGETS:
            raise TypeError(
                f"A metric gets (predictions, targets), but {function_name(function)} calls its "
                f"first argument {names[0]}. Swap them, or pass a metric of scikit-learn's itself, "
                "with its options bound by functools.partial."
            )
        elif isinstance(variable, Scattered):
            outputs = variable.by_id(outputs)
            targets = torch.searchsorted(variable.slots, targets.contiguous())
        self._arguments = (targets, outputs) if self._is_scikit else (outputs, targets)

    def __call__(
        self, rows: Rows, weights: Float[Tensor, " rows"] | None = None
    ) -> Float[Tensor, "..."]:
        given = Tensor.numpy if self._is_scikit else torch.as_tensor
        weighted = {} if weights is None else {"sample_weight": given(weights)}
        value = self._function(*(given(each[rows]) for each in self._arguments), **weighted)
        return torch.as_tensor(value, dtype=torch.float64)

    def _of_classes(
        self, variable: Categorical, logits: Float[Tensor, "..."], targets: Labels, names: list[str]
    ) -> Shaped[Tensor, "n ..."]:
        """Labels, probabilities or scores, as scikit-learn's name for the argument asks."""
        ids = _ids(variable)
        # Before version 1.8, log_loss called its probabilities y_pred.
        is_probability = names[1] in _PROBABILITIES or function_name(self._function) == "log_loss"
        if names[1] in _CLASSES and not is_probability:
            return ids[logits.argmax(-1)]
        occurs = torch.isin(ids, targets)
        known = occurs | (logits > IMPOSSIBLE / 2).flatten(0, -2).any(0)
        logits = logits[..., known].double().clamp(min=IMPOSSIBLE)
        is_bound = "labels" in getattr(self._function, "keywords", {})
        if "labels" in names and not is_bound and not occurs[known].all():
            self._function = partial(self._function, labels=ids[known].numpy())
        if logits.shape[-1] != 2:
            return logits if names[1] == "pred_decision" else logits.softmax(-1)
        margin = logits[..., 1] - logits[..., 0]  # probabilities near 1 would tie in a ranking
        return margin.sigmoid() if is_probability else margin


class WholeSample:
    """The `Statistic` of a function that gives one number for all rows."""

    def __init__(self, call: Call, groups: Int[Tensor, " n"], score: float) -> None:
        function, variable, predictions, targets = call.given
        self.score, self.n_groups, self._groups = score, int(groups.max()) + 1, groups
        seen = groups[_telling_rows(variable, predictions, targets)].unique()
        candidates = [(groups == group).nonzero()[:, 0] for group in seen]
        if isinstance(variable, Categorical):
            logits, labels = _imagined(variable, predictions, targets)
            size = round(len(groups) / self.n_groups)
            candidates += [torch.full((size,), len(groups) + row) for row in range(len(labels))]
            predictions, targets = torch.cat([predictions, logits]), torch.cat([targets, labels])
        self._call = Call(function, variable, predictions, targets)
        once = torch.ones(1, self.n_groups, dtype=torch.float64)
        pulled = torch.cat([self._with(rows, once, once[:, 0]) for rows in candidates])
        self._extremes = [candidates[index] for index in extremes_of(pulled)]

    def reweighted(self, weights: Weights, extra: Extra) -> Float[Tensor, "2 resample"]:
        return torch.stack([self._with(rows, weights, extra) for rows in self._extremes])

    def _with(self, added: Rows, weights: Weights, extra: Extra) -> Float[Tensor, " resample"]:
        rows = torch.cat([torch.arange(len(self._groups)), added])
        columns = torch.cat([self._groups, torch.full_like(added, self.n_groups)])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the call on the real sample has given them
            all_weights = torch.cat([weights, extra[:, None]], dim=1)
            return torch.stack([self._weighted(rows, each[columns]) for each in all_weights])

    def _weighted(self, rows: Rows, weights: Float[Tensor, " rows"]) -> Float[Tensor, ""]:
        if self._call.takes_weights:
            return self._call(rows, weights / weights.mean())
        counts = torch.bucketize(weights, torch.from_numpy(_COUNT_STEPS))
        try:
            if counts.any():
                return self._call(rows.repeat_interleave(counts))
        except (ValueError, ZeroDivisionError):  # as when a resample lacks a class
            pass
        return weights.new_tensor(torch.nan)


def _telling_rows(variable: Variable, predictions: Predictions, targets: Labels) -> Rows:
    """Those with extreme errors or targets. To try every row would take a call for each."""
    encoded = variable.encode(targets).double()
    squares = (encoded - encoded.mean(0)).square()
    if isinstance(variable, Categorical):
        errors = variable.loss(predictions, targets)[:, None].double()
    else:
        errors = (predictions - encoded).square()
    rows = []
    for each in (errors, squares):
        for sizes in (each.sum(-1), (each / squares.mean(0)).nan_to_num(0, 0).sum(-1)):
            order = sizes.argsort(stable=True)
            rows += [order[:_TRIED_ROWS], order[-_TRIED_ROWS:]]
    return torch.cat(rows)


def _imagined(
    variable: Categorical, predictions: Predictions, targets: Labels
) -> tuple[Float[Tensor, "4 width"], Int[Tensor, "4 ..."]]:
    """Confident answers, right and wrong, about the rarest class and the commonest."""
    counts = as_columns(variable, targets).flatten().long().add(1).bincount()[1:]
    occurring = counts.nonzero()[:, 0]
    rare, common = occurring[counts[occurring].argsort(stable=True)[[0, -1]]].tolist()
    if rare == common:
        common = (rare + 1) % variable.n_classes
    logits = variable.unflatten(predictions).flatten(0, -2)
    margins = logits.amax(-1, keepdim=True) - logits
    sure = max(1.0, float(margins[margins < -IMPOSSIBLE / 2].max()))
    is_impossible = (logits <= IMPOSSIBLE / 2).all(0)
    blank = logits.new_zeros(variable.n_classes).masked_fill(is_impossible, IMPOSSIBLE)
    said, true = torch.tensor(list(product((rare, common), repeat=2))).T
    answers = blank.repeat(4, 1).scatter_(1, said[:, None], sure).repeat(1, variable.size)
    labels = _ids(variable)[true].to(targets).repeat_interleave(variable.size)
    return answers, labels.reshape(4, *variable.shape)


def _ids(variable: Categorical) -> Int[Tensor, " classes"]:
    return torch.tensor(getattr(variable, "ids", range(variable.n_classes)))


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrapped(function.func) if isinstance(function, partial) else function


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # built into torch
        return []
