"""The audit's measurements that need no intervention, and the episodes that each part gets."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.audit.decide import (
    LEAST_MOVEMENT,
    LEAST_RESPONSE,
    N_UNTRAINED,
    Competence,
    Use,
    beats_baselines,
    clears,
    is_decodable,
    responds,
)
from factorlens.analysis.audit.result import Verdict
from factorlens.analysis.das.fitting import Pairs
from factorlens.analysis.das.subspace import DASResult
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import is_large, underlying, untrained_to_read
from factorlens.analysis.engine.metrics import Metric
from factorlens.analysis.engine.plan import FEWEST_GROUPS, Pairing, Plan, ThreeWaySplit
from factorlens.analysis.engine.result import Row
from factorlens.analysis.engine.runner import collect
from factorlens.analysis.engine.scorers import (
    FIRST_TOKEN,
    ContextFree,
    Marks,
    Scorer,
    answer_scorer,
    answers_differ,
    has_own_metric,
)
from factorlens.analysis.evaluate import (
    EvaluationResult,
    episodes_to_evaluate,
    outcomes_on,
    rows_of,
)
from factorlens.analysis.probing.probe import ProbeResult, probe_each
from factorlens.analysis.probing.samples import TooFewPrefixesError
from factorlens.core.batch import NoSuchPositionError
from factorlens.core.definition import TrainingSettings
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
from factorlens.core.site import AnySite
from factorlens.core.task import TextTask
from factorlens.core.variables import Categorical
from factorlens.report.text import MODEL_ROW

GUESSING = "guessing"
MAP_SHARE = 4

SitesByLatent = Mapping[str, Sequence[AnySite]]

_N_UNTRAINED_IF_LARGE = 2
_CLEARLY = 2  # standard errors
_PROBE_CONTROLS = ("bayes", "raw_input", "next_token", "shuffled_labels", "constant")
_N_LENGTHS = 3
_MORE_IF_OPEN = 4


class Budget(NamedTuple):
    """A large model gets a share of what was asked for, so that the defaults suit it too.

    Attributes:
        plan: For the evaluation and the response.
        fitting: For probes. Validation and test take half as many each.
        n_traced: Pairs to trace on.
    """

    plan: Plan
    fitting: Plan
    n_traced: int
    settings: TrainingSettings
    is_large: bool

    @classmethod
    def of(cls, model: Model, plan: Plan, steps: int) -> Self:
        to_score, to_fit, to_trace, of_steps = (4, 8, 40, 6) if is_large(model) else (1, 1, 4, 1)
        n, fewest = plan.n_episodes, FEWEST_GROUPS * MAP_SHARE
        score, fit = (plan.sized(max(n // each, fewest)) for each in (to_score, to_fit))
        settings = TrainingSettings(steps=-(-steps // of_steps), batch_size=32, lr=0.03)
        return cls(score, fit, max(n // to_trace, FEWEST_GROUPS), settings, is_large(model))

    @property
    def pairs(self) -> ThreeWaySplit[Plan]:
        return self.fitting.parts()._replace(test=self.plan.scoring())

    @property
    def n_cut(self) -> int:
        """Pairs on which routes are cut."""
        return 2 * self.n_traced

    @property
    def n_untrained(self) -> int:
        return _N_UNTRAINED_IF_LARGE if self.is_large else N_UNTRAINED

    def __str__(self) -> str:
        return (
            f"{self.plan.n_episodes} episodes to score on, {self.fitting.n_episodes} to fit on, "
            f"{self.n_traced} to trace on, {self.settings.steps} steps, "
            f"and {self.n_untrained} untrained copies"
        )


def measure_competence(model: Model, plan: Plan, metric: str | None) -> Competence:
    """Does the model do the task at all? If that is open, it gets more episodes."""
    beats = beats_baselines(found := _competence(model, plan, metric))
    if False in beats or None not in beats:
        return found
    more = plan.sized(_MORE_IF_OPEN * plan.n_episodes)
    return _competence(model, more, metric)._replace(is_last_try=True)


def _competence(model: Model, plan: Plan, metric: str | None) -> Competence:
    task, scorer = plan.task, answer_scorer(model, plan, metric)
    episodes, baseline = episodes_to_evaluate(plan), ContextFree(plan)
    gain = Metric.of("das", task.y)
    outcomes = outcomes_on(model, scorer, episodes, baseline)
    own, guessed = outcomes[MODEL_ROW], None
    rows, name = rows_of(scorer, episodes, outcomes), scorer.metric.name
    if has_own_metric(task) and metric is None:  # which is reported, while the standard one decides
        own_scorer, name = Marks(task, scorer.metric, mark=task.score), str(task.metric)
        rows = rows_of(own_scorer, episodes, outcomes_on(model, own_scorer, episodes, baseline))
    if hasattr(underlying(task), "texts") and isinstance(task.y, Categorical) and not task.y.shape:
        labels = episodes.y.long()
        if metric == FIRST_TOKEN:
            batch: Any = model.prepare(episodes[:1])  # a language model's, by this metric
            labels = batch.first_tokens[labels]
        best = outcomes["reference"].scores if "reference" in outcomes else 1
        # A guess that nothing does better than is a way to do the task, and no baseline.
        guesses = [e for e in _guesses(labels[:, :-1], labels[:, -1:]) if _is_positive(best - e)]
        if any(each.any() for each in guesses):
            guessed = max(guesses, key=lambda each: float(each.mean()))
            rows.append(Row(GUESSING, *Metric("accuracy").estimate(replace(own, scores=guessed))))
    return Competence(
        EvaluationResult._of("evaluate", "y", name, model, plan, rows),
        gain.estimate(replace(own, unchanged=outcomes["context_free"].scores)),
        None if guessed is None else gain.estimate(replace(own, unchanged=guessed)),
        is_text=isinstance(underlying(task), TextTask),
        is_last_try=False,
    )


def _is_positive(values: Float[Tensor, " batch"]) -> bool:
    return bool(values.mean() > _CLEARLY * values.std() / len(values) ** 0.5)


def _guesses(
    shown: Int[Tensor, "batch n"], right: Int[Tensor, "batch 1"]
) -> list[Float[Tensor, " batch"]]:
    """The chance of being right, for some ways to pick an example's answer unasked.

    They take any example's, any distinct one, the commonest in the prompt, or that in the task.
    """
    in_context = (shown[:, :, None] == shown[:, None]).sum(-1)
    overall = shown.flatten().bincount()[shown]
    ways = [
        torch.ones(shown.shape),
        1 / in_context,
        *((counts == counts.amax(1, keepdim=True)).float() for counts in (in_context, overall)),
    ]
    return [(odds * (shown == right)).sum(1) / odds.sum(1) for odds in ways]


def probe_with_controls(
    model: Model, plan: Plan, sites: SitesByLatent, n_untrained: int
) -> dict[str, ProbeResult]:
    """Every latent, from one pass of the model and of each untrained copy."""
    results = probe_each(model, plan, sites, _PROBE_CONTROLS)
    left = {name: own for name, own in sites.items() if is_decodable(results[name]) is not False}
    for number in range(n_untrained) if left else ():
        # Every audit gets the same copies, so that its seed does not move the yardstick.
        fresh = untrained_to_read(model, derive_seed(0, "untrained", number))
        if fresh is None:
            break
        for name, found in probe_each(fresh, plan, left).items():
            best = replace(found._selected[MODEL_ROW], control=f"untrained_{number + 1}")
            results[name] = replace(results[name], _rows=(*results[name]._rows, best))
            # The first finds the site that suits untrained copies, maybe not the model's.
            left[name] = [best.site] if best.site else left[name]
        del fresh  # to make room for the next
    return results


def by_length(
    model: Model, scorer: Scorer, plan: Plan, verdicts: Mapping[str, Verdict], probed: SitesByLatent
) -> list[tuple[str, str, str, int, float]]:
    """Probes are fitted again at each length, and subspaces are only scored."""
    rows = []
    for length in sorted({max(1, plan.n_context >> halved) for halved in range(_N_LENGTHS)}):
        shorter = replace(plan, n_context=length, n_episodes=plan.n_episodes // MAP_SHARE)
        probes = {name: verdict.probe for name, verdict in verdicts.items()}
        if length < plan.n_context:
            if not _takes(model, shorter):
                continue
            fitting = _fitting(model, shorter, [site for own in probed.values() for site in own])
            left = {name: [each for each in own if each in fitting] for name, own in probed.items()}
            probes = {}
            with suppress(TooFewPrefixesError):
                probes |= probe_each(model, shorter, {n: s for n, s in left.items() if s})
        for name, verdict in verdicts.items():
            if probe := probes.get(name):
                rows += [(name, "probe", str(row.site), length, row.score) for row in probe._swept]
            if verdict.das and not verdict.spurious:
                scores = _swap_scores(model, scorer, shorter, verdict.das)
                rows += [(name, "das", str(site), length, each) for site, each in scores.items()]
    return sorted(rows, key=lambda row: list(verdicts).index(row[0]))


def _takes(model: Model, plan: Plan) -> bool:
    """Some models take one length only. That costs them a map, and not their whole audit."""
    episodes = plan.trial()
    try:
        model.predict(episodes)
    except (ValueError, IndexError) as error:
        warnings.warn(
            f"The maps leave out {plan.n_context} examples, at which the model raises {error!r}. "
            "If it takes only one length, pass maps=False.",
            stacklevel=5,
        )
        return False
    return True


def _swap_scores(
    model: Model, scorer: Scorer, plan: Plan, found: DASResult
) -> dict[AnySite, float]:
    hooks = list(model.hook_dict)
    sites = _fitting(model, plan, list(found.subspaces))
    sites.sort(key=lambda site: hooks.index(site.hook) if site.hook in hooks else len(hooks))
    contrast = Contrast(model, scorer, Pairing(found.target).draw(plan.scoring()), sites)
    by_site = {site: Pairs.at(site, contrast) for site in sites}
    return {
        site: scorer.metric.score(pairs.intervene(found.subspaces[site]._swap))
        for site, pairs in by_site.items()
        if pairs.base.shape[-1] == len(found.subspaces[site].basis)  # a joint's width may vary
    }


def _fitting(model: Model, plan: Plan, sites: Sequence[AnySite]) -> list[AnySite]:
    """A site that is tied to token indices may have only the audited length."""
    found, trial = list[AnySite](), plan.trial()
    with suppress(NoSuchPositionError):  # usually all fit, which one pass shows
        return list(collect(model, trial, sites))
    for site in dict.fromkeys(sites):
        with suppress(NoSuchPositionError):
            found += collect(model, trial, [site])
    return found


def measure_response(test: Contrast, pairing: Pairing, plan: Plan) -> Use:
    """Do the answers follow the latent at all? If these pairs leave that open, it draws more."""
    scorer, (base, _, target) = test.scorer, test.drawn
    # A model's own free text is no label, so it cannot stand for the right answer.
    is_spurious = not (scorer.is_text or answers_differ(scorer.task, base, target).any())
    is_spurious &= any(not each.equal(base.latents[name]) for name, each in target.latents.items())

    def on(pairs: Contrast) -> Use:
        movement = pairs.movement()
        return Use(movement if is_spurious else pairs.following(), movement, is_spurious)

    use, least = on(test), LEAST_MOVEMENT if is_spurious else LEAST_RESPONSE
    if clears(use.response.interval, least) or responds(use) is False:
        return use
    more = plan.apart("response").sized(_MORE_IF_OPEN * plan.n_episodes)
    return on(Contrast(test.model, scorer, pairing.draw(more)))


def why_no_response(test: Contrast, pairing: Pairing, plan: Plan) -> str | None:
    """The reason, if there is no response to explain."""
    use = measure_response(test, pairing, plan)
    if responds(use):
        return None
    if use.response.high < (LEAST_MOVEMENT if use.is_spurious else LEAST_RESPONSE):
        return "the model's answers do not follow it"
    return "it is open whether the model's answers follow it, which a larger n_episodes may settle"
