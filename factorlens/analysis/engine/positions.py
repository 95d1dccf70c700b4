"""Where a site's tokens are, from inside a hook: in episodes, in free text, or by what they hold.

A hook is given only an activation, which does not tell padding or a generated token from the
prompt's own. So when users run a language model themselves, the tokens and their mask are read from
the calls that the hook is running in. That keeps no state, and puts nothing on the user's model.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from factorlens.analysis.engine.saving import Savable
from factorlens.core.batch import FREE_TEXT, NoSuchPositionError
from factorlens.core.episodes import sent
from factorlens.core.protocol import Model
from factorlens.core.site import Site
from factorlens.core.storage import checksum

Vectors = Float[Tensor, "batch k d"]
Activation = Float[Tensor, "batch pos ..."]

_MOST_DIMENSIONS = 64
_RIDGE = 0.01  # of the whitened variance, so that a direction that never varies counts finitely
# What TransformerLens and Hugging Face call these methods and their variables.
_PASSES, _GENERATIONS = ("forward", "input_to_embed"), ("generate", "generate_stream")
_TOKENS = ("input_tokens", "input_ids", "tokens")
_CACHES = ("past_key_values", "past_kv_cache", "cache_params")


@dataclass(frozen=True, eq=False)
class Marker(Savable):
    """Tells one token from the others, by a Gaussian model of each kind's vectors."""

    mean: Float[Tensor, " d"]
    to_white: Float[Tensor, "d m"]
    quadratic: Float[Tensor, "m m"]
    linear: Float[Tensor, " m"]

    @classmethod
    def fit(cls, vectors: Float[Tensor, "batch k d"], marked: Int[Tensor, " batch"]) -> Self:
        rows = vectors.flatten(0, 1).double()
        _, spread, axes = torch.linalg.svd(rows - (mean := rows.mean(0)), full_matrices=False)
        kept = min(_MOST_DIMENSIONS, int((spread > 1e-5 * spread[0]).sum()))
        to_white = axes[:kept].T / spread[:kept] * len(rows) ** 0.5
        is_marked = (torch.arange(vectors.shape[1]) == marked[:, None]).flatten()
        quadratic, linear = rows.new_zeros(kept, kept), rows.new_zeros(kept)
        for sign, own in ((1, rows[is_marked]), (-1, rows[~is_marked])):
            white = (own - mean) @ to_white
            centred = white - white.mean(0)
            precision = (centred.T @ centred / len(white) + _RIDGE * torch.eye(kept)).inverse()
            quadratic -= sign * precision / 2
            linear += sign * white.mean(0) @ precision
        return cls(mean.float(), to_white.float(), quadratic.float(), linear.float())

    def pick(self, vectors: Float[Tensor, "batch k d"]) -> Int[Tensor, " batch"]:
        mean, to_white, quadratic, linear = (e.to(vectors.device) for e in self._tensors.values())
        white = (vectors.detach().float() - mean) @ to_white
        return ((white @ quadratic + linear) * white).sum(-1).argmax(1)

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def _checksum(self) -> str:
        return checksum(self._tensors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Marker) and self._checksum == other._checksum

    def __hash__(self) -> int:
        return hash(self._checksum)

    def __repr__(self) -> str:
        return f"<marker {self._checksum[:8]}>"


@dataclass(frozen=True)
class MovingSite(Site, Savable):
    """In each episode, the one of the position's tokens that the marker picks."""

    marker: Marker = field(kw_only=True)

    def __str__(self) -> str:
        return super().__str__().replace(" @ ", " @ one of ")


def read(model: Model | None, site: Site, activation: Activation) -> Vectors:
    """From inside a hook, the site's vectors. Free text needs no model."""
    return activation[index_of(model, site, activation)].flatten(2)


def index_of(
    model: Model | None, site: Site, activation: Activation, part: slice = slice(None)
) -> tuple[Int[Tensor, "..."] | int, ...]:
    """From inside a hook, where the site is in this part of the batch."""
    found = None if model is None else model.locate(site)
    if found is None or (found.items == FREE_TEXT).any():
        positions = _prompt_positions(site, *activation.shape[:2])
    else:
        positions = found.positions
    if activation.ndim < 3 or len(positions) not in (1, len(activation)):
        raise ValueError(
            f"{site.hook} has shape {list(activation.shape)}, which is not [episode, pos, ...]. "
            "Hook a value in that layout, such as hook_resid_post, or ask one query an episode."
        )
    if not -activation.shape[1] <= positions.min() <= positions.max() < activation.shape[1]:
        raise NoSuchPositionError(
            f"{site} is out of range: {site.hook} has {activation.shape[1]} tokens here."
        )
    rows = torch.arange(len(activation), device=activation.device)[part, None]
    positions = _on_device(positions[part] if len(positions) > 1 else positions, activation.device)
    if isinstance(site, MovingSite):
        chosen = site.marker.pick(activation[rows, positions].flatten(2))
        positions = positions.expand(len(rows), -1).gather(1, chosen[:, None])
    if site.head is None:
        return rows, positions
    if activation.ndim != 4:
        raise ValueError(f"{site.hook} has no head axis. Leave head= out, or use hook_z.")
    if site.head >= activation.shape[2]:
        raise ValueError(f"head={site.head}, but {site.hook} has {activation.shape[2]} heads.")
    return rows, positions, site.head


def _on_device(positions: Int[Tensor, "#batch k"], device: torch.device) -> Int[Tensor, "#batch k"]:
    """One row is made there, since a CUDA graph would replay a copy from memory that is freed."""
    if device.type != "cuda" or len(positions) > 1:
        return sent(positions, device)
    row: list[int] = positions[0].tolist()
    step = row[1] - row[0] if len(row) > 1 else 1
    if step and row == list(range(row[0], row[-1] + step, step)):
        return torch.arange(row[0], row[-1] + step, step, device=device)[None]
    return torch.stack([torch.full((), each, device=device) for each in row])[None]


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


def _prompt_positions(site: Site, n_rows: int, width: int) -> Int[Tensor, "#batch k"]:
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
