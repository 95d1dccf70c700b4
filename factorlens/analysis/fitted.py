"""What probes and subspaces share: where they came from, and how they are saved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

from factorlens.core import storage
from factorlens.core.checks import unknown_name
from factorlens.core.protocol import Model
from factorlens.core.site import (
    AnySite,
    Joint,
    members,
    site_from_json,
    site_to_json,
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Fitted:
    """Something fitted on one model's activations.

    Attributes:
        site: Where it was fitted; `None` for plain tensors.
        target: What it was fitted for.
        n_context: The context length that it was fitted at.
        model_fingerprint: A checksum of the model's weights.
    """

    site: AnySite | None = None
    target: str = "labels"
    n_context: int | None = None
    model_fingerprint: str | None = None

    _kind: ClassVar[str]

    def save(self, path: storage.PathLike, *, overwrite: bool = False) -> None:
        """Write a folder that `fl.load` opens."""
        storage.save(path, self._kind, *self._pack(), overwrite=overwrite)

    def _pack(self) -> tuple[dict[str, Any], storage.Tensors]:
        raise NotImplementedError

    @classmethod
    def _unpack(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> Self:
        raise NotImplementedError

    def _origin(self) -> dict[str, Any]:
        return {
            "site": site_to_json(self.site),
            "target": self.target,
            "n_context": self.n_context,
            "model_fingerprint": self.model_fingerprint,
        }

    @staticmethod
    def _read_origin(origin: Mapping[str, Any]) -> dict[str, Any]:
        return {**origin, "site": site_from_json(origin["site"])}

    def _site_in(self, model: Model, allow_other_model: bool) -> AnySite:
        if self.site is None:
            raise ValueError(
                f"This {self._kind} was fitted on plain tensors, so it has no site. Apply it to "
                "tensors, or give it one with dataclasses.replace(..., site=fl.Site(...))."
            )
        if not allow_other_model and self.model_fingerprint not in (None, model.fingerprint()):
            raise ValueError(
                f"This {self._kind} was fitted on a model with other weights, and its directions "
                "need not mean the same here. Fit it again, or pass allow_other_model=True."
            )
        return self.site


F = TypeVar("F", bound=Fitted)


class BySite(Mapping[AnySite, F]):
    """What was fitted at each swept site. A hook's name serves as a key if it is unambiguous."""

    def __init__(self, fitted: Sequence[F]) -> None:
        self._by_site = {item.site: item for item in fitted if item.site is not None}

    def __getitem__(self, key: AnySite | str) -> F:
        return self._by_site[find_site(key, list(self))]

    def __iter__(self) -> Iterator[AnySite]:
        return iter(self._by_site)

    def __len__(self) -> int:
        return len(self._by_site)

    def __repr__(self) -> str:
        return repr(self._by_site)


def find_site(key: AnySite | str, swept: Sequence[AnySite]) -> AnySite:
    """The swept site that a site or a name means."""
    matches = [site for site in swept if site == key]
    matches = matches or [site for site in swept if key in (site.hook, str(site), _unplaced(site))]
    if len(matches) > 1:
        raise KeyError(f"{key} was swept at several sites. Choose one of {matches}.")
    if not matches:
        raise unknown_name("swept site", str(key), map(str, swept))
    return matches[0]


def _unplaced(site: AnySite) -> AnySite:
    bare = [replace(each, position=None) for each in members(site)]
    return Joint(bare) if isinstance(site, Joint) else bare[0]


def pack_all(fitted: Sequence[Fitted]) -> tuple[dict[str, Any], storage.Tensors]:
    packed = [item._pack() for item in fitted]
    tensors = {
        f"{index}/{name}": tensor
        for index, (_, own) in enumerate(packed)
        for name, tensor in own.items()
    }
    return {"fitted": [record for record, _ in packed]}, tensors


def unpack_all(kind: type[F], record: Mapping[str, Any], tensors: storage.Tensors) -> tuple[F, ...]:
    return tuple(
        kind._unpack(own, storage.under(tensors, f"{index}/"))
        for index, own in enumerate(record["fitted"])
    )
