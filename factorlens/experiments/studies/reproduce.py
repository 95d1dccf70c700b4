"""Rerunning a paper's experiments."""

import math
import os
import shlex
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, overload

import pandas as pd

from factorlens.core import __version__
from factorlens.core.checks import check_count, check_name, listed
from factorlens.core.registry import make_task
from factorlens.core.storage import MANIFEST, PathLike, tensors_checksum, write_file
from factorlens.experiments.slurm import Slurm
from factorlens.experiments.studies.fu import FU
from factorlens.experiments.studies.measuring import Recipe, data_digest, measure_job, train_job
from factorlens.experiments.studies.mittal import MITTAL
from factorlens.experiments.studies.report import write_study
from factorlens.experiments.studies.study import (
    FEWEST_SEEDS,
    IN_DISTRIBUTION,
    Figure,
    Paper,
    Setting,
    judge_claims,
)
from factorlens.experiments.sweep import MOST_SEEDS, Outcome, mean_and_interval, run_jobs
from factorlens.report.text import ShownAsTable, csv_bytes, text_table

_PAPERS = {"mittal": MITTAL, "fu": FU}
_NO_RESULT = dict.fromkeys(("metric", "score", "low", "high", "context_free"), math.nan)


class _Run(NamedTuple):
    task: str
    model: str
    seed: int


@dataclass(frozen=True, eq=False, repr=False)
class StudyResult(ShownAsTable):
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

    def _headline(self) -> str:
        return f"Report: {self.report}"

    def _readable(self) -> pd.DataFrame:
        return self.claims[["claim", "figure", "task", "target", "published", "ours", "outcome"]]

    def __repr__(self) -> str:
        # A Windows console in cp1252 cannot print the signs in the names of Fu et al.'s schedules.
        table = self._readable().replace({"∧": "&", "→": "->"}, regex=True)
        return f"{text_table(table)}\n\n{self._headline()}"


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
    studies = {}
    for author, paper in _PAPERS.items():
        studies[author] = paper.title, paper
        for number, figure in paper.figures.items():
            studies[f"{author}-{number}"] = figure.title, paper._replace(figures={number: figure})
    if name is None:
        return {study: title for study, (title, _) in studies.items()}
    check_name("study", name, studies)
    _, paper = studies[name]
    check_name("preset", preset, paper.presets)
    chosen = _choose_tasks(paper.figures, paper.presets[preset], tasks)
    with_data = [task for task in chosen if "data" in paper.presets[preset][task].task_options]
    if data is not None and not with_data:
        raise ValueError(f"The {preset} preset of {name} reads no data on {chosen}. Leave it out.")
    if data is not None and len(with_data) > 1:
        raise ValueError(f"data could be for any of {with_data}. Run those tasks one at a time.")
    if steps is not None:
        steps = check_count("steps", steps)
    if seeds is not None:
        check_count("seeds", seeds, at_most=MOST_SEEDS)
    settings = {task: _adjust(paper.presets[preset][task], data, steps) for task in chosen}
    measurements = _measurements(paper.figures, settings, seeds or FEWEST_SEEDS)
    recipes = {run: _recipe(paper, settings[run.task], run.model, steps) for run in measurements}

    root = Path(out).expanduser()
    run = partial(run_jobs, workers=workers, slurm=slurm, accept_old=accept_old, progress=progress)
    table = _train_and_measure(recipes, measurements, settings, root / "jobs", run)
    claims, summary = judge_claims(paper, table), _summarise(table)
    changed = [f"{n}-{unit}" for unit, n in (("seeds", seeds), ("steps", steps)) if n is not None]
    if data is not None:  # other data must not replace this report
        changed.append(f"data-{settings[with_data[0]].data_digest:.8}")
    folder = root / "-".join([name, preset, *changed])
    if tasks is not None:  # a part of a study must not replace the report of the whole
        folder = folder / "+".join(chosen)
    for stem, frame in (("table", table), ("summary", summary), ("claims", claims)):
        write_file(folder / f"{stem}.csv", csv_bytes(frame))
    options = {"--preset": preset, "--seeds": seeds, "--steps": steps, "--data": data}
    command = ["factorlens", "reproduce", name]
    command += [str(word) for pair in options.items() if pair[1] is not None for word in pair]
    command += [word for task in chosen if tasks is not None for word in ("--task", task)]
    footer = f"factorlens {__version__}. To make this page: {shlex.join(command)}"
    write_study(folder, paper, table, claims, _listed(recipes), footer)
    result = StudyResult(table, summary, claims, folder / "report.html")
    if len(failed := result.failures):
        first = failed.iloc[0]
        warnings.warn(
            f"{len(failed)} of {len(table)} results are missing; see .failures or the report. The "
            f"first is for {first['model']} on {first['task']}: {first['error']}",
            stacklevel=2,
        )
    return result


def _choose_tasks(
    figures: Mapping[str, Figure], preset: Mapping[str, Setting], tasks: str | Iterable[str] | None
) -> list[str]:
    offered = list(dict.fromkeys(c.setting for each in figures.values() for c in each.comparisons))
    if tasks is None:  # a figure that has no other task asks for one that is on request
        return [task for task in offered if not preset[task].on_request] or offered
    wanted = [tasks] if isinstance(tasks, str) else listed("tasks", tasks)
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
    fits = {
        name: {**options, "steps": min(options["steps"], steps)}
        for name, options in setting.analyses.items()
        if steps and "steps" in options
    }
    return replace(setting, analyses={**setting.analyses, **fits})


def _measurements(
    figures: Mapping[str, Figure], settings: Mapping[str, Setting], seeds: int
) -> dict[_Run, list[tuple[str, str]]]:
    """The analyses and targets of each run. Every claim needs to know if its models learned."""
    wanted: dict[_Run, list[tuple[str, str]]] = {}
    for figure in figures.values():
        for task, models, targets in figure.comparisons:
            for model, seed in product(models if task in settings else (), range(seeds)):
                own = wanted.setdefault(_Run(task, model, seed), [("evaluate", IN_DISTRIBUTION)])
                own += [each for t in targets if (each := (figure.analysis, t)) not in own]
    return wanted


def _recipe(paper: Paper, setting: Setting, model: str, steps: int | None) -> Recipe:
    variant, own = paper.variants[model], setting.by_model.get(model, {})
    training = {**setting.training, **own.get("training", {})} | ({"steps": steps} if steps else {})
    if setting.snapshots:
        training["keep"] = math.ceil(training["steps"] / setting.snapshots)
    options = {**setting.model_options, **own.get("model_options", {}), **variant.options}
    task_options = dict(setting.task_options)
    if variant.task_options:
        task_options |= variant.task_options(training["steps"])
    training = training if variant.trained else {}
    contents = task_options | ({"data": setting.data_digest} if setting.data_digest else {})
    return Recipe(setting.task, task_options, variant.kind, options, training, contents)


def _train_and_measure(
    recipes: Mapping[_Run, Recipe],
    measurements: Mapping[_Run, list[tuple[str, str]]],
    settings: Mapping[str, Setting],
    jobs: Path,
    run_all: Callable[..., list[Outcome]],
) -> pd.DataFrame:
    """A point has the digests of its data and weights, so the jobs' files need no watching."""

    def is_lost(point: Mapping[str, Any]) -> bool:
        return not (point["recipe"].folder(jobs, point["seed"]) / MANIFEST).is_file()

    # The longest runs go first, so that no worker is left alone with one at the end.
    runs = sorted(recipes, key=lambda run: -recipes[run].training.get("steps", 0))
    points = [{"recipe": recipes[run], "seed": run.seed} for run in runs]
    trained = run_all(train_job, points, jobs, watch_files=False, is_lost=is_lost)
    failed = {run: each for run, each in zip(runs, trained, strict=True) if each.error}
    for each in failed.values():
        if (error := str(each.error)).startswith("FileExistsError"):
            raise FileExistsError(error.partition(": ")[2])
    wanted = [(run, *each) for run, own in measurements.items() for each in own]
    points = [
        {"recipe": recipes[run], "seed": run.seed, "analysis": analysis, "target": target}
        | {"options": settings[run.task].analyses.get(analysis, {})}
        | {"weights": tensors_checksum(recipes[run].folder(jobs, run.seed))}
        for run, analysis, target in wanted
        if run not in failed
    ]
    measured = iter(run_all(measure_job, points, jobs, watch_files=False))
    outcomes = [failed.get(run) or next(measured) for run, _, _ in wanted]
    rows = [
        run._asdict() | {"analysis": analysis, "target": target, **_NO_RESULT, **each.measures}
        for (run, analysis, target), each in zip(wanted, outcomes, strict=True)
    ]
    return pd.DataFrame(rows).assign(error=pd.Series([e.error for e in outcomes], dtype="string"))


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
        (task, text(each.task_options), model, text(each.model_options), text(each.training))
        for (task, model, seed), each in recipes.items()
        if seed == 0
    ]
    return pd.DataFrame(rows, columns=["Task", "Its options", "Model", "Its size", "Training"])
