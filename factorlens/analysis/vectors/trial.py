"""What task vectors and function vectors share: one class's episodes, and the zero-shot test."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.interventions.given_latents import check_has_g, episodes_with, latents_for
from factorlens.analysis.interventions.result import SiteSweep
from factorlens.analysis.interventions.value_setting import checked_values
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import Hook, borrowed, checked_sites, placed, together
from factorlens.analysis.plan import Plan, ThreeWaySplit
from factorlens.analysis.rerunning.changes import Change
from factorlens.analysis.scoring import Metric, Outcome
from factorlens.analysis.vectors.result import MODES, applying
from factorlens.core.batch import Rows
from factorlens.core.checks import check_count, check_name
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite, Site, Sites, members
from factorlens.core.task import Task, TextTask
from factorlens.core.variables import Categorical

OTHER = "other_vector"

BySite = Mapping[Site, Float[Tensor, "#batch d"]]

_MORE_WITHOUT_CONTEXT = 4  # such prompts are short, and many are the same
_PAPERS_CONTEXT = 10


def plan_for(
    model: Model, task: Task, split: str, n_context: int | None, n_episodes: int, seed: int
) -> Plan:
    """For a language model, as many examples as Todd et al. use, if the lists and it allow that."""
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    if n_context is None and isinstance(task, TextTask) and plan.n_context < _PAPERS_CONTEXT:
        longer = replace(plan, n_context=_PAPERS_CONTEXT)
        with borrowed(model, task), suppress(ValueError):
            if model.prepare(longer.parts().fit.sample()).can_grade:
                return longer
    return plan


@dataclass(frozen=True)
class Aim:
    """One class of one latent."""

    task: Task
    latent: str
    value: int

    @classmethod
    def of(cls, task: Task, value: int | str, latent: str | None) -> Self:
        check_has_g(task, "A vector")
        usable = {
            name: variable
            for name, variable in task.latents.items()
            if isinstance(variable, Categorical) and not variable.shape
        }
        if latent is None and len(usable) != 1:
            raise ValueError(
                f"A vector stands for one class of a latent, and {type(task).__name__} has "
                + (f"several: name one of {list(usable)} with latent=." if usable else "none.")
            )
        latent = next(iter(usable)) if latent is None else latent
        check_name("latent with one class label", latent, usable)
        names = getattr(task, "class_names", {})
        (found,) = checked_values({latent: usable[latent]}, value, names)
        return cls(task, latent, int(found))

    def __str__(self) -> str:
        names = getattr(self.task, "class_names", {}).get(self.latent)
        return f"{self.latent} = {names[self.value] if names else self.value}"

    def episodes(self, plan: Plan) -> Episodes:
        latents = dict(latents_for(plan, "vectors"))
        latents[self.latent] = latents[self.latent].clone().fill_(self.value)
        return episodes_with(plan, latents)

    def other(self, plan: Plan) -> Self | None:
        """Another class that the task draws, if there is one."""
        drawn = latents_for(plan, "another class")[self.latent].tolist()
        return next((replace(self, value=each) for each in drawn if each != self.value), None)


@dataclass(frozen=True)
class ZeroShotTrial:
    """Applies vectors to queries that have no context."""

    model: Model
    aim: Aim
    plans: ThreeWaySplit[Plan]
    sweep: SiteSweep
    sites: Sequence[AnySite]
    mode: str

    @classmethod
    def of(
        cls,
        model: Model,
        aim: Aim,
        plan: Plan,
        sites: Sites,
        mode: str,
        metric: Metric | None,
        select_by: Metric | None,
    ) -> Self:
        check_count("n_context", plan.n_context)
        check_name("mode", mode, MODES)
        sweep, plans = SiteSweep.of(model, plan, metric, select_by), plan.parts()
        more = plans.map(lambda each: each.sized(_MORE_WITHOUT_CONTEXT * plan.n_episodes))
        swept = placed(model, checked_sites(model, sites), plan.trial().without_context())
        return cls(model, aim, more._replace(fit=plans.fit), sweep, swept, mode)

    @cached_property
    def validation(self) -> Episodes:
        return self.aim.episodes(self.plans.validation)

    def change(self, site: AnySite, vectors: BySite) -> Change:
        """Several vectors at a site are dealt out to the episodes in turn."""

        def hook_for(rows: Rows) -> Hook:
            return together(
                [
                    applying(self.model, at, vectors[at][rows % len(vectors[at])], self.mode)
                    for at in members(site)
                ]
            )

        return Change(site, hook_for)

    def fields(
        self,
        analysis: str,
        vectors: BySite,
        chosen: tuple[AnySite, Mapping[AnySite, float]],
        others: Mapping[str, BySite],
        controls: Sequence[str],
        other: Aim | None,
        seed: int,
    ) -> dict[str, Any]:
        """Those of the result, with every site and control scored on test data."""
        (site, validation), judge = chosen, self.sweep.judge
        test = self.aim.episodes(self.plans.test)
        changes: dict[AnySite | str, Change | None] = {
            s: self.change(s, vectors) for s in self.sites
        }
        changes |= {name: self.change(site, own) for name, own in others.items()}
        outcomes: dict[AnySite | str, Outcome] = judge.without_context(
            self.model, test, {**changes, "no_intervention": None}
        )
        if "ceiling" in controls:
            outcomes["ceiling"] = judge.unchanged(self.model, test[: self.plans.fit.n_episodes])
        labels = {OTHER: f"the vector for {other}", "ceiling": "with the examples"}
        rows = self.sweep.rows(outcomes, site, validation, controls)
        return {
            "analysis": analysis,
            "target": str(self.aim),
            "split": self.plans.test.split,
            "metric": judge.name,
            "origin": origin_of(self.model, seed),
            "mode": self.mode,
            "_rows": tuple(
                replace(row, n_context=self.plans.fit.n_context, label=labels.get(row.control))
                for row in rows
            ),
            "_vectors": {at: each[0] for at, each in vectors.items()},
            "_fingerprint": self.model.fingerprint(),
        }
