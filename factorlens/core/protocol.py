"""All that an analysis may know about a model."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from factorlens.core.batch import Batch, Location
from factorlens.core.episodes import Episodes
from factorlens.core.site import Site
from factorlens.core.task import Task

ABLATION_MODES = ("zero", "identity")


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

    def prepare(self, episodes: Episodes) -> Batch:
        """The episodes as this model takes them, with their tokens' roles. It runs nothing."""

    def predict(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"]:
        """The answers to the queries."""

    def default_sites(self) -> list[Site]:
        """The sites that `sites=None` sweeps."""

    def locate(self, site: Site, episodes: Episodes | None = None) -> Location:
        """A site's tokens in these episodes or, from inside a hook, in the running pass."""

    def ablate_attention(self, mode: str = "zero") -> AbstractContextManager[None]:
        """While it lasts, attention outputs zero, or with `"identity"` its normalised input."""

    def untrained(self, seed: int) -> "Model | None":
        """The same architecture with fresh weights, any ablation, and only the hooks of `train`.

        A model that cannot make one returns `None`, and analyses go without that control.
        """

    def fingerprint(self) -> str:
        """A checksum that tells this model's weights from any other's."""

    def _check_task(self, task: Task) -> None:
        """Refuse a task whose episodes this model would take for something else."""

    def _can_stop_early(self) -> bool:
        """Whether a pass may be abandoned once some hooks have run, with nobody noticing."""
