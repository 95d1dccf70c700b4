"""The family's tasks. In the two defined here, a label alone says nothing of the latent."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.randomness import Draw
from factorlens.core.registry import make_task
from factorlens.core.task import Task
from factorlens.core.variables import Categorical, Continuous, Latents

Labels = Int[Tensor, "batch n"]

N_SYMBOLS, N_FEATURES, LABEL_NOISE = 5, 4, 0.1


def regression(dim: int = 2, n_context: int = 16, *, bias: bool = False) -> Task:
    return make_task("linear_regression", dim=dim, bias=bias, n_context=n_context)


def classification() -> Task:
    return make_task("linear_classification", temperature=0.1, n_context=24)


class _NoisyLabels(Task):
    """A tenth of the labels are drawn at random, so that no one example settles the latent."""

    def sample_outputs(self, x: Tensor, latents: Latents, draw: Draw) -> Labels:
        labels = self.g(x, latents)
        random = draw.integers(self.y.width, labels.shape)
        return random.where(draw.uniform(labels.shape) < LABEL_NOISE, labels)

    def context_free(self, episodes: Episodes) -> Float[Tensor, "batch n_query n_classes"]:
        return torch.zeros(len(episodes), episodes.n_query, self.y.width, device=episodes.device)


class ShiftCipher(_NoisyLabels):
    """y is the symbol x moved `shift` places around a circle of five."""

    def __init__(self, *, n_context: int = 16) -> None:
        self.x = self.y = Categorical(N_SYMBOLS)
        self.latents, self.n_context = {"shift": Categorical(N_SYMBOLS)}, n_context

    def sample_latents(self, batch: int, draw: Draw) -> Latents:
        return {"shift": draw.integers(N_SYMBOLS, batch)}

    def sample_inputs(self, shape: tuple[int, int], latents: Latents, draw: Draw) -> Labels:
        return draw.integers(N_SYMBOLS, shape)

    def g(self, x: Labels, latents: Latents) -> Labels:
        return (x + latents["shift"][:, None]) % N_SYMBOLS


class SignOfFeature(_NoisyLabels):
    """y says whether the component `feature` of a standard normal x is positive."""

    def __init__(self, *, n_context: int = 12) -> None:
        self.x, self.y = Continuous(N_FEATURES), Categorical(2)
        self.latents, self.n_context = {"feature": Categorical(N_FEATURES)}, n_context

    def sample_latents(self, batch: int, draw: Draw) -> Latents:
        return {"feature": draw.integers(N_FEATURES, batch)}

    def sample_inputs(
        self, shape: tuple[int, int], latents: Latents, draw: Draw
    ) -> Float[Tensor, "batch n dim"]:
        return draw.normal(shape, N_FEATURES)

    def g(self, x: Float[Tensor, "batch n dim"], latents: Latents) -> Labels:
        return (x.take_along_dim(latents["feature"][:, None, None], dim=-1)[..., 0] > 0).long()
