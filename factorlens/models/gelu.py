"""GPT-2's activation. On a CPU torch's own kernel takes a seventh of a training step."""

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
_FEWEST_VALUES = 2**15  # with fewer, several kernels cost more than one slow one


def gelu_new(x: Values) -> Values:
    is_plain = x.device.type == "cpu" and x.dtype == torch.float32
    if torch.compiler.is_compiling() or not is_plain or x.numel() < _FEWEST_VALUES:
        return F.gelu(x, approximate="tanh")
    output: Tensor = _SigmoidGELU.apply(x)[0]  # type: ignore[no-untyped-call]
    return output


class _SigmoidGELU(torch.autograd.Function):
    """The same function, because (1 + tanh(u)) / 2 is sigmoid(2u)."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Values) -> tuple[Values, Values]:
        gate = F.threshold_(_odd_cubic(x, _CUBIC), _LOWEST_LOGIT, -math.inf).sigmoid_()
        return x * gate, gate

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Values], output: tuple[Values, Values]) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs[0], output[1])
        ctx.save_for_forward(inputs[0], output[1])

    @staticmethod
    def backward(ctx: Any, gradient: Values | None, _: None) -> Values | None:
        x, gate = ctx.saved_tensors
        if gradient is None:
            return None
        if torch.is_grad_enabled():  # a second derivative is wanted
            return _times_slope(gradient, x)
        slope: Tensor = torch.ops.aten.sigmoid_backward(_odd_cubic(x, 3 * _CUBIC), gate)
        return gradient * slope.add_(gate)

    @staticmethod
    def jvp(ctx: Any, tangent: Values) -> tuple[Values, None]:
        return _times_slope(tangent, ctx.saved_tensors[0]), None


def _odd_cubic(x: Values, cubic: float) -> Values:
    return torch.addcmul(x.new_full((), _LINEAR), x, x, value=cubic).mul_(x)


def _times_slope(values: Values, x: Values) -> Values:
    product: Tensor = torch.ops.aten.gelu_backward(values, x, approximate="tanh")
    return product
