"""Does an explicit model fail at inferring the latent, or at using it?"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from factorlens.analysis.engine.scorers import standard_score
from factorlens.analysis.evaluate import episodes_seed, evaluate
from factorlens.core.checks import check_count, check_name, check_positive
from factorlens.core.episodes import length_range
from factorlens.core.storage import PathLike
from factorlens.core.task import SPLITS, Task, check_task, sample_with_answers
from factorlens.experiments.jobs import parts_of
from factorlens.experiments.slurm import Slurm
from factorlens.experiments.sweep import MOST_SEEDS, mean_and_interval, sweep
from factorlens.models.catalog import make_model
from factorlens.models.native.model import HookedModel, UnavailableVariantError
from factorlens.report.plots import plot_comparison
from factorlens.report.text import ShownAsTable, format_interval, format_score, metric_label
from factorlens.training.train import train

_KINDS = ("explicit_mlp", "explicit_transformer")
_VARIANTS: dict[str, dict[str, Any]] = {
    "model": {},
    "known_decoder": {},
    "known_latent": {"known_latent": True},
    "auxiliary": {"auxiliary_weight": 1.0},
}
_BASELINES = ("reference", "true_latent", "context_free")
_N_EPISODES, _N_QUERY = 2048, 8
_NEGLIGIBLE = 0.002  # of the way from the best error to the context-free one
_SHARE_TO_BLAME = 0.25


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(ShownAsTable):
    """The result of `diagnose`. A finding is `None` if seeds disagree or nothing could show it.

    Attributes:
        fails: Whether the model's error is clearly above the best that is known.
        fails_at_inferring: Whether much of that excess is left when the decoder is given.
        fails_at_using: Whether much of it is left when the latent is given.
        verdict: The findings in a few sentences.
        split: The data that the scores are on.
        metric: `"mse"`, or the name of an accuracy.
        table: A row for each seed, with the score of each variant and baseline.
        unavailable: The variants that the task does not allow, with the reasons.
    """

    fails: bool | None
    fails_at_inferring: bool | None
    fails_at_using: bool | None
    verdict: str
    split: str
    metric: str
    table: pd.DataFrame
    unavailable: Mapping[str, str]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Each variant's score, with a dot for each seed."""
        scores = self.table.drop(columns="seed")
        lines = {name: scores[name].mean() for name in _BASELINES if name in scores}
        bars = {name: scores[name].tolist() for name in _VARIANTS if name in scores}
        return plot_comparison(bars, self.metric, lines=lines, ax=ax)

    def _readable(self) -> pd.DataFrame:
        rows = []
        for name, scores in self.table.drop(columns="seed").items():
            mean, low, high, n_seeds = mean_and_interval(scores)
            interval = format_interval(low, high, self.metric) if n_seeds > 1 else ""
            rows.append((str(name).replace("_", " "), format_score(mean, self.metric), interval))
        heading = f"{metric_label(self.metric)} ({self.split})"
        return pd.DataFrame(rows, columns=["", heading, "95% interval over seeds"])

    def _headline(self) -> str:
        return self.verdict


@parts_of.register
def _(found: Diagnosis) -> Mapping[str, object]:
    findings = ("fails", "fails_at_inferring", "fails_at_using")
    means = found.table.drop(columns="seed").mean()
    return {**{name: getattr(found, name) for name in findings}, **dict(means)}


def diagnose(
    task: Task,
    *,
    kind: str = "explicit_mlp",
    split: str | None = None,
    seeds: int = 3,
    tolerance: float = 0.25,
    model_options: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    workers: int | None = None,
    slurm: Slurm = False,
    accept_old: bool = False,
    progress: bool = True,
    **training: Any,
) -> Diagnosis:
    """Train an explicit model beside its variants, and see which help removes its error.

    With the true g as its decoder a model only has to infer the latent, and with the true latent
    it only has to use it. All variants get the same episodes and the same number of steps.

    Args:
        task: The task.
        kind: `"explicit_mlp"` or `"explicit_transformer"`.
        split: The episodes to score on. By default `"ood"` if there are any, or else `"test"`.
        seeds: The number of seeds.
        tolerance: The model fails if its error exceeds the best by more than this share of it, or
            of the way from it to the context-free error.
        model_options: Options of `make_model`, such as `size`.
        out: A folder that keeps the runs, and resumes them.
        workers: As in `sweep`.
        slurm: As in `sweep`.
        accept_old: As in `sweep`.
        progress: Show a progress bar.
        **training: Options of `train`, such as `steps`.
    """
    check_name("explicit model", kind, _KINDS)
    check_count("seeds", seeds, at_most=MOST_SEEDS)
    if reason := check_task(task).why_no_g:
        raise ValueError(f"diagnose needs {type(task).__name__}'s g, but {reason}.")
    split = split or ("ood" if task.has_ood_split else "test")
    check_name("split", split, SPLITS)
    check_positive("tolerance", tolerance, or_zero=True)
    options = dict(model_options or {})
    if taken := {*options, *training} & {"seed", "known_latent", "auxiliary_weight"}:
        raise ValueError(f"diagnose sets {min(taken)} itself. Leave it out.")
    lengths = training.get("n_context")
    n_context = length_range(
        task.n_context if lengths is None or callable(lengths) else lengths
    ).middle
    task.sample(1, n_context=n_context, split=split, seed=0)  # a bad split fails before training
    unavailable = {}
    for variant in _VARIANTS:
        try:
            _make_variant(task, kind, variant, 0, options)
        except UnavailableVariantError as error:
            unavailable[variant] = str(error)
    if "known_latent" in unavailable:
        raise ValueError(f"diagnose cannot run: {unavailable['known_latent']}")

    variants = [variant for variant in _VARIANTS if variant not in unavailable]
    bound: dict[str, Any] = {"task": task, "kind": kind, "options": options, "training": training}
    job = partial(_train_and_score, **bound, split=split, n_context=n_context)
    grid = {"variant": variants, "seed": range(seeds)}
    swept = sweep(
        job, grid, out=out, workers=workers, slurm=slurm, accept_old=accept_old, progress=progress
    )
    if len(failed := swept.failures):
        variant, cause = failed.iloc[0][["variant", "error"]]
        kind_of_error = FileExistsError if cause.startswith("FileExistsError") else RuntimeError
        raise kind_of_error(f"The {variant} run failed. {cause}")
    scores = swept.table.pivot_table(index="seed", columns="variant", values="score")[variants]
    baselines = swept.table[swept.table["variant"] == "model"].set_index("seed")
    table = scores.join(baselines.filter(_BASELINES)).rename_axis(columns=None).reset_index()
    return judge(table, _metric(task), split, tolerance, unavailable)


def judge(
    table: pd.DataFrame, metric: str, split: str, tolerance: float, unavailable: Mapping[str, str]
) -> Diagnosis:
    """The findings that a table of scores supports."""
    errors = table if metric == "mse" else 1 - table
    # A classical baseline may be worse than a model that only has to infer, or than no context.
    rivals = ["reference", "known_decoder", "context_free"]
    best = errors.filter(rivals if "reference" in errors else ["true_latent"]).min(axis=1)
    excess, attainable = errors["model"] - best, errors["context_free"] - best
    is_large = (excess > tolerance * best) | (excess > tolerance * attainable)
    fails = _agreed(is_large & (excess > _NEGLIGIBLE * attainable))
    left_when_told = errors["known_latent"] - errors["true_latent"]
    left_with_decoder = (
        errors["known_decoder"] - best if "known_decoder" in errors else excess - left_when_told
    )
    inferring, using = (
        fails and _agreed(left >= _SHARE_TO_BLAME * excess)
        for left in (left_with_decoder, left_when_told)
    )
    verdict = f"On {split} data {_finding(fails, inferring, using)}"
    if fails and "known_decoder" not in errors:
        verdict += " With no known decoder, whatever the true latent removes counts as inference."
    if inferring and "reference" not in errors:
        verdict += " With no reference predictor, that includes what no context can reveal."
    return Diagnosis(fails, inferring, using, verdict, split, metric, table, dict(unavailable))


def _agreed(by_seed: "pd.Series[bool]") -> bool | None:
    return bool(by_seed.iloc[0]) if by_seed.nunique() == 1 else None


def _finding(fails: bool | None, inferring: bool | None, using: bool | None) -> str:
    if fails is None:
        return "the model fails with some seeds and not with others."
    if not fails:
        return "the model is close to the best that is known, so it fails at neither."
    if inferring is False and using is False:
        return "the model fails, but learns each of inferring and using the latent on its own."
    words = {True: "fails", False: "does not fail", None: "fails with only some seeds"}
    return f"the model {words[inferring]} at inferring the latent, and {words[using]} at using it."


def _metric(task: Task) -> str:
    """A task's own score counts only if its direction is known."""
    return task.metric if task.metric and task.metric.endswith("accuracy") else task.y.metric


def _make_variant(
    task: Task, kind: str, variant: str, seed: int, options: Mapping[str, Any]
) -> HookedModel:
    if variant == "known_decoder":
        encoder = {name: value for name, value in options.items() if "predictor" not in name}
        return make_model(variant, task, seed=seed, **encoder)
    return make_model(kind, task, seed=seed, **options, **_VARIANTS[variant])


def _train_and_score(
    variant: str,
    seed: int,
    out: Path,
    task: Task,
    kind: str,
    options: Mapping[str, Any],
    training: Mapping[str, Any],
    split: str,
    n_context: int,
) -> dict[str, float]:
    model = _make_variant(task, kind, variant, seed, options)
    train(model, task, seed=seed, out=out, progress=False, **training)
    data: dict[str, Any] = {"split": split, "n_context": n_context, "seed": seed}
    data |= {"n_episodes": _N_EPISODES, "n_query": _N_QUERY, "context_lengths": []}
    result = evaluate(model, task, metric=_metric(task), controls=variant == "model", **data)
    scores = {"score": result.score, **result.controls}
    if variant == "model":
        same = episodes_seed(seed, n_context)
        episodes, answers = sample_with_answers(task, _N_EPISODES, n_context, _N_QUERY, split, same)
        score = task.score if result.metric == task.metric else partial(standard_score, task)
        scores["true_latent"] = float(score(task.y.encode(answers), episodes).mean())
    return scores
