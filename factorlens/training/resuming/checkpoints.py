"""Telling one run from another, and saving and resuming it."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from factorlens.core import storage
from factorlens.core.definition import TrainingSettings
from factorlens.core.episodes import Episodes, LengthRange
from factorlens.core.registry import TaskRecord, describe_task, differences, task_tensors
from factorlens.core.task import Task
from factorlens.models.fingerprints import weights_of
from factorlens.models.wrapped.foreign import all_modules
from factorlens.models.wrapped.model import WrappedModel
from factorlens.training.batches import Batches
from factorlens.training.callbacks import Callback, Progress
from factorlens.training.loop import Loop
from factorlens.training.resuming import accepting
from factorlens.training.resuming.code import may_change_a_model, may_stop
from factorlens.training.resuming.contents import CallbackContents, Contents, architecture, hooks
from factorlens.training.resuming.files import Inputs, changed_files, project_folder
from factorlens.training.resuming.folder import RunFolder
from factorlens.training.wrapped import Trainee, as_given

_SIGNATURE_STEPS = 48

# An interrupted model has moved on from its initial weights, but still belongs to its run.
_run_of_model: WeakKeyDictionary[object, tuple[Path, str, str]] = WeakKeyDictionary()


def defaults_of(
    task: Task, folder: Path | None, *, accept_old: bool
) -> tuple[TrainingSettings, int | None]:
    """The task's settings and queries, or those of an earlier release's run that is accepted."""
    with accepting.accepting(accept_old), suppress(OSError, storage.FormatError):
        if folder and accepting.is_accepting():
            record = storage.load(folder, "run").record
            with storage.interpreting(folder):
                if record.get("contents") is None:
                    saved, n_query = (record["identity"][n] for n in ("settings", "n_query"))
                    return TrainingSettings(**saved | {"betas": tuple(saved["betas"])}), n_query
    return task.training, task.training_queries


class Checkpoints:
    def __init__(
        self,
        folder: RunFolder,
        model: Trainee,
        loop: Loop,
        batches: Batches,
        precision: str,
        callbacks: Sequence[Callback],
    ) -> None:
        self._claimed, self.folder, self.model, self.loop = folder, folder.path, model, loop
        self._start = model.fingerprint()
        self._identity = {**_identity(model, loop, batches), "precision": precision}
        self._batches = batches
        self._data_signature = _data_signature(batches, loop.settings.steps)
        self._fixed_set = _fixed_set(batches) if batches.redraws_a_fixed_set else None
        self._task_tensors = task_tensors(batches.task)
        self._callbacks = callbacks
        contents, observers = _contents(model, batches, callbacks)
        self._parts: Mapping[str, str] | None = contents.parts
        self._observers = accepting.before_use(observers, self.folder)
        self._measured_by: set[str] = set()  # the digests of those whose numbers the history has
        self._inputs = Inputs(self.folder, contents.files, project_folder())

    def open(
        self, snapshot_steps: set[int], *, overwrite: bool, accept_old: bool
    ) -> list[dict[str, Any]]:
        """Resume the folder's run if it is this one. Returns the callbacks' metrics so far."""
        is_used = (self.folder / storage.MANIFEST).is_file()
        with accepting.accepting(accept_old):
            metrics = self._resume() if is_used and not overwrite else []
        if self.loop.step == self.loop.settings.steps:
            return metrics
        self._claimed.hold(self._in_use())
        self._claimed.check_room(self._bytes_to_come(snapshot_steps))
        if is_used and overwrite:
            self._clear()
        if self.loop.step == 0:
            metrics = []  # the callbacks of step 0 run again
            self.save(metrics)  # claim the folder before any snapshot is in it
        return metrics

    def call(self, number: int, progress: Progress) -> Any:
        """Run this one of the callbacks, which may read any file."""
        self._inputs.notes_reads = False
        try:
            if returned := self._callbacks[number](progress):
                self._measured_by.add(self._observers[str(number)])
            return returned
        finally:
            self._inputs.notes_reads = True

    def save(self, metrics: list[dict[str, Any]]) -> None:
        record = {
            "identity": self._identity,
            "contents": self._parts and dict(self._parts),
            "files": self._inputs.record(),
            "callbacks": sorted(self._measured_by),
            "observers": sorted(self._observers.values()),
            "start": self._start,
            "data_signature": self._data_signature,
            "fixed_set": self._fixed_set,
            "metrics": metrics,
        }
        tensors = {**self.loop.state(), **self._task_tensors}
        storage.save(self.folder, "run", record, tensors, overwrite=True)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """It notes what the run itself changes, so that the same objects still belong to it."""
        try:
            with self._inputs.watching():
                yield
        finally:
            after, observers = _contents(self.model, self._batches, self._callbacks)
            accepting.note_use(self._observers, observers, self.folder)
            if self._parts:
                accepting.note_use(self._parts, after.parts, self.folder)
            now = self.folder.resolve(), self._start, self.model.fingerprint()
            _run_of_model[as_given(self.model)] = now

    def _bytes_to_come(self, snapshot_steps: set[int]) -> int:
        """A checkpoint is written beside the one before it, which a resumed run has already."""
        tensors = {**self.model.state_dict(), **self._task_tensors}
        snapshot = sum(tensor.nbytes for tensor in tensors.values())
        moments = 2 * sum(p.nbytes for p in self.model.parameters() if p.requires_grad)
        n_snapshots = sum(step > self.loop.step for step in snapshot_steps)
        return (1 if self.loop.step else 2) * (snapshot + moments) + n_snapshots * snapshot

    def _clear(self) -> None:
        # The manifest stays until it is replaced, so an interruption here still leaves a run.
        for manifest in self.folder.glob(f"snapshots/step-*/{storage.MANIFEST}"):
            shutil.rmtree(manifest.parent)

    def _resume(self) -> list[dict[str, Any]]:
        if (kind := storage.saved_kind(self.folder)) != "run":
            raise self._occupied(f"a saved {kind}, not a run")
        record, state = storage.load(self.folder, "run")
        self._parts = accepting.before_use(self._parts or {}, self.folder)
        with storage.interpreting(self.folder):
            saved_task = TaskRecord(**record["identity"]["model"]["task"])
            changes = list(_differences(record["identity"], self._identity))
            data = self._identity["model"]["task"]["data"]  # other data is among the doubts
            changes += differences(saved_task._replace(data=data), self._batches.task)
            start, signature, metrics = record["start"], record["data_signature"], record["metrics"]
            doubts = accepting.changed_parts(record.get("contents"), self._parts)
            doubts += changed_files(record.get("files", ()), self.folder)
            self._measured_by = {*record.get("callbacks", ())}
            before = {*record.get("observers", ())}
        now = {*self._observers.values()}
        if self._measured_by - now and now - before:  # it may be left out, but not replaced
            doubts.append("its history has the measurements of another callback")
        if not changes and not _are_close(signature, self._data_signature):
            doubts.insert(0, "the task draws other episodes")
        own_weights = self._start in (start, storage.checksum(storage.under(state, "weights/")))
        interrupted = _run_of_model.get(as_given(self.model)) == (
            self.folder.resolve(),
            start,
            self._start,
        )
        if not changes and not (own_weights or interrupted):
            changes.append("it started from other weights")
        if changes:
            raise self._occupied(f"a different run ({'; '.join(changes)})")
        if doubts:
            otherwise = "Choose another folder, pass overwrite=True to train again"
            accepting.accept_or_refuse(self.folder, "a run", doubts, otherwise)
            self._parts = None  # from here on, it is the run of neither call alone
        if record.get("fixed_set") and 0 < len(state.get("losses", ())) < self.loop.settings.steps:
            self._keep_fixed_set(record["fixed_set"])
        with storage.interpreting(self.folder):
            self.loop.restore(state)
        self._start = start
        return list(metrics)

    def _keep_fixed_set(self, saved: dict[str, Any]) -> None:
        """One seed gives other episodes on another device, and even on another model of GPU."""
        with storage.interpreting(self.folder):
            device, moments = saved["device"], saved["moments"]
        if device == "cpu":
            self._batches.drawn_on = torch.device("cpu")
        elif not _are_close(moments, _fixed_set(self._batches)["moments"]):
            raise FileExistsError(
                f"The run in {self.folder} drew its fixed set on a {device} device, and this "
                f"{self._batches.device.type} device draws another set from the same seed. Resume "
                "it on the hardware where it began, or pass overwrite=True to start again."
            )
        self._fixed_set = saved

    def _occupied(self, contents: str) -> FileExistsError:
        return FileExistsError(
            f"{self.folder} holds {contents}. Choose another folder, or pass overwrite=True to "
            "replace it."
        )


def _contents(
    model: Trainee, batches: Batches, callbacks: Sequence[Callback]
) -> tuple[Contents, dict[str, str]]:
    """All that decides the final weights but the first ones, and each callback's digest."""
    given = as_given(model)
    inner = given.model if isinstance(given, WrappedModel) else given
    own = [given, *all_modules(inner), *weights_of(all_modules(inner))]
    contents, digests = Contents(project_folder(), own), {}
    contents.add("the task", batches.task)
    contents.add("the set of episodes", batches.fixed)
    contents.add("the model's code or configuration", architecture(inner))
    contents.add("a hook", hooks(inner))
    if isinstance(given, WrappedModel):
        contents.add("what wrap was given, such as the template,", given._make_feed)
    acting = []
    for number, callback in enumerate(callbacks):
        reached = CallbackContents(project_folder(), own)
        digest = reached.digest(callback)
        if may_change_a_model(reached.codes):
            acting.append(digest)
            contents.files |= reached.files
        elif any(map(may_stop, reached.codes)):  # the step to stop at differs on resuming
            digest = reached.digest(reached.codes)
        digests[str(number)] = digest
    contents.add("a callback that may change the model", acting)
    return contents, digests


def _identity(model: Trainee, loop: Loop, batches: Batches) -> dict[str, Any]:
    """All that decides the final weights, apart from the hardware, as it reads back from JSON."""
    fixed: object = batches.fixed
    if isinstance(fixed, Episodes):
        fixed = storage.checksum({"x": fixed.x, "y": fixed.y})
    lengths: object = batches.lengths
    if not isinstance(lengths, LengthRange):
        checksum = storage.checksum({"lengths": torch.tensor(lengths, device="cpu")})
        lengths = f"curriculum {checksum[:16]}"
    identity = {
        "model": {**model._describe(), "task": describe_task(batches.task)},
        "settings": asdict(loop.settings),
        "seed": batches.seed,
        "n_context": lengths,
        "n_query": batches.n_query,
        "episodes": fixed,
        "ablation": model.ablation,
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
    }
    return dict(json.loads(storage.to_json(identity)))


def _data_signature(batches: Batches, steps: int) -> list[float]:
    """Moments of some batches. They show what no digest does, such as data from a server."""
    signature, on_cpu = [], replace(batches, device=torch.device("cpu"))
    for step in np.unique(np.linspace(0, steps - 1, _SIGNATURE_STEPS).astype(int)).tolist():
        signature += _moments(on_cpu.at(step))
    return signature


def _fixed_set(batches: Batches) -> dict[str, Any]:
    return {"device": batches.device.type, "moments": _moments(batches.at(0))}


def _moments(episodes: Episodes) -> list[float]:
    moments = []
    for values in (episodes.x, episodes.y):
        values = values.flatten().cpu().double().nan_to_num(0.0, 0.0, 0.0)
        moments += [float(values.abs().mean()), float(values[:16].sum())]
    return moments


def _are_close(saved: list[float], current: list[float]) -> bool:
    return np.allclose(saved, current, 1e-3, 1e-4)


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    for name in {**saved, **current}:
        before, now = saved.get(name), current.get(name)
        if name == "task":
            continue
        if isinstance(before, dict) and isinstance(now, dict):
            yield from _differences(before, now)
        elif before != now:
            yield f"{name} was {before}, and is now {now}"
