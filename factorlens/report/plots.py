"""Plots of result tables and training histories."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from factorlens.core.task.episode_plot import prepare_axes
from factorlens.report.labels import MODEL_ROW, format_score, literal, metric_label, row_label

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
BLUE, _LIGHT_BLUE, GREY = "#0072B2", "#9CCBE8", "#9A9A9A"
LINE_COLOURS = (BLUE, "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MOST_TICKS = 10


def plot_history(histories: Mapping[str, pd.DataFrame], ax: Axes | None = None) -> Axes:
    """Smoothed training loss, a line for each run."""
    ax = prepare_axes(ax, height=3.6)
    for index, (name, history) in enumerate(histories.items()):
        smoothed = history["loss"].rolling(max(1, len(history) // 100), min_periods=1).mean()
        colour = LINE_COLOURS[index % len(LINE_COLOURS)]
        ax.plot(history["step"], smoothed, color=colour, label=literal(name))
    ax.set(xlabel="Step", ylabel="Training loss")
    if all((history["loss"].dropna() > 0).all() for history in histories.values()):
        ax.set_yscale("log")
    ax.legend(frameon=False)
    return ax


def plot_curves(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Score against context length, with a line and a 95% band for the model and each control."""
    ax = prepare_axes(ax, height=3.6)
    for index, (control, rows) in enumerate(table.groupby("control", sort=False)):
        rows = rows.astype({"n_context": int}).sort_values("n_context")
        colour = LINE_COLOURS[index % len(LINE_COLOURS)]
        style = "o-" if control == MODEL_ROW else ".--"
        label = literal(row_label(rows.iloc[0]))
        ax.plot(rows["n_context"], rows["score"], style, color=colour, label=label, markersize=4)
        ax.fill_between(
            rows["n_context"], rows["low"], rows["high"], color=colour, alpha=0.15, lw=0
        )
    ax.set(xlabel="Context examples", ylabel=literal(metric_label(table["metric"].iloc[0])))
    if 0 < 20 * table["score"].min() < table["score"].max():
        ax.set_yscale("log")
    lengths = sorted(set(table["n_context"]))
    if 0 < 8 * lengths[0] < lengths[-1]:
        ax.set_xscale("log", base=2)
        ax.xaxis.set_minor_locator(NullLocator())
    if len(lengths) <= _MOST_TICKS:
        ax.set_xticks(lengths, [str(length) for length in lengths])
    ax.legend(frameon=False)
    return ax


def plot_bars(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """A bar with a 95% interval for each site, then for each control."""
    ax = prepare_axes(ax, height=1.0 + 0.3 * len(table))
    first, is_model = table.iloc[0], table["control"] == MODEL_ROW
    heights = np.arange(len(table)) + np.where(is_model, 0, 0.5)
    colours = np.where(is_model, np.where(table["selected"], BLUE, _LIGHT_BLUE), GREY)
    ax.barh(heights, table["score"], color=colours, height=0.7)
    ax.hlines(heights, table["low"], table["high"], color="black", linewidth=1)
    for height, score, high in zip(heights, table["score"], table["high"], strict=True):
        ax.annotate(
            format_score(score, first["metric"]),
            (np.nanmax([high, score, 0]), height),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            fontsize="small",
        )
    ax.set_yticks(heights, [literal(row_label(row)) for _, row in table.iterrows()])
    ax.set_ylim(heights[-1] + 0.7, -0.7)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.margins(x=0.14)
    ax.set_xlabel(literal(f"{metric_label(first['metric'])} for {first['target']}"))
    return ax
