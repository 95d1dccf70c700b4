"""The kinds of value that a task declares, and names for their parts, such as `"w[0]"`."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor

from factorlens.core.checks import check_count, check_finite, check_positive, unknown_name

Values = Shaped[Tensor, "..."]
Flat = Float[Tensor, "*lead width"]
"""Encoded values, or a model's predictions of them."""
Scores = Float[Tensor, "*lead"]
Latents = Mapping[str, Shaped[Tensor, "batch ..."]]

RULED_OUT = -100.0  # stands in for the logarithm of 0, so that a mean of divergences stays finite
LEAST_KL = 1e-6  # less is the rounding of float32

_ROUNDING = 1e-3
_INDEXED = re.compile(r"(?P<name>.+?)\[(?P<index>\s*-?\d+\s*(,\s*-?\d+\s*)*)\]")


@dataclass(frozen=True, init=False)
class Variable(ABC):
    """A value of fixed shape that a model can read and predict."""

    shape: tuple[int, ...]
    metric: ClassVar[str]

    def __init__(self, shape: int | Sequence[int], **fields: float) -> None:
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        shape = tuple(check_count("Each size in a variable's shape", size) for size in sizes)
        vars(self).update(shape=shape, **fields)

    @property
    def size(self) -> int:
        """The number of components."""
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The length of the encoding, and of a prediction."""
        return self.size

    def encode(self, values: Values) -> Flat:
        """Values as flat float vectors."""
        flat = self._flatten(values)
        return flat if flat.is_floating_point() else flat.float()

    def unflatten(self, predictions: Flat) -> Float[Tensor, "..."]:
        """Flat predictions in the variable's shape, with classes on an extra last axis."""
        return predictions.reshape((*predictions.shape[:-1], *self.shape))

    @abstractmethod
    def loss(self, predictions: Flat, values: Values) -> Scores:
        """The loss of each prediction, averaged over components."""

    @abstractmethod
    def score(self, predictions: Flat, values: Values) -> Scores:
        """The squared error or correctness of each prediction, averaged over components."""

    def check_values(self, what: str, values: Values) -> None:
        """Raise unless the variable can take these values. It waits for the device."""
        check_finite(what, values)

    def to_standard(self, encoded: Flat) -> Flat:
        """An encoding in the units that models work in."""
        return encoded

    def from_standard(self, outputs: Flat) -> Flat:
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

    def _flatten(self, values: Values) -> Shaped[Tensor, "*lead size"]:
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
        super().__init__(shape, mean=float(mean), std=check_positive("std", std))

    def __repr__(self) -> str:
        units = "" if self._is_standard else f", mean={self.mean}, std={self.std}"
        return f"Continuous(shape={self.shape}{units})"

    @property
    def _is_standard(self) -> bool:
        return (self.mean, self.std) == (0, 1)

    def to_standard(self, encoded: Flat) -> Flat:
        return encoded if self._is_standard else (encoded - self.mean) / self.std

    def from_standard(self, outputs: Flat) -> Flat:
        if self._is_standard:
            return outputs
        precise = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return precise * self.std + self.mean

    def loss(self, predictions: Flat, values: Values) -> Scores:
        return self.score(predictions, values) / self.std**2

    def score(self, predictions: Flat, values: Values) -> Scores:
        self.check_shape("The target", values, predictions.shape[:-1])
        return (predictions - self.encode(values)).square().mean(-1)


@dataclass(frozen=True, init=False)
class Categorical(Variable):
    """Integer labels from 0 to `n_classes - 1`. Models read one-hots and predict logits."""

    n_classes: int
    metric: ClassVar[str] = "accuracy"

    def __init__(self, n_classes: int, shape: int | Sequence[int] = ()) -> None:
        super().__init__(shape, n_classes=check_count("n_classes", n_classes, at_least=2))

    @property
    def width(self) -> int:
        return self.size * self.n_classes

    def encode(self, values: Values) -> Flat:
        classes = torch.arange(self.n_classes, device=values.device)
        return (self._flatten(values)[..., None] == classes).flatten(-2).float()

    def unflatten(self, predictions: Flat) -> Float[Tensor, "..."]:
        return predictions.reshape(*predictions.shape[:-1], *self.shape, self.n_classes)

    def loss(self, predictions: Flat, values: Values) -> Scores:
        self.check_shape("The target", values, predictions.shape[:-1])
        logits = predictions.reshape(-1, self.n_classes)
        losses = F.cross_entropy(logits, values.reshape(-1).long(), reduction="none")
        return losses.reshape(*predictions.shape[:-1], self.size).mean(-1)

    def score(self, predictions: Flat, values: Values) -> Scores:
        self.check_shape("The target", values, predictions.shape[:-1])
        return self._flatten(self.unflatten(predictions).argmax(-1) == values).float().mean(-1)

    def check_values(self, what: str, values: Values) -> None:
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


@dataclass(frozen=True, init=False)
class Distribution(Variable):
    """Probabilities along one axis. Models predict logits, and the score is their KL in nats."""

    metric: ClassVar[str] = "kl"

    def loss(self, predictions: Flat, values: Values) -> Scores:
        self.check_shape("The target", values, predictions.shape[:-1])
        return -(values * predictions.log_softmax(-1).clamp(min=RULED_OUT)).sum(-1)

    def score(self, predictions: Flat, values: Values) -> Scores:
        divergence = self.loss(predictions, values) + values.xlogy(values).sum(-1)
        return divergence.masked_fill(divergence < LEAST_KL, 0)

    def check_values(self, what: str, values: Values) -> None:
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
    variable: Variable = Continuous(values.shape[1:])
    if not values.is_floating_point():
        variable = Categorical(max(2, int(values.max()) + 1), variable.shape)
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


Declared = Mapping[str, Variable | Opaque]


@dataclass(frozen=True)
class LatentPart:
    """A declared variable, or the part of it at `index`."""

    name: str
    index: tuple[int, ...]
    variable: Variable | Opaque

    def select(self, values: Values, *, n_lead: int = 1) -> Values:
        lead: tuple[slice, ...] = (slice(None),) * n_lead
        return values[lead + self.index]


def find_part(what: str, text: str, declared: Declared) -> LatentPart:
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
    text: str, declared: Declared, together: Sequence[Sequence[str]]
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


def leaves_others(parts: Sequence[LatentPart], declared: Declared) -> bool:
    """Whether anything in the latents stays put when these parts are swapped."""
    moved = sum(getattr(part.variable, "size", 1) for part in parts)
    return bool(moved < sum(getattr(variable, "size", 1) for variable in declared.values()))


def swap(parts: Sequence[LatentPart], base: Latents, source: Latents) -> Latents:
    """The base's latents, with these parts taken from the source."""
    swapped = {name: value.clone() for name, value in base.items()}
    for part in parts:
        part.select(swapped[part.name]).copy_(part.select(source[part.name]))
    return swapped
