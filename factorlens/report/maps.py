"""Pictures of layer against head, with a last column for the MLPs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from factorlens.core.task.episode_plot import prepare_axes
from factorlens.report.labels import MODEL_ROW, format_score, literal, metric_label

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
