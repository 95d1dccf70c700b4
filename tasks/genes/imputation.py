"""Filling in masked values from the visible ones, with a low-rank Gaussian."""

from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

_RANK = 32


class LowRankGaussian(NamedTuple):
    """Its covariance is `loadings @ loadings.T + diag(noise)`."""

    mean: Float[Tensor, " d"]
    loadings: Float[Tensor, "d rank"]
    noise: Float[Tensor, " d"]

    @classmethod
    def fit(cls, rows: Float[Tensor, "n d"]) -> Self:
        """Probabilistic PCA with each column's own variance. Up to 33 columns, nothing is lost."""
        from sklearn.utils.extmath import randomized_svd  # slow to import

        mean, rank = rows.mean(0), min(_RANK, rows.shape[1] - 1)
        scaled = (rows - mean) / len(rows) ** 0.5
        _, singular, axes = randomized_svd(scaled.numpy(), rank, random_state=0)
        strengths = torch.from_numpy(singular).double() ** 2
        variances = scaled.square().sum(0).double()
        rest = (variances.sum() - strengths.sum()) / (rows.shape[1] - rank)
        loadings = torch.from_numpy(axes).double().T * (strengths - rest).clamp(min=0).sqrt()
        floor = 1e-4 * float(variances.mean()) + 1e-12
        return cls(mean.double(), loadings, (variances - loadings.square().sum(1)).clamp(min=floor))

    def impute(
        self, values: Float[Tensor, "*lead d"], masked: Bool[Tensor, "*lead d"]
    ) -> Float[Tensor, "*lead d"]:
        """The conditional mean of the masked values, beside the visible ones."""
        mean, loadings, noise = self
        rank, weights = loadings.shape[1], ~masked.cpu() / noise
        outer = (loadings[:, :, None] * loadings[:, None, :]).flatten(1)
        precision = (weights @ outer).unflatten(-1, (rank, rank)) + noise.new_ones(rank).diag()
        evidence = (weights * (values.cpu() - mean)) @ loadings
        scores = torch.linalg.solve(precision, evidence[..., None])[..., 0]
        return torch.where(masked, (mean + scores @ loadings.T).to(values), values)
