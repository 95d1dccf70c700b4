"""Which heads and MLPs write a subspace?"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes

from factorlens.analysis.das.subspace import Subspace
from factorlens.analysis.engine.hooks import borrowed, join, placed
from factorlens.analysis.engine.metrics import ERROR_REMOVED, Outcome
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.result import Controls, Result, Row, leading
from factorlens.analysis.engine.runner import BATCH_SIZE, collect
from factorlens.analysis.engine.scan import best_index, choose_controls, selected_rows
from factorlens.analysis.erase import random_basis
from factorlens.analysis.residual_parts import (
    Bases,
    Coordinates,
    ResidualParts,
    Split,
    coarsest_dtype,
    is_stream,
)
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator, usual_defaults
from factorlens.core.site import AnySite, Joint, Site
from factorlens.core.task import Task
from factorlens.core.variables import Continuous, Latents
from factorlens.report.plots import fits_on_map, plot_bars, plot_share_map
from factorlens.report.text import MODEL_ROW

_BIASES = "biases"
_LARGEST_GAP = 1e-3  # as a share of the coordinates' spread
_HARMLESS_ROUNDING = 0.01  # likewise


class AttributionResult(Result):
    """The result of `attribute`. `.score` is the share of the writer that led on validation data.

    Attributes:
        total: The test episodes' coordinates in the subspace, `[episode, position, rank]`.
        parts: What each writer added to them, by its name. They sum to `total`.
        latents: Those episodes' latents.
    """

    total: Coordinates
    parts: Mapping[str, Coordinates]
    latents: Latents

    @property
    def shares(self) -> dict[str, float]:
        """Each part's covariance with the total, over the total's variance. They sum to 1."""
        return dict(zip(self.parts, (row.score for row in self._rows), strict=False))

    def plot(self, ax: Axes | None = None) -> Axes:
        """A map of layer against head or, if the parts do not fit on one, a bar for each."""
        table, inner = self.to_frame(), slice(1, len(self.parts) - 1)  # not embedding or biases
        heads = [row.site.head if isinstance(row.site, Site) else None for row in self._rows[inner]]
        if _BIASES in self.parts and fits_on_map(table[inner], heads):
            embedding, *_, biases = self.shares.values()
            return plot_share_map(table[inner], heads, embedding, biases, ax)
        return plot_bars(table, ax)

    def _readable(self) -> pd.DataFrame:
        return leading(self.to_frame())

    def _headline(self) -> str:
        return f"{super()._headline()}, the largest of {len(self.parts)} on validation data"


@usual_defaults()
def attribute(
    model: Model,
    task: Task,
    subspace: Subspace,
    *,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 1024,
    controls: Controls = True,
    seed: int = 0,
    allow_other_model: bool = False,
) -> AttributionResult:
    """Split a subspace's content into what the embedding, each head and each MLP wrote there.

    These are direct contributions: a head that only feeds a later MLP gets none. It raises unless
    the parts add up to the activation. In half precision they do so only to within rounding, and it
    warns if that is over 1% of the subspace's spread.

    At a `Joint` of heads or other outputs, the parts are the Joint's own sites: what each adds to
    the coordinates through its rows of the basis.

    Options that are not listed are `probe`'s.

    Args:
        subspace: One from `das`, or your own `Subspace(basis=..., site=...)`. Its site is in the
            residual stream, or directly after the final norm, as a bottleneck is, or it is a
            `Joint` of sites outside the residual stream.
        n_context: The context length. By default the subspace's, or the middle of the task's range.
        n_episodes: Validation data, on which the largest writer is picked, and test data take half
            as many each.
        controls: `False`, or `"random_subspace"`: that writer's share of a random subspace.
        allow_other_model: Accept a subspace that was fitted on other weights.
    """
    if not isinstance(subspace, Subspace):
        raise TypeError(
            f"Expected a Subspace, such as das(...).subspace or fl.Subspace(basis=..., site=...); "
            f"got {type(subspace).__name__}."
        )
    length = subspace.n_context if n_context is None else n_context
    plan = Plan.of(task, split, length, n_episodes, seed)
    chosen = choose_controls(controls, ["random_subspace"])
    validation, test = map(Plan.sample, plan.parts()[1:])
    generator = seeded_generator(seed, "random_subspace")
    at_random = random_basis(len(subspace.basis), subspace.rank, generator)
    with borrowed(model, task):
        [site] = placed(model, subspace._site_in(model, allow_other_model), test[:2])
        subspace._check_width(collect(model, test[:2], [site])[site])
        bases = torch.cat([subspace._swap.reading.double(), at_random], dim=1)
        split_of = _splitter(model, site, test, bases)
        earlier, found = (_in_passes(model, split_of, each) for each in (validation, test))
    missed = max(_check_sum(each, site, subspace.rank) for each in (earlier, found))
    if missed > _HARMLESS_ROUNDING:
        warnings.warn(
            f"In {coarsest_dtype(model)}, rounding makes the parts miss the activation by "
            f"{missed:.1%} of the subspace's spread. The shares may differ from float32's by more "
            "than that. For figures to publish, load the model in float32.",
            stacklevel=3,
        )

    own, random = slice(subspace.rank), slice(subspace.rank, None)
    swept = [
        Row(
            MODEL_ROW,
            *ERROR_REMOVED.estimate(_share(found, writer, own)),
            site=writer,
            label=None if writer else _BIASES,
            validation=ERROR_REMOVED.score(_share(earlier, writer, own)),
        )
        for writer in found.parts
    ]
    best = best_index(row.validation for row in swept)
    control = ERROR_REMOVED.estimate(_share(found, list(found.parts)[best], random))
    name = "a subspace" if subspace.target == Subspace.target else subspace.target
    rows = selected_rows(swept, best, [Row(each, *control) for each in chosen])
    parts = {str(at or _BIASES): each[..., own].float() for at, each in found.parts.items()}
    total, target = found.whole[..., own].float(), f"{name} in {site}"
    fields: dict[str, Any] = {"total": total, "parts": parts, "latents": test.latents}
    return AttributionResult._of("attribute", target, "variance_share", model, plan, rows, **fields)


def _splitter(
    model: Model, site: AnySite, episodes: Episodes, bases: Bases
) -> Callable[[Episodes], Split]:
    if not isinstance(site, Joint):
        return ResidualParts(model, site, episodes, bases).split
    if streams := list(filter(is_stream, site.sites)):
        raise ValueError(
            f"A Joint is split among its own sites, but {streams[0].hook} is itself a sum of "
            "what many wrote. Use a subspace at that one site, or at a Joint of heads."
        )

    def split(episodes: Episodes) -> Split:
        vectors = [each.double() for each in collect(model, episodes, site.sites).values()]
        whole = join(vectors)
        # Joined, each site's index shows which coordinates are its own.
        owners = join([torch.full_like(each[:1], n) for n, each in enumerate(vectors)])[0, 0]
        parts = (whole[..., owners == n] @ bases[owners == n] for n in range(len(vectors)))
        total = whole @ bases
        return Split(total, dict(zip(site.sites, parts, strict=True)), torch.zeros_like(total))

    return split


def _in_passes(model: Model, split_of: Callable[[Episodes], Split], episodes: Episodes) -> Split:
    """Of each pass, only the coordinates are kept."""
    size = model.prepare(episodes).episodes_per_pass(BATCH_SIZE)
    wholes, parts, roundings = zip(*map(split_of, episodes.batches(size)), strict=True)
    joined = {site: torch.cat([each[site] for each in parts]) for site in parts[0]}
    return Split(torch.cat(wholes), joined, torch.cat(roundings))


def _check_sum(split: Split, site: AnySite, rank: int) -> float:
    """By what share of its spread the parts miss the first subspace. Only rounding is allowed."""
    gaps, missed = sum(split.parts.values(), -split.whole), list[float]()
    by_basis = (each.split(rank, dim=-1) for each in (split.whole, gaps, split.rounding))
    for whole, gap, rounding in zip(*by_basis, strict=True):
        spread = (whole - whole.mean(0)).norm()
        if not missed and spread <= 1e-5 * whole.norm():
            raise ValueError(
                f"The subspace's content at {site} is the same in every episode, so there is "
                "no variance to share out. Choose a later site, or other directions."
            )
        if not gap.norm() <= max(_LARGEST_GAP * spread, rounding.norm()):
            raise ValueError(
                f"The embedding, heads, MLPs and biases do not add up to {site}: they miss by "
                f"{gap.norm() / spread:.1%} of its spread. The model may normalise or scale "
                "between them, or have a hook that edits the residual stream. Remove such hooks."
            )
        missed.append(float(gap.norm() / spread))
    return missed[0]


def _share(split: Split, writer: Site | None, basis: slice) -> Outcome:
    """An outcome whose share of error removed is covariance over variance."""
    part, whole = ((c - c.mean(0))[..., basis] for c in (split.parts[writer], split.whole))
    covariance, variance = (part * whole).sum((1, 2)), whole.square().sum((1, 2))
    left, rows = variance - covariance, torch.arange(len(whole))
    return Outcome(Continuous(), covariance[:, None], variance, left, rows, variance)
