"""The algorithm of Fu et al.'s Proposition 5.3 without a transformer, and its printed formulas."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from scipy import stats
from torch import Tensor


class Steps(NamedTuple):
    """The first two are of each example, and the rest of each item given the examples before it."""

    copied_factors: Float[Tensor, "batch n_context n_values"]
    mismatch: Float[Tensor, "batch n_context n_factors"]  # 1 if it contradicts an earlier example
    factor_votes: Float[Tensor, "batch n_items n_factors*n_labels"]
    total_mismatch: Float[Tensor, "batch n_items n_factors"]  # 1 if there has been any
    survives: Float[Tensor, "batch n_items n_factors"]
    votes: Float[Tensor, "batch n_items n_labels"]


def run_algorithm(
    values: Int[Tensor, "batch n_context+1 n_factors"],
    labels: Int[Tensor, "batch n_context"],
    factor_sizes: Sequence[int],
    n_labels: int,
) -> Steps:
    n = labels.shape[1]
    earlier = torch.ones(n + 1, n, dtype=torch.bool).tril(-1)[..., None]
    same_value = values[:, :, None] == values[:, None, :n]
    same_label = (labels[:, :, None] == labels[:, None])[..., None]
    mismatch = ((same_value[:, :n] != same_label) & earlier[:n]).any(2).double()
    total = F.pad(mismatch.cummax(1).values, (0, 0, 1, 0))
    matches, one_hots = (same_value & earlier).double(), F.one_hot(labels, n_labels).double()
    factor_votes = torch.einsum("bief,bel->bifl", matches, one_hots)
    votes = (factor_votes * (1 - total)[..., None]).sum(2)
    copied = [F.one_hot(values[:, :n, f], size) for f, size in enumerate(factor_sizes)]
    return Steps(
        torch.cat(copied, dim=-1).double(),
        mismatch,
        factor_votes.flatten(2),
        total,
        1 - total,
        votes,
    )


def printed_formulas(factor_sizes: Sequence[int], n_context: int) -> dict[str, "pd.Series[float]"]:
    """The paper's srs, and its cls plus chance, by examples seen. They assume equal sizes."""
    if len(set(factor_sizes)) > 1:
        return {}
    n_factors, v = len(factor_sizes), factor_sizes[0]
    tied = np.arange(2, n_factors + 1)
    missed = []
    for i in range(n_context + 1):
        j = np.arange(i + 1)
        pattern = ((v - 1) / v) ** (i - j) * (1 / v) ** j
        wrong = stats.binom.pmf(tied, n_factors, pattern[:, None]) @ ((tied - 1) / tied)
        missed.append(stats.binom.pmf(j, i, 1 / v) @ (wrong / np.maximum(pattern, 1e-300)))
    identified = 1 - np.cumprod(missed)
    seen_before = 1 - ((v - 1) / v) ** (np.arange(n_context + 1) - 1.0)
    accuracy = (v - 1) / v * seen_before * identified + 1 / v
    accuracy[0] = np.nan  # the formula starts at one example
    return {"factor": pd.Series(identified), "accuracy": pd.Series(accuracy)}
