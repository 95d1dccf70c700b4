"""Readouts of a variable from features: ridge or logistic regression, or a user's estimator.

Targets share all the work on the features. What depends on a target is computed for it alone, since
a result must not depend on its company.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from jaxtyping import Float, Shaped
from sklearn.base import clone, is_classifier, is_regressor
from torch import Tensor

from factorlens.analysis.engine.labels import IMPOSSIBLE, Labels, as_columns
from factorlens.analysis.engine.saving import Savable
from factorlens.analysis.probing.logistic import Affine, LogisticFits
from factorlens.analysis.probing.principal_axes import (
    CHUNK,
    MatrixView,
    Moments,
    PrincipalAxes,
    find_erratic,
    trusted,
    with_evidence,
)
from factorlens.core.randomness import derive_seed
from factorlens.core.variables import Categorical, Variable

Features = Float[Tensor, "n d"]
Predictor = Callable[[Features], Float[Tensor, "n outputs"]]

RIDGE_PENALTIES = tuple(10.0**power for power in range(1, -8, -1))  # for each sample
# Standardising cannot undo a loud dimension that a rotation has spread over all features. It
# leaves the other directions so faint that they need weaker penalties.
_FAINT_PENALTIES = tuple(10.0**power for power in range(-8, -15, -1))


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


class LinearReadouts:
    """Fits any number of targets from one eigendecomposition of the features.

    Args:
        fit: The rows to fit on.
        validation: The rows to choose on.
        unlabelled: More rows of the same kind, which only show which features are erratic.
    """

    def __init__(
        self, fit: MatrixView, validation: MatrixView, unlabelled: Sequence[MatrixView] = ()
    ) -> None:
        self._fit, self._validation = fit, validation
        self._principal = principal = PrincipalAxes.of(fit)
        self._erratic = find_erratic(principal.moments, len(fit), [validation, *unlabelled])
        self._logistic = LogisticFits(principal, fit, validation)
        # Most targets have the same steady features.
        self._axes_of = lru_cache(2)(lambda *columns: principal.of_columns(torch.tensor(columns)))

    def fit(self, variable: Variable, labels: Labels, checks: Labels) -> Readout:
        """With erratic features, the best of: those with evidence, the steady ones too, and all."""
        solve = partial(self._solve, variable, labels, checks)
        full, n_erratic = solve(self._principal), int(self._erratic.sum())
        # A wild row costs a classifier one mistake at most, so only many such features do harm.
        if not n_erratic or (isinstance(variable, Categorical) and n_erratic < len(labels) / 20):
            return full
        picked = with_evidence(self._principal, self._fit, variable.encode(labels))
        choices = (picked, trusted(self._erratic, picked))
        few, steady = (solve(self._axes_of(*columns.tolist())) for columns in choices)
        return self._better(self._better(few, steady, checks), full, checks)

    def _solve(
        self, variable: Variable, labels: Labels, checks: Labels, principal: PrincipalAxes
    ) -> Readout:
        labels, checks = (_components(variable, each) for each in (labels, checks))
        if isinstance(variable, Categorical):
            logistic = self._logistic
            if principal is not self._principal:
                logistic = LogisticFits(principal, self._fit, self._validation)
            parts = map(partial(logistic.fit, variable.n_classes), labels.T, checks.T)
            weight, bias = (torch.cat(each, dim=-1) for each in zip(*parts, strict=True))
        else:
            weight, bias = self._ridge(principal, labels, checks)
        return Readout(variable, self._fit.width, weight, bias - principal.mean @ weight)

    def _ridge(self, principal: PrincipalAxes, labels: Labels, checks: Labels) -> Affine:
        """On centred features, each component with the penalty that suits it."""
        axes, variances = principal.axes, principal.variances
        bias = labels.mean(0, dtype=torch.float64)
        product = axes.new_zeros(len(bias), len(axes))
        for x, y in zip(principal.centred(self._fit), labels.split(CHUNK), strict=True):
            product.addmm_((y - bias).T, x)
        weaker = [each for each in _FAINT_PENALTIES if (variances < 100 * each).any()]
        penalties = axes.new_tensor([*RIDGE_PENALTIES, *weaker])
        path = (product @ axes / (len(labels) * (variances + penalties[:, None, None]))) @ axes.T
        errors = axes.new_zeros(path.shape[:2])
        for x, y in zip(principal.centred(self._validation), checks.split(CHUNK), strict=True):
            errors += (path @ x.T).sub_((y - bias).T).square_().sum(-1)
        return path[errors.argmin(0), torch.arange(len(bias))].T.contiguous(), bias

    def _better(self, sparser: Readout, fuller: Readout, checks: Labels) -> Readout:
        """For each component. In regression, lucky validation data must not admit wild features."""
        variable, pair = sparser.variable, (sparser, fuller)
        outputs = torch.stack([each.read_rows(self._validation, checks.dtype) for each in pair])
        checks = _components(variable, checks)
        if isinstance(variable, Categorical):
            right = (outputs.unflatten(-1, (-1, variable.n_classes)).argmax(-1) == checks).sum(1)
            wins = (right[1] > right[0]).repeat_interleave(variable.n_classes)
        else:
            errors = (outputs.double() - checks).square()
            gain = errors[0] - errors[1]
            is_clear = gain.mean(0) > 2 * gain.std(0, correction=0) / len(gain) ** 0.5
            wins = is_clear | (gain.sum(0) > errors[1].sum(0))
        pairs = zip(fuller.affine, sparser.affine, strict=True)
        weight, bias = (full.where(wins, sparse) for full, sparse in pairs)
        return replace(sparser, weight=weight, bias=bias)


class EstimatorReadouts:
    """Fits clones of a scikit-learn estimator, one for each component, on standardised features."""

    def __init__(self, fit: MatrixView, validation: MatrixView, estimator: Any, seed: int) -> None:
        self._mean, self._scale, _ = Moments.of(fit)
        self._rows = fit, validation
        # An unseeded estimator would draw on NumPy's global state.
        options, state = estimator.get_params(), derive_seed(seed, "estimator") % 2**32
        unseeded = (n for n, v in options.items() if n.endswith("random_state") and v is None)
        self._estimator = clone(estimator).set_params(**dict.fromkeys(unseeded, state))

    def fit(self, variable: Variable, labels: Labels, checks: Labels) -> Readout:
        mean, scale, d = self._mean, self._scale, len(self._mean)
        x, x_check = ((rows.whole() - mean).div_(scale) for rows in self._rows)
        parts = [self._predictor(variable, x, y) for y in _components(variable, labels).T]

        def predict(standardised: Features) -> Float[Tensor, "n width"]:
            return torch.cat([part(standardised) for part in parts], dim=-1)

        # Whatever estimator or pipeline is affine can be read off the unit vectors.
        outputs = predict(torch.eye(d + 1, d, dtype=torch.float64))
        weight, bias = outputs[:-1] - outputs[-1], outputs[-1]
        if not torch.allclose(x_check @ weight + bias, predict(x_check), rtol=1e-6, atol=1e-6):
            return Readout(variable, d, nonlinear=lambda raw: predict((raw - mean) / scale))
        weight = weight / scale[:, None]
        return Readout(variable, d, weight, bias - mean @ weight)

    def _predictor(self, variable: Variable, x: Features, y: Shaped[Tensor, " n"]) -> Predictor:
        if not isinstance(variable, Categorical):
            regressor = clone(self._estimator).fit(x.numpy(), y.double().numpy())
            return lambda x: torch.as_tensor(regressor.predict(x.numpy())).double().reshape(-1, 1)
        if (y == y[0]).all():
            logits = torch.where(torch.arange(variable.n_classes) == y[0], 0.0, IMPOSSIBLE).double()
            return lambda x: logits.expand(len(x), -1)
        classifier = clone(self._estimator).fit(x.numpy(), y.numpy())
        return partial(_logits, classifier, variable.n_classes)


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


def _components(variable: Variable, labels: Labels) -> Shaped[Tensor, "n size"]:
    return as_columns(variable, labels).reshape(len(labels), -1)
