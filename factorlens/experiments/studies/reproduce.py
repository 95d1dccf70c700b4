"""Rerunning a paper's experiments."""

import math
import os
import shlex
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, overload

import pandas as pd

from factorlens.core import __version__
from factorlens.core.checks import check_count, check_name, listed
from factorlens.core.registry import make_task
from factorlens.core.storage import MANIFEST, PathLike, tensors_checksum, write_file
from factorlens.experiments.studies.claims import judge_claims
from factorlens.experiments.studies.fu import FU
from factorlens.experiments.studies.mittal import MITTAL
from factorlens.experiments.studies.report import write_study
from factorlens.experiments.studies.study import (
    IN_DISTRIBUTION,
    Figure,
    Paper,
    Recipe,
    Setting,
    data_digest,
    measure_job,
    train_job,
)
from factorlens.experiments.sweeps.job_keys import JobKeys
from factorlens.experiments.sweeps.slurm_options import Slurm
from factorlens.experiments.sweeps.sweep import (
    MOST_SEEDS,
    mean_and_interval,
    run_sweep,
)
from factorlens.report.text import table_html, text_table

_PAPERS = {"mittal": MITTAL, "fu": FU}
_MEASURES = ("metric", "score", "low", "high", "context_free")


class _Run(NamedTuple):
    task: str
    model: str
    seed: int


@dataclass(frozen=True, eq=False, repr=False)
class StudyResult:
    """The result of `reproduce`. The three tables are also beside the report, as CSV files.

    Attributes:
        table: A row for each task, model, seed and measurement, with its score and controls, or
            with an `error`. `low` and `high` cover the sampling of episodes.
        summary: The scores' means, with 95% intervals across seeds.
        claims: Each claim of the paper, with the published figures, ours, and whether it `"held"`,
            `"did not hold"`, was `"too close to call"` or was `"not tested"`. Its `effect`
            is how far the scores lie on the claim's side, with a 95% interval across seeds.
        report: The HTML page.
    """

    table: pd.DataFrame
    summary: pd.DataFrame
    claims: pd.DataFrame
    report: Path

    @property
    def failures(self) -> pd.DataFrame:
        """The rows of `table` that have no result."""
        return self.table[self.table["error"].notna()]

    def _readable(self) -> pd.DataFrame:
        return self.claims[["claim", "figure", "task", "target", "published", "ours", "outcome"]]

    def __repr__(self) -> str:
        # A Windows console in cp1252 cannot print the signs in the names of Fu et al.'s schedules.
        table = self._readable().replace({"∧": "&", "→": "->"}, regex=True)
        return f"{text_table(table)}\n\nReport: {self.report}"

    def _repr_html_(self) -> str:
        return table_html(f"Report: {self.report}", self._readable())


@overload
def reproduce(name: None = None) -> dict[str, str]: ...


@overload
def reproduce(
    name: str,
    *,
    preset: str = ...,
    seeds: int | None = ...,
    out: PathLike = ...,
    tasks: str | Iterable[str] | None = ...,
    data: PathLike | None = ...,
    steps: int | None = ...,
    workers: int | None = ...,
    slurm: Slurm = ...,
    accept_old: bool = ...,
    progress: bool = ...,
) -> StudyResult: ...


def reproduce(
    name: str | None = None,
    *,
    preset: str = "cpu",
    seeds: int | None = None,
    out: PathLike = "factorlens-studies",
    tasks: str | Iterable[str] | None = None,
    data: PathLike | None = None,
    steps: int | None = None,
    workers: int | None = None,
    slurm: Slurm = False,
    accept_old: bool = False,
    progress: bool = True,
) -> StudyResult | dict[str, str]:
    """Run a study, or with no name list the studies. It uses a GPU if there is one.

    Args:
        name: One figure, such as `"mittal-2a"`, or all of a paper's: `"mittal"` or `"fu"`.
        preset: `"cpu"` has small models and short contexts, and `"paper"` the published sizes.
        seeds: The number of seeds for every model. By default three, the fewest that a claim
            is judged on.
        out: The folder. Studies that use the same one share their runs, and resume them.
        tasks: Only these of the study's tasks, among which are some that run only when named.
        data: A local copy for the task with real data, in place of its download.
        steps: Train every model for this many steps, and fit subspaces for at most as many.
        workers: As in `sweep`.
        slurm: As in `sweep`. The measurements are submitted once all training has ended.
        accept_old: Take the runs and measurements in `out` that another version of factorlens made.
        progress: Show progress bars.
    """
    studies = _studies()
    if name is None:
        return {
            study: " ".join(f.title for f in figures.values()) if len(figures) == 1 else paper.title
            for study, (paper, figures) in studies.items()
        }
    check_name("study", name, studies)
    paper, figures = studies[name]
    check_name("preset", preset, paper.presets)
    chosen = _choose_tasks(figures, paper.presets[preset], tasks)
    with_data = [task for task in chosen if "data" in paper.presets[preset][task].task_options]
    if data is not None and not with_data:
        raise ValueError(f"The {preset} preset of {name} reads no data on {chosen}. Leave it out.")
    if data is not None and len(with_data) > 1:
        raise ValueError(f"data could be for any of {with_data}. Run those tasks one at a time.")
    settings = {task: _adjust(paper.presets[preset][task], data, steps) for task in chosen}
    if seeds is not None:
        check_count("seeds", seeds, at_most=MOST_SEEDS)
    measurements = _measurements(figures, settings, seeds)
    recipes = {run: _recipe(paper, settings[run.task], run.model, steps) for run in measurements}

    root = Path(out).expanduser()
    jobs = {"out": root / "jobs", "workers": workers, "slurm": slurm, "progress": progress}
    table = _run(recipes, measurements, settings, jobs | {"accept_old": accept_old})
    claims, summary = judge_claims(paper, figures, table), _summarise(table)
    changed = [f"{n}-{unit}" for unit, n in (("seeds", seeds), ("steps", steps)) if n is not None]
    if data is not None:  # other data must not replace this report
        changed.append(f"data-{settings[with_data[0]].data_digest:.8}")
    folder = root / "-".join([name, preset, *changed])
    if tasks is not None:  # a part of a study must not replace the report of the whole
        folder = folder / "+".join(chosen)
    for stem, frame in (("table", table), ("summary", summary), ("claims", claims)):
        write_file(folder / f"{stem}.csv", frame.to_csv(index=False).encode())
    options = {"--preset": preset, "--seeds": seeds, "--steps": steps, "--data": data}
    command = ["factorlens", "reproduce", name]
    command += [str(word) for pair in options.items() if pair[1] is not None for word in pair]
    command += [word for task in chosen if tasks is not None for word in ("--task", task)]
    footer = f"factorlens {__version__}. To make this page: {shlex.join(command)}"
    write_study(folder, paper, figures, table, claims, settings=_listed(recipes), footer=footer)
    result = StudyResult(table, summary, claims, folder / "report.html")
    if len(failed := result.failures):
        first = failed.iloc[0]
        warnings.warn(
            f"{len(failed)} of {len(table)} results are missing; see .failures or the report. The "
            f"first is for {first['model']} on {first['task']}: {first['error']}",
            stacklevel=2,
        )
    return result


def _studies() -> dict[str, tuple[Paper, Mapping[str, Figure]]]:
    studies: dict[str, tuple[Paper, Mapping[str, Figure]]] = {}
    for name, paper in _PAPERS.items():
        studies[name] = paper, paper.figures
        studies |= {f"{name}-{n}": (paper, {n: figure}) for n, figure in paper.figures.items()}
    return studies


def _choose_tasks(
    figures: Mapping[str, Figure], preset: Mapping[str, Setting], tasks: str | Iterable[str] | None
) -> list[str]:
    offered = list(dict.fromkeys(c.setting for each in figures.values() for c in each.comparisons))
    usual = [task for task in offered if not preset[task].on_request]
    usual = usual or offered  # a figure that has no other task asks for it
    wanted = (
        usual if tasks is None else [tasks] if isinstance(tasks, str) else listed("tasks", tasks)
    )
    if not wanted:
        raise ValueError("tasks is empty. Name at least one, or leave it out.")
    for task in wanted:
        check_name("task of this study", task, offered)
    return [task for task in offered if task in wanted]


def _adjust(setting: Setting, data: PathLike | None, steps: int | None) -> Setting:
    if data is not None and "data" in setting.task_options:
        if not (file := Path(data).expanduser()).exists():
            raise FileNotFoundError(f"There is no data file {file}.")
        task_options = {**setting.task_options, "data": os.fspath(file.resolve())}
        task = make_task(setting.task, **task_options)
        task_options["fingerprint"] = task.options["fingerprint"]
        setting = replace(setting, task_options=task_options, data_digest=data_digest(task, file))
    if steps is not None:
        fits = {
            name: {**options, "steps": min(options["steps"], check_count("steps", steps))}
            for name, options in setting.analyses.items()
            if "steps" in options
        }
        setting = replace(setting, analyses={**setting.analyses, **fits})
    return setting


def _measurements(
    figures: Mapping[str, Figure], settings: Mapping[str, Setting], seeds: int | None
) -> dict[_Run, list[tuple[str, str]]]:
    """The analyses and targets of each run. Every claim needs to know if its models learned."""
    wanted: dict[_Run, list[tuple[str, str]]] = {}
    for figure in figures.values():
        for task, models, targets in figure.comparisons:
            for model in models if task in settings else ():
                for seed in range(seeds or settings[task].seeds):
                    own = wanted.setdefault(
                        _Run(task, model, seed), [("evaluate", IN_DISTRIBUTION)]
                    )
                    own += [each for t in targets if (each := (figure.analysis, t)) not in own]
    return wanted


def _recipe(paper: Paper, setting: Setting, model: str, steps: int | None) -> Recipe:
    variant = paper.variants[model]
    own = setting.by_model.get(model, {})
    training = {**setting.training, **own.get("training", {})}
    if steps is not None:
        training["steps"] = check_count("steps", steps)
    if setting.snapshots:
        training["keep"] = math.ceil(training["steps"] / setting.snapshots)
    options = {**setting.model_options, **own.get("model_options", {}), **variant.options}
    task_options = dict(setting.task_options)
    if variant.task_options:
        task_options |= variant.task_options(training["steps"])
    training = training if variant.trained else {}
    contents = task_options | ({"data": setting.data_digest} if setting.data_digest else {})
    return Recipe(setting.task, task_options, variant.kind, options, training, contents)


def _run(
    recipes: Mapping[_Run, Recipe],
    measurements: Mapping[_Run, list[tuple[str, str]]],
    settings: Mapping[str, Setting],
    jobs: Mapping[str, Any],
) -> pd.DataFrame:
    # The longest runs go first, so that no worker is left alone with one at the end.
    runs = sorted(recipes, key=lambda run: -recipes[run].training.get("steps", 0))
    wanted = [(run, *each) for run, own in measurements.items() for each in own]

    def is_deleted(point: Mapping[str, Any]) -> bool:
        return not (point["recipe"].folder(jobs["out"], point["seed"]) / MANIFEST).is_file()

    points: list[dict[str, Any]] = [{"recipe": recipes[run], "seed": run.seed} for run in runs]
    trained = _sweep(train_job, points, {**jobs, "is_lost": is_deleted}).set_axis(runs)
    failed = {run: e for run, e in zip(runs, trained["error"], strict=True) if pd.notna(e)}
    if refused := [error for error in failed.values() if error.startswith("FileExistsError")]:
        raise FileExistsError(refused[0].partition(": ")[2])
    possible = [index for index, (run, *_) in enumerate(wanted) if run not in failed]
    points = [
        {"recipe": recipes[run], "seed": run.seed, "analysis": analysis, "target": target}
        | {"options": settings[run.task].analyses.get(analysis, {})}
        | {"weights": tensors_checksum(recipes[run].folder(jobs["out"], run.seed))}
        for run, analysis, target in (wanted[index] for index in possible)
    ]
    measured = pd.DataFrame(columns=["error"])
    if points:
        measured = _sweep(measure_job, points, jobs).drop(columns=list(points[0]))
    table = pd.DataFrame(
        [(*run, analysis, target) for run, analysis, target in wanted],
        columns=[*_Run._fields, "analysis", "target"],
    )
    results = measured.drop(columns="error").set_axis(possible)
    table = table.join(results.reindex(columns=list(dict.fromkeys([*_MEASURES, *results]))))
    errors = dict(zip(possible, measured["error"], strict=True))
    by_row = [failed.get(run) or errors[index] for index, (run, *_) in enumerate(wanted)]
    return table.assign(error=pd.Series(by_row, dtype="string"))


def _sweep(
    job: Callable[..., Any], points: list[dict[str, Any]], options: Mapping[str, Any]
) -> pd.DataFrame:
    """A row for each point. Two may be equal: in a very short run, two switches are one."""
    keys = list(map(JobKeys(job).key, points))
    distinct = dict(zip(keys, points, strict=True))
    # A point has the digests of its data and weights, wherever their files are.
    swept, _ = run_sweep(job, list(distinct.values()), watch_files=False, **options)
    return swept.table.set_axis(list(distinct)).loc[keys]


def _summarise(table: pd.DataFrame) -> pd.DataFrame:
    keys = ["task", "model", "analysis", "target", "metric"]
    rows = [
        (*key, *mean_and_interval(each["score"])) for key, each in table.groupby(keys, sort=False)
    ]
    return pd.DataFrame(rows, columns=[*keys, "mean", "low", "high", "n_seeds"])


def _listed(recipes: Mapping[_Run, Recipe]) -> pd.DataFrame:
    def text(options: Mapping[str, Any]) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in options.items())

    rows = [
        (
            run.task,
            text(each.task_options),
            run.model,
            text(each.model_options),
            text(each.training),
        )
        for run, each in recipes.items()
        if run.seed == 0
    ]
    return pd.DataFrame(rows, columns=["Task", "Its options", "Model", "Its size", "Training"])
