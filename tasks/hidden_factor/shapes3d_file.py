"""Reading the real 3dshapes.h5, which unpacks to 5.9 GB, a block at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from .._support.downloads import Download, fetch
from .shapes_scene import FACTORS, N_ITEMS, SIZE, Images, check_items

SHAPES3D = Download(
    "https://storage.googleapis.com/3d-shapes/3dshapes.h5",
    "3dshapes.h5",
    "sha256:0a0f6ed98baff276a50f3a081a7434d788da63cb135a98189b2a5b5769be1785",
)
# A compressed chunk spans this many images, so reading one of them costs as much as reading all.
BLOCK = 15_000

_SHAPES = {"images": (N_ITEMS, SIZE, SIZE, 3), "labels": (N_ITEMS, len(FACTORS))}


def read_images(path: Path | None, items: Int[Tensor, " n"]) -> Images:
    """These rows of the file, which is downloaded if there is no path. Each block is read once."""
    items = check_items(items)
    images = torch.empty(len(items), SIZE, SIZE, 3, dtype=torch.uint8, device="cpu")
    with _open_images(path) as stored:
        for places in by_block(items):
            rows = items[places].numpy()
            first, last = rows.min(), rows.max()
            # Straight into the result, so that only one block is held beside it.
            span = stored[first : last + 1]
            for place, row in zip(places.tolist(), rows - first, strict=True):
                images[place] = torch.from_numpy(span[row])
            del span
    return images


def by_block(items: Int[Tensor, " n"]) -> Iterator[Int[Tensor, " in_block"]]:
    """The places in `items` of each block's items."""
    blocks = items // BLOCK
    for block in blocks.unique():
        yield (blocks == block).nonzero()[:, 0]


def check_exists(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file at {path}. Pass the path of {SHAPES3D.name} as data=, or leave "
            "data out to download it."
        )
    return path


@contextmanager
def _open_images(path: Path | None) -> Iterator[Any]:
    try:
        import h5py  # before the download, which would be no use without it
    except ImportError as error:
        raise ImportError(
            f"Reading {SHAPES3D.name} needs h5py: pip install 'factorlens-icl[shapes3d]'"
        ) from error

    path = fetch(SHAPES3D) if path is None else check_exists(path)
    try:
        with h5py.File(path, "r") as file:
            for name, shape in _SHAPES.items():
                if not isinstance(file.get(name), h5py.Dataset):
                    raise ValueError(f"{path} is not 3D Shapes: it has no data set {name!r}.")
                if file[name].shape != shape:
                    raise ValueError(
                        f"{path} is not 3D Shapes: {name!r} has shape {file[name].shape}, "
                        f"not {shape}."
                    )
            images, labels = file["images"], file["labels"]
            if images.dtype != np.uint8 or labels.dtype.kind not in "fiu":
                raise ValueError(
                    f"{path} is not 3D Shapes: 'images' must be uint8 and 'labels' numbers, got "
                    f"{images.dtype} and {labels.dtype}."
                )
            _check_order(labels[:], path)
            yield images
    except OSError as error:
        raise OSError(
            f"Could not read {path} as HDF5. If it is damaged or cut short, delete it and get it "
            f"again from {SHAPES3D.url}. The cause: {error}"
        ) from error


def _check_order(labels: Float[np.ndarray, "items factors"], path: Path) -> None:
    """The task takes an image's factors from its row number, so any other order mislabels it."""
    indices = np.unravel_index(np.arange(N_ITEMS), tuple(FACTORS.values()))
    for (name, size), column, index in zip(FACTORS.items(), labels.T, indices, strict=True):
        values = np.unique(column)
        if not np.isfinite(values).all():
            problem = "holds NaN or infinity"
        elif len(values) != size:
            problem = f"takes {len(values)} values, not {size}"
        elif len(wrong := np.flatnonzero(column != values[index])):
            row = wrong[0]
            problem = f"is {column[row]:g} in row {row}, where {values[index[row]]:g} belongs"
        else:
            continue
        raise ValueError(
            f"The labels of {path} are not in C order over {', '.join(FACTORS)}: {name} {problem}. "
            f"Images would get the wrong factors. Use the original file, {SHAPES3D.url}."
        )
