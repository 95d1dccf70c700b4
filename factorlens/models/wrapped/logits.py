"""A language model's logits: only where they are read, and only a few positions' at a time."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.core.batch import findings
from factorlens.models.nn.kernels import faster_kernels
from factorlens.models.nn.lens import is_observed

LogProbs = Float[Tensor, "read vocabulary"]

_IS_LAST = "returns what its unembedding does"
_UNEMBEDDED_AT_ONCE, _UNEMBEDDED_ON_A_GPU = 256, 1024
_LOGITS_AT_ONCE = 2**19  # so many stay in the CPU's cache
_NUDGE = 1e-4  # far less than half precision can show


class Logits(NamedTuple):
    """They are `values` or, if there is an `unembed`, what that makes of them."""

    values: Float[Tensor, "read 1 width"]
    unembed: nn.Module | None = None

    def log_probs(self) -> Iterator[LogProbs]:
        """In parts, in order."""
        return map(_log_probs, self._parts())

    def of_tokens(self, tokens: Int[Tensor, " label"]) -> Float[Tensor, "read label"]:
        """Up to a constant in each row. In half precision, the whole vocabulary decides ties."""
        linear, values = getattr(self.unembed, "original_component", None), self.values[:, 0]
        is_cast = torch.is_autocast_enabled(values.device.type)
        is_precise = values.element_size() >= 4 and not is_cast
        if type(linear) is nn.Linear and is_precise and linear.weight.dtype == values.dtype:
            bias = None if linear.bias is None else linear.bias[tokens]
            return F.linear(values, linear.weight[tokens], bias)
        parts = (each if each.element_size() >= 4 else _log_probs(each) for each in self._parts())
        return torch.cat([each[:, tokens] for each in parts])

    def _parts(self) -> Iterator[Float[Tensor, "read vocabulary"]]:
        values, is_whole = self.values, self.values.requires_grad
        size = _UNEMBEDDED_AT_ONCE if values.is_cpu else _UNEMBEDDED_ON_A_GPU
        for some in values.chunk(1 if is_whole else math.ceil(len(values) / size)):
            if self.unembed is not None:
                with faster_kernels(self.unembed.modules()):
                    some = self.unembed(some)
            is_split = some.is_cpu and not is_whole
            yield from some[:, 0].chunk(1 + is_split * some.numel() // _LOGITS_AT_ONCE)


def can_unembed_later(model: nn.Module) -> bool:
    """Whether a pass has shown that nothing follows the unembedding, such as a cap on logits."""
    whole = model, getattr(model, "original_model", model)
    return _IS_LAST in findings(model) and not is_observed(*whole) and bool(_unseen_unembed(model))


def logits_of(
    model: nn.Module,
    run: Callable[[], Float[Tensor, "row pos vocabulary"]],
    at_reads: Callable[[Float[Tensor, "row pos width"]], Float[Tensor, "read 1 width"]],
) -> Logits:
    """Those of one pass. At every position, they would take more memory than all the rest."""
    unembed, is_later = _unseen_unembed(model), can_unembed_later(model)
    read, made = list[Tensor](), list[Tensor]()

    def read_only(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if read:  # the other pass got this one's positions
            raise RuntimeError(
                "A hook ran the language model during one of its own passes. Compute what "
                "the hook needs beforehand."
            )
        read.append(at_reads(inputs[0]))
        return read[0][:0] if is_later else read[0], *inputs[1:]

    def keep(module: nn.Module, inputs: object, output: Tensor) -> None:
        made.extend([output, output[:1].clone()])

    with ExitStack() as stack:
        if unembed is not None:
            stack.enter_context(unembed.register_forward_pre_hook(read_only))
            stack.enter_context(unembed.register_forward_hook(keep))
        logits = run()
    if is_later:
        return Logits(read[0], unembed)
    if made and made[0].data_ptr() == logits.data_ptr() and torch.equal(made[1], logits[:1]):
        findings(model).add(_IS_LAST)
    return Logits(at_reads(logits) if logits.shape[1] > 1 else logits)


def _unseen_unembed(model: nn.Module) -> nn.Module | None:
    unembed = getattr(model, "unembed", None)
    is_unseen = isinstance(unembed, nn.Module) and not is_observed(*unembed.modules())
    return unembed if is_unseen else None


def _log_probs(logits: Float[Tensor, "read vocabulary"]) -> LogProbs:
    """In float32, and with the token that greedy generation would take ahead of its equals."""
    if logits.element_size() >= 4:
        return logits.log_softmax(-1)
    precise = logits.float()
    best, first = precise.max(-1, keepdim=True)
    if ((precise == best).sum(-1) > 1).any():
        warnings.warn(
            f"In {logits.dtype}, the model's best two tokens sometimes round to one logit, so "
            "rounding decides some answers. For figures to publish, load it in float32.",
            stacklevel=1,
        )
    return precise.scatter_add(-1, first, torch.full_like(best, _NUDGE)).log_softmax(-1)
