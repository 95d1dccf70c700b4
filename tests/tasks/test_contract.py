"""What every registered task promises."""

import re
from functools import cache

import numpy as np
import pytest
import torch
from small_tasks import small_task

import factorlens as fl
from helpers import KINDS, same_episodes, tiny


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    return cache(lambda name: small_task(name, tmp_path_factory.mktemp(name), n_context=6))


@pytest.fixture(params=fl.list_tasks())
def name(request):
    return request.param


@pytest.fixture
def task(make, name):
    return make(name)


def splits(task):
    return ["train", "validation", "test", *(["ood"] if task.has_ood_split else [])]


def rows(*fields):
    return set(map(tuple, torch.cat([v.reshape(len(v), -1) for v in fields], dim=1).tolist()))


def unseen(task, split, field):
    """The share of a split's latents or inputs that no training or validation episode had."""

    def drawn(split):
        episodes = task.sample(3000, split=split, seed=0)
        if field == "inputs":
            return rows(episodes.x.flatten(0, 1))
        return rows(*episodes.latents.values())

    own = drawn(split)
    return len(own - drawn("train") - drawn("validation")) / len(own)


def test_a_seed_fixes_the_episodes_and_global_state_is_untouched(task):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    for split in splits(task):
        first, again, other = (task.sample(8, n_query=3, split=split, seed=s) for s in (0, 0, 1))
        assert same_episodes(first, again)
        assert all(torch.equal(first.extras[key], again.extras[key]) for key in first.extras)
        assert not same_episodes(first, other)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


def test_an_ood_split_holds_latents_out_or_reaches_further(task):
    if not task.has_ood_split:
        with pytest.raises(ValueError, match="ood"):
            task.sample(1, split="ood")
        return
    usual, shifted = (task.sample(3000, split=split, seed=0) for split in ("test", "ood"))
    if all(isinstance(each, fl.Categorical) for each in task.latents.values()):
        assert unseen(task, "ood", "latents") == 1
    else:  # the context is as ever
        assert shifted.x_context.std() == pytest.approx(usual.x_context.std().item(), rel=0.1)
        assert shifted.x_query.std() > 1.2 * usual.x_query.std()


def test_a_task_that_says_which_latents_a_split_has_draws_only_those(task):
    for split in splits(task):
        inside = task.in_split(task.sample(500, split=split, seed=0).latents, split)
        assert inside is None or inside.all()


# These three tests repeat what the docs promise of some tasks. A new task needs no entry.
@pytest.mark.parametrize(
    ("name", "field"),
    [
        *((name, "latents") for name in ("alchemy", "gene_expression", "raven")),
        *((name, "inputs") for name in ("bursty_classification", "hidden_factor", "sst")),
    ],
)
def test_the_test_split_is_held_out_where_promised(task, field):
    assert unseen(task, "test", field) == 1
    assert task.has_ood_split == (field == "latents")


@pytest.mark.parametrize(
    "name",
    [
        *("linear_regression", "mlp_regression", "sinusoid", "gaussian_process"),
        *("hodgkin_huxley", "linear_classification", "mlp_classification"),
    ],
)
def test_mittal_et_al_triple_the_queries(task):
    usual, shifted = (task.sample(3000, split=split, seed=0) for split in ("test", "ood"))
    assert shifted.x_query.std() == pytest.approx(3 * usual.x_query.std().item(), rel=0.1)


@pytest.mark.parametrize(
    "name", ["linear_classification", "linear_regression", "raven", "sinusoid"]
)
def test_the_papers_known_decoders_exist(task):
    assert tiny("known_decoder", task).kind == "known_decoder"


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
def test_every_trainable_model_takes_a_step_or_says_why_not(task, kind, options):
    opaque = [isinstance(each, fl.Opaque) for each in task.latents.values()]
    # A known latent must be whole, and an auxiliary loss needs some part of it.
    if ("known_latent" in options and any(opaque)) or (options and all(opaque)):
        with pytest.raises(ValueError, match="opaque"):
            tiny(kind, task, **options)
        return
    try:
        model = tiny(kind, task, **options)
    except ValueError as error:
        if kind == "known_decoder" and re.search("opaque|differentiable", str(error)):
            return
        raise
    before = model.fingerprint()
    run = fl.train(model, task, steps=1, batch_size=4, device="cpu", progress=False)
    assert np.isfinite(run.history["loss"]).all()
    assert model.fingerprint() != before


def test_the_reference_is_scored_at_every_length_and_a_saved_model_finds_its_task(task, tmp_path):
    model = tiny("gpt2", task)
    options = {"n_episodes": 32, "n_query": 2, "context_lengths": [0, 1]}
    frame = fl.evaluate(model, task, **options).to_frame()
    has_reference = type(task).reference is not fl.Task.reference
    assert set(frame["control"]) == {"model", "context_free", *["reference"] * has_reference}
    assert np.isfinite(frame["score"]).all()
    model.save(tmp_path)
    loaded = fl.load(tmp_path)
    assert same_episodes(*(each.sample(8, split="test", seed=0) for each in (task, loaded.task)))


def test_an_episode_can_be_plotted(task):
    for n_context in (0, 6):
        ax = task.plot(task.sample(2, n_context=n_context, n_query=2, seed=0))
        ax.figure.canvas.draw()
        assert ax.has_data() or ax.texts


def test_a_latent_pool_holds_the_training_latents_and_no_test_latent(task):
    if task.why_no_g or isinstance(task, fl.BeliefTask):
        with pytest.raises(ValueError, match="no latent pool"):
            task.with_latent_pool(5)
        return

    # A pool of all its latents would leave the test split none.
    n_latents = len(rows(*task.sample(200, seed=0).latents.values()))
    size = min(5, n_latents - 1)

    def latents(split, seed):
        return rows(
            *task.with_latent_pool(size).sample(200, split=split, seed=seed).latents.values()
        )

    seen = latents("train", 0)
    assert (size > 2) < len(seen) <= size
    assert latents("train", 1) == seen
    assert seen.isdisjoint(latents("test", 0) | latents("validation", 0))
