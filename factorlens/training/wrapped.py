"""A wrapped model, with what training asks of our own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core import storage
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import derive_seed
from factorlens.core.registry import describe_task
from factorlens.core.task import Task
from factorlens.models.base import HookedModel
from factorlens.models.network import Predictions
from factorlens.models.wrapped.model import WrappedModel
from factorlens.training.bridges import added_bias, block_matrices, fused_layers, with_all_dropout

WRAPPED = "wrapped"


class WrappedWeights(nn.Module):
    """It holds the model's own tensors, each once, because a bridge's `state_dict` lacks some."""

    kind = WRAPPED

    def __init__(self, wrapped: WrappedModel) -> None:
        super().__init__()
        self.wrapped, self.parts, seen = wrapped, nn.ModuleList(), set[int]()
        self._its_modules = list(wrapped.modules())
        added = added_bias(wrapped.model)
        for module in self._its_modules:
            part = nn.Module()
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                is_saved = tensor is not None and name not in module._non_persistent_buffers_set
                if is_saved and id(tensor) not in seen:
                    seen.add(id(tensor))
                    if added is not None and tensor is added:
                        part.register_buffer(name, added.detach())
                    elif isinstance(tensor, nn.Parameter):
                        part.register_parameter(name, tensor)
                    else:
                        part.register_buffer(name, tensor)
            self.parts.append(part)
        if any(parameter.is_meta for parameter in self.parameters()):
            raise ValueError(
                "Some of this model's weights are offloaded, and would not be trained. Load it "
                "whole, without device_map=."
            )
        self._fused = fused_layers(self._its_modules)
        self.hidden_matrices = set(block_matrices(wrapped.model))
        self._set_mode(training=False)

    @property
    def task(self) -> Task:
        return self.wrapped.task

    @property
    def ablation(self) -> str | None:
        return self.wrapped._ablation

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
        WrappedWeights(fresh).load_state_dict(weights)
        return fresh

    @contextmanager
    def stepping(self, seed: int, step: int) -> Iterator[None]:
        """Dropout is on, and draws the same in a resumed run."""
        device = self.wrapped.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(own := derive_seed(seed, "dropout", step))
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(own)
            self._set_mode(training=True)
            try:
                with with_all_dropout(self._its_modules):
                    yield
            finally:
                self._set_mode(training=False)

    def _set_mode(self, *, training: bool) -> None:
        for module in self._its_modules:
            vars(module)["training"] = training

    def _describe(self) -> dict[str, Any]:
        shapes = [list(each.shape) for each in self.state_dict().values()]
        return {
            "kind": self.kind,
            "class": type(self.wrapped.model).__name__,
            "shapes": shapes,
            "task": describe_task(self.task),
        }

    def _check_context(self, n_context: int) -> None:
        self.wrapped.to_tokens(self.task.sample(1, n_context=n_context, seed=0))

    def _training_pass(self, episodes: Episodes) -> tuple[Predictions, Float[Tensor, ""] | float]:
        return self.wrapped(episodes), 0.0


Trainee = HookedModel | WrappedWeights
TrainedModel = HookedModel | Any
"""One of ours or a wrapped one. `Any` spares a caller from asking which."""


def as_given(trainee: Trainee) -> TrainedModel:
    return trainee.wrapped if isinstance(trainee, WrappedWeights) else trainee
