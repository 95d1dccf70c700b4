"""Ranking the edges of pretrained GPT-2, beside TransformerLens's own edge attribution."""

import tempfile

import torch
from bench_release import NAME, boot, verbs

import factorlens as fl
from factorlens.analysis.circuit import _pairs
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import borrowed, heads_of
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.scorers import effect_scorer
from factorlens.analysis.head_patching import EdgeScores, HeadPatcher, find_wiring
from factorlens.analysis.token_groups import TokenGroups
from factorlens.core.progress import silenced
from harness import peak_gb, print_ratios, timed

PEERS_PAIRS = 2  # it takes one pair at a time, so its time for more is in proportion


def run(setup):
    with tempfile.TemporaryDirectory() as folder, silenced():
        if setup.trial:
            from outsiders import language_model

            language_model("gpt2", folder, max_position_embeddings=512)
        task = setup.pick(fl.make_task("word_relation", relations=["past", "ing"]), verbs(1))
        bridge = boot(setup.pick(NAME, folder), setup.device)
        model = fl.wrap(bridge, task, template=" {x}: {y}\n")
        for seed in setup.pick(range(3), ()):
            seconds, found = timed(lambda seed=seed: fl.circuit(model, task, "relation", seed=seed))
            print(f"\nSeed {seed}: {seconds:.0f} s, {peak_gb():.2f} GB. {found._headline()}")
            print(found.heads.query("label != ''").round(2).to_string(index=False), flush=True)
        plan = Plan.of(task, "test", None, setup.pick(32, 2), 0)
        seconds = {
            "factorlens": timed(lambda: ours(model, plan, 1))[0],
            "factorlens, with its default of 4 steps": timed(lambda: ours(model, plan, 4))[0],
            "TransformerLens": theirs(model, plan) * plan.n_episodes / PEERS_PAIRS,
        }
    print_ratios(f"All edges on {plan.n_episodes} pairs, with one gradient each", seconds)


def ours(model, plan, steps):
    with borrowed(model, plan.task):
        heads, scorer = heads_of(model, plan.trial()), effect_scorer(model, plan, None)
        contrast = Contrast(model, scorer, _pairs(plan, "relation"))
        patcher = HeadPatcher(contrast, TokenGroups(model, plan, heads[0].hook), heads)
        ranking = EdgeScores(find_wiring(model, plan, list(patcher.columns)))
        patcher.attributions(torch.zeros(1, len(heads)), steps, 0, ranking)


def theirs(model, plan):
    from transformer_lens.tools.analysis import attribution_patching as peer

    base, _, target = (each[:PEERS_PAIRS] for each in _pairs(plan, "relation"))
    tokens = [model.to_tokens(each) for each in (target, base)]
    tokens = [each[:, : min(e.shape[1] for e in tokens)] for each in tokens]  # it needs one length
    config = peer.EdgeAttributionConfig(granularity="edge")
    return timed(
        lambda: peer.attribution_patch(model.model, *tokens, lambda z: z[0, -1, 0], config)
    )[0]
