"""All that an analysis may know about a model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from factorlens.core.episodes import Episodes
from factorlens.core.site import Site

ABLATION_MODES = ("zero", "identity")
NO_ITEM = -1


class NoSuchRoleError(ValueError):
    """A hook point has no token of the role asked for."""


class Location(NamedTuple):
    """The tokens that a site means.

    Attributes:
        site: The site, with the natural position filled in.
        positions: Indices into the hook's position axis. One row serves every episode.
        items: The example that each position belongs to, counting the context and then the
            queries, or `NO_ITEM`.
    """

    site: Site
    positions: Int[Tensor, "#batch k"]
    items: Int[Tensor, " k"]


class Shortcut(Protocol):
    """Runs some episodes again from a site, and recomputes only what the site can change."""

    @property
    def sites(self) -> Collection[Site]:
        """Those of the sites asked for that it serves."""

    def skips_context(self, site: Site) -> bool:
        """Whether only a few tokens are recomputed, so that many episodes can share a pass."""

    def record(self, batch: Episodes, rows: slice) -> Float[Tensor, "batch n_query d_out"]:
        """An ordinary pass over these rows, of which it keeps what `resume` needs."""

    def verify(self, answers: Float[Tensor, "batch n_query d_out"]) -> None:
        """Stop serving any site from which the first rows do not get these answers again."""

    def resume(
        self, site: Site, rows: Int[Tensor, " batch"]
    ) -> Float[Tensor, "batch n_query d_out"]:
        """The answers for recorded rows, under whatever hook is now at the site."""


@runtime_checkable
class Model(Protocol):
    """What the analyses use of an in-context learner.

    It is for annotations. Do not implement it yourself, because it may gain members.
    """

    _ablation: str | None

    @property
    def hook_dict(self) -> Mapping[str, Any]:
        """The `HookPoint`s by name."""

    @property
    def device(self) -> torch.device:
        """Where the weights are."""

    def modules(self) -> Iterator[nn.Module]:
        """Every torch module, so that an analysis can restore modes and gradient flags."""

    def to_tokens(self, episodes: Episodes) -> Shaped[Tensor, "batch ... pos"]:
        """The model's input, which holds no query label."""

    def predict(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"]:
        """The answers to the queries."""

    def default_sites(self) -> list[Site]:
        """The sites that `sites=None` sweeps."""

    def locate(self, site: Site, episodes: Episodes | None = None) -> Location:
        """A site's tokens in these episodes or, from inside a hook, in the running pass."""

    def ablate_attention(self, mode: str = "zero") -> AbstractContextManager[None]:
        """While it lasts, attention outputs zero, or with `"identity"` its normalised input."""

    def untrained(self, seed: int) -> "Model | None":
        """The same architecture with fresh weights and no hooks, and ablated if this one is.

        A model that cannot make one returns `None`, and analyses go without that control.
        """

    def fingerprint(self) -> str:
        """A checksum that tells this model's weights from any other's."""

    def _episodes_per_pass(self, episodes: Episodes, most: int) -> int:
        """How many of these to run at once. With a user's hook on the model, `most`."""

    def _can_stop_early(self) -> bool:
        """Whether a pass may be abandoned once some hooks have run, with nobody noticing."""

    def _shortcut(self, episodes: Episodes, sites: Sequence[Site]) -> Shortcut | None:
        """A way to resume from some of these sites, if there is a sound one."""
