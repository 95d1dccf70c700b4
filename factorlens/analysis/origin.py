"""What a result records of how it was made."""

from functools import cache
from importlib.metadata import version

import torch

from factorlens.core import __version__
from factorlens.core.protocol import Model

FIRST_TOKENS = {"Answers": "by their first tokens"}

_PACKAGES = ("torch", "transformer-lens", "pyvene", "scikit-learn", "numpy")


def origin_of(source: Model | torch.Tensor, seed: int) -> dict[str, str]:
    """For an analysis of a model, or of plain activations."""
    if isinstance(source, torch.Tensor):
        dtypes = [source.dtype]
    else:
        weights = (each for part in source.modules() for each in part.parameters(recurse=False))
        dtypes = [each.dtype for each in weights] or [torch.get_default_dtype()]
    dtype = ", ".join(str(each).removeprefix("torch.") for each in dict.fromkeys(dtypes))
    kind = source.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        dtype += f", under autocast to {torch.get_autocast_dtype(kind)}".replace("torch.", "")
    return {
        "Versions": _versions(),
        "Device": str(source.device),
        "Dtype": dtype,
        "Seed": str(seed),
    }


@cache
def _versions() -> str:
    others = (f"{name} {version(name)}" for name in _PACKAGES)
    return ", ".join([f"factorlens-icl {__version__}", *others])
