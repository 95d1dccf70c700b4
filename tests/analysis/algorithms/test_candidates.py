import itertools

import algorithm_models as known
import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

import factorlens as fl
from factorlens.experiments.compare import candidates_of
from helpers import regression, tiny

POOL = "pool posterior"


def offered(task):
    return {each.name: each for each in candidates_of(task, None)[0]}


@pytest.mark.parametrize("n_context", [2, 7])
def test_the_regressors_are_scikit_learns(n_context):
    task = regression(dim=3, noise=0.5)
    episodes = task.sample(4, n_context=n_context, n_query=3, seed=0)
    peers = {
        "ridge": Ridge(0.25, fit_intercept=False),
        "least squares": LinearRegression(fit_intercept=False),
        "nearest neighbour": KNeighborsRegressor(1),
        "3 nearest neighbours": KNeighborsRegressor(min(3, n_context)),
    }
    sides = list(zip(episodes.x_context, episodes.y_context, episodes.x_query, strict=True))
    for name, peer in peers.items():
        theirs = [peer.fit(x.double(), y[:, 0].double()).predict(q.double()) for x, y, q in sides]
        assert offered(task)[name](episodes)[..., 0].numpy() == pytest.approx(
            np.array(theirs), abs=1e-5
        )


def test_gradient_descent_is_torchs():
    task = regression(bias=True)
    episodes = task.sample(1, seed=0)
    layer = torch.nn.Linear(2, 1)
    torch.nn.utils.vector_to_parameters(torch.zeros(3), layer.parameters())
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    for _ in range(4):
        optimizer.zero_grad()
        ((layer(episodes.x_context) - episodes.y_context).square().mean() / 2).backward()
        optimizer.step()
    ours = offered(task)["gradient descent, 4 steps"](episodes).float()
    assert torch.allclose(ours, layer(episodes.x_query), atol=1e-5)


@pytest.mark.parametrize(
    "name", ["linear_regression", "sinusoid", "mlp_classification", "markov_chain"]
)
def test_every_candidate_answers_with_no_context_and_with_several_queries(name):
    task = fl.make_task(name, n_context=4).with_latent_pool(3)
    for n_context, each in itertools.product((0, 1), offered(task).values()):
        answers = each(task.sample(5, n_context=n_context, n_query=2, seed=0))
        assert answers.shape == (5, 2, task.y.width)
        assert answers.isfinite().all()


def test_the_counting_algorithms_count_every_token_so_far():
    task = fl.make_task("markov_chain", concentration=0.5, n_context=6)
    episodes, algorithms = task.sample(8, n_query=4, seed=0), offered(task)
    assert list(algorithms) == ["unigram", "bigram"]  # the reference is the second
    unigram, bigram = (each(episodes).softmax(-1) for each in algorithms.values())
    for row, query in itertools.product(range(8), range(4)):
        seen = episodes.x[row, : 7 + query].tolist()
        after = [b for a, b in itertools.pairwise(seen) if a == seen[-1]]
        for ours, tokens in ((unigram, seen), (bigram, after)):
            shares = [(tokens.count(each) + 0.5) / (len(tokens) + 1.5) for each in range(3)]
            assert ours[row, query].tolist() == pytest.approx(shares, abs=1e-6)


def pool_regression(task):
    """The posterior mean by Bayes's rule, over the weights that training episodes show."""
    pool = task.sample(200, seed=0).latents["w"].unique(dim=0).double().numpy()

    def answer(x, y, query):
        likelihoods = stats.norm.pdf(y[..., None], x @ pool.T, task.noise).prod(1)
        return (likelihoods * (query @ pool.T)).sum(1) / likelihoods.sum(1)

    return answer


def test_a_model_that_knows_the_pool_is_told_from_ridge_and_the_reverse():
    task = regression(dim=4, noise=1.0, n_context=3).with_latent_pool(6)
    options = {"algorithms": ["ridge", POOL], "n_episodes": 128, "context_lengths": []}
    for split in ("train", "test"):
        found = fl.compare(known.running(pool_regression(task), task), task, split=split, **options)
        assert found.match == POOL
        assert found.explained > 0.9999
    assert fl.compare(known.running(known.ridge(1.0), task), task, **options).match == "ridge"


@pytest.mark.parametrize("name", ["linear_classification", "markov_chain"])
def test_the_posterior_over_a_pool_of_random_labellers_is_bayess_rule(name):
    task = fl.make_task(name, n_context=5).with_latent_pool(3)
    episodes = task.sample(4, seed=0)
    ours = offered(task)[POOL](episodes).softmax(-1)
    for row in range(4):
        x, y, joint = episodes.x[row], episodes.y_context[row], 0
        for member in range(3):
            z = {n: each[member].double() for n, each in task._pool.latents.items()}
            if name == "markov_chain":
                chances = z["transitions"][x]
            else:
                second = (x.double() @ z["w"] + z["b"]).sigmoid()
                chances = torch.stack([1 - second, second], dim=-1)
            joint = joint + chances[torch.arange(5), y].prod() * chances[-1]
        assert torch.allclose(ours[row, 0], joint / joint.sum(), atol=1e-5)


class HeavyTailed(type(regression())):
    def sample_outputs(self, x, latents, draw):
        return self.g(x, latents) + draw.normal(*x.shape[:2], 1) ** 3


class Telling(type(regression())):
    def sample_inputs(self, shape, latents, draw):
        return super().sample_inputs(shape, latents, draw) + latents["w"][:, None]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: HeavyTailed(n_context=4).with_latent_pool(4), "noise is not normal"),
        (lambda: Telling(n_context=4).with_latent_pool(4), "inputs depend on the latent"),
        (lambda: regression().with_latent_pool(2**16 + 1), "the limit is 65,536"),
        (lambda: fl.hand_built("shift_votes").task.with_latent_pool(2), "labels are noisy"),
    ],
)
def test_a_posterior_that_would_be_wrong_is_left_out_with_the_reason(make, reason):
    task = make()
    with pytest.raises(ValueError, match=reason):
        candidates_of(task, [POOL])
    if task.algorithms():
        options = {"n_episodes": 16, "context_lengths": [], "tune": False}
        found = fl.compare(tiny("implicit", task), task, **options)
        assert POOL not in found.distances
        assert reason in found.left_out[POOL]
        assert reason in repr(found)
