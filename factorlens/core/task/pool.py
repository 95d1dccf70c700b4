"""A finite set of training latents."""

from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from factorlens.core.randomness import Draw
from factorlens.core.task.latents import Latents


@dataclass(frozen=True, eq=False)
class LatentPool:
    """The latents are drawn on the CPU, so that every device has the same pool."""

    latents: Latents
    size: int
    seed: int
    _by_device: dict[torch.device, Latents] = field(default_factory=dict)
    posteriors: list[Any] = field(default_factory=list)  # keeps the one that a trial has settled

    def sample(self, batch: int, draw: Draw) -> Latents:
        if draw.device not in self._by_device:
            moved = {name: values.to(draw.device) for name, values in self.latents.items()}
            self._by_device[draw.device] = moved
        rows = draw.integers(self.size, batch)
        return {name: values[rows] for name, values in self._by_device[draw.device].items()}

    def holds(self, latents: Latents) -> bool:
        """Whether all of these episodes have latents, and those of the pool."""
        is_alike = all(
            name in latents and latents[name].shape[1:] == own.shape[1:]
            for name, own in self.latents.items()
        )
        return is_alike and not self.lacks(latents).any()

    def lacks(self, latents: Latents) -> Bool[Tensor, " batch"]:
        """Which of these episodes' latents are not in the pool."""
        # Comparing whole rows takes minutes in a large pool, so their first numbers go first.
        asked = self._rows(latents)
        firsts = next(iter(self.latents.values())).reshape(self.size, -1)[:, 0]
        is_near = torch.isin(firsts.double(), asked[:, 0])
        near = self._rows({name: values[is_near] for name, values in self.latents.items()})
        numbers = torch.cat([near, asked]).unique(dim=0, return_inverse=True)[1]
        ours, theirs = numbers.tensor_split([len(near)])
        return ~torch.isin(theirs, ours).to(next(iter(latents.values())).device)

    def _rows(self, latents: Latents) -> Float[Tensor, "batch size"]:
        flat = [latents[name][..., None].flatten(1) for name in self.latents]
        return torch.cat([values.cpu().double() for values in flat], dim=1)
