"""What every registered task promises."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import factorlens as fl
from helpers import GOLDEN_MEAN, KINDS, SET_KINDS, same_episodes, tiny, write_treebank

# The splits whose latents or items no training episode may have.
HELD_OUT = {
    "alchemy": ("test", "ood"),
    "bursty_classification": ("test",),
    "gene_expression": ("test", "ood"),
    "hidden_factor": ("test",),
    "raven": ("test", "ood"),
    "sst": ("test",),
}
DECODABLE = ("linear_classification", "linear_regression", "raven", "sinusoid")
OPAQUE = ("gaussian_process", "mlp_classification", "mlp_regression")


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    cells = tmp_path_factory.mktemp("genes") / "cells.csv"
    counts = np.random.default_rng(0).poisson(4.0, (330, 6))
    table = pd.DataFrame(counts, columns=[f"GENE{number}" for number in range(6)])
    table["perturbation"] = ["control", *(f"KO{number}" for number in range(10))] * 30
    table.to_csv(cells, index=False)
    options = {
        "gene_expression": {"data": cells},
        "hidden_factor": {"items": "code"},
        "hidden_markov": {"transitions": GOLDEN_MEAN},
        "text_relations": {
            "relations": {n: [(f"w{x}", f"{n}{x}") for x in range(20)] for n in "abcdefghijkl"}
        },
        "sst": {"data": write_treebank(tmp_path_factory.mktemp("trees"))},
    }
    return cache(lambda name: fl.make_task(name, n_context=6, **options.get(name, {})))


@pytest.fixture(params=fl.list_tasks())
def name(request):
    return request.param


@pytest.fixture
def task(make, name):
    return make(name)


def splits(task):
    return ["train", "validation", "test", *(["ood"] if task.has_ood_split else [])]


def test_the_ten_tasks_of_mittal_et_al_have_an_ood_split(make):
    assert sum(make(name).has_ood_split for name in fl.list_tasks()) == 10


def test_a_seed_fixes_the_episodes_and_global_state_is_untouched(task):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    for split in splits(task):
        first, again, other = (task.sample(8, n_query=3, split=split, seed=s) for s in (0, 0, 1))
        assert same_episodes(first, again)
        assert all(torch.equal(first.extras[key], again.extras[key]) for key in first.extras)
        assert not same_episodes(first, other)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


def test_splits_are_disjoint_where_promised(task, name):
    def identities(split):
        episodes = task.sample(3000, split=split, seed=0)
        if name in ("bursty_classification", "hidden_factor", "sst"):  # they hold out items
            return set(map(tuple, episodes.x.flatten(0, 1).tolist()))
        columns = [values.reshape(len(values), -1) for values in episodes.latents.values()]
        return set(map(tuple, torch.cat(columns, dim=1).tolist()))

    if isinstance(task, fl.SequenceTask):  # every split draws from the same process
        assert not task.has_ood_split
    elif name in ("word_relation", "text_relations"):  # they hold no latent out
        assert identities("train") == identities("test")
    elif name in HELD_OUT:
        trained_on = identities("train") | identities("validation")
        assert all(trained_on.isdisjoint(identities(split)) for split in HELD_OUT[name])
    else:  # the context is as ever, and the queries reach three times as far
        usual, shifted = (task.sample(3000, split=split, seed=0) for split in ("test", "ood"))
        assert shifted.x_context.std() == pytest.approx(usual.x_context.std().item(), rel=0.1)
        assert shifted.x_query.std() == pytest.approx(3 * usual.x_query.std().item(), rel=0.1)


def test_a_counterfactual_that_changes_nothing_returns_the_base(task, monkeypatch):
    if task.why_no_g:
        with pytest.raises(ValueError, match=task.why_no_g):
            task.counterfactuals(4, next(iter(task.latents)))
        return
    latents = task.sample(16, split="test", seed=0).latents
    changed = task.counterfactuals(16, next(iter(task.latents)), n_query=3, seed=0)
    assert not torch.equal(changed.base.y, changed.target.y)
    if isinstance(task, fl.BeliefTask):  # its belief follows from the tokens, and is not drawn
        return
    monkeypatch.setattr(task, "sample_latents", lambda batch, draw: latents)
    for latent in task.latents:
        base, _, target = task.counterfactuals(16, latent, n_query=3, seed=0)
        assert same_episodes(base, target)
        assert all(torch.equal(base.extras[key], target.extras[key]) for key in base.extras)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("lstm", {}),
        ("known_decoder", {}),
        ("explicit_mlp", {"known_latent": True}),
        ("explicit_transformer", {"auxiliary_weight": 1.0}),
    ],
)
def test_every_trainable_model_takes_a_step_or_says_why_not(task, name, kind, options):
    lacks_latents = name in OPAQUE and options and (name, kind) != (OPAQUE[0], SET_KINDS[2])
    if lacks_latents or (kind == "known_decoder" and name not in DECODABLE):
        with pytest.raises(ValueError, match=r"opaque|differentiable"):
            tiny(kind, task, **options)
        return
    model = tiny(kind, task, **options)
    before = model.fingerprint()
    run = fl.train(model, task, steps=1, batch_size=4, device="cpu", progress=False)
    assert np.isfinite(run.history["loss"]).all()
    assert model.fingerprint() != before


def test_the_reference_is_scored_at_every_length_and_a_saved_model_finds_its_task(task, tmp_path):
    model = tiny("gpt2", task)
    options = {"n_episodes": 32, "n_query": 2, "context_lengths": [0, 1]}
    frame = fl.evaluate(model, task, **options).to_frame()
    assert set(frame["control"]) == {"model", "reference", "context_free"}
    assert np.isfinite(frame["score"]).all()
    model.save(tmp_path)
    loaded = fl.load(tmp_path)
    assert same_episodes(*(each.sample(8, split="test", seed=0) for each in (task, loaded.task)))


def test_an_episode_can_be_plotted(task):
    for n_context in (0, 6):
        ax = task.plot(task.sample(2, n_context=n_context, n_query=2, seed=0))
        ax.figure.canvas.draw()
        assert ax.has_data() or ax.texts


def test_a_latent_pool_holds_the_training_latents_and_no_test_latent(task, name):
    if task.why_no_g or isinstance(task, fl.BeliefTask):
        with pytest.raises(ValueError, match="no latent pool"):
            task.with_latent_pool(5)
        return

    size = 3 if name == "word_relation" else 5  # more would hold all three relations

    def latents(split, seed):
        drawn = task.with_latent_pool(size).sample(200, split=split, seed=seed).latents.values()
        return set(map(tuple, torch.cat([v.reshape(200, -1) for v in drawn], dim=1).tolist()))

    seen = latents("train", 0)
    assert 1 < len(seen) <= size
    assert latents("train", 1) == seen
    assert seen.isdisjoint(latents("test", 0) | latents("validation", 0))
