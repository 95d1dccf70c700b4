"""One function over a grid of arguments, with intervals across seeds."""

import inspect
import itertools
import math
import numbers
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from tqdm.auto import tqdm

from factorlens.core import storage
from factorlens.core.checks import check_count, listed
from factorlens.core.protocol import Model
from factorlens.experiments.sweeps.job_keys import JobKeys, Point, key_of
from factorlens.experiments.sweeps.jobs import ERROR_COLUMN, RECORD, Job
from factorlens.experiments.sweeps.old_folders import old_folders
from factorlens.experiments.sweeps.slurm import check_cluster, run_on_slurm
from factorlens.experiments.sweeps.slurm_options import Slurm, executor_parameters
from factorlens.experiments.sweeps.workers import default_workers, run_jobs
from factorlens.report.text import format_score, table_html, text_table
from factorlens.training.resuming import accepting
from factorlens.training.resuming.files import changed_files, file_digest

Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]

_SUMMARY_COLUMNS = ("measure", "mean", "low", "high", "n_seeds")
MOST_SEEDS = 1000
_MOST_JOBS = 100_000
_MOST_LOCAL_WORKERS = 1024


@dataclass(frozen=True, eq=False, repr=False)
class SweepResult:
    """The result of `sweep`.

    Attributes:
        table: A row for each job, in the grid's order: its arguments, what it returned, and an
            `error` if it failed. Tasks and other objects appear as text.
        summary: A row for each `measure` of each setting, with its `mean` across seeds, the
            `low` and `high` ends of a 95% Student t interval, and the `n_seeds` that gave a value.
    """

    table: pd.DataFrame
    summary: pd.DataFrame

    @property
    def failures(self) -> pd.DataFrame:
        """The rows of the jobs that failed."""
        return self.table[self.table[ERROR_COLUMN].notna()]

    def _headline(self) -> str:
        return f"sweep of {len(self.table)} jobs, of which {len(self.failures)} failed"

    def _readable(self) -> pd.DataFrame:
        table = self.summary.astype(object)
        for name in ("mean", "low", "high"):
            table[name] = [format_score(value, "mse") for value in self.summary[name]]
        return table

    def __repr__(self) -> str:
        return f"{self._headline()}\n{text_table(self._readable())}"

    def _repr_html_(self) -> str:
        return table_html(self._headline(), self._readable())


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
    result, failed = run_sweep(
        function,
        _expand(grid),
        out=out,
        workers=workers,
        slurm=slurm,
        accept_old=accept_old,
        progress=progress,
    )
    if failed:
        kept = failed[0].folder / "error.txt"
        warnings.warn(
            f"{len(failed)} of {len(result.table)} jobs failed; see .failures. The first: "
            f"{result.failures[ERROR_COLUMN].iloc[0]}" + f" Details: {kept}" * kept.is_file(),
            stacklevel=2,
        )
    return result


def run_sweep(
    function: Callable[..., Any],
    points: Sequence[Point],
    *,
    out: storage.PathLike | None,
    workers: int | None,
    slurm: Slurm,
    accept_old: bool,
    progress: bool,
    watch_files: bool = True,
    is_lost: Callable[[Point], bool] = lambda point: False,
) -> tuple[SweepResult, list[Job]]:
    """The result, and the jobs that failed. A job that `is_lost` runs again."""
    _check_arguments(function, points)
    run, keys = _runner(out, workers, slurm), JobKeys(function)
    with ExitStack() as stack:
        stack.enter_context(accepting.accepting(accept_old))
        scratch = partial(tempfile.TemporaryDirectory, prefix="factorlens-")
        folder = (
            Path(stack.enter_context(scratch()) if out is None else out).expanduser().absolute()
        )
        jobs = []
        for point, own in zip(points, _folders(function, keys, points, folder), strict=True):
            contents, files = (None, None) if out is None else keys.contents(point)
            files, accepts = files if watch_files else None, accepting.is_accepting()
            jobs.append(Job(function, point, own, contents, files, keys.project, accepts))
            if is_lost(point):
                jobs[-1].mark_unfinished()
        records = {job.folder: job.record() for job in jobs}
        _check_records(jobs, records, folder, cache(file_digest))
        if waiting := [job for job in jobs if records[job.folder] is None]:
            storage.check_writable(folder)
            if workers == 0:
                stack.callback(keys.note_use)
        errors = {}
        done = len(jobs) - len(waiting)
        bar = tqdm(desc="Jobs", total=len(jobs), initial=done, disable=not progress, smoothing=0)
        with bar, closing(run(waiting)) as ended:
            for job, error in ended:
                records[job.folder], errors[job.folder] = job.record(), error
                bar.update()
        _check_records(waiting, records, folder, None)  # an earlier call may have started them
    measures = [(records[job.folder] or {}).get("measures", {}) for job in jobs]
    settings = [keys.key({n: v for n, v in point.items() if n != "seed"}) for point in points]
    result = _tabulate(points, settings, measures, [errors.get(job.folder) for job in jobs])
    return result, [job for job in jobs if errors.get(job.folder)]


def mean_and_interval(values: Iterable[float]) -> tuple[float, float, float, int]:
    """The mean, the ends of its 95% Student t interval, and the count, leaving NaN out."""
    present = pd.Series(list(values), dtype="float64").dropna()
    margin = np.nan
    if len(present) > 1 and np.isfinite(present).all():
        margin = stats.t.ppf(0.975, len(present) - 1) * present.std() / np.sqrt(len(present))
    mean = float(present.mean())
    return mean, mean - margin, mean + margin, len(present)


def _runner(
    out: storage.PathLike | None, workers: int | None, slurm: Slurm
) -> Callable[[Sequence[Job]], Generator[tuple[Job, str | None], None, None]]:
    if workers is not None:
        check_count("workers", workers, at_least=0)
    if slurm is False or slurm is None:
        check_count("workers", workers or 1, at_most=_MOST_LOCAL_WORKERS)
        return partial(run_jobs, workers=default_workers() if workers is None else workers)
    parameters = executor_parameters(slurm)
    if out is None:
        raise ValueError("slurm needs out=, a folder that the cluster's nodes share with this one.")
    if "%" in str(folder := Path(out).expanduser().absolute()):
        raise ValueError(
            f"Slurm would take the % in {folder} for a pattern. Choose another folder."
        )
    if workers == 0:
        raise ValueError("workers=0 runs the jobs in this process. Leave out either it or slurm.")
    check_cluster()
    return partial(run_on_slurm, out=folder, workers=workers, parameters=parameters)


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


def _check_arguments(function: Callable[..., Any], points: Sequence[Point]) -> None:
    signature = inspect.signature(function)
    for point in points:
        if taken := point.keys() & {"out", ERROR_COLUMN, *_SUMMARY_COLUMNS}:
            raise ValueError(f"A sweep uses the name {min(taken)!r} itself. Rename that argument.")
        try:
            signature.bind(**point, **({"out": None} if "out" in signature.parameters else {}))
        except TypeError as error:
            raise TypeError(f"The function does not take {list(point)}: {error}.") from None


def _folders(
    function: Callable[..., Any], keys: JobKeys, points: Sequence[Point], out: Path
) -> list[Path]:
    folders = [out / keys.folder_name(point) for point in points]
    counts = Counter(folders)
    if repeated := [point for point, own in zip(points, folders, strict=True) if counts[own] > 1]:
        raise ValueError(
            f"The grid has {repeated[0]} twice. Remove one; tasks of different classes need "
            "different class names."
        )
    present = set(out.glob("*-*"))
    new = [number for number, folder in enumerate(folders) if folder not in present]
    found = old_folders(function, [points[number] for number in new], present - counts.keys())
    for index, folder in found.items():
        folders[new[index]] = folder
    return folders


def _check_records(
    jobs: Sequence[Job],
    records: Mapping[Path, Mapping[str, Any] | None],
    out: Path,
    digest: Callable[..., str | None] | None,
) -> None:
    """With a `digest` for them, also check the files that the jobs read."""
    doubts = []
    for job in jobs:
        if (record := records[job.folder]) and job.contents is not None:
            with storage.interpreting(job.folder / RECORD):
                changes = accepting.changed_parts(record["contents"], job.contents)
                changes += changed_files(record["files"], job.folder, digest) if digest else []
            doubts += [changes] * bool(changes)
    if doubts:
        what = f"results for {len(doubts)} of these jobs"
        accepting.accept_or_refuse(out, what, doubts[0], "Choose another folder to run them again")


def _tabulate(
    points: Sequence[Point],
    settings: Sequence[str],
    measures: Sequence[Mapping[str, Any]],
    errors: Sequence[str | None],
) -> SweepResult:
    arguments = pd.DataFrame([{name: _shown(v) for name, v in point.items()} for point in points])
    returned = pd.DataFrame(measures, index=arguments.index)
    table = pd.concat([arguments, returned], axis=1)
    table[ERROR_COLUMN] = pd.Series(list(errors), dtype=object).astype("string")
    rows_by_setting: dict[str, list[int]] = {}
    for row, setting in enumerate(settings):
        rows_by_setting.setdefault(setting, []).append(row)
    names = [name for name in arguments if name != "seed"]
    summary = [
        (
            *(arguments[name][rows[0]] for name in names),
            measure,
            *mean_and_interval(returned[measure][rows]),
        )
        for rows in rows_by_setting.values()
        for measure in returned.select_dtypes("number")
        if any(measure in measures[row] for row in rows)
    ]
    return SweepResult(table, pd.DataFrame(summary, columns=[*names, *_SUMMARY_COLUMNS]))


def _shown(value: object) -> object:
    if value is None or isinstance(value, numbers.Real | str):
        return value
    if isinstance(value, Model):
        return f"{type(value).__name__} {value.fingerprint()[:8]}"
    if inspect.isfunction(value):
        return f"{value.__qualname__} {key_of(value)[:8]}"
    return str(value)
