"""Keeping a step's memory for the next one, on the CPU."""

import torch

_ANCHOR_BYTES = 2**24  # more than the gaps between activations, so that it lands above them


class HeapAnchor:
    """An untouched block that stops glibc from shrinking the heap after every backward pass.

    Getting those pages back from the system can cost a quarter of a step. Unlike `mallopt`, this
    ends with the training. With another allocator it does nothing.
    """

    def __init__(self) -> None:
        _block(3 * _ANCHOR_BYTES // 2)  # once this is freed, glibc keeps smaller ones in the heap
        self._held = _block(1)

    def raise_to_top(self) -> None:
        """Call it when the most memory is in use, after the forward pass."""
        block = _block(_ANCHOR_BYTES)
        if len(self._held) == 1 or block.data_ptr() > self._held.data_ptr():
            self._held = block


def _block(n_bytes: int) -> torch.Tensor:
    return torch.empty(n_bytes, dtype=torch.uint8, device="cpu")
