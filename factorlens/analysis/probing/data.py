"""From a task's episodes to a probe's samples."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.passes import BATCH_SIZE, Vectors, collect
from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.readout import Samples
from factorlens.analysis.splitting import as_tensor, item_ids
from factorlens.core.batch import NO_ITEM, NoSuchRoleError
from factorlens.core.episodes import Episodes
from factorlens.core.latents import Part, find_part
from factorlens.core.protocol import Model
from factorlens.core.site import (
    AnySite,
    members,
)
from factorlens.core.task import Task
from factorlens.core.variables import Categorical, Opaque

Target = str | Callable[[Episodes], Shaped[Tensor, "batch ..."]]

ALL_FACTORS = "factors"
"""The target that stands for every item factor at once."""


def ablation_mode(ablate_attention: bool | str) -> str | None:
    return "zero" if ablate_attention is True else ablate_attention or None


def find_target(task: Task, target: Target) -> Part | None:
    """The latent or item factor that a target names, or `None` for a function."""
    if callable(target):
        return None
    if target == ALL_FACTORS and target not in {**task.latents, **task.factors}:
        return Part(ALL_FACTORS, (), _joint_variable(task))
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


@dataclass(frozen=True)
class ProbeData:
    """Episodes with their labels: one for each episode or, with `per_item`, for each item."""

    task: Task
    episodes: Episodes
    labels: Shaped[Tensor, "batch ..."]
    per_item: bool

    @classmethod
    def draw(cls, plan: Plan, target: Target) -> "ProbeData":
        return cls.of(plan.task, target, plan.sample())

    @classmethod
    def of(cls, task: Task, target: Target, episodes: Episodes) -> "ProbeData":
        part = find_target(task, target)
        if part is None:
            assert callable(target)
            labels = as_tensor("The target function's result", target(episodes)).cpu()
            if len(labels) != len(episodes):
                raise ValueError(
                    f"The target function returned shape {list(labels.shape)} for "
                    f"{len(episodes)} episodes. Return one row an episode."
                )
            return cls(task, episodes, labels, per_item=False)
        if part.name in task.factors:
            return cls(task, episodes, part.select(episodes.factors[part.name], n_lead=2), True)
        if part.name not in task.latents:
            labels = torch.stack([episodes.factors[name] for name in task.factors], dim=-1)
            return cls(task, episodes, labels, per_item=True)
        return cls(task, episodes, part.select(episodes.latents[part.name]), per_item=False)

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
            raise NoSuchRoleError(
                f"{site} belongs to no item, so it has no factors. Use the role 'x' or 'query'."
            )
        return items

    def samples(self, vectors: Vectors, items: Int[Tensor, " k"]) -> Samples:
        """A sample for each position."""
        return Samples(vectors.flatten(0, 1), self.sample_labels(items), self.sample_groups(items))

    def sample_labels(self, items: Int[Tensor, " k"]) -> Shaped[Tensor, "n ..."]:
        if self.per_item:
            return self.labels[:, items].flatten(0, 1)
        return self.labels.repeat_interleave(len(items), dim=0)

    def sample_groups(self, items: Int[Tensor, " k"]) -> Int[Tensor, " n"]:
        """Each sample's episode or, for an item factor, its item."""
        if not self.per_item:
            return torch.arange(len(self.episodes)).repeat_interleave(len(items))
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

    def posteriors(self, parts: Sequence[Part]) -> list[Float[Tensor, "batch width"] | None]:
        """The exact posteriors in the form of a probe's output, where the task has them."""
        pieces: list[list[Tensor]] = [[] for _ in parts]
        for batch in self.episodes.batches(BATCH_SIZE):
            offered = self.task.posterior(batch)
            for own, part in zip(pieces, parts, strict=True):
                if (posterior := offered.get(part.name)) is not None:
                    own.append(self._as_output(part, posterior, batch))
        return [torch.cat(own) if own else None for own in pieces]

    def _as_output(
        self, part: Part, posterior: Float[Tensor, "batch ..."], episodes: Episodes
    ) -> Float[Tensor, "batch width"]:
        whole = self.task.latents[part.name]
        classes = (whole.n_classes,) if isinstance(whole, Categorical) else ()
        shape = (*episodes.latents[part.name].shape, *classes)
        if posterior.shape != shape:
            raise ValueError(
                f"The task's posterior for {part.name!r} has shape {list(posterior.shape)}, but "
                f"needs {list(shape)}."
            )
        flat = part.select(posterior).reshape(len(episodes), -1)
        return flat.log() if isinstance(part.variable, Categorical) else flat

    def _inputs(self, episodes: Episodes, items: Int[Tensor, " k"]) -> Vectors:
        return self.task.x.encode(episodes.x[:, items]) * (items != NO_ITEM)[:, None]
