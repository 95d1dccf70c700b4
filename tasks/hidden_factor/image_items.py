"""3D Shapes images as the items of `hidden_factor`."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor

import factorlens as fl

from .._support.device_tables import on_device
from .._support.label_mappings import DrawnItems, numbered, pick
from .factor_items import Grid, Items, make_grid
from .image_embeddings import (
    ImageSource,
    Rendered,
    Shapes3DFile,
    cached_encoder_weights,
    embed_all,
    encoder_weights,
)
from .shapes_scene import FACTORS, N_ITEMS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDEST_CODE = 2048  # the embeddings of all the images then take 4 GB
_IMAGES_A_ROW, _GAP, _CAPTION = 9, 6, 18


class _Selection(NamedTuple):
    values: Int[Tensor, "n_images n_factors"]  # -1 for a value that the task leaves out
    train: Int[Tensor, " n_train"]
    test: Int[Tensor, " n_test"]


class _Recipe(NamedTuple):
    """All that decides the VAE. It is not the task's factors, so every such task shares one."""

    kind: str
    path: str | None
    dim: int
    steps: int
    held_out: float
    seed: int


class ImageItems(Items):
    """The split is of all the images, and a task with fewer values draws from a part of each."""

    def __init__(
        self,
        kind: str,
        path: str | None,
        factor_sizes: Mapping[str, int],
        dim: int,
        steps: int,
        held_out: float,
        seed: int,
    ) -> None:
        if any(size > FACTORS.get(name, 0) for name, size in factor_sizes.items()):
            raise ValueError(
                f"factor_sizes is {dict(factor_sizes)}, but the images have at most {FACTORS}. "
                "Use those names and no larger sizes, or items='code'."
            )
        if dim > _WIDEST_CODE:
            raise ValueError(f"code_dim is {dim:,}, and the limit for images is {_WIDEST_CODE:,}.")
        self.factor_sizes, self.x = factor_sizes, fl.Continuous(dim)
        self._recipe = _Recipe(kind, path, dim, steps, held_out, seed)
        self._source: ImageSource = Rendered() if kind == "rendered" else Shapes3DFile(path)
        self._identity: str | None = None
        self._encoder: Mapping[str, Tensor] | None = None
        self._embeddings: dict[torch.device, Float[Tensor, "n_images dim"]] = {}

    @property
    def identity(self) -> str:
        """That of the images when they were first used."""
        self._identity = self._identity or self._source.identity
        return self._identity

    @property
    def factor_values(self) -> Mapping[str, tuple[Any, ...]]:
        return {name: _kept(name, size) for name, size in self.factor_sizes.items()}

    def draw(self, shape: tuple[int, int], draw: fl.Draw) -> DrawnItems:
        sizes, recipe = tuple(self.factor_sizes.items()), self._recipe
        selection = on_device(_select, draw.device, sizes, recipe.held_out, recipe.seed)
        numbers = pick(selection.test if draw.split == "test" else selection.train, shape, draw)
        return numbered(selection.values[numbers].long(), numbers)

    def render(self, drawn: DrawnItems) -> Float[Tensor, "batch n d_x"]:
        if drawn.device not in self._embeddings:
            with torch.inference_mode(False):
                table = embed_all(self._checked_source(), self.encoder())
                self._embeddings[drawn.device] = table.to(drawn.device)
        return self._embeddings[drawn.device][drawn[..., -1]]

    def images(self, numbers: Int[Tensor, "batch n"]) -> UInt8[Tensor, "batch n 64 64 3"]:
        images: Tensor = (
            self._checked_source().images(numbers.flatten()).unflatten(0, numbers.shape)
        )
        return images

    def encoder(self) -> Mapping[str, Tensor]:
        if self._encoder is None:
            self._encoder = encoder_weights(self._checked_source(), **self._vae_options())
        return self._encoder

    def has_encoder(self, weights: Mapping[str, Tensor]) -> bool:
        """Whether these are its weights, without training any."""
        own = self._encoder or cached_encoder_weights(self._checked_source(), **self._vae_options())
        if own is None or own.keys() != weights.keys():
            return False
        self._encoder = own
        return all(torch.equal(own[name], weights[name]) for name in own)

    def with_encoder(self, weights: Mapping[str, Tensor]) -> Self:
        changed = copy.copy(self)
        changed._encoder, changed._embeddings = dict(weights), {}
        return changed

    def inheriting_from(self, other: "ImageItems") -> Self:
        """With the other's encoder, if it is of the same recipe."""
        if other._recipe.path == self._recipe.path and other._recipe.kind == self._recipe.kind:
            self._identity = other._identity
        if other._recipe != self._recipe or other._encoder is None:
            return self
        heir = self.with_encoder(other._encoder)
        heir._embeddings = other._embeddings
        return heir

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_embeddings": {}}  # a sweep's worker reads them from the cache

    def _checked_source(self) -> ImageSource:
        if self.identity != self._source.identity:
            raise ValueError(
                f"{self._recipe.path} has changed since this task first read it. Restore it, or "
                "make a new task."
            )
        return self._source

    def _vae_options(self) -> dict[str, Any]:
        recipe = self._recipe
        train = _all_images(recipe.held_out, recipe.seed).train
        return {"train_items": train, "dim": recipe.dim, "steps": recipe.steps, "seed": recipe.seed}


def draw_images(
    images: UInt8[Tensor, "n 64 64 3"], labels: Sequence[int], n_context: int, ax: "Axes"
) -> None:
    """Rows of pictures, each above its label."""
    side = images.shape[1]
    columns = min(len(images), max(_IMAGES_A_ROW, math.ceil(math.sqrt(2 * len(images)))))
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        row, column = divmod(index, columns)
        left, top = column * (side + _GAP), row * (side + _CAPTION)
        ax.imshow(image.numpy(), extent=(left, left + side, top + side, top))
        is_query = index >= n_context
        ax.text(
            left + side / 2,
            top + side + 2,
            f"query: {label}" if is_query else str(label),
            color="#D55E00" if is_query else "black",
            ha="center",
            va="top",
            fontsize="small",
        )
    rows = math.ceil(len(images) / columns)
    ax.set(xlim=(0, columns * (side + _GAP)), ylim=(rows * (side + _CAPTION), 0))
    ax.set_axis_off()


def _all_images(held_out: float, seed: int) -> Grid:
    return on_device(make_grid, torch.device("cpu"), tuple(FACTORS.values()), held_out, seed)


def _kept(name: str, size: int) -> tuple[int, ...]:
    return tuple(index * FACTORS[name] // size for index in range(size))


def _select(sizes: tuple[tuple[str, int], ...], held_out: float, seed: int) -> _Selection:
    grid = _all_images(held_out, seed)
    native = dict(zip(FACTORS, grid.values(torch.arange(N_ITEMS)).unbind(-1), strict=True))
    columns = []
    for name, size in sizes:
        renumbered = torch.full((FACTORS[name],), -1, dtype=torch.int8)
        renumbered[list(_kept(name, size))] = torch.arange(size, dtype=torch.int8)
        columns.append(renumbered[native[name]])
    values = torch.stack(columns, dim=-1)
    is_kept = (values >= 0).all(-1)
    train, test = (pool[is_kept[pool]] for pool in (grid.train, grid.test))
    if not (len(train) and len(test)):
        raise ValueError(f"With held_out={held_out}, a split has no image of these factor values.")
    return _Selection(values, train, test)
