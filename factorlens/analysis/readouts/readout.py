"""A readout of a variable from features, and fitting one with a user's estimator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from sklearn.base import clone, is_classifier, is_regressor
from torch import Tensor

from factorlens.analysis.engine.class_ids import IMPOSSIBLE
from factorlens.analysis.engine.metrics import Outcome
from factorlens.analysis.engine.saving import Savable
from factorlens.analysis.readouts.principal_axes import MatrixView, Moments
from factorlens.core.randomness import derive_seed
from factorlens.core.variables import Categorical, Variable

Features = Float[Tensor, "n d"]
Predictor = Callable[[Features], Float[Tensor, "n outputs"]]
Affine = tuple[Float[Tensor, "d width"], Float[Tensor, " width"]]


class Samples(NamedTuple):
    features: Features
    labels: Shaped[Tensor, "n ..."]
    groups: Int[Tensor, " n"]

    def take(self, rows: Shaped[Tensor, " n"]) -> "Samples":
        return Samples(*(values[rows] for values in self))


@dataclass(frozen=True, eq=False)
class Readout(Savable):
    """Raw features to flat predictions: by `weight` and `bias` if the map is affine."""

    variable: Variable
    d_in: int
    weight: Float[Tensor, "d width"] | None = None
    bias: Float[Tensor, " width"] | None = None
    nonlinear: Predictor | None = None

    @property
    def affine(self) -> Affine:
        assert self.weight is not None
        assert self.bias is not None
        return self.weight, self.bias

    def __call__(
        self, features: Float[Tensor, "*lead d"], at_least: torch.dtype = torch.float32
    ) -> Float[Tensor, "*lead width"]:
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
            weight, bias = self.affine
            outputs = precise @ weight + bias
        is_double = torch.float64 in (features.dtype, at_least)
        return outputs.to(torch.float64 if is_double else torch.float32).to(features.device)

    def read_rows(
        self, rows: MatrixView, at_least: torch.dtype = torch.float32
    ) -> Float[Tensor, "n width"]:
        """`at_least` is the labels' type: float32 cannot hold the answer to a timestamp."""
        if self.nonlinear is not None:  # which scores a classifier offers is settled for each call
            return self(rows.whole(), at_least)
        return torch.cat([self(chunk, at_least) for chunk in rows.chunks()])

    def outcome(self, samples: Samples) -> Outcome:
        predictions = self.read_rows(MatrixView(samples.features), samples.labels.dtype)
        return sample_outcome(self.variable, predictions, samples)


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


def fit_estimator(
    estimator: Any,
    variable: Variable,
    fit: MatrixView,
    labels: Shaped[Tensor, "n ..."],
    validation: MatrixView,
    seed: int,
) -> Readout:
    """Standardise, then fit a clone to each component. `validation` shows if the map is affine."""
    mean, scale, _ = Moments.of(fit)
    x, x_check = ((rows.whole() - mean).div_(scale) for rows in (fit, validation))
    scalar = variable._component((0,) * len(variable.shape))
    columns = labels.reshape(len(labels), -1).T
    parts = [_fit_component(scalar, x, column, estimator, seed) for column in columns]

    def joint(standardised: Features) -> Float[Tensor, "n width"]:
        return torch.cat([part(standardised) for part in parts], dim=-1)

    weight, bias = _affine_form(joint, fit.width)
    if not torch.allclose(x_check @ weight + bias, joint(x_check), rtol=1e-6, atol=1e-6):
        return Readout(variable, fit.width, nonlinear=lambda raw: joint((raw - mean) / scale))
    weight = weight / scale[:, None]
    return Readout(variable, fit.width, weight, bias - mean @ weight)


def constant_answer(variable: Variable, labels: Shaped[Tensor, "n ..."]) -> Float[Tensor, " width"]:
    """The mean, or the log of each class's share."""
    mean = variable.encode(labels).mean(0)
    return mean.log() if isinstance(variable, Categorical) else mean


def _fit_component(
    scalar: Variable, x: Features, y: Shaped[Tensor, " n"], estimator: Any, seed: int
) -> Predictor:
    if not isinstance(scalar, Categorical):
        regressor = _seeded_clone(estimator, seed).fit(x.numpy(), y.double().numpy())
        return lambda x: torch.as_tensor(regressor.predict(x.numpy())).double().reshape(-1, 1)
    if (y == y[0]).all():
        logits = torch.where(scalar.encode(y[0]) > 0, 0.0, IMPOSSIBLE).double()
        return lambda x: logits.expand(len(x), -1)
    classifier = _seeded_clone(estimator, seed).fit(x.numpy(), y.numpy())
    return partial(_logits, classifier, scalar.n_classes)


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
    logits = torch.full((len(x), n_classes), IMPOSSIBLE, dtype=torch.float64)
    logits[:, classes] = scores.clamp(min=IMPOSSIBLE)
    return logits


def _affine_form(predictor: Predictor, d: int) -> Affine:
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
