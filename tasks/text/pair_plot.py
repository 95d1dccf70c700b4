"""An episode of a text task as a picture."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import factorlens as fl

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_DRAWN = 12


def draw_pairs(
    inputs: Sequence[str], labels: Sequence[str], episode: fl.Episodes, ax: "Axes"
) -> None:
    shown = list(enumerate(zip(inputs, episode.y[0].tolist(), strict=True)))[-_MOST_DRAWN:]
    for row, (index, (text, label)) in enumerate(shown):
        is_query = index >= episode.n_context
        line = f"{text} → {labels[label]}" + (" (query)" if is_query else "")
        color = "#D55E00" if is_query else "black"
        ax.text(0, row, line, va="center", color=color, parse_math=False)
    ax.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
    ax.set_axis_off()
