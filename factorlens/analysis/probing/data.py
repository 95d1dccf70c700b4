"""From a task's episodes to a probe's samples."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.algorithms.candidates import find_algorithm
from factorlens.analysis.engine.hooks import Vectors
from factorlens.analysis.engine.plan import Plan, usual_length
from factorlens.analysis.engine.runner import BATCH_SIZE, collect
from factorlens.analysis.engine.splitting import as_labels, item_ids
from factorlens.analysis.probing.sequences import belief_variable, beliefs_of
from factorlens.analysis.readouts.readout import Samples
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm, variables_of
from factorlens.core.batch import NO_ITEM, NoSuchRoleError
from factorlens.core.definition import is_rendered
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.sequences import BELIEF
from factorlens.core.site import (
    AnySite,
    members,
)
from factorlens.core.task import Task, check_task, draw_examples
from factorlens.core.variables import Categorical, LatentPart, Opaque, find_part

Target = str | Callable[[Episodes], Shaped[Tensor, "batch ..."]]

ALL_FACTORS = "factors"
"""The target that stands for every item factor at once."""


def ablation_mode(ablate_attention: bool | str) -> str | None:
    return "zero" if ablate_attention is True else ablate_attention or None


def find_target(task: Task, target: Target) -> LatentPart | None:
    """The latent or item factor that a target names, or `None` for a function."""
    if callable(target):
        return None
    if target == ALL_FACTORS and target not in {**task.latents, **task.factors}:
        return LatentPart(ALL_FACTORS, (), _joint_variable(task))
    if (beliefs := belief_variable(task, target)) is not None:
        return find_part("latent", target, {BELIEF: beliefs})
    if task.why_no_latents and str(target).partition("[")[0] not in task.factors:
        raise ValueError(f"{type(task).__name__} has no latent to probe: {task.why_no_latents}.")
    part = find_part("latent or item factor", target, {**task.latents, **task.factors})
    if isinstance(part.variable, Opaque):
        raise ValueError(
            f"{part.name!r} is opaque: its coordinates mean nothing, so it cannot be probed. "
            "Probe a function of the episodes instead."
        )
    return part


def _joint_variable(task: Task) -> Categorical:
    factors = task.factors.values()
    if not factors or not all(isinstance(each, Categorical) and not each.shape for each in factors):
        raise ValueError(
            f"This needs item factors that are each one class, but {type(task).__name__} has "
            f"{dict(task.factors) or 'none'}. Declare them in the task's `factors`."
        )
    return Categorical(max(each.width for each in factors), len(factors))


def activations_of(
    model: Model, episodes: Episodes, sites: Sequence[AnySite], ablation: str | None
) -> dict[AnySite, Vectors]:
    with nullcontext() if ablation is None else model.ablate_attention(ablation):
        return collect(model, episodes, sites)


def check_per_position(per_position: bool | None, parts: Sequence[LatentPart | None]) -> None:
    if per_position and None not in parts:
        raise ValueError(
            "per_position=True describes what a target function returns. A named target needs "
            "no such option: leave it out."
        )


@dataclass(frozen=True)
class ProbeData:
    """Episodes with their labels: one for each episode or, with `per_item`, for each item.

    Attributes:
        per_position: Whether a function's labels have an axis of positions or of examples, or
            `None` if the user has not said.
        plan: What drew the episodes, which is needed to tell items apart under a noisy `render`.
        is_belief: Whether an item's label follows from the sequence up to it, and not from itself.
    """

    task: Task
    episodes: Episodes
    labels: Shaped[Tensor, "batch ..."]
    per_item: bool
    per_position: bool | None = False
    plan: Plan | None = None
    is_belief: bool = False

    @classmethod
    def draw(cls, plan: Plan, target: Target, per_position: bool | None = None) -> "ProbeData":
        return replace(cls.of(plan.task, target, plan.sample(), per_position), plan=plan)

    @classmethod
    def of(
        cls, task: Task, target: Target, episodes: Episodes, per_position: bool | None = None
    ) -> "ProbeData":
        part = find_target(task, target)
        if part is None:
            assert callable(target)
            labels = as_labels("The target function's result", target(episodes))
            if len(labels) != len(episodes) or (per_position and labels.ndim < 2):
                wanted = "[episodes, positions, ...]" if per_position else "one row an episode"
                raise ValueError(
                    f"The target function returned shape {list(labels.shape)} for "
                    f"{len(episodes)} episodes. Return {wanted}."
                )
            return cls(task, episodes, labels, per_item=False, per_position=per_position)
        if part.name == BELIEF and (beliefs := beliefs_of(task, episodes)) is not None:
            return cls(task, episodes, part.select(beliefs, n_lead=2), True, is_belief=True)
        if part.name in task.factors:
            return cls(task, episodes, part.select(episodes.factors[part.name], n_lead=2), True)
        if part.name not in task.latents:
            labels = torch.stack([episodes.factors[name] for name in task.factors], dim=-1)
            return cls(task, episodes, labels, per_item=True)
        return cls(task, episodes, part.select(episodes.latents[part.name]), per_item=False)

    @property
    def is_item_factor(self) -> bool:
        return self.per_item and not self.is_belief

    @property
    def values(self) -> Shaped[Tensor, "n ..."]:
        """A function's labels, with a row for each value of its variable."""
        return self.labels.flatten(0, 1) if self.per_position else self.labels

    def activations(
        self, model: Model, sites: Sequence[AnySite], ablation: str | None
    ) -> dict[AnySite, Vectors]:
        return activations_of(model, self.episodes, sites, ablation)

    def items_at(self, model: Model, site: AnySite) -> Int[Tensor, " k"]:
        batch = model.prepare(self.episodes)
        items, *others = (batch.locate(each).items for each in members(site))
        for other in others:  # as `join` lays the vectors out
            same_count = len(other) == len(items)
            items = items.where(items == other, NO_ITEM) if same_count else torch.tensor([NO_ITEM])
        if self.per_item and (items == NO_ITEM).any():
            lacking = "belief" if self.is_belief else "factors"
            raise NoSuchRoleError(
                f"{site} belongs to no item, so it has no {lacking}. Use the role 'x' or 'query'."
            )
        self._check_positions(site, items)
        return items

    def _check_positions(self, site: AnySite, items: Int[Tensor, " k"]) -> None:
        if self.per_position is False or self.labels.ndim < 2:
            return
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

    def samples(self, vectors: Vectors, items: Int[Tensor, " k"]) -> Samples:
        """A sample for each position."""
        return Samples(vectors.flatten(0, 1), self.sample_labels(items), self.sample_groups(items))

    def sample_labels(self, items: Int[Tensor, " k"]) -> Shaped[Tensor, "n ..."]:
        if self.per_position and self.labels.shape[1] == len(items):
            return self.values
        if self.per_item or self.per_position:
            return self.labels[:, items].flatten(0, 1)
        return self.labels.repeat_interleave(len(items), dim=0)

    def sample_groups(self, items: Int[Tensor, " k"]) -> Int[Tensor, " n"]:
        """Each sample's episode or, for an item factor, its item. A list has only so many inputs,
        so on text all episodes that have the same one at the site's last token go together.
        """
        if not self.is_item_factor and hasattr(self.task, "texts"):
            last = self.episodes.n_context if (items == NO_ITEM).any() else int(items.max())
            inputs = self.episodes.x[:, last].reshape(len(self.episodes), -1)
            return item_ids(inputs).repeat_interleave(len(items))
        if not self.is_item_factor:
            return torch.arange(len(self.episodes)).repeat_interleave(len(items))
        if self.plan is not None and has_noisy_rendering(self.plan):
            drawn = self.plan.drawn_inputs(self.episodes)[:, items].split(BATCH_SIZE)
            return torch.cat([item_ids(x.reshape(len(x) * len(items), -1)) for x in drawn])
        batches = self.episodes.batches(BATCH_SIZE)
        return torch.cat([item_ids(self._inputs(each, items).flatten(0, 1)) for each in batches])

    def raw_inputs(self, items: Int[Tensor, " k"]) -> Vectors:
        """Each position's own x and, unless the target is the item's, the context's mean example.

        For examples in no particular order, the mean is all that a linear probe could use.
        """

        def of_batch(episodes: Episodes) -> Vectors:
            own = self._inputs(episodes, items)
            if self.per_item or not episodes.n_context:
                return own
            x = self.task.x.encode(episodes.x_context)
            mean = torch.cat([x, self.task.y.encode(episodes.y_context)], dim=-1).mean(1)
            return torch.cat([own, mean[:, None].expand(-1, len(items), -1)], dim=-1)

        first = of_batch(self.episodes[0])
        inputs = first.new_empty(len(self.episodes), *first.shape[1:])
        for rows, batch in zip(
            inputs.split(BATCH_SIZE), self.episodes.batches(BATCH_SIZE), strict=True
        ):
            rows.copy_(of_batch(batch))
        return inputs

    def _inputs(self, episodes: Episodes, items: Int[Tensor, " k"]) -> Vectors:
        return self.task.x.encode(episodes.x[:, items]) * (items != NO_ITEM)[:, None]


def has_noisy_rendering(plan: Plan) -> bool:
    """Whether `render` takes random numbers, so that one item can have many looks."""
    if not is_rendered(plan.task):
        return False
    x, _, _, draw = draw_examples(plan.task, 2, plan.n_context, 1, plan.split, plan.seed)
    before = draw.generator.get_state()
    plan.task.render(x, draw)
    return not torch.equal(before, draw.generator.get_state())


def as_target(
    algorithm: Algorithm | str, task: Task, name: object, n_context: int | None
) -> Callable[[Episodes], Float[Tensor, "batch ..."]]:
    """A function that gives a probe this variable, under its name."""
    if not isinstance(name, str):
        raise TypeError(f"With algorithm=, a target is the name of a variable, got {name!r}.")
    found = find_algorithm(check_task(task), algorithm)
    part = AlgorithmTask(task, found, usual_length(task, n_context)).part(name, may_grow=True)

    def target(episodes: Episodes) -> Float[Tensor, "batch ..."]:
        return part.select(variables_of(found, episodes)[part.name])

    target.__name__ = target.__qualname__ = name
    return target
