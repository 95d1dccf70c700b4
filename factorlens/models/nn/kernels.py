"""Speed tricks. Each computes what torch's usual call does, to within rounding.

`tests/benchmarks/bench_tricks.py` measures them, and one that gains under 5% should go.
"""

import math
import platform
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from itertools import compress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

Values = Float[Tensor, "*shape"]
Heads = Float[Tensor, "batch head pos d_head"]

_FEWEST_PRODUCTS = 2**25  # below this, setting up a convolution costs what it saves
_FEWEST_WEIGHTS = 2**17  # and below this, setting up oneDNN's linear map
_FEWEST_VALUES = 2**15  # with fewer, several kernels cost more than one slow GELU
_VALUES_AT_ONCE = 3 * 2**16  # so many stay in the CPU's cache between kernels
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_LOWEST_LOGIT = -40.0  # lower gates are zeroed, since some CPUs multiply subnormals slowly


def fused_attention(q: Heads, k: Heads, v: Heads, mask: Bool[Tensor, "dest src"] | None) -> Heads:
    """Not by cuDNN, which plans anew for each length, while training draws a hundred or more."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if not torch.compiler.is_compiling():  # which cannot ask what the user allows
        gpu = torch.backends.cuda
        allowed = gpu.flash_sdp_enabled(), gpu.mem_efficient_sdp_enabled(), gpu.math_sdp_enabled()
        kernels = list(compress(kernels, allowed)) if q.device.type == "cuda" else []
    with sdpa_kernel(kernels) if kernels else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


def linear(
    x: Float[Tensor, "batch pos d_in"], weight: Float[Tensor, "d_in d_out"], bias: Tensor
) -> Float[Tensor, "batch pos d_out"]:
    is_large = not torch.compiler.is_compiling() and x.numel() * weight.shape[1] >= _FEWEST_PRODUCTS
    if is_large and x.ndim == 3 and _onednn_is_faster(x):
        image, kernel = x[:, None].movedim(-1, 1), weight.T[:, :, None, None]
        return F.conv2d(image, kernel, bias).movedim(1, -1).squeeze(1)
    return F.linear(x, weight.T, bias)


def _onednn_is_faster(x: Tensor) -> bool:
    """torch multiplies float32 matrices with MKL, which leaves an AMD CPU's AVX-512 unused.

    It convolves with oneDNN, which is then about twice as fast, and as exact.
    """
    is_plain_cpu = x.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    return is_plain_cpu and x.dtype == torch.float32 and is_amd_with_avx512()


@cache
def is_amd_with_avx512() -> bool:
    described = platform.processor()  # which names the vendor on Windows
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        described = file.read(256)
    return "AuthenticAMD" in described and torch.backends.cpu.get_cpu_capability() == "AVX512"


def gelu_new(x: Values) -> Values:
    """GPT-2's activation. torch's CPU kernel is slow, and (1 + tanh(u)) / 2 is sigmoid(2u)."""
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
    is_eager = not torch.compiler.is_compiling()
    return is_eager and x.device.type == "cpu" and x.numel() >= _FEWEST_VALUES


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


def override(stack: ExitStack, module: nn.Module, **values: Any) -> None:
    """Until the stack closes. Not by `setattr`, which a bridge hands on to the module inside it."""
    own = vars(module)
    for name in values:
        if name in own:
            stack.callback(own.__setitem__, name, own[name])
        else:
            stack.callback(own.pop, name)
    own.update(values)


@contextmanager
def faster_kernels(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For one pass of a Hugging Face model on a CPU. Hooks on these modules run as ever."""
    with ExitStack() as stack:
        for module in (each for each in modules if "forward" not in vars(each)):
            kind = type(module)
            # By name, because importing these classes changes the environment and the warnings.
            name = kind.__name__ if kind.__module__.startswith("transformers.") else None
            if name == "NewGELUActivation":  # it is written as eight separate kernels
                override(stack, module, forward=gelu_new)
            elif (kind is nn.Linear or name == "Conv1D") and is_amd_with_avx512():
                override(stack, module, forward=partial(_frozen_linear, module))
        yield


def _frozen_linear(module: Any, x: Float[Tensor, "*lead d_in"]) -> Any:
    weight = module.weight
    is_trained = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
    is_dense = type(weight).__name__ in ("Parameter", "Deferred")  # and not a quantiser's
    is_plain = is_dense and weight.is_cpu and weight.dtype == x.dtype and x.numel()
    if is_trained or not (is_plain and weight.numel() >= _FEWEST_WEIGHTS and _onednn_is_faster(x)):
        return type(module).forward(module, x)
    return _FrozenLinear.apply(x, weight if type(module) is nn.Linear else weight.T, module.bias)  # type: ignore[no-untyped-call]


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Float[Tensor, "d_out d_in"], bias: Tensor | None
    ) -> Any:
        # With gaps in the weight, as in a bridge's q, k and v, it is a thousand times as slow.
        ctx.weight = weight
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _FrozenLinear.apply(gradient, ctx.weight.T, None), None, None  # type: ignore[no-untyped-call]
