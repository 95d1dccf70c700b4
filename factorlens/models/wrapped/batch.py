"""Episodes as a wrapped model takes them."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from factorlens.core.batch import Batch, Location
from factorlens.core.episodes import Episodes
from factorlens.core.site import Site
from factorlens.models.nn.observers import is_observed
from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.feeds import Feed
from factorlens.models.wrapped.shortcut import WrappedShortcut, find_shortcut

if TYPE_CHECKING:
    from factorlens.models.wrapped.model import WrappedModel


class WrappedBatch(Batch):
    def __init__(self, model: "WrappedModel", episodes: Episodes) -> None:
        super().__init__(episodes)
        self._model = model

    @cached_property
    def _feed(self) -> Feed:
        return self._model._feed(self.episodes)

    @property
    def has_fixed_layout(self) -> bool:
        return self._feed.has_fixed_layout

    def tokens(self) -> Any:
        return self._model.to_tokens(self.episodes)

    def locate(self, site: Site) -> Location:
        self._model._check_site(site)
        return self._feed.locate(site)

    def episodes_per_pass(self, most: int) -> int:
        if is_observed(*foreign.hook_points(self._model.model)):
            return most
        return min(self._model._feed(self.episodes[:most]).episodes_per_pass() or most, most)

    def shortcut(self, sites: Sequence[Site]) -> WrappedShortcut | None:
        if self._model._ablation is not None:  # each pass checks that every block was ablated
            return None
        return find_shortcut(self._model, self._feed, sites)
