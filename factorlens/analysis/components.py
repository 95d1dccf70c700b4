"""Fu et al.'s two components of the representation, and their scores over a training run."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from factorlens.analysis.evaluate import icl_score
from factorlens.analysis.probing.probe import ProbeResult, probe
from factorlens.analysis.probing.samples import ALL_FACTORS, Target
from factorlens.core.checks import check_count, check_name
from factorlens.core.protocol import ABLATION_MODES, Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.task import Task, check_task
from factorlens.core.variables import Variable
from factorlens.report.plots import plot_lines
from factorlens.report.text import SCORE_NAMES
from factorlens.training.run import Callback, Progress, Run


@usual_defaults()
def in_weights_score(
    model: Model, task: Task, *, ablate_attention: bool | str = "zero", **options: Any
) -> ProbeResult:
    """How well an item's factors can be read from its own token, with attention ablated.

    It is a probe's mean accuracy over all item factors, on items that the probe never saw. Compare
    it with the `untrained` and `raw_input` controls, which are often high too.

    Args:
        task: A task with categorical item factors.
        ablate_attention: `"zero"`, which the paper's definition implies, or `"identity"`, as in its
            appendix and the authors' code.
        **options: Those of `probe`, such as `sites`.
    """
    if ablate_attention is not True:
        check_name("ablation mode", ablate_attention, ABLATION_MODES)
    return probe(model, task, ALL_FACTORS, ablate_attention=ablate_attention, **options)


@usual_defaults()
def in_context_score(
    model: Model, task: Task, target: Target | None = None, **options: Any
) -> ProbeResult:
    """How well the episode's hidden variable can be read at the query.

    Args:
        target: By default the task's first latent that is not opaque: in `hidden_factor`, `factor`.
        **options: Those of `probe`, such as `sites`.
    """
    if target is None:
        target = _readable_latent(check_task(task)) or next(iter(task.latents), "")
    return probe(model, task, target, **options)


def track_scores(
    *,
    every: int = 500,
    task: Task | None = None,
    ablate_attention: str = "zero",
    n_context: int | None = None,
    n_episodes: int = 1024,
    seed: int = 0,
) -> Callback:
    """A callback for `train` that adds the three scores to the run's history.

    The columns are `in_weights`, `in_context` and `icl`. The two probes have their best layer
    there, chosen on validation data, and every layer under `in_weights/0` and so on. A task
    without item factors or without a latent to probe goes without that score.

    Args:
        every: Steps between measurements. The first and the last step always have one.
        task: The task to score on. By default, the one being trained on.
        ablate_attention: As in `in_weights_score`.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: Episodes for each score, of which the in-weights probe takes an eighth.
        seed: Fixes the episodes, which are the same at every step.
    """
    check_count("every", every)
    check_count("n_episodes", n_episodes, at_least=80)
    check_name("ablation mode", ablate_attention, ABLATION_MODES)
    if task is not None:
        check_task(task)

    def record_scores(progress: Progress) -> Mapping[str, float] | None:
        if progress.step % every and progress.step != progress.steps:
            return None
        model, on = progress.model, task or progress.task
        shared: dict[str, Any] = {"n_context": n_context, "controls": False, "seed": seed}
        results = {"icl": icl_score(model, on, n_episodes=n_episodes, **shared)}
        if on.factors:  # every x token is a sample
            results["in_weights"] = in_weights_score(
                model, on, ablate_attention=ablate_attention, n_episodes=n_episodes // 8, **shared
            )
        if _readable_latent(on):
            results["in_context"] = in_context_score(model, on, n_episodes=n_episodes, **shared)
        scores = {name: result.score for name, result in results.items()}
        for name, result in results.items():
            by_layer = result.to_frame().dropna(subset="layer").set_index("layer")["score"]
            scores |= {f"{name}/{layer}": score for layer, score in by_layer.items()}
        return scores

    return record_scores


def plot_scores(
    run: Run, ax: Axes | None = None, *, by: str = "step", step: int | None = None
) -> Axes:
    """Plot what `track_scores` recorded.

    Args:
        run: From `train`, or from `Run.load`.
        ax: Where to draw.
        by: `"step"` for the three scores over time, or `"layer"` for the two probes at one step.
        step: With `by="layer"`, which step. By default the last that has scores.
    """
    check_name("value of by", by, ("step", "layer"))
    if "icl" not in run.history:
        raise ValueError("This run has no scores. Train with callbacks=[fl.track_scores()].")
    scored = run.history.set_index("step").dropna(subset="icl")
    if by == "step":
        if step is not None:
            raise ValueError("step= picks the step for by='layer'. Pass that too, or leave it out.")
        lines = {label: [scored[name]] for name, label in SCORE_NAMES.items() if name in scored}
        return plot_lines(lines, "Step", "Score", ax=ax)
    step = scored.index[-1] if step is None else step
    if step not in scored.index:
        raise ValueError(f"There are no scores at step {step}, only at {scored.index.tolist()}.")
    lines = {}
    for name, label in SCORE_NAMES.items():
        own = scored.filter(regex=rf"^{name}/\d+$").loc[step]
        if len(own):
            lines[label] = [pd.Series(own.to_numpy(), [int(n.split("/")[1]) for n in own.index])]
    if not lines:
        raise ValueError("The task has no item factor and no latent, so no layer was probed.")
    return plot_lines(lines, "Layer", f"Score at step {step}", ax=ax)


def _readable_latent(task: Task) -> str | None:
    names = (name for name, each in task.latents.items() if isinstance(each, Variable))
    return None if task.why_no_latents else next(names, None)
