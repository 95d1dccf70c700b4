"""The choice of device and precision."""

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
    check_name("precision", precision, ("auto", "fp32", "bf16"))
    if precision != "auto":
        return precision
    return "bf16" if task_allows_bf16 and has_native_bf16(device) else "fp32"
