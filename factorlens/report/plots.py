"""Plots of result tables and training histories."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from textwrap import fill
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullFormatter, NullLocator

from factorlens.core.episode_plot import prepare_axes
from factorlens.report.text import MODEL_ROW, format_score, literal, metric_label, row_label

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


_CANDIDATE_MARKERS = "os^Dv<>P"
_CONTROL_STYLES = {"context_free": "--", "constant": ":"}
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
        marker, style = (
            _CANDIDATE_MARKERS[index % len(_CANDIDATE_MARKERS)],
            "-" if index < len(LINE_COLOURS) else "-.",
        )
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


_MARKS = ("D", "s", "^", "v", "P")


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
                "marker": _MARKS[index % len(_MARKS)],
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


_MOST_CELLS_LABELLED = 60


def fits_on_map(table: pd.DataFrame, heads: Sequence[int | None]) -> bool:
    """Whether every site is a head or an MLP of `blocks`, and has a cell to itself."""
    sites = table[table["control"] == MODEL_ROW]
    cells = list(zip(sites["layer"].fillna(-1), heads, strict=True))
    known = (
        head is not None or hook.endswith("hook_mlp_out")
        for hook, head in zip(sites["hook"], heads, strict=True)
    )
    return all(known) and bool(sites["layer"].notna().all()) and 1 < len(set(cells)) == len(cells)


def plot_ablation_map(
    table: pd.DataFrame, heads: Sequence[int | None], ax: Axes | None = None
) -> Axes:
    """How far each ablation moves the score. `heads` has the head of each site, in order."""
    sites, first = table[table["control"] == MODEL_ROW], table.iloc[0]
    intact = table.loc[table["control"] == "no_intervention", "score"].iloc[0]
    label = f"Change in {metric_label(first['metric'])}".replace("Accuracy", "accuracy")
    ax = plot_map(list(sites["layer"]), heads, list(sites["score"] - intact), label, ax)
    title = f"{first['target']}; intact: {format_score(intact, first['metric'])}"
    ax.set_title(literal(title), fontsize="medium")
    return ax


def plot_share_map(
    table: pd.DataFrame,
    heads: Sequence[int | None],
    embedding: float,
    biases: float,
    ax: Axes | None = None,
) -> Axes:
    """Each head's and MLP's share. The embedding and the biases have no cell, so they head it."""
    sites, first = table[table["control"] == MODEL_ROW], table.iloc[0]
    label = metric_label(first["metric"])
    ax = plot_map(list(sites["layer"]), heads, list(sites["score"]), label, ax)
    title = f"{first['target']}\nembedding: {embedding:z.3f}; biases: {biases:z.3f}"
    ax.set_title(literal(title), fontsize="medium")
    return ax


def plot_map(
    layers: Sequence[int],
    heads: Sequence[int | None],
    values: Sequence[float],
    label: str,
    ax: Axes | None = None,
) -> Axes:
    """A cell for each value, where a head of `None` is the layer's MLP. Zero is white."""
    rows = sorted(set(layers))
    columns = sorted(set(heads), key=lambda head: (head is None, head))
    grid = np.full((len(rows), len(columns)), np.nan)
    for layer, head, value in zip(layers, heads, values, strict=True):
        grid[rows.index(layer), columns.index(head)] = value
    ax = prepare_axes(ax, height=min(1.6 + 0.45 * len(rows), 6.0))
    limit = np.abs(grid[np.isfinite(grid)]).max(initial=0) or 1.0
    colours = colormaps["RdBu"].with_extremes(bad="#CCCCCC")
    image = ax.imshow(grid, cmap=colours, vmin=-limit, vmax=limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=literal(label))
    ax.set_xticks(range(len(columns)), ["MLP" if head is None else str(head) for head in columns])
    ax.set_yticks(range(len(rows)), [str(layer) for layer in rows])
    ax.set(xlabel="Head", ylabel="Layer")
    if grid.size <= _MOST_CELLS_LABELLED:
        digits = int(np.clip(2 - np.floor(np.log10(limit) + 0.7), 0, 6))
        for (row, column), value in np.ndenumerate(grid):
            if np.isfinite(value):
                colour = "white" if abs(value) > 0.6 * limit else "black"
                text = f"{value:z.{digits}f}"
                ax.text(column, row, text, ha="center", va="center", color=colour, size="small")
    return ax


_FINDING_COLOURS = {"yes": BLUE, "no": "#D9D9D9"}
_MOST_WIDE_COLUMNS = 4


def plot_findings(
    rows: Mapping[str, Sequence[str]], columns: Sequence[str], ax: Axes | None = None
) -> Axes:
    ax = prepare_axes(ax, height=0.7 + 0.4 * len(rows))
    ax.imshow(
        [[to_rgb(_FINDING_COLOURS.get(each, "white")) for each in row] for row in rows.values()],
        aspect="auto",
    )
    for y, row in enumerate(rows.values()):
        for x, found in enumerate(row):
            _write(ax, x, y, found, on_dark=found == "yes")
    _label(ax, columns, list(rows))
    ax.xaxis.tick_top()
    return ax


def plot_site_map(
    scores: pd.DataFrame,
    label: str,
    ax: Axes | None = None,
    *,
    columns: str = "Context examples",
    marked: tuple[str, str] | None = None,
) -> Axes:
    """A row for each site or layer. The colours always run from 0 to 1."""
    ax = prepare_axes(ax, height=map_height(scores))
    ax.imshow(scores, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    size = "medium" if scores.shape[1] <= _MOST_WIDE_COLUMNS else "x-small"
    for (y, x), score in np.ndenumerate(scores.to_numpy()):
        _write(ax, x, y, "" if np.isnan(score) else f"{score:z.2f}", size, on_dark=score > 0.6)
    _label(ax, [fill(str(each), 8, break_long_words=False) for each in scores], list(scores.index))
    ax.tick_params(axis="x", labelsize=size)
    if marked:
        y, x = list(scores.index).index(marked[0]), list(scores).index(marked[1])
        frame = Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, color=LINE_COLOURS[1], lw=2.5)
        ax.add_patch(frame).set_clip_on(False)
    ax.set_xlabel(columns)
    ax.set_title(literal(label), fontsize="medium")
    return ax


def map_height(scores: pd.DataFrame) -> float:
    return 1.4 + 0.36 * len(scores)


def _write(ax: Axes, x: int, y: int, text: str, size: str = "medium", *, on_dark: bool) -> None:
    colour = "white" if on_dark else "black"
    ax.text(x, y, text, ha="center", va="center", color=colour, size=size)


def _label(ax: Axes, columns: Sequence[str], rows: Sequence[str]) -> None:
    ax.set_xticks(range(len(columns)), list(map(literal, columns)))
    ax.set_yticks(range(len(rows)), list(map(literal, rows)))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


Points = Float[np.ndarray, "n 2"]
Beliefs = Float[np.ndarray, "n state"]

_MOST_CORNERS, _FEW_POINTS = 10, 200
_GAP, _TITLE_WIDTH = 0.25, 80


def plot_beliefs(
    exact: Float[np.ndarray, "n ..."],
    decoded: Float[np.ndarray, "n ..."],
    table: pd.DataFrame,
    ax: Axes | None = None,
) -> Axes:
    """Up to ten states are the corners of a polygon, and a belief is their weighted mean.

    Other beliefs are shown in the plane in which the exact ones vary most or, if they lie along a
    line, against each other.
    """
    ax = prepare_axes(ax, height=3.8)
    is_simplex = exact.ndim == 2 and exact.min() >= 0 and np.allclose(exact.sum(1), 1, atol=1e-3)
    exact, decoded = exact.reshape(len(exact), -1), decoded.reshape(len(exact), -1)
    if exact.shape[1] - is_simplex < 2:
        ax.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        ax.scatter(exact[:, 0], decoded[:, 0], s=6, c=exact[:, 0], linewidths=0)
        what = "probability of state 0" if is_simplex else "belief"
        ax.set(xlabel=f"Exact {what}", ylabel="Read from the model")
    else:
        _side_by_side(ax, exact, decoded, is_simplex)
    ax.set_title(literal(_caption(table)), fontsize="small")
    return ax


def _side_by_side(ax: Axes, exact: Beliefs, decoded: Beliefs, is_simplex: bool) -> None:
    n_states = exact.shape[1]
    if has_corners := is_simplex and n_states <= _MOST_CORNERS:
        angles = np.pi * ((2 * np.arange(n_states) - 1) / n_states - 0.5)
        plane = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        if n_states > 3:
            note = f"{n_states - 1} dimensions are shown in 2, so different beliefs can overlap"
            ax.set_xlabel(note, size="small")
    else:
        centred = (exact - exact.mean(0)).astype(np.float64)
        _, spreads, axes = np.linalg.svd(centred, full_matrices=False)
        plane, share = axes[:2].T, (spreads[:2] ** 2).sum() / (spreads**2).sum()
        ax.set_xlabel(f"The plane with {share:.0%} of the exact beliefs' variance", size="small")
    everything = np.concatenate([exact @ plane, decoded @ plane, *[plane] * has_corners])
    shift = np.array([(1 + _GAP) * np.ptp(everything[:, 0]), 0])
    colours = _colours(exact, exact @ plane, by_state=has_corners)
    size = 14 if len(np.unique(exact.round(3), axis=0)) < _FEW_POINTS else 2
    for side, beliefs in enumerate((exact, decoded)):
        x, y = (beliefs @ plane + side * shift).T
        ax.scatter(x, y, s=2 if side else size, c=colours, linewidths=0, rasterized=True)
        if has_corners:
            _outline(ax, plane + side * shift)
    middle = (everything[:, 0].min() + everything[:, 0].max()) / 2
    ax.set_xticks([middle, middle + shift[0]], ["Exact", "Read from the model"])
    ax.set(aspect="equal", adjustable="datalim", yticks=[])
    ax.margins(0.06, 0.1)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def _outline(ax: Axes, corners: Points) -> None:
    ax.fill(*corners.T, facecolor="none", edgecolor=GREY, linewidth=0.5, zorder=0)
    for state, corner in enumerate(corners):
        outward = corner - corners.mean(0)
        offset = 8 * outward
        place: dict[str, Any] = {"xytext": tuple(offset), "textcoords": "offset points"}
        ax.annotate(str(state), tuple(corner), ha="center", va="center", size="small", **place)


def _colours(exact: Beliefs, points: Points, *, by_state: bool) -> Float[np.ndarray, "n 3"]:
    """By the exact belief on both sides, so that a point in the wrong place shows."""
    if by_state:
        own = matplotlib.colormaps["tab10"](np.arange(exact.shape[1]))[:, :3]
        mixed: np.ndarray = exact @ (0.9 * np.eye(3) if exact.shape[1] == 3 else own)
        return mixed.clip(0, 1)
    across, up = ((points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-9)).T
    return np.stack([across, up, 1 - across], axis=1).clip(0, 0.85)


def _caption(table: pd.DataFrame) -> str:
    rows = [row for _, row in table[table["selected"]].iterrows()]
    metric, model = rows[0]["metric"], next(row for row in rows if row["control"] == MODEL_ROW)
    score = f"{metric_label(metric)} {format_score(model['score'], metric)} at {model['site']}"
    controls = ", ".join(
        f"{row_label(row)} {format_score(row['score'], metric)}"
        for row in rows
        if row["control"] in ("untrained", "next_token")
    )
    return "\n".join(textwrap.fill(each, _TITLE_WIDTH) for each in (score, controls) if each)
