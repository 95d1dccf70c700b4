"""From the images of 3D Shapes, real or rendered, to the vectors that a model is given."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from .._support.options import check_count, check_width
from .._support.tensor_cache import read_cached, read_or_compute
from . import shapes3d_file, shapes_scene, vae
from .shapes_scene import N_ITEMS, Images, check_items

DEFAULT_STEPS = 6000

_MOST_TRAINING_IMAGES = 2**15  # 400 MB


class ImageSource(Protocol):
    """The 480,000 images, numbered in C order over the six factors."""

    @property
    def identity(self) -> str:
        """Equal for two sources only if their pixels are."""

    def images(self, items: Int[Tensor, " n"]) -> Images:
        """These items' images, on the CPU."""


@dataclass(frozen=True)
class Rendered:
    """Our own rendering of the scene."""

    @property
    def identity(self) -> str:
        return f"rendered-{shapes_scene.VERSION}"

    def images(self, items: Int[Tensor, " n"]) -> Images:
        return shapes_scene.render(items)


class Shapes3DFile:
    """The real 3dshapes.h5. Without a path, it is downloaded when pixels are first needed."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path is None else Path(path).expanduser().absolute()

    @property
    def identity(self) -> str:
        """The file's checksum, so that a copy shares the cache and an edited file does not."""
        if self.path is None:
            return str(shapes3d_file.SHAPES3D.checksum)
        status = shapes3d_file.check_exists(self.path).stat()
        return _file_checksum(self.path, status.st_size, status.st_mtime_ns)

    def images(self, items: Int[Tensor, " n"]) -> Images:
        """Each block of 15,000 rows that holds one of the items is unpacked."""
        return shapes3d_file.read_images(self.path, items)


@torch.inference_mode(False)
def encoder_weights(
    source: ImageSource, train_items: Int[Tensor, " n_train"], *, dim: int, steps: int, seed: int
) -> dict[str, Tensor]:
    """The encoder of a VAE that saw only `train_items`: trained once, then read from the cache.

    It trains on at most 32,768 of them, drawn at random. Those also give the `mean` and `scale`
    that standardise an embedding. The order of `train_items` does not matter.
    """
    items = _distinct(train_items)

    def train() -> dict[str, Tensor]:
        order = torch.from_numpy(np.random.RandomState(seed).permutation(len(items)))
        chosen = items[order[: min(_MOST_TRAINING_IMAGES, steps * vae.BATCH_SIZE)]]
        return vae.train_encoder(source.images(chosen), dim=dim, steps=int(steps), seed=int(seed))

    return read_or_compute(_encoder_name(source, items, dim, steps, seed), train)


@torch.inference_mode(False)
def cached_encoder_weights(
    source: ImageSource, train_items: Int[Tensor, " n_train"], *, dim: int, steps: int, seed: int
) -> dict[str, Tensor] | None:
    """What `encoder_weights` would return, or `None` if it would have to train."""
    return read_cached(_encoder_name(source, _distinct(train_items), dim, steps, seed))


@torch.inference_mode(False)
def embed(
    source: ImageSource, weights: Mapping[str, Tensor], items: Int[Tensor, " n"]
) -> Float[Tensor, "n dim"]:
    """These rows of `embed_all`, computed without the rest."""
    distinct, places = check_items(items).unique(return_inverse=True)
    return _embed(source, vae.load_encoder(weights), distinct, progress=False)[places]


@torch.inference_mode(False)
def embed_all(source: ImageSource, weights: Mapping[str, Tensor]) -> Float[Tensor, "480000 dim"]:
    """Every image's standardised posterior mean, by item: computed once, then read from the cache.

    It is computed on the CPU, so that a saved model gets the same inputs with or without a GPU.
    """
    encoder = vae.load_encoder(weights)

    def compute() -> dict[str, Tensor]:
        items = torch.arange(N_ITEMS, device="cpu")
        return {"table": _embed(source, encoder, items, progress=True)}

    key = _key(f"{source.identity} {vae.VERSION}", encoder.state_dict().values())
    return read_or_compute(f"image-embeddings-{key}", compute)["table"]


def _embed(
    source: ImageSource, encoder: vae.Encoder, items: Int[Tensor, " n"], *, progress: bool
) -> Float[Tensor, "n dim"]:
    """The items are sorted, so that a run of all of them is cut where the file's blocks are."""
    embeddings = encoder.mean.new_empty(len(items), len(encoder.mean))
    starts = range(0, len(items), shapes3d_file.BLOCK)
    for start in tqdm(starts, desc="Embedding the images, once", disable=not progress):
        part = slice(start, start + shapes3d_file.BLOCK)
        embeddings[part] = encoder.embed(source.images(items[part]))
    return embeddings


def _distinct(train_items: Int[Tensor, " n_train"]) -> Int[Tensor, " n"]:
    items: Tensor = check_items(train_items).unique()
    if not len(items):
        raise ValueError("There are no training items to train the image encoder on.")
    return items


def _encoder_name(
    source: ImageSource, items: Int[Tensor, " n"], dim: int, steps: int, seed: int
) -> str:
    options = (
        check_width("dim", dim),
        check_count("steps", steps),
        check_count("seed", seed, at_least=0),
    )
    return f"image-encoder-{_key(f'{source.identity} {vae.VERSION} {options}', [items])}"


def _key(recipe: str, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(recipe.encode())
    for tensor in tensors:
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]


@cache
def _file_checksum(path: Path, size: int, modified: int) -> str:
    """The size and time only tell the memo that the file has changed."""
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
