"""The tasks, sizes and training of the studies of Mittal et al.

Tasks have the settings of the authors' code, since those produced the published figures.
"""

import math
from dataclasses import replace

from factorlens.experiments.studies.claims import FEWEST_SEEDS
from factorlens.experiments.studies.study import OTHER_QUERIES, Options, Setting

_SYNTHETIC: dict[str, Options] = {
    "linear_regression": {"bias": True},
    "sinusoid": {"frequencies": (3.7882, 1.3966, 2.0153), "angular": True},
    "mlp_regression": {"dim": 2},
    "gaussian_process": {},
    "hodgkin_huxley": {},
    "linear_classification": {"temperature": 0.1 / math.sqrt(2)},
    "mlp_classification": {"dim": 2, "n_classes": 10, "temperature": 0.1},
}
_EVALUATE = {"n_query": 8, "n_episodes": 2048}


def _analyses(n_query: int, n_episodes: int, steps: int) -> dict[str, Options]:
    das = {"rank": 10, "n_query": n_query, "n_episodes": n_episodes, "steps": steps}
    as_published = {
        "same_query": True,
        "task_options": {"seen_queries": True},  # the paper asks every possible query
        "controls": ("null", "ceiling", "isolation", "random_subspace"),
    }
    return {
        "evaluate": _EVALUATE,
        "das": das | as_published,
        OTHER_QUERIES: das | {"controls": ("null", "ceiling")},
        "audit": {"steps": 120},
    }


def _cpu() -> dict[str, Setting]:
    def small(task: str, options: Options, **training: object) -> Setting:
        training = {"optimizer": "muon", "lr": 5e-3, "batch_size": 32, "n_query": 16} | training
        analyses = _analyses(n_query=8, n_episodes=2048, steps=200)
        return Setting(task, options, {"size": "small"}, training, FEWEST_SEEDS, analyses=analyses)

    def synthetic(task: str, steps: int) -> Setting:
        return small(task, {**_SYNTHETIC[task], "n_context": 32}, steps=steps)

    puzzles: Options = {"steps": 2500, "n_query": 4}
    # At width 64 the graph takes up some 20 directions, which rank 10 cannot hold. The MLP
    # predictor keeps that width, because at 24 it stays on its plateau.
    narrow = {"d_model": 24, "d_head": 8, "d_mlp": 128}
    longer = {"steps": 9000, "warmup_steps": 900, "n_query": 32}
    genes = small("gene_expression", {"data": "causalhg"}, steps=2000, lr=2e-3)
    return {
        "linear_regression": synthetic("linear_regression", 2000),
        "sinusoid": synthetic("sinusoid", 3000),
        "mlp_regression": synthetic("mlp_regression", 3000),
        "gaussian_process": synthetic("gaussian_process", 3000),
        "hodgkin_huxley": synthetic("hodgkin_huxley", 3000),
        "linear_classification": synthetic("linear_classification", 2000),
        "mlp_classification": synthetic("mlp_classification", 3000),
        "alchemy": replace(
            small("alchemy", {}, steps=4000, batch_size=64, n_query=24, weight_decay=0.1),
            by_model={
                "implicit": {"model_options": narrow, "training": {"steps": 3000}},
                "explicit_transformer": {
                    "model_options": narrow,
                    "training": longer | {"lr": 1e-2, "weight_decay": 0.16},
                },
            },
        ),
        "raven_authors": small("raven", {"distractors": "authors"}, **puzzles, batch_size=128),
        "raven": small("raven", {}, **puzzles, batch_size=256),
        "gene_expression": replace(
            genes, analyses={"evaluate": {"n_query": 16, "n_episodes": 8192, "metric": "r2"}}
        ),
    }


def _paper() -> dict[str, Setting]:
    adam = {"lr": 1e-4, "batch_size": 128, "schedule": "constant", "warmup_steps": 0}
    adam |= {"optimizer": "adamw", "betas": (0.9, 0.999), "weight_decay": 0, "clip_norm": None}

    def full(task: str, options: Options, steps: int) -> Setting:
        training = {**adam, "steps": steps}
        analyses = _analyses(n_query=12, n_episodes=4096, steps=400)
        return Setting(task, options, {"size": "paper"}, training, FEWEST_SEEDS, analyses=analyses)

    # The paper gives no number of steps, and the last four are ours.
    return {task: full(task, options, 7000) for task, options in _SYNTHETIC.items()} | {
        "alchemy": full("alchemy", {}, 100_000),
        "raven_authors": full("raven", {"distractors": "authors"}, 50_000),
        "raven": full("raven", {}, 50_000),
        "gene_expression": replace(
            full("gene_expression", {"data": "cpa"}, 20_000),
            analyses={"evaluate": {"n_query": 16, "n_episodes": 256, "metric": "r2"}},
        ),
    }


PRESETS = {"cpu": _cpu(), "paper": _paper()}
