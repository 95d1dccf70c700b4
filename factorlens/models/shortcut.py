"""Running a model again from a site, without recomputing what the site cannot reach."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor, nn

from factorlens.core.batch import Answers, Roles
from factorlens.core.checks import free_memory
from factorlens.core.episodes import Episodes, sent
from factorlens.core.site import AnySite, Site, members
from factorlens.models.network import Network, Tail
from factorlens.models.nn.attention import Past

_ROUNDING = 1e-4
_SHARE_OF_MEMORY = 0.5
_COPIES_OF_A_STREAM = 4  # the analysis has yet to collect vectors of about that size, and must fit


class Entry(NamedTuple):
    """Where a pass starts again. The tokens before `first_token` are known by keys and values."""

    block: int
    first_token: int


class BlockShortcut:
    """Keeps the residual stream at each site's entry, and the keys and values after it."""

    def __init__(
        self, model: Network, episodes: Episodes, roles: Roles, tail: Tail, sites: Sequence[Site]
    ) -> None:
        self._model, self._tail, self._n_episodes = model, tail, len(episodes)
        self._layout = model._tokenizer.layout(episodes)
        entries = {site: self._entry(site, roles) for site in sites}
        self.sites = {site: entry for site, entry in entries.items() if entry is not None}
        own, n_blocks = set(self.sites.values()), len(model.blocks)
        # A joint starts at its earliest block, with the tokens that any of its sites needs.
        self._entries = {
            block: Entry(block, min(each.first_token for each in own if each.block >= block))
            for block in {entry.block for entry in own}
        }
        with_past = [entry.block for entry in own if entry.first_token]
        self._blocks_with_past = range(min(with_past, default=n_blocks), n_blocks)
        self._kept: dict[Hashable, Tensor] = {}

    def fits(self) -> bool:
        cfg, n_tokens = self._model.cfg, self._layout.n_tokens
        streams = cfg.d_model * sum(
            n_tokens - entry.first_token for entry in self._entries.values()
        )
        past = len(self._blocks_with_past) * self._tail.first_token * 2 * cfg.n_heads * cfg.d_head
        n_bytes = self._n_episodes * (_COPIES_OF_A_STREAM * streams + past) * cfg.dtype.itemsize
        return n_bytes <= _SHARE_OF_MEMORY * free_memory(self._model.device)

    def skips_context(self, site: AnySite) -> bool:
        return self.start(site).first_token > 0

    def record(self, batch: Episodes, rows: Int[Tensor, " batch"]) -> Answers:
        model = self._model

        def keep(key: Hashable, value: Tensor) -> None:
            if key not in self._kept:
                self._kept[key] = value.new_empty(self._n_episodes, *value.shape[1:])
            self._kept[key][rows.to(value.device)] = value

        def keep_stream(entry: Entry, value: Tensor) -> None:
            keep(entry, value[:, entry.first_token :])

        def keep_past(key: Hashable, value: Tensor) -> None:
            keep(key, value[:, : self._tail.first_token].transpose(1, 2))

        with ExitStack() as stack:

            def watch(module: nn.Module, see: Callable[[Tensor], None]) -> None:
                stack.enter_context(module.register_forward_pre_hook(lambda _, args: see(args[0])))

            for entry in self._entries.values():
                watch([*model.blocks, model.ln_final][entry.block], partial(keep_stream, entry))
            for block in self._blocks_with_past:
                for name, at in (("k", "rot_k" if model.cfg.is_rotary else "k"), ("v", "v")):
                    hook = model.hook_dict[f"blocks.{block}.attn.hook_{at}"]
                    watch(hook, partial(keep_past, (name, block)))
            answers = model.predict(batch)
        keep("queries", model.to_tokens(batch)[..., self._layout.first_query :])
        return answers

    def verify(self, answers: Answers) -> None:
        """A last guard against changes to the model that its modules do not show."""
        for entry, site in {entry: site for site, entry in self.sites.items()}.items():
            resumed = self.resume(site, torch.arange(len(answers)))
            tolerance = max(_ROUNDING, 4 * torch.finfo(resumed.dtype).eps) * answers.abs().max()
            if not (resumed.to(answers) - answers).abs().max() <= tolerance:
                self.sites = {each: own for each, own in self.sites.items() if own != entry}

    def resume(self, site: AnySite, rows: Int[Tensor, " batch"]) -> Answers:
        model, entry, rows = self._model, self.start(site), sent(rows, self._model.device)
        mask = None if self._tail.mask is None else self._tail.mask[entry.first_token :]

        def kept(key: Hashable) -> Tensor:
            return self._kept[key].index_select(0, rows)

        def past_of(block: int) -> Past | None:
            if not entry.first_token or ("k", block) not in self._kept:  # an ablated block has none
                return None
            return Past(*(kept((name, block)) for name in Past._fields))

        with model._running(self._layout, entry.first_token):
            stream = self._entries[entry.block]
            resid = kept(stream)[:, entry.first_token - stream.first_token :]
            if entry.block:
                resid = model.hook_dict[f"blocks.{entry.block - 1}.hook_resid_post"](resid)
            first = self._tail.first_token - entry.first_token
            tail = model._transform(resid, mask, first, entry.block, past_of)
            outputs = model._answer(tail, kept("queries"))
        return model._tokenizer.y.from_standard(outputs)

    def start(self, site: AnySite) -> Entry:
        blocks, first_tokens = zip(*(self.sites[each] for each in members(site)), strict=True)
        return Entry(min(blocks), min(first_tokens))

    def _entry(self, site: Site, roles: Roles) -> Entry | None:
        block, first_token = len(self._model.blocks), self._tail.first_token
        if site.hook.startswith(("hook_bottleneck", "predictor.")):
            return Entry(block, first_token)
        if not is_in_stack(site.hook):
            return None
        if site.layer is not None:
            block = site.layer + site.hook.endswith("hook_resid_post")
        is_in_tail = (
            site.position is not None  # without one, an ablation takes every token
            and int(roles.locate(site).positions.min()) >= first_token
        )
        return Entry(block, first_token if is_in_tail and block >= self._tail.first_block else 0)


def is_in_stack(hook: str) -> bool:
    """Whether a hook's positions are those of `blocks`, some of which a shortcut may skip."""
    return hook.startswith(("blocks.", "ln_final."))
