"""A picture of one episode, chosen from the shapes of x and y."""

from typing import Any

import matplotlib
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.variables import Categorical, Variable

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
LINE_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")


class PlotFigure(Figure):
    """It is saved with TrueType fonts. Matplotlib's default is Type 3, which publishers refuse."""

    takes_height = False  # from what is drawn on it

    def savefig(self, fname: Any, **options: Any) -> None:
        from matplotlib.backends.backend_pdf import PdfPages  # slow to import

        # PdfPages embeds its fonts later, and a text encoded for another type would be garbled.
        fonts: Any = {} if isinstance(fname, PdfPages) else {"pdf.fonttype": 42, "ps.fonttype": 42}
        with matplotlib.rc_context(fonts):
            super().savefig(fname, **options)


def prepare_axes(ax: Axes | None, *, height: float = 3.6) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt  # it picks a backend, which only a new window needs

        ax = plt.subplots(figsize=(6.4, height), layout="constrained", FigureClass=PlotFigure)[1]
    elif isinstance(ax.figure, PlotFigure) and ax.figure.takes_height:
        ax.figure.set_figheight(height)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plot_examples(x: Variable, y: Variable, episode: Episodes, ax: Axes) -> None:
    """y against x or, for longer inputs, the inputs in a plane with y as their colour."""
    inputs, outputs = episode.x[0].reshape(-1, x.size), episode.y[0].reshape(-1, y.size)[:, 0]
    y_label, is_class = "y" if y.size == 1 else "y[0]", isinstance(y, Categorical)
    if x.size == 1:
        _scatter(ax, episode, inputs[:, 0], outputs)
        ax.set(xlabel="x", ylabel=y_label)
        if is_class:
            ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        ax.legend(frameon=False)
        return
    points = inputs.float() if x.size == 2 else _principal_plane(x.encode(episode.x[0]))
    scale = ScalarMappable(Normalize(float(outputs.min()), float(outputs.max())), "viridis")
    if isinstance(y, Categorical):
        palette = matplotlib.colormaps["turbo"].resampled(y.n_classes + 2)
        classes = ListedColormap(palette(range(1, y.n_classes + 1)))
        scale = ScalarMappable(Normalize(-0.5, y.n_classes - 0.5), classes)
    _scatter(ax, episode, points[:, 0], points[:, 1], scale.to_rgba(outputs.numpy()))
    ax.figure.colorbar(scale, ax=ax, label=y_label, ticks=MaxNLocator(integer=is_class))
    names = ("x[0]", "x[1]") if x.size == 2 else ("x, principal axis 1", "x, principal axis 2")
    ax.set(xlabel=names[0], ylabel=names[1])
    for handle in ax.legend(frameon=False).legend_handles:
        handle.set(facecolor="grey")  # type: ignore[union-attr]


def _scatter(ax: Axes, episode: Episodes, x: Tensor, y: Tensor, colours: Any = None) -> None:
    """The context as dots, and the queries as stars."""
    n = episode.n_context
    dots, stars = LINE_COLOURS[:2] if colours is None else (colours[:n], colours[n:])
    ax.scatter(x[:n], y[:n], 22, facecolors=dots, label="context")
    ax.scatter(x[n:], y[n:], 130, color=stars, label="query", marker="*", edgecolors="k", lw=0.6)


def _principal_plane(inputs: Float[Tensor, "n width"]) -> Float[Tensor, "n 2"]:
    centred = inputs - inputs.mean(0)
    axes: Tensor = torch.linalg.svd(centred, full_matrices=len(inputs) < 2).Vh[:2]
    return centred @ axes.T


def draw_sequence(episode: Episodes, predictive: Float[Tensor, "pos n_tokens"], ax: Axes) -> None:
    """The tokens, each over the probabilities that the tokens before it gave."""
    length, n_tokens = predictive.shape
    extent = (0.5, length + 0.5, -0.5, n_tokens - 0.5)
    image = ax.imshow(predictive.T.numpy(), "Greys", aspect="auto", origin="lower", extent=extent)
    image.set_clim(0, 1)
    ax.figure.colorbar(image, ax=ax, label="exact probability")
    _scatter(ax, episode, torch.arange(length), episode.x[0])
    ax.set(xlabel="position", ylabel="token", xlim=(-0.5, length + 0.5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
