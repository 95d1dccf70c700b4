"""Function vectors (Todd et al. 2024): the summed mean outputs of the heads that carry a task."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.answers import units_of
from factorlens.analysis.attribution.residual_parts import head_outputs
from factorlens.analysis.judge import Judge
from factorlens.analysis.passes import borrowed, mean_vectors, overwrite, placed, shapes_at
from factorlens.analysis.rerunning.changes import Change, ChangedRows, gather
from factorlens.analysis.result import Controls, choose_controls
from factorlens.analysis.scoring import Estimate, Intervals, Metric, Outcome
from factorlens.analysis.vectors.result import FunctionVector, bare
from factorlens.analysis.vectors.trial import OTHER, Aim, BySite, ZeroShotTrial, plan_for
from factorlens.core.batch import Grades
from factorlens.core.checks import check_count
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator, usual_defaults
from factorlens.core.site import AnySite, Site, Sites, plain_sites
from factorlens.core.task import Task, own_prediction
from factorlens.core.variables import Categorical, Continuous

ByHead = Mapping[Site, Float[Tensor, " d"]]

_CONTROLS = ("ceiling", "random_heads", OTHER)
_HEADS = re.compile(r"blocks\.\d+\.attn\.hook_z")
_COUNTS = (1, 2, 3, 5, 7, 10, 14, 20, 30, 50, 100)
_MOST_OF_THE_HEADS = 0.25
_RANDOM_DRAWS = 64


@usual_defaults()
def function_vector(
    model: Model,
    task: Task,
    value: int | str,
    *,
    latent: str | None = None,
    n_heads: int | None = None,
    sites: Sites = None,
    mode: str = "add",
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 128,
    metric: Metric | None = None,
    select_by: Metric | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> FunctionVector:
    """Find the heads that carry one class of a latent, and try their sum with no examples.

    A head's indirect effect is the rise in the right answer's probability when its mean output is
    patched into a prompt with shuffled labels. The vector is the sum of the strongest heads' mean
    outputs, as they write them to the residual stream.

    Args:
        model: The model.
        task: The task. Its answers must be class labels or text.
        value: The class, such as a relation's name, or its number.
        latent: Whose class that is, if the task has several such latents.
        n_heads: How many heads to sum. By default it is chosen on validation data, with the site.
        sites: Where to apply the vector: one site or hook name, or a list to sweep. By default, the
            residual stream at every layer.
        mode: `"add"` adds the vector to the activation, and `"patch"` replaces that.
        split: The episodes to score on.
        n_context: The context length of the episodes that the vector is made from. By default the
            middle of the task's range, and for a language model at least 10 if those fit.
        n_episodes: Episodes to average over. The effects are measured on half as many, and
            validation and test take four times as many queries each.
        metric: As in `evaluate`. With `"first_token"`, the heads' effects are also those on the
            answer's first token, as in the paper.
        select_by: The metric by which the site and the number of heads are chosen.
        controls: `False`, or some of `"ceiling"` (the model with examples), `"random_heads"` (as
            many of the remaining heads) and `"other_vector"` (the same heads' means for another
            class). `"no_intervention"` is always reported.
        seed: Fixes the episodes and the controls.
    """
    plan = plan_for(model, task, split, n_context, n_episodes, seed)
    aim, chosen = Aim.of(task, value, latent), choose_controls(controls, _CONTROLS)
    if not isinstance(task.y, Categorical) or task.y.shape:
        raise ValueError(
            f"A head's effect is on one answer's probability, but this task's y is {task.y}. Use "
            "task_vector or patch."
        )
    if plan.n_context < 2:
        raise ValueError("Shuffling labels needs at least two examples. Raise n_context.")
    with borrowed(model, task):
        trial = ZeroShotTrial.of(model, aim, plan, sites, mode, metric, select_by)
        fit, swept = trial.plans.fit, plain_sites(trial.sites)
        examples = aim.episodes(fit)
        heads = _heads(model, examples)
        counts = _counts(n_heads, len(heads))
        means = _means(model, examples, heads)
        shuffled = _shuffled(aim.episodes(fit.apart("shuffled").sized(n_episodes // 2)), seed)
        effects = _effects(model, trial.sweep.judge, shuffled, means)
        ranked, outputs = list(effects), head_outputs(model, examples, means)

        def summed(own: ByHead, groups: Sequence[Sequence[Site]]) -> BySite:
            sums = [torch.stack([own[head] for head in group]).sum(0) for group in groups]
            return dict.fromkeys(swept, torch.stack(sums).float())

        count, best = _choose(trial, {n: summed(outputs, [ranked[:n]]) for n in counts})
        top, others = ranked[:count], dict[str, BySite]()
        if "random_heads" in chosen and len(rest := ranked[count:]) >= count:
            generator = seeded_generator(seed, "random_heads")
            orders = torch.rand(_RANDOM_DRAWS, len(rest), generator=generator).argsort().tolist()
            others["random_heads"] = summed(outputs, [[rest[n] for n in o[:count]] for o in orders])
        if other := aim.other(plan) if OTHER in chosen else None:
            own = other.episodes(fit)
            others[OTHER] = summed(head_outputs(model, own, _means(model, own, top)), [top])
        vectors = summed(outputs, [top])
        return FunctionVector(
            **trial.fields("function_vector", vectors, best, others, chosen, other, seed),
            heads=tuple(top),
            examples=bare(examples),
            shuffled=bare(shuffled),
            _effects={head: tuple(each) for head, each in effects.items()},
        )


def _heads(model: Model, episodes: Episodes) -> list[Site]:
    if check := getattr(model, "_check_head_outputs", None):  # a wrapped model's
        check()
    shapes = shapes_at(model, episodes, filter(_HEADS.fullmatch, model.hook_dict))
    if not shapes:
        raise ValueError(
            "No blocks.*.attn.hook_z runs in this model, so it has no heads to rank. Use "
            "task_vector, which needs none."
        )
    heads = (Site(hook, head=head) for hook, shape in shapes.items() for head in range(shape[2]))
    return plain_sites(placed(model, heads, episodes[:2]))


def _counts(n_heads: int | None, n_all: int) -> list[int]:
    if n_heads is not None:
        return [check_count("n_heads", n_heads, at_most=n_all)]
    return [
        count for count in _COUNTS if count <= max(2, _MOST_OF_THE_HEADS * n_all) and count <= n_all
    ]


def _means(model: Model, episodes: Episodes, heads: Sequence[Site]) -> ByHead:
    return {at: own.mean(0).float() for at, own in mean_vectors(model, episodes, heads).items()}


def _shuffled(episodes: Episodes, seed: int) -> Episodes:
    shape, generator = episodes.y_context.shape, seeded_generator(seed, "shuffled labels")
    order = torch.rand(shape, generator=generator).argsort(dim=1)
    return replace(episodes, y_context=episodes.y_context.gather(1, order))


def _effects(model: Model, judge: Judge, episodes: Episodes, means: ByHead) -> dict[Site, Estimate]:
    """The strongest first."""
    is_whole = judge.is_text and judge.metric != "first_token"

    def probability(rerun: ChangedRows) -> Float[Tensor, " batch"]:
        if is_whole:
            rows, change, reruns = rerun
            answers = reruns.unchanged
            if change:  # a probability needs none of the further passes that settle an accuracy
                hook = change.hook_for(rows)
                answers = reruns.run(
                    change.site, torch.arange(len(rows)), lambda _: hook, settle=False
                )
            return Grades.of(answers).log_prob_ended.exp()[:, 0]
        # A language model's predictions are log probabilities over its whole vocabulary already.
        answers = rerun.answers() if judge.is_text else rerun.answers().log_softmax(-1)
        return own_prediction(answers, episodes[rerun.rows]).exp()[:, 0]

    changes: dict[Site | None, Change | None] = {
        at: Change.always(at, overwrite(model, at, mean[None, None])) for at, mean in means.items()
    }
    changes[None], to_grade = None, episodes.y_query if is_whole else None
    found = gather(model, judge.task, episodes, changes, probability, to_grade=to_grade)
    intervals, groups, pending = Intervals(), units_of(judge.task, episodes), {}
    for head in means:
        rises = found[head] - found[None]
        outcome = Outcome(Continuous(), rises[:, None], rises, rises, groups)
        pending[head] = intervals.measure_later("mean", outcome)
    effects = {head: estimate() for head, estimate in pending.items()}
    return dict(sorted(effects.items(), key=lambda item: -item[1].score))


def _choose(
    trial: ZeroShotTrial, by_count: Mapping[int, BySite]
) -> tuple[int, tuple[AnySite, Mapping[AnySite, float]]]:
    """The best number of heads and site together; among equals, the fewest heads."""
    changes = {
        (count, site): trial.change(site, vectors)
        for count, vectors in by_count.items()
        for site in trial.sites
    }
    (count, site), scores = trial.sweep.choose(
        list(changes), lambda judge: judge.without_context(trial.model, trial.validation, changes)
    )
    return count, (site, {at: score for (n, at), score in scores.items() if n == count})
