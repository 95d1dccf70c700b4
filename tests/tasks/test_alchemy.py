import json

import pytest
import torch

import factorlens as fl

TASK = fl.make_task("alchemy")
NAMES = ("graph", "potion_map", "stone_map")


@pytest.fixture(scope="module")
def reference(reference_dir):
    return json.loads((reference_dir / "alchemy.json").read_text())


@pytest.fixture(scope="module")
def every_environment():
    """All latents, each environment's 48 trials, and their outcomes."""
    grid = torch.cartesian_prod(torch.arange(109), torch.arange(48), torch.arange(32))
    by_map = torch.stack([TASK.transitions(0, 0, stone_map)[:, :5] for stone_map in range(32)])
    by_map = (by_map + torch.tensor([1, 1, 1, 3, 0])) // torch.tensor([1, 1, 1, 2, 1])
    outcomes = [
        TASK.g(by_map[part[:, 2]], dict(zip(NAMES, part.T, strict=True))).to(torch.int8)
        for part in grid.split(8192)
    ]
    return grid, by_map.to(torch.int8)[grid[:, 2]], torch.cat(outcomes)


def test_transitions_equal_the_reference_row_for_row(reference):
    for each in reference["environments"]:
        stone_map = 8 * each["rotation"] + each["reflection"]
        rows = TASK.transitions(each["graph"], each["potion_map"], stone_map)
        assert rows.tolist() == each["rows"]


def test_all_graphs_are_numbered_as_in_the_reference(reference):
    for number, graph in enumerate(reference["graphs"]):
        rows = TASK.transitions(number, 7, 7)  # both maps are the identity
        before, after = (
            ((rows[:, at : at + 3] > 0) * torch.tensor([1, 2, 4])).sum(1) for at in (0, 5)
        )
        edges = {(a, b) for a, b in zip(before.tolist(), after.tolist(), strict=True) if a < b}
        assert edges == set(map(tuple, graph["edges"]))


def test_every_environment_is_distinct(every_environment):
    _, x, y = every_environment
    assert len({row.tobytes() for row in torch.cat([x, y], -1).flatten(1).numpy()}) == 167_424
    assert (x[..., :4] == y).all(-1).double().mean() == pytest.approx(73 / 109)
    assert len(x[:32, :, :4].flatten(0, 1).unique(dim=0)) == 80


def test_100_000_environments_are_held_out(every_environment):
    latents = dict(zip(NAMES, every_environment[0].T, strict=True))
    assert TASK.in_split(latents, "test").sum() == 100_000
    assert torch.equal(TASK.in_split(latents, "train"), ~TASK.in_split(latents, "test"))


@pytest.mark.parametrize("split", ["train", "validation", "test", "ood"])
def test_a_query_is_never_in_its_context(split):
    episodes = TASK.sample(64, n_query=30, split=split, seed=0)
    assert not (episodes.x_query[:, :, None] == episodes.x_context[:, None]).all(-1).any()


def test_a_training_step_asks_about_its_context_only_after_all_the_unseen_transitions():
    episodes = TASK.sample(64, n_query=24, step=0, seed=0)
    seen = (episodes.x_query[:, :, None] == episodes.x_context[:, None]).all(-1).any(-1)
    assert (seen == (torch.arange(24) >= 8)).all()


@pytest.mark.parametrize("latent", NAMES)
def test_counterfactuals_stay_held_out_and_ask_about_stones_that_exist(latent):
    base, source, target = TASK.counterfactuals(200, latent, n_query=8, same_query=True, seed=0)
    assert all(TASK.in_split(each.latents, "test").all() for each in (base, source, target))
    for episode in range(10):
        rows = TASK.transitions(*(target.latents[name][episode] for name in NAMES))
        rows = (rows + torch.tensor([1, 1, 1, 3, 0, 1, 1, 1, 3])) // torch.tensor(
            [1, 1, 1, 2, 1, 1, 1, 1, 2]
        )
        asked = torch.cat([target.x_query[episode], target.y_query[episode]], dim=-1)
        assert set(map(tuple, asked.tolist())) <= set(map(tuple, rows.tolist()))


@pytest.mark.parametrize("n_context", [0, 3, 15])
def test_the_posterior_equals_counting_all_environments(every_environment, n_context):
    grid, x, y = every_environment
    episodes = TASK.sample(2, n_context=n_context, n_query=2, seed=n_context)
    posterior, answers = TASK.posterior(episodes), TASK.reference(episodes).exp()
    for episode in range(2):
        kept = torch.arange(len(grid))
        for trial, result in zip(
            episodes.x_context[episode], episodes.y_context[episode], strict=True
        ):
            kept = kept[((x[kept] == trial).all(-1) & (y[kept] == result).all(-1)).any(-1)]
        for column, name in enumerate(NAMES):
            counts = grid[kept, column].bincount(minlength=TASK.latents[name].n_classes)
            torch.testing.assert_close(posterior[name][episode], counts / len(kept))
        for query in range(2):
            results = y[kept][(x[kept] == episodes.x_query[episode, query]).all(-1)]
            shares = torch.nn.functional.one_hot(results.long(), 4).double().mean(0).flatten()
            torch.testing.assert_close(answers[episode, query].double(), shares, atol=1e-4, rtol=0)


def test_without_a_context_the_best_answer_is_that_nothing_happens():
    episodes = TASK.sample(2000, n_query=8, seed=0)
    answers = TASK.y.unflatten(TASK.context_free(episodes)).argmax(-1)
    assert torch.equal(answers, episodes.x_query[..., :4])


def test_an_answer_is_right_only_if_all_four_features_are():
    episodes = TASK.sample(4, seed=0)
    logits = TASK.y.encode(episodes.y_query)
    logits[0, 0, :4] = logits[0, 0, :4].roll(1)
    assert TASK.score(logits, episodes).flatten().tolist() == [0, 1, 1, 1]


def test_bad_requests_say_what_is_wrong():
    with pytest.raises(ValueError, match="47 or fewer"):
        TASK.sample(1, n_context=48)
    with pytest.raises(ValueError, match="graph must be from 0 to 108"):
        TASK.transitions(109, 0, 0)
    episodes = TASK.sample(2, seed=0)
    mixed = fl.Episodes(
        episodes.x_context, episodes.y_context.flip(0), episodes.x_query, episodes.y_query
    )
    with pytest.raises(ValueError, match="No environment explains"):
        TASK.posterior(mixed)


def test_with_seen_queries_every_transition_is_asked():
    episodes = TASK.replace(seen_queries=True).sample(200, n_query=48, split="test", seed=0)
    assert all(len(queries.unique(dim=0)) == 48 for queries in episodes.x_query)
    seen = (episodes.x_query[:, :4, None] == episodes.x_context[:, None]).all(-1).any(-1)
    assert seen.float().mean() == pytest.approx(40 / 48, abs=0.04)
