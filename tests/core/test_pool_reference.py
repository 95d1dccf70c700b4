"""On the latents of a pool, the reference is the best that a model could do."""

import pytest
import torch
from scipy import stats

import factorlens as fl
from factorlens.analysis.evaluate import episodes_seed
from helpers import classification, regression, tiny

N_EPISODES = 200


def evaluated(task, split="train", kind="gpt2", **options):
    """With the episodes that it scored."""
    options |= {"split": split, "n_episodes": N_EPISODES}
    found = fl.evaluate(tiny(kind, task, max_context=8), task, context_lengths=[], **options)
    seed, n_query = episodes_seed(0, task.n_context), options.get("n_query", 1)
    return found, task.sample(N_EPISODES, split=split, seed=seed, n_query=n_query)


def members(task, name):
    return task.sample(500, seed=0).latents[name].unique(dim=0)


def test_with_normal_noise_it_is_bayess_rule():
    task = regression(dim=4, n_context=2, noise=0.5).with_latent_pool(6)
    (found, episodes), pool = evaluated(task, n_query=3), members(task, "w")
    misfit = episodes.y_context - episodes.x_context @ pool.T
    weights = torch.from_numpy(stats.norm.logpdf(misfit, scale=0.5)).sum(1).softmax(1)
    best = episodes.x_query @ (weights.float() @ pool)[..., None]
    assert found.reference == pytest.approx(float(task.score(best, episodes).mean()), rel=0.01)
    assert found.reference < 0.6 * task.score(task.reference(episodes), episodes).mean()
    assert "pool posterior" in repr(found)


def test_without_noise_the_members_that_fit_count_equally():
    class Steps(fl.Task):
        latents = {"edge": fl.Continuous()}  # noqa: RUF012
        x, y, n_context = fl.Continuous(1), fl.Continuous(1), 1

        def sample_latents(self, batch, draw):
            return {"edge": draw.normal(batch)}

        def sample_inputs(self, shape, latents, draw):
            return draw.normal(*shape, 1)

        def g(self, x, latents):
            return 1e-6 * (x > latents["edge"][:, None, None])

    task = Steps().with_latent_pool(5)
    (found, episodes), edges = evaluated(task), members(task, "edge")
    fits = ((episodes.x_context > edges) == (episodes.y_context > 0)).float()
    best = 1e-6 * (fits * (episodes.x_query > edges)).sum(-1, True) / fits.sum(-1, True)
    assert found.reference == pytest.approx(
        float(task.score(best, episodes).mean()), rel=1e-3, abs=0
    )


def test_with_random_labels_it_is_bayess_rule():
    task = fl.make_task("linear_classification", n_context=3).with_latent_pool(4)
    found, episodes = evaluated(task, metric="cross_entropy")
    pool = task._pool.latents
    second = (episodes.x @ pool["w"].T + pool["b"]).sigmoid()
    chances = second.where(episodes.y[..., None] == 1, 1 - second)
    of_truth = chances.prod(1).sum(1) / chances[:, :-1].prod(1).sum(1)
    assert found.reference == pytest.approx(float(-of_truth.log().mean()), abs=1e-4)


def test_rendered_items_are_read_as_they_were_drawn():
    task = classification(n_context=1).with_latent_pool(2)
    found, episodes = evaluated(task)
    assert found.reference > task.score(task.reference(episodes), episodes).mean() + 0.15


def test_a_chain_of_the_pool_is_scored_against_its_own_transitions():
    task = fl.make_task("markov_chain", n_context=3).with_latent_pool(3)
    (found, episodes), pool = (
        evaluated(task, kind="next_token", n_query=2),
        members(task, "transitions"),
    )
    weights = pool[:, episodes.x, episodes.y].cumprod(-1)[..., 2:4, None]
    best = (weights * pool[:, episodes.x_query]).sum(0) / weights.sum(0)
    truth = task.probabilities(episodes.x_query, episodes.latents)
    assert found.reference == pytest.approx(stats.entropy(truth, best, axis=-1).mean(), abs=1e-4)
    assert found.reference < task.score(task.reference(episodes), episodes).mean()


def test_unseen_latents_keep_the_tasks_own_reference():
    task = regression(n_context=2).with_latent_pool(4)
    found, episodes = evaluated(task, "test")
    assert found.reference == pytest.approx(
        float(task.score(task.reference(episodes), episodes).mean())
    )
    assert "ridge" in repr(found)


def test_there_is_none_where_the_likelihood_is_unknown():
    class HeavyTailed(type(regression())):
        def sample_outputs(self, x, latents, draw):
            return self.g(x, latents) + draw.normal(*x.shape[:2], 1) ** 3

    task = HeavyTailed(n_context=4).with_latent_pool(4)
    assert evaluated(task)[0].reference is None
    assert evaluated(task, "test")[0].reference > 0


def test_perfect_answers_are_a_ceiling_whatever_the_likelihood():
    assert evaluated(fl.make_task("raven").with_latent_pool(4))[0].reference == 1


def test_the_context_free_answer_is_the_pools_mean():
    task = regression().with_latent_pool(2)
    found, episodes = evaluated(task)
    mean = episodes.x_query @ members(task, "w").mean(0)[:, None]
    assert found.context_free == pytest.approx(float(task.score(mean, episodes).mean()), rel=1e-4)


@pytest.mark.parametrize("make", [regression, classification])
def test_icl_score_has_the_same_reference(make):
    task = make(n_context=2).with_latent_pool(3)
    found = evaluated(task)[0]
    gain = fl.icl_score(tiny("gpt2", task), task, split="train", n_episodes=N_EPISODES).controls
    assert gain["reference"] == pytest.approx(abs(found.context_free - found.reference), abs=1e-4)
