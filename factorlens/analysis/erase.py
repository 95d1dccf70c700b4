"""Does the model still work once LEACE has made a variable unreadable to any linear probe?"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, cast

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.edits import Edit, Edits, editing
from factorlens.analysis.engine.hooks import borrowed, shapes_at
from factorlens.analysis.engine.metrics import MetricOption
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.positions import Vectors
from factorlens.analysis.engine.result import Controls, Result
from factorlens.analysis.engine.runner import collect
from factorlens.analysis.engine.saving import Savable
from factorlens.analysis.engine.scan import Control, InterventionResult, Scan, Trial, chosen_of
from factorlens.analysis.probing.principal_axes import (
    MatrixView,
    Moments,
    PrincipalAxes,
    correlations,
    find_erratic,
    trusted,
    with_evidence,
)
from factorlens.analysis.probing.probe import probe
from factorlens.analysis.probing.readouts import check_estimator
from factorlens.analysis.probing.samples import Labelled, Target, find_targets
from factorlens.core.algorithms import Algorithm
from factorlens.core.checks import check_count
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed, seeded_generator, usual_defaults
from factorlens.core.site import AnySite, Site, Sites, members, plain_sites
from factorlens.core.task import Task
from factorlens.report.text import MODEL_ROW, Section

Features = Float[Tensor, "n d"]
Encoded = Float[Tensor, "n width"]

SAMPLES_PER_DIMENSION = 4
"""With fewer, the features' covariance is too uncertain to use as it is."""

_USUAL_EPISODES = 2048
_ROUNDING = 1e-6  # of float32 activations and labels


class Projection(NamedTuple):
    """It sets what `reader` reads to that of the mean, by moving along `writer`."""

    mean: Float[Tensor, " d"]
    reader: Float[Tensor, "d rank"]
    writer: Float[Tensor, "d rank"]

    def at(self, site: AnySite) -> Edit:
        return Edit(site, (self.mean @ self.reader)[None, None], self.reader, self.writer)


@dataclass(frozen=True, eq=False)
class Code(Savable):
    """Labels as uncorrelated columns of unit variance, without those that never vary.

    LEACE drops directions of small covariance, so it would leave in a latent with small units, a
    rare class, or the difference of two correlated components.
    """

    mean: Float[Tensor, " width"]
    to_white: Float[Tensor, "width k"]
    from_white: Float[Tensor, "k width"]

    @classmethod
    def fit(cls, encoded: Encoded) -> Self:
        mean, scale, _ = Moments.of(MatrixView(encoded))
        standard = (encoded - mean) / scale
        _, spread, directions = torch.linalg.svd(standard, full_matrices=False)
        kept = spread > 10 * _ROUNDING * spread[0]
        if not kept.any():
            raise ValueError("The target never varies, so no direction stands for it.")
        spread, directions = spread[kept] / (len(encoded) - 1) ** 0.5, directions[kept]
        from_white = spread[:, None] * directions * scale.nan_to_num(posinf=0)
        return cls(mean, directions.T / spread / scale[:, None], from_white)

    def __call__(self, encoded: Float[Tensor, "*lead width"]) -> Float[Tensor, "*lead k"]:
        return (encoded - self.mean) @ self.to_white


def fit_leace(features: Features, white: Float[Tensor, "n k"]) -> Projection:
    """After the projection, no feature of these samples is correlated with any label."""
    rows = MatrixView(features)
    principal = PrincipalAxes.of(rows)
    mean, scale, _ = principal.moments
    centred = (features - mean).masked_fill_(scale.isinf(), 0)
    covariance = centred.T @ white / len(white)
    if not len(principal.variances):
        return Projection(mean, mean.new_zeros(len(mean), 0), mean.new_zeros(len(mean), 0))
    for reader in _readers(principal, rows, centred, white):
        # Whatever reads the labels, taking away this much leaves no covariance with them.
        read = reader.T @ covariance
        writer = torch.linalg.pinv(read).T @ covariance.T
        left = (covariance - writer.T @ read) / scale[:, None]
        if left.abs().max() < 100 * _ROUNDING:
            return Projection(mean, reader, writer.T)
    raise RuntimeError("LEACE left the target correlated with the activations.")


def _readers(
    principal: PrincipalAxes, rows: MatrixView, centred: Features, white: Float[Tensor, "n k"]
) -> Iterator[Float[Tensor, "d rank"]]:
    """Ways to estimate the labels from the features, the best first."""
    if len(rows) < SAMPLES_PER_DIMENSION * len(principal.variances):
        # Shrinkage pulls towards equal variances, which suits only standardised features.
        varies = principal.moments.scale.isfinite()
        scale = principal.moments.scale[varies]
        found = _leace_reader(centred[:, varies] / scale, white, shrinkage=True)
        reader = found.new_zeros(rows.width, found.shape[1])
        reader[varies] = found / scale[:, None]
        yield reader  # in very few dimensions, the shrunk estimate can be singular
    if (erratic := find_erratic(principal.moments, len(rows))).any():
        steady = principal.of_columns(trusted(erratic, with_evidence(principal, rows, white)))
        kept, whole = (correlations(each, rows, white) for each in (steady, principal))
        # If it tells much less of the labels, erasing by it would do needless harm.
        if torch.linalg.eigvalsh(kept.T @ kept - whole.T @ whole / 2).min() > -(_ROUNDING**2):
            yield _whitened_reader(steady, centred, white)
    yield _whitened_reader(principal, centred, white)


def _whitened_reader(
    principal: PrincipalAxes, centred: Features, white: Float[Tensor, "n k"]
) -> Float[Tensor, "d rank"]:
    """The same under any invertible map of the features, since whitening undoes the map."""
    whitener = principal.whitener
    return whitener @ _leace_reader(centred @ whitener, white, shrinkage=False)


def _leace_reader(
    features: Features, white: Float[Tensor, "n k"], *, shrinkage: bool
) -> Float[Tensor, "d rank"]:
    from concept_erasure import LeaceEraser  # it warns on import, which `load` should not

    # The trace constraint may mix in a projection that does not erase.
    eraser = LeaceEraser.fit(
        features, white, shrinkage=shrinkage, constrain_cov_trace=False, svd_tol=_ROUNDING
    )
    reader: Float[Tensor, "d rank"] = eraser.proj_right[eraser.proj_left.any(0)].T
    return reader


def random_basis(d: int, rank: int, generator: torch.Generator) -> Float[Tensor, "d rank"]:
    columns = torch.randn(d, rank, generator=generator, dtype=torch.float64)
    return cast(Tensor, torch.linalg.qr(columns).Q)


class ErasureResult(InterventionResult):
    """The result of `erase`. `.score` is the model's, after the erasure.

    Attributes:
        probe_after: A new probe's score on the erased site. Its controls are the same probe with
            the random erasures and with none, and the constant answer.
    """

    probe_after: Result

    @property
    def rank(self) -> int:
        """The number of directions that are removed at the selected site."""
        return self._selected[MODEL_ROW].rank or 0

    def _headline(self) -> str:
        return f"{super()._headline()}, rank {self.rank}"

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self.probe_after!r}"

    def _sections(self) -> list[Section]:
        after = replace(self.probe_after._sections()[0], title="A new probe")
        return [*super()._sections(), after]

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.probe_after._repr_html_()


@usual_defaults()
def erase(
    model: Model,
    task: Task,
    target: Target,
    *,
    algorithm: Algorithm | str | None = None,
    sites: Sites = None,
    per_position: bool | None = None,
    estimator: Any = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int | None = None,
    metric: MetricOption | None = None,
    select_by: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
    hold_out_prefixes: bool | None = None,
) -> ErasureResult:
    """Erase a variable with LEACE at each site in turn, and score the model's answers.

    The site where that does most harm is picked on validation data. A new probe is then fitted
    there, on other episodes than the eraser's. Options that are not listed are `probe`'s, and those
    of a probe alone, such as `estimator`, go to the new one. A nonlinear one may find the target.

    Args:
        target: As in `probe`: a latent, a component, an item factor or a function of episodes.
        algorithm: An `Algorithm`, or the name of one of the task's. `target` then names one of its
            variables, and the right answers are the algorithm's.
        n_episodes: Episodes to fit the eraser on, and likewise the probe; validation and test take
            half as many each. By default 2,048, or more if it takes more to have four samples for
            each of a site's dimensions.
        metric: For the model's answers, as in `evaluate`.
        controls: `False`, or some of `"shuffled_labels"`, `"random_subspace"` and
            `"context_free"`. `"no_intervention"` is always reported.
    """
    plan = Plan.of(task, split, n_context, _USUAL_EPISODES, seed, algorithm)
    plain = replace(plan, task=task)  # without the algorithm's view of it
    variants: dict[str, Edits] = {}

    def for_shuffled_labels(trial: Trial, site: AnySite) -> Edits:
        """Random directions can miss what the model uses, but these come from the data."""
        order = torch.randperm(len(fit.labels), generator=seeded_generator(seed, "shuffled_labels"))
        shuffled = replace(fit, labels=fit.labels[order])
        variants["shuffled_labels"] = [eraser(shuffled, *each).at(each[0]) for each in seen[site]]
        return variants["shuffled_labels"]

    def in_random_subspace(trial: Trial, site: AnySite) -> Edits:
        generator, own = seeded_generator(seed, "random_subspace"), []
        for (at, vectors), edit in zip(seen[site], edits[site], strict=True):
            basis = random_basis(vectors.shape[-1], edit.rank or 0, generator)
            own.append(Projection(vectors.double().mean((0, 1)), basis, basis).at(at))
        return variants.setdefault("random_subspace", own)

    def eraser(data: Labelled, site: Site, vectors: Vectors) -> Projection:
        # Classes count as one-hots, not as numbers.
        labels = variable.encode(data.labels_at(data.items_at(model, site)))
        return fit_leace(vectors.flatten(0, 1), Code.fit(labels)(labels))

    with borrowed(model, task):
        [trial] = find_targets(plain, [target], algorithm, per_position, hold_out_prefixes)
        swept = trial.sites(model, sites)
        plan = plan.sized(_enough_episodes(model, trial, swept, n_episodes))
        scan = Scan(model, plan, metric, select_by, worst=True)
        offered: dict[str, Control] = {
            "shuffled_labels": for_shuffled_labels,
            "random_subspace": in_random_subspace,
            "context_free": scan.context_free,
        }
        chosen = chosen_of(offered, controls)
        fitting = plain.sized(plan.n_episodes).parts().fit
        fit = trial.on(fitting, fitting.sample())
        check_estimator(estimator, variable := fit.variable())
        edits, seen = _erasers(model, fit.episodes, swept, partial(eraser, fit))
        found = scan.run("erase", fit.name, swept, partial(Trial.answering, edits), chosen)

        probe_rows, site = [], found.site or swept[0]
        options: dict[str, Any] = {"algorithm": algorithm, "estimator": estimator, "sites": site}
        options |= {"per_position": per_position, "hold_out_prefixes": hold_out_prefixes}
        options |= {"split": split, "n_context": plan.n_context, "n_episodes": plan.n_episodes}
        # On the eraser's own episodes, a linear probe would fail by construction.
        options["seed"] = derive_seed(seed, "probe")
        for name, own in {MODEL_ROW: edits[site], **variants, "no_intervention": ()}.items():
            with editing(model, own):
                probed = probe(model, task, target, controls=[] if own else ["constant"], **options)
            probe_rows += [replace(probed._rows[0], control=name), *probed._rows[1:]]
    erased = f"{found.target} after its erasure"
    after = Result._of("probe", erased, probed.metric, model, plan, probe_rows)
    return ErasureResult(
        **vars(found), _edits=edits, _fingerprint=model.fingerprint(), probe_after=after
    )


def _erasers(
    model: Model,
    episodes: Episodes,
    swept: Sequence[AnySite],
    fit: Callable[[Site, Vectors], Projection],
) -> tuple[dict[AnySite, Edits], dict[AnySite, list[tuple[Site, Vectors]]]]:
    """For each swept site, the edits and what each was fitted on.

    A joint's later sites are fitted on what is left once its earlier ones are erased.
    """
    order = list(shapes_at(model, episodes, {each.hook for each in plain_sites(swept)}))
    intact = collect(model, episodes, plain_sites(swept))
    edits: dict[AnySite, Edits] = {}
    seen = {}
    for site in swept:
        erased, vectors = dict[Site, Edit](), dict[AnySite, Vectors]()
        for hook in order:
            own = [each for each in members(site) if each.hook == hook]
            with editing(model, list(erased.values())):
                vectors |= collect(model, episodes, own) if erased else {e: intact[e] for e in own}
            erased |= {each: fit(each, vectors[each]).at(each) for each in own}
        edits[site] = [erased[each] for each in members(site)]
        seen[site] = [(each, vectors[each]) for each in members(site)]
    return edits, seen


def _enough_episodes(
    model: Model, trial: Labelled, swept: Sequence[AnySite], asked: int | None
) -> int:
    """With fewer, the target survives in new episodes, and the model seems not to need it."""
    vectors = collect(model, trial.episodes, plain_sites(swept))
    site = max(vectors, key=lambda each: vectors[each].shape[2] / vectors[each].shape[1])
    n_positions, width = vectors[site].shape[1:]
    needed = -(-SAMPLES_PER_DIMENSION * width // n_positions)
    if asked is None:
        return max(_USUAL_EPISODES, needed)
    if check_count("n_episodes", asked) < needed:
        warnings.warn(
            f"The eraser has {asked * n_positions} samples for the {width} dimensions of {site}, "
            "so the target may survive in new episodes. Leave n_episodes out, or look at "
            ".probe_after.",
            stacklevel=4,
        )
    return asked
