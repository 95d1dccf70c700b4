"""Training a model on a task."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from factorlens.core.checks import check_count, check_name
from factorlens.core.episodes import Episodes
from factorlens.core.lengths import ContextLength, Curriculum, LengthRange, length_range
from factorlens.core.settings import TrainingSettings
from factorlens.core.storage import PathLike
from factorlens.core.task import Task, check_task
from factorlens.models.base import HookedModel
from factorlens.training.batches import Batches
from factorlens.training.checkpoints import Checkpoints
from factorlens.training.hardware import pick_device, pick_precision
from factorlens.training.loop import Loop
from factorlens.training.run import HISTORY_COLUMNS, Run, Snapshots, history_table


@dataclass(frozen=True)
class Progress:
    """What a callback receives.

    Attributes:
        step: The number of updates made: 0 before the first.
        steps: The number that the run will make.
        loss: The latest batch's loss, or `None` at step 0.
        model: The model being trained, in eval mode.
        task: The task it is trained on.
        metrics: What the callbacks before this one in the list returned at this step.
    """

    step: int
    steps: int
    loss: float | None
    model: HookedModel
    task: Task
    metrics: Mapping[str, float] = field(default_factory=dict)


Callback = Callable[[Progress], Mapping[str, SupportsFloat] | None]


@torch.inference_mode(False)
def train(
    model: HookedModel,
    task: Task,
    *,
    steps: int | None = None,
    seed: int = 0,
    n_context: ContextLength | Curriculum | None = None,
    n_query: int | None = None,
    episodes: int | Episodes | None = None,
    epochs: int | None = None,
    device: torch.device | str | None = None,
    precision: str = "auto",
    callbacks: Iterable[Callback] = (),
    keep: int | Iterable[int] | None = None,
    out: PathLike | None = None,
    checkpoint_every: int = 250,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a model in place. It ends up on the training device, in eval mode.

    Args:
        model: From `make_model` or `load`.
        task: Gives the episodes, the loss and the default settings. It becomes `model.task`.
        steps: The number of updates. By default, the task's.
        seed: Fixes the episodes and their order.
        n_context: A length, or a range from which each step draws one. By default, the task's.
            For a curriculum, a function from the step, counted from 0, to either.
        n_query: Queries an episode. By default one for a causal model, which learns from every
            context example too, and otherwise the task's `training_queries`.
        episodes: A fixed set to go over in epochs, or the size of one to draw. Without it,
            every step has fresh episodes.
        epochs: Passes over the fixed set, in place of `steps`.
        device: By default CUDA, MPS or the CPU, whichever is found first.
        precision: `"fp32"`, `"bf16"`, or `"auto"` for bfloat16 where the hardware has it and the
            task allows it. The weights keep their own precision.
        callbacks: Functions of a `Progress`, called before the first update and after each. One
            may return a dict of numbers, which join the history.
        keep: Keep snapshots at these steps, or every so many steps. Step 0 and the last step are
            always among them.
        out: A folder for checkpoints and snapshots. Making the same call again resumes from it.
        checkpoint_every: Steps between checkpoints.
        overwrite: Replace whatever run `out` holds, starting from the model's present weights.
        progress: Show a progress bar.
        **settings: Any field of `TrainingSettings`, such as `lr` or `batch_size`.

    Raises:
        FloatingPointError: The loss or its gradient is not finite. That update is not made.
        FileExistsError: `out` holds a different run.
    """
    _check_pairing(model, task)
    resolved = _resolve_settings(task, settings, steps, episodes, epochs)
    batches = _plan_batches(model, task, resolved, episodes, n_context, n_query, seed)
    snapshot_steps = _snapshot_steps(keep, resolved.steps)
    check_count("checkpoint_every", checkpoint_every)
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    chosen_device = pick_device(device)
    precision = pick_precision(precision, chosen_device, task_allows_bf16=task.allows_bf16)

    def loss_at(step: int) -> Float[Tensor, ""]:
        batch = batches.at(step, chosen_device)
        with torch.autocast(chosen_device.type, torch.bfloat16, enabled=precision == "bf16"):
            predictions, auxiliary_loss = model._training_pass(batch)
        return task.loss(predictions.to(model.cfg.dtype), batch) + auxiliary_loss

    # The blocks have no dropout or batch statistics, so eval mode trains them the same.
    loop = Loop(model.to(chosen_device).eval(), loss_at, resolved)
    folder = None if out is None else Path(out).expanduser()
    checkpoints = folder and Checkpoints(folder, model, loop, batches, precision)
    metrics = checkpoints.open(overwrite=overwrite) if checkpoints else []
    snapshots = Snapshots(task, folder)
    model.task = task
    if lost := sorted(step for step in snapshot_steps - set(snapshots) if 0 < loop.step >= step):
        warnings.warn(f"{folder} is past steps {lost}, and did not keep them.", stacklevel=3)

    def finish_step(step: int) -> None:
        state = Progress(step, resolved.steps, loop.losses[-1] if step else None, model, task)
        if returned := _run_callbacks(callbacks, state):
            metrics.append({"step": step, **returned})
        if step in snapshot_steps:
            snapshots.add(step, model)
        # Last, so that whatever a checkpoint counts as done has been written.
        if checkpoints and (step % checkpoint_every == 0 or step == resolved.steps):
            checkpoints.save(metrics)

    if loop.step == 0:
        metrics.clear()
        if checkpoints:
            checkpoints.save(metrics)  # claim the folder before any snapshot is in it
        finish_step(0)
    with tqdm(
        desc=f"Training {model.kind}", total=resolved.steps, initial=loop.step, disable=not progress
    ) as bar:
        for step in loop.updates():
            finish_step(step)
            bar.set_postfix_str(f"loss {loop.losses[-1]:.4g}", refresh=False)
            bar.update()
    history = history_table(loop.losses, metrics, resolved)
    return Run(model.eval(), history, snapshots, resolved, precision)


def _check_pairing(model: HookedModel, task: Task) -> None:
    if not isinstance(model, HookedModel):
        raise TypeError(f"train needs a model from make_model or load, got {type(model).__name__}.")
    check_task(task)
    if (task.x, task.y) != (model.task.x, model.task.y):
        raise ValueError(
            f"The model maps {model.task.x} to {model.task.y}, but {task} maps {task.x} to "
            f"{task.y}. Make the model for this task."
        )
    model._check_latents(task)


def _resolve_settings(
    task: Task,
    overrides: Mapping[str, Any],
    steps: int | None,
    episodes: int | Episodes | None,
    epochs: int | None,
) -> TrainingSettings:
    for name in overrides:
        check_name("training option", name, [item.name for item in fields(TrainingSettings)])
    settings = replace(task.training, **overrides)
    if episodes is not None:
        size = check_count(
            "episodes", len(episodes) if isinstance(episodes, Episodes) else episodes
        )
    if epochs is not None:
        if episodes is None or steps is not None:
            raise ValueError(
                "epochs= needs a fixed set in episodes=, and takes the place of steps=."
            )
        steps = check_count("epochs", epochs) * math.ceil(size / settings.batch_size)
    return settings if steps is None else replace(settings, steps=steps)


def _plan_batches(
    model: HookedModel,
    task: Task,
    settings: TrainingSettings,
    episodes: int | Episodes | None,
    n_context: ContextLength | Curriculum | None,
    n_query: int | None,
    seed: int,
) -> Batches:
    if isinstance(episodes, Episodes):
        if n_context is not None or n_query is not None:
            raise ValueError("Given episodes have their own n_context and n_query. Leave both out.")
        task.x.check_values("episodes.x", episodes.x)
        task.y.check_values("episodes.y", episodes.y)
        n_context, n_query = episodes.n_context, episodes.n_query
    lengths: LengthRange | list[LengthRange]
    if callable(n_context):
        lengths = [length_range(n_context(step)) for step in range(settings.steps)]
    else:
        lengths = length_range(task.n_context if n_context is None else n_context)
    for length in torch.tensor(lengths).unique().tolist():
        model.check_context(length)
    if n_query is not None:
        check_count("n_query", n_query)
    else:
        n_query = 1 if model.causal else task.training_queries
    return Batches(task, episodes, settings.batch_size, lengths, n_query, seed)


def _snapshot_steps(keep: int | Iterable[int] | None, steps: int) -> set[int]:
    if keep is None:
        return set()
    if not isinstance(keep, Iterable):
        keep = range(0, steps, check_count("keep", keep))
    chosen = {check_count("A step in keep", step, at_least=0) for step in keep} | {0, steps}
    if max(chosen) > steps:
        raise ValueError(f"keep asks for step {max(chosen)}, but the run has {steps} steps.")
    return chosen


def _run_callbacks(callbacks: Iterable[Callback], state: Progress) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for callback in callbacks:
        returned = callback(replace(state, metrics=dict(metrics)))
        if not isinstance(returned, Mapping | None):
            raise TypeError(f"A callback returned {returned!r}. Return a dict of numbers, or None.")
        for name, value in (returned or {}).items():
            if name in HISTORY_COLUMNS:
                raise ValueError(f"A callback returned {name!r}, which the history has. Rename it.")
            metrics[name] = float(value)
    return metrics
