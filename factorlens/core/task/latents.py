"""Names such as `"w"` and `"w[0]"`, and swapping what they name between episodes."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from jaxtyping import Bool, Shaped
from torch import Tensor

from factorlens.core.checks import unknown_name
from factorlens.core.variables import Opaque, Variable

Latents = Mapping[str, Shaped[Tensor, "batch ..."]]

_MOST_REDRAWS = 2000
_INDEXED = re.compile(r"(?P<name>.+?)\[(?P<index>\s*-?\d+\s*(,\s*-?\d+\s*)*)\]")


@dataclass(frozen=True)
class LatentPart:
    """A declared variable, or the part of it at `index`."""

    name: str
    index: tuple[int, ...]
    variable: Variable | Opaque

    def select(self, values: Shaped[Tensor, "..."], *, n_lead: int = 1) -> Shaped[Tensor, "..."]:
        lead: tuple[slice, ...] = (slice(None),) * n_lead
        return values[lead + self.index]


def find_part(what: str, text: str, declared: Mapping[str, Variable | Opaque]) -> LatentPart:
    if not isinstance(text, str):
        raise TypeError(f"Name one {what} with a string such as 'w' or 'w[0]', got {text!r}.")
    if text in declared:
        return LatentPart(text, (), declared[text])
    match = _INDEXED.fullmatch(text)
    if match is None or match["name"] not in declared:
        raise unknown_name(what, match["name"] if match else text, declared)
    name, variable = match["name"], declared[match["name"]]
    if isinstance(variable, Opaque):
        raise ValueError(f"{name!r} is opaque, so it has no components. Name it whole.")
    index = tuple(int(number) for number in match["index"].split(","))
    if len(index) > len(variable.shape) or any(
        not -size <= position < size for position, size in zip(index, variable.shape, strict=False)
    ):
        raise ValueError(f"{text!r} is out of range: {name!r} has shape {list(variable.shape)}.")
    return LatentPart(name, index, variable._component(index))


def parts_to_swap(
    text: str, declared: Mapping[str, Variable | Opaque], together: Sequence[Sequence[str]]
) -> list[LatentPart]:
    """The part that `text` names, with the latents that have to move along with it."""
    part = find_part("latent", text, declared)
    group = next((group for group in together if part.name in group), None)
    if group is None:
        return [part]
    if part.index:
        raise ValueError(
            f"{text!r} cannot be swapped alone, because {list(group)} only swap as a "
            f"whole. Name {part.name!r} instead."
        )
    return [LatentPart(name, (), declared[name]) for name in group]


def leaves_others(parts: Sequence[LatentPart], declared: Mapping[str, Variable | Opaque]) -> bool:
    """Whether anything in the latents stays put when these parts are swapped."""

    def size(variable: Variable | Opaque) -> int:
        return variable.size if isinstance(variable, Variable) else 1

    return sum(size(part.variable) for part in parts) < sum(map(size, declared.values()))


def swap(parts: Sequence[LatentPart], base: Latents, source: Latents) -> Latents:
    """The base's latents, with these parts taken from the source."""
    swapped = {name: value.clone() for name, value in base.items()}
    for part in parts:
        part.select(swapped[part.name]).copy_(part.select(source[part.name]))
    return swapped


def redraw_until(
    sample: Callable[[], Latents],
    accept: Callable[[Latents], Bool[Tensor, " batch"] | None],
    failure: str,
) -> Latents:
    """Rejection sampling, episode by episode. Where `accept` gives `None`, all are accepted."""
    latents = sample()
    for _ in range(_MOST_REDRAWS):
        kept = accept(latents)
        if kept is None or kept.all():
            return latents
        latents = {
            name: latents[name].where(kept.reshape(-1, *[1] * (fresh.ndim - 1)), fresh)
            for name, fresh in sample().items()
        }
    raise ValueError(failure)
