"""Borrowing a model, hooking it, and finding a site's vectors from inside a hook."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from factorlens.analysis.engine.positions import Activation, PastThePromptError, Vectors
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.batch import keeping_findings
from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
from factorlens.core.site import AnySite, Joint, Site, Sites, list_sites, members, plain_sites
from factorlens.core.task import Task
from factorlens.training.run import Run

Hook = tuple[Any, Callable[..., Any]]
"""A hook point's name, or a filter of names, and the function to call there."""
T = TypeVar("T")

_LARGE_MODEL = 20_000_000  # parameters
_WITHOUT_FLOAT64 = ("mps",)
_PAIRWISE_HOOKS = ("hook_pattern", "hook_attn_scores")
# TransformerLens removes hooks by nesting level, and counts the user's up from 1.
_private_levels = itertools.count(1_000_000)


@contextmanager
def borrowed(model: Model, task: Task | None = None) -> Iterator[None]:
    """Put the model in eval mode with frozen weights, and hand it back as it was.

    `task` is the one whose episodes it is about to run.
    """
    if any(isinstance(each, Run) for each in (model if isinstance(model, list) else [model])):
        raise TypeError(
            "An analysis takes one model, such as run.model. To follow it over the snapshots of a "
            "Run, use fl.over_training(run, analysis, ...)."
        )
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a model from make_model or load, got {type(model).__name__}. Pass a "
            "TransformerLens model through fl.wrap first. For plain tensors, use probe_tensors "
            "or das_tensors."
        )
    if task is not None:
        model._check_task(underlying(task))
    modules = list(model.modules())
    with (
        evaluating(modules),
        torch.inference_mode(False),
        torch.no_grad(),
        frozen(modules),
        keeping_findings(),
    ):
        yield


def untrained_to_read(model: Model, seed: int) -> Model | None:
    """As `model.untrained`. A wrapped model has a way that needs no room for its weights."""
    wrapped = getattr(model, "_untrained", None)
    return wrapped(seed, to_read=True) if wrapped else model.untrained(seed)


def is_large(model: Model) -> bool:
    """Whether defaults should ask for fewer episodes."""
    return sum(each.numel() for each in set(weights_of(model))) > _LARGE_MODEL


def weights_of(model: Model) -> list[nn.Parameter]:
    return [each for part in model.modules() for each in part.parameters(recurse=False)]


def untrained_copy(model: Model, seed: int) -> Iterator[Model]:
    """The control's, borrowed while a loop over this runs. Some models cannot make one."""
    if (fresh := untrained_to_read(model, derive_seed(seed, "untrained"))) is not None:
        with borrowed(fresh):
            yield fresh


def underlying(task: Task) -> Task:
    """Without any algorithm's view of it."""
    return task._task if isinstance(task, AlgorithmTask) else task


@contextmanager
def full_precision() -> Iterator[None]:
    """A user's autocast is for the model, and not for the analyses' own arithmetic."""
    with torch.autocast("cpu", enabled=False):
        yield


def in_float64(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """On their own device or, if that has no float64, on the CPU."""
    return (values.cpu() if values.device.type in _WITHOUT_FLOAT64 else values).double()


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
def hooked(model: Model, hooks: Sequence[Hook], *, first: bool = False) -> Iterator[None]:
    """Add hooks after the user's, unless they come `first`, and remove only these."""
    level, points = next(_private_levels), model.hook_dict
    with ExitStack() as stack:
        for name, function in hooks:
            for each in filter(name, points) if callable(name) else [name]:
                call = partial(_as_named, each, function) if callable(name) else function
                points[each].add_hook(call, level=level, prepend=first)
                stack.callback(points[each].remove_hooks, "fwd", level=level)
        yield


def recording(names: Iterable[str], found: dict[str, T], of: Callable[[Tensor], T]) -> list[Hook]:
    """Hooks that put something of each of these points' activations into `found`."""

    def keep(name: str, activation: Activation, hook: object) -> None:
        found[name] = of(activation)

    return [(name, partial(keep, name)) for name in names]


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
    resolved, points = list_sites(sites), model.hook_dict
    for site in plain_sites(resolved):
        check_name("hook", site.hook, points)
        if site.hook.endswith(_PAIRWISE_HOOKS):
            raise ValueError(
                f"{site.hook} relates pairs of tokens, so it has no vector for one token. "
                "Use hook_z or hook_result to study a head."
            )
    return resolved


def placed(model: Model, sites: Sites, episodes: Episodes) -> list[AnySite]:
    """The distinct sites that a user means, with their natural positions filled in."""
    batch = model.prepare(episodes)

    def place(site: AnySite) -> AnySite:
        found = [batch.locate(each).site for each in members(site)]
        return Joint(found) if isinstance(site, Joint) else found[0]

    return list(dict.fromkeys(map(place, checked_sites(model, sites))))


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


def shapes_at(
    model: Model, episodes: Episodes, hooks: Iterable[str], n_episodes: int = 2
) -> dict[str, torch.Size]:
    """The activation's shape at each of these hooks that runs, in the order in which they do."""
    shapes: dict[str, torch.Size] = {}
    with hooked(model, recording(hooks, shapes, Tensor.size)):
        model.predict(episodes[:n_episodes])
    return shapes


def heads_of(model: Model, episodes: Episodes, *, with_mlps: bool = False) -> list[Site]:
    """Those that run, in that order."""
    pattern = re.compile(r"blocks\.\d+\.(attn\.hook_z" + "|hook_mlp_out" * with_mlps + ")")
    shapes = shapes_at(model, episodes, filter(pattern.fullmatch, model.hook_dict))
    return [
        Site(hook, head=head)
        for hook, shape in shapes.items()
        for head in (range(shape[2]) if hook.endswith("hook_z") else [None])
    ]


def _as_named(name: str, function: Callable[..., Any], activation: Activation, hook: Any) -> Any:
    """Under a bridge, a point's own name need not be the one that it was found under."""
    return function(activation, hook=SimpleNamespace(name=name))
