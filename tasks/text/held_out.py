"""Which split each input belongs to. It is the same in every relation that has it."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

SPLITS = ("train", "validation", "test")

_LONG_LIST = 50


def assign_splits(
    inputs: Sequence[str], relations: Sequence[Int[np.ndarray, " _"]], held_out: float, seed: int
) -> Int[np.ndarray, " inputs"]:
    """An input's own text decides, so adding a relation or a pair moves no other input.

    A short list could be left with an empty split in that way, so its inputs are dealt out.
    """
    places = np.fromiter((_place(text, seed) for text in inputs), float)
    splits = (places < held_out).astype(np.int64) + (places < held_out / 2)
    short = {x for own in relations if len(own) < _LONG_LIST for x in own.tolist()}
    dealt = sorted(short, key=places.__getitem__)
    together: dict[bytes, list[int]] = defaultdict(list)
    for x, owners in zip(
        dealt, np.stack([np.isin(dealt, own) for own in relations], 1), strict=True
    ):
        together[owners.tobytes()].append(x)
    for group in together.values():
        n_each = min(max(1, int(len(group) * held_out / 2)), len(group) // 3) if held_out else 0
        for rank, x in enumerate(group):
            splits[x] = (rank < 2 * n_each) + (rank < n_each)
    return splits


def _place(text: str, seed: int) -> float:
    """Uniform between 0 and 1."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{text}".encode()).digest()[:6]) / 2**48
