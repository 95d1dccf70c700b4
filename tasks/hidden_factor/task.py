"""Classification by a hidden factor, from Fu et al."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from jaxtyping import Float, UInt8
from torch import Tensor

import factorlens as fl

from .._support import first_rules
from .._support.first_rules import Rules
from .._support.held_data import HoldsData, located
from .._support.label_mappings import DrawnItems, FixedFraction, MappedLabels, item_numbers
from .._support.options import check_count, check_share, check_width
from .factor_items import Items, SyntheticItems
from .image_embeddings import DEFAULT_STEPS
from .image_items import ImageItems, draw_images
from .own_items import OwnItems
from .shapes_scene import FACTORS
from .tangled_items import TangledItems

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_IMAGES, _TANGLED = ("rendered", "shapes3d"), ("tangled", "untangled")
_SYNTHETIC = ("code", "one_hot", *_TANGLED)
_CHANGED = (
    "The embeddings or their factors differ from when the task was saved. Restore them, or leave "
    "out fingerprint= to make a new task of them."
)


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
        n_context: The context length, or the shortest and the longest.
        held_out: The share of items kept for the test split. With 0, all splits share all items.
        code_dim: The length of an image's embedding, or of a `"code"` item.
        vae_steps: How long the VAE is trained.
        item_seed: Fixes the split of the items, the code and the VAE.
        fingerprint: Refuse other embeddings than those of the task that had this among its
            `options`. Saved models use it.
    """

    training = fl.TrainingSettings(
        steps=4000, batch_size=32, optimizer="muon", lr=5e-3, schedule="constant"
    )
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
        vae_steps: int = DEFAULT_STEPS,
        item_seed: int = 0,
        fingerprint: str | None = None,
    ) -> None:
        if check_share("held_out", held_out) == 1:
            raise ValueError("held_out must be below 1, or no item is left to train on.")
        check_width("code_dim", code_dim)
        check_count("vae_steps", vae_steps)
        check_count("item_seed", item_seed, at_least=0)
        kind = _kind_of(items, factor_table, factor_sizes, data)
        self._as_read = {"data": located(data)}
        self._items: Items
        if kind in _IMAGES:
            sizes = _named(factor_sizes, list(FACTORS))
            file = self._as_read["data"]
            self._items = ImageItems(kind, file, sizes, code_dim, vae_steps, held_out, item_seed)
        elif kind in _TANGLED:
            signed = kind == "tangled"
            self._items = TangledItems(_named(factor_sizes, []), signed, held_out, item_seed)
        elif kind in _SYNTHETIC:
            width = code_dim if kind == "code" else None
            self._items = SyntheticItems(_named(factor_sizes, []), width, held_out, item_seed)
        else:

            def read(rules: Rules) -> tuple[OwnItems, str | None]:
                own = OwnItems(items, factor_table, held_out, item_seed, rules)
                return own, own.fingerprint

            self._items = own = first_rules.read_as_saved(read, fingerprint, _CHANGED)
            self._as_read = {**own.held, "fingerprint": own.fingerprint}
            if own.rules is Rules.FIRST:
                first_rules.warn_of_misreading()
        if fingerprint not in (None, self._items.fingerprint):
            raise ValueError(_CHANGED)
        super().__init__(self._items.factor_sizes, fixed_fraction, fixed_until, test_fixed_fraction)
        self.x, self.n_context = self._items.x, n_context

    @property
    def factor_values(self) -> dict[str, tuple[Any, ...]]:
        """What each factor's values 0, 1, … stand for: in your table, or in 3D Shapes's order."""
        return dict(self._items.factor_values)

    def replace(self, **options: Any) -> Self:
        kept: dict[str, Any] = {}
        if isinstance(options.get("items"), str) and options["items"] in _IMAGES + _SYNTHETIC:
            kept |= {"factor_table": None} | (
                {} if options["items"] == "shapes3d" else {"data": None}
            )
        task = super().replace(**{**kept, **options})
        if isinstance(self._items, ImageItems) and isinstance(task._items, ImageItems):
            task._items = task._items.inheriting_from(self._items)
        return task

    def images(self, episodes: fl.Episodes) -> UInt8[Tensor, "batch n 64 64 3"]:
        """The pictures behind x, the context's and then the queries'."""
        if not isinstance(self._items, ImageItems):
            raise ValueError("These items have no images. Use items='rendered' or 'shapes3d'.")
        return self._items.images(item_numbers(episodes).cpu())

    def sample_inputs(
        self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw
    ) -> DrawnItems:
        return self._items.draw(shape, draw)

    def render(self, x: DrawnItems, draw: fl.Draw) -> Float[Tensor, "batch n d_x"]:
        return self._items.render(x)

    def draw_episode(self, episode: fl.Episodes, ax: "Axes") -> None:
        if isinstance(self._items, ImageItems):
            draw_images(self.images(episode)[0], episode.y[0].tolist(), episode.n_context, ax)
        else:
            super().draw_episode(episode, ax)

    def fitted_tensors(self) -> Mapping[str, Tensor]:
        """The VAE's encoder, which other hardware would train to other weights."""
        return self._items.encoder() if isinstance(self._items, ImageItems) else {}

    def with_fitted_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        if not isinstance(self._items, ImageItems) or self._items.has_encoder(tensors):
            return self
        warnings.warn(
            "This model was trained through a VAE that this machine's cache does not hold. "
            "model.task has that VAE, and its copies with the same split keep it. Use those: a "
            "task from make_task would embed the images differently, and the model would fail.",
            stacklevel=5,
        )
        restored = copy.copy(self)
        restored._items = self._items.with_encoder(tensors)
        return restored

    def _data_digest(self) -> str | None:
        if isinstance(self._items, ImageItems) and self._options["items"] == "shapes3d":
            return self._items.identity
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


def _named(sizes: Sequence[int] | Mapping[str, int] | None, names: list[str]) -> dict[str, int]:
    sizes = FACTORS if sizes is None else sizes
    check_width("The number of factors", len(sizes), at_least=0)
    if not isinstance(sizes, Mapping):
        names = names + [f"factor_{index}" for index in range(len(names), len(sizes))]
        sizes = dict(zip(names, sizes, strict=False))
    if len(sizes) < 2:
        raise ValueError(f"factor_sizes needs two or more factors, got {dict(sizes)}.")
    return {n: check_width(f"factor_sizes' {n}", size, at_least=2) for n, size in sizes.items()}
