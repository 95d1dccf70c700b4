"""Is a variable decodable from the activations?"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from factorlens.analysis.activations import Sites, Vectors, as_sites, borrowed, placed, usual_length
from factorlens.analysis.fitted_probe import Probe, ProbeResult, target_name
from factorlens.analysis.metrics import Metric, choose_metric, measure, metric_name, point_score
from factorlens.analysis.probe_data import ProbeData, Target, ablation_mode, find_target
from factorlens.analysis.readout import (
    Readout,
    Samples,
    check_estimator,
    constant_answer,
    fit_readout,
    sample_outcome,
)
from factorlens.analysis.result import Controls, Row, best_index, choose_controls, mark_selected
from factorlens.analysis.splitting import (
    Parts,
    Request,
    as_tensor,
    hold_out_items,
    number_groups,
    requests,
    split_groups,
)
from factorlens.core.checks import check_finite
from factorlens.core.protocol import Model, NoSuchRoleError
from factorlens.core.randomness import derive_seed, seeded_generator
from factorlens.core.site import Site
from factorlens.core.task import Task, check_task
from factorlens.core.variables import Variable, infer_variable
from factorlens.report.labels import MODEL_ROW

_TENSOR_CONTROLS = ("shuffled_labels", "constant")
_CONTROLS = ("bayes", "untrained", "raw_input", *_TENSOR_CONTROLS)


@dataclass
class _Prober:
    """Fits and scores readouts of one variable in one way."""

    variable: Variable
    estimator: Any
    metric: Metric | None
    seed: int

    def __post_init__(self) -> None:
        check_estimator(self.estimator, self.variable)
        self.reported = choose_metric("probe", self.variable, self.metric)

    def fit(self, control: str, samples: Parts[Samples]) -> tuple[Row, Readout]:
        if (samples.fit.labels == samples.fit.labels[0]).all():
            raise ValueError("The target never varies, so there is nothing to decode.")
        readout = fit_readout(
            self.variable, samples.fit, samples.validation, self.estimator, self.seed
        )
        default = str(choose_metric("probe", self.variable))
        row = Row(
            control,
            *measure(self.reported, readout.outcome(samples.test)),
            validation=point_score(default, readout.outcome(samples.validation)),
        )
        return row, readout

    def score(self, control: str, predictions: Float[Tensor, "n width"], test: Samples) -> Row:
        outcome = sample_outcome(self.variable, predictions, test)
        return Row(control, *measure(self.reported, outcome))

    def control(self, name: str, samples: Parts[Samples]) -> Row:
        """One of the controls that need nothing but the samples."""
        if name == "constant":
            answer = constant_answer(self.variable, samples.fit)
            return self.score(name, answer.expand(len(samples.test.labels), -1), samples.test)
        generator = seeded_generator(self.seed, name)

        def shuffled(part: Samples) -> Samples:
            order = torch.randperm(len(part.labels), generator=generator)
            return part._replace(labels=part.labels[order])

        return self.fit(name, samples.map(shuffled))[0]

    def result(
        self, target: str, split: str, rows: Sequence[Row], probes: Sequence[Probe]
    ) -> ProbeResult:
        return ProbeResult(
            analysis="probe",
            target=target,
            split=split,
            metric=metric_name(self.reported),
            _rows=tuple(rows),
            _probes=tuple(probes),
        )


def probe(
    model: Model,
    task: Task,
    target: Target,
    *,
    sites: Sites = None,
    ablate_attention: bool | str = False,
    estimator: Any = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int | None = None,
    metric: Metric | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> ProbeResult:
    """Decode a variable at each site, pick the best on validation data, and score on test data.

    Args:
        model: The model.
        task: The task.
        target: A latent (`"w"`), a component (`"w[0]"`), an item factor, `"factors"` for all of
            those, or a function from episodes to one row each. A function's floats are regressed
            and its integers classified.
        sites: One site or hook name, or a list to sweep. By default, the residual stream at every
            layer and the bottleneck. For an item factor, a bare hook name means the x tokens.
        ablate_attention: `True` or `"zero"` removes attention's output. `"identity"` passes its
            normalised input through.
        estimator: Any scikit-learn estimator. It is cloned, and gets standardised activations. By
            default, ridge or logistic regression with the penalty chosen on validation data.
        split: The episodes to score on.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: Episodes to fit on; validation and test take half as many each. By default
            4,096, and down to 256 for sites with many positions.
        metric: `"r2"` (the default), `"mse"` or `"mae"`; for classes, `"accuracy"`; or a function
            of `(predictions, targets)`. Sites are always chosen by the default.
        controls: `False`, or some of `"bayes"`, `"untrained"`, `"raw_input"`,
            `"shuffled_labels"` and `"constant"`.
        seed: Fixes the episodes and the controls.
    """
    length, ablation = usual_length(check_task(task), n_context), ablation_mode(ablate_attention)
    part, chosen = find_target(task, target), choose_controls(controls, _CONTROLS)
    with borrowed(model):
        trial = ProbeData.draw(task, target, Request(2, "validation", seed), length)
        swept = _sites_to_sweep(model, sites, trial)
        if n_episodes is None:
            most_positions = max(len(trial.items_at(model, site)) for site in swept)
            n_episodes = min(max(8192 // most_positions, 256), 4096)
        data = requests(task, n_episodes, split, seed).map(
            lambda request: ProbeData.draw(task, target, request, length)
        )
        labels = torch.cat([each.labels for each in data])
        variable = part.variable if part else infer_variable("The target", labels)
        assert isinstance(variable, Variable)
        prober = _Prober(variable, estimator, metric, seed)

        def samples_at(site: Site, vectors: Sequence[Vectors]) -> Parts[Samples]:
            items = trial.items_at(model, site)
            samples = Parts(*(d.samples(v, items) for d, v in zip(data, vectors, strict=True)))
            if not trial.per_item:
                return samples
            kept = hold_out_items(samples.map(lambda each: each.groups), seed)
            return Parts(*(each.take(mask) for each, mask in zip(samples, kept, strict=True)))

        activations = data.map(lambda each: each.activations(model, swept, ablation))
        rows, probes, fingerprint = [], [], model.fingerprint()
        for site in swept:
            samples = samples_at(site, [each[site] for each in activations])
            row, readout = prober.fit(MODEL_ROW, samples)
            rows.append(replace(row, site=site))
            seen = torch.cat([samples.fit.groups, samples.validation.groups]).unique()
            probes.append(
                Probe(
                    site=site,
                    target=target_name(target),
                    n_context=length,
                    model_fingerprint=fingerprint,
                    ablate_attention=ablation,
                    _readout=readout,
                    _target_is_function=part is None,
                    _seen_items=seen if trial.per_item else None,
                    _seed=seed,
                )
            )
        best = best_index(rows)
        rows, site = mark_selected(rows, best), swept[best]
        samples = samples_at(site, [each[site] for each in activations])

        def control(name: str) -> Row | None:
            if name == "bayes":
                posterior = None if part is None or trial.per_item else data.test.posterior(part)
                if posterior is None:
                    return None
                row = prober.score(name, posterior[samples.test.groups], samples.test)
                return replace(row, label="Bayes ceiling")
            if name == "untrained":
                if (fresh := model.untrained(derive_seed(seed, name))) is None:
                    return None
                with borrowed(fresh):
                    vectors = [each.activations(fresh, [site], ablation)[site] for each in data]
            elif name == "raw_input":
                vectors = [each.raw_inputs(trial.items_at(model, site)) for each in data]
            else:
                return prober.control(name, samples)
            return prober.fit(name, samples_at(site, vectors))[0]

        rows += [replace(row, site=site) for row in map(control, chosen) if row is not None]
    rows = [replace(row, n_context=length) for row in rows]
    return prober.result(target_name(target), split, rows, probes)


def probe_tensors(
    activations: Float[Tensor, "n *positions d"],
    labels: Shaped[Tensor, "n ..."],
    *,
    per_position: bool | None = None,
    groups: Any = None,
    estimator: Any = None,
    metric: Metric | None = None,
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
    features, labels = (
        as_tensor("activations", activations).cpu(),
        as_tensor("labels", labels).cpu(),
    )
    if features.ndim not in (2, 3) or len(features) != len(labels):
        raise ValueError(
            "activations must be [n, d] or [n, positions, d], with n rows of labels; got "
            f"{list(features.shape)} and {list(labels.shape)}."
        )
    check_finite("activations", features)
    could_be = features.ndim == 3 and labels.shape[:2] == features.shape[:2]
    if (could_be and per_position is None) or (per_position and not could_be):
        raise ValueError(
            f"With activations {list(features.shape)} and labels {list(labels.shape)}, say whether "
            "each position has its own label: per_position=True needs labels [n, positions, ...]."
        )
    features = features.to(torch.promote_types(features.dtype, torch.float32))
    flat = features.flatten(0, -2)
    row_of = torch.arange(len(labels)).repeat_interleave(len(flat) // len(labels))
    group_of = number_groups(groups, len(labels))[row_of]
    everything = Samples(flat, labels.flatten(0, 1) if per_position else labels[row_of], group_of)
    prober = _Prober(infer_variable("labels", everything.labels), estimator, metric, seed)
    samples = split_groups(everything.groups, seed).map(everything.take)
    row, readout = prober.fit(MODEL_ROW, samples)
    others = [prober.control(name, samples) for name in choose_controls(controls, _TENSOR_CONTROLS)]
    return prober.result("labels", "test", [row, *others], [Probe(_readout=readout)])


def _sites_to_sweep(model: Model, sites: Sites, trial: ProbeData) -> list[Site]:
    listed = as_sites(model, sites)
    if trial.per_item:
        role = "x" if trial.episodes.n_context else "query"
        listed = [replace(s, position=role) if s.position is None else s for s in listed]
    if sites is not None:
        return placed(model, listed, trial.episodes)
    swept = []
    for site in listed:
        with suppress(NoSuchRoleError):  # a bottleneck has no item's token
            swept += placed(model, [site], trial.episodes)
    return swept or placed(model, listed, trial.episodes)
