"""Training a wrapped model, and a bridge just as the Hugging Face model inside it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.core import storage
from factorlens.core.definition import Predictions
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import derive_seed, usual_defaults
from factorlens.core.registry import describe_task
from factorlens.core.task import Task
from factorlens.models import kept_hooks
from factorlens.models.native.model import HookedModel
from factorlens.models.nn.kernels import override
from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.deferred import Deferred, seeded_globally
from factorlens.models.wrapped.foreign import address
from factorlens.models.wrapped.model import WrappedModel

_SPLITS = {"split_qkv_matrix": ("q", "k", "v"), "split_gate_up_matrix": ("gate", "in")}


class WrappedWeights(nn.Module):
    """It holds the model's own tensors, each once, because a bridge's `state_dict` lacks some."""

    kind = "wrapped"

    def __init__(self, wrapped: WrappedModel) -> None:
        super().__init__()
        self.wrapped, self.ablation = wrapped, wrapped._ablation
        self._its_modules, self.parts = list(wrapped.modules()), nn.ModuleList()
        added, seen = _added_bias(wrapped.model), set[Tensor]()
        for module in self._its_modules:
            self.parts.append(part := nn.Module())
            for name, tensor in foreign.own_weights(module):
                if isinstance(tensor, nn.Parameter) and tensor not in seen and tensor is not added:
                    part.register_parameter(name, tensor)
                elif tensor not in seen:
                    part.register_buffer(name, tensor.detach() if tensor is added else tensor)
                seen.add(tensor)
        if any(each.is_meta or isinstance(each, Deferred) for each in self.parameters()):
            raise ValueError(
                "Some of this model's weights are offloaded, and would not be trained. Load it "
                "whole, without device_map=."
            )
        self._fused = [
            _FusedLayer(_inner(module), split, [_inner(module._modules[name]) for name in names])
            for module in self._its_modules
            for attribute, names in _SPLITS.items()
            if (split := vars(module).get(attribute))
        ]
        blocks = getattr(wrapped.model, "blocks", ()) if foreign.is_bridge(wrapped.model) else ()
        self.hidden_matrices = {
            module.weight
            for block in blocks
            for module in foreign.all_modules(block)
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        }
        for module in self._its_modules:
            vars(module)["training"] = False

    @property
    def task(self) -> Task:
        return self.wrapped.task

    def fingerprint(self) -> str:
        return storage.checksum(self.state_dict())

    def save(self, path: storage.PathLike, *, overwrite: bool = False) -> None:
        storage.save(path, "model", self._describe(), self.state_dict(), overwrite=overwrite)

    def gather_pieces(self) -> None:
        """Bring the fused layers, which the Hugging Face model saves, up to date."""
        for layer in self._fused:
            layer.gather()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **options: Any) -> Any:
        """The pieces count, since a fused layer may share their memory here and be out of date."""
        outcome = super().load_state_dict(state_dict, *args, **options)
        pieces = {p for layer in self._fused for each in layer.pieces for p in each.parameters()}
        again = {name: state_dict[name] for name, p in self.named_parameters() if p in pieces}
        super().load_state_dict(again, strict=False)
        self.gather_pieces()
        return outcome

    def copy_with(self, weights: storage.Tensors) -> WrappedModel:
        """Built anew, since a deep copy of a bridge would go on calling parts of the original."""
        if (fresh := self.wrapped.untrained(derive_seed(0, "snapshot"))) is None:
            raise ValueError(
                "Snapshots of a wrapped model need a way to build another. Pass untrained= to "
                "wrap, or leave keep= out."
            )
        fresh._ablation = None  # one that is in force now need not have been in training
        WrappedWeights(fresh).load_state_dict(weights)
        return fresh

    @contextmanager
    def stepping(self, seed: int, step: int) -> Iterator[None]:
        """Dropout is on, and draws the same in a resumed run."""
        own_seed = derive_seed(seed, "dropout", step)
        with seeded_globally(own_seed, self.wrapped.device), ExitStack() as stack:
            for module in self._its_modules:
                vars(module)["training"] = True
                stack.callback(vars(module).update, training=False)
                if "split_qkv_matrix" in vars(module):
                    _add_dropout(stack, module)
            yield

    def _describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "class": type(self.wrapped.model).__name__,
            "shapes": [list(each.shape) for each in self.state_dict().values()],
            "task": describe_task(self.task),
            "hooks": kept_hooks.places(self.wrapped),
        }

    def _check_context(self, n_context: int) -> None:
        self.wrapped.to_tokens(self.task.sample(1, n_context=n_context, seed=0))

    def _training_pass(self, episodes: Episodes) -> tuple[Predictions, Float[Tensor, ""] | float]:
        return self.wrapped(episodes), 0.0


Trainee = HookedModel | WrappedWeights
TrainedModel = HookedModel | Any
"""One of ours or a wrapped one. `Any` spares a caller from asking which."""


class _FusedLayer:
    """A layer such as GPT-2's `c_attn`. The bridge runs pieces of it, and the model saves it whole.

    The pieces are views of it in some families until the model is moved, and copies in others.
    """

    def __init__(self, owner: nn.Module, split: Callable[..., Any], pieces: Sequence[Any]) -> None:
        size = sum(piece.weight.numel() for piece in pieces)
        name, self.whole = next(
            (name, _inner(child))
            for name, child in owner.named_children()
            if isinstance(weight := getattr(_inner(child), "weight", None), Tensor)
            and weight.numel() == size
        )
        if not self.whole.weight.requires_grad and all(p.weight.requires_grad for p in pieces):
            raise ValueError(
                f"{name} is frozen, but the pieces of it that the bridge runs are not. Freeze them "
                f"too, as with block.attn.q.requires_grad_(False), or else unfreeze {name}."
            )
        self.pieces, self._rows = pieces, self._find_rows(lambda: split(owner))

    @torch.no_grad()
    def gather(self) -> None:
        """Write the pieces into the whole."""
        for piece, rows in zip(self.pieces, self._rows, strict=True):
            for whole, part in ((self._by_output(), piece.weight), (self.whole.bias, piece.bias)):
                if whole is not None and part is not None and address(whole) != address(part):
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


def _add_dropout(stack: ExitStack, attention: Any) -> None:
    """A bridge computes fused attention layers itself, and leaves out some of its dropout."""
    inner = _inner(attention)
    if (after := inner._modules.get("resid_dropout")) is not None:
        handle = _inner(attention.o).register_forward_hook(lambda _, __, output: after(output))
        stack.enter_context(handle)
    rate = vars(inner).get("attn_dropout", vars(inner).get("attention_dropout"))
    if isinstance(rate, float) and rate:  # it applies only a function of that name
        override(stack, inner, attn_dropout=nn.Dropout(rate))


def _added_bias(model: Any) -> Tensor | None:
    """TransformerLens 3 gives an unembedding a bias to train, even if the model has none."""
    if not foreign.is_bridge(model) or not hasattr(inner := model.original_model, "_from_config"):
        return None
    head = _inner(inner.get_output_embeddings())
    if not isinstance(bias := getattr(head, "bias", None), nn.Parameter):
        return None
    with torch.device("meta"):
        plain = type(inner)._from_config(copy.deepcopy(inner.config))
    return bias if plain.get_output_embeddings().bias is None else None


def _inner(module: Any) -> Any:
    inner = getattr(module, "original_component", None)
    return module if inner is None else _inner(inner)
