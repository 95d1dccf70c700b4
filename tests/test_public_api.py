"""What released programs rely on. `python tests/test_public_api.py` rewrites the list.

Whatever `public_api.txt` lists must go on working. New names, tasks and options with a default
need no line there until they are released.
"""

import argparse
import dataclasses
import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import factorlens as fl
from factorlens import cli
from factorlens.models.catalog import KINDS
from factorlens.models.wrapped.model import WrappedModel

PINNED = Path(__file__).with_name("public_api.txt")
# Users only receive the other classes, so how those are built may change.
BUILT_BY_USERS = (
    "Algorithm",
    "Categorical",
    "Continuous",
    "Draw",
    "Episodes",
    "Joint",
    "Opaque",
    "Site",
    "Subspace",
    "TrainingSettings",
)


def signature(function):
    full = inspect.signature(function)
    shown = [
        each.replace(annotation=each.empty)
        for name, each in full.parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(shown)))  # a default may be a function


def members(name, kind, inherited=()):
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("factorlens") and base not in inherited:
            found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    for member, value in sorted(found.items()):
        if not member.startswith("_"):
            is_method = inspect.isfunction(value) or isinstance(value, classmethod)
            yield f"{name}.{member}{signature(getattr(kind, member)) if is_method else ''}"


def python_names():
    for name in fl.__all__:
        value = getattr(fl, name)
        has_call = inspect.isfunction(value) or name in BUILT_BY_USERS
        yield f"fl.{name}{signature(value) if has_call else ''}"
        if inspect.isclass(value):
            yield from members(f"fl.{name}", value)
    yield from members("fl.wrap()", WrappedModel)


def tasks_and_models():
    for point in sorted(entry_points(group="factorlens.tasks")):
        if point.module.startswith("factorlens_tasks"):
            yield f"task {point.name}{signature(point.load().__init__)}"
            own = members(f"task {point.name}", point.load(), fl.Task.__mro__)
            shared = {*dir(fl.Task), *inspect.get_annotations(fl.Task)}
            yield from (line for line in own if line.split(".")[1].split("(")[0] not in shared)
    for kind, model in KINDS.items():
        fields = [each.name for each in dataclasses.fields(model._config_class) if each.init]
        yield f"model {kind}: sizes {', '.join(model._sizes)}; options {', '.join(fields)}"


def commands(parser, name):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from commands(inner, f"{name} {command}")
        elif action.dest != "help":
            yield f"{name} {' '.join(action.option_strings) or action.dest}"


def public_api():
    return [*python_names(), *tasks_and_models(), *commands(cli._parser(), "factorlens")]


def parsed(lines):
    """By name, the parameters that go by position and the others, or `None` for no call."""
    found = {}
    for line in lines:
        if model := re.fullmatch(r"(model \w+): sizes (.*); options (.*)", line):
            for kind, values in (("size", model[2]), ("option", model[3])):
                found |= {f"{model[1]} {kind} {value}": None for value in values.split(", ")}
        elif call := re.fullmatch(r"(.*?)\((.*)\)", line):
            # A comma inside a default is followed by no parameter's name.
            parameters = re.split(r", (?=[*/]|[a-z_]\w*(?:=|, |$))", call[2]) if call[2] else []
            star = next((n for n, each in enumerate(parameters) if each[0] == "*"), len(parameters))
            found[call[1]] = parameters[:star], set(parameters[star:]) - {"*"}
        else:
            found[line] = None
    return found


def still_takes(old, new):
    if old is None or new is None:
        return old == new
    (positional, named), (new_positional, new_named) = old, new
    now = [*new_positional, *sorted(new_named)]
    kept = {*now, *(each.partition("=")[0] for each in now)}  # a parameter may gain a default
    names = [[each.partition("=")[0] for each in side] for side in (positional, new_positional)]
    required = {each for each in now if "=" not in each and each[0] not in "*/"}
    return names[0] == names[1][: len(positional)] and required <= {*positional, *named} <= kept


def broken(released, current):
    old, new = parsed(released), parsed(current)
    return [name for name in old if name not in new or not still_takes(old[name], new[name])]


def test_every_released_name_and_option_still_works():
    assert not broken(PINNED.read_text(encoding="utf-8").splitlines(), public_api())


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        ("f(a, b=(1, 2), *, c='x', d=0)", False),
        ("f(a=0, b=(1, 2), d=0, *, c='x', **more)", False),
        ("g(a, b=(1, 2), *, c='x')", True),
        ("f(a, b=(1, 2))", True),
        ("f(a, b=(1, 3), *, c='x')", True),
        ("f(a, b=(1, 2), *, c)", True),
        ("f(a, b=(1, 2), *, c='x', d)", True),
        ("f(a, d=0, b=(1, 2), *, c='x')", True),
        ("f(a, *, b=(1, 2), c='x')", True),
        ("f", True),
    ],
)
def test_only_what_would_break_a_program_counts(now, is_broken):
    assert bool(broken(["f(a, b=(1, 2), *, c='x')"], [now, "added(x)"])) is is_broken


def test_a_model_may_gain_options_and_lose_none():
    few, more = "model m: sizes small; options a", "model m: sizes small, paper; options b, a"
    assert not broken([few], [more])
    assert broken([more], [few]) == ["model m size paper", "model m option b"]


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n", encoding="utf-8")
