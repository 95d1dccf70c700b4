"""The description of a task, from which episodes and counterfactual pairs follow."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from factorlens.core import sampling
from factorlens.core.algorithms.algorithm import Algorithm
from factorlens.core.checks import check_name
from factorlens.core.configured import Configured
from factorlens.core.counterfactuals import Counterfactuals as Counterfactuals
from factorlens.core.counterfactuals import draw_counterfactuals, with_exact_answers
from factorlens.core.defaults import defaults_for
from factorlens.core.episodes import Episodes
from factorlens.core.latents import Latents, Part, parts_to_swap
from factorlens.core.lengths import ContextLength
from factorlens.core.pool import LatentPool
from factorlens.core.randomness import Draw
from factorlens.core.settings import TrainingSettings
from factorlens.core.task_checks import check_declaration
from factorlens.core.variables import Categorical, Continuous, Opaque, Variable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Items = Shaped[Tensor, "batch n ..."]
Outputs = Shaped[Tensor, "batch n ..."]


class Task(Configured):
    """A family of problems y = g(x; z), with one hidden z for each episode.

    A subclass sets `latents`, `x` and `y`, on the class or in `__init__`, and writes
    `sample_latents`, `sample_inputs` and `g`. The rest is optional.

    Attributes:
        latents: The hidden variables, by name.
        x: What a model reads as input.
        y: What it predicts.
        factors: Properties of single items, by name; see `item_factors`.
        n_context: The usual context length: a number, or the shortest and the longest.
        swap_together: Groups of latents that counterfactuals may only swap whole and together.
        queries_follow_context: Whether a query continues its context, as in a Markov chain with
            discrete states. Counterfactuals then redraw the base until it leads to its query.
        has_ood_split: Whether the sampling methods treat `draw.split == "ood"` differently.
        fit_split: The split on which probes and subspaces are fitted. Make it `"validation"` if
            training episodes are of another kind than test episodes.
        metric: The name of an overridden `score`. If it is still a squared error or a
            correctness, such as over unmasked outputs only, say `"mse"` or `"accuracy"`, and DAS
            uses it too. Under any other name it is only what `evaluate` reports by default.
        training: The settings that `train` starts from.
        training_queries: Queries a training episode. By default as many as context examples.
        reference_name: What tables and plots call `reference`.
        why_no_g: For a task with no usable `g`, the reason. DAS refuses with it.
        why_no_latents: For a task with no finite latent, the reason. Analyses of a latent refuse
            with it.
    """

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

    _footprint: sampling.Footprint | None = None  # known once trial draws have been checked
    _pool: LatentPool | None = None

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
        if not continuous or type(self).render is not Task.render:
            raise NotImplementedError(f"{type(self).__name__} does not define decode(x, latents)")
        return self.y.encode(self.g(x, latents))

    def scored_outputs(self, episodes: Episodes) -> Bool[Tensor, "batch n_items d_out"] | None:
        """If only some components of a continuous y count in losses and scores, which ones."""
        return None

    def draw_episode(self, episode: Episodes, ax: "Axes") -> None:
        """How `plot` shows one episode, which is on the CPU."""
        from factorlens.core.episode_plot import draw_examples  # matplotlib is slow to import

        draw_examples(self.x, self.y, episode, ax)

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
        """For each query, the squared error or whether the class is right. See `metric`."""
        return self._over_scored(self.y.score, predictions, episodes)

    @property
    def allows_bf16(self) -> bool:
        """Whether training may use bfloat16, whose three digits are too few for a regression."""
        return isinstance(self.y, Categorical)

    # What follows from the above

    def sample(
        self,
        n_episodes: int,
        *,
        n_context: ContextLength | None = None,
        n_query: int = 1,
        split: str = "train",
        seed: int | None = None,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        step: int | None = None,
    ) -> Episodes:
        """Draw episodes.

        Args:
            n_episodes: The batch size.
            n_context: A length, or a range from which one length is drawn for the whole batch.
                By default, the task's own.
            n_query: Queries an episode.
            split: `"train"`, `"validation"`, `"test"` or `"ood"`.
            seed: Fixes the draw. One seed gives unrelated episodes in different splits. With
                neither seed nor generator, every call differs.
            generator: A stream to draw from instead, on its own device.
            device: Where to draw. Devices have different random streams.
            step: The training step, for tasks that change during training.
        """
        with defaults_for(type(self)):
            draw, sizes = sampling.begin(
                self, n_episodes, n_context, n_query, split, seed, generator, device, step
            )
            return self._draw_episodes(sizes, draw)

    def counterfactuals(
        self,
        n_pairs: int,
        latent: str,
        *,
        differ: str = "one",
        same_query: bool = False,
        n_context: ContextLength | None = None,
        n_query: int = 1,
        split: str = "test",
        seed: int | None = None,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
    ) -> Counterfactuals:
        """Draw `(base, source, target)` for swapping one latent. Other options are `sample`'s.

        Args:
            n_pairs: The batch size.
            latent: What to swap, such as `"w"` or `"w[0]"`.
            differ: With `"one"`, the source redraws only this latent; with `"all"`, every latent.
            same_query: Give the source the base's queries, as Mittal et al. do. A late
                intervention can then carry the answer instead of the latent.
        """
        if reason := self.why_no_g or self.why_no_latents:
            raise ValueError(f"{type(self).__name__} has no counterfactuals: {reason}.")
        check_name("value of differ", differ, ("one", "all"))
        parts = parts_to_swap(latent, self.latents, self.swap_together)
        with defaults_for(type(self)):
            draw, sizes = sampling.begin(
                self, n_pairs, n_context, n_query, split, seed, generator, device, copies=3
            )
            return self._draw_counterfactuals(parts, sizes, draw, differ, same_query)

    def with_latent_pool(self, size: int, *, seed: int = 0) -> Self:
        """The same task with only `size` latents in its `train` split.

        Evaluating on `"train"` then gives fresh examples of seen latents. The other splits never
        have a latent of the pool. Latents are drawn independently, so discrete ones may repeat.
        """
        if reason := self.why_no_g or self.why_no_latents:
            raise ValueError(f"{type(self).__name__} can have no latent pool: {reason}.")
        pooled = copy.copy(self)
        with defaults_for(type(self)):
            vars(pooled)["_pool"] = sampling.draw_pool(self, size, seed)
        return pooled

    def replace(self, **options: Any) -> Self:
        """A new task with some options changed, and a latent pool if this one has one."""
        task, pool = super().replace(**options), self._pool
        return task if pool is None else task.with_latent_pool(pool.size, seed=pool.seed)

    def plot(self, episodes: Episodes, ax: "Axes | None" = None) -> "Axes":
        """Draw the first of these episodes."""
        from factorlens.core.episode_plot import prepare_axes

        ax = prepare_axes(ax, height=3.6)
        with defaults_for(type(self)):
            self.draw_episode(episodes[0].to("cpu"), ax)
        return ax

    def __repr__(self) -> str:
        pool = self._pool
        suffix = "" if pool is None else f".with_latent_pool({pool.size}, seed={pool.seed})"
        return super().__repr__() + suffix

    def _right_answers(self, episodes: Episodes) -> tuple[Variable, Outputs]:
        """What the answers to the queries are scored against."""
        return self.y, episodes.y_query

    def _encoded_answers(self, x: Items, latents: Latents) -> Float[Tensor, "batch n d_out"]:
        """The right answer to each input, were it the only query."""
        return self.y.encode(self.g(x, latents))

    def _with_exact_answers(
        self, sizes: sampling.Sizes, latents: Latents, draw: Draw, queries: Items
    ) -> Episodes:
        """Episodes of chosen latents, with these queries."""
        return with_exact_answers(self, sizes, latents, draw, queries)

    def _draw_counterfactuals(
        self,
        parts: Sequence[Part],
        sizes: sampling.Sizes,
        draw: Draw,
        differ: str,
        same_query: bool,
    ) -> Counterfactuals:
        return draw_counterfactuals(self, parts, sizes, draw, differ, same_query)

    def _draw_episodes(self, sizes: sampling.Sizes, draw: Draw) -> Episodes:
        latents = sampling.draw_latents(self, sizes[0], draw)
        return sampling.draw_episodes(self, sizes, latents, draw)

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

    def _check_declaration(self) -> None:
        check_declaration(self, own_score=type(self).score is not Task.score)


def check_task(task: object) -> Task:
    if not isinstance(task, Task):
        hint = f"fl.make_task({task!r})" if isinstance(task, str) else "fl.make_task(name)"
        raise TypeError(f"Expected a task, got {task!r}. Build one with {hint}.")
    return task
