"""Where a site's tokens are when users run a language model themselves, under one of our hooks.

A hook is given only an activation, which does not tell padding or a generated token from the
prompt's own. So the tokens and their mask are read from the calls that the hook is running in.
That keeps no state between passes, and puts nothing on the user's model.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from factorlens.core.batch import NoSuchPositionError
from factorlens.core.protocol import Model
from factorlens.core.site import Site

# What TransformerLens and Hugging Face call these methods and their variables.
_PASSES, _GENERATIONS = ("forward", "input_to_embed"), ("generate", "generate_stream")
_TOKENS = ("input_tokens", "input_ids", "tokens")
_CACHES = ("past_key_values", "past_kv_cache", "cache_params")


class PastThePromptError(RuntimeError):
    """The pass has only generated tokens, so a hook for the prompt has nothing to do in it."""


@dataclass
class _Calls:
    """What the calls around a hook know.

    Attributes:
        wrapped: A model that is running episodes, and so knows their tokens' roles.
        prompt: What `generate` started from, if it is running.
    """

    wrapped: Model | None = None
    tokenizer: Any = None
    tokens: Int[Tensor, "batch pos"] | None = None
    mask: Int[Tensor, "batch cached+pos"] | None = None
    has_cache: bool = False
    prompt: Int[Tensor, "batch prompt"] | None = None

    @classmethod
    def around(cls) -> Self:
        found, has_pass = cls(), False
        for name, owner, variables in _running_methods():
            if hasattr(type(owner), "_check_task"):
                return cls(wrapped=owner)
            if not (isinstance(owner, nn.Module) and hasattr(type(owner), "generate")):
                continue
            if found.tokenizer is None:
                found.tokenizer = getattr(owner, "tokenizer", None)
            if name in _PASSES and not has_pass:
                found.tokens = _matrix(variables, *_TOKENS)
                found.mask = _matrix(variables, "attention_mask")
                found.has_cache = any(variables.get(each) is not None for each in _CACHES)
                has_pass = True
            elif name in _GENERATIONS and found.prompt is None:
                found.prompt = _matrix(variables, *_TOKENS[:2])
                if found.prompt is None:
                    raise ValueError(
                        f"{type(owner).__name__}.{name} does not show which tokens are the "
                        "prompt's. Give text or tokens to a TransformerLens model's generate."
                    )
        return found

    def own_tokens(self, n_rows: int, width: int) -> Bool[Tensor, "batch prompt"]:
        """Which of the pass's first tokens are the prompt's, and not its padding."""
        length = width if self.prompt is None else self.prompt.shape[1]
        if self.mask is not None:
            is_whole = self.mask.shape[1] == width
            is_past = self.mask.shape[1] - width >= length
        else:
            is_whole = not self.has_cache or (self.prompt is not None and width >= length > 1)
            is_past = width == 1 < length
        if self.prompt is not None and is_past:
            raise PastThePromptError
        if not is_whole:
            raise ValueError(
                "With this key-value cache, it is not known where the prompt ends. Use the model's "
                "generate, or run the whole prompt under the hook and later tokens outside it."
            )
        if self.mask is not None:
            return self.mask[:, :length].bool().cpu()
        tokens = self.prompt if self.tokens is None else self.tokens
        if tokens is not None and self.tokenizer is not None:
            return _unpadded(tokens[:, :length].cpu(), self.tokenizer)
        if n_rows > 1:
            raise ValueError(
                "It is not known which tokens of this batch are padding. Give the model an "
                "attention_mask, or one text at a time."
            )
        return torch.ones(1, length, dtype=torch.bool, device="cpu")


def prompt_positions(site: Site, n_rows: int, width: int) -> Int[Tensor, "#batch k"]:
    """From inside a hook. Token indices count within each row's prompt, without its padding."""
    calls = _Calls.around()
    if calls.wrapped is not None:
        return calls.wrapped.locate(site).positions
    own = calls.own_tokens(n_rows, width)
    wanted = -1 if site.position in (None, "readout") else site.position
    indices, lengths = torch.tensor(wanted, device="cpu").reshape(1, -1), own.sum(1, keepdim=True)
    if ((indices >= lengths) | (indices < -lengths)).any():
        raise NoSuchPositionError(
            f"{site} is out of range: the shortest prompt here has {int(lengths.min())} tokens."
        )
    return torch.searchsorted(own.cumsum(1), indices % lengths + 1)


def _unpadded(tokens: Int[Tensor, "batch pos"], tokenizer: Any) -> Bool[Tensor, "batch pos"]:
    """Padding is a run of pad tokens at either end. A start token may be the pad token too."""
    is_text = tokens != (-1 if tokenizer.pad_token_id is None else tokenizer.pad_token_id)
    n_before, n_after = ((each.cumsum(1) == 0).sum(1, True) for each in (is_text, is_text.flip(1)))
    n_start, columns = n_before.min(), torch.arange(tokens.shape[1], device="cpu")
    if n_after.any():
        return columns < (len(columns) - n_after).clamp(min=n_start)
    return columns >= n_before - n_start


def _matrix(variables: dict[str, Any], *names: str) -> Int[Tensor, "batch pos"] | None:
    values = (variables.get(name) for name in names)
    return next((x for x in values if isinstance(x, Tensor) and x.ndim == 2 and x.numel()), None)


def _running_methods() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """The name, `self` and variables of each, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_code.co_name, frame.f_locals.get("self"), frame.f_locals
        frame = frame.f_back
