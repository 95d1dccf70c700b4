"""Faster CPU kernels for a language model's modules. They compute the same, to within rounding."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.models.nn.gelu import gelu_new
from factorlens.models.nn.linear import is_amd_with_avx512

_FEWEST_WEIGHTS = 2**17  # with fewer, oneDNN's set-up costs what it saves


@contextmanager
def faster_kernels(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For one pass. Hooks on these modules run as ever."""
    with ExitStack() as stack:
        for module in modules:
            if "forward" not in vars(module) and (forward := _faster(module)):
                vars(module)["forward"] = forward
                stack.callback(vars(module).pop, "forward")
        yield


def _faster(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    if _is_of_transformers(module, "NewGELUActivation"):  # it is written as eight separate kernels
        return gelu_new
    is_linear = type(module) is nn.Linear or _is_of_transformers(module, "Conv1D")
    return partial(_linear, module) if is_linear and is_amd_with_avx512() else None


def _is_of_transformers(module: nn.Module, name: str) -> bool:
    """By name, because importing these classes changes the environment and the warning filters."""
    return type(module).__name__ == name and type(module).__module__.startswith("transformers.")


def _linear(module: Any, x: Float[Tensor, "*lead d_in"]) -> Float[Tensor, "*lead d_out"]:
    weight, bias = module.weight, module.bias
    is_trained = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
    is_plain = type(weight) is nn.Parameter and weight.dtype == x.dtype == torch.float32
    output: Tensor
    if (
        is_plain
        and weight.is_cpu
        and weight.numel() >= _FEWEST_WEIGHTS
        and not (is_trained or torch.is_autocast_enabled("cpu"))
    ):
        output = _FrozenLinear.apply(x, weight if type(module) is nn.Linear else weight.T, bias)  # type: ignore[no-untyped-call]
    else:
        output = type(module).forward(module, x)
    return output


class _FrozenLinear(torch.autograd.Function):
    """By oneDNN, which uses the AVX-512 of an AMD CPU, as torch's usual MKL does not."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Float[Tensor, "*lead d_in"],
        weight: Float[Tensor, "d_out d_in"],
        bias: Float[Tensor, " d_out"] | None,
    ) -> Float[Tensor, "*lead d_out"]:
        # With gaps in the weight, as in a bridge's q, k and v, it is a thousand times as slow.
        ctx.weight = weight
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _FrozenLinear.apply(gradient, ctx.weight.T, None), None, None  # type: ignore[no-untyped-call]
