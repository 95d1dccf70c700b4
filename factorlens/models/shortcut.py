"""Running a model again from a site, without recomputing the tokens that the site cannot reach."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.memory import free_memory
from factorlens.core.site import Site
from factorlens.models.attention import Mask, Past
from factorlens.models.tokens import Layout

if TYPE_CHECKING:
    from factorlens.models.base import HookedModel

Answers = Float[Tensor, "batch n_query d_out"]

_SHARE_OF_MEMORY = 0.5


class Tail(NamedTuple):
    """The last tokens of `blocks`: the queries, or the readout token.

    Attributes:
        first_block: From this block on, a change to them reaches the answers through them alone.
        mask: What they attend to, among all the tokens.
    """

    first_block: int
    first_token: int
    mask: Mask


class TailShortcut:
    """Keeps the tail's residual stream, and the keys and values of the tokens before it."""

    def __init__(
        self, model: "HookedModel", episodes: Episodes, tail: Tail, sites: Sequence[Site]
    ) -> None:
        self._model, self._tail, self._n_episodes = model, tail, len(episodes)
        self._layout: Layout = model._tokenizer.layout(episodes)
        entries = {site: self._entry(site, episodes) for site in sites}
        self.sites = {site: entry for site, entry in entries.items() if entry is not None}
        self._first_block = min(self.sites.values(), default=len(model.blocks))
        self._kept: dict[tuple[str, int], Tensor] = {}

    def fits(self) -> bool:
        cfg, n_blocks = self._model.cfg, len(self._model.blocks) - self._first_block
        per_episode = n_blocks * self._tail.first_token * 2 * cfg.n_heads * cfg.d_head
        n_bytes = self._n_episodes * per_episode * cfg.dtype.itemsize
        return n_bytes <= _SHARE_OF_MEMORY * free_memory(self._model.device)

    def record(self, batch: Episodes, rows: slice) -> Answers:
        model, first = self._model, self._tail.first_token

        def keep(key: tuple[str, int], value: Tensor) -> None:
            if key not in self._kept:
                self._kept[key] = value.new_empty(self._n_episodes, *value.shape[1:])
            self._kept[key][rows] = value

        def keep_stream(entry: int, value: Tensor) -> None:
            keep(("stream", entry), value[:, first:])

        def keep_past(key: tuple[str, int], value: Tensor) -> None:
            keep(key, value[:, :first].transpose(1, 2))

        with ExitStack() as stack:

            def watch(module: torch.nn.Module, see: Callable[[Tensor], None]) -> None:
                stack.enter_context(module.register_forward_pre_hook(lambda _, args: see(args[0])))

            for entry in set(self.sites.values()):
                watch([*model.blocks, model.ln_final][entry], partial(keep_stream, entry))
            for number in range(self._first_block, len(model.blocks)):
                for name in ("k", "v"):
                    hook = model.hook_dict[f"blocks.{number}.attn.hook_{name}"]
                    watch(hook, partial(keep_past, (name, number)))
            answers = model.predict(batch)
        keep(("queries", 0), model.to_tokens(batch)[:, :, self._layout.first_query :])
        return answers

    def resume(self, site: Site, rows: Int[Tensor, " batch"]) -> Answers:
        model, entry, rows = self._model, self.sites[site], rows.to(self._model.device)

        def kept(name: str, number: int) -> Tensor:
            return self._kept[name, number].index_select(0, rows)

        with model._running(self._layout, self._tail.first_token):
            resid = kept("stream", entry)
            if entry:
                resid = model.hook_dict[f"blocks.{entry - 1}.hook_resid_post"](resid)
            for number in range(entry, len(model.blocks)):
                is_ablated = ("k", number) not in self._kept
                past = None if is_ablated else Past(kept("k", number), kept("v", number))
                resid = model.blocks[number](resid, self._tail.mask, past=past)
            outputs = model._answer(model.ln_final(resid), kept("queries", 0))
        return model._tokenizer.y.from_standard(outputs)

    def _entry(self, site: Site, episodes: Episodes) -> int | None:
        """The first block to run again, or `None` if the site reaches beyond the tail."""
        if site.position is None:  # an ablation then takes every token
            return None
        after_blocks = len(self._model.blocks)
        if site.hook.startswith(("hook_bottleneck", "predictor.")):
            return after_blocks
        if not is_in_stack(site.hook):
            return None
        if int(self._model.locate(site, episodes).positions.min()) < self._tail.first_token:
            return None
        if site.layer is None:
            return after_blocks
        entry = site.layer + site.hook.endswith("hook_resid_post")
        return entry if entry >= self._tail.first_block else None


def is_in_stack(hook: str) -> bool:
    """Whether a shortcut shows this hook the tail alone."""
    return hook.startswith(("blocks.", "ln_final."))
