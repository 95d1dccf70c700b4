"""Tensors that a task looks things up in while it draws episodes."""

from functools import cache
from typing import Any, Self, SupportsIndex, cast
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Int
from torch import Tensor

import factorlens as fl

# Outside the objects, so that a pickle holds no tensor on a device that its reader may lack.
_COPIES: "WeakKeyDictionary[Lookup, dict[torch.device, Any]]" = WeakKeyDictionary()


class Lookup:
    """A subclass makes its tensors on the CPU, as attributes. They go once to each device."""

    @classmethod
    def shared(cls, *options: Any) -> Self:
        """The one object of this process that has these options. A pickle holds only those."""
        return cast(Self, _shared(cast(Any, cls), *options))

    def on(self, device: torch.device) -> Self:
        if device.type == "cpu":
            return self
        copies = _COPIES.setdefault(self, {})
        if device not in copies:
            # Tensors made in inference mode could not be used in a later backward pass.
            with torch.inference_mode(False):
                moved = {n: v.to(device) for n, v in vars(self).items() if isinstance(v, Tensor)}
            copies[device] = object.__new__(type(self))
            vars(copies[device]).update(vars(self) | moved)
        return cast(Self, copies[device])

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        options = vars(self).get("_options")
        return super().__reduce_ex__(protocol) if options is None else (self.shared, options)


@cache
def _shared(kind: Any, *options: Any) -> Any:
    with torch.inference_mode(False), torch.device("cpu"):  # whatever the user's default is
        made = kind(*options)
    made._options = options
    return made


class HeldOutCombinations(Lookup):
    """Combinations of classes, of which some are only in the `test` and `ood` splits."""

    def __init__(self, is_held_out: Bool[Tensor, "*classes"]) -> None:
        self.is_held_out = is_held_out
        self.training, self.held_out = (~is_held_out).nonzero(), is_held_out.nonzero()

    def draw(self, batch: int, draw: fl.Draw) -> Int[Tensor, "batch axis"]:
        choices = self.held_out if draw.split in ("test", "ood") else self.training
        return choices[draw.integers(len(choices), batch)]

    def in_split(self, *classes: Int[Tensor, " batch"], split: str) -> Bool[Tensor, " batch"]:
        return self.is_held_out[classes] == (split in ("test", "ood"))
