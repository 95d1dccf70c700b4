"""How many tokens a pass takes on a GPU, where small ones would leave it waiting for the host."""

import torch

from factorlens.core.checks import free_memory

TOKENS_ON_A_GPU = 16_384

_SHARE_OF_MEMORY = 0.5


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
