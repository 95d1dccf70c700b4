"""Opening what earlier releases saved."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from factorlens.core.storage import Tensors, under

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
    return _fitted(
        "Probe",
        old,
        ablate_attention=old["ablate_attention"],
        _readout=_object(
            "Readout", variable=variable, d_in=len(weight), weight=weight, bias=tensors["bias"]
        ),
        _target_is_function=old["target_is_function"],
        _per_position=old.get("per_position", False),
        _seed=old["seed"],
        _seen_items=tensors.get("seen_items"),
    )


def _result(old: Record, tensors: Tensors) -> Record:
    kind, rows = (
        old["class"],
        [_object("Row", **r | {"site": _site(r["site"])}) for r in old["rows"]],
    )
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
        new |= {
            "mode": old["mode"],
            "_vectors": _mapping(vectors),
            "_fingerprint": old["model_fingerprint"],
        }
    elif kind == "AttributionResult":
        parts, latents = (
            zip(old["parts"], tensors["parts"], strict=True),
            under(tensors, "latents/"),
        )
        new |= {"total": tensors["total"], "parts": _mapping(parts), "latents": _mapping(latents)}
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
    return _object(
        "SteeringResult", **new, _values=values, _code=_object("Code", **under(tensors, "code_"))
    )


def _edits(old: Record, own: Tensors) -> list[Record]:
    def edit(kind: str, value: Tensor, **fields: Any) -> Record:
        return _object(kind, site=_site(old["origin"]["site"]), value=value[None, None], **fields)

    if old["edit"] == "TaskVector":
        return []
    if old["edit"] == "Ablation":
        if old["origin"]["site"]["position"] is not None:
            return [edit("Edit", own["any"])]
        return [
            edit("Ablation", own["any"], by_role=_mapping((r, own[r]) for r in own if r != "any"))
        ]
    value, subspace = (
        own["mean"] @ own["reader"],
        {"reader": own["reader"], "writer": own["writer"].T},
    )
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
