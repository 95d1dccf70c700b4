"""The demo: an implicit and an explicit model on linear regression, from training to an audit."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from factorlens.analysis.audit.audit import audit
from factorlens.analysis.das.das import das
from factorlens.analysis.das.subspace import DASResult
from factorlens.analysis.engine.result import Result
from factorlens.analysis.evaluate import EvaluationResult, evaluate
from factorlens.analysis.probing.probe import ProbeResult, probe
from factorlens.core import __version__
from factorlens.core.registry import make_task
from factorlens.core.storage import MANIFEST, check_writable
from factorlens.models.catalog import make_model
from factorlens.report.plots import plot_history
from factorlens.report.text import (
    Panel,
    Section,
    format_score,
    is_report,
    readable_table,
    text_table,
    write_report,
)
from factorlens.training.run import Run
from factorlens.training.train import train

# A query costs the implicit model a token in every layer, and the explicit model next to nothing.
QUERIES_BY_KIND = {"implicit": 8, "explicit_mlp": 24}


class DemoResults(NamedTuple):
    run: Run
    evaluation: EvaluationResult
    probing: ProbeResult
    swapping: DASResult


def run_demo(
    out: Path, *, steps: int, seed: int, overwrite: bool, accept_old: bool = False
) -> dict[str, DemoResults]:
    """Print the summary and the verdicts, and leave the two pages and the runs in `out`."""
    comparison, report = out / "comparison.html", out / "report.html"
    # With both runs there, train refuses other settings, and so protects their pages too.
    has_runs = all((out / kind / MANIFEST).is_file() for kind in QUERIES_BY_KIND)
    for page in (comparison, report):
        if page.exists() and not (overwrite or (has_runs and is_report(page))):
            raise FileExistsError(
                f"{page} is not from this demo. Choose another folder, or pass overwrite=True."
            )
    check_writable(out)
    task = make_task("linear_regression", dim=2, n_context=24)
    findings = {}
    for kind, n_query in QUERIES_BY_KIND.items():
        model = make_model(kind, task, seed=seed)
        resuming: dict[str, Any] = {"overwrite": overwrite, "accept_old": accept_old}
        run = train(
            model, task, steps=steps, seed=seed, n_query=n_query, out=out / kind, **resuming
        )
        print(f"Evaluating, probing and running DAS on {kind}", flush=True)
        findings[kind] = DemoResults(
            run,
            evaluate(model, task, n_query=8, seed=seed),
            probe(model, task, "w", seed=seed),
            das(model, task, "w[0]", rank=2, seed=seed),
        )
    summary = _summary(findings)
    footer = (
        f"factorlens {__version__}. Synthetic data from {task}, one seed. "
        f"To make this page again: factorlens demo --steps {steps} --seed {seed}"
    )
    title = "Where two in-context learners keep a regression's weights"
    write_report(comparison, title, _sections(findings, summary), footer)
    print(f"\n{text_table(summary)}\n\nAuditing explicit_mlp", flush=True)
    verdicts = audit(findings["explicit_mlp"].run.model, task, progress=False, seed=seed)
    verdicts.save(report, overwrite=overwrite or accept_old)
    print(f"\n{verdicts}\n\nBoth models: {comparison}\nReport: {report}")
    return findings


def _summary(findings: Mapping[str, DemoResults]) -> pd.DataFrame:
    def column(found: DemoResults) -> dict[str, str]:
        _, evaluation, probing, swapping = found
        return {
            "Test MSE": format_score(evaluation.score, "mse"),
            "Ridge's MSE": format_score(evaluation.reference, "mse"),
            "Probe for w: R²": format_score(probing.score, "r2"),
            "Probe: untrained model": format_score(probing.controls["untrained"], "r2"),
            "Probe: best site": probing.site.hook if probing.site else "",
            "DAS on w[0]: error removed": format_score(swapping.score, swapping.metric),
            "DAS: shuffled sources": format_score(swapping.null, swapping.metric),
            "DAS: effect": format_score(swapping.effect, "effect"),
            "DAS: best site": swapping.site.hook if swapping.site else "",
        }

    table = pd.DataFrame({kind: column(found) for kind, found in findings.items()})
    return table.reset_index(names="")


def _sections(findings: Mapping[str, DemoResults], summary: pd.DataFrame) -> list[Section]:
    def panels(results: Mapping[str, Result]) -> list[Panel]:
        return [
            Panel(kind, result.plot, readable_table(result.to_frame()))
            for kind, result in results.items()
        ]

    histories = {kind: found.run.history for kind, found in findings.items()}
    return [
        Section(
            "Summary",
            "Each episode has hidden weights w, and 24 examples of y = w·x plus noise. In the "
            "implicit model a query attends to the examples. In the explicit model it sees only "
            "one vector that sums them up, the bottleneck. Sites are chosen on validation data "
            "and scored on test data. Bands and whiskers are 95% intervals over episodes.",
            table=summary,
        ),
        Section(
            "Did they learn the task?",
            "Ridge regression is the exact posterior mean, so no model can do better on average. "
            "The models trained on 24 examples only, and shorter contexts are new to them.",
            panels({kind: found.evaluation for kind, found in findings.items()}),
        ),
        Section(
            "Can w be read out?",
            "A linear probe at each site. Compare it with the untrained model, not with zero: "
            "random features of the examples already reveal much of w.",
            panels({kind: found.probing for kind, found in findings.items()}),
        ),
        Section(
            "Is w used?",
            "Distributed alignment search swaps two directions of one episode for those of "
            "another, with a different w[0]. If they carry w[0], the answer follows. The null is "
            "refitted with unrelated sources, and is above zero because erasing w[0] also helps. "
            "The ceiling is the model on a true counterfactual context. The effect places the "
            "score between the two: 0 at the null, 1 at the ceiling. Isolation repeats the search "
            "with sources that differ in w[1] too.",
            panels({kind: found.swapping for kind, found in findings.items()}),
        ),
        Section(
            "Training",
            "Fresh episodes at every step.",
            [Panel("Loss", partial(plot_history, histories))],
        ),
    ]
