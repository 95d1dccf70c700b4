"""Features whose spread a few rows decide: rarely active ones, and constants that may jump.

A new row can lie thousands of standard deviations out along such a feature. A weight that was
fitted to noise then ruins the answer, so these features have to earn their place.
"""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from factorlens.analysis.readouts.principal_axes import CHUNK, MatrixView, Moments, PrincipalAxes

_MOST_PICKS = 64
_LEAST_REACH = 8  # in standard deviations
_SPENT = 1e-12  # of a unit variance


def find_erratic(
    moments: Moments, n_rows: int, others: Sequence[MatrixView] = ()
) -> Bool[Tensor, " d"]:
    """Where one row, of the fit or of `others`, would hold a tenth of the fit's variance."""
    bounds = torch.cat([moments.bounds, *(each.bounds() for each in others)])
    reach = (bounds - moments.mean).abs().amax(0) / moments.scale
    return reach > max(_LEAST_REACH, math.sqrt(n_rows / 10))


def correlations(
    principal: PrincipalAxes, rows: MatrixView, targets: Float[Tensor, "n width"]
) -> Float[Tensor, "rank width"]:
    """Between the whitened features and each target."""
    mean, scale, _ = Moments.of(MatrixView(targets))
    product = mean.new_zeros(rows.width, len(mean))
    for x, y in zip(principal.centred(rows), targets.split(CHUNK), strict=True):
        product.addmm_(x.T, (y - mean) / scale)
    return principal.whitener().T @ product / len(rows)


def with_evidence(
    principal: PrincipalAxes, rows: MatrixView, targets: Float[Tensor, "n width"]
) -> Int[Tensor, " picked"]:
    """Forward selection: features join one by one, while they explain more than chance would."""
    features, unexplained = principal.loadings(), correlations(principal, rows, targets)
    residual = unexplained.new_ones(unexplained.shape[1])
    # About one selection in 200 takes a feature that has nothing to do with the targets.
    chance = (2 * math.log(len(features) * len(residual)) + 8) / len(rows)
    covariances, variances = features @ unexplained, features.square().sum(1)
    picked, directions = [], features[:0]
    for _ in range(_MOST_PICKS):
        shares = covariances.square() / variances.where(variances > _SPENT, torch.inf)[:, None]
        share, best = (shares / residual.clamp(min=_SPENT)).amax(1).max(0)
        if share <= chance:
            break
        direction = features[best] - (directions @ features[best]) @ directions
        direction /= direction.norm()
        overlap, explained = features @ direction, direction @ unexplained
        covariances -= overlap[:, None] * explained
        variances -= overlap.square()
        residual -= explained.square()
        picked.append(int(best))
        directions = torch.cat([directions, direction[None]])
    return torch.tensor(sorted(picked), dtype=torch.long)


def trusted(erratic: Bool[Tensor, " d"], picked: Int[Tensor, " picked"]) -> Int[Tensor, " kept"]:
    return (~erratic).index_fill(0, picked, True).nonzero()[:, 0]
