"""Six hand-built in-context learners whose mechanisms are known by construction.

Each block reads the hooked stream, works in named slots of a hidden basis, and writes the stream
back. Besides the stream, a block knows only the layout: how many examples and queries there are.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import factorlens as fl
from factorlens.models.nn.lens import HookedRootModule, HookPoint

WIDTH, LETTERS = 32, 5
X, Y = slice(0, 5), slice(5, 10)  # a token's own input and label
HELD, SPARE, ANSWER, CLUTTER = slice(10, 15), slice(15, 20), slice(20, 25), slice(25, 32)

Step = Callable[[Tensor, int, int], Tensor]  # from the slots, n_context and n_query to new slots


class Case(NamedTuple):
    model: Any
    task: fl.Task
    latent: str
    mechanism: str
    accepted: set[tuple[str, int]]


class NoisyShift(fl.Task):
    """A shift of five letters, in which a quarter of the labels are drawn at random."""

    latents = {"shift": fl.Categorical(LETTERS)}  # noqa: RUF012
    x = fl.Categorical(LETTERS)
    y = fl.Categorical(LETTERS)
    n_context = 14

    def sample_latents(self, batch, draw):
        return {"shift": draw.integers(LETTERS, batch)}

    def sample_inputs(self, shape, latents, draw):
        return draw.integers(LETTERS, *shape)

    def g(self, x, latents):
        return (x + latents["shift"][:, None]) % LETTERS

    def sample_outputs(self, x, latents, draw):
        noisy = draw.uniform(*x.shape) < 0.25
        return torch.where(noisy, draw.integers(LETTERS, *x.shape), self.g(x, latents))


class Block(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step, self.hook_resid_post = step, HookPoint()


class Network(HookedRootModule):
    """Steps on a stream in a random basis. The answers are on its last `n_query` tokens."""

    def __init__(self, seed: int, steps: list[Step], loudness: float, embed_hook: bool) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        basis = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=generator)).Q
        self.basis = nn.Parameter(basis.contiguous(), requires_grad=False)
        self.register_buffer("mixer", 3 * torch.randn(WIDTH, 7, generator=generator))
        self.loudness = loudness
        self.hook_embed = HookPoint() if embed_hook else nn.Identity()
        self.blocks = nn.ModuleList(map(Block, steps))
        self.setup()

    def forward(self, tokens: Tensor, n: int, q: int) -> Tensor:
        # Nothing reads the clutter, which hashes the inputs up to each token.
        inputs = tokens[..., X].cumsum(1) @ self.mixer[X]
        slots = put(tokens, slice(None), CLUTTER, self.loudness * inputs.sin())
        stream = self.hook_embed(slots @ self.basis)
        for block in self.blocks:
            stream = block.hook_resid_post(block.step(stream @ self.basis.T, n, q) @ self.basis)
        return (stream @ self.basis.T)[:, -q:, ANSWER]


def put(slots: Tensor, tokens: Any, slot: slice, value: Tensor) -> Tensor:
    """A copy with `value`, which is `[batch, tokens, k]`, at the start of a slot."""
    slots = slots.clone()
    slots[:, tokens, slot.start : slot.start + value.shape[-1]] = value
    return slots


def build(
    seed: int,
    task: fl.Task,
    steps: list[Step],
    *,
    start: int = 0,
    gap: int = 0,
    paired: bool = False,
    readouts: bool = False,
    loudness: float = 0.0,
    embed_hook: bool = True,
    positions: Callable[[int, int], dict[str, range]] | None = None,
) -> Any:
    """The layout is `start` blanks, the examples, `gap` blanks, the queries and any readouts."""

    def embed(values: Tensor, slot: slice) -> Tensor:
        return F.pad(values, (slot.start, WIDTH - slot.start - values.shape[-1]))

    def to_tokens(episodes: Any) -> tuple[Tensor, int, int]:
        x = embed(task.x.encode(episodes.x_context), X)
        y = embed(task.y.encode(episodes.y_context), Y)
        examples = torch.stack([x, y], dim=2).flatten(1, 2) if paired else x + y
        queries = embed(task.x.encode(episodes.x_query), X)
        n, q = episodes.n_context, episodes.n_query
        parts = F.pad(examples, (0, 0, start, gap)), F.pad(queries, (0, 0, 0, q * readouts))
        return torch.cat(parts, dim=1), n, q

    return fl.wrap(
        Network(seed, steps, loudness, embed_hook),
        task,
        to_tokens=to_tokens,
        to_predictions=lambda output: output[..., : task.y.width],
        positions=positions and (lambda episodes: positions(episodes.n_context, episodes.n_query)),
    )


def sites(layers: Iterable[int], tokens: Iterable[int]) -> set[tuple[str, int]]:
    return {(f"blocks.{layer}.hook_resid_post", token) for token in tokens for layer in layers}


def ridge(x: Tensor, y: Tensor, penalty: float = 0.01) -> Tensor:
    """The weights, as `[batch, 1, dim]`."""
    eye = torch.eye(x.shape[-1], device=x.device)
    return torch.linalg.solve(x.mT @ x + penalty * eye, x.mT @ y).mT


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def with_ones(x: Tensor) -> Tensor:
    return F.pad(x, (0, 1), value=1.0)


def differences(x: Tensor, y: Tensor) -> Tensor:
    """The one-hot of y - x, from those of x and y."""
    return torch.cat([dot(x.roll(k, -1), y) for k in range(LETTERS)], dim=-1)


def sums(a: Tensor, b: Tensor) -> Tensor:
    """The one-hot of a + b, from those of a and b."""
    return sum(a.roll(k, -1) * b[..., k : k + 1] for k in range(LETTERS))


def idle(slots: Tensor, n: int, q: int) -> Tensor:
    return slots


def secret_shares(seed: int) -> Case:
    """Three of six unnamed blanks hold numbers that add up to the shift, and no two reveal it."""
    task, offsets = NoisyShift(), (0, 2, 5)

    def deal(slots: Tensor, n: int, q: int) -> Tensor:
        x, y = slots[:, :n, X], slots[:, :n, Y]
        tie_break = 0.01 * torch.arange(LETTERS, device=slots.device)
        shift = (differences(x, y).sum(1) - tie_break).argmax(-1)
        labels = y.argmax(-1)
        first, second = labels[:, 0:6:2].sum(1), labels[:, 1:6:2].sum(1)
        shares = torch.stack([first, second, shift - first - second], dim=1) % LETTERS
        return put(slots, [n + k for k in offsets], HELD, F.one_hot(shares, LETTERS).to(slots))

    def answer(slots: Tensor, n: int, q: int) -> Tensor:
        a, b, c = (slots[:, [n + k], HELD] for k in offsets)
        shift = sums(sums(a, b), c)
        return put(slots, slice(-q, None), ANSWER, 6 * sums(slots[:, -q:, X], shift))

    model = build(seed, task, [deal, idle, answer], gap=6, loudness=5, embed_hook=False)
    return Case(model, task, "shift", "summary", sites((0, 1), [14 + k for k in offsets]))


def wandering_host(seed: int) -> Case:
    """The weights sit on one token, that of whichever example has the largest first input."""
    task = fl.make_task("linear_regression", dim=3, n_context=16)

    def lodge(slots: Tensor, n: int, q: int) -> Tensor:
        examples = slots[:, 1 : n + 1]
        w = ridge(examples[..., :3], examples[..., Y][..., :1])
        host = F.pad(examples[..., 0], (1, 0), value=-1e9).argmax(1)  # the start token if n is 0
        flag = F.one_hot(host, n + 1).to(slots)[..., None]
        return put(slots, slice(n + 1), HELD, flag * with_ones(w))

    def answer(slots: Tensor, n: int, q: int) -> Tensor:
        held = slots[:, : n + 1, HELD]
        w = (30 * held[..., 3:4]).softmax(1).mT @ held[..., :3]
        return put(slots, slice(-q, None), ANSWER, dot(slots[:, -q:, :3], w))

    def positions(n: int, q: int) -> dict[str, range]:
        return {"y": range(1, n + 1), "query": range(n + 1, n + 1 + q)}

    model = build(seed, task, [lodge, answer], start=1, positions=positions)
    return Case(model, task, "w", "summary", sites([0], range(1, 17)))


def keyed_by_query(seed: int) -> Case:
    """The query's token holds the boundary, turned by an angle that the query's own input sets."""
    task = fl.make_task("linear_classification", dim=3, temperature=0.2, n_context=24)

    def turn(vectors: Tensor, x: Tensor, sign: int) -> Tensor:
        angle = sign * math.pi * x.sum(-1, keepdim=True)
        a, b = vectors[..., :2], vectors[..., 2:4]
        return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)

    def lock(slots: Tensor, n: int, q: int) -> Tensor:
        labels = slots[:, :n, Y]
        boundary = ridge(with_ones(slots[:, :n, :3]), labels[..., 1:2] - labels[..., :1], 1.0)
        return put(slots, slice(-q, None), HELD, turn(boundary, slots[:, -q:, :3], 1))

    def answer(slots: Tensor, n: int, q: int) -> Tensor:
        x = slots[:, -q:, :3]
        logit = 3 * dot(with_ones(x), turn(slots[:, -q:, HELD], x, -1))
        return put(slots, slice(-q, None), ANSWER, torch.cat([-logit, logit], dim=-1))

    def positions(n: int, q: int) -> dict[str, range]:
        return {"y": range(n), "query": range(n, n + q)}

    model = build(seed, task, [lock, idle, answer], positions=positions)
    return Case(model, task, "w", "summary", sites((0, 1), [24]))


def rotating_ballots(seed: int) -> Case:
    """Each label's token casts a faint vote in its position's code, beside a loud unread tally."""
    task, scale = NoisyShift(), 0.05

    def recode(votes: Tensor, sign: int) -> Tensor:
        index = torch.arange(votes.shape[1], device=votes.device)[:, None]
        letters = (torch.arange(LETTERS, device=votes.device) + sign * index) % LETTERS
        return votes.gather(-1, letters.expand_as(votes)) * (1 - 2 * (index % 2))

    def count(slots: Tensor, n: int) -> Tensor:
        return recode(slots[:, 1 : 2 * n : 2, HELD], -1).sum(1, keepdim=True) / scale

    def vote(slots: Tensor, n: int, q: int) -> Tensor:
        votes = differences(slots[:, 0 : 2 * n : 2, X], slots[:, 1 : 2 * n : 2, Y])
        return put(slots, slice(1, 2 * n, 2), HELD, scale * recode(votes, 1))

    def tally(slots: Tensor, n: int, q: int) -> Tensor:
        return put(slots, [2 * n], SPARE, count(slots, n))

    def answer(slots: Tensor, n: int, q: int) -> Tensor:
        return put(slots, slice(-q, None), ANSWER, sums(slots[:, -q:, X], count(slots, n)))

    model = build(seed, task, [vote, tally, answer], gap=1, paired=True, loudness=10)
    return Case(model, task, "shift", "evidence", sites((0, 1), range(1, 28, 2)))


def relayed_answer(seed: int) -> Case:
    """The query weighs the raw labels and relays its answer, past an unread copy of the bias."""
    task = fl.make_task("linear_regression", dim=3, bias=True, n_context=16)

    def display(slots: Tensor, n: int, q: int) -> Tensor:
        fit = ridge(with_ones(slots[:, :n, :3]), slots[:, :n, Y][..., :1])
        return put(slots, [n], HELD, 3 * fit)

    def look_back(slots: Tensor, n: int, q: int) -> Tensor:
        keys, queries = with_ones(slots[:, :n, :3]), with_ones(slots[:, -2 * q : -q, :3])
        gram = keys.mT @ keys + 0.01 * torch.eye(4, device=slots.device)
        pattern = queries @ torch.linalg.solve(gram, keys.mT)  # it depends on no label
        return put(slots, slice(-2 * q, -q), SPARE, pattern @ slots[:, :n, Y][..., :1])

    def relay(slots: Tensor, n: int, q: int) -> Tensor:
        return put(slots, slice(-q, None), ANSWER, slots[:, -2 * q : -q, SPARE])

    def positions(n: int, q: int) -> dict[str, range]:
        first, last = n + 1, n + 1 + q
        return {"y": range(n), "query": range(first, last), "readout": range(last, last + q)}

    steps = [display, look_back, idle, relay]
    model = build(seed, task, steps, gap=1, readouts=True, positions=positions)
    return Case(model, task, "b", "examples", set())


def cancelling_copies(seed: int) -> Case:
    """Two tokens hold the bias and both are read, but the answer adds one and subtracts one."""
    task = fl.make_task("linear_regression", dim=3, bias=True, n_context=12)

    def fit(slots: Tensor, n: int, q: int) -> Tensor:
        x, y = slots[:, :n, :3], slots[:, :n, Y][..., :1]
        x_mean, y_mean = (each.sum(1, keepdim=True) / max(n, 1) for each in (x, y))
        w = ridge(x - x_mean, y - y_mean)
        b = y_mean - dot(w, x_mean)
        return put(put(slots, [n], HELD, torch.cat([w, b], dim=-1)), slice(-q, None), SPARE, b)

    def answer(slots: Tensor, n: int, q: int) -> Tensor:
        full = dot(with_ones(slots[:, -q:, :3]), slots[:, [n], HELD][..., :4])
        return put(slots, slice(-q, None), ANSWER, full - slots[:, -q:, SPARE][..., :1])

    def positions(n: int, q: int) -> dict[str, range]:
        return {"query": range(n + 1, n + 1 + q)}

    model = build(seed, task, [fit, idle, answer], gap=1, positions=positions)
    return Case(model, task, "b", "ignored", set())


DESIGNS: dict[str, Callable[[int], Case]] = {
    design.__name__: design
    for design in (
        secret_shares,
        wandering_host,
        keyed_by_query,
        rotating_ballots,
        relayed_answer,
        cancelling_copies,
    )
}
