"""Candidates' distances from a model, along steps or context lengths."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from factorlens.core.task.episode_plot import prepare_axes
from factorlens.report.labels import MODEL_ROW, literal, metric_label
from factorlens.report.plots import GREY, LINE_COLOURS, plot_bars

_MARKERS = "os^Dv<>P"
_CONTROL_STYLES = {"context_free": "--", "constant": ":"}
_MOST_TICKS = 10
_DEPTH, _HEIGHT = 1e-8, 1e2  # of the axis, from the constant answer's distance


def plot_distances(table: pd.DataFrame, along: str, ax: Axes | None = None) -> Axes:
    """A line with a 95% band for each candidate, or bars if `along` has one value."""
    places = sorted(set(table[along]))
    if len(places) == 1:
        return plot_bars(table, ax)
    ax = prepare_axes(ax, height=3.6)
    # An exact match has a distance of zero, and a diverging candidate any distance at all.
    scale = table.loc[table["control"] == "constant", "score"].max() or 1.0
    floor, is_candidate = _DEPTH * scale, table["control"] == MODEL_ROW
    for index, (name, rows) in enumerate(table[is_candidate].groupby("label", sort=False)):
        x, colour = rows[along].astype(int), LINE_COLOURS[index % len(LINE_COLOURS)]
        score, low, high = (rows[each].clip(lower=floor) for each in ("score", "low", "high"))
        marker, style = _MARKERS[index % len(_MARKERS)], "-" if index < len(LINE_COLOURS) else "-."
        ax.plot(x, score, marker + style, color=colour, markersize=4, label=literal(str(name)))
        ax.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
    for control, style in _CONTROL_STYLES.items():
        rows = table[table["control"] == control]
        x, score = rows[along].astype(int), rows["score"].clip(lower=floor)
        ax.plot(x, score, style, color=GREY, label=control.replace("_", " "), zorder=1)
    if (table["score"] < floor).any():
        ax.annotate("or less", (places[0], floor), (4, 4), textcoords="offset points", color=GREY)
    label = f"{metric_label(table['metric'].iloc[0])} from the model"
    ax.set(xlabel="Step" if along == "step" else "Context examples", ylabel=label, yscale="log")
    ax.set_ylim(top=min(ax.get_ylim()[1], _HEIGHT * max(scale, table["score"].median())))
    if 0 < 8 * places[0] < places[-1]:
        ax.set_xscale("log", base=2)
        ax.xaxis.set_minor_locator(NullLocator())
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, steps=[1, 2, 5, 10]))
    if along != "step" and len(places) <= _MOST_TICKS:
        ax.set_xticks(places, [str(each) for each in places])
    handles = ax.get_lines()  # given outright, or a name that starts with "_" would be dropped
    names = [str(each.get_label()) for each in handles]
    ax.legend(handles, names, frameon=False, fontsize="small", loc=(1.02, 0.1))
    return ax
