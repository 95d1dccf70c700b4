"""One call for all the latents: can each be read, was that learned, is it used, is it isolated?"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from factorlens.analysis.alignment.driver import Aligner
from factorlens.analysis.alignment.pairs import Pairing, pairs_by_site
from factorlens.analysis.alignment.search import Search
from factorlens.analysis.audit.result import MAP_COLUMNS, Audit
from factorlens.analysis.audit.swaps import SwapAudit
from factorlens.analysis.audit.verdict import (
    N_UNTRAINED,
    Swaps,
    Verdict,
    is_decodable,
    judge_probe,
    judge_swaps,
)
from factorlens.analysis.evaluate import evaluate
from factorlens.analysis.passes import as_sites, borrowed
from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.probe import probe_each
from factorlens.analysis.probing.result import ProbeResult
from factorlens.analysis.scoring import choose_metric, point_score
from factorlens.core.checks import check_count
from factorlens.core.latents import find_part, parts_to_swap
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
from factorlens.core.settings import TrainingSettings
from factorlens.core.site import (
    Site,
    Sites,
)
from factorlens.core.task import Task, check_task
from factorlens.core.variables import Variable
from factorlens.report.labels import MODEL_ROW

_SHORT_VECTOR = 8
_MAP_SHARE, _MAP_LENGTHS = 4, 3
_PROBE_CONTROLS = ("bayes", "raw_input", "shuffled_labels", "constant")

MapRow = tuple[str, str, str, int, float]


def audit(
    model: Model,
    task: Task,
    latents: str | Iterable[str] | None = None,
    *,
    sites: Sites = None,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 1024,
    steps: int = 120,
    maps: bool = True,
    progress: bool = True,
    seed: int = 0,
) -> Audit:
    """For each latent, find out whether it is decodable, learned, used and isolated.

    Args:
        model: The model.
        task: The task.
        latents: Which latents or components. By default all, with a vector of up to 8 taken
            component by component.
        sites: One site or hook name, or a list to sweep. By default, the residual stream at every
            layer and the bottleneck, and for DAS the context's label tokens if those fail.
        split: The episodes to score on.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: Episodes to fit on. More make the intervals narrower, and fewer findings `None`.
        steps: Updates of each subspace's fit.
        maps: Also measure every site at shorter contexts, for the report.
        progress: Show a progress bar.
        seed: Fixes the episodes, the fits and the controls.
    """
    if reason := check_task(task).why_no_latents:
        raise ValueError(f"{type(task).__name__} has no latent to audit: {reason}.")
    names = _names(task, latents)
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    length = check_count("n_context", plan.n_context)
    check_count("n_episodes", n_episodes, at_least=10 * _MAP_SHARE)
    settings = TrainingSettings(steps=steps, batch_size=32, lr=0.03)
    with borrowed(model):
        listed = None if sites is None else as_sites(model, sites)
        auditor = _Auditor(model, plan, names, listed, settings)
        options: dict[str, Any] = {"split": split, "n_context": length, "n_episodes": n_episodes}
        evaluation = evaluate(model, task, context_lengths=[], seed=seed, **options)
        verdicts: dict[str, Verdict] = {}
        rows: list[MapRow] = []
        for name in tqdm(names, desc="Auditing", disable=not progress):
            verdicts[name] = auditor.verdict(name)
            rows += auditor.maps(verdicts[name]) if maps else []
    options |= {"steps": steps, "maps": maps, "seed": seed}
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
    if listed is not None:
        arguments += f", sites=[{', '.join(f'fl.{site!r}' for site in listed)}]"
    packages = ("factorlens-icl", "torch", "transformer-lens", "pyvene", "scikit-learn")
    origin = {
        "Call": f"fl.audit(model, task, {names!r}, {arguments})",
        "Task": repr(task),
        "Model": f"{type(model).__name__}, with the weights' checksum {model.fingerprint()[:16]}",
        "Device": str(model.device),
        "Versions": ", ".join(f"{name} {version(name)}" for name in packages),
    }
    if hooks := [name for name, point in model.hook_dict.items() if point.fwd_hooks]:
        origin["Under hooks at"] = ", ".join(hooks)
    if model._ablation is not None:
        origin["Inside"] = f"model.ablate_attention({model._ablation!r})"
    return Audit(verdicts, evaluation, pd.DataFrame(rows, columns=list(MAP_COLUMNS)), origin)


@dataclass
class _Auditor:
    model: Model
    plan: Plan
    names: Sequence[str]
    sites: Sequence[Site] | None
    settings: TrainingSettings

    def __post_init__(self) -> None:
        self.task, self.length, self.seed = self.plan.task, self.plan.n_context, self.plan.seed
        self._swaps: dict[tuple[object, ...], Swaps] = {}
        self._shorter: dict[int, dict[str, ProbeResult]] = {}

    def verdict(self, name: str) -> Verdict:
        decodable = learned = used = isolated = probed = swaps = None
        reading = ["It has no meaningful coordinates, so it is not probed."]
        using = [f"Its use cannot be tested: {self.task.why_no_g}."]
        if name in self._constant:
            reading = ["It never varies, so there is nothing to read."]
        elif probed := self._probed.get(name):
            decodable, learned, reading = judge_probe(probed)
        if not self.task.why_no_g:
            swaps, partners = self._swap(name)
            used, isolated, using = judge_swaps(swaps)
            if partners:
                using.insert(0, f"It is only ever swapped together with {' and '.join(partners)}.")
        return Verdict(
            name=name,
            decodable=decodable,
            learned=learned,
            used=used,
            isolated=isolated,
            text=" ".join(reading + using),
            response=swaps and swaps.response,
            probe=probed,
            das=swaps and swaps.das,
            isolation=swaps and swaps.isolation,
        )

    def maps(self, verdict: Verdict) -> list[MapRow]:
        """Probes are fitted again at each length, and subspaces are only scored."""
        rows: list[MapRow] = []
        for length in sorted({max(1, self.length >> halved) for halved in range(_MAP_LENGTHS)}):
            # A site or a wrapped model that is tied to token indices has only the audited length.
            with suppress(*((ValueError, IndexError) if length < self.length else ())):
                rows += self._probe_map(verdict, length) + self._swap_map(verdict, length)
        return rows

    def _probe_map(self, verdict: Verdict, length: int) -> list[MapRow]:
        if (found := verdict.probe) is None:
            return []
        if length < self.length:
            found = self._probe_shorter(verdict.name, length)
        swept = (row for row in found._rows if row.control == MODEL_ROW)
        return [(verdict.name, "probe", str(row.site), length, row.score) for row in swept]

    def _swap_map(self, verdict: Verdict, length: int) -> list[MapRow]:
        if (found := verdict.das) is None:
            return []
        drawn = Pairing(found.target).draw(self._shortened(length).scoring())
        hooks = list(self.model.hook_dict)
        sites = sorted(found.subspaces, key=lambda s: (s.position == "y", hooks.index(s.hook)))
        scores = {
            str(site): point_score(found.metric, pairs.intervene(found.subspaces[site].basis))
            for site, pairs in pairs_by_site(self.model, self.task, drawn, sites).items()
        }
        return [(verdict.name, "das", site, length, score) for site, score in scores.items()]

    @cached_property
    def _constant(self) -> set[str]:
        latents = replace(self.plan, split="validation").sample().latents
        parts = {name: find_part("latent", name, self.task.latents) for name in self.names}
        values = {name: part.select(latents[part.name]) for name, part in parts.items()}
        return {name for name, each in values.items() if each.eq(each[0]).all()}

    @cached_property
    def _probed(self) -> dict[str, ProbeResult]:
        """Every latent that can be read, from one pass of the model and of each untrained copy."""
        sites = {
            name: self.sites
            for name in self.names
            if isinstance(find_part("latent", name, self.task.latents).variable, Variable)
            and name not in self._constant
        }
        results = self._probe(self.model, sites, controls=_PROBE_CONTROLS)
        sites = {name: self.sites for name in sites if is_decodable(results[name]) is not False}
        for number in range(N_UNTRAINED) if sites else ():
            fresh = self.model.untrained(derive_seed(self.seed, "untrained", number))
            if fresh is None:
                break
            for name, found in self._probe(fresh, sites).items():
                best = replace(found._selected[MODEL_ROW], control=f"untrained_{number + 1}")
                results[name] = replace(results[name], _rows=(*results[name]._rows, best))
                # The first finds the site that suits untrained copies, maybe not the model's.
                sites[name] = [best.site] if best.site else sites[name]
        return results

    def _probe_shorter(self, name: str, length: int) -> ProbeResult:
        def probed(names: Iterable[str]) -> dict[str, ProbeResult]:
            sites = dict.fromkeys(names, self.sites)
            return probe_each(
                self.model,
                self._shortened(length),
                {n: (n, s) for n, s in sites.items()},
                controls=False,
            )

        if length not in self._shorter:
            self._shorter[length] = {}
            with suppress(ValueError):  # one latent's failure must not cost the others their maps
                self._shorter[length] = probed(self._probed)
        return self._shorter[length].get(name) or probed([name])[name]

    def _shortened(self, length: int) -> Plan:
        return replace(self.plan, n_context=length, n_episodes=self.plan.n_episodes // _MAP_SHARE)

    def _probe(
        self, model: Model, sites: Mapping[str, Sequence[Site] | None], controls: Any = False
    ) -> dict[str, ProbeResult]:
        targets = {name: (name, own) for name, own in sites.items()}
        return probe_each(model, self.plan, targets, controls=controls)

    def _swap(self, name: str) -> tuple[Swaps, list[str]]:
        """Latents that only swap together share one search."""
        whole = find_part("latent", name, self.task.latents).name
        grouped = any(whole in group for group in self.task.swap_together)
        swapped = whole if grouped else name
        parts = parts_to_swap(swapped, self.task.latents, self.task.swap_together)
        if (key := tuple((part.name, part.index) for part in parts)) not in self._swaps:
            plans = self.plan.parts()._replace(test=self.plan.scoring())
            search = Search(self.settings, choose_metric("das", self.task.y), self.seed)
            self._swaps[key] = SwapAudit(
                Aligner(self.model, Pairing(swapped), plans, search, "model"), self.sites
            ).run()
        return self._swaps[key], [part.name for part in parts if grouped and part.name != name]


def _names(task: Task, latents: str | Iterable[str] | None) -> list[str]:
    if latents is not None:
        names = list(dict.fromkeys([latents] if isinstance(latents, str) else latents))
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
