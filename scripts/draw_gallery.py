"""Draw an episode of each task for docs/gallery.md.

    python scripts/draw_gallery.py

The first run trains the VAE of `hidden_factor`, which takes a few minutes.
"""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from run_tutorials import as_png

import factorlens as fl

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "images" / "tasks"
NEED_DATA = {"gene_expression", "sst", "text_classification"}
CAPITALS = [("Peru", "Lima"), ("Togo", "Lomé"), ("Norway", "Oslo"), ("India", "New Delhi")]
OPTIONS: dict[str, dict[str, Any]] = {
    "hidden_factor": {"factor_sizes": (5, 5, 5), "n_context": 20},
    "hidden_markov": {"transitions": [[[0, 0.5], [0, 0]], [[0.5, 0], [1, 0]]], "n_context": 24},
    "markov_chain": {"n_context": 40},
    "mess3": {"n_context": 24},
    "rrxor": {"n_context": 24},
    "sinusoid": {"frequencies": (3.7882, 1.3966, 2.0153), "angular": True},
    "text_relations": {"relations": CAPITALS, "held_out": 0},
    "word_relation": {"relations": ["past"]},
    "linear_classification": {"temperature": 0.1},
    "mlp_classification": {"dim": 2, "n_classes": 10, "temperature": 0.1},
}


def main() -> None:
    plt.switch_backend("agg")
    FOLDER.mkdir(exist_ok=True)
    for name in sorted(set(fl.list_tasks()) - NEED_DATA):
        task = fl.make_task(name, **OPTIONS.get(name, {}))
        ax = task.plot(task.sample(1, split="test", seed=0))
        (FOLDER / f"{name}.png").write_bytes(as_png(ax.figure, dpi=100))
        plt.close("all")


if __name__ == "__main__":
    main()
