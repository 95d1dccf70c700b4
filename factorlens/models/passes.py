"""What our models and wrapped ones share in running: the size of a pass, and the short path.

The short path records one pass. It then starts again at a site's block from the kept residual
stream and, where it can, runs only the last tokens against the others' kept keys and values.
"""

from collections.abc import Hashable, Iterable, Mapping

import torch
from jaxtyping import Shaped
from torch import Tensor

from factorlens.core.batch import Answers, Rows, Start
from factorlens.core.checks import free_memory
from factorlens.core.site import AnySite, Site, members

TOKENS_ON_A_GPU = 16_384  # smaller passes would leave it waiting for the host

_SHARE_OF_MEMORY = 0.5
_BYTES_ON_A_CPU = 2**26  # of a pass; a larger one is slower, since its memory is fresh each time
_COPIES_OF_A_STREAM = 4  # the analysis has yet to collect vectors of about that size, and must fit
_ROUNDING = 1e-4


def tokens_that_fit(
    cfg: object, n_tokens: int, device: torch.device, *, n_logits: int | None = None
) -> int:
    """In a pass over rows of this length. On a GPU it is a power of two, so that it seldom changes.

    It reckons with one block's values in float32, with the pattern written out, and with
    `n_logits` for each token, or else the whole vocabulary's.
    """
    d_model, d_mlp, n_heads, d_vocab = (
        max(0, getattr(cfg, name, None) or 0) for name in ("d_model", "d_mlp", "n_heads", "d_vocab")
    )
    n_logits = d_vocab if n_logits is None else n_logits
    n_bytes = 4 * (8 * d_model + 3 * d_mlp + 3 * n_heads * n_tokens + n_logits)
    if device.type != "cuda":
        return _BYTES_ON_A_CPU // max(1, n_bytes)
    n_fitting = int(_SHARE_OF_MEMORY * free_memory(device)) // max(1, n_bytes)
    return 1 << max(0, n_fitting.bit_length() - 1)


def _joint(starts: Iterable[Start]) -> Start:
    """A joint starts at its earliest block, with the tokens that any of its sites needs."""
    blocks, counts = zip(*starts, strict=True)
    return Start(min(blocks), None if None in counts else max(counts))


class Recording:
    """The streams, keys and values that some sites need, alone or in any joint.

    Attributes:
        stream_widths: For each block at which a pass may start, how many last tokens are kept.
        kept: The stream under a block's number, and its keys and values under `("k", number)`.
    """

    def __init__(
        self, sites: Mapping[Site, Start], shape: tuple[int, int], n_blocks: int, *more: Start
    ) -> None:
        self.sites, (self._n_episodes, self._n_tokens) = dict(sites), shape
        starts = {*sites.values(), *more}
        self.stream_widths = {
            block: _joint(each for each in starts if each.block >= block).n_last or self._n_tokens
            for block in {start.block for start in starts}
        }
        with_past = [start.block for start in starts if start.n_last]
        self.blocks_with_past = range(min(with_past, default=n_blocks), n_blocks)
        self.kept: dict[Hashable, Tensor] = {}

    def start(self, site: AnySite) -> Start:
        return _joint(self.sites[each] for each in members(site))

    def works_from(self, site: AnySite) -> bool:
        return True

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
