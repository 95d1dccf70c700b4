"""GPT-2's activation. On a CPU torch's own kernels for it take a sixth of a training step.

(1 + tanh(u)) / 2 is sigmoid(2u), so the function here is the same, and only rounds differently.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Values = Float[Tensor, "*shape"]

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_LOWEST_LOGIT = -40.0  # lower gates are zeroed, since some CPUs multiply subnormals slowly
_VALUES_AT_ONCE = 3 * 2**16  # so many stay in the CPU's cache between kernels
_FEWEST_VALUES = 2**15  # with fewer, several kernels cost more than one slow one


def gelu_new(x: Values) -> Values:
    if x.requires_grad or not _suits(x):
        return F.gelu(x, approximate="tanh")
    return _gate(x).mul_(x)


def consuming_gelu_new(x: Values) -> Values:
    """For one backward pass, and an `x` and an output gradient that nothing else reads."""
    if not _suits(x):
        return gelu_new(x)
    output: Tensor = _ConsumingGELU.apply(x)  # type: ignore[no-untyped-call]
    return output


class _ConsumingGELU(torch.autograd.Function):
    """Working in place matters: writing to fresh memory costs more than the arithmetic."""

    @staticmethod
    def forward(ctx: Any, x: Values) -> Values:
        slopes, one = torch.empty_like(x), x.new_ones(())
        rows = max(1, _VALUES_AT_ONCE // x[0].numel())
        for part, slope in zip(x.split(rows), slopes.split(rows), strict=True):
            gate = _gate(part)
            _quadratic(part, 3 * _CUBIC, slope).mul_(part.mul_(gate)).lerp_(one, gate)
        ctx.mark_dirty(x)
        ctx.save_for_backward(slopes)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Values) -> Values:
        return gradient.mul_(ctx.saved_tensors[0])


def _suits(x: Values) -> bool:
    if torch.compiler.is_compiling():
        return False
    return x.device.type == "cpu" and x.dtype == torch.float32 and x.numel() >= _FEWEST_VALUES


def _gate(x: Values) -> Values:
    return F.threshold_(_quadratic(x, _CUBIC).mul_(x), _LOWEST_LOGIT, -math.inf).sigmoid_()


def _quadratic(x: Values, factor: float, out: Values | None = None) -> Values:
    return torch.addcmul(x.new_full((), _LINEAR), x, x, value=factor, out=out)
