"""The residual stream as a sum of what the embedding, the heads and the MLPs wrote.

No weights are read, since their names and layouts differ between models. The maps from `hook_z` to
the stream, and through a norm, are measured by passing known vectors between two hooks.
"""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.hooks import Hook, hooked, shapes_at, weights_of
from factorlens.analysis.engine.positions import Activation, Vectors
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
        parts: By writer. The biases are under `None`.
        rounding: About the most by which the model's own rounding sets their sum off.
    """

    whole: Coordinates
    parts: dict[Site | None, Coordinates]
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


class ResidualParts:
    """Splits a site's activation, as read along some bases, by TransformerLens's hook names."""

    def __init__(self, model: Model, site: Site, episodes: Episodes, bases: Bases) -> None:
        self._model, self._site, self._bases = model, site, bases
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
        self._outputs = [start, *filter(shapes.__contains__, outputs)]
        self._final, self._reader = None, bases  # what reads the stream, before any final norm
        if stream != site.hook:
            scale = _FINAL_SCALE if _FINAL_SCALE in names else None
            step = _Step(stream, site.hook, scale, shapes[stream][:2] == shapes[site.hook][:2])
            norm = _responses(model, episodes, {step: torch.eye(shapes[stream][-1])}, bases)[step]
            self._final, self._reader = (step, norm), norm.linear
        self._by_head = {name: shape[2:] for name, shape in shapes.items() if len(shape) == 4}
        attention = [n for n in outputs[::2] if n in shapes and _beside(n, _Z) in self._by_head]
        self._steps = {name: _attention_step(model, name) for name in attention}
        units = cache(torch.eye)  # layers of one width share them
        inputs = {s: units(math.prod(self._by_head[s.source])) for s in self._steps.values()}
        self._responses = _responses(model, episodes, inputs, self._reader)

    def split(self, episodes: Episodes) -> Split:
        """It holds every layer's vectors for these episodes, so they should be one pass's."""
        steps = [*self._steps.values(), *(self._final or ())[:1]]
        results = {_beside(name, _RESULT) for name in self._steps} & self._by_head.keys()
        hooks = [self._site.hook, *self._outputs, *results, *(h for s in steps for h in s.hooks)]
        seen = _collect(self._model, episodes, dict.fromkeys(hooks, self._site))
        reader, whole = self._reader, seen[self._site.hook] @ self._bases
        parts: dict[Site | None, Coordinates] = {}
        stream, biases, squares = map(torch.zeros_like, (seen[self._outputs[0]], whole, whole))
        for name in self._outputs:
            stream = stream + seen[name]
            squares += (stream.square() + seen[name].square()) @ reader.square()
            if (step := self._steps.get(name)) is None:
                parts[Site(name)] = seen[name] @ reader
                continue
            response, by_head = self._responses[step], (self._by_head[step.source][0], -1)
            if _beside(name, _RESULT) in results and not step.scale:  # a user may edit it
                written = seen[_beside(name, _RESULT)].unflatten(-1, by_head) @ reader
            else:
                z = (seen[step.source] / step.scale_in(seen)).unflatten(-1, by_head)
                written = torch.einsum("bkhd,hdr->bkhr", z, response.linear.unflatten(0, by_head))
            parts |= {Site(step.source, head=n): each for n, each in enumerate(written.unbind(2))}
            biases += response.bias(step.scale_in(seen))
        rounding = torch.finfo(coarsest_dtype(self._model)).eps * squares.sqrt()
        if self._final is None:
            return Split(whole, parts | {None: biases}, rounding)
        # With its scale held at the real pass's, the norm is affine, so each part passes alone.
        scale = self._final[0].scale_in(seen)
        parts = {site: each / scale for site, each in parts.items()}
        parts[None] = biases / scale + self._final[1].bias(scale)
        return Split(whole, parts, rounding / scale)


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
    heads: dict[_Step, list[Site]] = defaultdict(list)
    for site in z:
        heads[_attention_step(model, site.hook.removesuffix(_Z) + _OUTPUT)].append(site)
    places = {hook: own[0] for step, own in heads.items() for hook in step.hooks}
    if missing := [hook for hook in places if hook not in model.hook_dict]:
        raise ValueError(f"This model has no {missing[0]}, so its heads' outputs are not known.")
    seen, inputs = _collect(model, episodes[:_N_CHECKED], places), {}
    for step, own in heads.items():
        real = seen[step.source].flatten(0, 1)
        alone = real.new_zeros(len(own), real.shape[1])
        for row, site in zip(alone, own, strict=True):
            row.view(-1, len(z[site]))[site.head] = z[site]
        # Some real values go along, to check that the step is what it is taken for.
        inputs[step] = torch.cat([alone, real])
    responses = _responses(model, episodes, inputs)
    scales = _collect(model, episodes, {s.scale: places[s.scale] for s in heads if s.scale})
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
    return {site: outputs[site] for site in z}


def coarsest_dtype(model: Model) -> torch.dtype:
    """Of those that the model computes in."""
    weights = weights_of(model)
    dtypes = {each.dtype for each in weights if each.is_floating_point()}
    # A quantised layer rounds its input to a dtype of its own, or to 8 bits as bfloat16 does.
    dtypes |= {own for module in model.modules() if (own := vars(module).get("compute_dtype"))}
    dtypes |= {torch.bfloat16 for each in weights if each.dtype == torch.int8}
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


def _collect(model: Model, episodes: Episodes, places: Mapping[str, Site]) -> dict[str, Vectors]:
    """Each hook's vectors at the position of the site beside it, in float64."""
    sites = [Site(hook, at.position) for hook, at in places.items()]
    return {site.hook: each.double() for site, each in collect(model, episodes, sites).items()}


def _beside(attention_output: str, hook: str) -> str:
    return attention_output.removesuffix(_OUTPUT) + hook
