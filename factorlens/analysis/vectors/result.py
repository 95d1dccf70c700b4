"""A vector that makes a model do a task without examples, and the hook that applies it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from factorlens.analysis.passes import (
    Activation,
    Hook,
    borrowed,
    checked_sites,
    read,
    together,
    with_vectors,
)
from factorlens.analysis.result import Result
from factorlens.core import storage
from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import AnySite, Site, as_site, members, site_from_json, site_to_json
from factorlens.report.plots import plot_map
from factorlens.report.text import literal

MODES = ("add", "patch")

_FIELDS = ("x_context", "y_context", "x_query", "y_query")


def applying(model: Model | None, site: Site, vector: Float[Tensor, "#batch d"], mode: str) -> Hook:
    if model is None and isinstance(site.position, str) and site.position != "readout":
        raise ValueError(f"Free text has no {site.position!r} token. Pass the wrapped model.")

    def apply(activation: Activation, hook: object) -> Activation:
        own = read(model, site, activation)
        if own.shape[-1] != vector.shape[-1]:
            raise ValueError(
                f"The vector has {vector.shape[-1]} dimensions, but {site} has {own.shape[-1]}. "
                "Choose a site of its kind, such as a hook_resid_post."
            )
        new = vector[:, None].to(own).expand_as(own)
        return with_vectors(model, site, activation, own + new if mode == "add" else new)

    return site.hook, apply


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class VectorResult(Result):
    """The result of `task_vector`. `.score` is the model's with the vector and no examples.

    Attributes:
        mode: Whether the score is for adding the vector (`"add"`) or for replacing the activation
            with it (`"patch"`).
    """

    mode: str
    _vectors: Mapping[Site, Float[Tensor, " d"]]
    _fingerprint: str

    @property
    def vector(self) -> Float[Tensor, " d"]:
        """That of the selected site or, in a `Joint`, of its first."""
        assert self.site is not None
        return self._vectors[members(self.site)[0]].clone()

    @usual_defaults()
    def hook(
        self,
        model: Model | None = None,
        *,
        site: AnySite | str | None = None,
        mode: str | None = None,
        scale: float = 1.0,
        allow_other_model: bool = False,
    ) -> Hook:
        """The vector as a TransformerLens hook, `(name, function)`.

        On free text it acts on the prompt's last token, and not on padding or generated tokens.

        Args:
            model: What `wrap` returned, or one of our models. Without it, the weights are not
                checked.
            site: Any site of the vector's width. By default the selected one. A swept site gets the
                vector that was scored there, and any other gets `.vector`.
            mode: `"add"` or `"patch"`. By default the one that was scored.
            scale: A factor on the vector.
            allow_other_model: Accept other weights than those that the vector is from.
        """
        chosen, mode = self.site if site is None else as_site(site), mode or self.mode
        assert chosen is not None
        check_name("mode", mode, MODES)
        if not math.isfinite(scale):
            raise ValueError(f"scale must be finite, got {scale}.")
        if model is not None:
            with borrowed(model):
                checked_sites(model, chosen)
            if not allow_other_model and model.fingerprint() != self._fingerprint:
                raise ValueError(
                    "This vector is from a model with other weights, and need not mean the same "
                    "here. Make it again, or pass allow_other_model=True."
                )
        own = {at: scale * self._vector_at(at)[None] for at in members(chosen)}
        return together([applying(model, at, vector, mode) for at, vector in own.items()], model)

    def _vector_at(self, site: Site) -> Float[Tensor, " d"]:
        for swept, vector in self._vectors.items():
            if site in (swept, replace(swept, position=None)):
                return vector
        return self.vector

    def _pack(self) -> tuple[dict[str, Any], storage.Tensors]:
        sites = list(map(site_to_json, self._vectors))
        record = {"mode": self.mode, "sites": sites, "model_fingerprint": self._fingerprint}
        return record, {
            f"vectors/{n}": each.clone() for n, each in enumerate(self._vectors.values())
        }

    @classmethod
    def _unpack(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> dict[str, Any]:
        sites = map(site_from_json, record["sites"])
        return {
            "mode": record["mode"],
            "_vectors": {site: tensors[f"vectors/{n}"] for n, site in enumerate(sites)},
            "_fingerprint": record["model_fingerprint"],
        }


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FunctionVector(VectorResult):
    """The result of `function_vector`.

    Attributes:
        heads: Those whose mean outputs add up to the vector, the strongest first.
        examples: The episodes that the heads' means are over.
        shuffled: The episodes with shuffled labels, on which the heads' effects were measured.
    """

    heads: tuple[Site, ...]
    examples: Episodes
    shuffled: Episodes
    _effects: Mapping[Site, Sequence[float]]

    @property
    def head_effects(self) -> pd.DataFrame:
        """Every head's indirect effect with its 95% interval, the strongest first."""
        rows = [(at.layer, at.head, *own, at in self.heads) for at, own in self._effects.items()]
        return pd.DataFrame(rows, columns=["layer", "head", "effect", "low", "high", "selected"])

    def plot(self, ax: Axes | None = None) -> Axes:
        """The heads' indirect effects, with a frame around those of the vector."""
        table, label = self.head_effects, "Rise in the right\nanswer's probability"
        ax = plot_map(list(table["layer"]), list(table["head"]), list(table["effect"]), label, ax)
        rows, columns = (sorted(set(table[name])) for name in ("layer", "head"))
        for head in self.heads:
            corner = columns.index(head.head) - 0.5, rows.index(head.layer) - 0.5
            ax.add_patch(Rectangle(corner, 1, 1, fill=False, linewidth=1.5))
        ax.set_title(literal(f"Indirect effects for {self.target}"), fontsize="medium")
        return ax

    def plot_scores(self, ax: Axes | None = None) -> Axes:
        """Every site's score, and the controls."""
        return super().plot(ax)

    def _headline(self) -> str:
        return f"{super()._headline()}, from {len(self.heads)} head{'s' * (len(self.heads) > 1)}"

    def _pack(self) -> tuple[dict[str, Any], storage.Tensors]:
        record, tensors = super()._pack()
        effects = [[site_to_json(at), *own] for at, own in self._effects.items()]
        drawn = {
            f"{name}/{field}": getattr(getattr(self, name), field).clone()
            for name in ("examples", "shuffled")
            for field in _FIELDS
        }
        return {**record, "n_heads": len(self.heads), "effects": effects}, {**tensors, **drawn}

    @classmethod
    def _unpack(cls, record: Mapping[str, Any], tensors: storage.Tensors) -> dict[str, Any]:
        effects = {site_from_json(at): tuple(own) for at, *own in record["effects"]}
        draws: dict[str, Any] = {
            n: storage.under(tensors, f"{n}/") for n in ("examples", "shuffled")
        }
        return {
            **super()._unpack(record, tensors),
            **{name: Episodes(**fields) for name, fields in draws.items()},
            "heads": tuple(effects)[: record["n_heads"]],
            "_effects": effects,
        }


def bare(episodes: Episodes) -> Episodes:
    """With only what a result keeps."""
    return Episodes(episodes.x_context, episodes.y_context, episodes.x_query, episodes.y_query)
