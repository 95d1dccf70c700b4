"""The blocks' linear maps, by the kernel that is fastest on the device."""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_FEWEST_PRODUCTS = 2**25  # below this, setting up a convolution costs what it saves


def linear(
    x: Float[Tensor, "batch pos d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"],
) -> Float[Tensor, "batch pos d_out"]:
    if _convolution_is_faster(x, weight):
        image, kernel = x[:, None].movedim(-1, 1), weight.T[:, :, None, None]
        return F.conv2d(image, kernel, bias).movedim(1, -1).squeeze(1)
    return F.linear(x, weight.T, bias)


def widen(
    x: Float[Tensor, "batch pos d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"],
) -> Float[Tensor, "batch pos d_out"]:
    """For a wide output. On a CPU `F.linear` first fills it with the bias, which is slower."""
    if _is_plain_cpu(x) and not _convolution_is_faster(x, weight):
        return (x @ weight).add_(bias)
    return linear(x, weight, bias)


def _is_plain_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.is_autocast_enabled("cpu")


def _convolution_is_faster(x: Tensor, weight: Tensor) -> bool:
    """torch multiplies float32 matrices with MKL, which leaves an AMD CPU's AVX-512 unused.

    It convolves with oneDNN, which is then about twice as fast, and as exact.
    """
    if torch.compiler.is_compiling() or x.numel() * weight.shape[1] < _FEWEST_PRODUCTS:
        return False
    return x.ndim == 3 and x.dtype == torch.float32 and _is_plain_cpu(x) and is_amd_with_avx512()


@cache
def is_amd_with_avx512() -> bool:
    described = platform.processor()  # which names the vendor on Windows
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        described = file.read(256)
    return "AuthenticAMD" in described and torch.backends.cpu.get_cpu_capability() == "AVX512"
