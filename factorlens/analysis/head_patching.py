"""Patching heads, and the edges between them: what one writes to the stream and another reads."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import Hook, hooked, recording, shapes_at
from factorlens.analysis.engine.metrics import Outcome
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.positions import Activation
from factorlens.analysis.engine.runner import BATCH_SIZE, check_room, whole_activations, whole_pass
from factorlens.analysis.token_groups import TokenGroups, TokenTable
from factorlens.core.batch import Answers, Rows
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator
from factorlens.core.site import Site

CHANNELS = {"query": "hook_q", "key": "hook_k", "value": "hook_v"}
EDGE_ROLES = ("example", "x", "y", "no role", "query")

Stream = Float[Tensor, "*lead d_model"]
Live = Float[Tensor, "1 head"]
"""1 for each head that runs as usual, and 0 for each that is patched."""

_STREAM = "hook_resid_pre"
_OF_THE_BLOCK = (_STREAM, "hook_attn_out")
_EPS = 1e-5
_SPARE_TOKENS = 1.2  # for each unknown of a map, so that a wrong form of it cannot fit
_WORST_FIT = 0.02
_TOKENS_AT_ONCE = 256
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


class Edge(NamedTuple):
    """`sender` counts all heads, and `receiver` those of its layer's hook for this channel."""

    sender: int
    layer: str
    channel: str
    receiver: int
    role: str


class Wiring(NamedTuple):
    """How the heads of one layer, known by its `hook_z`, read and write the residual stream.

    Attributes:
        is_normalised: Whether they read it divided by its root mean square.
        is_centred: Whether its mean is taken off before that.
    """

    reads: Mapping[str, Float[Tensor, "head d_head d_model"]]
    writes: Float[Tensor, "head d_head d_model"]
    is_centred: bool
    is_normalised: bool

    def scale(self, stream: Stream) -> Float[Tensor, "*lead 1"]:
        stream = stream - stream.mean(-1, keepdim=True) if self.is_centred else stream
        size = (stream.square().mean(-1, keepdim=True) + _EPS).sqrt()
        return size if self.is_normalised else torch.ones_like(size)

    def normalised(self, stream: Stream) -> Stream:
        return (stream - self.is_centred * stream.mean(-1, keepdim=True)) / self.scale(stream)


def hook_beside(layer: str, name: str) -> str:
    """The name of another hook in the block of this `hook_z`."""
    return layer.replace("attn.hook_z", name if name in _OF_THE_BLOCK else f"attn.{name}")


def find_wiring(model: Model, plan: Plan, layers: Sequence[str]) -> dict[str, Wiring] | str:
    """By feeding each layer random vectors, so that no weight need have a known name or form.

    It gives the reason if the layers are not wired as a transformer's are.
    """
    names = (*_OF_THE_BLOCK, *CHANNELS.values())
    needed = [hook_beside(layer, name) for layer in layers for name in names]
    shapes = shapes_at(model, plan.trial(), [n for n in (*needed, *layers) if n in model.hook_dict])
    if missing := [name for name in needed if name not in shapes]:
        return f"it has no {missing[0]}"
    widest = max(shapes[name][2:].numel() for name in (needed[0], *layers))
    n_rows = int(_SPARE_TOKENS * widest) + 16
    episodes = plan.sized(-(-n_rows // shapes[needed[0]][1]) * 2).apart("wiring").sample()
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def feed(name: str, own: Activation, hook: object) -> Activation:
        generator = seeded_generator(plan.seed, "wiring", len(seen[name]))
        lead = (*own.shape[:2], *[1] * (own.ndim - 2))
        noise, shift, size = (torch.randn(e, generator=generator) for e in (own.shape, lead, lead))
        return keep(name, ((noise + shift) * size.mul(0.5).exp()).to(own), hook)

    def keep(name: str, own: Activation, hook: object) -> Activation:
        seen[name].append(own.flatten(0, 1).cpu())
        return own

    fed = {*layers, *(hook_beside(layer, _STREAM) for layer in layers)}
    with hooked(model, [(n, partial(feed if n in fed else keep, n)) for n in (*needed, *layers)]):
        batch = model.prepare(episodes)
        for rows in batch.passes(BATCH_SIZE):
            whole_pass(model, batch, rows)
    values = {name: torch.cat(each)[:n_rows].flatten(1).float() for name, each in seen.items()}

    def linear(inputs: Tensor, names: Sequence[str]) -> list[Tensor] | None:
        """The maps from the inputs to these hooks' values, if those are affine in them."""
        outputs = torch.cat([values[name] for name in names], 1)
        x, y = (each.double() - each.double().mean(0) for each in (inputs, outputs))
        gram = x.T @ x
        ridge = 1e-9 * gram.trace() / len(gram) * torch.eye(len(gram))
        weights = torch.linalg.solve(gram + ridge, x.T @ y)
        if (x @ weights - y).norm() > _WORST_FIT * y.norm():
            return None
        return list(weights.float().to(model.device).split([values[n].shape[1] for n in names], 1))

    wiring, forms = {}, [(True, True), (False, True), (False, False)]
    for layer in layers:
        stream, output, *inputs = (hook_beside(layer, name) for name in names)
        writes, reads = linear(values[layer], [output]), None
        for form in forms:
            normalised = Wiring({}, torch.empty(0), *form).normalised(values[stream])
            if reads := linear(normalised, inputs):
                forms = list(dict.fromkeys([form, *forms]))  # the next layer is like this one
                break
        if not writes or not reads:
            return f"{layer.removesuffix('.hook_z')} does not use the residual stream linearly"
        by_head = (e.T.unflatten(0, shapes[n][2:]) for e, n in zip(reads, inputs, strict=True))
        reading = dict(zip(CHANNELS, by_head, strict=True))
        wiring[layer] = Wiring(reading, writes[0].unflatten(0, shapes[layer][2:]), *forms[0])
    return wiring


class EdgeScores:
    """Every edge's share of the response: its sender's change, times its receiver's gradient.

    Attributes:
        scores: By the receiver's layer and channel.
    """

    def __init__(self, wiring: Mapping[str, Wiring]) -> None:
        self._wiring, self.inputs = wiring, dict[str, Activation]()
        self._seen, self._means = dict[str, Activation](), dict[str, Activation]()
        self.scores: dict[tuple[str, str], Float[Tensor, "role sender receiver"]] = {}

    def watch(self, own: Pass) -> Sequence[Hook]:
        def mark(name: str, value: Activation, hook: object) -> Activation:
            """A bridge goes on with what a hook returns only if that is a new tensor."""
            self.inputs[name] = value.clone().requires_grad_()
            return self.inputs[name]

        layers = list(self._wiring)
        kept = [*layers, *(hook_beside(each, _STREAM) for each in layers)]
        marked = [hook_beside(each, name) for each in layers[1:] for name in CHANNELS.values()]
        return recording(kept, self._seen, Tensor.detach) + [(n, partial(mark, n)) for n in marked]

    def add_step(self, gradients: Sequence[Activation], steps: int) -> None:
        found = {name: each / steps for name, each in self._seen.items()}
        for name, each in (found | dict(zip(self.inputs, gradients, strict=True))).items():
            self._means[name] = self._means.get(name, 0) + each.float()
        self._seen, self.inputs = {}, {}

    def add_pass(self, own: Pass) -> None:
        means, self._means = {n: each.flatten(0, 1) for n, each in self._means.items()}, {}
        changes = {layer: means[layer] - z.flatten(0, 1) for layer, z in own.others.items()}
        for number, role in enumerate(EDGE_ROLES):
            chosen = tokens_in(own.tokens, role).expand(len(own.rows), -1).flatten().nonzero()[:, 0]
            for tokens in chosen.split(_TOKENS_AT_ONCE):
                self._add(number, {n: e[tokens] for n, e in (means | changes).items()})

    def _add(self, role: int, values: Mapping[str, Float[Tensor, "token ..."]]) -> None:
        sent = [torch.einsum("thd,hdm->htm", values[n], e.writes) for n, e in self._wiring.items()]
        writes, n_before = torch.cat(sent).flatten(1), 0
        for (layer, wiring), own in zip(self._wiring.items(), sent, strict=True):
            stream = values[hook_beside(layer, _STREAM)]
            unit, scale = wiring.normalised(stream) / stream.shape[-1] ** 0.5, wiring.scale(stream)
            for channel, name in CHANNELS.items() if n_before else ():
                gradient = values[hook_beside(layer, name)] / scale[:, None]
                read = torch.einsum("thd,hdm->htm", gradient, wiring.reads[channel])
                if wiring.is_normalised:  # a norm undoes any change along the stream itself
                    read = read - unit * (read * unit).sum(-1, keepdim=True)
                blank = writes.new_zeros(len(EDGE_ROLES), n_before, len(read))
                scores = self.scores.setdefault((layer, channel), blank)
                scores[role] += writes[:n_before] @ read.flatten(1).T
            n_before += len(own)


def tokens_in(tokens: TokenTable, role: str) -> Bool[Tensor, "#batch pos"]:
    """Each token has one of `EDGE_ROLES`. An `"example"` is a token with both an x and a y."""
    is_x, is_y, is_query = tokens.is_x, tokens.is_y, tokens.group("query")
    is_x, is_y = is_x & ~is_query, is_y & ~is_query
    roles = (is_x & is_y, is_x & ~is_y, is_y & ~is_x, ~(is_x | is_y | is_query), is_query)
    return roles[EDGE_ROLES.index(role)]


class HeadPatcher:
    """Runs a contrast's target. A head that is not live gives its output in the base instead.

    Attributes:
        columns: For each layer's `hook_z`, where its heads are among all heads.
    """

    def __init__(self, contrast: Contrast, groups: TokenGroups, heads: Sequence[Site]) -> None:
        self.contrast, self.heads, self._groups = contrast, heads, groups
        self._batch = contrast.prepare(contrast.drawn.target)
        self._base = contrast.prepare(contrast.drawn.base)
        hooks = [each.hook for each in heads]
        self.columns = {h: slice(hooks.index(h), hooks.index(h) + hooks.count(h)) for h in hooks}

    @cached_property
    def passes(self) -> list[Pass]:
        model, hook, found = self.contrast.model, self.heads[0].hook, []
        size = max(1, self._batch.episodes_per_pass(BATCH_SIZE) // _BACKWARD_SHARE)
        for rows in self._batch.passes(size):
            ours = theirs = whole_activations(model, self._base, rows, self.columns)
            if not self._batch.has_fixed_layout:
                ours = whole_activations(model, self._batch, rows, [hook], stop_early=True)
            width = ours[hook].shape[1]
            tokens = TokenTable.of(self._groups, hook, self._batch, self._base, rows, width)
            found.append(Pass(rows, tokens, {n: tokens.aligned(z) for n, z in theirs.items()}))
            if len(found) == 1:
                check_room(len(self._batch.episodes), [z[0] for z in theirs.values()])
        return found

    def kept(self, live: Float[Tensor, "#batch head"], watch: Watch | None = None) -> Outcome:
        """What is left of the response, for `ERROR_REMOVED`. `watch` adds hooks to each pass."""
        live = live.expand(len(self._batch.episodes), -1)
        found = [self._answers(each, live[each.rows], watch).float().cpu() for each in self.passes]
        answers = torch.cat(found)[torch.cat([each.rows for each in self.passes]).argsort()]
        return self.contrast.left(self.contrast.missed(answers))

    def attributions(
        self, start: Live, steps: int, seed: int, ranking: EdgeScores | None = None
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
                        missed = contrast.scorer.distances(answers, wanted, target).sum()
                        gain = -missed / whole / steps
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

        mixing = [(name, partial(mix, name)) for name in self.columns]
        with hooked(self.contrast.model, [*(watch(own) if watch else ()), *mixing]):
            return whole_pass(self.contrast.model, self._batch, own.rows)


def without_edge(patcher: HeadPatcher, wiring: Mapping[str, Wiring], edge: Edge) -> Outcome:
    """Path patching: the receiver reads its sender's output in the base, and all else as it is."""
    sender, reader = patcher.heads[edge.sender], wiring[edge.layer]
    reads = reader.reads[edge.channel][edge.receiver]
    stream, seen = hook_beside(edge.layer, _STREAM), dict[str, Activation]()

    def patch(own: Pass, value: Activation, hook: object) -> Activation:
        change = (own.others[sender.hook] - seen[sender.hook])[:, :, sender.head]
        change = change * tokens_in(own.tokens, edge.role)[..., None].to(change)
        changed = seen[stream] + change @ wiring[sender.hook].writes[sender.head]
        moved, value = reader.normalised(changed) - reader.normalised(seen[stream]), value.clone()
        value[:, :, edge.receiver] += (moved @ reads.T).to(value)
        return value

    def watch(own: Pass) -> Sequence[Hook]:
        receiver = hook_beside(edge.layer, CHANNELS[edge.channel])
        keeping = recording((sender.hook, stream), seen, Tensor.float)
        return [*keeping, (receiver, partial(patch, own))]

    return patcher.kept(torch.ones(1, len(patcher.heads)), watch)
