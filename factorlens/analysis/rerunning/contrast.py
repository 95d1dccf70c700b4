"""Counterfactual episodes, with the model's activations and answers on each side."""

from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.passes import Vectors, check_pairing, collect, join, predict
from factorlens.analysis.rerunning.reruns import Reruns
from factorlens.analysis.scorers import Scorer, WholeAnswers
from factorlens.analysis.scoring import Outcome
from factorlens.core.batch import Answers, Splice
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite, members, plain_sites
from factorlens.core.task import Counterfactuals


class Contrast:
    """Each side runs once, when it is first needed, whatever the number of sites and steps.

    It serves these sites and any joint of them.
    """

    def __init__(
        self,
        model: Model,
        scorer: Scorer,
        drawn: Counterfactuals,
        sites: Sequence[AnySite] = (),
        wanted: Answers | None = None,
    ) -> None:
        check_pairing(model, scorer.task)
        self.model, self.scorer, self.task, self.drawn = model, scorer, scorer.task, drawn
        self._sites, self._wanted = plain_sites(sites), wanted

    def at(self, sites: Sequence[AnySite]) -> "Contrast":
        """The same episodes, for these sites. They run again only if a site is new."""
        if set(plain_sites(sites)) <= set(self._sites):
            return self
        return Contrast(self.model, self.scorer, self.drawn, sites, self._wanted)

    def with_source(self, source: Episodes, sites: Sequence[AnySite]) -> "Contrast":
        """For some of these sites. What has run of the base and the target is shared."""
        drawn = self.drawn._replace(source=source)
        other = Contrast(self.model, self.scorer, drawn, sites, self._wanted)
        vars(other).update({n: v for n, v in vars(self).items() if n in ("base", "_target")})
        return other

    def of_rows(self, rows: Int[Tensor, " n"]) -> "Contrast":
        """These rows, as far as there are so many."""
        rows = rows[rows < len(self.drawn.base)]
        drawn = Counterfactuals(*(each[rows] for each in self.drawn))
        wanted = None if self._wanted is None else self._wanted[rows]
        return Contrast(self.model, self.scorer, drawn, self._sites, wanted)

    @cached_property
    def base(self) -> Reruns:
        return self._run(self.drawn.base, self._sites, resumable=True)

    def source(self, site: AnySite) -> Vectors:
        return join([self._source[each] for each in members(site)])

    def target(self, site: AnySite) -> Vectors:
        return self._target.vectors(site)

    @torch.no_grad()
    def wanted(self) -> Answers:
        """The model's own answers on the true counterfactuals."""
        if self._wanted is None:
            self._wanted = self.answers_to(self.drawn.target)
        return self._wanted

    def predictions(self) -> Answers:
        """Those for the base, also where its answers are graded whole."""
        if isinstance(self.scorer, WholeAnswers):
            return predict(self.model, self.task, self.drawn.base)
        return self.base.unchanged

    def answers_to(self, episodes: Episodes) -> Answers:
        """For other episodes, row by row beside these."""
        return self._run(episodes, ()).unchanged

    def splice(self, other: Episodes) -> Splice | None:
        """Into the base."""
        base = self.scorer.prepare(self.model, self.drawn.base, self.drawn)
        return base.splice(self.scorer.prepare(self.model, other, self.drawn))

    def outcome(self, answers: Answers) -> Outcome:
        """Against the task's counterfactual answers."""
        return self.scorer.outcome(answers, self.drawn.target, self.base.unchanged)

    def given(self, predictions: Answers) -> Outcome:
        """`outcome`, for predictions that are no model's."""
        return self.scorer.given(predictions, self.drawn.target, self.base.unchanged)

    def distances(self, first: Answers, second: Answers) -> Float[Tensor, " n"]:
        return self.scorer.distances(first, second, self.drawn.target)

    def response(self) -> float:
        """How far a true change moves the model's answers, by `distances`."""
        return float(self.distances(self.base.unchanged, self.wanted()).mean())

    @cached_property
    def _source(self) -> dict[AnySite, Vectors]:
        return collect(self.model, self.drawn.source, self._sites)

    @cached_property
    def _target(self) -> Reruns:
        passed = self._run(self.drawn.target, self._sites)
        self._wanted = passed.unchanged
        return passed

    def _run(self, episodes: Episodes, sites: Sequence[AnySite], resumable: bool = False) -> Reruns:
        batch = self.scorer.prepare(self.model, episodes, self.drawn)
        return Reruns(
            self.model, self.task, episodes, sites, read=True, resumable=resumable, prepared=batch
        )
