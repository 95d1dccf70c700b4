"""The hooks that a model was trained with. No file holds a function, so it holds their places."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.models.nn.lens import HookPoint
from factorlens.models.wrapped.foreign import Alias, is_users, matching

Hooks = Iterable[tuple[Any, Callable[..., Any]] | tuple[Any, Callable[..., Any], range]]

_LEVEL = 999_999  # marks ours: the user's levels count up from 1, and the analyses' from a million
_ALL_STEPS = range(10**12)


class Hook(NamedTuple):
    """One that `is_bound` refers to the model that it was given for, and so suits no other."""

    name: str
    function: Callable[..., Any]
    steps: range
    is_bound: bool = False

    def is_due(self, step: int | None) -> bool:
        """Whether it was on in the update that led to this step. With `None`, it always is."""
        return step is None or max(step - 1, 0) in self.steps


class RunningHook(Alias):
    """What a kept hook gets as `hook`: its point, with the `model` and `episodes` of the pass."""

    def __init__(self, name: str, point: HookPoint, model: Any) -> None:
        self.name, self._point, self.model = name, point, model

    @property
    def episodes(self) -> Episodes:
        if not isinstance(episodes := self.model._running_input, Episodes):
            raise RuntimeError(
                f"The hook at {self.name} needs the episodes. Pass them, not tokens, and to the "
                "model that train or load returned."
            )
        return episodes.to(self.model.device)


def checked(model: Any, hooks: Hooks) -> list[Hook]:
    """One for each point that a name or a filter stands for."""
    found, points = list[Hook](), model.hook_dict
    for each in hooks:
        name, function, *rest = each if isinstance(each, tuple) and len(each) > 1 else (0, 0)
        if not callable(function) or [*map(type, rest)] not in ([], [range]):
            raise TypeError(f"hooks takes a list of (name, function[, range]), but has {each!r}.")
        for one in matching(name, points) or [name]:
            check_name("hook", one, points)
            found.append(Hook(one, function, rest[0] if rest else _ALL_STEPS))
    return found


def handles(model: Any) -> list[tuple[HookPoint, Any]]:
    """TransformerLens's, for the hooks that `put_on` added."""
    points = set(model.hook_dict.values())
    return [(p, handle) for p in points for handle in p.fwd_hooks if handle.context_level == _LEVEL]


def on(model: Any) -> list[Hook]:
    return [handle.kept for _, handle in handles(model)]


def put_on(model: Any, hooks: Sequence[Hook], step: int | None = None) -> set[str]:
    """Those that are due, in place of any others of ours. It gives the names yet to run."""
    for point, handle in handles(model):  # `remove_hooks` of version 2 would take other levels too
        handle.hook.remove()
        point.fwd_hooks.remove(handle)
    points, idle = model.hook_dict, set[str]()

    def call(name: str, function: Callable[..., Any], value: Tensor, hook: HookPoint) -> Any:
        idle.discard(name)
        return function(value, hook=RunningHook(name, hook, model))

    # As part of the model, they come before any hook that reads or edits the same value.
    for each in reversed([each for each in hooks if each.is_due(step)]):
        point, function = points[each.name], partial(call, each.name, each.function)
        point.add_hook(function, is_permanent=True, level=_LEVEL, prepend=True)
        point.fwd_hooks[0].kept = each
        idle.add(each.name)
    return idle


def share(model: Any, untrained: Any) -> None:
    """What a hook supplies was not learned, so the control has to get it too."""
    put_on(untrained, [each for each in on(model) if not each.is_bound])


def places(model: Any) -> list[str]:
    """A name for each hook that may change the model's answers, whoever put it there."""
    found = [f"ablate_attention({model._ablation!r})"] if model._ablation else []
    for module in model.modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        for hook in filter(None, [*hooks, vars(module).get("forward")]):
            if isinstance(module, HookPoint) or is_users(hook):
                found.append(str(getattr(module, "name", None) or type(module).__name__))
    return sorted(found)


def places_at(model: Any, hooks: Sequence[Hook], step: int) -> Counter[str]:
    """As `places` would be after `put_on`. Under a bridge, a point has other names than its own."""
    points = model.hook_dict
    due = Counter(points[each.name].name for each in hooks if each.is_due(step))
    return Counter(places(model)) - Counter(str(p.name) for p, _ in handles(model)) + due


def put_back(model: Any, had: list[str], hooks: Hooks | None, step: int | None = None) -> None:
    """Give a model that was just built the hooks that it had, or none if `hooks` is empty."""
    given = checked(model, hooks or ())
    # A model's own file has no step, so its places tell which ranges were in force.
    wanted = [h for h in given if step is not None or h.steps is _ALL_STEPS or h.name in had]
    put_on(model, wanted, step)
    if hooks is None or given:
        check_has(model, had, exactly=bool(given))


def check_has(model: Any, had: list[str], *, exactly: bool = False) -> None:
    if Counter(had) - Counter(has := places(model)) or (exactly and has != had):
        raise ValueError(
            f"The model had hooks at {had}, and would now run with {has}. Give the same hooks and "
            "steps to run.with_hooks, or as hooks= to fl.load or fl.Run.load. Give [] to go "
            "without them, or to add torch hooks or an ablation yourself."
        )
