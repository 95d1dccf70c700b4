"""The figures and claims of Fu et al., "How does representation impact in-context learning".

The paper shows curves and prints two numbers, so the rules that turn its words into tests are ours.
"""

from collections.abc import Callable, Sequence

from factorlens.experiments.studies.fu_presets import PRESETS, SMALLER, SUPPLIED, SWITCHES, VARIANTS
from factorlens.experiments.studies.score_curves import ON_FIXED
from factorlens.experiments.studies.study import Claim, Figure, Lineup, Paper, Rule

_RND, _FIX, _BOTH = "D_rnd", "D_fix", "D_fix∧rnd"
_LSTM, _RIVAL, _MIXED_LSTM = "lstm, D_fix", "gpt2, D_fix", "lstm, D_fix∧rnd"
_EARLIEST, _, _SWITCH = SWITCHES
_THREE_SCORES = ("in_weights", "in_context", "icl")

_ITEMS = ("tangled", "images")
"""A preset runs one of these unasked: the `cpu` preset the first, the `paper` preset the second."""
_WITH_CODE = (*_ITEMS, "code")
_WITH_MANY_LABELS = (*_ITEMS, "many_labels")
_TIME_TO_LEARN = ("tangled_long", "images")
_SMALLEST_EFFECT = 0.05


def _rule(text: str, effect: Callable[..., float]) -> Rule:
    return Rule(text, effect, _SMALLEST_EFFECT)


_FAR_AHEAD = _rule("the first is 0.5 above the second", lambda a, b: a - b - 0.5)
_SOLVES = _rule(
    "the first is above 0.9, and 0.5 above the second", lambda a, b: min(a - 0.9, a - b - 0.5)
)
_ABOVE = _rule("the first is above the second", lambda a, b: a - b)
_NOT_BELOW = _rule("the first is less than 0.1 below the second", lambda a, b: a - b + 0.1)
_CLOSE = _rule("they are within 0.1 of each other", lambda a, b: 0.1 - abs(a - b))
_RISES = _rule("the score rises", lambda change: change)
_FALLS = _rule("the score falls", lambda change: -change)
# The second shows that the score could have risen.
_STAYS = _rule(
    "the first rises by less than 0.1, and by less than the second",
    lambda a, b: min(0.1, b) - a,
)
_EMERGES = _rule(
    "the first is above 0.25 and the second below 0.1", lambda a, b: min(a - 0.25, 0.1 - b)
)
_SAME_TREND = _rule(
    "both rise or both fall from the first layer to the last",
    lambda a, b: min(abs(a), abs(b)) * (1 if a * b > 0 else -1),
)
_HARMS = _rule("that does more harm than either random erasure", lambda harm: harm)


def _claims(
    text: str,
    target: str,
    models: list[str],
    rule: Rule,
    of: str = "score",
    on: Sequence[str] = _ITEMS,
    needs_learning: bool = False,  # most of the claims are that some model stays at chance
) -> list[Claim]:
    return [Claim(text, each, target, models, rule, of, needs_learning) for each in on]


def _compared(
    models: Sequence[str], targets: Sequence[str], on: Sequence[str] = _ITEMS
) -> list[Lineup]:
    return [Lineup(each, models, targets) for each in on]


def _emergence(size: str) -> list[Claim]:
    text = f"In-context learning emerges in the {size} model with D_fix∧rnd alone"
    return _claims(text, "icl", [f"{size}, {_BOTH}", f"{size}, {_RND}"], _EMERGES)


def _pairs(*sizes: str) -> list[str]:
    return [_RND, _BOTH, *(f"{size}, {each}" for size in sizes for each in (_RND, _BOTH))]


def _under_d_rnd(text: str, target: str) -> list[Claim]:
    text = f"D_rnd raises {text}"
    return [
        *_claims(text, target, [_RND], _RISES, "change", _TIME_TO_LEARN),
        *_claims(text, target, [SUPPLIED], _RISES, "change", ["tangled"]),
    ]


def _not_under_d_fix(text: str, target: str) -> list[Claim]:
    return _claims(f"D_fix does not raise {text}", target, [_FIX, _BOTH], _STAYS, "change")


_FIGURES = {
    "1": Figure(
        "Mixing in a fixed mapping",
        "scores",
        "Half of the training episodes have the fixed mapping, or none. Test episodes have random "
        "mappings and new items.",
        [*_compared(_pairs("small"), ["icl"]), Lineup("code", _pairs(), ["icl"])],
        [
            *_claims(
                "D_fix∧rnd far outdoes D_rnd", "icl", [_BOTH, _RND], _FAR_AHEAD, on=_WITH_CODE
            ),
            *_claims(
                "Only D_fix∧rnd solves the task",
                *("icl", [_BOTH, _RND], _SOLVES, "accuracy", _WITH_CODE),
            ),
            *_emergence("small"),
        ],
        along="step",
    ),
    "4": Figure(
        "The three scores under the four schedules",
        "scores",
        "All are scored on random mappings. The in-weights probe is the authors', at one early "
        "block, and the other is at its best layer. The dashed line marks the switch.",
        [
            Lineup("tangled", [_RND, _FIX, _SWITCH, _BOTH, SUPPLIED], _THREE_SCORES),
            Lineup("images", [_RND, _FIX, _SWITCH, _BOTH], _THREE_SCORES),
            Lineup("tangled_long", [_RND], _THREE_SCORES),
        ],
        [
            *_claims(
                "D_rnd lowers the in-weights score",
                *("in_weights", [_RND], _FALLS, "change", ["tangled", *_TIME_TO_LEARN]),
            ),
            *_under_d_rnd("the in-context component", "in_context"),
            *_under_d_rnd("in-context learning", "icl"),
            *_claims("D_fix raises the in-weights score", "in_weights", [_FIX], _RISES, "change"),
            *_not_under_d_fix("the in-context component", "in_context"),
            *_not_under_d_fix("in-context learning", "icl"),
            *_claims(
                "Starting on D_fix speeds up the in-context component",
                *("in_context", [_SWITCH, _RND], _ABOVE, "mean"),
            ),
            *_claims(
                "D_fix∧rnd learns faster than D_fix→rnd", "icl", [_BOTH, _SWITCH], _ABOVE, "mean"
            ),
        ],
        along="step",
    ),
    "5a": Figure(
        "When to switch",
        "scores",
        "Training changes from the fixed mapping to random ones at the dashed lines.",
        _compared([_RND, *SWITCHES], ["icl"]),
        _claims("Even a short start on D_fix helps", "icl", [_EARLIEST, _RND], _ABOVE),
        along="step",
    ),
    "5b": Figure(
        "Model size",
        "scores",
        "Figure 1 with a still smaller model.",
        _compared(_pairs(*SMALLER), ["icl"]),
        _emergence("tiny"),
        along="step",
    ),
    "6": Figure(
        "The construction against the trained model",
        "scores",
        "The constructed model is told every item's factors. The formula is the paper's.",
        _compared([_BOTH, "constructed"], ["accuracy"]),
        _claims(
            "The construction matches the trained model",
            *("accuracy", ["constructed", _BOTH], _CLOSE),
            needs_learning=True,
        ),
        along="examples",
    ),
    "7": Figure(
        "Real reviews",
        "scores",
        "SST-ICL, scored on the treebank's test sentences with random mappings.",
        [Lineup("sst", [_RND, _SWITCH, _BOTH], ["icl", "in_weights"])],
        _claims("Starting on D_fix helps on text", "icl", [_SWITCH, _RND], _ABOVE, on=["sst"]),
        along="step",
    ),
    "10b": Figure(
        "The layer that is probed",
        "scores",
        "Both probes at every layer, after training.",
        _compared([_BOTH, _SWITCH], _THREE_SCORES[:2]),
        [
            claim
            for name in ("in-weights", "in-context")
            for claim in _claims(
                f"The {name} score has one trend across layers",
                *(name.replace("-", "_"), [_BOTH, _SWITCH], _SAME_TREND, "trend"),
                needs_learning=True,
            )
        ],
        along="layer",
    ),
    "10c": Figure(
        "An LSTM against the transformer",
        "scores",
        "Both are trained and scored with the fixed mapping. The authors could train no LSTM on "
        "random mappings, so both are also trained on D_fix∧rnd, and scored on those.",
        [
            *_compared([_RIVAL, _LSTM], [ON_FIXED]),
            *_compared([_BOTH, _MIXED_LSTM], ["icl"], _WITH_MANY_LABELS),
        ],
        [
            *_claims("The transformer learns sooner", ON_FIXED, [_RIVAL, _LSTM], _ABOVE, "mean"),
            *_claims("The LSTM can end up as good", ON_FIXED, [_LSTM, _RIVAL], _NOT_BELOW),
            *_claims(
                "The LSTM falls behind on random mappings",
                "icl",
                [_BOTH, _MIXED_LSTM],
                _ABOVE,
                on=_WITH_MANY_LABELS,
            ),
        ],
        along="step",
    ),
    "erase": Figure(
        "Erasing the factors",
        "scores",
        "This test of the thesis is ours. LEACE takes the factors out of every item's token after "
        "one block. The two random erasures remove as many directions.",
        _compared([_BOTH], ["erased"]),
        _claims(
            "In-context learning needs the factors at the probed layer",
            *("erased", [_BOTH], _HARMS, "harm"),
            needs_learning=True,
        ),
        along="layer",
    ),
    "supply": Figure(
        "Supplying the factors",
        "scores",
        "This test of the thesis is ours. With the same items untangled, the in-weights component "
        "is there from the first step, and no episode has the fixed mapping.",
        [Lineup("tangled", [_RND, SUPPLIED, _BOTH], ["in_weights", "icl"])],
        _claims(
            "Supplying the factors speeds up in-context learning",
            *("icl", [SUPPLIED, _RND], _ABOVE, "mean", ["tangled"]),
        ),
        along="step",
    ),
}

FU = Paper(
    title="Fu et al.: in-weights and in-context components",
    caveat=(
        "The cpu preset has two factors of three values and synthetic items, where the paper has "
        "six factors and real images. The paper prints only two numbers, so the rules that judge "
        "its claims are ours."
    ),
    variants=VARIANTS,
    presets=PRESETS,
    figures=_FIGURES,
    published={("images", "scores", "icl"): {_RND: 0.168, _BOTH: 0.885}},
)
