"""Classification by a hidden factor, from Fu et al."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from jaxtyping import Float, UInt8
from matplotlib.axes import Axes
from torch import Tensor

import factorlens as fl
from factorlens.core.migrations import CHANGED, read_as_saved

from .._support.held_data import HoldsData, located
from .._support.label_mappings import DrawnItems, FixedFraction, MappedLabels
from .._support.options import WITH_MUON, check_count, check_share, check_width
from .images import Embedder, ImageItems, Recipe, draw_images
from .items import CodedItems, Items, Sizes, TangledItems
from .own_items import OwnItems
from .shapes_scene import FACTORS

_IMAGES, _TANGLED = ("rendered", "shapes3d"), ("tangled", "untangled")
_SYNTHETIC = ("code", "one_hot", *_TANGLED)
_WIDEST_IMAGE_CODE = 2048  # the embeddings of all the images then take 4 GB


class HiddenFactor(HoldsData, MappedLabels):
    """Items have several factors. In each episode one of them decides the label.

    The latent `factor` says which, and `mapping` permutes that factor's values into labels. The
    fixed mapping is the identity. Test episodes use items that no other split has.

    Args:
        factor_sizes: How many values each factor has, as a dict by name or a list. By default,
            the six factors of 3D Shapes. For images, name some of those, or list the sizes of the
            first few: they take that many evenly spaced values, and the others vary freely.
        items: What the model sees. `"rendered"` and `"shapes3d"` are our own and the real 3D Shapes
            images, through a VAE. `"one_hot"` concatenates the factors' one-hots, and `"code"` is a
            fixed random nonlinear code of them. In `"tangled"` items no linear map can read the
            factors, and `"untangled"` are the same items with the factors readable. Or your own
            `[n_items, d]` embeddings, as an array or the path of a `.npy` file.
        factor_table: For your own embeddings, a column for each factor and a row for each item: a
            DataFrame, a dict of columns, or the path of a CSV file.
        data: For `"shapes3d"`, the path of `3dshapes.h5`. By default it is downloaded.
        fixed_fraction: The share of training episodes with the fixed mapping: 1 for D_fix, 0 for
            D_rnd, 0.5 for both, or a function of the training step.
        fixed_until: From this training step on, every mapping is random. With `fixed_fraction=1`,
            that is D_fix→rnd.
        test_fixed_fraction: The share of validation and test episodes with the fixed mapping.
        held_out: The share of items kept for the test split. With 0, all splits share all items.
        code_dim: The length of an image's embedding, or of a `"code"` item.
        vae_steps: How long the VAE is trained.
        item_seed: Fixes the split of the items, the code and the VAE.
        fingerprint: Refuse other embeddings than those of the task that had this among its
            `options`. Saved models use it.

    Attributes:
        factor_values: What each factor's values 0, 1, … stand for: in your table, or in 3D
            Shapes's order.
    """

    factor_values: dict[str, tuple[Any, ...]]
    training = dataclasses.replace(WITH_MUON, steps=4000, schedule="constant")
    _data_options = ("items", "factor_table", "data", "fingerprint")

    def __init__(
        self,
        *,
        factor_sizes: Sequence[int] | Mapping[str, int] | None = None,
        items: Any = "rendered",
        factor_table: Any = None,
        data: str | os.PathLike[str] | None = None,
        fixed_fraction: FixedFraction = 0.5,
        fixed_until: int | None = None,
        test_fixed_fraction: float = 0.0,
        n_context: fl.ContextLength = 40,
        held_out: float = 0.2,
        code_dim: int = 32,
        vae_steps: int = 6000,
        item_seed: int = 0,
        fingerprint: str | None = None,
    ) -> None:
        if check_share("held_out", held_out) == 1:
            raise ValueError("held_out must be below 1, or no item is left to train on.")
        dim, steps = check_width("code_dim", code_dim), check_count("vae_steps", vae_steps)
        seed = check_count("item_seed", item_seed, at_least=0)
        kind = _kind_of(items, factor_table, factor_sizes, data)
        self._as_read = {"data": located(data)}
        self._items: Items
        self._embedder: Embedder | None = None
        if kind is None:
            read = partial(OwnItems, items, factor_table, held_out, seed)
            self._items = own = read_as_saved(read, fingerprint)
            self._as_read = {**own.held, "fingerprint": own.fingerprint}
        elif fingerprint is not None:
            raise ValueError(CHANGED)
        elif kind in _IMAGES:
            check_count("For images, code_dim", dim, at_most=_WIDEST_IMAGE_CODE)
            images = ImageItems.shared(_named(factor_sizes, list(FACTORS)), dim, held_out, seed)
            recipe = Recipe(kind, located(data), dim, steps, seed, held_out)
            self._items, self._embedder = images, Embedder(recipe, images)
        elif kind in _TANGLED:
            signed = kind == "tangled"
            self._items = TangledItems.shared(_named(factor_sizes, []), signed, held_out, seed)
        else:
            width = dim if kind == "code" else None
            self._items = CodedItems.shared(_named(factor_sizes, []), width, held_out, seed)
        self.factor_values = dict(self._items.factor_values)
        sizes = {name: len(values) for name, values in self.factor_values.items()}
        super().__init__(sizes, fixed_fraction, fixed_until, test_fixed_fraction)
        self.x, self.n_context = self._items.x, n_context

    def replace(self, **options: Any) -> Self:
        if isinstance(kind := options.get("items"), str) and kind in _IMAGES + _SYNTHETIC:
            stale = ["factor_table"] if kind == "shapes3d" else ["factor_table", "data"]
            options = dict.fromkeys(stale) | options
        task = super().replace(**options)
        if self._embedder and task._embedder:
            task._embedder.inherit(self._embedder)
        return task

    def images(self, episodes: fl.Episodes) -> UInt8[Tensor, "batch n 64 64 3"]:
        """The pictures behind x, the context's and then the queries'."""
        if not self._embedder:
            raise ValueError("These items have no images. Use items='rendered' or 'shapes3d'.")
        numbers = self._numbers(episodes).cpu()
        return torch.unflatten(self._embedder.images(numbers.flatten()), 0, numbers.shape)

    def sample_inputs(
        self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw
    ) -> DrawnItems:
        items = self._items.on(draw.device)
        numbers = items.draw(shape, draw)
        return torch.cat([items.values(numbers), numbers[..., None]], dim=-1)

    def render(self, x: DrawnItems, draw: fl.Draw) -> Float[Tensor, "batch n d_x"]:
        if self._embedder:
            return self._embedder.embed(x[..., -1])
        return self._items.on(x.device).render(x)

    def draw_episode(self, episode: fl.Episodes, ax: Axes) -> None:
        if self._embedder:
            draw_images(self.images(episode)[0], episode.y[0].tolist(), episode.n_context, ax)
        else:
            super().draw_episode(episode, ax)

    def fitted_tensors(self) -> Mapping[str, Tensor]:
        """The VAE's encoder, which other hardware would train to other weights."""
        return self._embedder.weights() if self._embedder else {}

    def with_fitted_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        if not self._embedder or self._embedder.has_weights(tensors):
            return self
        warnings.warn(
            "This model was trained through a VAE that this machine's cache does not hold. "
            "model.task has that VAE, and its copies with the same split keep it. Use those: a "
            "task from make_task would embed the images differently, and the model would fail.",
            stacklevel=5,
        )
        restored = copy.copy(self)
        restored._embedder = self._embedder.with_weights(tensors)
        return restored

    def _data_digest(self) -> str | None:
        if self._embedder and self._embedder.recipe.kind == "shapes3d":
            return self._embedder.identity(checked=False)
        return super()._data_digest()


def _kind_of(items: Any, factor_table: Any, factor_sizes: Any, data: Any) -> str | None:
    """The name of a built-in kind of items, or `None` for the user's own."""
    kind = items if isinstance(items, str) and not items.lower().endswith(".npy") else None
    if kind not in (None, *_IMAGES, *_SYNTHETIC):
        raise ValueError(
            f"Unknown items {items!r}. Use {', '.join(map(repr, _IMAGES + _SYNTHETIC))}, or your "
            "own embeddings as an array or a .npy file."
        )
    if data is not None and kind != "shapes3d":
        raise ValueError("data= is the path of 3dshapes.h5, so it needs items='shapes3d'.")
    if kind is not None and factor_table is not None:
        raise ValueError("factor_table= describes your own embeddings. Pass those as items=.")
    if kind is None and factor_sizes is not None:
        raise ValueError("With your own embeddings, the table gives the sizes. Drop factor_sizes=.")
    return kind


def _named(sizes: Sequence[int] | Mapping[str, int] | None, names: list[str]) -> Sizes:
    sizes = FACTORS if sizes is None else sizes
    check_width("The number of factors", len(sizes), at_least=0)
    if not isinstance(sizes, Mapping):
        names = names + [f"factor_{index}" for index in range(len(names), len(sizes))]
        sizes = dict(zip(names, sizes, strict=False))
    if len(sizes) < 2:
        raise ValueError(f"factor_sizes needs two or more factors, got {dict(sizes)}.")
    return tuple((n, check_width(f"factor_sizes' {n}", v, at_least=2)) for n, v in sizes.items())
