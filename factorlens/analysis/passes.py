"""The one way in which analyses run a model, and read or write its activations."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from factorlens.analysis.free_text import PastThePromptError, prompt_positions
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.batch import FREE_TEXT, Batch, NoSuchPositionError, Rows
from factorlens.core.checks import check_finite, check_memory, check_name
from factorlens.core.episodes import Episodes, sent
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.site import (
    AnySite,
    Joint,
    Site,
    Sites,
    list_sites,
    members,
    plain_sites,
)
from factorlens.core.task import Task

Vectors = Float[Tensor, "batch k d"]
Activation = Float[Tensor, "batch pos ..."]
Hook = tuple[Any, Callable[..., Any]]
"""A hook point's name, or a filter of names, and the function to call there."""

BATCH_SIZE = 256

_PAIRWISE_HOOKS = ("hook_pattern", "hook_attn_scores")
# TransformerLens removes hooks by nesting level, and counts the user's up from 1.
_private_levels = itertools.count(1_000_000)


@contextmanager
def borrowed(model: Model, task: Task | None = None) -> Iterator[None]:
    """Put the model in eval mode with frozen weights, and hand it back as it was.

    `task` is the one whose episodes it is about to run.
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a model from make_model or load, got {type(model).__name__}. Pass a "
            "TransformerLens model through fl.wrap first. For plain tensors, use probe_tensors "
            "or das_tensors."
        )
    if task is not None:
        check_pairing(model, task)
    modules = list(model.modules())
    with evaluating(modules), torch.inference_mode(False), torch.no_grad(), frozen(modules):
        yield


def check_pairing(model: Model, task: Task) -> None:
    model._check_task(task._task if isinstance(task, AlgorithmTask) else task)


@contextmanager
def frozen(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Weights that were made in inference mode pass no gradient on, so aliases stand in."""
    aliases: dict[Tensor, nn.Parameter] = {}
    with ExitStack() as stack:
        tables: list[Any] = [t for module in modules for t in (module._parameters, module._buffers)]
        for table in tables:
            for name, weight in table.items():
                if weight is not None and weight.is_inference():
                    alias = nn.Parameter(from_dlpack(weight.detach()), requires_grad=False)
                    stack.callback(table.__setitem__, name, weight)
                    table[name] = aliases.setdefault(weight, alias)
                elif weight is not None and weight.requires_grad and weight.is_leaf:
                    stack.callback(_thaw, table, name)
                    weight.requires_grad_(False)
        yield


def _thaw(table: dict[str, Tensor], name: str) -> None:
    """By name, because each pass puts new tensors in the place of offloaded weights."""
    table[name].requires_grad_(True)


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    cudnn = torch.backends.cudnn.enabled
    try:
        if any(isinstance(module, nn.RNNBase) for module in modules):
            torch.backends.cudnn.enabled = False  # its RNNs have no backward pass in eval mode
        for module in training:
            module.training = False
        yield
    finally:
        torch.backends.cudnn.enabled = cudnn
        for module in training:
            module.training = True


@contextmanager
def hooked(model: Model, hooks: Sequence[Hook]) -> Iterator[None]:
    """Add hooks after the user's, and remove only these."""
    level = next(_private_levels)
    with ExitStack() as stack:
        for name, function in hooks:
            for each in filter(name, model.hook_dict) if callable(name) else [name]:
                call = partial(_as_named, each, function) if callable(name) else function
                model.hook_dict[each].add_hook(call, level=level)
                stack.callback(model.hook_dict[each].remove_hooks, "fwd", level=level)
        yield


def together(hooks: Sequence[Hook], model: Model | None = None) -> Hook:
    """Hooks at named points, as one, which leaves generated tokens alone.

    A bridge calls a hook under the point's own name, and not the one that it was added under. So
    a hook that users add themselves needs the `model`, which has both names.
    """
    names = {name for name, _ in hooks}
    points = {} if model is None else model.hook_dict
    known = {points[n].name: n for n in names if n in points} | {n: n for n in names}

    def call(activation: Activation, hook: Any) -> Activation:
        if len(names) > 1 and hook.name not in known:
            raise ValueError(
                f"This model has other names for {sorted(names)}, such as {hook.name!r}. Pass "
                "what wrap returned when you make the hook, as in hook(model)."
            )
        for name, function in hooks:
            if len(names) == 1 or name == known[hook.name]:
                with suppress(PastThePromptError):
                    changed = function(activation, hook=hook)
                    activation = activation if changed is None else changed
        return activation

    return hooks[0][0] if len(names) == 1 else names.__contains__, call


def checked_sites(model: Model, sites: Sites) -> list[AnySite]:
    if sites is None:
        return list(model.default_sites())
    resolved = list_sites(sites)
    for site in plain_sites(resolved):
        check_name("hook", site.hook, model.hook_dict)
        if site.hook.endswith(_PAIRWISE_HOOKS):
            raise ValueError(
                f"{site.hook} relates pairs of tokens, so it has no vector for one token. "
                "Use hook_z or hook_result to study a head."
            )
    return resolved


def placed(model: Model, sites: Iterable[AnySite], episodes: Episodes) -> list[AnySite]:
    """The distinct sites, with their natural positions filled in."""
    batch = model.prepare(episodes)

    def place(site: AnySite) -> AnySite:
        found = [batch.locate(each).site for each in members(site)]
        return Joint(found) if isinstance(site, Joint) else found[0]

    return list(dict.fromkeys(map(place, sites)))


def join(vectors: Sequence[Vectors]) -> Vectors:
    """A joint's vectors, from those of its sites."""
    if len({each.shape[1] for each in vectors}) > 1:
        vectors = [each.flatten(1)[:, None] for each in vectors]
    return vectors[0] if len(vectors) == 1 else torch.cat(list(vectors), dim=-1)


def unjoin(vectors: Vectors, like: Sequence[Vectors]) -> list[Vectors]:
    """The inverse of `join`, given vectors of each site's shape."""
    if len(like) == 1:
        return [vectors]
    parts = vectors.split([each[0].numel() // vectors.shape[1] for each in like], dim=-1)
    return [part.reshape(-1, *each.shape[1:]) for part, each in zip(parts, like, strict=True)]


def read(model: Model | None, site: Site, activation: Activation) -> Vectors:
    """From inside a hook, the site's vectors. Free text needs no model."""
    return activation[_index(model, site, activation)].flatten(2)


def with_vectors(
    model: Model | None, site: Site, activation: Activation, vectors: Vectors
) -> Activation:
    """From inside a hook, a copy of the activation with the site's vectors replaced."""
    index, changed = _index(model, site, activation), activation.clone()
    changed[index] = vectors.to(activation).reshape(activation[index].shape)
    return changed


def overwrite(model: Model, site: Site, vectors: Vectors) -> Hook:
    def patch(activation: Activation, hook: object) -> Activation:
        return filled(model, site, activation, vectors)

    return site.hook, patch


def filled(model: Model, site: Site, activation: Activation, vectors: Vectors) -> Activation:
    """`write`, where one episode's or one position's vectors may stand for all."""
    shape = read(model, site, activation).shape
    if vectors.shape[1] not in (1, shape[1]) or vectors.shape[2] != shape[2]:
        raise ValueError(
            f"The patch has {vectors.shape[1]} positions of {vectors.shape[2]} dimensions, but "
            f"{site} has {shape[1]} of {shape[2]} here. Use the same model, and a source with as "
            "many positions, or one."
        )
    return with_vectors(model, site, activation, vectors.expand(shape))


def shapes_at(
    model: Model, episodes: Episodes, hooks: Iterable[str], n_episodes: int = 2
) -> dict[str, torch.Size]:
    """The activation's shape at each of these hooks that runs, in the order in which they do."""
    shapes = {}

    def recorder(name: str) -> Hook:
        def record(activation: Activation, hook: object) -> None:
            shapes[name] = activation.shape

        return name, record

    with hooked(model, [recorder(name) for name in hooks]):
        model.predict(episodes[:n_episodes])
    return shapes


def in_batches(episodes: Episodes, size: int) -> Iterator[tuple[slice, Episodes]]:
    for start in range(0, len(episodes), size):
        rows = slice(start, min(start + size, len(episodes)))
        yield rows, episodes[rows]


@contextmanager
def in_passes(batch: Batch) -> Iterator[Iterator[tuple[Rows, Episodes]]]:
    """The rows and the episodes of each pass, with a progress bar."""
    with progress_bar("Running the model", len(batch.episodes), "episode") as advance:

        def each() -> Iterator[tuple[Rows, Episodes]]:
            for rows in batch.passes(BATCH_SIZE):
                yield rows, batch.episodes[rows]
                advance(len(rows))

        yield each()


class Gathered:
    """Puts what each pass gives in its episodes' rows, on the CPU."""

    values: Float[Tensor, "batch ..."]

    def __init__(self, n_episodes: int) -> None:
        self._n_episodes = n_episodes

    def put(self, rows: Rows, values: Float[Tensor, "row ..."]) -> None:
        if not hasattr(self, "values"):
            self.values = torch.empty(self._n_episodes, *values.shape[1:], dtype=torch.float32)
        self.values[rows] = values.cpu().float()


class _AllReadError(Exception):
    """Ends a pass that has nothing more to give."""


class Reader:
    """Gathers some sites' vectors on the CPU, from passes that someone else runs."""

    def __init__(self, model: Model, n_episodes: int, sites: Iterable[Site]) -> None:
        self._model, self._n_episodes, self._sites = model, n_episodes, list(dict.fromkeys(sites))
        self.vectors: dict[Site, Vectors] = {}

    @contextmanager
    def reading(self, rows: slice | Rows, *, stop_early: bool = False) -> Iterator[None]:
        """Around one pass, over these rows of the episodes."""
        found: dict[Site, Vectors] = {}

        def reader(site: Site) -> Hook:
            def keep(activation: Activation, hook: object) -> None:
                if site in found:
                    raise ValueError(
                        f"{site.hook} ran twice in one pass, so it is not clear which value to "
                        "read. Choose a hook that runs once."
                    )
                found[site] = read(self._model, site, activation).detach()
                if stop_early and len(found) == len(self._sites):
                    raise _AllReadError

            return site.hook, keep

        with hooked(self._model, [reader(site) for site in self._sites]), suppress(_AllReadError):
            yield
        if idle := [site for site in self._sites if site not in found]:
            raise ValueError(
                f"{idle[0].hook} did not run. Hooks inside attention do not while it is ablated; "
                "choose a site in the residual stream or an MLP."
            )
        if not self.vectors:
            check_room(self._n_episodes, [each[0] for each in found.values()])
            self.vectors = {
                site: torch.zeros(
                    (self._n_episodes, *found[site].shape[1:]),
                    dtype=torch.promote_types(found[site].dtype, torch.float32),
                )
                for site in self._sites
            }
        for site, vectors in self.vectors.items():
            vectors[rows] = found[site].to(vectors)
            if not found[site].isfinite().all():
                check_finite(f"The activation at {site}", vectors)


def check_room(n_episodes: int, for_each: Iterable[Tensor]) -> None:
    """Refuse to keep so many episodes' worth of these tensors, if they cannot fit."""
    n_bytes = n_episodes * sum(each.numel() * max(each.element_size(), 4) for each in for_each)
    fix = "Lower n_episodes, or choose fewer sites or positions."
    check_memory(f"Keeping the activations of {n_episodes:,} episodes", n_bytes, fix)


def collect(model: Model, episodes: Episodes, sites: Sequence[AnySite]) -> dict[AnySite, Vectors]:
    """Every site's vectors from one pass, on the CPU."""
    reader, stop_early = Reader(model, len(episodes), plain_sites(sites)), model._can_stop_early()
    with in_passes(model.prepare(episodes)) as passes:
        for rows, batch in passes:
            with reader.reading(rows, stop_early=stop_early):
                model.predict(batch)
    return {site: join([reader.vectors[each] for each in members(site)]) for site in sites}


def mean_vectors(
    model: Model, episodes: Episodes, sites: Sequence[Site]
) -> dict[Site, Float[Tensor, "k d"]]:
    """Over the episodes, in float64. Only the sums are kept."""
    sums: dict[Site, Float[Tensor, "k d"]] = {}
    with in_passes(model.prepare(episodes)) as passes:
        for _, batch in passes:
            found = collect(model, batch, sites)
            sums = {site: found[site].double().sum(0) + sums.get(site, 0) for site in sites}
    return {site: each / len(episodes) for site, each in sums.items()}


def predict(model: Model, task: Task, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"]:
    """The answers to the queries, on the CPU."""
    answers = Gathered(len(episodes))
    with in_passes(model.prepare(episodes)) as passes:
        for rows, batch in passes:
            answers.put(rows, model.predict(batch))
    return check_answers(task, answers.values)


def check_answers(
    task: Task, predictions: Float[Tensor, "batch n_query d_out"]
) -> Float[Tensor, "batch n_query d_out"]:
    if predictions.shape[-1] != task.y.width:
        raise ValueError(
            f"The model has {predictions.shape[-1]} outputs, but the task's {task.y} needs "
            f"{task.y.width}. Use the task that the model was made for."
        )
    if predictions.isnan().any():
        raise ValueError("The model predicts NaN. Check its weights and any hooks on it.")
    return predictions


def _as_named(name: str, function: Callable[..., Any], activation: Activation, hook: Any) -> Any:
    """Under a bridge, a point's own name need not be the one that it was found under."""
    return function(activation, hook=SimpleNamespace(name=name))


def _on_device(positions: Int[Tensor, "#batch k"], device: torch.device) -> Int[Tensor, "#batch k"]:
    """One row is made there, since a CUDA graph would replay a copy from memory that is freed."""
    if device.type != "cuda" or len(positions) > 1:
        return sent(positions, device)
    row: list[int] = positions[0].tolist()
    step = row[1] - row[0] if len(row) > 1 else 1
    if step and row == list(range(row[0], row[-1] + step, step)):
        return torch.arange(row[0], row[-1] + step, step, device=device)[None]
    return torch.stack([torch.full((), each, device=device) for each in row])[None]


def _index(
    model: Model | None, site: Site, activation: Activation
) -> tuple[Int[Tensor, "..."] | int, ...]:
    found = None if model is None else model.locate(site)
    if found is None or (found.items == FREE_TEXT).any():
        positions = prompt_positions(site, *activation.shape[:2])
    else:
        positions = found.positions
    if activation.ndim < 3 or len(positions) not in (1, len(activation)):
        raise ValueError(
            f"{site.hook} has shape {list(activation.shape)}, which is not [episode, pos, ...]. "
            "Hook a value in that layout, such as hook_resid_post, or ask one query an episode."
        )
    if not -activation.shape[1] <= positions.min() <= positions.max() < activation.shape[1]:
        raise NoSuchPositionError(
            f"{site} is out of range: {site.hook} has {activation.shape[1]} tokens here."
        )
    rows = torch.arange(len(activation), device=activation.device)[:, None]
    positions = _on_device(positions, activation.device)
    if site.head is None:
        return rows, positions
    if activation.ndim != 4:
        raise ValueError(f"{site.hook} has no head axis. Leave head= out, or use hook_z.")
    if site.head >= activation.shape[2]:
        raise ValueError(f"head={site.head}, but {site.hook} has {activation.shape[2]} heads.")
    return rows, positions, site.head
