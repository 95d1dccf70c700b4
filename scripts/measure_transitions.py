"""Train and measure the models of docs/transitions.md, print its tables and draw its pictures.

    python scripts/measure_transitions.py [markov] [pool] [bursty] [--out FOLDER] [--workers N]

The same command resumes after an interruption.
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from run_tutorials import ROOT, as_png

import factorlens as fl

PICTURES = ROOT / "docs" / "images" / "transitions"
SEEDS = range(3)
COLOURS = ("#0072B2", "#D55E00", "#009E73")
MARKOV_STEPS = [0, 50, 100, 150, 200, 250, 300, 400, 500, 700, 1000, 1400, 2000]

Measures = dict[str, float | str]


def trained(model: Any, task: fl.Task, seed: int, out: Path, **settings: Any) -> fl.Run:
    """The CPU time goes into the run's history, where it outlives this process."""
    start = time.process_time()

    def clock(progress: fl.Progress) -> dict[str, float] | None:
        is_last = progress.step == progress.steps
        return {"cpu_seconds": time.process_time() - start} if is_last else None

    options: dict[str, Any] = {"device": "cpu", "callbacks": [clock], "progress": False}
    return fl.train(model, task, seed=seed, out=out / "run", **options, **settings)


def findings(run: fl.Run, comparison: fl.Comparison) -> Measures:
    return {
        **comparison.distances,
        "match": comparison.match or "neither",
        "seconds": run.history["cpu_seconds"].max(),
    }


def markov(seed: int, out: Path) -> Measures:
    task = fl.make_task("markov_chain", n_states=3, n_context=64)
    sizes = {"n_layers": 2, "d_model": 32, "n_heads": 2, "attn_only": True}
    model = fl.make_model("next_token", task, seed=seed, **sizes)
    run = trained(model, task, seed, out, steps=2000, lr=3e-3, precision="fp32", keep=MARKOV_STEPS)
    comparison = fl.compare(run, task, algorithms=["unigram", "bigram"], tune=False, seed=seed)
    comparison.save(out / "comparison")
    return {**findings(run, comparison), "comparison": str(out / "comparison")}


def pool(size: int, seed: int, out: Path) -> Measures:
    task = fl.make_task("linear_regression", dim=4, noise=0.5, n_context=8)
    task = task.with_latent_pool(size, seed=seed)
    model = fl.make_model("implicit", task, n_layers=3, d_model=48, d_mlp=96, seed=seed)
    run = trained(model, task, seed, out, steps=2000, optimizer="muon", lr=5e-3)
    options: dict[str, Any] = {"context_lengths": [], "tune": False, "seed": seed}
    both = ["pool posterior", "ridge"]
    return {
        f"{split} {name}": value
        for split in ("train", "test")
        for name, value in findings(
            run, fl.compare(model, task, algorithms=both, split=split, **options)
        ).items()
    }


def bursty(n_classes: int, burstiness: int, seed: int, out: Path) -> Measures:
    task = fl.make_task(
        "bursty_classification", n_classes=n_classes, burstiness=burstiness, class_seed=seed
    )
    model = fl.make_model("gpt2", task, n_layers=2, seed=seed)
    run = trained(model, task, seed, out, steps=1500)
    options: dict[str, Any] = {"context_lengths": [], "seed": seed}
    # Every model meets the same bursts, so that guessing among the context's labels scores alike.
    tests = {
        kind: task.replace(test_episodes=kind, burstiness=2)
        for kind in ("absent_class", "new_classes", "relabelled")
    }
    both = ["in-weights", "in-context"]
    comparison = fl.compare(model, tests["relabelled"], algorithms=both, **options)
    tests["usual"] = task.replace(test_episodes="usual")
    accuracies = {
        kind: fl.evaluate(model, each, controls=False, **options).score
        for kind, each in tests.items()
    }
    return {**accuracies, **findings(run, comparison)}


def report_markov(table: pd.DataFrame) -> Figure:
    def by_step(comparison: fl.Comparison) -> pd.DataFrame:
        rows = comparison.to_frame().dropna(subset="algorithm")
        matches = comparison.to_summary().set_index("step")["match"].fillna("neither")
        return rows.pivot(index="step", columns="algorithm", values="score").assign(match=matches)

    curves = pd.concat(by_step(fl.load(each)) for each in table["comparison"])
    curves = curves.reset_index().astype({"step": int})
    figure, ax = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    draw(ax, curves, "step", ["unigram", "bigram"])
    ax.set(xlabel="Step", ylabel="KL from the model", yscale="log")
    show(curves, ["step"], ["unigram", "bigram", "match"], 3)
    show(table, ["seed"], ["seconds"], 0)
    return figure


def report_pool(table: pd.DataFrame) -> Figure:
    figure, axes = plt.subplots(1, 2, figsize=(7.2, 3.2), sharey=True, layout="constrained")
    both = ["pool posterior", "ridge"]
    for ax, split, title in zip(axes, ("train", "test"), ("The pool's w", "New w"), strict=True):
        own = table.rename(columns=lambda name, split=split: name.removeprefix(f"{split} "))
        draw(ax, own, "size", both)
        doubling(ax, table["size"])
        ax.set(title=title, xlabel="Latents in the pool", yscale="log")
        print(title)
        show(own, ["size"], [*both, "match"], 3)
    axes[0].set_ylabel("Squared distance from the model")
    show(own, ["size"], ["seconds"], 0)
    return figure


def report_bursty(table: pd.DataFrame) -> Figure:
    figure, axes = plt.subplots(1, 2, figsize=(7.2, 3.2), sharey=True, layout="constrained")
    titles = {"absent_class": "In weights: class absent", "new_classes": "In context: new classes"}
    for ax, (kind, title) in zip(axes, titles.items(), strict=True):
        wide = table.pivot(index=["n_classes", "seed"], columns="burstiness", values=kind)
        wide = wide.add_prefix("burstiness ")
        draw(ax, wide.reset_index(), "n_classes", list(wide))
        doubling(ax, table["n_classes"])
        ax.set(title=title, xlabel="Classes")
    axes[0].set_ylabel("Accuracy")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    for ax in axes:
        ax.get_legend().remove()
    columns = ["usual", *titles, "in-weights", "in-context", "match"]
    show(table, ["n_classes", "burstiness"], columns, 2)
    show(table, ["n_classes"], ["seconds"], 0)
    return figure


def draw(ax: Axes, table: pd.DataFrame, along: str, columns: list[str]) -> None:
    """A line through the means, and a dot for each seed."""
    for name, colour, marker in zip(columns, COLOURS, "os^", strict=False):
        ax.plot(table.groupby(along)[name].mean(), color=colour, label=name)
        ax.plot(table[along], table[name], marker, color=colour, markersize=3, alpha=0.6)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)


def doubling(ax: Axes, places: pd.Series) -> None:
    ax.set_xscale("log", base=2)
    ax.set_xticks(places.unique(), [f"{each:,}" for each in places.unique()])


def show(table: pd.DataFrame, by: list[str], columns: list[str], digits: int) -> None:
    """Rows of a Markdown table, with the seeds' range of a number and their count of a name."""

    def cell(values: pd.Series) -> str:
        if pd.api.types.is_numeric_dtype(values):
            ends = (f"{each:.{digits}f}" for each in (values.min(), values.max()))
            return " to ".join(dict.fromkeys(ends))
        return ", ".join(f"{name} ({n})" for name, n in Counter(values).most_common())

    lines = [[*by, *columns]]
    for key, rows in table.groupby(by):
        lines.append([*(f"{each:,}" for each in key), *(cell(rows[name]) for name in columns)])
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")


BURSTY_GRIDS = [
    {"n_classes": [128, 512, 2048], "burstiness": [1, 4]},
    {"n_classes": 2048, "burstiness": 0},
]
STUDIES = {
    "markov": (markov, [{}], report_markov),
    "pool": (pool, [{"size": [4, 16, 256]}], report_pool),
    "bursty": (bursty, BURSTY_GRIDS, report_bursty),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help="by default, all")
    parser.add_argument("--out", type=Path, default=Path("runs", "transitions"))
    parser.add_argument("--workers", type=int, help="the most runs at once")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(STUDIES):
        parser.error(f"There is no study {min(unknown)!r}. Choose from {', '.join(STUDIES)}.")
    plt.switch_backend("agg")
    PICTURES.mkdir(exist_ok=True)
    for name in arguments.studies:
        job, grids, report = STUDIES[name]
        folder = arguments.out / name
        seeded = [{**grid, "seed": SEEDS} for grid in grids]
        result = fl.sweep(job, seeded, out=folder, workers=arguments.workers)
        if not result.failures.empty:
            raise SystemExit(f"Some runs of {name} failed. Their folders in {folder} say why.")
        (PICTURES / f"{name}.png").write_bytes(as_png(report(result.table)))


if __name__ == "__main__":
    main()
