"""Any analysis on each snapshot of some runs, as curves over training."""

import gc
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from scipy import stats
from sklearn.isotonic import isotonic_regression
from torch import nn

from factorlens.analysis.audit.result import FINDINGS, Verdict
from factorlens.analysis.circuit import Circuit
from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.engine.result import Result
from factorlens.analysis.engine.saving import Saved, open_saved
from factorlens.core.checks import check_count, check_name
from factorlens.core.progress import new_bar
from factorlens.core.protocol import Model
from factorlens.core.storage import PathLike
from factorlens.core.task import Task
from factorlens.experiments.jobs import Job, JobKeys, as_columns, parts_of
from factorlens.experiments.sweep import check_records, mean_and_interval
from factorlens.report.plots import plot_lines
from factorlens.report.text import (
    MODEL_ROW,
    Panel,
    Section,
    ShownAsTable,
    better_sign,
    ends_at_one,
    format_score,
    metric_label,
)
from factorlens.training.digests import Contents
from factorlens.training.run import Run
from factorlens.training.sources import accepting, file_digest

Checkpoints = Mapping[int, Model | Callable[[], Model]]
Values = Float[np.ndarray, " step"]

_COLUMNS = {"run": "int64", "step": "int64", "measure": "string", "control_of": "string"}
_COLUMNS |= {"metric": "string", "score": "f8", "low": "f8", "high": "f8", "text": "string"}
_NOTHING = Estimate(0.0, 0.0, 0.0)
_OF_FINDINGS = {"yes": Estimate(1.0, 1.0, 1.0), "open": Estimate(0.0, 0.0, 1.0)}
_RISK = 0.005  # that noise passes one of the tests
_FEWEST_FOR_SHAPE = 8  # with fewer snapshots, noise often looks like a rise and a fall
_SMOOTH = 0.01  # of its variance. A few snapshots of noise can be smoother, but rarely.
_LEAST_CHANGE = 0.1  # as a share of its size or its range, for a number without an interval
_LASTING = 0.25  # of the largest change: with less at the end, the curve has come back


class Onset(NamedTuple):
    """The `step` at which a curve is halfway, in an interval from `low` to `high`."""

    step: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.step:.0f} [{self.low:.0f}, {self.high:.0f}]"


class _Rise(NamedTuple):
    onset: Onset
    halfway: float
    peak: float


class Curve(Saved, ShownAsTable):
    """The result of `over_training`. `curve[name]` is the curve of one measure, with its controls.

    Attributes:
        results: What the analysis returned, by `(run, step)`, where that is a result or an audit.
    """

    results: Mapping[tuple[int, int], Any]
    _rows: tuple[tuple[Any, ...], ...]

    _kind = "result"

    @property
    def measures(self) -> list[str]:
        """The names of the numbers that were followed, but for controls."""
        table = self.to_frame().dropna(subset="score")
        return list(dict.fromkeys(table["measure"][table["control_of"].isna()]))

    @property
    def onsets(self) -> list[Onset | None]:
        """Each run's step at which the first measure is halfway from its start to its peak.

        It is `None` if the change could be noise, is for the worse, or stops short of another
        run's halfway point. A plain number may rise or fall, since neither is known to be worse.
        The interval reaches to the nearest snapshots that are surely before and after.
        """
        table = self.to_frame()
        is_used = table["measure"].isin(self.measures[:1]) & np.isfinite(table["score"])
        runs = [own[is_used[own.index]] for _, own in table.groupby("run")]
        metric = next(iter(table["metric"][is_used].dropna()), "")
        sign = better_sign(metric) or np.sign(sum(_main_change(own["score"]) for own in runs))
        rises = [_rise_of(own, sign, ends_at_one(metric)) for own in runs]
        level = max((each.halfway for each in rises if each), default=0)
        return [each.onset if each and each.peak > level else None for each in rises]

    @property
    def onset(self) -> Onset | None:
        """The mean of `onsets`, with a 95% interval across runs. If only some have one, no end."""
        if not (found := list(filter(None, onsets := self.onsets))):
            return None
        step, low, high, _ = mean_and_interval(each.step for each in found)
        _, before, after = np.mean(found, axis=0)  # runs that agree do not bring snapshots closer
        high = float(np.fmax(high, after)) if all(onsets) else math.inf
        return Onset(step, max(0.0, float(np.fmin(low, before))), high)

    def __getitem__(self, measure: str) -> Self:
        check_name("measure", measure, list(dict.fromkeys(row[2] for row in self._rows)))
        own = [(*row[:3], None, *row[4:]) for row in self._rows if row[2] == measure]
        return replace(self, _rows=(*own, *(row for row in self._rows if row[3] == measure)))

    def to_frame(self) -> pd.DataFrame:
        """A row for each `run`, `step` and `measure`, with its `score` and interval, or `text`."""
        return pd.DataFrame(list(self._rows), columns=list(_COLUMNS)).astype(_COLUMNS)

    def plot(self, ax: Axes | None = None, *, label: str | None = None) -> Axes:
        """The first measure with its runs, 95% band, onset and controls. Curves can share `ax`."""
        if not self.measures:
            raise ValueError("This curve has no number to plot. See to_frame().")
        table = self[name := self.measures[0]].to_frame()
        wide = table.pivot(index="step", columns=["measure", "run"], values="score")
        wide = wide.interpolate("index", limit_area="inside")  # runs may keep different steps
        runs, own, label = wide[[name]], table[table["measure"] == name], label or name
        band = own.set_index("step")[["low", "high"]]
        if runs.shape[1] > 1:
            ends = {step: mean_and_interval(row)[1:3] for step, row in runs.dropna().iterrows()}
            band = pd.DataFrame(ends, ["low", "high"], dtype=float).T
        controls = [] if ax and ax.lines else sorted(set(table["measure"]) - {name})
        guides = {each: wide[[each]].mean(axis=1, skipna=False) for each in controls}
        metric, lines = own["metric"].fillna(name).iloc[0], {label: [runs[r] for r in runs]}
        return plot_lines(
            lines,
            "Step",
            metric_label(metric),
            guides={n.removeprefix(f"{name}_"): g for n, g in guides.items() if g.count() > 1},
            events={label: onset.step} if (onset := self.onset) else {},
            band=band,
            up_to_one=ends_at_one(metric),
            ax=ax,
        )

    def _headline(self) -> str:
        steps = self.to_frame().groupby("run")["step"]
        first, last = (" or ".join(map(str, sorted({*e}))) for e in (steps.min(), steps.max()))
        runs = f", as means of {len(steps)} runs" if len(steps) > 1 else ""
        return f"Over training, from step {first} to {last}{runs}"

    def _readable(self) -> pd.DataFrame:
        runs = self.to_frame().pivot(index=["run", "step"], columns="measure", values="score")
        ends = [runs.groupby("run").nth(end).mean(skipna=False) for end in (0, -1)]
        lines = [
            (name, *(format_score(end[name], "mse") for end in ends), str(self[name].onset))
            for name in self.measures
        ]
        return pd.DataFrame(lines, columns=["", "First", "Last", "Onset"])

    def _sections(self) -> list[Section]:
        shown = [name for n, name in enumerate(self.measures) if n == 0 or self[name].onset]
        panels = [Panel("", self[name].plot) for name in shown]
        return [Section("", self._headline(), panels, self._readable())]


def over_training(
    runs: Run | Checkpoints | Iterable[Run | Checkpoints],
    analysis: Callable[..., Any],
    /,
    *args: Any,
    task: Task | None = None,
    out: PathLike | None = None,
    accept_old: bool = False,
    progress: bool = True,
    **options: Any,
) -> Curve:
    """Call `analysis(model, task, *args, **options)` on each snapshot, one at a time.

    Args:
        runs: A `Run` that was trained with `keep=`, a dict from steps to models or to functions
            that make them, or a list of those, with one for each seed.
        analysis: Any analysis, or a function that returns a result, a number or a dict of those.
        *args: Its further arguments, such as a latent.
        task: The task to analyse on. By default, each model's own.
        out: A folder that keeps each snapshot's result, so that the same call resumes.
        accept_old: Take the results in `out` even if other code or data made them.
        progress: Show a progress bar.
        **options: The analysis's options.
    """
    if task is None and args and isinstance(args[0], Task):  # as in a call of the analysis
        task, args = args[0], args[1:]
    given = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, Mapping) else [runs]
    by_run = [_checkpoints(each) for each in given or [runs]]
    places = [(number, step) for number, own in enumerate(by_run) for step in sorted(own)]
    options |= {"progress": False} if "progress" in inspect.signature(analysis).parameters else {}
    measure = partial(_measured, analysis, task, args, sorted(options.items()))
    keys, points = JobKeys(measure), list[Curve]()
    with accepting(accept_old):
        for run, step in new_bar(places, "Snapshots", progress):
            point: dict[str, Any] = {"run": run, "step": int(step), "source": by_run[run][step]}
            points.append(measure(**point) if out is None else _kept(measure, point, keys, out))
            if not isinstance(point.pop("source"), nn.Module):
                gc.collect()  # a wrapped model refers to itself, and the next needs its memory
    results = {place: each for point in points for place, each in point.results.items()}
    return Curve(results=results, _rows=tuple(row for point in points for row in point._rows))


def _checkpoints(run: object) -> Checkpoints:
    by_step = run.snapshots if isinstance(run, Run) else run
    if not isinstance(by_step, Mapping):
        raise TypeError(
            "over_training needs a Run from train or Run.load, a dict from steps to models, or a "
            f"list of runs or of such dicts. Got {type(run).__name__}."
        )
    if not by_step:
        raise ValueError("There are no snapshots. Train with keep=, or analyse run.model.")
    for step in by_step:
        check_count("A snapshot's step", step, at_least=0)
    makers = [] if isinstance(run, Run) else [*filter(inspect.isfunction, by_step.values())]
    if len({*map(_what_it_sees, makers)}) < len(makers):
        raise ValueError(
            "The functions of two steps would make the same model, since a lambda in a loop sees "
            "only the last step. Use functools.partial, or write lambda step=step: ..."
        )
    return by_step


def _what_it_sees(maker: FunctionType) -> tuple[int, ...]:
    defaults = (*(maker.__defaults__ or ()), *(maker.__kwdefaults__ or {}).values())
    return tuple(map(id, (maker.__code__, *(maker.__closure__ or ()), *defaults)))


def _kept(measure: Any, point: dict[str, Any], keys: JobKeys, out: PathLike) -> Any:
    """As a sweep's job. A function that makes a model is known by its code, and need not run."""

    def finish(out: Path) -> None:
        try:
            measure(**point).save(out / "curve", overwrite=True)
        finally:
            keys.note_use()

    known, root = dict(point), Path(out).expanduser().absolute()
    if isinstance(point["source"], nn.Module | Model):  # or the keys would hold on to every one
        known["source"] = Contents(keys.project).digest(point["source"])
    job = Job(finish, {}, root / keys.folder_name(known), *keys.contents(known), keys.project)
    if (record := job.record()) is None:
        job.finish()
    check_records([job], {job.folder: record}, root, file_digest)
    return open_saved(job.folder / "curve", "result")


def _measured(
    analysis: Any, task: Task | None, args: Any, options: Any, run: int, step: int, source: Any
) -> Curve:
    is_maker = callable(source) and not isinstance(source, Model | nn.Module)
    if not isinstance(model := source() if is_maker else source, Model):
        raise TypeError(
            "A checkpoint is a model from make_model, load or wrap, or a function that returns "
            f"one. Got {type(model).__name__}."
        )
    found = analysis(model, model.task if task is None else task, *args, **dict(options))  # type: ignore[attr-defined]
    rows = tuple((run, step, *each) for each in _measures("", found))
    if found is None or not 0 < len(rows) == len({row[2] for row in rows}):
        raise ValueError("The analysis must return a measure or more, each under its own name.")
    return Curve(results={(run, step): found} if isinstance(found, Saved) else {}, _rows=rows)


def _measures(name: str, value: object, metric: str | None = None) -> Iterator[tuple[Any, ...]]:
    """Under the names of a sweep's columns, and with their intervals."""
    own, prefix = name or "score", name and f"{name}_"
    if isinstance(value, Result):
        is_absent = isinstance(value, Circuit) and math.isnan(value.score)  # with no response
        found = _NOTHING if is_absent else value._selected[MODEL_ROW].estimate
        yield own, None, value.metric, *found, None
        for control in value.controls:
            found = value._selected[control].estimate
            yield prefix + control, own, value.metric, *found, None
        if isinstance(value, Circuit):
            for kind, best in value.heads[["induction", "previous_token"]].max().items():
                yield f"{prefix}{kind}", None, kind, float(best), None, None, None
    elif isinstance(value, Estimate):
        yield own, None, metric, *value, None
    elif (parts := parts_of(value)) is None:
        ((_, plain),) = as_columns(name, value)
        text, number = (plain, None) if isinstance(plain, str) else (None, plain)
        yield own, None, None, number, None, None, text
    else:
        metrics = {}
        if isinstance(value, Verdict):
            words = zip(FINDINGS, value._words(), strict=True)
            parts = {**parts, **{each: _OF_FINDINGS.get(word, _NOTHING) for each, word in words}}
            parts |= {"response": value.response or _NOTHING, "direct": value.direct}
            metrics = dict.fromkeys(FINDINGS, "finding") | {"response": "effect"}
        for part, each in parts.items():
            yield from _measures(f"{prefix}{part}", each, metrics.get(part))


def _main_change(scores: "pd.Series[float]") -> float:
    """From the start to the end or, if the curve has come back, to its farthest point."""
    moved = [each - scores.iloc[0] for each in scores] or [0.0]
    farthest = max(moved, key=abs)
    return float(moved[-1] if abs(moved[-1]) > _LASTING * abs(farthest) else farthest)


def _rise_of(rows: pd.DataFrame, sign: float, is_share: bool) -> _Rise | None:
    """Of one run's scores times `sign`."""
    steps, scores = rows["step"].to_numpy(float), sign * rows["score"].to_numpy(float)
    if len(set(scores)) < 2:
        return None
    low, high = np.sort(sign * rows[["low", "high"]].to_numpy(float)).T
    peak = int(scores.argmax())
    # An error's interval is skewed, so only the sides that face each other count.
    margin = math.hypot(high[0] - scores[0], scores[peak] - low[peak])
    if has_intervals := math.isfinite(margin):
        error = margin / stats.norm.isf(0.025)
        least = error * stats.norm.isf(_RISK / (len(steps) - 1))  # the peak is the best of many
    else:
        least = _LEAST_CHANGE * (1 if is_share else abs(scores[[0, peak]]).max())
    if scores[peak] - scores[0] <= max(least, scores[0] - scores[-1]):
        return None
    # An interval covers the test data, but not the jitter from one snapshot to the next.
    has_scale = has_intervals or is_share
    if len(steps) >= _FEWEST_FOR_SHAPE or not has_scale:
        roughest = _roughness_of_noise(len(steps)).clip(min=_SMOOTH * has_scale)
        if not (_roughness(scores) < roughest).any():
            return None
    halfway = scores[[0, peak]].mean()
    first = int((scores >= halfway).argmax())
    around = slice(first - 1, first + 1)
    step = np.interp(halfway, scores[around], steps[around])
    low, high = np.fmin(low, scores), np.fmax(high, scores)
    lowest = (scores[0] + low[peak]) / 2  # the best of many noisy scores puts halfway too high
    before = max(steps[:first][high[:first] < lowest], default=steps[0])
    after = min(steps[first:][low[first:] > halfway], default=steps[-1])
    return _Rise(Onset(float(step), float(before), float(after)), halfway, scores[peak])


def _roughness(values: Values) -> Float[np.ndarray, " 2"]:
    """The shares of variance left by the best fit that never turns, and by one that turns once."""

    def left(rising: Values) -> float:
        return float(((rising - isotonic_regression(rising)) ** 2).sum())

    sides = [(each, each.argmax()) for each in (values, -values)]
    turning = min(left(each[: peak + 1]) + left(-each[peak:]) for each, peak in sides)
    return np.array([min(left(values), left(-values)), turning] / (len(values) * values.var()))


@cache
def _roughness_of_noise(n_steps: int) -> Float[np.ndarray, " 2"]:
    noise = np.random.default_rng(0).normal(size=(round(5 / _RISK), n_steps))
    return np.asarray(np.quantile([_roughness(each) for each in noise], _RISK, axis=0))
