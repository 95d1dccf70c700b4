"""What a function does and reads, and which installed code it relies on."""

import dis
import hashlib
import re
import sys
import sysconfig
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec, resolve_name
from itertools import groupby, pairwise, takewhile
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import torch

OURS = ("factorlens", "factorlens_tasks")
# Researchers run these from a clone too, and their objects are too large to follow.
_LIBRARIES = (*OURS, "torch", "transformers", "transformer_lens", "pyvene")
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
INSTALL_FOLDERS = ("site-packages", "dist-packages")
# These differ with the layout of lines, and between a script and a notebook's cells.
_LAYOUT = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_HEAP_TYPE = 1 << 9
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CLOCKS = {"time", "perf_counter", "monotonic"}
_SETTERS = {"load_state_dict", "Parameter", "add_hook", "add_perma_hook", "register_hook", "prune"}
_SETTERS |= {"register_forward_hook", "register_forward_pre_hook", "vector_to_parameters"}
_SETTERS |= {n for n in (*dir(torch.Tensor), *dir(torch.nn.init)) if n[0] != "_" and n[-1] == "_"}
# With one of these, an assignment can change a parameter.
_UNGUARDS = {"no_grad", "inference_mode", "data", "state_dict", "requires_grad", "grad"}
_UNGUARDS |= {"parameters", "named_parameters"}


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_users(module: object) -> bool:
    """Whether the module of this name is a script, a notebook or a file that is not installed."""
    if (package := package_of(module)) in _LIBRARIES or package == "__main__":
        return package == "__main__"
    spec = getattr(sys.modules.get(package), "__spec__", None)
    if spec is None and package not in sys.modules:
        spec = find_spec(package) if package.isidentifier() else None
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return not any(_is_installed(package, place) for place in places if place)


def is_users_class(kind: type) -> bool:
    if kind.__module__ in ("abc", "types", "builtins") and kind.__flags__ & _HEAP_TYPE:
        # One that is made by a call of `type`, or by `exec`, names such a module as its own.
        return getattr(sys.modules[kind.__module__], kind.__name__, None) is not kind
    return is_users(kind.__module__)


def is_users_function(value: object) -> bool:
    """`functools.wraps` gives a function another's `__module__`, but not its globals."""
    return isinstance(value, FunctionType) and is_users(value.__globals__.get("__name__"))


@cache
def _is_installed(package: str, place: str) -> bool:
    path = Path(place).resolve()
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        return place in ("built-in", "frozen") or path.is_relative_to(
            Path(sys.base_prefix).resolve()
        )
    return bool({*path.parts} & {*INSTALL_FOLDERS}) or any(path.parent.glob("*.dist-info"))


def folders_of(package: str) -> list[Path]:
    spec = find_spec(package)
    return [Path(each).resolve() for each in (spec and spec.submodule_search_locations) or ()]


@cache
def package_digest(package: str) -> str:
    """Of its source files. A version's number stays the same through many edits."""
    digest = hashlib.sha256()
    listed = (each.read_text("RECORD") or "" for each in _distributions_of(package))
    lines = (line for text in listed for line in text.splitlines())
    own = sorted({line for line in lines if line.startswith(package) and ".py," in line})
    digest.update("".join(own).encode())  # the installer's checksums, which spare reading them
    if not own and package in _LIBRARIES:
        for file in sorted(file for each in folders_of(package) for file in each.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _distributions_of(package: str) -> list[metadata.Distribution]:
    if package in (*OURS, *sys.stdlib_module_names):
        return []
    of_that_name = [*metadata.distributions(name=package)][:1]
    return of_that_name or [*map(metadata.distribution, _distributions().get(package, ()))]


_distributions = cache(metadata.packages_distributions)  # it takes half a second


def steps_of(code: CodeType) -> list[object]:
    """What runs, with no trace of its file, lines or docstring.

    The source cannot stand for it, since a file may have been edited after it was imported.
    """
    listing, steps = dis.Bytecode(code), list[object]()
    kept = [each for each in listing if each.opname not in _LAYOUT]
    offsets = [each.offset for each in kept]
    for each, following in zip(kept, [*kept[1:], kept[-1]], strict=True):
        if each.opcode in dis.hasjrel:
            steps.append([each.opname, bisect_left(offsets, each.argval)])
        elif following.argval != "__firstlineno__":
            value = code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else each.argval
            steps.append([each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), value])
    guarded = [
        [bisect_left(offsets, offset) for offset in entry[:3]]
        for entry in getattr(listing, "exception_entries", ())
    ]
    signature = code.co_varnames, code.co_argcount, code.co_kwonlyargcount
    return [steps, guarded, signature]


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from code_objects(each)


def may_change_a_model(codes: Iterable[CodeType]) -> bool:
    """By their text, since the callback of a finished run is never called."""
    steps = [step for each in codes for step in dis.get_instructions(each)]
    names = {step.argval for step in steps if isinstance(step.argval, str)}
    assigns = any(
        step.opname in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE")
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in steps
    )
    return bool(names & _SETTERS or (assigns and names & _UNGUARDS))


def may_stop(code: CodeType) -> bool:
    """Whether it has a `raise` that is no `assert`, or ends its process."""
    steps = [*dis.get_instructions(code)]
    n_raised = sum(step.opname == "RAISE_VARARGS" for step in steps)
    n_asserted = sum("ASSERTION" in step.opname for step in steps)
    return n_raised > n_asserted or bool({"kill", "exit", "_exit"} & {*code.co_names})


def is_only_for_logging(function: FunctionType, name: str, value: object) -> bool:
    """A list that the function only appends to, or a recent reading of a clock that it names."""
    codes = list(code_objects(function.__code__))
    if isinstance(value, float) and not value.is_integer():
        clocks = _CLOCKS & {each for code in codes for each in code.co_names}
        return any(0.9 < value / getattr(time, clock)() <= 1 for clock in clocks)
    if type(value) is not list:
        return False
    steps = [step for code in codes for step in dis.get_instructions(code)]
    uses = {
        following.argval if following.opname in _ATTRIBUTES else None
        for step, following in pairwise(steps)
        if name in (step.argval if isinstance(step.argval, tuple) else [step.argval])
        if step.opname.startswith("LOAD")
    }
    return uses == {"append"}


def file_patterns(code: CodeType, suffixes: tuple[str, ...]) -> Iterator[str]:
    """Globs for the names that a line may put together, as `f"cells/day{day}.h5"` does."""
    for _, line in groupby(dis.get_instructions(code), lambda s: s.positions and s.positions[0]):
        texts = [s.argval for s in line if s.opname == "LOAD_CONST" and isinstance(s.argval, str)]
        texts = [text for text in texts if re.fullmatch(r"[\w./=-]{1,60}", text)]
        for end, text in enumerate(texts):
            if Path(f"a{text}").suffix and text.endswith(suffixes):
                yield from (f"*{text}", f"*/{text}")
                for start in texts[:end]:
                    yield from (f"{start}*{text}", f"{start}/*{text}", f"{start}/*/{text}")


def globals_read(function: FunctionType) -> dict[str, object]:
    """By name, with what it imports as it runs. Of a user's module, only what it names."""
    found: dict[str, object] = {}
    namespace = function.__globals__
    for code in code_objects(function.__code__):
        steps = [each for each in dis.get_instructions(code) if each.opname not in _LAYOUT]
        for index, each in enumerate(steps):
            name = each.argval
            if each.opname == "IMPORT_NAME":
                level, names = (step.argval for step in steps[index - 2 : index])
                found |= _imported("." * level + name, names, namespace.get("__package__"))
            elif each.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in namespace:
                value = namespace[name]
                for step in takewhile(lambda s: s.opname in _ATTRIBUTES, steps[index + 1 :]):
                    if _is_users_module(value) and step.argval in vars(value):
                        name, value = f"{name}.{step.argval}", vars(value)[step.argval]
                    else:
                        break
                found[name] = value
        if {"globals", "eval"} & {*code.co_names}:
            found |= {
                name: value
                for name, value in namespace.items()
                if name[0] != "_" and isinstance(value, FunctionType | type | int | float | str)
            }
    found.pop("__name__", None)
    return found


def _is_users_module(value: object) -> bool:
    return isinstance(value, ModuleType) and is_users(value.__name__)


def _imported(name: str, names: tuple[str, ...] | None, package: str | None) -> dict[str, object]:
    with suppress(ImportError):  # the function will fail in the same way, or does without it
        if not is_users(name := resolve_name(name, package)):
            return {f"the package {package_of(name)}": package_digest(package_of(name))}
        module = __import__(name, fromlist=names or ())  # with no names, the outermost package
        named = {f"{name}.{each}": getattr(module, each, None) for each in names or ()}
        return named or {module.__name__: module}
    return {}
