"""Which split each input belongs to. It is the same in every relation that has it."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence

SPLITS = ("train", "validation", "test")

_LONG_LIST = 50


def assign_splits(
    inputs: Sequence[str], relations: Sequence[Collection[str]], held_out: float, seed: int
) -> list[int]:
    """An input's own text decides, so adding a relation or a pair moves no other input.

    A short list could be left with an empty split in that way, so its inputs are dealt out.
    """
    places = {text: _place(text, seed) for text in inputs}
    together: dict[tuple[bool, ...], list[str]] = defaultdict(list)
    short = {text for own in relations if len(own) < _LONG_LIST for text in own}
    for text in sorted(short, key=places.__getitem__):
        together[tuple(text in own for own in relations)].append(text)
    splits = {text: (place < held_out) + (place < held_out / 2) for text, place in places.items()}
    for texts in together.values():
        n_each = min(max(1, int(len(texts) * held_out / 2)), len(texts) // 3) if held_out else 0
        for rank, text in enumerate(texts):
            splits[text] = (rank < 2 * n_each) + (rank < n_each)
    return [splits[text] for text in inputs]


def _place(text: str, seed: int) -> float:
    """Uniform between 0 and 1."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{text}".encode()).digest()[:6]) / 2**48
