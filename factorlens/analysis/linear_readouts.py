"""The default readouts: ridge and logistic regression, with penalties set on validation data.

Targets share all the work on the features. What depends on a target is computed for it alone: a
product over several would round differently, and a result must not depend on its company.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.logistic import Blocks, LogisticPath
from factorlens.analysis.principal_axes import CHUNK, PrincipalAxes, Rows
from factorlens.analysis.readout import IMPOSSIBLE, Readout
from factorlens.core.variables import Categorical, Variable

RIDGE_PENALTIES = tuple(10.0**power for power in range(1, -8, -1))  # for each sample
LOGISTIC_STRENGTHS = (1e-3, 1e-1, 1e1, 1e3)

_BLOCK = 4 * CHUNK

Labels = Shaped[Tensor, "n ..."]
Labelled = tuple[Variable, Labels, Labels]
"""A target's variable, with its labels for fitting and for validation."""

Affine = tuple[Float[Tensor, "d width"], Float[Tensor, " width"]]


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
                with torch.autocast("cpu", enabled=False):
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
        labels, checks = ([_flat(each[part]).split(CHUNK) for each in targets] for part in (1, 2))
        biases = [_flat(each[1]).mean(0, dtype=torch.float64) for each in targets]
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
        """On centred features, with the penalty that errs least and then has the least loss."""
        weight = self._whitener.new_zeros(self._fit.width, n_classes)
        bias = weight.new_full((n_classes,), IMPOSSIBLE)
        classes, numbers = labels.long().unique(return_inverse=True)
        if len(classes) == 1:
            return weight, bias.index_fill(0, classes, 0)
        # No penalty gets a class right that the fitting data lack, so those samples have no say.
        number_of = torch.full((n_classes,), -1)
        number_of[classes] = torch.arange(len(classes))
        check_numbers = number_of[checks.long()]
        blocks, check_blocks = self._whitened
        path = LogisticPath(blocks, self._principal.variances, numbers)
        tried = []
        for strength in LOGISTIC_STRENGTHS:
            weights = path.fit(strength)
            logits = torch.cat([weights @ block for block in check_blocks], dim=1)
            wrong = int((logits.max(0).indices != check_numbers).sum())
            loss = float(
                F.cross_entropy(logits[None], check_numbers[None], ignore_index=-1, reduction="sum")
            )
            overfits = any(wrong > before[0] and loss > before[1] for before in tried[-1:])
            tried.append((wrong, loss, weights))
            if overfits and not path.could_reveal_more(strength, LOGISTIC_STRENGTHS[-1]):
                break
        best = min(tried, key=lambda each: each[:2])[2].double()
        weight[:, classes], bias[classes] = self._whitener @ best[:, :-1].T, best[:, -1]
        return weight, bias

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
