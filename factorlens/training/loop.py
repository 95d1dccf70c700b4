"""The one optimisation loop, and its optimisers. Models and subspaces share it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.definition import TrainingSettings
from factorlens.core.progress import new_bar
from factorlens.core.storage import Tensors, under

Scalar = Float[Tensor, ""]
LossAndNorm = Float[Tensor, " loss_and_norm"]
Matrices = Float[Tensor, "matrix rows columns"]

_STEPS_BETWEEN_READS = 50
# Embeddings, outputs, biases and gains train better with Adam.
_HIDDEN_MATRICES = ("W_Q", "W_K", "W_V", "W_O", "W_in", "W_out")
_READ_BY_HEAD = ("W_Q", "W_K", "W_V")
_ADAM_UPDATE_SIZE = 0.2  # root mean square; Muon matches it, so that both share one learning rate


class Loop:
    """Updates a module's trainable parameters.

    `loss_at(step)` must depend only on the step and the weights. Resuming then needs no random
    state, and nothing that runs between steps can disturb the data.

    On CUDA the host does not wait for a step. Losses stay on the device until `catch_up`, and from
    the first non-finite one on, a flag there makes the optimisers leave the weights alone.

    Attributes:
        step: The number of updates made.
        is_updating: Whether an update is half made.
        losses_read: The losses up to the last `catch_up`.
    """

    def __init__(
        self, module: nn.Module, loss_at: Callable[[int], Scalar], settings: TrainingSettings
    ) -> None:
        self.module, self.loss_at, self.settings = module, loss_at, settings
        self.step, self.is_updating = 0, False
        self.losses_read: list[float] = []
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
        self._optimizers = self._make_optimizers()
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

    def _make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        betas, decay = self.settings.betas, self.settings.weight_decay
        hidden = hidden_matrices(self.module) if self.settings.optimizer == "muon" else ()
        optimizers: dict[str, torch.optim.Optimizer] = {}
        if matrices := {name: p for name, p in self._trained.items() if name in hidden}:
            optimizers["muon"] = Muon(matrices, momentum=betas[0], weight_decay=decay)
        if rest := [p for name, p in self._trained.items() if name not in hidden]:
            fused = all(p.device.type in ("cpu", "cuda") and _is_dense(p) for p in rest)
            optimizers["adam"] = torch.optim.AdamW(
                rest, betas=betas, weight_decay=decay, fused=fused
            )
        return optimizers

    @property
    def stays_on_device(self) -> bool:
        """Whether `descend` touches nothing on the host, so that it can be recorded."""
        return self._found_inf is not None

    @property
    def losses(self) -> list[float]:
        """One for each update. It waits for the device."""
        self.catch_up()
        return self.losses_read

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

    def descend(self, loss_of: Callable[[], Scalar | tuple[Scalar, Scalar]]) -> LossAndNorm | None:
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
            raise FloatingPointError(self._failure)
        if self._unread:
            unread, self._unread = self._unread, []
            for loss, norm in torch.stack(unread).tolist():
                self._record(loss, norm)

    def _record(self, loss: float, norm: float) -> None:
        if not (math.isfinite(loss) and math.isfinite(norm)):
            self.step = len(self.losses_read)
            self._failure = (
                f"Stopped at step {self.step + 1}: non-finite "
                + ("gradient" if math.isfinite(loss) else f"loss ({loss})")
                + f". The weights are those after step {self.step}. Lower lr (now "
                f"{self.settings.lr}), use precision='fp32', or look for NaN in the data."
            )
            raise FloatingPointError(self._failure)
        self.losses_read.append(loss)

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

    @property
    def frozen(self) -> list[str]:
        return [name for name, p in self.module.named_parameters() if not p.requires_grad]

    def refreeze(self, frozen: Collection[str], state: Tensors) -> None:
        """Before `restore`, as callbacks had left them. A frozen one keeps any moments it had."""
        with_moments = {key.split("/")[1] for key in state if key.startswith(("adam/", "muon/"))}
        for left_out in ({*frozen} - with_moments, frozen):
            for name, parameter in self.module.named_parameters():
                parameter.requires_grad_(name not in left_out)
            self.follow_module()

    def restore(self, state: Tensors) -> None:
        self.module.load_state_dict(under(state, "weights/"))
        names = {parameter: name for name, parameter in self._trained.items()}
        for kind, optimizer in self._optimizers.items():
            own = optimizer.param_groups[0]["params"]
            moments = [_laid_out_as(p, under(state, f"{kind}/{names[p]}/")) for p in own]
            saved = {index: values for index, values in enumerate(moments) if values}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
        self.losses_read = state["losses"].tolist()
        self.step = len(self.losses_read)


def _is_dense(weight: Tensor) -> bool:
    """Fused AdamW writes flat memory, so in a slice of a matrix it would move the neighbours."""
    return weight.stride() == torch.empty_like(weight, device="meta").stride()


def _laid_out_as(weight: Tensor, moments: Tensors) -> Tensors:
    """Fused AdamW pairs numbers by their place in memory, and a file holds them row by row."""
    return {
        key: torch.empty_like(weight).copy_(value) if value.ndim else value
        for key, value in moments.items()
    }


def hidden_matrices(module: nn.Module) -> set[str]:
    """The names of those for Muon. A module that does not use ours may list its own."""
    listed, named = getattr(module, "hidden_matrices", ()), module.named_parameters()
    return {name for name, p in named if name.rpartition(".")[2] in _HIDDEN_MATRICES or p in listed}


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024): momentum, with each matrix's update made nearly orthogonal.

    torch's takes no weights with a head axis, and works in bfloat16, which most CPUs only emulate.
    Matrices of one shape are updated together, since small ones are bound by kernel launches.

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
    linear, cubic, quintic = 3.4445, -4.775, 2.0315
    for _ in range(4):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


@torch.inference_mode(False)
def minimize(
    module: nn.Module,
    loss_at: Callable[[int], Scalar],
    settings: TrainingSettings,
    *,
    progress: bool | str = True,
) -> list[float]:
    """Train any module in place with the loop that `train` uses, and return each step's loss.

    Args:
        module: Its parameters that require a gradient are updated.
        loss_at: The loss of an update, from its number. Draw the batch from that number too.
        settings: The optimiser's settings.
        progress: Show a progress bar. A text is its label.
    """
    loop = Loop(module, loss_at, settings)
    label = progress if isinstance(progress, str) else "Training"
    for _ in new_bar(loop.updates(), label, bool(progress), total=settings.steps):
        pass
    return loop.losses
