"""What analyses return: a table of scores, and what was fitted at each site."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from typing import Any, Self, TypeVar

import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.analysis.engine.hooks import weights_of
from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.saving import Savable, Saved
from factorlens.analysis.engine.scorers import Scorer
from factorlens.core import __version__
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.checks import unknown_name
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite, Joint, members
from factorlens.report.plots import plot_bars
from factorlens.report.text import (
    MODEL_ROW,
    ShownAsTable,
    format_score,
    metric_label,
    readable_table,
)

Controls = bool | str | Iterable[str]
T = TypeVar("T")

_PACKAGES = ("torch", "transformer-lens", "pyvene", "scikit-learn", "numpy")
_MOST_SITES_SHOWN = 8
_COLUMN_TYPES = {
    **dict.fromkeys(("analysis", "target", "split", "metric"), "string"),
    **dict.fromkeys(("control", "label", "site", "hook"), "string"),
    **dict.fromkeys(("layer", "rank", "n_context"), "Int64"),
    **dict.fromkeys(("score", "low", "high", "validation", "raw"), "float64"),
    **dict.fromkeys(("effect", "effect_low", "effect_high"), "float64"),
    "selected": "bool",
}


@dataclass(frozen=True)
class Row(Savable):
    """One measurement. `docs/analyses.md` describes the fields, as columns of `to_frame`."""

    control: str
    score: float
    low: float
    high: float
    site: AnySite | None = None
    rank: int | None = None
    n_context: int | None = None
    validation: float | None = None
    raw: float | None = None
    effect: float | None = None
    effect_low: float | None = None
    effect_high: float | None = None
    label: str | None = None
    selected: bool = True

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.score, self.low, self.high)

    def with_effect(self, found: Estimate) -> Self:
        return replace(self, effect=found.score, effect_low=found.low, effect_high=found.high)


class Result(Saved, ShownAsTable):
    """A score with its interval and controls.

    Attributes:
        analysis: The function that it is from, such as `"probe"`.
        target: What was predicted, decoded or swapped.
        split: The data that the scores are on.
        metric: The name of what the scores measure.
        origin: The `"Versions"`, `"Device"`, `"Dtype"` and `"Seed"` that made it, as texts. A
            wrapped model adds its `"Model"`, and any `"Revision"` and `"Template"`.
    """

    analysis: str
    target: str
    split: str
    metric: str
    origin: Mapping[str, str]
    _rows: tuple[Row, ...]

    _kind = "result"

    @classmethod
    def _of(
        cls,
        analysis: str,
        target: str,
        metric: str,
        model: Model,
        plan: Plan,
        rows: Iterable[Row],
        scorer: Scorer | None = None,
        **own: Any,
    ) -> Self:
        """`own` are a subclass's fields. A row is at the plan's length unless it has another."""
        origin = origin_of(model, plan.seed) | (scorer.origin if scorer else {})
        if isinstance(plan.task, AlgorithmTask):  # whose answers are then the right ones
            origin["Algorithm"] = repr(plan.task._algorithm)
        rows = (replace(r, n_context=plan.n_context) if r.n_context is None else r for r in rows)
        about = {"analysis": analysis, "target": target, "split": plan.split, "metric": metric}
        return cls(**about, origin=origin, _rows=tuple(rows), **own)

    @classmethod
    def _of_tensors(
        cls, analysis: str, metric: str, given: Tensor, seed: int, rows: Iterable[Row], **own: Any
    ) -> Self:
        about = {"analysis": analysis, "target": Fitted.target, "split": "test", "metric": metric}
        return cls(**about, origin=origin_of(given, seed), _rows=tuple(rows), **own)

    @property
    def score(self) -> float:
        """The score at the selected site, on data that had no part in fitting or selecting."""
        return self._selected[MODEL_ROW].score

    @property
    def interval(self) -> tuple[float, float]:
        """The score's 95% bootstrap interval. It covers the sampling of test data, not of seeds."""
        return self._selected[MODEL_ROW].estimate.interval

    @property
    def site(self) -> AnySite | None:
        """The site that did best on validation data."""
        return self._selected[MODEL_ROW].site

    @property
    def controls(self) -> dict[str, float]:
        """Each control's score, in the same metric."""
        return {name: row.score for name, row in self._selected.items() if name != MODEL_ROW}

    def to_frame(self) -> pd.DataFrame:
        """A row for every site and control, with the same columns in every analysis."""
        records = [
            {
                **vars(self),
                **vars(row),
                "site": row.site and str(row.site),
                "hook": row.site and row.site.hook,
                "layer": row.site and row.site.layer,
            }
            for row in self._rows
        ]
        return pd.DataFrame(records, columns=list(_COLUMN_TYPES)).astype(_COLUMN_TYPES)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Every site's score, and the controls."""
        return plot_bars(self.to_frame(), ax)

    @property
    def _selected(self) -> dict[str, Row]:
        return {row.control: row for row in self._rows if row.selected}

    @property
    def _swept(self) -> list[Row]:
        return [row for row in self._rows if row.control == MODEL_ROW]

    def _headline(self) -> str:
        low, high = (format_score(end, self.metric) for end in self.interval)
        return (
            f"{self.analysis} of {self.target}: {metric_label(self.metric)} "
            f"{format_score(self.score, self.metric)} [{low}, {high}] on {self.split} data"
            + (f", with answers {self.origin['Answers']}" if "Answers" in self.origin else "")
            + (f", by {self.origin['Algorithm']}" if "Algorithm" in self.origin else "")
            + ("" if self.site is None else f", at {self.site}")
        )

    def _readable(self) -> pd.DataFrame:
        return readable_table(self.to_frame())


class Fitted(Saved):
    """Something fitted on one model's activations.

    Attributes:
        site: Where it was fitted; `None` for plain tensors.
        target: What it was fitted for.
        n_context: The context length that it was fitted at.
        model_fingerprint: A checksum of the model's weights.
    """

    site: AnySite | None = None
    target: str = "labels"
    n_context: int | None = None
    model_fingerprint: str | None = None

    def _site_in(self, model: Model, allow_other_model: bool) -> AnySite:
        if self.site is None:
            raise ValueError(
                f"This {self._kind} was fitted on plain tensors, so it has no site. Apply it to "
                "tensors, or give it one with dataclasses.replace(..., site=fl.Site(...))."
            )
        check_weights(self._kind, model, None if allow_other_model else self.model_fingerprint)
        return self.site


class BySite(Mapping[AnySite, T]):
    """What there is at each swept site. A hook's name serves as a key if it is unambiguous."""

    def __init__(self, by_site: Iterable[tuple[AnySite | None, T]]) -> None:
        self._by_site = {site: each for site, each in by_site if site is not None}

    def __getitem__(self, key: AnySite | str) -> T:
        if key in self._by_site:
            return self._by_site[key]
        matches = [site for site in self if key in (site.hook, str(site), _unplaced(site))]
        if len(matches) > 1:
            raise KeyError(f"{key} was swept at several sites. Choose one of {matches}.")
        if not matches:
            raise unknown_name("swept site", str(key), map(str, self))
        return self._by_site[matches[0]]

    def __iter__(self) -> Iterator[AnySite]:
        return iter(self._by_site)

    def __len__(self) -> int:
        return len(self._by_site)

    def __repr__(self) -> str:
        return repr(self._by_site)


def check_weights(what: str, model: Model, fingerprint: str | None) -> None:
    if fingerprint is not None and fingerprint != model.fingerprint():
        raise ValueError(
            f"This {what} was fitted on a model with other weights, and its directions need not "
            "mean the same here. Fit it again, or pass allow_other_model=True."
        )


def leading(table: pd.DataFrame) -> pd.DataFrame:
    """The selected site, the runners-up and the controls, because a map has too many to print."""
    sites = table[table["control"] == MODEL_ROW]
    distance = (sites["validation"] - sites["validation"][sites["selected"]].iloc[0]).abs()
    nearest = distance.sort_values(kind="stable").index[:_MOST_SITES_SHOWN]
    return readable_table(pd.concat([sites.loc[nearest], table.drop(sites.index)]))


def origin_of(source: Model | Tensor, seed: int) -> dict[str, str]:
    """What a result records of how it was made, from a model or from plain activations."""
    weights = [source] if isinstance(source, Tensor) else weights_of(source)
    dtypes = [each.dtype for each in weights] or [torch.get_default_dtype()]
    dtype, kind = ", ".join(map(str, dict.fromkeys(dtypes))), source.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        dtype += f", under autocast to {torch.get_autocast_dtype(kind)}"
    return {
        **getattr(source, "_origin", {}),  # a wrapped model's name, revision and template
        "Versions": _versions(),
        "Device": str(source.device),
        "Dtype": dtype.replace("torch.", ""),
        "Seed": str(seed),
    }


@cache
def _versions() -> str:
    others = (f"{name} {version(name)}" for name in _PACKAGES)
    return ", ".join([f"factorlens-icl {__version__}", *others])


def _unplaced(site: AnySite) -> AnySite:
    bare = [replace(each, position=None) for each in members(site)]
    return Joint(bare) if isinstance(site, Joint) else bare[0]
