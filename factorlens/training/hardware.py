"""The choice of device and precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from factorlens.core.checks import check_name


def pick_device(device: torch.device | str | None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if device is None:
        return torch.device(next((name for name, found in present.items() if found), "cpu"))
    device = torch.device(device)
    if not present.get(device.type, True):
        raise ValueError(f"This machine has no {device.type} device. Leave device= out.")
    return device


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so it does not count."""
    if device.type == "cuda":
        return torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu":
        checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")  # private, so optional
        return any(getattr(torch.cpu, name, bool)() for name in checks)
    return False


def pick_precision(precision: str, device: torch.device, *, task_allows_bf16: bool) -> str:
    check_name("precision", precision, ("auto", "fp32", "tf32", "bf16"))
    if precision != "auto":
        return precision
    if task_allows_bf16 and has_native_bf16(device):
        return "bf16"
    return "tf32" if device.type == "cuda" else "fp32"


@contextmanager
def tf32_as_in(precision: str, device: torch.device) -> Iterator[None]:
    """torch's settings for `"tf32"` or `"fp32"` on CUDA, and afterwards the user's own."""
    with ExitStack() as stack:
        if device.type == "cuda" and precision != "bf16":
            matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
            with suppress(RuntimeError):  # as below
                if torch.get_float32_matmul_precision() == "medium":  # which the flag cannot say
                    stack.callback(torch.set_float32_matmul_precision, "medium")
            _allow_tf32(stack, matmul, matmul, precision == "tf32")
            _allow_tf32(stack, cudnn, getattr(cudnn, "rnn", None), precision == "tf32")
        yield


def _allow_tf32(stack: ExitStack, older: Any, newer: Any, is_wanted: bool) -> None:
    """torch 2.9 added a second setting, and refuses to read the first while they disagree."""
    if hasattr(newer, "fp32_precision"):
        stack.callback(setattr, newer, "fp32_precision", newer.fp32_precision)
    try:
        was_allowed = older.allow_tf32
    except RuntimeError:
        newer.fp32_precision = "tf32" if is_wanted else "ieee"
        return
    if was_allowed != is_wanted:
        stack.callback(setattr, older, "allow_tf32", was_allowed)
        older.allow_tf32 = is_wanted
