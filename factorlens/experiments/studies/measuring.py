"""The jobs of a study: training a model, and measuring it for a row of the study's table."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from factorlens.analysis.audit.audit import audit
from factorlens.analysis.audit.result import FINDINGS
from factorlens.analysis.components import in_context_score, in_weights_score
from factorlens.analysis.das.das import das
from factorlens.analysis.das.subspace import DASResult
from factorlens.analysis.engine.result import Result
from factorlens.analysis.erase import erase
from factorlens.analysis.evaluate import evaluate, icl_score
from factorlens.analysis.probing.probe import probe
from factorlens.core.episodes import length_range
from factorlens.core.migrations import old_key
from factorlens.core.registry import make_task
from factorlens.core.site import Site
from factorlens.core.storage import PathLike
from factorlens.core.task import Task
from factorlens.experiments.construction_check import printed_formulas
from factorlens.experiments.jobs import key_of
from factorlens.experiments.studies.study import Options
from factorlens.loading import load
from factorlens.models.catalog import make_model
from factorlens.models.native.model import HookedModel
from factorlens.report.text import MODEL_ROW
from factorlens.training.run import Snapshots
from factorlens.training.sources import file_digest, is_accepting
from factorlens.training.train import pick_device, train

RANDOM_ERASURES = ("shuffled_labels", "random_subspace")
ON_FIXED = "icl_on_D_fix"
"""The in-context learning score with the fixed mapping, where all others have random ones."""

_AUTHORS_LAYER = 2
_PROBED_ITEMS, _ERASED_EPISODES = 5120, 2048
# Fu et al.'s scores, with their options and controls.
_SCORES: dict[str, tuple[Any, dict[str, Any], Sequence[str]]] = {
    "in_weights": (in_weights_score, {"ablate_attention": "identity"}, ("raw_input", "constant")),
    "in_context": (in_context_score, {"n_episodes": 2048}, ("bayes", "constant")),
    "icl": (icl_score, {"n_episodes": 4096}, ("reference",)),
}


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


def train_job(*, recipe: Recipe, seed: int, out: Path) -> dict[str, Any]:
    task = recipe.make_task()
    model = make_model(recipe.kind, task, seed=seed, **recipe.model_options)
    folder, start = recipe.folder(out.parent, seed), time.monotonic()
    if not recipe.training:
        model.save(folder, overwrite=True)
        return {}
    run = train(model, task, seed=seed, out=folder, progress=False, **recipe.training)
    minutes = (time.monotonic() - start) / 60
    return {"steps": run.settings.steps, "minutes": minutes, "device": model.device.type}


def measure_job(
    recipe: Recipe, seed: int, analysis: str, target: str, options: Options, weights: str, out: Path
) -> dict[str, Any]:
    """`weights` is the run's checksum, so that a model that is trained anew is measured anew."""
    folder = recipe.folder(out.parent, seed)
    model = load(folder, task=recipe.make_task(), accept_old=is_accepting()).to(pick_device(None))
    task, options = model.task, dict(options)  # it has the run's own image encoder
    if changes := options.pop("task_options", None):
        task = task.replace(**changes)
    if analysis == "audit":
        found = audit(model, task, target, maps=False, progress=False, seed=seed, **options)
        verdict = found.verdicts[target]
        return {
            "metric": "effect",  # how far the answers follow the latent
            **dict(zip(("score", "low", "high"), verdict.response or [None] * 3, strict=True)),
            "mechanism": str(verdict.mechanism),
            "site": ", ".join(map(str, verdict.sites)),
            **{name: getattr(verdict, name) for name in FINDINGS},
        }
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
        **dict(zip(("score", "low", "high"), (result.score, *result.interval), strict=True)),
        **result.controls,
        **({"effect": result.effect} if isinstance(result, DASResult) else {}),
        **({} if result.site is None else {"site": result.site.hook}),
        **_by_layer(result),
        **further,
    }


def measure_scores(
    model: HookedModel,
    task: Task,
    target: str,
    folder: Path,
    seed: int,
    probed_layer: int = _AUTHORS_LAYER,
) -> tuple[Result, dict[str, float]]:
    """Fu et al.'s: the last model's result, and columns along steps, layers or examples."""
    if target == "accuracy":
        return _by_examples(model, task, seed)
    if target == "erased":
        return _erased(model, task, probed_layer, seed)
    if target == ON_FIXED:
        task, target = task.replace(test_fixed_fraction=1), "icl"
    score, options, controls = _SCORES[target]
    options = {"n_episodes": _PROBED_ITEMS // length_range(task.n_context).middle} | options
    options["seed"] = seed
    sites = {"sites": f"blocks.{probed_layer}.hook_resid_post"} if target == "in_weights" else {}
    *earlier, last = snapshots = Snapshots(model.task, folder)
    results: dict[int, Result] = {
        step: score(snapshots[step].to(model.device), task, controls=False, **options, **sites)
        for step in earlier
    }
    results[last] = final = score(model, task, controls=controls, **options, **sites)
    curve = np.array([(result.score, *result.interval) for result in results.values()])
    columns = {f"step_{step}": result.score for step, result in results.items()}
    columns |= _statistic("change", _last_less_first(curve)) | _statistic("mean", curve.mean(0))
    if _by_layer(final):
        swept = score(model, task, controls=False, **options) if sites else final
        layers = _models_rows(swept)[["score", "low", "high"]].to_numpy(float)
        columns |= _by_layer(swept) | _statistic("trend", _last_less_first(layers))
    if target == "icl":  # on the same episodes
        answered = evaluate(model, task, context_lengths=[], controls=False, **options)
        columns |= _statistic("accuracy", [answered.score, *answered.interval])
    if (switch := task.options.get("fixed_until")) is not None:
        columns["switch"] = switch
    return final, columns


def _erased(
    model: HookedModel, task: Task, probed: int, seed: int
) -> tuple[Result, dict[str, float]]:
    """Accuracy without the factors in any item's token, the query's too, a layer at a time."""
    items = tuple(range(0, 2 * length_range(task.n_context).middle + 1, 2))
    results, columns = [], {}
    for layer in range(model.cfg.n_layers):
        site = Site(f"blocks.{layer}.hook_resid_post", items)
        result = erase(model, task, "factors", sites=site, n_episodes=_ERASED_EPISODES, seed=seed)
        columns[f"layer_{layer}"] = result.score
        columns |= {f"{name}_layer_{layer}": result.controls[name] for name in RANDOM_ERASURES}
        results.append(result)
    result = results[probed]
    columns["harm"] = min(result.controls[name] for name in RANDOM_ERASURES) - result.score
    return result, columns | {"rank": result.rank, "probe_after": result.probe_after.score}


def _by_examples(model: HookedModel, task: Task, seed: int) -> tuple[Result, dict[str, float]]:
    longest = model.cfg.max_context or 0
    lengths = [n for n in (0, 1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 40) if n <= longest]
    result = evaluate(model, task, context_lengths=lengths, controls="reference", seed=seed)
    columns = {}
    for control, n, score in result.to_frame()[["control", "n_context", "score"]].to_numpy():
        columns[f"examples_{n}" if control == MODEL_ROW else f"Bayes_examples_{n}"] = score
    sizes = [variable.width for variable in task.factors.values()]
    formula = dict(printed_formulas(sizes, longest).get("accuracy", {}))
    return result, columns | {f"formula_examples_{n}": formula[n] for n in lengths if n in formula}


def _models_rows(result: Result) -> pd.DataFrame:
    return result.to_frame().query(f"control == {MODEL_ROW!r}")


def _by_layer(result: Result) -> dict[str, float]:
    rows = _models_rows(result).dropna(subset="layer")
    return {f"layer_{n}": score for n, score in zip(rows["layer"], rows["score"], strict=True)}


def _last_less_first(scores: Float[np.ndarray, "n score_low_high"]) -> list[float]:
    """With an interval that takes the two errors to be independent."""
    change = scores[-1, 0] - scores[0, 0]
    margin = np.hypot(*(scores[:, 2] - scores[:, 1])[[-1, 0]]) / 2
    return [change, change - margin, change + margin]


def _statistic(name: str, estimate: Iterable[float]) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))
