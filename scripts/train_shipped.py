"""Train the models that ship with factorlens, and record their scores.

    python scripts/train_shipped.py alchemy-explicit

Checkpoints go to runs/shipped, so that the same command resumes. Other hardware gives other
weights, with a similar score.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import factorlens as fl

ROOT = Path(__file__).resolve().parent.parent
TRAINED = ROOT / "factorlens" / "trained"
EVALUATION: dict[str, Any] = {"split": "test", "n_episodes": 2048, "seed": 0}


class Recipe(NamedTuple):
    task: str
    task_options: dict[str, Any]
    kind: str
    model_options: dict[str, Any]
    training: dict[str, Any]


def linear_regression(kind: str, n_query: int) -> Recipe:
    return Recipe("linear_regression", {"dim": 2, "n_context": 24}, kind, {}, {"n_query": n_query})


def alchemy(kind: str, **training: Any) -> Recipe:
    # In a wider model the graph takes up more directions than DAS at rank 10 can hold.
    narrow = {"d_model": 24, "d_head": 8, "d_mlp": 128}
    return Recipe("alchemy", {}, kind, narrow, {"optimizer": "muon", "batch_size": 64} | training)


def hidden_factor(fixed_fraction: float) -> Recipe:
    # These items need no VAE, so the model loads at once and on any machine.
    options = {"items": "code", "factor_sizes": [5, 5, 5], "n_context": 20}
    options["fixed_fraction"] = fixed_fraction
    return Recipe("hidden_factor", options, "gpt2", {}, {"steps": 4000})


RECIPES = {
    "linear-regression-explicit": linear_regression("explicit_mlp", n_query=24),
    "linear-regression-implicit": linear_regression("implicit", n_query=8),
    "alchemy-explicit": alchemy(
        "explicit_transformer", steps=9000, warmup_steps=900, n_query=32, lr=1e-2, weight_decay=0.16
    ),
    "alchemy-implicit": alchemy("implicit", steps=3000, n_query=24, lr=5e-3, weight_decay=0.1),
    "hidden-factor-fix-and-rnd": hidden_factor(0.5),
    "hidden-factor-rnd": hidden_factor(0),
    "rrxor-next-token": Recipe(
        "rrxor",
        {},
        "next_token",
        {"n_layers": 3, "d_model": 48},
        {"steps": 2500, "optimizer": "muon", "lr": 5e-3},
    ),
}


def train(name: str) -> None:
    recipe = RECIPES[name]
    task = fl.make_task(recipe.task, **recipe.task_options)
    model = fl.make_model(recipe.kind, task, seed=0, **recipe.model_options)
    out = ROOT / "runs" / "shipped" / name
    fl.train(model, task, seed=0, device="cpu", precision="fp32", out=out, **recipe.training)
    model.save(TRAINED / name, overwrite=True)


def measure(name: str) -> None:
    model = fl.load(TRAINED / name)
    result = fl.evaluate(model, model.task, context_lengths=[], **EVALUATION)
    record = {  # the long columns are in the middle, which is where pandas cuts a wide table
        "metric": result.metric,
        "score": result.score,
        "context_free": result.context_free,
        "reference": result.reference,
        "kind": model.kind,
        "task": repr(model.task),
        "command": f"python scripts/train_shipped.py {name}",
        **EVALUATION,
    }
    (TRAINED / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    print(f"{name}: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="+", choices=RECIPES, metavar="NAME", help="%(choices)s")
    parser.add_argument("--measure-only", action="store_true", help="keep the shipped weights")
    arguments = parser.parse_args()
    for name in arguments.names:
        if not arguments.measure_only:
            train(name)
        measure(name)


if __name__ == "__main__":
    main()
