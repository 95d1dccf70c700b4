import pytest
import torch

import factorlens as fl
from helpers import Rotate, regression, same_episodes, tiny


def pairs(episodes):
    return set(zip(episodes.latents["k"].tolist(), episodes.latents["j"].tolist(), strict=True))


def test_seen_and_unseen_divide_a_discrete_tasks_latents():
    task = Rotate().with_latent_pool(4)
    seen, unseen = (pairs(task.sample(500, split=split, seed=0)) for split in ("train", "test"))
    assert seen.isdisjoint(unseen)
    assert len(seen | unseen) == 9
    assert all(pairs(each) <= unseen for each in task.counterfactuals(200, "k", seed=0))
    assert len(pairs(Rotate().sample(500, seed=0))) == 9


def test_a_pool_that_leaves_nothing_unseen_says_so():
    with pytest.raises(ValueError, match="none is unseen"):
        Rotate().with_latent_pool(200).sample(4, split="test", seed=0)


def test_the_pool_stays_with_a_saved_model_and_a_changed_task(tmp_path):
    task = regression().with_latent_pool(3, seed=5)
    assert repr(task).endswith(".with_latent_pool(3, seed=5)")
    tiny("implicit", task).save(tmp_path)
    assert same_episodes(fl.load(tmp_path).task.sample(20, seed=0), task.sample(20, seed=0))
    changed, original = (each.sample(20, seed=0) for each in (task.replace(noise=1), task))
    assert torch.equal(changed.latents["w"], original.latents["w"])
    with pytest.raises(ValueError, match="latent pool was"):
        fl.load(tmp_path, task=regression())


def test_a_model_trained_on_two_latents_does_far_better_on_them_than_on_others():
    task = regression(dim=3).with_latent_pool(2)
    model = fl.train(
        tiny("explicit_mlp", task), task, steps=200, batch_size=16, progress=False
    ).model
    seen, unseen = (
        fl.evaluate(model, task, split=s, controls=False).score for s in ("train", "test")
    )
    assert seen < unseen / 5
