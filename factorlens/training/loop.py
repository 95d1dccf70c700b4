"""The one optimisation loop. It takes a loss function, so models and subspaces share it."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.settings import TrainingSettings
from factorlens.core.storage import Tensors, under
from factorlens.training.muon import Muon, is_hidden_matrix


class NonFiniteLossError(FloatingPointError):
    """The loss or its gradient became NaN or infinite."""


class Loop:
    """Updates a module's trainable parameters.

    `loss_at(step)` must depend only on the step and the weights. Resuming then needs no random
    state, and nothing that runs between steps can disturb the data.
    """

    def __init__(
        self,
        module: nn.Module,
        loss_at: Callable[[int], Float[Tensor, ""]],
        settings: TrainingSettings,
    ) -> None:
        self.module, self.loss_at, self.settings = module, loss_at, settings
        self.losses: list[float] = []
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not self._trained:
            raise ValueError(
                "Every parameter is frozen, so there is nothing to train. "
                "Call model.requires_grad_(True)."
            )
        self._optimizers = _make_optimizers(self._trained, settings)

    @property
    def step(self) -> int:
        """The number of updates made."""
        return len(self.losses)

    def updates(self) -> Iterator[int]:
        """Make the remaining updates, pausing after each."""
        while self.step < self.settings.steps:
            self._update()
            yield self.step

    def _update(self) -> None:
        parameters = list(self._trained.values())
        self._clear_gradients()
        try:
            # Notebooks that use TransformerLens often switch gradients off globally.
            with torch.enable_grad():
                loss = self.loss_at(self.step)
                loss.backward(inputs=parameters)
            norm = nn.utils.clip_grad_norm_(parameters, self.settings.clip_norm or math.inf)
            value = loss.item()
            if not math.isfinite(value + norm.item()):
                raise NonFiniteLossError(
                    f"Stopped at step {self.step + 1}: non-finite "
                    + ("gradient" if math.isfinite(value) else f"loss ({value})")
                    + f". The weights are those after step {self.step}. Lower lr (now "
                    f"{self.settings.lr}), use precision='fp32', or look for NaN in the data."
                )
            for optimizer in self._optimizers.values():
                optimizer.param_groups[0]["lr"] = self.settings.rate_at(self.step)
                optimizer.step()
        finally:
            self._clear_gradients()
        self.losses.append(value)

    def _clear_gradients(self) -> None:
        for optimizer in self._optimizers.values():
            optimizer.zero_grad()

    def state(self) -> Tensors:
        """All that a resumed loop needs."""
        tensors = {f"weights/{name}": value for name, value in self.module.state_dict().items()}
        for kind, optimizer in self._optimizers.items():
            for name, parameter in self._trained.items():
                for key, value in optimizer.state.get(parameter, {}).items():
                    tensors[f"{kind}/{name}/{key}"] = value
        return {**tensors, "losses": torch.tensor(self.losses, dtype=torch.float64)}

    def restore(self, state: Tensors) -> None:
        self.module.load_state_dict(under(state, "weights/"))
        names = {parameter: name for name, parameter in self._trained.items()}
        for kind, optimizer in self._optimizers.items():
            own = optimizer.param_groups[0]["params"]
            moments = [under(state, f"{kind}/{names[parameter]}/") for parameter in own]
            optimizer.load_state_dict(
                {
                    "state": {index: values for index, values in enumerate(moments) if values},
                    "param_groups": optimizer.state_dict()["param_groups"],
                }
            )
        self.losses = state["losses"].tolist()


def _make_optimizers(
    trained: Mapping[str, nn.Parameter], settings: TrainingSettings
) -> dict[str, torch.optim.Optimizer]:
    uses_muon = settings.optimizer == "muon"
    matrices = {name: p for name, p in trained.items() if uses_muon and is_hidden_matrix(name)}
    optimizers: dict[str, torch.optim.Optimizer] = {}
    if matrices:
        optimizers["muon"] = Muon(
            matrices, momentum=settings.betas[0], weight_decay=settings.weight_decay
        )
    if others := [p for name, p in trained.items() if name not in matrices]:
        optimizers["adam"] = torch.optim.AdamW(
            others,
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=all(p.device.type in ("cpu", "cuda") for p in others),
        )
    return optimizers
