"""What a job returns, as the columns of a sweep's table."""

import numbers
from collections.abc import Iterator, Mapping
from functools import singledispatch

import numpy as np
import pandas as pd
import torch

from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.audit.result import Audit
from factorlens.analysis.audit.verdict import FINDINGS, Verdict
from factorlens.analysis.result import Result
from factorlens.experiments.construction_check import ConstructionCheck
from factorlens.training.run import Run

Measure = float | str | None
Parts = Mapping[str, object]

_SCORE = ""  # a part that takes the name of its whole


def as_measures(returned: object) -> dict[str, Measure]:
    measures: dict[str, Measure] = {}
    for name, value in () if returned is None else _flattened(_SCORE, returned):
        if (name := name or "score") in measures:
            raise ValueError(f"The function returned two values for {name!r}. Rename one.")
        measures[name] = value
    return measures


def _flattened(name: str, value: object) -> Iterator[tuple[str, Measure]]:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Real | str | None):
        yield name, float(value) if isinstance(value, numbers.Real) else value
    elif (parts := parts_of(value)) is None:
        raise TypeError(
            f"The function returned a {type(value).__name__} as {name or 'score'!r}. Return a "
            "number, a result, an audit, or a dict of those. Save anything else under out."
        )
    else:
        for part, each in parts.items():
            yield from _flattened("_".join(filter(None, (name, str(part)))), each)


@singledispatch
def parts_of(value: object) -> Parts | None:
    """The named values that stand for an object."""
    return dict(value) if isinstance(value, Mapping | pd.Series) else None


@parts_of.register
def _(result: Result) -> Parts:
    effect = {"effect": result.effect} if isinstance(result, DASResult) else {}
    return {_SCORE: result.score, **effect, **result.controls}


@parts_of.register
def _(audit: Audit) -> Parts:
    return {"evaluation": audit.evaluation, **audit.verdicts}


@parts_of.register
def _(verdict: Verdict) -> Parts:
    evidence = {
        name: getattr(verdict, name) for name in ("probe", "trace", "write", "das", "isolation")
    }
    return {
        **{name: getattr(verdict, name) for name in ("mechanism", *FINDINGS)},
        **{name: result for name, result in evidence.items() if result is not None},
    }


@parts_of.register
def _(run: Run) -> Parts:
    return {"steps_done": run.steps_done, "last_loss": run.history["loss"].iloc[-1]}


@parts_of.register
def _(check: ConstructionCheck) -> Parts:
    return {"passed": check.passed, "factors_read": check.factors_read}
