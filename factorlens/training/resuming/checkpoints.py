"""Telling one run from another, and saving and resuming it."""

import json
import shutil
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from factorlens.core import storage
from factorlens.core.episodes import Episodes
from factorlens.core.lengths import LengthRange
from factorlens.core.task.registry import describe_task, task_tensors
from factorlens.training.batches import Batches
from factorlens.training.loop import Loop
from factorlens.training.resuming.folder import RunFolder
from factorlens.training.wrapped import Trainee, as_given

_SIGNATURE_STEPS = 48

# An interrupted model has moved on from its initial weights, but still belongs to its run.
_run_of_model: WeakKeyDictionary[object, tuple[Path, str]] = WeakKeyDictionary()


class Checkpoints:
    def __init__(
        self, folder: RunFolder, model: Trainee, loop: Loop, batches: Batches, precision: str
    ) -> None:
        self._claimed, self.folder, self.model, self.loop = folder, folder.path, model, loop
        self._start = model.fingerprint()
        self._identity = {**_identity(model, loop, batches), "precision": precision}
        self._batches = batches
        self._data_signature = _data_signature(batches, loop.settings.steps)
        self._fixed_set = _fixed_set(batches) if batches.redraws_a_fixed_set else None
        self._task_tensors = task_tensors(batches.task)

    def open(self, snapshot_steps: set[int], *, overwrite: bool) -> list[dict[str, Any]]:
        """Resume the folder's run if it is this one. Returns the callbacks' metrics so far."""
        is_used = (self.folder / storage.MANIFEST).is_file()
        metrics = self._resume() if is_used and not overwrite else []
        if self.loop.step == self.loop.settings.steps:
            return metrics
        _run_of_model[as_given(self.model)] = self.folder.resolve(), self._start
        self._claimed.check_room(self._bytes_to_come(snapshot_steps))
        if is_used and overwrite:
            self._clear()
        if self.loop.step == 0:
            metrics = []  # the callbacks of step 0 run again
            self.save(metrics)  # claim the folder before any snapshot is in it
        return metrics

    def save(self, metrics: list[dict[str, Any]]) -> None:
        record = {
            "identity": self._identity,
            "start": self._start,
            "data_signature": self._data_signature,
            "fixed_set": self._fixed_set,
            "metrics": metrics,
        }
        tensors = {**self.loop.state(), **self._task_tensors}
        storage.save(self.folder, "run", record, tensors, overwrite=True)
        if self.loop.step == self.loop.settings.steps:
            _run_of_model.pop(as_given(self.model), None)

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
        with storage.interpreting(self.folder):
            changes = list(_differences(record["identity"], self._identity))
            start, signature, metrics = record["start"], record["data_signature"], record["metrics"]
        if not changes and not _are_close(signature, self._data_signature):
            changes.append("the task draws other episodes")
        own_weights = self._start in (start, storage.checksum(storage.under(state, "weights/")))
        interrupted = _run_of_model.get(as_given(self.model)) == (self.folder.resolve(), start)
        if not changes and not (own_weights or interrupted):
            changes.append("it started from other weights")
        if changes:
            raise self._occupied(f"a different run ({'; '.join(changes)})")
        if self._fixed_set and 0 < len(state.get("losses", ())) < self.loop.settings.steps:
            self._keep_fixed_set(record.get("fixed_set"))
        with storage.interpreting(self.folder):
            self.loop.restore(state)
        self._start = start
        return list(metrics)

    def _keep_fixed_set(self, saved: dict[str, Any] | None) -> None:
        """One seed gives other episodes on another device, and even on another model of GPU."""
        if saved is None:
            warnings.warn(
                f"Release 0.1.0 did not record where the run in {self.folder} drew its fixed set. "
                f"If that was not on {self._batches.device.type}, it now goes on with another set.",
                stacklevel=6,
            )
            return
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
    """Moments of some batches. They tell tasks apart whose options are code."""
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
        if isinstance(before, dict) and isinstance(now, dict):
            if name == "options":  # a task may gain one; the data's signature tells if it matters
                now = {option: value for option, value in now.items() if option in before}
            yield from _differences(before, now)
        elif before != now:
            yield f"{name} was {before}, and is now {now}"
