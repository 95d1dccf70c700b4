"""The tasks, sizes and training of the studies of Fu et al."""

from collections.abc import Callable

from factorlens.experiments.study import Options, Setting, Variant

_HEADLINE_SEEDS = 3
_SNAPSHOTS = 10
_HEADLINE = {name: {"seeds": _HEADLINE_SEEDS} for name in ("D_rnd", "D_fix∧rnd")}
SWITCHES = {f"D_fix→rnd at {percent}%": percent / 100 for percent in (3, 10, 30)}
SMALLER = ("small", "tiny")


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
    "constructed": Variant("constructed", {}, trained=False),
}


def _by_model(small: tuple[int, int], tiny: tuple[int, int]) -> dict[str, Options]:
    sized: dict[str, Options] = {
        f"{size}, {schedule}": {"model_options": {"n_layers": n_layers, "d_model": d_model}}
        for size, (n_layers, d_model) in zip(SMALLER, (small, tiny), strict=True)
        for schedule in _HEADLINE
    }
    return {**sized, **_HEADLINE}


def _cpu() -> dict[str, Setting]:
    def small(task: str, options: Options, by_model: dict[str, Options], steps: int) -> Setting:
        training = {"steps": steps}
        return Setting(
            task, options, {"size": "small"}, training, 1, by_model, snapshots=_SNAPSHOTS
        )

    shrunk = {"factor_sizes": (5, 5, 5), "n_context": 20}
    by_model = _by_model(small=(3, 32), tiny=(2, 16))
    return {
        "images": small("hidden_factor", {**shrunk, "items": "rendered"}, by_model, 4000),
        "code": small("hidden_factor", {**shrunk, "items": "code"}, by_model, 4000),
        "sst": small("sst", {"data": None}, {}, 1000),
    }


def _paper() -> dict[str, Setting]:
    adam = {"lr": 1e-4, "batch_size": 128, "schedule": "constant", "warmup_steps": 0}
    adam |= {"optimizer": "adamw", "betas": (0.9, 0.999), "weight_decay": 0, "clip_norm": None}
    # The paper gives no sizes for its smaller models, so these are ours.
    by_model = _by_model(small=(6, 64), tiny=(3, 32))
    by_model["gpt2, D_fix"] = {"model_options": {"n_layers": 6}}  # as deep as the LSTM

    def full(task: str, options: Options, episodes: int) -> Setting:
        training = {**adam, "episodes": episodes, "steps": 60 * -(-episodes // 128)}  # 60 epochs
        return Setting(task, options, {"size": "paper"}, training, 1, by_model, snapshots=30)

    return {
        "images": full(
            "hidden_factor", {"items": "shapes3d", "data": None, "code_dim": 768}, 10**5
        ),
        "code": full("hidden_factor", {"items": "code", "code_dim": 768}, 10**5),
        "sst": full("sst", {"data": None}, 10**4),
    }


PRESETS = {"cpu": _cpu(), "paper": _paper()}
