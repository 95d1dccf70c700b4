"""Fu et al.'s three scores: two components of the representation, and what they achieve."""

from dataclasses import replace
from typing import Any

from factorlens.analysis.evaluate import episodes_seed
from factorlens.analysis.judge import Judge
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import borrowed
from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.data import ALL_FACTORS, Target
from factorlens.analysis.probing.drawn_inputs import with_drawn_inputs
from factorlens.analysis.probing.probe import probe
from factorlens.analysis.probing.result import ProbeResult
from factorlens.analysis.result import Controls, Result, Row, choose_controls
from factorlens.analysis.scorers import scorer_for
from factorlens.analysis.scoring import Outcome, measure
from factorlens.core.checks import check_name
from factorlens.core.protocol import ABLATION_MODES, Model
from factorlens.core.randomness import derive_seed, usual_defaults
from factorlens.core.task import Task, check_task
from factorlens.core.variables import Variable
from factorlens.report.text import MODEL_ROW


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
    metric: str | None = None,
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
        metric: A language model's free answers count whole, unless this is `"first_token"`.
        controls: `False`, or some of `"reference"` and `"untrained"`.
        seed: Fixes the episodes, which are those of `evaluate`.
    """
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    chosen, length = choose_controls(controls, ("reference", "untrained")), plan.n_context
    drawn = replace(plan, seed=episodes_seed(seed, length))
    episodes = with_drawn_inputs(drawn, drawn.sample())
    gain = "accuracy_gain" if task.y.metric == "accuracy" else f"{task.y.metric}_drop"

    def row(name: str, outcome: Outcome | None, without: Outcome | None) -> Row | None:
        if outcome is None or without is None:
            return None
        estimate = measure(gain, replace(outcome, unchanged=without.scores))
        return Row(name, *estimate, n_context=length, raw=float(outcome.scores.mean()))

    def row_of(name: str, own: Model) -> Row | None:
        without = judge.without_context(own, episodes, {None: None})[None]
        return row(name, judge.unchanged(own, episodes), without)

    with borrowed(model, task):
        origin = origin_of(model, seed) | scorer_for(model, plan, metric).origin
        judge = Judge.of(model, plan, metric)
        rows = [row_of(MODEL_ROW, model)]
        if "reference" in chosen:
            sides = (
                judge.given(task._reference, e) for e in (episodes, episodes.without_context())
            )
            if best := row("reference", *sides):
                rows.append(replace(best, label=task._reference_name(episodes)))
        fresh = model.untrained(derive_seed(seed, "untrained")) if "untrained" in chosen else None
        if fresh is not None:
            with borrowed(fresh):
                rows.append(row_of("untrained", fresh))
    found = tuple(each for each in rows if each is not None)
    return Result(
        analysis="icl_score",
        target="y",
        split=split,
        metric=gain,
        origin=origin,
        _rows=found,
    )


def readable_latent(task: Task) -> str | None:
    names = (name for name, each in task.latents.items() if isinstance(each, Variable))
    return None if task.why_no_latents else next(names, None)
