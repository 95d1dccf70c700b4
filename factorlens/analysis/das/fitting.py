"""Fitting one subspace to pairs of activations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.analysis.das.swap import Frame, Swap
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.metrics import Outcome
from factorlens.analysis.engine.runner import BATCH_SIZE
from factorlens.core.batch import Rows
from factorlens.core.definition import TrainingSettings
from factorlens.core.episodes import sent
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
from factorlens.core.site import AnySite
from factorlens.training.batches import Epochs
from factorlens.training.graphs import replayed
from factorlens.training.loop import Loop

Outputs = Float[Tensor, "batch ..."]
Rank = int | None
"""`None` leaves the rank to Boundless DAS."""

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

    @classmethod
    def at(cls, site: AnySite, contrast: Contrast, fit_to: str = "task") -> Self:
        scorer, target = contrast.scorer, contrast.drawn.target

        def loss(outputs: Outputs, rows: Rows) -> Float[Tensor, ""]:
            device = outputs.device
            episodes = target[rows]._map(lambda v: sent(v, device) if isinstance(v, Tensor) else v)
            if fit_to == "model":
                return scorer.divergence(outputs, sent(contrast.wanted()[rows], device), episodes)
            return scorer.loss(outputs, episodes)

        # A fit to the model's own answers runs the true counterfactuals anyway.
        on_target = contrast.target.vectors(site) if fit_to == "model" else None
        source = contrast.source(site)  # before the base, whose shortcut takes what memory is left
        return cls(
            contrast.base.vectors(site),
            source,
            run=partial(contrast.base.patched, site, settle=False),
            run_to_score=partial(contrast.base.patched, site),
            loss=loss,
            outcome=contrast.outcome,
            counterfactual=contrast.wanted,
            target=on_target,
            device=contrast.model.device,
            resumed=contrast.model if contrast.base.resumes_from(site) else None,
        )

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


def fit_swap(pairs: Pairs, rank: Rank, settings: TrainingSettings, seed: int) -> Swap:
    """In the pairs' frame, so that units do not matter. It is oblique only where that helps."""
    from factorlens.analysis.das.interventions import BoundlessRotation, Rotation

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

    def descend(kind: type[Rotation | BoundlessRotation], cost: float) -> Swap:
        rotation = kind(start, derive_seed(seed, "rotation"))
        _descend(pairs, rotation, cost, settings, seed)
        return pairs.frame.swap(*(each.detach() for each in rotation.directions()))

    if rank is None:
        return _plainest(pairs, descend(BoundlessRotation, _COST_OF_A_DIRECTION))
    found = [pairs.frame.swap(start, start)]
    if pairs.steepest is not None and rank < width:
        found.insert(0, descend(Rotation, _COST_OF_TILTING))
    # The start can be best, where the answer is too rough a function to descend on.
    return _plainest(pairs, min(found, key=pairs.loss_under)).padded(rank)


def _descend(
    pairs: Pairs, rotation: nn.Module, cost: float, settings: TrainingSettings, seed: int
) -> None:
    """On CUDA all of a step runs there, and the host does not wait for it.

    Rows are still drawn on the CPU, so that a seed gives the same fit. MPS lacks some of a
    rotation's linear algebra.
    """
    device = pairs.device if pairs.device.type == "cuda" else _CPU
    frame = Frame(*(each.to(device, pairs.base.dtype) for each in pairs.frame))
    epochs = Epochs(len(pairs.base), settings.batch_size, seed)

    def loss_at(step: int) -> Float[Tensor, ""]:
        rows = epochs.rows_at(step)
        base, source = sent(pairs.base[rows], device), sent(pairs.source[rows], device)
        with torch.autocast(device.type, enabled=False):
            change, size = rotation(source - base, frame, step / settings.steps)
        loss: Tensor = (
            pairs.loss(run(base + change, rows), rows) / pairs.unchanged_loss + cost * size
        )
        return loss

    with (
        replayed(pairs.run, pairs.resumed) as run,
        progress_bar("Fitting a subspace", settings.steps, "step") as advance,
    ):
        for _ in Loop(rotation.to(device), loss_at, settings).updates():
            advance(1)
    rotation.cpu()


def _plainest(pairs: Pairs, swap: Swap) -> Swap:
    """An orthogonal swap, if one does as well."""
    enough = pairs.loss_under(swap) + _HARMLESS * pairs.unchanged_loss
    orthogonal = min(pairs.frame.orthogonal_near(swap), key=pairs.loss_under)
    return orthogonal if pairs.loss_under(orthogonal) <= enough else swap
