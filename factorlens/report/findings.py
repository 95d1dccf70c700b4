"""An audit's pictures: the findings, and maps of scores."""

from collections.abc import Mapping, Sequence
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Rectangle

from factorlens.core.task.episode_plot import prepare_axes
from factorlens.report.labels import literal
from factorlens.report.plots import BLUE, LINE_COLOURS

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
