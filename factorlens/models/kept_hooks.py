"""The hooks that a model was trained with. No file holds a function, so it holds their places."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.models.nn.lens import HookPoint
from factorlens.models.wrapped.foreign import Alias, is_users

Hook = tuple[str, Callable[..., Any], range]
Hooks = Iterable[tuple[Any, Callable[..., Any]] | tuple[Any, Callable[..., Any], range]]

_LEVEL = 999_999  # marks ours: the user's levels count up from 1, and the analyses' from a million
_ALL_STEPS = range(10**12)


class RunningHook(Alias):
    """What a kept hook gets as `hook`: its point, with the `model` and `episodes` of the pass."""

    def __init__(self, name: str, point: HookPoint, model: Any) -> None:
        self.name, self._point, self.model = name, point, model

    @property
    def episodes(self) -> Episodes:
        if not isinstance(episodes := self.model._running_input, Episodes):
            raise RuntimeError(
                f"The hook at {self.name} needs the episodes. Pass them, not tokens."
            )
        return episodes.to(self.model.device)


def checked(model: Any, hooks: Hooks) -> list[Hook]:
    """One for each point that a name or a filter stands for."""
    found, points = list[Hook](), model.hook_dict
    for each in hooks:
        name, function, *rest = each if isinstance(each, tuple) and len(each) > 1 else (0, 0)
        if not callable(function) or [*map(type, rest)] not in ([], [range]):
            raise TypeError(f"hooks takes a list of (name, function[, range]), but has {each!r}.")
        # A filter may match one point of a bridge under several names.
        matches = {points[n]: n for n in points if name(n)}.values() if callable(name) else ()
        for one in matches or [name]:
            check_name("hook", one, points)
            found.append((one, function, rest[0] if rest else _ALL_STEPS))
    return found


def handles(model: Any) -> list[tuple[HookPoint, Any]]:
    """TransformerLens's, for the hooks that `put_on` added."""
    points = set(model.hook_dict.values())
    return [(p, handle) for p in points for handle in p.fwd_hooks if handle.context_level == _LEVEL]


def put_on(model: Any, hooks: Sequence[Hook], step: int | None) -> set[str]:
    """Those of the update that led to this step, or all. It gives the names yet to run."""
    for point, handle in handles(model):  # `remove_hooks` of version 2 would take other levels too
        handle.hook.remove()
        point.fwd_hooks.remove(handle)
    points, idle = model.hook_dict, set[str]()

    def call(name: str, function: Callable[..., Any], value: Tensor, hook: HookPoint) -> Any:
        idle.discard(name)
        return function(value, hook=RunningHook(name, hook, model))

    for name, function, steps in hooks:
        if step is None or max(step - 1, 0) in steps:
            points[name].add_hook(partial(call, name, function), is_permanent=True, level=_LEVEL)
            idle.add(name)
    return idle


def places(model: Any) -> list[str]:
    """A name for each hook that may change the model's answers, whoever put it there."""
    found = [f"ablate_attention({model._ablation!r})"] if model._ablation else []
    for module in model.modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        for hook in filter(None, [*hooks, vars(module).get("forward")]):
            if isinstance(module, HookPoint) or is_users(hook):
                found.append(str(getattr(module, "name", None) or type(module).__name__))
    return sorted(found)


def put_back(model: Any, had: list[str], hooks: Hooks | None, step: int | None = None) -> None:
    """Give a model that was just built the hooks that it had, or none if `hooks` is empty."""
    put_on(model, given := checked(model, hooks or ()), step)
    if hooks is None or given:
        check_has(model, had, exactly=bool(given))


def check_has(model: Any, had: list[str], *, exactly: bool = False) -> None:
    if Counter(had) - Counter(has := places(model)) or (exactly and has != had):
        raise ValueError(
            f"The model had hooks at {had}, and would now run with {has}. Give the same hooks and "
            "steps to run.with_hooks, or as hooks= to fl.load or fl.Run.load. Give [] to go "
            "without them, or to add torch hooks or an ablation yourself."
        )
