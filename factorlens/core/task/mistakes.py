"""Finding the mistakes in a user's task before they turn into wrong numbers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from torch import Tensor

from factorlens.core.checks import check_count, check_name
from factorlens.core.episodes import Episodes
from factorlens.core.lengths import length_range
from factorlens.core.randomness import Draw
from factorlens.core.task.definition import TaskDefinition
from factorlens.core.task.latents import Latents
from factorlens.core.variables import Opaque, Variable

_MOST_NUMBERS = 2**26  # in one value, which then takes 256 MB


def check_declaration(task: TaskDefinition, *, own_score: bool) -> None:
    who = type(task).__name__
    for name, kind in (("latents", Mapping), ("x", Variable), ("y", Variable)):
        if not isinstance(getattr(task, name, None), kind):
            raise TypeError(
                f"{who} must declare `{name}`, as in latents = {{'w': fl.Continuous(2)}}, "
                "x = fl.Continuous(2) and y = fl.Categorical(3)."
            )
    for name, variable in (*task.latents.items(), *task.factors.items()):
        if not isinstance(variable, Variable | Opaque):
            raise TypeError(f"{who} must declare {name!r} as a variable, got {variable!r}.")
        if isinstance(variable, Variable):
            check_count(f"The size of {who}'s {name!r}", variable.size, at_most=_MOST_NUMBERS)
    for name, variable in (("x", task.x), ("y", task.y)):
        check_count(f"The width of {who}'s {name}", variable.width, at_most=_MOST_NUMBERS)
    if shared := task.latents.keys() & task.factors.keys():
        raise ValueError(f"{who} has both a latent and a factor named {min(shared)!r}.")
    grouped = [name for group in task.swap_together for name in group]
    is_flat = any(isinstance(group, str) for group in task.swap_together)
    if is_flat or len(set(grouped)) < len(grouped):
        raise ValueError(
            f"{who}.swap_together must be a list of groups that share no latent, such as "
            f"[('a', 'b')]; got {task.swap_together!r}."
        )
    for name in grouped:
        check_name("latent in swap_together", name, task.latents)
    if own_score != (task.metric is not None) and task.metric != task.y.metric:
        raise TypeError(
            f"{who} must override `score` and name it in `metric`, or do neither. Set metric = "
            f"{task.y.metric!r} if the score still is that, and otherwise a name of your own."
        )
    check_name("fit_split", task.fit_split, ("train", "validation"))
    length_range(task.n_context)


def check_shapes(
    what: str, declared: Mapping[str, Variable | Opaque], drawn: Latents, lead: Sequence[int]
) -> None:
    if not isinstance(drawn, Mapping) or drawn.keys() != declared.keys():
        found = list(drawn) if isinstance(drawn, Mapping) else f"a {type(drawn).__name__}"
        raise ValueError(f"{what}s must be a dict with keys {list(declared)}, got {found}.")
    for name, variable in declared.items():
        if isinstance(variable, Variable):
            variable.check_shape(f"{what} {name!r}", drawn[name], lead)
        elif not isinstance(drawn[name], Tensor):
            raise TypeError(
                f"{what} {name!r} must be one tensor, got {type(drawn[name]).__name__}. Declare "
                "a latent for each tensor, and group them in swap_together."
            )


def check_leaves_arguments(task: TaskDefinition, x: Tensor, latents: Latents, draw: Draw) -> None:
    """A method that writes into x would put its answers into the model's input."""
    calls: dict[str, Callable[[Tensor, Latents], object]] = {
        "g": task.g,
        "sample_outputs": lambda x, latents: task.sample_outputs(x, latents, draw),
        "render": lambda x, latents: task.render(x, draw),
    }
    for name, call in calls.items():
        own_x, own = x.clone(), {key: value.clone() for key, value in latents.items()}
        with suppress(NotImplementedError):
            call(own_x, own)
        if not _are_equal([x, *latents.values()], [own_x, *(own[key] for key in latents)]):
            raise RuntimeError(
                f"{type(task).__name__}.{name} changes its arguments in place, which would "
                "corrupt the episodes. Write `x = x * a` for `x *= a`, or clone them first."
            )


def check_trials(task: TaskDefinition, first: Episodes, second: Episodes) -> None:
    """Two draws from one seed must hold valid values, and the same ones."""
    who, declared = type(task).__name__, {**task.latents, **task.factors}
    task.x.check_values(f"{who}'s x", first.x)
    task.y.check_values(f"{who}'s y", first.y)
    for name, values in {**first.latents, **first.factors}.items():
        if isinstance(variable := declared[name], Variable):
            variable.check_values(f"{who}'s {name!r}", values)
    draws = ([each.x, each.y, *each.latents.values()] for each in (first, second))
    if not _are_equal(*draws):
        raise RuntimeError(
            f"{who} drew different episodes from one seed, so it probably uses global random "
            "state. Use draw.normal, draw.uniform or draw.integers, or pass draw.generator."
        )


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and a.allclose(b, equal_nan=True) for a, b in pairs)
