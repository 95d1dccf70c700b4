"""The one optimisation loop. It takes a loss function, so models and subspaces share it."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.definition import TrainingSettings
from factorlens.core.storage import Tensors, under
from factorlens.training.muon import Muon, hidden_matrices

LossAndNorm = Float[Tensor, " loss_and_norm"]

_STEPS_BETWEEN_READS = 50


class NonFiniteLossError(FloatingPointError):
    """The loss or its gradient became NaN or infinite."""


class Loop:
    """Updates a module's trainable parameters.

    `loss_at(step)` must depend only on the step and the weights. Resuming then needs no random
    state, and nothing that runs between steps can disturb the data.

    On CUDA the host does not wait for a step. Losses stay on the device until `catch_up`, and from
    the first non-finite one on, a flag there makes the optimisers leave the weights alone.

    Attributes:
        step: The number of updates made.
        is_updating: Whether an update is half made.
    """

    def __init__(
        self,
        module: nn.Module,
        loss_at: Callable[[int], Float[Tensor, ""]],
        settings: TrainingSettings,
    ) -> None:
        self.module, self.loss_at, self.settings = module, loss_at, settings
        self.step, self.is_updating = 0, False
        self._losses: list[float] = []
        self._unread: list[LossAndNorm] = []
        self._failure: str | None = None
        self._trained: dict[str, nn.Parameter] = {}
        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        self._found_inf: Float[Tensor, ""] | None = None
        self.follow_module()

    def follow_module(self) -> None:
        """Train the parameters that the module has now. Those that it had keep their moments."""
        named = dict(self.module.named_parameters())
        self._parameters = [p for p in named.values() if p.requires_grad]
        if not self._parameters:
            raise ValueError(
                "Every parameter is frozen, so there is nothing to train. "
                "Call model.requires_grad_(True)."
            )
        known = set(self._trained.values())
        if known.issuperset(self._parameters):
            return
        self.catch_up()
        moments = {p: own for each in self._optimizers.values() for p, own in each.state.items()}
        self._trained = {name: p for name, p in named.items() if p.requires_grad or p in known}
        self._optimizers = _make_optimizers(
            self._trained, hidden_matrices(self.module), self.settings
        )
        device, self._found_inf = self._parameters[0].device, None
        if device.type == "cuda" and all(
            p.device == device and _is_dense(p) for p in self._trained.values()
        ):
            self._found_inf = torch.zeros((), dtype=torch.float32, device=device)
            self._rate = torch.zeros((), dtype=torch.float32, device=device)
        for optimizer in self._optimizers.values():
            group = optimizer.param_groups[0]
            optimizer.state.update({p: moments[p] for p in group["params"] if p in moments})
            if self.stays_on_device:
                vars(optimizer)["found_inf"] = self._found_inf  # as torch's GradScaler does
                group["capturable"] = True
                vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True

    @property
    def stays_on_device(self) -> bool:
        """Whether `descend` touches nothing on the host, so that it can be recorded."""
        return self._found_inf is not None

    @property
    def losses(self) -> list[float]:
        """One for each update. It waits for the device."""
        self.catch_up()
        return self._losses

    @property
    def last_loss_read(self) -> float | None:
        return self._losses[-1] if self._losses else None

    def updates(self) -> Iterator[int]:
        """Make the remaining updates, pausing after each."""
        while self.step < self.settings.steps:
            self.update()
            yield self.step

    def update(self, descend: Callable[[], LossAndNorm | None] | None = None) -> None:
        """`descend` stands in for `self.descend` on this step's loss, as a replay of it does."""
        rate = self.settings._rate_at(self.step)
        for optimizer in self._optimizers.values():
            # A recorded step reads it from the device.
            optimizer.param_groups[0]["lr"] = self._rate if self.stays_on_device else rate
        if self.stays_on_device:
            self._rate.fill_(rate)
        both = descend() if descend else self.descend(lambda: self.loss_at(self.step))
        if both is not None:
            self._unread.append(both)
        self.step += 1
        if self.step % _STEPS_BETWEEN_READS == 0 or self.step == self.settings.steps:
            self.catch_up()
        self.is_updating = False

    def descend(
        self, loss_of: Callable[[], Float[Tensor, ""] | tuple[Float[Tensor, ""], Float[Tensor, ""]]]
    ) -> LossAndNorm | None:
        """`loss_of` gives the loss, or else what to differentiate and then the loss to report."""
        self._clear_gradients()
        try:
            # Notebooks that use TransformerLens often switch gradients off globally.
            with torch.enable_grad():
                given = loss_of()
                objective, loss = given if isinstance(given, tuple) else (given, given)
                objective.backward(inputs=self._parameters)
            norm = nn.utils.clip_grad_norm_(self._parameters, self.settings.clip_norm or math.inf)
            self.is_updating, both = True, None
            if self._found_inf is None:
                self._record(loss.item(), norm.item())
            else:
                both = torch.stack([loss.detach().reshape(()).to(norm.device), norm])
                self._found_inf.masked_fill_(~both.isfinite().all(), 1.0)
            for optimizer in self._optimizers.values():
                optimizer.step()
        finally:
            self._clear_gradients()
        return both

    def catch_up(self) -> None:
        """Wait for the device, and raise if one of the steps so far was not finite."""
        if self._failure:
            raise NonFiniteLossError(self._failure)
        if self._unread:
            unread, self._unread = self._unread, []
            for loss, norm in torch.stack(unread).tolist():
                self._record(loss, norm)

    def _record(self, loss: float, norm: float) -> None:
        if not (math.isfinite(loss) and math.isfinite(norm)):
            self.step = len(self._losses)
            self._failure = (
                f"Stopped at step {self.step + 1}: non-finite "
                + ("gradient" if math.isfinite(loss) else f"loss ({loss})")
                + f". The weights are those after step {self.step}. Lower lr (now "
                f"{self.settings.lr}), use precision='fp32', or look for NaN in the data."
            )
            raise NonFiniteLossError(self._failure)
        self._losses.append(loss)

    def _clear_gradients(self) -> None:
        for parameter in self._trained.values():
            parameter.grad = None

    def state(self) -> Tensors:
        """All that a resumed loop needs."""
        tensors = {f"weights/{name}": value for name, value in self.module.state_dict().items()}
        for kind, optimizer in self._optimizers.items():
            for name, parameter in self._trained.items():
                for key, value in optimizer.state.get(parameter, {}).items():
                    tensors[f"{kind}/{name}/{key}"] = value
        return {**tensors, "losses": torch.tensor(self.losses, dtype=torch.float64, device="cpu")}

    def restore(self, state: Tensors) -> None:
        self.module.load_state_dict(under(state, "weights/"))
        names = {parameter: name for name, parameter in self._trained.items()}
        for kind, optimizer in self._optimizers.items():
            own = optimizer.param_groups[0]["params"]
            moments = [_laid_out_as(p, under(state, f"{kind}/{names[p]}/")) for p in own]
            optimizer.load_state_dict(
                {
                    "state": {index: values for index, values in enumerate(moments) if values},
                    "param_groups": optimizer.state_dict()["param_groups"],
                }
            )
        self._losses = state["losses"].tolist()
        self.step = len(self._losses)


def _make_optimizers(
    trained: Mapping[str, nn.Parameter], hidden: set[str], settings: TrainingSettings
) -> dict[str, torch.optim.Optimizer]:
    uses_muon = settings.optimizer == "muon"
    matrices = {name: p for name, p in trained.items() if uses_muon and name in hidden}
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
            fused=all(p.device.type in ("cpu", "cuda") and _is_dense(p) for p in others),
        )
    return optimizers


def _is_dense(weight: Tensor) -> bool:
    """Fused AdamW writes flat memory, so in a slice of a matrix it would move the neighbours."""
    return weight.stride() == torch.empty_like(weight, device="meta").stride()


def _laid_out_as(weight: Tensor, moments: Tensors) -> Tensors:
    """Fused AdamW pairs numbers by their place in memory, and a file holds them row by row."""
    return {
        key: torch.empty_like(weight).copy_(value) if value.ndim else value
        for key, value in moments.items()
    }
