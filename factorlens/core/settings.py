"""Optimiser settings, which tasks suggest and `train` overrides."""

import math
from dataclasses import dataclass

from factorlens.core.checks import check_count, check_name, check_positive

_MOST_STEPS = 10**8  # the history has a row for each


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """How to train.

    Attributes:
        steps: The number of updates.
        batch_size: Episodes an update.
        optimizer: `"adamw"`, or `"muon"` for Muon on the hidden matrices and AdamW on the rest.
        lr: The peak learning rate.
        schedule: After warm-up, `"cosine"` decays the rate to zero and `"constant"` holds it.
        warmup_steps: The length of the linear warm-up, which never exceeds a tenth of the run.
        betas: Adam's decay rates. The first is Muon's momentum too.
        weight_decay: Decoupled weight decay, on every parameter.
        clip_norm: The largest gradient norm, or `None` for no clipping.
    """

    steps: int = 1500
    batch_size: int = 64
    optimizer: str = "adamw"
    lr: float = 2e-3
    schedule: str = "cosine"
    warmup_steps: int = 150
    betas: tuple[float, float] = (0.9, 0.98)
    weight_decay: float = 0.0
    clip_norm: float | None = 1.0

    def __post_init__(self) -> None:
        check_count("steps", self.steps, at_most=_MOST_STEPS)
        check_count("batch_size", self.batch_size)
        check_count("warmup_steps", self.warmup_steps, at_least=0)
        check_positive("lr", self.lr)
        check_positive("weight_decay", self.weight_decay, or_zero=True)
        check_name("optimizer", self.optimizer, ("adamw", "muon"))
        check_name("schedule", self.schedule, ("cosine", "constant"))
        if self.clip_norm is not None:
            check_positive("clip_norm", self.clip_norm)

    def _rate_at(self, step: int) -> float:
        """The learning rate of an update, counted from 0."""
        warmup = min(self.warmup_steps, self.steps // 10)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        if self.schedule == "constant":
            return self.lr
        return self.lr * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2
