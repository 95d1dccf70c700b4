"""The residual stream as a sum of what the embedding, the heads and the MLPs wrote.

No weights are read, since their names and layouts differ between models. The maps from `hook_z` to
the stream, and through a norm, are measured by passing known vectors between two hooks.
"""

import math
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.hooks import Activation, Hook, Vectors, hooked, shapes_at
from factorlens.analysis.engine.runner import BATCH_SIZE, collect
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import Site

Coordinates = Float[Tensor, "batch k rank"]
Bases = Float[Tensor, "d rank"]

_STREAM = re.compile(r"(?P<stack>.*blocks\.)(?P<layer>\d+)\.hook_resid_(?P<stage>pre|mid|post)")
_AFTER_FINAL_NORM = ("hook_bottleneck", "ln_final.hook_normalized")
_FINAL_SCALE = "ln_final.hook_scale"
_Z, _RESULT, _OUTPUT = "attn.hook_z", "attn.hook_result", "hook_attn_out"
_AMPLITUDE = 64.0  # so that rounding next to a bias costs little, and float16 does not overflow
_N_CHECKED = 2
_LARGEST_ERROR = 1e-3


class Split(NamedTuple):
    """An activation's coordinates and their parts. The caller checks that they add up.

    Attributes:
        rounding: About the most by which the model's own rounding sets their sum off.
    """

    whole: Coordinates
    parts: dict[Site, Coordinates]
    biases: Coordinates
    rounding: Coordinates


class _Step(NamedTuple):
    """Two hooks between which each token goes through an affine map, and then perhaps a norm.

    Attributes:
        scale: That norm's `hook_scale`.
        keeps_tokens: If not, the target has one vector for each episode, as a bottleneck does.
        eps: That of an RMS norm which shows no scale, as in Gemma 4. `scale` is then its input.
    """

    source: str
    target: str
    scale: str | None
    keeps_tokens: bool = True
    eps: float | None = None

    @property
    def hooks(self) -> list[str]:
        return [self.source, self.target, *([self.scale] if self.scale else [])]

    def scale_in(self, seen: Mapping[str, Vectors]) -> Float[Tensor, "#batch #k 1"]:
        if not self.scale:
            return torch.ones(1, 1, 1, dtype=torch.float64)
        shown = seen[self.scale]
        return shown if self.eps is None else (shown.square().mean(-1, True) + self.eps).sqrt()


class _Response(NamedTuple):
    """At a given scale, a step turns each input into `(linear + inner) / scale + outer`."""

    linear: Float[Tensor, "n d"]
    inner: Float[Tensor, " d"]
    outer: Float[Tensor, " d"]

    def bias(self, scale: Float[Tensor, "#batch #k 1"]) -> Float[Tensor, "#batch #k d"]:
        return self.inner / scale + self.outer


@dataclass(frozen=True)
class ResidualParts:
    """The hooks whose outputs add up to a site's activation, by TransformerLens's names.

    Attributes:
        bases: The directions along which the site is read.
        outputs: The embedding, then each attention layer and MLP.
        n_heads: For each attention output that can be split, the number of heads.
        attention: For each of those, the step to it, and its response to each coordinate of z.
        results: Those whose heads are read at `hook_result`.
        final: The same for the final norm, if the site lies after it.
    """

    site: Site
    bases: Bases
    outputs: list[str]
    n_heads: Mapping[str, int]
    attention: Mapping[str, tuple[_Step, _Response]]
    results: list[str]
    final: tuple[_Step, _Response] | None

    @classmethod
    def find(cls, model: Model, site: Site, episodes: Episodes, bases: Bases) -> Self:
        names, stream = model.hook_dict, site.hook
        if site.hook in _AFTER_FINAL_NORM:
            ends = [Site(name) for name in names if name.endswith("hook_resid_post")]
            if layers := [each.layer for each in ends if each.layer is not None]:
                stream = f"blocks.{max(layers)}.hook_resid_post"
        if (match := _STREAM.fullmatch(stream)) is None:
            raise ValueError(
                f"{site.hook} is not a sum of what heads and MLPs wrote. Use a subspace at a "
                "block's hook_resid_pre, hook_resid_mid or hook_resid_post, or at a transformer's "
                f"{' or '.join(_AFTER_FINAL_NORM)}."
            )
        stack, start = match["stack"], match["stack"] + "0.hook_resid_pre"
        n_outputs = 2 * int(match["layer"]) + ("pre", "mid", "post").index(match["stage"])
        outputs = [f"{stack}{n // 2}.hook_{('attn', 'mlp')[n % 2]}_out" for n in range(n_outputs)]
        inner = [_beside(name, hook) for name in outputs[::2] for hook in (_Z, _RESULT)]
        wanted = [start, stream, site.hook, *outputs, *inner]
        shapes = shapes_at(model, episodes, dict.fromkeys(n for n in wanted if n in names))
        for needed in (start, stream):
            if needed not in shapes:
                raise ValueError(
                    f"{needed} does not run in this model, so {site.hook} cannot be traced back to "
                    "a residual stream. Attribution needs TransformerLens's hooks in each block."
                )
        final = None
        if stream != site.hook:
            scale = _FINAL_SCALE if _FINAL_SCALE in names else None
            step = _Step(stream, site.hook, scale, shapes[stream][:2] == shapes[site.hook][:2])
            inputs = {step: torch.eye(shapes[stream][-1])}
            final = step, _responses(model, episodes, inputs, bases)[step]
        by_head = {name: shape[2:] for name, shape in shapes.items() if len(shape) == 4}
        steps = [
            _attention_step(model, name)
            for name in outputs[::2]
            if name in shapes and _beside(name, _Z) in by_head
        ]
        widths = {step: math.prod(by_head[step.source]) for step in steps}
        units = {width: torch.eye(width) for width in set(widths.values())}
        inputs = {step: units[width] for step, width in widths.items()}
        found = _responses(model, episodes, inputs, final[1].linear if final else bases)
        return cls(
            site,
            bases,
            [start, *filter(shapes.__contains__, outputs)],
            {step.target: by_head[step.source][0] for step in steps},
            {step.target: (step, found[step]) for step in steps},
            [s.target for s in steps if _beside(s.target, _RESULT) in by_head and not s.scale],
            final,
        )

    def split(self, model: Model, episodes: Episodes) -> Split:
        """It holds every layer's vectors for these episodes, so they should be one pass's."""
        steps = [step for step, _ in (*self.attention.values(), *filter(None, [self.final]))]
        hooks = [self.site.hook, *self.outputs, *(hook for step in steps for hook in step.hooks)]
        hooks += [_beside(name, _RESULT) for name in self.results]
        seen = _collect(model, episodes, self.site, hooks)
        reader = self.final[1].linear if self.final else self.bases
        whole = seen[self.site.hook] @ self.bases
        parts, biases = {}, torch.zeros_like(whole)
        stream, squares = torch.zeros_like(seen[self.outputs[0]]), torch.zeros_like(whole)
        for name in self.outputs:
            stream = stream + seen[name]
            squares += (stream.square() + seen[name].square()) @ reader.square()
            if name not in self.attention:
                parts[Site(name)] = seen[name] @ reader
                continue
            (step, response), by_head = self.attention[name], (self.n_heads[name], -1)
            if name in self.results:
                written = seen[_beside(name, _RESULT)].unflatten(-1, by_head) @ reader
            else:
                z = (seen[step.source] / step.scale_in(seen)).unflatten(-1, by_head)
                written = torch.einsum("bkhd,hdr->bkhr", z, response.linear.unflatten(0, by_head))
            for head, each in enumerate(written.unbind(2)):
                parts[Site(step.source, head=head)] = each
            biases += response.bias(step.scale_in(seen))
        rounding = torch.finfo(coarsest_dtype(model)).eps * squares.sqrt()
        if self.final is None:
            return Split(whole, parts, biases, rounding)
        # With its scale held at the real pass's, the norm is affine, so each part passes alone.
        scale = self.final[0].scale_in(seen)
        parts = {site: each / scale for site, each in parts.items()}
        return Split(whole, parts, biases / scale + self.final[1].bias(scale), rounding / scale)


def is_stream(site: Site) -> bool:
    """Whether the site is of a kind that `ResidualParts` splits."""
    return site.hook in _AFTER_FINAL_NORM or bool(_STREAM.fullmatch(site.hook))


def head_outputs(
    model: Model, episodes: Episodes, z: Mapping[Site, Float[Tensor, " d_head"]]
) -> dict[Site, Float[Tensor, " d_model"]]:
    """What each head writes to the residual stream when this is its z, without any bias.

    A norm after attention, as in Gemma 2, applies its gain and its mean scale over the episodes, at
    the site's position. The vectors are on the CPU, in at least float32.
    """
    by_layer: dict[Site, dict[Site, Tensor]] = {}
    for site, vector in z.items():
        if site.head is None or not site.hook.endswith(_Z):
            raise ValueError(f"{site} is not one head's {_Z}. Give the site that hook, and head=.")
        by_layer.setdefault(replace(site, head=None), {})[site] = vector
    outputs: dict[Site, Tensor] = {}
    for position in dict.fromkeys(layer.position for layer in by_layer):
        layers = {layer.hook: own for layer, own in by_layer.items() if layer.position == position}
        outputs |= _head_outputs(model, episodes, layers)
    return {site: outputs[site] for site in z}


def _head_outputs(
    model: Model, episodes: Episodes, layers: Mapping[str, Mapping[Site, Tensor]]
) -> dict[Site, Float[Tensor, " d_model"]]:
    """For sites at one position."""
    heads = {
        _attention_step(model, hook.removesuffix(_Z) + _OUTPUT): own for hook, own in layers.items()
    }
    at = replace(next(site for own in layers.values() for site in own), head=None)
    hooks = [hook for step in heads for hook in step.hooks]
    if missing := [hook for hook in hooks if hook not in model.hook_dict]:
        raise ValueError(f"This model has no {missing[0]}, so its heads' outputs are not known.")
    seen = _collect(model, episodes[:_N_CHECKED], at, hooks)
    shapes = shapes_at(model, episodes, layers, n_episodes=1)
    inputs = {}
    for step, own in heads.items():
        shape = shapes[step.source][2:]
        alone = torch.zeros(len(own), *shape, dtype=torch.float64)
        for row, (site, vector) in zip(alone, own.items(), strict=True):
            if site.head is None or site.head >= shape[0] or vector.shape != shape[1:]:
                raise ValueError(
                    f"{site} was given a vector of shape {list(vector.shape)}, but that hook's "
                    f"heads and their dimensions number {list(shape)}."
                )
            row[site.head] = vector
        # Some real values go along, to check that the step is what it is taken for.
        inputs[step] = torch.cat([alone.flatten(1), seen[step.source].flatten(0, 1)])
    responses = _responses(model, episodes, inputs)
    scales = _collect(model, episodes, at, [step.scale for step in heads if step.scale])
    dtype, outputs = coarsest_dtype(model), dict[Site, Tensor]()
    tolerance = max(_LARGEST_ERROR, 4 * torch.finfo(dtype).eps)
    for step, own in heads.items():
        response, real, scale = responses[step], seen[step.target], step.scale_in(seen)
        rebuilt = response.linear[len(own) :].reshape(real.shape) / scale + response.bias(scale)
        if not (rebuilt - real).norm() <= tolerance * real.norm():
            raise ValueError(
                f"{step.target} is not a sum of what the heads at {step.source} write. Remove any "
                "hook that edits it."
            )
        written = response.linear[: len(own)] / step.scale_in(scales).mean()
        outputs |= zip(own, written.to(torch.promote_types(dtype, torch.float32)), strict=True)
    return outputs


def coarsest_dtype(model: Model) -> torch.dtype:
    """Of those that the model computes in."""
    weights = [each for module in model.modules() for each in module.parameters(recurse=False)]
    dtypes = {each.dtype for each in weights if each.is_floating_point()}
    if torch.is_autocast_enabled(model.device.type):
        dtypes.add(torch.get_autocast_dtype(model.device.type))
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def _attention_step(model: Model, output: str) -> _Step:
    z, points = _beside(output, _Z), model.hook_dict
    scale, entry = (_beside(output, f"ln1_post.hook_{name}") for name in ("scale", "in"))
    if scale in points or entry not in points:
        return _Step(z, output, scale if scale in points else None)
    norm = next(each for each in model.modules() if points[entry] in each._modules.values())
    return _Step(z, output, entry, eps=getattr(norm, "eps", 0.0))


def _responses(
    model: Model,
    episodes: Episodes,
    inputs: Mapping[_Step, Float[Tensor, "n width"]],
    bases: Bases | None = None,
) -> dict[_Step, _Response]:
    """Of all these steps at once, read along the bases if there are any."""
    zeros = {step: rows.new_zeros(1, rows.shape[1]) for step, rows in inputs.items()}
    offsets = _passed(model, episodes, zeros, bases, 1.0)
    outer = _passed(model, episodes, {s: zeros[s] for s in zeros if s.scale}, bases, math.inf)
    responses = {}
    for step, passed in _passed(model, episodes, inputs, bases, 1.0).items():
        offset = offsets[step][0]
        after = outer[step][0] if step.scale else offset
        linear = (passed - offset) / _gains(inputs[step]).double()
        responses[step] = _Response(linear, offset - after, after)
    return responses


def _gains(rows: Float[Tensor, "n width"]) -> Float[Tensor, "n 1"]:
    """Powers of two, which add no rounding."""
    return _AMPLITUDE / 2.0 ** torch.frexp(rows.abs().amax(1, keepdim=True)).exponent


def _passed(
    model: Model,
    episodes: Episodes,
    inputs: Mapping[_Step, Float[Tensor, "n width"]],
    bases: Bases | None,
    scale: float,
) -> dict[_Step, Float[Tensor, "n d"]]:
    """Each row, times its gain, takes the place of one token. So a few episodes carry them all."""
    done: dict[_Step, list[Tensor]] = {step: [] for step in inputs}

    def left(step: _Step) -> Float[Tensor, "n width"]:
        return inputs[step][sum(map(len, done[step])) :]

    def hooks_of(step: _Step) -> Iterable[Hook]:
        n_axes, entered = 2 if step.keeps_tokens else 1, dict[str, Vectors]()

        def hold_scale(activation: Activation, hook: object) -> Activation:
            assert step.scale is not None
            if step.eps is None:
                return torch.full_like(activation, scale)
            entered[step.scale] = activation.detach().cpu().double()
            return activation

        def feed(activation: Activation, hook: object) -> Activation:
            lead = activation.shape[:n_axes]
            rows = left(step)[: math.prod(lead)]
            slots = rows.new_zeros(math.prod(lead), rows.shape[1])
            slots[: len(rows)] = rows * _gains(rows)
            slots = slots.reshape(len(activation), -1, *activation.shape[2:])
            return slots.to(activation).expand_as(activation).clone()

        def keep(activation: Activation, hook: object) -> Activation:
            rows = activation.flatten(0, 1) if step.keeps_tokens else activation[:, 0]
            rows = rows[: len(left(step))].detach().cpu().double()
            if entered:  # the scale could not be held, so it is undone
                rows = rows * step.scale_in(entered).flatten(0, 1)[: len(rows)] / scale
            done[step].append(rows if bases is None else rows @ bases)
            return torch.zeros_like(activation)  # the rest of the pass must not overflow

        yield from ((step.source, feed), (step.target, keep))
        if step.scale:
            yield step.scale, hold_scale

    n_episodes, most = 1, model.prepare(episodes[:BATCH_SIZE]).episodes_per_pass(BATCH_SIZE)
    while n_before := sum(len(left(step)) for step in inputs):
        with (
            hooked(model, [hook for step in inputs for hook in hooks_of(step)]),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "A forward hook edited hook_scale")
            model.predict(episodes[:n_episodes])
        n_after = sum(len(left(step)) for step in inputs)
        if n_after == n_before:
            idle = next(step for step in inputs if len(left(step)))
            raise ValueError(f"{idle.target} did not run, so what it is a sum of is not known.")
        n_episodes = min(math.ceil(n_episodes * n_after / (n_before - n_after)), most)
    return {step: torch.cat(each) for step, each in done.items()}


def _collect(model: Model, episodes: Episodes, at: Site, hooks: list[str]) -> dict[str, Vectors]:
    """At that site's position, in float64."""
    sites = [replace(at, hook=hook) for hook in dict.fromkeys(hooks)]
    found = collect(model, episodes, sites) if sites else {}
    return {site.hook: each.double() for site, each in found.items()}


def _beside(attention_output: str, hook: str) -> str:
    return attention_output.removesuffix(_OUTPUT) + hook
