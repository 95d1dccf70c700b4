"""Distributed alignment search on plain tensors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.activations import BATCH_SIZE
from factorlens.analysis.metrics import Metric, Outcome, choose_metric, measure, point_score
from factorlens.analysis.result import Row
from factorlens.analysis.rotation import Rotation
from factorlens.analysis.splitting import Parts
from factorlens.core.checks import check_count
from factorlens.core.randomness import derive_seed, seeded_generator
from factorlens.core.settings import TrainingSettings
from factorlens.core.site import Site
from factorlens.report.labels import MODEL_ROW
from factorlens.training.batches import Epochs
from factorlens.training.loop import Loop

Basis = Float[Tensor, "d rank"]
Rows = Int[Tensor, " batch"]
Outputs = Float[Tensor, "batch ..."]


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
    """

    base: Float[Tensor, "n ... d"]
    source: Float[Tensor, "n ... d"]
    run: Callable[[Float[Tensor, "batch ... d"], Rows], Outputs]
    loss: Callable[[Outputs, Rows], Float[Tensor, ""]]
    outcome: Callable[[Outputs], Outcome]

    def intervene(self, basis: Basis | None) -> Outcome:
        patched = self.base if basis is None else interchange(self.base, self.source, basis)
        batches = torch.arange(len(patched)).split(BATCH_SIZE)
        with torch.no_grad():
            return self.outcome(torch.cat([self.run(patched[rows], rows) for rows in batches]))

    def with_shuffled_sources(self, generator: torch.Generator) -> "Pairs":
        order = torch.randperm(len(self.source), generator=generator)
        return replace(self, source=self.source[order])


def score_row(control: str, outcome: Outcome, metric: Metric) -> Row:
    return Row(control, *measure(metric, outcome), raw=float(outcome.scores.double().mean()))


def as_ranks(rank: int | Iterable[int], d: int) -> list[int]:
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

    def fit(self, pairs: Pairs, rank: int) -> Basis:
        rotation = Rotation(pairs.base.shape[-1], rank, derive_seed(self.seed, "rotation"))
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

        for _ in Loop(rotation, loss_at, self.settings).updates():
            pass
        return rotation.basis

    def try_rank(self, pairs: Parts[Pairs], rank: int, site: Site | None = None) -> Candidate:
        basis = self.fit(pairs.fit, rank)
        check, test = pairs.validation.intervene(basis), pairs.test.intervene(basis)
        validation = point_score(str(choose_metric("das", check.variable)), check)
        row = score_row(MODEL_ROW, test, self.metric)
        return Candidate(replace(row, site=site, rank=rank, validation=validation), basis, test)

    def refit(self, fit: Pairs, test: Pairs, rank: int) -> Outcome:
        return test.intervene(self.fit(fit, rank))

    def control(self, name: str, pairs: Parts[Pairs], rank: int) -> Outcome:
        """One of the controls that need nothing but the pairs."""
        generator = seeded_generator(self.seed, name)
        if name == "null":
            shuffled = pairs.map(lambda part: part.with_shuffled_sources(generator))
            return self.refit(shuffled.fit, shuffled.test, rank)
        if name == "random_subspace":
            directions = torch.randn(pairs.test.base.shape[-1], rank, generator=generator)
            return pairs.test.intervene(torch.linalg.qr(directions).Q)
        return pairs.test.intervene(None)
