"""Copying to a device without making the host wait for it."""

import torch
from jaxtyping import Shaped
from torch import Tensor


def sent(tensor: Shaped[Tensor, "*shape"], device: torch.device) -> Shaped[Tensor, "*shape"]:
    """`tensor.to(device)`, which on CUDA would wait for all the work that is queued there."""
    if tensor.device.type == "cpu" and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
