"""A run's folder: telling one run from another, and saving and resuming it."""

import errno
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from filelock import Timeout

from factorlens.core import storage
from factorlens.core.definition import TrainingSettings
from factorlens.core.episodes import Episodes, LengthRange
from factorlens.core.migrations import with_later_fields
from factorlens.core.registry import TaskRecord, describe_task, differences, task_tensors
from factorlens.core.task import Task
from factorlens.models import kept_hooks
from factorlens.models.wrapped.foreign import all_modules, weights_of
from factorlens.models.wrapped.model import WrappedModel
from factorlens.training import sources
from factorlens.training.batches import Batches
from factorlens.training.digests import CallbackContents, Contents, architecture, hooks_on
from factorlens.training.loop import Loop
from factorlens.training.run import Callback, Progress, saved_settings
from factorlens.training.wrapped import Trainee, WrappedWeights

_SIGNATURE_STEPS = 48
_LARGEST_TRIAL = 2**26  # bytes

# An interrupted model has moved on from its initial weights, but still belongs to its run.
_run_of_model: WeakKeyDictionary[object, tuple[Path, str, str]] = WeakKeyDictionary()


def defaults_of(
    task: Task, folder: Path | None, accept_old: bool
) -> tuple[TrainingSettings, int | None, str | None]:
    """The task's settings and queries, or an accepted old run's, and the saved run's precision."""
    with sources.accepting(accept_old), suppress(OSError, storage.FormatError):
        if folder:
            record = with_later_fields(storage.load(folder, "run").record)
            with storage.interpreting(folder):
                n_query, precision = record["identity"]["n_query"], record["identity"]["precision"]
                if record["contents"] is None and sources.is_accepting():
                    return saved_settings(record), n_query, precision
                return task.training, task.training_queries, precision
    return task.training, task.training_queries, None


@dataclass
class RunFolder:
    """It saves and restores the loop, and the `metrics` that the callbacks returned.

    A run with another *identity* is always refused. One with other *contents*, which are digests of
    its code and data, is a doubt that `accept_old` settles.
    """

    path: Path
    model: Trainee
    loop: Loop
    batches: Batches
    precision: str
    callbacks: Sequence[Callback]
    metrics: list[dict[str, Any]]
    hooks: Sequence[kept_hooks.Hook]

    def __post_init__(self) -> None:
        self._given = self.model.wrapped if isinstance(self.model, WrappedWeights) else self.model
        # Moments of some batches show what no digest does, such as data from a server.
        on_cpu = replace(self.batches, device=torch.device("cpu"))
        last = self.loop.settings.steps - 1
        steps = np.unique(np.linspace(0, last, _SIGNATURE_STEPS).astype(int))
        signature = [moment for step in steps.tolist() for moment in _moments(on_cpu.at(step))]
        contents, observers = self._contents()  # once the task has filled any caches
        self._observers = sources.before_use(observers, self.path)
        self._inputs = sources.Inputs(self.path, contents.files, sources.project_folder())
        self.last_hooks: list[str] = []  # the places of all that were on at the last checkpoint
        self._task_tensors = task_tensors(self.batches.task)
        self._record: dict[str, Any] = {
            "identity": self._identity(),
            "contents": contents.parts,
            "callbacks": [],  # the digests of those whose numbers the history has
            "observers": sorted(self._observers.values()),
            "start": self.model.fingerprint(),
            "data_signature": signature,
            "fixed_set": None,
            "metrics": self.metrics,
        }
        if not isinstance(self.batches.fixed, Episodes | None):  # it is drawn again every epoch
            device, moments = self.batches.device.type, _moments(self.batches.at(0))
            self._record["fixed_set"] = {"device": device, "moments": moments}

    @contextmanager
    def claimed(
        self, snapshot_steps: set[int], overwrite: bool, accept_old: bool
    ) -> Iterator[None]:
        """Resume the folder's run if it is this one, and keep other processes out meanwhile."""
        with ExitStack() as stack:
            refusal = None
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                (self.path / "run.lock").touch()  # filelock may take a refusal for a rival
                stack.enter_context(storage.lock(self.path / "run.lock", timeout=0))
            except OSError as error:  # a finished run can still be read
                refusal = error
            if (is_used := (self.path / storage.MANIFEST).is_file()) and not overwrite:
                with sources.accepting(accept_old):
                    self._resume()
            if self.loop.step < self.loop.settings.steps:
                stack.callback(self._note_use)
                self._check_room(refusal, snapshot_steps)
                stack.enter_context(self._inputs.watching())
                # The manifest stays until it is replaced, so an interruption still leaves a run.
                old = self.path.glob(f"snapshots/step-*/{storage.MANIFEST}")
                for manifest in old if is_used and overwrite else ():
                    shutil.rmtree(manifest.parent)
                if self.loop.step == 0:
                    self.metrics.clear()  # the callbacks of step 0 run again
                    self.save()  # claim the folder before any snapshot is in it
            yield

    def call(self, number: int, progress: Progress) -> Any:
        """Run this one of the callbacks, which may read any file."""
        self._inputs.notes_reads = False
        try:
            returned, digest = self.callbacks[number](progress), self._observers[str(number)]
        finally:
            self._inputs.notes_reads = True
        if returned and digest not in self._record["callbacks"]:
            self._record["callbacks"].append(digest)
        return returned

    def save(self) -> None:
        self.last_hooks = kept_hooks.places(self._given)
        now = {"files": self._inputs.record(), "hooks": self.last_hooks, "frozen": self.loop.frozen}
        tensors = {**self.loop.state(), **self._task_tensors}
        storage.save(self.path, "run", self._record | now, tensors, overwrite=True)

    def _note_use(self) -> None:
        """What the run itself has changed, so that the same objects still belong to it."""
        after, observers = self._contents()
        sources.note_use(self._observers, observers, self.path)
        if self._record["contents"]:
            sources.note_use(self._record["contents"], after.parts, self.path)
        start, now = self._record["start"], self.model.fingerprint()
        _run_of_model[self._given] = self.path.resolve(), start, now

    def _check_room(self, refusal: OSError | None, snapshot_steps: set[int]) -> None:
        """A checkpoint is written beside the one before it, which a resumed run has already."""
        if isinstance(refusal, Timeout):
            raise BlockingIOError(
                f"Another call of train is using {self.path}. Wait for it, stop it, or choose "
                "another folder."
            )
        weights = sum(t.nbytes for t in {**self.model.state_dict(), **self._task_tensors}.values())
        moments = 2 * sum(p.nbytes for p in self.model.parameters() if p.requires_grad)
        n_snapshots = sum(step > self.loop.step for step in snapshot_steps)
        n_bytes = (1 if self.loop.step else 2) * (weights + moments) + n_snapshots * weights
        try:
            if refusal:
                raise refusal
            disk = shutil.disk_usage(self.path)
            if disk.total and disk.free < n_bytes:  # some network file systems report no size
                sizes = f"{n_bytes / 1e6:,.1f} MB, and {disk.free / 1e6:,.1f} MB is free"
                raise OSError(errno.ENOSPC, f"The run needs about {sizes}")
            with tempfile.TemporaryFile(dir=self.path) as trial:  # only writing meets a quota
                trial.write(bytes(min(n_bytes, _LARGEST_TRIAL)))
                trial.flush()
                os.fsync(trial.fileno())
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write to {self.path}: {error.strerror}. Nothing was trained. Free some "
                "space, keep fewer snapshots, make the folder writable, or choose another.",
            ) from error

    def _resume(self) -> None:
        if (kind := storage.saved_kind(self.path)) != "run":
            raise self._occupied(f"a saved {kind}, not a run")
        record, state = storage.load(self.path, "run")
        saved, own = with_later_fields(record), self._record
        own["contents"] = sources.before_use(own["contents"], self.path)
        with storage.interpreting(self.path):
            changes = list(_differences(saved["identity"], own["identity"]))
            data = own["identity"]["model"]["task"]["data"]  # other data is among the doubts
            saved_task = TaskRecord(**saved["identity"]["model"]["task"])._replace(data=data)
            changes += differences(saved_task, self.batches.task)
            starts = saved["start"], storage.checksum(storage.under(state, "weights/"))
            as_interrupted = self.path.resolve(), saved["start"], own["start"]
            is_own = own["start"] in starts or _run_of_model.get(self._given) == as_interrupted
            if changes or not is_own:
                listed = "; ".join(changes) or "it started from other weights"
                raise self._occupied(f"a different run ({listed})")
            doubts = sources.changed_parts(saved["contents"], own["contents"])
            doubts += sources.changed_files(saved["files"], self.path)
            now = {*own["observers"]}  # a measuring callback may be left out, but not replaced
            if {*saved["callbacks"]} - now and now - {*saved["observers"]}:
                doubts.append("its history has the measurements of another callback")
            if not _are_close(saved["data_signature"], own["data_signature"]):
                doubts.insert(0, "the task draws other episodes")
            self.last_hooks, step = saved.get("hooks", []), len(state["losses"])
            is_midway = 0 < step < self.loop.settings.steps
            # A callback may have added or removed one. `Run.model` minds what a finished run lacks.
            had, has = Counter(self.last_hooks), kept_hooks.places_at(self._given, self.hooks, step)
            doubts += [f"it had a hook at {n} when it stopped" for n in had - has if is_midway]
            doubts += [f"it had no hook at {n} when it stopped" for n in has - had if step]
            if doubts:
                otherwise = "Choose another folder, pass overwrite=True to train again"
                sources.accept_or_refuse(self.path, "a run", doubts, otherwise)
                own["contents"] = None  # from here on, it is the run of neither call alone
            if is_midway and saved["fixed_set"]:
                self._keep_fixed_set(saved["fixed_set"])
            if is_midway and "frozen" in saved:
                self.loop.refreeze(saved["frozen"], state)
            self.loop.restore(state)
            self.metrics += saved["metrics"]
            own |= {"start": saved["start"], "callbacks": list(saved["callbacks"])}

    def _keep_fixed_set(self, saved: dict[str, Any]) -> None:
        """One seed gives other episodes on another device, and even on another model of GPU."""
        if saved["device"] == "cpu":
            self.batches.drawn_on = torch.device("cpu")
        elif not _are_close(saved["moments"], self._record["fixed_set"]["moments"]):
            raise FileExistsError(
                f"The run in {self.path} drew its fixed set on a {saved['device']} device, and "
                f"this {self.batches.device.type} device draws another set from the same seed. "
                "Resume it on the hardware where it began, or pass overwrite=True to start again."
            )
        self._record["fixed_set"] = saved

    def _occupied(self, contents: str) -> FileExistsError:
        fix = "Choose another folder, or pass overwrite=True to replace it."
        return FileExistsError(f"{self.path} holds {contents}. {fix}")

    def _contents(self) -> tuple[Contents, dict[str, str]]:
        """All that decides the final weights but the first ones, and each callback's digest."""
        given, project = self._given, sources.project_folder()
        inner = given.model if isinstance(given, WrappedModel) else given
        own = [given, *all_modules(inner), *weights_of(all_modules(inner))]
        contents, digests, acting = Contents(project, own), {}, []
        contents.add("the task", self.batches.task)
        contents.add("the set of episodes", self.batches.fixed)
        contents.add("the model's code or configuration", architecture(inner))
        kept = [handle.hook.id for _, handle in kept_hooks.handles(given)]  # they change by step
        contents.add("a hook", [hooks_on(inner, kept), [hook.function for hook in self.hooks]])
        if isinstance(given, WrappedModel):
            contents.add("what wrap was given, such as the template,", given._make_feed)
        for number, callback in enumerate(self.callbacks):
            reached = CallbackContents(project, own)
            digests[str(number)] = digest = reached.digest(callback)
            if reached.may_change_a_model():
                acting.append(digest)
                contents.files |= reached.files
            elif reached.may_stop():  # the step to stop at differs on resuming
                digests[str(number)] = reached.digest(reached.codes)
        contents.add("a callback that may change the model", acting)
        return contents, digests

    def _identity(self) -> dict[str, Any]:
        """The run's settings, as they read back from JSON."""
        fixed, lengths = self.batches.fixed, self.batches.lengths
        identity: dict[str, Any] = {
            "model": {**self.model._describe(), "task": describe_task(self.batches.task)},
            "hooks": [f"{hook.name} in {hook.steps}" for hook in self.hooks] or None,
            "settings": asdict(self.loop.settings),
            "seed": self.batches.seed,
            "n_context": lengths,
            "n_query": self.batches.n_query,
            "episodes": fixed,
            "ablation": self.model.ablation,
            "frozen": self.loop.frozen,
            "precision": self.precision,
        }
        del identity["model"]["hooks"]  # those that are on it now, which `_contents` has
        if isinstance(fixed, Episodes):
            identity["episodes"] = storage.checksum({"x": fixed.x, "y": fixed.y})
        if not isinstance(lengths, LengthRange):
            checksum = storage.checksum({"lengths": torch.tensor(lengths, device="cpu")})
            identity["n_context"] = f"curriculum {checksum[:16]}"
        return dict(json.loads(storage.to_json(identity)))


def _moments(episodes: Episodes) -> list[float]:
    both = (v.flatten().cpu().double().nan_to_num(0.0, 0.0, 0.0) for v in (episodes.x, episodes.y))
    return [float(moment) for v in both for moment in (v.abs().mean(), v[:16].sum())]


def _are_close(saved: list[float], current: list[float]) -> bool:
    return np.allclose(saved, current, 1e-3, 1e-4)


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    for name in (name for name in {**saved, **current} if name != "task"):
        before, now = saved.get(name), current.get(name)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from _differences(before, now)
        elif before != now:
            yield f"{name} was {before}, and is now {now}"
