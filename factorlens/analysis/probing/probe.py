"""Is a variable decodable from the activations?"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, overload

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from factorlens.analysis.engine.class_ids import variable_of
from factorlens.analysis.engine.hooks import borrowed, checked_sites, placed
from factorlens.analysis.engine.metrics import Metric, MetricOption
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.result import Controls, origin_of
from factorlens.analysis.engine.runner import BATCH_SIZE
from factorlens.analysis.engine.scan import choose_controls
from factorlens.analysis.engine.splitting import as_labels, as_tensor, number_groups, split_groups
from factorlens.analysis.probing.data import (
    ProbeData,
    Target,
    ablation_mode,
    as_target,
    check_per_position,
    find_target,
)
from factorlens.analysis.probing.fitting import Prober, Question
from factorlens.analysis.probing.result import Probe, ProbeResult, target_name
from factorlens.analysis.probing.sequences import has_enough_prefixes, holds_out_prefixes
from factorlens.analysis.probing.sweep import Aim, ProbeSweep
from factorlens.analysis.readouts.principal_axes import MatrixView
from factorlens.analysis.readouts.readout import check_estimator
from factorlens.core.algorithms import Algorithm
from factorlens.core.batch import NoSuchRoleError
from factorlens.core.checks import check_count, check_finite, check_memory, listed
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import (
    ALL_TOKENS,
    AnySite,
    Sites,
    at_position,
)
from factorlens.core.task import Task
from factorlens.report.text import MODEL_ROW

_FEWEST_EPISODES, _MOST_EPISODES = 256, 4096
_SAMPLES, _SAMPLES_OF_A_BELIEF = 2, 8  # for each episode asked for; prefixes repeat
_TENSOR_CONTROLS = ("shuffled_labels", "constant")
_CONTROLS = ("bayes", "untrained", "raw_input", "next_token", *_TENSOR_CONTROLS)


@overload
def probe(  # type: ignore[overload-overlap]  # a string is a sequence of strings
    model: Model,
    task: Task,
    target: Target,
    *,
    algorithm: Algorithm | str | None = None,
    sites: Sites = None,
    per_position: bool | None = None,
    ablate_attention: bool | str = False,
    estimator: Any = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int | None = None,
    metric: MetricOption | None = None,
    select_by: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
    hold_out_prefixes: bool | None = None,
) -> ProbeResult: ...


@overload
def probe(
    model: Model,
    task: Task,
    target: Sequence[Target],
    *,
    algorithm: Algorithm | str | None = None,
    sites: Sites = None,
    per_position: bool | None = None,
    ablate_attention: bool | str = False,
    estimator: Any = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int | None = None,
    metric: MetricOption | None = None,
    select_by: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
    hold_out_prefixes: bool | None = None,
) -> dict[str, ProbeResult]: ...


@usual_defaults()
def probe(
    model: Model,
    task: Task,
    target: Target | Sequence[Target],
    *,
    algorithm: Algorithm | str | None = None,
    sites: Sites = None,
    per_position: bool | None = None,
    ablate_attention: bool | str = False,
    estimator: Any = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int | None = None,
    metric: MetricOption | None = None,
    select_by: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
    hold_out_prefixes: bool | None = None,
) -> ProbeResult | dict[str, ProbeResult]:
    """Decode a variable at each site, pick the best on validation data, and score on test data.

    Args:
        model: The model.
        task: The task.
        target: A latent (`"w"`), a component (`"w[0]"`), an item factor, `"factors"` for all of
            those, or a function from episodes to one row each. A function's floats are regressed
            and its integers classified. A sequence's `"belief"` has a sample for each position. A
            list or tuple of targets gives a dict of results by name. They share the passes over
            the episodes, and each is what it would be alone.
        algorithm: An `Algorithm`, or the name of one of the task's. `target` then names one of its
            variables.
        sites: One site or hook name, or a list to sweep. By default, the residual stream at every
            layer and the bottleneck. For an item factor, a bare hook name means the x tokens, and
            for a belief all tokens.
        per_position: Whether a function's result has a second axis with an entry for each of the
            site's positions, or for each example. It is needed where the shapes allow both.
        ablate_attention: `True` or `"zero"` removes attention's output. `"identity"` passes its
            normalised input through.
        estimator: Any scikit-learn estimator. It is cloned, and gets standardised activations. By
            default, ridge or logistic regression with the penalty chosen on validation data.
        split: The episodes to score on.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: Episodes to fit on; validation and test take half as many each. By default
            4,096, and down to 256 for sites with many positions.
        metric: `"r2"` (the default), `"mse"` or `"mae"`; for classes, `"accuracy"`; or a function
            of `(predictions, targets)`.
        select_by: The metric by which the site is chosen, if not the default one. A function's
            higher values are better.
        controls: `False`, or some of `"bayes"`, `"untrained"`, `"raw_input"`,
            `"shuffled_labels"` and `"constant"` and, for a belief, `"next_token"`, which is a probe
            of the exact next-token probabilities.
        seed: Fixes the episodes and the controls.
        hold_out_prefixes: On a sequence task, the probe is scored only on prefixes that it was
            neither fitted nor chosen on. `False` scores on all, as Shai et al. do, and so rewards
            a probe that memorises them.
    """
    if isinstance(target, Sequence) and not isinstance(target, str):
        targets, is_several = _by_name(listed("target", target)), True
    else:
        targets, is_several = {target_name(target): target}, False
    if algorithm is not None:
        targets = {n: as_target(algorithm, task, each, n_context) for n, each in targets.items()}
    with borrowed(model):
        chosen = None if sites is None else checked_sites(model, sites)
    results = probe_each(
        model,
        Plan.of(task, split, n_context, _MOST_EPISODES if n_episodes is None else n_episodes, seed),
        {name: (each, chosen) for name, each in targets.items()},
        fewer_for_many_positions=n_episodes is None,
        needs_every_site=True,
        per_position=per_position,
        ablate_attention=ablate_attention,
        estimator=estimator,
        metric=metric,
        select_by=select_by,
        controls=controls,
        hold_out_prefixes=hold_out_prefixes,
    )
    return results if is_several else next(iter(results.values()))


def probe_each(
    model: Model,
    plan: Plan,
    targets: Mapping[str, tuple[Target, Sequence[AnySite] | None]],
    *,
    fewer_for_many_positions: bool = False,
    needs_every_site: bool = False,
    per_position: bool | None = None,
    ablate_attention: bool | str = False,
    estimator: Any = None,
    metric: MetricOption | None = None,
    select_by: MetricOption | None = None,
    controls: Controls,
    hold_out_prefixes: bool | None = None,
) -> dict[str, ProbeResult]:
    """`probe`, where each target has sites of its own.

    Unless it `needs_every_site`, those with too few prefixes to hold some out are left out.
    """
    task, ablation = plan.task, ablation_mode(ablate_attention)
    parts = {name: find_target(task, target) for name, (target, _) in targets.items()}
    check_per_position(per_position, list(parts.values()))
    hold_out_prefixes = holds_out_prefixes(task, hold_out_prefixes)
    chosen, prober = (
        choose_controls(controls, _CONTROLS),
        Prober(estimator, metric, plan.seed, select_by=select_by),
    )
    with borrowed(model, task):
        episodes = plan.trial()
        # A smaller draw is not the start of a larger one, so only equal sizes can share a pass.
        by_size: dict[int, list[Aim]] = defaultdict(list)
        for name, (target, sites) in targets.items():
            trial = ProbeData.of(task, target, episodes, per_position)
            aim = Aim(name, target, parts[name], sites_to_sweep(model, sites, trial), trial)
            variable = aim.variable([trial])
            check_estimator(estimator, variable)
            for each in (metric, select_by):
                Metric.of("probe", variable, each)
            most_positions = max(len(trial.items_at(model, site)) for site in aim.sites)
            size = check_count("n_episodes", plan.n_episodes)
            if fewer_for_many_positions:
                samples = size * (_SAMPLES_OF_A_BELIEF if trial.is_belief else _SAMPLES)
                size = min(max(samples // most_positions, _FEWEST_EPISODES), size)
            if hold_out_prefixes and not needs_every_site and not trial.is_item_factor:
                drawn = plan.sized(size).parts().map(Plan.sample)
                items = {site: trial.items_at(model, site) for site in aim.sites}
                left = [s for s in aim.sites if has_enough_prefixes(drawn, items[s], plan.seed)]
                aim = replace(aim, sites=left or aim.sites)  # with none, the sweep says why
            by_size[size].append(aim)
        sweeps = [
            ProbeSweep(
                model, aims, plan.sized(n).parts(), ablation, chosen, prober, hold_out_prefixes
            )
            for n, aims in by_size.items()
        ]
        for sweep in sweeps:
            sweep.check_room()
        results: dict[str, ProbeResult] = {}
        while sweeps:  # each is dropped, with its episodes, before the next is drawn
            results |= sweeps.pop(0).run()
    return {name: results[name] for name in targets}


@usual_defaults()
def probe_tensors(
    activations: Float[Tensor, "n *positions d"],
    labels: Shaped[Tensor, "n ..."],
    *,
    per_position: bool | None = None,
    groups: Any = None,
    estimator: Any = None,
    metric: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> ProbeResult:
    """Probe activations that you collected yourself. Other options are `probe`'s.

    60% of the groups are for fitting, 20% for validation and 20% for the score.

    Args:
        activations: `[n, d]`, or `[n, positions, d]` for several samples an episode.
        labels: Floats to regress, or integers to classify.
        per_position: Whether labels are `[n, positions, ...]`, or an episode's positions share
            one. It is needed where the shapes allow both.
        groups: A label for each row, such as its episode or item. No group is split across
            parts. Without it, rows are taken to be independent.
        controls: `False`, or some of `"shuffled_labels"` and `"constant"`.
    """
    given = as_tensor("activations", activations)
    features, labels = given.cpu(), as_labels("labels", labels)
    if not features.is_floating_point():  # such as counts, or whether each feature fired
        features = as_labels("activations", features).double()
    if features.ndim not in (2, 3) or len(features) != len(labels):
        raise ValueError(
            "activations must be [n, d] or [n, positions, d], with n rows of labels; got "
            f"{list(features.shape)} and {list(labels.shape)}."
        )
    if not all(chunk.isfinite().all() for chunk in features.split(BATCH_SIZE)):
        check_finite("activations", features)
    could_be = features.ndim == 3 and labels.shape[:2] == features.shape[:2]
    if (could_be and per_position is None) or (per_position and not could_be):
        raise ValueError(
            f"With activations {list(features.shape)} and labels {list(labels.shape)}, say whether "
            "each position has its own label: per_position=True needs labels [n, positions, ...]."
        )
    flat = features.flatten(0, -2)
    row_of = torch.arange(len(labels)).repeat_interleave(len(flat) // len(labels))
    group_of = number_groups(groups, len(labels))[row_of]
    label_of = labels.flatten(0, 1) if per_position else labels[row_of]
    variable = variable_of("labels", label_of)
    prober = Prober(estimator, metric, seed, one_sample=True)
    check_estimator(estimator, variable)
    reported = Metric.of("probe", variable, metric)
    chosen = choose_controls(controls, _TENSOR_CONTROLS)
    check_memory(
        f"Probing {len(flat):,} vectors of length {flat.shape[1]:,}",
        prober.working_bytes(len(flat), flat.shape[1], [variable]),
        "Pass fewer rows or positions.",
    )
    kept = split_groups(group_of, seed)
    rows = kept.map(lambda each: MatrixView(flat, each))
    question = Question(variable, kept.map(label_of.__getitem__), kept.map(group_of.__getitem__))
    (found,) = prober.decode(MODEL_ROW, rows, [question])
    pending = [found.row]
    if "shuffled_labels" in chosen:
        pending.append(prober.decode("shuffled_labels", rows, [prober.shuffled(question)])[0].row)
    if "constant" in chosen:
        pending.append(prober.constant(question))
    return ProbeResult(
        analysis="probe",
        target="labels",
        split="test",
        metric=reported.name,
        origin=origin_of(given, seed),
        _rows=tuple(row() for row in pending),
        _probes=(Probe(_readout=found.readout),),
    )


def _by_name(targets: Sequence[Target]) -> dict[str, Target]:
    if not targets:
        raise ValueError("The list of targets is empty. Name at least one.")
    named: dict[str, Target] = {}
    for target in targets:
        if named.setdefault(name := target_name(target), target) != target:
            raise ValueError(
                f"Two targets are both called {name!r}, and results are returned by name. Define "
                "each function with def, under a name of its own."
            )
    return named


def sites_to_sweep(model: Model, sites: Sites, trial: ProbeData) -> list[AnySite]:
    given = checked_sites(model, sites)
    if trial.per_item:
        role = "x" if trial.episodes.n_context else "query"
        if trial.is_belief:
            with suppress(NoSuchRoleError):  # a model of examples has tokens of other kinds too
                placed(model, [at_position(given[0], ALL_TOKENS)], trial.episodes)
                role = ALL_TOKENS
        given = [at_position(s, role) for s in given]
    if sites is not None:
        return placed(model, given, trial.episodes)
    swept = []
    for site in given:
        with suppress(NoSuchRoleError):  # a bottleneck has no item's token
            swept += placed(model, [site], trial.episodes)
    return swept or placed(model, given, trial.episodes)
