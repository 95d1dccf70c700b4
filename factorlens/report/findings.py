"""An audit's pictures: the findings, and scores by site and context length."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from factorlens.core.episode_plot import prepare_axes
from factorlens.report.labels import literal
from factorlens.report.plots import BLUE

_FINDING_COLOURS = {"yes": BLUE, "no": "#D9D9D9"}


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


def plot_site_map(scores: pd.DataFrame, label: str, ax: Axes | None = None) -> Axes:
    """Rows are sites and columns are context lengths. The colours always run from 0 to 1."""
    ax = prepare_axes(ax, height=1.2 + 0.36 * len(scores))
    ax.imshow(scores, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (y, x), score in np.ndenumerate(scores.to_numpy()):
        _write(ax, x, y, "" if np.isnan(score) else f"{score:z.2f}", on_dark=score > 0.6)
    _label(ax, list(map(str, scores.columns)), list(scores.index))
    ax.set_xlabel("Context examples")
    ax.set_title(literal(label), fontsize="medium")
    return ax


def _write(ax: Axes, x: int, y: int, text: str, *, on_dark: bool) -> None:
    ax.text(x, y, text, ha="center", va="center", color="white" if on_dark else "black")


def _label(ax: Axes, columns: Sequence[str], rows: Sequence[str]) -> None:
    ax.set_xticks(range(len(columns)), list(map(literal, columns)))
    ax.set_yticks(range(len(rows)), list(map(literal, rows)))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
