"""Every analysis through its public call, at two sizes, beside the cost of its passes.

That cost is what as many tokens would take through as many blocks in large, plain passes. The
passes are also given in whole passes an episode, which shows any that are not needed.
"""

import tempfile
import warnings
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from outsiders import TOKEN_LISTS, language_model, saying_only_words

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from factorlens.core.progress import silenced
from harness import timed

SECOND, ROLES = "blocks.1.hook_resid_post", ("x", "y", "query")


class Subject(NamedTuple):
    model: Any
    latent: str
    value: Any
    site: Any


def subjects(setup, folder):
    native = fl.load("linear-regression-implicit").to(setup.device)
    yield "linear-regression-implicit", Subject(native, "w[0]", 1.5, SECOND)
    if setup.trial:
        return
    inner = fl.load("linear-regression-implicit").to(setup.device)
    wrapped = fl.wrap(
        inner,
        inner.task,
        to_tokens=inner.to_tokens,
        to_predictions=lambda output: output,
        positions=lambda e: {
            role: inner.locate(fl.Site(SECOND, role), e).positions[0] for role in ROLES
        },
    )
    yield "The same through wrap", Subject(wrapped, "w[0]", 1.5, SECOND)
    sizes = {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 256}
    bridge = language_model("llama", folder, num_attention_heads=4, **sizes).to(setup.device)
    task = fl.make_task("text_relations", relations=TOKEN_LISTS, n_context=4, held_out=0)
    yield (
        "A random Llama",
        Subject(fl.wrap(saying_only_words(bridge), task), "relation", "first", SECOND),
    )


def analyses(model, latent, value, site):
    """By name, a function of `n_episodes`. The sites and controls are the defaults."""
    task, is_text = model.task, isinstance(model.task, fl.TextTask)

    def call(name, *arguments, **options):
        return partial(getattr(fl, name), model, task, *arguments, **options)

    found = {"evaluate": call("evaluate"), "patch": call("patch")}
    found |= {
        name: call(name, latent)
        for name in ("probe", "trace", "write", "erase", "routes", "circuit")
    }
    found |= {
        "steer": call("steer", latent, value),
        "das": call("das", latent, sites=site, steps=20),
    }
    found["audit"] = call("audit", latent, steps=20, progress=False)
    if is_text:
        found |= {name: call(name, value) for name in ("task_vector", "function_vector")}
        found["icl_score"] = call("icl_score")
    else:
        found["compare"] = call("compare")
    subspace = fl.das(model, task, latent, sites=site, n_episodes=32, steps=1, controls=False)
    found |= {
        "mean ablation": call("patch", "mean"),
        "attribute": call("attribute", subspace.subspace),
    }
    return found


@contextmanager
def counting(model):
    """The tokens of each call of a block. It is on the class, since hooks end the short path."""
    block, counts = getattr(model, "model", model).blocks[0], []
    kind = type(getattr(block, "original_component", block))

    def forward(self, stream, *arguments, plain=kind.forward, **options):
        counts.append(stream.shape[:2].numel() * (2 if stream.requires_grad else 1))
        return plain(self, stream, *arguments, **options)

    with patch.object(kind, "forward", forward):
        yield counts


def run(setup):
    few = 128
    with (
        tempfile.TemporaryDirectory() as folder,
        silenced(),
        warnings.catch_warnings(action="ignore"),
    ):
        for title, subject in subjects(setup, folder):
            calls = analyses(*subject)
            print(f"\n{title}: seconds, times the cost of its passes, and whole passes an episode")
            print(f"  {'':<16}{f'{few} episodes':>24}{f'{10 * few} episodes':>24}")
            with counting(subject.model) as counts:
                plain = plain_pass(subject.model, counts)
                for name in setup.pick(calls, ["patch"]):
                    cells = (
                        cell(calls[name], n, counts, *plain)
                        for n in setup.pick((few, 10 * few), [few])
                    )
                    print(f"  {name:<16}{''.join(cells)}", flush=True)


@torch.no_grad()
def plain_pass(model, counts, n_episodes=64):
    """The seconds for a token in a block, and how many of those an episode has."""
    episodes, seconds = (
        model.task.sample(
            n_episodes, n_context=Plan.of(model.task, "test", None, 64, 0).n_context, seed=0
        ),
        [],
    )
    for _ in range(5):
        counts.clear()
        seconds.append(timed(partial(model.predict, episodes))[0])
    return min(seconds) / sum(counts), sum(counts) / n_episodes


def cell(analysis, n_episodes, counts, seconds_a_token, tokens_an_episode):
    counts.clear()
    seconds, _ = timed(partial(analysis, n_episodes=n_episodes))
    ratio, passes = seconds / (sum(counts) * seconds_a_token), sum(counts) / tokens_an_episode
    return f"{seconds:>10.2f} s{ratio:>6.1f}{passes / n_episodes:>6.1f}"
