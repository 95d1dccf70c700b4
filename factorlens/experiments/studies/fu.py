"""The figures and claims of Fu et al., "How does representation impact in-context learning".

The paper shows curves and prints two numbers, so the rules that turn its words into tests are ours.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from factorlens.experiments.studies.measuring import ON_FIXED
from factorlens.experiments.studies.study import (
    PAPERS_ADAM,
    Figure,
    Options,
    Paper,
    Rule,
    Setting,
    Variant,
)

_RND, _FIX, _BOTH, _SUPPLIED = "D_rnd", "D_fix", "D_fix∧rnd", "D_rnd, factors supplied"
_LSTM, _RIVAL, _MIXED_LSTM = "lstm, D_fix", "gpt2, D_fix", "lstm, D_fix∧rnd"
_SWITCHES = {f"D_fix→rnd at {percent}%": percent / 100 for percent in (3, 10, 30)}
_EARLIEST, _, _SWITCH = _SWITCHES
_SMALL, _TINY = ([f"{size}, {_RND}", f"{size}, {_BOTH}"] for size in ("small", "tiny"))
_THREE_SCORES = ("in_weights", "in_context", "icl")
# A preset runs one of these unasked: the `cpu` preset the first, the `paper` preset the second.
_ITEMS = ("tangled", "images")
_WITH_CODE, _WITH_MANY_LABELS = (*_ITEMS, "code"), (*_ITEMS, "many_labels")
_TIME_TO_LEARN = ("tangled_long", "images")


def _fixed_for(share: float, **others: object) -> Callable[[int], Options]:
    return lambda steps: {"fixed_fraction": share, **others}


def _switching(share_of_run: float) -> Callable[[int], Options]:
    return lambda steps: {"fixed_fraction": 1, "fixed_until": round(share_of_run * steps)}


_VARIANTS = {
    **dict.fromkeys((_RND, _SMALL[0], _TINY[0]), Variant("gpt2", {}, _fixed_for(0))),
    **dict.fromkeys((_BOTH, _SMALL[1], _TINY[1]), Variant("gpt2", {}, _fixed_for(0.5))),
    **dict.fromkeys((_FIX, _RIVAL), Variant("gpt2", {}, _fixed_for(1))),
    **{name: Variant("gpt2", {}, _switching(share)) for name, share in _SWITCHES.items()},
    _LSTM: Variant("lstm", {}, _fixed_for(1)),
    _MIXED_LSTM: Variant("lstm", {}, _fixed_for(0.5)),
    _SUPPLIED: Variant("gpt2", {}, _fixed_for(0, items="untangled")),
    "constructed": Variant("constructed", {}, trained=False),
}

_rule = partial(Rule, smallest=0.05)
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

# Most of the claims are that some model stays at chance, so they do not need it to have learned.
_claim = partial(Figure.claim, settings=_ITEMS, targets=["icl"], needs_learning=False)
_EMERGENCE = "In-context learning emerges in the {} model with D_fix∧rnd alone"
_FIGURES: dict[str, Figure] = {}

_FIGURES["1"] = figure = Figure(
    "Mixing in a fixed mapping",
    "scores",
    "Half of the training episodes have the fixed mapping, or none. Test episodes have random "
    "mappings and new items.",
    along="step",
)
figure.compare(_ITEMS, [_RND, _BOTH, *_SMALL], ["icl"])
figure.compare(["code"], [_RND, _BOTH], ["icl"])
_claim(figure, "D_fix∧rnd far outdoes D_rnd", _FAR_AHEAD, [_BOTH, _RND], settings=_WITH_CODE)
text = "Only D_fix∧rnd solves the task"
_claim(figure, text, _SOLVES, [_BOTH, _RND], settings=_WITH_CODE, statistic="accuracy")
_claim(figure, _EMERGENCE.format("small"), _EMERGES, _SMALL[::-1])

_FIGURES["4"] = figure = Figure(
    "The three scores under the four schedules",
    "scores",
    "All are scored on random mappings. The in-weights probe is the authors', at one early "
    "block, and the other is at its best layer. The dashed line marks the switch.",
    along="step",
)
figure.compare(["tangled"], [_RND, _FIX, _SWITCH, _BOTH, _SUPPLIED], _THREE_SCORES)
figure.compare(["images"], [_RND, _FIX, _SWITCH, _BOTH], _THREE_SCORES)
figure.compare(["tangled_long"], [_RND], _THREE_SCORES)
change = partial(figure.claim, statistic="change", needs_learning=False)
in_context = {"in_context": "the in-context component", "icl": "in-context learning"}
text = "D_rnd lowers the in-weights score"
change(text, _FALLS, [_RND], ["tangled", *_TIME_TO_LEARN], ["in_weights"])
for target, name in in_context.items():
    change(f"D_rnd raises {name}", _RISES, [_RND], _TIME_TO_LEARN, [target])
    change(f"D_rnd raises {name}", _RISES, [_SUPPLIED], ["tangled"], [target])
change("D_fix raises the in-weights score", _RISES, [_FIX], _ITEMS, ["in_weights"])
for target, name in in_context.items():
    change(f"D_fix does not raise {name}", _STAYS, [_FIX, _BOTH], _ITEMS, [target])
text = "Starting on D_fix speeds up the in-context component"
_claim(figure, text, _ABOVE, [_SWITCH, _RND], targets=["in_context"], statistic="mean")
_claim(figure, "D_fix∧rnd learns faster than D_fix→rnd", _ABOVE, [_BOTH, _SWITCH], statistic="mean")

text = "Training changes from the fixed mapping to random ones at the dashed lines."
_FIGURES["5a"] = figure = Figure("When to switch", "scores", text, along="step")
figure.compare(_ITEMS, [_RND, *_SWITCHES], ["icl"])
_claim(figure, "Even a short start on D_fix helps", _ABOVE, [_EARLIEST, _RND])

text = "Figure 1 with a still smaller model."
_FIGURES["5b"] = figure = Figure("Model size", "scores", text, along="step")
figure.compare(_ITEMS, [_RND, _BOTH, *_SMALL, *_TINY], ["icl"])
_claim(figure, _EMERGENCE.format("tiny"), _EMERGES, _TINY[::-1])

_FIGURES["6"] = figure = Figure(
    "The construction against the trained model",
    "scores",
    "The constructed model is told every item's factors. The formula is the paper's.",
    along="examples",
)
figure.compare(_ITEMS, [_BOTH, "constructed"], ["accuracy"])
text = "The construction matches the trained model"
figure.claim(text, _CLOSE, ["constructed", _BOTH], _ITEMS, ["accuracy"])

text = "SST-ICL, scored on the treebank's test sentences with random mappings."
_FIGURES["7"] = figure = Figure("Real reviews", "scores", text, along="step")
figure.compare(["sst"], [_RND, _SWITCH, _BOTH], ["icl", "in_weights"])
_claim(figure, "Starting on D_fix helps on text", _ABOVE, [_SWITCH, _RND], settings=["sst"])

text = "Both probes at every layer, after training."
_FIGURES["10b"] = figure = Figure("The layer that is probed", "scores", text, along="layer")
figure.compare(_ITEMS, [_BOTH, _SWITCH], _THREE_SCORES[:2])
for target in _THREE_SCORES[:2]:
    text = f"The {target.replace('_', '-')} score has one trend across layers"
    figure.claim(text, _SAME_TREND, [_BOTH, _SWITCH], _ITEMS, [target], "trend")

_FIGURES["10c"] = figure = Figure(
    "An LSTM against the transformer",
    "scores",
    "Both are trained and scored with the fixed mapping. The authors could train no LSTM on "
    "random mappings, so both are also trained on D_fix∧rnd, and scored on those.",
    along="step",
)
figure.compare(_ITEMS, [_RIVAL, _LSTM], [ON_FIXED])
figure.compare(_WITH_MANY_LABELS, [_BOTH, _MIXED_LSTM], ["icl"])
text = "The transformer learns sooner"
_claim(figure, text, _ABOVE, [_RIVAL, _LSTM], targets=[ON_FIXED], statistic="mean")
_claim(figure, "The LSTM can end up as good", _NOT_BELOW, [_LSTM, _RIVAL], targets=[ON_FIXED])
text = "The LSTM falls behind on random mappings"
_claim(figure, text, _ABOVE, [_BOTH, _MIXED_LSTM], settings=_WITH_MANY_LABELS)

_FIGURES["erase"] = figure = Figure(
    "Erasing the factors",
    "scores",
    "This test of the thesis is ours. LEACE takes the factors out of every item's token after "
    "one block. The two random erasures remove as many directions.",
    along="layer",
)
figure.compare(_ITEMS, [_BOTH], ["erased"])
text = "In-context learning needs the factors at the probed layer"
figure.claim(text, _HARMS, [_BOTH], _ITEMS, ["erased"], "harm")

_FIGURES["supply"] = figure = Figure(
    "Supplying the factors",
    "scores",
    "This test of the thesis is ours. With the same items untangled, the in-weights component "
    "is there from the first step, and no episode has the fixed mapping.",
    along="step",
)
figure.compare(["tangled"], [_RND, _SUPPLIED, _BOTH], ["in_weights", "icl"])
text = "Supplying the factors speeds up in-context learning"
_claim(figure, text, _ABOVE, [_SUPPLIED, _RND], settings=["tangled"], statistic="mean")


def _sized(models: list[str], n_layers: int, d_model: int, **others: int) -> dict[str, Options]:
    options = {"n_layers": n_layers, "d_model": d_model, **others}
    return {model: {"model_options": options} for model in models}


def _cpu() -> dict[str, Setting]:
    small = partial(Setting, model_options={"size": "small"}, snapshots=10)

    def readable(items: str) -> Setting:
        options = {"factor_sizes": (5, 5, 5), "n_context": 20, "items": items}
        setting = small("hidden_factor", options, training={"steps": 4000}, on_request=True)
        return replace(setting, by_model=_sized(_SMALL, 3, 32) | _sized(_TINY, 2, 16))

    transformers = [name for name, variant in _VARIANTS.items() if variant.kind == "gpt2"]
    by_model = _sized(transformers, 3, 32, d_mlp=64) | _sized([_LSTM, _MIXED_LSTM], 2, 48)
    by_model |= _sized(_SMALL, 2, 32, d_mlp=64) | _sized(_TINY, 2, 16, d_mlp=64)
    # The fixed mapping is learned early, and the snapshots must fall on the way there.
    by_model |= {name: {**by_model[name], "training": {"steps": 600}} for name in (_LSTM, _RIVAL)}

    def narrow(steps: int, sizes: tuple[int, int], n_context: int, items: str) -> Setting:
        options = {"factor_sizes": sizes, "n_context": n_context, "items": items}
        setting = small("hidden_factor", options, training={"steps": steps, "lr": 1e-2})
        # The authors probe a quarter of the way through their model.
        return replace(setting, by_model=by_model, analyses={"scores": {"probed_layer": 0}})

    return {
        "tangled": narrow(1500, (3, 3), 10, "tangled"),
        "tangled_long": narrow(8000, (3, 3), 10, "tangled"),
        # An LSTM can keep a mapping of three labels in its state, and do as well as a transformer.
        "many_labels": narrow(3000, (6, 6), 18, "untangled"),
        "images": readable("rendered"),
        "code": readable("code"),
        "sst": small("sst", {"data": None}, training={"steps": 1000}),
    }


def _paper() -> dict[str, Setting]:
    # The paper gives no sizes for its smaller models, so these are ours.
    by_model = _sized(_SMALL, 6, 64) | _sized(_TINY, 3, 32)
    by_model[_RIVAL] = {"model_options": {"n_layers": 6}}  # as deep as the LSTM

    def full(task: str, options: Options, episodes: int = 10**5, epochs: int = 60) -> Setting:
        training = {**PAPERS_ADAM, "episodes": episodes, "steps": epochs * -(-episodes // 128)}
        return Setting(task, options, {"size": "paper"}, training, by_model, snapshots=30)

    def synthetic(items: str, epochs: int) -> Setting:
        return replace(full("hidden_factor", {"items": items}, epochs=epochs), on_request=True)

    return {
        "tangled": synthetic("tangled", 60),
        "tangled_long": synthetic("tangled", 240),
        "many_labels": synthetic("untangled", 60),
        "images": full("hidden_factor", {"items": "shapes3d", "data": None, "code_dim": 768}),
        "code": full("hidden_factor", {"items": "code", "code_dim": 768}),
        "sst": full("sst", {"data": None}, episodes=10**4),
    }


FU = Paper(
    title="Fu et al.: in-weights and in-context components",
    caveat=(
        "The cpu preset has two factors of three values and synthetic items, where the paper has "
        "six factors and real images. The paper prints only two numbers, so the rules that judge "
        "its claims are ours."
    ),
    variants=_VARIANTS,
    presets={"cpu": _cpu(), "paper": _paper()},
    figures=_FIGURES,
    published={("images", "scores", "icl"): {_RND: 0.168, _BOTH: 0.885}},
)
