"""One function over a grid of arguments, with intervals across seeds."""

import inspect
import itertools
import math
import numbers
import re
import shutil
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from factorlens.core import storage
from factorlens.core.checks import check_count, check_name, listed
from factorlens.core.migrations import old_job_folders
from factorlens.core.progress import new_bar
from factorlens.core.protocol import Model
from factorlens.core.task import Task
from factorlens.experiments.jobs import (
    RECORD,
    Job,
    JobKeys,
    Point,
    default_workers,
    key_of,
    run_locally,
)
from factorlens.experiments.slurm import Slurm, run_on_slurm, slurm_parameters
from factorlens.report.plots import plot_means
from factorlens.report.text import Section, ShownAsTable, format_score, latex_row
from factorlens.training.sources import (
    accept_or_refuse,
    accepting,
    changed_files,
    changed_parts,
    file_digest,
)

Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]
Measures = str | Sequence[str] | Mapping[str, str] | None
"""One, several, or a dict from measures to the names to show."""

_SUMMARY_COLUMNS = ("measure", "mean", "low", "high", "n_seeds")
MOST_SEEDS = 1000
_MOST_JOBS = 100_000
_MOST_LOCAL_WORKERS = 1024


class Outcome(NamedTuple):
    folder: Path
    measures: Mapping[str, Any]
    error: str | None


@dataclass(frozen=True, eq=False, repr=False)
class SweepResult(ShownAsTable):
    """The result of `sweep`.

    Attributes:
        table: A row for each job, in the grid's order: its arguments, what it returned, and an
            `error` if it failed. Tasks and other objects appear as text.
        summary: A row for each `measure` of each setting, with its `mean` across seeds, the
            `low` and `high` ends of a 95% Student t interval, and the `n_seeds` that gave a value.
    """

    table: pd.DataFrame
    summary: pd.DataFrame
    _short_names: Mapping[str, str]  # of the tasks

    @property
    def failures(self) -> pd.DataFrame:
        """The rows of the jobs that failed."""
        return self.table[self.table["error"].notna()]

    def plot(
        self, ax: Axes | None = None, *, x: str = "", y: Measures = None, hue: str = ""
    ) -> Axes:
        """The means of `y` over seeds, with 95% intervals, against `x` and coloured by `hue`.

        By default the first measure, against the first argument that varies. Any other argument
        that varies gets lines of its own, so no settings are pooled. A dict as `y` renames them.
        """
        rows, names, varying = self._select(list(self.summary["measure"][:1]) if y is None else y)
        x = x or next((name for name in varying if name != hue), "measure")
        for name in (shown := list(dict.fromkeys([x, hue or x, *varying]))):
            check_name("argument", name, list(names.columns))
        ax, seeds = plot_means(rows, names[shown], x, hue, ax), _span(rows["n_seeds"])
        title = f"Means and 95% intervals over {seeds} seeds" if seeds != "1" else "One seed"
        ax.set_title(title, fontsize="small")
        return ax

    def to_latex(self, measures: Measures = None) -> str:
        """A booktabs table of `mean [low, high]` over seeds, with a row for each setting.

        `measures` chooses the columns, and a dict also gives their headings.
        """
        rows, names, varying = self._select(measures)
        varying = [name for name in varying if name != "measure"]
        columns = list(self._shown(measures).values())
        lines = [rf"\begin{{tabular}}{{{'l' * len(varying)}{'r' * len(columns)}r}}", r"\toprule"]
        lines += [latex_row([*varying, *columns, "seeds"]), r"\midrule"]
        repeat = names.groupby(list(names)).cumcount()  # two tasks, say, may read alike
        for _, own in rows.groupby([*(names[name] for name in varying), repeat], sort=False):
            setting, cells = names[varying].loc[own.index[0]], dict.fromkeys(columns, "")
            for measure, *values in own[["measure", "mean", "low", "high"]].to_numpy():
                mean, low, high = (format_score(each, "mse") for each in values)
                cells[measure] = mean if pd.isna(values[1]) else f"{mean} [{low}, {high}]"
            lines.append(latex_row([*setting, *cells.values(), _span(own["n_seeds"])]))
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])

    def _select(self, measures: Measures) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
        """The measures' rows, their arguments and measure as text, and which of those vary."""
        shown = self._shown(measures)
        rows = self.summary[self.summary["measure"].isin(shown)].reset_index(drop=True)
        names = self._names(rows := rows.assign(measure=rows["measure"].map(shown)))
        return rows, names, list(names.columns[names.nunique() > 1])

    def _shown(self, measures: Measures) -> dict[str, str]:
        known = list(self.summary["measure"].unique())
        chosen = [measures] if isinstance(measures, str) else list(measures or known)
        if not known:
            raise ValueError("No job returned a number. See .table for what they did return.")
        for measure in chosen:
            check_name("measure", measure, known)
        renamed = measures if isinstance(measures, Mapping) else {}
        shown = {measure: renamed.get(measure, measure) for measure in chosen}
        if len(set(shown.values())) < len(shown):
            raise ValueError(f"Give each measure a name of its own. Got {measures}.")
        return shown

    def _names(self, rows: pd.DataFrame) -> pd.DataFrame:
        names: pd.DataFrame = rows.loc[:, :"measure"].apply(lambda column: column.map(_as_text))
        return names.replace(dict(self._short_names))

    def _sections(self) -> list[Section]:
        return super()._sections() if len(self.summary) else [Section("", "", table=self.table)]

    def _headline(self) -> str:
        return f"sweep of {len(self.table)} jobs, of which {len(self.failures)} failed"

    def _readable(self) -> pd.DataFrame:
        table = self._names(self.summary)
        for name in ("mean", "low", "high"):
            table[name] = [format_score(value, "mse") for value in self.summary[name]]
        return table.assign(n_seeds=self.summary["n_seeds"])


def sweep(
    function: Callable[..., Any],
    grid: Grid,
    *,
    out: storage.PathLike | None = None,
    workers: int | None = None,
    slurm: Slurm = False,
    accept_old: bool = False,
    progress: bool = True,
) -> SweepResult:
    """Call a function for every point of a grid, in other processes.

    A job that fails is reported with a warning, and does not stop the others.

    Args:
        function: It gets a point as keyword arguments and, if it has a parameter `out`, a folder
            of its own. It returns a number, a text, a result, an audit, or a dict of those.
        grid: The values of each argument as a list or range, for all their combinations, or a
            list of such grids. Anything else, a tuple too, is one value. The summary is across
            the argument named `seed`.
        out: A folder that records the finished jobs, which are never run again. Failed and
            interrupted ones are. Without it, nothing is kept.
        workers: The most jobs at once. By default one a core, up to 8 or to 2 a GPU, and on Slurm
            all of them. With 0, jobs run in this process.
        slurm: `True` to run each job on a Slurm cluster, with one GPU, 4 CPUs, 16 GB and 12 hours.
            Or a dict of changes: `timeout_min`, `mem_gb`, `setup` (shell lines to run first) and
            options of sbatch, such as `partition` or `gpus_per_node`. The nodes must see `out`.
            Jobs stay in the queue if this process ends, and the same call waits for them again.
        accept_old: Take the results and runs in `out` even if other code or data made them, or an
            earlier release.
        progress: Show a progress bar.

    Raises:
        FileExistsError: `out` holds results for these points that other code or data may have made.
    """
    points, keys = _expand(grid), JobKeys(function)
    _check_points(function, points, keys)
    outcomes = run_jobs(function, points, out, workers, slurm, accept_old, progress)
    result = _tabulate(points, outcomes, keys)
    if failed := [each for each in outcomes if each.error]:
        kept = failed[0].folder / "error.txt"
        warnings.warn(
            f"{len(failed)} of {len(points)} jobs failed; see .failures. The first: "
            f"{failed[0].error}" + f" Details: {kept}" * kept.is_file(),
            stacklevel=2,
        )
    return result


def run_jobs(
    function: Callable[..., Any],
    points: Sequence[Point],
    out: storage.PathLike | None,
    workers: int | None,
    slurm: Slurm,
    accept_old: bool,
    progress: bool,
    *,
    watch_files: bool = True,
    is_lost: Callable[[Point], bool] = lambda point: False,
) -> list[Outcome]:
    """An outcome for each point. Equal points share a job, and one that `is_lost` runs again."""
    if workers is not None:
        check_count("workers", workers, at_least=0)
    if slurm is False or slurm is None:
        check_count("workers", workers or 1, at_most=_MOST_LOCAL_WORKERS)
        run = partial(run_locally, workers=default_workers() if workers is None else workers)
    else:
        parameters = slurm_parameters(slurm, out, workers)
        run = partial(run_on_slurm, workers=workers, parameters=parameters)
    with accepting(accept_old), ExitStack() as stack:
        kept_in = out if out is not None else stack.enter_context(TemporaryDirectory("-factorlens"))
        root, keys = Path(kept_in).expanduser().absolute(), JobKeys(function)
        folders, present = [root / keys.folder_name(p) for p in points], set(root.glob("*-*"))
        distinct = dict(zip(folders, points, strict=True))
        new = {folder: point for folder, point in distinct.items() if folder not in present}
        old, jobs = old_job_folders(function, new, present - distinct.keys()), {}
        for name, point in distinct.items():
            contents, files = (None, None) if out is None else keys.contents(point)
            folder, files = old.get(name, name), files if watch_files else None
            jobs[folder] = Job(function, point, folder, contents, files, keys.project)
            if is_lost(point):  # the rest of its folder stays, because a process may hold its lock
                shutil.rmtree(folder / RECORD, ignore_errors=True)
        records, errors = {folder: job.record() for folder, job in jobs.items()}, {}
        check_records(jobs.values(), records, root, cache(file_digest))
        if waiting := [job for folder, job in jobs.items() if records[folder] is None]:
            storage.check_writable(root)
            if workers == 0:
                stack.callback(keys.note_use)
            bar = new_bar(jobs, "Jobs", progress, initial=len(jobs) - len(waiting), smoothing=0)
            with bar, closing(run(waiting)) as ended:
                for job, error in ended:
                    records[job.folder], errors[job.folder] = job.record(), error
                    bar.update()
            check_records(waiting, records, root, None)  # an earlier call may have started them
    folders = [old.get(name, name) for name in folders]
    return [Outcome(f, (records[f] or {}).get("measures", {}), errors.get(f)) for f in folders]


def mean_and_interval(values: Iterable[float]) -> tuple[float, float, float, int]:
    """The mean, the ends of its 95% Student t interval, and the count, leaving NaN out."""
    present = pd.Series(list(values), dtype="float64").dropna()
    margin = np.nan
    if len(present) > 1 and np.isfinite(present).all():
        margin = stats.t.ppf(0.975, len(present) - 1) * present.std() / np.sqrt(len(present))
    mean = float(present.mean())
    return mean, mean - margin, mean + margin, len(present)


def _expand(grid: Grid) -> list[Point]:
    points: list[Point] = []
    for part in [grid] if isinstance(grid, Mapping) else grid:
        if not isinstance(part, Mapping):
            raise TypeError(f"A grid is a dict such as {{'seed': [0, 1]}}, got {part!r}.")
        if isinstance(seeds := part.get("seed"), tuple):
            raise TypeError(f"A tuple is one value, so it is not swept. Pass 'seed': {[*seeds]}.")
        axes = {
            name: listed(f"Among the jobs of this grid, {name!r}", values, at_most=_MOST_JOBS)
            if isinstance(values, list | range | np.ndarray)
            else [values]
            for name, values in part.items()
        }
        if empty := [name for name, values in axes.items() if not values]:
            raise ValueError(f"The grid has no value for {empty[0]!r}.")
        n_jobs = len(points) + math.prod(map(len, axes.values()))
        check_count("The number of jobs", n_jobs, at_most=_MOST_JOBS)
        points += [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    if not points:
        raise ValueError("The grid is empty.")
    return points


def _check_points(function: Callable[..., Any], points: Sequence[Point], keys: JobKeys) -> None:
    signature, counts = inspect.signature(function), Counter(map(keys.key, points))
    for point in points:
        if counts[keys.key(point)] > 1:
            raise ValueError(
                f"The grid has {point} twice. Remove one; tasks of different classes need "
                "different class names."
            )
        if taken := point.keys() & {"out", "error", *_SUMMARY_COLUMNS}:
            raise ValueError(f"A sweep uses the name {min(taken)!r} itself. Rename that argument.")
        try:
            signature.bind(**point, **({"out": None} if "out" in signature.parameters else {}))
        except TypeError as error:
            raise TypeError(f"The function does not take {list(point)}: {error}.") from None


def check_records(
    jobs: Iterable[Job],
    records: Mapping[Path, Mapping[str, Any] | None],
    out: Path,
    digest: Callable[..., str | None] | None,
) -> None:
    """With a `digest` for them, also check the files that the jobs read."""
    doubts = []
    for job in jobs:
        if (record := records[job.folder]) and job.contents is not None:
            with storage.interpreting(job.folder / RECORD):
                changes = changed_parts(record["contents"], job.contents)
                changes += changed_files(record["files"], job.folder, digest) if digest else []
            doubts += [changes] * bool(changes)
    if doubts:
        what = f"results for {len(doubts)} of these jobs"
        accept_or_refuse(out, what, doubts[0], "Choose another folder to run them again")


def _tabulate(points: Sequence[Point], outcomes: Sequence[Outcome], keys: JobKeys) -> SweepResult:
    arguments = pd.DataFrame([{name: _shown(v) for name, v in point.items()} for point in points])
    returned = pd.DataFrame([each.measures for each in outcomes], index=arguments.index)
    table = pd.concat([arguments, returned], axis=1)
    table["error"] = pd.Series([each.error for each in outcomes], dtype="string")
    names, rows_by_setting = [name for name in arguments if name != "seed"], defaultdict(list)
    for row, point in enumerate(points):
        rows_by_setting[keys.key({**point, "seed": None})].append(row)
    summary = [
        (*(arguments[n][rows[0]] for n in names), measure, *mean_and_interval(values[rows]))
        for rows in rows_by_setting.values()
        for measure, values in returned.select_dtypes("number").items()
        if any(measure in outcomes[row].measures for row in rows)
    ]
    tasks = {str(v): v for point in points for v in point.values() if isinstance(v, Task)}
    short = {text: _short_name(task, tasks.values()) for text, task in tasks.items()}
    return SweepResult(table, pd.DataFrame(summary, columns=[*names, *_SUMMARY_COLUMNS]), short)


def _short_name(task: Task, tasks: Iterable[Task]) -> str:
    """Without the options that all the tasks of its class share."""
    text, peers = str(task), [each.options for each in tasks if type(each) is type(task)]
    for name, value in task.options.items():
        if all(repr(each.get(name)) == repr(value) for each in peers):
            text = re.sub(rf"\b{re.escape(f'{name}={value!r}')}(, |(?=\)))", "", text, count=1)
    return text.replace(", )", ")").removesuffix("()")


def _as_text(value: Any) -> str:
    """Beside a missing value, pandas has made whole numbers floats, and `None` NaN."""
    return "None" if pd.isna(value) else f"{value:.12g}" if isinstance(value, float) else str(value)


def _span(counts: "pd.Series[int]") -> str:
    return " to ".join(map(str, sorted({counts.min(), counts.max()})))


def _shown(value: object) -> object:
    if value is None or isinstance(value, numbers.Real | str):
        return value
    if isinstance(value, Model):
        return f"{type(value).__name__} {value.fingerprint()[:8]}"
    if inspect.isfunction(value):
        return f"{value.__qualname__} {key_of(value)[:8]}"
    return str(value)
