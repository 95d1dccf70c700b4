"""Running a model: reading its activations, and its answers under many edits at once."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.edits import Edit, Edits, hooks_for, patches, spread_sites, unspread
from factorlens.analysis.engine.hooks import Hook, hooked, join, shapes_at, together
from factorlens.analysis.engine.positions import Activation, Vectors, read
from factorlens.core.batch import Answers, Batch, GradedBatch, Rows, Start, as_slice, findings
from factorlens.core.checks import check_finite, check_memory
from factorlens.core.episodes import Episodes
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite, Joint, Site, joined, members, plain_sites
from factorlens.core.task import Task

Name = TypeVar("Name", bound=Hashable)

BATCH_SIZE = 256

_ROUNDING = 0.02  # also in half precision
_MOST_RECORDED = 1024


class Runner:
    """Runs some episodes once, and then under edits, as cheaply as the model allows.

    A model with a shortcut starts again at the edited block. Interventions that start at or near
    the same one share a pass, stacked along the batch. It holds while the model's weights, hooks
    and ablation stay as they are. For a `GradedBatch`, all answers are `Grades`.

    Attributes:
        unchanged: The answers with no edit.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        batch: Batch,
        *,
        edit: Iterable[AnySite] = (),
        read: Iterable[AnySite] = (),
    ) -> None:
        """`edit` and `read` are the sites that will be, alone or in any joint of them."""
        self.model, self._task, self._batch = model, task, batch
        self._graded = batch if isinstance(batch, GradedBatch) else None
        episodes, edited = batch.episodes, plain_sites(edit)
        self._all_rows = torch.arange(len(episodes))
        self._per_pass = batch.episodes_per_pass(BATCH_SIZE)
        self._shortcut = shortcut = batch.shortcut(edited) if edited else None
        reader, kept = _Reader(model, len(episodes), plain_sites(read)), dict[None, Tensor]()
        for rows in _passes(batch):
            with reader.reading(rows):
                own = shortcut.record(episodes[rows], rows) if shortcut else batch.answers(rows)
            _put(kept, None, len(episodes), rows, own)
        self._vectors, answers = reader.vectors, self._checked(kept[None])
        if shortcut is not None:
            shortcut.verify(answers[:2])
        self.unchanged = self._settled(answers, self._all_rows, [()], None)

    def vectors(self, site: AnySite) -> Vectors:
        return join([self._vectors[each] for each in members(site)])

    def patches(self, site: AnySite, vectors: Vectors) -> Edits:
        return patches(site, vectors, self._vectors)

    def run(
        self, interventions: Mapping[Name, Edits], *, settle: bool = True
    ) -> Iterator[tuple[Name, Answers]]:
        """Every episode's answers under each, on the CPU, in the order in which they are ready.

        Whoever needs only the probabilities of whole answers saves passes with `settle=False`.
        """
        yield from ((name, self.unchanged) for name, edits in interventions.items() if not edits)
        for names in self._stacks({n: _site_of(e) for n, e in interventions.items() if e}):
            stack = [unspread(interventions[name], self._vectors) for name in names]
            answers = self._checked(self.answers(stack, self._all_rows, settle=settle).cpu())
            yield from zip(names, answers.split(len(self._all_rows)), strict=True)

    def patched(
        self, site: AnySite, vectors: Vectors, rows: Rows | None = None, *, settle: bool = True
    ) -> Answers:
        """The answers when a site that was read has these vectors.

        For some `rows`, they stay beside the vectors, keep their gradient, and are not checked.
        """
        if rows is None:
            return self.each_patched({site: vectors}, settle=settle)[site]
        return self.answers([self.patches(site, vectors)], rows, settle=settle).to(vectors.device)

    def each_patched(
        self, vectors: Mapping[AnySite, Vectors], *, settle: bool = True
    ) -> dict[AnySite, Answers]:
        """`patched`, for each of these sites alone."""
        return dict(self.run({s: self.patches(s, v) for s, v in vectors.items()}, settle=settle))

    def resumes_from(self, site: AnySite) -> bool:
        return self._shortcut is not None and set(members(site)) <= set(self._shortcut.sites)

    def answers(self, stack: Sequence[Edits], rows: Rows, *, settle: bool) -> Answers:
        """These rows' under each intervention in turn. The pass starts where the first does."""
        site, stacked = _site_of(stack[0]), rows.repeat(len(stack)) if len(stack) > 1 else rows
        shortcut = self._shortcut
        if not (shortcut and self.resumes_from(site) and shortcut.works_from(site)):
            shortcut = None
        size = self._size(site) if shortcut else self._per_pass
        parts: Sequence[Rows] = torch.arange(len(stacked)).split(size)
        if is_sorted := self._graded and shortcut and shortcut.skips_context(site):
            parts = [each.sort().values for each in self._graded.of_like_answers(stacked, size)]

        def one_pass(part: Rows) -> Answers:
            with self._editing(stack, len(rows), part):
                own = stacked[as_slice(part)]
                return shortcut.resume(site, own) if shortcut else self._batch.answers(own)

        answers = torch.cat(list(map(one_pass, parts))).float()
        answers = answers[torch.cat(list(parts)).argsort()] if is_sorted else answers
        return self._settled(answers, stacked, stack, site) if settle else answers

    def _editing(
        self, stack: Sequence[Edits], n_rows: int, part: Rows
    ) -> AbstractContextManager[None]:
        """Around a pass over this rising part of the stacked rows."""
        stacked, start = [], 0
        numbers, counts = (part // n_rows).unique_consecutive(return_counts=True)
        for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            own = as_slice(part[start : start + count] % n_rows)
            stacked.append((slice(start, start + count), [e.of_rows(own) for e in stack[number]]))
            start += count
        return hooked(self.model, hooks_for(self.model, stacked))

    def _stacks(self, sites: Mapping[Name, AnySite]) -> list[list[Name]]:
        """Those that share a pass. One joins an earlier start if that wastes less than it saves.

        Another pass costs about as much as taking half of a full one through a block.
        """
        starts = {name: self._start(site) for name, site in sites.items()}
        n_alike, n_rows = Counter(starts.values()), len(self._all_rows)
        stacks, size, first = list[list[Name]](), 0, Start(0)
        for name in sorted(starts, key=lambda name: (starts[name].n_last or 0, starts[name].block)):
            start = starts[name]
            waste = (start.block - first.block) * n_alike[start] * n_rows
            is_near = start.n_last == first.n_last and waste <= (size / 2 if start.n_last else 0)
            if not (stacks and is_near and (len(stacks[-1]) + 1) * n_rows <= size):
                stacks.append([])
                size, first = self._size(sites[name]), start
            stacks[-1].append(name)
        return stacks

    def _start(self, site: AnySite) -> Start:
        shortcut = self._shortcut
        return shortcut.start(site) if shortcut and self.resumes_from(site) else Start(-1)

    def _size(self, site: AnySite) -> int:
        """The rows of a pass. Many fit where only a few tokens of each are computed."""
        if self._shortcut and self.resumes_from(site) and self._shortcut.skips_context(site):
            return self._batch.rows_per_short_pass(BATCH_SIZE, self._start(site).n_last or 1)
        return self._per_pass

    def _settled(
        self, answers: Answers, stacked: Rows, stack: Sequence[Edits], site: AnySite | None
    ) -> Answers:
        if self._graded is None:
            return answers
        under = partial(self._editing, stack, len(stacked) // len(stack))
        return self._graded.settled(answers, stacked, under, self._shortcut, site)

    def _checked(self, answers: Answers) -> Answers:
        if not self._graded and answers.shape[-1] != self._task.y.width:
            raise ValueError(
                f"The model has {answers.shape[-1]} outputs, but the task's {self._task.y} needs "
                f"{self._task.y.width}. Use the task that the model was made for."
            )
        if answers.isnan().any():
            raise ValueError("The model predicts NaN. Check its weights and any hooks on it.")
        return answers


def run_each(
    model: Model,
    task: Task,
    batch: Batch,
    interventions: Mapping[Name, Edits],
    keep: Callable[[Answers, Rows], Float[Tensor, "row ..."]],
    *,
    settle: bool = True,
) -> dict[Name, Float[Tensor, "batch ..."]]:
    """What `keep` gives of the answers under each intervention, a part of the episodes at a time.

    Nothing else of an earlier part stays in memory.
    """
    edits, n_episodes = list(chain(*interventions.values())), len(batch.episodes)
    sites, kept = [each.site for each in edits], dict[Name, Tensor]()
    with progress_bar("Scoring", n_episodes * len(interventions), "answer") as advance:
        for rows in batch.recordings(_MOST_RECORDED):
            part = batch.part(rows) or model.prepare(batch.episodes[rows])
            runner = Runner(model, task, part, edit=sites, read=spread_sites(edits))
            own = {name: [e.of_rows(rows) for e in each] for name, each in interventions.items()}
            for name, answers in runner.run(own, settle=settle):
                _put(kept, name, n_episodes, rows, keep(answers, rows))
                advance(len(rows))
            del runner  # before the next one records
    return {name: kept[name] for name in interventions}


def whole_pass(model: Model, batch: Batch, rows: Rows) -> Answers:
    """Over these rows, which may repeat, under whatever hooks are on the model."""
    is_graded = isinstance(batch, GradedBatch)
    return batch.answers(rows) if is_graded else model.predict(batch.episodes[rows])


def whole_activations(
    model: Model, batch: Batch, rows: Rows, hooks: Collection[str], *, stop_early: bool = False
) -> dict[str, Activation]:
    """Of every token in one pass, on the model's device, in the order in which the hooks run."""
    found: dict[str, Activation] = {}

    def keep(name: str, activation: Activation, hook: object) -> None:
        found[name] = activation.detach().clone()
        if stop_early and len(found) == len(hooks):
            raise _AllReadError

    with hooked(model, [(name, partial(keep, name)) for name in hooks]), suppress(_AllReadError):
        whole_pass(model, batch, rows)
    return found


def predict(model: Model, task: Task, episodes: Episodes) -> Answers:
    """The answers to the queries, on the CPU."""
    return Runner(model, task, model.prepare(episodes)).unchanged


def collect(model: Model, episodes: Episodes, sites: Sequence[AnySite]) -> dict[AnySite, Vectors]:
    """Every site's vectors from one pass, on the CPU."""
    reader, can_stop = _Reader(model, len(episodes), plain_sites(sites)), model._can_stop_early()
    # Only a whole pass shows that a hook point does not run a second time.
    known, needed = findings(model), {("runs once", each.hook) for each in plain_sites(sites)}
    for rows in _passes(model.prepare(episodes)) if sites else ():
        with reader.reading(rows, stop_early=can_stop and needed <= known):
            model.predict(episodes[rows])
        known |= needed
    return {site: join([reader.vectors[each] for each in members(site)]) for site in sites}


def mean_vectors(
    model: Model, episodes: Episodes, sites: Sequence[AnySite]
) -> dict[AnySite, Float[Tensor, "k d"]]:
    """Over the episodes, in float64. Only the sums are kept."""
    sums: dict[AnySite, Float[Tensor, "k d"]] = {}
    for rows in _passes(model.prepare(episodes)):
        found = collect(model, episodes[rows], sites)
        sums = {site: found[site].double().sum(0) + sums.get(site, 0) for site in sites}
    return {site: each / len(episodes) for site, each in sums.items()}


def users_hook(model: Model | None, edits: Edits, base: Episodes | None = None) -> Hook:
    """Edits as one hook, for passes that users run themselves. Free text needs no model."""
    if spread := spread_sites(edits):
        if model is None or base is None:
            raise ValueError(
                f"This subspace spans several hook points ({Joint(spread).hook}), so its hook has "
                "to know the episodes that it will run on. Pass them as base=."
            )
        known: Mapping[Any, Vectors] = collect(model, base, spread)
        order = list(shapes_at(model, base, {each.hook for each in spread}))
        first = next(each for each in spread if each.hook == order[0])
        edits = [_OfTheBase(first, known[first]), *unspread(edits, known)]
    return together(hooks_for(model, [(slice(None), edits)]), model)


class _OfTheBase(Edit):
    """Changes nothing, and refuses other episodes than those that later edits were made for."""

    def __call__(self, vectors: Vectors) -> Vectors:
        known = super().__call__(vectors)
        if (vectors - known).norm() > _ROUNDING * known.norm():
            raise ValueError(
                "This hook was made for other episodes, or for a model without the hooks that it "
                "has now. Make it again, with the episodes that it runs on as base=."
            )
        return vectors


def check_room(n_episodes: int, for_each: Iterable[Tensor]) -> None:
    """Refuse to keep so many episodes' worth of these tensors, if they cannot fit."""
    n_bytes = n_episodes * sum(each.numel() * max(each.element_size(), 4) for each in for_each)
    fix = "Lower n_episodes, or choose fewer sites or positions."
    check_memory(f"Keeping the activations of {n_episodes:,} episodes", n_bytes, fix)


class _AllReadError(Exception):
    """Ends a pass that has nothing more to give."""


class _Reader:
    """Gathers some sites' vectors on the CPU, from passes that someone else runs."""

    def __init__(self, model: Model, n_episodes: int, sites: Sequence[Site]) -> None:
        self._model, self._n_episodes, self._sites = model, n_episodes, sites
        self.vectors: dict[Site, Vectors] = {}

    @contextmanager
    def reading(self, rows: Rows, *, stop_early: bool = False) -> Iterator[None]:
        """Around one pass, over these rows of the episodes."""
        found: dict[Site, Vectors] = {}

        def keep(site: Site, activation: Activation, hook: object) -> None:
            if site in found:
                raise ValueError(
                    f"{site.hook} ran twice in one pass, so it is not clear which value to read. "
                    "Choose a hook that runs once."
                )
            found[site] = read(self._model, site, activation).detach()
            if stop_early and len(found) == len(self._sites):
                raise _AllReadError

        hooks = [(site.hook, partial(keep, site)) for site in self._sites]
        with hooked(self._model, hooks), suppress(_AllReadError):
            yield
        if idle := [site for site in self._sites if site not in found]:
            raise ValueError(
                f"{idle[0].hook} did not run. Hooks inside attention do not while it is ablated; "
                "choose a site in the residual stream or an MLP."
            )
        if not self.vectors:
            check_room(self._n_episodes, [each[0] for each in found.values()])
        for site, vectors in found.items():
            dtype = torch.promote_types(vectors.dtype, torch.float32)
            _put(self.vectors, site, self._n_episodes, rows, vectors, dtype)
            if not vectors.isfinite().all():
                check_finite(f"The activation at {site}", self.vectors[site])


def _passes(batch: Batch) -> Iterator[Rows]:
    with progress_bar("Running the model", len(batch.episodes), "episode") as advance:
        for rows in batch.passes(BATCH_SIZE):
            yield rows
            advance(len(rows))


def _put(
    kept: dict[Any, Tensor],
    name: Hashable,
    n_episodes: int,
    rows: Rows,
    values: Float[Tensor, "row ..."],
    dtype: torch.dtype = torch.float32,
) -> None:
    """What one pass gave, in its episodes' rows on the CPU."""
    if name not in kept:
        kept[name] = torch.zeros(n_episodes, *values.shape[1:], dtype=dtype)
    kept[name][rows] = values.cpu().to(dtype)


def _site_of(edits: Edits) -> AnySite:
    return joined(plain_sites(each.site for each in edits))
