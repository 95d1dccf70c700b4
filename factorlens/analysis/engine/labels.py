"""Labels and groups as users give them, and dividing rows into parts that share no group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.engine.plan import FEWEST_GROUPS, ThreeWaySplit
from factorlens.core.randomness import seeded_generator
from factorlens.core.variables import Categorical, Flat, Values, Variable, infer_variable

Labels = Shaped[Tensor, "n ..."]

SHARES = ThreeWaySplit(fit=0.6, validation=0.2, test=0.2)
IMPOSSIBLE = -1e9  # the logit of a class that the fitting data lack

_MOST_GAPS = 64
_MOST_SLOTS = 2**19  # more than any vocabulary has


@dataclass(frozen=True, init=False)
class Scattered(Categorical):
    """Classes with far-apart ids, such as a few tokens of a vocabulary.

    Values are ids. Encodings and predictions have a column for each of `ids`, and no gaps.
    """

    ids: tuple[int, ...]

    def __init__(self, ids: Sequence[int], shape: Sequence[int] = ()) -> None:
        super().__init__(len(ids), shape)
        object.__setattr__(self, "ids", tuple(ids))

    @property
    def slots(self) -> Int[Tensor, " slots"]:
        """The id that each of the scores from `by_id` stands for."""
        fits = self.ids[-1] < _MOST_SLOTS
        return torch.arange(self.ids[-1] + 1) if fits else torch.tensor(self.ids)

    def by_id(
        self, scores: Float[Tensor, "*lead n_classes"], missing: float = IMPOSSIBLE
    ) -> Float[Tensor, "*lead slots"]:
        """Each score at its own id, as users index them, unless the ids are too large for that."""
        spread = scores.new_full((*scores.shape[:-1], len(self.slots)), missing)
        spread[..., torch.searchsorted(self.slots, torch.tensor(self.ids))] = scores
        return spread

    def columns(self, values: Int[Tensor, "..."]) -> Int[Tensor, "..."]:
        """An id that is not among `ids` gets -1, which no prediction matches."""
        ids = values.new_tensor(self.ids)
        found = torch.searchsorted(ids, values.contiguous()).clamp_(max=len(ids) - 1)
        return found.where(ids[found] == values, -1)

    def encode(self, values: Values) -> Flat:
        return super().encode(self.columns(values))

    def loss(self, predictions: Flat, values: Values) -> Float[Tensor, "*lead"]:
        return super().loss(predictions, self.columns(values))

    def score(self, predictions: Flat, values: Values) -> Float[Tensor, "*lead"]:
        return super().score(predictions, self.columns(values))

    def check_values(self, what: str, values: Values) -> None:
        if values.is_floating_point():
            raise TypeError(f"{what} must hold integer class labels, got {values.dtype}.")


def variable_of(what: str, labels: Labels) -> Variable:
    """`infer_variable`, at a cost that grows with the number of classes and not with their ids."""
    if labels.is_floating_point() or int(labels.max()) < _MOST_GAPS or int(labels.min()) < 0:
        return infer_variable(what, labels)
    ids = labels.unique().tolist()
    if ids[-1] < len(ids) + _MOST_GAPS:
        return infer_variable(what, labels)
    return Scattered(ids if len(ids) > 1 else [0, *ids], labels.shape[1:])


def as_columns(variable: Variable, labels: Labels) -> Labels:
    """Classes by their place in a prediction, and not by their ids."""
    return variable.columns(labels) if isinstance(variable, Scattered) else labels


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


def as_labels(what: str, values: Any) -> Labels:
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
    part = torch.bucketize((place + 0.5) / n_groups, torch.tensor(SHARES).cumsum(0))
    return ThreeWaySplit(*((part == index).nonzero()[:, 0] for index in range(3)))
