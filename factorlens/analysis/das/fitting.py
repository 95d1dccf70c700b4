"""The interchange of a subspace, and fitting one to pairs of activations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import full_precision
from factorlens.analysis.engine.metrics import Outcome
from factorlens.analysis.engine.runner import BATCH_SIZE
from factorlens.core.batch import Rows
from factorlens.core.definition import TrainingSettings
from factorlens.core.episodes import sent
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed, seeded_generator
from factorlens.core.site import AnySite
from factorlens.training.batches import Epochs
from factorlens.training.graphs import replayed
from factorlens.training.loop import Loop

Directions = Float[Tensor, "d rank"]
Outputs = Float[Tensor, "batch ..."]
Rank = int | None
"""`None` leaves the rank to Boundless DAS."""

_ROUNDING = 1e-5  # of float32 values after a few layers, as a share of their size
_UNREAD = 0.01  # of a direction's variance
_MOST_SAMPLES = 8192
_QUIET_SHARES = (0.01, 0.3, 10.0)  # of a swapped direction's variance
_COST_OF_A_DIRECTION = 0.02  # in Boundless DAS, as a share of the loss without an intervention
_COST_OF_TILTING = 0.01  # likewise, for a tilt of 45 degrees
_HARMLESS = 0.005  # likewise
_MOST_DIRECTIONS = 64  # in Boundless DAS, where over 50 cost more than they can gain
_ROWS_TO_JUDGE_BY, _ROWS_A_GRADIENT = 256, 64
_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Swap:
    """It moves the base along `basis` until `reader` reads the source's values.

    Attributes:
        basis: Orthonormal columns.
        reader: With `reader.T @ basis` the identity. `None` is the basis itself.
    """

    basis: Directions
    reader: Directions | None = None

    @classmethod
    def along(cls, directions: Directions) -> Self:
        """The orthogonal swap of the columns' span."""
        return cls(torch.linalg.qr(directions.double()).Q.float())

    @classmethod
    def oblique(cls, writer: Directions, reader: Directions) -> Self:
        basis, scaling = torch.linalg.qr(writer.double())
        return cls(basis.float(), (reader.double() @ scaling.T).float())

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def reading(self) -> Directions:
        return self.basis if self.reader is None else self.reader

    @full_precision()
    def __call__(
        self, base: Float[Tensor, "*lead d"], source: Float[Tensor, "*lead d"]
    ) -> Float[Tensor, "*lead d"]:
        from factorlens.analysis.das.interventions import ObliqueIntervention, moved

        precise = base.to(torch.promote_types(base.dtype, torch.float32))
        swap = ObliqueIntervention(self.basis.to(precise), self.reading.to(precise))
        return (precise + moved(swap, source.to(precise) - precise)).to(base.dtype)

    def at_random(self, base: Tensor, source: Tensor, frame: "Frame", seed: int) -> "Swap | None":
        """One like it in other directions, among those in which these vectors differ."""
        generator = seeded_generator(seed, "random_subspace")
        if not (directions := torch.randn(frame.width, self.rank, generator=generator)).numel():
            return None
        return frame.swap(basis := Swap.along(directions).basis, basis)

    def padded(self, rank: int) -> "Swap":
        """With further directions that change nothing of what this one reads and writes."""
        if rank == self.rank:
            return self
        reader = self.reading.double()
        extra = torch.linalg.qr(reader, mode="complete").Q[:, self.rank : rank]
        extra_reader = extra - reader @ (self.basis.double().T @ extra)
        if self.reader is None:
            return Swap.along(torch.cat([reader, extra], dim=1))
        return Swap.oblique(torch.cat([self.basis, extra], 1), torch.cat([reader, extra_reader], 1))


class Frame(NamedTuple):
    """Coordinates in which some vectors vary alike in every direction, whatever their units.

    Directions in which nothing varies have no unit and are left out. So no fit can work through a
    direction that the model leaves dormant.
    """

    to_white: Float[Tensor, "d m"]
    from_white: Float[Tensor, "m d"]

    @classmethod
    @full_precision()
    def between(cls, base: Float[Tensor, "n ... d"], source: Float[Tensor, "n ... d"]) -> Self:
        """For the differences between these."""
        step = math.ceil(base[..., 0].numel() / _MOST_SAMPLES) or 1
        base, source = (each[::step].flatten(0, -2).double() for each in (base, source))
        differences, size = source - base, base.square().mean(0).sqrt()
        scale = differences.square().mean(0).sqrt()
        varies = scale > _ROUNDING / 10 * size
        if not varies.any():
            return cls(torch.zeros(len(scale), 0).double(), torch.zeros(0, len(scale)).double())
        inverse = scale.reciprocal().where(varies, 0)
        standard = differences * inverse / len(base) ** 0.5
        if standard.shape[0] < standard.shape[1]:
            _, spread, axes = torch.linalg.svd(standard, full_matrices=False)
        else:
            variances, columns = torch.linalg.eigh(standard.T @ standard)
            spread, axes = variances.flip(0).clamp(min=0).sqrt(), columns.flip(1).T
        kept = spread > _ROUNDING * (size * inverse)[varies].median().clamp(min=1)
        kept[0] = True
        spread, axes = spread[kept], axes[kept]
        if len(spread) > len(base) // 2:  # too few samples to tell the quiet directions' spreads
            spread = spread.clamp(min=spread[len(base) // 8])
        return cls(inverse[:, None] * axes.T / spread, spread[:, None] * axes * scale * varies)

    @property
    def width(self) -> int:
        return len(self.from_white)

    def swap(self, writer: Float[Tensor, "m rank"], reader: Float[Tensor, "m rank"]) -> Swap:
        return Swap.oblique(self.from_white.T @ writer.double(), self.to_white @ reader.double())

    def orthogonal_near(self, swap: Swap) -> list[Swap]:
        """A fit pins its reader down in loud directions, and its basis in quiet ones."""
        assert swap.reader is not None
        _, spread, axes = torch.linalg.svd(self.from_white, full_matrices=False)
        variances, reader = spread.square()[:, None], axes @ swap.reader.double()
        own = (variances * reader.square()).sum(0) / reader.square().sum(0)
        return [
            Swap.along(axes.T @ (reader * variances / (variances + quiet * own)))
            for quiet in _QUIET_SHARES
        ] + [Swap(swap.basis)]

    def ignoring(
        self, unwanted: Float[Tensor, "n ... d"], differences: Float[Tensor, "n ... d"]
    ) -> Swap | None:
        """The largest swap that reads nothing of `unwanted`, which is a part of the differences."""
        noise, whole = (e.flatten(0, -2).double() @ self.to_white for e in (unwanted, differences))
        shares, directions = torch.linalg.eigh(noise.T @ noise / len(noise))
        reader = directions[:, shares < _UNREAD]
        if not reader.numel():
            return None
        wanted = whole - noise
        return self.swap((torch.linalg.pinv(wanted @ reader) @ wanted).T, reader)

    def agreeing(
        self, first: Float[Tensor, "n ... m"], second: Float[Tensor, "n ... m"]
    ) -> Float[Tensor, "m m"]:
        """Orthonormal directions, first those along which these covary most."""
        products = first.flatten(0, -2).double().T @ second.flatten(0, -2).double()
        directions: Tensor = torch.linalg.eigh(products + products.T).eigenvectors.flip(1)
        return directions.float()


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
        sides = ((e - self.base).double() @ self.frame.to_white for e in (self.source, self.target))
        return self.frame.agreeing(*sides)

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
        loss = pairs.loss(run(base + change, rows), rows) / pairs.unchanged_loss
        return loss.add(cost * size)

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
