"""The default readouts: ridge and logistic regression, with penalties set on validation data.

Targets share all the work on the features. What depends on a target is computed for it alone: a
product over several would round differently, and a result must not depend on its company.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.engine.class_ids import IMPOSSIBLE
from factorlens.analysis.engine.hooks import full_precision
from factorlens.analysis.readouts.erratic_features import find_erratic, trusted, with_evidence
from factorlens.analysis.readouts.logistic import Blocks, LogisticPath, Weights
from factorlens.analysis.readouts.principal_axes import CHUNK, MatrixView, PrincipalAxes
from factorlens.analysis.readouts.readout import Affine, Readout
from factorlens.core.variables import Categorical, Variable

RIDGE_PENALTIES = tuple(10.0**power for power in range(1, -8, -1))  # for each sample
LOGISTIC_STRENGTHS = (1e-3, 1e-1, 1e1, 1e3)

# Standardising cannot undo a loud dimension that a rotation has spread over all features. It
# leaves the other directions so faint that they need weaker penalties.
_FAINT_RIDGE_PENALTIES = tuple(10.0**power for power in range(-8, -15, -1))
_FAINT_LOGISTIC_STRENGTHS = (1e5, 1e7, 1e9, 1e11, 1e13)
_FAINT_SIGNAL = 0.05  # of the labels' variance

_BLOCK = 4 * CHUNK

Labels = Shaped[Tensor, "n ..."]
Labelled = tuple[Variable, Labels, Labels]
"""A target's variable, with its labels for fitting and for validation."""


class _Candidate(NamedTuple):
    """Logistic weights, with their mistakes and their loss on validation data."""

    weights: Weights
    wrong: int
    loss: float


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
        self._principal = PrincipalAxes.of(fit)
        self._erratic = find_erratic(self._principal.moments, len(fit), [validation, *unlabelled])

    def fit(self, targets: Sequence[Labelled]) -> list[Readout]:
        full = _Solver(self._principal, self._fit, self._validation).fit(targets)
        if not self._erratic.any():
            return full
        return [self._guarded(*each) for each in zip(targets, full, strict=True)]

    def _guarded(self, target: Labelled, full: Readout) -> Readout:
        """The best of three: on the features with evidence, on the steady ones too, and on all."""
        variable, labels, checks = target
        # A wild row costs a classifier one mistake at most, so only many such features do harm.
        if isinstance(variable, Categorical) and self._erratic.sum() < len(self._fit) / 20:
            return full
        picked = with_evidence(self._principal, self._fit, variable.encode(labels))
        few, steady = (self._on(each, target) for each in (picked, trusted(self._erratic, picked)))
        best = _better(few, steady, self._validation, checks)
        return _better(best, full, self._validation, checks)

    def _on(self, columns: Int[Tensor, " kept"], target: Labelled) -> Readout:
        is_shared = columns.equal((~self._erratic).nonzero()[:, 0])
        principal = self._steady if is_shared else self._principal.of_columns(columns)
        return _Solver(principal, self._fit, self._validation).fit([target])[0]

    @cached_property
    def _steady(self) -> PrincipalAxes:
        return self._principal.of_columns((~self._erratic).nonzero()[:, 0])


def _better(sparser: Readout, fuller: Readout, validation: MatrixView, checks: Labels) -> Readout:
    """For each component. In a regression, a lucky validation set must not admit wild features."""
    variable = sparser.variable
    outputs = torch.stack([each.read_rows(validation, checks.dtype) for each in (sparser, fuller)])
    if isinstance(variable, Categorical):
        right = (variable.unflatten(outputs).argmax(-1) == checks).sum(1).reshape(2, -1)
        wins = (right[1] > right[0]).repeat_interleave(variable.n_classes)
    else:
        errors = (outputs.double() - _flat(checks)).square()
        gain = errors[0] - errors[1]
        is_clear = gain.mean(0) > 2 * gain.std(0, correction=0) / len(gain) ** 0.5
        wins = is_clear | (gain.sum(0) > errors[1].sum(0))
    (weight, bias), (other_weight, other_bias) = sparser.affine, fuller.affine
    return replace(
        sparser, weight=other_weight.where(wins, weight), bias=other_bias.where(wins, bias)
    )


class _Solver:
    """Ridge and logistic regression along some principal axes."""

    def __init__(self, principal: PrincipalAxes, fit: MatrixView, validation: MatrixView) -> None:
        self._principal, self._fit, self._validation = principal, fit, validation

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
        weaker = [each for each in _FAINT_RIDGE_PENALTIES if (variances < 100 * each).any()]
        penalties = axes.new_tensor([*RIDGE_PENALTIES, *weaker])
        damped = len(self._fit) * (variances + penalties[:, None, None])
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
        strengths = [*LOGISTIC_STRENGTHS, *self._faint_strengths(labels)]
        tried = [judged(path.fit(strengths[0]))]
        for strength in strengths[1:]:
            # The weakest penalties take the most steps, so give up once they only overfit.
            rough = judged(path.fit(strength, roughly=True))
            overfits = rough.loss > tried[-1].loss and rough.wrong >= tried[-1].wrong
            if overfits and not path.could_reveal_more(strength, strengths[-1]):
                break
            tried.append(judged(path.fit(strength)))
        fewest = min(each.wrong for each in tried)
        most = fewest + math.sqrt(fewest * (1 - fewest / len(checks)))
        return min((each for each in tried if each.wrong <= most), key=lambda e: e.loss).weights

    def _faint_strengths(self, labels: Int[Tensor, " n"]) -> list[float]:
        """Those that let through directions which tell of the labels, since each costs a fit."""
        variances, n_rows = self._principal.variances, len(labels)
        n_faint = [int((variances < 100 / each).sum()) for each in _FAINT_LOGISTIC_STRENGTHS]
        if not n_faint[0]:
            return []
        counts = labels.bincount()
        sums = torch.zeros(n_faint[0], len(counts), dtype=torch.float32)
        for block, own in zip(self._whitened[0], labels.split(_BLOCK), strict=True):
            sums.index_add_(1, own, block[: n_faint[0]])  # the faintest axes come first
        beyond_chance = ((sums.square() / counts).sum(1) / (len(counts) - 1) - 1) / n_rows
        pairs = zip(_FAINT_LOGISTIC_STRENGTHS, n_faint, strict=True)
        return [each for each, n in pairs if beyond_chance[:n].sum() > _FAINT_SIGNAL]

    @cached_property
    def _whitener(self) -> Float[Tensor, "d rank"]:
        return self._principal.whitener()

    @cached_property
    def _whitened(self) -> tuple[Blocks, Blocks]:
        return self._whiten(self._fit), self._whiten(self._validation)

    def _whiten(self, rows: MatrixView) -> Blocks:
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
