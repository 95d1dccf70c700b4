"""A linear reading of the task's latents from the bottleneck."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.core.task import Task
from factorlens.core.variables import Latents, Variable
from factorlens.models.nn.layers import Unembed
from factorlens.models.nn.lens import HookPoint


class UnavailableVariantError(ValueError):
    """The task cannot supply what a variant of the explicit model is given."""


def declared_latents(task: Task, variant: str, *, skip_opaque: bool = False) -> dict[str, Variable]:
    """The latents that have coordinates. `variant` is what needs them, for the error."""
    latents = {name: each for name, each in task.latents.items() if isinstance(each, Variable)}
    reason = task.why_no_latents
    if reason is None and (not latents or (len(latents) < len(task.latents) and not skip_opaque)):
        opaque = [name for name in task.latents if name not in latents]
        reason = f"{opaque[0]!r} is opaque" if opaque else "it declares none"
    if reason:
        raise UnavailableVariantError(
            f"{variant} needs the values of {type(task).__name__}'s latents, but {reason}."
        )
    return latents


class LatentHead(Unembed):
    def __init__(
        self, d_model: int, latents: Mapping[str, Variable], generator: torch.Generator
    ) -> None:
        super().__init__(d_model, sum(each.width for each in latents.values()), generator)
        self.latents = dict(latents)
        self.hook_latents = HookPoint()  # [batch, 1, the latents' widths]

    def read(
        self, bottleneck: Float[Tensor, "batch 1 d_model"]
    ) -> dict[str, Float[Tensor, "batch width"]]:
        """A flat prediction of each latent: its values, or logits."""
        widths = [variable.width for variable in self.latents.values()]
        parts = self.hook_latents(self(bottleneck))[:, 0].to(self.W_U.dtype).split(widths, dim=-1)
        return {
            name: variable.from_standard(part)
            for (name, variable), part in zip(self.latents.items(), parts, strict=True)
        }

    def loss(
        self, bottleneck: Float[Tensor, "batch 1 d_model"], latents: Latents
    ) -> Float[Tensor, ""]:
        """The mean over all components of all latents."""
        sums = [
            self.latents[name].size * self.latents[name].loss(prediction, latents[name]).mean()
            for name, prediction in self.read(bottleneck).items()
        ]
        return torch.stack(sums).sum() / sum(each.size for each in self.latents.values())
