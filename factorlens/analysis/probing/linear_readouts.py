"""The default readouts: ridge and logistic regression, with penalties set on validation data.

Targets share all the work on the features. What depends on a target is computed for it alone: a
product over several would round differently, and a result must not depend on its company.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.precision import full_precision
from factorlens.analysis.probing.logistic import Blocks, LogisticPath, Weights
from factorlens.analysis.probing.principal_axes import CHUNK, PrincipalAxes, Rows
from factorlens.analysis.probing.readout import IMPOSSIBLE, Readout
from factorlens.core.variables import Categorical, Variable

RIDGE_PENALTIES = tuple(10.0**power for power in range(1, -8, -1))  # for each sample
LOGISTIC_STRENGTHS = (1e-3, 1e-1, 1e1, 1e3)

_BLOCK = 4 * CHUNK

Labels = Shaped[Tensor, "n ..."]
Labelled = tuple[Variable, Labels, Labels]
"""A target's variable, with its labels for fitting and for validation."""

Affine = tuple[Float[Tensor, "d width"], Float[Tensor, " width"]]


class _Candidate(NamedTuple):
    """Logistic weights, with their mistakes and their loss on validation data."""

    weights: Weights
    wrong: int
    loss: float


class LinearReadouts:
    """Fits any number of targets from one eigendecomposition of the features."""

    def __init__(self, fit: Rows, validation: Rows) -> None:
        self._fit, self._validation = fit, validation
        self._principal = PrincipalAxes.of(fit)

    def fit(self, targets: Sequence[Labelled]) -> list[Readout]:
        continuous = [each for each in targets if not isinstance(each[0], Categorical)]
        ridges, readouts = iter(self._ridge(continuous) if continuous else ()), []
        for variable, labels, checks in targets:
            if isinstance(variable, Categorical):
                columns = zip(_flat(labels).T, _flat(checks).T, strict=True)
                with full_precision():
                    parts = [self._logistic(variable.n_classes, *column) for column in columns]
                weight, bias = (torch.cat(each, dim=-1) for each in zip(*parts, strict=True))
            else:
                weight, bias = next(ridges)
            bias = bias - self._principal.mean @ weight
            readouts.append(Readout(variable, self._fit.width, weight, bias))
        return readouts

    def _ridge(self, targets: Sequence[Labelled]) -> list[Affine]:
        """On centred features, each component with the penalty that suits it."""
        axes, variances = self._principal.axes, self._principal.variances
        labels = [_flat(values).split(CHUNK) for _, values, _ in targets]
        checks = [_flat(values).split(CHUNK) for _, _, values in targets]
        biases = [_flat(values).mean(0, dtype=torch.float64) for _, values, _ in targets]
        products = [axes.new_zeros(len(bias), len(axes)) for bias in biases]
        for number, x in enumerate(self._principal.centred(self._fit)):
            for product, chunks, bias in zip(products, labels, biases, strict=True):
                product.addmm_((chunks[number] - bias).T, x)
        damped = len(self._fit) * (variances + axes.new_tensor(RIDGE_PENALTIES)[:, None, None])
        paths = [(product @ axes / damped) @ axes.T for product in products]
        errors = [axes.new_zeros(path.shape[:2]) for path in paths]
        for number, x in enumerate(self._principal.centred(self._validation)):
            for error, path, chunks, bias in zip(errors, paths, checks, biases, strict=True):
                error += (path @ x.T).sub_((chunks[number] - bias).T).square_().sum(-1)
        return [
            (path[error.argmin(0), torch.arange(len(bias))].T.contiguous(), bias)
            for path, error, bias in zip(paths, errors, biases, strict=True)
        ]

    def _logistic(
        self, n_classes: int, labels: Int[Tensor, " n"], checks: Int[Tensor, " m"]
    ) -> Affine:
        """On centred features, and only among the classes that the fitting data have."""
        weight = self._whitener.new_zeros(self._fit.width, n_classes)
        bias = weight.new_full((n_classes,), IMPOSSIBLE)
        classes, numbers = labels.long().unique(return_inverse=True)
        if len(classes) == 1:
            return weight, bias.index_fill(0, classes, 0)
        number_of = torch.full((n_classes,), -1)
        number_of[classes] = torch.arange(len(classes))
        best = self._choose_penalty(numbers, number_of[checks.long()]).double()
        weight[:, classes], bias[classes] = self._whitener @ best[:, :-1].T, best[:, -1]
        return weight, bias

    def _choose_penalty(self, labels: Int[Tensor, " n"], checks: Int[Tensor, " m"]) -> Weights:
        """Of those within a standard error of the best accuracy, the one with the least loss.

        Going by accuracy alone, one lucky prediction would choose an overfitted penalty.
        """
        blocks, check_blocks = self._whitened
        known = checks >= 0  # no penalty gets a class right that the fitting data lack

        def judged(weights: Weights) -> _Candidate:
            logits = torch.cat([weights @ block for block in check_blocks], dim=1)
            wrong = (logits.max(0).indices != checks) & known
            losses = -logits.log_softmax(0).gather(0, checks.clamp(min=0)[None])[0]
            return _Candidate(weights, int(wrong.sum()), float(losses[known].sum()))

        path = LogisticPath(blocks, self._principal.variances, labels)
        tried = [judged(path.fit(LOGISTIC_STRENGTHS[0]))]
        for strength in LOGISTIC_STRENGTHS[1:]:
            # The weakest penalties take the most steps, so give up once they only overfit.
            rough = judged(path.fit(strength, roughly=True))
            overfits = rough.loss > tried[-1].loss and rough.wrong >= tried[-1].wrong
            if overfits and not path.could_reveal_more(strength, LOGISTIC_STRENGTHS[-1]):
                break
            tried.append(judged(path.fit(strength)))
        fewest = min(each.wrong for each in tried)
        most = fewest + math.sqrt(fewest * (1 - fewest / len(checks)))
        return min((each for each in tried if each.wrong <= most), key=lambda e: e.loss).weights

    @cached_property
    def _whitener(self) -> Float[Tensor, "d rank"]:
        return self._principal.axes / self._principal.variances.sqrt()

    @cached_property
    def _whitened(self) -> tuple[Blocks, Blocks]:
        return self._whiten(self._fit), self._whiten(self._validation)

    def _whiten(self, rows: Rows) -> Blocks:
        height = self._whitener.shape[1] + 1
        blocks = [
            torch.ones(height, min(_BLOCK, len(rows) - start), dtype=torch.float32)
            for start in range(0, len(rows), _BLOCK)
        ]
        places = (place for block in blocks for place in block[:-1].split(CHUNK, dim=1))
        for place, x in zip(places, self._principal.centred(rows), strict=True):
            place.copy_(self._whitener.T @ x.T)
        return blocks


def _flat(labels: Labels) -> Shaped[Tensor, "n size"]:
    return labels.reshape(len(labels), -1)
