"""A picture of one episode, chosen from the shapes of x and y."""

from typing import Any

import matplotlib
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.variables import Categorical, Variable

_Style = dict[str, Any]

_CONTEXT: _Style = {"marker": "o", "s": 22, "label": "context"}
_QUERY: _Style = {
    "marker": "*",
    "s": 130,
    "label": "query",
    "edgecolors": "black",
    "linewidths": 0.6,
}
_COLOURS = ("#0072B2", "#D55E00")


def prepare_axes(ax: Axes | None, *, height: float) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt  # it picks a backend, which only a new window needs

        ax = plt.subplots(figsize=(6.4, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plot_examples(x: Variable, y: Variable, episode: Episodes, ax: Axes) -> None:
    """y against x or, for longer inputs, the inputs in a plane with y as their colour."""
    inputs = episode.x[0].reshape(-1, x.size).float()
    outputs = episode.y[0].reshape(-1, y.size)[:, 0]
    y_label = "y" if y.size == 1 else "y[0]"
    parts = (slice(episode.n_context), slice(episode.n_context, None))
    if x.size == 1:
        for rows, style, colour in zip(parts, (_CONTEXT, _QUERY), _COLOURS, strict=True):
            ax.scatter(inputs[rows, 0], outputs[rows], color=colour, **style)
        ax.set(xlabel="x", ylabel=y_label)
        if isinstance(y, Categorical):
            ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        ax.legend(frameon=False)
        return
    points = inputs if x.size == 2 else _principal_plane(x.encode(episode.x[0]))
    colours: _Style = {
        "cmap": "viridis",
        "vmin": float(outputs.min()),
        "vmax": float(outputs.max()),
    }
    if isinstance(y, Categorical):
        palette = matplotlib.colormaps["turbo"].resampled(y.n_classes + 2)
        classes = matplotlib.colors.ListedColormap(palette(range(1, y.n_classes + 1)))
        colours = {"cmap": classes, "vmin": -0.5, "vmax": y.n_classes - 0.5}
    for rows, style in zip(parts, (_CONTEXT, _QUERY), strict=True):
        dots = ax.scatter(points[rows, 0], points[rows, 1], c=outputs[rows], **colours, **style)
    ticks = MaxNLocator(integer=isinstance(y, Categorical))
    ax.figure.colorbar(dots, ax=ax, label=y_label, ticks=ticks)
    names = ("x[0]", "x[1]") if x.size == 2 else ("x, principal axis 1", "x, principal axis 2")
    ax.set(xlabel=names[0], ylabel=names[1])
    for handle in ax.legend(frameon=False).legend_handles:
        handle.set(array=None, facecolor="grey")  # type: ignore[union-attr]


def _principal_plane(inputs: Float[Tensor, "n width"]) -> Float[Tensor, "n 2"]:
    centred = inputs - inputs.mean(0)
    axes: Tensor = torch.linalg.svd(centred, full_matrices=len(inputs) < 2).Vh[:2]
    return centred @ axes.T


def draw_sequence(episode: Episodes, predictive: Float[Tensor, "pos n_tokens"], ax: Axes) -> None:
    """The tokens, each over the probabilities that the tokens before it gave."""
    length, n_tokens = predictive.shape
    extent = (0.5, length + 0.5, -0.5, n_tokens - 0.5)
    image = ax.imshow(
        predictive.T.numpy(),
        cmap="Greys",
        vmin=0,
        vmax=1,
        origin="lower",
        aspect="auto",
        extent=extent,
    )
    ax.figure.colorbar(image, ax=ax, label="exact probability")
    parts = (slice(episode.n_context), slice(episode.n_context, None))
    for rows, style, colour in zip(parts, (_CONTEXT, _QUERY), _COLOURS, strict=True):
        ax.scatter(torch.arange(length)[rows], episode.x[0, rows], color=colour, **style)
    ax.set(xlabel="position", ylabel="token", xlim=(-0.5, length + 0.5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
