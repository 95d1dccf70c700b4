"""Swapping some features of a user's autoencoder."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.analysis.das.swap import Directions, Frame, Swap
from factorlens.analysis.engine.hooks import evaluating
from factorlens.analysis.engine.runner import BATCH_SIZE
from factorlens.core.checks import check_finite
from factorlens.core.randomness import seeded_generator, users_defaults

Features = Int[Tensor, " k"]
Activations = Float[Tensor, "n d"]
Codes = Float[Tensor, "n n_features"]


@dataclass(frozen=True)
class Autoencoder:
    """An encoder and a decoder, called on their own device and in their own precision."""

    encode: Callable[[Activations], Codes]
    decode: Callable[[Codes], Activations]

    @classmethod
    def of(cls, given: Any) -> Self | None:
        """From an object with `encode` and `decode`, or from two functions."""
        if hasattr(given, "encode") and hasattr(given, "decode"):
            return cls(given.encode, given.decode)
        is_pair = isinstance(given, list | tuple) and len(given) == 2
        return cls(*given) if is_pair and all(map(callable, given)) else None

    def count_features(self, sample: Activations) -> int:
        """It also checks that the autoencoder suits these activations."""
        with self._running() as like:
            try:
                codes = self.encode(sample.to(like))
                rebuilt = self.decode(codes) if isinstance(codes, Tensor) else None
            except RuntimeError as error:
                raise ValueError(
                    f"The autoencoder fails on the site's activations, {list(sample.shape)}: "
                    f"{error}. Name the site that it was trained at."
                ) from error
        if not isinstance(rebuilt, Tensor) or codes.ndim != 2 or rebuilt.shape != sample.shape:
            raise ValueError(
                f"encode must take {list(sample.shape)} to one tensor, [{len(sample)}, n_features],"
                " and decode must take that back. Pass directions=(encode, decode), with two "
                "functions that do."
            )
        check_finite("The autoencoder's reconstruction", rebuilt)
        if (rebuilt.to(sample) - sample).var(0).sum() > 1.01 * sample.var(0).sum():
            warnings.warn(
                "The autoencoder reconstructs the site's activations worse than their mean does. "
                "Check that it was trained on this model, at this site.",
                stacklevel=2,
            )
        return codes.shape[1]

    def count_differences(self, base: Tensor, source: Tensor) -> Int[Tensor, " all"]:
        """For each feature, in how many rows it differs."""
        with self._running() as like:
            batches = zip(
                *(e.flatten(0, -2).split(BATCH_SIZE) for e in (base, source)), strict=True
            )
            counts = [
                (self.encode(b.to(like)) != self.encode(s.to(like))).sum(0) for b, s in batches
            ]
        return torch.stack(counts).sum(0).cpu()

    def change(self, base: Activations, source: Activations, features: Features) -> Activations:
        """What taking these features from the source adds to the base's reconstruction."""
        changes = []
        with self._running() as like:
            for own, other in zip(base.split(BATCH_SIZE), source.split(BATCH_SIZE), strict=True):
                own, taken = own.to(like), self.encode(other.to(like))[:, features]
                after = self._rebuilt(own, features, taken)
                changes.append(after.to(base) - self.decode(self.encode(own)).to(base))
        return torch.cat(changes)

    def directions(self, sample: Activations, features: Features) -> Directions:
        """What each feature adds to the reconstruction, in the decoder's precision."""
        columns = []
        with self._running() as like:
            size = self.encode(sample.to(like)).abs().max().clamp(min=1)  # against rounding
            for some in features.split(BATCH_SIZE):
                codes = torch.zeros_like(self.encode(sample[[0] * (len(some) + 1)].to(like)))
                codes[range(len(some)), some] = size
                rebuilt = self.decode(codes)
                columns.append((rebuilt[:-1] - rebuilt[-1]).cpu())
        return torch.cat(columns).T

    def _rebuilt(self, own: Activations, features: Features, values: Codes) -> Activations:
        # An SAELens autoencoder that normalises its input decodes with the scale of its last
        # `encode`, and only once. So each `decode` follows an `encode` of the base.
        codes = self.encode(own).clone()
        codes[:, features] = values
        return self.decode(codes)

    @contextmanager
    def _running(self) -> Iterator[Float[Tensor, "..."]]:
        """It gives a tensor with the device and the type that the encoder takes."""
        owners = [getattr(each, "__self__", each) for each in (self.encode, self.decode)]
        modules = [m for each in owners if isinstance(each, nn.Module) for m in each.modules()]
        weights = (w for m in modules for w in m.parameters(recurse=False) if w.is_floating_point())
        like = next(weights, torch.empty(0))
        with torch.no_grad(), evaluating(modules), users_defaults():
            yield like


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureSwap(Swap):
    """It takes some features from the source, and keeps the base's reconstruction error.

    `basis` spans the features' decoder directions, and `rank` counts the features.
    """

    autoencoder: Autoencoder
    features: Features

    @property
    def rank(self) -> int:
        return len(self.features)

    def __call__(
        self, base: Float[Tensor, "*lead d"], source: Float[Tensor, "*lead d"]
    ) -> Float[Tensor, "*lead d"]:
        change = self.autoencoder.change(base.flatten(0, -2), source.flatten(0, -2), self.features)
        return base + change.reshape(base.shape)

    def at_random(self, base: Tensor, source: Tensor, frame: Frame, seed: int) -> Swap | None:
        """Most of a sparse autoencoder's features are silent, and could show nothing."""
        weights = self.autoencoder.count_differences(base, source).double()
        weights[self.features] = 0
        if not (n_drawn := min(self.rank, int(weights.count_nonzero()))):
            return None
        generator = seeded_generator(seed, "random_subspace")
        return replace(self, features=torch.multinomial(weights, n_drawn, generator=generator))
