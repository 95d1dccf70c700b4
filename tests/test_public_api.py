"""What released programs rely on. `python tests/test_public_api.py` rewrites the list.

A line of `public_api.txt` may gain an option that has a default, and lines may be added. Any other
change breaks somebody's program.
"""

import argparse
import dataclasses
import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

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


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert public_api() == PINNED.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n", encoding="utf-8")
