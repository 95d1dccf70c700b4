"""A task, with the episodes and counterfactual pairs that follow from its definition."""

import copy
import secrets
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Bool
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.core.checks import check_count, check_memory, check_name
from factorlens.core.definition import (
    Items,
    Outputs,
    Predictions,
    QueryScores,
    TaskDefinition,
    check_declaration,
    check_leaves_arguments,
    check_shapes,
    check_trials,
    copied,
)
from factorlens.core.episode_plot import prepare_axes
from factorlens.core.episodes import MOST_EXAMPLES, ContextLength, Episodes, length_range
from factorlens.core.pool import POOL_POSTERIOR, LatentPool, pool_answers
from factorlens.core.randomness import Draw, defaults_for, derive_seed, seeded_generator
from factorlens.core.variables import (
    Categorical,
    LatentPart,
    Latents,
    Variable,
    parts_to_swap,
    swap,
)

SPLITS = ("train", "validation", "test", "ood")

Sizes = tuple[int, int, int]
"""The number of episodes, `n_context` and `n_query`."""

_TRIAL_EPISODES = 16
_LARGEST_POOL = 2**25
_WORKING_COPIES = 2  # a draw's parts are joined, or have noise added, before they are let go
_MOST_LATENT_DRAWS, _MOST_SEQUENCE_DRAWS = 2000, 1000
_MOST_SPLICED = 0.05  # the share of sequences that may be given a query they did not lead to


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
    _footprint: tuple[int, int] | None = None  # bytes an item and an episode, once it was tried

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments, defaults included."""
        return dict(copied(self._options))

    def replace(self, **options: Any) -> Self:
        """A new task with some options changed, and a latent pool if this one has one."""
        task, pool = type(self)(**{**self._options, **options}), self._pool
        return task if pool is None else task.with_latent_pool(pool.size, seed=pool.seed)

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
        if reason := why_no_counterfactuals(self):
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
        size = check_count("The pool's size", size, at_most=_LARGEST_POOL)
        pooled, draw = copy.copy(self), Draw(seeded_generator(seed, "latent pool"), "train")
        with defaults_for(type(self)):
            n_bytes = size * sum(z.nbytes for z in self.sample_latents(1, draw.copy()).values())
            what = f"A pool of {size:,} latents"
            check_memory(what, _WORKING_COPIES * n_bytes, "Make it smaller.")
            vars(pooled)["_pool"] = LatentPool(self.sample_latents(size, draw), size, int(seed))
        return pooled

    def plot(self, episodes: Episodes, ax: Axes | None = None) -> Axes:
        """Draw the first of these episodes."""
        ax = prepare_axes(ax)
        with defaults_for(type(self)):
            self.draw_episode(episodes[0].to("cpu"), ax)
        return ax

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        pool = self._pool and f".with_latent_pool({self._pool.size}, seed={self._pool.seed})"
        return f"{type(self).__name__}({options}){pool or ''}"

    def _check_declaration(self) -> None:
        """Runs after the subclass's own `__init__`."""
        check_declaration(self, own_score=type(self).score is not Task.score)

    # What analyses score against

    def _right_answers(self, episodes: Episodes) -> tuple[Variable, Outputs]:
        return self.y, episodes.y_query

    def _are_of_pool(self, episodes: Episodes) -> bool:
        return self._pool is not None and self._pool.holds(episodes.latents)

    def _reference(self, episodes: Episodes) -> Predictions | None:
        """On a pool's latents, a model could beat `reference`."""
        of_pool = self._are_of_pool(episodes)
        return pool_answers(self, episodes) if of_pool else self.reference(episodes)

    def _reference_name(self, episodes: Episodes) -> str:
        return POOL_POSTERIOR if self._are_of_pool(episodes) else self.reference_name

    def _context_free(self, episodes: Episodes) -> Predictions | None:
        """A model can know a pool's mean answer without any context."""
        of_pool = self._are_of_pool(episodes)
        answers = pool_answers(self, episodes.without_context()) if of_pool else None
        return self.context_free(episodes) if answers is None else answers

    # How episodes are drawn, which other kinds of task override

    def _draw_episodes(self, sizes: Sizes, draw: Draw) -> Episodes:
        return draw_episodes(self, sizes, draw_latents(self, sizes[0], draw), draw)

    def _draw_counterfactuals(
        self, parts: Sequence[LatentPart], sizes: Sizes, draw: Draw, differ: str, same_query: bool
    ) -> Counterfactuals:
        own, other = _latents_to_swap(self, parts, sizes[0], draw)
        swapped = swap(parts, own, other)
        # Base and target replay one stream, so that only the latent sets them apart.
        for_base, for_target = (replace(draw, counterpart=each) for each in (swapped, own))
        queries = self.sample_examples(*sizes, swapped, for_target.copy())[0][:, sizes[1] :]
        target = self._with_exact_answers(sizes, swapped, for_target.copy(), queries)
        base = self._with_exact_answers(sizes, own, for_base, queries)
        of_source, asked = swapped if differ == "one" else other, queries if same_query else None
        source = self._with_exact_answers(sizes, of_source, for_target, asked)
        return Counterfactuals(base, source, target)

    def _with_exact_answers(
        self, sizes: Sizes, latents: Latents, draw: Draw, queries: Items | None
    ) -> Episodes:
        """Episodes of chosen latents with these queries, or their own, and `g` as the answers."""
        length = sizes[1]
        if queries is not None and self.queries_follow_context:
            x, y = _leading_to(queries, self, sizes, latents, draw)
        else:
            x, y = self.sample_examples(*sizes, latents, draw)
        if queries is not None:
            x = torch.cat([x[:, :length], queries], dim=1)
        y = torch.cat([y[:, :length], self.g(x[:, length:], latents)], dim=1)
        return assemble(self, sizes, latents, x, y, draw)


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

    def score(self, predictions: Predictions, episodes: Episodes) -> QueryScores:
        """Whether the answer starts right. Labels with one first token have equal predictions."""
        beats_other_answers = own_prediction(predictions, episodes) > predictions[..., -1]
        return leads(predictions, episodes) * beats_other_answers

    def _check_declaration(self) -> None:
        super()._check_declaration()
        if self.y != (needed := Categorical(len(self.labels) + 1)):
            raise ValueError(
                f"{type(self).__name__}'s y must be {needed}: a class for each label, and a last "
                f"one for any other answer. It is {self.y}."
            )


def own_prediction(predictions: Predictions, episodes: Episodes) -> QueryScores:
    """That for the right answer."""
    return predictions.gather(-1, episodes.y_query[..., None].long())[..., 0]


def leads(predictions: Predictions, episodes: Episodes) -> QueryScores:
    """Whether no label is ahead of the right answer."""
    return (own_prediction(predictions, episodes) >= predictions[..., :-1].amax(-1)).float()


def listed_texts(task: Task) -> list[list[str]]:
    """Those that the episodes' numbers stand for, as far as the task lists them."""
    listed = (getattr(task, name, None) for name in ("inputs", "labels"))
    return [list(each) for each in listed if isinstance(each, Sequence)]


def why_no_counterfactuals(task: Task) -> str | None:
    return task.why_no_g or task.why_no_latents or getattr(task, "why_no_counterfactuals", None)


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
    return _redraw_until(
        lambda: task.sample_latents(batch, draw),
        task._pool.lacks,
        f"The pool of {task} holds nearly every latent, so none is unseen. Make it smaller.",
    )


def draw_episodes(task: Task, sizes: Sizes, latents: Latents, draw: Draw) -> Episodes:
    return assemble(task, sizes, latents, *task.sample_examples(*sizes, latents, draw), draw)


def draw_examples(
    task: Task, batch: int, n_context: int, n_query: int, split: str, seed: int
) -> tuple[Items, Outputs, Latents, Draw]:
    """What `sample` draws before it renders."""
    with defaults_for(type(task)):
        draw, sizes = begin(task, batch, n_context, n_query, split, seed)
        latents = draw_latents(task, batch, draw)
        return *task.sample_examples(*sizes, latents, draw), latents, draw


def sample_with_answers(
    task: Task, batch: int, n_context: int, n_query: int, split: str, seed: int
) -> tuple[Episodes, Outputs]:
    """Episodes, and `g` at their queries, which needs the inputs as they were drawn."""
    x, y, latents, draw = draw_examples(task, batch, n_context, n_query, split, seed)
    with defaults_for(type(task)):
        sizes = (batch, n_context, n_query)
        return assemble(task, sizes, latents, x, y, draw), task.g(x[:, n_context:], latents)


def assemble(
    task: Task, sizes: Sizes, latents: Latents, x: Items, y: Outputs, draw: Draw
) -> Episodes:
    """Checked episodes, from the inputs and outputs as they were drawn."""
    batch, length, n_query = sizes
    who, items = type(task).__name__, (batch, length + n_query)
    shown, factors = task.render(x, draw), task.item_factors(x)
    task.x.check_shape(f"{who}'s x", shown, items)
    task.y.check_shape(f"{who}'s y", y, items)
    check_shapes(f"{who}'s latent", task.latents, latents, (batch,))
    check_shapes(f"{who}'s factor", task.factors, factors, items)
    examples = (shown[:, :length], y[:, :length], shown[:, length:], y[:, length:])
    extras = task.extras(x, n_query, latents, draw)
    return Episodes(*examples, dict(latents), dict(factors), dict(extras))


def _try_sampling(
    task: Task, n_context: int, n_query: int, split: str, step: int | None
) -> tuple[int, int]:
    """Trial draws on the CPU, because checking values at every step would stall a GPU."""
    sizes, n_items = (_TRIAL_EPISODES, n_context, n_query), n_context + n_query
    n_values = n_items * (task.x.size + task.y.size)
    n_values += sum(each.size for each in task.latents.values() if isinstance(each, Variable))
    check_memory(
        f"Checking {type(task).__name__} on episodes of {n_items:,} examples",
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

    check_trials(task, episodes := trial(), trial())
    per_item = sum(v[0, 0].nbytes for v in (episodes.x, episodes.y, *episodes.factors.values()))
    per_episode = sum(values[0].nbytes for values in episodes.latents.values())
    vars(task)["_footprint"] = per_item, per_episode
    return per_item, per_episode


def _latents_to_swap(
    task: Task, parts: Sequence[LatentPart], n_pairs: int, draw: Draw
) -> tuple[Latents, Latents]:
    """The base's latents, and those that the parts are taken from."""
    can_swap = getattr(task, "can_swap", lambda base, target: None)
    sample = partial(draw_latents, task, n_pairs, draw)
    base = _redraw_until(sample, lambda own: can_swap(own, own), f"No latents of {task} can swap.")

    def is_usable(other: Latents) -> Bool[Tensor, " batch"] | None:
        target = swap(parts, base, other)
        found = [task.in_split(target, draw.split), can_swap(base, target)]
        # A pool is seldom closed under swaps, so training pairs may leave it.
        if task._pool is not None and draw.split != "train":
            found.append(task._pool.lacks(target))
        conditions = [each for each in found if each is not None]
        return torch.stack(conditions).all(0) if conditions else None

    failure = f"Swapping {parts[0].name!r} keeps leaving the {draw.split} split of {task}."
    return base, _redraw_until(sample, is_usable, f"{failure} Use split='train'.")


def _redraw_until(
    sample: Callable[[], Latents],
    accept: Callable[[Latents], Bool[Tensor, " batch"] | None],
    failure: str,
) -> Latents:
    """Rejection sampling, episode by episode. Where `accept` gives `None`, all are accepted."""
    latents = sample()
    for _ in range(_MOST_LATENT_DRAWS):
        kept = accept(latents)
        if kept is None or kept.all():
            return latents
        latents = {
            name: latents[name].where(kept.reshape(-1, *[1] * (fresh.ndim - 1)), fresh)
            for name, fresh in sample().items()
        }
    raise ValueError(failure)


def _leading_to(
    queries: Items, task: Task, sizes: Sizes, latents: Latents, draw: Draw
) -> tuple[Items, Outputs]:
    """Draw each sequence again until its own first query is the wanted one."""
    n_pairs, length, n_query = sizes
    x, y = (each.clone() for each in task.sample_examples(*sizes, latents, draw))
    for _ in range(_MOST_SEQUENCE_DRAWS):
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
