"""The experiments of Mittal et al.: each figure's models, claims and scores, and our presets."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace

from factorlens.experiments.studies.study import (
    IN_DISTRIBUTION,
    OTHER_QUERIES,
    PAPERS_ADAM,
    Figure,
    Options,
    Paper,
    Rule,
    Setting,
    Variant,
)

_VARIANTS = {
    "implicit": Variant("implicit", {}),
    "explicit_mlp": Variant("explicit_mlp", {}),
    "explicit_transformer": Variant("explicit_transformer", {}),
    "known_decoder": Variant("known_decoder", {}),
    "known_latent_mlp": Variant("explicit_mlp", {"known_latent": True}),
    "known_latent_transformer": Variant("explicit_transformer", {"known_latent": True}),
    "auxiliary_transformer": Variant("explicit_transformer", {"auxiliary_weight": 1.0}),
}
_MAIN = ("implicit", "explicit_mlp", "explicit_transformer")
_EXPLICIT = _MAIN[1:]
_WITH_DECODER = (*_MAIN, "known_decoder")
_TOLD = ("known_latent_mlp", "known_latent_transformer", "auxiliary_transformer")
_SPLITS = (IN_DISTRIBUTION, "ood")
_LOW_DIMENSIONAL = ("linear_regression", "sinusoid")
_PARAMETRIC = (*_LOW_DIMENSIONAL, "mlp_regression", "hodgkin_huxley")
_CLASSIFICATION = ("linear_classification", "mlp_classification", "alchemy")
_RAVENS = ("raven_authors", "raven")
_ALCHEMY_LATENTS = ("graph", "potion_map", "stone_map")
_PROBED = {
    "linear_regression": ("w", "b"),
    "sinusoid": ("amplitudes",),
    "hodgkin_huxley": ("g_na", "g_k"),
    "linear_classification": ("w",),
    "alchemy": _ALCHEMY_LATENTS,
    "raven_authors": ("rules",),
}


def _of_errors(text: str, effect: Callable[..., float]) -> Rule:
    """`effect` is given the logarithms of the errors."""

    def of_logarithms(*errors: float) -> float:
        return effect(*(math.log(max(error, sys.float_info.min)) for error in errors))

    return Rule(text, of_logarithms, math.log(1.1), is_ratio=True)


# The paper states its claims in words. Its own figures are on the claim's side of each rule.
_SIMILAR_ERROR = _of_errors(
    "the better explicit model's MSE is within a factor of 3 of the implicit model's",
    lambda implicit, *explicit: math.log(3) - abs(min(explicit) - implicit),
)
_FIRST_LOWEST = _of_errors("the first is lowest", lambda first, *others: min(others) - first)
_TENFOLD = _of_errors(
    "the first is at most a tenth of the second", lambda new, old: old - new - math.log(10)
)
_NO_CURE = _of_errors(
    "the first is over a third of the second", lambda new, old: new - old + math.log(3)
)
_SIMILAR_SCORE = Rule("all are within 0.03", lambda *scores: 0.03 - max(scores) + min(scores), 0.01)
_FIRST_HIGHEST = Rule("the first is highest", lambda first, *others: first - max(others), 0.01)
_DECODABLE = Rule("the better is at least 0.8", lambda *scores: max(scores) - 0.8, 0.05)
_BOTTLENECK_AHEAD = Rule(
    "the better bottleneck leads the implicit model's best layer by 0.3",
    lambda implicit, *explicit: max(explicit) - implicit - 0.3,
    0.05,
)


_FIGURES: dict[str, Figure] = {}

_FIGURES["2a"] = figure = Figure(
    "Regression",
    "evaluate",
    "Implicit and explicit models, on queries like the context's and on tripled ones.",
)
figure.compare((*_PARAMETRIC, "gaussian_process"), _MAIN, _SPLITS)
figure.claim("The models perform similarly", _SIMILAR_ERROR, _MAIN, _PARAMETRIC, _SPLITS)
text = "The implicit model is better without a finite latent"
figure.claim(text, _FIRST_LOWEST, _MAIN, ["gaussian_process"], _SPLITS)

_FIGURES["2b"] = figure = Figure(
    "Classification",
    "evaluate",
    "Out of distribution, queries are tripled, or Alchemy's environments are held out.",
)
figure.compare(_CLASSIFICATION, _MAIN, _SPLITS)
figure.claim("The implicit model is better", _FIRST_HIGHEST, _MAIN, _CLASSIFICATION[:2], _SPLITS)
figure.claim("The implicit model is better", _FIRST_HIGHEST, _MAIN, ["alchemy"], ["ood"])

_FIGURES["2c"] = figure = Figure(
    "Raven's matrices and gene expression",
    "evaluate",
    "Out of distribution, rule combinations and perturbations are held out. The distractors of "
    "raven_authors give much of the answer away, and those of raven do not. The published gene "
    "scores are on 5,000 genes and held-out pairs, and say nothing about other data.",
)
figure.compare(settings := (*_RAVENS, "gene_expression"), _MAIN, _SPLITS)
figure.claim("The models do not differ", _SIMILAR_SCORE, _MAIN, settings, ["ood"])

_FIGURES["3a"] = figure = Figure(
    "Known decoder", "evaluate", "The task's own g takes the place of the learned predictor."
)
figure.compare((*_LOW_DIMENSIONAL, *_RAVENS), _WITH_DECODER, _SPLITS)
text = "A known decoder generalises far better"
figure.claim(text, _TENFOLD, ("known_decoder", "explicit_mlp"), _LOW_DIMENSIONAL, ["ood"])
text = "A known decoder generalises better"
figure.claim(text, _FIRST_HIGHEST, ("known_decoder", *_MAIN), _RAVENS, ["ood"])

_FIGURES["3b"] = figure = Figure(
    "Known latent",
    "evaluate",
    "The true latent takes the place of the encoder, or is the target of an auxiliary loss.",
)
figure.compare(_LOW_DIMENSIONAL, (*_EXPLICIT, *_TOLD), _SPLITS)
for told in _TOLD:
    text = f"{'A known latent' if 'known' in told else 'An auxiliary loss'} does not help"
    figure.claim(text, _NO_CURE, (told, _VARIANTS[told].kind), _LOW_DIMENSIONAL, ["ood"])

_FIGURES["3c"] = figure = Figure(
    "Decoding the latent",
    "probe",
    "A linear probe on the bottleneck, or on the implicit model's best layer at the query. "
    "Compare each with its untrained control.",
)
for task, latents in _PROBED.items():
    figure.compare([task], _MAIN, latents)
    figure.claim(
        "The latent can be read from the bottleneck", _DECODABLE, _EXPLICIT, [task], latents
    )

_FIGURES["3d"] = Figure(
    "Intervening on the latent",
    "das",
    "DAS at rank 10 on the bottleneck, or on each of the implicit model's layers. As in the "
    "paper, base and source differ in one latent and share their queries, which may stand in "
    "either context, so a late layer can carry the answer instead of the latent. The null has "
    "shuffled sources, the ceiling is the model on a true counterfactual, and isolation has "
    "sources that differ in all latents.",
)
_FIGURES["queries"] = Figure(
    "Intervening with other queries",
    OTHER_QUERIES,
    "This is Figure 3d under our protocol. The source has other queries than the base, and no "
    "query stands in its context, so a swap that carries only an answer fails.",
)
for figure in (_FIGURES["3d"], _FIGURES["queries"]):
    figure.compare(["alchemy"], _MAIN, _ALCHEMY_LATENTS)
    text = "Interventions work best at the bottleneck"
    figure.claim(text, _BOTTLENECK_AHEAD, _MAIN, ["alchemy"], _ALCHEMY_LATENTS[:2])

_FIGURES["mechanisms"] = figure = Figure(
    "Each architecture's mechanism",
    "audit",
    "This is the audit's verdict for each seed. The score is how much of the right change the "
    "answers make when the latent truly changes.",
)
figure.compare(["alchemy"], _MAIN, _ALCHEMY_LATENTS)

# Means of the authors' result files, in the order of _WITH_DECODER.
_MEANS: dict[tuple[str, str, str], tuple[float, ...]] = {
    ("linear_regression", "evaluate", IN_DISTRIBUTION): (0.0107, 0.0111, 0.0111, 0.0108),
    ("linear_regression", "evaluate", "ood"): (0.359, 0.186, 0.429, 0.013),
    ("sinusoid", "evaluate", IN_DISTRIBUTION): (0.0003, 0.0015, 0.0006, 0.0003),
    ("sinusoid", "evaluate", "ood"): (0.155, 0.453, 0.189, 0.0012),
    ("mlp_regression", "evaluate", IN_DISTRIBUTION): (0.27, 1.0, 0.76),
    ("mlp_regression", "evaluate", "ood"): (53, 79, 67),
    ("gaussian_process", "evaluate", IN_DISTRIBUTION): (0.010, 0.036, 0.026),
    ("gaussian_process", "evaluate", "ood"): (0.147, 0.213, 0.174),
    ("hodgkin_huxley", "evaluate", IN_DISTRIBUTION): (133, 60, 182),
    ("hodgkin_huxley", "evaluate", "ood"): (454, 19330, 292),
    ("mlp_classification", "evaluate", IN_DISTRIBUTION): (0.922, 0.859, 0.882),
    ("mlp_classification", "evaluate", "ood"): (0.841, 0.754, 0.787),
    ("alchemy", "evaluate", "ood"): (0.9998, 0.9979, 0.9969),
    ("raven_authors", "evaluate", "ood"): (0.979, 0.979, 0.984, 0.993),
    ("gene_expression", "evaluate", "ood"): (0.818, 0.819, 0.817),
    ("alchemy", "das", "graph"): (-0.02, 0.42, 0.89),
    ("alchemy", "das", "potion_map"): (0.05, 0.69, 0.95),
    ("alchemy", "das", "stone_map"): (0.75, 0.17, 0.19),
}

_PUBLISHED = {key: dict(zip(_WITH_DECODER, means, strict=False)) for key, means in _MEANS.items()}
_PUBLISHED["sinusoid", "evaluate", "ood"] |= dict.fromkeys(_TOLD[1:], 0.164)

# The settings of the authors' code, since those produced the published figures.
_SYNTHETIC: dict[str, Options] = {
    "linear_regression": {"bias": True},
    "sinusoid": {"frequencies": (3.7882, 1.3966, 2.0153), "angular": True},
    "mlp_regression": {"dim": 2},
    "gaussian_process": {},
    "hodgkin_huxley": {},
    "linear_classification": {"temperature": 0.1 / math.sqrt(2)},
    "mlp_classification": {"dim": 2, "n_classes": 10, "temperature": 0.1},
}


def _analyses(n_query: int, n_episodes: int, steps: int) -> dict[str, Options]:
    das = {"rank": 10, "n_query": n_query, "n_episodes": n_episodes, "steps": steps}
    as_published = {
        "same_query": True,
        "task_options": {"seen_queries": True},  # the paper asks every possible query
        "controls": ("null", "ceiling", "isolation", "random_subspace"),
    }
    return {
        "evaluate": {"n_query": 8, "n_episodes": 2048},
        "das": das | as_published,
        OTHER_QUERIES: das | {"controls": ("null", "ceiling")},
        "audit": {"steps": 120},
    }


def _cpu() -> dict[str, Setting]:
    def small(task: str, options: Options, **training: object) -> Setting:
        training = {"optimizer": "muon", "lr": 5e-3, "batch_size": 32, "n_query": 16} | training
        analyses = _analyses(n_query=8, n_episodes=2048, steps=200)
        return Setting(task, options, {"size": "small"}, training, analyses=analyses)

    steps = dict.fromkeys(_SYNTHETIC, 3000) | {
        "linear_regression": 2000,
        "linear_classification": 2000,
    }
    puzzles: Options = {"steps": 2500, "n_query": 4}
    # At width 64 the graph takes up some 20 directions, which rank 10 cannot hold. The MLP
    # predictor keeps that width, because at 24 it stays on its plateau.
    narrow = {"d_model": 24, "d_head": 8, "d_mlp": 128}
    longer = {"steps": 9000, "warmup_steps": 900, "n_query": 32}
    genes = small("gene_expression", {"data": "causalhg"}, steps=2000, lr=2e-3)
    return {
        **{t: small(t, {**own, "n_context": 32}, steps=steps[t]) for t, own in _SYNTHETIC.items()},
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
    def full(task: str, options: Options, steps: int) -> Setting:
        training = {**PAPERS_ADAM, "steps": steps}
        analyses = _analyses(n_query=12, n_episodes=4096, steps=400)
        return Setting(task, options, {"size": "paper"}, training, analyses=analyses)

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


MITTAL = Paper(
    title="Mittal et al., Explicit Knowledge Factorization Meets In-Context Learning",
    caveat="Our blocks are pre-norm, and the authors' are post-norm. The cpu preset also has far "
    "smaller models, shorter contexts and another optimiser, so compare its orderings and not its "
    "values. Scores on validation data are in distribution.",
    variants=_VARIANTS,
    presets={"cpu": _cpu(), "paper": _paper()},
    figures=_FIGURES,
    published=_PUBLISHED,
)
