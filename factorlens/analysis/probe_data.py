"""From a task's episodes to a probe's samples."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from factorlens.analysis.activations import Vectors, collect
from factorlens.analysis.readout import Samples
from factorlens.analysis.splitting import Request, as_tensor, item_ids
from factorlens.core.episodes import Episodes
from factorlens.core.latents import Part, find_part
from factorlens.core.protocol import NO_ITEM, Model, NoSuchRoleError
from factorlens.core.site import Site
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


@dataclass(frozen=True)
class ProbeData:
    """Episodes with their labels: one for each episode or, with `per_item`, for each item."""

    task: Task
    episodes: Episodes
    labels: Shaped[Tensor, "batch ..."]
    per_item: bool

    @classmethod
    def draw(cls, task: Task, target: Target, request: Request, n_context: int) -> "ProbeData":
        episodes = task.sample(
            request.n_episodes, n_context=n_context, split=request.split, seed=request.seed
        )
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
        self, model: Model, sites: Sequence[Site], ablation: str | None
    ) -> dict[Site, Vectors]:
        with nullcontext() if ablation is None else model.ablate_attention(ablation):
            return collect(model, self.episodes, sites)

    def items_at(self, model: Model, site: Site) -> Int[Tensor, " k"]:
        items = model.locate(site, self.episodes).items
        if self.per_item and (items == NO_ITEM).any():
            raise NoSuchRoleError(
                f"{site} belongs to no item, so it has no factors. Use the role 'x' or 'query'."
            )
        return items

    def samples(self, vectors: Vectors, items: Int[Tensor, " k"]) -> Samples:
        """A sample for each position, grouped by episode or, for an item factor, by item."""
        if self.per_item:
            groups = item_ids(self._inputs(items).flatten(0, 1))
            return Samples(vectors.flatten(0, 1), self.labels[:, items].flatten(0, 1), groups)
        episode = torch.arange(len(vectors)).repeat_interleave(len(items))
        return Samples(vectors.flatten(0, 1), self.labels[episode], episode)

    def raw_inputs(self, items: Int[Tensor, " k"]) -> Vectors:
        """Each position's own x and, unless the target is the item's, the context's mean example.

        For examples in no particular order, the mean is all that a linear probe could use.
        """
        own = self._inputs(items)
        if self.per_item or not self.episodes.n_context:
            return own
        x = self.task.x.encode(self.episodes.x_context)
        mean = torch.cat([x, self.task.y.encode(self.episodes.y_context)], dim=-1).mean(1)
        return torch.cat([own, mean[:, None].expand(-1, len(items), -1)], dim=-1)

    def posterior(self, part: Part) -> Float[Tensor, "batch width"] | None:
        """The exact posterior in the form of a probe's output, if the task has it."""
        posterior = self.task.posterior(self.episodes).get(part.name)
        if posterior is None:
            return None
        whole = self.task.latents[part.name]
        classes = (whole.n_classes,) if isinstance(whole, Categorical) else ()
        shape = (*self.episodes.latents[part.name].shape, *classes)
        if posterior.shape != shape:
            raise ValueError(
                f"The task's posterior for {part.name!r} has shape {list(posterior.shape)}, but "
                f"needs {list(shape)}."
            )
        flat = part.select(posterior).reshape(len(self.episodes), -1)
        return flat.log() if isinstance(part.variable, Categorical) else flat

    def _inputs(self, items: Int[Tensor, " k"]) -> Vectors:
        return self.task.x.encode(self.episodes.x[:, items]) * (items != NO_ITEM)[:, None]
