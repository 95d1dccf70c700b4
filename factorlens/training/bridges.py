"""Where a bridge would train differently from the Hugging Face model inside it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from factorlens.core.randomness import usual_defaults
from factorlens.models.wrapped import foreign

_SPLITS = {"split_qkv_matrix": ("q", "k", "v"), "split_gate_up_matrix": ("gate", "in")}


class FusedLayer:
    """A layer such as GPT-2's `c_attn`. The bridge runs pieces of it, and the model saves it whole.

    The pieces are views of it in some families until the model is moved, and copies in others.
    """

    def __init__(self, owner: nn.Module, split: Callable[..., Any], pieces: Sequence[Any]) -> None:
        size = sum(piece.weight.numel() for piece in pieces)
        layers = {name: _inner(child) for name, child in owner.named_children()}
        self.name, self.whole = next(
            (name, layer)
            for name, layer in layers.items()
            if isinstance(weight := getattr(layer, "weight", None), Tensor)
            and weight.numel() == size
        )
        self.pieces = pieces
        if not self.whole.weight.requires_grad and all(p.weight.requires_grad for p in pieces):
            raise ValueError(
                f"{self.name} is frozen, but the pieces of it that the bridge runs are not. Freeze "
                "them too, as with block.attn.q.requires_grad_(False), or to train them unfreeze "
                f"{self.name}."
            )
        self._rows = self._find_rows(lambda: split(owner))

    @torch.no_grad()
    def gather(self) -> None:
        """Write the pieces into the whole."""
        for piece, rows in zip(self.pieces, self._rows, strict=True):
            for whole, part in ((self._by_output(), piece.weight), (self.whole.bias, piece.bias)):
                if whole is not None and part is not None and not _share_memory(whole, part):
                    whole[rows] = part.to(whole)

    def _by_output(self) -> Tensor:
        weight: Tensor = self.whole.weight
        return weight if isinstance(self.whole, nn.Linear) else weight.T  # GPT-2's Conv1D

    @usual_defaults()
    @torch.no_grad()
    def _find_rows(self, split: Callable[[], Any]) -> list[Int[Tensor, " row"]]:
        """Each family has its own order, so the bridge splits a matrix of row numbers."""
        weight = self.whole.weight
        self.whole.weight = nn.Parameter(torch.empty(weight.shape))
        try:
            numbered = self._by_output()
            numbered.copy_(torch.arange(len(numbered))[:, None])
            with torch.random.fork_rng(devices=[]):  # it makes new layers
                return [piece.weight[:, 0].long() for piece in split()]
        finally:
            self.whole.weight = weight


def fused_layers(modules: Iterable[Any]) -> list[FusedLayer]:
    return [
        FusedLayer(_inner(module), split, [_inner(module._modules[name]) for name in names])
        for module in modules
        for attribute, names in _SPLITS.items()
        if (split := vars(module).get(attribute))
    ]


@contextmanager
def with_all_dropout(modules: Iterable[Any]) -> Iterator[None]:
    """A bridge computes fused attention layers itself, and leaves out some of its dropout."""
    with ExitStack() as stack:
        for module in (each for each in modules if "split_qkv_matrix" in vars(each)):
            inner = _inner(module)
            own = vars(inner)
            if (after := inner._modules.get("resid_dropout")) is not None:
                hook = partial(_passed_through, after)
                stack.enter_context(_inner(module.o).register_forward_hook(hook))
            rate = own.get("attn_dropout", own.get("attention_dropout"))
            if isinstance(rate, float) and rate:  # it applies only a function of that name
                if "attn_dropout" in own:
                    stack.callback(own.update, attn_dropout=rate)
                else:
                    stack.callback(own.pop, "attn_dropout")
                own["attn_dropout"] = nn.Dropout(rate)
        yield


def _passed_through(dropout: nn.Module, layer: nn.Module, inputs: object, output: Tensor) -> Any:
    return dropout(output)


def added_bias(model: Any) -> Tensor | None:
    """TransformerLens 3 gives an unembedding a bias to train, even if the model has none."""
    if not foreign.is_bridge(model) or not hasattr(inner := model.original_model, "_from_config"):
        return None
    head = _inner(inner.get_output_embeddings())
    if not isinstance(bias := getattr(head, "bias", None), nn.Parameter):
        return None
    with torch.device("meta"):
        plain = type(inner)._from_config(copy.deepcopy(inner.config))
    return bias if plain.get_output_embeddings().bias is None else None


def block_matrices(model: Any) -> Iterator[Tensor]:
    """The weights of the linear layers in a bridge's blocks."""
    blocks = getattr(model, "blocks", ()) if foreign.is_bridge(model) else ()
    for block in blocks:
        for module in foreign.all_modules(block):
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
                yield module.weight  # type: ignore[misc]


def _inner(module: Any) -> Any:
    inner = getattr(module, "original_component", None)
    return module if inner is None else _inner(inner)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
