"""GPT-2's activation. On a CPU torch's own kernels for it take a sixth of a training step.

(1 + tanh(u)) / 2 is sigmoid(2u), so the function here is the same, and only rounds differently.
"""

import math
from functools import cache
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
    if x.requires_grad or x.dtype != torch.float32 or not _suits(x):
        return F.gelu(x, approximate="tanh")
    return _gate(x).mul_(x)


def consuming_gelu_new(x: Values) -> Values:
    """For one backward pass, and an `x` and an output gradient that nothing else reads."""
    if x.dtype not in (torch.float32, torch.bfloat16) or not (_suits(x) and x.is_contiguous()):
        return gelu_new(x)
    output: Tensor = _ConsumingGELU.apply(x)  # type: ignore[no-untyped-call]
    return output


class _ConsumingGELU(torch.autograd.Function):
    """Working in place matters: writing to fresh memory costs more than the arithmetic."""

    @staticmethod
    def forward(ctx: Any, x: Values) -> Values:
        # Not marked dirty, since autograd would then copy an x that is a view.
        output, slopes = x.detach(), torch.empty_like(x)
        overwrite = _look_up if x.dtype == torch.bfloat16 else _compute
        width = x.shape[-1]
        parts = (t.view(-1, width).split(1 + _VALUES_AT_ONCE // width) for t in (output, slopes))
        for part, slope in zip(*parts, strict=True):
            overwrite(part, slope)
        ctx.save_for_backward(slopes)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Values) -> Values:
        return gradient.mul_(ctx.saved_tensors[0])


def _suits(x: Values) -> bool:
    if torch.compiler.is_compiling():
        return False
    return x.device.type == "cpu" and x.numel() >= _FEWEST_VALUES


def _compute(x: Values, slopes: Values) -> None:
    gate = _gate(x)
    _quadratic(x, 3 * _CUBIC, slopes).mul_(x.mul_(gate)).lerp_(x.new_ones(()), gate)


def _look_up(x: Float[Tensor, "row column"], slopes: Float[Tensor, "row column"]) -> None:
    bits = x.view(torch.uint16).long()
    for table, out in zip(_bfloat16_tables(), (x, slopes), strict=True):
        # As integers, because torch would gather bfloat16 by way of a float32 copy.
        torch.gather(table.view(torch.int16).expand(len(x), -1), 1, bits, out=out.view(torch.int16))


@cache
def _bfloat16_tables() -> tuple[Float[Tensor, " bits"], Float[Tensor, " bits"]]:
    """The value and the slope at each of the 65,536 numbers."""
    x = torch.arange(2**16, device="cpu").to(torch.uint16).view(torch.bfloat16).double()
    slopes = torch.empty_like(x)
    _compute(x, slopes)
    return x.bfloat16(), slopes.bfloat16()


def _gate(x: Values) -> Values:
    logit = _quadratic(x, _CUBIC).mul_(x)
    return F.threshold(logit, _LOWEST_LOGIT, -math.inf, inplace=True).sigmoid_()


def _quadratic(x: Values, factor: float, out: Values | None = None) -> Values:
    return torch.addcmul(x.new_full((), _LINEAR), x, x, value=factor, out=out)
