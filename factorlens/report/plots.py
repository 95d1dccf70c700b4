"""Plots of result tables: lines, bars, maps, and beliefs."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullFormatter, NullLocator

from factorlens.core.episode_plot import LINE_COLOURS, prepare_axes
from factorlens.report.text import MODEL_ROW, format_score, literal, metric_label, row_label

Heads = Sequence[int | None]
"""The head of each site, where `None` is the layer's MLP."""
Beliefs = Float[np.ndarray, "n ..."]

BLUE, _ORANGE, _GREEN = LINE_COLOURS[:3]
_LIGHT_BLUE, GREY = "#9CCBE8", "#9A9A9A"
_MARKERS, _DASHES = "os^Dv<>P", ("--", ":", "-.")
_MORE_DASHES = (*_DASHES, "-", (0, (1, 4)), (0, (8, 6)))
_MOST_TICKS, _MOST_MARKED_POINTS, _MOST_LINES = 10, 25, 4
_MOST_CELLS_LABELLED, _MOST_WIDE_COLUMNS = 60, 4
_DEPTH, _HEIGHT = 1e-8, 1e2  # of an axis of distances, from the constant answer's
_MOST_CORNERS, _FEW_POINTS, _GAP, _TITLE_WIDTH = 10, 200, 0.25, 80
_AXIS_WIDTH = 40  # in letters
_BESIDE: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
_UNNAMED = re.compile(r"_child\d+|_nolegend_")
_wrapped = partial(textwrap.fill, width=40, break_long_words=False, break_on_hyphens=False)


def add_legend(ax: Axes, **options: Any) -> None:
    """Of the named lines. Matplotlib's own would leave out a name that starts with "_"."""
    lines = [each for each in ax.lines if not _UNNAMED.fullmatch(str(each.get_label()))]
    legend = ax.legend(lines, ["name"] * len(lines), frameon=False, **options)
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set_text(line.get_label())


def short_site(name: str) -> str:
    """A joint's name in a few short lines, such as `blocks.{0-3}.hook_resid_post @ query`."""
    parts = name.split(" + ")
    for number in (r"(?<= head )(\d+)", r"(?<=\.)(\d+)(?=\.)"):
        alike: dict[tuple[str, ...], list[int]] = {}
        for pieces in (re.split(number, part, maxsplit=1) for part in parts):
            alike.setdefault(tuple(pieces[::2]), []).extend(map(int, pieces[1::2]))
        parts = [_as_set(sorted(numbers)).join(around) for around, numbers in alike.items()]
    if len(parts) > _MOST_LINES:
        parts[_MOST_LINES - 1 :] = [f"{len(parts) - _MOST_LINES + 1} more"]
    return "\n+ ".join(map(_wrapped, parts)) if " + " in name else name


def _as_set(numbers: Sequence[int]) -> str:
    is_range = len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1
    text = f"{numbers[0]}-{numbers[-1]}" if is_range else ",".join(map(str, numbers))
    return f"{{{text}}}" if len(numbers) > 1 else text


def plot_history(histories: Mapping[str, pd.DataFrame], ax: Axes | None = None) -> Axes:
    """Smoothed training loss, a line for each run."""
    ax = prepare_axes(ax)
    for (name, history), colour in zip(histories.items(), cycle(LINE_COLOURS)):
        smoothed = history["loss"].rolling(max(1, len(history) // 100), min_periods=1).mean()
        ax.plot(history["step"], smoothed, color=colour, label=literal(name))
    ax.set(xlabel="Step", ylabel="Training loss")
    if all((history["loss"].dropna() > 0).all() for history in histories.values()):
        ax.set_yscale("log")
    add_legend(ax)
    return ax


def plot_lines(
    lines: Mapping[str, Sequence["pd.Series[float]"]],
    xlabel: str,
    ylabel: str,
    *,
    guides: Mapping[str, "pd.Series[float]"] | None = None,
    events: Mapping[str, float] | None = None,
    band: pd.DataFrame | None = None,
    up_to_one: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Each name's mean over faint lines for its seeds, with its event marked. Guides are grey."""
    ax = prepare_axes(ax)
    colours = islice(cycle(LINE_COLOURS), len(ax.collections), None)  # past those with a band
    for (name, seeds), colour, marker in zip(lines.items(), colours, cycle(_MARKERS)):
        for seed in seeds if len(seeds) > 1 else ():
            ax.plot(seed, color=colour, alpha=0.3, linewidth=0.8)
        mean = pd.concat(seeds, axis=1).mean(axis=1, skipna=False)
        marker = marker if len(mean) <= _MOST_MARKED_POINTS else ""
        ax.plot(mean, color=colour, marker=marker, markersize=4, label=literal(name))
        if events and name in events:
            ax.axvline(events[name], color=colour, linestyle="--", linewidth=0.8)
    for (name, guide), dashes in zip((guides or {}).items(), cycle(_MORE_DASHES)):
        ax.plot(guide, linestyle=dashes, color=GREY, label=literal(name), zorder=1)
    if band is not None:
        of_lines = ax.dataLim.frozen()
        ax.fill_between(band.index, *band.to_numpy().T, color=colour, alpha=0.12, linewidth=0)
        if len(seeds) > 1:  # for a few, it is far wider than the scores
            ax.dataLim.set(of_lines)
    if up_to_one and not any(seed.max() > 1 for seeds in lines.values() for seed in seeds):
        ax.update_datalim([(0, 0), (0, 1)], updatex=False)  # or noise looks like learning
    ax.autoscale()
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, steps=[1, 2, 5, 10]))
    ax.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    add_legend(ax, fontsize="small", **_BESIDE)
    return ax


def plot_means(table: pd.DataFrame, names: pd.DataFrame, x: str, hue: str, ax: Axes | None) -> Axes:
    """A sweep's summary. `names` has `x`, `hue` and what else tells its rows apart, as text."""
    ax, keys = prepare_axes(ax), [name for name in names.columns if name != x]
    is_line = table[x].dtype.kind in "iuf" and bool(np.isfinite(table[x]).all())
    (codes, ticks), lines = pd.factorize(names[x]), names.groupby(keys or (lambda _: 0), sort=False)
    colours = pd.factorize(names[hue])[0] if hue in keys else lines.ngroup().to_numpy()
    dashes: dict[str, Iterator[str]] = defaultdict(lambda: cycle(("-", *_DASHES)))
    for n, (_, own) in enumerate(lines):
        at = table[x] if is_line else pd.Series(codes + 0.5 * ((n + 0.5) / len(lines) - 0.5))
        rows = table.loc[at[own.index].sort_values().index]
        at, colour = at[rows.index], LINE_COLOURS[colours[own.index[0]] % len(LINE_COLOURS)]
        style = _MARKERS[n % len(_MARKERS)] + next(dashes[colour]) * is_line
        label = literal(_wrapped(", ".join(own[keys].iloc[0])))
        ax.plot(at, rows["mean"], style, color=colour, markersize=4, label=label)
        ax.vlines(at, rows["low"], rows["high"], color=colour, linewidth=1, alpha=0.6)
        ax.plot(at, rows[["low", "high"]].to_numpy(), "_", color=colour)
    if is_line:
        _set_x_axis(ax, sorted(set(table[x])), tick_each=True)
    else:
        is_crowded = len(ticks) * max(map(len, ticks)) > _AXIS_WIDTH
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_crowded else {}
        ax.set_xticks(range(len(ticks)), [literal(_wrapped(each)) for each in ticks], **slant)
    ax.set(xlabel=literal(x), ylabel=literal(_wrapped(", ".join(table["measure"].unique()))))
    if keys:
        add_legend(ax, title=literal(", ".join(keys)), **_BESIDE)
    return ax


def plot_curves(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Score against context length, with a line and a 95% band for the model and each control."""
    ax = prepare_axes(ax)
    for (control, rows), colour in zip(table.groupby("control", sort=False), cycle(LINE_COLOURS)):
        rows, style = rows.sort_values("n_context"), "o-" if control == MODEL_ROW else ".--"
        _line_with_band(ax, rows["n_context"], rows, style, colour, row_label(rows.iloc[0]))
    ax.set(xlabel="Context examples", ylabel=literal(metric_label(table["metric"].iloc[0])))
    if 0 < 20 * table["score"].min() < table["score"].max():
        ax.set_yscale("log")
    _set_x_axis(ax, sorted(set(table["n_context"])), tick_each=True)
    add_legend(ax)
    return ax


def plot_distances(table: pd.DataFrame, along: str, ax: Axes | None = None) -> Axes:
    """A line with a 95% band for each candidate, or bars if `along` has one value."""
    if len(places := sorted(set(table[along]))) == 1:
        return plot_bars(table, ax)
    ax = prepare_axes(ax)
    # An exact match has a distance of zero, and a diverging candidate any distance at all.
    scale = table.loc[table["control"] == "constant", "score"].max() or 1.0
    floor, candidates = _DEPTH * scale, table[table["control"] == MODEL_ROW]
    for n, (name, rows) in enumerate(candidates.groupby("label", sort=False)):
        style = _MARKERS[n % len(_MARKERS)] + ("-" if n < len(LINE_COLOURS) else "-.")
        shown, colour = rows[["score", "low", "high"]], LINE_COLOURS[n % len(LINE_COLOURS)]
        _line_with_band(ax, rows[along], shown.clip(lower=floor), style, colour, str(name))
    for control, dashes in (("context_free", "--"), ("constant", ":")):
        rows = table[table["control"] == control]
        x, score = rows[along].astype(int), rows["score"].clip(lower=floor)
        ax.plot(x, score, dashes, color=GREY, label=_name(control), zorder=1)
    if (table["score"] < floor).any():
        ax.annotate("or less", (places[0], floor), (4, 4), textcoords="offset points", color=GREY)
    label = literal(f"{metric_label(table['metric'].iloc[0])} from the model")
    ax.set(xlabel="Step" if along == "step" else "Context examples", ylabel=label, yscale="log")
    ax.set_ylim(top=min(ax.get_ylim()[1], _HEIGHT * max(scale, table["score"].median())))
    _set_x_axis(ax, places, tick_each=along != "step")
    add_legend(ax, fontsize="small", loc=(1.02, 0.1))
    return ax


def _line_with_band(
    ax: Axes, x: "pd.Series[int]", rows: pd.DataFrame, style: str, colour: str, label: str
) -> None:
    ax.plot(x.astype(int), rows["score"], style, color=colour, markersize=4, label=literal(label))
    ax.fill_between(x.astype(int), rows["low"], rows["high"], color=colour, alpha=0.15, lw=0)


def _set_x_axis(ax: Axes, places: Sequence[float], *, tick_each: bool) -> None:
    labels = [f"{each:.12g}" for each in places]
    if 0 < 8 * places[0] < places[-1]:
        ax.set_xscale("log", base=2 if places[0] >= 1 else 10)
        ax.xaxis.set_minor_locator(NullLocator())
    elif len(places) > 1 and places[0] == 0 and 50 * places[1] < places[-1] and tick_each:
        ax.set_xscale("symlog", linthresh=places[1])
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, steps=[1, 2, 5, 10]))
    if tick_each and len(places) <= _MOST_TICKS and len("".join(labels)) <= _AXIS_WIDTH:
        ax.set_xticks(places, labels)


def plot_bars(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """A bar with a 95% interval for each site, then for each control."""
    sites = table["site"].map(short_site, na_action="ignore")
    names = [row_label(row) for _, row in table.assign(site=sites).iterrows()]
    sizes = np.array([1 + 0.55 * name.count("\n") for name in names])
    ax = prepare_axes(ax, height=1.0 + 0.3 * sizes.sum())
    first, is_model = table.iloc[0], table["control"] == MODEL_ROW
    heights = sizes.cumsum() - sizes / 2 + np.where(is_model, 0, 0.5)
    colours = np.where(is_model, np.where(table["selected"], BLUE, _LIGHT_BLUE), GREY)
    ax.barh(heights, table["score"], color=colours, height=0.7)
    ax.hlines(heights, table["low"], table["high"], color="black", linewidth=1)
    for height, score, high in zip(heights, table["score"], table["high"], strict=True):
        text, end = format_score(score, first["metric"]), (np.nanmax([high, score, 0]), height)
        ax.annotate(text, end, (4, 0), textcoords="offset points", va="center", size="small")
    ax.set_yticks(heights, list(map(literal, names)))
    ax.set_ylim(heights[-1] + sizes[-1] / 2 + 0.2, -0.2)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.margins(x=0.14)
    ax.locator_params(axis="x", nbins=5)
    ax.set_xlabel(literal(f"{metric_label(first['metric'])} for {first['target']}"))
    return ax


def plot_comparison(
    scores: Mapping[str, Sequence[float]],
    metric: str,
    *,
    lines: Mapping[str, float] | None = None,
    marks: Mapping[str, Mapping[str, float]] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A row for each model, with its mean and a dot for each seed.

    `lines` are baselines that all share. `marks` has further values by model, such as a control's.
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
    styles = zip((marks or {}).items(), cycle("Ds^vP"), cycle((*LINE_COLOURS[1:], GREY)))
    for (name, by_model), marker, colour in styles:
        if present := [(value, rows[model]) for model, value in by_model.items() if model in rows]:
            values, heights = np.array(present).T
            ax.plot(values, heights + 0.25, marker, color=colour, markersize=5, label=_name(name))
            shown += values.tolist()
    lines = dict(lines or {})
    is_log = metric == "mse" and 0 < 10 * min(shown) < max([*shown, *lines.values()])
    for (name, value), dashes in zip(lines.items(), cycle(_DASHES)):
        if is_log and value < min(shown) / 1000:
            # An exact predictor's error is rounding noise, and would squeeze the rest together.
            ax.plot([], [], " ", label=f"{_name(name)}: {value:.1g}")
        else:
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


def fits_on_map(table: pd.DataFrame, heads: Heads) -> bool:
    """Whether every site is a head or an MLP of `blocks`, and has a cell to itself."""
    sites = table[table["control"] == MODEL_ROW]
    cells = list(zip(sites["layer"].fillna(-1), heads, strict=True))
    hooks = [hook for hook, head in zip(sites["hook"], heads, strict=True) if head is None]
    are_mlps = all(each.endswith("hook_mlp_out") and " + " not in each for each in hooks)
    is_known = sites["layer"].notna().all() and are_mlps
    return bool(is_known) and 1 < len(set(cells)) == len(cells)


def plot_ablation_map(table: pd.DataFrame, heads: Heads, ax: Axes | None = None) -> Axes:
    """How far each ablation moves the score."""
    sites, first = table[table["control"] == MODEL_ROW], table.iloc[0]
    intact = table.loc[table["control"] == "no_intervention", "score"].iloc[0]
    label = f"Change in {metric_label(first['metric'])}".replace("Accuracy", "accuracy")
    ax = plot_map(list(sites["layer"]), heads, list(sites["score"] - intact), label, ax)
    title = f"{first['target']}; intact: {format_score(intact, first['metric'])}"
    ax.set_title(literal(title), fontsize="medium")
    return ax


def plot_share_map(
    table: pd.DataFrame, heads: Heads, embedding: float, biases: float, ax: Axes | None = None
) -> Axes:
    """Each head's and MLP's share. The embedding and the biases have no cell, so they head it."""
    sites, first = table[table["control"] == MODEL_ROW], table.iloc[0]
    label = metric_label(first["metric"])
    ax = plot_map(list(sites["layer"]), heads, list(sites["score"]), label, ax)
    title = f"{first['target']}\nembedding: {embedding:z.3f}; biases: {biases:z.3f}"
    ax.set_title(literal(title), fontsize="medium")
    return ax


def plot_map(
    layers: Sequence[int], heads: Heads, values: Sequence[float], label: str, ax: Axes | None = None
) -> Axes:
    """A cell for each value, by layer and head. Zero is white."""
    rows = sorted(set(layers))
    columns = sorted(set(heads), key=lambda head: (head is None, head))
    grid = np.full((len(rows), len(columns)), np.nan)
    for layer, head, value in zip(layers, heads, values, strict=True):
        grid[rows.index(layer), columns.index(head)] = value
    ax = prepare_axes(ax, height=min(1.6 + 0.45 * len(rows), 6.0))
    limit = np.abs(grid[np.isfinite(grid)]).max(initial=0) or 1.0
    colours = matplotlib.colormaps["RdBu"].with_extremes(bad="#CCCCCC")
    image = ax.imshow(grid, cmap=colours, vmin=-limit, vmax=limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=literal(label))
    ax.set_xticks(range(len(columns)), ["MLP" if head is None else str(head) for head in columns])
    ax.set_yticks(range(len(rows)), [str(layer) for layer in rows])
    ax.set(xlabel="Head", ylabel="Layer")
    if grid.size <= _MOST_CELLS_LABELLED:
        digits = int(np.clip(2 - np.floor(np.log10(limit) + 0.7), 0, 6))
        _write_cells(ax, grid, f"z.{digits}f", np.abs(grid) > 0.6 * limit, "small")
    return ax


def plot_findings(
    rows: Mapping[str, Sequence[str]], columns: Sequence[str], ax: Axes | None = None
) -> Axes:
    ax = prepare_axes(ax, height=0.7 + 0.4 * len(rows))
    found, colours = np.array(list(rows.values())), {"yes": BLUE, "no": "#D9D9D9"}
    ax.imshow([[to_rgb(colours.get(f, "white")) for f in row] for row in found], aspect="auto")
    _write_cells(ax, found, "", found == "yes", "medium")
    _label_cells(ax, columns, list(rows))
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
    sites = [short_site(each) for each in scores.index]
    most_breaks = max(each.count("\n") for each in sites)
    ax = prepare_axes(ax, height=1.4 + (0.36 + 0.15 * most_breaks) * len(scores))
    ax.imshow(scores, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    size = "medium" if scores.shape[1] <= _MOST_WIDE_COLUMNS else "x-small"
    _write_cells(ax, scores.to_numpy(), "z.2f", scores.to_numpy() > 0.6, size)
    names = [textwrap.fill(str(each), 8, break_long_words=False) for each in scores]
    _label_cells(ax, names, sites)
    ax.tick_params(axis="x", labelsize=size)
    if marked:
        y, x = list(scores.index).index(marked[0]), list(scores).index(marked[1])
        frame = Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, color=_ORANGE, lw=2.5)
        ax.add_patch(frame).set_clip_on(False)
    ax.set_xlabel(columns)
    ax.set_title(literal(label), fontsize="medium")
    return ax


def plot_circuit(
    heads: pd.DataFrame, edges: pd.DataFrame, title: str, ax: Axes | None = None
) -> Axes:
    """Heads on a grid of head against layer. An arrow's width is its edge's attribution."""
    n_layers, n_heads = heads["layer"].max() + 1, heads["head"].max() + 1
    ax = prepare_axes(ax, height=max(3.2, 1.6 + 0.36 * n_layers))
    size = min(900, 30_000 / max(n_layers, n_heads) ** 1.8)
    others = heads[~heads["in_circuit"]]
    ax.scatter(others["head"], others["layer"], s=8, color="#DDDDDD")
    colours = {"induction": "#F5C77E", "previous token": "#A8DDB5", "": _LIGHT_BLUE}
    for label, own in heads[heads["in_circuit"]].groupby("label"):
        name, colour = f"{str(label) or 'other'} head", colours[str(label)]
        ax.scatter(own["head"], own["layer"], s=size, color=colour, label=name, zorder=3)
        for x, y in zip(own["head"], own["layer"], strict=True):
            ax.text(x, y, f"{y}.{x}", ha="center", va="center", size=3 + size**0.5 / 5)
    bends = {"query": (-0.2, BLUE), "key": (0.05, _ORANGE), "value": (0.25, _GREEN)}
    for (*ends, channel), own in edges.groupby(["sender", "receiver", "channel"], sort=False):
        (y, x), (end_y, end_x) = (map(int, str(each).split(".")) for each in ends)
        bend, colour = bends[str(channel)]
        width = own["attribution"].sum() / edges["attribution"].max()
        style = {"arrowstyle": "-|>", "color": colour, "connectionstyle": f"arc3,rad={bend}"}
        style |= {"lw": 0.6 + 2 * min(1, width), "shrinkA": size**0.5 / 2, "shrinkB": size**0.5 / 2}
        ax.annotate("", (end_x, end_y), (x, y), arrowprops=style, zorder=2)
    for channel, own in edges.groupby("channel"):
        roles = textwrap.fill(", ".join(dict.fromkeys(own["role"])), 18)
        ax.plot([], [], color=bends[str(channel)][1], label=f"into the {channel!s},\nat {roles}")
    ax.set(xlabel="Head", ylabel="Layer", xlim=(-0.6, n_heads - 0.4), ylim=(-0.6, n_layers - 0.4))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True))
    ax.set_title(literal(title.replace(": ", ":\n")), fontsize="medium")
    if heads["in_circuit"].any():
        ax.legend(frameon=False, fontsize="small", markerscale=9 / size**0.5, **_BESIDE)
    return ax


def _write_cells(ax: Axes, cells: np.ndarray, spec: str, is_dark: np.ndarray, size: str) -> None:
    for (y, x), cell in np.ndenumerate(cells):
        if isinstance(cell, str) or np.isfinite(cell):
            colour = "white" if is_dark[y, x] else "black"
            ax.text(x, y, format(cell, spec), ha="center", va="center", color=colour, size=size)


def _label_cells(ax: Axes, columns: Sequence[str], rows: Sequence[str]) -> None:
    ax.set_xticks(range(len(columns)), list(map(literal, columns)))
    ax.set_yticks(range(len(rows)), list(map(literal, rows)))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def plot_beliefs(
    exact: Beliefs, decoded: Beliefs, table: pd.DataFrame, ax: Axes | None = None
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
            corners = plane + side * shift
            ax.fill(*corners.T, facecolor="none", edgecolor=GREY, linewidth=0.5, zorder=0)
            for state, corner in enumerate(corners):
                name = ax.annotate(str(state), corner, 8 * plane[state], textcoords="offset points")
                name.set(ha="center", va="center", size="small")
    middle = (everything[:, 0].min() + everything[:, 0].max()) / 2
    ax.set_xticks([middle, middle + shift[0]], ["Exact", "Read from the model"])
    ax.set(aspect="equal", adjustable="datalim", yticks=[], xmargin=0.06, ymargin=0.1)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def _colours(exact: Beliefs, points: np.ndarray, *, by_state: bool) -> Float[np.ndarray, "n 3"]:
    """By the exact belief on both sides, so that a point in the wrong place shows."""
    if by_state:
        own = matplotlib.colormaps["tab10"](np.arange(exact.shape[1]))[:, :3]
        mixed: np.ndarray = exact @ (0.9 * np.eye(3) if exact.shape[1] == 3 else own)
        return mixed.clip(0, 1)
    across, up = ((points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-9)).T
    return np.stack([across, up, 1 - across], axis=1).clip(0, 0.85)


def _caption(table: pd.DataFrame) -> str:
    chosen = table[table["selected"]]
    model, metric = chosen[chosen["control"] == MODEL_ROW].iloc[0], chosen["metric"].iloc[0]
    site = short_site(str(model["site"]))
    score = f"{metric_label(metric)} {format_score(model['score'], metric)} at {site}"
    rows = chosen[chosen["control"].isin(["untrained", "next_token"])].iterrows()
    others = ", ".join(f"{row_label(row)} {format_score(row['score'], metric)}" for _, row in rows)
    return "\n".join(textwrap.fill(each, _TITLE_WIDTH) for each in (score, others) if each)
