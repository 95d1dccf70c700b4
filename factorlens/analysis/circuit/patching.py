"""Running episodes with only some heads live, and what each head adds to the response."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import Activation, Hook, hooked
from factorlens.analysis.engine.metrics import Outcome
from factorlens.analysis.engine.runner import BATCH_SIZE, check_room, whole_activations, whole_pass
from factorlens.analysis.token_groups import TokenGroups
from factorlens.analysis.token_table import TokenTable
from factorlens.core.batch import Answers, Rows
from factorlens.core.progress import progress_bar
from factorlens.core.randomness import seeded_generator
from factorlens.core.site import Site

_BACKWARD_SHARE = 3  # of an ordinary pass, since a backward pass keeps every layer's values


class Pass(NamedTuple):
    """Some of the pairs.

    Attributes:
        others: What each layer's heads give in the other episodes, token by token beside these.
    """

    rows: Rows
    tokens: TokenTable
    others: Mapping[str, Activation]


Watch = Callable[[Pass], Sequence[Hook]]


class HeadPatcher:
    """Runs a contrast's target. A head that is not live gives its output in the base instead.

    Attributes:
        columns: For each layer's `hook_z`, where its heads are among all heads.
    """

    def __init__(self, contrast: Contrast, groups: TokenGroups, heads: Sequence[Site]) -> None:
        self.contrast, self.heads, self._groups = contrast, heads, groups
        self._batch, self._base = map(
            contrast.prepare, (contrast.drawn.target, contrast.drawn.base)
        )
        hooks = [each.hook for each in heads]
        self.columns = {h: slice(hooks.index(h), hooks.index(h) + hooks.count(h)) for h in hooks}

    @cached_property
    def passes(self) -> list[Pass]:
        model, found = self.contrast.model, []
        size = max(1, self._batch.episodes_per_pass(BATCH_SIZE) // _BACKWARD_SHARE)
        for rows in self._batch.passes(size):
            hook, theirs = (
                self.heads[0].hook,
                whole_activations(model, self._base, rows, self.columns),
            )
            ours = (
                theirs
                if self._batch.has_fixed_layout
                else whole_activations(model, self._batch, rows, [hook], stop_early=True)
            )
            width = ours[hook].shape[1]
            tokens = TokenTable.of(self._groups, hook, width, self._batch, self._base, rows)
            found.append(
                Pass(rows, tokens, {name: tokens.aligned(z) for name, z in theirs.items()})
            )
            if len(found) == 1:
                check_room(len(self._batch.episodes), [z[0] for z in theirs.values()])
        return found

    def kept(self, live: Float[Tensor, "#batch head"], watch: Watch | None = None) -> Outcome:
        """What is left of the response, for `ERROR_REMOVED`. `watch` adds hooks to each pass."""
        live = live.expand(len(self._batch.episodes), -1)
        found = [self._answers(each, live[each.rows], watch).float().cpu() for each in self.passes]
        answers = torch.cat(found)[torch.cat([each.rows for each in self.passes]).argsort()]
        return self.contrast.left(self.contrast.distances(answers, self.contrast.wanted()))

    def attributions(
        self,
        start: Float[Tensor, "1 head"],
        steps: int,
        seed: int,
        ranking: "EdgeRanking | None" = None,
    ) -> Float[Tensor, " head"]:
        """Each head's share of the response, by gradients along the way from `start` to all.

        A head that another backs up gets its share too, since both are faint early on. Each pair
        takes other points of the way, so that together they miss no steep part of it.
        """
        contrast, generator = self.contrast, seeded_generator(seed, "integration")
        shares, whole = torch.zeros(len(self.heads), dtype=torch.float64), contrast.response.sum()
        watch = ranking.watch if ranking else None
        with progress_bar("Ranking", steps * len(self._batch.episodes), "episode") as advance:
            for each in self.passes:
                target, wanted = contrast.drawn.target[each.rows], contrast.wanted()[each.rows]
                offsets = torch.rand(len(each.rows), 1, generator=generator)
                for step in range(steps):
                    live = (start + (1 - start) * (step + offsets) / steps).requires_grad_()
                    with torch.enable_grad():
                        answers = self._answers(each, live, watch).float().cpu()
                        gain = (
                            -contrast.scorer.distances(answers, wanted, target).sum()
                            / whole
                            / steps
                        )
                        if not gain.requires_grad:
                            raise ValueError(
                                "No gradient reaches the heads, so they cannot be ranked. "
                                "Something after them detaches its input, or runs under no_grad."
                            )
                        inputs = [live, *(ranking.inputs.values() if ranking else ())]
                        own, *others = torch.autograd.grad(gain, inputs, materialize_grads=True)
                    shares += own.sum(0)
                    if ranking:
                        ranking.add_step(others, steps)
                    advance(len(each.rows))
                if ranking:
                    ranking.add_pass(each)
        return shares * (1 - start[0])

    def _answers(self, own: Pass, live: Float[Tensor, "row head"], watch: Watch | None) -> Answers:
        def mix(name: str, z: Activation, hook: object) -> Activation:
            return own.others[name].lerp(z, live[:, None, self.columns[name], None].to(z))

        hooks: list[Hook] = [
            *(watch(own) if watch else ()),
            *((name, partial(mix, name)) for name in self.columns),
        ]
        with hooked(self.contrast.model, hooks):
            return whole_pass(self.contrast.model, self._batch, own.rows)


class EdgeRanking(Protocol):
    """Ranks edges on the same passes."""

    inputs: dict[str, Activation]

    def watch(self, own: Pass) -> Sequence[Hook]: ...

    def add_step(self, gradients: Sequence[Activation], steps: int) -> None: ...

    def add_pass(self, own: Pass) -> None: ...
