"""A task, with the episodes and counterfactual pairs that follow from its definition."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.core.checks import check_name
from factorlens.core.defaults import defaults_for
from factorlens.core.episodes import Episodes
from factorlens.core.lengths import ContextLength
from factorlens.core.randomness import Draw
from factorlens.core.task import sampling
from factorlens.core.task.counterfactuals import Counterfactuals as Counterfactuals
from factorlens.core.task.counterfactuals import draw_counterfactuals, with_exact_answers
from factorlens.core.task.latents import LatentPart, Latents, parts_to_swap
from factorlens.core.task.mistakes import check_declaration
from factorlens.core.task.pool_posterior import POOL_POSTERIOR, pool_answers
from factorlens.core.variables import Variable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
from factorlens.core.task.definition import Items, Outputs, TaskDefinition


class Task(TaskDefinition):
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
        On seen latents, analyses report the posterior over the pool in place of `reference`.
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
        from factorlens.core.task.episode_plot import prepare_axes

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

    def _are_of_pool(self, episodes: Episodes) -> bool:
        return self._pool is not None and self._pool.holds(episodes.latents)

    def _reference(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"] | None:
        """What analyses report. On a pool's latents, a model could beat `reference`."""
        return (
            pool_answers(self, episodes)
            if self._are_of_pool(episodes)
            else self.reference(episodes)
        )

    def _reference_name(self, episodes: Episodes) -> str:
        return POOL_POSTERIOR if self._are_of_pool(episodes) else self.reference_name

    def _context_free(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"] | None:
        """What analyses report. A model can know a pool's mean answer without any context."""
        of_pool = self._are_of_pool(episodes)
        answers = pool_answers(self, episodes.without_context()) if of_pool else None
        return self.context_free(episodes) if answers is None else answers

    def _with_exact_answers(
        self, sizes: sampling.Sizes, latents: Latents, draw: Draw, queries: Items
    ) -> Episodes:
        """Episodes of chosen latents, with these queries."""
        return with_exact_answers(self, sizes, latents, draw, queries)

    def _draw_counterfactuals(
        self,
        parts: Sequence[LatentPart],
        sizes: sampling.Sizes,
        draw: Draw,
        differ: str,
        same_query: bool,
    ) -> Counterfactuals:
        return draw_counterfactuals(self, parts, sizes, draw, differ, same_query)

    def _draw_episodes(self, sizes: sampling.Sizes, draw: Draw) -> Episodes:
        latents = sampling.draw_latents(self, sizes[0], draw)
        return sampling.draw_episodes(self, sizes, latents, draw)

    def _check_declaration(self) -> None:
        check_declaration(self, own_score=type(self).score is not Task.score)


def check_task(task: object) -> Task:
    if not isinstance(task, Task):
        hint = f"fl.make_task({task!r})" if isinstance(task, str) else "fl.make_task(name)"
        raise TypeError(f"Expected a task, got {task!r}. Build one with {hint}.")
    return task
