"""Labels whose classes have scattered ids, such as a few tokens of a vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from factorlens.core.variables import Categorical, Variable, infer_variable

IMPOSSIBLE = -1e9  # the logit of a class that the fitting data lack

_MOST_GAPS = 64
_MOST_SLOTS = 2**19  # more than any vocabulary has


@dataclass(frozen=True, init=False)
class Scattered(Categorical):
    """Values are ids. Encodings and predictions have a column for each of `ids`, and no gaps."""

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

    def encode(self, values: Shaped[Tensor, "..."]) -> Float[Tensor, "*lead width"]:
        return super().encode(self.columns(values))

    def loss(
        self, predictions: Float[Tensor, "*lead width"], values: Shaped[Tensor, "..."]
    ) -> Float[Tensor, "*lead"]:
        return super().loss(predictions, self.columns(values))

    def score(
        self, predictions: Float[Tensor, "*lead width"], values: Shaped[Tensor, "..."]
    ) -> Float[Tensor, "*lead"]:
        return super().score(predictions, self.columns(values))

    def check_values(self, what: str, values: Shaped[Tensor, "..."]) -> None:
        if values.is_floating_point():
            raise TypeError(f"{what} must hold integer class labels, got {values.dtype}.")


def variable_of(what: str, labels: Shaped[Tensor, "n ..."]) -> Variable:
    """`infer_variable`, at a cost that grows with the number of classes and not with their ids."""
    if labels.is_floating_point() or int(labels.max()) < _MOST_GAPS or int(labels.min()) < 0:
        return infer_variable(what, labels)
    ids = labels.unique().tolist()
    if ids[-1] < len(ids) + _MOST_GAPS:
        return infer_variable(what, labels)
    return Scattered(ids if len(ids) > 1 else [0, *ids], labels.shape[1:])


def without_gaps(variable: Variable) -> Variable:
    if isinstance(variable, Scattered):
        return Categorical(variable.n_classes, variable.shape)
    return variable


def as_columns(variable: Variable, labels: Shaped[Tensor, "n ..."]) -> Shaped[Tensor, "n ..."]:
    """The labels as values of `without_gaps(variable)`."""
    return variable.columns(labels) if isinstance(variable, Scattered) else labels
