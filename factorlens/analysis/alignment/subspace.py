"""A fitted subspace, as a tensor operation and as a hook."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from jaxtyping import Float
from scipy import linalg
from torch import Tensor

from factorlens.analysis.alignment.pairs import Pairing, pairs_at, scorer_and_metric
from factorlens.analysis.alignment.search import Candidate, score_row
from factorlens.analysis.alignment.swap import Swap
from factorlens.analysis.answers import ContextFree
from factorlens.analysis.fitted import Fitted
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import (
    Activation,
    Hook,
    Vectors,
    borrowed,
    collect,
    join,
    overwrite,
    read,
    together,
    unjoin,
    with_vectors,
)
from factorlens.analysis.plan import Plan, usual_length
from factorlens.analysis.rerunning.contrast import Contrast
from factorlens.analysis.result import Result
from factorlens.analysis.scoring import Metric, metric_name
from factorlens.core import storage
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import (
    Site,
    members,
)
from factorlens.core.task import Task, check_task
from factorlens.report.text import MODEL_ROW


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Subspace(Fitted):
    """Directions in a site's raw activations.

    Attributes:
        basis: Orthonormal columns: the directions along which a swap moves the activation.
        reader: If the swap is oblique, the directions that it reads, with `reader.T @ basis` the
            identity. `None` reads the basis itself.
        differ: The kind of pairs that it was fitted on, as in `das`.
        same_query: Likewise.
        n_query: Likewise.
    """

    basis: Float[Tensor, "d rank"]
    differ: str = "one"
    same_query: bool = False
    n_query: int = 1
    reader: Float[Tensor, "d rank"] | None = None

    _kind = "subspace"

    @usual_defaults()
    def __post_init__(self) -> None:
        if isinstance(self.site, str):
            object.__setattr__(self, "site", Site(self.site))
        basis = self.basis.detach().cpu().float()
        if basis.ndim != 2 or not _are_dual(basis, basis):
            raise ValueError(
                "basis must be [d, rank] with orthonormal columns; torch.linalg.qr makes one."
            )
        if self.reader is not None and not _are_dual(self.reader.detach().cpu(), basis):
            raise ValueError(
                "reader.T @ basis must be the identity. For an orthogonal swap along a new basis, "
                "pass reader=None."
            )

    @classmethod
    def _fitted_on(
        cls, pairing: Pairing, n_context: int, found: Candidate, model_fingerprint: str
    ) -> Self:
        return cls(
            **found.swap._asdict(),
            site=found.row.site,
            target=pairing.latent,
            n_context=n_context,
            model_fingerprint=model_fingerprint,
            differ=pairing.differ,
            same_query=pairing.same_query,
            n_query=pairing.n_query,
        )

    @property
    def rank(self) -> int:
        return self.basis.shape[-1]

    def angles(self, other: "Subspace | Float[Tensor, 'd k']") -> Float[Tensor, " min_rank"]:
        """The principal angles to another subspace, or to a matrix's columns, in rising degrees."""
        columns = other.basis if isinstance(other, Subspace) else other.detach().cpu()
        if columns.ndim != 2:
            raise ValueError(f"Give the directions as columns, [d, k]; got {list(columns.shape)}.")
        self._check_width(columns.T)
        radians = linalg.subspace_angles(self.basis.double().numpy(), columns.double().numpy())
        return torch.from_numpy(radians).flip(0).rad2deg().float()

    def interchange(
        self, base: Float[Tensor, "*lead d"], source: Float[Tensor, "*lead d"]
    ) -> Float[Tensor, "*lead d"]:
        """The base, with its part in the subspace replaced by the source's."""
        self._check_width(base, source)
        return self._swap(base, source)

    @usual_defaults()
    def hook(
        self,
        model: Model,
        source: Episodes,
        *,
        allow_other_model: bool = False,
        base: Episodes | None = None,
    ) -> Hook:
        """A TransformerLens hook that swaps in the source's part of the subspace.

        The source runs once, now. It has one episode or as many as the base, and its context may
        be of another length. A `Joint` of several hook points also needs the `base` that the hook
        is for, because what it writes at the first depends on the last.
        """
        with borrowed(model):
            site = self._site_in(model, allow_other_model)
            sites, vectors = members(site), collect(model, source, [site])[site]
            is_spread = len({each.hook for each in sites}) > 1
            if is_spread and base is None:
                raise ValueError(
                    f"This subspace spans several hook points ({site.hook}), so its hook has to "
                    "know the episodes that it will run on. Pass them as base=."
                )
            known = [*collect(model, base, sites).values()] if is_spread and base else []

        def swapped(own: list[Vectors]) -> list[Vectors]:
            whole = join(own)
            for axis, what in enumerate(("episodes", f"positions at {site}")):
                if vectors.shape[axis] not in (1, whole.shape[axis]):
                    raise ValueError(
                        f"The source has {vectors.shape[axis]} {what}, and the base has "
                        f"{whole.shape[axis]}. Give the source as many, or one."
                    )
            return unjoin(self.interchange(whole, vectors), own)

        def swap(activation: Activation, hook: object) -> Activation:
            new = swapped([read(model, each, activation) for each in sites])
            for each, own in zip(sites, new, strict=True):
                activation = with_vectors(model, each, activation, own)
            return activation

        if known:
            return together(
                [overwrite(model, *pair) for pair in zip(sites, swapped(known), strict=True)],
                model,
            )
        return together([(sites[0].hook, swap)])

    @usual_defaults()
    def score(
        self,
        model: Model,
        task: Task,
        *,
        latent: str | None = None,
        differ: str | None = None,
        same_query: bool | None = None,
        split: str = "test",
        n_context: int | None = None,
        n_episodes: int = 1024,
        metric: Metric | None = None,
        seed: int = 0,
        allow_other_model: bool = False,
    ) -> Result:
        """Score the subspace on new pairs without refitting it. The options are `das`'s."""
        length = usual_length(check_task(task), self.n_context if n_context is None else n_context)
        plan = Plan(task, split, length, n_episodes, seed)
        if latent is None and self.target == Fitted.target and self.target not in task.latents:
            raise ValueError("This subspace was not fitted for a latent. Name one with latent=.")
        latent = latent or self.target
        same_query = self.same_query if same_query is None else same_query
        pairing = Pairing(latent, differ or self.differ, same_query, self.n_query)
        with borrowed(model, task):
            site = self._site_in(model, allow_other_model)
            scorer, metric = scorer_and_metric(model, plan, metric)
            contrast = Contrast(model, scorer, pairing.draw(plan.scoring()), [site])
            pairs = pairs_at(contrast, site)
            self._check_width(pairs.base)
            context_free = ContextFree(task, length, seed)(contrast.drawn.target)
            rows = (
                score_row(MODEL_ROW, pairs.intervene(self._swap), metric),
                score_row("context_free", contrast.given(context_free), metric),
                score_row("no_intervention", pairs.intervene(None), metric),
            )
        return Result(
            analysis="das",
            target=latent,
            split=split,
            metric=metric_name(metric),
            origin=origin_of(model, seed) | scorer.origin,
            _rows=tuple(replace(row, site=site, rank=self.rank, n_context=length) for row in rows),
        )

    @property
    def _swap(self) -> Swap:
        return Swap(self.basis, self.reader)

    def _check_width(self, *activations: Float[Tensor, "... d"]) -> None:
        for activation in activations:
            if activation.shape[-1] != len(self.basis):
                raise ValueError(
                    f"The subspace lies in {len(self.basis)} dimensions, but the activation has "
                    f"{activation.shape[-1]}."
                )

    def _pack(self) -> tuple[dict[str, Any], storage.Tensors]:
        pairs = {"differ": self.differ, "same_query": self.same_query, "n_query": self.n_query}
        tensors = {name: each for name, each in self._swap._asdict().items() if each is not None}
        return {"origin": self._origin(), "pairs": pairs}, tensors

    @classmethod
    def _unpack(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> Self:
        return cls(
            **cls._read_origin(record["origin"]),
            **record["pairs"],
            basis=tensors["basis"],
            reader=tensors.get("reader"),
        )

    def __repr__(self) -> str:
        return (
            f"Subspace({self.target!r}, site={self.site!r}, rank {self.rank} of {len(self.basis)})"
        )


def _are_dual(reader: Float[Tensor, "d rank"], basis: Float[Tensor, "d rank"]) -> bool:
    if reader.shape != basis.shape:
        return False
    reader, basis = reader.double(), basis.double()  # which a user's autocast leaves alone
    errors = (reader.T @ basis - torch.eye(basis.shape[1]).to(basis)).abs()
    return bool((errors <= 1e-3 * reader.norm(dim=0)[:, None].clamp(min=1)).all())
