"""Dividing data into fit, validation and test parts that share no episode or item."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.engine.plan import FEWEST_GROUPS, ThreeWaySplit
from factorlens.core.randomness import derive_seed, seeded_generator

_SHARES = (0.6, 0.2, 0.2)


def as_tensor(what: str, values: Any) -> Shaped[Tensor, "n ..."]:
    try:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{what} must be a tensor or an array of numbers. Encode class names as integers."
        ) from error
    if tensor.ndim == 0 or not len(tensor):
        raise ValueError(f"{what} needs a row for each sample, got shape {list(tensor.shape)}.")
    return tensor.detach().long() if tensor.dtype == torch.bool else tensor.detach()


def as_labels(what: str, values: Any) -> Shaped[Tensor, "n ..."]:
    """On the CPU, in a type that torch computes with: classes as int64, and no half precision."""
    labels = as_tensor(what, values).cpu()
    if labels.is_complex():
        raise TypeError(f"{what} must be real. Pass torch.view_as_real of them.")
    if not labels.is_floating_point():
        return labels.long()
    return labels if labels.dtype == torch.float64 else labels.float()


def number_groups(groups: Any, n_rows: int) -> Int[Tensor, " n"]:
    """Any labels as the numbers from 0. Without labels, each row is its own group."""
    if groups is None:
        return torch.arange(n_rows)
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape != (n_rows,):
        raise ValueError(f"groups has shape {list(labels.shape)}, but there are {n_rows} rows.")
    return torch.from_numpy(np.unique(labels, return_inverse=True)[1])


def split_groups(groups: Int[Tensor, " n"], seed: int) -> ThreeWaySplit[Int[Tensor, " rows"]]:
    """The rows of each part, such that no group is in two."""
    n_groups = int(groups.max()) + 1
    if n_groups < FEWEST_GROUPS:
        raise ValueError(
            f"There are {n_groups} independent rows or groups, and {FEWEST_GROUPS} are needed to "
            "hold some out."
        )
    place = torch.randperm(n_groups, generator=seeded_generator(seed, "split"))[groups]
    part = torch.bucketize((place + 0.5) / n_groups, torch.tensor(_SHARES).cumsum(0))
    return ThreeWaySplit(*((part == index).nonzero()[:, 0] for index in range(3)))


def item_ids(x: Shaped[Tensor, "n width"]) -> Int[Tensor, " n"]:
    """A hash of each item, rounded so that a last-digit difference does not make a new one."""
    if x.is_floating_point():
        x = (x.bfloat16() + 0.0).view(torch.int16)  # adding zero turns -0.0 into 0.0
    multipliers = np.random.RandomState(0).randint(2**62, size=x.shape[1], dtype=np.int64)
    return (x.long() * torch.from_numpy(multipliers)).sum(-1)


def item_lots(ids: Int[Tensor, " n"], seed: int) -> Float[Tensor, " n"]:
    """A number in [0, 1) for each item, the same however often and wherever it is drawn."""
    items, inverse = ids.unique(return_inverse=True)
    lots = [derive_seed(seed, "item", item) / 2**63 for item in items.tolist()]
    return torch.tensor(lots, dtype=torch.float64)[inverse]


def is_test_item(ids: Int[Tensor, " n"], seed: int) -> Bool[Tensor, " n"]:
    return item_lots(ids, seed) >= 1 - _SHARES[2]


def share_items(first: Int[Tensor, " n"], second: Int[Tensor, " m"]) -> bool:
    return bool(torch.isin(first, second).any())


def hold_out_items(
    ids: ThreeWaySplit[Int[Tensor, " n"]], seed: int
) -> ThreeWaySplit[Bool[Tensor, " n"]]:
    """Which rows to keep, so that no item is in two parts.

    Parts that overlap draw lots for every item. Drawing only for the shared ones would leave
    too many rare items in each.
    """
    kept = ids.map(lambda part: torch.ones_like(part, dtype=torch.bool))
    lots = ids.map(lambda part: item_lots(part, seed))
    fit_end, validation_end = _SHARES[0], 1 - _SHARES[2]
    if share_items(ids.test, torch.cat([ids.fit, ids.validation])):
        between = (fit_end <= lots.validation) & (lots.validation < validation_end)
        kept = ThreeWaySplit(lots.fit < fit_end, between, is_test_item(ids.test, seed))
    elif share_items(ids.fit, ids.validation):
        fit_end /= validation_end
        kept = ThreeWaySplit(lots.fit < fit_end, lots.validation >= fit_end, kept.test)
    if not all(mask.any() for mask in kept):
        raise ValueError(
            f"The task has only {len(torch.cat(ids).unique())} distinct items, too few to hold "
            "some out. Probe a task with more items."
        )
    return kept
