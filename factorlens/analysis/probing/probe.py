"""Is a variable decodable from the activations?"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast, overload

import torch
from jaxtyping import Float, Int, Shaped
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.analysis.engine.hooks import Hook, borrowed, checked_sites, join, together
from factorlens.analysis.engine.labels import (
    IMPOSSIBLE,
    Scattered,
    as_labels,
    as_tensor,
    number_groups,
    split_groups,
    variable_of,
)
from factorlens.analysis.engine.metrics import Metric, MetricOption
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.positions import Activation, Vectors, read
from factorlens.analysis.engine.result import BySite, Controls, Fitted, Result, Row
from factorlens.analysis.engine.runner import BATCH_SIZE
from factorlens.analysis.engine.scan import choose_controls
from factorlens.analysis.probing.readouts import Readout
from factorlens.analysis.probing.samples import (
    ALL_FACTORS,
    Labelled,
    Samples,
    Target,
    find_targets,
    unseen,
)
from factorlens.analysis.probing.sweep import (
    Prober,
    Question,
    SitesByTarget,
    activations,
    check_room,
    constant_answers,
    outcome_of,
    sweep,
)
from factorlens.core.algorithms import Algorithm
from factorlens.core.checks import check_count, check_finite, check_memory, listed
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import AnySite, Site, Sites, members
from factorlens.core.storage import PathLike
from factorlens.core.task import Task
from factorlens.report.plots import plot_beliefs
from factorlens.report.text import FILE_TYPES, MODEL_ROW

_FEWEST_EPISODES, _MOST_EPISODES = 256, 4096
_SAMPLES, _SAMPLES_OF_A_BELIEF = 2, 8  # for each episode; prefixes repeat
_TENSOR_CONTROLS = ("shuffled_labels", "constant")
_CONTROLS = ("bayes", "untrained", "raw_input", "next_token", *_TENSOR_CONTROLS)
_NOT_SAVED = (
    "A nonlinear estimator can only be saved by pickling, which factorlens never does. "
    "Fit it again when you need it, or use a linear one."
)


class Probe(Fitted):
    """Reads a variable from raw activations. Call it on a `[..., d]` tensor.

    It returns values in the variable's shape or, for classes, scores on an extra last axis.

    Attributes:
        ablate_attention: The ablation mode that it was fitted under, or `None`.
    """

    ablate_attention: str | None = None
    _readout: Readout
    _target_is_function: bool = False
    _per_position: bool = False
    _seen_items: Int[Tensor, " n"] | None = None
    _seed: int = 0

    _kind = "probe"

    @property
    def weight(self) -> Float[Tensor, "d width"] | None:
        """With `bias`, the probe as `activations @ weight + bias`; `None` if it is nonlinear."""
        return None if self._readout.weight is None else self._by_id(self._readout.weight, 0)

    @property
    def bias(self) -> Float[Tensor, " width"] | None:
        """See `weight`."""
        return None if self._readout.bias is None else self._by_id(self._readout.bias, IMPOSSIBLE)

    def _by_id(self, flat: Float[Tensor, "*lead width"], missing: float) -> Float[Tensor, "..."]:
        variable = self._readout.variable
        if isinstance(variable, Scattered):
            flat = variable.by_id(variable.unflatten(flat), missing).flatten(flat.ndim - 1)
        return flat.float()

    def __call__(self, activations: Float[Tensor, "*lead d"]) -> Float[Tensor, "..."]:
        variable = self._readout.variable
        outputs = variable.unflatten(self._readout(torch.as_tensor(activations)))
        return variable.by_id(outputs) if isinstance(variable, Scattered) else outputs

    def hook(
        self, model: Model, readings: list[Float[Tensor, "..."]], *, allow_other_model: bool = False
    ) -> Hook:
        """A TransformerLens hook that appends the probe's output, `[batch, k, ...]`, to a list.

        If the probe was fitted with attention ablated, run it inside `model.ablate_attention()`.
        """
        site, found = self._site_in(model, allow_other_model), dict[Site, Vectors]()

        def record(at: Site, activation: Activation, hook: object) -> None:
            found[at] = read(model, at, activation)
            if len(found) == len(members(site)):
                readings.append(self(join([found.pop(each) for each in members(site)])))

        return together([(each.hook, partial(record, each)) for each in members(site)], model)

    def reader(
        self, model: Model, *, allow_other_model: bool = False
    ) -> Callable[[Episodes], Int[Tensor, "batch n_items n_factors"]]:
        """For the probe of `in_weights_score`, a function from episodes to the factors it reads.

        As `make_model`'s `reader=`, it puts the constructed model on a learned representation.
        """
        site, length = self._site_in(model, allow_other_model), self.n_context
        ablation = self.ablate_attention
        at_x = all(each.position == "x" for each in members(site))
        if self.target != ALL_FACTORS or ablation is None or not at_x or not length:
            raise ValueError(
                "A reader needs a probe of all item factors at the x tokens, with attention "
                "ablated. Use fl.in_weights_score(model, task).probe."
            )

        def read_factors(episodes: Episodes) -> Int[Tensor, "batch n_items n_factors"]:
            self._site_in(model, allow_other_model)  # it may have been trained further
            # Ablated tokens do not interact, so items can stand at the positions the probe knows.
            n_items = episodes.n_context + episodes.n_query
            places = torch.arange(-(-n_items // length) * length).reshape(-1, length) % n_items
            x = episodes.x[:, places].flatten(0, 1)
            y = episodes.y_query.new_zeros(*x.shape[:2], *episodes.y_query.shape[2:])
            with borrowed(model):
                found = activations(model, Episodes(x, y, x[:, :1], y[:, :1]), [site], ablation)
            by_item = found[site].reshape(len(episodes), -1, self._readout.d_in)
            return self(by_item[:, :n_items]).argmax(-1)

        return read_factors

    @usual_defaults()
    def score(
        self,
        model: Model,
        task: Task,
        *,
        target: Target | None = None,
        algorithm: Algorithm | str | None = None,
        split: str = "test",
        n_context: int | None = None,
        n_episodes: int = 2048,
        metric: MetricOption | None = None,
        seed: int = 0,
        allow_other_model: bool = False,
    ) -> Result:
        """Score the probe on new episodes without refitting it. The options are `probe`'s.

        Items and prefixes that it was fitted or selected on are left out, unless it was fitted
        with `hold_out_prefixes=False`.
        """
        if target is None and algorithm is None and self._target_is_function:
            raise ValueError(
                f"This probe's target was a function or an algorithm's variable. Pass "
                f"{self.target} as target=, or the algorithm as algorithm=."
            )
        variable = self._readout.variable
        reported = Metric.of("probe", variable, metric)
        length = self.n_context if n_context is None else n_context
        plan = Plan.of(task, split, length, n_episodes, seed)
        with borrowed(model, task):
            site = self._site_in(model, allow_other_model)
            per_position = self._per_position and (callable(target) or algorithm is not None)
            [trial] = find_targets(plan, [target or self.target], algorithm, per_position)
            test = trial.on(plan.scoring(), plan.scoring().sample())
            vectors = activations(model, test.episodes, [site], self.ablate_attention)[site]
            items = test.items_at(model, site)
        samples = unseen(test.samples(items), self._seen_items, test.kind, self._seed)
        variable.check_values("The target", labels := samples.of(test.labels_at(items)))
        answers = {
            MODEL_ROW: self._readout.read_rows(samples.features(vectors), labels.dtype),
            "constant": constant_answers(variable, labels, len(labels)),
        }
        outcomes = {n: outcome_of(variable, a, labels, samples.groups) for n, a in answers.items()}
        rows = (Row(name, *reported.estimate(each), site=site) for name, each in outcomes.items())
        return Result._of("probe", test.name, reported.name, model, plan, rows)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder that `fl.load` opens."""
        if self.weight is None:
            raise TypeError(_NOT_SAVED)
        super().save(path, overwrite=overwrite)

    def __repr__(self) -> str:
        return f"Probe({self.target!r}, site={self.site!r}, d={self._readout.d_in})"


class ProbeResult(Result):
    """The result of `probe` or `probe_tensors`."""

    _probes: tuple[Probe, ...]
    _beliefs: Float[Tensor, "exact_and_decoded n ..."] | None = None

    def plot(self, ax: Axes | None = None, *, bars: bool = False) -> Axes:
        """Every site's score and the controls or, for a belief and without `bars`, the simplex."""
        if bars or self._beliefs is None:
            return super().plot(ax)
        exact, decoded = self._beliefs.numpy()
        return plot_beliefs(exact, decoded, self.to_frame(), ax)

    @property
    def probe(self) -> Probe:
        """The probe at the selected site."""
        for probe in self._probes:
            if probe.site == self.site:
                return probe
        raise ValueError(f"This result was saved without its probe. {_NOT_SAVED}")

    @property
    def probes(self) -> BySite[Probe]:
        """The probe at each swept site, by `Site` or by hook name."""
        return BySite((each.site, each) for each in self._probes)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """As `Result.save`. A folder holds only the probes that are linear."""
        linear = tuple(probe for probe in self._probes if probe.weight is not None)
        if len(linear) < len(self._probes) and Path(path).suffix.lower() not in FILE_TYPES:
            warnings.warn(f"Saving the scores without the probes. {_NOT_SAVED}", stacklevel=2)
        Result.save(replace(self, _probes=linear), path, overwrite=overwrite)


@overload
def probe(model: Model, task: Task, target: Target, **options: Any) -> ProbeResult: ...


@overload
def probe(
    model: Model, task: Task, target: Sequence[Target], **options: Any
) -> dict[str, ProbeResult]: ...


@usual_defaults()  # type: ignore[misc]  # the overloads only tell the two results apart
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

    It keeps 4 bytes for each activation value, and `estimator=` adds a float64 copy.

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
    is_several = isinstance(target, Sequence) and not isinstance(target, str)
    given = listed("target", cast(Sequence[Target], target if is_several else [target]))
    if not given:
        raise ValueError("The list of targets is empty. Name at least one.")
    plan = Plan.of(task, split, n_context, _MOST_EPISODES, seed)
    prober = Prober(choose_controls(controls, _CONTROLS), seed, estimator, metric, select_by)
    ablation = "zero" if ablate_attention is True else ablate_attention or None
    with borrowed(model, task):
        targets = find_targets(plan, given, algorithm, per_position, hold_out_prefixes)
        wanted = None if sites is None else checked_sites(model, sites)
        # A smaller draw is not the start of a larger one, so only equal sizes can share a pass.
        by_size: dict[int, dict[Labelled, list[AnySite]]] = defaultdict(dict)
        for each in targets:
            prober.check(each.variable())
            own = each.sites(model, wanted)
            size = _usual_size(model, each, own) if n_episodes is None else n_episodes
            by_size[check_count("n_episodes", size)][each] = own
        for size, swept in by_size.items():
            check_room(model, plan.sized(size), swept, prober, ablation)
        results: dict[str, ProbeResult] = {}
        for size, swept in by_size.items():
            results |= _results(model, plan.sized(size), swept, prober, ablation)
    return {t.name: results[t.name] for t in targets} if is_several else results[targets[0].name]


def probe_each(
    model: Model, plan: Plan, sites: Mapping[str, Sequence[AnySite]], controls: Controls = False
) -> dict[str, ProbeResult]:
    """Each latent at its own sites, but not at those with too few prefixes to hold some out."""
    if not sites:
        return {}
    prober = Prober(choose_controls(controls, _CONTROLS), plan.seed, skips_sites=True)
    with borrowed(model, plan.task):
        swept = {each: each.sites(model, sites[each.name]) for each in find_targets(plan, sites)}
        check_room(model, plan, swept, prober, None)
        return _results(model, plan, swept, prober, None)


def _usual_size(model: Model, target: Labelled, sites: Sequence[AnySite]) -> int:
    """Fewer episodes do where each has many positions."""
    n_samples = _MOST_EPISODES * (_SAMPLES_OF_A_BELIEF if target.kind == "belief" else _SAMPLES)
    n_positions = max(len(target.items_at(model, site)) for site in sites)
    return min(max(n_samples // n_positions, _FEWEST_EPISODES), _MOST_EPISODES)


def _results(
    model: Model, plan: Plan, sites: SitesByTarget, prober: Prober, ablation: str | None
) -> dict[str, ProbeResult]:
    questions = sweep(model, plan, sites, prober, ablation)
    fingerprint, results = model.fingerprint(), {}
    for (target, own), rows in zip(questions.items(), prober.rows(questions.values()), strict=True):
        probes = tuple(
            Probe(
                site=each.site,
                target=target.name,
                n_context=plan.n_context,
                model_fingerprint=fingerprint,
                ablate_attention=ablation,
                _readout=each.readout,
                _target_is_function=target.kind == "function",
                _per_position=bool(target.per_position),
                _seen_items=each.seen_ids,
                _seed=plan.seed,
            )
            for each in own
        )
        metric, beliefs = prober.reported(own[0]).name, prober.best(own).picture
        results[target.name] = ProbeResult._of(
            "probe", target.name, metric, model, plan, rows, _probes=probes, _beliefs=beliefs
        )
    return results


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
    n_rows, d = features.shape[:-1].numel(), features.shape[-1]
    row_of = torch.arange(len(labels)).repeat_interleave(n_rows // len(labels))
    group_of = number_groups(groups, len(labels))[row_of]
    label_of = labels.flatten(0, 1) if per_position else labels[row_of]
    chosen = choose_controls(controls, _TENSOR_CONTROLS)
    prober = Prober(chosen, seed, estimator, metric, is_one_sample=True)
    prober.check(variable := variable_of("labels", label_of))
    what, fix = f"Probing {n_rows:,} vectors of length {d:,}", "Pass fewer rows or positions."
    check_memory(what, prober.working_bytes(n_rows, d, [variable]), fix)
    samples = split_groups(group_of, seed).map(lambda rows: Samples(group_of[rows], rows=rows))
    question = Question("The target", variable, samples.map(lambda s: s.of(label_of)), samples)
    for control in (MODEL_ROW, "shuffled_labels"):
        prober.fit(control, [question], lambda _: [features] * 3)
    prober.answer_constant(question)
    metric_name, [rows] = prober.reported(question).name, prober.rows([[question]])
    probes = (Probe(_readout=question.readout),)
    return ProbeResult._of_tensors("probe", metric_name, given, seed, rows, _probes=probes)
