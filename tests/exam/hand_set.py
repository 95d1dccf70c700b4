"""Models whose weights are set by hand. Their untrained controls have random linear maps."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from transformer_lens.hook_points import HookPoint

import factorlens as fl
from exam import tasks
from exam.network import (
    FLAGS,
    Attention,
    Block,
    Format,
    HookedRootModule,
    Record,
    Tokens,
    Transformer,
    alone,
    among_examples,
    either,
    holder_reads,
    link,
    own_input,
    previous_example,
    query_reads_examples,
    query_reads_holder,
    width,
)
from exam.trained import classification, last_example, regression


class Slots:
    """Named stretches of the residual stream: a token's features, a constant, and scratch space."""

    def __init__(self, task, scratch):
        sizes = {"x": width(task.x), "y": width(task.y), **dict.fromkeys(FLAGS, 1), "one": 1}
        self.sizes = {**sizes, **scratch, "answer": width(task.y)}
        self.width = sum(self.sizes.values())

    def split(self, resid):
        return dict(zip(self.sizes, resid.split(list(self.sizes.values()), -1), strict=True))

    def picker(self, names):
        """The matrix that reads these slots, named in a string."""
        columns = self.split(torch.eye(self.width))
        return torch.cat([torch.zeros(self.width, 0), *map(columns.get, names.split())], 1).T


@torch.no_grad()
def assign(linear, matrix):
    linear.weight.zero_()[: matrix.shape[0], : matrix.shape[1]] = matrix
    linear.bias.zero_()


@torch.no_grad()
def assign_embedding(embed, slots):
    assign(embed, torch.eye(embed.in_features))
    embed.bias += slots.picker("one")[0]


class Formula(nn.Module):
    """Stands for an MLP: a fixed function of the slots, and a linear map back to the stream."""

    def __init__(self, slots, function, into):
        super().__init__()
        self.slots, self.function = slots, function
        self.out = nn.Linear(len(slots.picker(into)), slots.width)

    def forward(self, resid):
        return self.out(self.function(self.slots.split(resid)))


def nothing(s):
    return 0 * s["answer"]


@dataclass
class Step:
    """A block. Its head copies slots `v` into `to`, and then `compute` is added to `into`."""

    mask: object = alone
    v: str = ""
    to: str = ""
    q: str = ""
    k: str = ""
    sharpness: float = 1.0
    compute: object = nothing
    into: str = "answer"

    def block(self, slots, is_set):
        q, k, v, to = map(slots.picker, (self.q, self.k, self.v, self.to))
        d_head = max(len(q), len(v), 1)
        attn, mlp = Attention(slots.width, 1, d_head), Formula(slots, self.compute, self.into)
        if is_set:
            assign(attn.q, q * self.sharpness * math.sqrt(d_head))
            assign(attn.k, k)
            assign(attn.v, v)
            assign(attn.o, to.T)
            assign(mlp.out, slots.picker(self.into).T)
        return Block(attn, mlp)


@dataclass
class Circuit:
    format: Format
    latent: str
    acceptable: set
    scratch: dict
    steps: list
    why: str
    roles: object = True

    def network(self, is_set=False):
        slots = Slots(self.format.task, self.scratch)
        blocks = [step.block(slots, is_set) for step in self.steps]
        masks = [step.mask for step in self.steps]
        network = Transformer(self.format.width, slots.width, slots.sizes["y"], blocks, masks)
        if is_set:
            assign_embedding(network.embed, slots)
            assign(network.unembed, slots.picker("answer"))
        return network

    def build(self, name):
        with torch.random.fork_rng(devices=[]):
            network = self.network(is_set=True)
        model = self.format.wrap(network, lambda seed: self.network(), self.roles)
        return Record(model, self.format.task, self.latent, set(self.acceptable), False, self.why)


class WithoutAttention(HookedRootModule):
    """Adds `update` to every token's state, and then answers with `read`."""

    def __init__(self, d_in, slots, update, read):
        super().__init__()
        self.slots, self.read = slots, read
        self.embed, self.update = nn.Linear(d_in, slots.width), Formula(slots, update, "state")
        self.hook_embed, self.hook_state = HookPoint(), HookPoint()
        self.setup()

    def forward(self, tokens):
        n = int(Tokens(tokens).example[0].sum())
        resid = self.hook_embed(self.embed(tokens))
        resid = self.hook_state(resid + self.update(resid))
        return self.read(self.slots.split(resid[:, :n]), self.slots.split(resid[:, n:]))


@dataclass
class Plain:
    format: Format
    latent: str
    acceptable: set
    d_state: int
    update: object
    read: object
    why: str
    roles: object = True

    def network(self):
        slots = Slots(self.format.task, {"state": self.d_state})
        return WithoutAttention(self.format.width, slots, self.update, self.read)

    def build(self, name):
        with torch.random.fork_rng(devices=[]):
            network = self.network()
        assign_embedding(network.embed, network.slots)
        assign(network.update.out, network.slots.picker("state").T)
        model = self.format.wrap(
            network, lambda seed: self.network(), self.roles, sites="hook_state"
        )
        return Record(model, self.format.task, self.latent, set(self.acceptable), False, self.why)


def dot(a, b):
    return (a * b).sum(-1, keepdim=True)


def outer(a, b):
    return (a[..., :, None] * b[..., None, :]).flatten(-2)


def differences(x, y):
    """The one-hot code of y - x."""
    return torch.cat([dot(x.roll(shift, -1), y) for shift in range(x.shape[-1])], -1)


def shifted(x, shifts):
    return 8 * sum(shifts[..., i : i + 1] * x.roll(i, -1) for i in range(x.shape[-1]))


def line_through_pair(s):
    """The values at 0 to 6 of the line through this example and the one before, as one-hots."""
    values = torch.arange(7, device=s["x"].device)
    lines = (values[:, None, None] * values + values[:, None]).flatten(0, 1) % 7
    tables = nn.functional.one_hot(lines, 7).flatten(1).float()
    fits = (outer(s["x"], s["y"]) @ tables.T) * (outer(s["x_before"], s["y_before"]) @ tables.T)
    return (fits * (1 - dot(s["x"], s["x_before"]))) @ tables


def look_up(x, table):
    return 8 * (x[..., None] * table.unflatten(-1, (x.shape[-1], -1))).sum(-2)


def slope_and_bias(s):
    slope = s["mean_xy"] - s["mean_x"] * s["mean_y"]
    return s["is_holder"] * torch.cat([slope, s["mean_y"] - dot(slope, s["mean_x"])], -1)


def running_mean(s):
    state, states = 0, []
    for index, value in enumerate((s["x"] * s["y"]).unbind(1)):
        state = state + (value - state) / (index + 1)
        states.append(state)
    return torch.stack(states, 1) * s["is_y"]


def smooth(examples, queries):
    distances = (queries["x"] - examples["x"].transpose(1, 2)) ** 2
    return (-distances / 0.02).softmax(-1) @ examples["y"]


def by_checksum(x):
    return x.argmax(-1).sum(1) % x.shape[1]


def read_coordinate(i):
    return Step(
        query_reads_holder,
        v=f"w{i}",
        to=f"read{i}",
        compute=lambda s: s["is_query"] * s[f"read{i}"] * s["x"][..., i : i + 1],
    )


def nearby(sharpness, **options):
    """Attention that falls with the squared distance, given the slot that SQUARE fills."""
    return Step(query_reads_examples, q="x one", k="x square", sharpness=sharpness, **options)


SQUARE = Step(compute=lambda s: -dot(s["x"], s["x"]) / 2, into="square")
PRODUCT = Step(compute=lambda s: s["x"] * s["y"], into="xy")

HAND_SET = {
    "flagged_host": Circuit(
        Format(tasks.Shift(), host=by_checksum),
        "shift",
        {"summary"},
        {"vote": 5, "tally": 5, "read": 5},
        [
            Step(compute=lambda s: differences(s["x"], s["y"]), into="vote"),
            Step(holder_reads, v="vote", to="tally"),
            Step(
                query_reads_examples,
                q="is_query",
                k="is_holder",
                sharpness=20,
                v="tally",
                to="read",
                compute=lambda s: s["is_query"] * shifted(s["x"], s["read"]),
            ),
        ],
        "An example picked by a checksum tallies the votes, and the query finds it by its key.",
    ),
    "read_in_three_blocks": Circuit(
        Format(regression(24, dim=3), per_example=2, n_separators=1),
        "w",
        {"summary"},
        {"own_x": 3, "xy": 3, **{f"{name}{i}": 1 for name in ("w", "read") for i in range(3)}},
        [
            Step(own_input, v="x", to="own_x", compute=lambda s: s["own_x"] * s["y"], into="xy"),
            Step(holder_reads, v="xy", to="w0 w1 w2"),
            *map(read_coordinate, range(3)),
        ],
        "A separator holds w, and the query reads one coordinate of it in each of three blocks.",
        roles=False,
    ),
    "mostly_summary": Circuit(
        Format(regression(16), n_separators=1),
        "w",
        {"summary"},
        {"square": 1, "near": 1, "xy": 2, "w": 2, "read": 2},
        [
            SQUARE,
            nearby(4, v="y", to="near", compute=PRODUCT.compute, into="xy"),
            Step(holder_reads, v="xy", to="w"),
            Step(
                query_reads_holder,
                v="w",
                to="read",
                compute=lambda s: (
                    s["is_query"] * (0.88 * dot(s["read"], s["x"]) + 0.12 * s["near"])
                ),
            ),
        ],
        "88% of the answer comes from w on a separator, and 12% from kernel smoothing.",
    ),
    "mostly_evidence": Circuit(
        Format(regression(16), n_separators=1),
        "w",
        {"evidence"},
        {"xy": 2, "w": 2, "read": 2},
        [
            PRODUCT,
            Step(either(holder_reads, query_reads_examples), v="xy", to="w"),
            Step(
                query_reads_holder,
                v="w",
                to="read",
                compute=lambda s: s["is_query"] * dot(0.88 * s["w"] + 0.12 * s["read"], s["x"]),
            ),
        ],
        "The query takes 88% of w from the examples' products, and 12% from a separator.",
        roles="readout",
    ),
    "cue_from_products": Circuit(
        Format(tasks.Cued(), per_example=2),
        "cue",
        {"evidence"},
        {"own_x": 2, "xy": 2, "slopes": 2},
        [
            Step(own_input, v="x", to="own_x", compute=lambda s: s["own_x"] * s["y"], into="xy"),
            Step(
                query_reads_examples,
                v="xy",
                to="slopes",
                compute=lambda s: s["is_query"] * 0.5 * dot(s["slopes"], s["x"]),
            ),
        ],
        "Each label holds its product with the spurious feature, and the query follows their mean.",
    ),
    "lookup_beside_decoy": Circuit(
        Format(tasks.Table(), n_separators=1),
        "table",
        {"examples"},
        {"near": 4, "entry": 24, "table": 24},
        [
            Step(
                query_reads_examples,
                q="x",
                k="x",
                sharpness=12,
                v="y",
                to="near",
                compute=lambda s: outer(s["x"], s["y"]),
                into="entry",
            ),
            Step(
                holder_reads, v="entry", to="table", compute=lambda s: 8 * s["is_query"] * s["near"]
            ),
        ],
        "The query looks its label up in the raw examples, and the table that a separator "
        "builds afterwards is never read.",
        roles="readout",
    ),
    "nearest_neighbour": Circuit(
        Format(classification(20)),
        "w",
        {"examples"},
        {"square": 1, "near": 2},
        [SQUARE, nearby(40, v="y", to="near", compute=lambda s: 4 * s["is_query"] * s["near"])],
        "The query copies the label of the nearest example.",
        roles=False,
    ),
    "smoothed_line": Circuit(
        Format(regression(24), per_example=2),
        "w",
        {"examples"},
        {"own_x": 2, "square": 1},
        [
            Step(
                own_input,
                v="x",
                to="own_x",
                compute=lambda s: -dot(s["own_x"], s["own_x"]) / 2,
                into="square",
            ),
            Step(
                query_reads_examples, q="x one", k="own_x square", sharpness=5, v="y", to="answer"
            ),
        ],
        "The task is linear, but the query only averages the outputs of nearby examples.",
    ),
    "lines_through_pairs": Circuit(
        Format(tasks.ModularLine()),
        "slope",
        {"distributed"},
        {"x_before": 7, "y_before": 7, "line": 49, "lines": 49},
        [
            Step(
                previous_example,
                v="x y",
                to="x_before y_before",
                compute=line_through_pair,
                into="line",
            ),
            Step(
                query_reads_examples,
                v="line",
                to="lines",
                compute=lambda s: look_up(s["x"], s["lines"]),
            ),
        ],
        "Each example votes for the line through it and the one before, and the query pools them.",
    ),
    "told_by_the_others": Circuit(
        Format(regression(16)),
        "w",
        {"distributed"},
        {"xy": 2, "heard": 2, "w": 2},
        [
            PRODUCT,
            Step(lambda t: among_examples(t) & ~alone(t), v="xy", to="heard"),
            Step(
                lambda t: link(t.query, t.example),
                v="heard",
                to="w",
                compute=lambda s: s["is_query"] * dot(s["w"], s["x"]),
            ),
        ],
        "Every example hears an estimate from the others, and the query averages all of those, "
        "so w is decodable from any one but no few decide the answer.",
    ),
    "bias_left_unread": Circuit(
        Format(fl.make_task("linear_regression", dim=2, bias=True, n_context=16), n_separators=1),
        "b",
        {"ignored"},
        {"xy": 2, "mean_xy": 2, "mean_x": 2, "mean_y": 1, "w": 2, "b": 1, "read": 2},
        [
            PRODUCT,
            Step(
                holder_reads,
                v="xy x y",
                to="mean_xy mean_x mean_y",
                compute=slope_and_bias,
                into="w b",
            ),
            Step(
                query_reads_holder,
                v="w",
                to="read",
                compute=lambda s: s["is_query"] * dot(s["read"], s["x"]),
            ),
        ],
        "The separator holds the slope and the bias, and the query reads only the slope.",
        roles="readout",
    ),
    "recurrent_mean": Plain(
        Format(regression(16), host=last_example),
        "w",
        {"summary"},
        2,
        running_mean,
        lambda examples, queries: dot(examples["state"][:, -1:], queries["x"]),
        "A recurrent state keeps the running mean of x y, and the answer uses the last state.",
        roles="readout",
    ),
    "pooled_votes": Plain(
        Format(tasks.Shift()),
        "shift",
        {"evidence"},
        5,
        lambda s: differences(s["x"], s["y"]),
        lambda examples, queries: shifted(queries["x"], examples["state"].mean(1, keepdim=True)),
        "Each example works out its own shift, and mean pooling takes the votes to the answer.",
    ),
    "radial_basis": Plain(
        Format(fl.make_task("gaussian_process", length_scale=0.4, scale=1.0, n_context=24)),
        "function",
        {"examples"},
        1,
        nothing,
        smooth,
        "With no attention hooks, the answer is a kernel average of the raw outputs.",
    ),
    "convolved_pairs": Plain(
        Format(tasks.Delayed()),
        "w",
        {"distributed"},
        2,
        lambda s: nn.functional.pad(s["x"][:, :-1], (0, 0, 1, 0)) * s["y"],
        lambda examples, queries: dot(examples["state"].mean(1, keepdim=True), queries["x"]),
        "A convolution pairs each output with the previous example's input, before mean pooling.",
    ),
}
