"""The kinds of value that a task declares. Each owns its encoding, loss and score."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from factorlens.core.checks import check_count, check_finite, check_positive, unknown_name

RULED_OUT = -100.0  # stands in for the logarithm of 0, so that a mean of divergences stays finite
LEAST_KL = 1e-6  # less is the rounding of float32

_ROUNDING = 1e-3


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(check_count("Each size in a variable's shape", size) for size in sizes)


@dataclass(frozen=True)
class Variable(ABC):
    """A value of fixed shape that a model can read and predict."""

    shape: tuple[int, ...]
    metric: ClassVar[str]

    @property
    def size(self) -> int:
        """The number of components."""
        return math.prod(self.shape)

    @property
    @abstractmethod
    def width(self) -> int:
        """The length of the encoding, and of a prediction."""

    @abstractmethod
    def encode(self, values: Shaped[Tensor, "..."]) -> Float[Tensor, "*lead width"]:
        """Values as flat float vectors."""

    @abstractmethod
    def unflatten(self, predictions: Float[Tensor, "*lead width"]) -> Float[Tensor, "..."]:
        """Flat predictions in the variable's shape, with classes on an extra last axis."""

    @abstractmethod
    def loss(
        self, predictions: Float[Tensor, "*lead width"], values: Shaped[Tensor, "..."]
    ) -> Float[Tensor, "*lead"]:
        """The loss of each prediction, averaged over components."""

    @abstractmethod
    def score(
        self, predictions: Float[Tensor, "*lead width"], values: Shaped[Tensor, "..."]
    ) -> Float[Tensor, "*lead"]:
        """The squared error or correctness of each prediction, averaged over components."""

    @abstractmethod
    def check_values(self, what: str, values: Shaped[Tensor, "..."]) -> None:
        """Raise unless the variable can take these values. It waits for the device."""

    def to_standard(self, encoded: Float[Tensor, "*lead width"]) -> Float[Tensor, "*lead width"]:
        """An encoding in the units that models work in."""
        return encoded

    def from_standard(self, outputs: Float[Tensor, "*lead width"]) -> Float[Tensor, "*lead width"]:
        """A model's outputs in the variable's own units."""
        return outputs

    def check_shape(self, what: str, values: object, lead: Sequence[int]) -> None:
        if not isinstance(values, Tensor):
            raise TypeError(f"{what} must be a torch tensor, got {type(values).__name__}.")
        if values.shape != (*lead, *self.shape):
            raise ValueError(
                f"{what} has shape {list(values.shape)}, but {self} needs {[*lead, *self.shape]}."
            )

    def _component(self, index: tuple[int, ...]) -> Self:
        """The variable that is left after indexing the first axes."""
        return replace(self, shape=self.shape[len(index) :])

    def _flatten(self, values: Shaped[Tensor, "..."]) -> Shaped[Tensor, "*lead size"]:
        return values.reshape(*values.shape[: values.ndim - len(self.shape)], self.size)


@dataclass(frozen=True, init=False, repr=False)
class Continuous(Variable):
    """Real numbers. `Continuous(3)` is a vector of three, and `Continuous()` a scalar.

    For values far from the unit range, give their rough `mean` and `std`. Models and losses then
    work on standardised values, while episodes, predictions and scores keep the real units.
    """

    mean: float
    std: float
    metric: ClassVar[str] = "mse"

    def __init__(
        self, shape: int | Sequence[int] = (), *, mean: float = 0.0, std: float = 1.0
    ) -> None:
        if not math.isfinite(mean):
            raise ValueError(f"mean must be finite, got {mean}.")
        object.__setattr__(self, "shape", _as_shape(shape))
        object.__setattr__(self, "mean", float(mean))
        object.__setattr__(self, "std", check_positive("std", std))

    def __repr__(self) -> str:
        units = "" if self._is_standard else f", mean={self.mean}, std={self.std}"
        return f"Continuous(shape={self.shape}{units})"

    @property
    def _is_standard(self) -> bool:
        return (self.mean, self.std) == (0, 1)

    def to_standard(self, encoded: Float[Tensor, "*lead width"]) -> Float[Tensor, "*lead width"]:
        return encoded if self._is_standard else (encoded - self.mean) / self.std

    def from_standard(self, outputs: Float[Tensor, "*lead width"]) -> Float[Tensor, "*lead width"]:
        if self._is_standard:
            return outputs
        precise = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return precise * self.std + self.mean

    @property
    def width(self) -> int:
        return self.size

    def encode(self, values: Shaped[Tensor, "..."]) -> Float[Tensor, "*lead width"]:
        flat = self._flatten(values)
        return flat if flat.is_floating_point() else flat.float()

    def unflatten(self, predictions: Float[Tensor, "*lead width"]) -> Float[Tensor, "..."]:
        return predictions.reshape((*predictions.shape[:-1], *self.shape))

    def loss(
        self, predictions: Float[Tensor, "*lead width"], values: Shaped[Tensor, "..."]
    ) -> Float[Tensor, "*lead"]:
        return self.score(predictions, values) / self.std**2

    def score(
        self, predictions: Float[Tensor, "*lead width"], values: Shaped[Tensor, "..."]
    ) -> Float[Tensor, "*lead"]:
        self.check_shape("The target", values, predictions.shape[:-1])
        return (predictions - self.encode(values)).square().mean(-1)

    def check_values(self, what: str, values: Shaped[Tensor, "..."]) -> None:
        check_finite(what, values)


@dataclass(frozen=True, init=False)
class Categorical(Variable):
    """Integer labels from 0 to `n_classes - 1`. Models read one-hots and predict logits."""

    n_classes: int
    metric: ClassVar[str] = "accuracy"

    def __init__(self, n_classes: int, shape: int | Sequence[int] = ()) -> None:
        object.__setattr__(self, "n_classes", check_count("n_classes", n_classes, at_least=2))
        object.__setattr__(self, "shape", _as_shape(shape))

    @property
    def width(self) -> int:
        return self.size * self.n_classes

    def encode(self, values: Shaped[Tensor, "..."]) -> Float[Tensor, "*lead width"]:
        classes = torch.arange(self.n_classes, device=values.device)
        return (self._flatten(values)[..., None] == classes).flatten(-2).float()

    def unflatten(self, predictions: Float[Tensor, "*lead width"]) -> Float[Tensor, "..."]:
        return predictions.reshape(*predictions.shape[:-1], *self.shape, self.n_classes)

    def loss(
        self, predictions: Float[Tensor, "*lead width"], values: Shaped[Tensor, "..."]
    ) -> Float[Tensor, "*lead"]:
        self.check_shape("The target", values, predictions.shape[:-1])
        logits = predictions.reshape(-1, self.n_classes)
        losses = F.cross_entropy(logits, values.reshape(-1).long(), reduction="none")
        return losses.reshape(*predictions.shape[:-1], self.size).mean(-1)

    def score(
        self, predictions: Float[Tensor, "*lead width"], values: Shaped[Tensor, "..."]
    ) -> Float[Tensor, "*lead"]:
        self.check_shape("The target", values, predictions.shape[:-1])
        return self._flatten(self.unflatten(predictions).argmax(-1) == values).float().mean(-1)

    def check_values(self, what: str, values: Shaped[Tensor, "..."]) -> None:
        if values.is_floating_point():
            raise TypeError(f"{what} must hold integer class labels, got {values.dtype}.")
        outside = (values < 0) | (values >= self.n_classes)
        if outside.any():
            raise ValueError(
                f"{what} holds the label {int(values[outside][0])}, but labels run from 0 to "
                f"{self.n_classes - 1}."
            )


@dataclass(frozen=True, init=False)
class NextToken(Categorical):
    """A token that is drawn at random. Answers are scored against its exact `Distribution`."""

    metric: ClassVar[str] = "kl"


@dataclass(frozen=True)
class Distribution(Variable):
    """Probabilities along one axis. Models predict logits, and the score is their KL in nats."""

    metric: ClassVar[str] = "kl"

    @property
    def width(self) -> int:
        return self.size

    def encode(self, values: Shaped[Tensor, "..."]) -> Float[Tensor, "*lead width"]:
        return values

    def unflatten(self, predictions: Float[Tensor, "*lead width"]) -> Float[Tensor, "..."]:
        return predictions

    def loss(
        self, predictions: Float[Tensor, "*lead width"], values: Shaped[Tensor, "..."]
    ) -> Float[Tensor, "*lead"]:
        self.check_shape("The target", values, predictions.shape[:-1])
        return -(values * predictions.log_softmax(-1).clamp(min=RULED_OUT)).sum(-1)

    def score(
        self, predictions: Float[Tensor, "*lead width"], values: Shaped[Tensor, "..."]
    ) -> Float[Tensor, "*lead"]:
        divergence = self.loss(predictions, values) + values.xlogy(values).sum(-1)
        return divergence.masked_fill(divergence < LEAST_KL, 0)

    def check_values(self, what: str, values: Shaped[Tensor, "..."]) -> None:
        is_valid = (values >= 0).all(-1) & ((values.sum(-1) - 1).abs() < _ROUNDING)
        if not is_valid.all():
            found = ", ".join(f"{each:.3g}" for each in values[~is_valid][0, :8].tolist())
            raise ValueError(
                f"{what} must be probabilities, which are 0 or more and add up to 1. Got [{found}]."
            )


@dataclass(frozen=True)
class Opaque:
    """A latent with no meaningful coordinates, such as a network's weights.

    It is resampled and swapped whole, and never probed.
    """


def infer_variable(what: str, values: Shaped[Tensor, "n ..."]) -> Variable:
    """The variable for a bare tensor: floats are continuous, and integers are class labels."""
    shape = tuple(values.shape[1:])
    variable = (
        Continuous(shape)
        if values.is_floating_point()
        else Categorical(max(2, int(values.max()) + 1), shape)
    )
    variable.check_values(what, values)
    return variable


def variable_to_json(variable: Variable) -> dict[str, Any]:
    return {"kind": type(variable).__name__.lower(), **asdict(variable)}


def variable_from_json(record: Mapping[str, Any]) -> Variable:
    if record["kind"] == "categorical":
        return Categorical(record["n_classes"], record["shape"])
    if record["kind"] == "nexttoken":
        return NextToken(record["n_classes"])
    if record["kind"] == "continuous":
        return Continuous(record["shape"], mean=record.get("mean", 0), std=record.get("std", 1))
    raise ValueError(f"unknown kind of variable {record['kind']!r}")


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
