"""One call for all the latents: does the model infer each, where, and does it use it?

It measures, `decide` turns the measurements into findings, and `sentences` puts those into words.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from factorlens.analysis.audit.decide import Evidence, Use, beats_baselines, decide, sites_of_use
from factorlens.analysis.audit.intervene import Interventions
from factorlens.analysis.audit.measure import (
    MAP_SHARE,
    Budget,
    by_length,
    measure_competence,
    probe_with_controls,
)
from factorlens.analysis.audit.result import Audit, Verdict
from factorlens.analysis.audit.sentences import FEW_PREFIXES, describe
from factorlens.analysis.das.das import LatentSearch, Search
from factorlens.analysis.das.fitting import fit_swap
from factorlens.analysis.engine.hooks import borrowed, checked_sites
from factorlens.analysis.engine.plan import FEWEST_GROUPS, Pairing, Plan
from factorlens.analysis.engine.positions import MovingSite
from factorlens.analysis.engine.result import origin_of
from factorlens.analysis.engine.scorers import effect_scorer
from factorlens.analysis.probing.samples import TooFewPrefixesError
from factorlens.analysis.token_groups import TokenGroups
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm
from factorlens.core.checks import check_count, listed
from factorlens.core.progress import new_bar, silenced
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import AnySite, Sites, as_code, joined, plain_sites
from factorlens.core.task import Task, why_no_counterfactuals
from factorlens.core.variables import Variable, find_part

_SHORT_VECTOR = 8


@usual_defaults()
def audit(
    model: Model,
    task: Task,
    latents: str | Iterable[str] | None = None,
    *,
    algorithm: Algorithm | str | None = None,
    sites: Sites = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 1024,
    steps: int = 120,
    metric: str | None = None,
    maps: bool = True,
    progress: bool = True,
    seed: int = 0,
) -> Audit:
    """For each latent, find out the mechanism, and whether it is decodable, learned and isolated.

    A model of over 20 million parameters gets a share of the episodes and steps: see `.origin`.

    Args:
        model: The model.
        task: The task.
        latents: Which latents or components. By default all, with a vector of up to 8 taken
            component by component.
        algorithm: An `Algorithm`, or the name of one of the task's. `latents` then names its
            variables, and is by default all of them, each as a whole.
        sites: One site or hook name, or a list to test one at a time. One with no position stands
            for all its tokens. By default, the residual stream at every layer and the bottleneck.
        split: The episodes to score on.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: Episodes to fit on. More make the intervals narrower, and fewer findings `None`.
        steps: Updates of each subspace's fit.
        metric: A language model's free answers count whole, unless this is `"first_token"`.
        maps: Also measure every site at shorter contexts, for the report.
        progress: Show a progress bar.
        seed: Fixes the episodes, the fits and the controls.
    """
    plan = Plan.of(task, split, n_context, n_episodes, seed, algorithm)
    check_count("n_context", plan.n_context)
    names = _names(plan, latents)
    check_count("n_episodes", n_episodes, at_least=FEWEST_GROUPS * MAP_SHARE)
    check_count("steps", steps)
    options: dict[str, Any]
    options = {"split": split, "n_context": plan.n_context, "n_episodes": n_episodes}
    options |= {"steps": steps, "maps": maps, "seed": seed}
    options |= {"algorithm": algorithm, "metric": metric}
    with (
        borrowed(model, task := plan.task),
        silenced(not progress),
        new_bar(range(len(names) + 2), "Auditing", progress) as bar,
    ):
        swept = None if sites is None else tuple(checked_sites(model, sites))
        scorer = effect_scorer(model, plan, metric)
        origin = _origin(model, plan, _call(names, swept, options)) | scorer.origin
        budget, groups = Budget.of(model, plan, steps), TokenGroups(model, plan, swept)
        if budget.is_large:
            origin["As a large model"] = str(budget)

        competence = measure_competence(model, budget.plan, metric)
        if fails := False in beats_baselines(competence):  # only a spurious latent is searched for
            budget = budget._replace(plan=budget.plan.sized(budget.plan.n_episodes // 2))
        bar.update()

        fit = partial(fit_swap, settings=budget.settings, seed=seed)
        search, uses = Search(fit, scorer.metric, scorer.metric, seed), dict[str, Use]()
        pairings = {name: Pairing(_swapped_as(task, name, names)) for name in names}
        no_pairs = why_no_counterfactuals(task)
        why_no_use = {name: no_pairs or Pairing(name).why_no_contexts(plan) for name in names}
        for name, pairing in pairings.items():
            if not why_no_use[name] and pairing.latent not in uses:
                latent = LatentSearch(model, scorer, pairing, plan, budget.pairs, search, "model")
                uses[pairing.latent] = Interventions(latent, budget, groups).measure(fails)
            bar.update()
        use_of = {name: uses.get(pairing.latent) for name, pairing in pairings.items()}

        why_no_probe = _why_no_probe(plan, names)
        probed = {n: _to_probe(groups, use_of[n]) for n in names if n not in why_no_probe}
        try:
            probes = probe_with_controls(model, budget.fitting, probed, budget.n_untrained)
        except TooFewPrefixesError:
            probes, probed, why_no_probe = {}, {}, dict.fromkeys(names, FEW_PREFIXES) | why_no_probe

        matters = not all(use and use.is_spurious for use in use_of.values())
        verdicts = {}
        for name, pairing in pairings.items():
            has_others = pairing.leaves_others(task)
            evidence = Evidence(competence, matters, use_of[name], has_others, probes.get(name))
            found = decide(evidence)
            words = describe(task, name, evidence, found, why_no_use[name], why_no_probe.get(name))
            verdicts[name] = Verdict._of(name, evidence, found, *words)
        rows = by_length(model, scorer, budget.fitting, verdicts, probed) if maps else []
        bar.update()
    table = pd.DataFrame(rows, columns=["latent", "analysis", "site", "n_context", "score"])
    return Audit(
        verdicts=verdicts, evaluation=competence.evaluation, maps=table, origin=origin, swept=swept
    )


def _names(plan: Plan, latents: str | Iterable[str] | None) -> list[str]:
    """Those to audit."""
    task = plan.task
    if task.why_no_latents:
        raise ValueError(f"{type(task).__name__} has no latent to audit: {task.why_no_latents}.")
    if latents is not None:
        given = [latents] if isinstance(latents, str) else listed("latents", latents)
        names = list(dict.fromkeys(given))
    elif isinstance(task, AlgorithmTask):
        fixed = [name for name, each in task.latents.items() if isinstance(each, Variable)]
        # With none that bears on the answer, the errors below say what is wrong with them.
        names = [name for name in fixed if task.matters(name, plan.n_context)] or [*task.latents]
    else:
        names, grouped = [], set(itertools.chain(*task.swap_together))
        for name, variable in task.latents.items():
            shape = variable.shape if isinstance(variable, Variable) and name not in grouped else ()
            is_short = len(shape) == 1 and 1 < shape[0] <= _SHORT_VECTOR
            names += [f"{name}[{index}]" for index in range(shape[0])] if is_short else [name]
    if not names:
        raise ValueError("There is no latent to audit. Name one, or declare one in the task.")
    for name in names:
        Pairing(name).why_no_contexts(plan)
        find_part("latent", name, task.latents)
    return names


def _why_no_probe(plan: Plan, names: Sequence[str]) -> dict[str, str]:
    latents, reasons = replace(plan, split="validation").sample().latents, {}
    for name in names:
        part = find_part("latent", name, plan.task.latents)
        if (values := part.select(latents[part.name])).eq(values[0]).all():
            reasons[name] = "It never varies, so there is nothing to read."
        elif not isinstance(part.variable, Variable):
            reasons[name] = "It has no meaningful coordinates, so it is not probed."
    return reasons


def _to_probe(groups: TokenGroups, use: Use | None) -> list[AnySite]:
    """The usual sites, the tokens with no role, and wherever the latent was found."""
    several = [*(layer.apart for layer in groups.layers), sites_of_use(use) if use else ()]
    sites = [*(layer.usual for layer in groups.layers), *map(joined, filter(None, several))]
    return list(dict.fromkeys(sites))


def _swapped_as(task: Task, name: str, names: Sequence[str]) -> str:
    """Latents that only swap together share one search, under the first one's name."""
    wholes = [find_part("latent", each, task.latents).name for each in (*names, name)]
    group = next((each for each in task.swap_together if wholes[-1] in each), None)
    return name if group is None else next(each for each in wholes if each in group)


def _call(names: Sequence[str], sites: Sequence[AnySite] | None, options: Mapping[str, Any]) -> str:
    """As code. What no text can rebuild goes by a name, and a comment says what it was."""
    code = {n: repr(str(v)) if isinstance(v, str) else v for n, v in options.items()}
    code["sites"], comment = sites and f"[{', '.join(map(as_code, sites))}]", ""
    if isinstance(options["algorithm"], Algorithm):
        code["algorithm"], comment = "algorithm", f"  # {options['algorithm']!r}"
    if any(isinstance(each, MovingSite) for each in plain_sites(sites or ())):
        code["sites"], comment = "audit.swept", f"{comment}  # {sites}"
    arguments = ", ".join(f"{name}={each}" for name, each in code.items() if each is not None)
    return f"fl.audit(model, task, {list(map(str, names))}, {arguments}){comment}"


def _origin(model: Model, plan: Plan, call: str) -> dict[str, str]:
    made = origin_of(model, plan.seed)
    name = made.pop("Model", type(model).__name__)
    origin = {
        "Call": call,
        "Task": repr(plan.task),
        "Model": f"{name}, with the weights' checksum {model.fingerprint()[:16]}",
        **made,
    }
    if hooks := [name for name, point in model.hook_dict.items() if point.fwd_hooks]:
        origin["Under hooks at"] = ", ".join(hooks)
    if model._ablation is not None:
        origin["Inside"] = f"model.ablate_attention({model._ablation!r})"
    return origin
