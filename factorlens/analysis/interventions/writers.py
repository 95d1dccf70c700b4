"""The residual stream as a sum of what the embedding, the heads and the MLPs wrote."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from factorlens.analysis.passes import Vectors, collect, hooked, overwrite, shapes_at
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import (
    Site,
)

_STREAM = re.compile(r"(?P<stack>.*blocks\.)(?P<layer>\d+)\.hook_resid_(?P<stage>pre|mid|post)")
_AFTER_FINAL_NORM = ("hook_bottleneck", "ln_final.hook_normalized")
_FINAL_SCALE = "ln_final.hook_scale"


class Split(NamedTuple):
    """An activation and its parts. The caller checks that they add up."""

    whole: Vectors
    parts: dict[Site, Vectors]
    biases: Vectors


@dataclass(frozen=True)
class Writers:
    """The hooks whose outputs add up to a site's activation, by TransformerLens's names.

    Attributes:
        stream: The site or, if that lies after the final norm, the residual stream before it.
        outputs: The embedding, then each attention layer and MLP.
        n_heads: For each attention output that can be split, the number of heads.
        has_results: Whether `hook_result` runs.
    """

    site: Site
    stream: Site
    outputs: list[str]
    n_heads: Mapping[str, int]
    has_results: bool

    @classmethod
    def find(cls, model: Model, site: Site, episodes: Episodes) -> Self:
        names, stream = model.hook_dict, site
        if site.hook in _AFTER_FINAL_NORM:
            ends = [Site(name) for name in names if name.endswith("hook_resid_post")]
            if layers := [each.layer for each in ends if each.layer is not None]:
                stream = replace(site, hook=f"blocks.{max(layers)}.hook_resid_post")
        if (match := _STREAM.fullmatch(stream.hook)) is None:
            raise ValueError(
                f"{site.hook} is not a sum of what heads and MLPs wrote. Use a subspace at a "
                "block's hook_resid_pre, hook_resid_mid or hook_resid_post, or at a transformer's "
                f"{' or '.join(_AFTER_FINAL_NORM)}."
            )
        stack, start = match["stack"], match["stack"] + "0.hook_resid_pre"
        n_outputs = 2 * int(match["layer"]) + ("pre", "mid", "post").index(match["stage"])
        outputs = [f"{stack}{n // 2}.hook_{('attn', 'mlp')[n % 2]}_out" for n in range(n_outputs)]
        attention = outputs[::2]
        inner = [_inside(name, hook) for name in attention for hook in ("hook_z", "hook_result")]
        wanted = [start, stream.hook, *outputs, *inner]
        shapes = shapes_at(model, episodes, dict.fromkeys(n for n in wanted if n in names))
        for needed in (start, stream.hook):
            if needed not in shapes:
                raise ValueError(
                    f"{needed} does not run in this model, so {site.hook} cannot be traced back to "
                    "a residual stream. Attribution needs TransformerLens's hooks in each block."
                )
        by_head = {name: shape[2] for name, shape in shapes.items() if len(shape) == 4}
        n_heads = {
            name: by_head[_inside(name, "hook_z")]
            for name in attention
            if name in shapes and _inside(name, "hook_z") in by_head
        }
        has_results = all(_inside(name, "hook_result") in by_head for name in n_heads)
        return cls(
            site, stream, [start, *filter(shapes.__contains__, outputs)], n_heads, has_results
        )

    def split(self, model: Model, episodes: Episodes) -> Split:
        """The episodes must fit in one pass."""
        inner = "hook_result" if self.has_results else "hook_z"
        hooks = [*self.outputs, *(_inside(name, inner) for name in self.n_heads), self.site.hook]
        seen = self._collect(model, episodes, hooks)
        by_head = {
            name: seen[_inside(name, inner)].unflatten(-1, (count, -1))
            for name, count in self.n_heads.items()
        }
        if not self.has_results:
            by_head = self._through_output_weights(model, episodes, by_head)
        parts, biases = {}, torch.zeros_like(seen[self.outputs[0]])
        for name in self.outputs:
            if name not in by_head:
                parts[Site(name)] = seen[name]
                continue
            for head, written in enumerate(by_head[name].unbind(2)):
                parts[Site(_inside(name, "hook_z"), head=head)] = written
            # Only what is the same everywhere counts as a bias, so the rest shows as a gap.
            biases = biases + (seen[name] - by_head[name].sum(2)).mean((0, 1))
        split = Split(seen[self.site.hook], parts, biases)
        return split if self.site == self.stream else self._normalised(model, episodes, split)

    def _through_output_weights(
        self, model: Model, episodes: Episodes, z: Mapping[str, Vectors]
    ) -> dict[str, Vectors]:
        """Each head's result, from a pass with the others silenced. One pass serves every layer."""

        def outputs_of(head: int) -> dict[str, Vectors]:
            hooks = []
            for name, own in z.items():
                alone = own * (torch.arange(own.shape[2]) == head)[:, None]
                at = replace(self.site, hook=_inside(name, "hook_z"))
                hooks.append(overwrite(model, at, alone.flatten(2)))
            with hooked(model, hooks):
                return self._collect(model, episodes, list(z))

        silent, *alone = map(outputs_of, range(-1, max(self.n_heads.values())))
        return {
            name: torch.stack([each[name] - silent[name] for each in alone[:count]], dim=2)
            for name, count in self.n_heads.items()
        }

    def _normalised(self, model: Model, episodes: Episodes, split: Split) -> Split:
        """With its scale held at the real pass's, the norm is affine, so each part passes alone."""
        held = []
        if _FINAL_SCALE in model.hook_dict:
            scale = self._collect(model, episodes, [_FINAL_SCALE])[_FINAL_SCALE]
            held = [overwrite(model, replace(self.site, hook=_FINAL_SCALE), scale)]

        def passed(parts: list[Vectors]) -> Iterator[Vectors]:
            for part in parts:
                with hooked(model, [overwrite(model, self.stream, part), *held]):
                    normalised = collect(model, episodes, [self.site])[self.site]
                yield normalised

        offset, biases, *others = passed([0 * split.biases, split.biases, *split.parts.values()])
        parts = {site: each - offset for site, each in zip(split.parts, others, strict=True)}
        return Split(split.whole, parts, biases)

    def _collect(self, model: Model, episodes: Episodes, hooks: list[str]) -> dict[str, Vectors]:
        sites = [replace(self.site, hook=hook) for hook in hooks]
        return {site.hook: each for site, each in collect(model, episodes, sites).items()}


def _inside(attention_output: str, hook: str) -> str:
    return attention_output.removesuffix("hook_attn_out") + f"attn.{hook}"
