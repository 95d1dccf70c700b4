"""A fitted subspace, as a tensor operation and as a hook, and the result that holds it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from scipy import linalg
from torch import Tensor

from factorlens.analysis.das.fitting import Pairs, Swap
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.edits import Edit
from factorlens.analysis.engine.hooks import Hook, borrowed
from factorlens.analysis.engine.metrics import Metric, MetricOption, Outcome
from factorlens.analysis.engine.plan import Pairing, Plan
from factorlens.analysis.engine.positions import Vectors
from factorlens.analysis.engine.result import BySite, Fitted, Result, Row
from factorlens.analysis.engine.runner import collect, users_hook
from factorlens.analysis.engine.scorers import ContextFree, pair_scorer
from factorlens.core.algorithms import Algorithm
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import Site, members
from factorlens.core.task import Task
from factorlens.report.text import MODEL_ROW, format_score

_BY_HEAD = ("hook_q", "hook_k", "hook_v", "hook_z", "hook_result")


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
            edit = _Interchange(site, collect(model, source, [site])[site], subspace=self)
            return users_hook(model, [edit], base)

    @usual_defaults()
    def to_pyvene(self) -> Any:
        """The swap as an intervention for pyvene's `IntervenableModel`, at this site's hook point.

        It is pyvene's own `LowRankRotatedSpaceIntervention` or, for an oblique swap or a head, a
        subclass. For a `Joint` of positions, give pyvene those positions in the joint's order.
        """
        from factorlens.analysis.das import interventions

        sites = members(self.site) if self.site else ()
        heads = [each.head for each in sites if each.head is not None]
        is_of_heads = len(heads) == len(sites) and len({each.position for each in sites}) == 1
        n_hooks = len({each.hook for each in sites})
        is_of_tokens = not heads and n_hooks == 1 < len(sites)
        if n_hooks > 1 or (len(sites) > 1 and is_of_heads == is_of_tokens):
            raise ValueError(
                f"pyvene changes one hook point at a time, at some tokens or in some heads, and "
                f"this subspace lies in {self.site}. Use its hook instead."
            )
        options = {"keep_last_dim": not is_of_tokens}  # pyvene would join a site's positions
        has_head_axis = heads or any(each.hook.endswith(_BY_HEAD) for each in sites)
        if self.reader is None and not has_head_axis:
            return interventions.orthogonal_intervention(self.basis.float(), **options)
        writer, reader = self.basis.clone(), self._swap.reading.clone()
        return interventions.ObliqueIntervention(writer, reader, heads or None, **options)

    @usual_defaults()
    def score(
        self,
        model: Model,
        task: Task,
        *,
        latent: str | None = None,
        algorithm: Algorithm | str | None = None,
        differ: str | None = None,
        same_query: bool | None = None,
        split: str = "test",
        n_context: int | None = None,
        n_episodes: int = 1024,
        metric: MetricOption | None = None,
        seed: int = 0,
        allow_other_model: bool = False,
    ) -> Result:
        """Score the subspace on new pairs without refitting it. The options are `das`'s."""
        length = self.n_context if n_context is None else n_context
        plan = Plan.of(task, split, length, n_episodes, seed, algorithm)
        if latent is None and self.target == Fitted.target and self.target not in task.latents:
            raise ValueError("This subspace was not fitted for a latent. Name one with latent=.")
        same_query = self.same_query if same_query is None else same_query
        pairing = Pairing(latent or self.target, differ or self.differ, same_query, self.n_query)
        with borrowed(model, task):
            site, scorer = self._site_in(model, allow_other_model), pair_scorer(model, plan, metric)
            contrast = Contrast(model, scorer, pairing.draw(plan.scoring()), [site])
            self._check_width((pairs := Pairs.at(site, contrast)).base)
            outcomes = {
                MODEL_ROW: pairs.intervene(self._swap),
                "context_free": contrast.given(ContextFree(replace(plan, task=task))),
                "no_intervention": pairs.intervene(None),
            }
        rows = [swap_row(name, each, scorer.metric) for name, each in outcomes.items() if each]
        rows = [replace(row, site=site, rank=self.rank) for row in rows]
        return Result._of("das", pairing.latent, scorer.metric.name, model, plan, rows, scorer)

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

    def __repr__(self) -> str:
        return (
            f"Subspace({self.target!r}, site={self.site!r}, rank {self.rank} of {len(self.basis)})"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _Interchange(Edit):
    """Its value is the source's whole vectors."""

    subspace: Subspace

    def __call__(self, vectors: Vectors) -> Vectors:
        return self.subspace.interchange(vectors, super().__call__(vectors))


class DASResult(Result):
    """The result of `das` or `das_tensors`. A control that did not run is `None`."""

    _subspaces: tuple[Subspace, ...]

    @property
    def effect(self) -> float | None:
        """(score - null) / (ceiling - null), in the default metric. A negative null counts as 0.

        It is `None` unless the interval of ceiling - null lies above 0.05.
        """
        return self._selected[MODEL_ROW].effect

    @property
    def effect_interval(self) -> tuple[float, float] | None:
        """The effect's 95% bootstrap interval."""
        row = self._selected[MODEL_ROW]
        if row.effect_low is None or row.effect_high is None:
            return None
        return row.effect_low, row.effect_high

    @property
    def subspace(self) -> Subspace:
        """The subspace at the selected site and rank.

        For an autoencoder it is the span of the features' decoder directions. Its swap is linear,
        and scores `controls["decoder_span"]`.
        """
        return next(subspace for subspace in self._subspaces if subspace.site == self.site)

    @property
    def subspaces(self) -> BySite[Subspace]:
        """The subspace at each swept site's best rank, by `Site` or by hook name."""
        return BySite((each.site, each) for each in self._subspaces)

    @property
    def rank(self) -> int:
        """The selected rank or, for an autoencoder, number of features."""
        return self._selected[MODEL_ROW].rank or self.subspace.rank

    @property
    def null(self) -> float | None:
        """The score of a subspace refitted with shuffled sources."""
        return self.controls.get("null")

    @property
    def ceiling(self) -> float | None:
        """The score of the model on a true counterfactual context."""
        return self.controls.get("ceiling")

    @property
    def isolation(self) -> float | None:
        """The score when refitted on pairs that differ in all latents, if there are others."""
        return self.controls.get("isolation")

    @property
    def raw(self) -> float | None:
        """The IIA or, in regression, the counterfactual MSE, before any adjustment."""
        return self._selected[MODEL_ROW].raw

    @property
    def raw_no_intervention(self) -> float | None:
        """The same without the intervention."""
        return self._selected["no_intervention"].raw

    def _headline(self) -> str:
        effect = format_score(self.effect, "effect")
        if self.effect_interval:
            effect += " [{:z.3f}, {:z.3f}]".format(*self.effect_interval)
        elif self.null is not None and self.ceiling is not None:
            effect += ", since the ceiling is not clearly above the null and 0"
        else:
            effect += " without a null and a ceiling"
        return f"{super()._headline()}, rank {self.rank}; effect {effect}"


def swap_row(control: str, outcome: Outcome, metric: Metric) -> Row:
    return Row(control, *metric.estimate(outcome), raw=float(outcome.scores.double().mean()))


def _are_dual(reader: Float[Tensor, "d rank"], basis: Float[Tensor, "d rank"]) -> bool:
    if reader.shape != basis.shape:
        return False
    reader, basis = reader.double(), basis.double()  # which a user's autocast leaves alone
    errors = (reader.T @ basis - torch.eye(basis.shape[1]).to(basis)).abs()
    return bool((errors <= 1e-3 * reader.norm(dim=0)[:, None].clamp(min=1)).all())
