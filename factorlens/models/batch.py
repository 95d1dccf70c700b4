"""Episodes as our own architectures take them."""

from collections.abc import Sequence

import torch

from factorlens.core.batch import (
    Batch,
    Found,
    Location,
    NoSuchPositionError,
    NoSuchRoleError,
    Roles,
)
from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.site import Site
from factorlens.models.network import Network
from factorlens.models.nn.observers import is_observed
from factorlens.models.nn.tokens import Layout, Tokens
from factorlens.models.pass_sizes import TOKENS_ON_A_GPU, tokens_that_fit
from factorlens.models.shortcut import BlockShortcut

_TOKENS_PER_PASS = 4096  # on a CPU, more are slower, because they outgrow its caches


class LayoutRoles(Roles):
    def __init__(self, model: Network, layout: Layout) -> None:
        self._model, self._layout = model, layout

    def locate(self, site: Site) -> Location:
        check_name("hook", site.hook, self._model.hook_dict)
        return super().locate(site)

    def _natural(self, hook: str) -> str:
        return next(iter(self._model._position_axis(hook, self._layout)[0]))

    def _at_role(self, hook: str, role: str) -> Found:
        roles, items = self._model._position_axis(hook, self._layout)
        if not (positions := list(roles.get(role, ()))):
            raise NoSuchRoleError(
                f"In the {self._model.kind} model, {hook} has no {role!r} token. Use one of the "
                f"roles {[name for name, tokens in roles.items() if tokens]}, or a token index."
            )
        return torch.tensor([positions]), torch.tensor([items[index] for index in positions])

    def _at_index(self, hook: str, index: int) -> Found:
        items = self._model._position_axis(hook, self._layout)[1]
        if not -len(items) <= index < len(items):
            raise NoSuchPositionError(
                f"Position {index} is out of range: {hook} has {len(items)} here."
            )
        return torch.tensor([[index % len(items)]]), torch.tensor([items[index]])


class NativeBatch(Batch):
    def __init__(self, model: Network, episodes: Episodes) -> None:
        super().__init__(episodes)
        self._model, self._layout = model, model._tokenizer.layout(episodes)

    @property
    def has_fixed_layout(self) -> bool:
        return True

    def tokens(self) -> Tokens:
        return self._model.to_tokens(self.episodes)

    def locate(self, site: Site) -> Location:
        return LayoutRoles(self._model, self._layout).locate(site)

    def episodes_per_pass(self, most: int) -> int:
        model, n_tokens = self._model, self._layout.n_tokens
        if model.device.type == "cuda":
            most = max(most, -(-TOKENS_ON_A_GPU // n_tokens))
        if model.device.type not in ("cpu", "cuda") or is_observed(*model.modules()):
            return most
        room = _TOKENS_PER_PASS
        if model.device.type == "cuda":
            room = tokens_that_fit(model.cfg, n_tokens, model.device)
        return min(max(1, room // n_tokens), most)

    def shortcut(self, sites: Sequence[Site]) -> BlockShortcut | None:
        # A hook after the site would see too few tokens, and one before it may not be repeatable.
        tail = self._model._tail(self._layout)
        if tail is None or not self._model._is_as_built():
            return None
        roles = LayoutRoles(self._model, self._layout)
        shortcut = BlockShortcut(self._model, self.episodes, roles, tail, sites)
        return shortcut if shortcut.sites and shortcut.fits() else None
