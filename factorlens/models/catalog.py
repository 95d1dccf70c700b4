"""Models by name: new ones, saved ones, and the trained ones that come with the package."""

import json
import numbers
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from factorlens.core import storage
from factorlens.core.checks import check_count, check_memory, check_name, unknown_name
from factorlens.core.migrations import has_unchecked_files
from factorlens.core.randomness import usual_defaults, wanted_dtype
from factorlens.core.registry import (
    TASK_TENSORS,
    TaskRecord,
    differences,
    rebuild_task,
    with_fitted,
)
from factorlens.core.storage import PathLike
from factorlens.core.task import Task, check_task
from factorlens.core.variables import variable_from_json
from factorlens.models.native import explicit
from factorlens.models.native.causal import GPT2Model, LSTMModel, NextTokenModel
from factorlens.models.native.constructed import ConstructedModel
from factorlens.models.native.implicit import ImplicitModel
from factorlens.models.native.model import HookedModel
from factorlens.models.native.planted import PlantedModel
from factorlens.models.nn.config import LIMITS, ModelConfig

KINDS: dict[str, type[HookedModel]] = {
    model.kind: model
    for model in (
        ImplicitModel,
        explicit.ExplicitMLPModel,
        explicit.ExplicitTransformerModel,
        explicit.KnownDecoderModel,
        GPT2Model,
        LSTMModel,
        ConstructedModel,
        PlantedModel,
        NextTokenModel,
    )
}


def make_model(
    kind: str, task: Task, *, size: str = "small", seed: int = 0, **overrides: Any
) -> HookedModel:
    """Build an untrained model for a task, on the CPU and in eval mode.

    Args:
        kind: `"implicit"`, `"explicit_mlp"`, `"explicit_transformer"`, `"known_decoder"`,
            `"gpt2"`, `"lstm"`, `"next_token"` for a sequence task, or `"constructed"` or
            `"planted"`, whose weights are set by hand.
        task: It fixes the model's inputs and outputs.
        size: `"small"` trains in minutes on a laptop, and `"paper"` is the published size.
        seed: Fixes the initial weights.
        **overrides: Any field of the configuration, such as `n_layers` or `attn_only`. Models
            with a bottleneck also have `known_latent` and `auxiliary_weight`, `gpt2` and `lstm`
            `auxiliary_weight` and `auxiliary_targets`, and `next_token` has `positions`.
    """
    check_name("model", kind, KINDS)
    check_task(task)
    architecture = KINDS[kind]
    check_name("size", size, architecture._sizes)
    for name, value in overrides.items():
        check_name(f"{kind} option", name, architecture._config_class.field_names())
        if name in LIMITS and isinstance(value, numbers.Integral):  # the rest is the config's job
            check_count(name, max(int(value), 1), at_most=LIMITS[name])
    config_class = architecture._config_class
    fields = config_class.fill_in(task, architecture._sizes[size], {"seed": seed, **overrides})
    cfg = config_class(**fields)
    n_weights = _count_weights(kind, cfg, task)
    check_memory(
        f"This {kind} model, with about {n_weights:,} weights,",
        n_weights * torch.float32.itemsize,
        "Make it narrower, or give it fewer layers.",
    )
    with usual_defaults():
        model = architecture(cfg, task)
    return model.to(wanted_dtype())


def _count_weights(kind: str, cfg: ModelConfig, task: Task) -> int:
    """Those of the large matrices, before any is made."""
    d_model, d_predictor = cfg.d_model, getattr(cfg, "d_predictor", 0)
    block = 4 * d_model * cfg.n_heads * cfg.d_head + (not cfg.attn_only) * 2 * d_model * cfg.d_mlp
    layer = 8 * d_model**2 if kind == LSTMModel.kind else block
    depth = getattr(cfg, "predictor_layers", 0)
    mlp_predictor = d_predictor * (2 * d_model + (depth - 1) * d_predictor)
    predictor: int = mlp_predictor or depth * block
    n_embedded: int = task.x.width + 2 * task.y.width + getattr(cfg, "n_ctx", 0)
    return cfg.n_layers * layer + predictor + n_embedded * d_model


def restore_model(
    path: PathLike,
    record: Mapping[str, Any],
    weights: storage.Tensors,
    task: Task | None,
    *,
    accept_old: bool = False,
) -> HookedModel:
    """The model of `HookedModel._describe`, with these weights. `path` is for error messages."""
    if record.get("kind") == "wrapped":
        raise ValueError(
            f"{path} holds the weights of a wrapped model, which a file cannot rebuild. Wrap the "
            "model and make the same call of train again, which returns the saved run."
        )
    with storage.interpreting(path):
        kind, saved_task = str(record["kind"]), TaskRecord(**record["task"])
        x, y = variable_from_json(record["x"]), variable_from_json(record["y"])
    if kind not in KINDS:
        raise storage.FormatError(
            f"{path} holds a {kind!r} model, which this release lacks. Upgrade factorlens."
        )
    changes = [] if task is None else differences(saved_task, check_task(task))
    task = rebuild_task(saved_task, weights) if task is None else task
    if (task.x, task.y) != (x, y):
        raise ValueError(
            f"The model in {path} maps {x} to {y}, but {task} maps {task.x} to {task.y}."
        )
    if changes and not accept_old:
        raise ValueError(
            f"The model in {path} was saved with another task: {'; '.join(changes)}. Its inputs "
            "may mean something else, and its test data may not be held out. Pass the task that it "
            "was saved with, or accept_old=True to give it this one."
        )
    if has_unchecked_files(saved_task, task) and not accept_old:
        warnings.warn(
            f"An earlier release saved the model in {path} without its task's data. If the task's "
            "files have been edited since, its inputs are numbered wrongly. Save it again to keep "
            "the data with it.",
            stacklevel=3,
        )
    task = with_fitted(task, weights)
    weights = {name: each for name, each in weights.items() if not name.startswith(TASK_TENSORS)}
    with storage.interpreting(path), usual_defaults():
        model = KINDS[kind](KINDS[kind]._config_class(**record["config"]), task)
        model.to(weights["embed.W_E"].dtype).load_state_dict(weights)
    return model


FOLDER = Path(__file__).resolve().parent.parent / "trained"


def list_models() -> pd.DataFrame:
    """The trained models that `load` opens by name, with no download: a row for each name.

    The columns are its `kind` and `task`; its `score` in `metric`, beside the `context_free` and
    `reference` scores; the `split`, `n_episodes` and `seed` with which `evaluate` measured those;
    and the `command` that trained it, in a clone of the repository.
    """
    records = {name: json.loads((FOLDER / f"{name}.json").read_bytes()) for name in _names()}
    return pd.DataFrame.from_dict(records, orient="index").rename_axis("name")


def find_folder(path: PathLike) -> PathLike:
    """The folder of a shipped model's name. A `Path`, or a string with a slash, is never a name."""
    if not isinstance(path, str) or Path(path).name != path or path.startswith("~"):
        return path
    if path not in _names():
        if not Path(path).exists():
            raise FileNotFoundError(
                f"{path} is not a folder. Pass the folder that was given to save() or to "
                f"train(out=), or a shipped model's name. {unknown_name('model', path, _names())}"
            )
        return path
    if Path(path).is_dir():
        raise ValueError(
            f"{path!r} is both a shipped model and a folder here. Load './{path}' for yours, "
            f"or {str(FOLDER / path)!r} for the shipped one."
        )
    return FOLDER / path


def _names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.json"))
