"""Probing several targets at several sites, with one pass over the episodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from factorlens.analysis.engine.class_ids import variable_of
from factorlens.analysis.engine.hooks import Vectors, borrowed
from factorlens.analysis.engine.metrics import Metric
from factorlens.analysis.engine.plan import Plan, ThreeWaySplit
from factorlens.analysis.engine.result import origin_of
from factorlens.analysis.engine.scan import best_index, selected_rows
from factorlens.analysis.engine.splitting import hold_out_items
from factorlens.analysis.probing.data import ProbeData, Target, activations_of
from factorlens.analysis.probing.fitting import Decoded, PendingRow, Prober, Question
from factorlens.analysis.probing.posteriors import posteriors
from factorlens.analysis.probing.result import Probe, ProbeResult
from factorlens.analysis.probing.sequences import (
    belief_picture,
    next_token_features,
    prefix_ids,
    unseen_prefixes,
)
from factorlens.analysis.readouts.principal_axes import MatrixView
from factorlens.core.checks import check_memory
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
from factorlens.core.site import (
    AnySite,
)
from factorlens.core.variables import LatentPart, Variable
from factorlens.report.text import MODEL_ROW

_LABELS = {"bayes": "Bayes ceiling", "next_token": "next-token probabilities"}


@dataclass(frozen=True, eq=False)
class Aim:
    """A target, and the sites at which to look for it.

    Attributes:
        part: What the target names, or `None` for a function.
        trial: Two episodes, which show the shapes of everything.
    """

    name: str
    target: Target
    part: LatentPart | None
    sites: Sequence[AnySite]
    trial: ProbeData

    def variable(self, data: Iterable[ProbeData]) -> Variable:
        if self.part is None:
            return variable_of("The target", torch.cat([each.values for each in data]))
        assert isinstance(self.part.variable, Variable)
        return self.part.variable

    def data(self, plan: Plan, episodes: Episodes) -> ProbeData:
        found = ProbeData.of(plan.task, self.target, episodes, self.trial.per_position)
        return replace(found, plan=plan)


class _Sampling(NamedTuple):
    """Which of a site's vectors are samples. Sites at the same items' tokens share it."""

    items: Int[Tensor, " k"]
    kept: ThreeWaySplit[Int[Tensor, " n"] | None]
    groups: ThreeWaySplit[Int[Tensor, " n"]]
    seen_items: Int[Tensor, " seen"] | None

    @property
    def test_episodes(self) -> Int[Tensor, " n"]:
        """The episode of each test sample."""
        rows = torch.arange(len(self.groups.test)) if self.kept.test is None else self.kept.test
        return rows // len(self.items)

    def features(self, vectors: Iterable[Vectors]) -> ThreeWaySplit[MatrixView]:
        return ThreeWaySplit(
            *(MatrixView(v.flatten(0, 1), k) for v, k in zip(vectors, self.kept, strict=True))
        )


@dataclass
class ProbeSweep:
    """The probes of targets that share their episodes. The model must be borrowed."""

    model: Model
    aims: Sequence[Aim]
    plans: ThreeWaySplit[Plan]
    ablation: str | None
    controls: Sequence[str]
    prober: Prober
    hold_out_prefixes: bool

    def check_room(self) -> None:
        """Refuse what cannot fit, judging by the trial episodes."""
        trial, n_episodes = self.aims[0].trial, sum(each.n_episodes for each in self.plans)
        vectors = activations_of(self.model, trial.episodes, self._sites(), self.ablation)
        kept = sum(each[0].nbytes for each in vectors.values()) + _bytes_each(trial.episodes)
        working = 0
        for site, aims in self._by_site((aim, site) for aim in self.aims for site in aim.sites):
            k, d = vectors[site].shape[1:]
            variables = [aim.variable([aim.trial]) for aim in aims]
            # Each sample's labels and group, and the terms that its interval is made of.
            kept += k * (8 + sum(8 * variable.size for variable in variables))
            working = max(working, self.prober.working_bytes(n_episodes * k, d, variables))
            if "raw_input" in self.controls:
                raw = aims[0].trial.raw_inputs(aims[0].trial.items_at(self.model, site))[0]
                fitting = self.prober.working_bytes(n_episodes * k, raw.shape[1], variables)
                working = max(working, n_episodes * raw.nbytes + fitting)
        check_memory(
            f"Probing {len(vectors)} site{'s' * (len(vectors) > 1)} with "
            f"n_episodes={self.plans.fit.n_episodes:,}",
            n_episodes * kept + working,
            "Lower n_episodes, or choose fewer sites or positions.",
        )

    def run(self) -> dict[str, ProbeResult]:
        episodes = self.plans.map(Plan.sample)
        self._data = {aim: ThreeWaySplit(*map(aim.data, self.plans, episodes)) for aim in self.aims}
        self._variables = {aim: aim.variable(data) for aim, data in self._data.items()}
        self._samplings: dict[tuple[int, ...], _Sampling] = {}
        self._controls: dict[Aim, dict[str, PendingRow]] = {aim: {} for aim in self.aims}
        self._pictures: dict[Aim, Tensor] = {}

        decoded, selected = self._sweep(episodes)
        if "untrained" in self.controls:
            self._untrained(episodes, selected)
        if "raw_input" in self.controls:
            for site, aims in self._by_site(selected.items()):
                items = self._sampling(aims[0], site).items
                raw = [each.raw_inputs(items) for each in self._data[aims[0]]]
                self._control("raw_input", site, aims, raw)
        if "next_token" in self.controls:
            beliefs = [(aim, site) for aim, site in selected.items() if aim.trial.is_belief]
            for site, aims in self._by_site(beliefs):
                task, items = self.plans.test.task, self._sampling(aims[0], site).items
                exact = [next_token_features(task, each, items) for each in episodes]
                self._control("next_token", site, aims, exact)
        if "bayes" in self.controls:
            self._bayes(episodes.test, selected)
        if "constant" in self.controls:
            for aim, site in selected.items():
                self._controls[aim]["constant"] = self.prober.constant(self._question(aim, site))
        fingerprint = self.model.fingerprint()
        return {
            aim.name: self._result(aim, decoded[aim], selected[aim], fingerprint)
            for aim in self.aims
        }

    def _sweep(
        self, episodes: ThreeWaySplit[Episodes]
    ) -> tuple[dict[Aim, dict[AnySite, Decoded]], dict[Aim, AnySite]]:
        """All that needs the model's activations, which are freed afterwards."""
        vectors_at = self._collect(self.model, episodes, self._sites())
        decoded: dict[Aim, dict[AnySite, Decoded]] = {aim: {} for aim in self.aims}
        for site, aims in self._by_site((aim, site) for aim in self.aims for site in aim.sites):
            for aim, found in self._decode(MODEL_ROW, site, aims, vectors_at(site)):
                decoded[aim][site] = found
        selected = {}
        for aim in self.aims:
            scores = (decoded[aim][site].validation for site in aim.sites)
            chooser = Metric.of("probe", self._variables[aim], self.prober.select_by)
            selected[aim] = site = aim.sites[best_index(scores, chooser)]
            if aim.trial.is_belief:
                test = self._sampling(aim, site).features(vectors_at(site)).test
                exact = self._question(aim, site).labels.test
                self._pictures[aim] = belief_picture(exact, decoded[aim][site].readout, test)
        if "shuffled_labels" in self.controls:
            for site, aims in self._by_site(selected.items()):
                self._control("shuffled_labels", site, aims, vectors_at(site))
        return decoded, selected

    def _untrained(
        self, episodes: ThreeWaySplit[Episodes], selected: Mapping[Aim, AnySite]
    ) -> None:
        if (fresh := self.model.untrained(derive_seed(self.prober.seed, "untrained"))) is None:
            return
        with borrowed(fresh):
            vectors_at = self._collect(fresh, episodes, list(dict.fromkeys(selected.values())))
        for site, aims in self._by_site(selected.items()):
            self._control("untrained", site, aims, vectors_at(site))

    def _bayes(self, episodes: Episodes, selected: Mapping[Aim, AnySite]) -> None:
        parts = {aim: aim.part for aim in self.aims if aim.part and not aim.trial.per_item}
        found = posteriors(self.plans.test, episodes, list(parts.values())) if parts else []
        for aim, posterior in zip(parts, found, strict=True):
            if posterior is not None:
                question = self._question(aim, selected[aim])
                answers = posterior[self._sampling(aim, selected[aim]).test_episodes]
                self._controls[aim]["bayes"] = self.prober.score("bayes", question, answers)

    def _control(
        self, name: str, site: AnySite, aims: Sequence[Aim], vectors: Iterable[Vectors]
    ) -> None:
        for aim, found in self._decode(name, site, aims, vectors):
            self._controls[aim][name] = found.row

    def _decode(
        self, control: str, site: AnySite, aims: Sequence[Aim], vectors: Iterable[Vectors]
    ) -> Iterable[tuple[Aim, Decoded]]:
        questions = [self._question(aim, site) for aim in aims]
        if control == "shuffled_labels":
            questions = [self.prober.shuffled(question) for question in questions]
        features = self._sampling(aims[0], site).features(vectors)
        return zip(aims, self.prober.decode(control, features, questions), strict=True)

    def _result(
        self, aim: Aim, decoded: Mapping[AnySite, Decoded], selected: AnySite, fingerprint: str
    ) -> ProbeResult:
        swept = [replace(decoded[site].row(), site=site) for site in aim.sites]
        controls = [
            replace(self._controls[aim][name](), site=selected, label=_LABELS.get(name))
            for name in self.controls
            if name in self._controls[aim]
        ]
        rows = selected_rows(swept, aim.sites.index(selected), controls)
        probes = (
            Probe(
                site=site,
                target=aim.name,
                n_context=self.plans.test.n_context,
                model_fingerprint=fingerprint,
                ablate_attention=self.ablation,
                _readout=decoded[site].readout,
                _target_is_function=aim.part is None,
                _per_position=bool(aim.trial.per_position),
                _seen_items=self._sampling(aim, site).seen_items,
                _seed=self.prober.seed,
            )
            for site in aim.sites
        )
        return ProbeResult(
            analysis="probe",
            target=aim.name,
            split=self.plans.test.split,
            metric=Metric.of("probe", self._variables[aim], self.prober.metric).name,
            origin=origin_of(self.model, self.prober.seed),
            _rows=tuple(replace(row, n_context=self.plans.test.n_context) for row in rows),
            _probes=tuple(probes),
            _beliefs=self._pictures.get(aim),
        )

    def _sites(self) -> list[AnySite]:
        return list(dict.fromkeys(site for aim in self.aims for site in aim.sites))

    def _collect(
        self, model: Model, episodes: ThreeWaySplit[Episodes], sites: Sequence[AnySite]
    ) -> Callable[[AnySite], ThreeWaySplit[Vectors]]:
        collected = episodes.map(lambda each: activations_of(model, each, sites, self.ablation))
        return lambda site: collected.map(lambda each: each[site])

    @staticmethod
    def _by_site(places: Iterable[tuple[Aim, AnySite]]) -> list[tuple[AnySite, list[Aim]]]:
        """Those that have the same samples. Item factors go apart, since they hold out items."""
        together: dict[tuple[AnySite, bool, bool], list[Aim]] = defaultdict(list)
        for aim, site in places:
            together[site, aim.trial.per_item, aim.trial.is_belief].append(aim)
        return [(site, aims) for (site, *_), aims in together.items()]

    def _question(self, aim: Aim, site: AnySite) -> Question:
        sampling, labels = self._sampling(aim, site), []
        for data, kept in zip(self._data[aim], sampling.kept, strict=True):
            labels.append(data.sample_labels(sampling.items)[slice(None) if kept is None else kept])
        name = f"The target {aim.name!r}"
        return Question(self._variables[aim], ThreeWaySplit(*labels), sampling.groups, name)

    def _sampling(self, aim: Aim, site: AnySite) -> _Sampling:
        items = aim.trial.items_at(self.model, site)
        if (key := (aim.trial.is_item_factor, *items.tolist())) not in self._samplings:
            groups = self._data[aim].map(lambda each: each.sample_groups(items))
            sampling = _Sampling(items, ThreeWaySplit(None, None, None), groups, None)
            if aim.trial.is_item_factor:
                kept = hold_out_items(groups, self.prober.seed).map(lambda x: x.nonzero()[:, 0])
                groups = ThreeWaySplit(
                    *(each[rows] for each, rows in zip(groups, kept, strict=True))
                )
                seen = torch.cat([groups.fit, groups.validation]).unique()
                sampling = _Sampling(items, ThreeWaySplit(*kept), groups, seen)
            elif self.hold_out_prefixes:
                ids = self._data[aim].map(lambda each: prefix_ids(each.episodes, items))
                kept, groups = unseen_prefixes(ids, groups, self.prober.seed)
                seen = torch.cat([ids.fit[kept.fit], ids.validation[kept.validation]]).unique()
                sampling = _Sampling(items, ThreeWaySplit(*kept), groups, seen)
            self._samplings[key] = sampling
        return self._samplings[key]


def _bytes_each(episodes: Episodes) -> int:
    named = (*episodes.latents.values(), *episodes.factors.values(), *episodes.extras.values())
    tensors = (each for each in (episodes.x, episodes.y, *named) if isinstance(each, Tensor))
    return sum(each[0].nbytes for each in tensors)
