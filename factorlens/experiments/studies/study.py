"""What a study is made of, and the jobs that carry it out."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from factorlens.analysis.alignment.das import das
from factorlens.analysis.audit.audit import audit
from factorlens.analysis.audit.verdict import FINDINGS, Verdict
from factorlens.analysis.components.tracking import by_layer
from factorlens.analysis.evaluate import evaluate
from factorlens.analysis.probing.probe import probe
from factorlens.analysis.result import Result
from factorlens.core.registry import make_task
from factorlens.core.storage import PathLike
from factorlens.core.task import Task
from factorlens.experiments.studies.score_curves import measure_scores
from factorlens.experiments.sweeps.job_keys import key_of
from factorlens.experiments.sweeps.old_folders import old_key
from factorlens.loading import load
from factorlens.models.catalog import make_model
from factorlens.training.hardware import pick_device
from factorlens.training.resuming.accepting import is_accepting
from factorlens.training.resuming.files import file_digest
from factorlens.training.train import train

Options = Mapping[str, Any]

IN_DISTRIBUTION = "validation"
"""Fresh episodes of the training distribution, in every task. No study selects anything on it."""
OTHER_QUERIES = "das_other_queries"
"""DAS whose source has other queries than its base, so that a swap cannot carry the answer."""
DAS_PROTOCOLS = ("das", OTHER_QUERIES)


@dataclass(frozen=True)
class Recipe:
    """All that decides a trained model, apart from its seed. Studies share runs by it.

    Attributes:
        task_contents: The task's options, with the digest of any data in place of its path.
    """

    task: str
    task_options: Options = field(compare=False, metadata={"old_key": True})
    kind: str
    model_options: Options
    training: Options
    task_contents: Options = field(metadata={"old_key": False})

    def __str__(self) -> str:
        return f"{self.task}-{self.kind}"

    def folder(self, jobs_folder: Path, seed: int) -> Path:
        """Beside the jobs, and found from them, so that the whole output can be moved."""
        runs, start = jobs_folder.parent / "runs", f"{self}-seed{seed}-"
        own, old = runs / (start + key_of(self)), runs / (start + old_key(self))
        return old if old.exists() and not own.exists() else own

    def make_task(self) -> Task:
        task = make_task(self.task, **self.task_options)
        file = self.task_options.get("data")
        if file and data_digest(task, file) != self.task_contents["data"]:
            raise ValueError(f"{file} has changed since the study began. Run the study again.")
        return task


def data_digest(task: Task, file: PathLike) -> str | None:
    return task._data_digest() or file_digest(Path(file))


@dataclass(frozen=True)
class Setting:
    """One task as a preset trains and measures it.

    Attributes:
        task: Its registered name.
        seeds: How many seeds it gets, unless the user says.
        by_model: Changes for single models, to `model_options` or `training`.
        analyses: Options for each analysis, by its name, with any changes to the task under
            `task_options`.
        snapshots: How many to keep after the first, evenly spaced, for scores over time.
        on_request: Whether it runs only if the user names it.
        data_digest: Of the user's own copy of the data, if there is one.
    """

    task: str
    task_options: Options
    model_options: Options
    training: Options
    seeds: int
    by_model: Mapping[str, Options] = field(default_factory=dict)
    analyses: Mapping[str, Options] = field(default_factory=dict)
    snapshots: int = 0
    on_request: bool = False
    data_digest: str | None = None


class Variant(NamedTuple):
    """A model. `task_options` gives its changes to the task, for a run of so many steps."""

    kind: str
    options: Options
    task_options: Callable[[int], Options] | None = None
    trained: bool = True


class Lineup(NamedTuple):
    """Some models on one setting. A target is a split, a latent or a score, by the analysis."""

    setting: str
    models: Sequence[str]
    targets: Sequence[str]


class Rule(NamedTuple):
    """When a claim holds.

    Attributes:
        text: In words.
        effect: How far the models' scores, in the claim's order, lie on the claim's side of the
            line that the words draw. On the other side it is negative.
        smallest: The smallest effect of interest, in either direction.
        is_ratio: Whether both are the logarithms of ratios, and not differences of scores.
    """

    text: str
    effect: Callable[..., float]
    smallest: float
    is_ratio: bool = False


class Claim(NamedTuple):
    """One of a paper's statements.

    Attributes:
        statistic: The table's column that the rule is about.
        needs_learning: Whether it goes untested unless its models beat the context-free baseline.
    """

    text: str
    setting: str
    target: str
    models: Sequence[str]
    rule: Rule
    statistic: str = "score"
    needs_learning: bool = True


class Figure(NamedTuple):
    """With `along`, it has curves: over each `"step"`, `"layer"` or number of `"examples"`."""

    title: str
    analysis: str
    text: str
    comparisons: Sequence[Lineup]
    claims: Sequence[Claim]
    along: str | None = None


class Paper(NamedTuple):
    """A paper's experiments.

    Attributes:
        caveat: How our models differ from the published ones.
        presets: The settings by name, for each preset.
        published: Each model's published score, by setting, analysis and target.
    """

    title: str
    caveat: str
    variants: Mapping[str, Variant]
    presets: Mapping[str, Mapping[str, Setting]]
    figures: Mapping[str, Figure]
    published: Mapping[tuple[str, str, str], Mapping[str, float]]


def train_job(*, recipe: Recipe, seed: int, out: Path) -> dict[str, Any]:
    task = recipe.make_task()
    model = make_model(recipe.kind, task, seed=seed, **recipe.model_options)
    folder, start = recipe.folder(out.parent, seed), time.monotonic()
    if not recipe.training:
        model.save(folder, overwrite=True)
        return {}
    run = train(model, task, seed=seed, out=folder, progress=False, **recipe.training)
    return {
        "steps": run.settings.steps,
        "minutes": (time.monotonic() - start) / 60,
        "device": model.device.type,
    }


def measure_job(
    *,
    recipe: Recipe,
    seed: int,
    analysis: str,
    target: str,
    options: Options,
    weights: str,
    out: Path,
) -> dict[str, Any]:
    """`weights` is the run's checksum, so that a model that is trained anew is measured anew."""
    folder = recipe.folder(out.parent, seed)
    model = load(folder, task=recipe.make_task(), accept_old=is_accepting()).to(pick_device(None))
    task, options = model.task, dict(options)  # it has the run's own image encoder
    if changes := options.pop("task_options", None):
        task = task.replace(**changes)
    if analysis == "audit":
        found = audit(model, task, target, maps=False, progress=False, seed=seed, **options)
        return _columns_of(found.verdicts[target])
    result: Result
    further: dict[str, float] = {}
    if analysis == "scores":
        result, further = measure_scores(model, task, target, folder, seed, **options)
    elif analysis == "evaluate":
        result = evaluate(model, task, split=target, context_lengths=[], seed=seed, **options)
    else:
        sites = "hook_bottleneck" if "hook_bottleneck" in model.hook_dict else None
        analyse = probe if analysis == "probe" else das
        result = analyse(model, task, target, sites=sites, seed=seed, **options)
    return {
        "metric": result.metric,
        "score": result.score,
        **dict(zip(("low", "high"), result.interval, strict=True)),
        **result.controls,
        **({"effect": getattr(result, "effect", None)} if analysis in DAS_PROTOCOLS else {}),
        **({} if result.site is None else {"site": result.site.hook}),
        **{f"layer_{layer}": score for layer, score in by_layer(result).items()},
        **further,
    }


def _columns_of(verdict: Verdict) -> dict[str, Any]:
    """Its score is how far the answers follow the latent."""
    response = verdict.response or (None, None, None)
    return {
        "metric": "effect",
        **dict(zip(("score", "low", "high"), response, strict=True)),
        "mechanism": str(verdict.mechanism),
        "site": ", ".join(map(str, verdict.sites)),
        **{name: getattr(verdict, name) for name in FINDINGS},
    }
