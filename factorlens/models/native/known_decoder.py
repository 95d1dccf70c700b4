"""The explicit model that only has to infer: the task's own g makes its predictions."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from factorlens.core.episodes import Episodes
from factorlens.core.randomness import seeded_generator
from factorlens.core.task import Task
from factorlens.core.variables import Categorical, Latents, Variable
from factorlens.models.native.explicit import (
    PAPER_ENCODER,
    SMALL_ENCODER,
    Bottleneck,
    BottleneckConfig,
    ExplicitModel,
    Queries,
)
from factorlens.models.native.latent_head import (
    LatentHead,
    UnavailableVariantError,
    declared_latents,
)
from factorlens.models.network import Predictions, RolesAndItems
from factorlens.models.nn.tokens import Layout


class KnownDecoder(nn.Module):
    """A linear map of the bottleneck stands in for the latents."""

    def __init__(self, d_model: int, task: Task, generator: torch.Generator) -> None:
        super().__init__()
        self.head = LatentHead(d_model, declared_latents(task, "known_decoder"), generator)

    def forward(
        self,
        bottleneck: Bottleneck,
        queries: Queries,
        task: Task,
        kept: list[Latents] | None = None,
    ) -> Predictions:
        latents = {}
        for name, prediction in self.head.read(bottleneck).items():
            variable = self.head.latents[name]
            values = variable.unflatten(prediction)
            latents[name] = values.softmax(-1) if isinstance(variable, Categorical) else values
        if kept is not None:
            kept.append(latents)
        with torch.autocast(queries.device.type, enabled=False):
            predictions = task.decode(_values(task.x, queries[:, 1:].mT), latents)
        return task.y.to_standard(predictions)


class KnownDecoderModel(ExplicitModel):
    kind = "known_decoder"
    _config_class = BottleneckConfig
    _sizes: ClassVar[dict[str, dict[str, Any]]] = {"small": SMALL_ENCODER, "paper": PAPER_ENCODER}
    _kept_latents: list[Latents] | None = None  # for the task's `decoder_loss`

    def _make_predictor(self, x: Variable, d_out: int, generator: torch.Generator) -> nn.Module:
        decoder = KnownDecoder(self.cfg.d_model, self.task, generator)
        _check_gradient(lambda *inputs: decoder(*inputs, self.task), self.task, self.cfg.d_model)
        return decoder

    def _predict(self, bottleneck: Bottleneck, queries: Queries) -> Predictions:
        # Not a task of the predictor's own, because training may give the model another.
        predictions: Predictions = self.predictor(
            bottleneck, queries, self.task, self._kept_latents
        )
        return predictions

    def _training_pass(self, episodes: Episodes) -> tuple[Predictions, Float[Tensor, ""] | float]:
        kept: list[Latents] = []
        self._kept_latents = kept
        try:
            predictions, auxiliary = super()._training_pass(episodes)
        finally:
            self._kept_latents = None
        if (own := self.task.decoder_loss(kept[-1], episodes)) is None:
            return predictions, auxiliary
        predictions = predictions.detach()  # training adds their loss, which this one replaces
        return predictions, auxiliary + own - self.task.loss(predictions, episodes)

    def _position_axis(self, hook: str, layout: Layout) -> RolesAndItems:
        is_latents = hook.startswith("predictor.")
        return super()._position_axis("hook_bottleneck" if is_latents else hook, layout)


def _values(variable: Variable, features: Float[Tensor, "*lead width"]) -> Shaped[Tensor, "..."]:
    values = variable.unflatten(variable.from_standard(features))
    return values.argmax(-1) if isinstance(variable, Categorical) else values


@torch.inference_mode(False)
@torch.enable_grad()
def _check_gradient(
    decoder: Callable[[Bottleneck, Queries], Predictions], task: Task, d_model: int
) -> None:
    """A g that rounds or looks values up would train without an error, and learn nothing."""
    x = task.sample(16, n_query=4, split="validation", seed=0).x_query
    queries = nn.functional.pad(task.x.to_standard(task.x.encode(x)), (1, 0), value=1.0).mT
    bottleneck = torch.randn(16, 1, d_model, generator=seeded_generator(0)).requires_grad_()
    try:
        predictions = decoder(bottleneck, queries)
    except NotImplementedError as error:
        raise UnavailableVariantError(f"known_decoder needs a differentiable g: {error}.") from None
    if predictions.shape != (16, 4, task.y.width):
        raise ValueError(
            f"{type(task).__name__}.decode must return [batch, n, {task.y.width}], but gave "
            f"{list(predictions.shape)} for 16 episodes of 4 inputs."
        )
    gradient = None
    if predictions.requires_grad:
        (gradient,) = torch.autograd.grad(predictions.square().sum(), bottleneck, allow_unused=True)
    if gradient is None or not gradient.any() or not gradient.isfinite().all():
        raise UnavailableVariantError(
            f"known_decoder needs a differentiable g, but {type(task).__name__}'s has no finite "
            "gradient in its latents. A task can give a smooth one as decode(x, latents)."
        )
