"""What an intervention does at one site."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from factorlens.analysis.fitted import Fitted
from factorlens.analysis.interventions.given_latents import latent_ids
from factorlens.analysis.passes import (
    Activation,
    Hook,
    collect,
    filled,
    overwrite,
)
from factorlens.core import storage
from factorlens.core.batch import NoSuchRoleError
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import (
    ROLES,
    Site,
)

ANY_TOKEN = "any"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Edit(Fitted):
    """A change to one site's activations. Subclasses hold nothing but `tensors` and `notes`."""

    site: Site
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)

    _kind = "intervention"

    def hook(self, model: Model, to: Any) -> Hook:
        raise NotImplementedError

    def _takes_nothing(self, to: object) -> None:
        if to is not None:
            raise TypeError("Only task vectors and steering take `to`. Call hook(model).")

    def _pack(self) -> tuple[dict[str, Any], storage.Tensors]:
        record = {"edit": type(self).__name__, "origin": self._origin(), "notes": dict(self.notes)}
        return record, {name: value.clone() for name, value in self.tensors.items()}

    @classmethod
    def _unpack(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> Self:
        return cls(**cls._read_origin(record["origin"]), notes=record["notes"], tensors=tensors)


class TaskVector(Edit):
    """Replaces the site's vectors with their mean over some source episodes."""

    def hook(self, model: Model, to: Any) -> Hook:
        if not isinstance(to, Episodes):
            raise TypeError(
                "A task vector needs the episodes that it comes from: hook(model, episodes)."
            )
        if to.latents and latent_ids(to.latents).any():
            raise ValueError(
                "These episodes are averaged into one task vector, but their latents differ. Pass "
                "one episode, or select those that share their latents."
            )
        vectors = collect(model, to, [self.site])[self.site]
        return overwrite(model, self.site, vectors.mean(0, keepdim=True))


class Ablation(Edit):
    """Replaces a site's vectors with constants, which `tensors` holds by role."""

    def hook(self, model: Model, to: Any = None) -> Hook:
        self._takes_nothing(to)
        site, usual = self.site, self.tensors[ANY_TOKEN]
        if site.position is not None:
            return overwrite(model, site, usual[None, None])

        def ablate(activation: Activation, hook: object) -> Activation:
            changed = activation.clone()
            part = changed if site.head is None else changed[:, :, site.head]
            part[:] = usual.to(part).reshape(part.shape[2:])
            for role in (role for role in ROLES if role in self.tensors):
                with suppress(NoSuchRoleError):  # an empty context has no x or y
                    at_role = replace(site, position=role)
                    changed = filled(model, at_role, changed, self.tensors[role][None, None])
            return changed

        return site.hook, ablate
