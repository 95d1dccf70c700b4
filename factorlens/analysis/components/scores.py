"""Fu et al.'s three scores: two components of the representation, and what they achieve."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from factorlens.analysis.answers import Answers, outcome_of
from factorlens.analysis.evaluate import episodes_seed
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import borrowed, predict
from factorlens.analysis.plan import usual_length
from factorlens.analysis.probing.data import ALL_FACTORS, Target
from factorlens.analysis.probing.probe import probe
from factorlens.analysis.probing.result import ProbeResult
from factorlens.analysis.result import Controls, Result, Row, choose_controls
from factorlens.analysis.scoring import measure
from factorlens.core.checks import check_name
from factorlens.core.defaults import usual_defaults
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import ABLATION_MODES, Model
from factorlens.core.randomness import derive_seed
from factorlens.core.task.base import Task, check_task
from factorlens.core.variables import Variable
from factorlens.report.labels import MODEL_ROW


@usual_defaults()
def in_weights_score(
    model: Model, task: Task, *, ablate_attention: bool | str = "zero", **options: Any
) -> ProbeResult:
    """How well an item's factors can be read from its own token, with attention ablated.

    It is a probe's mean accuracy over all item factors, on items that the probe never saw. Compare
    it with the `untrained` and `raw_input` controls, which are often high too.

    Args:
        model: The model.
        task: A task with categorical item factors.
        ablate_attention: `"zero"`, which the paper's definition implies, or `"identity"`, as in its
            appendix and the authors' code.
        **options: Those of `probe`, such as `sites`.
    """
    if ablate_attention is not True:
        check_name("ablation mode", ablate_attention, ABLATION_MODES)
    options["ablate_attention"] = ablate_attention
    result: ProbeResult = probe(model, task, ALL_FACTORS, **options)
    return result


@usual_defaults()
def in_context_score(
    model: Model, task: Task, target: Target | None = None, **options: Any
) -> ProbeResult:
    """How well the episode's hidden variable can be read at the query.

    Args:
        model: The model.
        task: The task.
        target: By default the task's first latent that is not opaque: in `hidden_factor`, `factor`.
        **options: Those of `probe`, such as `sites`.
    """
    if target is None:
        target = readable_latent(check_task(task)) or next(iter(task.latents), "")
    return probe(model, task, target, **options)


@usual_defaults()
def icl_score(
    model: Model,
    task: Task,
    *,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 2048,
    controls: Controls = True,
    seed: int = 0,
) -> Result:
    """The in-context learning score: accuracy with a context, less accuracy with none.

    Both are on the same queries. In a regression, it is how far the squared error drops, and
    for a sequence the KL. The model must accept an empty context, as causal ones do.

    Args:
        model: The model.
        task: The task.
        split: The episodes to score on.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: The number of episodes.
        controls: `False`, or some of `"reference"` and `"untrained"`.
        seed: Fixes the episodes, which are those of `evaluate`.
    """
    length = usual_length(check_task(task), n_context)
    chosen = choose_controls(controls, ("reference", "untrained"))
    episodes = task.sample(
        n_episodes, n_context=length, split=split, seed=episodes_seed(seed, length)
    )
    metric = "accuracy_gain" if task.y.metric == "accuracy" else f"{task.y.metric}_drop"

    def row(name: str, answer: Callable[[Episodes], Answers | None]) -> Row | None:
        without = answer(episodes.without_context())
        if without is None or (answers := answer(episodes)) is None:
            return None
        outcome = outcome_of(task, answers, episodes, unchanged=without)
        raw = float(outcome.scores.mean())
        return Row(name, *measure(metric, outcome), n_context=length, raw=raw)

    with borrowed(model, task):
        rows = [row(MODEL_ROW, lambda each: predict(model, task, each))]
        if "reference" in chosen and (best := row("reference", task.reference)):
            rows.append(replace(best, label=task.reference_name))
        fresh = model.untrained(derive_seed(seed, "untrained")) if "untrained" in chosen else None
        if fresh is not None:
            with borrowed(fresh):
                rows.append(row("untrained", lambda each: predict(fresh, task, each)))
    found = tuple(each for each in rows if each is not None)
    return Result(
        analysis="icl_score",
        target="y",
        split=split,
        metric=metric,
        origin=origin_of(model, seed),
        _rows=found,
    )


def readable_latent(task: Task) -> str | None:
    names = (name for name, each in task.latents.items() if isinstance(each, Variable))
    return None if task.why_no_latents else next(names, None)
