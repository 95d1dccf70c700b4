"""Episodes as a wrapped model takes them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from factorlens.core.batch import Batch, Location
from factorlens.core.episodes import Episodes
from factorlens.core.site import Site
from factorlens.models.observers import is_observed
from factorlens.models.wrapped import foreign

if TYPE_CHECKING:
    from factorlens.models.wrapped.model import WrappedModel


class WrappedBatch(Batch):
    def __init__(self, model: "WrappedModel", episodes: Episodes) -> None:
        super().__init__(episodes)
        self._model = model

    def tokens(self) -> Any:
        return self._model.to_tokens(self.episodes)

    def locate(self, site: Site) -> Location:
        self._model._check_site(site)
        return self._model._feed(self.episodes).locate(site)

    def episodes_per_pass(self, most: int) -> int:
        if is_observed(*foreign.hook_points(self._model.model)):
            return most
        return min(self._model._feed(self.episodes[:most]).episodes_per_pass() or most, most)

    def shortcut(self, sites: Sequence[Site]) -> None:
        return None
