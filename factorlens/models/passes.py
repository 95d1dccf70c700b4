"""What our models and wrapped ones share in running: the size of a pass, and the short path.

The short path records one pass. It then starts again at a site's block from the kept residual
stream and, where it can, runs only the last tokens against the others' kept keys and values.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor

from factorlens.core.batch import Answers, Rows
from factorlens.core.checks import free_memory
from factorlens.core.site import AnySite, Site, members

TOKENS_ON_A_GPU = 16_384  # smaller passes would leave it waiting for the host

_SHARE_OF_MEMORY = 0.5
_COPIES_OF_A_STREAM = 4  # the analysis has yet to collect vectors of about that size, and must fit
_ROUNDING = 1e-4


def tokens_that_fit(cfg: object, n_tokens: int, device: torch.device) -> int:
    """In a pass over rows of this length. It is a power of two, so that it seldom changes.

    It reckons with one block's values in float32, with the pattern and every logit written out.
    """
    d_model, d_mlp, n_heads, d_vocab = (
        max(0, getattr(cfg, name, None) or 0) for name in ("d_model", "d_mlp", "n_heads", "d_vocab")
    )
    n_bytes = 4 * (8 * d_model + 3 * d_mlp + 3 * n_heads * n_tokens + d_vocab)
    n_fitting = int(_SHARE_OF_MEMORY * free_memory(device)) // max(1, n_bytes)
    return 1 << max(0, n_fitting.bit_length() - 1)


class Entry(NamedTuple):
    """Where a pass starts again: at this block, with each row's last tokens or with all."""

    block: int
    n_last: int | None = None


def _joint(entries: Iterable[Entry]) -> Entry:
    """A joint starts at its earliest block, with the tokens that any of its sites needs."""
    blocks, counts = zip(*entries, strict=True)
    return Entry(min(blocks), None if None in counts else max(counts))


class Recording:
    """The streams, keys and values that some sites need, alone or in any joint.

    Attributes:
        stream_widths: For each block at which a pass may start, how many last tokens are kept.
        kept: The stream under a block's number, and its keys and values under `("k", number)`.
    """

    def __init__(
        self, sites: Mapping[Site, Entry], shape: tuple[int, int], n_blocks: int, *more: Entry
    ) -> None:
        self.sites, (self._n_episodes, self._n_tokens) = dict(sites), shape
        entries = {*sites.values(), *more}
        self.stream_widths = {
            block: _joint(each for each in entries if each.block >= block).n_last or self._n_tokens
            for block in {entry.block for entry in entries}
        }
        with_past = [entry.block for entry in entries if entry.n_last]
        self.blocks_with_past = range(min(with_past, default=n_blocks), n_blocks)
        self.kept: dict[Hashable, Tensor] = {}

    def start(self, site: AnySite) -> Entry:
        return _joint(self.sites[each] for each in members(site))

    def keep(self, key: Hashable, rows: Rows, value: Shaped[Tensor, "batch ..."]) -> None:
        if key not in self.kept:
            self.kept[key] = value.new_empty(self._n_episodes, *value.shape[1:])
        self.kept[key][rows.to(value.device)] = value

    def fits(self, stream_bytes: int, past_bytes: int, device: torch.device) -> bool:
        """Given what a token takes: in one stream, and in all of its kept keys and values."""
        streams = _COPIES_OF_A_STREAM * stream_bytes * sum(self.stream_widths.values())
        n_bytes = self._n_episodes * (streams + past_bytes * self._n_tokens)
        return n_bytes <= _SHARE_OF_MEMORY * free_memory(device)


def agree(resumed: Answers, expected: Answers, dtype: torch.dtype) -> bool:
    """To within the rounding of a model that computes in this dtype."""
    rounding = max(_ROUNDING, 4 * torch.finfo(dtype).eps) * expected.abs().max()
    return bool((resumed.detach().to(expected) - expected).abs().max() <= rounding)
