"""A fitted probe, and the result that holds it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.analysis.engine.class_ids import IMPOSSIBLE, Scattered
from factorlens.analysis.engine.hooks import (
    Activation,
    Hook,
    Vectors,
    borrowed,
    join,
    read,
    together,
)
from factorlens.analysis.engine.metrics import Metric, MetricOption
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.result import BySite, Fitted, Result, Row, origin_of
from factorlens.analysis.engine.runner import collect
from factorlens.analysis.engine.splitting import is_test_item, share_items
from factorlens.analysis.probing.data import ALL_FACTORS, ProbeData, Target
from factorlens.analysis.probing.sequences import prefix_ids, take_unseen
from factorlens.analysis.readouts.readout import Readout, constant_answer, sample_outcome
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.sequences import SequenceTask
from factorlens.core.site import (
    Site,
    members,
)
from factorlens.core.storage import PathLike
from factorlens.core.task import Task
from factorlens.report.plots import plot_beliefs
from factorlens.report.text import MODEL_ROW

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
        site = self._site_in(model, allow_other_model)

        found: dict[Site, Vectors] = {}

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
            with borrowed(model), model.ablate_attention(ablation):
                vectors = collect(model, Episodes(x, y, x[:, :1], y[:, :1]), [site])[site]
            return self(vectors.reshape(len(episodes), -1, vectors.shape[-1])[:, :n_items]).argmax(
                -1
            )

        return read_factors

    @usual_defaults()
    def score(
        self,
        model: Model,
        task: Task,
        *,
        target: Target | None = None,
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
        if target is None and self._target_is_function:
            raise ValueError(f"This probe's target was a function. Pass {self.target} as target=.")
        variable = self._readout.variable
        reported = Metric.of("probe", variable, metric)
        length = self.n_context if n_context is None else n_context
        plan = Plan.of(task, split, length, n_episodes, seed)
        with borrowed(model, task):
            site = self._site_in(model, allow_other_model)
            data = ProbeData.draw(plan.scoring(), target or self.target, self._per_position)
            vectors = data.activations(model, [site], self.ablate_attention)[site]
            samples = data.samples(vectors, items := data.items_at(model, site))
        variable.check_values("The target", samples.labels)
        if isinstance(task, SequenceTask) and not data.is_item_factor:
            if self._seen_items is not None:
                ids = prefix_ids(data.episodes, items)
                samples = take_unseen(samples, ids, self._seen_items, self._seed)
        elif data.per_item and self._seen_items is not None:
            if share_items(samples.groups, self._seen_items):
                unseen = ~torch.isin(samples.groups, self._seen_items)
                samples = samples.take(unseen & is_test_item(samples.groups, self._seed))
            if not len(samples.groups):
                raise ValueError(f"The probe has seen every item of {split!r}. Use split='test'.")
        constant = constant_answer(variable, samples.labels).expand(len(samples.labels), -1)
        outcomes = {
            MODEL_ROW: self._readout.outcome(samples),
            "constant": sample_outcome(variable, constant, samples),
        }
        return Result(
            analysis="probe",
            target=target_name(target or self.target),
            split=split,
            metric=reported.name,
            origin=origin_of(model, seed),
            _rows=tuple(
                Row(name, *reported.estimate(outcome), site=site, n_context=plan.n_context)
                for name, outcome in outcomes.items()
            ),
        )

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
        """Write a folder that `fl.load` opens."""
        linear = tuple(probe for probe in self._probes if probe.weight is not None)
        if len(linear) < len(self._probes):
            warnings.warn(f"Saving the scores without the probes. {_NOT_SAVED}", stacklevel=2)
        Result.save(replace(self, _probes=linear), path, overwrite=overwrite)


def target_name(target: Target) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", "function")
