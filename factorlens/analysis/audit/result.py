"""What an audit returns, as an object, a page and a file."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.audit import mechanism, reading
from factorlens.analysis.audit.verdict import FINDINGS, ISOLATED_EFFECT, OUTDATED, Verdict
from factorlens.analysis.evaluate import EvaluationResult
from factorlens.analysis.interventions.effect_map import EffectMap
from factorlens.analysis.probing.result import ProbeResult
from factorlens.analysis.result import Result
from factorlens.core import storage
from factorlens.core.site import Site, joined, site_to_json
from factorlens.report.plots import map_height, plot_findings, plot_site_map
from factorlens.report.text import (
    Panel,
    Section,
    format_score,
    is_report,
    metric_label,
    readable_table,
    table_html,
    text_table,
    write_report,
)

MAP_COLUMNS = ("latent", "analysis", "site", "n_context", "score")

_EVIDENCE: dict[str, tuple[type[Result], str]] = {
    "probe": (ProbeResult, "the probe"),
    "trace": (EffectMap, "the trace"),
    "write": (EffectMap, "the write"),
    "das": (DASResult, "DAS, where only it differs"),
    "isolation": (DASResult, "DAS, where all latents differ"),
}
_TOKEN_MAPS = (
    "The trace gives a group of tokens its activations from the episode in which the latent really "
    "differs, so it shows where the dependence flows. The write adds only the mean change that "
    "goes with another value, so it shows where the latent itself is held. An effect of 1 is as "
    "good as a true change, and the frame marks the selected site."
)
_RULES = (
    f"Decodable: a probe gets {reading.DECODABLE_MARGIN:.0%} of the way from shuffled labels to a "
    "perfect score. Learned: it beats untrained copies of the model by more than another "
    "one would. Used: a swap at a few tokens, or a write to the examples' tokens beyond one to the "
    f"embedding, has an effect of at least {mechanism.USED_EFFECT}, where 0 is the null and 1 the "
    f"ceiling. Isolated: the swap's is at least {ISOLATED_EFFECT} when all latents differ. "
    "Two weaker signs can stand in for the swap's, as the manual says. "
    "A finding is open if its 95% interval includes the threshold; for learned, if it also "
    "includes the untrained copies' score. Sites and ranks are chosen on validation data, and all "
    "scores are on other episodes."
)


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """The result of `audit`.

    Attributes:
        verdicts: A `Verdict` for each latent or component, by name.
        evaluation: How well the model does the task.
        maps: A row for each `latent`, `analysis`, `site` and `n_context`, with its `score`.
        origin: What it takes to run the audit again, as texts.
    """

    verdicts: Mapping[str, Verdict]
    evaluation: EvaluationResult
    maps: pd.DataFrame
    origin: Mapping[str, str]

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
        """To a path that ends in `.html`, the report. To any other, a folder that `fl.load` opens.

        A report replaces one with the same call, task, weights and findings. Anything else is
        replaced only with `overwrite`.
        """
        file = Path(path).expanduser()
        if file.suffix.lower() not in (".html", ".htm"):
            storage.save(file, "audit", *self._pack(), overwrite=overwrite)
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
        findings = (self._performance(), *(verdict.text for verdict in self.verdicts.values()))
        if not all(text in page for text in findings):
            return "a report with other findings"
        return None

    def _results(self) -> Iterator[tuple[str, str, Result]]:
        for name, verdict in self.verdicts.items():
            yield from (
                (name, kind, found) for kind in _EVIDENCE if (found := getattr(verdict, kind))
            )

    def _readable(self) -> pd.DataFrame:
        rows = [
            (
                name,
                v._mechanism_word(),
                *v._words(),
                joined(v.sites) if v.sites else v.site or "",
                v.rank or "",
            )
            for name, v in self.verdicts.items()
        ]
        return pd.DataFrame(rows, columns=["latent", "mechanism", *FINDINGS, "site", "rank"])

    def _performance(self) -> str:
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
            title, height = f"{name}: {_EVIDENCE[str(kind)][1]}", map_height(table)
            maps.append(Panel(title, partial(plot_site_map, table, label), numbers, height))
        tokens, controls = [], []
        for name, kind, found in self._results():
            title = f"{name}: {_EVIDENCE[kind][1]}"
            if isinstance(found, EffectMap):
                tokens.append(
                    Panel(title, found.plot, found._readable(), map_height(found.to_map()))
                )
            else:
                table = readable_table(found.to_frame())
                bars = partial(Result.plot, found)  # also for a belief, whose own plot has none
                controls.append(Panel(title, bars, table, 1.0 + 0.3 * len(table)))
        sentences = [(name, verdict.sentence) for name, verdict in self.verdicts.items()]
        texts = [(name, verdict.text) for name, verdict in self.verdicts.items()]
        text = (
            "Probes are fitted at each length, on a quarter of the episodes at the shorter ones. "
            "Subspaces are fitted at the longest and scored at the others,"
            " and away from the chosen site they are a first guess, which a fit may improve."
        )
        return [
            Section("Verdicts", self._performance(), table=self._readable(), entries=sentences),
            *([Section("Layers and tokens", _TOKEN_MAPS, tokens)] if tokens else []),
            Section("All findings", "", entries=texts),
            *([Section("Layers and context lengths", text, maps)] if maps else []),
            Section("Controls", _RULES, controls),
            Section("To run it again", "", entries=list(self.origin.items())),
        ]

    def _pack(self) -> tuple[dict[str, Any], storage.Tensors]:
        plain = ("name", "mechanism", *FINDINGS, "sentence", "text", "response")
        verdicts = {n: {f: getattr(v, f) for f in plain} for n, v in self.verdicts.items()}
        for name, verdict in self.verdicts.items():
            verdicts[name]["sites"] = list(map(site_to_json, verdict.sites))
        tensors: dict[str, Tensor] = {}
        for name, kind, found in self._results():
            verdicts[name][kind], own = found._to_saved()
            tensors |= {f"{list(verdicts).index(name)}/{kind}/{n}": each for n, each in own.items()}
        record = {
            "verdicts": list(verdicts.values()),
            "evaluation": self.evaluation._to_saved()[0],
            "maps": self.maps.to_numpy().tolist(),
            "origin": dict(self.origin),
        }
        return record, tensors

    @classmethod
    def _unpack(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> Self:
        verdicts = {}
        for index, saved in enumerate(record["verdicts"]):
            fields = {**saved, "response": saved["response"] and tuple(saved["response"])}
            fields["sites"] = tuple(Site(**each) for each in saved.get("sites", ()))
            for kind, (result_class, _) in _EVIDENCE.items():
                own = storage.under(tensors, f"{index}/{kind}/")
                fields[kind] = result_class._restore(saved[kind], own) if kind in saved else None
            verdicts[saved["name"]] = Verdict(**fields)
        evaluation = EvaluationResult._restore(record["evaluation"], {})
        maps = pd.DataFrame(record["maps"], columns=list(MAP_COLUMNS))
        return cls(verdicts, evaluation, maps, record["origin"])

    def __repr__(self) -> str:
        sentences = (f"{name}: {verdict.text}" for name, verdict in self.verdicts.items())
        return "\n\n".join([self._performance(), text_table(self._readable()), *sentences])

    def _repr_html_(self) -> str:
        return table_html(self._performance(), self._readable())
