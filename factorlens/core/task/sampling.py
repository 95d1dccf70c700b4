"""The steps by which a task's own methods become checked episodes."""

import secrets
from collections.abc import Callable, Iterable

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from factorlens.core.checks import check_count, check_name
from factorlens.core.defaults import defaults_for
from factorlens.core.episodes import Episodes
from factorlens.core.lengths import MOST_EXAMPLES, ContextLength, length_range
from factorlens.core.memory import check_memory
from factorlens.core.randomness import Draw, derive_seed, seeded_generator
from factorlens.core.task.definition import Footprint, TaskDefinition
from factorlens.core.task.latents import Latents, redraw_until
from factorlens.core.task.mistakes import check_leaves_arguments, check_shapes, check_trials
from factorlens.core.task.pool import LatentPool
from factorlens.core.variables import Variable

SPLITS = ("train", "validation", "test", "ood")

Values = Shaped[Tensor, "batch n ..."]
Sizes = tuple[int, int, int]
"""The number of episodes, `n_context` and `n_query`."""

_TRIAL_EPISODES = 16
_LARGEST_POOL = 2**25
_WORKING_COPIES = 2  # a draw's parts are joined, or have noise added, before they are let go


def begin(
    task: TaskDefinition,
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


def draw_latents(task: TaskDefinition, batch: int, draw: Draw) -> Latents:
    if task._pool is None:
        return task.sample_latents(batch, draw)
    if draw.split == "train":
        return task._pool.sample(batch, draw)
    return redraw_until(
        lambda: task.sample_latents(batch, draw),
        task._pool.lacks,
        f"The pool of {task} holds nearly every latent, so none is unseen. Make it smaller.",
    )


def draw_pool(task: TaskDefinition, size: int, seed: int) -> LatentPool:
    size = check_count("The pool's size", size, at_most=_LARGEST_POOL)
    draw = Draw(seeded_generator(seed, "latent pool"), "train")
    n_bytes = sum(each.nbytes for each in task.sample_latents(1, draw.copy()).values())
    check_memory(
        f"A pool of {size:,} latents", _WORKING_COPIES * size * n_bytes, "Make it smaller."
    )
    return LatentPool(task.sample_latents(size, draw), size, int(seed))


def belongs(task: TaskDefinition, latents: Latents, split: str) -> Bool[Tensor, " batch"] | None:
    # A pool is seldom closed under swaps, so training pairs may leave it.
    own = task.in_split(latents, split)
    if task._pool is None or split == "train":
        return own
    return task._pool.lacks(latents) & (True if own is None else own)


def draw_episodes(task: TaskDefinition, sizes: Sizes, latents: Latents, draw: Draw) -> Episodes:
    return assemble(task, sizes, latents, *task.sample_examples(*sizes, latents, draw), draw)


def draw_examples(
    task: TaskDefinition,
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
    task: TaskDefinition, batch: int, n_context: int, n_query: int, split: str, seed: int
) -> tuple[Episodes, Values]:
    """Episodes, and `g` at their queries, which needs the inputs as they were drawn."""
    x, y, latents, draw = draw_examples(task, batch, n_context, n_query, split, seed)
    with defaults_for(type(task)):
        sizes = (batch, n_context, n_query)
        return assemble(task, sizes, latents, x, y, draw), task.g(x[:, n_context:], latents)


def assemble(
    task: TaskDefinition, sizes: Sizes, latents: Latents, x: Values, y: Values, draw: Draw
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


def _latent_size(task: TaskDefinition) -> int:
    return sum(each.size for each in task.latents.values() if isinstance(each, Variable))


def _try_sampling(
    task: TaskDefinition, n_context: int, n_query: int, split: str, step: int | None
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
