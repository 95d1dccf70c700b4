"""A checksum of weights that is quick enough for large models."""

import hashlib
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor, nn

_CHUNK = 2**18
_WORDS = {1: torch.uint8, 2: torch.int16}


def weights_of(modules: Iterable[nn.Module]) -> list[Shaped[Tensor, "..."]]:
    """The parameters and saved buffers, each once. A bridge's `state_dict` leaves some out."""
    found: dict[int, Tensor] = {}
    for module in modules:
        unsaved = module._non_persistent_buffers_set
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in unsaved:
                found[id(tensor)] = tensor
    return list(found.values())


@cache
def _multipliers() -> Shaped[np.ndarray, " chunk"]:
    return np.random.RandomState(0).randint(2**63, size=_CHUNK, dtype=np.int64)


def quick_checksum(tensors: Iterable[Shaped[Tensor, "..."]]) -> str:
    """Of every bit, and the same on any device.

    Each chunk becomes one randomly weighted integer sum where it lies, so the weights are not
    copied to the host. Nothing is cached, because torch does not count edits through `.data`.
    """
    multipliers, digest = torch.from_numpy(_multipliers()), hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{list(tensor.shape)}{tensor.dtype}".encode())
        words = tensor.detach().contiguous().view(-1)
        words = words.view(_WORDS.get(tensor.element_size(), torch.int32))
        multipliers = multipliers.to(tensor.device)
        sums = [(part * multipliers[: len(part)]).sum() for part in words.split(_CHUNK)]
        digest.update(torch.stack(sums).cpu().numpy().tobytes())
    return digest.hexdigest()
