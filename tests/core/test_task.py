import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import factorlens as fl
from helpers import Rotate, Shift, classification, regression, same_episodes

TASKS = [
    regression(bias=True),
    classification(),
    classification(items="one_hot"),
    Shift(),
    Rotate(),
]
every_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: type(task).__name__)


class Walk(fl.Task):
    """Each example starts where the last one ended."""

    latents = {"drift": fl.Continuous(1)}  # noqa: RUF012
    x = y = fl.Continuous(1)

    def sample_latents(self, batch, draw):
        return {"drift": draw.normal(batch, 1)}

    def g(self, x, latents):
        return x + latents["drift"][:, None]

    def sample_examples(self, batch, n_context, n_query, latents, draw):
        path = (latents["drift"][:, None] + draw.normal(batch, n_context + n_query + 1, 1)).cumsum(
            1
        )
        return path[:, :-1], path[:, 1:]


@every_task
def test_a_seed_fixes_the_episodes_and_leaves_global_state_alone(task):
    before = torch.get_rng_state()
    assert same_episodes(task.sample(8, seed=1), task.sample(8, seed=1))
    assert not same_episodes(task.sample(8, seed=1), task.sample(8, seed=2))
    assert not same_episodes(task.sample(8), task.sample(8))
    assert torch.equal(before, torch.get_rng_state())


@every_task
def test_one_seed_gives_other_episodes_in_another_split(task):
    assert not torch.equal(task.sample(8, seed=1).x, task.sample(8, seed=1, split="test").x)


def test_a_generator_advances_and_can_be_replayed():
    task, generator = regression(n_context=(2, 9)), torch.Generator().manual_seed(3)
    first, second = task.sample(4, generator=generator), task.sample(4, generator=generator)
    assert not same_episodes(first, second)
    assert same_episodes(first, task.sample(4, generator=generator.manual_seed(3)))
    with pytest.raises(ValueError, match="not both"):
        task.sample(4, seed=0, generator=generator)


@pytest.mark.parametrize("n_context", [(2, 4), [2, 4], range(2, 5)])
def test_a_range_of_lengths_is_covered_exactly(n_context):
    lengths = {regression().sample(1, n_context=n_context, seed=s).n_context for s in range(60)}
    assert lengths == {2, 3, 4}


@given(st.integers(0, 1000), st.integers(0, 5), st.integers(1, 3), st.sampled_from(["one", "all"]))
def test_the_target_is_the_base_with_one_component_from_the_source(
    seed, n_context, n_query, differ
):
    base, source, target = regression(dim=3, bias=True).counterfactuals(
        5, "w[1]", differ=differ, n_context=n_context, n_query=n_query, seed=seed
    )
    w, b = base.latents["w"].clone(), base.latents["b"]
    assert (w[:, 1] != source.latents["w"][:, 1]).all()
    assert torch.equal(w[:, ::2], source.latents["w"][:, ::2]) == (differ == "one")
    assert torch.equal(b, source.latents["b"]) == (differ == "one")
    w[:, 1] = source.latents["w"][:, 1]
    assert torch.equal(target.latents["w"], w)
    assert torch.equal(target.x, base.x)
    answer = (base.x_query * w[:, None]).sum(-1) + b[:, None]
    torch.testing.assert_close(target.y_query[..., 0], answer)
    assert (source.x_query != base.x_query).all()


def test_a_counterfactual_that_changes_nothing_returns_the_base():
    base, _, target = Rotate().counterfactuals(64, "k", seed=0)
    same = base.latents["k"] == target.latents["k"]
    assert 0 < same.sum() < 64
    assert same_episodes(base[same], target[same])


def test_base_and_target_share_their_noise():
    task = regression(noise=1.0)
    base, _, target = task.counterfactuals(8, "w", seed=0)
    noise = [each.y_context - task.g(each.x_context, each.latents) for each in (base, target)]
    assert noise[0].std() > 0.5
    torch.testing.assert_close(*noise)


def test_the_papers_protocol_shares_the_query():
    base, source, _ = regression().counterfactuals(8, "w[0]", same_query=True, seed=0)
    assert torch.equal(base.x_query, source.x_query)
    assert not torch.equal(base.x_context, source.x_context)


def test_queries_come_from_the_counterfactual_sequence():
    base, _, target = Walk().counterfactuals(8, "drift", seed=0)
    assert torch.equal(target.x_query[:, 0], target.y_context[:, -1])
    assert torch.equal(base.x_query, target.x_query)
    assert torch.equal(base.x_context[:, 1:], base.y_context[:, :-1])


def test_latents_that_swap_together_do():
    _, source, target = classification().counterfactuals(32, "factor", differ="all", seed=0)
    assert torch.equal(source.latents["mapping"], target.latents["mapping"])
    with pytest.raises(ValueError, match="only swap as a whole"):
        classification().counterfactuals(4, "mapping[0]")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: regression().counterfactuals(4, "W"), "Did you mean 'w'"),
        (lambda: regression().counterfactuals(4, "w[2]"), r"out of range.*\[2\]"),
        (lambda: regression().counterfactuals(4, "w[0, 0]"), "out of range"),
        (lambda: regression().sample(4, split="valid"), "Did you mean 'validation'"),
        (lambda: regression().sample(0), "at least 1"),
        (lambda: regression().sample(4, n_context=(5, 2)), "shortest, longest"),
        (lambda: regression().sample(4, n_context=-1), "at least 0"),
        (lambda: regression(dims=3), "Did you mean 'dim'"),
        (lambda: Shift().sample(4, split="ood"), "has no 'ood' split"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"swap_together": ("a", "b")}, ValueError, "list of groups"),
        ({"score": lambda self, predictions, episodes: 0}, TypeError, "name it in `metric`"),
        (
            {"sample_inputs": lambda self, shape, *_: torch.tensor(np.random.rand(*shape, 1))},
            RuntimeError,
            "global random state",
        ),
        ({"g": lambda self, x, latents: x.mul_(2)}, RuntimeError, "g changes its arguments"),
        ({"render": lambda self, x, draw: x.add_(1)}, RuntimeError, "render changes its"),
        (
            {"sample_outputs": lambda self, x, latents, _: x + latents["a"].neg_()[:, None, None]},
            RuntimeError,
            "sample_outputs changes its",
        ),
        ({"x": None}, TypeError, "must declare `x`"),
        ({"g": lambda self, x, latents: x[..., 0]}, ValueError, r"y has shape \[16, 5\]"),
        ({"g": lambda self, x, latents: x.log()}, ValueError, "NaN"),
        ({"sample_latents": lambda self, batch, draw: {}}, ValueError, r"keys \['a', 'b'\]"),
        (
            {"sample_inputs": lambda self, shape, latents, draw: torch.randn(*shape, 1)},
            RuntimeError,
            "global random state",
        ),
    ],
)
def test_mistakes_in_a_users_task_are_named(change, error, message):
    with pytest.raises(error, match=message):
        type("Broken", (Shift,), change)().sample(4, seed=0)


def test_a_task_without_g_gives_its_reason():
    task = type("Real", (Walk,), {"why_no_g": "the data are measured"})()
    with pytest.raises(ValueError, match="the data are measured"):
        task.counterfactuals(4, "drift")


def test_options_cannot_drift_from_the_task():
    task = regression()
    with pytest.raises(AttributeError, match=r"replace\(noise="):
        task.noise = 0.5
    assert task.replace(noise=0.5).options == {**task.options, "noise": 0.5}


def test_options_are_not_shared_with_the_caller():
    sizes = [3, 3]
    task = classification(factor_sizes=sizes)
    sizes.append(3)
    assert task.options["factor_sizes"] == [3, 3]


def test_a_task_may_be_a_frozen_dataclass():
    @dataclass(frozen=True)
    class Scaled(Shift):
        scale: float = 1.0

        def sample_inputs(self, shape, latents, draw):
            return self.scale * draw.normal(shape, 1)

    assert torch.equal(
        Scaled().replace(scale=2).sample(4, seed=0).x, 2 * Shift().sample(4, seed=0).x
    )


@every_task
def test_tasks_can_be_copied_and_sent_to_other_processes(task):
    for twin in (copy.deepcopy(task), pickle.loads(pickle.dumps(task))):
        assert same_episodes(twin.sample(4, seed=0), task.sample(4, seed=0))
