"""Opening what earlier releases saved: results, runs and jobs, and the data of tasks.

Nothing in an old run or job shows what code or data made it, and a job's folder was named after a
JSON form of its arguments. The built-in tasks import this module, and nothing else from inside
factorlens, to read a saved model's data by the rules of its release.
"""

import hashlib
import inspect
import numbers
import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from factorlens.core import storage
from factorlens.core.registry import TaskRecord
from factorlens.core.storage import Tensors, under
from factorlens.core.task import Task

OUTDATED = (
    "This audit is from factorlens 0.1.0, whose `used` was also true of models that go back to "
    "the examples. Run it again to get the mechanism."
)

Record = Mapping[str, Any]


def upgraded_result(kind: str, record: Record, tensors: Tensors) -> Record:
    """A probe, subspace, result or audit of version 1 or 2, in the form that is saved today."""
    if "type" in record:
        return record
    readers = {"probe": _probe, "subspace": _subspace, "result": _result, "audit": _audit}
    return readers[kind](record, tensors)


def _object(kind: str, /, **fields: Any) -> dict[str, Any]:
    return {"type": kind, **fields}


def _mapping(items: Mapping[str, Any] | Iterable[tuple[Any, Any]]) -> Record:
    pairs = items.items() if isinstance(items, Mapping) else items
    return _object("mapping", items=list(map(list, pairs)))


def _site(old: Record | None) -> Record | None:
    if old is None or "sites" not in old:
        return old and _object("Site", **old)
    return _object("Joint", sites=list(map(_site, old["sites"])))


def _variable(old: Record) -> Record:
    kinds = {"categorical": "Categorical", "nexttoken": "NextToken", "continuous": "Continuous"}
    return _object(kinds[old["kind"]], **{n: v for n, v in old.items() if n != "kind"})


def _fitted(kind: str, old: Record, /, **fields: Any) -> Record:
    return _object(kind, **old["origin"] | {"site": _site(old["origin"]["site"])}, **fields)


def _subspace(old: Record, tensors: Tensors) -> Record:
    return _fitted("Subspace", old, **old["pairs"], **tensors)


def _probe(old: Record, tensors: Tensors) -> Record:
    variable, weight = _variable(old["variable"]), tensors["weight"]
    if ids := old.get("class_ids"):
        variable = _object("Scattered", ids=ids, shape=variable["shape"])
    parts = {"d_in": len(weight), "weight": weight, "bias": tensors["bias"]}
    return _fitted(
        "Probe",
        old,
        ablate_attention=old["ablate_attention"],
        _readout=_object("Readout", variable=variable, **parts),
        _target_is_function=old["target_is_function"],
        _per_position=old.get("per_position", False),
        _seed=old["seed"],
        _seen_items=tensors.get("seen_items"),
    )


def _result(old: Record, tensors: Tensors) -> Record:
    kind = old["class"]
    rows = [_object("Row", **row | {"site": _site(row["site"])}) for row in old["rows"]]
    new = _object(kind, **old["fields"], origin=_mapping(old.get("origin", {})), _rows=rows)
    fitted = [(each, under(tensors, f"{n}/")) for n, each in enumerate(old.get("fitted", ()))]
    if kind == "DASResult":
        new["_subspaces"] = [_subspace(*each) for each in fitted]
    elif kind == "ProbeResult":
        new |= {"_probes": [_probe(*each) for each in fitted], "_beliefs": tensors.get("beliefs")}
    elif kind in ("InterventionResult", "ErasureResult"):
        new |= _intervention(old, fitted)
    elif kind in ("VectorResult", "FunctionVector"):
        vectors = ((_site(at), tensors[f"vectors/{n}"]) for n, at in enumerate(old["sites"]))
        new["_vectors"] = _mapping(vectors)
        new |= {"mode": old["mode"], "_fingerprint": old["model_fingerprint"]}
    elif kind == "AttributionResult":
        new["parts"] = _mapping(zip(old["parts"], tensors["parts"], strict=True))
        new |= {"total": tensors["total"], "latents": _mapping(under(tensors, "latents/"))}
    elif kind == "Comparison":
        entries = [
            _object("Entry", step=e["step"], settings=_mapping(e["settings"]))
            for e in old["entries"]
        ]
        findings = [_object("Finding", **each) for each in old["findings"]]
        new |= {"left_out": _mapping(old["left_out"]), "_entries": entries, "_findings": findings}
    if kind == "FunctionVector":
        effects = [(_site(at), own) for at, *own in old["effects"]]
        new |= {"heads": [at for at, _ in effects[: old["n_heads"]]], "_effects": _mapping(effects)}
        new |= {n: _object("Episodes", **under(tensors, f"{n}/")) for n in ("examples", "shuffled")}
    return new


def _intervention(old: Record, fitted: Sequence[tuple[Record, Tensors]]) -> Record:
    """Each kind of edit had a form of its own, and was kept by plain site."""
    first, tensors = fitted[0]
    by_site = {str(each["origin"]["site"]): _edits(each, own) for each, own in fitted}
    swept = [row["site"] for row in old["rows"] if row["control"] == "model"]
    edits = ((_site(s), [e for at in s.get("sites", [s]) for e in by_site[str(at)]]) for s in swept)
    new = {"_edits": _mapping(edits), "_fingerprint": first["origin"]["model_fingerprint"]}
    if first["edit"] == "Erasure":
        return new | {"probe_after": _result(old["probe_after"], {})}
    if first["edit"] != "Steering":
        return new | {"type": "AblationResult" if first["edit"] == "Ablation" else "TransferResult"}
    variables = _mapping({n: _variable(each) for n, each in first["notes"]["variables"].items()})
    names = _mapping(first["notes"].get("class_names", {}))
    values = _object("LatentValues", variables=variables, class_names=names)
    code = _object("Code", **under(tensors, "code_"))
    return _object("SteeringResult", **new, _values=values, _code=code)


def _edits(old: Record, own: Tensors) -> list[Record]:
    def edit(kind: str, value: Tensor, **fields: Any) -> Record:
        return _object(kind, site=_site(old["origin"]["site"]), value=value[None, None], **fields)

    if old["edit"] == "TaskVector":
        return []
    if old["edit"] == "Ablation":
        if old["origin"]["site"]["position"] is not None:
            return [edit("Edit", own["any"])]
        by_role = _mapping((role, own[role]) for role in own if role != "any")
        return [edit("Ablation", own["any"], by_role=by_role)]
    value = own["mean"] @ own["reader"]
    subspace = {"reader": own["reader"], "writer": own["writer"].T}
    if old["edit"] == "Erasure":
        return [edit("Edit", value, **subspace)]
    slopes = own["slopes"] @ own["writer"].pinverse()
    intercept = value - own["code_mean"] @ slopes
    value = intercept + own["value"] @ slopes
    steering = edit("Steering", value, **subspace, intercept=intercept, slopes=slopes)
    return [edit("Edit", own["offset"], adds=True), steering] if "offset" in own else [steering]


def _audit(old: Record, tensors: Tensors) -> Record:
    verdicts = {}
    for index, saved in enumerate(old["verdicts"]):
        new = _object("Verdict", **{"mechanism": None, "sentence": OUTDATED} | saved)
        if saved["response"]:
            score, low, high = saved["response"]
            new["response"] = _object("Estimate", score=score, low=low, high=high)
        new["sites"] = list(map(_site, saved.get("sites", ())))
        for kind in ("probe", "trace", "write", "das", "isolation"):
            own = under(tensors, f"{index}/{kind}/")
            new[kind] = _result(saved[kind], own) if kind in saved else None
        verdicts[saved["name"]] = new
    columns = ["latent", "analysis", "site", "n_context", "score"]
    return _object(
        "Audit",
        verdicts=_mapping(verdicts),
        evaluation=_result(old["evaluation"], {}),
        maps=_object("table", columns=columns, rows=old["maps"]),
        origin=_mapping(old["origin"]),
    )


def with_later_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's or a job's record. With no `contents`, it is taken only with `accept_old`."""
    unknown = {"contents": None, "fixed_set": None}
    return {**unknown, "files": [], "callbacks": [], "observers": [], **record}


def old_key(value: object) -> str:
    return _old_hash(_old_form(value))


def old_job_folders(
    function: object, points: Mapping[Path, Mapping[str, Any]], others: Collection[Path]
) -> dict[Path, Path]:
    """Which of the other folders stand for those of these points."""
    by_label, found = defaultdict(list), {}
    for folder in others:
        by_label[folder.name.rpartition("-")[0]].append(folder)
    for new, point in points.items() if others else ():
        with suppress(TypeError):  # those releases refused it
            candidates = by_label[_old_label(point)]
            if candidates and len(own := _folders_of_job(function, point, candidates)) == 1:
                found[new] = own[0]
    claims = Counter(found.values())
    return {new: old for new, old in found.items() if claims[old] == 1}


def _old_hash(form: object) -> str:
    return hashlib.sha256(storage.to_json({"": form}).encode()).hexdigest()[:12]


def _old_label(point: Mapping[str, Any]) -> str:
    def short(value: object) -> str:
        if isinstance(value, str | numbers.Real) or type(value).__str__ is not object.__str__:
            return str(value)
        return type(value).__name__ if isinstance(value, Task) else ""

    words = (f"seed{v}" if name == "seed" else short(v) for name, v in sorted(point.items()))
    return re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join(words))[:80].strip("-.") or "job"


def _folders_of_job(function: object, point: object, folders: Sequence[Path]) -> list[Path]:
    name, matches = _old_form(_old_name(function)), []
    key = old_key([name, point])
    if exact := [folder for folder in folders if folder.name.endswith(key)]:
        return exact
    for folder in folders:  # a key also held bytecode, and a task may have gained options since
        with suppress(OSError, storage.FormatError):
            saved = storage.load(folder / "finished", "job").record.get("point")
            is_its_function = folder.name.endswith(_old_hash([_old_form(name), saved]))
            if is_its_function and _fits(saved, _old_form(point)):
                matches.append(folder)
    return matches


def _fits(saved: Any, now: Any) -> bool:
    if isinstance(saved, list) and isinstance(now, list):
        return len(saved) == len(now) and all(map(_fits, saved, now))
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        return bool(saved == now)
    if "function" in now or now.keys() == {"name"}:
        return all(str(saved.get(key)).endswith(str(now[key])) for key in now)
    if saved.keys() == now.keys() and now.keys() >= {"task", "options"}:
        (given, orders, pool), (options, own_orders, own_pool) = saved["options"], now["options"]
        return (
            saved | {"options": pool} == now | {"options": own_pool}
            and all(order in own_orders for order in orders)
            and all(_is_same_option(value, options.get(name)) for name, value in given.items())
        )
    return saved.keys() == now.keys() and all(_fits(saved[key], now[key]) for key in saved)


def _is_same_option(saved: Any, now: Any) -> bool:
    """A task now keeps its files' paths in full, and by name."""

    def files(value: Any) -> list[object]:
        listed = [*value.values()] if isinstance(value, dict) else value
        listed = listed if isinstance(listed, list) else [listed]
        return sorted((os.path.realpath(x) if isinstance(x, str) else x for x in listed), key=str)

    return _fits(saved, now) or (isinstance(now, dict | str) and files(saved) == files(now))


def _old_name(function: Any) -> object:
    if isinstance(function, partial):
        return [_old_name(function.func), [function.args, function.keywords]]
    if inspect.isfunction(function) or inspect.isclass(function) or inspect.isbuiltin(function):
        return function.__qualname__
    owner = function.__self__ if inspect.ismethod(function) else function
    state = owner if isinstance(owner, Task | type) or is_dataclass(owner) else vars(owner)
    return [getattr(function, "__qualname__", type(owner).__qualname__), state]


def _old_form(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, np.generic):
        return _old_form(value.item())
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range | bytes | torch.device | torch.dtype):
        return repr(value)
    if isinstance(value, list | tuple):
        return [_old_form(item) for item in value]
    if isinstance(value, set | frozenset):
        return {"set": sorted(storage.to_json({"": _old_form(item)}) for item in value)}
    if isinstance(value, Mapping):
        return {str(key): _old_form(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        return {"array": storage.checksum({"": tensor})}
    if isinstance(value, Task):
        return _old_task_form(value)
    if isinstance(value, torch.nn.Module) and hasattr(value, "ablation"):  # one of our models
        own: Any = value
        parts = [own.kind, own.cfg.to_dict(), own.task, own.ablation, own.fingerprint()]
        return {"model": _old_form(parts)}
    if isinstance(value, partial):
        return {"partial": _old_form([value.func, value.args, value.keywords])}
    if inspect.isfunction(value) or inspect.isclass(value) or inspect.isbuiltin(value):
        return {"function" if inspect.isfunction(value) else "name": value.__qualname__}
    if is_dataclass(value):
        names = [each.name for each in fields(value) if each.metadata.get("old_key", each.compare)]
        state = {name: getattr(value, name) for name in names}
        return {"class": type(value).__qualname__, "fields": _old_form(state)}
    raise TypeError(f"A {type(value).__name__} had no key.")


def _old_task_form(task: Task) -> dict[str, Any]:
    options = dict.fromkeys(sorted(task.options))
    for name, value in task.options.items():
        with suppress(*[TypeError] * (name in task._data_options)):
            options[name] = _old_form(value)
    orders = [list(map(str, each)) for each in task.options.values() if isinstance(each, Mapping)]
    pool = task._pool and [task._pool.size, task._pool.seed]
    described = {"task": type(task).__qualname__, "options": [options, orders, pool]}
    fitted = task.fitted_tensors()
    return described | ({"fitted": storage.checksum(fitted)} if fitted else {})


def has_unchecked_files(record: TaskRecord, task: Task) -> bool:
    """Whether the record names files and says nothing of their contents, as old ones may."""
    if record.data or record.options.get("fingerprint") or not task._data_digest():
        return False
    return any(_names_files(record.options.get(name)) for name in task._data_options)


def _names_files(value: object) -> bool:
    value = list(value.values()) if isinstance(value, dict) else value
    values = value if isinstance(value, list) else [value]
    return any(isinstance(each, str) and Path(each).suffix for each in values)


CHANGED = (
    "The data differs from when the task was saved. Restore it, or leave out fingerprint= to make "
    "a new task of it."
)
OLD_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")  # of a file of pairs, in 0.2.0
# Names such as NKX2-1 and NKX2-5 were taken for genes, where they are now asked about.
OLD_FAMILIES = re.compile(r"(nkx\d|krtap\d+|h[1-4]|mir\w+|(ig[hkl]|tr[abdg])[vdj]\d+)-\d+")
FIRST_ANNOTATIONS = re.compile(
    r"|x|unnamed\d+|index|id|cell|cellid|(cell)?barcode|gemgroup|batch|lane|sample|replicate|"
    r"ngenes.*|nfeature.*|nperts|umicount|readcount|coverage|leiden|louvain|cluster|"
    r"percent.*|pct(counts.*|mt|mito|ribo)"
)


class Rules(Enum):
    """By which a task's files, labels and columns are read. Saved data records the value."""

    NEW = "0.3.0"
    SAVED = "saved"  # guess where a new task would refuse, since the fingerprint checks the guess
    FIRST = "0.1.0"

    @classmethod
    def _missing_(cls, value: object) -> "Rules | None":
        return cls.SAVED if value == "new" else None  # those still guessed at guides' names


class _Read(Protocol):
    rules: Rules
    fingerprint: str


Data = TypeVar("Data", bound=_Read)


def read_as_saved(read: Callable[[Rules], Data], fingerprint: str | None) -> Data:
    """The data with that fingerprint, by whichever rules give it. Without one, by today's."""
    data, failure = None, ValueError(CHANGED)
    for rules in [Rules.NEW] if fingerprint is None else [Rules.SAVED, Rules.FIRST]:
        try:
            data = read(rules)
        except ValueError as error:
            failure = failure if rules is Rules.FIRST else error
        if data is not None and fingerprint in (None, data.fingerprint):
            break
    else:
        raise failure
    if data.rules is Rules.FIRST:
        warnings.warn(
            "Release 0.1.0 misread this task's table: it counted two spellings of one label apart, "
            "or took a column for a gene that may be none. The task is restored as it was saved, "
            "so its test split may not be held out. Make a new task, and train again.",
            stacklevel=3,
        )
    return data


def first_targets(
    labels: Collection[str], control: str | None
) -> dict[str, tuple[str, ...] | None]:
    """The genes that release 0.1.0 found in each label."""

    def normal(text: str) -> str:
        return unicodedata.normalize("NFKC", text).strip()

    usual = r"ctrl|control|ntc|non[-_ ]?targeting|negctrl\d*"
    controls = re.compile(usual if control is None else re.escape(normal(control)), re.I)
    joint = "[+,]" if any(re.search("[+,]", normal(label)) for label in labels) else "_"

    def of(label: str) -> tuple[str, ...] | None:
        if controls.fullmatch(label):
            return ()
        names = (name.strip() for name in re.split(joint, label))
        kept = tuple(name for name in names if name and not controls.fullmatch(name))
        is_missing = label.casefold() in ("", "na", "n/a", "#n/a", "nan", "none", "null")
        return None if is_missing else kept

    return {label: of(normal(label)) for label in labels}


def first_factor_value(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
