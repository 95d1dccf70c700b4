"""The result of DAS, and the effect that normalises it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from factorlens.analysis.alignment.search import Candidate, score_row
from factorlens.analysis.alignment.subspace import Subspace
from factorlens.analysis.fitted import BySite, pack_all, unpack_all
from factorlens.analysis.result import Result, best_index, mark_selected
from factorlens.analysis.scoring import (
    Estimate,
    Metric,
    Outcome,
    bootstrap,
    choose_metric,
    metric_name,
    summarise,
)
from factorlens.core import storage
from factorlens.report.text import MODEL_ROW, format_score

_CLEAR_GAP = 0.05


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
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
        return BySite(self._subspaces)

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
        return f"{super()._headline()}, rank {self.rank}; effect {effect}"

    def _pack(self) -> tuple[dict[str, Any], storage.Tensors]:
        return pack_all(self._subspaces)

    @classmethod
    def _unpack(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> dict[str, Any]:
        return {"_subspaces": unpack_all(Subspace, record, tensors)}


def das_result(
    latent: str,
    split: str,
    metric: Metric,
    candidates: Sequence[Candidate],
    controls: Mapping[str, Outcome],
    subspaces: Sequence[Subspace],
    origin: Mapping[str, str],
    best: int | None = None,
) -> DASResult:
    """The result of a sweep whose controls ran at its best site and rank."""
    swept = [candidate.row for candidate in candidates]
    best = best_index(swept) if best is None else best
    if effect := _effect(candidates[best].on_test, controls):
        swept[best] = replace(
            swept[best], effect=effect.score, effect_low=effect.low, effect_high=effect.high
        )
    rows = mark_selected(swept, best) + [
        replace(score_row(name, outcome, metric), site=swept[best].site, rank=swept[best].rank)
        for name, outcome in controls.items()
    ]
    return DASResult(
        analysis="das",
        target=latent,
        split=split,
        metric=metric_name(metric),
        origin=origin,
        _rows=tuple(replace(row, n_context=subspaces[0].n_context) for row in rows),
        _subspaces=tuple(subspaces),
    )


def _effect(outcome: Outcome, controls: Mapping[str, Outcome]) -> Estimate | None:
    if "null" not in controls or "ceiling" not in controls:
        return None
    metric = choose_metric("das", outcome.variable)
    found, null, ceiling = (
        bootstrap(metric, each, stream=stream)
        for stream, each in enumerate((outcome, controls["null"], controls["ceiling"]))
    )
    # At a high rank, strangers' activations do harm. Doing less harm than they do is no effect.
    null = null.clamp(min=0)
    if not summarise(ceiling - null).low >= _CLEAR_GAP:
        return None
    return summarise((found - null) / (ceiling - null))
