"""Models that read x₁, y₁, x₂, y₂, … in order, and predict at every x."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from factorlens.core.checks import check_name, check_positive
from factorlens.core.episodes import Episodes
from factorlens.core.task import Task
from factorlens.core.variables import Variable
from factorlens.models.base import HookedModel
from factorlens.models.native.latent_head import UnavailableVariantError
from factorlens.models.network import Predictions
from factorlens.models.nn.config import ModelConfig
from factorlens.models.nn.layers import Residual, Unembed
from factorlens.models.nn.tokens import Layout, Tokens


@dataclass(kw_only=True)
class CausalConfig(ModelConfig):
    """What a causal model can be taught besides the labels.

    Attributes:
        auxiliary_weight: The weight of a loss for predicting `auxiliary_targets` linearly, from
            wherever labels are predicted. Fu et al.'s later paper uses 0.1.
        auxiliary_targets: Names of latents and item factors. By default, all of them.
    """

    auxiliary_weight: float = 0.0
    auxiliary_targets: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("auxiliary_weight", self.auxiliary_weight, or_zero=True)
        if (targets := self.auxiliary_targets) is not None:
            self.auxiliary_targets = (targets,) if isinstance(targets, str) else tuple(targets)
            if not (self.auxiliary_weight and self.auxiliary_targets):
                raise ValueError(
                    "auxiliary_targets needs at least one name, and an auxiliary_weight above 0."
                )


class AuxiliaryHead(Unembed):
    """A linear reading of latents and item factors at every x token."""

    def __init__(
        self, d_model: int, targets: Mapping[str, Variable], generator: torch.Generator
    ) -> None:
        super().__init__(d_model, sum(each.width for each in targets.values()), generator)
        self.targets = dict(targets)

    def loss(self, at_inputs: Residual, episodes: Episodes) -> Float[Tensor, ""]:
        """The mean over the item factors, plus the mean over the latents."""
        widths = [variable.width for variable in self.targets.values()]
        parts = self(at_inputs).to(self.W_U.dtype).split(widths, dim=-1)
        of_factors, of_latents = [], []
        for (name, variable), part in zip(self.targets.items(), parts, strict=True):
            prediction = variable.from_standard(part)
            if name in episodes.factors:
                of_factors.append(variable.loss(prediction, episodes.factors[name]).mean())
            elif name in episodes.latents:
                repeated = episodes.latents[name][:, None].expand(*part.shape[:2], *variable.shape)
                of_latents.append(variable.loss(prediction, repeated).mean())
            else:
                raise ValueError(f"The auxiliary loss needs {name!r}, which the episodes lack.")
        means = [torch.stack(group).mean() for group in (of_factors, of_latents) if group]
        return torch.stack(means).sum()


class CausalModel(HookedModel):
    """Every query stands directly after the context."""

    causal = True
    cfg: CausalConfig
    _kept: list[Residual] | None = None  # for the auxiliary loss; a hook could not be compiled

    def _add_parts(self, generator: torch.Generator) -> None:
        self.unembed = Unembed(self.cfg.d_model, self.task.y.width, generator)
        if self.cfg.auxiliary_weight:
            targets = _auxiliary_targets(self.task, self.cfg.auxiliary_targets)
            self.auxiliary = AuxiliaryHead(self.cfg.d_model, targets, generator)

    def _final_states(self, tokens: Tokens, layout: Layout) -> Residual:
        raise NotImplementedError

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        states, first_query = self._final_states(tokens, layout), layout.first_query
        at_inputs = torch.cat([states[:, :first_query:2], states[:, first_query:]], dim=1)
        if self._kept is not None:
            self._kept.append(at_inputs)
        predictions: Predictions = self.unembed(at_inputs)
        return predictions

    def _check_latents(self, task: Task) -> None:
        if not self.cfg.auxiliary_weight:
            return
        own, offered = self.auxiliary.targets, _auxiliary_targets(task, self.cfg.auxiliary_targets)
        if list(own.items()) != list(offered.items()):
            raise ValueError(
                f"The model's auxiliary loss is for {own}, but {task} has {offered}. Make the "
                "model for this task."
            )

    def _training_pass(self, episodes: Episodes) -> tuple[Predictions, Float[Tensor, ""] | float]:
        if not self.cfg.auxiliary_weight:
            return super()._training_pass(episodes)
        kept: list[Residual] = []
        self._kept = kept
        try:
            predictions = super()._training_pass(episodes)[0]
        finally:
            self._kept = None
        loss = self.auxiliary.loss(kept[-1], episodes.to(self.device))
        return predictions, self.cfg.auxiliary_weight * loss


def causal_mask(layout: Layout, device: torch.device) -> Bool[Tensor, "dest src"]:
    """A token sees itself and the context before it, and never another query."""
    src = layout.positions(device)
    dest = src[:, None]
    return (src == dest) | ((src < dest) & (src < layout.first_query))


def _auxiliary_targets(task: Task, names: Sequence[str] | None) -> dict[str, Variable]:
    declared = {**({} if task.why_no_latents else task.latents), **task.factors}
    offered = {name: each for name, each in declared.items() if isinstance(each, Variable)}
    if not offered:
        raise UnavailableVariantError(
            f"auxiliary_weight needs latents with coordinates or item factors, and "
            f"{type(task).__name__} has neither."
        )
    for name in names or ():
        check_name("auxiliary target", name, offered)
    return {name: offered[name] for name in names or offered}
