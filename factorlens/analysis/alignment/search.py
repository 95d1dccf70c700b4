"""Distributed alignment search on plain tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.analysis.alignment.rotation import BoundlessRotation, Rotation
from factorlens.analysis.alignment.swap import Frame, Swap
from factorlens.analysis.passes import BATCH_SIZE
from factorlens.analysis.plan import ThreeWaySplit
from factorlens.analysis.result import Row
from factorlens.analysis.scoring import Metric, Outcome, choose_metric, measure, point_score
from factorlens.core.checks import check_count, check_name, listed
from factorlens.core.definition import TrainingSettings
from factorlens.core.episodes import sent
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed, seeded_generator
from factorlens.core.site import (
    AnySite,
)
from factorlens.report.text import MODEL_ROW
from factorlens.training.batches import Epochs
from factorlens.training.graphs import replayed
from factorlens.training.loop import Loop

Rows = Int[Tensor, " batch"]
Outputs = Float[Tensor, "batch ..."]
Rank = int | None
"""`None` leaves the rank to Boundless DAS."""

BOUNDLESS = "boundless"
_COST_OF_A_DIRECTION = 0.02  # in Boundless DAS, as a share of the loss without an intervention
_COST_OF_TILTING = 0.01  # likewise, for a tilt of 45 degrees
_HARMLESS = 0.005  # likewise
_MOST_DIRECTIONS = 64  # in Boundless DAS, where over 50 cost more than they can gain
_ROWS_TO_JUDGE_BY, _ROWS_A_GRADIENT = 256, 64
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Pairs:
    """Base and source activations, with the rest of the model and the wanted answers.

    Attributes:
        run: The outputs when these rows' activations are replaced, on the new activations' device.
        run_to_score: The same, if `outcome` needs more of the outputs than `loss` does.
        loss: How far those outputs are from these rows' counterfactual answers.
        outcome: The outputs for all rows, scored.
        counterfactual: The model's outputs on true counterfactual inputs, if there are any.
        target: The activations on those inputs. They give a fit a start that needs no gradient.
        device: Where the rest of the model is. The tensors here, and all rows, are on the CPU.
        resumed: The model, if `run` only resumes it from the site. A fit may then replay that.
    """

    base: Float[Tensor, "n ... d"]
    source: Float[Tensor, "n ... d"]
    run: Callable[[Float[Tensor, "batch ... d"], Rows], Outputs]
    loss: Callable[[Outputs, Rows], Float[Tensor, ""]]
    outcome: Callable[[Outputs], Outcome]
    counterfactual: Callable[[], Outputs] | None = None
    target: Float[Tensor, "n ... d"] | None = None
    run_to_score: Callable[[Float[Tensor, "batch ... d"], Rows], Outputs] | None = None
    device: torch.device = _CPU
    resumed: Model | None = None

    @cached_property
    def frame(self) -> Frame:
        return Frame.between(self.base, self.source)

    @cached_property
    def changed_by_the_latent(self) -> Float[Tensor, "m m"]:
        """In the frame, the directions in which the source differs as the true target does."""
        assert self.target is not None
        sides = (self.source, self.target)
        return self.frame.agreeing(
            *((each - self.base).double() @ self.frame.to_white for each in sides)
        )

    @cached_property
    def steepest(self) -> Float[Tensor, "m m"] | None:
        """In the frame, the directions whose swap helps fastest, if there is a gradient."""
        rows, gradients = self._first_rows, list[Tensor]()
        for part in rows.split(_ROWS_A_GRADIENT):
            with torch.enable_grad():
                vectors = self.base[part].requires_grad_()
                if not (outputs := self.run(vectors, part)).requires_grad:
                    return None
                loss = self.loss(outputs, part)
                gradients += torch.autograd.grad(loss, vectors, materialize_grads=True)
        downhill = -torch.cat(gradients).nan_to_num().double() @ self.frame.from_white.T
        differences = (self.source[rows] - self.base[rows]).double() @ self.frame.to_white
        return self.frame.agreeing(differences, downhill)

    @cached_property
    def unchanged_loss(self) -> float:
        return abs(self.loss_under(None)) + 1e-30

    @torch.no_grad()
    def loss_under(self, swap: Swap | None) -> float:
        """On the first rows only."""
        rows = self._first_rows
        return float(self.loss(self.run(self._swapped(swap, rows), rows), rows))

    def ceiling(self) -> Outcome:
        assert self.counterfactual is not None
        return self.outcome(self.counterfactual())

    @torch.no_grad()
    def answers(self, swap: Swap | None) -> Outputs:
        batches, run = torch.arange(len(self.base)).split(BATCH_SIZE), self.run_to_score or self.run
        return torch.cat([run(self._swapped(swap, rows), rows) for rows in batches])

    def intervene(self, swap: Swap | None) -> Outcome:
        return self.outcome(self.answers(swap))

    def with_shuffled_sources(self, generator: torch.Generator) -> "Pairs":
        order = torch.randperm(len(self.source), generator=generator)
        return replace(self, source=self.source[order])

    @property
    def _first_rows(self) -> Rows:
        return torch.arange(min(len(self.base), _ROWS_TO_JUDGE_BY))

    def _swapped(self, swap: Swap | None, rows: Rows) -> Float[Tensor, "batch ... d"]:
        return self.base[rows] if swap is None else swap(self.base[rows], self.source[rows])


def score_row(control: str, outcome: Outcome, metric: Metric) -> Row:
    return Row(control, *measure(metric, outcome), raw=float(outcome.scores.double().mean()))


def as_ranks(rank: int | Iterable[int] | str, d: int) -> Sequence[Rank]:
    if isinstance(rank, str):
        check_name("rank", rank, [BOUNDLESS])
        return [None]
    ranks = counts_of(rank)
    if ranks[-1] > d:
        raise ValueError(
            f"rank={ranks[-1]} is more than the site's {d} dimensions, which is the limit."
        )
    return ranks


def counts_of(rank: int | Iterable[int], at_most: int | None = None) -> list[int]:
    given = listed("rank", rank) if isinstance(rank, Iterable) else [rank]
    if not given:
        raise ValueError("rank is empty. Give at least one.")
    return sorted({check_count("rank", each, at_most=at_most) for each in given})


class Candidate(NamedTuple):
    row: Row
    swap: Swap
    on_test: Outcome


@dataclass(frozen=True)
class Search:
    """Fits and scores subspaces in one way."""

    settings: TrainingSettings
    metric: Metric
    seed: int
    select_by: Metric | None = field(default=None, kw_only=True)

    def fit(self, pairs: Pairs, rank: Rank) -> Swap:
        """In the pairs' frame, so that units do not matter. It is oblique only where that helps."""
        d, width = pairs.base.shape[-1], pairs.frame.width
        if rank == d or not width:
            return Swap(torch.eye(d, rank or 1))
        if pairs.steepest is None and pairs.target is None:
            raise ValueError(
                "No gradient reaches the site, so no subspace can be fitted. Something after "
                "it replaces or detaches the activation, or runs under no_grad."
            )
        starts = [pairs.steepest, None if pairs.target is None else pairs.changed_by_the_latent]
        start = min(
            (each[:, : rank or _MOST_DIRECTIONS] for each in starts if each is not None),
            key=lambda each: pairs.loss_under(pairs.frame.swap(each, each)),
        )
        if rank is None:
            return _plainest(pairs, self._fit_boundless(pairs, start))
        found = [pairs.frame.swap(start, start)]
        if pairs.steepest is not None and rank < width:
            found.insert(0, self._refine(pairs, start))
        # The start can be best, where the answer is too rough a function to descend on.
        return _plainest(pairs, min(found, key=pairs.loss_under)).padded(rank)

    def _refine(self, pairs: Pairs, start: Float[Tensor, "m rank"]) -> Swap:
        rotation = Rotation(start, derive_seed(self.seed, "rotation"))

        def change(differences: Tensor, frame: Frame, progress: float) -> tuple[Tensor, Tensor]:
            writer, reader = (each.to(differences) for each in rotation())
            moved = differences @ (frame.to_white @ reader) @ (writer.T @ frame.from_white)
            return moved, _COST_OF_TILTING * rotation.tilt.square().sum()

        self._descend(pairs, rotation, change)
        return pairs.frame.swap(*(each.detach() for each in rotation()))

    def _fit_boundless(self, pairs: Pairs, start: Float[Tensor, "m most"]) -> Swap:
        rotation = BoundlessRotation(start, derive_seed(self.seed, "rotation"))

        def change(differences: Tensor, frame: Frame, progress: float) -> tuple[Tensor, Tensor]:
            rotation.anneal(progress)
            white = (differences @ frame.to_white).float()
            moved = rotation(white).to(differences) @ frame.from_white
            return moved, _COST_OF_A_DIRECTION * rotation.length

        self._descend(pairs, rotation, change)
        return pairs.frame.swap(rotation.basis, rotation.basis)

    def _descend(
        self,
        pairs: Pairs,
        rotation: nn.Module,
        change: Callable[[Tensor, Frame, float], tuple[Tensor, Tensor]],
    ) -> None:
        """`change` gives what to add to the base, and what that costs.

        On CUDA all of a step runs there, and the host does not wait for it. Rows are still drawn on
        the CPU, so that a seed gives the same fit. MPS lacks some of a rotation's linear algebra.
        """
        device = pairs.device if pairs.device.type == "cuda" else _CPU
        frame = Frame(*(each.to(device, pairs.base.dtype) for each in pairs.frame))
        epochs = Epochs(len(pairs.base), self.settings.batch_size, self.seed)

        def loss_at(step: int) -> Float[Tensor, ""]:
            rows = epochs.rows_at(step)
            base, source = sent(pairs.base[rows], device), sent(pairs.source[rows], device)
            with torch.autocast(device.type, enabled=False):
                moved, cost = change(source - base, frame, step / self.settings.steps)
            return pairs.loss(run(base + moved, rows), rows) / pairs.unchanged_loss + cost

        with (
            replayed(pairs.run, pairs.resumed) as run,
            progress_bar("Fitting a subspace", self.settings.steps, "step") as advance,
        ):
            for _ in Loop(rotation.to(device), loss_at, self.settings).updates():
                advance(1)
        rotation.cpu()

    def try_rank(
        self, pairs: ThreeWaySplit[Pairs], rank: Rank, site: AnySite | None = None
    ) -> Candidate:
        return self.score(pairs, self.fit(pairs.fit, rank), site)

    def score(self, pairs: ThreeWaySplit[Pairs], swap: Swap, site: AnySite | None) -> Candidate:
        check, test = pairs.validation.intervene(swap), pairs.test.intervene(swap)
        validation = point_score(choose_metric("das", check.variable, self.select_by), check)
        row = score_row(MODEL_ROW, test, self.metric)
        row = replace(row, site=site, rank=swap.rank, validation=validation)
        return Candidate(row, swap, test)

    def control(self, name: str, pairs: ThreeWaySplit[Pairs], rank: int) -> Outcome:
        """One of the controls that need nothing but the pairs."""
        generator = seeded_generator(self.seed, name)
        if name == "ceiling":
            return pairs.test.ceiling()
        if name == "null":
            shuffled = pairs.map(lambda part: part.with_shuffled_sources(generator))
            return shuffled.test.intervene(self.fit(shuffled.fit, rank))
        if name == "random_subspace":
            directions = torch.randn(pairs.fit.frame.width, rank, generator=generator)
            if directions.numel():
                basis = Swap.along(directions).basis
                return pairs.test.intervene(pairs.fit.frame.swap(basis, basis))
        return pairs.test.intervene(None)


def _plainest(pairs: Pairs, swap: Swap) -> Swap:
    """An orthogonal swap, if one does as well."""
    enough = pairs.loss_under(swap) + _HARMLESS * pairs.unchanged_loss
    orthogonal = min(pairs.frame.orthogonal_near(swap), key=pairs.loss_under)
    return orthogonal if pairs.loss_under(orthogonal) <= enough else swap
