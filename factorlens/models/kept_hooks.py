"""The hooks that a model was trained with. No file holds a function, so it holds their places."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.models.nn.lens import HookPoint
from factorlens.models.wrapped.foreign import is_users

_Name = str | Callable[[str], bool]
Hooks = Iterable[tuple[_Name, Callable[..., Any]] | tuple[_Name, Callable[..., Any], range]]

_LEVEL = 999_999  # marks ours: the user's levels count up from 1, and the analyses' from a million
_STEPS: tuple[list[type], ...] = ([], [range])


class KeptHook(NamedTuple):
    name: str
    function: Callable[..., Any]
    steps: range = range(sys.maxsize)


class RunningHook:
    """What a kept hook gets as `hook`: its point, and the `model` and `episodes` of the pass."""

    def __init__(self, name: str, point: HookPoint, model: Any) -> None:
        self.name, self._point, self.model = name, point, model

    @property
    def episodes(self) -> Episodes:
        episodes: Episodes | None = self.model._running_episodes
        if episodes is None:
            raise RuntimeError(
                f"The hook at {self.name} needs the episodes. Call the model that train or load "
                "gave on episodes, and not on tokens."
            )
        return episodes.to(self.model.device)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._point, attribute)


def checked_hooks(model: Any, hooks: Hooks) -> list[KeptHook]:
    """One for each point that a name or a filter stands for."""
    found, points = list[KeptHook](), model.hook_dict
    for each in hooks:
        match each:
            case (name, function, *steps) if callable(function) and [*map(type, steps)] in _STEPS:
                # A filter may match one point of a bridge under several names.
                names = {points[n]: n for n in points if name(n)} if callable(name) else {0: name}
            case _:
                raise TypeError(
                    "hooks takes a list of (name, function) or (name, function, range of steps), "
                    f"but has {each!r}."
                )
        if not names:
            raise ValueError("A filter in hooks matches none of the names in model.hook_dict.")
        for one in names.values():
            check_name("hook", one, points)
            found.append(KeptHook(one, function, *steps))
    return found


def kept_ids(model: Any) -> set[int]:
    """Those under which torch holds the hooks that `put_on` added."""
    handles = (each for point in model.hook_dict.values() for each in point.fwd_hooks)
    return {each.hook.id for each in handles if each.context_level == _LEVEL}


def put_on(model: Any, hooks: Sequence[KeptHook], step: int | None) -> set[str]:
    """Those of the update that led to this step, in place of any earlier kept ones.

    It gives their names, and takes each out of that set when it runs.
    """
    points, idle = model.hook_dict, set[str]()
    for point in points.values():
        # Not `remove_hooks`, which in TransformerLens 2 takes the permanent ones of every level.
        for handle in [each for each in point.fwd_hooks if each.context_level == _LEVEL]:
            handle.hook.remove()
            point.fwd_hooks.remove(handle)

    def bound(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(value: Tensor, hook: HookPoint) -> Any:
            idle.discard(name)
            return function(value, hook=RunningHook(name, hook, model))

        return call

    for name, function, steps in hooks:
        if step is None or max(step - 1, 0) in steps:
            points[name].add_hook(bound(name, function), is_permanent=True, level=_LEVEL)
            idle.add(name)
    return idle


def hook_places(model: Any) -> list[str]:
    """A name for each hook that may change the model's answers, whoever put it there."""
    places = [f"ablate_attention({model._ablation!r})"] if model._ablation else []
    for module in model.modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        for hook in filter(None, [*hooks, vars(module).get("forward")]):
            if isinstance(module, HookPoint) or is_users(hook):
                places.append(str(getattr(module, "name", None) or type(module).__name__))
    return sorted(places)


def hook_record(model: Any, step: int | None = None) -> dict[str, Any]:
    """What to save beside the weights."""
    return {"hooks": places, "step": step} if (places := hook_places(model)) else {}


def put_back(model: Any, record: Mapping[str, Any], hooks: Hooks | None, label: str) -> None:
    """Give a model that was just built the hooks of its record, or none if `hooks` is empty."""
    given = checked_hooks(model, hooks or ())
    put_on(model, given, record.get("step"))
    if hooks is None or given:
        check_hooks(model, record, label, allow_more=not given)


def check_hooks(model: Any, record: Mapping[str, Any], label: str, *, allow_more: bool) -> None:
    had, has = record.get("hooks", []), hook_places(model)
    if Counter(had) - Counter(has) or (has != had and not allow_more):
        raise ValueError(
            f"{label} had hooks at {had}, and would now run with {has or 'none'}. Give the same "
            "hooks and steps again, as in fl.load(path, hooks=[(name, function)]), "
            "fl.Run.load(path, hooks=...) or run.with_hooks(...). Give [] to go without them, or "
            "to add torch hooks or an ablation yourself."
        )
