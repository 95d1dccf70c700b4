"""What a model is made of, under HookedTransformerConfig's names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from factorlens.core.checks import check_count, check_name, check_positive
from factorlens.core.episodes import MOST_EXAMPLES
from factorlens.core.task import Task
from factorlens.models.nn.kernels import gelu_new

Fields = dict[str, Any]
Sizes = Mapping[str, Fields]

ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": gelu_new,
}
LIMITS = {
    **dict.fromkeys(("n_layers", "predictor_layers", "n_heads"), 2**10),
    **dict.fromkeys(("d_model", "d_head"), 2**14),
    **dict.fromkeys(("d_mlp", "d_predictor"), 2**16),
    "max_context": MOST_EXAMPLES,
}


@dataclass(kw_only=True)
class ModelConfig:
    """The fields that `make_model` can override.

    Attributes:
        n_layers: Transformer blocks; in an explicit model, those of the context encoder.
        d_model: The width of the residual stream, and of the bottleneck.
        n_heads: Attention heads a block.
        d_head: The width of a head. By default `d_model / n_heads`.
        d_mlp: The width of a block's MLP. By default it keeps its size's ratio to `d_model`.
        act_fn: `"relu"`, `"gelu"` or `"gelu_new"`.
        attn_only: Leave the blocks' MLPs out.
        max_context: The most context examples accepted, or `None` for any number.
        eps: Layer normalisation's epsilon.
        seed: Fixes the initial weights.
    """

    n_layers: int
    d_model: int
    n_heads: int
    d_head: int
    d_mlp: int
    act_fn: str = "relu"
    attn_only: bool = False
    max_context: int | None = None
    eps: float = 1e-5
    seed: int = 0

    # TransformerLens reads these. They describe the live model, and are not saved.
    use_attn_result: bool = field(default=False, init=False)
    device: str = field(default="cpu", init=False)
    dtype: torch.dtype = field(default=torch.float32, init=False)
    normalization_type: ClassVar[str | None] = "LN"
    n_key_value_heads: ClassVar[None] = None

    softmax: ClassVar[bool] = True  # without it, attention weighs by the unscaled scores

    def __post_init__(self) -> None:
        """It checks the sizes and scales of subclasses too."""
        fewest = {"n_layers": int(self._has_blocks), "max_context": 0, "seed": 0}
        for name in self.field_names():
            value = getattr(self, name)
            if name in (*LIMITS, "seed") and (name, value) != ("max_context", None):
                check_count(name, value, at_least=fewest.get(name, 1))
            elif name == "eps" or name.endswith(("_std", "_weight")):
                check_positive(name, value, or_zero=name != "eps")
        check_name("act_fn", self.act_fn, ACTIVATION_FUNCTIONS)

    @property
    def is_rotary(self) -> bool:
        return False

    @property
    def _has_blocks(self) -> bool:
        return True

    @classmethod
    def fill_in(cls, task: Task, preset: Fields, overrides: Fields) -> Fields:
        """A size's fields with the user's changes, and those that follow from them."""
        chosen = {**preset, **overrides}
        if "n_heads" not in cls.field_names():  # no transformer
            return chosen
        d_model, n_heads = (check_count(name, chosen[name]) for name in ("d_model", "n_heads"))
        if "d_head" not in chosen and d_model % n_heads:
            raise ValueError(
                f"d_model={d_model} is not a multiple of n_heads={n_heads}. Change one, or set "
                "d_head."
            )
        chosen.setdefault("d_head", d_model // n_heads)
        chosen["d_mlp"] = overrides.get("d_mlp", d_model * preset["d_mlp"] // preset["d_model"])
        return chosen

    @classmethod
    def field_names(cls) -> list[str]:
        return [item.name for item in fields(cls) if item.init]

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.field_names()}


@dataclass(kw_only=True)
class AttentionFreeConfig(ModelConfig):
    """For a model that is no transformer, in which a transformer's fields cannot be set."""

    n_heads: int = field(default=1, init=False)
    d_head: int = field(default=1, init=False)
    d_mlp: int = field(default=1, init=False)
    act_fn: str = field(default="relu", init=False)
    attn_only: bool = field(default=False, init=False)
