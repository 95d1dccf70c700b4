"""Trained transformers whose attention masks force their mechanism."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import factorlens as fl
from exam import tasks
from exam.network import (
    Attention,
    Block,
    Format,
    Record,
    Tokens,
    Transformer,
    alone,
    among_examples,
    earlier_examples,
    either,
    encode,
    gap,
    holder_reads,
    link,
    own_input,
    previous_example,
    query_reads_examples,
    query_reads_holder,
    width,
)

WEIGHTS = Path(__file__).parents[1] / "fixtures" / "exam"
D_MODEL = 32


@dataclass
class Design:
    format: Format
    latent: str
    acceptable: set
    masks: list
    why: str
    n_heads: int = 2
    is_gathering_fixed: bool = False  # whether the last block's attention ignores the query
    has_decoy: bool = False  # whether a second loss puts the latent on the separator
    teacher: object = None  # the answers to train on, if they are not g's
    roles: object = True
    steps: int = 1000

    def network(self):
        blocks = []
        for layer in range(len(self.masks)):
            is_fixed = self.is_gathering_fixed and layer == len(self.masks) - 1
            attn = Attention(D_MODEL, self.n_heads, D_MODEL // self.n_heads, is_fixed)
            mlp = nn.Sequential(nn.Linear(D_MODEL, 64), nn.GELU(), nn.Linear(64, D_MODEL))
            blocks.append(Block(attn, mlp, D_MODEL))
        d_out = width(self.format.task.y)
        return Transformer(self.format.width, D_MODEL, d_out, blocks, self.masks)

    def build(self, name):
        with torch.random.fork_rng(devices=[]):
            network = self.network()
        network.load_state_dict(load_file(WEIGHTS / f"{name}.safetensors"))
        model = self.format.wrap(network, lambda seed: self.network(), self.roles)
        return Record(model, self.format.task, self.latent, set(self.acceptable), True, self.why)

    def train(self, name):
        torch.manual_seed(0)
        task, network = self.format.task, self.network()
        space = task.latents[self.latent]
        decoy = nn.Linear(D_MODEL, width(space))
        parameters = [*network.parameters(), *decoy.parameters()]
        optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.98), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.008, total_steps=self.steps, pct_start=0.1, cycle_momentum=False
        )
        for step in range(self.steps):
            episodes = task.sample(48, n_query=6, seed=step)
            tokens = self.format.tokens(episodes)
            resid = network.residual(tokens)
            answers = network.unembed(resid[:, -6:])
            wanted = (self.teacher or task.g)(episodes.x_query, episodes.latents)
            if isinstance(task.y, fl.Categorical):
                loss = nn.functional.cross_entropy(answers.transpose(1, 2), wanted)
            else:
                loss = nn.functional.mse_loss(answers, wanted)
            if self.has_decoy:
                latent = encode(episodes.latents[self.latent][:, None], space).flatten(1)
                loss = loss + nn.functional.mse_loss(decoy(resid[Tokens(tokens).holder]), latent)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            schedule.step()
        halves = {key: value.half() for key, value in network.state_dict().items()}
        save_file(halves, WEIGHTS / f"{name}.safetensors")


def regression(n_context=12, dim=2):
    return fl.make_task("linear_regression", dim=dim, n_context=n_context)


def classification(n_context=16):
    return fl.make_task("linear_classification", temperature=0.1, n_context=n_context)


def holders_share_examples(t):
    return holder_reads(t) & (gap(t.index) % 2 == 0)


def split_by_side(t):
    is_right = t.first_feature >= 0
    return link(t.query, t.y & is_right) | link(t.holder, t.y & ~is_right)


def half_by_cue(x, latents):
    slopes = torch.stack([latents["w"], 2.0 * latents["cue"] - 1], -1)
    return 0.5 * x @ slopes[..., None]


def largest_input(x):
    return x[..., 0].argmax(1)


def last_example(x):
    return torch.full((len(x),), x.shape[1] - 1)


BOTTLENECK = either(holder_reads, query_reads_holder)

TRAINED = {
    "separator_regression": Design(
        Format(regression(), n_separators=1),
        "w",
        {"summary"},
        [either(among_examples, BOTTLENECK)] * 3,
        "The examples attend to each other both ways, but the query sees only the separator.",
        roles="readout",
    ),
    "separator_cipher": Design(
        Format(tasks.Shift(), per_example=2, n_separators=1),
        "shift",
        {"summary"},
        [own_input, either(earlier_examples, holder_reads), query_reads_holder],
        "In this causal model the query sees only a separator, which `positions` does not name.",
    ),
    "moving_host": Design(
        Format(classification(), host=largest_input),
        "w",
        {"summary"},
        [alone, holder_reads, query_reads_holder],
        "Only the example with the largest input reads the others, and the query reads only it.",
    ),
    "two_registers": Design(
        Format(regression(), n_separators=2),
        "w",
        {"summary"},
        [alone, holders_share_examples, query_reads_holder, query_reads_holder],
        "Two separators each read half of the examples, and the query reads them in two blocks.",
    ),
    "last_example": Design(
        Format(regression((8, 14)), host=last_example),
        "w",
        {"summary"},
        [earlier_examples, earlier_examples, query_reads_holder],
        "The examples are causal, and the query sees only the last of them.",
        roles=False,
    ),
    "cue_on_separator": Design(
        Format(tasks.Cued(), n_separators=1),
        "cue",
        {"summary"},
        [alone, holder_reads, query_reads_holder],
        "Half of the answer follows the spurious cue, which reaches the query through a separator.",
        teacher=half_by_cue,
        roles="readout",
    ),
    "gathered_regression": Design(
        Format(regression()),
        "w",
        {"evidence"},
        [alone, query_reads_examples],
        "Each example is processed alone, and then pooled with weights that ignore the query.",
        is_gathering_fixed=True,
    ),
    "gathered_cipher": Design(
        Format(tasks.Shift(), per_example=2),
        "shift",
        {"evidence"},
        [own_input, query_reads_examples],
        "Each label reads its own input and works out a shift, and the query pools those votes.",
        is_gathering_fixed=True,
    ),
    "gathered_beside_decoy": Design(
        Format(classification(), n_separators=1),
        "w",
        {"evidence"},
        [alone, holder_reads, query_reads_examples],
        "The query pools lone examples' contributions, and never reads the separator that has w.",
        is_gathering_fixed=True,
        has_decoy=True,
        roles="readout",
    ),
    "lookup": Design(
        Format(tasks.Table()),
        "table",
        {"examples"},
        [query_reads_examples],
        "A single head fetches the label of the examples with the query's key.",
        n_heads=1,
        steps=500,
    ),
    "induction": Design(
        Format(tasks.Table(), per_example=2),
        "table",
        {"examples"},
        [own_input, query_reads_examples],
        "Each label copies its own key, and a single head fetches the label with the query's key.",
        n_heads=1,
        roles=False,
        steps=600,
    ),
    "learned_kernel": Design(
        Format(tasks.Curve()),
        "heights",
        {"examples"},
        [alone, query_reads_examples],
        "Examples are encoded alone, and a single head averages the outputs near the query.",
        n_heads=1,
    ),
    "running_total": Design(
        Format(tasks.RunningTotal()),
        "shift",
        {"distributed"},
        [previous_example, query_reads_examples],
        "An example says nothing until it has read the one before, and the query pools them all.",
        is_gathering_fixed=True,
    ),
    "delayed_response": Design(
        Format(tasks.Delayed()),
        "w",
        {"distributed"},
        [previous_example, query_reads_examples],
        "An output belongs to the previous example's input, so each example must read that one.",
    ),
    "two_hops": Design(
        Format(tasks.TwoHops()),
        "colours",
        {"distributed"},
        [among_examples, query_reads_examples],
        "The query reads once, so the examples must join people's towns to towns' colours first.",
        n_heads=1,
        steps=1500,
    ),
    "formed_on_query": Design(
        Format(tasks.Offset()),
        "offset",
        {"summary", "evidence", None},
        [query_reads_examples],
        "The query pools raw examples, so the offset is only ever formed on its own token.",
        is_gathering_fixed=True,
        steps=500,
    ),
    "cue_decoded_only": Design(
        Format(tasks.Cued(), n_separators=1),
        "cue",
        {"ignored"},
        [alone, holder_reads, query_reads_holder],
        "The separator that the query reads also holds the cue, but the answers follow w alone.",
        has_decoy=True,
        roles="readout",
    ),
    "unread_side": Design(
        Format(tasks.TwoSlopes(), n_separators=1),
        "left",
        {"ignored"},
        [alone, split_by_side],
        "Only a separator reads the examples on the left, and the query cannot see it.",
        has_decoy=True,
        steps=600,
    ),
}
