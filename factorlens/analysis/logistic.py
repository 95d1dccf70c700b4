"""Multinomial logistic regression along a path of L2 penalties, on whitened features.

It minimises what scikit-learn's `LogisticRegression` does. Whitening makes the loss about equally
curved along every feature, and the penalty stays diagonal, so L-BFGS needs few steps.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

Blocks = Sequence[Float[Tensor, "rank+1 block"]]
"""Whitened features in float32, with a column for each sample and a last row of ones."""

Weights = Float[Tensor, "classes rank+1"]

_MOST_STEPS = 500
_MOST_BACKTRACKS = 20
_REMEMBERED_STEPS = 10
_RESOLUTION = 1e-7  # of a float32 loss
_LEAST_LOG_PROBABILITY = -50.0  # lower ones lead to subnormal numbers, which are slow


class _Point(NamedTuple):
    """Weights, with the loss there and its derivatives, all without the penalty."""

    weights: Weights
    loss: float
    gradient: Weights
    curvature: Float[Tensor, "classes 1"]


class LogisticPath:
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
        # With two classes scikit-learn has one weight vector, the difference of these two.
        penalties = (2 if len(counts) == 2 else 1) / (self._n * variances)
        self._unit_penalties = torch.cat([penalties, penalties.new_zeros(1)]).float()
        # With few samples, one changed prediction shows in the score, and a step costs little.
        self._tolerance = min(1e-3, 1e-7 * self._n)
        self._history: deque[tuple[Weights, Weights]] = deque(maxlen=_REMEMBERED_STEPS)
        weights = blocks[0].new_zeros(len(counts), len(blocks[0]))
        weights[:, -1] = (counts / self._n).log()
        self._point = self._evaluate(weights)
        self._constant_loss = self._point.loss

    def fit(self, strength: float) -> Weights:
        """The weights at scikit-learn's `C=strength`."""
        penalties = self._unit_penalties / strength
        for _ in range(_MOST_STEPS):
            here = self._point
            value = _penalised(here, penalties)
            gradient = here.gradient.addcmul(penalties, here.weights)
            step = self._newton_step(gradient, penalties)
            descent = _dot(gradient, step)
            # A weak signal gains little over the constant, and a strong one leaves little loss.
            at_stake = min(value, self._constant_loss - value)
            if descent / 2 <= self._tolerance * at_stake + _RESOLUTION:
                break
            if (there := self._search(step, value, descent, penalties)) is None:
                break
            self._history.append((there.weights - here.weights, there.gradient - here.gradient))
            self._point = there
        return self._point.weights

    def could_reveal_more(self, strength: float, weakest: float) -> bool:
        """Whether one penalty suppresses a faint direction that the other would let through."""
        stiffness = self._unit_penalties / self._point.curvature.mean()
        return bool(((stiffness > strength) & (stiffness < 100 * weakest)).any())

    def _evaluate(self, weights: Weights) -> _Point:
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
        return _Point(weights, loss / self._n, gradient / self._n, curvature)

    def _newton_step(self, gradient: Weights, penalties: Float[Tensor, " rank+1"]) -> Weights:
        """L-BFGS's two loops, around a diagonal guess at the Hessian."""
        diagonal = self._point.curvature + penalties

        def guess(vector: Weights) -> Weights:
            solved = vector / diagonal
            return solved - solved.mean(0)  # moving all classes alike changes no probability

        step, pairs = gradient.clone(), []
        for move, loss_change in reversed(self._history):
            change = loss_change.addcmul(penalties, move)
            if (bend := _dot(move, change)) > 0:
                share = _dot(move, step) / bend
                step.sub_(change, alpha=share)
                pairs.append((move, change, bend, share))
        step = guess(step)
        if pairs:
            _, change, bend, _ = pairs[0]
            if (guessed := _dot(change, guess(change))) > 0:
                step *= bend / guessed
        for move, change, bend, share in reversed(pairs):
            step.add_(move, alpha=share - _dot(change, step) / bend)
        return step

    def _search(
        self, step: Weights, value: float, descent: float, penalties: Float[Tensor, " rank+1"]
    ) -> _Point | None:
        """Shorten the step until it helps. `None` if rounding hides whatever is left to gain."""
        length = 1.0
        for _ in range(_MOST_BACKTRACKS):
            there = self._evaluate(self._point.weights.sub(step, alpha=length))
            rise, expected_fall = _penalised(there, penalties) - value, length * descent
            if rise <= -1e-4 * expected_fall:
                return there
            if expected_fall < _RESOLUTION:
                break
            parabola = expected_fall / 2 / (rise + expected_fall) if math.isfinite(rise) else 0
            length *= min(0.5, max(0.1, parabola))
        return None


def _penalised(point: _Point, penalties: Float[Tensor, " rank+1"]) -> float:
    return point.loss + _dot(point.weights, penalties * point.weights) / 2


def _dot(first: Weights, second: Weights) -> float:
    return float(first.view(-1).dot(second.view(-1)))
