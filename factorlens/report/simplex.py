"""Beliefs as a probe reads them, beside the exact ones."""

import textwrap
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes

from factorlens.core.task.episode_plot import prepare_axes
from factorlens.report.labels import MODEL_ROW, format_score, literal, metric_label, row_label
from factorlens.report.plots import GREY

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
