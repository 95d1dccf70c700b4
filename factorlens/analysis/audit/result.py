"""What an audit returns, as an object, a page and a file."""

import html
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import pandas as pd
from matplotlib.axes import Axes

from factorlens.analysis.audit.decide import (
    DECODABLE_MARGIN,
    ISOLATED_EFFECT,
    USED_EFFECT,
    Evidence,
    Findings,
    Mechanism,
    untrained_scores,
)
from factorlens.analysis.das.subspace import DASResult, Subspace
from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.engine.result import Result
from factorlens.analysis.engine.saving import Savable, Saved
from factorlens.analysis.evaluate import EvaluationResult
from factorlens.analysis.probing.probe import ProbeResult
from factorlens.analysis.trace import EffectMap
from factorlens.core import storage
from factorlens.core.migrations import OUTDATED
from factorlens.core.site import AnySite, Site, joined, members
from factorlens.report.plots import plot_findings, plot_site_map
from factorlens.report.text import (
    Panel,
    Section,
    ShownAsTable,
    format_score,
    is_report,
    metric_label,
    readable_table,
    text_table,
    write_report,
)

FINDINGS = ("decodable", "learned", "used", "isolated")

_RESULTS = {
    "probe": "the probe",
    "trace": "the trace",
    "write": "the write",
    "das": "DAS, where only it differs",
    "isolation": "DAS, where all latents differ",
}
_TOKEN_MAPS = (
    "The trace gives a group of tokens its activations from the episode in which the latent really "
    "differs, so it shows where the dependence flows. The write adds only the mean change that "
    "goes with another value, so it shows where the latent itself is held. An effect of 1 is as "
    "good as a true change, and the frame marks the selected site."
)
_RULES = (
    f"Decodable: a probe gets {DECODABLE_MARGIN:.0%} of the way from shuffled labels to a "
    "perfect score. Learned: it beats untrained copies of the model by more than another "
    "one would. Used: a swap at a few tokens, or a write to the examples' tokens beyond one to the "
    f"embedding, has an effect of at least {USED_EFFECT}, where 0 is the null and 1 the "
    f"ceiling. Isolated: the swap's is at least {ISOLATED_EFFECT} when all latents differ. "
    "Two weaker signs can stand in for the swap's, as the manual says. "
    "A finding is open if its 95% interval includes the threshold; for learned, if it also "
    "includes the untrained copies' score. Sites and ranks are chosen on validation data, and all "
    "scores are on other episodes."
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Verdict(Savable):
    """What an audit found of one latent. `None` means inconclusive, or that it does not apply.

    Attributes:
        name: The latent, or its component.
        mechanism: `"summary"` if a few tokens hold it and the answer is made from them;
            `"evidence"` if each example's token holds a computed share, and the answer gathers
            those; `"examples"` if no token holds it, and the query reads the examples directly;
            `"distributed"` if the answer needs what the examples tell each other, and no few
            tokens were found to hold it; `"ignored"` if the answers do not move with it.
        decodable: A linear probe reads it clearly better than it reads shuffled labels.
        learned: The probe also beats untrained copies of the model, by more than one more copy
            would. The copies are the same for every seed of the audit. It is `None` where the
            probe's interval holds both their score and the threshold.
        used: The mechanism is `"summary"` or `"evidence"`. For `"distributed"` it is `None`.
        spurious: The model's answers follow it, although g ignores it.
        isolated: It is used, and a subspace swaps it even when the source differs in every latent.
            It is `None` where copying every latent would do nearly as well.
        sites: All that hold a used latent together, the one that matters most first. A swap at
            `Joint(sites)` moves it. A token without a role has its index from the nearer end.
        sentence: The mechanism and its evidence, in one sentence.
        text: All the findings in plain sentences.
        response: How much of the right change of the answer the model makes when the latent truly
            changes, with the ends of its interval. Without any, the attributes after `probe` are
            `None`.
        direct: The share of the response that goes directly from each example to the query, with
            the ends of its interval. It is `None` if the model's routes cannot be cut.
        probe: The probe's result, with the Bayes ceiling among its controls where there is one.
            The untrained copies are the controls `untrained_1`, `untrained_2` and so on.
        trace: Where the answer's dependence on it flows.
        write: What writing another value does. Without a summary, the selected site is the best
            among the examples' tokens.
        das: The search on pairs that differ in this latent: at `sites` or, without any, where the
            trace points. Its isolation control is the next attribute.
        isolation: The search on pairs that differ in all latents, if there are others.
    """

    name: str
    mechanism: Mechanism | None
    decodable: bool | None
    learned: bool | None
    used: bool | None
    isolated: bool | None
    spurious: bool | None = None
    sites: tuple[Site, ...]
    sentence: str
    text: str
    response: Estimate | None
    direct: Estimate | None = None
    probe: ProbeResult | None
    trace: EffectMap | None
    write: EffectMap | None
    das: DASResult | None
    isolation: DASResult | None

    @classmethod
    def _of(cls, name: str, evidence: Evidence, found: Findings, sentence: str, text: str) -> Self:
        own = {each: getattr(found, each) for each in ("mechanism", "sites", "spurious", *FINDINGS)}
        own["direct"] = evidence.use and evidence.use.routes.direct
        for each in ("response", "trace", "write", "das", "isolation"):
            own[each] = evidence.use and getattr(evidence.use, each)
        return cls(name=name, sentence=sentence, text=text, probe=evidence.probe, **own)

    @property
    def subspace(self) -> Subspace | None:
        """Where a used latent is kept. An isolated one has the more exact fit of `isolation`.

        It covers `sites` and any token that is needed to read them, as XᵀX is for Xᵀy.
        """
        found = (self.isolation if self.isolated else self.das) if self.used else None
        return None if found is None else found.subspace

    @property
    def site(self) -> Site | None:
        """The first of `sites` or, for a latent that is only decodable, the probe's."""
        found = self.subspace or (self.probe if self.decodable else None)
        return members(found.site)[0] if found and found.site else None

    @property
    def rank(self) -> int | None:
        """The smallest sufficient rank that was tried. Those are mostly powers of two."""
        return self.subspace.rank if self.subspace else None

    def _words(self) -> list[str]:
        """Each finding for a table, which tells an open one from one that does not apply."""
        untrained = self.probe and untrained_scores(self.probe)
        applies = (self.probe, untrained, self.das, self.isolation)
        words = {True: "yes", False: "no"}
        return [
            words.get(getattr(self, name), "open" if evidence else "n/a")
            for name, evidence in zip(FINDINGS, applies, strict=True)
        ]

    def __repr__(self) -> str:
        notice = f" {OUTDATED}" if self.sentence == OUTDATED else ""
        findings = ", ".join(f"{name}={getattr(self, name)!r}" for name in ("mechanism", *FINDINGS))
        return f"Verdict({self.name!r}, {findings})\n{self.text}{notice}"


class Audit(Saved, ShownAsTable):
    """The result of `audit`.

    Attributes:
        verdicts: A `Verdict` for each latent or component, by name.
        evaluation: How well the model does the task.
        maps: A row for each `latent`, `analysis`, `site` and `n_context`, with its `score`.
        origin: What it takes to run the audit again, as texts. Its `"Call"` needs the `model` and
            the `task`, any `algorithm` object and, for a site that moves, this `audit`.
        swept: The sites that it was given, or `None` for the default ones.
    """

    verdicts: Mapping[str, Verdict]
    evaluation: EvaluationResult
    maps: pd.DataFrame
    origin: Mapping[str, str]
    swept: tuple[AnySite, ...] | None = None

    _kind = "audit"

    def to_frame(self) -> pd.DataFrame:
        """The rows of every result behind the verdicts, with the columns of any analysis."""
        frames = [
            result.to_frame().assign(analysis=kind, target=name)
            for name, kind, result in self._results()
        ]
        whole = pd.concat([self.evaluation.to_frame(), *frames], ignore_index=True)
        return whole.astype({"analysis": "string", "target": "string"})

    def plot(self, ax: Axes | None = None) -> Axes:
        """The four findings for each latent. `verdict.trace.plot()` draws its map."""
        rows = {name: v._words() for name, v in self.verdicts.items()}
        return plot_findings(rows, FINDINGS, ax)

    def save(self, path: storage.PathLike, *, overwrite: bool = False) -> None:
        """To a path that ends in `.html`, the report. To any other, as `Result.save` does.

        A report replaces one with the same call, task, weights and findings. Anything else is
        replaced only with `overwrite`.
        """
        file = Path(path).expanduser()
        if file.suffix.lower() not in (".html", ".htm"):
            super().save(file, overwrite=overwrite)
        elif file.exists() and not overwrite and (other := self._how_foreign(file)):
            raise FileExistsError(
                f"{file} is {other}. Choose another name, or pass overwrite=True."
            )
        else:
            footer = "Verdicts are about this one model, one context length and the swept sites."
            write_report(file, "What the model does with each latent", self._sections(), footer)

    def _how_foreign(self, file: Path) -> str | None:
        """What the file is, unless it is this audit's own report."""
        if not (file.is_file() and is_report(file)):
            return "not a report"
        page = html.unescape(file.read_text(encoding="utf-8", errors="replace"))
        for name in ("Model", "Task", "Call"):
            if f">{self.origin[name]}<" not in page:
                return f"the report of another {name.lower()}"
        # The same weights give other findings under other hooks.
        findings = (self._headline(), *(verdict.text for verdict in self.verdicts.values()))
        if not all(text in page for text in findings):
            return "a report with other findings"
        return None

    def _results(self) -> list[tuple[str, str, Result]]:
        found = ((n, kind, getattr(v, kind)) for n, v in self.verdicts.items() for kind in _RESULTS)
        return [each for each in found if each[2]]

    def _readable(self) -> pd.DataFrame:
        rows = []
        for name, verdict in self.verdicts.items():
            mechanism = verdict.mechanism or ("open" if verdict.trace else "n/a")
            site = joined(verdict.sites) if verdict.sites else verdict.site
            rows.append((name, mechanism, *verdict._words(), site or "", verdict.rank or ""))
        return pd.DataFrame(rows, columns=["latent", "mechanism", *FINDINGS, "site", "rank"])

    def _headline(self) -> str:
        found = self.evaluation
        labels = {
            "reference": "the reference predictor",
            "context_free": "ignoring the context",
            "guessing": "guessing among the examples' answers",
        }
        others = " and ".join(
            f"{format_score(score, found.metric)} for {labels[name]}"
            for name, score in found.controls.items()
        )
        score = f"{format_score(found.score, found.metric)} for the model"
        text = f"{metric_label(found.metric)} on {found.split} data is {score}, against {others}."
        is_outdated = any(verdict.sentence == OUTDATED for verdict in self.verdicts.values())
        return f"{OUTDATED} {text}" if is_outdated else text

    def _sections(self) -> list[Section]:
        maps = []
        for (name, kind), rows in self.maps.groupby(["latent", "analysis"], sort=False):
            label = metric_label(getattr(self.verdicts[str(name)], str(kind)).metric)
            table = rows.pivot(index="site", columns="n_context", values="score")
            table = table.loc[list(dict.fromkeys(rows["site"]))]
            numbers = table.map(partial(format_score, metric="r2")).reset_index()
            draw = partial(plot_site_map, table, label)
            maps.append(Panel(f"{name}: {_RESULTS[str(kind)]}", draw, numbers))
        tokens, controls = [], []
        for name, kind, found in self._results():
            title = f"{name}: {_RESULTS[kind]}"
            if isinstance(found, EffectMap):
                tokens.append(Panel(title, found.plot, found._readable()))
            else:
                table = readable_table(found.to_frame())
                bars = partial(Result.plot, found)  # also for a belief, whose own plot has none
                controls.append(Panel(title, bars, table))
        sentences = [(name, verdict.sentence) for name, verdict in self.verdicts.items()]
        texts = [(name, verdict.text) for name, verdict in self.verdicts.items()]
        text = (
            "Probes are fitted at each length, on a quarter of the episodes at the shorter ones. "
            "Subspaces are fitted at the longest and scored at the others,"
            " and away from the chosen site they are a first guess, which a fit may improve."
        )
        return [
            Section("Verdicts", self._headline(), table=self._readable(), entries=sentences),
            *([Section("Layers and tokens", _TOKEN_MAPS, tokens)] if tokens else []),
            Section("All findings", "", entries=texts),
            *([Section("Layers and context lengths", text, maps)] if maps else []),
            Section("Controls", _RULES, controls),
            Section("To run it again", "", entries=list(self.origin.items())),
        ]

    def __repr__(self) -> str:
        sentences = (f"{name}: {verdict.text}" for name, verdict in self.verdicts.items())
        return "\n\n".join([self._headline(), text_table(self._readable()), *sentences])
