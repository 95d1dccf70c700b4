"""The tasks, sizes and training of the studies of Fu et al."""

from collections.abc import Callable
from dataclasses import replace

from factorlens.experiments.studies.claims import FEWEST_SEEDS
from factorlens.experiments.studies.study import Options, Setting, Variant

_SNAPSHOTS = 10
_TANGLED = {"factor_sizes": (3, 3), "n_context": 10, "items": "tangled"}
# An LSTM can keep a mapping of three labels in its state, and so does as well as a transformer.
_MANY_LABELS = {"factor_sizes": (6, 6), "n_context": 18, "items": "untangled"}
SWITCHES = {f"D_fix→rnd at {percent}%": percent / 100 for percent in (3, 10, 30)}
SMALLER = ("small", "tiny")
SUPPLIED = "D_rnd, factors supplied"


def _constant(share: float) -> Callable[[int], Options]:
    return lambda steps: {"fixed_fraction": share}


def _switching(share_of_run: float) -> Callable[[int], Options]:
    return lambda steps: {"fixed_fraction": 1, "fixed_until": round(share_of_run * steps)}


VARIANTS = {
    "D_rnd": Variant("gpt2", {}, _constant(0)),
    "D_fix": Variant("gpt2", {}, _constant(1)),
    "D_fix∧rnd": Variant("gpt2", {}, _constant(0.5)),
    **{name: Variant("gpt2", {}, _switching(share)) for name, share in SWITCHES.items()},
    **{f"{size}, D_rnd": Variant("gpt2", {}, _constant(0)) for size in SMALLER},
    **{f"{size}, D_fix∧rnd": Variant("gpt2", {}, _constant(0.5)) for size in SMALLER},
    "gpt2, D_fix": Variant("gpt2", {}, _constant(1)),
    "lstm, D_fix": Variant("lstm", {}, _constant(1)),
    "lstm, D_fix∧rnd": Variant("lstm", {}, _constant(0.5)),
    SUPPLIED: Variant("gpt2", {}, lambda steps: {"fixed_fraction": 0, "items": "untangled"}),
    "constructed": Variant("constructed", {}, trained=False),
}


def _by_model(small: tuple[int, int], tiny: tuple[int, int]) -> dict[str, Options]:
    return {
        f"{size}, {schedule}": {"model_options": {"n_layers": n_layers, "d_model": d_model}}
        for size, (n_layers, d_model) in zip(SMALLER, (small, tiny), strict=True)
        for schedule in ("D_rnd", "D_fix∧rnd")
    }


def _cpu() -> dict[str, Setting]:
    def small(task: str, options: Options, by_model: dict[str, Options], steps: int) -> Setting:
        training = {"steps": steps}
        return Setting(
            task, options, {"size": "small"}, training, FEWEST_SEEDS, by_model, snapshots=_SNAPSHOTS
        )

    def readable(items: str) -> Setting:
        options = {"factor_sizes": (5, 5, 5), "n_context": 20, "items": items}
        by_model = _by_model(small=(3, 32), tiny=(2, 16))
        return replace(small("hidden_factor", options, by_model, 4000), on_request=True)

    narrow = {"n_layers": 3, "d_model": 32, "d_mlp": 64}
    by_model = _by_model(small=(2, 32), tiny=(2, 16))
    by_model = {
        name: {"model_options": narrow | by_model.get(name, {}).get("model_options", {})}
        for name, variant in VARIANTS.items()
        if variant.kind == "gpt2"
    }
    lstm = {"model_options": {"n_layers": 2, "d_model": 48}}
    # The fixed mapping is learned early, and the snapshots must fall on the way there.
    brief = {"training": {"steps": 600}}
    by_model |= {"lstm, D_fix∧rnd": lstm, "lstm, D_fix": lstm | brief}
    by_model["gpt2, D_fix"] = {"model_options": narrow} | brief
    tangled = replace(
        small("hidden_factor", _TANGLED, by_model, 1500),
        training={"steps": 1500, "lr": 1e-2},
        # The authors probe a quarter of the way through their model.
        analyses={"scores": {"probed_layer": 0}},
    )
    return {
        "tangled": tangled,
        "tangled_long": replace(tangled, training={**tangled.training, "steps": 8000}),
        "many_labels": replace(
            tangled, task_options=_MANY_LABELS, training={**tangled.training, "steps": 3000}
        ),
        "images": readable("rendered"),
        "code": readable("code"),
        "sst": small("sst", {"data": None}, {}, 1000),
    }


def _paper() -> dict[str, Setting]:
    adam = {"lr": 1e-4, "batch_size": 128, "schedule": "constant", "warmup_steps": 0}
    adam |= {"optimizer": "adamw", "betas": (0.9, 0.999), "weight_decay": 0, "clip_norm": None}
    # The paper gives no sizes for its smaller models, so these are ours.
    by_model = _by_model(small=(6, 64), tiny=(3, 32))
    by_model["gpt2, D_fix"] = {"model_options": {"n_layers": 6}}  # as deep as the LSTM

    def full(task: str, options: Options, episodes: int, epochs: int = 60) -> Setting:
        training = {**adam, "episodes": episodes, "steps": epochs * -(-episodes // 128)}
        return Setting(
            task, options, {"size": "paper"}, training, FEWEST_SEEDS, by_model, snapshots=30
        )

    def tangled(epochs: int) -> Setting:
        return replace(full("hidden_factor", {"items": "tangled"}, 10**5, epochs), on_request=True)

    return {
        "tangled": tangled(60),
        "tangled_long": tangled(240),
        "many_labels": replace(tangled(60), task_options={"items": "untangled"}),
        "images": full(
            "hidden_factor", {"items": "shapes3d", "data": None, "code_dim": 768}, 10**5
        ),
        "code": full("hidden_factor", {"items": "code", "code_dim": 768}, 10**5),
        "sst": full("sst", {"data": None}, 10**4),
    }


PRESETS = {"cpu": _cpu(), "paper": _paper()}
