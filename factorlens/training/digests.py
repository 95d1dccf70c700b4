"""Digests of functions, tasks, models and data, which are the same in every process.

A pickle's bytes will not do. They name an importable function and not its code, and change with a
set's order, a file's path and a cache. So only its account of an object's state is used.
"""

import copyreg
import dis
import hashlib
import io
import logging
import numbers
import os
import re
import secrets
import sys
import threading
import time
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from importlib.util import resolve_name
from itertools import groupby, pairwise, takewhile
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any
from weakref import ReferenceType, WeakKeyDictionary

import cloudpickle
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from tqdm import tqdm

from factorlens.core.task import Task
from factorlens.models import kept_hooks
from factorlens.models.native.model import HookedModel
from factorlens.models.wrapped.foreign import all_modules, quick_checksum, weights_of
from factorlens.models.wrapped.model import WrappedModel
from factorlens.models.wrapped.untrained import UntrainedCopies
from factorlens.training.sources import (
    IMPORTED_MODULES,
    OURS,
    READ_UNSEEN,
    file_digest,
    is_users,
    named_path,
    package_digest,
    package_of,
    text_digest,
)

CODE = "the code of"
_MOST_PATHS = 1000  # in a longer list, no text is looked up as a path
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OF_ANY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_PLAIN = bool | int | float | str | None
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_STATELESS = (logging.Logger, tqdm, WeakKeyDictionary, *_LOCKS)
# Where a model is and where it came from, and what merely running it sets.
_NO_SETTINGS = ("device", "name", "path", "version", "commit", "cache", "caching", "level")
# These differ with the layout of lines, and between a script and a notebook's cells.
_LAYOUT = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_HEAP_TYPE = 1 << 9
_CLOCKS = {"time", "perf_counter", "monotonic"}
_SETTERS = {"load_state_dict", "Parameter", "add_hook", "add_perma_hook", "register_hook", "prune"}
_SETTERS |= {"register_forward_hook", "register_forward_pre_hook", "vector_to_parameters"}
_SETTERS |= {n for n in (*dir(torch.Tensor), *dir(torch.nn.init)) if n[0] != "_" and n[-1] == "_"}
# With one of these, an assignment can change a parameter.
_UNGUARDS = {"no_grad", "inference_mode", "data", "state_dict", "requires_grad", "grad"}
_UNGUARDS |= {"parameters", "named_parameters"}


class Contents:
    """Digests whatever it is given, and all that this refers to.

    Args:
        project: Paths in this folder count from it, so that it can be moved.
        stand_ins: Objects that are compared in another way, and count only by their place here.
        deep: Without it, a class counts by its name and a function by its own lines. That tells
            the points of a grid apart, and stays the same when a helper is edited.

    Attributes:
        parts: A digest of each thing that was added, and of each function and global on the way.
        files: The files and folders that were named on the way.
        codes: The user's own code on the way.
    """

    def __init__(self, project: Path, stand_ins: Iterable[object] = (), deep: bool = True) -> None:
        self.parts, self.files, self.codes = dict[str, str](), set[Path](), list[CodeType]()
        self._unseen: tuple[str, ...] = READ_UNSEEN  # how the files end whose reading is not seen
        self._root, self._deep = f"{project}{os.sep}", deep
        # Each object is kept, or a later one might get its id.
        self._seen = {id(each): (each, f"stand-in {n}") for n, each in enumerate(stand_ins)}
        if deep:
            self.add(f"{CODE} factorlens", [*map(package_digest, OURS)])
            self.add("Python's version", sys.version_info[:2])

    def add(self, name: str, value: object) -> None:
        self.parts[name] = self.digest(value)

    def digest(self, value: object) -> str:
        try:
            return text_digest(self._text(value))
        except RecursionError:
            return self._unknown(value)

    def _text(self, value: Any) -> str:
        if type(value) in (bool, int, float, complex, bytes, range) or value is None:
            return repr(value)
        if type(value) is str or isinstance(value, Path):
            return self._path_or_text(os.fspath(value))
        if isinstance(value, np.number | np.bool_ | np.str_) and value.dtype != np.longdouble:
            return self._text(value.item())
        is_list = type(value) in (list, tuple)  # a saved task's tuples come back as lists
        if is_list and len(value) > _MOST_PATHS and {*map(type, value)} <= {int, float, str}:
            return text_digest(ascii([*value]))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"a {type(value).__name__} that holds this"
            state = value if is_list else self._state(value)
            self._seen[id(value)] = value, text_digest(",".join(map(self._text, state)))
        return self._seen[id(value)][1]

    def _path_or_text(self, text: str) -> str:
        if self._deep and (path := named_path(text)):
            self.files.add(path)
        if (text + os.sep).startswith(self._root):
            return f"in the project: {text[len(self._root) :]!a}"
        return ascii(text)

    def _state(self, value: Any) -> Iterator[object]:
        """What stands for an object: as pickle sees it, unless that is too much or too little."""
        if isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, CodeType):
            yield from _steps_of(value)
        elif isinstance(value, ModuleType):
            yield from self._namespace(value)
        elif type(value) is dict:
            yield from ("dict", *value.items())
        elif type(value) in (set, frozenset):
            # Sorted first, since what refers to itself is cut where it is first met.
            ordered = sorted(value, key=lambda each: str(getattr(each, "__qualname__", each)))
            yield from ("set", *sorted(map(self._text, ordered)))
        elif isinstance(value, Tensor):
            dense = value.to_dense().resolve_conj()
            yield quick_checksum([dense]) if dense.numel() and not dense.is_meta else dense.shape
            yield value.requires_grad if isinstance(value, nn.Parameter) else None
        elif type(value) in (np.ndarray, np.memmap):
            yield from (str(value.dtype), value.shape)
            is_numbers = not value.dtype.hasobject
            yield hashlib.sha256(value.tobytes()).digest() if is_numbers else value.tolist()
        elif isinstance(value, pd.DataFrame):
            yield from (value.columns, value.index, *(column for _, column in value.items()))
        elif isinstance(value, pd.Series | pd.Index):
            yield from (value.name, str(value.dtype), value.to_numpy(), getattr(value, "index", 0))
            yield getattr(value.dtype, "categories", None)
        elif isinstance(value, partial):
            yield from (value.func, value.args, sorted(value.keywords.items()))
        elif isinstance(value, cached_property):
            yield value.func
        elif isinstance(value, ReferenceType):
            yield value()
        elif hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):
            outer, self._unseen = self._unseen, ("",)  # it may have read its files already
            yield value.__wrapped__
            self._unseen = outer
        elif isinstance(value, torch.jit.ScriptFunction):
            yield value.code
        elif value is os.environ:
            yield "environ"  # the variables that a function names are added with it
        elif isinstance(value, _STATELESS) or (isinstance(value, io.IOBase) and _is_log(value)):
            yield type(value).__name__
        elif isinstance(value, Task):
            yield from self._task(value)
        elif isinstance(value, WrappedModel):
            yield from (value.model, value.task, value._make_feed, value._sites, value._ablation)
            builder = value._make_untrained
            yield "from its configuration" if isinstance(builder, UntrainedCopies) else builder
        elif isinstance(value, nn.Module):
            yield from (architecture(value), hooks_on(value), weights_of(all_modules(value)))
            yield value.task if isinstance(value, HookedModel) else None
        elif hasattr(value, "backend_tokenizer"):
            backend = value.backend_tokenizer  # calls set its padding and truncation
            yield from (backend.model, backend.normalizer, backend.pre_tokenizer)
            yield from (backend.post_processor, value.get_added_vocab(), value.chat_template)
            yield value.special_tokens_map
        else:
            yield from self._pickled(value)

    def _class(self, kind: type) -> Iterator[object]:
        yield kind.__qualname__
        if not self._deep:
            return
        if not _is_users_class(kind):
            yield self._library(kind.__module__)
            if issubclass(kind, Task):  # a method may have been replaced
                members = (each for base in kind.__mro__ for each in vars(base).values())
                yield from filter(_is_users_function, members)
            return
        yield kind.__bases__
        for name, member in sorted(vars(kind).items()):
            if name != "_abc_impl" and (not name.startswith("__") or callable(member)):
                yield name, self._noted(f"{kind.__qualname__}.{name}", member)

    def _function(self, function: FunctionType) -> Iterator[object]:
        home, own = function.__globals__.get("__name__"), function.__code__
        captured = {}
        for name, cell in zip(own.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that is not assigned yet
                captured[name] = cell.cell_contents
        if not _is_users_function(function):
            yield from (own.co_qualname, function.__qualname__, self._library(home))
            if is_users(function.__module__) or "<locals>" in function.__qualname__:
                yield from (captured, function.__defaults__)
                yield [*getattr(function, "registry", {}).items()]  # of `singledispatch`
            return
        yield from (own, function.__defaults__, function.__kwdefaults__)
        if not self._deep:
            yield from (function.__qualname__, captured)
            return
        self._noted(f"{CODE} {own.co_qualname}", own)
        yield vars(function)
        codes = list(_code_objects(own))
        names = {name for each in codes for name in each.co_names}
        read = captured | _globals_read(function)
        self.codes += codes
        self.files |= {Path(n) for each in codes for n in _file_patterns(each, self._unseen)}
        if {"environ", "getenv"} & names:
            texts = (text for each in codes for text in each.co_consts if isinstance(text, str))
            read |= {f"${text}": os.environ[text] for text in texts if text in os.environ}
        if {"import_module", "__import__", "exec_module"} & names:
            self.files.add(IMPORTED_MODULES)
        if "argv" in names:
            read["sys.argv"] = sys.argv[1:]
        for name, value in read.items():
            if not _is_only_for_logging(function, name, value):
                yield name, self._noted(name, value)

    def _namespace(self, module: ModuleType) -> Iterator[object]:
        yield module.__name__
        if not is_users(module.__name__):
            yield self._library(module.__name__)
        elif self._deep:
            for name, value in sorted(vars(module).items()):
                if not name.startswith(("__", "@")):  # pytest adds the latter
                    yield name, self._noted(f"{module.__name__}.{name}", value)

    def _library(self, module: object) -> str:
        package = package_of(module)
        if self._deep and package not in (*OURS, *sys.stdlib_module_names):
            self.parts[f"the package {package}"] = package_digest(package)
        return package if package in OURS else str(module)

    def _task(self, task: Task) -> Iterator[object]:
        data = task._data_digest()
        options = {n: v for n, v in task.options.items() if not (data and n in task._data_options)}
        yield from (type(task), data, task._pool and (task._pool.size, task._pool.seed))
        yield sorted(task.fitted_tensors().items())
        state = _attributes(task) if self._deep else {}
        ours = _private_names(type(task)) | task._caches
        state = {name: value for name, value in state.items() if name not in ours}
        for name, value in (*options.items(), *state.items()):
            if not _is_ours(type(task)) and (path := named_path(value)) and path.is_file():
                value = file_digest(path)
            yield name, self._noted(f"{type(task).__name__}'s {name}", value)

    def _pickled(self, value: Any) -> Iterator[object]:
        kind = type(value)
        if kind is object and self._deep:  # a sentinel
            return
        if is_dataclass(value) and _is_ours(kind):
            names = (each.name for each in fields(value) if each.compare)
            yield from (kind, *(getattr(value, name) for name in names))
            return
        reducer = cloudpickle.Pickler.dispatch_table.get(kind)
        try:
            if kind is object or isinstance(value, io.IOBase):
                raise TypeError
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            yield self._unknown(value)
            return
        if isinstance(reduced, str):  # known by its name, as a builtin is
            yield from (reduced, self._library(getattr(value, "__module__", None) or "builtins"))
            yield getattr(value, "__wrapped__", None)
            return
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if isinstance(state, dict) and state.keys() == getattr(value, "__dict__", {}).keys():
            state = _attributes(value, state)
        yield from (kind, None if make is copyreg.__newobj__ else make, arguments, state)  # type: ignore[attr-defined]
        yield from (list(items or ()), list(pairs or ()))

    def _noted(self, name: str, value: object) -> str:
        """A function or class is left out, so that a message names the one that was edited."""
        text = self._text(value)
        if not isinstance(value, FunctionType | type | ModuleType | Task):
            self.parts.setdefault(name, text_digest(text))
        return text

    def _unknown(self, value: object) -> str:
        if not self._deep:
            raise TypeError(
                f"A sweep cannot tell one {type(value).__name__} from another, so it would not "
                "know which jobs are finished. Put a name or a path in the grid, and build the "
                "object in the function."
            )
        name = f"a {type(value).__name__}, whose contents cannot be read, possibly"
        self.parts[name] = secrets.token_hex(8)
        return name


class CallbackContents(Contents):
    """It leaves out what other libraries' objects hold, since those are loggers and their like."""

    def _pickled(self, value: Any) -> Iterator[object]:
        kind = type(value)
        is_data = kind.__module__ in ("argparse", "types", "collections", "builtins")
        if is_data or _is_ours(kind) or _is_users_class(kind):
            yield from super()._pickled(value)

    def may_change_a_model(self) -> bool:
        """By its code, since the callback of a finished run is never called."""
        steps = [step for code in self.codes for step in dis.get_instructions(code)]
        names = {step.argval for step in steps if isinstance(step.argval, str)}
        assigns = any(
            step.opname in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE")
            or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
            for step in steps
        )
        return bool(names & _SETTERS or (assigns and names & _UNGUARDS))

    def may_stop(self) -> bool:
        """Whether it has a `raise` that is no `assert`, or ends its process."""
        steps = [step.opname for code in self.codes for step in dis.get_instructions(code)]
        exits = any({"kill", "exit", "_exit"} & {*code.co_names} for code in self.codes)
        return exits or steps.count("RAISE_VARARGS") > sum("ASSERTION" in step for step in steps)


def architecture(model: nn.Module) -> list[object]:
    """All that decides what a model computes, but its weights and hooks."""
    described: list[object] = []
    for module in all_modules(model):
        state = {n: v for n, v in _attributes(module).items() if n not in _OF_ANY_MODULE}
        if _is_users_class(type(module)):
            state |= {name: module._buffers[name] for name in module._non_persistent_buffers_set}
            state = {name: state[name] for name in sorted(state.keys() - {"mod_dict", "hook_dict"})}
        else:
            configs = (name for name in ("cfg", "config") if hasattr(state.get(name), "__dict__"))
            own = {n: v for n, v in state.items() if v is not getattr(type(module), n, module)}
            state = _settings(own) | {name: _settings(vars(state[name])) for name in configs}
        described.append([type(module), [*module._modules], state])
    return described


def bound_hooks(
    model: HookedModel | WrappedModel, hooks: kept_hooks.Hooks, *, has_snapshots: bool
) -> list[kept_hooks.Hook]:
    """One refers to the model if its digest changes when the model's parts are numbered anew."""
    parts, found = [model, *model.modules(), *weights_of(model.modules())], []
    for hook in kept_hooks.checked(model, hooks):
        both = (
            Contents(Path(), each).digest(hook.function) for each in (parts, [object(), *parts])
        )
        found.append(hook._replace(is_bound=len(set(both)) > 1))
        if has_snapshots and found[-1].is_bound:
            raise ValueError(
                f"The hook at {hook.name} refers to the model being trained, which in a snapshot "
                "would be the wrong one. Use hook.model inside it."
            )
    return found


def hooks_on(model: nn.Module, skipped: Collection[int] = ()) -> list[object]:
    """TransformerLens's and torch's, and the methods that were replaced on an instance."""
    found: list[object] = [[*getattr(nn.modules.module, f"_global{t}").values()] for t in _HOOKS]
    for number, module in enumerate(all_modules(model)):
        tables = [{n: f for n, f in getattr(module, t).items() if n not in skipped} for t in _HOOKS]
        tables += [getattr(p, "_backward_hooks", 0) or {} for p in module._parameters.values()]
        methods = {n: v for n, v in vars(module).items() if callable(getattr(type(module), n, 0))}
        kept = [[f for f in table.values() if not _is_plumbing(f)] for table in (*tables, methods)]
        if any(kept):
            found.append([number, kept])
    return found


def _is_ours(kind: type) -> bool:
    return package_of(kind.__module__) in OURS


def _is_log(stream: io.IOBase) -> bool:
    return stream.closed or not stream.readable() or stream in (sys.stdout, sys.stderr)


def _is_plumbing(hook: object) -> bool:
    home = getattr(hook, "__globals__", {}).get("__name__", "")
    return bool(home.startswith(("transformer_lens.model_bridge.", "transformers.")))


def _attributes(value: object, state: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """In a fixed order, and without what a `cached_property` has kept."""
    return {
        name: each
        for name, each in sorted((vars(value) if state is None else state).items())
        if not isinstance(getattr(type(value), name, None), cached_property)
    }


def _settings(state: Mapping[str, Any]) -> dict[str, Any]:
    """Of a library's object, whose other attributes may change as it is used."""

    def is_plain(value: object) -> bool:
        if isinstance(value, list | tuple | dict):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        if isinstance(value, FunctionType):  # such as an activation function
            return not value.__closure__ or _is_users_function(value)
        return isinstance(value, _PLAIN | numbers.Real | BuiltinFunctionType)

    return {
        name: value
        for name, value in sorted(state.items())
        if name[0] != "_" and not {*name.split("_")} & {*_NO_SETTINGS}
        if is_plain(value) and value not in ([], {})
    }


def _private_names(kind: type) -> set[str]:
    """Those that our own classes use, for what follows from a task's options and data."""
    members = (each for base in kind.__mro__ if _is_ours(base) for each in vars(base).values())
    functions = (getattr(each, "fget", each) for each in members)
    codes = (_code_objects(f.__code__) for f in functions if isinstance(f, FunctionType))
    names = {name for each in codes for inner in each for name in inner.co_names}
    return {name for name in names if name[0] == "_"} | {"_footprint", "_caches"}


def _is_users_class(kind: type) -> bool:
    if kind.__module__ in ("abc", "types", "builtins") and kind.__flags__ & _HEAP_TYPE:
        # One that is made by a call of `type`, or by `exec`, names such a module as its own.
        return getattr(sys.modules[kind.__module__], kind.__name__, None) is not kind
    return is_users(kind.__module__)


def _is_users_function(value: object) -> bool:
    """`functools.wraps` gives a function another's `__module__`, but not its globals."""
    return isinstance(value, FunctionType) and is_users(value.__globals__.get("__name__"))


def _steps_of(code: CodeType) -> list[object]:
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
    handlers = getattr(listing, "exception_entries", ())
    guarded = [[bisect_left(offsets, offset) for offset in entry[:3]] for entry in handlers]
    return [steps, guarded, code.co_varnames, code.co_argcount, code.co_kwonlyargcount]


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _code_objects(each)


def _is_only_for_logging(function: FunctionType, name: str, value: object) -> bool:
    """A list that the function only appends to, or a recent reading of a clock that it names."""
    codes = list(_code_objects(function.__code__))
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


def _file_patterns(code: CodeType, suffixes: tuple[str, ...]) -> Iterator[str]:
    """Globs for the names that a line may put together, as `f"cells/day{day}.h5"` does."""
    for _, line in groupby(dis.get_instructions(code), lambda s: s.positions and s.positions[0]):
        texts = [s.argval for s in line if s.opname == "LOAD_CONST" and isinstance(s.argval, str)]
        texts = [text for text in texts if re.fullmatch(r"[\w./=-]{1,60}", text)]
        for end, text in enumerate(texts):
            if Path(f"a{text}").suffix and text.endswith(suffixes):
                yield from (f"*{text}", f"*/{text}")
                for start in texts[:end]:
                    yield from (f"{start}*{text}", f"{start}/*{text}", f"{start}/*/{text}")


def _globals_read(function: FunctionType) -> dict[str, object]:
    """By name, with what it imports as it runs. Of a user's module, only what it names."""
    found: dict[str, object] = {}
    namespace = function.__globals__
    for code in _code_objects(function.__code__):
        steps = [each for each in dis.get_instructions(code) if each.opname not in _LAYOUT]
        for index, each in enumerate(steps):
            name = each.argval
            if each.opname == "IMPORT_NAME":
                level, names = (step.argval for step in steps[index - 2 : index])
                found |= _imported("." * level + name, names, namespace.get("__package__"))
            elif each.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in namespace:
                value = namespace[name]
                for step in takewhile(lambda s: s.opname in _ATTRIBUTES, steps[index + 1 :]):
                    is_own = isinstance(value, ModuleType) and is_users(value.__name__)
                    if not is_own or step.argval not in vars(value):
                        break
                    name, value = f"{name}.{step.argval}", vars(value)[step.argval]
                found[name] = value
        if {"globals", "eval"} & {*code.co_names}:
            found |= {
                name: value
                for name, value in namespace.items()
                if name[0] != "_" and isinstance(value, FunctionType | type | int | float | str)
            }
    found.pop("__name__", None)
    return found


def _imported(name: str, names: tuple[str, ...] | None, package: str | None) -> dict[str, object]:
    with suppress(ImportError):  # the function will fail in the same way, or does without it
        if not is_users(name := resolve_name(name, package)):
            return {f"the package {package_of(name)}": package_digest(package_of(name))}
        module = __import__(name, fromlist=names or ())  # with no names, the outermost package
        named = {f"{name}.{each}": getattr(module, each, None) for each in names or ()}
        return named or {module.__name__: module}
    return {}
