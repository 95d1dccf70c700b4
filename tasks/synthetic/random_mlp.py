"""ReLU networks with one hidden layer, whose parameters are all standard normal."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_MOST_PARAMETERS = 2**24  # each episode has its own


class RandomMLP(NamedTuple):
    d_in: int
    d_hidden: int
    d_out: int

    @property
    def n_parameters(self) -> int:
        return (self.d_in + 1) * self.d_hidden + (self.d_hidden + 1) * self.d_out

    def checked(self) -> "RandomMLP":
        if self.n_parameters > _MOST_PARAMETERS:
            raise ValueError(
                f"Each network would have {self.n_parameters:,} parameters, and the limit is "
                f"{_MOST_PARAMETERS:,}. Lower dim or hidden."
            )
        return self

    def apply(
        self, x: Float[Tensor, "batch n d_in"], parameters: Float[Tensor, "batch n_parameters"]
    ) -> Float[Tensor, "batch n d_out"]:
        """The parameters are two `[inputs + 1, outputs]` matrices, with the biases last."""
        first, second = parameters.tensor_split([(self.d_in + 1) * self.d_hidden], dim=-1)
        hidden = (_with_ones(x) @ first.unflatten(-1, (-1, self.d_hidden))).relu()
        return _with_ones(hidden) @ second.reshape(len(x), -1, self.d_out)

    def covariance(
        self, left: Float[Tensor, "batch n d_in"], right: Float[Tensor, "batch m d_in"]
    ) -> Float[Tensor, "batch n m"]:
        """Of one output over the parameters: the arc-cosine kernel of Cho and Saul."""
        left, right = _with_ones(left), _with_ones(right)
        norms = left.norm(dim=-1)[:, :, None] * right.norm(dim=-1)[:, None]
        cosine = (left @ right.mT / norms).clamp(-1, 1)
        angle = torch.acos(cosine)
        per_unit: Tensor = norms * (angle.sin() + (math.pi - angle) * cosine) / (2 * math.pi)
        return self.d_hidden * per_unit + 1


def _with_ones(x: Float[Tensor, "batch n d"]) -> Float[Tensor, "batch n d+1"]:
    return F.pad(x, (0, 1), value=1.0)
