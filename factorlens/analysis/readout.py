"""Fitting a readout of a variable from features, on plain tensors."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor

from factorlens.analysis.metrics import Outcome
from factorlens.core.randomness import derive_seed
from factorlens.core.variables import Categorical, Variable

Features = Float[Tensor, "n d"]
Predictor = Callable[[Features], Float[Tensor, "n outputs"]]

_RIDGE_PENALTIES = np.logspace(1, -7, 9)  # for each sample
_LOGISTIC_STRENGTHS = (1e-3, 1e-1, 1e1, 1e3)
_IMPOSSIBLE = -1e9  # the logit of a class that the fitting data lack


class Samples(NamedTuple):
    features: Features
    labels: Shaped[Tensor, "n ..."]
    groups: Int[Tensor, " n"]

    def take(self, rows: Shaped[Tensor, " n"]) -> "Samples":
        return Samples(*(values[rows] for values in self))


@dataclass(frozen=True, eq=False)
class Readout:
    """Raw features to flat predictions: by `weight` and `bias` if the map is affine."""

    variable: Variable
    d_in: int
    weight: Float[Tensor, "d width"] | None = None
    bias: Float[Tensor, " width"] | None = None
    nonlinear: Predictor | None = None

    def __call__(self, features: Float[Tensor, "*lead d"]) -> Float[Tensor, "*lead width"]:
        if features.ndim == 0 or features.shape[-1] != self.d_in:
            raise ValueError(
                f"The probe reads vectors of length {self.d_in}, got shape {list(features.shape)}."
            )
        # Nearly constant features have large weights, which cancel against the bias.
        precise = features.cpu().double()
        if self.nonlinear is not None:
            flat = self.nonlinear(precise.detach().reshape(-1, self.d_in))
            outputs = flat.reshape(*features.shape[:-1], -1)
        else:
            assert self.weight is not None
            assert self.bias is not None
            outputs = precise @ self.weight + self.bias
        return outputs.to(torch.promote_types(features.dtype, torch.float32)).to(features.device)

    def outcome(self, samples: Samples) -> Outcome:
        return sample_outcome(self.variable, self(samples.features), samples)


def sample_outcome(
    variable: Variable, predictions: Float[Tensor, "n width"], samples: Samples
) -> Outcome:
    scores = variable.score(predictions, samples.labels)
    return Outcome(variable, predictions, samples.labels, scores, samples.groups)


def check_estimator(estimator: Any, variable: Variable) -> None:
    if estimator is None:
        return
    if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
        raise TypeError(f"Pass a scikit-learn estimator, such as Ridge(); got {estimator!r}.")
    categorical = isinstance(variable, Categorical)
    if not (is_classifier if categorical else is_regressor)(estimator):
        raise ValueError(
            f"The target is {variable}, which needs a "
            f"{'classifier' if categorical else 'regressor'}; got {estimator!r}."
        )


def fit_readout(
    variable: Variable, fit: Samples, validation: Samples, estimator: Any, seed: int
) -> Readout:
    """Standardise on `fit`, then fit each component. Our own penalties are set on `validation`."""
    features = fit.features.double()
    mean, scale = features.mean(0), features.std(0)
    # Variation below this is rounding error, which standardising would blow up into a signal.
    scale[scale <= 1e-6 * features.abs().amax(0)] = torch.inf
    x, x_check = (features - mean) / scale, (validation.features.double() - mean) / scale
    labels, check_labels = (part.labels.reshape(len(part.labels), -1) for part in (fit, validation))
    scalar = variable.component((0,) * len(variable.shape))

    def best(candidates: Iterator[Predictor], column: int) -> Predictor:
        def error(candidate: Predictor) -> tuple[float, float]:
            outputs, targets = candidate(x_check), check_labels[:, column]
            wrong = -scalar.score(outputs, targets).mean() if scalar.metric == "accuracy" else 0
            return float(wrong), float(scalar.loss(outputs, targets).mean())

        return min(candidates, key=error)

    if estimator is None and not isinstance(variable, Categorical):
        weight, bias = _fit_ridge(x, labels.double(), x_check, check_labels.double())
    else:
        parts = [
            best(_candidates(scalar, x, labels[:, column], estimator, seed), column)
            for column in range(variable.size)
        ]

        def joint(standardised: Features) -> Float[Tensor, "n width"]:
            return torch.cat([part(standardised) for part in parts], dim=-1)

        weight, bias = _affine_form(joint, x.shape[1])
        if not torch.allclose(x_check @ weight + bias, joint(x_check), rtol=1e-6, atol=1e-6):
            return Readout(variable, len(mean), nonlinear=lambda raw: joint((raw - mean) / scale))
    weight = weight / scale[:, None]
    return Readout(variable, len(mean), weight, bias - mean @ weight)


def constant_answer(variable: Variable, fit: Samples) -> Float[Tensor, " width"]:
    """The mean, or the log of each class's share."""
    mean = variable.encode(fit.labels).mean(0)
    return mean.log() if isinstance(variable, Categorical) else mean


def _fit_ridge(
    x: Features, y: Float[Tensor, "n k"], x_check: Features, y_check: Float[Tensor, "m k"]
) -> tuple[Float[Tensor, "d k"], Float[Tensor, " k"]]:
    """Each component with the penalty that suits it."""
    fits = [Ridge(alpha=len(x) * penalty).fit(x.numpy(), y.numpy()) for penalty in _RIDGE_PENALTIES]
    weights = torch.stack([torch.from_numpy(fit.coef_).reshape(y.shape[1], -1).T for fit in fits])
    bias = y.mean(0)  # the features are centred
    chosen = (x_check @ weights + bias - y_check).square().mean(1).argmin(0)
    return weights[chosen, :, torch.arange(y.shape[1])].T, bias


def _candidates(
    scalar: Variable, x: Features, y: Shaped[Tensor, " n"], estimator: Any, seed: int
) -> Iterator[Predictor]:
    if not isinstance(scalar, Categorical):
        regressor = _seeded_clone(estimator, seed).fit(x.numpy(), y.double().numpy())
        yield lambda x: torch.as_tensor(regressor.predict(x.numpy())).double().reshape(-1, 1)
    elif (y == y[0]).all():
        logits = torch.where(scalar.encode(y[0]) > 0, 0.0, _IMPOSSIBLE).double()
        yield lambda x: logits.expand(len(x), -1)
    elif estimator is not None:
        classifier = _seeded_clone(estimator, seed).fit(x.numpy(), y.numpy())
        yield partial(_logits, classifier, scalar.n_classes)
    else:
        logistic = LogisticRegression(max_iter=200, warm_start=True)
        for strength in _LOGISTIC_STRENGTHS:
            with warnings.catch_warnings():
                # Separable classes never converge. Validation data judge the fit either way.
                warnings.simplefilter("ignore", ConvergenceWarning)
                logistic.set_params(C=strength).fit(x.numpy(), y.numpy())
            yield partial(_logits, copy.deepcopy(logistic), scalar.n_classes)


def _logits(classifier: Any, n_classes: int, x: Features) -> Float[Tensor, "n n_classes"]:
    """The richest scores that a classifier offers whose maximum is the class that it predicts."""
    classes = torch.as_tensor(classifier.classes_).long()
    is_predicted = torch.as_tensor(classifier.predict(x.numpy()))[:, None] == classes
    scores = is_predicted.double().log()
    for method in ("predict_proba", "decision_function"):
        if hasattr(classifier, method):
            offered = torch.as_tensor(getattr(classifier, method)(x.numpy())).double()
            if method == "predict_proba":
                offered = offered.log()
            elif offered.ndim == 1:
                offered = torch.stack([torch.zeros_like(offered), offered], dim=-1)
            if offered.shape == scores.shape and offered.argmax(-1).equal(scores.argmax(-1)):
                scores = offered
    logits = torch.full((len(x), n_classes), _IMPOSSIBLE, dtype=torch.float64)
    logits[:, classes] = scores.clamp(min=_IMPOSSIBLE)
    return logits


def _affine_form(
    predictor: Predictor, d: int
) -> tuple[Float[Tensor, "d width"], Float[Tensor, " width"]]:
    """Reading it off the unit vectors works for any estimator or pipeline that is affine."""
    outputs = predictor(torch.eye(d + 1, d, dtype=torch.float64))
    return outputs[:-1] - outputs[-1], outputs[-1]


def _seeded_clone(estimator: Any, seed: int) -> Any:
    """An unseeded estimator would draw on NumPy's global state."""
    unseeded = [
        name
        for name, value in estimator.get_params().items()
        if name.endswith("random_state") and value is None
    ]
    state = derive_seed(seed, "estimator") % 2**32
    return clone(estimator).set_params(**dict.fromkeys(unseeded, state))
