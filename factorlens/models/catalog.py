"""Models by name, new or from a saved folder."""

import warnings
from collections.abc import Mapping
from typing import Any

from factorlens.core import storage
from factorlens.core.checks import check_count, check_name
from factorlens.core.lengths import length_range
from factorlens.core.registry import TaskRecord, differences, rebuild_task
from factorlens.core.task import Task, check_task
from factorlens.core.variables import variable_from_json
from factorlens.models.base import HookedModel
from factorlens.models.explicit import ExplicitMLPModel, ExplicitTransformerModel
from factorlens.models.gpt2 import GPT2Model
from factorlens.models.implicit import ImplicitModel
from factorlens.models.known_decoder import KnownDecoderModel

KINDS: dict[str, type[HookedModel]] = {
    model.kind: model
    for model in (
        ImplicitModel,
        ExplicitMLPModel,
        ExplicitTransformerModel,
        KnownDecoderModel,
        GPT2Model,
    )
}


def make_model(
    kind: str, task: Task, *, size: str = "small", seed: int = 0, **overrides: Any
) -> HookedModel:
    """Build an untrained model for a task, on the CPU and in eval mode.

    Args:
        kind: `"implicit"`, `"explicit_mlp"`, `"explicit_transformer"`, `"known_decoder"` or
            `"gpt2"`.
        task: It fixes the model's inputs and outputs.
        size: `"small"` trains in minutes on a laptop, and `"paper"` is the published size.
        seed: Fixes the initial weights.
        **overrides: Any field of the configuration, such as `n_layers` or `attn_only`. Models
            with a bottleneck also have `known_latent` and `auxiliary_weight`.
    """
    check_name("model", kind, KINDS)
    check_task(task)
    architecture = KINDS[kind]
    check_name("size", size, architecture.sizes)
    for name in overrides:
        check_name(f"{kind} option", name, architecture.config_class.field_names())
    preset = architecture.sizes[size]
    fields = {**preset, "seed": seed, **overrides}
    d_model, n_heads = (check_count(name, fields[name]) for name in ("d_model", "n_heads"))
    if "d_head" not in fields and d_model % n_heads:
        raise ValueError(
            f"d_model={d_model} is not a multiple of n_heads={n_heads}. Change one, or set d_head."
        )
    fields.setdefault("d_head", d_model // n_heads)
    fields["d_mlp"] = overrides.get("d_mlp", d_model * preset["d_mlp"] // preset["d_model"])
    if architecture.causal and fields.get("max_context") is None:
        fields["max_context"] = length_range(task.n_context).longest
    return architecture(architecture.config_class(**fields), task)


def load_model(path: storage.PathLike, task: Task | None = None) -> HookedModel:
    return restore_model(path, *storage.load(path, "model"), task)


def restore_model(
    path: storage.PathLike, record: Mapping[str, Any], weights: storage.Tensors, task: Task | None
) -> HookedModel:
    """The model of `HookedModel.describe`, with these weights. `path` is for error messages."""
    with storage.interpreting(path):
        kind, saved_task = str(record["kind"]), TaskRecord(**record["task"])
        x, y = variable_from_json(record["x"]), variable_from_json(record["y"])
    if kind not in KINDS:
        raise storage.FormatError(
            f"{path} holds a {kind!r} model, which this release lacks. Upgrade factorlens."
        )
    changes = [] if task is None else differences(saved_task, check_task(task))
    task = rebuild_task(saved_task) if task is None else task
    if (task.x, task.y) != (x, y):
        raise ValueError(
            f"The model in {path} maps {x} to {y}, but {task} maps {task.x} to {task.y}."
        )
    if changes:
        warnings.warn(
            f"The model in {path} was saved with another task: {'; '.join(changes)}. Its test "
            "data may not be held out any more.",
            stacklevel=4,
        )
    with storage.interpreting(path):
        model = KINDS[kind](KINDS[kind].config_class(**record["config"]), task)
        model.to(weights["embed.W_E"].dtype).load_state_dict(weights)
    return model
