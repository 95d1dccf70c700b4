"""The edges between heads: what one writes to the residual stream, and another reads from it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from factorlens.analysis.circuit.patching import HeadPatcher, Pass
from factorlens.analysis.engine.hooks import Activation, Hook, hooked, shapes_at
from factorlens.analysis.engine.metrics import Outcome
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.runner import BATCH_SIZE, whole_pass
from factorlens.analysis.token_table import TokenTable
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator

CHANNELS = {"query": "hook_q", "key": "hook_k", "value": "hook_v"}
EDGE_ROLES = ("example", "x", "y", "no role", "query")

Stream = Float[Tensor, "*lead d_model"]

_OF_THE_BLOCK = ("hook_resid_pre", "hook_attn_out")
_EPS = 1e-5
_SPARE_TOKENS = 1.2  # for each unknown of a map, so that a wrong form of it cannot fit
_WORST_FIT = 0.02
_TOKENS_AT_ONCE = 256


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
    needed = [
        hook_beside(at, name) for at in layers for name in (*_OF_THE_BLOCK, *CHANNELS.values())
    ]
    shapes = shapes_at(model, plan.trial(), [n for n in (*needed, *layers) if n in model.hook_dict])
    if missing := [name for name in needed if name not in shapes]:
        return f"it has no {missing[0]}"
    widest = max(shapes[name][2:].numel() for name in (needed[0], *layers))
    n_rows = int(_SPARE_TOKENS * widest) + 16
    episodes = plan.sized(-(-n_rows // shapes[needed[0]][1]) * 2).apart("wiring").sample()
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def feed(name: str, own: Activation, hook: object) -> Activation:
        draw = partial(
            torch.randn, generator=seeded_generator(plan.seed, "wiring", len(seen[name]))
        )
        lead = (*own.shape[:2], *[1] * (own.ndim - 2))
        return keep(
            name, ((draw(own.shape) + draw(lead)) * draw(lead).mul(0.5).exp()).to(own), hook
        )

    def keep(name: str, own: Activation, hook: object) -> Activation:
        seen[name].append(own.flatten(0, 1).cpu())
        return own

    is_fed = {
        name: name in layers or name.endswith(_OF_THE_BLOCK[0]) for name in (*needed, *layers)
    }
    with hooked(
        model, [(name, partial(feed if fed else keep, name)) for name, fed in is_fed.items()]
    ):
        batch = model.prepare(episodes)
        for rows in batch.passes(BATCH_SIZE):
            whole_pass(model, batch, rows)
    values = {name: torch.cat(each)[:n_rows].flatten(1).float() for name, each in seen.items()}

    def linear(inputs: Tensor, names: Sequence[str]) -> list[Tensor] | None:
        """The maps from the inputs to these hooks' values, if those are affine in them."""
        x, y = (
            e.double() - e.double().mean(0)
            for e in (inputs, torch.cat([values[n] for n in names], 1))
        )
        gram = x.T @ x
        weights = torch.linalg.solve(
            gram + 1e-9 * gram.trace() / len(gram) * torch.eye(len(gram)), x.T @ y
        )
        if (x @ weights - y).norm() > _WORST_FIT * y.norm():
            return None
        return list(weights.float().to(model.device).split([values[n].shape[1] for n in names], 1))

    wiring, forms = {}, [(True, True), (False, True), (False, False)]
    for layer in layers:
        stream, output, *inputs = (
            hook_beside(layer, n) for n in (*_OF_THE_BLOCK, *CHANNELS.values())
        )
        writes, reads = linear(values[layer], [output]), None
        for form in forms:
            if reads := linear(
                Wiring({}, torch.empty(0), *form).normalised(values[stream]), inputs
            ):
                forms = [
                    form,
                    *(each for each in forms if each != form),
                ]  # the next is like this one
                break
        if not writes or not reads:
            return f"{layer.removesuffix('.hook_z')} does not use the residual stream linearly"
        by_head = (
            each.T.unflatten(0, shapes[name][2:]) for each, name in zip(reads, inputs, strict=True)
        )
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
        def keep(name: str, value: Activation, hook: object) -> None:
            self._seen[name] = value.detach()

        def mark(name: str, value: Activation, hook: object) -> Activation:
            """A bridge goes on with what a hook returns only if that is a new tensor."""
            self.inputs[name] = value.clone().requires_grad_()
            return self.inputs[name]

        layers = list(self._wiring)
        kept = [*layers, *(hook_beside(each, _OF_THE_BLOCK[0]) for each in layers)]
        marked = [hook_beside(each, name) for each in layers[1:] for name in CHANNELS.values()]
        return [*((n, partial(keep, n)) for n in kept), *((n, partial(mark, n)) for n in marked)]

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
        sent = [
            torch.einsum("thd,hdm->htm", values[at], own.writes) for at, own in self._wiring.items()
        ]
        writes, n_before = torch.cat(sent).flatten(1), 0
        for (layer, wiring), own in zip(self._wiring.items(), sent, strict=True):
            stream = values[hook_beside(layer, _OF_THE_BLOCK[0])]
            unit, scale = wiring.normalised(stream) / stream.shape[-1] ** 0.5, wiring.scale(stream)
            for channel, name in CHANNELS.items() if n_before else ():
                gradient = values[hook_beside(layer, name)] / scale[:, None]
                read = torch.einsum("thd,hdm->htm", gradient, wiring.reads[channel])
                if wiring.is_normalised:  # a norm undoes any change along the stream itself
                    read = read - unit * (read * unit).sum(-1, keepdim=True)
                blank = writes.new_zeros(len(EDGE_ROLES), n_before, len(read))
                self.scores.setdefault((layer, channel), blank)[role] += (
                    writes[:n_before] @ read.flatten(1).T
                )
            n_before += len(own)


def without_edges(
    patcher: HeadPatcher, wiring: Mapping[str, Wiring], edges: Sequence[Edge]
) -> Outcome:
    """Path patching: each receiver reads its sender's output in the base, and all else as it is."""

    def watch(own: Pass) -> Sequence[Hook]:
        seen: dict[str, Activation] = {}

        def keep(name: str, value: Activation, hook: object) -> None:
            seen[name] = value.float()

        def change_of(edge: Edge) -> Stream:
            sender = patcher.heads[edge.sender]
            change = (own.others[sender.hook] - seen[sender.hook])[:, :, sender.head]
            change = change * tokens_in(own.tokens, edge.role)[..., None].to(change)
            return change @ wiring[sender.hook].writes[sender.head]

        def patch(layer: str, channel: str, value: Activation, hook: object) -> Activation:
            reader, stream = wiring[layer], seen[hook_beside(layer, _OF_THE_BLOCK[0])]
            arriving, value = [e for e in edges if e[1:3] == (layer, channel)], value.clone()
            for head in {each.receiver for each in arriving}:
                changed = sum((change_of(e) for e in arriving if e.receiver == head), stream)
                moved = reader.normalised(changed) - reader.normalised(stream)
                value[:, :, head] += (moved @ reader.reads[channel][head].T).to(value)
            return value

        kept = {patcher.heads[e.sender].hook for e in edges} | {
            hook_beside(e.layer, _OF_THE_BLOCK[0]) for e in edges
        }
        patched = {(each.layer, each.channel) for each in edges}
        return [(name, partial(keep, name)) for name in kept] + [
            (hook_beside(layer, CHANNELS[channel]), partial(patch, layer, channel))
            for layer, channel in patched
        ]

    return patcher.kept(torch.ones(1, len(patcher.heads)), watch)


def tokens_in(tokens: TokenTable, role: str) -> Bool[Tensor, "#batch pos"]:
    """Each token has one of `EDGE_ROLES`. An `"example"` is a token with both an x and a y."""
    is_x, is_y, is_query = tokens.is_x, tokens.is_y, tokens.group("query")
    is_x, is_y = is_x & ~is_query, is_y & ~is_query
    roles = (is_x & is_y, is_x & ~is_y, is_y & ~is_x, ~(is_x | is_y | is_query), is_query)
    return roles[EDGE_ROLES.index(role)]
