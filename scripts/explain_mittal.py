"""Probe Alchemy's latents with others held fixed, for docs/mittal.md.

python scripts/explain_mittal.py [MODEL ...]
"""

import argparse
from typing import Any

import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

import factorlens as fl
from factorlens_tasks.alchemy import Alchemy, Chemistry

N_FITTED, N_SCORED = 8000, 2000


class Fixed(Alchemy):
    """Alchemy with some latents held at one value."""

    held: tuple[str, ...] = ()

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        latents = super().sample_latents(batch, draw)
        return latents | {name: torch.full_like(latents[name], 3) for name in self.held}


def edges(graph: Tensor) -> Tensor:
    """Which of the cube's 12 edges each graph has."""
    pairs = [(corner, corner | bit) for bit in (1, 2, 4) for corner in range(8) if not corner & bit]
    reachable = Chemistry.shared().reachable[graph]
    return torch.stack([reachable[:, start, end] for start, end in pairs], dim=1).long()


def probed(model: Any, episodes: fl.Episodes, targets: Tensor) -> float:
    """A linear probe's accuracy at the bottleneck, as a mean over the targets' columns."""
    caches = (
        model.run_with_cache(part, names_filter="hook_bottleneck")[1]
        for part in episodes.batches(1000)
    )
    x = torch.cat([cache["hook_bottleneck"][:, 0] for cache in caches])
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=10, max_iter=500))
    scores = [
        probe.fit(x[:N_FITTED], y[:N_FITTED]).score(x[N_FITTED:], y[N_FITTED:])
        for y in targets.reshape(len(x), -1).T
    ]
    return sum(scores) / len(scores)


def alchemy(name: str) -> list[dict[str, Any]]:
    trained, rows = fl.load(name), []
    models = {"trained": trained, "untrained": trained.untrained(0)}
    for held in ((), ("stone_map",), ("stone_map", "potion_map")):
        task = Fixed()
        task.held = held
        episodes = task.sample(N_FITTED + N_SCORED, split="test", seed=0)
        graph = episodes.latents["graph"]
        targets = {"graph": graph, "edges": edges(graph)}
        if "potion_map" not in held:
            targets["potion_map"] = episodes.latents["potion_map"]
        rows += [
            {"kind": trained.kind, "target": target, "fixed": " and ".join(held)}
            | {state: probed(model, episodes, values) for state, model in models.items()}
            for target, values in targets.items()
        ]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=["alchemy-explicit"], help="names or folders")
    with torch.no_grad():
        rows = [row for name in parser.parse_args().models for row in alchemy(name)]
    keys = ["kind", "target", "fixed"]
    print(pd.DataFrame(rows).groupby(keys).agg(["min", "max"]).round(3).to_string())


if __name__ == "__main__":
    main()
