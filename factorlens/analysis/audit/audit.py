"""One call for all the latents: does the model infer each, where, and does it use it?"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from factorlens.analysis.algorithms.variables import audited_variables, seen_by, why_no_contexts
from factorlens.analysis.alignment.driver import Aligner
from factorlens.analysis.alignment.pairs import Pairing
from factorlens.analysis.alignment.search import Search
from factorlens.analysis.audit import sentences
from factorlens.analysis.audit.budget import FEWEST_EPISODES, Budget
from factorlens.analysis.audit.competence import Competence, check_competence
from factorlens.analysis.audit.maps import by_length
from factorlens.analysis.audit.mechanism import Finding, Inquiry
from factorlens.analysis.audit.reading import is_decodable, is_learned, probe_with_controls
from factorlens.analysis.audit.result import MAP_COLUMNS, Audit
from factorlens.analysis.audit.verdict import Verdict, is_isolated
from factorlens.analysis.origin import origin_of
from factorlens.analysis.passes import borrowed, checked_sites
from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.result import ProbeResult
from factorlens.analysis.probing.sequences import TooFewPrefixesError
from factorlens.analysis.scorers import FIRST_TOKEN, scorer_for
from factorlens.analysis.scoring import choose_metric
from factorlens.analysis.token_groups import TokenGroups
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm
from factorlens.core.checks import check_count, listed
from factorlens.core.progress import silenced
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import AnySite, Sites, as_code, joined
from factorlens.core.task import Task, TextTask, check_task, why_no_counterfactuals
from factorlens.core.variables import Variable, find_part, leaves_others, parts_to_swap

_SHORT_VECTOR = 8
_OF_A_FINDING = ("response", "trace", "write", "das", "isolation")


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
        sites: One site or hook name, or a list to sweep. One with no position stands for all its
            tokens. By default, the residual stream at every layer and the bottleneck.
        split: The episodes to score on.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: Episodes to fit on. More make the intervals narrower, and fewer findings `None`.
        steps: Updates of each subspace's fit.
        metric: A language model's free answers count whole, unless this is `"first_token"`.
        maps: Also measure every site at shorter contexts, for the report.
        progress: Show a progress bar.
        seed: Fixes the episodes, the fits and the controls.
    """
    if isinstance(task := seen_by(algorithm, task, n_context), AlgorithmTask):
        latents = audited_variables(task, latents, n_context)
    if reason := check_task(task).why_no_latents:
        raise ValueError(f"{type(task).__name__} has no latent to audit: {reason}.")
    names = _names(task, latents)
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    check_count("n_context", plan.n_context)
    check_count("n_episodes", n_episodes, at_least=FEWEST_EPISODES)
    check_count("steps", steps)
    options: dict[str, Any] = {
        "split": split,
        "n_context": plan.n_context,
        "n_episodes": n_episodes,
    }
    options |= {"steps": steps, "maps": maps, "seed": seed}
    options |= {} if algorithm is None else {"algorithm": algorithm}
    options |= {} if metric is None else {"metric": metric}
    with (
        borrowed(model, task),
        silenced(not progress),
        tqdm(total=len(names) + 2, desc="Auditing", disable=not progress) as bar,
    ):
        swept = None if sites is None else checked_sites(model, sites)
        scorer = scorer_for(model, plan, metric)
        origin = _origin(model, task, names, swept, options) | scorer.origin
        budget, groups = Budget.of(model, plan, steps), TokenGroups(model, plan, swept)
        if budget.is_large:
            origin["As a large model"] = str(budget)
        competence = check_competence(model, budget.plan, metric)
        evaluation, does_task, _ = competence
        if does_task is False:  # the mechanism is settled, and the search only fills in figures
            budget = budget._replace(plan=budget.plan.sized(budget.plan.n_episodes // 2))
        search = Search(budget.settings, choose_metric("das", task.y), seed)
        bar.update()
        found: dict[str, Finding] = {}
        for name in names:
            can_swap = not (why_no_counterfactuals(task) or why_no_contexts(plan, name))
            if can_swap and (swapped := _swapped_as(task, name, names)) not in found:
                aligner = Aligner(model, scorer, Pairing(swapped), budget.pairs, search, "model")
                found[swapped] = Inquiry(aligner, budget, groups).run()
            bar.update()
        findings = (
            {name: found.get(_swapped_as(task, name, names)) for name in names} if found else {}
        )
        readable = _readable(plan, names)
        probed = {n: _to_probe(groups, findings.get(n)) for n in names if readable[n] is None}
        try:
            probes = probe_with_controls(model, budget.fitting, probed, budget.n_untrained)
        except TooFewPrefixesError:
            probes, probed = {}, {}
            readable = {name: own or sentences.FEW_PREFIXES for name, own in readable.items()}
        opening = sentences.of_the_task(competence)
        if not does_task and _are_all_moot(task, findings.values()):
            competence = Competence(evaluation, None, ignores_context=False)
            opening = sentences.of_an_idle_context(evaluation)
        verdicts = {
            name: _verdict(
                plan, name, opening, competence, findings.get(name), readable[name] or probes[name]
            )
            for name in names
        }
        rows = by_length(model, scorer, budget.fitting, verdicts, probed) if maps else []
        bar.update()
    return Audit(verdicts, evaluation, pd.DataFrame(rows, columns=list(MAP_COLUMNS)), origin)


def _are_all_moot(task: Task, findings: Collection[Finding | None]) -> bool:
    """Whether no latent changes a right answer. A perfect model may then gain nothing either."""
    is_moot = [each is not None and math.isnan(each.response.score) for each in findings]
    return any(is_moot) and all(is_moot) and not isinstance(task, TextTask)


def _verdict(
    plan: Plan,
    name: str,
    opening: str,
    competence: Competence,
    found: Finding | None,
    probe: ProbeResult | str,
) -> Verdict:
    """In place of a probe comes the reason why there is none."""
    task, mechanism = plan.task, found and found.mechanism
    evaluation, does_task, ignores_context = competence
    is_settled = ignores_context and not getattr(task, "why_no_counterfactuals", None)
    if is_settled:
        mechanism = "ignored"
    elif not does_task and found and mechanism != "ignored":
        mechanism, found = None, found._replace(mechanism=None)
    used = mechanism and mechanism in ("summary", "evidence")
    isolated, text = None, [opening]
    parts = parts_to_swap(_swapped_as(task, name, [name]), task.latents, task.swap_together)
    if found is None:
        reason = why_no_counterfactuals(task) or why_no_contexts(plan, name)
        sentence = f"The use of {name} cannot be tested: {reason}."
    else:
        sentence = sentences.of_the_mechanism(name, found, isinstance(task, AlgorithmTask))
        if evaluation.metric == FIRST_TOKEN and math.isnan(found.response.score):
            sentence += " Only an answer's first token counts here."
        if used is False and leaves_others(parts, task.latents):
            isolated = False
        elif found.isolation:
            isolated = is_isolated(found.isolation) and used
    lacks_pairs = does_task is None and isinstance(task, TextTask)  # more episodes only repeat them
    text.append(sentence)
    if found and does_task is not False:
        text += sentences.of_what_is_open(found, lacks_pairs)
    if found and len(parts) > 1:
        partners = " and ".join(part.name for part in parts if part.name != name)
        text.append(f"It is only ever swapped together with {partners}.")
    if used and found and found.isolation:
        text.append(sentences.of_isolation(found.isolation, isolated))
    text += [probe] if isinstance(probe, str) else sentences.of_the_probe(probe)
    if isinstance(task, TextTask) and task.giveaway:
        text.append(task.giveaway)
    probed = None if isinstance(probe, str) else probe
    return Verdict(
        name=name,
        mechanism=mechanism,
        decodable=is_decodable(probed) if probed else None,
        learned=is_learned(probed) if probed else None,
        used=used,
        isolated=isolated,
        sites=found.sites if found and used else (),
        sentence=opening if is_settled or (found and does_task is False) else sentence,
        text=opening if is_settled else " ".join(text),
        probe=probed,
        **{kind: found and getattr(found, kind) for kind in _OF_A_FINDING},
    )


def _readable(plan: Plan, names: Sequence[str]) -> dict[str, str | None]:
    """For each latent, the reason why it is not probed, if there is one."""
    latents, reasons = replace(plan, split="validation").sample().latents, dict[str, str | None]()
    for name in names:
        part = find_part("latent", name, plan.task.latents)
        values, reasons[name] = part.select(latents[part.name]), None
        if values.eq(values[0]).all():
            reasons[name] = "It never varies, so there is nothing to read."
        elif not isinstance(part.variable, Variable):
            reasons[name] = "It has no meaningful coordinates, so it is not probed."
    return reasons


def _to_probe(groups: TokenGroups, found: Finding | None) -> list[AnySite]:
    """The usual sites, the tokens with no role, and wherever the latent was found."""
    sites = [layer.usual for layer in groups.layers]
    sites += [joined(layer.apart) for layer in groups.layers if layer.apart]
    return list(dict.fromkeys([*sites, *([joined(found.sites)] if found and found.sites else [])]))


def _swapped_as(task: Task, name: str, names: Sequence[str]) -> str:
    """Latents that only swap together share one search, under the first one's name."""
    wholes = [find_part("latent", each, task.latents).name for each in (*names, name)]
    group = next((each for each in task.swap_together if wholes[-1] in each), None)
    return name if group is None else next(each for each in wholes if each in group)


def _origin(
    model: Model,
    task: Task,
    names: Sequence[str],
    sites: Sequence[AnySite] | None,
    options: Mapping[str, Any],
) -> dict[str, str]:
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
    if sites:
        arguments += f", sites=[{', '.join(map(as_code, sites))}]"
    origin = {
        "Call": f"fl.audit(model, task, {names!r}, {arguments})",
        "Task": repr(task),
        "Model": f"{type(model).__name__}, with the weights' checksum {model.fingerprint()[:16]}",
        **origin_of(model, options["seed"]),
    }
    if hooks := [name for name, point in model.hook_dict.items() if point.fwd_hooks]:
        origin["Under hooks at"] = ", ".join(hooks)
    if model._ablation is not None:
        origin["Inside"] = f"model.ablate_attention({model._ablation!r})"
    return origin


def _names(task: Task, latents: str | Iterable[str] | None) -> list[str]:
    if latents is not None:
        given = [latents] if isinstance(latents, str) else listed("latents", latents)
        names = list(dict.fromkeys(given))
        for name in names:
            find_part("latent", name, task.latents)
    else:
        names, grouped = [], set(itertools.chain(*task.swap_together))
        for name, variable in task.latents.items():
            shape = variable.shape if isinstance(variable, Variable) and name not in grouped else ()
            is_short = len(shape) == 1 and 1 < shape[0] <= _SHORT_VECTOR
            names += [f"{name}[{index}]" for index in range(shape[0])] if is_short else [name]
    if not names:
        raise ValueError("There is no latent to audit. Name one, or declare one in the task.")
    return names
