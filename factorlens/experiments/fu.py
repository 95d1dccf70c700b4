"""The figures and claims of Fu et al., "How does representation impact in-context learning".

The paper shows curves and prints two numbers, so the rules that turn its words into tests are ours.
"""

from factorlens.experiments.fu_presets import PRESETS, SMALLER, SWITCHES, VARIANTS
from factorlens.experiments.score_curves import ON_FIXED
from factorlens.experiments.study import Claim, Comparison, Figure, Paper, Rule

_RND, _FIX, _BOTH, _LSTM = "D_rnd", "D_fix", "D_fix∧rnd", "lstm, D_fix"
_RIVAL = "gpt2, D_fix"
_EARLIEST, _, _SWITCH = SWITCHES
_THREE_SCORES = ("in_weights", "in_context", "icl")

_FAR_AHEAD = Rule("the first is at least 0.5 above the second", lambda a, b: a >= b + 0.5)
_SOLVES = Rule(
    "the first is at least 0.9, and at least 0.5 above the second",
    lambda a, b: a >= max(0.9, b + 0.5),
)
_AHEAD = Rule("the first is at least 0.05 above the second", lambda a, b: a >= b + 0.05)
_ABOVE = Rule("the first is above the second", lambda a, b: a > b)
_NOT_BELOW = Rule("the first is not below the second", lambda a, b: a >= b)
_RISES = Rule("the score rises by at least 0.05", lambda change: change >= 0.05, rise=0.05)
_FALLS = Rule("the score ends below its first value", lambda change: change < 0)
_STAYS = Rule("the score rises by less than 0.05", lambda change: change < 0.05)
_CLOSE = Rule("they are within 0.05 of each other", lambda a, b: abs(a - b) <= 0.05)
_EMERGES = Rule(
    "the first is at least 0.25 and the second below 0.1", lambda a, b: a >= 0.25 > 0.1 > b
)
_SAME_TREND = Rule(
    "their changes from the first layer to the last have one sign, or differ by at most 0.05",
    lambda a, b: a * b > 0 or abs(a - b) <= 0.05,
)


def _claim(
    text: str, target: str, models: list[str], rule: Rule, of: str = "score", on: str = "images"
) -> Claim:
    # That a model stays at chance is what these claims are about, so it is no reason to skip one.
    return Claim(text, on, target, models, rule, of, needs_learning=False)


def _emergence(size: str) -> Claim:
    text = f"In-context learning emerges in the {size} model with D_fix∧rnd alone"
    return _claim(text, "icl", [f"{size}, {_BOTH}", f"{size}, {_RND}"], _EMERGES)


def _pairs(*sizes: str) -> list[str]:
    return [_RND, _BOTH, *(f"{size}, {each}" for size in sizes for each in (_RND, _BOTH))]


_FIGURES = {
    "1": Figure(
        "Mixing in a fixed mapping",
        "scores",
        "Half of the training episodes have the fixed mapping, or none. Test episodes have random "
        "mappings and new items.",
        [
            Comparison("images", _pairs("small"), ["icl"]),
            Comparison("code", _pairs(), ["icl"]),
        ],
        [
            *(
                _claim("D_fix∧rnd far outdoes D_rnd", "icl", [_BOTH, _RND], _FAR_AHEAD, on=items)
                for items in ("images", "code")
            ),
            *(
                _claim(
                    "Only D_fix∧rnd solves the task",
                    "icl",
                    [_BOTH, _RND],
                    _SOLVES,
                    "accuracy",
                    items,
                )
                for items in ("images", "code")
            ),
            _emergence("small"),
        ],
        along="step",
    ),
    "4": Figure(
        "The three scores under the four schedules",
        "scores",
        "All are scored on random mappings. The in-weights probe is the authors', at block 2, "
        "and the other is at its best layer. The dashed line marks the switch.",
        [Comparison("images", [_RND, _FIX, _SWITCH, _BOTH], _THREE_SCORES)],
        [
            _claim("D_rnd lowers the in-weights score", "in_weights", [_RND], _FALLS, "change"),
            _claim("D_rnd raises the in-context component", "in_context", [_RND], _RISES, "change"),
            _claim("D_rnd raises in-context learning", "icl", [_RND], _RISES, "change"),
            _claim("D_fix raises the in-weights score", "in_weights", [_FIX], _RISES, "change"),
            _claim(
                "D_fix does not raise the in-context component",
                "in_context",
                [_FIX],
                _STAYS,
                "change",
            ),
            _claim("D_fix does not raise in-context learning", "icl", [_FIX], _STAYS, "change"),
            _claim(
                "Starting on D_fix speeds up the in-context component",
                *("in_context", [_SWITCH, _RND], _AHEAD, "mean"),
            ),
            _claim(
                "D_fix∧rnd learns faster than D_fix→rnd", "icl", [_BOTH, _SWITCH], _ABOVE, "mean"
            ),
        ],
        along="step",
    ),
    "5a": Figure(
        "When to switch",
        "scores",
        "Training changes from the fixed mapping to random ones at the dashed lines.",
        [Comparison("images", [_RND, *SWITCHES], ["icl"])],
        [_claim("Even a short start on D_fix helps", "icl", [_EARLIEST, _RND], _AHEAD)],
        along="step",
    ),
    "5b": Figure(
        "Model size",
        "scores",
        "Figure 1 with a still smaller model.",
        [Comparison("images", _pairs(*SMALLER), ["icl"])],
        [_emergence("tiny")],
        along="step",
    ),
    "6": Figure(
        "The construction against the trained model",
        "scores",
        "The constructed model is told every item's factors. The formula is the paper's.",
        [Comparison("images", [_BOTH, "constructed"], ["accuracy"])],
        [
            Claim(
                "The construction matches the trained model",
                *("images", "accuracy", ["constructed", _BOTH], _CLOSE),
            )
        ],
        along="examples",
    ),
    "7": Figure(
        "Real reviews",
        "scores",
        "SST-ICL, scored on the treebank's test sentences with random mappings.",
        [Comparison("sst", [_RND, _SWITCH, _BOTH], ["icl", "in_weights"])],
        [_claim("Starting on D_fix helps on text", "icl", [_SWITCH, _RND], _ABOVE, on="sst")],
        along="step",
    ),
    "10b": Figure(
        "The layer that is probed",
        "scores",
        "Both probes at every layer, after training.",
        [Comparison("images", [_BOTH, _SWITCH], _THREE_SCORES[:2])],
        [
            Claim(
                f"The {name} score has one trend across layers",
                *("images", name.replace("-", "_"), [_BOTH, _SWITCH], _SAME_TREND, "trend"),
            )
            for name in ("in-weights", "in-context")
        ],
        along="layer",
    ),
    "10c": Figure(
        "An LSTM against the transformer",
        "scores",
        "Both are trained and scored with the fixed mapping.",
        [Comparison("images", [_RIVAL, _LSTM], [ON_FIXED])],
        [
            _claim("The transformer learns sooner", ON_FIXED, [_RIVAL, _LSTM], _ABOVE, "mean"),
            _claim("The LSTM can end up as good", ON_FIXED, [_LSTM, _RIVAL], _NOT_BELOW),
        ],
        along="step",
    ),
}

FU = Paper(
    title="Fu et al.: in-weights and in-context components",
    caveat=(
        "The cpu preset has three factors of five values and rendered images, where the paper has "
        "all six factors and the real ones. The paper prints only two numbers, so the rules that "
        "judge its claims are ours."
    ),
    variants=VARIANTS,
    presets=PRESETS,
    figures=_FIGURES,
    published={("images", "scores", "icl"): {_RND: 0.168, _BOTH: 0.885}},
)
