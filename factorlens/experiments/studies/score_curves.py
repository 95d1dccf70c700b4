"""What the studies of Fu et al. measure of a run: scores along steps, layers and examples."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from factorlens.analysis.components.scores import icl_score, in_context_score, in_weights_score
from factorlens.analysis.components.tracking import by_layer
from factorlens.analysis.evaluate import evaluate
from factorlens.analysis.interventions.erase import erase
from factorlens.analysis.plan import usual_length
from factorlens.analysis.probing.data import ALL_FACTORS
from factorlens.analysis.result import Result, Row
from factorlens.core.site import Site
from factorlens.core.task import Task
from factorlens.experiments.voting import printed_formulas
from factorlens.models.base import HookedModel
from factorlens.report.text import MODEL_ROW
from factorlens.training.run import Snapshots

_AUTHORS_LAYER = 2
_PROBED_ITEMS = 5120
_SCORES: dict[str, tuple[Any, dict[str, Any]]] = {
    "in_weights": (in_weights_score, {"ablate_attention": "identity"}),
    "in_context": (in_context_score, {"n_episodes": 2048}),
    "icl": (icl_score, {"n_episodes": 4096}),
}
_CONTROLS = {
    "in_weights": ("raw_input", "constant"),
    "in_context": ("bayes", "constant"),
    "icl": ("reference",),
}
_ERASED_EPISODES = 2048
RANDOM_ERASURES = ("shuffled_labels", "random_subspace")
ON_FIXED = "icl_on_D_fix"
"""The in-context learning score with the fixed mapping, where all others have random ones."""


def measure_scores(
    model: HookedModel,
    task: Task,
    target: str,
    folder: Path,
    seed: int,
    probed_layer: int = _AUTHORS_LAYER,
) -> tuple[Result, dict[str, float]]:
    """The last model's result, and further columns for the study's table."""
    if target == "accuracy":
        return _by_examples(model, task, seed)
    if target == "erased":
        return _erased(model, task, probed_layer, seed)
    if target == ON_FIXED:
        task, target = task.replace(test_fixed_fraction=1), "icl"
    score, options = _SCORES[target]
    options = {"n_episodes": _PROBED_ITEMS // usual_length(task, None)} | options
    if target == "in_weights":
        options["sites"] = _after_block(probed_layer)
    *earlier, last = snapshots = Snapshots(model.task, folder)
    results: dict[int, Result] = {
        step: score(snapshots[step].to(model.device), task, controls=False, seed=seed, **options)
        for step in earlier
    }
    results[last] = final = score(model, task, controls=_CONTROLS[target], seed=seed, **options)
    rows = [result._selected[MODEL_ROW] for result in results.values()]
    columns = {f"step_{step}": result.score for step, result in results.items()}
    columns |= _statistic("change", _difference(rows[-1], rows[0]))
    columns |= _statistic(
        "mean", np.mean([(r.score, r.low, r.high) for r in rows], axis=0).tolist()
    )
    if by_layer(swept := final):
        if "sites" in options:
            swept = score(model, task, controls=False, seed=seed, **options | {"sites": None})
        layers = [row for row in swept._rows if row.control == MODEL_ROW]
        columns |= {f"layer_{layer}": each for layer, each in by_layer(swept).items()}
        columns |= _statistic("trend", _difference(layers[-1], layers[0]))
    if target == "icl":  # on the same episodes
        answered = evaluate(model, task, context_lengths=[], controls=False, seed=seed, **options)
        columns |= _statistic("accuracy", [answered.score, *answered.interval])
    if (switch := task.options.get("fixed_until")) is not None:
        columns["switch"] = switch
    return final, columns


def _after_block(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"


def _erased(
    model: HookedModel, task: Task, probed_layer: int, seed: int
) -> tuple[Result, dict[str, float]]:
    """Accuracy without the factors in any item's token, the query's too, a layer at a time."""
    items = tuple(range(0, 2 * usual_length(task, None) + 1, 2))
    sites = [Site(_after_block(layer), items) for layer in range(model.cfg.n_layers)]
    results = [
        erase(model, task, ALL_FACTORS, sites=site, n_episodes=_ERASED_EPISODES, seed=seed)
        for site in sites
    ]
    columns = {}
    for layer, result in enumerate(results):
        columns[f"layer_{layer}"] = result.score
        columns |= {f"{name}_layer_{layer}": result.controls[name] for name in RANDOM_ERASURES}
    probed = results[probed_layer]
    columns["harm"] = min(probed.controls[name] for name in RANDOM_ERASURES) - probed.score
    return probed, columns | {"rank": probed.rank, "probe_after": probed.probe_after.score}


def _by_examples(model: HookedModel, task: Task, seed: int) -> tuple[Result, dict[str, float]]:
    longest = model.cfg.max_context or 0
    lengths = [n for n in (0, 1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 40) if n <= longest]
    result = evaluate(model, task, context_lengths=lengths, controls="reference", seed=seed)
    columns = {
        ("" if row.control == MODEL_ROW else "Bayes_") + f"examples_{row.n_context}": row.score
        for row in result._rows
    }
    sizes = [variable.width for variable in task.factors.values()]
    formula: Mapping[Any, float] = dict(printed_formulas(sizes, longest).get("accuracy", {}))
    return result, columns | {f"formula_examples_{n}": formula[n] for n in lengths if n in formula}


def _difference(after: Row, before: Row) -> list[float]:
    """With an interval that takes the two errors to be independent."""
    margin = float(np.hypot(after.high - after.low, before.high - before.low)) / 2
    change = after.score - before.score
    return [change, change - margin, change + margin]


def _statistic(name: str, estimate: list[float]) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))
