"""Plots of several models side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from factorlens.core.task.episode_plot import prepare_axes
from factorlens.report.labels import literal, metric_label
from factorlens.report.plots import BLUE, GREY, LINE_COLOURS

_MARKERS = ("D", "s", "^", "v", "P")


def plot_comparison(
    scores: Mapping[str, Sequence[float]],
    metric: str,
    *,
    lines: Mapping[str, float] | None = None,
    marks: Mapping[str, Mapping[str, float]] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A row for each model, with its mean and a dot for each seed.

    Args:
        scores: Each model's score for each seed.
        metric: What the scores measure.
        lines: Baselines that all the models share.
        marks: For each further kind of figure, such as a control, the models' values.
        ax: Where to draw.
    """
    ax = prepare_axes(ax, height=1.6 + 0.35 * len(scores))
    rows = {model: row for row, model in enumerate(scores)}
    means = [float(np.mean(values)) for values in scores.values()]
    ax.scatter(means, list(rows.values()), s=70, color=BLUE, label="mean", zorder=3)
    by_seed = [(value, rows[model]) for model, values in scores.items() for value in values]
    if len(by_seed) > len(scores):
        values, heights = np.array(by_seed).T
        ax.scatter(values, heights, s=8, color="black", label="seeds", zorder=4)
    shown = [value for value, _ in by_seed]
    for index, (name, by_model) in enumerate((marks or {}).items()):
        if present := [(value, rows[model]) for model, value in by_model.items() if model in rows]:
            values, heights = np.array(present).T
            colour = (*LINE_COLOURS[1:], GREY)[index % len(LINE_COLOURS)]
            style = {
                "marker": _MARKERS[index % len(_MARKERS)],
                "color": colour,
                "label": _name(name),
            }
            ax.plot(values, heights + 0.25, linestyle="", markersize=5, **style)  # type: ignore[arg-type]
            shown += values.tolist()
    lines = dict(lines or {})
    is_log = metric == "mse" and 0 < 10 * min(shown) < max([*shown, *lines.values()])
    for index, (name, value) in enumerate(lines.items()):
        if is_log and value < min(shown) / 1000:
            # An exact predictor's error is rounding noise, and would squeeze the rest together.
            ax.plot([], [], " ", label=f"{_name(name)}: {value:.1g}")
        else:
            dashes = ("--", ":", "-.")[index % 3]
            ax.axvline(value, color="0.35", linestyle=dashes, linewidth=1, label=_name(name))
    if is_log:
        ax.set_xscale("log")
        ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set_yticks(list(rows.values()), [_name(model) for model in rows])
    ax.set(ylim=(len(rows) - 0.4, -0.5), xlabel=literal(metric_label(metric)))
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)
    ax.legend(frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.4, 1))
    return ax


def _name(text: str) -> str:
    return literal(text.replace("_", " "))
