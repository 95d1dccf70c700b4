"""What the author of a task declares and writes."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from factorlens.core.algorithms.algorithm import Algorithm
from factorlens.core.episodes import Episodes
from factorlens.core.lengths import ContextLength
from factorlens.core.randomness import Draw
from factorlens.core.settings import TrainingSettings
from factorlens.core.task.configured import Configured
from factorlens.core.task.latents import Latents
from factorlens.core.task.pool import LatentPool
from factorlens.core.variables import Categorical, Continuous, Opaque, Variable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Items = Shaped[Tensor, "batch n ..."]
Outputs = Shaped[Tensor, "batch n ..."]


class Footprint(NamedTuple):
    """The bytes that episodes take."""

    per_item: int
    per_episode: int


def _for_queries(score: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(score)
    def of_queries(
        self: Any, predictions: Tensor, episodes: Episodes, *more: Any, **named: Any
    ) -> Tensor:
        return score(self, predictions[:, -episodes.n_query :], episodes, *more, **named)

    vars(of_queries)["_takes_queries"] = True
    return of_queries


class TaskDefinition(Configured):
    """The half of `Task` that a subclass fills in, and that the sampling steps call."""

    latents: Mapping[str, Variable | Opaque]
    x: Variable
    y: Variable
    factors: Mapping[str, Variable] = {}
    n_context: ContextLength = 16
    swap_together: Sequence[Sequence[str]] = ()
    queries_follow_context: bool = False
    has_ood_split: bool = False
    fit_split: str = "train"
    metric: str | None = None
    training: TrainingSettings = TrainingSettings()
    training_queries: int | None = None
    reference_name: str = "reference"
    why_no_g: str | None = None
    why_no_latents: str | None = None

    _footprint: Footprint | None = None  # known once trial draws have been checked
    _pool: LatentPool | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not hasattr(cls.score, "_takes_queries"):
            cls.score = _for_queries(cls.score)  # type: ignore[method-assign]

    # What a subclass writes

    @abstractmethod
    def sample_latents(self, batch: int, draw: Draw) -> Latents:
        """One value of every latent for each episode."""

    def sample_inputs(self, shape: tuple[int, int], latents: Latents, draw: Draw) -> Items:
        """Independent inputs, where `shape` is `(batch, n)`."""
        raise NotImplementedError(f"{type(self).__name__} needs sample_inputs or sample_examples.")

    def g(self, x: Items, latents: Latents) -> Outputs:
        """The noise-free output for each input."""
        reason = self.why_no_g or "it does not define one"
        raise NotImplementedError(f"{type(self).__name__} has no g(x, latents): {reason}.")

    # What a subclass may write

    def sample_queries(self, shape: tuple[int, int], latents: Latents, draw: Draw) -> Items:
        """The queries' inputs, if they are drawn differently from the context's."""
        return self.sample_inputs(shape, latents, draw)

    def sample_outputs(self, x: Items, latents: Latents, draw: Draw) -> Outputs:
        """The observed outputs. Override it to add noise to `g`."""
        return self.g(x, latents)

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: Latents, draw: Draw
    ) -> tuple[Items, Outputs]:
        """All inputs and outputs, queries last. Override it if examples depend on each other."""
        context = self.sample_inputs((batch, n_context), latents, draw)
        x = torch.cat([context, self.sample_queries((batch, n_query), latents, draw)], dim=1)
        return x, self.sample_outputs(x, latents, draw)

    def render(self, x: Items, draw: Draw) -> Shaped[Tensor, "batch n ..."]:
        """What the model sees of the drawn inputs, such as an image of them. `g` gets them raw."""
        return x

    def item_factors(self, x: Items) -> Mapping[str, Shaped[Tensor, "batch n ..."]]:
        """The value of each of `factors`, for the drawn inputs."""
        return {}

    def extras(self, x: Items, n_query: int, latents: Latents, draw: Draw) -> Mapping[str, Any]:
        """The contents of `Episodes.extras`. The last `n_query` inputs are the queries."""
        return {}

    def in_split(self, latents: Latents, split: str) -> Bool[Tensor, " batch"] | None:
        """For a task that holds some latents out, which of these belong to the split.

        Counterfactuals use it, so that swapping one latent does not leave the split.
        """
        return None

    def decode(
        self, x: Shaped[Tensor, "batch n ..."], latents: Latents
    ) -> Float[Tensor, "batch n d_out"]:
        """A differentiable g in the form of predictions, for the `known_decoder` model.

        It gets the inputs as the model sees them, and categorical latents as probabilities on a
        last axis. By default it is `g`, where y and every latent are continuous.
        """
        continuous = all(isinstance(each, Continuous) for each in (self.y, *self.latents.values()))
        if not continuous or type(self).render is not TaskDefinition.render:
            raise NotImplementedError(f"{type(self).__name__} does not define decode(x, latents)")
        return self.y.encode(self.g(x, latents))

    def decoder_loss(self, latents: Latents, episodes: Episodes) -> Float[Tensor, ""] | None:
        """What `known_decoder` trains on, if not `loss`. It gets the latents as `decode` does.

        Write it where `decode` averages values over classes, since wrong classes can have the
        right mean.
        """
        return None

    def scored_outputs(self, episodes: Episodes) -> Bool[Tensor, "batch n_items d_out"] | None:
        """If only some components of a continuous y count in losses and scores, which ones."""
        return None

    def draw_episode(self, episode: Episodes, ax: "Axes") -> None:
        """How `plot` shows one episode, which is on the CPU."""
        from factorlens.core.task.episode_plot import plot_examples

        plot_examples(self.x, self.y, episode, ax)

    def posterior(self, episodes: Episodes) -> Latents:
        """Exact posterior means, or class probabilities on a last axis, of any of the latents."""
        return {}

    def reference(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"] | None:
        """A known good answer from the context alone, in the form of a model's predictions."""
        return None

    def context_free(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"] | None:
        """The best answer that ignores the context. Without it, analyses fit one."""
        return None

    def algorithms(self) -> Sequence[Algorithm]:
        """The usual candidates for `compare`, which adds the reference and a pool's posterior."""
        return ()

    def fitted_tensors(self) -> Mapping[str, Tensor]:
        """What the task has fitted and could not fit again exactly. It is saved with models."""
        return {}

    def with_fitted_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """This task as it was when `fitted_tensors` gave these. `load` calls it."""
        return self

    def loss(
        self, predictions: Float[Tensor, "batch n d_out"], episodes: Episodes
    ) -> Float[Tensor, ""]:
        """The training loss, for predictions of the last `n` examples."""
        return self._over_scored(self.y.loss, predictions, episodes).mean()

    def score(
        self, predictions: Float[Tensor, "batch n_query d_out"], episodes: Episodes
    ) -> Float[Tensor, "batch n_query"]:
        """For each query, the squared error or whether the class is right. See `metric`.

        A causal model's answers to the examples are dropped, also before an override gets them.
        """
        return self._over_scored(self.y.score, predictions, episodes)

    @property
    def allows_bf16(self) -> bool:
        """Whether training may use bfloat16, whose three digits are too few for a regression."""
        return isinstance(self.y, Categorical)

    def _encoded_answers(self, x: Items, latents: Latents) -> Float[Tensor, "batch n d_out"]:
        """The right answer to each input, were it the only query."""
        return self.y.encode(self.g(x, latents))

    def _over_scored(
        self,
        measure: Callable[[Tensor, Tensor], Tensor],
        predictions: Float[Tensor, "batch n d_out"],
        episodes: Episodes,
    ) -> Float[Tensor, "batch n"]:
        """A mean over the components of the last `n` outputs, leaving out the unscored ones."""
        last = slice(-predictions.shape[1], None)
        targets, scored = episodes.y[:, last], self.scored_outputs(episodes)
        if scored is None:
            return measure(predictions, targets)
        without_errors = predictions.where(scored[:, last], self.y.encode(targets))
        return measure(without_errors, targets) / scored[:, last].float().mean(-1)
