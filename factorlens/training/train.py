"""Training a model on a task."""

import math
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from factorlens.core.checks import check_count, check_memory, check_name, listed
from factorlens.core.definition import TrainingSettings
from factorlens.core.episodes import (
    MOST_EXAMPLES,
    ContextLength,
    Curriculum,
    Episodes,
    LengthRange,
    length_range,
)
from factorlens.core.progress import new_bar
from factorlens.core.storage import PathLike
from factorlens.core.task import Task, check_task
from factorlens.models import kept_hooks
from factorlens.models.native.model import HookedModel
from factorlens.models.wrapped.model import WrappedModel
from factorlens.training.batches import Batches
from factorlens.training.checkpoints import RunFolder, defaults_of
from factorlens.training.digests import bound_hooks
from factorlens.training.loop import Loop, hidden_matrices
from factorlens.training.run import Callback, Run, Snapshots, history_table, run_callbacks
from factorlens.training.shortfall import warn_of_shortfall
from factorlens.training.training_pass import TrainingPass
from factorlens.training.wrapped import TrainedModel, Trainee, WrappedWeights

_LARGEST_BATCH = 2**16
_LARGEST_SET = 10**9
_MOST_SNAPSHOTS = 100_000
_LONGEST_CURRICULUM = 10**7  # it is worked out before the first step


@torch.inference_mode(False)
def train(
    model: HookedModel | WrappedModel,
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
    compile: bool | None = None,
    callbacks: Iterable[Callback] = (),
    hooks: kept_hooks.Hooks | None = None,
    keep: int | Iterable[int] | None = None,
    out: PathLike | None = None,
    checkpoint_every: int = 250,
    overwrite: bool = False,
    accept_old: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a model in place. It ends up on the training device, in eval mode.

    It warns if the model ends far from the task's reference while its loss is still falling.

    Args:
        model: From `make_model`, `load` or `wrap`. A wrapped one trains with its dropout on.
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
        device: By default CUDA, MPS or the CPU, whichever is found first. A wrapped model stays
            where it is.
        precision: `"fp32"`, `"tf32"`, `"bf16"`, or `"auto"` for bfloat16 where the hardware has it
            and the task allows it, and otherwise TF32 on CUDA. The weights keep their own.
        compile: By default, steps on CUDA are replayed as CUDA graphs, and the blocks are compiled
            if the run is long enough to repay it. `True` compiles them on any device, and `False`
            means plain steps. A wrapped model's steps are always plain.
        callbacks: Functions of a `Progress`, called before the first update and after each. One
            may return a dict of numbers, which join the history.
        hooks: TransformerLens hooks, as `(name, function)` or `(name, function, range of steps)`.
            The steps count updates from 0. A function can read `hook.episodes` and `hook.model`.
            The trained model and each snapshot keep those of their last update.
        keep: Keep snapshots at these steps, or every so many steps. Step 0 and the last step are
            always among them. A wrapped model's are loaded into its untrained copies.
        out: A folder for checkpoints and snapshots. Making the same call again resumes from it.
            Callbacks that only observe may then be added or left out.
        checkpoint_every: Steps between checkpoints.
        overwrite: Replace whatever run `out` holds, starting from the model's present weights.
        accept_old: Load or resume the run in `out` even if other code or data made it, or an
            earlier release. Other settings or starting weights are still refused.
        progress: Show a progress bar.
        **settings: Any field of `TrainingSettings`, such as `lr` or `batch_size`.

    Raises:
        FloatingPointError: The loss or its gradient is not finite. That update is not made.
            On CUDA this may be raised up to 50 steps late, with no update in between.
        FileExistsError: `out` holds a different run, or one of other code or data.
        BlockingIOError: Another call is training into `out`.
        OSError: `out` is full or read-only.
    """
    _check_pairing(model, task)
    check_count("checkpoint_every", checkpoint_every)
    if not isinstance(compile, bool | None):
        raise TypeError(f"compile must be True, False or None, got {compile!r}.")
    path = None if out is None else Path(out).expanduser()
    defaults, queries, had_precision = defaults_of(task, None if overwrite else path, accept_old)
    resolved = _resolve_settings(defaults, settings, steps, episodes, epochs)
    kept = _snapshot_steps(keep, resolved.steps)
    if isinstance(model, WrappedModel):
        wrapped = _weights_of(model, device, resolved, compile, has_snapshots=bool(kept))
        trainee: Trainee = wrapped
        device, queries, snapshots = model.device, 1, Snapshots(task, path, wrapped)
    else:
        trainee, device, snapshots = model, pick_device(device), Snapshots(task, path)
        queries = 1 if model.causal else queries
    given = _resolve_hooks(model, hooks, resolved.steps, has_snapshots=bool(kept))
    snapshots._hooks = [hook[:3] for hook in given] or None
    lengths, n_query = _resolve_lengths(task, resolved.steps, episodes, n_context, n_query)
    queries = n_query or queries
    batches = Batches(task, episodes, resolved.batch_size, lengths, queries, seed, device)
    for length in batches.range_ends:
        trainee._check_context(length)
    precision = _pick_precision(precision, device, task, had_precision)
    _check_memory(trainee, batches, precision, n_snapshots=0 if path else len(kept))

    # The blocks have no dropout or batch statistics, so eval mode trains them the same.
    training_pass = TrainingPass(trainee.to(device).eval(), batches, precision)
    loop = Loop(trainee, training_pass.loss_at, resolved)
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    metrics: list[dict[str, Any]] = []
    folder = path and RunFolder(path, trainee, loop, batches, precision, callbacks, metrics, given)
    if folder:
        callbacks = [partial(folder.call, number) for number in range(len(callbacks))]
    finished: int | None = None  # the last step whose callbacks ran and whose files are written

    def finish_step() -> None:
        nonlocal finished
        if returned := run_callbacks(callbacks, model, loop):
            metrics.append({"step": loop.step, **returned})
        if callbacks and loop.step < resolved.steps:
            training_pass.follow_model(loop)
        if loop.step in kept:
            loop.catch_up()
            snapshots.add(loop.step, trainee)
        # Last, so that whatever a checkpoint counts as done has been written.
        if folder and (loop.step % checkpoint_every == 0 or loop.step == resolved.steps):
            folder.save()
        finished = loop.step

    def may_stop(presses: int) -> bool:
        """A second Ctrl-C does not wait for the callbacks."""
        return not loop.is_updating and (finished == loop.step or presses > 1)

    claim = folder.claimed(kept, overwrite, accept_old) if folder else nullcontext()
    with _held_interrupts(may_stop) as presses, claim, closing(training_pass):
        model.task = task
        if lost := sorted(step for step in kept - {*snapshots} if 0 < loop.step >= step):
            warnings.warn(f"{path} is past steps {lost}, and did not keep them.", stacklevel=3)
        kept_hooks.put_on(model, given, loop.step)
        training_pass.choose(compile, loop)
        if loop.step == 0:
            finish_step()
        finished = first = loop.step
        label = f"Training {trainee.kind}"
        with new_bar(range(resolved.steps), label, progress, initial=first) as bar:
            try:
                while loop.step < resolved.steps:
                    if presses:
                        raise KeyboardInterrupt
                    idle = kept_hooks.put_on(model, given, loop.step + 1) if given else None
                    training_pass.update(loop)
                    if idle:
                        raise ValueError(f"{min(idle)} did not run. Is it ablated or switched off?")
                    finish_step()
                    if loop.losses_read:
                        bar.set_postfix_str(f"loss {loop.losses_read[-1]:.4g}", refresh=False)
                    bar.update()
            except BaseException as error:
                if given:  # they may be those of an update that was not made
                    kept_hooks.put_on(model, given, loop.step)
                if isinstance(error, KeyboardInterrupt) and folder and may_stop(presses=1):
                    folder.save()
                raise
    trainee.eval()
    if first < resolved.steps:
        warn_of_shortfall(trainee, batches, loop.losses)
    history = history_table(loop.losses, metrics, resolved)
    last_hooks = folder.last_hooks if folder else kept_hooks.places(model)
    return Run(model, history, snapshots, resolved, precision, last_hooks)


@contextmanager
def _held_interrupts(may_stop: Callable[[int], bool]) -> Iterator[list[int]]:
    """It gives the presses of Ctrl-C, which raise only if `may_stop` says so, or at its end."""
    presses: list[int] = []

    def handle(number: int, frame: object) -> None:
        presses.append(number)
        if may_stop(len(presses)):
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handle)  # a program's own handler is left alone
    try:
        yield presses
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if presses:
        raise KeyboardInterrupt


def _check_pairing(model: HookedModel | WrappedModel, task: Task) -> None:
    if not isinstance(model, HookedModel | WrappedModel):
        raise TypeError(
            f"train needs a model from make_model or load, got {type(model).__name__}. Pass a "
            "TransformerLens model through fl.wrap first."
        )
    check_task(task)
    if (task.x, task.y) != (model.task.x, model.task.y):
        raise ValueError(
            f"The model maps {model.task.x} to {model.task.y}, but {task} maps {task.x} to "
            f"{task.y}. Make the model for this task."
        )
    if isinstance(model, HookedModel):
        model._check_latents(task)
    model._check_task(task)


def _resolve_hooks(
    model: TrainedModel, hooks: kept_hooks.Hooks | None, steps: int, *, has_snapshots: bool
) -> list[kept_hooks.Hook]:
    if hooks is None and kept_hooks.handles(model):
        raise ValueError("The model has the hooks of an earlier run. Pass them again, or hooks=[].")
    given = bound_hooks(model, hooks or (), has_snapshots=has_snapshots)
    for name, _, at, _ in given:
        if not 0 <= at.start < min(at.stop, steps) or at.step < 0:
            raise ValueError(f"The hook at {name} needs a rising range that starts below {steps}.")
    return [
        h._replace(steps=range(steps)[h.steps.start : h.steps.stop : h.steps.step]) for h in given
    ]


def _weights_of(
    model: WrappedModel,
    device: torch.device | str | None,
    settings: TrainingSettings,
    compile: bool | None,
    *,
    has_snapshots: bool,
) -> WrappedWeights:
    if compile:
        raise ValueError("A wrapped model cannot be compiled by train. Leave compile= out.")
    if device is not None:
        model.model.to(pick_device(device))
    weights = WrappedWeights(model)
    if not list(weights.parameters()):
        raise ValueError(f"{type(model.model).__name__} has no parameters to train.")
    if settings.optimizer == "muon" and not hidden_matrices(weights):
        raise ValueError(
            "Muon finds the hidden matrices in a bridge's blocks, or by names such as W_Q, and "
            "this model has neither. Use optimizer='adamw'."
        )
    if has_snapshots:
        weights.copy_with(weights.state_dict())  # to fail before the run, and not after it
    return weights


def _resolve_settings(
    defaults: TrainingSettings,
    overrides: Mapping[str, Any],
    steps: int | None,
    episodes: int | Episodes | None,
    epochs: int | None,
) -> TrainingSettings:
    for name in overrides:
        check_name("training option", name, [item.name for item in fields(TrainingSettings)])
    settings = replace(defaults, **overrides)
    size = len(episodes) if isinstance(episodes, Episodes) else episodes
    if size is not None:
        check_count("episodes", size, at_most=_LARGEST_SET)
    if epochs is not None:
        if size is None or steps is not None:
            raise ValueError("epochs= needs a fixed set in episodes=, and replaces steps=.")
        steps = check_count("epochs", epochs) * math.ceil(size / settings.batch_size)
    return settings if steps is None else replace(settings, steps=steps)


def _resolve_lengths(
    task: Task,
    steps: int,
    episodes: int | Episodes | None,
    n_context: ContextLength | Curriculum | None,
    n_query: int | None,
) -> tuple[LengthRange | list[LengthRange], int | None]:
    if isinstance(episodes, Episodes):
        if n_context is not None or n_query is not None:
            raise ValueError("Given episodes have their own n_context and n_query. Leave both out.")
        task.x.check_values("episodes.x", episodes.x)
        task.y.check_values("episodes.y", episodes.y)
        n_context, n_query = episodes.n_context, episodes.n_query
    if n_query is not None:
        n_query = check_count("n_query", n_query, at_most=MOST_EXAMPLES)
    if callable(n_context):
        check_count("With a curriculum, steps", steps, at_most=_LONGEST_CURRICULUM)
        return [length_range(n_context(step)) for step in range(steps)], n_query
    return length_range(task.n_context if n_context is None else n_context), n_query


def pick_device(device: torch.device | str | None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if device is None:
        return torch.device(next((name for name, found in present.items() if found), "cpu"))
    device = torch.device(device)
    if not present.get(device.type, True):
        raise ValueError(f"This machine has no {device.type} device. Leave device= out.")
    return device


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so it does not count."""
    if device.type == "cuda":
        return torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")  # private, so optional
    return device.type == "cpu" and any(getattr(torch.cpu, name, bool)() for name in checks)


def _pick_precision(asked: str, device: torch.device, task: Task, had: str | None) -> str:
    check_name("precision", asked, ("auto", "fp32", "tf32", "bf16"))
    if asked != "auto":
        return asked
    if task.allows_bf16 and has_native_bf16(device):
        return "bf16"
    if had in ("fp32", "tf32"):  # such a run may move between a CPU and CUDA
        return had
    return "tf32" if device.type == "cuda" else "fp32"


def _check_memory(model: Trainee, batches: Batches, precision: str, n_snapshots: int) -> None:
    """The estimates are low, so that nothing that fits is refused."""
    longest = batches.range_ends[-1]
    weights = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    an_example = _numbers_an_example(model) if isinstance(model, HookedModel) else 0
    n_numbers = batches.largest_size * longest * an_example
    check_memory(
        f"A step on {batches.largest_size:,} episodes of {longest:,} examples",
        2 * weights + n_numbers * (2 if precision == "bf16" else 4),
        "Lower batch_size or n_context, or train a smaller model.",
        batches.device,
    )
    check_count("batch_size", batches.largest_size, at_most=_LARGEST_BATCH)
    fix = "Keep fewer, or pass out= to keep them on disk."
    check_memory(f"Keeping {n_snapshots:,} snapshots", n_snapshots * weights, fix)


def _numbers_an_example(model: HookedModel) -> int:
    cfg = model.cfg
    # The last block may compute little more than keys and values.
    n_whole_blocks = max(0, cfg.n_layers - (not model.causal))
    a_token = 2 * cfg.d_model + n_whole_blocks * (6 * cfg.d_model + (not cfg.attn_only) * cfg.d_mlp)
    return a_token * (1 + model._tokenizer.interleaved)


def _snapshot_steps(keep: int | Iterable[int] | None, steps: int) -> set[int]:
    if keep is None:
        return set()
    if not isinstance(keep, Iterable):
        keep = range(0, steps, check_count("keep", keep))
    given = listed("keep", keep, at_most=_MOST_SNAPSHOTS)
    chosen = {check_count("A step in keep", step, at_least=0) for step in given} | {0, steps}
    if max(chosen) > steps:
        raise ValueError(f"keep asks for step {max(chosen)}, but the run has {steps} steps.")
    return chosen
