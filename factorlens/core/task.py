"""A task, with the episodes and counterfactual pairs that follow from its definition."""

import copy
import secrets
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from factorlens.core.checks import check_count, check_memory, check_name
from factorlens.core.definition import (
    Footprint,
    Items,
    Outputs,
    TaskDefinition,
    check_declaration,
    check_leaves_arguments,
    check_shapes,
    check_trials,
)
from factorlens.core.episodes import MOST_EXAMPLES, ContextLength, Episodes, length_range
from factorlens.core.pool import POOL_POSTERIOR, LatentPool, pool_answers
from factorlens.core.randomness import Draw, defaults_for, derive_seed, seeded_generator
from factorlens.core.variables import (
    Categorical,
    LatentPart,
    Latents,
    Variable,
    parts_to_swap,
    redraw_until,
    swap,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


SPLITS = ("train", "validation", "test", "ood")

Values = Shaped[Tensor, "batch n ..."]
Sizes = tuple[int, int, int]
"""The number of episodes, `n_context` and `n_query`."""

_TRIAL_EPISODES = 16
_LARGEST_POOL = 2**25
_WORKING_COPIES = 2  # a draw's parts are joined, or have noise added, before they are let go


_MOST_REDRAWS = 1000
_MOST_SPLICED = 0.05


class Counterfactuals(NamedTuple):
    """Pairs for an interchange intervention, with what should come of it.

    Attributes:
        base: The episodes to intervene on.
        source: The episodes that the new value comes from.
        target: The base as it would be with the source's value of the latent. It has the base's
            queries, and `target.y_query` is the noise-free counterfactual answer.
    """

    base: Episodes
    source: Episodes
    target: Episodes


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

    _pool: LatentPool | None = None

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
            draw, sizes = begin(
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
            draw, sizes = begin(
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
            vars(pooled)["_pool"] = draw_pool(self, size, seed)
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
        self, sizes: Sizes, latents: Latents, draw: Draw, queries: Items
    ) -> Episodes:
        """Episodes of chosen latents, with these queries."""
        return with_exact_answers(self, sizes, latents, draw, queries)

    def _draw_counterfactuals(
        self,
        parts: Sequence[LatentPart],
        sizes: Sizes,
        draw: Draw,
        differ: str,
        same_query: bool,
    ) -> Counterfactuals:
        return draw_counterfactuals(self, parts, sizes, draw, differ, same_query)

    def _draw_episodes(self, sizes: Sizes, draw: Draw) -> Episodes:
        latents = draw_latents(self, sizes[0], draw)
        return draw_episodes(self, sizes, latents, draw)

    def _check_declaration(self) -> None:
        check_declaration(self, own_score=type(self).score is not Task.score)


def check_task(task: object) -> Task:
    if not isinstance(task, Task):
        hint = f"fl.make_task({task!r})" if isinstance(task, str) else "fl.make_task(name)"
        raise TypeError(f"Expected a task, got {task!r}. Build one with {hint}.")
    return task


def begin(
    task: Task,
    batch: int,
    n_context: ContextLength | None,
    n_query: int,
    split: str,
    seed: int | None,
    generator: torch.Generator | None = None,
    device: torch.device | str | None = None,
    step: int | None = None,
    *,
    copies: int = 1,
) -> tuple[Draw, Sizes]:
    """The random stream and the sizes of a draw that gives `copies` batches."""
    check_name("split", split, SPLITS)
    if split == "ood" and not task.has_ood_split:
        raise ValueError(f"{type(task).__name__} has no 'ood' split. Use split='test'.")
    lengths = length_range(task.n_context if n_context is None else n_context)
    if generator is None:
        seed = secrets.randbits(63) if seed is None else seed
        generator = seeded_generator(seed, split, device=device or "cpu")
        length = lengths.pick(derive_seed(seed, split, "length"))
    elif seed is not None:
        raise ValueError("Pass seed= or generator=, not both.")
    elif device is not None and torch.device(device).type != generator.device.type:
        raise ValueError(f"The generator is on {generator.device}, but device is {device}.")
    elif lengths.shortest < lengths.longest:
        length = lengths.pick(int(Draw(generator, split).integers(2**62)))
    else:
        length = lengths.shortest
    batch = check_count("The number of episodes", batch)
    n_query = check_count("n_query", n_query, at_most=MOST_EXAMPLES)
    per_item, per_episode = task._footprint or _try_sampling(task, length, n_query, split, step)
    check_memory(
        f"Drawing {batch:,} episodes of {length + n_query:,} examples",
        (copies - 1 + _WORKING_COPIES) * batch * (per_episode + (length + n_query) * per_item),
        "Ask for fewer episodes, or shorter ones.",
        generator.device,
    )
    return Draw(generator, split, step), (batch, length, n_query)


def draw_latents(task: Task, batch: int, draw: Draw) -> Latents:
    if task._pool is None:
        return task.sample_latents(batch, draw)
    if draw.split == "train":
        return task._pool.sample(batch, draw)
    return redraw_until(
        lambda: task.sample_latents(batch, draw),
        task._pool.lacks,
        f"The pool of {task} holds nearly every latent, so none is unseen. Make it smaller.",
    )


def draw_pool(task: Task, size: int, seed: int) -> LatentPool:
    size = check_count("The pool's size", size, at_most=_LARGEST_POOL)
    draw = Draw(seeded_generator(seed, "latent pool"), "train")
    n_bytes = sum(each.nbytes for each in task.sample_latents(1, draw.copy()).values())
    check_memory(
        f"A pool of {size:,} latents", _WORKING_COPIES * size * n_bytes, "Make it smaller."
    )
    return LatentPool(task.sample_latents(size, draw), size, int(seed))


def belongs(task: Task, latents: Latents, split: str) -> Bool[Tensor, " batch"] | None:
    # A pool is seldom closed under swaps, so training pairs may leave it.
    own = task.in_split(latents, split)
    if task._pool is None or split == "train":
        return own
    return task._pool.lacks(latents) & (True if own is None else own)


def draw_episodes(task: Task, sizes: Sizes, latents: Latents, draw: Draw) -> Episodes:
    return assemble(task, sizes, latents, *task.sample_examples(*sizes, latents, draw), draw)


def draw_examples(
    task: Task,
    batch: int,
    n_context: int,
    n_query: int,
    split: str,
    seed: int,
    change: Callable[[Latents], Latents] | None = None,
) -> tuple[Values, Values, Latents, Draw]:
    """What `sample` draws before it renders, or what its stream gives for changed latents."""
    with defaults_for(type(task)):
        draw, sizes = begin(task, batch, n_context, n_query, split, seed)
        latents = draw_latents(task, batch, draw)
        latents = change(latents) if change else latents
        return *task.sample_examples(*sizes, latents, draw), latents, draw


def sample_with_answers(
    task: Task, batch: int, n_context: int, n_query: int, split: str, seed: int
) -> tuple[Episodes, Values]:
    """Episodes, and `g` at their queries, which needs the inputs as they were drawn."""
    x, y, latents, draw = draw_examples(task, batch, n_context, n_query, split, seed)
    with defaults_for(type(task)):
        sizes = (batch, n_context, n_query)
        return assemble(task, sizes, latents, x, y, draw), task.g(x[:, n_context:], latents)


def assemble(
    task: Task, sizes: Sizes, latents: Latents, x: Values, y: Values, draw: Draw
) -> Episodes:
    batch, n_context, n_query = sizes
    who, items = type(task).__name__, (batch, n_context + n_query)
    shown, factors = task.render(x, draw), task.item_factors(x)
    task.x.check_shape(f"{who}'s x", shown, items)
    task.y.check_shape(f"{who}'s y", y, items)
    check_shapes(f"{who}'s latent", task.latents, latents, (batch,))
    check_shapes(f"{who}'s factor", task.factors, factors, items)
    return Episodes(
        x_context=shown[:, :n_context],
        y_context=y[:, :n_context],
        x_query=shown[:, n_context:],
        y_query=y[:, n_context:],
        latents=dict(latents),
        factors=dict(factors),
        extras=dict(task.extras(x, n_query, latents, draw)),
    )


def _latent_size(task: Task) -> int:
    return sum(each.size for each in task.latents.values() if isinstance(each, Variable))


def _try_sampling(
    task: Task, n_context: int, n_query: int, split: str, step: int | None
) -> Footprint:
    """Trial draws on the CPU, because checking values at every step would stall a GPU."""
    sizes = (_TRIAL_EPISODES, n_context, n_query)
    n_values = (n_context + n_query) * (task.x.size + task.y.size) + _latent_size(task)
    check_memory(
        f"Checking {type(task).__name__} on episodes of {n_context + n_query:,} examples",
        _WORKING_COPIES * _TRIAL_EPISODES * n_values * torch.float32.itemsize,
        "Ask for shorter episodes, or make the task smaller.",
    )

    def trial() -> Episodes:
        draw = Draw(seeded_generator(0), split, step)
        latents = task.sample_latents(sizes[0], draw)
        check_shapes(f"{type(task).__name__}'s latent", task.latents, latents, sizes[:1])
        x, y = task.sample_examples(*sizes, latents, draw)
        episodes = assemble(task, sizes, latents, x, y, draw)
        check_leaves_arguments(task, x[:, n_context:], latents, draw)
        return episodes

    def bytes_each(tensors: Iterable[Tensor], count: int) -> int:
        return sum(each.nbytes for each in tensors) // count

    check_trials(task, episodes := trial(), trial())
    of_items = (episodes.x, episodes.y, *episodes.factors.values())
    footprint = vars(task)["_footprint"] = Footprint(  # a task may be a frozen dataclass
        bytes_each(of_items, _TRIAL_EPISODES * (n_context + n_query)),
        bytes_each(episodes.latents.values(), _TRIAL_EPISODES),
    )
    return footprint


def draw_counterfactuals(
    task: Task,
    parts: Sequence[LatentPart],
    sizes: Sizes,
    draw: Draw,
    differ: str,
    same_query: bool,
) -> Counterfactuals:
    n_pairs, length, _ = sizes
    base_latents, other_latents = _draw_pairs(task, parts, n_pairs, draw)
    target_latents = swap(parts, base_latents, other_latents)

    # Base and target replay one stream, so that only the latent sets them apart.
    for_base, for_target = (replace(draw, counterpart=z) for z in (target_latents, base_latents))
    queries = task.sample_examples(*sizes, target_latents, for_target.copy())[0][:, length:]
    target = with_exact_answers(task, sizes, target_latents, for_target.copy(), queries)
    base = with_exact_answers(task, sizes, base_latents, for_base, queries)
    source_latents = target_latents if differ == "one" else other_latents
    source = with_exact_answers(
        task, sizes, source_latents, for_target, queries if same_query else None
    )
    return Counterfactuals(base, source, target)


def _draw_pairs(
    task: Task, parts: Sequence[LatentPart], n_pairs: int, draw: Draw
) -> tuple[Latents, Latents]:
    """The base's latents, and those that the parts are taken from."""
    if reason := getattr(task, "why_no_counterfactuals", None):
        raise ValueError(f"{type(task).__name__} has no counterfactuals: {reason}.")
    can_swap = getattr(task, "can_swap", lambda base, target: None)
    sample = partial(draw_latents, task, n_pairs, draw)
    base = redraw_until(sample, lambda own: can_swap(own, own), f"No latents of {task} can swap.")

    def is_usable(other: Latents) -> Bool[Tensor, " batch"] | None:
        target = swap(parts, base, other)
        found = [belongs(task, target, draw.split), can_swap(base, target)]
        conditions = [each for each in found if each is not None]
        return torch.stack(conditions).all(0) if conditions else None

    return base, redraw_until(
        sample,
        is_usable,
        f"Swapping {parts[0].name!r} keeps leaving the {draw.split} split of {task}. Use "
        "split='train'.",
    )


def with_exact_answers(
    task: Task, sizes: Sizes, latents: Latents, draw: Draw, queries: Values | None
) -> Episodes:
    """Episodes with these queries, or with their own, and with `g` as the answers."""
    x, y = task.sample_examples(*sizes, latents, draw)
    length = sizes[1]
    if queries is not None:
        if task.queries_follow_context:
            x, y = _leading_to(queries, task, sizes, latents, draw, x, y)
        x = torch.cat([x[:, :length], queries], dim=1)
    y = torch.cat([y[:, :length], task.g(x[:, length:], latents)], dim=1)
    return assemble(task, sizes, latents, x, y, draw)


def _leading_to(
    queries: Values,
    task: Task,
    sizes: Sizes,
    latents: Latents,
    draw: Draw,
    x: Values,
    y: Values,
) -> tuple[Values, Values]:
    """Redraw each sequence until its own first query is the wanted one."""
    n_pairs, length, n_query = sizes
    x, y = x.clone(), y.clone()
    for _ in range(_MOST_REDRAWS):
        rows = (x[:, length] != queries[:, 0]).reshape(n_pairs, -1).any(-1).nonzero()[:, 0]
        if not len(rows):
            break
        own = {name: values[rows] for name, values in latents.items()}
        x[rows], y[rows] = task.sample_examples(len(rows), length, n_query, own, draw)
    if len(rows) > _MOST_SPLICED * n_pairs:
        raise ValueError(
            f"{len(rows)} of {n_pairs} sequences of {type(task).__name__} never led to their "
            "query. queries_follow_context needs a few discrete states that every latent can reach."
        )
    return x, y


class TextTask(Task):
    """A task whose answers are texts of any length, among all that a model could say.

    `y` is `Categorical(len(labels) + 1)`. Its last class stands for any other answer, and `g`
    gives that for an input that has no answer under these latents.

    Attributes:
        labels: The text of each answer.
        class_names: For a categorical latent, the name of each class, which `steer` and
            `function_vector` then accept.
        why_no_counterfactuals: If no two values of the latents can be swapped, the reason.
        giveaway: If the inputs alone tell something of the latents, a sentence that says so.
    """

    labels: Sequence[str]
    class_names: Mapping[str, Sequence[str]] = {}
    metric = "accuracy"
    why_no_counterfactuals: str | None = None
    giveaway: str | None = None

    @abstractmethod
    def texts(self, episodes: Episodes) -> Sequence[Sequence[str]]:
        """Each episode's inputs, the context's and then the queries'."""

    def can_swap(self, base: Latents, target: Latents) -> Bool[Tensor, " batch"] | None:
        """If not all latents have inputs in common, which of these pairs do.

        Latents are paired with themselves only if they can be with some others. When one side of
        a pair is drawn, `draw.counterpart` has the other side's latents.
        """
        return None

    def score(
        self, predictions: Float[Tensor, "batch n_query d_out"], episodes: Episodes
    ) -> Float[Tensor, "batch n_query"]:
        """Whether the answer starts right. Labels with one first token have equal predictions."""
        return leads(predictions, episodes) * (
            own_prediction(predictions, episodes) > predictions[..., -1]
        )

    def _check_declaration(self) -> None:
        super()._check_declaration()
        if self.y != (needed := Categorical(len(self.labels) + 1)):
            raise ValueError(
                f"{type(self).__name__}'s y must be {needed}: a class for each label, and a last "
                f"one for any other answer. It is {self.y}."
            )


def own_prediction(
    predictions: Float[Tensor, "batch n_query d_out"], episodes: Episodes
) -> Float[Tensor, "batch n_query"]:
    """That for the right answer."""
    return predictions.gather(-1, episodes.y_query[..., None].long())[..., 0]


def leads(
    predictions: Float[Tensor, "batch n_query d_out"], episodes: Episodes
) -> Float[Tensor, "batch n_query"]:
    """Whether no label is ahead of the right answer."""
    return (own_prediction(predictions, episodes) >= predictions[..., :-1].amax(-1)).float()


def listed_texts(task: Task) -> list[list[str]]:
    """Those that the episodes' numbers stand for, as far as the task lists them."""
    listed = (getattr(task, name, None) for name in ("inputs", "labels"))
    return [list(each) for each in listed if isinstance(each, Sequence)]


def why_no_counterfactuals(task: Task) -> str | None:
    own = task.why_no_counterfactuals if isinstance(task, TextTask) else None
    return task.why_no_g or task.why_no_latents or own
