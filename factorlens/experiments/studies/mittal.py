"""The experiments of Mittal et al.: what each figure compares, claims and found."""

import math
import sys
from collections.abc import Callable, Sequence

from factorlens.experiments.studies.mittal_presets import PRESETS
from factorlens.experiments.studies.study import (
    IN_DISTRIBUTION,
    OTHER_QUERIES,
    Claim,
    Figure,
    Lineup,
    Paper,
    Rule,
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

_A_TENTH_MORE = math.log(1.1)


def _of_errors(text: str, effect: Callable[..., float]) -> Rule:
    """`effect` is given the logarithms of the errors."""

    def of_logarithms(*errors: float) -> float:
        return effect(*(math.log(max(error, sys.float_info.min)) for error in errors))

    return Rule(text, of_logarithms, _A_TENTH_MORE, is_ratio=True)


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


def _scores(settings: Sequence[str], models: Sequence[str]) -> list[Lineup]:
    return [Lineup(setting, models, _SPLITS) for setting in settings]


def _claims(
    text: str, settings: Sequence[str], targets: Sequence[str], models: Sequence[str], rule: Rule
) -> list[Claim]:
    return [Claim(text, each, target, models, rule) for each in settings for target in targets]


_BEST_AT_THE_BOTTLENECK = _claims(
    "Interventions work best at the bottleneck",
    ["alchemy"],
    _ALCHEMY_LATENTS[:2],
    _MAIN,
    _BOTTLENECK_AHEAD,
)

_FIGURES = {
    "2a": Figure(
        "Regression",
        "evaluate",
        "Implicit and explicit models, on queries like the context's and on tripled ones.",
        _scores((*_PARAMETRIC, "gaussian_process"), _MAIN),
        [
            *_claims("The models perform similarly", _PARAMETRIC, _SPLITS, _MAIN, _SIMILAR_ERROR),
            *_claims(
                "The implicit model is better without a finite latent",
                ["gaussian_process"],
                _SPLITS,
                _MAIN,
                _FIRST_LOWEST,
            ),
        ],
    ),
    "2b": Figure(
        "Classification",
        "evaluate",
        "Out of distribution, queries are tripled, or Alchemy's environments are held out.",
        _scores(_CLASSIFICATION, _MAIN),
        [
            *_claims(
                "The implicit model is better", _CLASSIFICATION[:2], _SPLITS, _MAIN, _FIRST_HIGHEST
            ),
            *_claims("The implicit model is better", ["alchemy"], ["ood"], _MAIN, _FIRST_HIGHEST),
        ],
    ),
    "2c": Figure(
        "Raven's matrices and gene expression",
        "evaluate",
        "Out of distribution, rule combinations and perturbations are held out. The distractors of "
        "raven_authors give much of the answer away, and those of raven do not. The published gene "
        "scores are on 5,000 genes and held-out pairs, and say nothing about other data.",
        _scores((*_RAVENS, "gene_expression"), _MAIN),
        _claims(
            "The models do not differ",
            (*_RAVENS, "gene_expression"),
            ["ood"],
            _MAIN,
            _SIMILAR_SCORE,
        ),
    ),
    "3a": Figure(
        "Known decoder",
        "evaluate",
        "The task's own g takes the place of the learned predictor.",
        _scores((*_LOW_DIMENSIONAL, *_RAVENS), _WITH_DECODER),
        [
            *_claims(
                "A known decoder generalises far better",
                _LOW_DIMENSIONAL,
                ["ood"],
                ("known_decoder", "explicit_mlp"),
                _TENFOLD,
            ),
            *_claims(
                "A known decoder generalises better",
                _RAVENS,
                ["ood"],
                ("known_decoder", *_MAIN),
                _FIRST_HIGHEST,
            ),
        ],
    ),
    "3b": Figure(
        "Known latent",
        "evaluate",
        "The true latent takes the place of the encoder, or is the target of an auxiliary loss.",
        _scores(_LOW_DIMENSIONAL, (*_EXPLICIT, *_TOLD)),
        [
            claim
            for text, told, plain in (
                ("A known latent does not help", "known_latent_mlp", "explicit_mlp"),
                (
                    "A known latent does not help",
                    "known_latent_transformer",
                    "explicit_transformer",
                ),
                (
                    "An auxiliary loss does not help",
                    "auxiliary_transformer",
                    "explicit_transformer",
                ),
            )
            for claim in _claims(text, _LOW_DIMENSIONAL, ["ood"], (told, plain), _NO_CURE)
        ],
    ),
    "3c": Figure(
        "Decoding the latent",
        "probe",
        "A linear probe on the bottleneck, or on the implicit model's best layer at the query. "
        "Compare each with its untrained control.",
        [Lineup(setting, _MAIN, latents) for setting, latents in _PROBED.items()],
        [
            claim
            for setting, latents in _PROBED.items()
            for claim in _claims(
                "The latent can be read from the bottleneck",
                [setting],
                latents,
                _EXPLICIT,
                _DECODABLE,
            )
        ],
    ),
    "3d": Figure(
        "Intervening on the latent",
        "das",
        "DAS at rank 10 on the bottleneck, or on each of the implicit model's layers. As in the "
        "paper, base and source differ in one latent and share their queries, which may stand in "
        "either context, so a late layer can carry the answer instead of the latent. The null has "
        "shuffled sources, the ceiling is the model on a true counterfactual, and isolation has "
        "sources that differ in all latents.",
        [Lineup("alchemy", _MAIN, _ALCHEMY_LATENTS)],
        _BEST_AT_THE_BOTTLENECK,
    ),
    "queries": Figure(
        "Intervening with other queries",
        OTHER_QUERIES,
        "This is Figure 3d under our protocol. The source has other queries than the base, and no "
        "query stands in its context, so a swap that carries only an answer fails.",
        [Lineup("alchemy", _MAIN, _ALCHEMY_LATENTS)],
        _BEST_AT_THE_BOTTLENECK,
    ),
    "mechanisms": Figure(
        "Each architecture's mechanism",
        "audit",
        "This is the audit's verdict for each seed. The score is how much of the right change the "
        "answers make when the latent truly changes.",
        [Lineup("alchemy", _MAIN, _ALCHEMY_LATENTS)],
        [],
    ),
}

# Means of the authors' result files, in the order of _WITH_DECODER.
_MEANS = {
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

_PUBLISHED = {
    key: dict(zip(_WITH_DECODER, map(float, scores), strict=False))
    for key, scores in _MEANS.items()
}
_PUBLISHED["sinusoid", "evaluate", "ood"] |= dict.fromkeys(_TOLD[1:], 0.164)

MITTAL = Paper(
    title="Mittal et al., Explicit Knowledge Factorization Meets In-Context Learning",
    caveat="Our blocks are pre-norm, and the authors' are post-norm. The cpu preset also has far "
    "smaller models, shorter contexts and another optimiser, so compare its orderings and not its "
    "values. Scores on validation data are in distribution.",
    variants=_VARIANTS,
    presets=PRESETS,
    figures=_FIGURES,
    published=_PUBLISHED,
)
