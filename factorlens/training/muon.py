"""Muon (Jordan et al. 2024): momentum, with each matrix's update made nearly orthogonal.

torch has one from 2.9 on, but it takes no weights with a head axis, and works in bfloat16, which
most CPUs emulate slowly.
"""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

_HIDDEN_MATRICES = ("W_Q", "W_K", "W_V", "W_O", "W_in", "W_out")
_READ_BY_HEAD = ("W_Q", "W_K", "W_V")
_QUINTIC = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4
_ADAM_UPDATE_SIZE = 0.2  # root mean square; matching it lets both share one learning rate


def is_hidden_matrix(name: str) -> bool:
    """Embeddings, outputs, biases and gains train better with Adam."""
    return name.rpartition(".")[2] in _HIDDEN_MATRICES


class Muon(torch.optim.Optimizer):
    def __init__(
        self, matrices: Mapping[str, Tensor], *, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(matrices.values(), {"lr": 0.0})
        self._matrices, self._momentum, self._weight_decay = matrices, momentum, weight_decay

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        lr = self.param_groups[0]["lr"]
        for name, weight in self._matrices.items():
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state["average"] = torch.zeros_like(weight)
            state["average"].lerp_(weight.grad, 1 - self._momentum)
            update = weight.grad.lerp(state["average"], self._momentum)  # Nesterov
            if name.endswith(_READ_BY_HEAD):  # all heads form one matrix
                weight, update = weight.mT, update.mT
            matrix = orthogonalise(update.flatten(0, -2))
            size = _ADAM_UPDATE_SIZE * max(matrix.shape) ** 0.5
            weight.mul_(1 - lr * self._weight_decay)
            weight.add_(matrix.reshape(weight.shape), alpha=-lr * size)


def orthogonalise(matrix: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    """Newton-Schulz steps, which keep the singular vectors and bring the values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
