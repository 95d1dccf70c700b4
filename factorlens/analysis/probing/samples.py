"""From a target to a probe's samples: their labels, which go together, and which are held out."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.engine.candidates import find_algorithm
from factorlens.analysis.engine.hooks import checked_sites, placed
from factorlens.analysis.engine.labels import SHARES, Labels, as_labels, variable_of
from factorlens.analysis.engine.plan import FEWEST_GROUPS, Plan, ThreeWaySplit
from factorlens.analysis.engine.positions import MovingSite, Vectors
from factorlens.analysis.engine.runner import BATCH_SIZE
from factorlens.analysis.probing.principal_axes import MatrixView
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm, variables_of
from factorlens.core.batch import NO_ITEM, NoSuchRoleError, Rows
from factorlens.core.checks import check_finite
from factorlens.core.definition import is_rendered
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
from factorlens.core.sequences import BELIEF, SequenceTask
from factorlens.core.site import ALL_TOKENS, AnySite, Sites, at_position, members
from factorlens.core.task import Task, draw_examples
from factorlens.core.variables import (
    Categorical,
    Continuous,
    LatentPart,
    Opaque,
    Variable,
    find_part,
)

Target = str | Callable[[Episodes], Labels]
Kind = Literal["function", "latent", "factor", "belief"]
Items = Int[Tensor, " k"]
"""The item that each of a site's positions belongs to, or `NO_ITEM`."""
Ids = Int[Tensor, " n"]

ALL_FACTORS = "factors"
"""The target that stands for every item factor at once."""


class TooFewPrefixesError(ValueError):
    """The sequences are so short, or so alike, that a probe has no new prefixes to be scored on."""


class Samples(NamedTuple):
    """Which of a site's vectors count. There is one for each episode and position.

    Attributes:
        groups: Samples with the same number depend on each other.
        ids: Each sample's item or prefix, if a probe is to be scored on new ones.
        rows: Those that are kept, if not all are.
    """

    groups: Ids
    ids: Ids | None = None
    rows: Rows | None = None

    def of(self, values: Shaped[Tensor, "all ..."]) -> Shaped[Tensor, "n ..."]:
        return values if self.rows is None else values[self.rows]

    def features(self, vectors: Float[Tensor, "... d"]) -> MatrixView:
        return MatrixView(vectors.flatten(0, -2), self.rows)

    def keep(self, mask: Bool[Tensor, " all"]) -> "Samples":
        """Copies of an item or prefix are one observation, in the first group that has it."""
        assert self.ids is not None
        ids, groups = self.ids[mask], self.groups[mask]
        distinct, which = ids.unique(return_inverse=True)
        firsts = distinct.scatter_reduce(0, which, groups, "amin", include_self=False)
        return Samples(firsts[which], ids, mask.nonzero()[:, 0])


@dataclass(frozen=True, eq=False)
class Labelled:
    """A target's labels on the episodes that a plan drew.

    Attributes:
        kind: A factor and a belief have a label for each item, and the others for each episode.
        part: What the target names, or `None` for a function.
        per_position: Whether a function's labels have an axis of positions or of examples, or
            `None` if the user has not said.
    """

    name: str
    kind: Kind
    part: LatentPart | None
    labels_of: Callable[[Episodes], Labels]
    per_position: bool | None
    holds_out_prefixes: bool
    plan: Plan
    episodes: Episodes
    labels: Labels

    def on(self, plan: Plan, episodes: Episodes) -> Self:
        return replace(self, plan=plan, episodes=episodes, labels=self.labels_of(episodes))

    @property
    def per_item(self) -> bool:
        return self.kind in ("factor", "belief")

    def variable(self, *others: Self) -> Variable:
        """A function's classes are those that occur, here or in the other episodes."""
        if self.part is not None:
            assert isinstance(self.part.variable, Variable)
            return self.part.variable
        labels = torch.cat([each.labels for each in (self, *others)])
        return variable_of("The target", labels.flatten(0, 1) if self.per_position else labels)

    def sites(self, model: Model, sites: Sites) -> list[AnySite]:
        """Those that a user means. Where items have the labels, a bare hook means their tokens."""
        given = checked_sites(model, sites)
        if self.per_item:
            role = "x" if self.episodes.n_context else "query"
            if self.kind == "belief":
                with suppress(NoSuchRoleError):  # a model of examples has tokens of other kinds too
                    placed(model, at_position(given[0], ALL_TOKENS), self.episodes)
                    role = ALL_TOKENS
            given = [at_position(each, role) for each in given]
        usual = []
        for site in given if sites is None else ():
            with suppress(NoSuchRoleError):  # a bottleneck has no item's token
                usual += placed(model, site, self.episodes)
        return usual or placed(model, given, self.episodes)

    def items_at(self, model: Model, site: AnySite) -> Items:
        batch = model.prepare(self.episodes)
        items, *others = (
            torch.tensor([NO_ITEM]) if isinstance(each, MovingSite) else batch.locate(each).items
            for each in members(site)
        )
        for other in others:  # as `join` lays the vectors out
            same_count = len(other) == len(items)
            items = items.where(items == other, NO_ITEM) if same_count else torch.tensor([NO_ITEM])
        if self.per_item and (items == NO_ITEM).any():
            raise NoSuchRoleError(
                f"{site} belongs to no item, so it has no {self.kind}s. Use the role 'x' or "
                "'query'."
            )
        if self.per_position is not False and self.labels.ndim > 1:
            self._check_positions(site, items)
        return items

    def labels_at(self, items: Items) -> Labels:
        """A row for each episode and position."""
        if self.per_position and self.labels.shape[1] == len(items):
            return self.labels.flatten(0, 1)
        if self.per_item or self.per_position:
            return self.labels[:, items].flatten(0, 1)
        return self.labels.repeat_interleave(len(items), dim=0)

    def samples(self, items: Items) -> Samples:
        """A sample's group is its episode or, for an item factor, its item."""
        if self.kind == "factor":
            return Samples(ids := self._item_ids(items), ids)
        x, groups = self.episodes.x, torch.arange(len(self.episodes))
        if hasattr(self.plan.task, "texts"):
            # A list has only so many inputs, so those that agree at the last token go together.
            last = self.episodes.n_context if (items == NO_ITEM).any() else int(items.max())
            groups = item_ids(x[:, last].reshape(len(x), -1))
        prefixes = _prefix_ids(x, items) if self.holds_out_prefixes else None
        return Samples(groups.repeat_interleave(len(items)), prefixes)

    def raw_inputs(self, items: Items) -> Vectors:
        """Each position's own x and, unless the label is the item's, the context's mean example.

        For examples in no particular order, the mean is all that a linear probe could use.
        """
        task = self.plan.task

        def of_batch(episodes: Episodes) -> Vectors:
            own = task.x.encode(episodes.x[:, items]) * (items != NO_ITEM)[:, None]
            if self.per_item or not episodes.n_context:
                return own
            examples = [task.x.encode(episodes.x_context), task.y.encode(episodes.y_context)]
            mean = torch.cat(examples, dim=-1).mean(1, keepdim=True)
            return torch.cat([own, mean.expand(-1, len(items), -1)], dim=-1)

        first, batches = of_batch(self.episodes[0]), self.episodes.batches(BATCH_SIZE)
        inputs = first.new_empty(len(self.episodes), *first.shape[1:])  # cat would hold them twice
        for rows, batch in zip(inputs.split(BATCH_SIZE), batches, strict=True):
            rows.copy_(of_batch(batch))
        return inputs

    def _item_ids(self, items: Items) -> Ids:
        """Where `render` adds noise, one item has many looks, so it goes by what was drawn."""
        plan = self.plan
        if _has_noisy_rendering(plan):
            batches = list(plan.drawn_inputs(self.episodes)[:, items].split(BATCH_SIZE))
            return torch.cat([item_ids(x.reshape(len(x) * len(items), -1)) for x in batches])
        shown = (each.x[:, items] for each in self.episodes.batches(BATCH_SIZE))
        return torch.cat([item_ids(plan.task.x.encode(x).flatten(0, 1)) for x in shown])

    def _check_positions(self, site: AnySite, items: Items) -> None:
        length, n_context = self.labels.shape[1], self.episodes.n_context
        by_example = length in (n_context, n_context + self.episodes.n_query)
        found = (
            f"The target function returns {list(self.labels.shape[1:])} for each episode, and "
            f"{site} has {len(items)} position{'s' * (len(items) > 1)}"
        )
        if self.per_position is None and len(items) > 1 and (length == len(items) or by_example):
            raise ValueError(
                f"{found}. Pass per_position=True if each position or example has its own label, "
                "or per_position=False if all positions share the whole result."
            )
        has_examples = by_example and ((items != NO_ITEM) & (items < length)).all()
        if self.per_position and length != len(items) and not has_examples:
            raise ValueError(
                f"{found}. per_position=True needs a label for each of them, or for each example "
                "if they are examples' tokens. Name those with a role, as in Site(hook, 'x')."
            )


def find_targets(
    plan: Plan,
    targets: Iterable[Target],
    algorithm: Algorithm | str | None = None,
    per_position: bool | None = None,
    hold_out_prefixes: bool | None = None,
) -> list[Labelled]:
    """The distinct ones, on two episodes that show the shapes. The options are `probe`'s."""
    task, trial, named = plan.task, plan.trial(), dict[str, Target]()
    for target in targets:
        name = target if isinstance(target, str) else getattr(target, "__name__", "function")
        if named.setdefault(name, target) != target:
            raise ValueError(
                f"Two targets are both called {name!r}, and results are returned by name. Define "
                "each function with def, under a name of its own."
            )
    if algorithm is not None:
        named = {name: _of_algorithm(plan, algorithm, each) for name, each in named.items()}
    if per_position and not any(map(callable, named.values())):
        raise ValueError(
            "per_position=True describes what a target function returns. A named target needs "
            "no such option: leave it out."
        )
    if not isinstance(hold_out_prefixes, bool | None):
        raise TypeError(
            f"hold_out_prefixes must be True, False or None, got {hold_out_prefixes!r}."
        )
    if hold_out_prefixes and not isinstance(task, SequenceTask):
        raise ValueError(
            f"{type(task).__name__} is no sequence task, so it has no prefixes. Leave "
            "hold_out_prefixes out."
        )
    holds_out = isinstance(task, SequenceTask) and hold_out_prefixes is not False

    def labelled(name: str, target: Target) -> Labelled:
        kind, part, labels_of = _meaning(task, trial, target, per_position)
        own = per_position if kind == "function" else False
        return Labelled(name, kind, part, labels_of, own, holds_out, plan, trial, labels_of(trial))

    return [labelled(*each) for each in named.items()]


def _meaning(
    task: Task, trial: Episodes, target: Target, per_position: bool | None
) -> tuple[Kind, LatentPart | None, Callable[[Episodes], Labels]]:
    if callable(target):
        return "function", None, partial(_function_labels, target, per_position)
    known, name = {**task.latents, **task.factors}, str(target).partition("[")[0]
    if target == ALL_FACTORS and target not in known:
        part = LatentPart(ALL_FACTORS, (), _all_factors(task))
        return "factor", part, lambda e: torch.stack([e.factors[n] for n in task.factors], dim=-1)
    if name == BELIEF and isinstance(task, SequenceTask) and task.beliefs(trial.x) is not None:
        part = find_part("latent", target, {BELIEF: Continuous(_beliefs(task, trial).shape[2:])})
        return "belief", part, lambda episodes: part.select(_beliefs(task, episodes), n_lead=2)
    if task.why_no_latents and name not in task.factors:
        raise ValueError(f"{type(task).__name__} has no latent to probe: {task.why_no_latents}.")
    part = find_part("latent or item factor", target, known)
    if isinstance(part.variable, Opaque):
        raise ValueError(
            f"{part.name!r} is opaque: its coordinates mean nothing, so it cannot be probed. "
            "Probe a function of the episodes instead."
        )
    if part.name in task.factors:
        return "factor", part, lambda episodes: part.select(episodes.factors[part.name], n_lead=2)
    return "latent", part, lambda episodes: part.select(episodes.latents[part.name])


def _function_labels(
    function: Callable[[Episodes], Labels], per_position: bool | None, episodes: Episodes
) -> Labels:
    labels = as_labels("The target function's result", function(episodes))
    if len(labels) != len(episodes) or (per_position and labels.ndim < 2):
        wanted = "[episodes, positions, ...]" if per_position else "one row an episode"
        raise ValueError(
            f"The target function returned shape {list(labels.shape)} for {len(episodes)} "
            f"episodes. Return {wanted}."
        )
    return labels


def _of_algorithm(plan: Plan, algorithm: Algorithm | str, name: Target) -> Target:
    if not isinstance(name, str):
        raise TypeError(f"With algorithm=, a target is the name of a variable, got {name!r}.")
    found = find_algorithm(plan.task, algorithm)
    part = AlgorithmTask(plan.task, found, plan.n_context).part(name, may_grow=True)
    return lambda episodes: part.select(variables_of(found, episodes)[part.name])


def _all_factors(task: Task) -> Categorical:
    factors = task.factors.values()
    if not factors or not all(isinstance(each, Categorical) and not each.shape for each in factors):
        raise ValueError(
            f"This needs item factors that are each one class, but {type(task).__name__} has "
            f"{dict(task.factors) or 'none'}. Declare them in the task's `factors`."
        )
    return Categorical(max(each.width for each in factors), len(factors))


def _beliefs(task: SequenceTask, episodes: Episodes) -> Float[Tensor, "batch pos ..."]:
    what, beliefs = f"The result of {type(task).__name__}.beliefs", task.beliefs(episodes.x)
    assert beliefs is not None
    Continuous(beliefs.shape[2:]).check_shape(what, beliefs, episodes.x.shape)
    check_finite(what, beliefs)
    return beliefs.float()


def held_apart(parts: ThreeWaySplit[Samples], kind: Kind, seed: int) -> ThreeWaySplit[Samples]:
    """Such that no item or prefix is in two parts."""
    ids = [each.ids for each in parts if each.ids is not None]
    if not ids:
        return parts
    masks, count = hold_out_items(ThreeWaySplit(*ids), seed), len(torch.cat(ids).unique())
    is_empty = not all(mask.any() for mask in masks)
    if kind == "factor" and is_empty:
        raise ValueError(
            f"The task has only {count} distinct items, too few to hold some out. Probe a task "
            "with more items."
        )
    if kind != "factor" and (is_empty or len(ids[2][masks.test].unique()) < FEWEST_GROUPS):
        raise TooFewPrefixesError(
            f"There are only {count} distinct prefixes at these positions, too few to hold out "
            f"{FEWEST_GROUPS} for the score. Raise n_context or n_episodes, or choose later "
            "positions. With hold_out_prefixes=False, probe scores prefixes that it was fitted "
            "on, which it can memorise."
        )
    return ThreeWaySplit(*map(Samples.keep, parts, masks))


def unseen(samples: Samples, seen: Ids | None, kind: Kind, seed: int) -> Samples:
    """New samples, without the items or prefixes that a probe was fitted or chosen on."""
    if seen is None or samples.ids is None:
        return samples
    is_new = ~torch.isin(samples.ids, seen)
    if not is_new.all():
        is_new &= _item_lots(samples.ids, seed) >= 1 - SHARES.test
    count = len(samples.ids[is_new].unique())
    if kind == "factor" and not count:
        raise ValueError("The probe has seen every item of this split. Use split='test'.")
    if kind != "factor" and count < FEWEST_GROUPS:
        raise TooFewPrefixesError(
            f"Only {count} of these prefixes are held out from the probe, and a score needs "
            f"{FEWEST_GROUPS}. Raise n_context or n_episodes."
        )
    return samples.keep(is_new)


def _hashed(values: Int[Tensor, "n width"]) -> Int[Tensor, "n width"]:
    """Terms whose sum tells one row from another. Saved probes hold such sums."""
    multipliers = np.random.RandomState(0).randint(2**62, size=values.shape[1], dtype=np.int64)
    return values.long() * torch.from_numpy(multipliers)


def item_ids(x: Shaped[Tensor, "n width"]) -> Ids:
    """A hash of each item, rounded so that a last-digit difference does not make a new one."""
    if x.is_floating_point():
        x = (x.bfloat16() + 0.0).view(torch.int16)  # adding zero turns -0.0 into 0.0
    return _hashed(x).sum(-1)


def _item_lots(ids: Ids, seed: int) -> Float[Tensor, " n"]:
    """A number in [0, 1) for each item, the same however often and wherever it is drawn."""
    items, inverse = ids.unique(return_inverse=True)
    lots = [derive_seed(seed, "item", item) / 2**63 for item in items.tolist()]
    return torch.tensor(lots, dtype=torch.float64)[inverse]


def hold_out_items(ids: ThreeWaySplit[Ids], seed: int) -> ThreeWaySplit[Bool[Tensor, " n"]]:
    """Which rows to keep, so that no item is in two parts.

    Parts that overlap draw lots for every item. Drawing only for the shared ones would leave
    too many rare items in each.
    """
    fit, validation, test = ids.map(lambda part: _item_lots(part, seed))
    first, second = SHARES.fit, 1 - SHARES.test
    if torch.isin(ids.test, torch.cat([ids.fit, ids.validation])).any():
        between = (first <= validation) & (validation < second)
        return ThreeWaySplit(fit < first, between, test >= second)
    everything = ids.map(lambda part: torch.ones_like(part, dtype=torch.bool))
    if torch.isin(ids.fit, ids.validation).any():
        return ThreeWaySplit(fit < first / second, validation >= first / second, everything.test)
    return everything


def _prefix_ids(tokens: Int[Tensor, "batch pos"], items: Items) -> Ids:
    """For each sample, a hash of the tokens up to its own. With no item, it may have seen all."""
    hashes = _hashed(tokens.long() + 1).cumsum(1)
    return hashes[:, items.where(items != NO_ITEM, tokens.shape[1] - 1)].flatten()


def _has_noisy_rendering(plan: Plan) -> bool:
    if not is_rendered(plan.task):
        return False
    x, _, _, draw = draw_examples(plan.task, 2, plan.n_context, 1, plan.split, plan.seed)
    before = draw.generator.get_state()
    plan.task.render(x, draw)
    return not torch.equal(before, draw.generator.get_state())
