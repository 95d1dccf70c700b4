"""Muon (Jordan et al. 2024): momentum, with each matrix's update made nearly orthogonal.

torch has one from 2.9 on, but it takes no weights with a head axis, and works in bfloat16, which
most CPUs emulate slowly.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor, nn

Matrices = Float[Tensor, "matrix rows columns"]

_HIDDEN_MATRICES = ("W_Q", "W_K", "W_V", "W_O", "W_in", "W_out")
_READ_BY_HEAD = ("W_Q", "W_K", "W_V")
_QUINTIC = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4
_ADAM_UPDATE_SIZE = 0.2  # root mean square; matching it lets both share one learning rate


def is_hidden_matrix(name: str) -> bool:
    """Embeddings, outputs, biases and gains train better with Adam."""
    return name.rpartition(".")[2] in _HIDDEN_MATRICES


def hidden_matrices(module: nn.Module) -> set[str]:
    """Their names. A module that does not use ours may have a set of them under this name."""
    listed = getattr(module, "hidden_matrices", ())
    return {name for name, p in module.named_parameters() if is_hidden_matrix(name) or p in listed}


class Muon(torch.optim.Optimizer):
    """Matrices of one shape are updated together, since small ones are bound by kernel launches.

    Attributes:
        found_inf: As in torch's fused optimisers, the weights stay as they are while this is 1.
    """

    found_inf: Float[Tensor, ""] | None = None

    def __init__(
        self, matrices: Mapping[str, Tensor], *, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(matrices.values(), {"lr": 0.0})
        self._momentum, self._weight_decay = momentum, weight_decay
        self._alike: dict[tuple[torch.Size, torch.device, bool], list[Tensor]] = defaultdict(list)
        for name, weight in matrices.items():
            self._alike[weight.shape, weight.device, name.endswith(_READ_BY_HEAD)].append(weight)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for (_, _, by_head), alike in self._alike.items():
            if gradients := {each: each.grad for each in alike if each.grad is not None}:
                self._update(list(gradients), list(gradients.values()), by_head)

    def _update(self, weights: list[Tensor], gradients: list[Tensor], by_head: bool) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["average"] = torch.zeros_like(weight)
        averages = [self.state[weight]["average"] for weight in weights]
        torch._foreach_lerp_(averages, gradients, 1 - self._momentum)
        updates = torch.stack(gradients).lerp_(torch.stack(averages), self._momentum)  # Nesterov
        view = updates.mT if by_head else updates  # all heads form one matrix
        matrices = orthogonalise(view.flatten(1, -2))
        view.copy_(matrices.reshape(view.shape))

        lr, size = self.param_groups[0]["lr"], _ADAM_UPDATE_SIZE * max(matrices.shape[1:]) ** 0.5
        decay = 1 - lr * self._weight_decay
        if self.found_inf is not None:
            # Here `lr` is a tensor on the device.
            updates.mul_(-lr * size).masked_fill_(self.found_inf.bool(), 0.0)
            torch._foreach_mul_(weights, decay.masked_fill_(self.found_inf.bool(), 1.0).to(updates))
            torch._foreach_add_(weights, updates.unbind())
            return
        if self._weight_decay:
            torch._foreach_mul_(weights, decay)
        torch._foreach_add_(weights, updates.unbind(), alpha=-lr * size)


def orthogonalise(matrices: Matrices) -> Matrices:
    """Newton-Schulz steps, which keep the singular vectors and bring the values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    matrices = matrices / norms.clamp(min=1e-12)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
