"""Distributed alignment search on plain tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.alignment.rotation import BoundlessRotation, Rotation
from factorlens.analysis.passes import BATCH_SIZE
from factorlens.analysis.plan import Parts
from factorlens.analysis.precision import full_precision
from factorlens.analysis.result import Row
from factorlens.analysis.scoring import Metric, Outcome, choose_metric, measure, point_score
from factorlens.core.checks import check_count, check_name
from factorlens.core.randomness import derive_seed, seeded_generator
from factorlens.core.settings import TrainingSettings
from factorlens.core.site import (
    AnySite,
)
from factorlens.report.labels import MODEL_ROW
from factorlens.training.batches import Epochs
from factorlens.training.loop import Loop

Basis = Float[Tensor, "d rank"]
Rows = Int[Tensor, " batch"]
Outputs = Float[Tensor, "batch ..."]
Rank = int | None
"""`None` leaves the rank to Boundless DAS."""

BOUNDLESS = "boundless"
_COST_OF_A_DIRECTION = 0.05  # in Boundless DAS, as a share of the loss without an intervention


@full_precision()
def interchange(
    base: Float[Tensor, "*lead d"], source: Float[Tensor, "*lead d"], basis: Basis
) -> Float[Tensor, "*lead d"]:
    basis = basis.to(base)
    return base + (source.to(base) - base) @ basis @ basis.T


@dataclass(frozen=True)
class Pairs:
    """Base and source activations, with the rest of the model and the wanted answers.

    Attributes:
        run: The outputs when these rows' activations are replaced.
        loss: How far those outputs are from these rows' counterfactual answers.
        outcome: The outputs for all rows, scored.
        counterfactual: The model's outputs on true counterfactual inputs, if there are any.
        start: Directions for a fit to start from, the likeliest first. By default it is random.
    """

    base: Float[Tensor, "n ... d"]
    source: Float[Tensor, "n ... d"]
    run: Callable[[Float[Tensor, "batch ... d"], Rows], Outputs]
    loss: Callable[[Outputs, Rows], Float[Tensor, ""]]
    outcome: Callable[[Outputs], Outcome]
    counterfactual: Callable[[], Outputs] | None = None
    start: Float[Tensor, "d k"] | None = None

    def ceiling(self) -> Outcome:
        assert self.counterfactual is not None
        return self.outcome(self.counterfactual())

    def intervene(self, basis: Basis | None) -> Outcome:
        def outputs(rows: Rows) -> Outputs:
            base = self.base[rows]
            patched = base if basis is None else interchange(base, self.source[rows], basis)
            return self.run(patched, rows)

        with torch.no_grad():
            batches = torch.arange(len(self.base)).split(BATCH_SIZE)
            return self.outcome(torch.cat([outputs(rows) for rows in batches]))

    def with_shuffled_sources(self, generator: torch.Generator) -> "Pairs":
        order = torch.randperm(len(self.source), generator=generator)
        return replace(self, source=self.source[order])


def score_row(control: str, outcome: Outcome, metric: Metric) -> Row:
    return Row(control, *measure(metric, outcome), raw=float(outcome.scores.double().mean()))


def as_ranks(rank: int | Iterable[int] | str, d: int) -> Sequence[Rank]:
    if isinstance(rank, str):
        check_name("rank", rank, [BOUNDLESS])
        return [None]
    listed = rank if isinstance(rank, Iterable) else [rank]
    ranks = sorted({check_count("rank", each) for each in listed})
    if not ranks:
        raise ValueError("rank is empty. Give at least one.")
    if ranks[-1] > d:
        raise ValueError(f"rank={ranks[-1]} is more than the site's {d} dimensions.")
    return ranks


class Candidate(NamedTuple):
    row: Row
    basis: Basis
    on_test: Outcome


@dataclass(frozen=True)
class Search:
    """Fits and scores subspaces in one way."""

    settings: TrainingSettings
    metric: Metric
    seed: int

    def fit(self, pairs: Pairs, rank: Rank) -> Basis:
        d, seed = pairs.base.shape[-1], derive_seed(self.seed, "rotation")
        start = None if pairs.start is None else pairs.start[:, :rank]
        rotation = BoundlessRotation(d, seed) if rank is None else Rotation(d, rank, seed, start)
        epochs = Epochs(len(pairs.base), self.settings.batch_size, self.seed)

        def loss_at(step: int) -> Float[Tensor, ""]:
            rows = epochs.rows_at(step)
            outputs = pairs.run(rotation(pairs.base[rows], pairs.source[rows]), rows)
            if not outputs.requires_grad:
                raise ValueError(
                    "No gradient reaches the site, so no subspace can be fitted. Something after "
                    "it replaces or detaches the activation, or runs under no_grad."
                )
            return pairs.loss(outputs, rows)

        objective: Callable[[int], Float[Tensor, ""]] = loss_at
        if isinstance(rotation, BoundlessRotation):
            rows = torch.arange(min(len(pairs.base), BATCH_SIZE))
            with torch.no_grad():
                unchanged = pairs.loss(pairs.run(pairs.base[rows], rows), rows).abs() + 1e-12

            def objective(step: int) -> Float[Tensor, ""]:
                rotation.anneal(step / self.settings.steps)
                return loss_at(step) / unchanged + _COST_OF_A_DIRECTION * d * rotation.share

        for _ in Loop(rotation, objective, self.settings).updates():
            pass
        return rotation.basis

    def try_rank(self, pairs: Parts[Pairs], rank: Rank, site: AnySite | None = None) -> Candidate:
        return self.score(pairs, self.fit(pairs.fit, rank), site)

    def score(self, pairs: Parts[Pairs], basis: Basis, site: AnySite | None) -> Candidate:
        check, test = pairs.validation.intervene(basis), pairs.test.intervene(basis)
        validation = point_score(str(choose_metric("das", check.variable)), check)
        row = score_row(MODEL_ROW, test, self.metric)
        row = replace(row, site=site, rank=basis.shape[1], validation=validation)
        return Candidate(row, basis, test)

    def control(self, name: str, pairs: Parts[Pairs], rank: int) -> Outcome:
        """One of the controls that need nothing but the pairs."""
        generator = seeded_generator(self.seed, name)
        if name == "ceiling":
            return pairs.test.ceiling()
        if name == "null":
            shuffled = pairs.map(lambda part: part.with_shuffled_sources(generator))
            return shuffled.test.intervene(self.fit(shuffled.fit, rank))
        if name == "random_subspace":
            directions = torch.randn(pairs.test.base.shape[-1], rank, generator=generator)
            return pairs.test.intervene(torch.linalg.qr(directions).Q)
        return pairs.test.intervene(None)
