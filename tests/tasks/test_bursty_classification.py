import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

import factorlens as fl
from factorlens.models.nn.lens import HookedRootModule, HookPoint
from helpers import tiny

KINDS = ("usual", "absent_class", "new_classes", "relabelled")
SMALL = {"n_classes": 5, "n_labels": 3, "dim": 2, "exponent": 1.0, "bursty_fraction": 0.6}


class Identity(HookedRootModule):
    def __init__(self):
        super().__init__()
        self.hook_out = HookPoint()
        self.setup()

    def forward(self, x):
        return self.hook_out(x)


def make(**options):
    return fl.make_task("bursty_classification", **options)


def known_classes(task):
    """Centres, labels and frequencies by rank, read off noise-free items."""
    seen = task.replace(noise=0.0, burstiness=0).sample(4000, n_context=0, seed=0)
    _, first, which, counts = np.unique(
        seen.x[:, 0, 0], return_index=True, return_inverse=True, return_counts=True
    )
    centres, labels = seen.x[first, 0].double().numpy(), seen.y[first, 0].numpy()
    assert (labels[which] == seen.y[:, 0].numpy()).all()
    order = counts.argsort()[::-1]
    return centres[order], labels[order], counts[order] / 4000


def same_class(episodes):
    """Which noise-free examples are the query."""
    return (episodes.x_context == episodes.x_query).all(-1)


def brute_force(task, episode, kind):
    """Go over every way in which the task's description could have made this episode."""
    centres, label_of, _ = known_classes(task)
    prior = np.arange(1.0, task.n_classes + 1) ** -task.exponent
    prior /= prior.sum()
    x = episode.x[0].double().numpy() * math.hypot(1, task.noise)
    y, n = episode.y_context[0].numpy(), episode.n_context
    fit = np.exp(-task.dim * ((x[:, None] - centres) ** 2).sum(-1) / (2 * task.noise**2))
    weights, every_class = np.zeros(task.n_labels), range(task.n_classes)

    if kind in ("usual", "absent_class"):
        share = 1 - task.bursty_fraction if kind == "usual" else 1
        for *context, query in itertools.product(every_class, repeat=n + 1):
            allowed = prior * (label_of != label_of[query]) if kind == "absent_class" else prior
            chance = prior[query] * (allowed / allowed.sum())[context].prod()
            if (label_of[context] == y).all():
                weights[label_of[query]] += (
                    share * chance * fit[range(n + 1), [*context, query]].prod()
                )
    orders = list(itertools.permutations(np.arange(n) // task.burstiness))
    n_bursts = max(1, math.ceil(n / task.burstiness))
    if kind in ("usual", "relabelled"):
        share = task.bursty_fraction if kind == "usual" else 1
        shifts = range(task.n_labels) if kind == "relabelled" else [0]
        for drawn in itertools.product(every_class, repeat=n_bursts):
            bursts = [next(c for c in drawn if label_of[c] == label_of[own]) for own in drawn]
            for order, shift in itertools.product(orders, shifts):
                classes = [*(bursts[number] for number in order), bursts[0]]
                labels = (label_of[classes] + shift) % task.n_labels
                if (labels[:-1] == y).all():
                    chance = prior[list(drawn)].prod() / len(orders)
                    weights[labels[-1]] += share * chance * fit[range(n + 1), classes].prod()
    if kind == "new_classes":
        for drawn in itertools.product(range(task.n_labels), repeat=n_bursts):
            for order in orders:
                labels = np.array([*(drawn[number] for number in order), drawn[0]])
                if (labels[:-1] == y).all():
                    covariance = (labels[:, None] == labels) + task.noise**2 * np.eye(n + 1)
                    density = multivariate_normal(cov=covariance / task.dim).pdf(x.T)
                    weights[drawn[0]] += density.prod()
    return weights / weights.sum()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n_context", "burstiness"), [(0, 2), (1, 2), (3, 1), (3, 2), (4, 2)])
def test_the_posterior_is_that_of_brute_force(kind, n_context, burstiness):
    task = make(**SMALL, noise=0.9, burstiness=burstiness, test_episodes=kind)
    episodes = task.sample(5, n_context=n_context, split="test", seed=n_context)
    expected = np.stack([brute_force(task, episodes[row], kind) for row in range(5)])
    assert task.posterior(episodes)["label"].numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_is_calibrated_and_one_with_the_wrong_noise_is_not(kind):
    task = make(**SMALL, noise=0.9, test_episodes=kind, n_context=5)
    episodes = task.sample(20_000, n_query=2, split="test", seed=0)

    def surprise_in_standard_errors(task):
        logs = task.reference(episodes)[:, 1].clamp(min=-30)
        excess = (logs.exp() * logs).sum(-1) - logs.gather(1, episodes.y_query[:, 1:])[:, 0]
        return abs(excess.mean() / excess.std() * len(excess) ** 0.5)

    assert surprise_in_standard_errors(task) < 4
    assert surprise_in_standard_errors(task.replace(noise=0.6)) > 4


def test_training_episodes_keep_their_own_prior_whatever_the_test_episodes_are():
    episodes = make(**SMALL, noise=0.9).sample(50, n_context=1, seed=0)
    answers = [make(**SMALL, noise=0.9, test_episodes=kind).reference(episodes) for kind in KINDS]
    assert all(torch.equal(each, answers[0]) for each in answers)
    assert not torch.equal(
        make(**SMALL, noise=0.9).reference(replace(episodes, extras={})), answers[0]
    )


def test_classes_follow_their_ranks_and_take_the_labels_in_turn():
    _, labels, shares = known_classes(make(**SMALL))
    assert shares == pytest.approx(1 / np.arange(1, 6) / (137 / 60), abs=0.02)
    assert labels.tolist() == [0, 1, 2, 0, 1]
    assert known_classes(make(**SMALL | {"exponent": 0}))[2] == pytest.approx(0.2, abs=0.02)


def test_items_have_unit_norm_and_the_stated_noise():
    queries = make(noise=0.5).sample(2000, n_query=2, seed=0).x_query
    assert queries.square().sum(-1).mean() == pytest.approx(1, abs=0.02)
    assert (queries[:, 0] * queries[:, 1]).sum(-1).mean() == pytest.approx(1 / 1.25, abs=0.02)


@pytest.mark.parametrize(("burstiness", "fraction"), [(0, 1), (1, 1), (2, 0.3), (3, 1), (4, 1)])
def test_the_share_of_bursty_episodes_and_the_size_of_their_bursts(burstiness, fraction):
    options = {"burstiness": burstiness, "bursty_fraction": fraction}
    episodes = make(n_classes=8192, n_labels=512, dim=4, noise=0, **options).sample(2000, seed=0)
    matches = same_class(episodes)
    expected = fraction if burstiness else 0
    assert matches.any(1).float().mean() == pytest.approx(expected, abs=0.03)
    assert matches.float().mean(0).numpy() == pytest.approx(expected * burstiness / 8, abs=0.04)
    if burstiness in (1, 4):  # the commonest label must not give the answer away
        repeats = (episodes.y_context[:, None] == episodes.y_context[:, :, None]).sum(-1)
        assert (repeats % burstiness == 0).all()


def test_each_kind_of_test_episode_leaves_only_its_own_way_to_the_answer():
    task = make(n_classes=64, dim=16, noise=0)
    centres, labels, _ = known_classes(task)
    for kind, in_weights, in_context in [
        ("usual", 1, 1),
        ("absent_class", 1, 0),
        ("new_classes", 1 / 32, 1),
        ("relabelled", 1 / 32, 1),
    ]:
        tested = task.replace(test_episodes=kind)
        episodes = tested.sample(1000, split="test", seed=0)
        distance, nearest = torch.cdist(episodes.x_query[:, 0].double(), torch.tensor(centres)).min(
            1
        )
        answers = episodes.y_query[:, 0]
        assert ((distance < 1e-3) == (kind != "new_classes")).all()
        assert (labels[nearest] == answers.numpy()).mean() == pytest.approx(in_weights, abs=0.02)
        assert torch.equal(same_class(episodes), episodes.y_context == episodes.y_query)
        assert same_class(episodes).any(1).float().mean() == in_context
        assert torch.equal(tested.reference(episodes[:50])[:, 0].argmax(-1), answers[:50])
        scores = {
            each.name: task.score(each(episodes), episodes).mean().item()
            for each in task.algorithms()
        }
        assert scores == pytest.approx(
            {"in-weights": in_weights, "in-context": in_context}, abs=0.02
        )
        assert torch.equal(tested.sample(8, seed=0).x, task.sample(8, seed=0).x)


@pytest.mark.parametrize("learned", ["in-weights", "in-context"])
def test_compare_tells_the_two_ways_apart_only_where_they_disagree(learned):
    task = make(n_classes=32, test_episodes="relabelled")
    centres, labels = map(torch.tensor, known_classes(task)[:2])

    def nearest_label(episodes):
        known = centres.float().expand(len(episodes), -1, -1), labels.expand(len(episodes), -1)
        x, y = known if learned == "in-weights" else (episodes.x_context, episodes.y_context)
        return 10 * task.y.encode(y.gather(1, torch.cdist(episodes.x_query, x).argmin(-1)))

    model = fl.wrap(Identity(), task, to_tokens=nearest_label, to_predictions=lambda out: out)
    options = {"algorithms": ["in-weights", "in-context"], "context_lengths": [], "n_episodes": 128}
    assert fl.compare(model, task, **options).match == learned
    in_training = fl.compare(model, task, split="train", **options)
    assert in_training.match is None
    assert {in_training.nearest, *in_training.tied} == {"in-weights", "in-context"}


def test_a_counterfactual_relabels_a_new_class_and_cannot_relabel_a_known_one():
    task = make(noise=0)
    base, source, target = task.counterfactuals(200, "label", seed=0)
    assert torch.equal(target.y_query[:, 0], source.latents["label"])
    assert (base.y_query != target.y_query).float().mean() > 0.9
    for each in (base, source, target):
        assert torch.equal(same_class(each), each.y_context == each.y_query)
    base, _, target = task.counterfactuals(200, "label", split="train", seed=0)
    assert torch.equal(base.y_query, target.y_query)


def test_a_causal_model_is_trained_on_the_query_alone():
    task = make()
    episodes = task.sample(4, seed=0)
    predictions = tiny("gpt2", task)(episodes).detach().requires_grad_()
    task.loss(predictions, episodes).backward()
    assert predictions.grad.abs().sum((0, 2)).nonzero().tolist() == [[8]]


def test_a_context_that_the_task_cannot_draw_has_no_posterior():
    task = make(burstiness=4)
    with pytest.raises(ValueError, match="never draws"):
        task.reference(task.replace(burstiness=1).sample(4, seed=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_classes": 16}, "lower n_labels"),
        ({"n_classes": 10**7}, "n_classes times dim"),
        ({"exponent": -1}, "exponent"),
        ({"exponent": math.nan}, "exponent"),
        ({"burstiness": -1}, "burstiness"),
        ({"bursty_fraction": 2}, "between 0 and 1"),
        ({"noise": -0.1}, "noise"),
        ({"test_episodes": "novel"}, "new_classes"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


def test_an_absurd_burst_is_refused():
    with pytest.raises(ValueError, match=r"burstiness is .* the limit is 8,192"):
        make(burstiness=10**30)
