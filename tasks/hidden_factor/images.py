"""3D Shapes images, real or rendered, and the vectors that a model is given for them."""

import copy
import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

import factorlens as fl

from .._support.cache import Download, fetch, import_extra, read_cached, read_or_compute
from . import shapes_scene, vae
from .items import Grid, Sizes
from .shapes_scene import FACTORS, N_ITEMS, SIZE, Images

SHAPES3D = Download(
    "https://storage.googleapis.com/3d-shapes/3dshapes.h5",
    "3dshapes.h5",
    "sha256:0a0f6ed98baff276a50f3a081a7434d788da63cb135a98189b2a5b5769be1785",
)
# A compressed chunk spans this many images, so reading one of them costs as much as reading all.
BLOCK = 15_000

_MOST_TRAINING_IMAGES = 2**15  # 400 MB
_IMAGES_A_ROW, _GAP, _CAPTION = 9, 6, 18


class ImageItems(Grid):
    """The split is of all the images, and a task with fewer values draws from a part of each."""

    def __init__(self, factors: Sizes, dim: int, held_out: float, seed: int) -> None:
        if any(size > FACTORS.get(name, 0) for name, size in factors):
            raise ValueError(
                f"factor_sizes is {dict(factors)}, but the images have at most {FACTORS}. "
                "Use those names and no larger sizes, or items='code'."
            )
        super().__init__(tuple(FACTORS.items()))
        self.split(held_out, seed)
        self.x, self.for_vae = fl.Continuous(dim), self.train.sort().values.numpy()
        self.factor_values = {
            name: tuple(i * FACTORS[name] // size for i in range(size)) for name, size in factors
        }
        native = dict(zip(FACTORS, super().values(torch.arange(N_ITEMS)).T, strict=True))
        self.table = torch.full((N_ITEMS, len(factors)), -1, dtype=torch.int8)
        for column, (name, kept) in zip(self.table.T, self.factor_values.items(), strict=True):
            for number, value in enumerate(kept):
                column[native[name] == value] = number
        is_kept = (self.table >= 0).all(-1)
        self.train, self.test = (pool[is_kept[pool]] for pool in (self.train, self.test))
        if not (len(self.train) and len(self.test)):
            raise ValueError(f"With held_out={held_out}, a split has no image of these values.")

    def values(self, numbers: Int[Tensor, "*n"]) -> Int[Tensor, "*n n_factors"]:
        return self.table[numbers].long()


class Recipe(NamedTuple):
    """All that decides the VAE. It is not the task's factors, so every such task shares one."""

    kind: str
    path: str | None
    dim: int
    steps: int
    seed: int
    held_out: float


class Embedder:
    """The images, and the encoder of a VAE that saw only training images, each on first use."""

    def __init__(self, recipe: Recipe, items: ImageItems) -> None:
        self.recipe, self._items = recipe, items
        self._identity: str | None = None
        self._weights: Mapping[str, Tensor] | None = None
        self._tables: dict[torch.device, Float[Tensor, "n_images dim"]] = {}

    def identity(self, *, checked: bool = True) -> str:
        """Of the pixels when they were first used. A copy of a file has the same."""
        if checked or not self._identity:
            now = _identity_of(self.recipe)
            self._identity = self._identity or now
            if now != self._identity:
                raise ValueError(
                    f"{self.recipe.path} has changed since this task first read it. Restore it, "
                    "or make a new task."
                )
        return self._identity

    def images(self, numbers: Int[Tensor, " n"]) -> Images:
        self.identity()
        if self.recipe.kind == "rendered":
            return shapes_scene.render(numbers)
        return read_images(self.recipe.path, numbers)

    @torch.inference_mode(False)
    def weights(self) -> Mapping[str, Tensor]:
        """The encoder's: trained once, on a random sample, and then read from the cache."""
        _, _, dim, steps, seed, _ = self.recipe

        def train() -> dict[str, Tensor]:
            chosen = np.random.RandomState(seed).permutation(self._items.for_vae)
            chosen = chosen[: min(_MOST_TRAINING_IMAGES, steps * vae.BATCH_SIZE)]
            return vae.train_encoder(self.images(torch.from_numpy(chosen)), dim, steps, seed)

        self._weights = self._weights or read_or_compute(self._name(), train)
        return self._weights

    @torch.inference_mode(False)
    def has_weights(self, weights: Mapping[str, Tensor]) -> bool:
        """Whether these are the encoder's, without training any."""
        own = self._weights = self._weights or read_cached(self._name())
        if own is None or own.keys() != weights.keys():
            return False
        return all(torch.equal(own[name], weights[name]) for name in own)

    def with_weights(self, weights: Mapping[str, Tensor]) -> Self:
        changed = copy.copy(self)  # which leaves the tables behind
        changed._weights = dict(weights)
        return changed

    def inherit(self, other: Self) -> None:
        """Take over what the other has read or trained, as far as the recipes agree."""
        if (other.recipe.kind, other.recipe.path) == (self.recipe.kind, self.recipe.path):
            self._identity = other._identity
        if other.recipe == self.recipe and other._weights:
            self._weights, self._tables = other._weights, other._tables

    def embed(self, numbers: Int[Tensor, "batch n"]) -> Float[Tensor, "batch n dim"]:
        if numbers.device not in self._tables:
            with torch.inference_mode(False):
                self._tables[numbers.device] = self._embed_all().to(numbers.device)
        return self._tables[numbers.device][numbers]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tables": {}}  # a sweep's worker reads them from the cache

    def _embed_all(self) -> Float[Tensor, "n_images dim"]:
        """On the CPU, so that a saved model gets the same inputs with or without a GPU."""
        encoder = vae.load_encoder(self.weights())

        def compute() -> dict[str, Tensor]:
            table = encoder.mean.new_empty(N_ITEMS, len(encoder.mean))
            blocks = torch.arange(N_ITEMS, device="cpu").split(BLOCK)
            for block in tqdm(blocks, desc="Embedding the images, once"):
                table[block] = encoder.embed(self.images(block))
            return {"table": table}

        weights = (each.numpy() for each in encoder.state_dict().values())
        return read_or_compute(f"image-embeddings-{self._key('', *weights)}", compute)["table"]

    def _name(self) -> str:
        options = (self.recipe.dim, self.recipe.steps, self.recipe.seed)
        return f"image-encoder-{self._key(f' {options}', self._items.for_vae)}"

    def _key(self, options: str, *arrays: NDArray[Any]) -> str:
        recipe = f"{self.identity()} {vae.VERSION}{options}".encode()
        return hashlib.sha256(recipe + b"".join(each.tobytes() for each in arrays)).hexdigest()[:16]


def _identity_of(recipe: Recipe) -> str:
    if recipe.kind == "rendered":
        return f"rendered-{shapes_scene.VERSION}"
    if recipe.path is None:
        return str(SHAPES3D.checksum)
    if not (path := Path(recipe.path)).is_file():
        raise FileNotFoundError(
            f"There is no file at {path}. Pass the path of {SHAPES3D.name} as data=, or leave "
            "data out to download it."
        )
    return _checksum(path, path.stat().st_size, path.stat().st_mtime_ns)


@cache
def _checksum(path: Path, size: int, modified: int) -> str:
    """The size and time only tell the memo that the file has changed."""
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def read_images(given: str | None, numbers: Int[Tensor, " n"]) -> Images:
    """Rows of the real file, which unpacks to 5.9 GB. Without a path, it is downloaded."""
    h5py = import_extra("h5py", "shapes3d", SHAPES3D.name)  # before the download
    path = fetch(SHAPES3D) if given is None else Path(given)
    images = torch.empty(len(numbers), SIZE, SIZE, 3, dtype=torch.uint8, device="cpu")
    try:
        with h5py.File(path, "r") as file:
            _check_layout(file.get("images"), file.get("labels"), path)
            for block in (numbers // BLOCK).unique():
                rows = numbers[places := numbers // BLOCK == block]
                span = torch.from_numpy(file["images"][int(rows.min()) : int(rows.max()) + 1])
                images[places] = span[rows - rows.min()]
    except OSError as error:
        raise OSError(
            f"Could not read {path} as HDF5. If it is damaged or cut short, delete it and get it "
            f"again from {SHAPES3D.url}. The cause: {error}"
        ) from error
    return images


def _check_layout(images: Any, labels: Any, path: Path) -> None:
    """The task takes an image's factors from its row number, so any other order mislabels it."""
    shapes = [(N_ITEMS, SIZE, SIZE, 3), (N_ITEMS, len(FACTORS))]
    found = [getattr(each, "shape", None) for each in (images, labels)]
    if found != shapes or images.dtype != np.uint8 or labels.dtype.kind not in "fiu":
        raise ValueError(
            f"{path} is not 3D Shapes, which has uint8 'images' and numeric 'labels' of shapes "
            f"{shapes}. It has {images} and {labels}."
        )
    indices = np.unravel_index(np.arange(N_ITEMS), tuple(FACTORS.values()))
    for name, column, index in zip(FACTORS, labels[:].T, indices, strict=True):
        is_wrong = (np.unique(column, return_inverse=True)[1] != index) | ~np.isfinite(column)
        for row in np.flatnonzero(is_wrong)[:1]:
            raise ValueError(
                f"The labels of {path} are not in C order over {', '.join(FACTORS)}: {name} is "
                f"{column[row]:g} in row {row}. Images would get the wrong factors. Use the "
                f"original file, {SHAPES3D.url}."
            )


def draw_images(images: Images, labels: Sequence[int], n_context: int, ax: Axes) -> None:
    """Rows of pictures, each above its label."""
    side = images.shape[1]
    columns = min(len(images), max(_IMAGES_A_ROW, math.ceil(math.sqrt(2 * len(images)))))
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        row, column = divmod(index, columns)
        left, top = column * (side + _GAP), row * (side + _CAPTION)
        ax.imshow(image.numpy(), extent=(left, left + side, top + side, top))
        text, colour = (f"query: {label}", "#D55E00") if index >= n_context else (label, "black")
        style: dict[str, Any] = {"color": colour, "ha": "center", "va": "top", "fontsize": "small"}
        ax.text(left + side / 2, top + side + 2, str(text), **style)
    rows = math.ceil(len(images) / columns)
    ax.set(xlim=(0, columns * (side + _GAP)), ylim=(rows * (side + _CAPTION), 0))
    ax.set_axis_off()
