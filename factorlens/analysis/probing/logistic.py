"""Multinomial logistic regression along a path of L2 penalties, on whitened features.

It minimises what scikit-learn's `LogisticRegression` does. Whitening makes the loss about equally
curved along every feature, and the penalty stays diagonal, so L-BFGS needs few steps.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.engine.hooks import full_precision
from factorlens.analysis.engine.labels import IMPOSSIBLE
from factorlens.analysis.probing.principal_axes import CHUNK, MatrixView, PrincipalAxes

Affine = tuple[Float[Tensor, "d width"], Float[Tensor, " width"]]
Blocks = Sequence[Float[Tensor, "rank+1 block"]]
"""Whitened features in float32, with a column for each sample and a last row of ones."""

Weights = Float[Tensor, "classes rank+1"]
Flat = Float[Tensor, " classes*(rank+1)"]

LOGISTIC_STRENGTHS = (1e-3, 1e-1, 1e1, 1e3)

_FAINT_STRENGTHS = (1e5, 1e7, 1e9, 1e11, 1e13)  # for directions that standardising leaves faint
_FAINT_SIGNAL = 0.05  # of the labels' variance
_BLOCK = 4 * CHUNK
_ROUGH_TOLERANCE = 3e-2
_MOST_STEPS = 500
_MOST_BACKTRACKS = 20
_REMEMBERED_STEPS = 10
_RESOLUTION = 1e-7  # of a float32 loss
_LEAST_LOG_PROBABILITY = -50.0  # lower ones lead to subnormal numbers, which are slow


class _Candidate(NamedTuple):
    """Logistic weights, with their mistakes and their loss on validation data."""

    weights: Weights
    wrong: int
    loss: float


@dataclass
class LogisticFits:
    """Fits any number of labellings of the same rows, each with the penalty that suits it."""

    _principal: PrincipalAxes
    _fit: MatrixView
    _validation: MatrixView

    @full_precision()
    def fit(self, n_classes: int, labels: Int[Tensor, " n"], checks: Int[Tensor, " m"]) -> Affine:
        """On centred features, and only among the classes that the fitting data have."""
        weight = self._principal.whitener.new_zeros(self._fit.width, n_classes)
        bias = weight.new_full((n_classes,), IMPOSSIBLE)
        classes, numbers = labels.long().unique(return_inverse=True)
        if len(classes) == 1:
            return weight, bias.index_fill(0, classes, 0)
        number_of = torch.full((n_classes,), -1)
        number_of[classes] = torch.arange(len(classes))
        best = self._choose_penalty(numbers, number_of[checks.long()]).double()
        weight[:, classes], bias[classes] = self._principal.whitener @ best[:, :-1].T, best[:, -1]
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

        path = _Path(blocks, self._principal.variances, labels)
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
        n_faint = [int((variances < 100 / each).sum()) for each in _FAINT_STRENGTHS]
        if not n_faint[0]:
            return []
        counts = labels.bincount()
        sums = torch.zeros(n_faint[0], len(counts), dtype=torch.float32)
        for block, own in zip(self._whitened[0], labels.split(_BLOCK), strict=True):
            sums.index_add_(1, own, block[: n_faint[0]])  # the faintest axes come first
        beyond_chance = ((sums.square() / counts).sum(1) / (len(counts) - 1) - 1) / n_rows
        pairs = zip(_FAINT_STRENGTHS, n_faint, strict=True)
        return [each for each, n in pairs if beyond_chance[:n].sum() > _FAINT_SIGNAL]

    @cached_property
    def _whitened(self) -> list[Blocks]:
        return [self._whiten(each) for each in (self._fit, self._validation)]

    def _whiten(self, rows: MatrixView) -> Blocks:
        height = len(self._principal.variances) + 1
        blocks = [
            torch.ones(height, min(_BLOCK, len(rows) - start), dtype=torch.float32)
            for start in range(0, len(rows), _BLOCK)
        ]
        places = (place for block in blocks for place in block[:-1].split(CHUNK, dim=1))
        for place, x in zip(places, self._principal.centred(rows), strict=True):
            place.copy_(self._principal.whitener.T @ x.T)
        return blocks


class _Point(NamedTuple):
    """Weights, with the loss there and its derivatives, all without the penalty."""

    weights: Flat
    loss: float
    gradient: Flat
    curvature: Float[Tensor, "classes 1"]


class _Secant(NamedTuple):
    """A step, how the gradient changed over it, and their product."""

    move: Flat
    change: Flat
    bend: float


class _Path:
    """Each `fit` starts from the last one's weights, and from what it learned of the curvature.

    Args:
        blocks: The features.
        variances: What their variances were before whitening, which is where the penalty applies.
        labels: The numbers from 0, each at least once.
    """

    def __init__(
        self, blocks: Blocks, variances: Float[Tensor, " rank"], labels: Int[Tensor, " n"]
    ) -> None:
        self._blocks, self._n = blocks, len(labels)
        self._labels = labels[None].split([block.shape[1] for block in blocks], dim=1)
        counts = labels.bincount()
        self._shape = (len(counts), len(blocks[0]))
        # With two classes scikit-learn has one weight vector, the difference of these two.
        penalties = (2 if len(counts) == 2 else 1) / (self._n * variances)
        self._unit_penalties = torch.cat([penalties, penalties.new_zeros(1)]).float()
        # With few samples, one changed prediction shows in the score, and a step costs little.
        self._tolerance = 1e-3 * min(1, self._n / 6000) ** 2
        self._history: deque[tuple[Flat, Flat]] = deque(maxlen=_REMEMBERED_STEPS)
        weights = blocks[0].new_zeros(self._shape)
        weights[:, -1] = (counts / self._n).log()
        self._point = self._evaluate(weights.view(-1))
        self._constant_loss = self._point.loss

    def fit(self, strength: float, *, roughly: bool = False) -> Weights:
        """The weights at scikit-learn's `C=strength`."""
        penalties = (self._unit_penalties / strength).repeat(self._shape[0])
        tolerance = _ROUGH_TOLERANCE if roughly else self._tolerance
        secants = deque((_secant(*each, penalties) for each in self._history), _REMEMBERED_STEPS)
        value = _penalised(self._point, penalties)
        for _ in range(_MOST_STEPS):
            here = self._point
            gradient = here.gradient.addcmul(penalties, here.weights)
            step = self._newton_step(gradient, penalties, secants)
            descent = float(gradient.dot(step))
            # A weak signal gains little over the constant, and a strong one leaves little loss.
            at_stake = min(value, self._constant_loss - value)
            if descent / 2 <= tolerance * at_stake + _RESOLUTION:
                break
            if (found := self._search(step, value, descent, penalties)) is None:
                break
            self._point, value = found
            move, change = self._point.weights - here.weights, self._point.gradient - here.gradient
            self._history.append((move, change))
            secants.append(_secant(move, change, penalties))
        return self._point.weights.view(self._shape)

    def could_reveal_more(self, strength: float, weakest: float) -> bool:
        """Whether one penalty suppresses a faint direction that the other would let through."""
        stiffness = self._unit_penalties / self._point.curvature.mean()
        return bool(((stiffness > strength) & (stiffness < 100 * weakest)).any())

    def _evaluate(self, flat: Flat) -> _Point:
        weights = flat.view(self._shape)
        loss, gradient = 0.0, torch.zeros_like(weights)
        misses = weights.new_zeros(len(weights), 1)
        for block, labels in zip(self._blocks, self._labels, strict=True):
            logs = (weights @ block).log_softmax(0)
            own = logs.gather(0, labels)
            loss -= float(own.sum())
            errors = logs.clamp_(min=_LEAST_LOG_PROBABILITY).exp_()
            errors.scatter_(0, labels, own.expm1_())
            gradient.addmm_(errors, block.T)
            misses += errors.abs_().sum(1, keepdim=True)
        # For calibrated probabilities, the mean absolute error is twice the variance p(1 - p).
        curvature = misses * (len(weights) / (len(weights) - 1) / 2 / self._n) + _RESOLUTION
        return _Point(flat, loss / self._n, gradient.view(-1) / self._n, curvature)

    def _newton_step(self, gradient: Flat, penalties: Flat, secants: Sequence[_Secant]) -> Flat:
        """L-BFGS's two loops, around a diagonal guess at the Hessian."""
        diagonal = self._point.curvature + penalties.view(self._shape)

        def guess(vector: Flat) -> Flat:
            solved = vector.view(self._shape) / diagonal
            # Moving all classes alike changes no probability.
            return solved.sub_(solved.mean(0)).view(-1)

        usable = [each for each in secants if each.bend > 0]  # rounding can spoil one
        step, shares = gradient.clone(), []
        for move, change, bend in reversed(usable):
            shares.append(float(move.dot(step)) / bend)
            step.sub_(change, alpha=shares[-1])
        step = guess(step)
        for _, change, bend in usable[-1:]:
            if (guessed := float(change.dot(guess(change)))) > 0:
                step *= bend / guessed
        for move, change, bend in usable:
            step.add_(move, alpha=shares.pop() - float(change.dot(step)) / bend)
        return step

    def _search(
        self, step: Flat, value: float, descent: float, penalties: Flat
    ) -> tuple[_Point, float] | None:
        """Shorten the step until it helps. `None` if rounding hides whatever is left to gain."""
        length = 1.0
        for _ in range(_MOST_BACKTRACKS):
            there = self._evaluate(self._point.weights.sub(step, alpha=length))
            reached, expected_fall = _penalised(there, penalties), length * descent
            if reached <= value - 1e-4 * expected_fall:
                return there, reached
            if expected_fall < _RESOLUTION:
                break
            excess = reached - value + expected_fall
            parabola = expected_fall / 2 / excess if math.isfinite(excess) else 0
            length *= min(0.5, max(0.1, parabola))
        return None


def _penalised(point: _Point, penalties: Flat) -> float:
    return point.loss + float(point.weights.dot(penalties * point.weights)) / 2


def _secant(move: Flat, loss_change: Flat, penalties: Flat) -> _Secant:
    change = loss_change.addcmul(penalties, move)
    return _Secant(move, change, float(move.dot(change)))
