"""Scores along steps, layers or context lengths."""

from collections.abc import Iterable, Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from factorlens.core.task.episode_plot import prepare_axes
from factorlens.report.labels import literal
from factorlens.report.plots import GREY, LINE_COLOURS

_MARKERS = "os^Dv<"
_GUIDE_STYLES = ("--", ":", "-.")
_MOST_MARKED_POINTS = 25


def plot_lines(
    lines: Mapping[str, Sequence["pd.Series[float]"]],
    xlabel: str,
    ylabel: str,
    *,
    guides: Mapping[str, "pd.Series[float]"] | None = None,
    events: Mapping[str, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each name's mean, over faint lines for its seeds.

    Args:
        lines: A series for each seed, indexed by x.
        xlabel: The name of x.
        ylabel: The name of the scores.
        guides: Curves to compare with, drawn in grey.
        events: For some of the lines, an x to mark.
        ax: Where to draw.
    """
    ax = prepare_axes(ax, height=3.6)
    for index, (name, seeds) in enumerate(lines.items()):
        colour, mean = (
            LINE_COLOURS[index % len(LINE_COLOURS)],
            pd.concat(seeds, axis=1).mean(axis=1),
        )
        for seed in seeds if len(seeds) > 1 else ():
            ax.plot(seed, color=colour, alpha=0.3, linewidth=0.8)
        marker = _MARKERS[index % len(_MARKERS)] if len(mean) <= _MOST_MARKED_POINTS else None
        ax.plot(mean, color=colour, marker=marker, markersize=4, label=literal(name))
        if events and name in events:
            ax.axvline(events[name], color=colour, linestyle="--", linewidth=0.8)
    for index, (name, guide) in enumerate((guides or {}).items()):
        style = _GUIDE_STYLES[index % len(_GUIDE_STYLES)]
        ax.plot(guide, color=GREY, linestyle=style, label=literal(name), zorder=1)
    if _are_shares(each for seeds in lines.values() for each in seeds):
        ax.set_ylim(min(ax.get_ylim()[0], -0.03), 1.03)  # or noise on a plateau looks like learning
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, steps=[1, 2, 5, 10]))
    ax.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    ax.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def _are_shares(curves: Iterable["pd.Series[float]"]) -> bool:
    return all(curve.abs().max() <= 1 for curve in curves)
