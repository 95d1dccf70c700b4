"""A bridge copies some fused attention layers as it splits them, and shares all other weights."""

import re
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch import Tensor, nn

_FUSED = re.compile(r"query_key_value|qkv|c_attn")


class _Watch:
    def __init__(self, fused: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        self._both = fused, copies
        self._versions, self._norms = self._read_versions(), self._read_norms()

    def is_stale(self) -> bool:
        """Training the wrapped model changes both, and a change to the user's only the fused."""
        if (versions := self._read_versions()) != self._versions:
            norms = self._read_norms()
            if norms[0] != self._norms[0] and norms[1] == self._norms[1]:
                return True
            self._versions, self._norms = versions, norms
        return False

    def _read_versions(self) -> list[int]:
        return [each._version for weights in self._both for each in weights]

    def _read_norms(self) -> list[list[float]]:
        return [[float(each.detach().norm()) for each in weights] for weights in self._both]


_watches: WeakKeyDictionary[nn.Module, _Watch] = WeakKeyDictionary()


def watch(model: nn.Module, bridge: nn.Module) -> None:
    """For a bridge around the weights of a model that its user still has."""

    def address(weight: Tensor) -> int:
        return weight.untyped_storage().data_ptr()

    weights = [*model.parameters(), *bridge.parameters()]
    if any(type(each) is not nn.Parameter or each.is_inference() for each in weights):
        return  # quantised or offloaded, or without a version
    theirs = set(map(address, model.parameters()))
    matrices = [each for each in bridge.parameters() if each.ndim > 1]  # a bridge may add biases
    copies = [each for each in matrices if address(each) not in theirs]
    if 0 < len(copies) < len(matrices):
        fused = [each for name, each in model.named_parameters() if _FUSED.search(name)]
        _watches[bridge] = _Watch(fused, copies)


def check_current(bridge: nn.Module) -> None:
    if bridge in _watches and _watches[bridge].is_stale():
        raise ValueError(
            "The Hugging Face model's weights have changed since it was wrapped, and "
            "TransformerLens still has copies of the old attention weights. Call fl.wrap again."
        )
