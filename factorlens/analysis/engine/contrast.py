"""Counterfactual episodes, with the model's activations and answers on each side."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.hooks import join
from factorlens.analysis.engine.metrics import ERROR_REMOVED, Estimate, Metric, Outcome
from factorlens.analysis.engine.positions import Vectors
from factorlens.analysis.engine.runner import Runner, collect
from factorlens.analysis.engine.scorers import Scorer, answers_differ, units_of
from factorlens.core.batch import Answers, Batch, Rows
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite, members, plain_sites
from factorlens.core.task import Counterfactuals, Task
from factorlens.core.variables import Continuous


@dataclass(eq=False)
class Contrast:
    """Each side runs once, when it is first needed, whatever the number of sites and steps.

    It serves these sites and any joint of them.
    """

    model: Model
    scorer: Scorer
    drawn: Counterfactuals
    sites: Sequence[AnySite] = ()
    _wanted: Answers | None = None

    def at(self, sites: Sequence[AnySite]) -> "Contrast":
        """The same episodes, for these sites. They run again only if a site is new."""
        is_served = set(plain_sites(sites)) <= set(plain_sites(self.sites))
        return self if is_served else replace(self, sites=sites)

    def with_source(self, source: Episodes, sites: Sequence[AnySite]) -> "Contrast":
        """For some of these sites. What has run of the base and the target is shared."""
        other = replace(self, drawn=self.drawn._replace(source=source), sites=sites)
        vars(other).update({n: v for n, v in vars(self).items() if n in ("base", "target")})
        return other

    def of_rows(self, rows: Rows | slice) -> "Contrast":
        """For no site yet."""
        drawn = Counterfactuals(*(each[rows] for each in self.drawn))
        wanted = None if self._wanted is None else self._wanted[rows]
        return Contrast(self.model, self.scorer, drawn, (), wanted)

    def of_telling_pairs(self, most: int) -> "Contrast":
        """At most so many of those whose right answers differ, if any do, for no site yet."""
        differs = answers_differ(self.scorer.task, self.drawn.base, self.drawn.target)
        return self.of_rows(differs.nonzero()[:most, 0] if differs.any() else slice(most))

    @cached_property
    def base(self) -> Runner:
        return self.runner(self.drawn.base, edit=self.sites, read=self.sites)

    @cached_property
    def target(self) -> Runner:
        runner = self.runner(self.drawn.target, read=self.sites)
        self._wanted = runner.unchanged
        return runner

    def source(self, site: AnySite) -> Vectors:
        return join([self._source[each] for each in members(site)])

    @torch.no_grad()
    def wanted(self) -> Answers:
        """The model's own answers on the true counterfactuals."""
        if self._wanted is None:
            self._wanted = self.runner(self.drawn.target).unchanged
        return self._wanted

    def prepare(self, episodes: Episodes) -> Batch:
        """Any episodes, row by row beside these."""
        return self.scorer.prepare(self.model, episodes, self.drawn.target, self.drawn.base)

    def runner(self, episodes: Episodes, **sites: Sequence[AnySite]) -> Runner:
        return Runner(self.model, self.scorer.task, self.prepare(episodes), **sites)

    def outcome(self, answers: Answers) -> Outcome:
        """Against the task's counterfactual answers."""
        return self.scorer.outcome(answers, self.drawn.target, self.base.unchanged)

    def given(self, answer: Callable[[Episodes], Answers]) -> Outcome | None:
        """`outcome`, for predictions that are no model's."""
        return self.scorer.given(answer, self.drawn.target, self.base.unchanged)

    def moved(self, answers: Answers) -> Float[Tensor, " n"]:
        """How far these are from the model's answers on the base, by the scorer's `distances`."""
        return self.scorer.distances(answers, self.base.unchanged, self.drawn.target)

    def missed(self, answers: Answers) -> Float[Tensor, " n"]:
        """Likewise, from those on the target."""
        return self.scorer.distances(answers, self.wanted(), self.drawn.target)

    @cached_property
    def response(self) -> Float[Tensor, " n"]:
        """How far a true change moves the model's answers."""
        return self.missed(self.base.unchanged)

    def following(self) -> Estimate:
        """What a true change of the latent gains the model, as a share of what it gains g."""
        found, exact = self.scorer.response(self.drawn, self.base.unchanged, self.wanted())
        gain = Metric("accuracy_gain")
        return Estimate.of(gain.resampled(found) / gain.resampled(exact, stream=1))

    def movement(self) -> Estimate:
        """How far that moves the model's answers, rightly or not, as a share of g's move.

        If g ignores the latent, it is a share of how far the answers of two episodes are apart.
        """
        base, _, target = self.drawn
        if not answers_differ(self.scorer.task, base, target).any():
            base = base[torch.arange(len(base)).roll(1)]
        whole = self.scorer.right_distances(base, target)
        moved = replace(self.left(whole - self.response), unchanged=whole)
        return ERROR_REMOVED.estimate(moved)

    def share(self, distances: Float[Tensor, " n"]) -> float:
        """Of the mean response."""
        whole = float(self.response.mean())
        return float(distances.mean()) / whole if whole else math.nan

    def left(self, distances: Float[Tensor, " n"]) -> Outcome:
        """What is left of the response, as an outcome for `ERROR_REMOVED`."""
        units = units_of(self.scorer.task, self.drawn.target)
        return Outcome(Continuous(), distances[:, None], distances, distances, units, self.response)

    def kept(self, answers: Answers) -> Estimate:
        """The share of the response that these answers keep, by the scorer's `disagreements`."""
        wanted, target = self.wanted(), self.drawn.target
        left, whole = (
            self.scorer.disagreements(e, wanted, target) for e in (answers, self.base.unchanged)
        )
        return ERROR_REMOVED.estimate(replace(self.left(left), unchanged=whole))

    @cached_property
    def _source(self) -> dict[AnySite, Vectors]:
        return collect(self.model, self.drawn.source, plain_sites(self.sites))


def warn_if_nothing_changes(task: Task, drawn: Counterfactuals, latent: str) -> None:
    if not answers_differ(task, drawn.base, drawn.target).any():
        warnings.warn(
            f"Changing {latent} changes no right answer in these episodes, so this score cannot "
            "show whether the model uses it. Choose a latent or a split in which it matters.",
            stacklevel=4,
        )
