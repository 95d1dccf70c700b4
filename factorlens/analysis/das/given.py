"""A user's own directions or autoencoder features, scored in place of a fitted subspace."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.analysis.das.fitting import Directions, Frame, Pairs, Swap
from factorlens.analysis.das.subspace import DASResult, Subspace
from factorlens.analysis.engine.hooks import evaluating
from factorlens.analysis.engine.runner import BATCH_SIZE
from factorlens.core.checks import check_count, check_finite, listed
from factorlens.core.randomness import seeded_generator, users_defaults

Features = Int[Tensor, " k"]
Activations = Float[Tensor, "n d"]
Codes = Float[Tensor, "n n_features"]
Ranks = int | Iterable[int] | str | None

_ROUNDING = 1e-5  # of directions that were computed in float32, whatever type they come in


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
        ours, theirs = (each.flatten(0, -2).split(BATCH_SIZE) for each in (base, source))
        with self._running() as like:
            counts = [
                (self.encode(own.to(like)) != self.encode(other.to(like))).sum(0)
                for own, other in zip(ours, theirs, strict=True)
            ]
        return torch.stack(counts).sum(0).cpu()

    def change(self, base: Activations, source: Activations, features: Features) -> Activations:
        """What taking these features from the source adds to the base's reconstruction."""
        changes = []
        with self._running() as like:
            for own, other in zip(base.split(BATCH_SIZE), source.split(BATCH_SIZE), strict=True):
                own, taken = own.to(like), self.encode(other.to(like))[:, features]
                # An SAELens autoencoder that normalises its input decodes with the scale of its
                # last `encode`, and only once. So each `decode` follows an `encode` of the base.
                codes = self.encode(own).clone()
                codes[:, features] = taken
                after = self.decode(codes)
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


def marked_as_given(result: DASResult, swap: Swap) -> DASResult:
    """So that a saved result tells what was scored."""
    rows, what = result._rows, "given, not fitted"
    if isinstance(swap, FeatureSwap):
        what = f"an autoencoder's features {swap.features.tolist()}"
        rows = tuple(
            replace(row, label="other features") if row.control == "random_subspace" else row
            for row in rows
        )
    return replace(result, _rows=rows, origin={**result.origin, "Directions": what})


def swaps_of(directions: Any, features: Any, rank: Ranks, at_sites: Sequence[Pairs]) -> list[Swap]:
    """For each rank, the swap of the first so many of the chosen features."""
    d, *others = widths = sorted({pairs.base.shape[-1] for pairs in at_sites})
    if others:
        raise ValueError(
            f"The sites have {widths} dimensions, so no directions fit them all. Name fewer."
        )
    if autoencoder := Autoencoder.of(directions):
        return _feature_swaps(autoencoder, features, rank, at_sites)
    if isinstance(directions, Subspace):
        directions._check_width(at_sites[0].base)
        basis, reader = directions.basis.detach().cpu(), directions.reader
        return [
            Swap(basis[:, chosen], None if reader is None else reader.detach().cpu()[:, chosen])
            for chosen in _choices(features, rank, directions.rank)
        ]
    columns = _as_columns(directions, d, takes_all=features is None and rank is None)
    choices = _choices(features, rank, columns.shape[1])
    swaps = [Swap(_span(columns[:, chosen])) for chosen in choices]
    if swaps[-1].rank < min(len(choices[-1]), d):
        warnings.warn(
            f"The {len(choices[-1])} directions span only {swaps[-1].rank} dimensions at the "
            f"precision of {columns.dtype}, so that is the rank.",
            stacklevel=2,
        )
    return swaps


def _feature_swaps(
    autoencoder: Autoencoder, features: Any, rank: Ranks, at_sites: Sequence[Pairs]
) -> list[Swap]:
    samples = [pairs.base.flatten(0, -2)[:BATCH_SIZE] for pairs in at_sites]
    choices = _choices(features, rank, max(map(autoencoder.count_features, samples)))
    counts = (autoencoder.count_differences(pairs.base, pairs.source) for pairs in at_sites)
    if not any(each[choices[-1]].any() for each in counts):
        warnings.warn(
            "None of the chosen features ever differs between base and source, so swapping them "
            "changes nothing. They may be silent at these tokens.",
            stacklevel=2,
        )
    columns = autoencoder.directions(samples[0], choices[-1])
    return [
        FeatureSwap(_span(columns[:, : len(each)]), autoencoder=autoencoder, features=each)
        for each in choices
    ]


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, list | tuple) and values and all(map(torch.is_tensor, values)):
        values = torch.stack(list(values))
    return values.detach().cpu() if isinstance(values, Tensor) else torch.tensor(np.array(values))


def _as_columns(directions: Any, d: int, takes_all: bool) -> Directions:
    are_rows = hasattr(directions, "components_")  # as in scikit-learn's PCA
    try:
        matrix = _as_tensor(directions.components_ if are_rows else directions)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            "directions must be a vector, a matrix, a fitted PCA, a Subspace, or have encode and "
            f"decode methods; got {type(directions).__name__}."
        ) from error
    shape = list(matrix.shape)
    if matrix.ndim not in (1, 2) or d not in shape[-1 if are_rows else 0 :] or 0 in shape:
        raise ValueError(
            f"The site has {d} dimensions, so directions must be [{d}], [{d}, k] or [k, {d}]; "
            f"got {shape}. To choose among directions by their indices, pass features= as well."
        )
    if matrix.is_complex():
        raise TypeError("directions must be real. For eigenvectors, use eigh in place of eig.")
    check_finite("directions", matrix)
    matrix = matrix if matrix.is_floating_point() else matrix.double()
    if shape == [d, d] and d > 1 and not are_rows:
        if not (takes_all and _span(matrix).shape[1] == d):
            raise ValueError(
                f"directions is {shape}, so either its rows or its columns may be the directions. "
                "Pass only those that you want, as matrix[:k] or as matrix[:, :k]."
            )
        return matrix
    return matrix.reshape(-1, d).T if shape[-1] == d else matrix


def _span(columns: Directions) -> Directions:
    """An orthonormal basis. QR would make up a direction for each column that adds none."""
    check_finite("directions", columns)
    lengths = columns.double().norm(dim=0)
    if not lengths.any():
        raise ValueError("The chosen directions are all zero, so there is nothing to swap.")
    units = (columns.double() / lengths)[:, lengths > 0]
    axes, spreads, _ = torch.linalg.svd(units, full_matrices=False)
    rounding = max(torch.finfo(columns.dtype).eps, _ROUNDING)
    rank = int((spreads > rounding * (1 + (units.shape[1] / len(units)) ** 0.5)).sum())
    if rank < units.shape[1]:
        return torch.as_tensor(axes[:, :rank], dtype=torch.float32)
    basis, triangle = torch.linalg.qr(units)  # orthonormal columns stay as they are
    return torch.as_tensor(basis * triangle.diagonal().sign(), dtype=torch.float32)


def _choices(features: Any, rank: Ranks, n_features: int) -> list[Features]:
    """From the shortest to the longest."""
    chosen = torch.arange(n_features) if features is None else _indices(features, n_features)
    if rank is None:
        return [chosen]
    if isinstance(rank, str):
        raise ValueError(f"rank={rank!r} needs a fit. With directions=, give a number or a list.")
    return [chosen[:count] for count in counts_of(rank, len(chosen))]


def counts_of(rank: int | Iterable[int], at_most: int | None = None) -> list[int]:
    given = listed("rank", rank) if isinstance(rank, Iterable) else [rank]
    if not given:
        raise ValueError("rank is empty. Give at least one.")
    return sorted({check_count("rank", each, at_most=at_most) for each in given})


def _indices(features: Any, n_features: int) -> Features:
    wanted = (
        f"features must be a list of indices from 0 to {n_features - 1}, such as [0], or a mask "
        f"of {n_features} booleans, with at least one feature; got {features!r:.200}."
    )
    if isinstance(features, range):
        features = listed("features", features, at_most=n_features)
    try:
        given = _as_tensor(sorted(features) if isinstance(features, set) else features)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(wanted) from error
    if given.dtype == torch.bool and given.shape == (n_features,):
        given = given.nonzero()[:, 0]
    indices = list(dict.fromkeys(given.tolist())) if given.ndim == 1 else []
    if not indices or not all(type(each) is int and 0 <= each < n_features for each in indices):
        raise ValueError(wanted)
    return torch.tensor(indices)
